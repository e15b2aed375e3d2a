"""Other trainers' dataset configs, one module for each trainer."""
