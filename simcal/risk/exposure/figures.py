"""Defines the figures of a portfolio: exposure profiles and valuation adjustments."""

# ruff: noqa: RUF009

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from simcal.risk.exposure.tally import ADJUSTMENTS, COUNTS
from simcal.risk.measure import Figure
from simcal.trades.portfolio import Portfolio

if TYPE_CHECKING:
    import xarray as xr

_PROFILE, _BY_TRADE = "netting_set time", "trade time"
_WITH_ERRORS = (
    *("epe", "ene", "pfe", "peak_pfe", "basel_ee", "basel_eee", "basel_epe", "basel_eepe", "initial_margin"),
    *(*ADJUSTMENTS, "total_cva", "total_dva", "total_fva", "drift", "day0_gap"),
)


def _output(dims: str, discounted: bool | None, meaning: str) -> Any:
    attrs = {"long_name": meaning} | (
        {} if discounted is None else {"discounted": "yes" if discounted else "no"}
    )
    return field(metadata={"dims": tuple(dims.split()), "attrs": attrs})


@dataclass(frozen=True, eq=False, repr=False)
class Exposure:
    """Holds a portfolio's figures as NumPy arrays. `to_dataset` labels them and says which are discounted.

    `time` starts with day 0. An adjustment whose inputs were not given is NaN.
    """

    time: np.ndarray
    netting_set: tuple[str, ...]
    trade: tuple[str, ...]
    paths: int
    quantile: float
    errors: dict[str, np.ndarray]
    """Standard errors, by the name of the figure."""
    counts: dict[str, int]
    """Nodes that took each fallback."""
    trade_netting_set: tuple[str, ...] = _output("trade", None, "netting set")
    discount: np.ndarray = _output("time", None, "discount factor")
    epe: np.ndarray = _output(_PROFILE, True, "expected positive exposure")
    ene: np.ndarray = _output(_PROFILE, True, "expected negative exposure")
    pfe: np.ndarray = _output(_PROFILE, False, "potential future exposure")
    peak_pfe: np.ndarray = _output("netting_set", False, "highest potential future exposure at any time")
    collateral: np.ndarray = _output(_PROFILE, True, "expected collateral held")
    basel_ee: np.ndarray = _output(_PROFILE, False, "Basel expected exposure")
    basel_eee: np.ndarray = _output(_PROFILE, False, "Basel effective expected exposure")
    basel_epe: np.ndarray = _output("netting_set", False, "Basel expected positive exposure")
    basel_eepe: np.ndarray = _output("netting_set", False, "Basel effective expected positive exposure")
    cva: np.ndarray = _output("netting_set", True, "credit valuation adjustment")
    dva: np.ndarray = _output("netting_set", True, "debit valuation adjustment")
    fca: np.ndarray = _output("netting_set", True, "funding cost adjustment")
    fba: np.ndarray = _output("netting_set", True, "funding benefit adjustment")
    fva: np.ndarray = _output("netting_set", True, "funding cost less benefit")
    initial_margin: np.ndarray = _output(_PROFILE, False, "expected initial margin received")
    mva: np.ndarray = _output("netting_set", True, "funding cost of the initial margin posted")
    total_cva: float = _output("", True, "CVA of all netting sets")
    total_dva: float = _output("", True, "DVA of all netting sets")
    total_fva: float = _output("", True, "FVA of all netting sets")
    trade_value: np.ndarray = _output(_BY_TRADE, True, "expected value")
    trade_epe: np.ndarray = _output(_BY_TRADE, True, "allocated EPE")
    trade_ene: np.ndarray = _output(_BY_TRADE, True, "allocated ENE")
    trade_cva: np.ndarray = _output("trade", True, "allocated CVA")
    trade_dva: np.ndarray = _output("trade", True, "allocated DVA")
    trade_fva: np.ndarray = _output("trade", True, "allocated FVA")
    drift: np.ndarray = _output(_BY_TRADE, True, "expected value plus paid flows, less the day-0 value")
    day0_gap: np.ndarray = _output("trade", True, "day-0 value under the calibrated model, less the market's")
    mark_gap: np.ndarray = _output("trade", True, "the front office's mark, less the day-0 value without it")
    outside_strikes: np.ndarray = _output("trade", None, "share of exposure beyond the grid's strikes")
    outside_expiries: np.ndarray = _output(
        "trade", None, "share of exposure below the grid's shortest expiry"
    )
    total_outside_strikes: float = _output("", None, "share of all exposure beyond the grid's strikes")
    total_outside_expiries: float = _output("", None, "share of all exposure below the shortest expiry")
    measures: dict[str, Figure] = field(default_factory=dict)
    """The figures of the user's own measures by name, each with `dims`, `mean` and `error`."""

    @classmethod
    def blank(cls, portfolio: Portfolio, times: np.ndarray) -> Exposure:
        """Return zeros with the labels and shapes of a run's figures."""
        sets, trades = (
            tuple(each.id for each in items) for items in (portfolio.netting_sets, portfolio.trades)
        )
        sizes = {"time": len(times), "netting_set": len(sets), "trade": len(trades)}
        figures: dict[str, Any] = {
            each.name: np.zeros([sizes[dim] for dim in each.metadata["dims"]])
            for each in dataclasses.fields(cls)
            if each.metadata
        }
        figures["trade_netting_set"] = tuple(each.netting_set for each in portfolio.trades)
        errors = {name: figures[name] for name in _WITH_ERRORS}
        return cls(times, sets, trades, 0, portfolio.quantile, errors, dict.fromkeys(COUNTS, 0), **figures)

    def to_dataset(self, measures: bool = True) -> xr.Dataset:
        """Return each figure, its standard error as NAME_error, and the counts as NAME_nodes."""
        import xarray as xr

        variables: dict[str, Any] = {f"{name}_nodes": count for name, count in self.counts.items()}
        for each in dataclasses.fields(self):
            if each.metadata:
                dims, attrs = each.metadata["dims"], each.metadata["attrs"]
                variables[each.name] = dims, np.asarray(getattr(self, each.name)), attrs
                if each.name in self.errors:
                    attrs = attrs | {"long_name": f"standard error of {attrs['long_name']}"}
                    variables[f"{each.name}_error"] = dims, self.errors[each.name], attrs
        for name, (dims, mean, error) in self.measures.items() if measures else ():
            variables[name], variables[f"{name}_error"] = (("time", *dims), mean), (("time", *dims), error)
        coords = {name: list(getattr(self, name)) for name in ("time", "netting_set", "trade")}
        return xr.Dataset(variables, coords, {"paths": self.paths, "quantile": self.quantile})

    def __repr__(self) -> str:
        lines = [f"Exposure on {self.paths:,} paths to {self.time[-1]:g} years"]
        for i, name in enumerate(self.netting_set):
            figures = [f"peak EPE {self.epe[i].max():.6g}", f"peak PFE {self.peak_pfe[i]:.6g}"]
            for kind in ("cva", "dva", "fva", "mva"):
                if np.isfinite(value := getattr(self, kind)[i]):
                    figures.append(f"{kind.upper()} {value:.6g} +- {self.errors[kind][i]:.2g}")
            lines.append(f"  {name}: {', '.join(figures)}")
        return "\n".join(lines)
