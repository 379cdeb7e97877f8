"""A book on one date of a block of paths, as measures see it. It can be valued again after any `Move`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from simcal.calibration.protocol import Fit
from simcal.errors import InputError, one_of
from simcal.kernels.jit import kernel
from simcal.lazy import lazy
from simcal.market.grid import Grid
from simcal.pricing.bookings import Bookings
from simcal.pricing.conversion import Converted, ConvertedBlock
from simcal.pricing.setup import Setup
from simcal.pricing.valuer import Flow, MoveRegressions, Revaluation, Sheet
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.fits import Models
from simcal.state.market import MarketState
from simcal.state.moves import Move, MovedMarkets
from simcal.state.snapshot import Snapshot

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Valuers:
    """All that values a book's trades."""

    setup: Setup
    groups: Iterable[Converted]
    bookings: Bookings
    regressions: MoveRegressions

    def sheet(self, time: float, paths: int, chosen: np.ndarray | None = None) -> Sheet:
        due = self.setup.book.pay_times > time + SAME_TIME
        alive = np.zeros((len(due), paths), bool)
        alive[due if chosen is None else due & chosen] = True
        return Sheet(np.zeros(alive.shape), alive, only=chosen)

    def today(self, values: np.ndarray) -> Date:
        """Return day 0 on one path, where the trades are worth `values`."""
        sheet = self.sheet(0.0, 1)
        sheet.values[:, 0], sheet.alive[:, 0] = values, self.setup.book.portfolio.last_payments > SAME_TIME
        for valuer in (group.valuer for group in self.groups if group.valuer.day0_outside is not None):
            sheet.outside = np.zeros((2, len(values), 1)) if sheet.outside is None else sheet.outside
            sheet.outside[:, valuer.positions, 0] = valuer.day0_outside
        blocks = functools.cache(lambda: [group.block(range(1)) for group in self.groups])
        return Date(self, _Markets(self.setup.models_today()), blocks, sheet)


class _Markets(dict[Grid, MarketState]):
    """One date's markets by the grid of their fits, each made once so that its smiles are shared."""

    def __init__(self, models: Models) -> None:
        self.models = models

    def __missing__(self, grid: Grid) -> MarketState:
        return self.setdefault(grid, self.models.market(grid))


class ValuersBlock:
    """A book on one block of paths, which is stepped from the date `today` on."""

    def __init__(
        self, valuers: Valuers, today: Date, paths: range, blocks: Sequence[ConvertedBlock] | None = None
    ) -> None:
        self._valuers, self._today, self._paths = valuers, today, paths
        self._blocks = [group.block(paths) for group in valuers.groups] if blocks is None else blocks
        self._earlier = today.models.observed

    def step(self, models: Models) -> Date:
        return self._step(_Markets(models))

    def step_beside(self, other: Date) -> Date:
        """Step to a date of the same paths, and share its fits and smiles."""
        return self._step(other._markets)

    def _step(self, markets: _Markets) -> Date:
        valuers, observed = self._valuers, markets.models.observed
        if observed.time <= SAME_TIME:
            return Date(
                valuers, markets, lambda: self._blocks, self._today.sheet_on(self._paths), (), self._today
            )
        sheet = valuers.sheet(observed.time, len(self._paths), valuers.setup.read_on(observed.index))
        flows = self.advance(markets.__getitem__, observed, sheet)
        return Date(valuers, markets, lambda: self._blocks, sheet, flows)

    def advance(
        self, market_on: Callable[[Grid], MarketState], observed: MarketState, sheet: Sheet
    ) -> list[Flow]:
        """Write the next date's `sheet`, and return the discounted payments since the previous date."""
        valuers = self._valuers
        flows = [flow for block in self._blocks for flow in block.step(market_on(block.grid), sheet)]
        flows += valuers.bookings.add(observed, self._earlier.time, sheet)
        if flows:
            times = np.unique([flow.time for flow in flows])
            found = valuers.setup.source.payment_discounts(self._earlier, observed, times)
            factors = dict(zip(times.tolist(), found, strict=True))
            flows = [Flow(row, time, amount * factors[time]) for row, time, amount in flows]
        self._earlier = dataclasses.replace(observed, underlyings={})  # so that its surfaces are freed
        return flows

    def blank_sheet(self, time: float, chosen: np.ndarray) -> Sheet:
        return self._valuers.sheet(time, len(self._paths), chosen)


class Date:
    """One date of a block of paths: its market, its fits and the trades' values.

    Trades and netting sets are in the portfolio's order, and money is in the base currency.
    """

    def __init__(
        self,
        valuers: Valuers,
        markets: _Markets,
        blocks: Callable[[], Sequence[ConvertedBlock]],
        sheet: Sheet,
        flows: Sequence[Flow] = (),
        one_path: Date | None = None,
    ) -> None:
        self._valuers, self._markets, self._blocks, self._one_path = valuers, markets, blocks, one_path
        self.models, self.sheet = markets.models, sheet
        observed = self.models.observed
        self.time, self.paths = observed.time, observed.paths
        self.discount = np.full(len(self.paths), observed.discount, float)
        """(path,): from this date to day 0."""
        self.flows = flows
        """The payments after the previous valuation date, up to and including this one, discounted."""
        self.axes_read: set[str] = set()
        """Which of "trade" and "netting_set" the arrays that were read are along."""
        self._memo: dict[object, Any] = {}
        self._latest_move: tuple[Move, MovedMarkets] | None = None

    def __repr__(self) -> str:
        return f"Date(time {self.time:g}; {len(self.sheet.values):,} trades on {len(self.paths):,} paths)"

    def __dir__(self) -> list[str]:
        return [
            "alive",
            "discount",
            "fit",
            "flows",
            "market",
            "net_values",
            "paths",
            "time",
            "underlying",
            "values",
        ]

    @property
    def values(self) -> np.ndarray:
        """(trade, path): not discounted, and after the date's own payments."""
        self.axes_read.add("trade")
        return _read_only(self.sheet.values)

    @property
    def alive(self) -> np.ndarray:
        """(trade, path): whether the trade still exists."""
        self.axes_read.add("trade")
        return _read_only(self.sheet.alive)

    @lazy
    def net_values(self) -> np.ndarray:
        """(netting set, path): the sum of each set's `values`."""
        self.axes_read.add("netting_set")
        members = self._valuers.setup.book.portfolio.members
        net = np.zeros((len(members), len(self.paths)))
        for total, rows in zip(net, members, strict=True):
            total += self.sheet.values[rows].cumsum(axis=0)[-1]  # sum() has another order for one path
        return _read_only(net)

    @lazy
    def market(self) -> MarketState:
        """The underlyings, with their smiles and models, and the currencies."""
        return self.market_on(next((each.grid for each in self._blocks()), self._valuers.setup.source.grid))

    def market_on(self, grid: Grid) -> MarketState:
        """Return the market whose pricers read the fits on `grid`."""
        return self._markets[grid]

    def _name(self, name: str | None) -> str:
        names = self.models.observed.underlyings
        return one_of("underlying", next(iter(names)) if name is None and len(names) == 1 else name, names)

    def underlying(self, name: str | None = None) -> Snapshot:
        """Return one underlying's spot, curves and smiles. The name may be left out if there is only one."""
        return self.market.underlyings[self._name(name)]

    def fit(self, name: str | None = None) -> Fit:
        """Return the calibrator's fit to one underlying's surfaces."""
        calibration = self._valuers.setup.calibration
        if calibration.calibrator is None:
            raise InputError("this run has no calibrator, and so no fits")
        return self.models.fit((self._name(name), calibration.grid))

    # The rest serves simcal's own measures.

    @property
    def distinct(self) -> Date:
        """This date without repeated paths: day 0 is the same on all of them."""
        return self._one_path or self

    def sheet_on(self, paths: range) -> Sheet:
        """Return day 0's sheet, repeated for each of some paths."""
        arrays = self.sheet.values, self.sheet.alive, self.sheet.outside
        return Sheet(*(each if each is None else each.repeat(len(paths), axis=-1) for each in arrays))  # type: ignore[arg-type]

    def changed(
        self,
        sheet: Sheet | None = None,
        flows: Sequence[Flow] | None = None,
        regressions: MoveRegressions | None = None,
    ) -> Date:
        """Return this date with values and payments from elsewhere, or with further regressions."""
        valuers = dataclasses.replace(self._valuers, regressions=regressions or self._valuers.regressions)
        flows = self.flows if flows is None else flows
        return Date(valuers, self._markets, self._blocks, sheet or self.sheet, flows, self._one_path)

    def once(self, key: object, find: Callable[[], T]) -> T:
        """Return `find()`, which is computed once for all the measures that give the same `key`."""
        if key not in self._memo:
            self._memo[key] = find()
        return self._memo[key]

    @lazy
    def unmoved(self) -> np.ndarray:
        """What `revalue` gives without a move. On day 0 the values themselves come from more inner paths."""
        return self.revalue(Move()) if self.time <= SAME_TIME else self.sheet.values

    def grids(self, chosen: np.ndarray) -> list[Grid]:
        """Return the grids of the fits that the `chosen` trades read."""
        return list(dict.fromkeys(block.grid for block in self._blocks_of(chosen)))

    def _blocks_of(self, chosen: np.ndarray) -> Iterator[ConvertedBlock]:
        return (block for block in self._blocks() if chosen[block.positions].any())

    def branch(self, chosen: np.ndarray, paths: range) -> ValuersBlock:
        """Return a copy of the `chosen` trades on the block's `paths`, to be advanced in other markets."""
        blocks = self._blocks_of(chosen)
        if self.time <= SAME_TIME:  # which has one path
            blocks = (
                each.block(paths) for each in self._valuers.groups if chosen[each.valuer.positions].any()
            )
        return ValuersBlock(
            self._valuers, self, paths, [each.branch(chosen, MoveRegressions()) for each in blocks]
        )

    def _moved(self, move: Move) -> MovedMarkets:
        """Keep the latest move's markets, since two requests in a row may share its fits."""
        if self._latest_move is None or self._latest_move[0] is not move:
            curves = self._valuers.setup.source.curves
            self._latest_move = move, MovedMarkets(move, self.models, self._markets, curves)
        return self._latest_move[1]

    def revalue(
        self, move: Move, chosen: np.ndarray | None = None, nested: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the values (trade, path) after a `move`. Only the rows of the `chosen` trades are sure.

        If time passes, they include the payments until then, and are discounted back to this date. `nested`
        is as in `Revaluation`.
        """
        valuers, markets = self._valuers, self._moved(move)
        chosen = np.ones(len(self.sheet.values), bool) if chosen is None else chosen
        sheet, flows = (
            valuers.sheet(move.later.time if move.later else self.time, len(self.paths), chosen),
            [],
        )
        grid = valuers.setup.source.grid
        for block in self._blocks_of(chosen):
            grid = block.grid
            if move.later:
                flows += block.branch(chosen, valuers.regressions).step(markets[grid], sheet)
            else:
                request = Revaluation(move, self._markets[grid], chosen, valuers.regressions, nested)
                block.revalue(markets[grid], sheet, request)
        flows += valuers.bookings.add(markets[grid], self.time, sheet)
        if move.later:
            discount = self.market.currencies[None].discount
            _scale_rows(
                sheet.values, np.flatnonzero(chosen), np.full(len(self.paths), discount(move.later.time))
            )
            for row, time, amount in flows:
                sheet.values[row] += discount(time) * amount
        unvalued = valuers.setup.book.unvalued
        sheet.values[unvalued] = self.sheet.values[unvalued]  # nothing tells how these move
        return sheet.values

    def vega_horizons(self, move: Move, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the years to where contracts' vega lies, and the nodes that no vega regression covers."""
        markets, shape = self._moved(move), self.sheet.values.shape
        horizons, uncovered = np.zeros(shape), np.zeros(shape, bool)
        for block in self._blocks_of(chosen):
            request = Revaluation(move, self._markets[block.grid], chosen, self._valuers.regressions, None)
            block.write_vega_horizons(markets[block.grid], request, horizons, uncovered)
        return horizons, uncovered

    def add_exact_rate_deltas(
        self,
        chosen: np.ndarray,
        tenors: np.ndarray,
        places: np.ndarray,
        totals: Mapping[str | None, np.ndarray],
    ) -> None:
        """Add those that valuers know without a move, as in `ValuerBlock.add_rate_deltas`."""
        for block in self._blocks_of(chosen):
            block.add_rate_deltas(self.market, tenors, places, totals)


@kernel
def _scale_rows(values: np.ndarray, rows: np.ndarray, factors: np.ndarray) -> None:
    for row in rows:
        own = values[row]
        for path in range(len(own)):
            own[path] *= factors[path]


def _read_only(array: np.ndarray) -> np.ndarray:
    """Other measures read the same numbers."""
    view = array.view()
    view.flags.writeable = False
    return view
