"""Probe a file, and return the asked frames upright, in sRGB, at the asked size."""
