"""The files of the Open Source Risk Engine (ORE)."""

from simcal.lazy import lazy_names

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
__getattr__ = lazy_names(__name__, _HOMES)
