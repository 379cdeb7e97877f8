"""The forms of a correlation in a scenario file."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from simcal.formats.correlations import read_correlation, read_loadings
from simcal.formats.faults import at
from simcal.formats.scenario.values import file_and_options, numbers, showing_options
from simcal.scenarios.correlation_forms import Correlation, FactorCorrelation


def correlation_of(key: str, given: Any, names: Sequence[str], folder: Path) -> Correlation:
    """Read a number, a matrix, a table's file, pairs by name, or `loadings` by name or in a file."""
    with at(key):
        if isinstance(given, dict) and len(given) == 1 and _has_key(given, "loadings", names):
            (loadings,) = given.values()
            if not _is_file(loadings, names):
                return FactorCorrelation(_by_name(loadings))
            path, options = file_and_options(loadings, folder)
            with showing_options(loadings):
                return read_loadings(path, names, **options)
        if not _is_file(given, names):
            return _by_name(given)
        path, options = file_and_options(given, folder)
        with showing_options(given):
            return read_correlation(path, names, **options)


def _has_key(table: dict[str, Any], key: str, names: Sequence[str]) -> bool:
    return any(each.strip().lower() == key for each in table if each not in names)


def _is_file(given: Any, names: Sequence[str]) -> bool:
    if isinstance(given, dict):
        return _has_key(given, "file", names)
    return isinstance(given, str) and bool(re.search(r"[^\W\d_eE]", given))  # a number has no such letter


def _by_name(given: Any) -> Any:
    return (
        {name: _by_name(each) for name, each in given.items()} if isinstance(given, dict) else numbers(given)
    )
