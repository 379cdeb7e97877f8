"""Curves, dates, grids and quotes."""
