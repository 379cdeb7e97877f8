"""Checks that catch a misread option chain, whatever its layout. None of them can be switched off.

Each looks at a median or a majority, so that a few stale quotes do not trip it. `rows` are those of `Chain`.
"""

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.market.parity import Pairs, european_forwards, slope

UNITS = (
    "Check the units of the strikes, the prices and the spot. To rescale a column, give it as in "
    '--column "strike=TITLE / 1000" (`columns`); "strike=TITLE" reads it as it stands'
)


def check_parity(expiries: list[Pairs]) -> None:
    """Refuse prices whose put-call parity has a slope that is no discount factor.

    That happens when prices and strikes are in different units.
    """
    slopes, times = np.array([(slope(each), each.expiry) for each in expiries]).T
    is_sensible = (slopes > 0.7 * np.exp(-0.3 * np.minimum(times, 10))) & (slopes < 1.3 + 0.02 * times)
    if 2 * is_sensible.sum() < np.isfinite(slopes).sum():
        raise InputError(
            f"call - put falls by {np.nanmedian(slopes):.3g} per unit of strike, which should be a discount "
            f"factor. {UNITS}"
        )


def check_rate_unit(expiries: list[Pairs]) -> None:
    """Refuse rates that were taken as decimals, if European prices show that they are percentages."""
    implied = european_forwards([each._replace(rate=np.nan) for each in expiries])
    stated, found = expiries[-1].rate, -np.log(implied.by_expiry.discount.iloc[-1]) / expiries[-1].expiry
    room = 0.002 + 3 * implied.rate_error
    if implied.has_usable_rate and abs(stated / 100 - found) < room < abs(stated - found) / 2:
        raise InputError(
            f"the file's rate of {stated:.4g} would be {stated:.2%}, but its prices give {found:.2%}: give "
            '`unit` as {"rate": "%"} or {"rate": "decimal"} (--unit rate=%)'
        )


def far_from_spot(rows: pd.DataFrame, spot: float) -> pd.Series:
    """Flag the rows whose forward no rate or yield explains, and raise if they are the majority."""
    reach = 0.1 + 0.4 * np.minimum(rows.expiry, 1) + 0.1 * np.minimum(rows.expiry, 30)
    far = ~(abs(np.log(rows.forward / spot)) <= reach)
    if far.mean() > 0.5:
        row = rows[far].iloc[0]
        raise InputError(
            f"the forward at {row.expiry:.3g} years is {row.forward:g}, far from the spot of {spot:g}. "
            + UNITS
        )
    return far


def check_strikes(rows: pd.DataFrame) -> None:
    moneyness = rows.strike / rows.forward
    if moneyness.min() > 3 or moneyness.max() < 1 / 3 or not 0.1 < moneyness.median() < 10:
        raise InputError(
            f"the strikes run from {rows.strike.min():g} to {rows.strike.max():g} around a forward of "
            f'{rows.forward.median():g}. If they are shares of it, title the column "moneyness". {UNITS}'
        )


def check_bounds(rows: pd.DataFrame, intrinsic: pd.Series) -> None:
    """Refuse prices that miss their bounds by a factor. Stale ones may miss them a little."""
    deep = intrinsic > 0.02 * rows.forward
    if deep.sum() > 1 and (rows.mid < 0.25 * intrinsic)[deep].mean() > 0.5:
        raise InputError(
            "most prices in the money are far below their intrinsic value. If they are vols, title them "
            f"bid_vol and ask_vol, or vol. {UNITS}"
        )
    if (rows.mid > 2 * np.where(rows.side > 0, rows.forward, rows.strike)).mean() > 0.2:
        raise InputError(f"many prices are above what the option could ever pay. {UNITS}")


def check_implied(rows: pd.DataFrame) -> None:
    """Refuse vols that prices in the wrong unit would give. `rows` have `mid` vols, and their `price`s."""
    intrinsic = np.maximum(rows.side * (rows.forward - rows.strike), 0) * rows.discount.fillna(1)
    time_value = rows.price - intrinsic
    share = time_value / time_value.groupby(rows.expiry).transform("max")
    centre = rows.mid[share == 1].groupby(rows.expiry).median()
    if centre.median() > 5:
        raise InputError(f"the prices give vols of {centre.median():.0%} near the money. {UNITS}")
    # Prices that are far too small give a smile like a V, with its tip near a vol of 0.
    shoulders = rows.mid[share.between(0.1, 0.7)].groupby(rows.expiry).mean()
    if (steepness := (shoulders / centre).dropna()).size and steepness.median() > 2:
        raise InputError(
            f"the prices give vols of {centre.median():.1%} at the money and {shoulders.median():.1%} right "
            f"beside it. If they are vols, title them bid_vol and ask_vol, or vol. {UNITS}"
        )
    # Vendors write a tiny vol where they found none.
    compared = rows[(rows.own_vol > 0.005) & (share > 0.1)]
    if len(compared) and not 0.7 < (compared.mid / compared.own_vol).median() < 1 / 0.7:
        raise InputError(
            f"the prices give vols of about {compared.mid.median():.1%}, but the vol column has "
            f"{compared.own_vol.median():.1%}. Check the date and the expiries, and that the column holds "
            f"vols. {UNITS}"
        )
