"""Writes a result as plain tables, in CSV or Parquet files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
import xarray as xr

from simcal.files import whole_files
from simcal.formats.table import write_csv


def tables_of(result: xr.Dataset) -> dict[str, pd.DataFrame]:
    """Return a table for each set of dimensions, named such as "by_netting_set_time", or else "totals"."""
    alike = defaultdict(list)
    for name, variable in result.data_vars.items():
        alike[variable.dims].append(name)
    tables = {}
    for dims, names in alike.items():
        if dims:
            tables["_".join(["by", *map(str, dims)])] = result[names].to_dataframe(dims).reset_index()
        else:
            tables["totals"] = pd.DataFrame([{name: result[name].item() for name in names}])
    return tables


def write_tables(tables: Mapping[Path, pd.DataFrame]) -> None:
    """Write all the tables or none, each in the format of its file's suffix."""
    with whole_files() as draft_of:
        for path, table in tables.items():
            if path.suffix.lower() == ".parquet":
                table.to_parquet(draft_of(path), index=False)
            else:
                write_csv(table, draft_of(path))
