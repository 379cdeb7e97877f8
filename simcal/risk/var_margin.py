"""Initial margin as a quantile of a netting set's change over the margin period, from its Greeks.

It is a filtered simulation. The scenario's joint moves over one margin period from day 0 are measured in
units of day 0's vols, and are applied at each node in units of that node's own. With s = short ATM vol x
sqrt(period), cash delta D and cash gamma G, the change for a draw (z, w) is

    sum over underlyings of  D s z + (D + G) s^2 z^2 / 2 + sum over expiries of  vega x ATM vol x w,

less its mean, since a discounted value is a martingale.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from simcal.kernels.jit import kernel
from simcal.market.grid import Grid, at_the_money
from simcal.risk.blends import add_multiple
from simcal.scenarios.scenario import Scenario

_DRAWS, _SPOT_DRAWS = 2048, 2**16
_NODES = 256  # whose changes are sorted at once


def atm_vols(vols: np.ndarray, grid: Grid) -> np.ndarray:
    return at_the_money(grid.log_strikes(vols), vols)


def draws(scenario: Scenario, names: Sequence[str]) -> dict[str, np.ndarray]:
    """For each underlying, the factors z, z^2 and w by expiry, less their means: (factor, draw).

    The scenario's one date is the margin period. Each z takes the quantile of its rank in a larger sample.
    """
    today, found = scenario.today(), {}
    few, many = (next(scenario.steps(count, names=names)) for count in (_DRAWS, _SPOT_DRAWS))
    for name in names:
        before, after = (atm_vols(step[name].implied_vol, scenario.grid) for step in (today, few))
        logs = np.log(many[name].spot / many[name].forward)
        ranks = logs[:_DRAWS].argsort(kind="stable").argsort()
        z = np.quantile(logs, (ranks + 0.5) / _DRAWS) / (before[0, 0] * np.sqrt(few.time))
        factors = np.vstack([z, z * z, (after / before - 1).T])
        found[name] = factors - factors.mean(axis=1, keepdims=True)
    return found


def loadings(
    spot: np.ndarray, atm: np.ndarray, delta: np.ndarray, gamma: np.ndarray, vega: np.ndarray, period: float
) -> np.ndarray:
    """What each of one underlying's `draws` is multiplied by: (path, factor)."""
    size, cash = atm[:, 0] * np.sqrt(period), spot * delta
    return np.column_stack([cash * size, (cash + spot**2 * gamma) * size**2 / 2, vega * atm])


@kernel
def _changes(loads: np.ndarray, factors: np.ndarray) -> np.ndarray:
    changes = np.zeros((len(loads), factors.shape[1]), np.float32)
    for path in range(len(loads)):
        for factor in range(len(factors)):
            add_multiple(changes[path], loads[path, factor], factors[factor])
    return changes


def margin(loads: np.ndarray, factors: np.ndarray, quantile: float) -> np.ndarray:
    """(received or posted, path): the `quantile` of the rise in value, and of the fall."""
    place = min(quantile * _DRAWS - 0.5, _DRAWS - 1.0)
    below, share, found = min(int(place), _DRAWS - 2), place - min(int(place), _DRAWS - 2), []
    for first in range(0, len(loads), _NODES):
        ordered = np.sort(
            _changes(loads[first : first + _NODES].astype("f4", "C"), factors.astype("f4", "C"))
        )
        sides = np.array([ordered[:, [below, below + 1]], -ordered[:, [-1 - below, -2 - below]]], float)
        found.append((1 - share) * sides[..., 0] + share * sides[..., 1])
    return np.maximum(np.hstack(found), 0)
