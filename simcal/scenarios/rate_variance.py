"""What stochastic rates add to an underlying's implied vols.

A forward is the spot over a bond, so its log is the model's plus a normal R. Let u be the variance of R, and
c sqrt(T) its covariance with the spot's driver at the expiry T. Under Black-Scholes, a deviation
d = vol sqrt(T) then becomes exactly

    sqrt(d^2 + 2 c d + u).

With a smile, that rule is applied at fixed z, and misses a part of what rates add. The miss is measured
once, on pilot paths of the model, by expiry, by z, and by the rates' share sqrt(u) / (sqrt(u) + the ATM d).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from simcal.kernels.black import black_price, implied_vol
from simcal.kernels.jit import helper, kernel
from simcal.lazy import lazy
from simcal.market.grid import Grid, at_the_money
from simcal.market.rates import HullWhite, quadrature
from simcal.models.base import Model, checked_points
from simcal.scenarios import sobol
from simcal.scenarios.drivers import Drivers
from simcal.scenarios.rates import Economy, Rate, RateProcess
from simcal.scenarios.timeline import step_times
from simcal.scenarios.walk import Walk

_PATHS, _MOST_STEPS = 8192, 250
_EXPIRIES = np.array([0.5, 2.5, 10])
_SHARES = np.array([0.15, 0.35, 0.6])
_Z = np.array([-2.5, -1.2, -0.5, 0, 0.5, 1, 1.5])
_FINE_STEP = 0.05
_FINE_Z = np.arange(_Z[0], _Z[-1] + 0.01, _FINE_STEP)
_LEAST_HITS = 50  # pilot paths beyond a strike; with fewer, the nearest strike stands in


class RateVariance:
    """The vols of one underlying with rates included: at nodes by `added`, and on day 0 as its model's.

    Without a `model`, as on a host's scenarios, the rule goes uncorrected.
    """

    def __init__(
        self, economy: Economy, name: str, model: Model | None = None, steps_per_year: int = _MOST_STEPS
    ) -> None:
        self.model, self._steps_per_year = model, min(steps_per_year, _MOST_STEPS)
        rates, signs = zip(*economy.accounts(name), strict=True)
        self._models = [economy.models[rate] for rate in rates]
        self._with_spot = np.array([economy.correlation(rate, name) for rate in rates]) * signs
        among = np.array([[economy.correlation(a, b) for a in rates] for b in rates])
        self._among = among * np.outer(signs, signs)
        self._kept: dict[tuple[float, Grid], tuple[np.ndarray, np.ndarray]] = {}

    def _key(self) -> tuple[object, ...]:
        return (
            self.model,
            self._steps_per_year,
            *self._models,
            self._with_spot.tobytes(),
            self._among.tobytes(),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RateVariance) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _moments(self, time: float, expiry: float) -> tuple[float, float, float]:
        """Return u, c, and R's loading on the tilt of the spot's driver: how much of its move came early."""
        times, weights = quadrature(time, time + expiry, *self._models)
        vols = np.array([model.bond_vol(times, time + expiry) for model in self._models])
        along = np.einsum("r,rt->t", self._with_spot, vols) * weights / math.sqrt(expiry)
        tilt = math.sqrt(3) * (1 - 2 * (times - time) / expiry)
        return np.einsum("rs,rt,st,t", self._among, vols, vols, weights), along.sum(), (along * tilt).sum()

    @lazy
    def _misses(self) -> Any:
        """A spline in z of (expiry, power). The relative miss is s (1 - s) times a quadratic in share s."""
        from scipy.interpolate import CubicSpline

        if self.model is None:
            return CubicSpline(_Z, np.zeros((len(_Z), len(_EXPIRIES), len(_SHARES))))
        times, driver = step_times(_EXPIRIES, self._steps_per_year), HullWhite(0, 0.01)
        processes = {"spot": self.model.process(times), Rate(None): RateProcess(driver, times)}
        walk = Walk(processes, Drivers(0, np.ones((2, 2, 1)), times, sobol.knot_steps(times, _EXPIRIES)), {})
        start = walk.start(range(_PATHS), processes)
        (logs,), (level, integral) = walk.first_rows(start, _EXPIRIES, walk.cells(start)).values()
        table = []
        for i, expiry in enumerate(_EXPIRIES):
            move, tilt = ((x - x.mean()) / x.std() for x in (level[i], 2 * integral[i] / expiry - level[i]))
            u, *loadings = self._moments(0.0, expiry)
            known = (
                (loadings[0] * move + loadings[1] * tilt) / math.sqrt(u or 1),
                loadings[0] / math.sqrt(u or 1),
            )
            # The same estimate under Black-Scholes is all sampling error, and much of that is shared.
            size = math.sqrt(-2 * np.mean(logs[i] - np.log(np.exp(logs[i]).mean())))
            table.append(
                _measured_misses(logs[i].astype(float), *known) - _measured_misses(size * move, *known)
            )
        powers = np.linalg.inv(np.vander(_SHARES, increasing=True) * (_SHARES * (1 - _SHARES))[:, None])
        return CubicSpline(_Z, np.einsum("ps,esz->zep", powers, table), bc_type="clamped")

    def _terms(
        self, time: float, expiries: np.ndarray
    ) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """Return u and c as (expiry, 2), and the miss's coefficients (expiry, power, point) at `z`."""
        terms = np.array([self._moments(time, expiry)[:2] for expiry in expiries])
        hats = np.array(
            [np.interp(np.log(expiries), np.log(_EXPIRIES), unit) for unit in np.eye(len(_EXPIRIES))]
        )
        return terms, lambda z: np.einsum(
            "ke,ejkp->epj", hats, self._misses(np.clip(z, _Z[0], _Z[-1])), order="C"
        )

    def added(self, vols_on: Callable[[Grid], np.ndarray], grid: Grid, time: float) -> np.ndarray:
        """Nodes' surfaces (path, expiry, strike) with rates, from a function that gives them without."""
        expiries, strikes, atm = grid.arrays
        if all(len(model.vol_curve.times) == 1 for model in self._models):
            time = 0.0  # constant vols add the same on every date
        if (time, grid) not in self._kept:
            terms, misses_at = self._terms(time, expiries)
            self._kept[time, grid] = (
                terms,
                misses_at(strikes if atm >= 0 else _FINE_Z + 0 * expiries[:, None]),
            )
        terms, misses = self._kept[time, grid]
        if atm >= 0:
            return _added_on_z(vols_on(grid), np.sqrt(expiries), atm, terms, misses)
        levels = vols_on(Grid(expiries, z=[0]))[:, :, 0]
        return _added_on_strikes(vols_on(grid), levels, np.sqrt(expiries), strikes[0], terms, misses)

    def _rule_undone(self, time: float, expiries: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return the rule's inverse for deviations (..., expiry, point). It gives 0 where there is none."""
        u, c = np.array([self._moments(time, expiry)[:2] for expiry in expiries]).T[..., None]
        return lambda total: np.maximum(np.sqrt(np.maximum(total**2 + (c * c - u), 0)) - c, 0)

    def spot_variances(self, totals: np.ndarray, expiries: np.ndarray, time: float) -> np.ndarray:
        """Return the spot's own part of the forwards' total variances (expiry, path)."""
        return self._rule_undone(time, expiries)(np.sqrt(totals)) ** 2

    def removed(self, vols: np.ndarray, grid: Grid, time: float) -> np.ndarray:
        """Undo `added`. A vol that is lower than the rates alone would make it becomes NaN."""
        roots, undone = np.sqrt(grid.times)[:, None], self._rule_undone(time, grid.times)

        def by_rule(totals: np.ndarray) -> np.ndarray:
            plain = undone(totals * roots) / roots
            return np.where(plain > 0, plain, np.nan).astype(np.float32)

        first = by_rule(vols)
        if grid.axis == "delta":
            return first
        # The rule misses a few percent, so one correction is enough.
        again = self.added(
            lambda on: first if on == grid else at_the_money(grid.log_strikes(first), first)[..., None],
            grid,
            time,
        )
        return np.where(np.isfinite(again), by_rule(vols * vols / again), first)

    def implied_vol(self, expiry: ArrayLike, moneyness: ArrayLike) -> np.ndarray:
        assert self.model
        expiries, log_strikes = np.broadcast_arrays(*checked_points(expiry, moneyness)[:2])
        distinct, rows = np.unique(expiries.ravel(), return_inverse=True)
        (terms, misses), roots = self._terms(0.0, distinct), np.sqrt(distinct)
        table, atm = misses(_FINE_Z + 0 * roots[:, None]), self.model.implied_vol(distinct, 1.0) * roots
        shares = np.sqrt(terms[:, 0]) / (np.sqrt(terms[:, 0]) + atm)

        def with_rates(deviations: np.ndarray, z: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return _at_points(deviations, z, rows, shares, terms, table)

        z = log_strikes.ravel() / with_rates(atm, 0 * atm, np.arange(len(atm)))[rows]
        plain = self.model.implied_vol(distinct[rows], np.exp(z * atm[rows])) * roots[rows]
        return (with_rates(plain, z, rows) / roots[rows]).reshape(expiries.shape)[()]

    def surface(self, grid: Grid | str = "default") -> np.ndarray:
        return Grid.of(grid).sample(lambda plain: Model._surface(self, plain))  # type: ignore[arg-type]


def _measured_misses(logs: np.ndarray, known: np.ndarray, correlation: float) -> np.ndarray:
    """Measure the misses (share, z) on pilot log spots. R / sqrt(u) is `known` plus a normal."""
    spots = np.exp(logs) / np.exp(logs).mean()
    rest = math.sqrt(max(1 - known.var(), 0))

    def deviations(root: float, log_strikes: np.ndarray) -> np.ndarray:
        bonds, strikes = np.exp(-root * known), np.exp(log_strikes)
        payoffs = black_price(
            max(root * rest, 1e-5), spots, strikes[:, None] * bonds / bonds.mean(), 1, strikes[:, None] >= 1
        )
        return implied_vol(payoffs.mean(axis=1), 1, strikes, 1, strikes >= 1)

    atm = deviations(0, np.zeros(1))[0]
    reached = ((np.log(spots) - atm * _Z[:, None]) * np.sign(_Z)[:, None] >= 0).sum(axis=1) >= _LEAST_HITS
    plain, misses = deviations(0, atm * _Z[reached]), []
    for root in atm * _SHARES / (1 - _SHARES):
        found = deviations(root, deviations(root, np.zeros(1)) * _Z[reached])
        rule = np.sqrt(plain**2 + 2 * correlation * root * plain + root**2)
        misses.append(np.interp(_Z, _Z[reached], np.nan_to_num(found / rule - 1)))
    return np.array(misses)


@helper
def _with_rates(
    deviation: float, u: float, c: float, share: float, first: float, second: float, third: float
) -> float:
    """Apply the rule above, corrected by its measured miss, whose three coefficients come last."""
    miss = share * (1 - share) * (first + share * (second + share * third))
    return math.sqrt(deviation * (deviation + 2 * c) + u) * (1 + miss)


@helper
def _at_z(deviation: float, z: float, share: float, terms: np.ndarray, table: np.ndarray) -> float:
    """Apply the rule, with the miss read from its table on _FINE_Z."""
    place = min(max((z - _Z[0]) / _FINE_STEP, 0.0), len(_FINE_Z) - 1.000001) if math.isfinite(z) else 0.0
    i = int(place)
    low = _with_rates(deviation, terms[0], terms[1], share, table[0, i], table[1, i], table[2, i])
    high = _with_rates(
        deviation, terms[0], terms[1], share, table[0, i + 1], table[1, i + 1], table[2, i + 1]
    )
    return low + (place - i) * (high - low)


@kernel
def _at_points(
    deviations: np.ndarray,
    z: np.ndarray,
    rows: np.ndarray,
    shares: np.ndarray,
    terms: np.ndarray,
    tables: np.ndarray,
) -> np.ndarray:
    out = np.empty(len(z))
    for i, row in enumerate(rows):
        out[i] = _at_z(deviations[i], z[i], shares[row], terms[row], tables[row])
    return out


@kernel
def _added_on_z(
    vols: np.ndarray, roots: np.ndarray, atm: int, terms: np.ndarray, misses: np.ndarray
) -> np.ndarray:
    out = np.empty_like(vols)
    for e in range(len(roots)):
        u, c, size = terms[e, 0] / roots[e] ** 2, terms[e, 1] / roots[e], math.sqrt(terms[e, 0]) / roots[e]
        for path in range(len(vols)):
            share = size / (size + vols[path, e, atm])
            for j in range(vols.shape[2]):
                out[path, e, j] = _with_rates(
                    vols[path, e, j], u, c, share, misses[e, 0, j], misses[e, 1, j], misses[e, 2, j]
                )
    return out


@kernel
def _added_on_strikes(
    vols: np.ndarray,
    levels: np.ndarray,
    roots: np.ndarray,
    strikes: np.ndarray,
    terms: np.ndarray,
    tables: np.ndarray,
) -> np.ndarray:
    """Add rates on a grid of fixed strikes. `levels` (path, expiry) are the ATM vols without them.

    Without rates the same z lies at a nearby strike, whose vol is read off a straight line.
    """
    out, middle = np.empty_like(vols), np.searchsorted(strikes, 0.0)
    for path, e in np.ndindex(levels.shape):
        atm, size = levels[path, e] * roots[e], math.sqrt(terms[e, 0])
        share = size / (size + atm)
        wider = _at_z(atm, 0.0, share, terms[e], tables[e])
        for j in range(len(strikes)):
            k, inward = strikes[j] * atm / wider, 1 if j < middle else -1
            i = j
            while 0 <= i + inward < len(strikes) and strikes[i + inward] * k > k * k:
                i += inward
            inner, vol = 0.0, levels[path, e]
            if 0 <= i + inward < len(strikes) and strikes[i + inward] * k > 0:
                inner, vol = strikes[i + inward], vols[path, e, i + inward]
            if abs(strikes[i] - inner) > 1e-9:
                vol += (vols[path, e, i] - vol) * (k - inner) / (strikes[i] - inner)
            out[path, e, j] = _at_z(vol * roots[e], strikes[j] / wider, share, terms[e], tables[e]) / roots[e]
    return out
