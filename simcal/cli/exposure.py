"""simcal exposure"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from simcal.cli.options import Json

Pair = tuple[float, float] | None


def exposure(
    cube: Annotated[Path, typer.Argument(help="ORE's rawcube, netcube or own cube.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the reports.")],
    quantile: Annotated[float, Option(help="Of PFE.")] = 0.95,
    rate: Annotated[float | None, Option(help="The discount rate, for FVA and the Basel figures.")] = None,
    counterparty: Annotated[Pair, Option(metavar="HAZARD RECOVERY", help="For CVA.")] = None,
    own_credit: Annotated[Pair, Option(metavar="HAZARD RECOVERY", help="For DVA.")] = None,
    funding: Annotated[Pair, Option(metavar="BORROWING LENDING", help="Spreads, for FVA.")] = None,
    threshold: Annotated[float | None, Option(help="Of a two-way margin agreement, for a rawcube.")] = None,
    scenario_data: Annotated[Path | None, Option(help="ORE's scenario data, for --threshold.")] = None,
    portfolio: Annotated[Path | None, Option(help="ORE's portfolio XML, for its cube.csv.gz.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace reports that are there.")] = False,
    as_json: Json = False,
) -> None:
    """Write ORE's exposure and xva reports from a cube of values. Rates and spreads are in decimals."""
    from simcal.cli import summary, terminal
    from simcal.formats.ore.reports import write_reports
    from simcal.trades.netting import Collateral, Credit, Funding

    theirs, ours = (
        Credit(hazard=each[0], recovery=each[1]) if each else None for each in (counterparty, own_credit)
    )
    spreads = Funding(borrowing=funding[0], lending=funding[1]) if funding else None
    if funding and rate is None:
        terminal.note("FCA and FBA are left out: ORE's formula needs the discount rate, --rate.")
    with terminal.telling_of_compilation():
        result = write_reports(
            cube,
            out,
            quantile=quantile,
            rate=rate,
            counterparty=theirs,
            own_credit=ours,
            funding=spreads,
            collateral=None if threshold is None else Collateral(threshold=threshold),
            scenario_data=scenario_data,
            portfolio=portfolio,
            overwrite=overwrite,
        )
    if as_json:
        terminal.print_json(summary.xva_as_dict(result.to_dataset()))
    else:
        summary.print_xva(result.to_dataset(), None, "as in ORE, every figure is discounted")
    terminal.note(f"\nWrote the reports to {out}")
