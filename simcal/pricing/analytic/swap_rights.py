"""Values the right to enter one of several swaps under Hull-White rates, as the bonds that replicate it.

A swap is a list of bonds. The right holds of each bond its amount times the chance, in that bond's forward
measure, of getting it. Those holdings depend on the model's state alone, and are found once, from the last
exercise back. A node's value is its own bonds times the holdings at the state that its curve implies.

That is exact on the model's curves. On any other, such as a host's or a bumped one, it is right to first
order, since the holdings are the derivatives by the bonds. With one exercise it is Jamshidian's formula.

For an exercise at T, with B the bonds' loadings from T, the state x(T) is normal in T's forward measure. Its
mean m is what a node's curve implies, and its variance v. In a bond's own measure the mean is m - B v.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.market.curves import Curve
from simcal.market.rates import HullWhite
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.smiles import path_sums
from simcal.trades.swaps import Cash, Growth

# In standard deviations of the state. tests/pricing/test_rate_options.py checks the grid against QuantLib.
_STATES = np.linspace(-7, 7, 449)
LEAST_VARIANCE = 1e-20  # stands for none, so that a chance is 0 or 1


class _Right(NamedTuple):
    """One exercise date. Arrays are by bond, for those that are due from then on."""

    time: float
    maturities: np.ndarray
    amounts: np.ndarray
    """Of the swap that exercise gives."""
    loadings: np.ndarray
    """(bond, 1)."""
    variance: float
    """Of the state at this time, from day 0."""
    forward_logs: np.ndarray
    """(bond, 1): the log bonds at this time that day 0's curve implies."""
    weights: np.ndarray
    """(bond, 1): m is the sum of these times the log bonds' moves. They add up to 0."""
    boundary: float = 0.0
    """The state beyond which the holder exercises."""
    steps: np.ndarray | None = None
    """(bond, 1): what each holding gains at the boundary."""
    rest: np.ndarray | None = None
    """(bond, state): the holdings without that step, which are continuous. None for the last exercise."""


class SwapRights:
    """The right to get `swaps[k]` at `times[k]`, once. `side` is 1 if they gain from higher rates, or -1."""

    def __init__(
        self,
        times: np.ndarray,
        swaps: Sequence[Sequence[Cash | Growth]],
        side: int,
        model: HullWhite,
        curve: Curve,
    ) -> None:
        self.times, self._side, self._model = times, side, model
        bonds = [_as_bonds(legs, curve) for legs in swaps]
        maturities = np.unique(np.concatenate([own for own, _ in bonds]))
        self._rights: list[_Right] = []
        for time, (own, amounts) in zip(times[::-1].tolist(), bonds[::-1], strict=True):
            due = maturities[maturities >= time - SAME_TIME]
            right = self._right(time, due, np.bincount(due.searchsorted(own), amounts, len(due)), curve)
            self._rights.insert(0, self._decided(right))

    def _right(self, time: float, maturities: np.ndarray, amounts: np.ndarray, curve: Curve) -> _Right:
        loadings, logs = (
            self._model.loading(maturities - time),
            curve.integral(time) - curve.integral(maturities),
        )
        received, paid = (np.maximum(sign * amounts, 0) * np.exp(logs) for sign in (1, -1))
        if not (received.any() and paid.any()):
            raise InputError(f"the swap that it enters at {time:g} years does not both pay and receive")
        # So the state that is read from any curve gives the swap its value there.
        weights = received / received.sum() - paid / paid.sum()
        weights /= -(weights * loadings).sum()
        variance = max(float(self._model.state_variance(time)), LEAST_VARIANCE)
        return _Right(time, maturities, amounts, loadings[:, None], variance, logs[:, None], weights[:, None])

    def _decided(self, right: _Right) -> _Right:
        """Find where exercise is worth more than the later rights, which are known already."""
        states = _STATES * np.sqrt(right.variance)
        logs = right.forward_logs - right.loadings * (states + right.loadings * right.variance / 2)
        kept = np.zeros_like(logs)
        if self._rights:
            later = slice(-len(self._rights[0].maturities), None)
            kept[later] = self.holdings(0, right.time, logs[later])
        gains = path_sums((right.amounts[:, None] - kept) * np.exp(logs))[:: self._side]
        last = np.flatnonzero(np.append(True, gains <= 0))[-1]  # the first state from which on it gains
        if 0 < last < len(gains):
            pair = slice(last - 1, last + 1)
            boundary = float(np.interp(0, gains[pair], states[:: self._side][pair]))
        else:
            boundary = self._side * (np.inf if last else -np.inf)
        at_boundary = np.array([[np.interp(boundary, states, each)] for each in kept])
        rest = np.where(self._side * (states - boundary) > 0, at_boundary, kept) if self._rights else None
        return right._replace(boundary=boundary, steps=right.amounts[:, None] - at_boundary, rest=rest)

    def maturities(self, k: int) -> np.ndarray:
        """Return the bonds whose logs (bond, path) the methods below take, for exercise k."""
        return self._rights[k].maturities

    def _state(self, right: _Right, time: float, logs: np.ndarray) -> tuple[np.ndarray, float]:
        """Return m and v."""
        decay = np.exp(-2 * self._model.reversion * (right.time - time))
        known = decay * float(self._model.state_variance(time))
        moves = logs - right.forward_logs + right.loadings**2 * known / 2
        return path_sums(right.weights * moves), max(right.variance - known, LEAST_VARIANCE)

    def exercise(self, k: int, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return where the holder exercises at time k, and what the swap is worth then."""
        right = self._rights[k]
        value = path_sums(right.amounts[:, None] * np.exp(logs))
        if right.rest is None:
            return value > 0, value
        return self._side * (self._state(right, right.time, logs)[0] - right.boundary) > 0, value

    def holdings(self, k: int, time: float, logs: np.ndarray) -> np.ndarray:
        """Return the bonds (bond, path) that replicate the rights from k on, at an earlier `time`."""
        from scipy.ndimage import gaussian_filter1d
        from scipy.special import ndtr

        right = self._rights[k]
        mean, variance = self._state(right, time, logs)
        means = mean - right.loadings * variance
        held = right.steps * ndtr(self._side * (means - right.boundary) / np.sqrt(variance))
        if right.rest is None:
            return held
        cell, last = (_STATES[1] - _STATES[0]) * np.sqrt(right.variance), len(_STATES) - 1
        # Reading straight between two states adds a sixth of a cell's square to the variance.
        width = np.sqrt(max(variance / cell**2 - 1 / 6, LEAST_VARIANCE))
        table = gaussian_filter1d(right.rest, width, mode="nearest", truncate=6)
        places = (means / cell + last / 2).clip(0, last)  # far out, the holdings are those of a swap, or none
        below = np.minimum(places.astype(int), last - 1)
        low, high = (np.take_along_axis(table, each, axis=1) for each in (below, below + 1))
        return held + low + (places - below) * (high - low)


def _as_bonds(legs: Sequence[Cash | Growth], curve: Curve) -> tuple[np.ndarray, np.ndarray]:
    """Return the maturities and amounts of the bonds that a swap is worth before it starts.

    A period that is paid late is worth P(s) P(p) / P(e), which is taken to first order around day 0's curve.
    """
    found = []
    for leg in legs:
        if isinstance(leg, Cash):
            found.append((leg.times, leg.amounts))
            continue
        value = leg.amounts * np.exp(
            curve.integral(leg.ends) - curve.integral(leg.starts) - curve.integral(leg.times)
        )
        for times, sign in ((leg.starts, 1), (leg.times, 1), (leg.ends, -1)):
            found.append((times, sign * value * np.exp(curve.integral(times))))
    times, amounts = map(np.concatenate, zip(*found, strict=True))
    return times, amounts
