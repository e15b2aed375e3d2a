"""Model families: where their weights are, what identifies them, and how they encode."""
