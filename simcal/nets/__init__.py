"""Running, saving, loading and training networks."""
