"""Recalibrate a pricing model at every node of a Monte Carlo risk simulation."""

import importlib
from typing import Any

# Names load on first use, so that the command line and host engines import only what they need.
_HOMES = {
    "InputError": "errors",
    # Market
    "Curve": "market.curves",
    "Market": "market.curves",
    "HullWhite": "market.rates",
    "zero_curve": "market.bootstrap",
    "discount_curve": "market.bootstrap",
    "swap_curve": "market.bootstrap",
    "hazard_curve": "market.bootstrap",
    "schedule": "market.calendars",
    "year_fraction": "market.calendars",
    "Grid": "market.grid",
    "Quotes": "market.quotes",
    "VolSurface": "market.surface",
    # Models and scenarios
    "black_price": "kernels.black",
    "implied_vol": "kernels.black",
    "Model": "models.base",
    "parameter": "models.parameters",
    "find_model": "models.catalogue",
    "Heston": "models.heston.model",
    "RoughBergomi": "models.bergomi.model",
    "Bergomi": "models.bergomi.model",
    "Bates": "models.bates.model",
    "RoughHeston": "models.rough_heston.model",
    "LocalVol": "models.local_vol.model",
    "Scenario": "scenarios.scenario",
    # Calibration
    "Calibrator": "calibration.protocol",
    "Fit": "calibration.protocol",
    "Recalibration": "calibration.protocol",
    "Status": "calibration.protocol",
    "DirectNet": "calibration.direct",
    "Solver": "calibration.solver",
    "Frozen": "calibration.plugins",
    "LeastSquares": "calibration.plugins",
    "KerasCalibrator": "calibration.plugins",
    "find_calibrator": "calibration.plugins",
    "measure_fit": "calibration.repricing",
    "check_calibrator": "calibration.conformance",
    "check_model": "calibration.conformance",
    "calibrate": "calibration.labelled",
    "fitted_model": "calibration.labelled",
    "backtest": "calibration.monitor",
    "train": "calibration.train",
    "Network": "nets.network",
    "load_net": "nets.storage",
    "save_net": "nets.storage",
    # Portfolios
    "Forward": "trades.vanillas",
    "European": "trades.vanillas",
    "Digital": "trades.vanillas",
    "VarianceSwap": "trades.vanillas",
    "Pricer": "trades.vanillas",
    "American": "trades.exotics",
    "Bermudan": "trades.exotics",
    "ForwardStart": "trades.exotics",
    "Cliquet": "trades.exotics",
    "Asian": "trades.exotics",
    "Payoff": "trades.exotics",
    "Barrier": "trades.barriers",
    "Touch": "trades.barriers",
    "Autocallable": "trades.notes",
    "ReverseConvertible": "trades.notes",
    "Accumulator": "trades.notes",
    "Tarf": "trades.notes",
    "Contract": "trades.trades",
    "Script": "trades.script",
    "roll": "trades.roll",
    "Leg": "trades.swaps",
    "Swap": "trades.swaps",
    "CrossCurrencySwap": "trades.swaps",
    "TotalReturnSwap": "trades.swaps",
    "NettingSet": "trades.netting",
    "Collateral": "trades.netting",
    "VarMargin": "trades.netting",
    "Credit": "trades.netting",
    "Funding": "trades.netting",
    "Portfolio": "trades.portfolio",
    "Pricing": "trades.portfolio",
    "Simm": "risk.simm",
    "Exposure": "risk.exposure",
    "exposure_from_cube": "risk.cube",
    "Valuation": "simulation.valuation",
    "Host": "simulation.host",
    "what_if": "simulation.what_if",
    "cva_sensitivities": "simulation.sensitivities",
    # Runs
    "simulate": "simulation.run",
    "evaluate": "simulation.hosted",
    "read_scenario": "formats.scenario",
    "open_run": "simulation.store",
    "exposure_of": "simulation.results",
    "Stress": "simulation.stress",
    "stress": "simulation.stress",
    "value_at_risk": "simulation.value_at_risk",
    "explain": "simulation.explain",
    "compare": "simulation.comparison",
    # Files
    "read_quotes": "formats.quotes",
    "read_fixings": "formats.fixings",
    "read_portfolio": "formats.portfolio",
    "write_day0_crif": "formats.crif",
    "check_arbitrage": "market.arbitrage",
    # Plots
    "write_report": "report.html",
    "plot_atm_vol": "report.plots",
    "plot_backtest": "report.plots",
    "plot_cost": "report.plots",
    "plot_day0_fit": "report.plots",
    "plot_exposure": "report.plots",
    "plot_fan": "report.plots",
    "plot_fit_error": "report.plots",
    "plot_param": "report.plots",
    "plot_quote_fit": "report.plots",
    "plot_smiles": "report.plots",
    "plot_spot": "report.plots",
    "plot_status": "report.plots",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'simcal' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"simcal.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
