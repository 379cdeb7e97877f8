"""The time steps between dates."""

import numpy as np

from simcal.errors import InputError

MAX_HORIZON = 60.0
MAX_STEPS = 200_000
SAME_TIME = 1e-9  # years; a fixing this close to a date, or to another fixing, shares its step


def step_times(
    dates: np.ndarray, fixings: np.ndarray, steps_per_year: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Step times from 0 that hit every date and fixing, and the positions of both among them.

    Each gap is cut into equal steps of at most 1 / steps_per_year.
    """
    knots = np.union1d(0.0, dates)
    apart = fixings[np.diff(fixings, prepend=0) > SAME_TIME]
    knots = np.union1d(knots, apart[abs(knots[_nearest(knots, apart)] - apart) > SAME_TIME])
    counts = np.maximum(np.ceil(np.diff(knots) * steps_per_year - 1e-6), 1).astype(int)
    if counts.sum() > MAX_STEPS:
        raise InputError(
            f"these times and steps_per_year need {counts.sum():,} steps a path; the limit is {MAX_STEPS:,}"
        )
    positions = np.concatenate([[0], np.cumsum(counts)])
    times = np.interp(np.arange(positions[-1] + 1), positions, knots)
    times[positions] = knots
    return times, positions[np.searchsorted(knots, dates)], positions[_nearest(knots, fixings)]


def _nearest(knots: np.ndarray, times: np.ndarray) -> np.ndarray:
    return np.searchsorted(0.5 * (knots[1:] + knots[:-1]), times)
