"""Exposure and the value adjustments as a measure, with the margin and wrong-way risk that they rest on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from simcal.pricing.date import Date
from simcal.pricing.regression.batches import Wants
from simcal.pricing.setup import Setup
from simcal.risk.exposure.netting import Netting
from simcal.risk.exposure.tally import Tally, Values
from simcal.risk.exposure.wrong_way import WrongWay, WrongWayBlock
from simcal.risk.margin.initial_margin import InitialMargin
from simcal.risk.measure import Measure, Recorder
from simcal.risk.sums import Sums
from simcal.scenarios.timeline import SAME_TIME


@dataclass(frozen=True, eq=False, repr=False)
class ExposureMeasure(Measure):
    netting: Netting
    wrong_way: WrongWay
    margin: InitialMargin
    by_path: tuple[str, ...] = ()
    """The adjustments to keep for each path too, as the array "adjustments" (name, netting set, path)."""
    with_sums: bool = True
    """If not, the work for the profiles and the allocation to trades is skipped."""

    def wants(self, setup: Setup) -> Wants:
        return self.margin.wants(setup)

    def start(self, setup: Setup, paths: range, run_paths: int | None) -> ExposureRecorder:
        return ExposureRecorder(self, setup, paths, run_paths)


class ExposureRecorder(Recorder):
    latest: Values
    """What it took in on the latest date."""

    def __init__(self, measure: ExposureMeasure, setup: Setup, paths: range, run_paths: int | None) -> None:
        self._measure, self._setup, self._paths = measure, setup, paths
        self._tally = Tally(measure.netting, paths, run_paths, by_path_only=not measure.with_sums)
        self._wrong_way, self._has_begun = WrongWayBlock(measure.wrong_way, paths), False

    def add(self, date: Date) -> None:
        if self._has_begun and date.time <= SAME_TIME:
            return
        self._has_begun, margin, market = True, self._measure.margin, date.models.observed
        sheet = date.sheet_on(self._paths) if date.time <= SAME_TIME else date.sheet
        weights, jumps = self._wrong_way.step(date)
        is_due = margin.positions and self._measure.netting.needs_initial_margin[market.index]
        self.latest = Values(
            date.time,
            market.discount,
            sheet.values,
            date.flows,
            outside=sheet.outside,
            counts=dict(market.counts) if date.time > SAME_TIME else {},
            initial_margin=self._on_all_paths(margin.exchanged(date) if is_due else None),
            default_weight=weights,
            jumps=jumps,
            collateral_fx=self._on_all_paths(self._setup.book.denominations.collateral_fx(market)),
            alive=sheet.alive,
        )
        self._tally.add(self.latest)

    def _on_all_paths(self, array: np.ndarray | None) -> np.ndarray | None:
        """Repeat an array of day 0, which has one path, for each of the block's."""
        is_short = array is not None and array.shape[-1] < len(self._paths)
        return np.repeat(np.asarray(array), len(self._paths), axis=-1) if is_short else array

    def sums(self) -> Sums | None:
        return self._tally.sums() if self._measure.with_sums else None

    def arrays(self) -> dict[str, np.ndarray]:
        names = self._measure.by_path
        return {"adjustments": np.array([self._tally.by_path(name) for name in names])} if names else {}
