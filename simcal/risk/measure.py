"""The seam through which every figure of a run is found: what it wants, adds on a date, and sums to."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, floats
from simcal.pricing.date import Date
from simcal.pricing.regression.batches import Wants
from simcal.pricing.setup import Setup
from simcal.risk.sums import Sums, mean_and_error, moments
from simcal.scenarios.timeline import SAME_TIME

_PREFIX = "mean of "  # of the names under which users' totals travel in `Sums`


class Recorder:
    """One measure on one block of paths. It takes in each valuation date in order, starting with day 0."""

    def add(self, date: Date) -> None:
        raise NotImplementedError

    def sums(self) -> Sums | None:
        """Return what merges with other blocks' sums, after the last date."""
        return None

    def arrays(self) -> dict[str, np.ndarray]:
        """Return what is kept path by path, after the last date."""
        return {}


class Measure:
    """A figure of your own. Define `at`, and a run gives its mean over the paths on each output date.

    >>> import simcal as sc
    >>> class Net(sc.Measure):
    ...     def at(self, date):
    ...         return {"net": date.discount * date.net_values}
    >>> book = sc.Portfolio([sc.Forward("f", expiry=1, strike=90)])
    >>> world = sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7)
    >>> run = sc.simulate(world, [0.5], 4096, portfolio=book, measures=[Net()])
    >>> run.net.dims, round(float(run.net[0, 0]), 1), bool(run.net_error[0, 0] < 0.1)
    (('time', 'netting_set'), 10.0, True)
    """

    dims: ClassVar[Mapping[str, Sequence[str]]] = {}
    """By figure, the names of its axes before the paths. Those of trades and netting sets are inferred."""

    def at(self, date: Date) -> Mapping[str, ArrayLike]:
        """Return arrays by name, whose last axis is over `date.paths`.

        Each path's numbers must come from that path alone, and the names and shapes must be the same on
        every date. Several threads may call this at once, so it should change nothing.
        """
        raise InputError(f"{type(self).__name__} must define at(self, date)")

    def wants(self, setup: Setup) -> Wants:
        """Return what must be prepared and simulated for this measure."""
        return Wants(all_underlyings=True)

    def start(self, setup: Setup, paths: range, run_paths: int | None) -> Recorder:
        """Return what follows this measure on a block of `paths`, out of `run_paths` if that is known."""
        return _Means(self, setup, paths)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"


def _figures_at(measure: Measure, date: Date) -> dict[str, np.ndarray]:
    """Call a user's `at`, which may give anything."""
    found, who = measure.at(date), f"{type(measure).__name__}.at"
    if not (isinstance(found, Mapping) and found and all(isinstance(name, str) for name in found)):
        raise InputError(f'{who} must return arrays by name, such as {{"net": date.net_values}}')
    arrays = {name: floats(f"{name!r} from {who}", each) for name, each in found.items()}
    for name, array in arrays.items():
        if array.shape[-1:] != (len(date.paths),):
            raise InputError(
                f"{name!r} from {who} must have the {len(date.paths):,} paths on its last axis, "
                f"but is shaped {array.shape}"
            )
        if not np.isfinite(array).all():
            raise InputError(f"{name!r} from {who} is not finite on every path at time {date.time:g}")
    return arrays


class _Means(Recorder):
    """This adds up a measure on day 0 and on each output date."""

    def __init__(self, measure: Measure, setup: Setup, paths: range) -> None:
        self._measure, self._setup, self._paths = measure, setup, paths
        self._totals: list[dict[str, np.ndarray]] = []

    def add(self, date: Date) -> None:
        if self._totals and not (date.time > SAME_TIME and self._setup.timeline.is_output(date.time)):
            return
        totals = {}
        for name, array in _figures_at(self._measure, date).items():
            by_path = np.broadcast_to(array, (*array.shape[:-1], len(self._paths)))  # day 0 has one path
            totals[name] = moments(by_path, self._paths, self._setup.source.scrambles)
        self._totals.append(totals)
        first, now = ({n: each.shape[:-2] for n, each in self._totals[i].items()} for i in (0, -1))
        if first != now:
            raise InputError(
                f"{type(self._measure).__name__}.at must give the same names and shapes on every date, but "
                f"gave {first} on day 0 and {now} at time {date.time:g}"
            )

    def sums(self) -> Sums:
        if len(self._totals) <= np.count_nonzero(self._setup.timeline.outputs > SAME_TIME):
            raise InputError("a measure needs every output date, and some are still to come")
        totals = {_PREFIX + name: np.array([each[name] for each in self._totals]) for name in self._totals[0]}
        return Sums("", np.array([[self._paths.start, self._paths.stop]]), 0, totals, {}, {})


class ByPath(Measure):
    """This keeps another measure's arrays on each output date, as (path, time, ...), and not their means."""

    def __init__(self, measure: Measure) -> None:
        self._measure = measure

    def wants(self, setup: Setup) -> Wants:
        return self._measure.wants(setup)

    def start(self, setup: Setup, paths: range, run_paths: int | None) -> Recorder:
        return _Nodes(self._measure, setup, paths)


class _Nodes(Recorder):
    def __init__(self, measure: Measure, setup: Setup, paths: range) -> None:
        self._measure, self._timeline, self._paths = measure, setup.timeline, paths
        self._arrays: dict[str, np.ndarray] = {}
        self._column: int | None = None

    def add(self, date: Date) -> None:
        if self._column is None:  # if day 0 is an output date, it comes again with all its paths
            self._column = 0
        elif self._timeline.is_output(date.time):
            for name, found in self._measure.at(date).items():
                array = np.moveaxis(np.asarray(found), -1, 0)
                if not self._column:
                    shape = len(self._paths), len(self._timeline.outputs), *array.shape[1:]
                    self._arrays[name] = np.empty(shape, array.dtype)
                self._arrays[name][:, self._column] = array
            self._column += 1

    def arrays(self) -> dict[str, np.ndarray]:
        return self._arrays


def joined(found: Sequence[Sums], run: str) -> Sums:
    """Join the sums of several measures on one block. Only sums with the same `run` merge."""
    totals, tails, labels = (
        {name: array for each in found for name, array in getattr(each, part).items()}
        for part in ("totals", "tails", "labels")
    )
    keep = max(each.keep for each in found)
    return dataclasses.replace(found[0], run=run, keep=keep, totals=totals, tails=tails, labels=labels)


class Figure(NamedTuple):
    """The mean of one of a measure's arrays, and its standard error."""

    dims: tuple[str, ...]
    """These follow the first axis, which is over day 0 and the output dates."""
    mean: np.ndarray
    error: np.ndarray


def blank_figures(measures: Sequence[Measure], setup: Setup, today: Date) -> dict[str, Figure]:
    """Try each measure on day 0, and return its figures' names, axes and shapes, with values of 0."""
    portfolio, figures = setup.book.portfolio, dict[str, Figure]()
    sizes = {"netting_set": len(portfolio.netting_sets), "trade": len(portfolio.trades)}
    times = 1 + np.count_nonzero(setup.timeline.outputs > SAME_TIME)
    for measure in measures:
        date = today.changed()
        for name, array in _figures_at(measure, date).items():
            if {name, f"{name}_error", name.removesuffix("_error")} & figures.keys():
                raise InputError(f"two of the measures' figures and errors would be called {name!r}")
            dims = _dims(measure, name, array.shape[:-1], {axis: sizes[axis] for axis in date.axes_read})
            figures[name] = Figure(dims, *np.zeros((2, times, *array.shape[:-1])))
    return figures


def _dims(measure: Measure, name: str, shape: tuple[int, ...], read: Mapping[str, int]) -> tuple[str, ...]:
    """Name each axis after the one of that length that the measure has `read`, unless it names them."""
    advice = f"name its {len(shape)} axes in {type(measure).__name__}, as in dims = {{{name!r}: ['trade']}}"
    if name in measure.dims:
        if isinstance(given := measure.dims[name], str) or not len(set(given)) == len(given) == len(shape):
            raise InputError(f"{name!r} is shaped {shape} before the paths: {advice}")
        return tuple(given)
    dims: list[str] = []
    for axis, size in enumerate(shape):
        fitting = [dim for dim, length in read.items() if length == size]
        if len(fitting) > 1 or set(fitting) & set(dims):
            raise InputError(f"an axis of {name!r} could be over the trades or the netting sets: {advice}")
        dims.append(fitting[0] if fitting else f"{name}_{axis}")
    return tuple(dims)


def finished(blank: Mapping[str, Figure], sums: Sums) -> dict[str, Figure]:
    """Return the figures from the merged sums of all blocks."""
    return {
        name: Figure(each.dims, *mean_and_error(sums.totals[_PREFIX + name], sums.ranges))
        for name, each in blank.items()
    }
