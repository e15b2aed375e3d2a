"""The training loader: one schedule, over a cache or over media."""
