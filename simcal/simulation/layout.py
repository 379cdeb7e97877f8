"""The cheap first half of a plan: a checked book with its dates, its day-0 fits and its measures."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from simcal.calibration.protocol import Calibrator
from simcal.errors import InputError
from simcal.lazy import lazy
from simcal.market.dates import time_text
from simcal.pricing.book import Book
from simcal.pricing.regression.batches import traced_by_row
from simcal.pricing.setup import Setup, calibrated
from simcal.risk.capital.measure import CapitalBook, CapitalMeasure
from simcal.risk.exposure.dates import SetDates, default_dates, set_dates, with_more_dates
from simcal.risk.exposure.events import Booked
from simcal.risk.exposure.measure import ExposureMeasure
from simcal.risk.exposure.netting import Netting, asked, stops_of
from simcal.risk.exposure.wrong_way import SAMPLE_PATHS, WrongWay
from simcal.risk.greeks import Bumps
from simcal.risk.margin.initial_margin import InitialMargin
from simcal.risk.measure import Measure
from simcal.scenarios.timeline import SAME_TIME, merged
from simcal.state.market import DateRole, Timeline
from simcal.state.source import Source
from simcal.trades.portfolio import Portfolio, linked_sets


@dataclass(frozen=True, eq=False)
class Layout:
    """This tells how large a run is, so that one that cannot fit is refused before any slow work."""

    setup: Setup
    exposure: ExposureMeasure | None
    """None for a run without trades."""
    user_measures: tuple[Measure, ...] = ()
    capital: CapitalBook | None = None

    @property
    def measures(self) -> list[Measure]:
        """Those whose sums make the run's results."""
        if self.capital and self.exposure:
            return [self.exposure, CapitalMeasure(self.capital, self.exposure.margin), *self.user_measures]
        return [*filter(None, [self.exposure]), *self.user_measures]

    @lazy
    def bumps(self) -> Bumps:
        return Bumps(self.setup)

    def without_trades(self) -> Layout:
        """Return the layout of the same paths and fits, on the output dates alone."""
        source, calibration = self.setup.source, replace(self.setup.calibration, until={}, fills_gaps=False)
        return Layout(
            Setup(source, Book(None, source), Timeline.of_outputs(source.outputs), calibration), None
        )

    def with_hazards(self, sample: Iterable[Mapping[str, np.ndarray]]) -> Layout:
        """Fit the hazards that follow an underlying, to its spots on each default date after day 0."""
        assert self.exposure
        return replace(
            self, exposure=replace(self.exposure, wrong_way=self.exposure.wrong_way.fitted(sample))
        )


def lay_out(
    source: Source,
    portfolio: Portfolio | None,
    calibrator: Calibrator | None,
    measures: Sequence[Measure] = (),
    *,
    unvalued: Collection[str] = (),
    every_date: bool = False,
    knows_flows: bool = True,
) -> Layout:
    """Check a run's inputs, choose its dates, and fit day 0.

    The trades with the ids `unvalued` only give the book its dates. Without `every_date`, a trade is not
    valued on dates that only other netting sets have. Without `knows_flows`, the payments of the `unvalued`
    trades will not be told, so their sets' exposure between two dates is the dates' average.
    """
    if not isinstance(measures, Sequence):
        raise InputError(f"measures must be a list, not {measures!r}")
    own = tuple(measures)
    for each in (each for each in own if not isinstance(each, Measure)):
        raise InputError(f"each of measures must be an instance of a subclass of sc.Measure, not {each!r}")
    book = Book(portfolio, source, unvalued)
    if portfolio is None:
        timeline = Timeline.of_outputs(source.outputs)
        return Layout(
            Setup(source, book, timeline, calibrated(source, book, timeline, calibrator)), None, own
        )
    if source.outputs[-1] <= SAME_TIME:
        raise InputError("a portfolio needs an output date after day 0")
    netting = _netting(source, book, knows_flows)
    _check_xva(source, book)
    swaps = [(each.id, each.end) for each in book.trades if each.needs.bonds]
    longest = max(swaps, key=lambda each: each[1], default=None)
    is_shared = np.isin(netting.dates, netting.times)
    timeline = Timeline(
        source.outputs, netting.dates, is_shared, book.fixing_times, longest, book.curve_readers()
    )
    roles = functools.partial(_date_roles, netting, every_date)
    readers = None if every_date else (netting.dates_of_groups(), netting.group_of)
    setup = Setup(source, book, timeline, calibrated(source, book, timeline, calibrator), roles, readers)
    if options := _unmodelled_rate_options(setup):
        setup = replace(setup, timeline=replace(timeline, rate_options=options))
    wrong_way = WrongWay.of(setup, netting)
    capital = CapitalBook(setup, netting, portfolio.capital) if portfolio.capital else None
    layout = Layout(
        setup, ExposureMeasure(netting, wrong_way, InitialMargin.of(setup, netting)), own, capital
    )
    sample = wrong_way.unfitted and source.sample_spots(netting.times[1:], wrong_way.unfitted, SAMPLE_PATHS)
    return layout.with_hazards(sample) if sample else layout


def _unmodelled_rate_options(setup: Setup) -> dict[str | None, tuple[str, float]]:
    """Return `Timeline.rate_options`."""
    book, unmodelled = setup.book, setup.source.unmodelled_rates()
    rows = [
        row
        for row in book.modelled
        if book.trades[row].stated_rates is not None and book.currency(row) in unmodelled
    ]
    options = [row for row, each in traced_by_row(setup, rows).items() if each.program.is_option_on_rates()]
    options.sort(key=lambda row: book.trades[row].end)
    return {book.currency(row): (book.trades[row].id, book.trades[row].end) for row in options}


def _date_roles(netting: Netting, every_date: bool, rows: np.ndarray) -> np.ndarray:
    roles = netting.own_dates(rows)
    return np.where((roles == DateRole.OTHER_SET) & every_date, DateRole.ADDED, roles)


def _netting(source: Source, book: Book, knows_flows: bool) -> Netting:
    """Choose the default dates of all netting sets, and each set's own. ORE's sums need no further ones."""
    portfolio, own = book.portfolio, []
    shared = outputs = Timeline.of_outputs(source.outputs).dates
    if portfolio.integration != "end-of-period":
        extra = source.default_times(
            default_dates(outputs), {each.margin_period for each in portfolio.netting_sets}
        )
        shared = merged(outputs, extra[extra < outputs[-1]])
        needed = np.append(0, shared[:-1]) < portfolio.last_payments.max() - SAME_TIME
        shared = np.union1d(outputs, shared[needed])
        booked = [Booked(trade, book.underlyings[i], book.currency(i)) for i, trade in enumerate(book.trades)]
        own = [
            set_dates(terms, [booked[i] for i in members], source.currencies.base, shared, source.has_times)
            for terms, members in zip(portfolio.netting_sets, portfolio.members, strict=True)
        ]
        own = _with_links_and_breaks(source, portfolio, own)
    discounts = book.base_market.discount(shared)
    is_told = book.mask(book.valued) | knows_flows
    sets_told = [bool(is_told[members].all()) for members in portfolio.members]
    for terms, told in zip(portfolio.netting_sets, sets_told, strict=True):
        if not told and terms.margin_period and terms.collateral and terms.collateral.flows == "withheld":
            raise InputError(
                f"netting set {terms.id!r} withholds the payments in a margin period, but those of the "
                "host's trades are not known: give `host_payment` (in a step loop, with host_pays=True), "
                "or give its Collateral flows='paid'"
            )
    return Netting(
        portfolio,
        shared,
        outputs,
        discounts,
        set_dates=own,
        scrambles=source.scrambles,
        knows_flows=sets_told,
        today=source.date,
    )


def _with_links_and_breaks(source: Source, portfolio: Portfolio, own: list[SetDates]) -> list[SetDates]:
    """Give linked sets each other's dates, on which their margins and exposures are added up."""
    sets, stops = portfolio.netting_sets, stops_of(portfolio, source.date)
    more = {i: np.empty(0) for i, terms in enumerate(sets) if terms.break_date is not None}
    for linked in linked_sets(sets):
        times = np.unique(np.concatenate([own[i].times for i in linked]))
        more |= {i: times[source.has_times(times + sets[i].margin_period)] for i in linked}
    return [with_more_dates(each, more[i], stops[i]) if i in more else each for i, each in enumerate(own)]


def _check_xva(source: Source, book: Book) -> None:
    portfolio, horizon = book.portfolio, source.outputs[-1]
    for terms, members in zip(portfolio.netting_sets, portfolio.members, strict=True):
        if not asked(portfolio, terms) and not (portfolio.capital and portfolio.capital.cost):
            continue
        if source.real_world:
            raise InputError(
                "XVA is a price, so it is refused on Historical paths, which are not risk-neutral. For PFE "
                "and margin, leave out the credit and funding inputs and any cost of capital. For both, give "
                "a scenario file a [model] beside its [real_world]"
            )
        for name in book.markets_of(members):
            if source.markets[name].drift is not None:
                raise InputError(
                    f"XVA is a price, so it is refused on the real-world drift of {name}: "
                    "leave out the drift, or for PFE alone the credit and funding inputs and any cost of "
                    "capital. For both, give the drift under [real_world] in a scenario file"
                )
            if not source.markets[name].has_rate:
                raise InputError(
                    f"XVA needs an explicit discount curve: give the market of {name!r} a rate"
                    " (`rate` under [market] in a scenario file)"
                )
        if (
            maturity := min(portfolio.last_payments[members].max(), terms.break_time(source.date))
        ) > horizon + SAME_TIME:
            raise InputError(
                f"XVA needs a horizon that covers the trades, but netting set {terms.id!r} runs to "
                f"{time_text(maturity, source.date)} and the last date is {time_text(horizon, source.date)}"
            )
