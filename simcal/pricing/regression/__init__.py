"""Trades that need a model, which backward induction values."""
