"""Scenarios: models, markets and dates, stepped for any block of paths in plain NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from simcal.errors import InputError, increasing, one_of, whole_number
from simcal.lazy import lazy
from simcal.market.currencies import Currencies
from simcal.market.curves import Market, currency_code
from simcal.market.dates import years
from simcal.market.grid import Grid
from simcal.market.pure import pure_surface
from simcal.models.base import Model
from simcal.models.process import Process
from simcal.scenarios import replay, sobol, timeline
from simcal.scenarios.anchor import Anchor
from simcal.scenarios.correlation import as_given, driver_matrices
from simcal.scenarios.correlation_forms import Correlation
from simcal.scenarios.drivers import Draws, Drivers, SharedDrivers
from simcal.scenarios.leverage import WEEKS, LeveredProcess
from simcal.scenarios.leverage_fit import Leverage, leverage_of
from simcal.scenarios.mixing import mixing_of
from simcal.scenarios.nodes import Nodes, RateNodes, Step, Stretch
from simcal.scenarios.rate_variance import RateVariance
from simcal.scenarios.rates import Economy, Rate, RateProcess
from simcal.scenarios.timeline import MAX_HORIZON, SAME_TIME
from simcal.scenarios.walk import Walk, branch

MAX_PATHS = 2**31 - 1
MAX_UNDERLYINGS = 4000  # their correlation matrices then take about 1 GB
DEFAULT_NAME = "underlying"


class Scenario:
    """Models, markets and dates. A path depends on these, the seed and its own number, and nothing else.

    `model` and `market` are one each, or mappings by the name of the underlying. `times` and `fixings` are in
    years or are dates; fixings only choose what `Nodes.fixings` shows, and change no path.

    Matrices follow the order of the models. `correlation` is the expected sample correlation of daily log
    returns over the first year. `driver_correlation`, in its place, is that of the spots' Brownian motions.
    `vol_correlation` is that of the variances' Brownian motions. In place of a matrix, each may be one number
    for all pairs, a table with the underlyings' names, or a `FactorCorrelation`.

    Paths are risk-neutral in `currency`, by default the first market's. `rate_correlation` maps pairs such as
    ("EUR", "SPX") or ("EUR", "USD") to the correlation of a stochastic rate's driver with another driver.

    With `Historical` models the scenario is `real_world`, and takes its correlations from their history.

    Time steps are at most 1 / `steps_per_year` years long. Each node's surface is given on `grid`.

    >>> import simcal as sc
    >>> scenario = Scenario(sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7), [0.5, 1.0], seed=1)
    >>> [step.implied_vol.shape for step in scenario.steps(100)]
    [(100, 8, 9), (100, 8, 9)]
    """

    scrambles = sobol.SCRAMBLES
    """Paths are quasi-random. Path p is in group p % scrambles, and the groups are independent."""
    draws: Draws | None = None
    """What it shares with other scenarios that are stepped side by side with it."""

    def __init__(
        self,
        model: Model | Mapping[str, Model],
        times: Any,
        *,
        seed: int = 0,
        market: Market | Mapping[str, Market] | None = None,
        correlation: Correlation = None,
        steps_per_year: int = 250,
        grid: Grid | str = "default",
        fixings: Any = (),
        driver_correlation: Correlation = None,
        vol_correlation: Correlation = None,
        currency: str | None = None,
        rate_correlation: Mapping[tuple[str, str], float] | None = None,
    ) -> None:
        self.models = dict(model) if isinstance(model, Mapping) else {DEFAULT_NAME: model}
        self.names = tuple(self.models)
        if not self.models or not all(isinstance(each, Model) for each in self.models.values()):
            raise InputError(
                f"model must be a model with its parameters, such as sc.Heston(...), not {model!r}"
            )
        if len(self.names) > MAX_UNDERLYINGS:
            raise InputError(
                f"a scenario has at most {MAX_UNDERLYINGS:,} underlyings, not {len(self.names):,}"
            )
        markets = market if isinstance(market, Mapping) else dict.fromkeys(self.names, market or Market())
        if set(markets) != set(self.names) or not all(isinstance(m, Market) for m in markets.values()):
            raise InputError(f"market must be a Market, or map each of {list(self.names)} to one")
        self.markets = {name: markets[name] for name in self.names}
        for name, each in self.markets.items():
            if each.surface:
                self.models[name] = self.models[name].started_from(pure_surface(each))
        self.real_world = any(each.real_world for each in self.models.values())
        """Whether the paths are statistical, so that they give quantiles but no prices."""
        dates = {each.date for each in self.markets.values()} - {None}
        if len(dates) > 1:
            raise InputError(f"the markets must share one date, not {sorted(map(str, dates))}")
        self.date = next(iter(dates), None)
        self.times = increasing("times", years("times", times, self.date), 0, MAX_HORIZON)
        self.seed = whole_number("seed", seed, 0, 2**63 - 1)
        self.steps_per_year = whole_number("steps_per_year", steps_per_year, 1, 1_000_000)
        self.grid = Grid.of(grid)
        wanted = np.unique(years("fixings", fixings, self.date))
        if not np.isfinite(wanted).all():
            raise InputError("fixings must be finite times or dates")
        self.fixing_times = wanted[wanted > SAME_TIME]
        self.step_times = timeline.step_times(self.times, self.steps_per_year)
        self.currencies = Currencies(self.markets, currency_code("currency", currency), self.times[-1])
        self._rate = self.currencies[self.currencies.base].rate
        self.discounts = np.exp(-self._rate.integral(self.times))
        """The day-0 discount factor of each date, in the base currency."""
        self.processes: dict[str, Process] = {n: m.process(self.step_times) for n, m in self.models.items()}
        given = as_given(self.names, correlation, driver_correlation, vol_correlation)
        self.driver_correlations = (
            replay.replayed_matrices(self.models, self.steps_per_year, any(x is not None for x in given))
            if self.real_world
            else driver_matrices(self.processes, self.steps_per_year, *given)
        )
        """The matrices of the spots' drivers, and of the second drivers, which are independent of those."""
        self.correlation, self.driver_correlation, self.vol_correlation = given
        self.return_correlation = self.driver_correlations[0] if correlation is None else self.correlation
        """The correlation of returns. Where only the drivers' is given, that stands in."""
        self.economy = Economy(self.currencies, self.driver_correlations, rate_correlation)
        self.mixing = mixing_of(self.economy.matrices)
        """As `Drivers` takes it. Any other root of the same matrices gives paths with the same law."""
        if self.real_world:
            self.mixing = replay.replaying(self.mixing, self.economy, self.names)
        self.currency, self.rate_correlation = (
            self.currencies.base,
            rate_correlation and dict(rate_correlation),
        )
        self.rate_variances = {
            name: RateVariance(self.economy, name, each, self.steps_per_year)
            for name, each in self.models.items()
            # History's implied vols already hold what rates add.
            if self.economy.accounts(name) and not self.real_world
        }
        self.anchors = {
            name: Anchor(pure_surface(each), self.models[name], self.rate_variances.get(name))
            for name, each in self.markets.items()
            if each.surface
        }
        self._walks: dict[tuple[int, bool], Walk] = {}

    @lazy
    def leverages(self) -> dict[str, Leverage]:
        """What makes the paths of each anchored underlying pay today's prices, if they are risk-neutral."""
        anchors = {} if self.real_world else self.anchors
        return {name: leverage_of(each.targets, self.steps_per_year) for name, each in anchors.items()}

    def varied(self, **changes: Any) -> Scenario:
        """Return a copy with some arguments changed.

        It keeps the drivers' matrices, unless a correlation is among them.

        It keeps the anchors too, so a bump to a model moves the anchored vols, and is not undone.
        """
        kept: dict[str, Any] = {"model": self.models, "market": self.markets, "fixings": self.fixing_times}
        kept |= {name: getattr(self, name) for name in ("times", "seed", "steps_per_year", "grid")}
        kept |= {"currency": self.currency, "rate_correlation": self.rate_correlation}
        models = changes.get("model", self.models)
        listed = models.values() if isinstance(models, Mapping) else [models]
        replays = any(getattr(each, "real_world", False) for each in listed)
        if not (replays or changes.keys() & {"correlation", "driver_correlation", "vol_correlation"}):
            kept["driver_correlation"] = self.driver_correlations
        varied = Scenario(**kept | changes)
        if "driver_correlation" in kept:
            varied.return_correlation = self.return_correlation
        if np.array_equal(varied.step_times, self.step_times):  # a process keeps what its surfaces need
            same = [name for name, model in varied.models.items() if model is self.models.get(name)]
            varied.processes |= {name: self.processes[name] for name in same}
        for name, anchor in self.anchors.items():
            same_surface = (
                name in varied.anchors and varied.markets[name].surface is self.markets[name].surface
            )
            if same_surface and replay.same_history(varied.models[name], anchor.model):
                varied.anchors[name] = anchor
        return varied

    def __repr__(self) -> str:
        models = ", ".join(f"{name}: {model}" for name, model in self.models.items())
        return f"Scenario({models}; {len(self.times)} dates to {self.times[-1]:g} years; seed {self.seed})"

    def __dir__(self) -> list[str]:
        internal = "anchors", "draws", "economy", "leverages", "mixing", "processes", "rate_variances"
        return [name for name in super().__dir__() if name not in internal]

    def _walk(self, until: float, pinned: bool = False) -> Walk:
        """Return the walk on the scenario's steps, continued as needed. If `pinned`, each date is a knot."""
        more = timeline.years_beyond(self.step_times, until)
        if (more, pinned) not in self._walks:
            times = timeline.continued(self.step_times, more, self.steps_per_year)
            processes: dict[Any, Any] = {
                n: branch(p, 0, times) if more else p for n, p in self.processes.items()
            }
            for name, each in self.leverages.items():
                weekly = leverage_of(each.targets, WEEKS)
                processes[name] = LeveredProcess(processes[name], each.tables, weekly.tables)
            processes |= {rate: RateProcess(model, times) for rate, model in self.economy.models.items()}
            knots = (
                times.searchsorted(self.times) if pinned else sobol.knot_steps(self.step_times, self.times)
            )
            terms = self.seed, self.mixing, times, knots
            self._walks[more, pinned] = Walk(
                {key: processes[key] for key in self.economy.keys},
                SharedDrivers(self.draws, *terms) if self.draws and not pinned else Drivers(*terms),
                self.economy.drifts(self.processes),
            )
        return self._walks[more, pinned]

    def today(self, paths: int | range = 1) -> Step:
        """Return day 0, whose index is -1."""
        return next(self._steps(path_range(paths), np.zeros(1), self.names, -1))

    def times_with(self, at: Any) -> np.ndarray:
        """Return the times of `steps(paths, at=at)`: the scenario's own, and any others of `at`."""
        more = years("at", at, self.date).ravel()
        if not ((more >= 0) & (more <= MAX_HORIZON + 1)).all():
            raise InputError(f"at must hold times from 0 to {MAX_HORIZON + 1:g} years")
        return timeline.merged(self.times, more)

    def steps(self, paths: int | range, at: Any = (), names: Iterable[str] | None = None) -> Iterator[Step]:
        """Yield each date in turn, for a number of paths or a range of path numbers.

        `at` adds any further times or dates, and `names` picks some underlyings. Neither changes a path.
        """
        names = [names] if isinstance(names, str) else names
        chosen = self.names if names is None else tuple(one_of("underlying", n, self.names) for n in names)
        if not chosen:
            raise InputError("names must hold at least one underlying")
        return self._steps(path_range(paths), self.times_with(at), chosen, 0)

    def pinned_steps(
        self, paths: range, at: np.ndarray, names: tuple[str, ...], skeletons: np.ndarray
    ) -> Iterator[Step]:
        """Yield what `steps` does, but with given moves of the independent motions from date to date.

        The dates must be after day 0. `skeletons` are shaped as `sobol.skeletons` gives them. The moves to a
        date are not read before a step that lies after the date before, so they may be filled in late.
        Where a time of `at` is a date but for rounding, the step has exactly that time.
        """
        return self._steps(paths, timeline.merged(at, self.times), names, 0, skeletons)

    def _steps(
        self,
        paths: range,
        times: np.ndarray,
        names: tuple[str, ...],
        first: int,
        skeletons: np.ndarray | None = None,
    ) -> Iterator[Step]:
        walk = self._walk(times[-1], pinned=skeletons is not None)
        economy, base = self.economy, Rate(self.currencies.base)
        steps, fractions = timeline.locate(walk.times, times)
        discounts, markets = np.exp(-self._rate.integral(times)).tolist(), self.markets
        means = {n: (markets[n].pure.expected_spot(times), markets[n].dividends_ahead(times)) for n in names}
        previous, before = walk.start(paths, economy.needed([*names, *economy.models]), skeletons), 0.0
        for i, (time, step) in enumerate(zip(times.tolist(), steps.tolist(), strict=True)):
            position = walk.moved(previous, step)
            processes, states = (
                walk.within(position, time) if fractions[i] else (walk.processes, position.states)
            )
            stretch, nodes = Stretch(walk, economy, previous, walk.cells(previous), before, time, states), {}
            for name, (mean, dividends) in means.items():
                place = processes[name], 1 if fractions[i] else step, states[name]
                nodes[name] = Nodes(self, name, time, paths, *place, mean[i], dividends[i], stretch)
            discount = discounts[i] * (np.exp(-stretch.now(base, 1), dtype=float) if base in states else 1)
            rates = {rate.currency: RateNodes(rate, stretch) for rate in economy.models}
            yield Step(first + i, time, discount, nodes, rates)
            previous, before = position, time


def path_range(paths: int | range) -> range:
    if not isinstance(paths, range):
        return range(whole_number("paths", paths, 1, MAX_PATHS))
    if paths.step != 1 or not 0 <= paths.start < paths.stop <= MAX_PATHS:
        raise InputError(f"paths must be a non-empty range of consecutive numbers below {MAX_PATHS:,}")
    return paths
