"""The market of one underlying on one date, as trades see it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from simcal.errors import InputError, one_of
from simcal.lazy import lazy
from simcal.market.grid import Grid
from simcal.pricing.dynamics import Calibrated, Dynamics
from simcal.pricing.smiles import Smiles
from simcal.scenarios.scenario import Nodes
from simcal.scenarios.timeline import SAME_TIME


@dataclass(frozen=True, eq=False)
class Factors:
    """Discount or growth factors whose `logs` (time, path or 1) are linear between `times`."""

    times: np.ndarray
    logs: np.ndarray

    def log(self, time: Any) -> np.ndarray:
        i = self.times[1:-1].searchsorted(time)
        share = np.asarray((time - self.times[i]) / (self.times[i + 1] - self.times[i]))[..., None]
        return self.logs[i] + share * (self.logs[i + 1] - self.logs[i])

    def __call__(self, time: Any) -> np.ndarray:
        return np.exp(self.log(time))

    def since(self, time: float) -> Factors:
        return Factors(self.times, self.logs - self.log(time))


def _missing(_: Any) -> Any:
    raise InputError("this date's market has neither fixings nor a model")


@dataclass(eq=False, repr=False)
class Snapshot:
    """One underlying on one date. Arrays are over a block's paths, and times are years from day 0."""

    time: float
    paths: range
    spot: np.ndarray
    discount: Factors
    """`discount(time)` discounts from a later time to this date."""
    growth: Factors
    grid: Grid
    surfaces: Callable[[], np.ndarray]
    dynamics: Dynamics | None = None
    _: KW_ONLY
    nodes: Nodes | None = None
    """On simcal's own scenarios. Options are then read from these nodes, whatever the grid."""
    model_surfaces: Callable[[Grid], np.ndarray] | None = None
    """The calibrated models' vols on any grid. Where given, options are read from these."""
    spots_at: Callable[[np.ndarray], np.ndarray] = _missing
    """The spots (fixing, path) at times after the previous date, up to and including this one."""
    model: Callable[[float], tuple[Any, np.ndarray]] = _missing
    """The `models.dynamics.Dynamics` and its state for a trade that ends at the given time."""
    named_params: Callable[[], dict[str, np.ndarray]] | None = None

    def __post_init__(self) -> None:
        self.outside = np.zeros((2, len(self.paths)))
        """How much of the latest value was read beyond the grid's strikes, and below its shortest expiry."""

    @property
    def params(self) -> dict[str, np.ndarray]:
        """The calibrated model's parameters by name."""
        read = self.named_params or (self.dynamics and self.dynamics.named_params)
        if not (params := read and read()):
            raise InputError("a pricer that reads `params` needs a calibrator")
        return params

    @lazy
    def smiles(self) -> Smiles:
        return Smiles(self.surfaces(), self.grid)

    def forward(self, time: float) -> np.ndarray:
        return self.spot * self.growth(time)

    def _remaining(self, expiry: float) -> float:
        remaining, expiries = float(expiry) - self.time, self.grid.expiries
        if not 0 < remaining <= expiries[-1] + SAME_TIME:
            raise InputError(
                f"the surface at time {self.time:g} reaches {self.time + expiries[-1]:g}, not {expiry:g}"
            )
        if remaining < expiries[0] - SAME_TIME:
            self.outside[1] = 1
        return remaining

    def _read(self, strike: Any, expiry: float, option: str) -> tuple[np.ndarray, np.ndarray]:
        forward, sign = (
            self.forward(expiry),
            1.0 if one_of("option", option, ("call", "put")) == "call" else -1.0,
        )
        read = self.smiles.read(self._remaining(expiry), np.log(strike / forward), sign)
        np.maximum(self.outside[0], read[3] != 0, out=self.outside[0])
        return forward, read

    def implied_vol(self, strike: Any, expiry: float) -> np.ndarray:
        return np.sqrt(self._read(strike, expiry, "call")[1][2] / (expiry - self.time))

    def option(self, strike: Any, expiry: float, option: str) -> np.ndarray:
        """The value on this date of a European "call" or "put"."""
        forward, read = self._read(strike, expiry, option)
        return self.discount(expiry) * forward * read[0]

    def digital(self, strike: Any, expiry: float, option: str) -> np.ndarray:
        return self.discount(expiry) * self._read(strike, expiry, option)[1][1]

    def total_variance(self, expiry: float) -> np.ndarray:
        """The fair variance to `expiry`, times the years to go."""
        variance, share = self.smiles.log_contract(self._remaining(expiry))
        np.maximum(self.outside[0], share, out=self.outside[0])
        return variance

    def spread(self, time: float) -> np.ndarray:
        """Roughly the standard deviation of the log spot at `time`, under each node's model."""
        assert self.dynamics
        return self.dynamics.vol(time - self.time) * np.sqrt(time - self.time)

    def edge(self, distance: Any, time: float) -> np.ndarray:
        """A smooth step from -1 to 1 where a log `distance` passes 0, as wide as the spread at `time`."""
        distance = distance / self.spread(time)
        return distance / np.sqrt(1 + distance * distance)


def completed(vols: np.ndarray, grid: Grid, model: Calibrated | None) -> tuple[np.ndarray, int]:
    """Surfaces with each missing vol taken from the node's model, and the number that had one."""
    if vols.min() > 0 and vols.max() < np.inf:
        return vols, 0
    missing = ~((vols > 0) & (vols < np.inf))
    if model is None:
        raise InputError(
            "a surface has a vol that is missing or not positive: give a calibrator to fill it in"
        )
    nodes, vols = np.flatnonzero(missing.any(axis=(1, 2))), vols.copy()
    vols[missing] = model.surfaces(grid, nodes)[missing[nodes]]
    return vols, len(nodes)
