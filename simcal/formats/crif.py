"""ISDA's common risk interchange format (CRIF), for the risk types that `Simm` knows."""

from collections.abc import Iterable, Mapping

import pandas as pd

from simcal.errors import InputError
from simcal.formats.table import PathLike, write_csv
from simcal.risk.simm import Sensitivity, Simm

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
