"""Option quotes of one underlying on one date."""

from __future__ import annotations

import dataclasses
import datetime
from dataclasses import dataclass, field

import numpy as np

from simcal.errors import InputError, floats, number, together
from simcal.lazy import lazy
from simcal.market.curves import Curve, Market
from simcal.market.surface import VolSurface

_COLUMNS = ("expiry", "strike", "forward", "vol", "bid", "ask", "discount")


@dataclass(frozen=True, eq=False, repr=False)
class Quotes:
    """European implied vols, one per row, sorted by expiry (years) and strike.

    `bid` and `ask` are vols too. They and `discount` are NaN where unknown. `left_out` counts the rows that
    were dropped, by reason, and `notes` says what was assumed.

    `strike`, `forward` and `spot` are prices, vols are decimals, and `discount` is the discount factor to
    each row's expiry. The arrays broadcast against each other. `date` is day 0, and `underlying` a name.
    """

    expiry: np.ndarray
    strike: np.ndarray
    forward: np.ndarray
    vol: np.ndarray
    bid: np.ndarray = field(default_factory=lambda: np.array(np.nan))
    ask: np.ndarray = field(default_factory=lambda: np.array(np.nan))
    discount: np.ndarray = field(default_factory=lambda: np.array(np.nan))
    spot: float | None = None
    date: datetime.date | None = None
    underlying: str | None = None
    left_out: dict[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    quoted_spot: float | None = None
    """The spot that goes with `forward`, where `spot` replaces it."""
    cash_dividends: tuple[tuple[float, float], ...] = ()
    """(years, amount) of those that the forwards allow for. `market()` carries them."""
    rate: Curve | None = None
    """The curve that gave `discount`, which `market()` keeps whole."""
    growth: Curve | None = None
    """The forward's growth rate, where it is known between the expiries too."""

    def __post_init__(self) -> None:
        given = [floats(name, getattr(self, name)) for name in _COLUMNS]
        shape = together(", ".join(_COLUMNS), *given)
        columns = [np.broadcast_to(column, shape).ravel() for column in given]
        if not len(columns[0]):
            reasons = "".join(f"; left out {count:,}: {reason}" for reason, count in self.left_out.items())
            raise InputError(f"there are no usable quotes{reasons}")
        order = np.lexsort((columns[1], columns[0]))
        for name, column in zip(_COLUMNS, columns, strict=True):
            if name in _COLUMNS[:4] and not ((column > 0) & np.isfinite(column)).all():
                raise InputError(f"each quote's {name} must be a finite number above 0")
            object.__setattr__(self, name, column[order])

    def __len__(self) -> int:
        return len(self.vol)

    def __repr__(self) -> str:
        span = f"{len(self.expiries)} expiries from {self.expiry[0]:.3g} to {self.expiry[-1]:.3g} years"
        dropped = [f"left out {count:,}: {reason}" for reason, count in self.left_out.items()]
        return "\n".join([f"{len(self):,} quotes, {span}", *dropped, *self.notes])

    @property
    def expiries(self) -> np.ndarray:
        return np.unique(self.expiry)

    @property
    def log_strike(self) -> np.ndarray:
        return np.log(self.strike / self.forward)

    def smiles(self) -> list[slice]:
        """Return the slice of rows that belongs to each expiry."""
        starts = np.searchsorted(self.expiry, self.expiries).tolist()
        return [slice(*ends) for ends in zip(starts, [*starts[1:], len(self)], strict=True)]

    @property
    def z(self) -> np.ndarray:
        """Standardised moneyness. The ATM vol is interpolated, or is the nearest quote's."""
        k = self.log_strike
        atm = [np.full(len(k[rows]), np.interp(0, k[rows], self.vol[rows])) for rows in self.smiles()]
        return k / (np.concatenate(atm) * np.sqrt(self.expiry))

    def where(self, keep: np.ndarray, reason: str) -> Quotes:
        """Return the rows where `keep` is true, and count the others as left out for `reason`."""
        dropped = self.left_out.get(reason, 0) + int((~keep).sum())
        left_out = {**self.left_out, reason: dropped} if dropped else self.left_out
        return dataclasses.replace(self, left_out=left_out, **{n: getattr(self, n)[keep] for n in _COLUMNS})

    def select(
        self, *, expiries: tuple[float, float] | None = None, z: tuple[float, float] | None = None
    ) -> Quotes:
        """Keep the quotes within (low, high) of `expiries`, in years, and of `z`."""
        kept = self
        for name, limits in (("expiry", expiries), ("z", z)):
            if limits is not None:
                values, (low, high) = getattr(kept, name), limits
                kept = kept.where((low <= values) & (values <= high), f"{name} outside [{low:g}, {high:g}]")
        return kept

    def padded(self, column: np.ndarray) -> np.ndarray:
        """Arrange a column as (expiry, strike), with NaN after the end of each smile."""
        smiles = [column[rows] for rows in self.smiles()]
        table = np.full((len(smiles), max(map(len, smiles))), np.nan)
        for row, smile in zip(table, smiles, strict=True):
            row[: len(smile)] = smile
        return table

    @lazy
    def surface(self) -> VolSurface:
        """`VolSurface.fit` of these quotes."""
        return VolSurface.fit(self)

    def spot_of_forwards(self, *candidates: float | None) -> float:
        """Return the first candidate spot that fits the forwards, or else the spot that they imply."""
        first, later = self.expiry[0], min(self.expiry.searchsorted(self.expiry[0] + 0.25), len(self) - 1)
        span = self.expiry[later] - first
        carry = np.log(self.forward[later] / self.forward[0]) / span if span else 0.0
        implied = float(self.forward[0] * np.exp(-carry * first))
        # A dividend or a steep curve may lie before the first expiry.
        room = 0.005 + (0.15 if span else 0.6) * first
        return next((each for each in candidates if each and abs(np.log(each / implied)) < room), implied)

    def market(
        self, rate: float | Curve | None = None, spot: float | None = None, *, anchor: bool = True
    ) -> Market:
        """Build a `Market` with the quotes' forwards at every expiry and, with `anchor`, their surface.

        A `spot` that differs from the quotes' moves the forwards with it, and the smiles with the forwards.

        Rate and carry are flat between expiries, unless they came from curves. Past the last, the rate
        keeps its last value, and the carry its average over the second half of the range, since one short
        last piece is mostly noise.
        Without a spot, the first forward stands in. Without discount factors or `rate`, the rate is 0.
        """
        times, first = np.unique(self.expiry, return_index=True)
        forwards, discounts = self.forward[first], self.discount[first]
        spot = number("spot", self.spot or forwards[0] if spot is None else spot, 0, above=True)
        quoted = self.quoted_spot or self.spot
        if not quoted:
            quoted = spot if spot == forwards[0] else self.spot_of_forwards(spot)
        if (rate := self.rate if rate is None else rate) is None:
            known, zeros = np.isfinite(discounts), -np.log(discounts) / times
            rate = Curve.from_averages(times[known], zeros[known]) if known.any() else Market().rate
        if self.growth is not None:
            # The forwards at the expiries stay exact, and the curve gives the shape around them.
            knots, rest = (
                np.union1d(times, self.growth.times),
                np.log(forwards / quoted) - self.growth.integral(times),
            )
            forwards = quoted * np.exp(
                self.growth.integral(knots) + knots * np.interp(knots, times, rest / times)
            )
            times = knots
        carry, last = Curve.from_averages(times, np.log(forwards / quoted) / times), times[-1]
        for _ in range(30 * bool(self.cash_dividends)):
            # forward = growth x (spot - the dividends up to the expiry, each over its own growth)
            dates, amounts = np.transpose(self.cash_dividends)
            paid = (dates <= times[:, None] + 1e-9) @ (amounts * np.exp(-carry.integral(dates)))
            carry = Curve.from_averages(times, np.log(forwards / (quoted - paid)) / times)
        later = (carry.integral(last) - carry.integral(last / 2)) / (last / 2)
        carry, rates = Curve([*times, 2 * last], [*carry.values, later]), Curve.of("rate", rate, -50, 50)
        knots = np.union1d(carry.times, rates.times)
        dividend = Curve(knots, rates(knots) - carry(knots))
        surface = self.surface if anchor else None
        return Market(
            spot, rate, dividend, date=self.date, surface=surface, cash_dividends=self.cash_dividends
        )
