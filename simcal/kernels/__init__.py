"""Numba building blocks on plain arrays."""
