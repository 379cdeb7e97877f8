"""Chooses the expiries and strikes at which a node's model is priced, for options to be read between them.

This smile grid depends on the model and the date, and never on the trades or the scenario's grid. It comes in
bands of expiries, of which only those that a trade reaches are priced. tests/pricing/test_vanillas.py checks
the constants against each model's own prices.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from simcal.market.curves import Curve
from simcal.market.grid import MAX_EXPIRY, Grid
from simcal.models.base import Model
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.smiles import ExpiryAxis, Smiles

_Z = (-7, -5.2, -3.8, -2.7, -1.8, -1.1, -0.5, 0, 0.35, 0.7, 1.05, 1.45, 1.95, 2.6, 3.4, 4.5)
"""Strikes in ATM deviations. They are closest just above the money, where a skewed smile bends most."""
_BANDS = (
    (0.005, 0.018, 0.055, 0.15, 0.4, 0.95, 2.1),
    (3.4, 5.25),
    (7.3, 10),
    (14,),
    (20,),
    (30,),
    (MAX_EXPIRY,),
)
"""Expiries in years: nearly even in their logarithm, in which total variance is smooth."""
_JUMP = 2.0
"""A forward variance that changes by this factor marks an event, such as earnings."""
_EVENT_HORIZON, _MOST_KINKS = 1.0, 10
"""Events get expiries of their own for this many years and kinks. Later ones hardly bend a smile."""
_SOONEST = 1e-3
"""The years to the first kink that counts. A nearer expiry would hold too little variance to price."""


class SmileGrid:
    """Holds the grid for the nodes at `time` of a model whose day-0 forward variance is `curve`.

    Its clock is that curve's integral, in which total variance is smooth. A smile's shape still has a kink
    at each end of an event, so those ends are among the expiries.
    """

    def __init__(self, curve: Curve, time: float) -> None:
        self._curve, self._time = curve, time
        lags, jumps = np.array(curve.times[:-1]) - time, abs(np.diff(np.log(curve.values))) > np.log(_JUMP)
        kinks = lags[jumps & (lags > _SOONEST) & (lags < _EVENT_HORIZON)][:_MOST_KINKS]
        # A smile's shape moves as fast after a kink as after the node, so expiries start afresh from each.
        expiries, stops = np.array(_BANDS[0]), np.append(kinks, _BANDS[0][-1])
        stretches = zip(np.append(0, kinks), stops, strict=True)
        first = np.concatenate(
            [[*(start + expiries[1.3 * expiries < stop - start]), stop] for start, stop in stretches]
        )
        self._kinks, self._total_so_far = kinks, curve.integral(time)
        self._bands = [_band(tuple(first.tolist())), *map(_band, _BANDS[1:])]
        self._joined: dict[int, tuple[Grid, ExpiryAxis]] = {}

    def clock(self, remaining: np.ndarray) -> np.ndarray:
        """Return the day-0 curve's total variance over the `remaining` years."""
        return np.maximum(self._curve.integral(self._time + remaining) - self._total_so_far, 1e-30)

    def bands_to(self, remaining: float) -> int:
        """Count the bands that are needed to reach an expiry."""
        return 1 + sum(remaining > band[-1] + SAME_TIME for band in _BANDS[:-1])

    def smiles(self, vols_on: Callable[[Grid], np.ndarray], bands: int) -> Smiles:
        """Price the first `bands` with `vols_on`, and return the smiles through them."""
        grids = self._bands[:bands]
        if bands not in self._joined:
            grid = _band(sum((each.expiries for each in grids), ()))
            expiries, ends = grid.arrays[0], np.cumsum([each.shape[0] for each in grids]) - 1
            axis = ExpiryAxis.through(
                self.clock(expiries), expiries.searchsorted(self._kinks).tolist(), ends.tolist()
            )
            self._joined[bands] = grid, axis
        return Smiles([vols_on(each) for each in grids], *self._joined[bands])


@functools.lru_cache(64)
def _band(expiries: tuple[float, ...]) -> Grid:
    return Grid(expiries, z=_Z)


_shared = functools.lru_cache(2**13)(SmileGrid)
_CALENDAR = SmileGrid(Curve([1], [1]), 0.0)


def smile_grid_of(model: Model | None, time: float) -> SmileGrid:
    """Return the grid at `time`. Its clock is the model's variance curve, or else the calendar."""
    fields = () if model is None else vars(model).values()
    curves = [each for each in fields if isinstance(each, Curve) and min(each.values) > 0]
    # From its last piece on, a curve looks the same from every date.
    return _shared(curves[0], min(time, (0.0, *curves[0].times)[-2])) if curves else _CALENDAR
