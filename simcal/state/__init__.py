"""One date's market: its sources, curves, smiles, fits and moves."""
