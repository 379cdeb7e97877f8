"""How the underlyings of a real-world scenario hang together: they replay the same days of history."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from simcal.errors import InputError
from simcal.models.base import Model
from simcal.models.historical.model import FEWEST_STEPS, Historical
from simcal.scenarios.rates import Economy


def replayed_matrices(
    models: Mapping[str, Model], steps_per_year: int, correlated: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return history's correlations of the returns, and of the vols' moves that the returns leave open.

    These serve the pricing models at the nodes, and the spots between two steps. `correlated` says that the
    scenario was given a correlation of its own, which the paths could not honour.
    """
    moves = {name: each.moves for name, each in models.items() if isinstance(each, Historical)}
    first = next(iter(moves))
    for name in models:
        if name not in moves or not np.array_equal(moves[name].days, moves[first].days):
            raise InputError(
                f"{first} replays days of history, so {name} must replay the same: fit them together, as in "
                f"sc.Historical.fit({{{first!r}: ..., {name!r}: ...}}). Closes alone will do for one of them"
            )
    if correlated and len(models) > 1:
        raise InputError(
            "Historical underlyings move together as they did, so their correlation cannot be set or "
            "shifted: leave it out, or fit a stress `period`"
        )
    if steps_per_year < FEWEST_STEPS:
        raise InputError(f"Historical paths are daily, so steps_per_year must be at least {FEWEST_STEPS}")
    if len(models) == 1:
        return np.ones((1, 1)), np.ones((1, 1))
    returns, vols = [], []
    for each in moves.values():
        spot, vol = each.shocks[:, 0], each.shocks[:, 1:] @ each.loadings[:, 0].mean(axis=1)
        returns.append(spot)
        vols.append(vol - np.polyval(np.polyfit(spot, vol, 1), spot))
    # Rounded, since the last bits of a matrix product depend on the number of threads.
    spots, seconds = (np.corrcoef(each).round(9) for each in (returns, vols))
    return spots, seconds


def replaying(mixing: np.ndarray, economy: Economy, names: tuple[str, ...]) -> np.ndarray:
    """Return `mixing` with one second driver for all the underlyings, since that picks the days."""
    for name in names:
        for rate in economy.models:
            if economy.correlation(name, rate):
                raise InputError(
                    f"{name} replays days of history, so it cannot follow a rate's driver: "
                    "leave it out of rate_correlation"
                )
    rows, shared = [economy.keys.index(name) for name in names], mixing.copy()
    shared[1, rows] = mixing[1, min(rows)]
    return shared


def same_history(first: Model, second: Model) -> bool:
    """Tell whether two models come from one fit to a history, or neither from any."""
    ours, theirs = (each.moves if isinstance(each, Historical) else None for each in (first, second))
    return ours is theirs
