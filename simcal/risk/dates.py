"""The default dates that exposure is integrated over. They depend on the output dates and not on the book."""

from __future__ import annotations

import itertools
import math

import numpy as np

from simcal.market.dates import DAYS_PER_YEAR

_LADDER = np.array([7, 14]) / DAYS_PER_YEAR  # exposure changes fastest at the start
_NEAR = 2.1  # an output date within this factor of a rung takes its place
_MONTH = 32 / DAYS_PER_YEAR  # with room for a month's end that was moved
_FAR = 36  # from this many months on, gaps grow in proportion to time


def default_dates(outputs: np.ndarray) -> np.ndarray:
    """`outputs`, which start at 0, with a short ladder after day 0 and every long gap cut into equal parts.

    >>> (365 * default_dates(np.array([0, 90]) / 365)).round()
    array([ 0.,  7., 14., 39., 65., 90.])
    """
    rungs = [rung for rung in _LADDER if not ((outputs > rung / _NEAR) & (outputs < rung * _NEAR)).any()]
    knots = np.union1d(outputs, [rung for rung in rungs if rung < outputs[-1]])
    dates = [knots]
    for start, stop in itertools.pairwise(map(_months, knots)):
        dates.append(_years(np.linspace(start, stop, math.ceil(stop - start) + 1)[1:-1]))
    return np.sort(np.concatenate(dates))


def _months(time: float) -> float:
    """A clock on which no gap may be longer than 1."""
    months = time / _MONTH
    return months if months <= _FAR else _FAR * (1 + math.log(months / _FAR))


def _years(clock: np.ndarray) -> np.ndarray:
    return _MONTH * np.where(clock <= _FAR, clock, _FAR * np.exp(clock / _FAR - 1))
