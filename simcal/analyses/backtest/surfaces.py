"""Vols at any expiry and strike, from the surfaces of many dates or of many nodes."""

from __future__ import annotations

import numpy as np

from simcal.market.grid import Grid
from simcal.market.history import History
from simcal.market.resampling import Z, smiles_at
from simcal.state.smiles import Smiles


class Surfaces:
    """Surfaces `vols` (surface, expiry, strike) on a grid, which are read as a host's are."""

    def __init__(self, vols: np.ndarray, grid: Grid) -> None:
        self.vols, self.grid, self._smiles = vols, grid, Smiles([vols], grid)

    @classmethod
    def of(cls, history: History) -> Surfaces:
        """Take a history's surfaces, by z if they come by delta or have holes."""
        vols, grid = history.vols, history.grid
        assert vols is not None
        assert grid is not None
        if grid.axis != "delta" and np.isfinite(vols).all():
            return cls(vols, grid)
        smiles = np.arange(vols.size) // grid.shape[1]
        on_z = smiles_at(
            smiles, np.tile(grid.times, len(vols)), grid.log_strikes(vols).ravel(), vols.ravel(), Z
        )
        return cls(on_z.reshape(len(vols), -1, len(Z)), Grid(grid.times, z=Z))

    def __getitem__(self, rows: np.ndarray) -> Surfaces:
        return Surfaces(self.vols[rows], self.grid)

    def at(self, expiries: np.ndarray, log_strikes: np.ndarray) -> np.ndarray:
        """Return the vols at `log_strikes` (option, surface), for options with these `expiries`."""
        vols = np.empty(log_strikes.shape)
        for expiry in np.unique(expiries).tolist():
            rows = expiries == expiry
            vols[rows] = np.sqrt(self._smiles.read(expiry, log_strikes[rows])[2] / expiry)
        return vols

    def on(self, grid: Grid) -> np.ndarray:
        """Return the vols (surface, expiry, z) on a grid by z."""
        atm = self.at(grid.times, np.zeros((grid.shape[0], len(self.vols))))
        log_strikes = grid.log_strikes(atm.T[..., None].repeat(grid.shape[1], axis=2))
        vols = self.at(grid.times.repeat(grid.shape[1]), log_strikes.reshape(len(self.vols), -1).T)
        return vols.T.reshape(-1, *grid.shape)
