"""Trades, netting, collateral, exposure and XVA, in NumPy.

What a user describes:

- `trades` and `exotics` hold the trade dataclasses, and `netting` holds `NettingSet`, `Collateral`, `Credit`
  and `Funding`. `portfolio.Portfolio` joins them, with the PFE quantile and the `Pricing` settings.
  `portfolio.make_trade(type, **fields)` builds a trade from a file's row.

How a run values it:

    valuation = Valuation(portfolio, scenario, calibrator)  # once a run, picklable; fits the regressions
    valuation.scenario  # the one to step: with the trades' fixings, the close-out dates and a covering grid
    valuation.outputs   # the positions of the given scenario's times among its times

    block = valuation.block(paths, run_paths)               # any range of path numbers
    for step in valuation.scenario.steps(paths):            # every date, close-out dates included
        values = block.step(step, fits)                     # fits: {underlying: Fit}, of a Recalibration
    sums = block.sums()                                     # small; blocks merge with +, in any order
    valuation.exposure(sums)                                # an Exposure; .to_dataset() labels it

`valuation.sums(paths, run_paths)` is that loop with its own recalibration, and `valuation.run(count)` a whole
serial run. Without a calibrator, the scenario model itself values the trades. `sensitivities` bumps a
valuation, `host.Host` takes a host engine's scenarios in place of a `Scenario`, and
`exposure.exposure_from_cube` starts from values.

Inside: a `plan.Plan` fixes dates and grid. A `block.Block` follows each trade in a `ledger`, and values it
from a `snapshot` of the market or by a `regression` on `inner` simulations. A `tally.Tally` takes each date's
`Values` through collateral and the integrals of `xva` into exact `sums`.
"""
