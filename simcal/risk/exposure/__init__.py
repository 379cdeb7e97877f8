"""Netting, collateral, exposure and the value adjustments."""
