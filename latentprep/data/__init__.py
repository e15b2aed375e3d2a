"""The torch datasets and their sampler."""
