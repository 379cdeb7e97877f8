"""The Heston model."""
