"""Ranks, work claims, decode workers, batches and writers."""
