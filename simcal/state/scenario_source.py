"""Each date's market from simcal's own scenarios."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from simcal.errors import InputError
from simcal.lazy import lazy
from simcal.market.grid import Grid
from simcal.models.dynamics import Dynamics
from simcal.scenarios.nodes import Nodes, Step
from simcal.scenarios.scenario import Scenario
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.fits import Calibration, surfaces_on
from simcal.state.market import MarketState, Timeline
from simcal.state.pilot import Need, Pilot
from simcal.state.snapshot import Dividends, Snapshot
from simcal.state.source import Arrays, Source

_NO_TIMES = np.empty(0)
_MOST_SPELLED_OUT = 300  # underlyings whose correlations describe a source in full, as in older stores


class ScenarioSource(Source):
    """The paths of a `Scenario`, whose times are the output dates. They can be stepped to any other time."""

    vol_reach, rates_follow_models = np.inf, True

    def __init__(self, scenario: Scenario, horizon: float = 0.0) -> None:
        """A `horizon` beyond the scenario's last date is one more output date, and changes no path."""
        if not isinstance(scenario, Scenario):
            raise InputError(f"scenario must be a Scenario, not {scenario!r}")
        outputs = np.append(scenario.times, [horizon] * bool(horizon > scenario.times[-1] + SAME_TIME))
        super().__init__(scenario.markets, scenario.currencies, scenario.grid, outputs, scenario.seed)
        self.scenario, self.scrambles, self.economy = scenario, scenario.scrambles, scenario.economy
        self.long_grid = Grid.of("long") if self.grid == Grid.of("default") else self.grid
        self.driver_correlations, self.real_world = scenario.driver_correlations, scenario.real_world
        self.rate_variances.update(scenario.rate_variances)

    def today(self) -> MarketState:
        return self.state(self.scenario.today(), Timeline.of_outputs(self.outputs))

    def surfaces_today(self, keys: Iterable[tuple[str, Grid]]) -> list[np.ndarray | None]:
        today = self.today().underlyings
        return [surfaces_on(grid, today[name])[0] for name, grid in keys]

    def states(
        self, timeline: Timeline, paths: range, names: Collection[str], inputs: Arrays
    ) -> Iterator[MarketState]:
        return (self.state(step, timeline) for step in self.scenario.steps(paths, timeline.steps, names))

    def state(self, step: Step, timeline: Timeline, names: Iterable[str] | None = None) -> MarketState:
        """Return the market of one of the scenario's steps, with all of its underlyings or with `names`."""
        underlyings, rates = {}, step.rates
        for name in step.nodes if names is None else names:
            nodes = step[name]
            underlyings[name] = Snapshot(
                step.time,
                nodes.paths,
                nodes.spot,
                *self.curves.curves(name, step.time, rates),
                self.grid,
                functools.partial(getattr, nodes, "implied_vol"),
                nodes=nodes,
                rate_variance=self.rate_variances.get(name),
                dividends=Dividends(self.markets[name]),
                spots_at=_Fixings(nodes, timeline.fixing_times.get(name, _NO_TIMES)),
            )
        date = timeline.index(step.time), step.time, nodes.paths, step.discount
        return MarketState(*date, underlyings, currencies=self.curves.states(step.time, rates))

    def pilot(
        self, timeline: Timeline, calibration: Calibration, needs: set[Need], paths: int, shifted: bool
    ) -> Pilot:
        """Record the run's own first paths."""
        shared, names = timeline.dates[timeline.is_shared][1:], {name for name, _ in needs}
        steps = self.scenario.steps(paths, shared, names) if paths else ()
        states = (self.state(step, timeline) for step in steps if timeline.has(step.time))
        return self._recorded_pilot(states, timeline, calibration, needs, shifted)

    def default_times(self, usual: np.ndarray, margin_periods: Collection[float]) -> np.ndarray:
        return usual

    def has_times(self, times: np.ndarray) -> np.ndarray:
        return np.ones(len(times), bool)

    def payment_discounts(self, earlier: MarketState, market: MarketState, times: np.ndarray) -> np.ndarray:
        return np.exp(-market.currencies[None].log_account_at(times))

    def scenario_to(self, time: float, calibration: Calibration, curves: Collection[str | None]) -> Scenario:
        return self.scenario.varied(times=[time])

    def own_dynamics(self, name: str) -> tuple[Dynamics, np.ndarray]:
        return super().own_dynamics(name) if self.real_world else self.scenario.today()[name].dynamics()

    def describe(self) -> object:
        scenario, correlations = self.scenario, np.round(self.scenario.driver_correlations, 9).tobytes()
        if len(scenario.names) > _MOST_SPELLED_OUT:
            correlations = hashlib.sha256(correlations).digest()
        return self.seed, scenario.models, scenario.steps_per_year, self.grid, correlations

    def sample_spots(self, times: np.ndarray, names: Collection[str], paths: int) -> Iterator[Arrays]:
        for step in self.scenario.steps(paths, times, sorted(names)):
            if abs(times - step.time).min() <= SAME_TIME:
                yield {name: step[name].spot for name in names}

    def world_today(self, calibration: Calibration) -> MarketState | None:
        if self.real_world:
            return None
        return dataclasses.replace(calibration, calibrator=None, starts={}).on_day_0(self.today()).market()

    def needs_short_fits(self, name: str, calibration: Calibration) -> bool:
        assert calibration.calibrator
        is_exact = self.follows(calibration.calibrator.model, name) and not self.markets[name].surface
        return self.long_grid != self.grid and not is_exact  # any other grid is the user's own choice

    def follows(self, model: type, name: str) -> bool:
        return type(self.scenario.models[name]) is model


class _Fixings:
    """Reading spots walks the steps again, so all that the book needs of a date are read at once."""

    def __init__(self, nodes: Nodes, wanted: np.ndarray) -> None:
        limits = wanted.searchsorted(np.add([nodes.previous_time, nodes.time], SAME_TIME), "right")
        self._nodes, self._times = nodes, wanted[slice(*limits)]

    @lazy
    def _spots(self) -> np.ndarray:
        return self._nodes.spots_at(self._times)

    def __call__(self, times: np.ndarray) -> np.ndarray:
        if np.min(times, initial=np.inf) < self._nodes.time - SAME_TIME:
            places = self._times.searchsorted(times)
            if places.max() < len(self._times) and (self._times[places] == times).all():
                return self._spots[places]
        return self._nodes.spots_at(times)
