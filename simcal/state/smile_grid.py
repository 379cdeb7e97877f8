"""The expiries and strikes at which a node's model is priced, for options to be read between them.

The ladder depends on the model and the date, and never on the trades or the scenario's grid. It comes in
bands, of which only those that a trade reaches are priced.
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
_BANDS = (
    (0.005, 0.018, 0.055, 0.15, 0.4, 0.95, 2.1),
    (3.4, 5.25),
    (7.3, 10),
    (14,),
    (20,),
    (30,),
    (MAX_EXPIRY,),
)
_JUMP = 2.0  # a forward variance that changes by this factor marks an event, such as earnings
_EVENT_HORIZON, _MOST_KINKS = 1.0, 10  # later events are left to the clock
_SOONEST = 1e-3  # years to the first kink


class SmileGrid:
    """For the nodes at `time` of a model whose day-0 forward variance is `curve`.

    Its clock is that curve's integral, in which total variance is smooth. A smile's shape still has a kink
    at each end of an event, so those ends are rungs too.
    """

    def __init__(self, curve: Curve, time: float) -> None:
        self._curve, self._time = curve, time
        lags, jumps = np.array(curve.times[:-1]) - time, abs(np.diff(np.log(curve.values))) > np.log(_JUMP)
        kinks = lags[jumps & (lags > _SOONEST) & (lags < _EVENT_HORIZON)][:_MOST_KINKS]
        # A smile's shape moves as fast after a kink as after the node, so the rungs start afresh from each.
        rungs, stops = np.array(_BANDS[0]), np.append(kinks, _BANDS[0][-1])
        stretches = zip(np.append(0, kinks), stops, strict=True)
        first = np.concatenate(
            [[*(start + rungs[1.3 * rungs < stop - start]), stop] for start, stop in stretches]
        )
        self._kinks = kinks
        self._bands = [_band(tuple(first.tolist())), *map(_band, _BANDS[1:])]
        self._joined: dict[int, tuple[Grid, ExpiryAxis]] = {}

    def clock(self, remaining: np.ndarray) -> np.ndarray:
        totals = self._curve.integral(self._time + np.append(0, remaining))
        return np.maximum(totals[1:] - totals[0], 1e-30).reshape(np.shape(remaining))

    def bands_to(self, remaining: float) -> int:
        """How many bands reach an expiry."""
        return 1 + sum(remaining > band[-1] + SAME_TIME for band in _BANDS[:-1])

    def smiles(self, vols_on: Callable[[Grid], np.ndarray], bands: int) -> Smiles:
        grids = self._bands[:bands]
        if bands not in self._joined:
            grid = _band(sum((each.expiries for each in grids), ()))
            rungs, ends = grid.arrays[0], np.cumsum([each.shape[0] for each in grids]) - 1
            axis = ExpiryAxis.through(
                self.clock(rungs), rungs.searchsorted(self._kinks).tolist(), ends.tolist()
            )
            self._joined[bands] = grid, axis
        return Smiles([vols_on(each) for each in grids], *self._joined[bands])


@functools.lru_cache(64)
def _band(expiries: tuple[float, ...]) -> Grid:
    return Grid(expiries, z=_Z)


_shared = functools.lru_cache(2**13)(SmileGrid)
_CALENDAR = SmileGrid(Curve([1], [1]), 0.0)


def smile_grid_of(model: Model | None, time: float) -> SmileGrid:
    """The ladder at `time`. Its clock is the calendar, unless a field of the model is a variance curve."""
    fields = () if model is None else vars(model).values()
    curves = [each for each in fields if isinstance(each, Curve) and min(each.values) > 0]
    return _shared(curves[0], time) if curves else _CALENDAR
