"""What a calibrator is, with the names that go with it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from simcal.calibration.recalibration import FIT_OPTIONS, STATUS_ATTRS, Fit, Recalibration, Status, family_of
from simcal.market.grid import Grid
from simcal.models.base import Model

if TYPE_CHECKING:
    import xarray as xr

__all__ = ["FIT_OPTIONS", "STATUS_ATTRS", "Calibrator", "Fit", "Recalibration", "Status", "family_of"]


@runtime_checkable
class Calibrator(Protocol):
    """Any object with a `model` class and a `fit` method. Subclass this to inherit `calibrate`.

    An optional attribute `curve = "piecewise"` asks for one forward variance per expiry.
    """

    model: type[Model]

    def fit(self, vols: np.ndarray, grid: Grid, start: np.ndarray | None = None) -> Fit:
        """Fit surfaces shaped (surface, expiry, strike), in which NaN is a missing quote.

        `start` (surface, parameter) is each path's latest fit. A result must depend only on its own row.
        """
        raise NotImplementedError

    def calibrate(self, vols: Any) -> xr.Dataset:
        """Fit a DataArray (..., expiry, z or moneyness), lazily if it is lazy, or `Quotes`."""
        from simcal.calibration.labelled import calibrate  # xarray is slow to import

        return calibrate(self, vols)
