"""Readers of option quotes."""
