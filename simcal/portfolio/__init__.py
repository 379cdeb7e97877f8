"""Trades, netting, collateral, exposure and XVA."""
