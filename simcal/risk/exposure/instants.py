"""Chooses the default times between two dates at which exposure is evaluated, and their weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.risk.exposure.dates import BASEL_YEAR
from simcal.risk.exposure.netting import Group
from simcal.scenarios.timeline import SAME_TIME

_MOST_EVENTS = 12
"""The most payment times of a set in one interval, since the work grows as their square. More are rounded to
this many even times."""
_APART = 4 * SAME_TIME
# Gauss's two-point rule after t = sin^2: exact for a line, and within 0.1% for a square root at either end.
_INNER = np.sin(np.pi / 4 - np.sqrt(np.pi**2 / 4 - 2) / 2) ** 2
_PLACES = np.array([0, _INNER, 1 - _INNER, 1])


class Events(NamedTuple):
    """Holds each set's distinct payment times. Those of set s are `times[starts[s] : starts[s + 1]]`."""

    times: np.ndarray
    starts: np.ndarray
    switches: np.ndarray
    """By set: the default time from which the later date's margin period stands in for the default's own."""


class Instants(NamedTuple):
    """Holds default times between two dates. Those of set s are at `starts[s] : starts[s + 1]`, in order."""

    starts: np.ndarray
    sets: np.ndarray
    times: np.ndarray
    middles: np.ndarray
    """The middle of the stretch without a payment that each lies in, which tells before one from after it."""
    lengths: np.ndarray
    """The years that each stands for. Those at a stretch's ends stand for none: they look for peaks."""
    costs: np.ndarray
    """(adjustment, instant): what a unit of exposure costs in those years."""


def _distinct(sets: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the order by set and time and, in that order, which entries differ from the one before."""
    order = np.lexsort((times, sets))
    return order, (np.diff(sets[order], prepend=-1) > 0) | (np.diff(times[order], prepend=0) > _APART)


def payment_events(
    group: Group, known: np.ndarray, ranks: np.ndarray, times: np.ndarray
) -> tuple[Events, np.ndarray]:
    """Return the distinct payment times of each set, and each payment's place among those of its set.

    `known` are a, a's close-out, b and b's close-out. The trades of these `ranks` pay at `times` in between.
    """
    count, sets, start, stop = len(group.sets), group.set_of[ranks], known[0], known[-1]
    order, first = _distinct(sets, times)
    crowded = np.bincount(sets[order][first], minlength=count)[sets] > _MOST_EVENTS
    if crowded.any():
        step = (stop - start) / _MOST_EVENTS
        times = np.where(crowded, start + step * np.rint((times - start) / step), times)
        order, first = _distinct(sets, times)
    starts, places = sets[order][first].searchsorted(np.arange(count + 1)), np.empty_like(sets)
    places[order] = first.cumsum() - 1
    switches = _switches(group, known, sets, times, group.runs_off[ranks])
    return Events(times[order][first], starts, switches), places - starts[sets]


def _switches(
    group: Group, known: np.ndarray, sets: np.ndarray, times: np.ndarray, runs_off: np.ndarray
) -> np.ndarray:
    """Return `Events.switches`. The nearer date serves, but b only once every trade that may end has paid.

    A swap's risk steps down at a payment. A margin period d that holds the payment has some of each level, so
    the switch is d / 2 before it, which keeps the integral of exposure right.
    """
    (a, b), count, half = known[::2], len(group.sets), group.period / 2
    switches, steps = np.full(count, (a + b) / 2), np.bincount(sets[runs_off], minlength=count)
    if 0 < group.period < b - a:
        means = np.bincount(sets[runs_off], times[runs_off], count) / np.maximum(steps, 1)
        switches = np.where(steps, np.clip(means - half, a + half, b - half), switches)
    np.maximum.at(switches, sets[~runs_off], times[~runs_off])
    return switches


def interval_of(
    group: Group, known: np.ndarray, ranks: np.ndarray, times: np.ndarray
) -> tuple[Events, np.ndarray, Instants]:
    """Return the `payment_events` and their instants. The group keeps them for other blocks and runs."""
    key = known.tobytes(), ranks.tobytes(), times.tobytes()
    kept_key, found = group.intervals.get(known[0], (None, None))
    if kept_key != key:
        events, places = payment_events(group, known, ranks, times)
        found = events, places, _inner_instants(group, known[0], known[2], events)
        group.intervals[known[0]] = key, found
    return found


def _inner_instants(group: Group, start: float, stop: float, paying: Events) -> Instants:
    """Cut the interval wherever a set's exposure may jump, and put two instants in each stretch."""
    every, payers = np.arange(len(group.sets)), np.repeat(np.arange(len(group.sets)), np.diff(paying.starts))
    cuts = [
        (payers, paying.times),
        (payers, paying.times - group.period),
        (group.breaks, group.stops[group.breaks]),
        (every, start),
        (every, stop),
        (every, BASEL_YEAR),
        (every[group.terms.margined], (start + stop) / 2),
        (every[group.terms.margined], paying.switches[group.terms.margined]),
    ]
    sets = np.concatenate([each for each, _ in cuts])
    wanted = np.concatenate([np.full(len(each), when) for each, when in cuts])
    times = np.clip(wanted, start, np.clip(group.stops, start, stop)[sets])
    jumps = (np.arange(len(sets)) < 2 * len(payers) + len(group.breaks)) & (abs(times - wanted) <= _APART)
    order, first = _distinct(sets, times)
    sets, times = sets[order][first], times[order][first]
    jumps = np.logical_or.reduceat(jumps[order], np.flatnonzero(first))
    left = np.flatnonzero(sets[:-1] == sets[1:])
    sets, low, high, inner = sets[left], times[left], times[left + 1], np.ones(len(left), bool)
    stretch, place = np.nonzero(np.column_stack([jumps[left], inner, inner, jumps[left + 1]]))
    sets, low, high = sets[stretch], low[stretch], high[stretch]
    middle = (low + high) / 2
    begins, ends = np.where(place == 1, low, middle), np.where(place == 2, high, middle)
    return Instants(
        sets.searchsorted(np.arange(len(every) + 1)),
        sets,
        low + _PLACES[place] * (high - low),
        middle,
        ends - begins,
        group.costs(sets, begins, ends),
    )


def both_ends(group: Group, start: float, stop: float) -> Instants:
    """Return the instants of the trapezoid rule: the interval's ends, which stand for half of it each."""
    sets, halves = np.repeat(np.arange(len(group.sets)), 2), np.linspace(start, stop, 3)
    begins, ends = np.tile(halves[:2], len(group.sets)), np.tile(halves[1:], len(group.sets))
    return Instants(
        np.arange(0, len(sets) + 1, 2),
        sets,
        np.tile([start, stop], len(group.sets)),
        np.full(len(sets), halves[1]),
        ends - begins,
        group.costs(sets, begins, ends),
    )
