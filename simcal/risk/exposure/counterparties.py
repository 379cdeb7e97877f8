"""Adds up the exposures of a counterparty's netting sets path by path, wherever any of them may peak."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.risk.exposure.netting import Netting
from simcal.scenarios.timeline import SAME_TIME


class Samples(NamedTuple):
    """Holds one netting set's exposure at some default times."""

    times: np.ndarray
    exposures: np.ndarray
    """(time, path): the positive part, not discounted."""
    may_peak: np.ndarray
    """Which are default dates or lie beside a jump. The others only fill the gaps."""

    def where(self, chosen: np.ndarray | slice) -> Samples:
        return Samples(self.times[chosen], self.exposures[chosen], self.may_peak[chosen])


class JointExposure:
    """Follows the sum over some netting `sets` on a block of `paths`.

    Sets close out after different margin periods, so each one's samples wait for those of the others.
    """

    def __init__(self, netting: Netting, sets: tuple[int, ...], paths: int) -> None:
        self._netting, self._paths, self._done_until = netting, paths, -1.0
        self._samples: dict[int, list[Samples]] = {i: [] for i in sets}
        self._known_until = dict.fromkeys(sets, -1.0)

    def add(self, netting_set: int, samples: Samples, known_until: float) -> None:
        """Take in a set's next samples. No more will come for times up to `known_until`."""
        self._samples[netting_set].append(samples)
        self._known_until[netting_set] = known_until

    def take(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the further times at which all sets are known and one may peak, and the sum (time, path)."""
        if (until := min(self._known_until.values()) + SAME_TIME) <= self._done_until + SAME_TIME:
            return None
        known = {i: _in_order(parts) for i, parts in self._samples.items()}
        stops = self._netting.stops[list(known)]
        ends = stops[(stops < self._netting.times[-1]) & self._netting.bridged_sets[list(known)]]
        times = np.sort(np.concatenate([ends, *(each.times[each.may_peak] for each in known.values())]))
        times = times[
            (times > self._done_until) & (times <= until) & (np.diff(times, prepend=-1) > SAME_TIME)
        ]
        total, self._done_until = np.zeros((len(times), self._paths)), until
        for (i, samples), stop in zip(known.items(), stops, strict=True):
            running = times < stop - SAME_TIME
            has_period = bool(self._netting.portfolio.netting_sets[i].margin_period)
            total[running] += _at(samples, times[running], nearest=has_period)
            self._samples[i] = [samples.where(slice(samples.times.searchsorted(until) - 1, None))]
        return times, total


def _in_order(parts: list[Samples]) -> Samples:
    """Join them. Of those at one time, the first to come stays, which is a default date's own."""
    joined = Samples(*map(np.concatenate, zip(*parts, strict=True)))
    order = joined.times.argsort(kind="stable")
    firsts = np.flatnonzero(np.diff(joined.times[order], prepend=-1) > SAME_TIME)
    return joined.where(np.minimum.reduceat(order, firsts))


def _at(samples: Samples, times: np.ndarray, nearest: bool) -> np.ndarray:
    """Interpolate each path's exposure. Each jump has a sample on both sides, so none is smeared.

    Over a margin period the samples are nearly independent, and their mean would be too calm. The `nearest`
    one then stands in.
    """
    places = np.interp(times, samples.times, np.arange(len(samples.times)))
    if nearest:
        return samples.exposures[np.rint(places).astype(int)]
    before, after = samples.exposures[places.astype(int)], samples.exposures[np.ceil(places).astype(int)]
    return before + (places % 1)[:, None] * (after - before)
