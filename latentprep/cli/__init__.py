"""Flags become typed options, and errors become messages."""
