"""Restates an underlying's forwards and smiles for trades that pay in another currency.

A payment in d on an underlying S that is priced in c is discounted on d's curve. If vols were constant, the
forward would become

    F exp(-Cov(ln S(T), ln X(T))),   where X is the price of c in d,

and the smile would stay. The covariance comes from each node's ATM vols and from the rates' own vols. But the
drift of S follows both vols along each path, and moves S's own vol too. What that adds to the forward, the
smile and the fair variance is measured once, on day 0's joint paths in the two currencies' measures. Each
node scales it by its own vols.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from simcal.kernels.black import implied_vol
from simcal.kernels.simd import LANES
from simcal.market.rates import quadrature
from simcal.pricing.regression.basket import Basket
from simcal.pricing.regression.inner import Models, stratified_normals
from simcal.scenarios.rates import Rate
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.market import MarketState
from simcal.state.pilot import by_path, generator
from simcal.state.quanto_smile import POWERS, QuantoSmile, change
from simcal.state.snapshot import MovedFactors, Snapshot
from simcal.state.source import Source

# examples/benchmarks/joint_paths.py checks these against what the scenarios' own paths pay.
_TENORS = np.array([0.25, 1, 2, 3, 5, 7, 10, 15, 20, 30, 50])  # years; the changes are nearly linear between
_PATHS = 16_384  # both measures share their normals, so this many leave about 0.2% of an option's price
_STEPS_PER_YEAR = 52  # as inner paths have by default
_Z = np.arange(-6, 6.1, 0.5)  # ATM deviations from the forward, at which the smile's change is fitted
_LEAST_HITS = 100  # paths beyond a strike; with fewer, the nearest strike's change stands in


Sample = tuple[np.ndarray, np.ndarray]
"""Some paths' spots over the forward, and their weights."""


@dataclass(frozen=True, eq=False)
class PaymentCurrencyView:
    """This restates a market for trades that pay in `currency`, whose curve discounts the names `abroad`."""

    currency: str | None
    abroad: tuple[str, ...]
    quantos: Mapping[str, Quanto]
    """Those whose forwards and smiles are restated too. Contracts need none: their paths have the drift."""

    def __call__(self, market: MarketState) -> MarketState:
        paying, underlyings = market.currencies[self.currency], dict(market.underlyings)
        for name in self.abroad:
            changes = self.quantos[name].changes(market) if name in self.quantos else {}
            underlyings[name] = underlyings[name].changed(discount=paying.discount, **changes)
        currencies = {**market.currencies, None: paying}
        return dataclasses.replace(market, underlyings=underlyings, currencies=currencies)


class Quanto:
    """The underlying `name` as trades see it that pay in `currency`, and end by the time `until`."""

    def __init__(self, source: Source, name: str, currency: str | None, until: float) -> None:
        self._source, self._currencies = source, source.currencies
        self._name, self._currency, self._until = name, currency, until
        self._route = source.currencies.route(source.currencies.of[name], currency)
        self._tenors = np.unique(_TENORS.clip(max=source.vol_reach))

    def changes(self, market: MarketState) -> dict[str, Any]:
        """Return the `growth` and the `quanto` smile of the underlying's snapshot."""
        if market.time >= self._until:
            return {}
        times = market.time + np.append(0, tenors := self._tenors_to(self._until - market.time))
        covariance, variance, fx_deviation = self._at_the_money(market, tenors)
        forward, *smile, fair = self._measured()[: len(tenors)].T[..., None] * fx_deviation
        logs, terms = np.sqrt(variance) * forward - covariance, np.stack([*smile, variance, fair], axis=1)
        logs, terms = (np.concatenate([0 * each[:1], each]) for each in (logs, terms))
        growth = MovedFactors(times, logs, market.underlyings[self._name].growth)
        return {"growth": growth, "quanto": QuantoSmile(times, terms)}

    def _tenors_to(self, years: float) -> np.ndarray:
        return self._tenors[: self._tenors.searchsorted(years - SAME_TIME) + 1]

    def _measured(self) -> np.ndarray:
        """Return what moving vols change (tenor, term), per unit of the FX rates' ATM deviation.

        The terms are the log forward's per unit of the underlying's own deviation too, those of `change`,
        and the log fair variance's. A tenor's row does not depend on how many there are.
        """
        known, key = self._source.derived, (Quanto, self._name, self._currency)
        if len(found := known.get(key, np.empty(0))) < len(tenors := self._tenors_to(self._until)):
            covariance, variance, fx_deviation = self._at_the_money(self._source.today(), tenors)[..., 0]
            found = _simulated_changes(self._source, self._name, self._currency, tenors)
            found[:, 0] = (found[:, 0] + covariance) / np.sqrt(variance)
            known[key] = found = found / fx_deviation[:, None]
        return found

    def _at_the_money(self, market: MarketState, tenors: np.ndarray) -> np.ndarray:
        """Return the covariance, the underlying's total variance and the FX deviation: (3, tenor, path)."""
        own, pairs = market.underlyings[self._name], {name: market.underlyings[name] for name in self._route}
        found = []
        for tenor in tenors[::-1].tolist():  # the longest comes first, since its smiles serve the others
            rates = self._rate_integrals(market.time, market.time + tenor)
            ours, covariance = self._loadings(self._name, own, tenor, rates), 0.0
            for pair, power in self._route.items():
                theirs = self._loadings(pair, pairs[pair], tenor, rates)
                covariance += power * self._covariance(ours, theirs, tenor, rates)
            fx_variance = sum(each.derived[tenor] for each in pairs.values())
            found.append((covariance, own.derived[tenor], np.sqrt(fx_variance)))
        return np.array(found[::-1]).swapaxes(0, 1)

    def _rate_integrals(self, start: float, end: float) -> dict[Any, float]:
        """Time integrals of each bond's vol, keyed by its rate, and of two vols' product, keyed by both."""
        models = {Rate(name): each.model for name, each in self._currencies.items() if each.model}
        if not models:
            return {}
        times, weights = quadrature(start, end, *models.values())
        vols = {rate: model.bond_vol(times, end) for rate, model in models.items()}
        products = {(a, b): float((weights * vols[a] * vols[b]).sum()) for a in vols for b in vols}
        return products | {rate: float((weights * vol).sum()) for rate, vol in vols.items()}

    def _loadings(self, name: str, nodes: Snapshot, tenor: float, rates: dict[Any, float]) -> dict[Any, Any]:
        """Return what moves an underlying's forward: its own vol, and bonds with their signs."""
        signs = Counter({Rate(self._currencies.of[name]): 1})
        signs.subtract(Rate(foreign) for foreign in self._currencies.pairs.get(name, ())[:1])
        bonds = {rate: sign for rate, sign in signs.items() if rate in rates}
        if tenor not in nodes.derived:
            nodes.derived[tenor] = nodes.atm_variance(nodes.time + tenor)
        total = nodes.derived[tenor]
        # total = vol^2 tenor + 2 vol cross + the bonds' own variance
        cross = self._covariance({name: 1.0}, bonds, tenor, rates)
        rest = np.maximum(cross**2 + tenor * (total - self._covariance(bonds, bonds, tenor, rates)), cross**2)
        return {name: (np.sqrt(rest) - cross) / tenor, **bonds}

    def _covariance(self, first: Any, second: Any, tenor: float, rates: dict[Any, float]) -> Any:
        return sum(
            x
            * y
            * self._source.economy.correlation(a, b)
            * rates.get((a, b), rates.get(a, rates.get(b, tenor)))
            for a, x in first.items()
            for b, y in second.items()
        )


def _simulated_changes(source: Source, name: str, currency: str | None, tenors: np.ndarray) -> np.ndarray:
    """Return how the log forward, the smile and the log fair variance differ in `currency`: (tenor, term)."""
    today = source.today().underlyings
    settings = (name,), currency, today, source.economy, _STEPS_PER_YEAR
    own, quanto = Basket.of(*settings, source.currencies.of[name]), Basket.of(*settings)
    dynamics, states = zip(*map(source.own_dynamics, own.assets), strict=True)
    rows, found = [by_path(state)[:1] for state in states], []
    samples = (
        _sample(each, Models.repeated(dynamics, rows, _PATHS // LANES, 0.0), tenors) for each in (own, quanto)
    )
    for tenor, *both in zip(tenors.tolist(), *samples, strict=True):
        spots, squares, discounts = np.swapaxes(both, 0, 1)
        forwards, fair = (np.average(each, axis=1, weights=discounts) for each in (spots, squares))
        plain, restated = zip(spots / forwards[:, None], discounts, strict=True)
        offsets = functools.partial(_anchor_offsets, today[name], tenor, forwards[1] / forwards[0])
        smile = _smile_change(plain, restated, offsets)
        found.append([np.log(forwards[1] / forwards[0]), *smile, np.log(fair[1] / fair[0])])
    return np.array(found)


def _sample(basket: Basket, models: Models, tenors: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each path's spot, sum of squared returns and discount factor at each tenor, up to constants."""
    totals, states = np.zeros((3, _PATHS)), np.zeros((len(basket.rates), _PATHS), np.float32)
    for start, end in itertools.pairwise(np.union1d(np.arange(0, tenors[-1], 0.25), tenors).tolist()):
        draw = functools.partial(stratified_normals, 0, generator(0, "quanto", end), _PATHS // LANES)
        (moves,), rates, states = basket.simulate(
            models, states, basket.step_times(start, np.array([end]))[0][1:], draw
        )
        totals[0] += moves[-1]
        totals[1] += (np.diff(moves, axis=0, prepend=np.float32(0)) ** 2).sum(axis=0)
        totals[2] += np.log(rates.discount(end))
        if end in tenors:
            yield np.array([np.exp(totals[0]), totals[1], np.exp(totals[2])])


def _anchor_offsets(today: Snapshot, tenor: float, shift: float, log_strikes: np.ndarray) -> np.ndarray:
    """Return what the log variances lose when the forward is multiplied by `shift`.

    The model's smile moves with the forward, but an anchor's ratios stay at their strikes.
    """
    if today.ratios is None:
        return np.zeros(len(log_strikes))
    strikes = today.pure_spot * today.growth(tenor) * np.exp(log_strikes)
    return today.ratios.terms(tenor, strikes)[0] - today.ratios.terms(tenor, shift * strikes)[0]


def _smile_change(plain: Sample, restated: Sample, offsets: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Fit the polynomial of `change` to two samples' implied variances at the same moneyness."""
    log_strikes = _Z * _deviations(plain, np.zeros(1))
    hits = [
        ((np.log(spots) - log_strikes[:, None]) * _Z[:, None] >= 0).sum(axis=1)
        for spots, _ in (plain, restated)
    ]
    reached = np.minimum(*hits) >= _LEAST_HITS
    changes = 2 * np.log(
        _deviations(restated, log_strikes[reached]) / _deviations(plain, log_strikes[reached])
    )
    changes += offsets(log_strikes[reached])
    weights, terms = (
        np.exp(-(_Z**2) / 4) + 0.02,
        change(_Z, [*np.eye(POWERS)[..., None], np.ones(1)], np.sqrt)[0],
    )
    targets = np.interp(_Z, _Z[reached], np.nan_to_num(changes))
    return np.linalg.lstsq((terms * weights).T, targets * weights, rcond=None)[0]


def _deviations(sample: Sample, log_strikes: np.ndarray) -> np.ndarray:
    """Return Black's total deviations at some strikes."""
    (spots, weights), strikes, signs = sample, np.exp(log_strikes), np.where(log_strikes >= 0, 1, -1)
    prices = np.average((signs[:, None] * (spots - strikes[:, None])).clip(0), axis=1, weights=weights)
    return implied_vol(prices, 1, strikes, 1, signs > 0)
