"""Small stand-ins for the outside data of three benchmarks. Each writes files, and gives the arguments."""

import re
import shutil
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
from ore_inputs import xml
from programs import ROOT


def factor_history(folder):
    """A spot and the factors of the S&P 500's surfaces, as slow random walks about their usual levels."""
    dates = pd.bdate_range("2002-07-01", "2007-12-31")
    walks = np.random.default_rng(0).standard_normal((len(dates), 6)).cumsum(axis=0)
    values = [1000, 0.18, -0.04, 0.2, -0.02, -0.01] * np.exp(0.004 * walks)
    table = pd.DataFrame(values, dates.rename("date"), ["spot", *(f"beta_{i}" for i in range(1, 6))])
    table.to_csv(folder / "factors.csv")
    return "factors.csv", "--scale", 0.005


def _ore_examples(folder, name):
    if not find_spec("ORE"):
        pytest.skip("open-source-risk-engine is not installed")
    (examples := folder / "Examples" / name).mkdir(parents=True)
    return examples


def ore_products(folder):
    """A checkout of ORE with one trade that simcal reads, and one that it leaves."""
    examples = _ore_examples(folder, "Products/Example_Trades")
    terms = {"Name": "RIC:.SPX", "Currency": "USD", "Strike": 3000, "Quantity": 10}
    forward = xml("EquityForwardData", LongShort="Long", Maturity="2025-08-11", **terms)
    for name, kind, data in (("Forward", "EquityForward", forward), ("Unknown", "EquityUnknown", "")):
        trade = xml('Trade id="x"', xml("Envelope", CounterParty="X"), data, TradeType=kind)
        (examples / f"{name}.xml").write_text(xml("Portfolio", trade))
    return [folder]


def ore_project(folder):
    """A checkout of ORE whose equity example is simcal's own project, on few paths and dates."""
    project = _ore_examples(folder, "Exposure") / "Input"
    shutil.copytree(ROOT / "examples" / "ore_project" / "Input", project)
    cube = '<Parameter name="rawCubeOutputFile">rawcube.csv</Parameter>'
    for name, pattern, replacement in (
        ("simulation.xml", "<Samples>1000", "<Samples>50"),
        ("simulation.xml", "24,1M", "2,3M"),
        ("portfolio.xml", r'(?s)<Trade id="(?!acme_put|fund_forward).*?</Trade>', ""),
        ("ore.xml", '(?=<Parameter name="cva">)', cube),
    ):
        (project / name).write_text(re.sub(pattern, replacement, (project / name).read_text()))
    (project / "ore.xml").rename(project / "ore_equity.xml")
    return folder, "equity"


OUTSIDE_DATA = {"history": factor_history, "ore_products": ore_products, "ore_projects": ore_project}
