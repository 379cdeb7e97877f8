"""Sensitivities of CVA, DVA and FVA, by differences on common random numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from simcal.analyses.correlation_pass import CorrelationPass, PassFollower
from simcal.analyses.factors import KINDS, Factor, factors_of
from simcal.analyses.hedges import BOOK, HEDGE_KINDS, hedges_of
from simcal.analyses.lockstep import Lockstep
from simcal.analyses.shifted import Base, shifted_runs
from simcal.analyses.shifts import Shift
from simcal.errors import InputError, number, one_of, whole_number
from simcal.kernels.simd import padded
from simcal.lazy import lazy
from simcal.risk.exposure.netting import ALLOCATED, asked
from simcal.risk.sums import added, blank, mean_and_error, moments, scramble_sizes, shared_variance
from simcal.scenarios.scenario import MAX_PATHS
from simcal.simulation import sizes
from simcal.simulation.executor import Executor, Progress, active_client
from simcal.simulation.layout import lay_out
from simcal.simulation.plan import SERIAL, make_plan
from simcal.simulation.replicates import bootstrapped, replicated, replicated_paths
from simcal.simulation.steps import planner_of
from simcal.simulation.valuation import Valuation, source_of

if TYPE_CHECKING:
    import pandas as pd

Map = Callable[..., Iterable[Any]]
# examples/benchmarks/portfolio_sensitivities.py checks the time and memory that these give.
_BYTES = 2**31  # for all the shifted runs that are stepped together
_BYTES_PER_TRADE, _BYTES_PER_SET = 32, 320  # in each of them, on a path: a few dates are open at once
_FEWEST_PATHS, _EFFICIENT_PATHS, _MOST_PATHS = 128, 1024, 8192  # Python's cost per date shows on few
_BASIS_POINT = 1e-4
_FEWEST_SHIFTS = 16  # each group of shifts costs one base run too


class Sensitivities:
    """The sensitivities of a book's XVA. Arrays are of CVA, (underlying, netting set).

    They are NaN for a netting set without a counterparty.

    `delta` is per unit of spot, and `vega` per unit of vol, so a vol point is a hundredth of it. `table`
    has every factor by netting set, `totals` has them for the book, and `hedges` has CDS and swaps.
    """

    def __init__(self, factors: list[Factor], base: Base, paths: int) -> None:
        self._hedges, self._base, self._paths = (
            hedges_of(base.scenario, base.plan.setup.book, factors),
            base,
            paths,
        )
        # A hedge's factor comes just before those that it is made of, so that one group steps their shifts.
        kinds = [
            each for kind in KINDS for each in (HEDGE_KINDS.get(kind), kind) if each not in (None, "vega")
        ]
        every = {id(each): each for each in (*factors, *(hedge.factor for hedge in self._hedges))}.values()
        self._factors = sorted(
            every, key=lambda each: kinds.index("vol" if each.kind == "vega" else each.kind)
        )
        portfolio, self._slopes = base.plan.setup.book.portfolio, dict[int, np.ndarray]()
        """By the factor's position: (mean or error, CVA or DVA or FVA, netting set and then the book)."""
        self.underlying = base.scenario.names
        self.netting_set = tuple(terms.id for terms in portfolio.netting_sets)
        given = [asked(portfolio, terms) for terms in portfolio.netting_sets]
        given.append([name for each in given for name in each])
        self._known = np.array(
            [[1 if name in each else np.nan for each in given] for name in ("cva", "dva", "fca")]
        )

    def __repr__(self) -> str:
        listed = [i for i, each in enumerate(self._factors) if each.kind in KINDS]
        return (
            f"Sensitivities({len(self.netting_set):,} netting sets on {self._paths:,} paths; "
            f"{len(self._slopes.keys() & listed):,} of {len(listed):,} factors computed)"
        )

    def _by_underlying(self, kind: str, part: int) -> np.ndarray:
        return np.array([self._slopes[i][part, 0, :BOOK] for i in self.find([kind])])

    delta = property(lambda self: self._by_underlying("spot", 0))
    delta_error = property(lambda self: self._by_underlying("spot", 1))
    vega = property(lambda self: self._by_underlying("vol", 0))
    vega_error = property(lambda self: self._by_underlying("vol", 1))

    @lazy
    def table(self) -> pd.DataFrame:
        """A row for each netting set and factor."""
        return self.table_of(KINDS)

    @lazy
    def totals(self) -> pd.DataFrame:
        """A row for each factor, for the whole book."""
        return self.totals_of(KINDS)

    @lazy
    def hedges(self) -> pd.DataFrame:
        """A row for each CDS and swap, with the risk per bp of its quote and the notional that hedges CVA."""
        return self.hedges_of(KINDS)

    def find(self, kinds: Collection[str], map: Map = map, progress: Progress | None = None) -> list[int]:
        """Compute the factors of some kinds, and return their positions."""
        wanted = _checked_kinds(kinds)
        chosen = [i for i, each in enumerate(self._factors) if each.kind in wanted]
        wanted |= {HEDGE_KINDS[kind] for kind in wanted & HEDGE_KINDS.keys()}
        due = [each for i, each in enumerate(self._factors) if each.kind in wanted and i not in self._slopes]
        shifts = set(_shifts_of(due))
        # A factor whose shifts are among these comes for free.
        missing = {
            i: each
            for i, each in enumerate(self._factors)
            if i not in self._slopes
            and (each.kind in wanted or (each.weights and shifts >= each.weights.keys()))
        }
        base, remote, done = self._base, bool(active_client()), 0
        most, blocks = _sizes(base, len(shifts), _pass_of(base, missing.values()), self._paths)
        groups, dates = list(_groups(missing, most)), len(blocks) * len(base.plan.setup.timeline.steps)
        tasks = [list(each.values()) for each in groups]
        steps = [dates + len(_shifts_of(each)) for each in tasks]

        def count(more: int = 1) -> None:
            nonlocal done
            done += more
            if progress:
                progress(done, sum(steps))

        if remote:
            found: Iterable[np.ndarray] = Executor().map(
                functools.partial(_slopes, blocks=blocks), base, tasks
            )
        else:
            found = (_slopes(base, each, blocks, Executor(map), count) for each in tasks)
        for group, slopes, own_steps in zip(groups, found, steps, strict=True):
            self._slopes |= zip(group, slopes * self._known, strict=True)
            if remote:
                count(own_steps)
        return chosen

    def _rows(self, kinds: Collection[str], places: dict[int, str]) -> pd.DataFrame:
        import pandas as pd

        rows = [
            (id, self._factors[i].label, *self._factors[i][:3], *self._slopes[i][..., place].T.flat)
            for i in self.find(kinds)
            for place, id in places.items()
        ]
        figures = [name + suffix for name in ALLOCATED for suffix in ("", "_error")]
        return pd.DataFrame(rows, columns=["netting_set", "factor", "kind", "name", "tenor", *figures])

    def table_of(self, kinds: Collection[str]) -> pd.DataFrame:
        """Return the rows of `table` for some kinds of factor."""
        return self._rows(kinds, dict(enumerate(self.netting_set)))

    def totals_of(self, kinds: Collection[str]) -> pd.DataFrame:
        """Return the rows of `totals` for some kinds of factor."""
        return self._rows(kinds, {BOOK: ""}).drop(columns="netting_set")

    def hedges_of(self, kinds: Collection[str]) -> pd.DataFrame:
        """Return the rows of `hedges` for some kinds of factor, of which "credit" and "rate" have any."""
        import pandas as pd

        hedged = _checked_kinds(kinds) & HEDGE_KINDS.keys()
        self.find(hedged)
        slopes, rows = {id(self._factors[i]): each for i, each in self._slopes.items()}, []
        for factor, place, name, maturity, annuity in self._hedges:
            if factor.kind in map(HEDGE_KINDS.get, hedged):
                own = slopes[id(factor)][..., place].T
                label = f"{maturity:g}Y" if isinstance(maturity, int | float) else str(maturity)
                rows.append((factor.kind, name, label, *(own[0] / annuity), *(_BASIS_POINT * own).flat))
        names = ["notional", *(f"{name}_per_bp" for name in ALLOCATED)]
        figures = [name + suffix for name in names for suffix in ("", "_error")]
        return pd.DataFrame(rows, columns=["instrument", "name", "maturity", *figures])


def _checked_kinds(kinds: Collection[str]) -> set[str]:
    return {
        one_of("each kind of factor", each, KINDS) for each in ([kinds] if isinstance(kinds, str) else kinds)
    }


def _base(valuation: Valuation, executor: Executor) -> Base:
    """Prepare the base run, with regressions that hold for the surfaces around the nodes' own."""
    planner, source = planner_of(valuation), source_of(valuation)
    book, calibrator = planner.layout.setup.book, valuation.calibrator
    if not book.modelled:
        return Base(planner.plan(executor=executor), source.scenario, scattered=False)
    layout, scattered = lay_out(source, book.booked, calibrator), calibrator is not None
    saved = bootstrapped(layout.setup, executor, scattered)
    return Base(make_plan(layout, executor, saved=saved, scattered=scattered), source.scenario, scattered)


def _pass_of(base: Base, factors: Iterable[Factor]) -> CorrelationPass | None:
    turns = [each.turn for each in factors if each.turn]
    return CorrelationPass(base, turns) if turns else None


def _shifts_of(factors: list[Factor]) -> list[Shift]:
    return list(dict.fromkeys(shift for factor in factors for shift in factor.weights))


def _sizes(
    base: Base, shifts: int, correlations: CorrelationPass | None, paths: int
) -> tuple[int, list[range]]:
    """Return how many shifts are stepped together, and on which blocks of paths.

    The paths that are replicated get blocks of their own, on which each shifted run has a twin.
    """
    portfolio, again = base.plan.setup.book.portfolio, len(replicated_paths(base.plan.setup, paths))
    per_shift = _BYTES_PER_TRADE * len(portfolio.trades) + _BYTES_PER_SET * len(portfolio.members)
    per_shift *= 2 if again else 1
    most = max(_BYTES // per_shift // min(paths, _EFFICIENT_PATHS), _FEWEST_SHIFTS)
    if active_client():  # each worker takes a group
        most = min(most, math.ceil(shifts / Executor().workers) + 1)
    per_path = per_shift * max(min(most, shifts), 1) + (correlations.bytes_per_path if correlations else 0)
    size = np.clip(_BYTES // per_path, _FEWEST_PATHS, _MOST_PATHS)
    blocks = list[range]()
    for part in filter(None, (range(again), range(again, paths))):
        even = padded(math.ceil(len(part) / math.ceil(len(part) / size)))
        blocks += (part[each.start : each.stop] for each in sizes.blocks(len(part), even))
    return most, blocks


def _groups(factors: dict[int, Factor], most: int) -> Iterator[dict[int, Factor]]:
    """Yield runs of factors with at most `most` shifts between them, or else with those of one."""
    group, shifts = dict[int, Factor](), set[Shift]()
    for position, factor in factors.items():
        if group and len(shifts | factor.weights.keys()) > max(most, len(shifts)):
            yield group
            group, shifts = {}, set()
        group[position] = factor
        shifts |= factor.weights.keys()
    if group:
        yield group


def _slopes(
    base: Base,
    factors: list[Factor],
    blocks: list[range],
    executor: Executor = SERIAL,
    each_step: Callable[[], None] = lambda: None,
) -> np.ndarray:
    """Return (factor, mean or error, CVA or DVA or FVA, netting set and then the book).

    `each_step` is called for each shift that is prepared, and then on each date of each block.
    """
    shifts, correlations = _shifts_of(factors), _pass_of(base, factors)
    weighted, turned = (
        [i for i, each in enumerate(factors) if bool(each.turn) == has] for has in (False, True)
    )
    runs = shifted_runs(base, shifts, executor, each_step, correlations.shifts if correlations else ())
    prepared = correlations and (
        correlations,
        correlations.source(),
        correlations.variants(runs[len(shifts) :]),
    )
    sets, scrambles = len(base.plan.setup.book.portfolio.members), base.scenario.scrambles
    again = replicated_paths(base.plan.setup, blocks[-1].stop if shifts else 0)
    replicates = [run._replace(plan=replicated(run.plan)) for run in runs[: len(shifts)] if again]

    def slopes_of(factor: Factor, changes: dict[Shift, np.ndarray]) -> np.ndarray:
        slopes = np.sum([weight * changes[shift] for shift, weight in factor.weights.items()], axis=0)
        # sum() would add the sets in another order for a block of one path.
        return np.concatenate([slopes, slopes.cumsum(axis=1)[:, -1:]], axis=1)

    def totals(paths: range) -> np.ndarray:
        """Return the moments of the slopes, and of what the regressions' replicates add to them."""
        lockstep = Lockstep(base.plan, runs[: len(shifts)], paths)
        passes = [PassFollower(*prepared, lockstep.base)] if prepared else []
        twin = Lockstep(replicated(base.plan), replicates, paths) if paths.start in again else None
        lockstep.run(executor, each_step, passes, twin)
        changes = dict(zip(shifts, lockstep.changes(), strict=True))
        found, noise = both = blank(2, len(factors), len(ALLOCATED), sets + 1, scrambles + 1)
        summed = functools.partial(moments, paths=paths, scrambles=scrambles)
        for i in weighted:
            found[i] = summed(slopes_of(factors[i], changes))
        if twin:
            gaps = {x: each - changes[x] for x, each in zip(shifts, twin.changes(), strict=True)}
            for i in weighted:
                noise[i] = summed(slopes_of(factors[i], gaps))
        if correlations:
            (pairs, own_sets), slopes = correlations.meetings, passes[0].slopes()
            book = np.zeros((len(turned), *slopes.shape[1:]))
            np.add.at(book, pairs, slopes)
            found[np.array(turned)[pairs], :, own_sets], found[turned, :, BOOK] = summed(slopes), summed(book)
        return both

    found, noise = functools.reduce(added, (totals(each) for each in blocks))
    means, errors = mean_and_error(found, np.array([[0, blocks[-1].stop]]))
    variances = shared_variance(noise, scramble_sizes(np.array([[0, again.stop]]), scrambles))
    return np.stack([means, np.hypot(errors, np.sqrt(variances))], axis=1)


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
    """Find the sensitivities of a `valuation`'s CVA, DVA and FVA, on so many `paths`.

    The kinds in `factors` are computed now, and the others when they are read. The kinds are "spot", "vol",
    "vega", "credit", "rate" and "correlation". Each figure is per unit of its factor: see docs/greeks.md.

    `spot_bump` is a share of the spot, and `vol_bump` is added to the vol. Strikes, barriers and day 0's
    fixings stay. The shifted runs go through `map`, which may be that of a thread pool, or to the dask
    cluster if one is active. `progress(done, total)` is told how far they are.
    """
    number("spot_bump", spot_bump, 0, 0.5, above=True)
    number("vol_bump", vol_bump, 0, 0.5, above=True)
    if not isinstance(valuation, Valuation):
        raise InputError(f"valuation must be a Valuation, not {valuation!r}")
    if not any(asked(valuation.portfolio, terms) for terms in valuation.portfolio.netting_sets):
        raise InputError("CVA sensitivities need a netting set with a counterparty")
    whole_number("paths", paths, 1, MAX_PATHS)
    base = _base(valuation, Executor(None if active_client() else map))
    found = Sensitivities(factors_of(base.scenario, base.plan.setup.book, spot_bump, vol_bump), base, paths)
    found.find(factors, map, progress)
    return found
