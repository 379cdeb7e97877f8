"""Stepping blocks of paths and their surfaces in plain NumPy."""
