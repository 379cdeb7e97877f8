"""What each column of a quote table holds: by the user's mapping, a vendor's titles, or the usual ones."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError, number, one_of
from simcal.formats.cells import key, letters
from simcal.formats.table import Column, Table, listed

# The titles that each column may have. Of several in one file, the first here wins.
TITLES = {
    "date": "date quote_date as_of as_of_date valuation_date valo_date pricing_date data_date "
    "trade_date dt_trade",
    "underlying": "underlying underlying_symbol ticker symbol name pair currency_pair",
    "years": "texp t ttm_years ttm tte tau years time_to_expiry time_to_maturity year_fraction expiry_years",
    "expiry": "expiry_date expiration_date exp_date exdate maturity_date dt_expiry expiry expiration "
    "maturity tenor term",
    "days": "days dte days_to_expiry days_to_expiration days_to_maturity expiry_days ttm_days",
    "strike": "strike strike_price k strike_pct",
    "moneyness": "moneyness forward_moneyness k/f moneyness_pct",
    "spot_moneyness": "spot_moneyness moneyness_spot k/s strike/spot strike_rel_to_spot",
    "log_moneyness": "log_moneyness log_strike log_moneyness_forward log_m",
    "delta": "delta",
    "spot_delta": "spot_delta delta_spot",
    "forward_delta": "forward_delta delta_forward delta_fwd",
    "type": "option_type call_put put_call cp cp_flag call_or_put type right",
    "contract": "contract_symbol option_symbol",
    "root": "root",
    "exercise": "exercise exercise_style",
    "am_settlement": "am_settlement",
    "vol": "implied_vol implied_volatility impl_volatility iv mid_vol mid_iv vol_mid iv_mid mark_iv "
    "market_iv vol volatility sigma vol_pct iv_pct implied_vol_pct",
    "bid_vol": "bid_vol bid_iv vol_bid iv_bid bid_implied_vol implied_vol_bid",
    "ask_vol": "ask_vol ask_iv vol_ask iv_ask ask_implied_vol implied_vol_ask",
    "price": "price prices mid_price option_price market_price premium mark mark_price settlement "
    "last_price last",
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
STRIKES = ("strike", "moneyness", "spot_moneyness", "log_moneyness", "delta", "spot_delta", "forward_delta")
_FAMILIES = (("vol",), ("bid_vol", "ask_vol"), ("price", "mid"), ("bid", "ask", "bid_price", "ask_price"))
VALUES = tuple(name for family in _FAMILIES for name in family)
_USUAL = {letters(t): (name, i) for name, titles in TITLES.items() for i, t in enumerate(titles.split())}
_SIDES = ("call", "put")
_USERS, _VENDORS = -200, -100  # ranks, which come before those of the usual titles

Columns = dict[str, Column]


class Choice(NamedTuple):
    """A column that the user names."""

    title: str
    scale: float


class _Role(NamedTuple):
    """What a column holds. Of two with one name the lower `rank` wins. `side` is "call", "put" or empty."""

    name: str
    rank: int
    side: str = ""


def choices(mapping: Any) -> dict[str, Choice]:
    """The user's `columns`. A title may end in a factor, as in "K / 1000"."""
    if not isinstance(mapping, Mapping):
        raise InputError(f'columns must map names to titles, as in {{"strike": "K"}}, not {mapping!r}')
    found = {}
    for written, title in mapping.items():
        name = re.sub("[- ]", "_", str(written).strip().lower())
        side, _, rest = name.partition("_")
        one_of("a name in `columns`", rest if side in _SIDES and rest in VALUES else name, TITLES)
        match = re.fullmatch(r"(.+?) *([*/]) *(\d+\.?\d*)", str(title))
        factor = number(f"the factor of {name}", float(match[3]), 1e-12, 1e12) if match else 1.0
        found[name] = Choice(
            match[1] if match else str(title), 1 / factor if match and match[2] == "/" else factor
        )
    return found


def usual_role(title: str) -> _Role | None:
    """What a title means without a vendor or a user's mapping. A remark in brackets may change that."""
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
    """Of a title such as call_bid, "Put IV" or C_ASK."""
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


def role_of(title: str, chosen: Mapping[str, Choice], vendor: Mapping[str, str]) -> _Role | None:
    """A vendor's titles replace the usual ones for the names that it lists."""
    for name, choice in chosen.items():
        if (letters(choice.title) or choice.title) == (letters(title) or title):
            side, _, rest = name.partition("_")
            return _Role(_as_price(rest), _USERS, side) if side in _SIDES else _Role(name, _USERS)
    for name, titles in vendor.items():
        if letters(title) in (known := [letters(each) for each in titles.split()]):
            return _Role(name, _VENDORS + known.index(letters(title)))
    role = usual_role(title)
    return None if role is None or role.name in vendor else role


def stacked(parts: Sequence[Column], title: str | None = None) -> Column:
    """Columns joined end to end."""
    cells, rows = np.concatenate([p.cells for p in parts]), np.concatenate([p.rows for p in parts])
    return dataclasses.replace(parts[0], title=title or parts[0].title, cells=cells, rows=rows)


def named_columns(table: Table, chosen: Mapping[str, Choice], vendor: Mapping[str, str]) -> Columns:
    """The columns by the names in TITLES. Calls that stand beside puts are stacked on them, with a type."""
    table = Table(
        table.source, [c if c.title else c.holding(c.cells, _title_above(c)) for c in table.columns]
    )
    roles = {column: role_of(column.title, chosen, vendor) for column in table.columns}
    for name, choice in chosen.items():
        if not any(
            role_of(column.title, {name: choice}, dict.fromkeys(TITLES, "")) for column in table.columns
        ):
            raise InputError(
                f"{table.source} has no column {choice.title!r} for {name}; its header is {header_of(table)}"
            )
    names = [role.name for role in roles.values() if role and not role.side]
    if "type" not in names:
        sided = {
            c: s for c, role in roles.items() if not (role and role.rank < 0) and (s := _sided_role(c.title))
        }
        plain = [role for c, role in roles.items() if role and role.name in VALUES and c not in sided]
        if any(plain.count(role) == 2 for role in plain):
            # Chains repeat their titles, with the calls on the left.
            for title in {letters(column.title) for column in table.columns}:
                twins = [column for column in table.columns if letters(column.title) == title]
                for column, side in zip(twins, _SIDES * (len(twins) == 2), strict=False):
                    if role := roles[column]:
                        roles[column] = _Role(_as_price(role.name), role.rank, side)
        elif not plain or {role.side for role in sided.values()} == {*_SIDES}:
            roles |= sided
    found = {column: role for column, role in roles.items() if role}
    sides = [side for side in _SIDES if any(role.side == side for role in found.values())]
    if not sides:
        return _best_ranked(found, chosen, "")
    parts = [
        _best_ranked(found, chosen, side) | {"type": table.columns[0].holding(side, "type")} for side in sides
    ]
    return {name: stacked([part[name] for part in parts]) for name in parts[0] if name in parts[-1]}


def _title_above(column: Column) -> str:
    role = usual_role(column.above)
    return column.above if role and role.name in ("forward", "rate", "dividend", "discount") else ""


def _best_ranked(roles: Mapping[Column, _Role], chosen: Mapping[str, Choice], side: str) -> Columns:
    """For calls, puts or both (`side`): the best-ranked column of each name."""
    columns, best = dict[str, Column](), dict[str, _Role]()
    for column, role in sorted(roles.items(), key=lambda item: (item[1].rank, not item[1].side)):
        if role.side not in ("", side):
            continue
        if best.get(role.name) == role:
            raise InputError(
                f"{column.source} has two columns named {column.title!r}: rename or remove one of them"
            )
        if best.setdefault(role.name, role) is role:
            scales = [c.scale for c in chosen.values() if letters(c.title) == letters(column.title)]
            columns[role.name] = dataclasses.replace(column, scale=next(iter(scales), None))
    # A column of the user's displaces those that would give the same thing in another way.
    users = {name for name, role in best.items() if role.rank == _USERS}
    displaced = {name for group in (EXPIRIES, STRIKES) if users & {*group} for name in group} - users
    if users & {*VALUES}:
        displaced |= {name for family in _FAMILIES if not users & {*family} for name in family}
    own_vol = {"own_vol": columns["vol"]} if "vol" in columns else {}
    return own_vol | {name: column for name, column in columns.items() if name not in displaced}


def header_of(table: Table) -> str:
    return listed(column.title for column in table.columns)
