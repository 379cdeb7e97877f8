"""What each column of a quote table holds: by the user's mapping, a vendor's titles, or the usual ones."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from simcal.errors import InputError
from simcal.formats.cells import key, letters
from simcal.formats.column import Column, stacked
from simcal.formats.table import Table

# The titles that each column may have. Of several in one file, the first here wins.
TITLES = {
    "date": "date quote_date as_of as_of_date valuation_date valo_date pricing_date data_date "
    "trade_date dt_trade quote_datetime",
    "time": "quote_unixtime quote_readtime quote_time quote_time_hours snapshot_time snapshot timestamp time",
    "underlying": "underlying underlying_symbol ticker symbol name pair currency_pair",
    "years": "texp t ttm_years ttm tte tau years time_to_expiry time_to_maturity year_fraction expiry_years",
    "expiry": "expiry_date expiration_date exp_date exdate maturity_date dt_expiry expiry expiration "
    "maturity tenor term",
    "days": "days dte days_to_expiry days_to_expiration days_to_maturity expiry_days ttm_days",
    "strike": "strike strike_price k strike_pct 行权价",
    "moneyness": "moneyness forward_moneyness k/f moneyness_pct",
    "spot_moneyness": "spot_moneyness moneyness_spot k/s strike/spot strike_rel_to_spot",
    "log_moneyness": "log_moneyness log_strike log_moneyness_forward log_m",
    "z": "z standardised_moneyness standardized_moneyness",
    "delta": "delta",
    "spot_delta": "spot_delta delta_spot",
    "forward_delta": "forward_delta delta_forward delta_fwd",
    "type": "option_type call_put put_call cp cp_flag call_or_put type right",
    "contract": "contract_symbol option_symbol",
    "root": "root",
    "exercise": "exercise exercise_style",
    "am_settlement": "am_settlement am_set_flag",
    "vol": "implied_vol implied_volatility impl_volatility iv mid_vol mid_iv vol_mid iv_mid mark_iv "
    "market_iv vol volatility sigma vol_pct iv_pct implied_vol_pct",
    "bid_vol": "bid_vol bid_iv vol_bid iv_bid bid_implied_vol implied_vol_bid",
    "ask_vol": "ask_vol ask_iv vol_ask iv_ask ask_implied_vol implied_vol_ask",
    "price": "price prices mid_price option_price market_price premium mark mark_price settlement "
    "settlement_price last_price last 最新价",
    "bid_price": "bid_price price_bid best_bid best_bid_price p_bid",
    "ask_price": "ask_price price_ask best_offer best_ask best_ask_price p_ask",
    "bid": "bid",
    "ask": "ask offer",
    "mid": "mid",
    "spot": "spot spot_price index_spot underlying_price underlying_last underlying_close s s0",
    "forward": "forward fwd forward_price implied_forward imp_fwd impl_fwd f",
    "rate": "rate r interest_rate risk_free_rate zero_rate domestic_rate rate_pct",
    "dividend": "dividend dividend_yield div_yield div q foreign_rate dividend_pct",
    "discount": "discount discount_factor df",
    "last_trade": "last_trade_date",
}
EXPIRIES = ("years", "expiry", "days")
STRIKES = (
    "strike",
    "moneyness",
    "spot_moneyness",
    "log_moneyness",
    "z",
    "delta",
    "spot_delta",
    "forward_delta",
)
_FAMILIES = (("vol",), ("bid_vol", "ask_vol"), ("price", "mid"), ("bid", "ask", "bid_price", "ask_price"))
VALUES = tuple(name for family in _FAMILIES for name in family)
_USUAL = {letters(t): (name, i) for name, titles in TITLES.items() for i, t in enumerate(titles.split())}
_SIDES = ("call", "put")
NAMES = (*TITLES, *(f"{side}_{name}" for side in _SIDES for name in VALUES))
"""What the user may call a column."""
_USERS, _VENDORS = -200, -100  # ranks, which come before those of the usual titles

Columns = dict[str, Column]


class _Role(NamedTuple):
    """What a column holds. Of two with one name the lower `rank` wins. `side` is "call", "put" or empty."""

    name: str
    rank: int
    side: str = ""


def usual_role(title: str) -> _Role | None:
    """Look up what a title means without a vendor or a user's mapping.

    A remark in brackets may change that.
    """
    if role := _USUAL.get(letters(title)):
        return _Role(*role)
    if not (role := _USUAL.get(key(title))):
        return None
    name, bracket = role[0], letters(title).replace(key(title), "", 1)
    if name in ("strike", "moneyness", "log_moneyness"):
        if re.search("^(ln|log)?[sf]0?k$|(spot|forward|fwd)strike", bracket):
            return None  # upside down
        is_log, on_spot = bracket.startswith(("ln", "log")), re.search("spot|ks0?$", bracket)
        if is_log or name == "log_moneyness":
            return None if on_spot else _Role("log_moneyness", role[1] + 1)
        name = "spot_moneyness" if on_spot else "moneyness" if re.search("forward|fwd|kf", bracket) else name
    elif name == "delta" and bracket not in ("pct", "percent"):
        return None
    elif name in ("bid", "ask", "mid") and re.search("vol|iv", bracket):
        name = f"{name}_vol".removeprefix("mid_")
    elif name in VALUES and re.search("call|put", bracket):
        return None
    return _Role(name, role[1] + 1)


def _sided_role(title: str) -> _Role | None:
    """Read the role and the side from a title such as call_bid, "Put IV" or C_ASK."""
    short = re.fullmatch(r"\W*([cp])e?[_ ](.+)", title, re.IGNORECASE)
    for side in _SIDES:
        rest = re.sub(f"{side}s?", "", letters(title), count=1)
        if short and short[1].lower() == side[0]:
            rest = short[2]
        elif rest == letters(title):
            continue
        if (role := usual_role(rest or "price")) and role.name in VALUES:
            return _Role(_as_price(role.name), role.rank, side)
    return None


def _as_price(name: str) -> str:
    return {"bid": "bid_price", "ask": "ask_price", "mid": "price"}.get(name, name)


def names_in(titles: list[str]) -> set[str]:
    """Return what a row of titles usually means."""
    return {role.name for title in titles if (role := usual_role(title) or _sided_role(title))}


def _role_of(column: Column, vendor: Mapping[str, str]) -> _Role | None:
    """Return the user's meaning, or else the vendor's, whose titles replace the usual ones of their names."""
    if column.name:
        side, _, rest = column.name.partition("_")
        return _Role(_as_price(rest), _USERS, side) if side in _SIDES else _Role(column.name, _USERS)
    for name, titles in vendor.items():
        if letters(column.title) in (known := [letters(each) for each in titles.split()]):
            return _Role(name, _VENDORS + known.index(letters(column.title)))
    role = usual_role(column.title)
    return None if role is None or role.name in vendor else role


def named_columns(table: Table, vendor: Mapping[str, str]) -> Columns:
    """Label the columns by the names in TITLES.

    Calls that stand beside puts are stacked on them, with a type.
    """
    columns = [c if c.title else c.holding(c.cells, _title_above(c)) for c in table.columns]
    roles = {column: _role_of(column, vendor) for column in columns}
    names = [role.name for role in roles.values() if role and not role.side]
    if "type" not in names:
        sided = {
            c: s for c, role in roles.items() if not (role and role.rank < 0) and (s := _sided_role(c.title))
        }
        plain = [role for c, role in roles.items() if role and role.name in VALUES and c not in sided]
        if any(plain.count(role) == 2 for role in plain):
            # Chains repeat their titles, with the calls on the left unless the row above says otherwise.
            upper = next((cell for c in columns for cell in c.above[:1] if _sided_role(cell)), "calls")
            order = _SIDES[::-1] if "put" in upper.lower() and "call" not in upper.lower() else _SIDES
            for title in {letters(column.title) for column in columns}:
                twins = [column for column in columns if letters(column.title) == title]
                for column, side in zip(twins, order * (len(twins) == 2), strict=False):
                    if role := roles[column]:
                        roles[column] = _Role(_as_price(role.name), role.rank, side)
        elif not plain or {role.side for role in sided.values()} == {*_SIDES}:
            roles |= sided
    found = {_decoded(table, column, role): role for column, role in roles.items() if role}
    sides = [side for side in _SIDES if any(role.side == side for role in found.values())]
    if not sides:
        return _best_ranked(found, "")
    parts = [_best_ranked(found, side) | {"type": table.columns[0].holding(side, "type")} for side in sides]
    return {name: stacked([part[name] for part in parts]) for name in parts[0] if name in parts[-1]}


def _decoded(table: Table, column: Column, role: _Role) -> Column:
    """Apply the user's codes and unit. Those of the vol or the price hold for its bid and ask too."""
    plain = re.sub("^(bid|ask)_", "", role.name)
    for name in dict.fromkeys([plain, role.name, column.name]):
        column = table.layout.decoded(name, column)
    return column


def _title_above(column: Column) -> str:
    role = usual_role(above := "".join(column.above[:1]))
    return above if role and role.name in ("forward", "rate", "dividend", "discount") else ""


def _best_ranked(roles: Mapping[Column, _Role], side: str) -> Columns:
    """Choose the best-ranked column of each name, for one `side`: calls, puts or both."""
    columns, best = dict[str, Column](), dict[str, _Role]()
    for column, role in sorted(roles.items(), key=lambda item: (item[1].rank, not item[1].side)):
        if role.side not in ("", side):
            continue
        if best.get(role.name) == role:
            raise InputError(
                f"{column.source} has two columns named {column.title!r}: rename or remove one of them"
            )
        if best.setdefault(role.name, role) is role:
            columns[role.name] = column
    # A column of the user's displaces those that would give the same thing in another way.
    users = {name for name, role in best.items() if role.rank == _USERS}
    displaced = {name for group in (EXPIRIES, STRIKES) if users & {*group} for name in group} - users
    if users & {*VALUES}:
        displaced |= {name for family in _FAMILIES if not users & {*family} for name in family}
    own_vol = {"own_vol": columns["vol"]} if "vol" in columns else {}
    return own_vol | {name: column for name, column in columns.items() if name not in displaced}
