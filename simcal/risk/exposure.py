"""Exposure profiles and valuation adjustments, from merged sums or from a cube of values."""

# ruff: noqa: RUF009

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, floats, increasing
from simcal.risk.sums import Sums, as_float, mean_and_error
from simcal.risk.tally import COUNTS, Tally, Values, pfe_ranks
from simcal.risk.xva import SIDES, asked
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.netting import NettingSet
from simcal.trades.portfolio import Portfolio
from simcal.trades.trades import Trade

if TYPE_CHECKING:
    import xarray as xr

_PROFILE, _BY_TRADE = "netting_set time", "trade time"
_FIRST_YEAR = 1 + 7 / 365  # with room for an anniversary that was moved to a business day


def _output(dims: str, discounted: bool | None, meaning: str) -> Any:
    attrs = {"long_name": meaning} | (
        {} if discounted is None else {"discounted": "yes" if discounted else "no"}
    )
    return field(metadata={"dims": tuple(dims.split()), "attrs": attrs})


@dataclass(frozen=True, eq=False, repr=False)
class Exposure:
    """A portfolio's figures as NumPy arrays. `to_dataset` labels them and says which are discounted.

    `time` starts with day 0. An adjustment whose inputs were not given is NaN.
    """

    time: np.ndarray
    netting_set: tuple[str, ...]
    trade: tuple[str, ...]
    paths: int
    quantile: float
    errors: dict[str, np.ndarray]
    """Monte Carlo standard errors, by the name of the figure."""
    counts: dict[str, int]
    """Nodes that took each fallback."""
    trade_netting_set: tuple[str, ...] = _output("trade", None, "netting set")
    discount: np.ndarray = _output("time", None, "discount factor")
    epe: np.ndarray = _output(_PROFILE, True, "expected positive exposure")
    ene: np.ndarray = _output(_PROFILE, True, "expected negative exposure")
    pfe: np.ndarray = _output(_PROFILE, False, "potential future exposure")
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
    trade_value: np.ndarray = _output(_BY_TRADE, True, "expected value")
    trade_epe: np.ndarray = _output(_BY_TRADE, True, "allocated EPE")
    trade_ene: np.ndarray = _output(_BY_TRADE, True, "allocated ENE")
    trade_cva: np.ndarray = _output("trade", True, "allocated CVA")
    trade_dva: np.ndarray = _output("trade", True, "allocated DVA")
    trade_fva: np.ndarray = _output("trade", True, "allocated FVA")
    drift: np.ndarray = _output(_BY_TRADE, True, "expected value plus paid flows, less the day-0 value")
    day0_gap: np.ndarray = _output("trade", True, "day-0 value under the calibrated model, less the market's")
    outside_strikes: np.ndarray = _output("trade", None, "share of exposure beyond the grid's strikes")
    outside_expiries: np.ndarray = _output(
        "trade", None, "share of exposure below the grid's shortest expiry"
    )
    total_outside_strikes: float = _output("", None, "share of all exposure beyond the grid's strikes")
    total_outside_expiries: float = _output("", None, "share of all exposure below the shortest expiry")

    def to_dataset(self) -> xr.Dataset:
        """Each figure, its standard error as NAME_error, and the counts as NAME_nodes."""
        import xarray as xr

        variables: dict[str, Any] = {f"{name}_nodes": count for name, count in self.counts.items()}
        for each in dataclasses.fields(self):
            if each.metadata:
                dims, attrs = each.metadata["dims"], each.metadata["attrs"]
                variables[each.name] = dims, np.asarray(getattr(self, each.name)), attrs
                if each.name in self.errors:
                    attrs = attrs | {"long_name": f"standard error of {attrs['long_name']}"}
                    variables[f"{each.name}_error"] = dims, self.errors[each.name], attrs
        coords = {name: list(getattr(self, name)) for name in ("time", "netting_set", "trade")}
        return xr.Dataset(variables, coords, {"paths": self.paths, "quantile": self.quantile})

    def __repr__(self) -> str:
        lines = [f"Exposure on {self.paths:,} paths to {self.time[-1]:g} years"]
        for i, name in enumerate(self.netting_set):
            figures = [f"peak EPE {self.epe[i].max():.6g}", f"peak PFE {self.pfe[i].max():.6g}"]
            for kind in ("cva", "dva", "fva"):
                if np.isfinite(value := getattr(self, kind)[i]):
                    figures.append(f"{kind.upper()} {value:.6g} +- {self.errors[kind][i]:.2g}")
            lines.append(f"  {name}: {', '.join(figures)}")
        return "\n".join(lines)


class Day0(NamedTuple):
    """By trade, with the standard errors of inner simulations."""

    value: np.ndarray
    value_error: np.ndarray
    gap: np.ndarray
    """The value under the calibrated model less the market's: the surface's, or else the scenario model's."""
    gap_error: np.ndarray
    outside: np.ndarray
    """As in `Values`, on one path."""


def summarise(portfolio: Portfolio, times: np.ndarray, sums: Sums, day0: Day0 | None = None) -> Exposure:
    """The figures of a whole run from its merged sums."""
    paths, totals = sums.paths, sums.totals
    figures: dict[str, Any] = {}
    errors = {}
    for name in ("epe", "ene", *SIDES, "fva"):
        figures[name], errors[name] = mean_and_error(totals[name], paths)
    figures["drift"], errors["drift"] = mean_and_error(totals["gain"], paths)
    unknown = np.full(len(portfolio.trades), np.nan)
    figures["day0_gap"], errors["day0_gap"] = (day0.gap, day0.gap_error) if day0 else (unknown, unknown)
    if day0:
        errors["drift"] = np.hypot(errors["drift"], day0.value_error[:, None] * (times > 0))
    for name, total in (("discount", "discount"), ("collateral", "collateral"), ("trade_value", "value")):
        figures[name] = as_float(totals[total]) / paths
    figures["pfe"], errors["pfe"] = _pfe(sums, portfolio.quantile)
    _basel(portfolio, times, figures, errors)
    for i, terms in enumerate(portfolio.netting_sets):
        wanted = asked(portfolio, terms)
        for name in {*SIDES, "fva"} - {*wanted, *["fva"] * ("fca" in wanted)}:
            figures[name][i] = errors[name][i] = np.nan
    shares: dict[str, Any] = {
        name: _allocated(portfolio, as_float(totals[f"trade_{name}"]) / paths, figures[name])
        for name in ("epe", "ene", *SIDES)
    }
    shares["fva"] = shares.pop("fca") - shares.pop("fba")
    size, *outside = as_float(totals["sizes"])
    for name, part in zip(("outside_strikes", "outside_expiries"), outside, strict=True):
        figures[name], figures[f"total_{name}"] = (
            part / np.where(size, size, 1),
            part.sum() / (size.sum() or 1),
        )
    return Exposure(
        times,
        tuple(each.id for each in portfolio.netting_sets),
        tuple(each.id for each in portfolio.trades),
        paths,
        portfolio.quantile,
        errors,
        dict(zip(COUNTS, totals["counts"].tolist(), strict=True)),
        tuple(each.netting_set for each in portfolio.trades),
        **figures,
        **{f"trade_{name}": share for name, share in shares.items()},
    )


def _pfe(sums: Sums, quantile: float) -> tuple[np.ndarray, np.ndarray]:
    places = np.array(pfe_ranks(sums.paths, quantile)) - (sums.paths - sums.tails.shape[-1])
    if places[0] < 0:
        raise InputError(f"these blocks hold {sums.paths:,} paths, more than the run that they were made for")
    low, pfe, high = np.moveaxis(np.maximum(np.partition(sums.tails, places)[..., places], 0), -1, 0)
    return pfe + 0.0, 0.5 * (high - low)


def _basel(portfolio: Portfolio, times: np.ndarray, figures: dict[str, Any], errors: dict[str, Any]) -> None:
    ee = figures["epe"] / figures["discount"]
    peaks = np.maximum.accumulate(np.arange(len(times)) * (ee == np.maximum.accumulate(ee, axis=1)), axis=1)
    horizons = np.maximum(np.minimum(portfolio.maturities, _FIRST_YEAR), times[1])
    weights = np.diff(times, prepend=0) * (times <= horizons[:, None] + SAME_TIME)
    weights /= weights.sum(axis=1, keepdims=True)
    # An average of errors is an upper bound: it is reached when the dates move together.
    for table in (figures, errors):
        table["basel_ee"] = table["epe"] / figures["discount"]
        table["basel_eee"] = np.take_along_axis(table["basel_ee"], peaks, axis=1)
        table["basel_epe"], table["basel_eepe"] = (
            (table[n] * weights).sum(1) for n in ("basel_ee", "basel_eee")
        )


def _allocated(portfolio: Portfolio, shares: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """The independent amount and skipped calls belong to no trade, so they follow the shares' sizes."""
    for members, total in zip(portfolio.members, totals, strict=True):
        sizes = abs(shares[members])
        sizes += ~sizes.any(axis=0)
        shares[members] += (total - shares[members].sum(axis=0)) * sizes / sizes.sum(axis=0)
    return shares


def exposure_from_cube(
    values: ArrayLike,
    times: ArrayLike,
    trades: Mapping[str, str],
    netting_sets: Sequence[NettingSet] = (),
    *,
    discount: ArrayLike | None = None,
    **settings: Any,
) -> Exposure:
    """Exposure from `values` (trade, time, path). `times` starts at 0, and `trades` maps id to netting set.

    `discount` is (time,) or (time, path). Pass 1 for values that are already discounted, as ORE's are; PFE
    then is too. `settings` are the keywords of `Portfolio`. With a margin period, the output dates are those
    whose close-out date is in the cube as well. A cube knows no cash flows, so they count as paid.

    >>> exposure_from_cube([[[1, 1], [4, -2]]], [0, 1], {"swap": "bank"}).epe
    array([[1., 2.]])
    """
    times, cube = increasing("times", times, 0), floats("values", values)
    if times[0] != 0 or len(times) < 2:
        raise InputError("a cube's times must start at 0 and have a later date")
    if cube.ndim != 3 or cube.shape[:2] != (len(trades), len(times)) or not cube.shape[2]:
        raise InputError(
            f"values must be shaped ({len(trades)} trades, {len(times)} times, path), not {cube.shape}"
        )
    held = [Trade(id, expiry=times[-1] + 1, netting_set=name) for id, name in trades.items()]
    portfolio = Portfolio(held, netting_sets, **settings)
    if discount is None and any(asked(portfolio, terms) for terms in portfolio.netting_sets):
        raise InputError("XVA needs `discount`: the discount factors, or 1 if the values are discounted")
    factors = floats("discount", 1.0 if discount is None else discount)
    if factors.shape not in ((), cube.shape[1:2], cube.shape[1:]) or not np.all(factors > 0):
        raise InputError(f"discount must be positive and shaped {cube.shape[1:2]} or {cube.shape[1:]}")
    close_outs = portfolio.close_outs(times)
    found = times[np.searchsorted(times, close_outs - SAME_TIME).clip(max=len(times) - 1)]
    outputs = times[(abs(found - close_outs) <= SAME_TIME).all(axis=0)]
    if len(outputs) < 2 or outputs[0] != 0:
        raise InputError(
            "the cube lacks the close-out dates, one margin period after day 0 and each output date"
        )
    tally = Tally(portfolio, outputs, cube.shape[2], cube.shape[2])
    for i, time in enumerate(times.tolist()):
        tally.add(Values(time, factors[i] if factors.ndim else factors, cube[:, i]))
    return summarise(portfolio, outputs, tally.sums())
