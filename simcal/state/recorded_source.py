"""Each date's market from a host's scenarios that are all known ahead, as in a Dataset."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.state.bridged_fixings import Ends
from simcal.state.fits import Calibration
from simcal.state.host_source import HostSource
from simcal.state.market import MarketState, Timeline
from simcal.state.pilot import Need, Pilot
from simcal.state.source import Arrays

RECORDED_TOLERANCE = 1e-5  # years: five minutes, and more than float32 rounds a date by


class RecordedDates(NamedTuple):
    """All of a host's `times`, of which some are the `outputs`."""

    times: np.ndarray
    outputs: np.ndarray

    def has_times(self, times: np.ndarray) -> np.ndarray:
        after = self.times.searchsorted(times - RECORDED_TOLERANCE).clip(max=len(self.times) - 1)
        return abs(self.times[after] - times) <= RECORDED_TOLERANCE

    def default_times(self, usual: np.ndarray, margin_periods: Collection[float]) -> np.ndarray:
        """Of the times that have a close-out for each margin period, return those nearest to the usual."""
        times, outputs = self.times, self.outputs
        for period in margin_periods:
            times = times[self.has_times(times + period)]
        wanted = np.setdiff1d(usual, np.union1d(0, outputs))
        usable = np.union1d(outputs, times[abs(times[:, None] - outputs).min(axis=1) > RECORDED_TOLERANCE])
        return np.unique(usable[abs(wanted[:, None] - usable).argmin(axis=1)])


def step_arguments(
    inputs: Arrays, step: int, names: Collection[str], currencies: Sequence[str]
) -> dict[str, Any]:
    """Return one date of a block's `inputs` as the arguments of a block's `step`, but for the fixings."""
    now: dict[str, Any] = {name: each[:, step] for name, each in inputs.items() if name != "fixings"}
    for name, array in now.items():
        if name != "discount" and (name != "bonds" or array.ndim == 3):
            labels = currencies if name in ("bonds", "accounts") else names
            now[name] = dict(zip(labels, array.swapaxes(0, 1), strict=True))
    return now


class RecordedSource(HostSource):
    """A host whose paths were recorded at `times`. Other arguments are those of `HostSource`.

    A block's `inputs` are the arrays of `HostBlock.step` with the paths first and `steps` second, but for the
    fixings between the steps. Those by currency follow `currency_labels`. `first_paths`, in that same
    layout, serve as the pilot.
    """

    def __init__(
        self,
        times: np.ndarray,
        currency_labels: Sequence[str],
        *arguments: Any,
        first_paths: Arrays | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, extra_times=np.empty(0), **options)
        self._dates = RecordedDates(times, self.outputs)
        self._currency_labels, self._first_paths = currency_labels, first_paths

    def has_times(self, times: np.ndarray) -> np.ndarray:
        return self._dates.has_times(times)

    def default_times(self, usual: np.ndarray, margin_periods: Collection[float]) -> np.ndarray:
        return self._dates.default_times(usual, margin_periods)

    def states(
        self, timeline: Timeline, paths: range, names: Collection[str], inputs: Arrays
    ) -> Iterator[MarketState]:
        fixed, earlier = slice(0, 0), None
        for step, time in enumerate(timeline.steps.tolist()):
            fixed = slice(fixed.stop, fixed.stop + len(timeline.fixings_before(time)))
            arrays = step_arguments(inputs, step, self.markets, self._currency_labels)
            if fixed.stop > fixed.start:
                arrays["fixings"] = dict(
                    zip(self.markets, np.moveaxis(inputs["fixings"][:, fixed], 2, 0), strict=True)
                )
            market = self.observed(timeline, step, paths, earlier, **arrays)
            earlier = Ends.of(market)
            yield market

    def pilot(
        self, timeline: Timeline, calibration: Calibration, needs: set[Need], paths: int, shifted: bool
    ) -> Pilot:
        if not self._first_paths:
            return super().pilot(timeline, calibration, needs, paths, shifted)
        states = self.states(timeline, range(len(self._first_paths["spot"])), (), self._first_paths)
        shared = (each for each in states if timeline.is_shared[each.index])
        return self._recorded_pilot(shared, timeline, calibration, needs, shifted)
