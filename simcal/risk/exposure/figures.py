"""Defines the figures of a portfolio: exposure profiles and valuation adjustments."""

# ruff: noqa: RUF009

from __future__ import annotations

import dataclasses
import datetime
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from simcal.market.dates import calendar_dates
from simcal.risk.exposure.netting import Netting
from simcal.risk.exposure.tally import ADJUSTMENTS, COUNTS
from simcal.risk.measure import Figure

if TYPE_CHECKING:
    import xarray as xr

_PROFILE, _BY_TRADE = "netting_set time", "trade time"
_BUCKETS, _FIRMS_BUCKETS = "netting_set bucket", "counterparty bucket"
_WITH_ERRORS = (
    *("epe", "ene", "pfe", "peak_pfe", "basel_ee", "basel_eee", "basel_epe", "basel_eepe", "initial_margin"),
    *(*ADJUSTMENTS, "total_cva", "total_dva", "total_fva", "drift", "day0_gap"),
    *("colva", "total_colva", "bucket_pfe", "bucket_pfe_by_quantile", "counterparty_pfe"),
    *("counterparty_peak_pfe", "counterparty_bucket_pfe", "counterparty_bucket_pfe_by_quantile"),
)


def _output(dims: str, discounted: bool | None, meaning: str) -> Any:
    attrs = {"long_name": meaning} | (
        {} if discounted is None else {"discounted": "yes" if discounted else "no"}
    )
    return field(metadata={"dims": tuple(dims.split()), "attrs": attrs})


def _optional(dims: str, discounted: bool | None, meaning: str, needs: str = "") -> Any:
    """Return a figure that is None unless the portfolio has all of its `dims`, and what it `needs`."""
    return field(default=None, metadata={**_output(dims, discounted, meaning).metadata, "needs": needs})


@dataclass(frozen=True, eq=False, repr=False)
class Exposure:
    """Holds a portfolio's figures as NumPy arrays. `to_dataset` labels them and says which are discounted.

    `time` starts with day 0. An adjustment whose inputs were not given is NaN. ColVA and the figures by
    bucket or counterparty are None unless the portfolio has them.

    Profiles such as `epe` are shaped (netting_set, time), and adjustments such as `cva` (netting_set,).
    Figures that start with `trade_` have `trade` in place of `netting_set`. Amounts are in the base currency,
    and docs/portfolio.md defines each figure.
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
    today: datetime.date | None = None
    labels: dict[str, tuple[str, list[Any]]] = field(default_factory=dict)
    """Further coordinates by name, each with its dimension."""
    colva: np.ndarray = _optional("netting_set", True, "cost of the spread on collateral", "spread")
    total_colva: float = _optional("", True, "ColVA of all netting sets", "spread")
    bucket_pfe: np.ndarray = _optional(_BUCKETS, False, "highest PFE in the bucket")
    bucket_pfe_time: np.ndarray = _optional(_BUCKETS, None, "years to that peak")
    bucket_pfe_date: np.ndarray = _optional(_BUCKETS, None, "date of that peak", "dates")
    bucket_pfe_by_quantile: np.ndarray = _optional(f"{_BUCKETS} pfe_quantile", False, "highest PFE")
    counterparty_pfe: np.ndarray = _optional("counterparty time", False, "PFE of all netting sets below it")
    counterparty_peak_pfe: np.ndarray = _optional("counterparty", False, "its highest PFE at any time")
    counterparty_bucket_pfe: np.ndarray = _optional(_FIRMS_BUCKETS, False, "its highest PFE in the bucket")
    counterparty_bucket_pfe_time: np.ndarray = _optional(_FIRMS_BUCKETS, None, "years to that peak")
    counterparty_bucket_pfe_date: np.ndarray = _optional(_FIRMS_BUCKETS, None, "date of that peak", "dates")
    counterparty_bucket_pfe_by_quantile: np.ndarray = _optional(
        f"{_FIRMS_BUCKETS} pfe_quantile", False, "its highest PFE"
    )
    limit: np.ndarray = _optional(_FIRMS_BUCKETS, False, "limit on PFE", "limits")
    limit_usage: np.ndarray = _optional(_FIRMS_BUCKETS, None, "highest PFE over its limit", "limits")

    @classmethod
    def blank(cls, netting: Netting) -> Exposure:
        """Return zeros with the labels and shapes of a run's figures."""
        portfolio, times, labels = netting.portfolio, netting.times[netting.outputs], _labels(netting)
        sets, trades = (
            tuple(each.id for each in items) for items in (portfolio.netting_sets, portfolio.trades)
        )
        sizes = {"time": len(times), "netting_set": len(sets), "trade": len(trades)}
        sizes |= {dim: len(values) for dim, values in labels.values()}
        has_spread = any(group.spreads.any() for group in netting.groups)
        has = {"": True, "spread": has_spread, "dates": netting.today, "limits": netting.limits is not None}
        figures: dict[str, Any] = {}
        for each in dataclasses.fields(cls):
            dims, needs = each.metadata.get("dims"), each.metadata.get("needs", "")
            if dims is not None and has[needs] and {*dims} <= sizes.keys():
                dtype = "datetime64[ns]" if needs == "dates" else float
                figures[each.name] = np.zeros([sizes[dim] for dim in dims], dtype)
        figures["trade_netting_set"] = tuple(each.netting_set for each in portfolio.trades)
        errors = {name: figures[name] for name in _WITH_ERRORS if name in figures}
        figures |= {"today": netting.today, "labels": labels}
        return cls(times, sets, trades, 0, portfolio.quantile, errors, dict.fromkeys(COUNTS, 0), **figures)

    def to_dataset(self, measures: bool = True) -> xr.Dataset:
        """Return each figure, its standard error as NAME_error, and the counts as NAME_nodes."""
        import xarray as xr

        variables: dict[str, Any] = {f"{name}_nodes": count for name, count in self.counts.items()}
        for each in dataclasses.fields(self):
            if each.metadata and getattr(self, each.name) is not None:
                dims, attrs = each.metadata["dims"], each.metadata["attrs"]
                variables[each.name] = dims, np.asarray(getattr(self, each.name)), attrs
                if each.name in self.errors:
                    attrs = attrs | {"long_name": f"standard error of {attrs['long_name']}"}
                    variables[f"{each.name}_error"] = dims, self.errors[each.name], attrs
        for name, (dims, mean, error) in self.measures.items() if measures else ():
            variables[name], variables[f"{name}_error"] = (("time", *dims), mean), (("time", *dims), error)
        coords: dict[str, Any] = {
            name: list(getattr(self, name)) for name in ("time", "netting_set", "trade")
        }
        coords |= self.labels | (
            {"date": ("time", calendar_dates(self.today, self.time))} if self.today else {}
        )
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


def _labels(netting: Netting) -> dict[str, tuple[str, list[Any]]]:
    """Return the coordinates of those dimensions that the portfolio has."""
    firms = netting.portfolio.counterparties
    labels: dict[str, tuple[str, list[Any]]] = {
        "bucket": ("bucket", netting.buckets.labels),
        "bucket_end": ("bucket", netting.buckets.ends.tolist()),
        "pfe_quantile": ("pfe_quantile", list(netting.portfolio.pfe_quantiles)),
        "counterparty": ("counterparty", [each.name for each in firms]),
        "parent": ("counterparty", [each.parent.name if each.parent else "" for each in firms]),
    }
    return {name: each for name, each in labels.items() if each[1]}
