"""Trade values at every node: read from the surface, or found by backward induction."""
