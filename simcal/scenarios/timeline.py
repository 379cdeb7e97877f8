"""The time steps of a scenario, and where other times fall among them."""

import math

import numpy as np

from simcal.errors import InputError

MAX_HORIZON = 60.0
MAX_STEPS = 200_000
SAME_TIME = 1e-9  # years; times this close count as one


def step_times(dates: np.ndarray, steps_per_year: int) -> np.ndarray:
    """Return times from 0 that hit every date, in equal steps of at most 1 / steps_per_year a gap."""
    knots = np.union1d(0.0, dates)
    counts = np.maximum(np.ceil(np.diff(knots) * steps_per_year - 1e-6), 1).astype(int)
    _check_count(int(counts.sum()))
    positions = np.concatenate([[0], np.cumsum(counts)])
    times = np.interp(np.arange(positions[-1] + 1), positions, knots)
    times[positions] = knots
    return times


def continued(times: np.ndarray, years: int, steps_per_year: int) -> np.ndarray:
    """Return `times`, and then steps of 1 / steps_per_year for some more years."""
    _check_count(len(times) + years * steps_per_year)
    return np.append(times, times[-1] + np.arange(1, years * steps_per_year + 1) / steps_per_year)


def years_beyond(times: np.ndarray, time: float) -> int:
    """Return the whole years by which `times` must be `continued` to reach `time`."""
    return max(math.ceil(time - times[-1] - SAME_TIME), 0)


def _check_count(steps: int) -> None:
    if steps > MAX_STEPS:
        raise InputError(
            f"these times and steps_per_year need {steps:,} steps a path; the limit is {MAX_STEPS:,}"
        )


def locate(times: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the last of `times` at or before each wanted time, and the share of a step since then."""
    steps = np.searchsorted(times, wanted + SAME_TIME, "right") - 1
    past = wanted - times[steps]
    inside = (past > SAME_TIME) & (steps < len(times) - 1)
    fractions = np.zeros(len(wanted))
    fractions[inside] = past[inside] / (times[steps[inside] + 1] - times[steps[inside]])
    return steps, fractions


def merged(dates: np.ndarray, more: np.ndarray) -> np.ndarray:
    """Return `dates`, with those of `more` that are not the same time as a date or as one another."""
    more = np.sort(more)
    more = more[np.diff(more, prepend=-1) > SAME_TIME]
    nearest = dates[np.searchsorted(0.5 * (dates[1:] + dates[:-1]), more)]
    return np.union1d(dates, more[abs(nearest - more) > SAME_TIME])
