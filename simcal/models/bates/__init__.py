"""The Bates model: Heston with lognormal jumps."""
