"""The files of the Open Source Risk Engine (ORE)."""

import importlib
from typing import Any

# Names load on first use, so that reading a portfolio does not import the engine.
_HOMES = {
    "read_ore_portfolio": "portfolio",
    "read_ore_trades": "portfolio",
    "read_ore_netting_sets": "netting",
    "read_ore_scenarios": "scenarios",
    "write_ore_scenarios": "scenarios",
    "write_reports": "reports",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
