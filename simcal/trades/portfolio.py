"""A portfolio: trades, their netting sets, and how they are valued and reported."""

from __future__ import annotations

import dataclasses
import datetime
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from simcal.errors import InputError, number, one_of, whole_number
from simcal.lazy import lazy
from simcal.market.curves import Market
from simcal.trades.capital import Capital
from simcal.trades.limits import End, checked_end
from simcal.trades.netting import Counterparty, Credit, Funding, NettingSet, check_kind
from simcal.trades.trades import Trade

MAX_TRADES = 100_000
MAX_QUANTILES = 20
FEWEST_PILOT_PATHS = 128


@dataclass(frozen=True, kw_only=True)
class Pricing:
    """How trades are valued.

    What a surface prices is read from the node's "surface", or from its calibrated "model" (`vanillas`).
    Path-dependent trades are valued by backward induction, from up to 2 x `pilot_paths` starts a date.
    `inner_paths` sizes the nested simulations of nodes that no regression covers. With `pilot_paths=0` there
    is no regression, and every node has one.

    Inner paths take `inner_steps_per_year` steps a year, and one at each fixing. A trade of up to 0.7 years
    gets 2.5 times as many, and one of up to 0.35 years 5 times.
    """

    vanillas: str = "surface"
    pilot_paths: int = 2048
    inner_paths: int = 256
    inner_steps_per_year: int = 48

    def __post_init__(self) -> None:
        one_of("vanillas", self.vanillas, ("surface", "model"))
        if self.pilot_paths != 0:
            whole_number("pilot_paths (if not 0)", self.pilot_paths, FEWEST_PILOT_PATHS, 100_000)
        whole_number("inner_paths", self.inner_paths, 32, 2**22)
        whole_number("inner_steps_per_year", self.inner_steps_per_year, 1, 10_000)


@dataclass(frozen=True, repr=False)
class Portfolio:
    """Trades and netting sets. If no netting set is listed, those that the trades name have no terms.

    CVA is computed for netting sets with a counterparty, DVA given `own_credit`, and FVA given `funding`.
    `quantile` is that of PFE. `integration` over time is "trapezoid", which follows each payment between two
    dates, or ORE's "end-of-period". With `first_to_default`, a default costs only while the other side lives.
    `capital` asks for SA-CCR, BA-CVA and KVA.

    `pfe_buckets` are the ends of the stretches of time in which the peak PFE is wanted: years, tenors or
    dates. The tenors of counterparties' limits are added. `pfe_quantiles` give those peaks further quantiles.

    >>> from simcal import Forward
    >>> Portfolio([Forward("a", expiry=1, strike=100), Forward("b", expiry=2, strike=90, netting_set="x")])
    Portfolio(2 trades in 2 netting sets)
    """

    trades: Sequence[Trade]
    netting_sets: Sequence[NettingSet] = ()
    _: KW_ONLY
    own_credit: Credit | None = None
    funding: Funding | None = None
    quantile: float = 0.975
    integration: str = "trapezoid"
    pricing: Pricing = Pricing()
    first_to_default: bool = False
    capital: Capital | None = None
    pfe_buckets: Sequence[End | datetime.date] = ()
    pfe_quantiles: Sequence[float] = ()

    def __post_init__(self) -> None:
        trades = _distinct("trade", self.trades, Trade)
        whole_number("the number of trades", len(trades), 1, MAX_TRADES)
        named = dict.fromkeys(trade.netting_set for trade in trades)
        sets = _distinct("netting set", self.netting_sets, NettingSet) or tuple(map(NettingSet, named))
        listed = {each.id: each for each in sets}
        for trade in trades:
            if trade.netting_set not in listed:
                one_of(f"the netting set of trade {trade.id!r}", trade.netting_set, listed)
        object.__setattr__(self, "trades", trades)
        object.__setattr__(self, "netting_sets", tuple(each for each in sets if each.id in named))
        for name, kind in (("own_credit", Credit), ("funding", Funding), ("pricing", Pricing)):
            check_kind(name, getattr(self, name), kind)
        check_kind("capital", self.capital, Capital)
        number("quantile (0.975 is 97.5%)", self.quantile, 0, 1, above=True)
        one_of("integration", self.integration, ("trapezoid", "end-of-period"))
        if self.own_credit and self.own_credit.is_dependent:
            raise InputError("own_credit cannot have an elasticity or a jump: only a counterparty's can")
        if one_of("first_to_default", self.first_to_default, (True, False)) and not self.own_credit:
            raise InputError("first_to_default needs own_credit")
        ends = (checked_end("each of pfe_buckets", each) for each in _listed(self.pfe_buckets))
        levels = {
            number("each of pfe_quantiles", each, 0, 1, above=True) for each in _listed(self.pfe_quantiles)
        }
        whole_number("the number of pfe_quantiles", len(levels), 0, MAX_QUANTILES)
        object.__setattr__(self, "pfe_buckets", tuple(ends))
        object.__setattr__(self, "pfe_quantiles", tuple(sorted(levels)))
        self.counterparties  # noqa: B018 (checks them)

    def __repr__(self) -> str:
        return f"Portfolio({len(self.trades):,} trades in {len(self.netting_sets):,} netting sets)"

    def dated(self, today: datetime.date | None) -> Portfolio:
        """Return the portfolio with every time in years."""
        return dataclasses.replace(self, trades=[trade.dated(today) for trade in self.trades])

    def with_hazards(self, market: Market) -> Portfolio:
        """Return the portfolio with all CDS spreads turned into hazard rates in `market`."""
        credits = {self.own_credit, *(each.counterparty for each in self.netting_sets)}
        solved = {credit: credit and credit.on(market) for credit in credits}
        sets = [
            dataclasses.replace(each, counterparty=solved[each.counterparty]) for each in self.netting_sets
        ]
        return dataclasses.replace(self, netting_sets=sets, own_credit=solved[self.own_credit])

    def with_trades(self, trades: Sequence[Trade], **changes: Any) -> Portfolio:
        """Return the book with other trades, and with the capital's equivalents for those alone."""
        if capital := self.capital:
            known = {
                each.id: capital.equivalents[each.id] for each in trades if each.id in capital.equivalents
            }
            capital = dataclasses.replace(capital, equivalents=known)
        return dataclasses.replace(self, trades=trades, capital=capital, **changes)

    def without_prices(self) -> Portfolio:
        """Return the book without the credit, funding and capital inputs that ask for XVA."""
        sets = [dataclasses.replace(each, counterparty=None) for each in self.netting_sets]
        return dataclasses.replace(
            self, netting_sets=sets, own_credit=None, funding=None, capital=None, first_to_default=False
        )

    @lazy
    def members(self) -> list[np.ndarray]:
        """The positions of each netting set's trades."""
        positions: dict[str, list[int]] = {each.id: [] for each in self.netting_sets}
        for i, trade in enumerate(self.trades):
            positions[trade.netting_set].append(i)
        return [np.array(each) for each in positions.values()]

    @lazy
    def counterparties(self) -> dict[Counterparty, tuple[int, ...]]:
        """Each counterparty, with the positions of all the netting sets below it. Parents come first."""
        found, named = defaultdict(list), dict[str, Counterparty]()
        for i, terms in enumerate(self.netting_sets):
            for firm in terms.firm.lineage if terms.firm else ():
                if named.setdefault(firm.name, firm) != firm:
                    raise InputError(f"two counterparties are named {firm.name!r}, but their terms differ")
                found[firm].append(i)
        order = sorted(found, key=lambda firm: [each.name for each in firm.lineage])
        return {firm: tuple(found[firm]) for firm in order}

    @lazy
    def joint_sets(self) -> list[tuple[int, ...]]:
        """The distinct lists of several netting sets that a counterparty adds up."""
        return [sets for sets in dict.fromkeys(self.counterparties.values()) if len(sets) > 1]

    @lazy
    def last_payments(self) -> np.ndarray:
        """When each trade of a dated portfolio makes its last payment."""
        return np.array([max(trade.pay_time, trade.premium_time) for trade in self.trades])


def linked_sets(netting_sets: Iterable[NettingSet]) -> list[list[int]]:
    """Return the positions of the sets with collateral in each group of counterparties that has several.

    They share their default dates and their threshold of initial margin, so each depends on the others.
    """
    found = defaultdict(list)
    for i, terms in enumerate(netting_sets):
        if terms.firm and terms.collateral:
            found[terms.head].append(i)
    return [sets for sets in found.values() if len(sets) > 1]


def _listed(given: Any) -> list[Any]:
    return (
        list(given)
        if isinstance(given, Iterable) and not isinstance(given, str)
        else [given] * (given is not None)
    )


def _distinct(name: str, items: Any, kind: type) -> tuple[Any, ...]:
    items = (items,) if isinstance(items, kind) else tuple(items)
    for item in items:
        if not isinstance(item, kind):
            raise InputError(f"each {name} must be a {kind.__name__}, not {item!r}")
    for id, count in Counter(item.id for item in items).items():
        if count > 1:
            raise InputError(f"{count} {name}s have the id {id!r}")
    return items
