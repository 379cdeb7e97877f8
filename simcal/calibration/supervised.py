"""simcal's recipes for given pairs of parameters and surfaces."""
