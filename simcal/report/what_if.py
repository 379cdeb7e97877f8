"""A what-if as tables of text, for the terminal and the report alike."""

from __future__ import annotations

import math
from collections.abc import Iterator

import xarray as xr

from simcal.report.limits import Columns, usage_text
from simcal.report.numbers import amount, title_of, with_error

_TITLES = {"peak_pfe": "peak PFE", "basel_eepe": "EEPE"}
_BP = 1e-4


def what_if_tables(table: xr.Dataset, sign: str) -> Iterator[tuple[str, Columns]]:
    """Yield captions and columns: each netting set's figures, the charges, and the usage of limits."""
    sets = [table.sel(netting_set=name) for name in table["netting_set"].values]
    for own in sets:
        columns = {"": own["case"].values.tolist()}
        for key in (str(key) for key in own if own[key].dims == ("case",) and own[key].notnull().all()):
            *cases, change = own[key].values
            error = float(own.get(f"{key}_change_error", math.nan))
            columns[_TITLES.get(key, title_of(key))] = [*map(amount, cases), with_error(change, error, sign)]
        yield f"Netting set {own['netting_set'].item()}", columns
    if table["charge"].any():
        yield (
            "The charge",
            {
                "netting set": table["netting_set"].values.tolist(),
                "upfront": [with_error(own["charge"], own["charge_error"], sign) for own in sets],
                "or a year": [amount(own["running_charge"]) for own in sets],
                "notional": [amount(own["notional"]) for own in sets],
                "running spread, bp": [amount(own["running_spread"] / _BP, 3) for own in sets],
            },
        )
    if "limit_usage" in table:
        yield f"Limits on PFE {100 * table.attrs['quantile']:g}%", _limits(table, sign)


def _limits(table: xr.Dataset, sign: str) -> Columns:
    names = ["counterparty_bucket_pfe", "counterparty_bucket_pfe_error", "limit", "limit_usage"]
    frames = {
        case: table[names].sel(case=case, drop=True).to_dataframe(["counterparty", "bucket"]).reset_index()
        for case in ("before", "after")
    }
    after = frames["after"]
    columns = {"counterparty": after["counterparty"].tolist(), "up to": after["bucket"].tolist()}
    columns["limit"] = list(map(amount, after["limit"]))
    for case, rows in frames.items():
        pairs = zip(rows[names[0]], rows[names[1]], strict=True)
        columns[f"peak PFE {case}"] = [with_error(*pair, sign) for pair in pairs]
    for case, rows in frames.items():
        # In JSON an infinite usage is null, but the limit of 0 still tells it.
        usages = rows["limit_usage"].mask((rows["limit"] == 0) & (rows[names[0]] > 0), math.inf)
        columns[f"usage {case}"] = [usage_text(each) + ", breach" * (each > 1) for each in usages]
    return columns
