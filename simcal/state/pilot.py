"""A sample of the nodes that a run will meet. Regressions are fitted where these lie."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from simcal.models.dynamics import Dynamics
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.market import MarketState
from simcal.state.snapshot import Snapshot

Need = tuple[str, float]
"""An underlying, and the expiry of a trade on it."""
# How far a host's nodes are taken to stray from day 0, as standard deviations. Any beyond are simulated.
_HOST_RATES, _HOST_LEVEL, _HOST_SHORT_END, _HOST_SKEW = 0.03, 0.45, 0.25, 0.3
SHORTEST_RATE = 1e-3  # years; a mean rate over less would drown in rounding


class Track(NamedTuple):
    """One underlying under one pricing model, on day 0 (one path) and on the pilot's later times."""

    dynamics: Dynamics
    log_spots: list[np.ndarray]
    """Without the value of cash dividends."""
    states: list[np.ndarray]
    """(path, row) each."""
    rate_spreads: list[float]
    """The root mean square of the nodes' interest and growth rates about those that the models explain."""
    vol_shifts: list[np.ndarray]
    """(path,) each: what was added to all vols of the surfaces that `states` were fitted to."""

    def add(self, log_spots: np.ndarray, state: np.ndarray, rate_spread: float = 0.0) -> None:
        self.rate_spreads.append(rate_spread)
        self.vol_shifts.append(np.zeros(len(log_spots), np.float32))
        self.log_spots.append(log_spots.astype(np.float32))
        self.states.append(by_path(state)[: len(log_spots)].copy())


@dataclass(frozen=True, eq=False)
class Pilot:
    dates: np.ndarray
    """All valuation dates, from day 0."""
    times: np.ndarray
    """Those that do not depend on the book. Tracks are on these, until no trade needs them."""
    tracks: dict[Need, Track]
    shifted: dict[Need, Track] = field(default_factory=dict)
    """For slopes by the vols: the same nodes with other models, of which day 0 may have several."""

    @classmethod
    def joined(cls, pilots: Sequence[Pilot]) -> Pilot:
        """Join the pilots of several underlyings."""
        tracks = {need: track for each in pilots for need, track in each.tracks.items()}
        shifted = {need: track for each in pilots for need, track in each.shifted.items()}
        return cls(pilots[0].dates, pilots[0].times, tracks, shifted)

    @classmethod
    def record(
        cls,
        states: Iterable[MarketState],
        dates: np.ndarray,
        shared: np.ndarray,
        needs: Collection[Need],
        modelled_rates: bool,
    ) -> Pilot:
        """Record the pilot paths' `states`, day 0 first. Only those on `shared` dates are needed."""
        states = iter(states)
        today = next(states)
        tracks, ends = _begin(today, needs)
        for market in states:
            if not shared[market.index]:
                continue
            for name, expiry in ends:
                nodes = market.underlyings[name]
                shifts = (
                    () if modelled_rates else rate_shifts(nodes, today.underlyings[name], market.time + 1)
                )
                spread = round(max((float(np.sqrt(np.mean(each**2))) for each in shifts), default=0), 6)
                tracks[name, expiry].add(np.log(nodes.pure_spot), nodes.model(expiry)[1], spread)
            if not (ends := [need for need in ends if need[1] > market.time + SAME_TIME]):
                break
        return cls(dates, dates[shared], tracks)

    @classmethod
    def around(
        cls,
        today: MarketState,
        dates: np.ndarray,
        shared: np.ndarray,
        needs: Collection[Need],
        fit: Callable[[Need, np.ndarray, float], np.ndarray],
        paths: int,
        seed: int,
    ) -> Pilot:
        """Move day 0's spots and surfaces widely at random, for a host whose paths are not known ahead.

        `fit` gives the states of a need's models, for some surfaces on a date.
        """
        tracks, ends = _begin(today, needs)
        times = dates[shared]
        for name, expiry in ends if paths else ():
            market, track, random = today.underlyings[name], tracks[name, expiry], generator(seed, name)
            vols, expiries = market.surfaces()[0], np.array(market.grid.expiries)[:, None]
            middle = vols[:, [abs(market.grid.arrays[1][0]).argmin()]]
            level, short_end, skew = random.standard_normal((3, paths, 1, 1))
            bend = np.exp(_HOST_SHORT_END * short_end * np.exp(-2 * expiries))
            moved = middle * np.exp(_HOST_LEVEL * level) * bend * (vols / middle) ** np.exp(_HOST_SKEW * skew)
            walk, vol = np.zeros(paths), float(middle.mean()) * np.exp(0.5 * _HOST_LEVEL * level.ravel())
            for before, time in itertools.pairwise(times):
                walk += vol * np.sqrt(time - before) * random.standard_normal(paths)
                track.add(
                    np.log(market.pure_spot * market.growth(time)) + walk - 0.5 * vol**2 * time,
                    fit((name, expiry), moved.astype(np.float32), float(time)),
                    _HOST_RATES,
                )
                if time >= expiry - SAME_TIME:
                    break
        return cls(dates, times, tracks)


def _begin(today: MarketState, needs: Collection[Need]) -> tuple[dict[Need, Track], list[Need]]:
    """Tracks with day 0 on them, shared where needs share a model, and each track's longest need."""
    tracks: dict[Need, Track] = {}
    distinct: dict[tuple[str, int], tuple[Any, Track, Need]] = {}
    for name, expiry in sorted(needs, reverse=True):
        market = today.underlyings[name]
        model = market.model(expiry)
        if (name, id(model)) not in distinct:
            track = Track(model[0], [], [], [], [])
            track.add(np.log(market.pure_spot[:1]), model[1])
            distinct[name, id(model)] = model, track, (name, expiry)
        tracks[name, expiry] = distinct[name, id(model)][1]
    return tracks, [need for *_, need in distinct.values()]


def rate_shifts(nodes: Snapshot, today: Any, until: float) -> tuple[np.ndarray, np.ndarray]:
    """Return how far the nodes' mean interest and growth rates to `until` lie above day 0's forwards."""
    years = max(until - nodes.time, SHORTEST_RATE)
    rate, growth = (
        (new.log(nodes.time + years) - old.log(nodes.time + years) + old.log(nodes.time)) / years
        for new, old in ((nodes.discount, today.discount), (nodes.growth, today.growth))
    )
    return -rate, growth


def by_path(state: np.ndarray) -> np.ndarray:
    """Rearrange (tile, row, LANES) as (path, row)."""
    return state.transpose(0, 2, 1).reshape(-1, state.shape[1])


def generator(seed: int, *keys: Any) -> np.random.Generator:
    """Random numbers that depend on the seed and on some names and times alone."""
    words = [round(key * 2**20) if isinstance(key, float) else zlib.crc32(str(key).encode()) for key in keys]
    return np.random.default_rng([seed, *words])
