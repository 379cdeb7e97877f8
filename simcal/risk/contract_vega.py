"""The vega of the trades that need a model.

All of a node's vols are raised, its model is fitted again, and the vega regressions are read under both
models with the run's own state of each trade. The difference is put at the trade's vega horizon. A node that
no regression covers is simulated instead, on the same paths under lower and higher vols.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from simcal.calibration.direct import DirectNet
from simcal.kernels.jit import kernel
from simcal.market.grid import Grid
from simcal.pricing.regression.contracts import ContractBlock, VegaBlock
from simcal.pricing.valuer import MarketState
from simcal.risk.greeks import Changes, Valued
from simcal.simulation.forks import around, innermost
from simcal.simulation.plan import Plan
from simcal.state.shifted_fits import ShiftedNodes

_BUMP = 0.002  # well above the rounding of float32 values, and the tolerance of a fit
_SIMULATED_BUMP = 0.005  # each way, since a narrow bump takes too few inner paths across a barrier
_FITTING = threading.Lock()


class ContractVega:
    """For one block of paths."""

    def __init__(self, plan: Plan) -> None:
        with _FITTING:  # a run without SIMM leaves them until a block asks for vega
            self._regressions = plan.fit_slopes("vega", range(len(plan.underlyings)))
        self._plan, self._shifted = plan, ShiftedNodes(plan)

    def __call__(self, vega: np.ndarray, changes: Changes, names: Sequence[str], places: np.ndarray) -> None:
        """Add to `vega` (place, expiry, path) that to the vols of `names`, at each trade's place but -1."""
        horizons, uncovered = np.zeros(changes.shape), np.zeros(changes.shape, bool)
        due = [each for each in changes.blocks if self._is_due(each, places)]
        if not due:
            return
        readers = [VegaBlock(innermost(each.block), self._regressions, horizons, uncovered) for each in due]
        blocks = [
            each._replace(block=around(each.block, new)) for each, new in zip(due, readers, strict=True)
        ]
        rows = np.concatenate([each.rows for each in blocks])
        values = functools.partial(self._values, changes, blocks, names)
        # Most calibrators move on a little from their own answer, so the base is then fitted again too.
        repeats = isinstance(self._plan.calibrator, DirectNet) and not changes.models.has_given_fits
        base = values(None if repeats else 0.0)
        slopes = (values(_BUMP) - base) / _BUMP
        if uncovered.any():
            for each in readers:
                each.simulates = True
            wide = (values(_SIMULATED_BUMP) - values(-_SIMULATED_BUMP)) / (2 * _SIMULATED_BUMP)
            slopes = np.where(uncovered, wide, slopes)
        _add_at_horizons(vega, rows[places[rows] >= 0], places, slopes, horizons, self._plan.bumps.vega_times)

    def _is_due(self, valued: Valued, places: np.ndarray) -> bool:
        is_fitted = self._plan.calibrator is not None
        return (
            is_fitted
            and isinstance(innermost(valued.block), ContractBlock)
            and (places[valued.rows] >= 0).any()
        )

    def _values(
        self, changes: Changes, blocks: Sequence[Valued], names: Sequence[str], shift: float | None
    ) -> np.ndarray:
        def move(market: MarketState, _: Grid) -> MarketState:
            if shift is None:
                return market
            moved = self._shifted(changes.models, {name: market.underlyings[name] for name in names}, shift)
            return dataclasses.replace(market, underlyings={**market.underlyings, **moved})

        return changes.revalued(blocks, move)


@kernel
def _add_at_horizons(
    vega: np.ndarray, rows: np.ndarray, places: np.ndarray, slopes: Any, horizons: Any, expiries: np.ndarray
) -> None:
    """Split each slope linearly between the two expiries around its horizon, or give it to the end one."""
    for row in rows:
        for path in range(slopes.shape[1]):
            after, years = 0, horizons[row, path]
            while after < len(expiries) - 1 and expiries[after] < years:
                after += 1
            before = max(after - 1, 0)
            share = max(expiries[after] - years, 0.0) / (expiries[after] - expiries[before]) if after else 0.0
            vega[places[row], before, path] += share * slopes[row, path]
            vega[places[row], after, path] += (1 - share) * slopes[row, path]
