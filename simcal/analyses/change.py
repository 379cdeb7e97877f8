"""A change of a portfolio's trades, and the netting sets whose figures depend on it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from simcal.errors import InputError
from simcal.trades.limits import LATER, End
from simcal.trades.netting import NettingSet
from simcal.trades.portfolio import Portfolio, linked_sets
from simcal.trades.trades import Trade


class Change:
    """Adds `trades` to a `portfolio`, in place of those with their ids, and takes out those to `unwind`."""

    def __init__(
        self,
        portfolio: Portfolio,
        trades: Sequence[Trade],
        unwind: Collection[str],
        netting_sets: Sequence[NettingSet],
    ) -> None:
        self.portfolio, old = portfolio, {trade.id: trade for trade in portfolio.trades}
        unwound = {unwind} if isinstance(unwind, str) else set(unwind)
        for id in sorted(unwound - old.keys()):
            raise InputError(f"the run has no trade {id!r} to unwind")
        self.new = list(Portfolio(trades).trades) if trades else []
        gone = (unwound | {trade.id for trade in self.new}) & old.keys()
        self.gone = [old[id] for id in sorted(gone)]
        traded = list(dict.fromkeys(trade.netting_set for trade in (*self.new, *self.gone)))
        if not traded:
            raise InputError("give new trades, or some to unwind")
        self.old_terms = {each.id: each for each in portfolio.netting_sets}
        self.terms = self.old_terms | {each.id: each for each in netting_sets}
        for id in sorted(self.terms.keys() - self.old_terms.keys() - {*traded}):
            raise InputError(
                f"`netting_sets` gives terms to {id!r}, which neither the run nor a new trade has"
            )
        for id in (id for id in traded if id not in self.terms):
            raise InputError(f"netting set {id!r} is new, so it needs its terms in `netting_sets`")

        cases = list(self.old_terms.values()), list(self.terms.values())
        margined = [[sets[i].id for i in linked] for sets in cases for linked in linked_sets(sets)]
        limited = [ids for sets in cases for ids in _under_limits(sets)]
        self._links = margined + limited
        self.involved = self.with_linked(traded)
        """The netting sets that share a margin threshold or limits with those that are traded in."""
        amended = [id for id in self.involved if self.terms[id] != self.old_terms.get(id)]
        self.shown = _with_linked([*traded, *amended], margined)
        """Those whose own figures may change."""
        self.limited = {id for ids in limited for id in ids} & {*self.involved}
        """Those in groups of counterparties that have limits."""
        involved = set(self.involved)
        self.kept = [each for id, each in old.items() if each.netting_set in involved and id not in gone]
        """The trades that stay in the involved sets."""

    def with_linked(self, sets: Iterable[str]) -> list[str]:
        """Return some netting sets, and then all that must be in one run with them."""
        return _with_linked(sets, self._links)

    def tenors(self, sets: Iterable[str]) -> list[End]:
        """Return the tenors of the limits on some netting sets, before the change or after it."""
        firms = (terms[id].firm for id in sets for terms in (self.old_terms, self.terms) if id in terms)
        found = [end for firm in firms if firm for each in firm.lineage for end, _ in each.limits]
        return list(dict.fromkeys([*found, LATER])) if found else []

    def before(self, sets: Collection[str]) -> Portfolio | None:
        """Return the part of the portfolio in some netting sets, or None if they have no trades."""
        return self._part(self.portfolio.trades, self.old_terms, sets)

    def after(self, sets: Collection[str]) -> Portfolio | None:
        """Return the same after the change, for some of the involved sets."""
        return self._part([*self.kept, *self.new], self.terms, sets)

    def _part(
        self, trades: Sequence[Trade], terms: Mapping[str, NettingSet], sets: Collection[str]
    ) -> Portfolio | None:
        sets = set(sets)
        if not (chosen := [each for each in trades if each.netting_set in sets]):
            return None
        return self.portfolio.with_trades(
            chosen,
            netting_sets=list(terms.values()),
            # The whole book's tenors, so that a part has the buckets of the run.
            pfe_buckets=[*self.portfolio.pfe_buckets, *self.tenors(self.terms)]
            if sets & self.limited
            else (),
            pfe_quantiles=(),
        )


def _under_limits(netting_sets: Sequence[NettingSet]) -> list[list[str]]:
    """Return the ids of the netting sets below the highest firms that have limits."""
    found = defaultdict(list)
    for terms in netting_sets:
        if limited := [each for each in (terms.firm.lineage if terms.firm else ()) if each.limits]:
            found[limited[0].name].append(terms.id)
    return list(found.values())


def _with_linked(sets: Iterable[str], links: list[list[str]]) -> list[str]:
    found = dict.fromkeys(sets)
    more = [id for ids in links if found.keys() & ids for id in ids if id not in found]
    return _with_linked([*found, *more], links) if more else list(found)
