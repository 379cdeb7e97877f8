"""The rough Heston model."""
