"""Steps all that a trade depends on together, by the law that the scenarios follow.

The underlyings' models, the FX rates' models and the Hull-White rates share correlated drivers. Paths are
risk-neutral in the currency that the trade pays in. So the driver of any underlying or rate in another
currency gets the drift -(its covariance with that currency's price), from the FX rates' vols at each step.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from simcal.kernels.simd import LANES, aligned_copy, blank_rows
from simcal.market.curves import Curve
from simcal.market.rates import HullWhite
from simcal.pricing.regression.inner import Models
from simcal.pricing.regression.inner_kernels import mix
from simcal.scenarios.rates import Economy, Rate, RateProcess
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.market import MarketState
from simcal.state.pilot import SHORTEST_RATE
from simcal.state.snapshot import Dividends, Factors, Snapshot


class Curves(NamedTuple):
    """The curves of one underlying, as day 0 has them."""

    discount: Factors
    """That of the currency that the trade pays in."""
    growth: Factors
    """The growth of the pure spot, which is the spot less its `dividends`."""
    dividends: Dividends


class PathRates(NamedTuple):
    """How the paying currency's rates on some inner paths differ from day 0's forward rates."""

    times: np.ndarray
    """The paths' start, and the later times at which the trade observes anything."""
    model: HullWhite | None
    states: np.ndarray
    """(time, 2, path): the model's state x, and its integral since the start."""
    spread: Callable[[float], np.ndarray] | None = None
    """What else each path's rates add up to between the start and a time. That part does not move."""

    def log_bond(self, time: float, maturity: float) -> np.ndarray:
        """Return how far the log of a bond at one of `times` lies above its day-0 forward."""
        logs = self.spread(time) - self.spread(maturity) if self.spread else np.zeros((), np.float32)
        if self.model is None:
            return logs
        level, slope = (each.astype(np.float32) for each in self.model.bond_terms(time, maturity))
        return logs + level + slope * self.states[self._before(time), 0]

    def discount(self, time: float) -> np.ndarray:
        """Return the factor on day 0's discount, from the start to a payment that is known by `times`."""
        known = self._before(time)
        logs = self.log_bond(self.times[known], time)
        logs = logs - self.spread(self.times[known]) if self.spread else logs
        return np.exp(logs - self.states[known, 1] if self.model else logs)

    def _before(self, time: float) -> int:
        return int(self.times[1:].searchsorted(time + SAME_TIME))


class Paths(NamedTuple):
    """What `Basket.simulate` finds."""

    moves: np.ndarray
    """(underlying, mark, path): the change of ln(pure spot / its day-0 forward) since the start."""
    rates: PathRates
    last_states: np.ndarray
    """(rate, path): each Hull-White state at the end."""


class Basket(NamedTuple):
    """The underlyings of a trade, with the FX rates and the interest rates that move them."""

    names: tuple[str, ...]
    assets: tuple[str, ...]
    """The `names`, and then the FX rates that act on them through their vols alone."""
    rates: Mapping[str | None, HullWhite]
    """By currency. Drivers are in the order of `assets` and then of these."""
    rate_curves: list[Curve]
    """Day 0's forward rates in those currencies."""
    curves: list[Curves]
    mixing: np.ndarray
    """Float32 (2, driver, factor): turns independent normals into the first and the second drivers."""
    drifts: np.ndarray
    """(driver, asset): what each FX rate's `spot_loading` adds to each first driver."""
    signs: np.ndarray
    """(1 + underlying, rate): how each rate counts in the interest rate, and in each growth rate."""
    quantos: np.ndarray
    """A mask of the underlyings whose growth, as the payoff sees it, depends on the FX rates' vols."""
    steps_per_year: int

    @classmethod
    def of(
        cls,
        names: Sequence[str],
        currency: str | None,
        today: Mapping[str, Snapshot],
        economy: Economy,
        steps_per_year: int,
        measure: str | None = None,
    ) -> Basket:
        """Gather what moves a trade that pays in `currency`.

        A `measure` is another currency, one of the underlyings', in which these same drivers are to be
        risk-neutral.
        """
        currencies, measure = economy.currencies, measure or currency
        paying = [(Rate(measure), 1)] * (Rate(measure) in economy.models)
        accounts = [dict(each) for each in (paying, *map(economy.accounts, names))]
        rates = [r for r in economy.models if r.currency == currency or any(r in each for each in accounts)]
        assets = economy.moving(names, currency)
        keys: list[str | Rate] = [*assets, *rates]
        rows = [economy.keys.index(key) for key in keys]
        matrices = economy.matrices[:, rows][:, :, rows]
        routes = [currencies.route(economy.currency_of(key), measure) for key in keys]
        powers = np.array([[route.get(name, 0) for name in assets] for route in routes])
        return cls(
            tuple(names),
            assets,
            {rate.currency: economy.models[rate] for rate in rates},
            [currencies[rate.currency].rate for rate in rates],
            [Curves(today[name].discount, today[name].growth, today[name].dividends) for name in names],
            np.array([_root(matrix, len(names)) for matrix in matrices], np.float32),
            (-powers * matrices[0, :, : len(assets)]).astype(np.float32),
            np.array([[each.get(rate, 0) for rate in rates] for each in accounts], np.float32),
            np.array([bool(route) for route in routes[: len(names)]]),
            steps_per_year,
        )

    def step_times(self, start: float, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return times from `start` that hit the later `marks`, and the step that ends on each of those."""
        edges = np.concatenate([[start], marks])
        gaps = np.diff(edges)
        counts = np.ceil(gaps * self.steps_per_year - 0.1).clip(gaps > SAME_TIME)
        ends = np.concatenate([[0], np.cumsum(counts)])
        return np.interp(np.arange(ends[-1] + 1), ends, edges), ends[1:].astype(int) - 1

    def log_growth(self, start: float, times: np.ndarray) -> np.ndarray:
        """Return the log growth of day 0's forwards from `start`, as (underlying, time, 1)."""
        return np.array([each.growth.log(times) - each.growth.log(start) for each in self.curves], np.float32)

    def discount(self, rates: PathRates, time: float, paths: int) -> np.ndarray:
        """Return each inner path's discount factor from its start to a `time`."""
        before, after = self.curves[0].discount.log(np.array([rates.times[0], time]))[:, 0]
        return np.full(paths, np.float32(np.exp(after - before)) * rates.discount(time), np.float32)

    def dividends(self, times: ArrayLike) -> np.ndarray:
        """Return the value of the later cash dividends: (underlying, *times' shape, 1)."""
        return np.array([each.dividends(times) for each in self.curves], np.float32)

    def pure(self, spots: np.ndarray, time: float) -> np.ndarray:
        """Take the value of the later cash dividends off `spots` (underlying, path)."""
        if not any(each.dividends for each in self.curves):
            return spots
        return np.maximum(spots - self.dividends(time), np.float32(1e-6) * spots)

    def mixed(self, normals: np.ndarray) -> np.ndarray:
        """Correlate independent normals (driver, first or second, ...) in place, or the leading drivers."""
        normals = np.ascontiguousarray(normals)
        for kind, matrix in enumerate(self.mixing[: normals.shape[1], : len(normals), : len(normals)]):
            if (matrix != np.eye(len(matrix))).any():
                mix(np.ascontiguousarray(matrix), normals.reshape(*normals.shape[:2], -1), kind)
        return normals

    def simulate(
        self,
        models: Models,
        states: np.ndarray,
        marks: np.ndarray,
        draw: Callable[[tuple[int, int], np.ndarray], np.ndarray],
        pauses: np.ndarray | None = None,
    ) -> Paths:
        """Move the assets' `models` on in place, and the rates from their `states` (rate, path).

        The spots are read at the times `marks`, and the rates at any `pauses` too. `draw(shape, times)` gives
        independent normals (*shape, tile, step, LANES) for the steps between some times.
        """
        start, every = (
            models.time,
            np.sort(np.append(marks, pauses)) if self.rates and pauses is not None else marks,
        )
        times, steps = self.step_times(start, every)
        normals = self.mixed(draw((len(self.drifts), models.drivers), times))
        self._add_drifts(models, times, normals)
        read = every.searchsorted(marks)
        moves = models.advance(times, normals[: len(self.assets)], steps[read])[: len(self.names)]
        paying, last = PathRates(np.append(start, every), None, np.empty(0)), np.empty_like(states)
        for i, model in enumerate(self.rates.values()):
            walked = _rate_path(model, states[i], times, steps, normals[len(self.assets) + i, 0])
            last[i] = walked[-1, 0]
            paying = paying._replace(model=model, states=walked) if self.signs[0, i] else paying
            for asset in np.flatnonzero(self.signs[1:, i]):
                moves[asset] += self.signs[1 + asset, i] * walked[1 + read, 1]
        return Paths(moves, paying, last)

    def _add_drifts(self, models: Models, times: np.ndarray, normals: np.ndarray) -> None:
        """Give the first drivers their drifts, by stepping copies of the FX rates one step at a time."""
        states = {i: aligned_copy(models.states[i]) for i in np.flatnonzero(self.drifts.any(axis=0)).tolist()}
        record = blank_rows(normals.shape[2]).reshape(-1, 1, LANES)
        for step, (start, end) in enumerate(itertools.pairwise(times.tolist() if states else ())):
            for i, state in states.items():
                loading = models.dynamics[i].spot_loading(state, start, end - start)
                for driver in np.flatnonzero(self.drifts[:, i]):
                    normals[driver, 0, :, step] += self.drifts[driver, i] * loading
            for i, state in states.items() if end < times[-1] else ():
                own = aligned_copy(normals[i, : models.dynamics[i].drivers, :, step : step + 1])
                models.dynamics[i].advance(state, times[step : step + 2], own, record)

    def model_shifts(self, states: np.ndarray, time: float, end: float) -> np.ndarray:
        """Return how Hull-White `states` shift the mean interest and growth rates up to `end`.

        The result is (1 + underlying, path), as from `rate_shifts` at nodes that have these states.
        """
        years, shifts = max(end - time, SHORTEST_RATE), np.zeros((len(self.signs), states.shape[1]), "f4")
        for model, state, signs in zip(self.rates.values(), states, self.signs.T, strict=True):
            level, slope = (np.float32(-each[0] / years) for each in model.bond_terms(time, time + years))
            shifts += signs[:, None] * (level + slope * state)
        return shifts

    def bond_shifts(self, market: MarketState, time: float, end: float) -> np.ndarray:
        """Return `model_shifts` on a market's own paths, at a `time` since its previous date."""
        shifts, years = np.zeros((len(self.signs), len(market.paths))), max(end - time, SHORTEST_RATE)
        for currency, curve, signs in zip(self.rates, self.rate_curves, self.signs.T, strict=True):
            logs = market.currencies[currency].log_bonds_at(np.array([time]), np.array([time + years]))
            shifts -= signs[:, None] * (logs + curve.integral(time + years) - curve.integral(time)) / years
        return shifts

    def rate_registers(self, shifts: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Return the registers (1 + asset, path) that follow a program's own, from all assets' `features`.

        They are the `shifts` of the interest and growth rates, and then each further FX rate's log vol. A
        quanto's growth gets an estimate of its drift, which only tells a regression where the spot heads.
        """
        count, logs = len(self.names), features[:, 0, : shifts.shape[1]]
        registers = np.concatenate([shifts, logs[count:]])
        if self.quantos.any():
            vols, drifts = np.exp(logs), self.drifts[:count] * self.quantos[:, None]
            registers[1 : 1 + count] += vols[:count] * np.einsum("ua,ap->up", drifts, vols)
        return registers


def _root(matrix: np.ndarray, count: int) -> np.ndarray:
    """Return a root of a correlation matrix, in which the first `count` drivers rest on as many factors.

    Those are their principal components. The other rows are continuous in the matrix, so that a bump of a
    correlation keeps the paths close.
    """
    root, (values, vectors) = np.zeros_like(matrix), np.linalg.eigh(matrix[:count, :count])
    root[:count, :count] = (vectors * np.sqrt(values.clip(0)))[:, ::-1]
    root[count:, :count] = known = matrix[count:, :count] @ np.linalg.pinv(root[:count, :count].T, 1e-6)
    values, vectors = np.linalg.eigh(matrix[count:, count:] - known @ known.T)
    root[count:, count:] = (vectors * np.sqrt(values.clip(0))) @ vectors.T
    return root


def _rate_path(
    model: HullWhite, start: np.ndarray, times: np.ndarray, steps: np.ndarray, normals: np.ndarray
) -> np.ndarray:
    """Return a rate's state and its integral (time, 2, path), at the start and after each of `steps`."""
    walked = np.zeros((1 + len(steps), 2, len(normals), LANES), np.float32)
    walked[:, 0] = start.reshape(-1, LANES)
    if len(times) > 1:
        # What a step's normal leaves open of the integral is too small to draw.
        process, none = RateProcess(model, times), np.zeros_like(normals)
        state = aligned_copy(walked[0].swapaxes(0, 1))
        for i, (done, due) in enumerate(itertools.pairwise([0, *(steps + 1).tolist()]), 1):
            process.advance(state, range(done, due), normals, none, done, None)
            walked[i] = state.swapaxes(0, 1)
    return walked.reshape(len(walked), 2, -1)
