"""Computes exposure from trade values that were found elsewhere."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, floats, increasing
from simcal.risk.exposure.figures import Exposure
from simcal.risk.exposure.netting import Netting, asked
from simcal.risk.exposure.summary import summarise
from simcal.risk.exposure.tally import Tally, Values
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.netting import NettingSet
from simcal.trades.portfolio import Portfolio
from simcal.trades.trades import Trade


def exposure_from_cube(
    values: ArrayLike,
    times: ArrayLike,
    trades: Mapping[str, str],
    netting_sets: Sequence[NettingSet] = (),
    *,
    discount: ArrayLike | None = None,
    **settings: Any,
) -> Exposure:
    """Compute exposure from `values` (trade, time, path).

    `times` starts at 0, and `trades` maps each trade's id to its netting set.

    `discount` is (time,) or (time, path). Pass 1 for values that are already discounted, as ORE's are; PFE
    then is too. `settings` are the keywords of `Portfolio`. With a margin period, the output dates are those
    whose close-out date is in the cube as well. A cube knows no cash flows, so they count as paid.

    `netting_sets` give the credit and margin terms of the sets that `trades` names.

    >>> exposure_from_cube([[[1, 1], [4, -2]]], [0, 1], {"swap": "bank"}).epe
    array([[1., 2.]])
    """
    times, cube = increasing("times", times, 0), floats("values", values)
    if times[0] != 0 or len(times) < 2:
        raise InputError("a cube's times must start at 0 and have a later date")
    if cube.ndim != 3 or cube.shape[:2] != (len(trades), len(times)) or not cube.shape[2]:
        raise InputError(
            f"values must be shaped ({len(trades)} trades, {len(times)} times, path), not {cube.shape}"
        )
    held = [Trade(id, expiry=times[-1] + 1, netting_set=name) for id, name in trades.items()]
    portfolio = Portfolio(held, netting_sets, **settings)
    if portfolio.capital:
        raise InputError("a cube does not tell the terms of its trades, so it can give no capital")
    for terms in portfolio.netting_sets:
        if (terms.counterparty and terms.counterparty.is_dependent) or (
            terms.collateral and terms.collateral.currency
        ):
            raise InputError(
                f"a cube has no spots, so set {terms.id!r} can have no wrong-way risk or collateral currency"
            )
    if discount is None and any(asked(portfolio, terms) for terms in portfolio.netting_sets):
        raise InputError("XVA needs `discount`: the discount factors, or 1 if the values are discounted")
    factors = floats("discount", 1.0 if discount is None else discount)
    if factors.shape not in ((), cube.shape[1:2], cube.shape[1:]) or not np.all(factors > 0):
        raise InputError(f"discount must be positive and shaped {cube.shape[1:2]} or {cube.shape[1:]}")
    close_outs = times + np.array([[each.margin_period] for each in portfolio.netting_sets])
    found = times[np.searchsorted(times, close_outs - SAME_TIME).clip(max=len(times) - 1)]
    usable = (abs(found - close_outs) <= SAME_TIME).all(axis=0)
    if usable.sum() < 2 or not usable[0]:
        raise InputError(
            "the cube lacks the close-out dates, one margin period after day 0 and each output date"
        )
    factors = np.broadcast_to(factors.reshape(-1, 1) if factors.ndim < 2 else factors, cube.shape[1:])
    outputs, paths = times[usable], cube.shape[2]
    netting = Netting(portfolio, outputs, outputs, factors[usable].mean(axis=1), knows_flows=False)
    tally = Tally(netting, range(paths), paths)
    for i, time in enumerate(times.tolist()):
        tally.add(Values(time, factors[i], cube[:, i]))
    return summarise(netting, tally.sums())
