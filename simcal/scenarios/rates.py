"""Stochastic rates and several currencies in a scenario.

Each process is written in the risk-neutral measure of its own currency, and paths are in that of the base. So
the driver of a foreign asset or rate gets the drift -(its covariance with the price of its currency in the
base). A spot is its process, times its day-0 forward, times what its currency's account has earned beyond the
day-0 curve; an FX rate is also divided by the same for the foreign currency.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError, number
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES, Pack, View, lanewise, pack_rows, span
from simcal.market.currencies import Currencies
from simcal.market.rates import HullWhite
from simcal.models.process import Process

_POINTS, _WEIGHTS = np.polynomial.legendre.leggauss(5)


class Rate(NamedTuple):
    """Stands for a currency's short rate among the names of underlyings."""

    currency: str | None


class RateProcess:
    """Exact steps of a Hull-White state x and of its integral, which are a state's two rows.

    The first normal is the driver's move over the step. The second is what that leaves open of the integral.
    """

    def __init__(self, model: HullWhite, times: np.ndarray) -> None:
        self.model, self.times, lengths = model, times, np.diff(times)
        edges = np.union1d(times, [end for end in model.vol_curve.times if times[0] < end < times[-1]])
        halves, firsts = 0.5 * np.diff(edges)[:, None], edges.searchsorted(times[:-1])
        points = edges[:-1, None] + halves * (1 + _POINTS)
        left = times[times.searchsorted(edges[:-1], "right"), None] - points
        vols, kept = model.vol_curve(points), np.array([np.exp(-model.reversion * left), model.loading(left)])

        def integrals(values: np.ndarray) -> np.ndarray:
            return np.add.reduceat((values * halves * _WEIGHTS).sum(axis=-1), firsts, axis=-1)

        drifts = integrals(kept * model.state_variance(points))
        loadings = integrals(kept * vols) / np.sqrt(lengths)
        rests = np.sqrt(np.maximum(integrals((kept * vols) ** 2) - loadings**2, 0))
        rests[0] *= -np.sign(model.reversion)  # since x + reversion x its integral follows the driver alone
        pulls = np.expm1(-model.reversion * lengths), model.loading(lengths)
        # A step adds pull x + drift + loading x first normal + rest x second normal to each of the two rows.
        self._table = np.ascontiguousarray(np.concatenate([pulls, drifts, loadings, rests]).T, np.float32)
        self._variances = integrals(vols**2) / lengths

    jump_variance = 0.0

    def start(self, tiles: int) -> np.ndarray:
        return pack_rows(2 * tiles).reshape(tiles, 2, LANES)

    def branch(self, step: int, times: np.ndarray) -> RateProcess:
        return RateProcess(self.model, times)

    def advance(self, state: np.ndarray, steps: range, first: Any, second: Any, skipped: int, _: Any) -> None:
        _advance(state, self._table[steps.start : steps.stop], first, second, skipped)

    def mean_variance(self, state: np.ndarray, step: int, horizon: float) -> float:
        return self._variances[step]


@lanewise
def _steps(state: View, table: View, first: View, second: View, skipped: Pack) -> None:
    for i in span(table.shape[0]):
        terms = state[0, 0:], 1, first[skipped + i, 0:], second[skipped + i, 0:]
        for row in range(2):
            state[row, 0:] += sum(term * table[i, 2 * j + row] for j, term in enumerate(terms))


@kernel
def _advance(
    state: np.ndarray, table: np.ndarray, first: np.ndarray, second: np.ndarray, skipped: int
) -> None:
    for tile in range(len(state)):
        _steps(state[tile], table, first[tile], second[tile], skipped)


class Economy:
    """How a scenario's underlyings hang together through rates and FX.

    `keys` are the underlyings and the stochastic `Rate`s, in an order in which they can be stepped.
    """

    def __init__(
        self, currencies: Currencies, drivers: tuple[np.ndarray, ...], rate_correlation: Any
    ) -> None:
        self.currencies, names = currencies, list(currencies.of)
        self.models = {Rate(name): each.model for name, each in currencies.items() if each.model}
        fx = list(dict.fromkeys(name for each in currencies.values() for name, _ in each.route))
        self.keys: list[Any] = [*fx, *self.models, *(name for name in names if name not in fx)]
        self._places = {key: i for i, key in enumerate(self.keys)}
        self.matrices = np.array([np.eye(len(self.keys))] * 2)
        """Of the first and the second drivers, in the order of `keys`."""
        places = np.array([self._places[name] for name in names])
        self.matrices[:, places[:, None], places] = drivers
        self._set_rate_correlations(rate_correlation)

    def drifts(self, processes: Mapping[str, Process]) -> dict[Any, list[tuple[str, float]]]:
        """Return by key the FX rates whose spot loadings move its first normal, with their weights."""

        def covariance(key: Any, fx: str) -> float:
            """Return the two steps' covariance over their loadings. Skew adds to their drivers' own."""
            both = self.matrices[:, self._places[key], self._places[fx]]
            bends = (
                0 if isinstance(key, Rate) else processes[key].spot_curvature * processes[fx].spot_curvature
            )
            return float(both[0] + 2 * np.sum(bends * np.outer(both, both)))

        return {
            key: [(fx, -power * covariance(key, fx)) for fx, power in self._route(key)] for key in self.keys
        }

    def _route(self, key: Any) -> tuple[tuple[str, int], ...]:
        return self.currencies[self.currency_of(key)].route

    def currency_of(self, key: str | Rate) -> str | None:
        """Return the currency in whose risk-neutral measure a process is written."""
        return key.currency if isinstance(key, Rate) else self.currencies.of[key]

    def moving(self, names: Sequence[str], currency: str | None) -> tuple[str, ...]:
        """Return `names`, and then the FX rates that give them or their rates a drift in `currency`."""
        keys: list[str | Rate] = [*names, *(rate for name in names for rate, _ in self.accounts(name))]
        pairs = (pair for key in keys for pair in self.currencies.route(self.currency_of(key), currency))
        return tuple(dict.fromkeys([*names, *pairs]))

    def correlation(self, first: Any, second: Any) -> float:
        return float(self.matrices[0, self._places[first], self._places[second]])

    def accounts(self, name: str) -> list[tuple[Rate, int]]:
        """Return the stochastic rates at which an underlying grows, with their signs."""
        both = [(self.currencies.of[name], 1)]
        if name in self.currencies.pairs:
            foreign, _ = self.currencies.pairs[name]
            both.append((foreign, -1))
        return [(Rate(currency), sign) for currency, sign in both if Rate(currency) in self.models]

    def needed(self, wanted: list[Any]) -> list[Any]:
        """Return these keys, and all that their paths depend on."""
        found = [
            *wanted,
            *(rate for key in wanted if not isinstance(key, Rate) for rate, _ in self.accounts(key)),
        ]
        found += [name for key in found for name, _ in self._route(key)]
        return sorted(set(found), key=self._places.__getitem__)

    def _key(self, name: Any) -> Any:
        rate = Rate(None if name == "rate" and self.currencies.base is None else name)
        matches = [key for key in (rate, name) if key in self.keys]
        if len(matches) != 1:
            known = ", ".join(
                str(key.currency or "rate") if isinstance(key, Rate) else key for key in self.keys
            )
            raise InputError(
                f"{name!r} in rate_correlation must be an underlying or a currency with a rate model: {known}"
            )
        return matches[0]

    def _set_rate_correlations(self, given: Any) -> None:
        if given is None:
            return
        if not (isinstance(given, Mapping) and all(type(pair) is tuple and len(pair) == 2 for pair in given)):
            raise InputError('rate_correlation must map pairs to numbers, as in {("EUR", "SPX"): 0.3}')
        for pair, value in given.items():
            first, second = map(self._key, pair)
            if first == second or not (first in self.models or second in self.models):
                raise InputError(
                    f"{pair} in rate_correlation must pair a currency's rate with something else"
                )
            if given.get(pair[::-1], value) != value:
                raise InputError(f"rate_correlation gives {pair} two values")
            i, j = self.keys.index(first), self.keys.index(second)
            self.matrices[0, i, j] = self.matrices[0, j, i] = number(
                f"rate_correlation of {pair}", value, -1, 1
            )
        if (lowest := np.linalg.eigvalsh(self.matrices[0])[0]) < -1e-9:
            raise InputError(
                "rate_correlation does not fit the correlations of the underlyings: together they are not "
                f"positive semi-definite (an eigenvalue is {lowest:.3g}). Pairs that are left out count as 0"
            )
