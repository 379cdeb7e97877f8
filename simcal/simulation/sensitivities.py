"""Sensitivities of CVA, DVA and FVA, by central differences on common random numbers."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from simcal.errors import InputError, number, one_of
from simcal.lazy import lazy
from simcal.market.curves import Curve
from simcal.models.parameters import with_vol_shift
from simcal.risk.netting import ALLOCATED, asked
from simcal.risk.sums import added, mean_and_error, moments
from simcal.scenarios.scenario import Scenario
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.valuation import Valuation
from simcal.trades.netting import Credit
from simcal.trades.portfolio import Portfolio

if TYPE_CHECKING:
    import pandas as pd

KINDS = ("spot", "vol", "vega", "credit", "rate", "correlation")
_TENORS = np.array([0.25, 0.5, 1, 2, 3, 5, 7, 10, 15, 20, 30, 60])
_CREDIT_BUMP, _RATE_BUMP, _CORRELATION_BUMP = 1e-4, 2e-3, 0.02


class _Factor(NamedTuple):
    kind: str
    name: str
    tenor: float
    moved: Callable[[float], Valuation]
    """The valuation with this much added to the factor."""
    down: float
    up: float


class Sensitivities:
    """Arrays are of CVA, (underlying, netting set), and NaN for a netting set without a counterparty.

    `delta` is per unit of spot, and `vega` per unit of vol, so a vol point is a hundredth of it.
    """

    def __init__(self, factors: list[_Factor], valuation: Valuation, paths: int) -> None:
        self._factors, self._valuation, self._paths = factors, valuation, paths
        portfolio, self._slopes = valuation.portfolio, dict[int, np.ndarray]()
        self.underlying = valuation.given.names
        self.netting_set = tuple(terms.id for terms in portfolio.netting_sets)
        given = [asked(portfolio, terms) for terms in portfolio.netting_sets]
        self._known = np.array(
            [[1 if name in each else np.nan for each in given] for name in ("cva", "dva", "fca")]
        )

    def _slope(self, position: int, map: Any = map) -> np.ndarray:
        """(mean or error, CVA or DVA or FVA, netting set)."""
        if position not in self._slopes:
            factor, valuation = self._factors[position], self._valuation
            sides = [factor.moved(size) if size else valuation for size in (factor.down, factor.up)]
            for side in (each for each in sides if not each.is_prepared):
                side.fit_regressions(map)

            def change(block: range) -> np.ndarray:
                low, high = (each.valued(block, self._paths).tally for each in sides)
                changes = np.array([high.by_path(name) - low.by_path(name) for name in ALLOCATED])
                return moments(changes / (factor.up - factor.down), block, valuation.given.scrambles)

            totals = functools.reduce(added, map(change, valuation.blocks(self._paths)))
            self._slopes[position] = (
                np.array(mean_and_error(totals, np.array([[0, self._paths]]))) * self._known
            )
        return self._slopes[position]

    def _by_underlying(self, kind: str, part: int) -> np.ndarray:
        return np.array(
            [self._slope(i)[part, 0] for i, each in enumerate(self._factors) if each.kind == kind]
        )

    delta = property(lambda self: self._by_underlying("spot", 0))
    delta_error = property(lambda self: self._by_underlying("spot", 1))
    vega = property(lambda self: self._by_underlying("vol", 0))
    vega_error = property(lambda self: self._by_underlying("vol", 1))

    @lazy
    def table(self) -> pd.DataFrame:
        """A row for each netting set and factor."""
        return self.table_of(KINDS)

    def find(self, kinds: Collection[str], map: Any = map, progress: Any = None) -> list[int]:
        """Compute the factors of some kinds, at two runs each, and return their positions."""
        wanted = {one_of("each kind of factor", kind, KINDS) for kind in kinds}
        chosen = [i for i, each in enumerate(self._factors) if each.kind in wanted]
        for done, i in enumerate(chosen, 1):
            self._slope(i, map)
            if progress:
                progress(done, len(chosen))
        return chosen

    def table_of(self, kinds: Collection[str]) -> pd.DataFrame:
        """The rows of some kinds of factor."""
        import pandas as pd

        rows = []
        for i in self.find(kinds):
            kind, name, tenor = self._factors[i][:3]
            label = f"{kind} {name}" + (f" {tenor:g}y" if np.isfinite(tenor) else "")
            by_set = self._slope(i).transpose(2, 1, 0).reshape(len(self.netting_set), -1)
            rows += [
                (id, label, kind, name, tenor, *each)
                for id, each in zip(self.netting_set, by_set, strict=True)
            ]
        figures = [name + suffix for name in ALLOCATED for suffix in ("", "_error")]
        return pd.DataFrame(rows, columns=["netting_set", "factor", "kind", "name", "tenor", *figures])


def cva_sensitivities(
    valuation: Valuation,
    paths: int,
    *,
    spot_bump: float = 0.01,
    vol_bump: float = 0.005,
    map: Callable[..., Iterable[Any]] = map,
    factors: Collection[str] = ("spot", "vol"),
    progress: Callable[[int, int], None] | None = None,
) -> Sensitivities:
    """Sensitivities to the kinds of `factors`. The other KINDS are found on one thread, when they are read.

    `spot_bump` is a share of the spot. Strikes, barriers and day 0's fixings stay. Regressions and blocks of
    paths go through `map`, which may be that of a thread pool.
    """
    number("spot_bump", spot_bump, 0, 0.5, above=True)
    number("vol_bump", vol_bump, 0, 0.5, above=True)
    if not isinstance(valuation, Valuation):
        raise InputError(f"valuation must be a Valuation, not {valuation!r}")
    if not any(asked(valuation.portfolio, terms) for terms in valuation.portfolio.netting_sets):
        raise InputError("CVA sensitivities need a netting set with a counterparty")
    valuation.blocks(paths)
    bumps = _Bumps(valuation)
    every = bumps.spots(spot_bump), bumps.vols(vol_bump), bumps.credit(), bumps.rates(), bumps.correlations()
    found = Sensitivities(list(itertools.chain(*every)), valuation, paths)
    found.find(factors, map, progress)
    return found


class _Bumps:
    """The factors of a valuation. Curves are cut at `_TENORS`, up to the last payment."""

    def __init__(self, valuation: Valuation) -> None:
        self._base, self._scenario = valuation, valuation.given
        tenors = _TENORS[
            : _TENORS.searchsorted(valuation.portfolio.last_payments.max() - SAME_TIME) + 1
        ].tolist()
        self._expiries = list(itertools.pairwise([0.0, *tenors]))
        self._periods = list(itertools.pairwise([0.0, *(tenors[2:] or tenors[-1:])]))

    def _rerun(self, scenario: Scenario, portfolio: Portfolio | None = None) -> Valuation:
        """A marked trade keeps its gap. In the same scenario the regressions stay too."""
        base = self._base
        moved = Valuation(portfolio or base.booked, scenario, base.calibrator, pilot=False)
        moved.held_gaps = base.day0.mark_gap
        if scenario is self._scenario:
            moved.adopt(base)
        return moved

    def spots(self, share: float) -> Iterator[_Factor]:
        for name, market in self._scenario.markets.items():
            size = share * market.spot
            yield _Factor("spot", name, np.nan, functools.partial(self._with_spot, name), -size, size)

    def _with_spot(self, name: str, size: float) -> Valuation:
        """The trades' day-0 state and the regressions stay: a value is the same function of the spot."""
        base, market = self._base, self._base.markets[name]
        scenario = self._scenario.varied(
            market=base.markets | {name: replace(market, spot=market.spot + size)}
        )
        moved = copy.copy(base)
        moved.given, moved.prepared = scenario, base.prepared
        moved.__dict__.pop("links_today", None)
        moved.wrong_way = base.wrong_way.with_spot(name, 1 + size / market.spot)
        values = base.day0.value + base.changes_today()(name, 1 + size / market.spot)[:, 0]
        moved.day0 = base.day0._replace(value=values)
        return moved

    def vols(self, size: float) -> Iterator[_Factor]:
        def with_model(name: str, change: Callable[[float], Any], bump: float) -> Valuation:
            return self._rerun(self._scenario.varied(model=self._scenario.models | {name: change(bump)}))

        for name, model in self._scenario.models.items():
            level = functools.partial(with_model, name, functools.partial(with_vol_shift, model))
            yield _Factor("vol", name, np.nan, level, -size, size)
            if not hasattr(model, "xi"):
                continue
            for i, (_, expiry) in enumerate(self._expiries):
                change = functools.partial(_with_vol_at, model, self._expiries[i : i + 2])
                yield _Factor("vega", name, expiry, functools.partial(with_model, name, change), -size, size)

    def credit(self) -> Iterator[_Factor]:
        """All counterparties move at once, since each netting set feels its own alone."""
        portfolio = self._base.booked

        def moved(own: bool, period: tuple[float, float], size: float) -> Valuation:
            solved = portfolio.with_hazards(self._base.base_market)
            if own:
                return self._rerun(
                    self._scenario, replace(solved, own_credit=_wider(solved.own_credit, period, size))
                )
            sets = [
                replace(each, counterparty=_wider(each.counterparty, period, size))
                for each in solved.netting_sets
            ]
            return self._rerun(self._scenario, replace(solved, netting_sets=sets))

        sides = {
            "counterparty": any(each.counterparty for each in portfolio.netting_sets),
            "own": portfolio.own_credit,
        }
        for name, period in itertools.product(
            [name for name, given in sides.items() if given], self._periods
        ):
            # One-sided, since a hazard may be 0. The adjustments are nearly linear in it.
            yield _Factor(
                "credit", name, period[1], functools.partial(moved, name == "own", period), 0, _CREDIT_BUMP
            )

    def rates(self) -> Iterator[_Factor]:
        scenario = self._scenario

        def moved(currency: str | None, period: tuple[float, float], size: float) -> Valuation:
            markets = {}
            for name, market in scenario.markets.items():
                fields = ["rate"] * (scenario.currencies.of[name] == currency)
                fields += ["dividend"] * (market.foreign is not None and market.foreign == currency)
                changes: dict[str, Any] = {each: _raised(market.curve(each), period, size) for each in fields}
                markets[name] = replace(market, **changes)
            return self._rerun(scenario.varied(market=markets))

        for currency, period in itertools.product(scenario.currencies, self._periods):
            change = functools.partial(moved, currency, period)
            yield _Factor("rate", currency or "base", period[1], change, -_RATE_BUMP, _RATE_BUMP)

    def correlations(self) -> Iterator[_Factor]:
        """Of the pairs that meet in a netting set, in the matrix that the scenario was given."""
        scenario, base = self._scenario, self._base
        key = "driver_correlation" if scenario.correlation is None else "correlation"
        given = scenario.driver_correlations[0] if scenario.correlation is None else scenario.correlation
        room = min(_CORRELATION_BUMP, 0.5 * np.linalg.eigvalsh(given)[0])

        def moved(pair: tuple[int, int], size: float) -> Valuation:
            matrix = np.array(given)
            matrix[pair] = matrix[pair[::-1]] = matrix[pair] + size
            if scenario.driver_correlation is not None and scenario.driver_correlation.ndim == 3:
                return self._rerun(
                    scenario.varied(driver_correlation=[matrix, scenario.driver_correlations[1]])
                )
            return self._rerun(scenario.varied(**{key: matrix}, vol_correlation=scenario.vol_correlation))

        reads = base.reads
        held = [{name for i in members for name in reads[i]} for members in base.portfolio.members]
        for (i, first), (j, second) in itertools.combinations(enumerate(scenario.names), 2):
            if room > 1e-4 and any({first, second} <= each for each in held):  # else no move keeps it valid
                yield _Factor(
                    "correlation", f"{first}/{second}", np.nan, functools.partial(moved, (i, j)), -room, room
                )


def _raised(curve: Curve, period: tuple[float, float], size: float) -> Curve:
    times = np.union1d(curve.times, [time for time in period if time])
    times = np.append(times, times[-1] + 1)
    return Curve(times, curve(times) + size * ((times > period[0]) & (times <= period[1])))


def _wider(credit: Credit | None, period: tuple[float, float], spread: float) -> Credit | None:
    if credit is None or credit.recovery == 1:
        return credit
    return replace(credit, hazard=_raised(credit.curve, period, spread / (1 - credit.recovery)))


def _with_vol_at(model: Any, periods: list[tuple[float, float]], size: float) -> Any:
    """The variance swap's vol rises at the end of the first period, and stays at the end of the second."""
    curve, expiry = Curve.of("xi", model.xi, 0, np.inf), periods[0][1]
    total = float(curve.integral(expiry))
    more = (np.sqrt(total / expiry) + size) ** 2 * expiry - total
    for sign, period in zip((1, -1), periods, strict=False):
        curve = _raised(curve, period, sign * more / (period[1] - period[0]))
    if min(curve.values) <= 0:
        raise InputError(
            f"a vol_bump of {abs(size):g} at {expiry:g} years takes the forward variance below 0"
        )
    return replace(model, xi=curve)
