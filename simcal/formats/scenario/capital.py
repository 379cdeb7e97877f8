"""The [portfolio.capital] table of a scenario file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import simcal
from simcal.errors import InputError
from simcal.formats.faults import at
from simcal.formats.scenario.values import lowered, numbers

if TYPE_CHECKING:
    from simcal.trades.capital import Capital


def read_capital(table: Any, context: Mapping[str, Any]) -> Capital:
    """Build a `Capital`. Its equivalents are read as trades are, with the keywords in `context`."""
    from simcal.formats.trade_rows import trades_from_rows

    terms = lowered(table, simcal.Capital.__dataclass_fields__)
    for name, value in terms.items():
        with at(name):
            if name == "equivalents":
                if not (isinstance(value, dict) and all(map(_is_rows, value.values()))):
                    raise InputError(
                        'must give a list of trades by id, as in note = [{ type = "forward", ... }]'
                    )
                terms[name] = {id: trades_from_rows(rows, **context) for id, rows in value.items()}
            elif isinstance(value, dict):  # the ids of netting sets keep their letter case
                entries = lowered(value) if name == "supervisory" else value
                terms[name] = {key: numbers(each) for key, each in entries.items()}
            elif name != "indices":
                terms[name] = numbers(value)
    return simcal.Capital(**terms)


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)
