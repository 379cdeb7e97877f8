"""Each date's market from a host's scenarios that are all known ahead, as in a Dataset."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from simcal.state.fits import Calibration
from simcal.state.host_source import HostSource
from simcal.state.market import MarketState, Timeline
from simcal.state.pilot import Need, Pilot
from simcal.state.source import Arrays

RECORDED_TOLERANCE = 1e-5  # years: five minutes, and more than float32 rounds a date by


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
        self._times, self._currency_labels, self._first_paths = times, currency_labels, first_paths

    def has_times(self, times: np.ndarray) -> np.ndarray:
        after = self._times.searchsorted(times - RECORDED_TOLERANCE).clip(max=len(self._times) - 1)
        return abs(self._times[after] - times) <= RECORDED_TOLERANCE

    def default_times(self, usual: np.ndarray, margin_periods: Collection[float]) -> np.ndarray:
        """Of the times that have a close-out for each margin period, return those nearest to the usual."""
        times, outputs = self._times, self.outputs
        for period in margin_periods:
            times = times[self.has_times(times + period)]
        wanted = np.setdiff1d(usual, np.union1d(0, outputs))
        usable = np.union1d(outputs, times[abs(times[:, None] - outputs).min(axis=1) > RECORDED_TOLERANCE])
        return np.unique(usable[abs(wanted[:, None] - usable).argmin(axis=1)])

    def states(
        self, timeline: Timeline, paths: range, names: Collection[str], inputs: Arrays
    ) -> Iterator[MarketState]:
        fixed = slice(0, 0)
        for step, time in enumerate(timeline.steps.tolist()):
            fixed = slice(fixed.stop, fixed.stop + len(timeline.fixings_before(time)))
            yield self.observed(timeline, step, paths, **self._arrays(inputs, step, fixed))

    def _arrays(self, inputs: Arrays, step: int, fixed: slice) -> dict[str, Any]:
        """Return the arguments of `HostBlock.step`."""
        now: dict[str, Any] = {name: each[:, step] for name, each in inputs.items() if name != "fixings"}
        if fixed.stop > fixed.start:
            now["fixings"] = inputs["fixings"][:, fixed].swapaxes(1, 2)
        for name, array in now.items():
            if name != "discount" and (name != "bonds" or array.ndim == 3):
                labels = self._currency_labels if name in ("bonds", "accounts") else self.markets
                now[name] = dict(zip(labels, array.swapaxes(0, 1), strict=True))
        return now

    def pilot(
        self, timeline: Timeline, calibration: Calibration, needs: set[Need], paths: int, shifted: bool
    ) -> Pilot:
        if not self._first_paths:
            return super().pilot(timeline, calibration, needs, paths, shifted)
        states = self.states(timeline, range(len(self._first_paths["spot"])), (), self._first_paths)
        shared = (each for each in states if timeline.is_shared[each.index])
        return self._recorded_pilot(shared, timeline, calibration, needs, shifted)
