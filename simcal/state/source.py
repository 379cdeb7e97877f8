"""The seam through which scenarios enter a run, whether simcal simulates them or a host engine does."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType

import numpy as np

from simcal.calibration.recalibration import Recalibration
from simcal.calibration.solver import Solver
from simcal.errors import InputError
from simcal.lazy import lazy
from simcal.market.currencies import Currencies
from simcal.market.curves import Market
from simcal.market.grid import Grid
from simcal.models.dynamics import Dynamics
from simcal.models.heston.model import Heston
from simcal.scenarios.rate_variance import RateVariance
from simcal.scenarios.rates import Economy
from simcal.scenarios.scenario import Scenario
from simcal.state.curves import NodeCurves
from simcal.state.fits import Calibration, Fits
from simcal.state.market import MarketState, Timeline
from simcal.state.pilot import Need, Pilot
from simcal.state.shifted_fits import ShiftedPilot

Arrays = Mapping[str, np.ndarray]


class Source(abc.ABC):
    """A source gives today's market, the markets of any range of paths, and a pilot sample of the nodes.

    The rest of the engine never asks which kind it has: whatever differs between kinds is a member here.
    """

    scrambles = 1
    """Path p belongs to the independent group p % `scrambles`."""
    real_world = False
    """Whether the paths are known to be statistical, so that their means are no prices."""
    long_grid: Grid
    """The grid of the fits for trades that outlast `grid`."""
    own_grids: Mapping[str, Grid] = MappingProxyType({})
    """By underlying: the grid of the fits that value its trades, in place of the usual ones."""
    vol_reach: float
    """The longest expiry, in years, for which a node has vols."""
    driver_correlations: Sequence[np.ndarray] | None
    """The matrices of the spots' drivers and of the second drivers, or None if they are not known."""
    economy: Economy
    """How the underlyings and the rates hang together. Unknown correlations count as 0."""
    rates_follow_models = False
    """Whether a node's curves are always day 0's, moved by the Hull-White states alone."""

    def __init__(
        self,
        markets: Mapping[str, Market],
        currencies: Currencies,
        grid: Grid,
        outputs: np.ndarray,
        seed: int,
    ) -> None:
        self.markets, self.currencies, self.grid = dict(markets), currencies, grid
        self.outputs, self.seed = outputs, seed
        self.date = next((each.date for each in markets.values() if each.date), None)
        self.curves = NodeCurves(markets, currencies)
        self.derived: dict[object, np.ndarray] = {}
        """What valuers have worked out from day 0, for others to share."""

    @lazy
    def rate_variances(self) -> dict[str, RateVariance]:
        """What stochastic rates add to the vols of the underlyings that they move."""
        return {
            name: RateVariance(self.economy, name) for name in self.markets if self.economy.accounts(name)
        }

    @abc.abstractmethod
    def today(self) -> MarketState:
        """Return day 0 on one path, without fitted models."""

    @abc.abstractmethod
    def surfaces_today(self, keys: Iterable[tuple[str, Grid]]) -> list[np.ndarray | None]:
        """Return day 0's surface of each underlying on a grid, or None where it is not known."""

    @abc.abstractmethod
    def states(
        self, timeline: Timeline, paths: range, names: Collection[str], inputs: Arrays
    ) -> Iterator[MarketState]:
        """Yield the market on each of the timeline's steps, with at least the underlyings in `names`.

        `inputs` are these paths' rows of any arrays that the source was recorded in.
        """

    @abc.abstractmethod
    def pilot(
        self, timeline: Timeline, calibration: Calibration, needs: set[Need], paths: int, shifted: bool
    ) -> Pilot:
        """Return a sample of the nodes that trades with these `needs`, all on one underlying, will meet.

        With `shifted`, the sample also has their models under shifted vols.
        """

    @abc.abstractmethod
    def default_times(self, usual: np.ndarray, margin_periods: Collection[float]) -> np.ndarray:
        """Return the default dates beside the outputs, where simcal would choose the `usual` ones."""

    @abc.abstractmethod
    def has_times(self, times: np.ndarray) -> np.ndarray:
        """Return a mask of the further `times` at which there is a market."""

    @abc.abstractmethod
    def payment_discounts(self, earlier: MarketState, market: MarketState, times: np.ndarray) -> np.ndarray:
        """Return the discount factors (time, path or 1) to day 0 of payments between two dates."""

    def check_joint_rates(self, curves: Collection[str | None]) -> None:
        """Refuse one netting set's VarMargin on these curves, if their correlation is not known."""
        return

    def unmodelled_rates(self) -> Collection[str | None]:
        """Return the currencies whose rates may be random on the paths, though they have no rate model."""
        return ()

    @abc.abstractmethod
    def scenario_to(self, time: float, calibration: Calibration, curves: Collection[str | None]) -> Scenario:
        """Return how the markets move from day 0 to `time`. Trades depend on the `curves` of currencies."""

    @abc.abstractmethod
    def describe(self) -> object:
        """Return what tells these paths from those of another source."""

    def sample_spots(self, times: np.ndarray, names: Collection[str], paths: int) -> Iterable[Arrays] | None:
        """Return some paths' spots at each of `times`, or None if the source cannot draw them itself."""
        return None

    def world_today(self, calibration: Calibration) -> MarketState | None:
        """Return day 0 under the model that generates the scenarios, if trades can be valued under it."""
        return None

    def own_dynamics(self, name: str) -> tuple[Dynamics, np.ndarray]:
        """Return the risk-neutral law of an underlying's paths, and its state on day 0.

        Where that is not known, the Heston model that fits day 0's surface stands in.
        """
        vols = self.today().underlyings[name].surfaces()
        vols = (
            self.rate_variances[name].removed(vols, self.grid, 0.0) if name in self.rate_variances else vols
        )
        driver = Recalibration(Solver(Heston), self.grid)
        if not np.isfinite(params := driver.step(vols).params).all():
            raise InputError(f"a quanto needs the day-0 surface of {name}, with enough vols for a Heston fit")
        return driver.family.dynamics(params)

    def follows(self, model: type, name: str) -> bool:
        """Return whether an underlying's scenarios come from this class of model."""
        return False

    @abc.abstractmethod
    def needs_short_fits(self, name: str, calibration: Calibration) -> bool:
        """Return whether a short trade on an underlying is better served by a fit of its own.

        In the model's own world every grid gives the same fit, and a few days tell parameters apart worst.
        """

    def _recorded_pilot(
        self,
        states: Iterable[MarketState],
        timeline: Timeline,
        calibration: Calibration,
        needs: set[Need],
        shifted: bool,
    ) -> Pilot:
        """Fit the pilot paths' `states`, which are on the shared dates, and record their nodes."""
        keys = {calibration.model_key(*need) for need in needs}
        until = {key: end for key, end in calibration.until.items() if key in keys}
        fits = Fits(dataclasses.replace(calibration, until=until))
        partners = ShiftedPilot(calibration, needs, self.seed) if shifted else None

        def fitted() -> Iterator[MarketState]:
            yield calibration.on_day_0(self.today()).market()
            for observed in states:
                models = fits.step(observed)
                if partners and observed.index and timeline.is_shared[observed.index]:
                    partners.add(models, observed.time)
                if observed.index:
                    yield models.market()

        pilot = Pilot.record(fitted(), timeline.dates, timeline.is_shared, needs, self.rates_follow_models)
        return partners.attached(pilot) if partners else pilot
