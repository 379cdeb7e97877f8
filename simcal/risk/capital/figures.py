"""Defines the figures of a portfolio that asks for capital."""

# ruff: noqa: RUF009

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from simcal.risk.exposure.figures import _PROFILE, Exposure, _output


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ExposureWithCapital(Exposure):
    """Adds the means over paths of regulatory figures, and KVA. Without a cost of capital, KVA is NaN."""

    replacement_cost: np.ndarray = _output(_PROFILE, False, "SA-CCR replacement cost")
    add_on: np.ndarray = _output(_PROFILE, False, "SA-CCR add-on, before its multiplier")
    ead: np.ndarray = _output(_PROFILE, False, "SA-CCR exposure at default")
    ba_cva: np.ndarray = _output(_PROFILE, False, "BA-CVA of the netting set alone")
    capital: np.ndarray = _output(
        _PROFILE, False, "capital for default and CVA risk of the netting set alone"
    )
    total_ba_cva: np.ndarray = _output("time", False, "BA-CVA of the book")
    total_capital: np.ndarray = _output("time", False, "capital for default and CVA risk of the book")
    kva: np.ndarray = _output("netting_set", True, "capital valuation adjustment of the netting set alone")
    total_kva: float = _output("", True, "KVA of the book")

    def __repr__(self) -> str:
        line = f"  On day 0: EAD {self.ead[:, 0].sum():.6g}, BA-CVA {self.total_ba_cva[0]:.6g}"
        kva = f". KVA {self.total_kva:.6g} +- {self.errors['total_kva']:.2g}" * bool(
            np.isfinite(self.total_kva)
        )
        return f"{super().__repr__()}\n{line}{kva}"
