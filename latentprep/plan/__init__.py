"""Buckets, frame choice, crop, flip and cache keys, as pure functions."""
