"""The equity and FX trades among ORE's example products, valued by ORE's wheel and by simcal under flat vols.

    python ore_products.py PATH/TO/ORE [ID ...]

The path is a checkout of github.com/OpenSourceRisk/Engine. The market is that of simcal's tests, with spots
near the examples' strikes. Values are in dollars.

ORE's engine for variance swaps weighs implied variances by counts of business days, and not by the contract's
returns. So each such swap is also written in ORE's scripting language, and valued by ORE's Monte Carlo.
"""

import re
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd

import simcal as sc
from simcal.formats.ore import read_ore_trades

TESTS = Path(__file__).parents[2] / "tests" / "formats"
sys.path[:0] = [str(TESTS), str(TESTS / "ore")]
import flat_market  # noqa: E402
from ore_inputs import xml  # noqa: E402

EQUITIES = {
    "RIC:.SPX": ("USD", 3150),
    "RIC:.STOXX50": ("EUR", 3900),
    "RIC:.STOXX50E": ("EUR", 3300),
    "ISIN:GB0005405286:HKD:XHKG": ("HKD", 52),
}
SAMPLES = 100_000
VARIANCE_SCRIPT = """NUMBER i, Squares, Variance;
FOR i IN (2, SIZE(Days), 1) DO Squares = Squares + pow(ln(Spot(Days[i]) / Spot(Days[i - 1])), 2); END;
Variance = 252 * Squares / (SIZE(Days) - 1);
Option = PAY({payoff}, Days[SIZE(Days)], End, Currency);"""


def example_trades(checkout):
    """By the name of their file, with a count if it holds several."""
    found = {}
    for path in sorted((Path(checkout) / "Examples" / "Products" / "Example_Trades").glob("*.xml")):
        trades = ElementTree.parse(path).getroot().findall("Trade")
        for count, trade in enumerate(trades, 1):
            text = ElementTree.tostring(trade, encoding="unicode")
            if re.search("<TradeType>(Equity|Fx)|<Type>(Equity|FX)<|>(EQ|FX)-[^<]*</Value>", text):
                trade.set("id", id := path.stem + f"_{count}" * (len(trades) > 1))
                found[id] = ElementTree.tostring(trade, encoding="unicode")
    # This one's last period ends a day after its last observation, and ORE's Monte Carlo then never pays it.
    if (name := "Exotic_EquityAccumulator_single_name") in found:
        found[name] = found[name].replace("2026-02-06", "2026-02-05")
    return found


def as_script(id, text):
    """Write one of ORE's variance or volatility swaps, which is long, as a scripted trade of ORE's."""
    terms = {each.tag: each.text for each in ElementTree.fromstring(text).iter()}
    strike, notional = float(terms["Strike"]), 100 * float(terms["Notional"])
    payoff = f"{notional / (2 * strike)} * (Variance - {strike**2:.12f})"
    if terms["MomentType"] == "Volatility":
        payoff = f"{notional} * (sqrt(Variance) - {strike})"
    index = (
        f"FX-{terms['Name']}" if terms["Type"] == "FX" else f"EQ-{terms['IdentifierType']}:{terms['Name']}"
    )
    dates = {name: terms[name] for name in ("StartDate", "EndDate", "Calendar")}
    rules = xml("Rules", **dates, Tenor="1D", Convention="F", TermConvention="P", Rule="Forward")
    data = xml(
        "Data",
        xml("Event", Name="Days", ScheduleData=rules),
        xml("Event", Name="End", Value=terms["EndDate"]),
        xml("Index", Name="Spot", Value=index),
        xml("Currency", Name="Currency", Value=terms["Currency"]),
    )
    script = xml("Script", Code=VARIANCE_SCRIPT.format(payoff=payoff), NPV="Option")
    return xml(
        f'Trade id="{id} (script)"',
        TradeType="ScriptedTrade",
        Envelope=xml("CounterParty", "X"),
        ScriptedTradeData=script + data,
    )


def market_of(parts):
    """The trade's own underlyings, and the euro's rate if that is needed to join their currencies."""
    names = dict.fromkeys(name for trade in parts for name in trade.underlyings)
    is_mixed = len(names) > 1 or len({trade.currency for trade in parts}) > 1
    pairs = [name for name in names if name not in EQUITIES] + ["EURUSD"] * is_mixed
    return flat_market.markets({name: EQUITIES[name] for name in names if name in EQUITIES}, pairs)


def main(checkout, *only):
    trades = {id: text for id, text in example_trades(checkout).items() if not only or id in only}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "all.xml").write_text(f"<Portfolio>{''.join(trades.values())}</Portfolio>")
        found = read_ore_trades(path, market=sc.Market(date=flat_market.TODAY))
        swaps = [id for id in found.read if "VarianceSwap" in trades[id]]
        texts = [*(trades[id] for id in found.read), *(as_script(id, trades[id]) for id in swaps)]
        portfolio = f"<Portfolio>{''.join(texts)}</Portfolio>"
        ores = flat_market.ores_values(Path(folder), portfolio, EQUITIES, SAMPLES)
    values = [flat_market.simcals_values({id: parts}, market_of(parts)) for id, parts in found.read.items()]
    table = pd.concat(values)
    table = pd.concat([table, table.loc[swaps].rename(lambda id: f"{id} (script)")]).assign(ore=ores)
    table["gap %"] = 100 * (table.value - table.ore) / abs(table.ore)
    allowed = (0.01 * abs(table.ore)).combine(3 * table.error, max).clip(lower=0.01)  # at least a cent
    table["agrees"] = abs(table.value - table.ore) <= allowed
    print(table.round(2).to_string())
    print(f"{len(found.read)} of {len(trades)} are read. These disagree: {list(table.index[~table.agrees])}")
    for id, reason in found.left_to_ore.items():
        print(f"left to ORE: {id}: {reason}")


if __name__ == "__main__":
    main(*sys.argv[1:])
