"""The equity and FX trades among ORE's example products, valued by ORE's wheel and by simcal under flat vols.

    python ore_products.py PATH/TO/ORE [ID ...]

The path is a checkout of github.com/OpenSourceRisk/Engine. The market is that of simcal's tests, with spots
near the examples' strikes. Values are in dollars.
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

EQUITIES = {
    "RIC:.SPX": ("USD", 3150),
    "RIC:.STOXX50": ("EUR", 3900),
    "RIC:.STOXX50E": ("EUR", 3300),
    "ISIN:GB0005405286:HKD:XHKG": ("HKD", 52),
}
SAMPLES = 100_000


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
    name = "Exotic_EquityAccumulator_single_name"
    return found | {name: found[name].replace("2026-02-06", "2026-02-05")}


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
        portfolio = f"<Portfolio>{''.join(trades[id] for id in found.read)}</Portfolio>"
        ores = flat_market.ores_values(Path(folder), portfolio, EQUITIES, SAMPLES)
    values = [flat_market.simcals_values({id: parts}, market_of(parts)) for id, parts in found.read.items()]
    table = pd.concat(values).assign(ore=ores)
    table["gap %"] = 100 * (table.value - table.ore) / abs(table.ore)
    allowed = (0.01 * abs(table.ore)).combine(3 * table.error, max).clip(lower=0.01)  # at least a cent
    table["agrees"] = abs(table.value - table.ore) <= allowed
    print(table.round(2).to_string())
    for id, reason in found.left_to_ore.items():
        print(f"left to ORE: {id}: {reason}")


if __name__ == "__main__":
    main(*sys.argv[1:])
