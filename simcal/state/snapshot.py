"""The market of one underlying on one date, as trades see it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from simcal.errors import InputError, floats, one_of
from simcal.kernels.black import implied_vol
from simcal.lazy import lazy
from simcal.market.curves import Market
from simcal.market.grid import MAX_EXPIRY, Grid
from simcal.scenarios.nodes import Nodes
from simcal.scenarios.rate_variance import RateVariance
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.quanto_smile import LOG_FAIR_VARIANCE, QuantoSmile, change
from simcal.state.ratios import MarketRatios, ratios_of
from simcal.state.smile_grid import SmileGrid, smile_grid_of
from simcal.state.smiles import Smiles

NEAR_ZERO = 1e-12  # the share of a spot or strike that stands for what the cash dividends leave nothing of


@dataclass(frozen=True, eq=False)
class Factors:
    """Discount or growth factors whose `logs` (time, path or 1) are linear between `times`."""

    times: np.ndarray
    logs: np.ndarray

    def log(self, time: Any) -> np.ndarray:
        i = self.times[1:-1].searchsorted(time)
        share = (time - self.times[i]) / (self.times[i + 1] - self.times[i])
        if not isinstance(time, float):  # one time is by far the commonest, and needs no array
            share = np.asarray(share)[..., None]
        return self.logs[i] + share * (self.logs[i + 1] - self.logs[i])

    def __call__(self, time: Any) -> np.ndarray:
        return np.exp(self.log(time))

    def since(self, time: float) -> Factors:
        return Factors(self.times, self.logs - self.log(time))


@dataclass(frozen=True, eq=False)
class MovedFactors(Factors):
    """The factors of `base`, times those of its own `logs`."""

    base: Factors

    def log(self, time: Any) -> np.ndarray:
        return self.base.log(time) + super().log(time)

    def since(self, time: float) -> Factors:
        return MovedFactors(self.times, self.logs - Factors.log(self, time), self.base.since(time))


@dataclass(frozen=True, eq=False)
class Dividends:
    """The value at a time of a market's later cash dividends, shaped (*time's shape, 1)."""

    market: Market = field(default_factory=Market)

    def __bool__(self) -> bool:
        return bool(self.market.cash_dividends)

    def __call__(self, time: Any) -> np.ndarray:
        return self.market.dividends_ahead(time)[..., None]


def _missing(_: Any) -> Any:
    raise InputError("this date's market has neither fixings nor a model")


@dataclass(eq=False, repr=False)
class Snapshot:
    """One underlying on one date. Arrays are over a block's paths, and times are years from day 0."""

    time: float
    paths: range
    spot: np.ndarray
    discount: Factors
    """`discount(time)` discounts from a later time to this date."""
    growth: Factors
    grid: Grid
    surfaces: Callable[[], np.ndarray]
    _: KW_ONLY
    nodes: Nodes | None = None
    """On simcal's own scenarios. Options are then read from these nodes, whatever the grid."""
    model_surfaces: Callable[[Grid], np.ndarray] | None = None
    """The calibrated models' vols on any grid. Where given, options are read from these."""
    spots_at: Callable[[np.ndarray], np.ndarray] = _missing
    """The spots (fixing, path) at times after the previous date, up to and including this one."""
    model: Callable[[float], tuple[Any, np.ndarray]] = _missing
    """The `models.dynamics.Dynamics` and its state for a trade that ends at the given time."""
    named_params: Callable[[], dict[str, np.ndarray]] | None = None
    dividends: Dividends = field(default_factory=Dividends)
    """The spot is a pure spot plus these. `growth`, the smiles and the variances are the pure spot's."""
    vol_shift: Any = 0.0
    """Added to every vol: a number, or one for each of the grid's expiries."""

    rate_variance: RateVariance | None = None
    """What stochastic rates add to the vols, if any move the forwards."""
    quanto: QuantoSmile | None = None
    """What changes the smiles, where they are restated for payments in another currency."""

    def __post_init__(self) -> None:
        self._smiles: dict[int, Smiles] = {}
        self.derived: dict[Any, Any] = {}
        """What valuers have worked out from this snapshot, for others to share."""
        self.from_models: dict[Any, Any] = {}
        """The same for what depends on the nodes' models alone, and so holds for other spots and curves."""

    @lazy
    def outside(self) -> np.ndarray:
        """How much of the latest value was read beyond a host's strikes, and below its shortest expiry."""
        return np.zeros((2, len(self.paths)))

    @property
    def params(self) -> dict[str, np.ndarray]:
        """The calibrated model's parameters by name."""
        if not (params := self.named_params and self.named_params()):
            raise InputError("a pricer that reads `params` needs a calibrator")
        return params

    def bumped(self, spot: float | np.ndarray = 1.0, vol: float | np.ndarray = 0.0) -> Snapshot:
        """Multiply the spot by a factor, with the smiles moved along, and add `vol` to `vol_shift`."""
        return self.changed(spot=self.spot * spot, vol_shift=self.vol_shift + np.asarray(vol))

    def changed(self, **changes: Any) -> Snapshot:
        """Change the spots, curves or vol shifts, and keep the smiles that have been computed so far."""
        moved = dataclasses.replace(self, **changes)
        moved._smiles, moved._smile_grid, moved.from_models = self._smiles, self._smile_grid, self.from_models
        return moved

    @lazy
    def pure_spot(self) -> np.ndarray:
        return np.maximum(self.spot - self.dividends(self.time), NEAR_ZERO * self.spot)

    def forward(self, time: float) -> np.ndarray:
        """Return pure spot x growth + the value at `time` of the cash dividends after it."""
        return self.pure_spot * self.growth(time) + self.dividends(time)

    @property
    def on_grid(self) -> bool:
        """Whether the vols on `grid` are all that is known, as on a host's scenarios."""
        return self.nodes is None and self.model_surfaces is None

    @lazy
    def _smile_grid(self) -> SmileGrid:
        nodes = self.own_nodes
        return smile_grid_of(nodes.scenario.models[nodes.name] if nodes else None, self.time)

    def _remaining(self, expiry: float) -> float:
        remaining, reach = float(expiry) - self.time, self.grid.expiries[-1] if self.on_grid else MAX_EXPIRY
        if not 0 < remaining <= reach + SAME_TIME:
            raise InputError(
                f"the surface at time {self.time:g} reaches {self.time + reach:g}, not {expiry:g}"
            )
        return remaining

    def smiles_to(self, expiry: float) -> Smiles:
        """Smiles that reach `expiry`. What they give for an earlier one does not depend on it."""
        remaining = self._remaining(expiry)
        bands = 0 if self.on_grid else self._smile_grid.bands_to(remaining)
        if max(self._smiles, default=-1) < bands:
            vols_on = self.model_surfaces or (self.nodes and self.nodes.surface)
            self._smiles[bands] = (
                self._smile_grid.smiles(vols_on, bands) if vols_on else Smiles([self.surfaces()], self.grid)
            )
        return self._smiles[max(self._smiles)]

    @property
    def own_nodes(self) -> Nodes | None:
        """The nodes whose model prices the options, if any."""
        return self.nodes if self.model_surfaces is None else None

    @lazy
    def ratios(self) -> MarketRatios | None:
        """What anchors the options to today's surface, if anything."""
        nodes = self.own_nodes
        if not nodes or nodes.name not in (scenario := nodes.scenario).anchors:
            return None
        name = nodes.name
        return ratios_of(scenario.anchors[name], scenario.leverages.get(name), scenario.markets[name])

    def clock(self, expiry: Any) -> np.ndarray:
        """Return the time to `expiry`, as the smiles count it."""
        remaining = np.asarray(expiry) - self.time
        return remaining if self.on_grid else self._smile_grid.clock(remaining)

    def deviation_shift(self, expiry: Any) -> np.ndarray:
        """Return `vol_shift` x sqrt(years to go). It is linear between expiries, and flat beyond."""
        remaining, shift = np.asarray(expiry) - self.time, self.vol_shift
        return (np.interp(remaining, self.grid.expiries, shift) if np.ndim(shift) else shift) * np.sqrt(
            remaining
        )

    def below_grid(self, expiry: Any) -> np.ndarray:
        return self.on_grid & (np.asarray(expiry) - self.time < self.grid.expiries[0] - SAME_TIME)

    def read(self, strike: Any, expiry: float, option: str) -> np.ndarray:
        """Return the undiscounted price, the probability of exercise and the pure spot's total variance."""
        sign = 1.0 if one_of("option", option, ("call", "put")) == "call" else -1.0
        smiles, strike = self.smiles_to(expiry), floats("strike", strike)
        if not (strike.min() > 0 and strike.max() < np.inf):
            raise InputError("a strike must be a finite number above 0")
        forward, net = self.pure_spot * self.growth(expiry), strike - self.dividends(expiry)
        strike, shift = np.maximum(net, NEAR_ZERO * strike), float(self.deviation_shift(expiry))
        anchor = self.ratios.at(self.time, float(expiry), strike) if self.ratios else (0, 0)
        log_strikes = np.log(strike / forward)
        if self.quanto:
            level, slope = change(log_strikes, list(self.quanto.at(np.array([expiry]))[:, 0]), np.sqrt)
            anchor = anchor[0] + level, anchor[1] + slope
        read = smiles.read(float(self.clock(expiry)), log_strikes, sign, anchor, shift)
        self._note_outside(read[3].reshape(-1, len(self.paths)).max(axis=0), expiry)
        read[0] = forward * read[0] + (sign > 0) * (strike - net)
        return read[:3]

    def implied_vol(self, strike: Any, expiry: float) -> np.ndarray:
        """Black's vol for the whole `forward`."""
        if not self.dividends(expiry).any():
            return np.sqrt(self.read(strike, expiry, "call")[2] / (expiry - self.time))
        forward, (call, put) = (
            self.forward(expiry),
            (self.read(strike, expiry, each)[0] for each in ("call", "put")),
        )
        return implied_vol(np.minimum(call, put), forward, strike, expiry - self.time, call < put)

    def atm_variance(self, expiry: float) -> np.ndarray:
        """Return the pure spot's implied variance at the forward, times the years to go."""
        return self.read(self.forward(expiry), expiry, "call")[2]

    def option(self, strike: Any, expiry: float, option: str) -> np.ndarray:
        """Return the value on this date of a European "call" or "put". There may be a strike per path."""
        return self.discount(expiry) * self.read(strike, expiry, option)[0]

    def digital(self, strike: Any, expiry: float, option: str) -> np.ndarray:
        """Return the value on this date of 1 paid if the option ends in the money, with the skew's part."""
        return self.discount(expiry) * self.read(strike, expiry, option)[1]

    def total_variances(self, expiries: np.ndarray, start: float = 0.0) -> np.ndarray:
        """Return the fair variance (expiry, path) to some rising expiries, times the years to go.

        A model gives its own forward variance, which is anchored over the time from `start`, if that is
        still to come, to the last expiry. Otherwise a strip of options replicates it.
        """
        remaining = expiries - self.time
        if nodes := self.own_nodes:
            totals = nodes.mean_variance(remaining) * remaining[:, None]
            totals *= (
                self.ratios.of_variance(max(start, self.time), float(expiries[-1])) if self.ratios else 1
            )
        else:
            smiles = self.smiles_to(expiries[-1])
            totals, shares = np.swapaxes([smiles.log_contract(clock) for clock in self.clock(expiries)], 0, 1)
            self._note_outside(shares[-1], expiries[-1])
            if self.rate_variance:  # a strip holds the bonds' variance too, which the spot's returns lack
                totals = self.rate_variance.spot_variances(totals, remaining, self.time)
        if self.quanto:
            totals = totals * np.exp(self.quanto.at(expiries)[LOG_FAIR_VARIANCE])
        return (np.sqrt(totals) + self.deviation_shift(expiries)[:, None]) ** 2

    def total_variance(self, expiry: float) -> np.ndarray:
        """Return the fair variance to `expiry`, times the years to go."""
        self._remaining(expiry)
        return self.total_variances(np.array([float(expiry)]))[0]

    def _note_outside(self, share: np.ndarray, expiry: float) -> None:
        if self.on_grid:
            np.maximum(self.outside, np.broadcast_arrays(share, self.below_grid(expiry)), out=self.outside)
