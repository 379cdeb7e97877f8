"""Netting, collateral, exposure and adjustments, as sums that merge across blocks of paths."""
