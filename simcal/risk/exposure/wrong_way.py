"""Wrong-way risk: a hazard that follows an underlying, and an underlying that jumps at default.

Each default date stands for a cell of time around it. There the hazard is c (spot / forward)^elasticity, and
c is solved on a sample of paths so that mean survival is the counterparty's curve (Hull and White, 2012).

An underlying that jumps by the share J at default drifts by -J x hazard until then, which keeps its forward.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.pricing.date import Date
from simcal.pricing.setup import Setup
from simcal.risk.exposure.jumped_book import JumpedBook
from simcal.risk.exposure.jumps import Jumps
from simcal.risk.exposure.netting import Netting
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.market import MarketState
from simcal.trades.netting import Credit

SAMPLE_PATHS = 2**15  # keeps survival within 1% of its curve, which tests/risk/test_wrong_way.py checks
MAX_JUMPS = 16  # each costs up to three more valuations of its sets a date
_GONE = 10.0  # a path with this much integrated hazard has no weight left, so its spot drifts no further
_NEWTON_STEPS, _TOLERANCE = 200, 1e-9
_MAX_EXPONENT = 200.0  # a hazard this far above the others is an instant default already


class _Link(NamedTuple):
    """One counterparty's dependence. Arrays are by default date."""

    credit: Credit
    name: str
    sets: list[int]
    forwards: np.ndarray
    hazards: np.ndarray
    """The integral of the counterparty's own hazard curve to the start of each cell, its date and its end."""
    levels: np.ndarray
    """c times the length of the cell."""

    def shape(self, date: int, spot: np.ndarray) -> np.ndarray:
        logs = self.credit.elasticity * np.log(spot / self.forwards[date])
        return np.exp(np.clip(logs, -_MAX_EXPONENT, _MAX_EXPONENT))


@dataclasses.dataclass(frozen=True, eq=False)
class WrongWay:
    """The dependences of a run's netting sets. Those with an elasticity must be `fitted` before any block."""

    netting: Netting
    routes: list[dict[str, int]]
    """For each netting set, the FX rates and their powers that give the price of its collateral."""
    links: list[_Link]
    unfitted: set[str]
    """The underlyings that `fitted` still needs a sample of."""

    @classmethod
    def of(cls, setup: Setup, netting: Netting) -> WrongWay:
        times, markets, currencies = netting.times, setup.source.markets, setup.source.currencies
        agreements = (terms.collateral for terms in netting.portfolio.netting_sets)
        routes = [dict(currencies[(each and each.currency) or currencies.base].route) for each in agreements]
        users: dict[Credit, list[int]] = defaultdict(list)
        for i, terms in enumerate(netting.portfolio.netting_sets):
            if terms.counterparty and terms.counterparty.is_dependent:
                users[terms.counterparty].append(i)
        if (jumps := sum(credit.jump != 0 for credit in users)) > MAX_JUMPS:
            raise InputError(f"{jumps} different counterparties have a jump; the limit is {MAX_JUMPS} a run")
        borders = np.array(
            [0, *(times[:-1] if netting.at_end else 0.5 * (times[1:] + times[:-1])), times[-1]]
        )
        links = []
        for credit, sets in users.items():
            name = setup.book.credit_underlyings[credit]
            hazards = credit.curve.integral(np.array([borders[:-1], times, borders[1:]]))
            levels = hazards[2] - hazards[0]
            links.append(_Link(credit, name, sets, markets[name].forward(times), hazards, levels))
        return cls(netting, routes, links, {link.name for link in links if link.credit.elasticity})

    def fitted(self, sample: Iterable[Mapping[str, np.ndarray]]) -> WrongWay:
        """Solve the hazards' levels, from the spots of the same paths on each default date after day 0."""
        links = [link._replace(levels=link.levels.copy()) for link in self.links]
        alive = {i: np.ones(1) for i, link in enumerate(links) if link.credit.elasticity}
        for date, spots in enumerate(sample, 1):
            for i, link in ((i, links[i]) for i in alive):
                shape, (start, _, end) = link.shape(date, spots[link.name]), link.hazards[:, date]
                link.levels[date] = _level(alive[i] * np.ones_like(shape), shape, end - start)
                alive[i] = alive[i] * np.exp(-link.levels[date] * shape)
        return dataclasses.replace(self, links=links, unfitted=set())

    def with_spot(self, name: str, factor: float) -> WrongWay:
        """Adapt to the same paths from a multiplied spot. Survival curves stay: credit has its own shifts."""
        links = [
            each._replace(forwards=each.forwards * factor) if each.name == name else each
            for each in self.links
        ]
        return dataclasses.replace(self, links=links)

    def jumped_books(
        self, drifts: Sequence[float | np.ndarray], date: Date, paths: range
    ) -> Iterator[JumpedBook]:
        """Yield the sets that may default with a jump on a date. Each link's spot has drifted until then."""
        netting = self.netting
        for link, drift in zip(self.links, drifts, strict=True):
            by_group = defaultdict[int, dict[int, int]](dict)
            for each in link.sets * bool(link.credit.jump):
                position = netting.group_of[netting.portfolio.members[each][0]]
                by_group[position][each] = self.routes[each].get(link.name, 0)
            for position, fx_powers in by_group.items():
                if abs((group := netting.groups[position]).times - date.time).min() <= SAME_TIME:
                    factors = np.outer([1, 1 + link.credit.jump], drift)
                    yield JumpedBook(date, paths, group, fx_powers, link.name, factors)


def _level(alive: np.ndarray, shape: np.ndarray, hazard: float) -> float:
    """Return the c for which the survivors' mean of 1 - exp(-c shape) is 1 - exp(-hazard).

    That is concave in c, so Newton's steps from 0 rise to it.
    """
    level, wanted = 0.0, -np.expm1(-hazard) * alive.sum()
    for _ in range(_NEWTON_STEPS):
        lost = -np.expm1(-level * shape)
        if (short := wanted - (alive * lost).sum()) <= _TOLERANCE * wanted:
            return level
        level += short / (alive * shape * (1 - lost)).sum()
    raise InputError("no hazard with this elasticity keeps the counterparty's survival: lower its size")


class WrongWayBlock:
    """This follows the hazards along a block of paths."""

    def __init__(self, run: WrongWay, paths: range) -> None:
        if run.unfitted:
            raise InputError(
                "a hazard with an elasticity needs the host's `fit_hazards` before the first block"
            )
        self._run, self._date, self._paths = run, 1, paths
        self._open: list[JumpedBook] = []
        self._integrals = [np.full(len(paths), link.levels[0]) for link in run.links]
        """Of each hazard, to the start of the next date's cell."""
        self._earlier = [np.zeros(len(paths)) for _ in run.links]
        """The same, to the start of the latest date's."""

    def step(self, today: Date) -> tuple[np.ndarray | None, dict[float, Jumps]]:
        """Return `Values.default_weight` and `Values.jumps`."""
        for book in self._open:
            book.step(today)
        default_weight, drifts = self._step_hazards(today.models.observed)
        books = [*self._open, *(self._run.jumped_books(drifts, today, self._paths) if drifts else ())]
        self._open, jumps = [each for each in books if not each.is_closed(today)], dict[float, Jumps]()
        portfolio = self._run.netting.portfolio
        for book in (each for each in books if each.is_closed(today)):
            if book.time not in jumps:
                jumps[book.time] = Jumps.nothing(
                    len(portfolio.trades), len(portfolio.members), len(self._paths)
                )
            book.write(jumps[book.time])
        return default_weight, jumps

    def _step_hazards(self, market: MarketState) -> tuple[np.ndarray | None, Sequence[float | np.ndarray]]:
        """Return `Values.default_weight`, and the factor by which each link's spot has drifted."""
        run, date = self._run, self._date
        if market.time <= SAME_TIME:
            return None, [1.0] * len(run.links)
        if not run.links or date == len(run.netting.times):
            return None, []
        # Some netting sets have default dates of their own between the shared ones.
        in_next_cell = market.time > run.netting.times[date - 1 : date + 1].mean()
        cell, integrals = (date, self._integrals) if in_next_cell else (date - 1, self._earlier)
        default_weight, drifts, steps = self._default_weight(market, cell, integrals), [], []
        for link, integral in zip(run.links, integrals, strict=True):
            start, _, end = link.hazards[:, cell]
            steps.append(link.levels[cell] * link.shape(cell, market.underlyings[link.name].spot))
            passed = (link.credit.curve.integral(market.time) - start) / (end - start or 1)
            drifts.append(np.exp(-link.credit.jump * np.minimum(integral + steps[-1] * passed, _GONE)))
        if market.time >= run.netting.times[date] - SAME_TIME:
            self._date, self._earlier = date + 1, integrals
            self._integrals = [integral + step for integral, step in zip(integrals, steps, strict=True)]
        return default_weight, drifts

    def _default_weight(self, market: MarketState, cell: int, integrals: Sequence[np.ndarray]) -> np.ndarray:
        """Return the chance of a default in a date's cell, at this market's spots, over its mean."""
        default_weight = np.ones((len(self._run.netting.portfolio.netting_sets), len(self._paths)))
        for link, integral in zip(self._run.links, integrals, strict=True):
            start, _, end = link.hazards[:, cell]
            if link.credit.elasticity and end > start:
                more = link.levels[cell] * link.shape(cell, market.underlyings[link.name].spot)
                default_weight[link.sets] = np.exp(start - integral) * np.expm1(-more) / np.expm1(start - end)
        return default_weight
