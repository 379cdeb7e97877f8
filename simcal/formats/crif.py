"""ISDA's common risk interchange format (CRIF), for the risk types that `Simm` knows."""

from collections.abc import Iterable, Mapping

import pandas as pd

from simcal.errors import InputError
from simcal.formats.table import PathLike, write_csv
from simcal.risk.simm import Sensitivity, Simm
from simcal.simulation.valuation import Valuation

_TITLES = ("ProductClass", "RiskType", "Qualifier", "Bucket", "Label1", "Label2", "Amount")


def write_crif(sensitivities: Mapping[str, Iterable[Sensitivity]], simm: Simm, path: PathLike) -> None:
    """Write one date's sensitivities, given by netting set in the currency of `simm`."""
    rows = [(name, name, *row) for name, rows in sensitivities.items() for row in rows]
    table = pd.DataFrame(rows, columns=["TradeID", "PortfolioID", *_TITLES]).astype({"Amount": float})
    table = table.assign(AmountCurrency=simm.currency, AmountUSD=table["Amount"] / simm.usd, IMModel="SIMM")
    try:
        write_csv(table, path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error}") from None


def write_day0_crif(valuation: Valuation, path: PathLike) -> dict[str, tuple[float, float]]:
    """Write the day-0 sensitivities of the netting sets under SIMM. Returns each one's margin, both ways."""
    sets = valuation.portfolio.netting_sets
    if not (simms := [each.initial_margin for each in sets if isinstance(each.initial_margin, Simm)]):
        raise InputError("a CRIF file needs a netting set whose initial_margin is a Simm, with its buckets")
    if len(units := {(each.currency, each.usd) for each in simms}) > 1:
        raise InputError(f"a book has one currency, but its Simms have `currency` and `usd` {sorted(units)}")
    found = valuation.block(1).simm_rows()
    rows = {i: [row._replace(amount=row.amount.item()) for row in found[i]] for i in found}
    write_crif({sets[i].id: rows[i] for i in rows}, simms[0], path)
    return {sets[i].id: sets[i].initial_margin.margin(rows[i]) for i in rows}
