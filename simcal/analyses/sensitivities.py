"""Sensitivities of CVA, DVA and FVA, by differences on common random numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING

import numpy as np

from simcal.analyses.factors import KINDS, Factor, factors_of
from simcal.analyses.lockstep import changes_by_path
from simcal.analyses.shifted import Map, Move, prepared
from simcal.errors import InputError, number, one_of
from simcal.kernels.simd import padded
from simcal.lazy import lazy
from simcal.risk.exposure.netting import ALLOCATED, asked
from simcal.risk.sums import added, mean_and_error, moments
from simcal.simulation import sizes
from simcal.simulation.executor import Progress, active_client, mapped, worker_count
from simcal.simulation.valuation import Valuation

if TYPE_CHECKING:
    import pandas as pd

_BYTES = 2**31  # for all the moved markets that are stepped together
_BYTES_PER_TRADE, _BYTES_PER_SET = 32, 320  # in each of them, on a path: a few dates are open at once
_FEWEST_PATHS, _EFFICIENT_PATHS, _MOST_PATHS = 128, 1024, 8192  # Python's cost per date shows on few
_FEWEST_MOVES = 16  # each group of moves costs one run of the base market too


class Sensitivities:
    """Arrays are of CVA, (underlying, netting set), and NaN for a netting set without a counterparty.

    `delta` is per unit of spot, and `vega` per unit of vol, so a vol point is a hundredth of it.
    """

    def __init__(self, factors: list[Factor], valuation: Valuation, paths: int) -> None:
        self._factors, self._valuation, self._paths = factors, valuation, paths
        portfolio, self._slopes = valuation.portfolio, dict[int, np.ndarray]()
        """By the factor's position: (mean or error, CVA or DVA or FVA, netting set)."""
        self.underlying = valuation.given.names
        self.netting_set = tuple(terms.id for terms in portfolio.netting_sets)
        given = [asked(portfolio, terms) for terms in portfolio.netting_sets]
        self._known = np.array(
            [[1 if name in each else np.nan for each in given] for name in ("cva", "dva", "fca")]
        )

    def _by_underlying(self, kind: str, part: int) -> np.ndarray:
        return np.array([self._slopes[i][part, 0] for i in self.find([kind])])

    delta = property(lambda self: self._by_underlying("spot", 0))
    delta_error = property(lambda self: self._by_underlying("spot", 1))
    vega = property(lambda self: self._by_underlying("vol", 0))
    vega_error = property(lambda self: self._by_underlying("vol", 1))

    @lazy
    def table(self) -> pd.DataFrame:
        """A row for each netting set and factor."""
        return self.table_of(KINDS)

    def find(self, kinds: Collection[str], map: Map = map, progress: Progress | None = None) -> list[int]:
        """Compute the factors of some kinds, and return their positions."""
        named = [kinds] if isinstance(kinds, str) else kinds
        wanted = {one_of("each kind of factor", kind, KINDS) for kind in named}
        chosen = [i for i, each in enumerate(self._factors) if each.kind in wanted]
        moves = {move for i in chosen if i not in self._slopes for move in self._factors[i].weights}
        # A factor whose moves are among these comes for free.
        missing = {i: each for i, each in enumerate(self._factors) if moves >= each.weights.keys()}
        base, done = self._valuation, 0
        most, blocks = _sizes(base, len(moves), self._paths)
        groups = list(_groups(missing, most))
        tasks, dates = [list(each.values()) for each in groups], len(blocks) * len(base.times)

        def count(more: int = 1) -> None:
            nonlocal done
            done += more
            if progress:
                progress(done, len(groups) * dates)

        if remote := bool(active_client()):
            found = mapped(functools.partial(_slopes, blocks=blocks), base, tasks)
        else:
            found = (_slopes(base, each, blocks, map, count) for each in tasks)
        for group, slopes in zip(groups, found, strict=True):
            self._slopes |= zip(group, slopes * self._known, strict=True)
            if remote:
                count(dates)
        return chosen

    def table_of(self, kinds: Collection[str]) -> pd.DataFrame:
        """The rows of some kinds of factor."""
        import pandas as pd

        rows = []
        for i in self.find(kinds):
            factor = self._factors[i]
            by_set = self._slopes[i].transpose(2, 1, 0).reshape(len(self.netting_set), -1)
            labelled = zip(self.netting_set, by_set, strict=True)
            rows += [(id, factor.label, *factor[:3], *each) for id, each in labelled]
        figures = [name + suffix for name in ALLOCATED for suffix in ("", "_error")]
        return pd.DataFrame(rows, columns=["netting_set", "factor", "kind", "name", "tenor", *figures])


def _open_to_vols(valuation: Valuation, map: Map) -> Valuation:
    """Prepared, and with regressions that hold for the surfaces around the nodes' own."""
    if valuation.calibrator is not None and any(trade.needs_model for trade in valuation.portfolio.trades):
        valuation = Valuation(valuation.booked, valuation.given, valuation.calibrator, pilot=False)
        valuation.scatters_pilot, valuation.every_date = True, False
    if not valuation.is_prepared and active_client():
        valuation.prepare(lambda task, items: mapped(task, valuation, items), worker_count())
    elif not valuation.is_prepared:
        valuation.fit_regressions(map)
    return valuation


def _sizes(base: Valuation, moves: int, paths: int) -> tuple[int, list[range]]:
    """How many moves are stepped together, and on which blocks of paths."""
    affordable = _BYTES // (
        _BYTES_PER_TRADE * len(base.underlyings) + _BYTES_PER_SET * len(base.portfolio.members)
    )
    most = max(affordable // min(paths, _EFFICIENT_PATHS), _FEWEST_MOVES)
    if active_client():  # each worker takes a group
        most = min(most, math.ceil(moves / worker_count()) + 1)
    size = np.clip(affordable // max(min(most, moves), 1), _FEWEST_PATHS, _MOST_PATHS)
    return most, sizes.blocks(paths, padded(math.ceil(paths / math.ceil(paths / size))))


def _groups(factors: dict[int, Factor], most: int) -> Iterator[dict[int, Factor]]:
    """Runs of factors with at most `most` moves between them, or else with those of one."""
    group, moves = dict[int, Factor](), set[Move]()
    for position, factor in factors.items():
        if group and len(moves | factor.weights.keys()) > max(most, len(moves)):
            yield group
            group, moves = {}, set()
        group[position] = factor
        moves |= factor.weights.keys()
    if group:
        yield group


def _slopes(
    base: Valuation,
    factors: list[Factor],
    blocks: list[range],
    map: Map = map,
    each_date: Callable[[], None] = lambda: None,
) -> np.ndarray:
    """(factor, mean or error, CVA or DVA or FVA, netting set)."""
    moves = list(dict.fromkeys(move for factor in factors for move in factor.weights))
    moved = prepared(base, moves, map)

    def totals(paths: range) -> np.ndarray:
        changes = dict(zip(moves, changes_by_path(base, moved, paths, map, each_date), strict=True))
        slopes = [sum(weight * changes[move] for move, weight in each.weights.items()) for each in factors]
        return moments(np.array(slopes), paths, base.given.scrambles)

    found = functools.reduce(added, (totals(each) for each in blocks))
    return np.stack(mean_and_error(found, np.array([[0, blocks[-1].stop]])), axis=1)


def cva_sensitivities(
    valuation: Valuation,
    paths: int,
    *,
    spot_bump: float = 0.01,
    vol_bump: float = 0.005,
    map: Map = map,
    factors: Collection[str] = ("spot", "vol"),
    progress: Progress | None = None,
) -> Sensitivities:
    """Sensitivities to the kinds of `factors`. The other KINDS are found on one thread, when they are read.

    `spot_bump` is a share of the spot. Strikes, barriers and day 0's fixings stay. The moved markets go
    through `map`, which may be that of a thread pool, or to the dask cluster if one is active.
    """
    number("spot_bump", spot_bump, 0, 0.5, above=True)
    number("vol_bump", vol_bump, 0, 0.5, above=True)
    if not isinstance(valuation, Valuation):
        raise InputError(f"valuation must be a Valuation, not {valuation!r}")
    if not any(asked(valuation.portfolio, terms) for terms in valuation.portfolio.netting_sets):
        raise InputError("CVA sensitivities need a netting set with a counterparty")
    valuation.blocks(paths)
    valuation = _open_to_vols(valuation, map)
    found = Sensitivities(factors_of(valuation, spot_bump, vol_bump), valuation, paths)
    found.find(factors, map, progress)
    return found
