"""Results of other commands that a report can include: comparisons, stresses, sensitivities and so on."""

from __future__ import annotations

import itertools
import json
import os
from typing import Any, TypeAlias

import pandas as pd
import xarray as xr

from simcal.errors import InputError
from simcal.files import user_path
from simcal.report.findings import comparison_tables
from simcal.report.numbers import with_error
from simcal.report.what_if import what_if_tables

Tables = list[tuple[str, dict[str, list[str]]]]
Study: TypeAlias = xr.Dataset | pd.DataFrame | str | os.PathLike[str]
_MAX_TABLES, _MAX_ROWS = 12, 2000
_CAPITALS = {"cva", "dva", "fva", "mva", "pfe", "var", "es"}


def loaded(study: Study) -> xr.Dataset | pd.DataFrame:
    """Return a result as it is, or read it from a command's JSON."""
    if isinstance(study, xr.Dataset | pd.DataFrame):
        return study
    try:
        facts = json.loads(user_path(study).read_bytes())
        left_out = {"set_aside": json.dumps(facts.get("set_aside", []))}
        if "sensitivities" in facts:
            (frame := pd.DataFrame(facts["sensitivities"])).attrs.update(left_out)
            return frame
        table = xr.Dataset.from_dict(facts.get("table", facts))
        # Numbers that are not finite were written as null.
        numbers = {name: each.astype(float) for name, each in table.items() if each.dtype.kind != "U"}
        dates = {"date": table["date"].astype("M8[ns]")} if "date" in table.dims else {}
        return table.assign(numbers).assign_coords(dates).assign_attrs(left_out)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read {study} as the --json output of a simcal command: {error}") from None


def _table(frame: pd.DataFrame, labels: list[str]) -> Tables:
    """Format a table's labels, and then each figure that is known, with its error."""
    caption = f"The first {_MAX_ROWS:,} of {len(frame):,} rows" * (len(frame) > _MAX_ROWS)
    frame = frame.head(_MAX_ROWS)
    columns: dict[str, Any] = {name: frame[name].astype(str).tolist() for name in labels}
    for name in frame.columns.drop(labels):
        if not name.endswith("_error") and frame[name].notna().any():
            pairs = zip(frame[name], frame.get(f"{name}_error", itertools.repeat(0)), strict=False)
            columns[name] = [with_error(*pair) for pair in pairs]

    def title(name: str) -> str:
        return " ".join(word.upper() if word in _CAPITALS else word for word in name.split("_"))

    return [(caption, {title(name): cells for name, cells in columns.items()})]


def _along(table: xr.Dataset, *dims: str) -> Tables:
    own = table[[name for name in table if set(table[name].dims) == set(dims)]]
    return _table(own.to_dataframe(dims).reset_index(), list(dims))


def study_section(found: xr.Dataset | pd.DataFrame) -> tuple[str, str, Tables]:
    """Recognise which command a result is from, and return its section's title, text and tables."""
    if isinstance(found, pd.DataFrame):
        if {"netting_set", "factor"} <= {*found}:
            shown = found.drop(columns=["kind", "name", "tenor"], errors="ignore")
            return "Sensitivities", "Per unit of each factor.", _table(shown, ["netting_set", "factor"])
    elif {"fit_error", "seconds_per_step", "failed"} <= {*found}:
        text = f"On the same {found.paths:,} paths. Errors are against the scenario model's own values."
        if found.sizes.get("netting_set", 0) > _MAX_TABLES:
            text += f" The {_MAX_TABLES} netting sets with the largest errors are shown."
        return "Calibrators compared", text, list(comparison_tables(found, "±", _MAX_TABLES))
    elif "stress" in found.dims:
        return "Stresses", "On the same random numbers.", _along(found, "netting_set", "stress")
    elif "total_var" in found:
        book = pd.DataFrame([{name: each.item() for name, each in found.items() if not each.dims}])
        text = f"The loss over {found.attrs['days']:g} days at {100 * found.attrs['quantile']:g}%."
        return "Value at risk", text, _table(book, []) + _along(found, "netting_set")
    elif "charge" in found:
        return "Pre-deal quote", "On the run's own paths.", list(what_if_tables(found, "±"))
    elif "part" in found.dims:
        unasked = [
            name
            for name in ("dva", "fva", "mva")
            if f"new_{name}" in found and found[f"new_{name}"].isnull().all()
        ]
        found = found.drop_vars([key for key in found if any(name in str(key) for name in unasked)])
        of_cva = (key for key in map(str, found) if key.removeprefix("total_").startswith("change"))
        found = found.rename({key: key.replace("change", "cva_change") for key in of_cva})
        totals = {key: each.sum(min_count=1).item() for key, each in found.items() if "part" not in each.dims}
        of_book = _table(pd.DataFrame([{f"total_{key}": x for key, x in totals.items()}]), [])
        by_set = _along(found, "netting_set") + _along(found, "netting_set", "part")
        return "Why XVA moved", "The parts add up to new less old.", of_book + _along(found, "part") + by_set
    raise InputError(
        "a report includes only the results of compare, stress, risk, whatif, var, explain and backtest"
    )
