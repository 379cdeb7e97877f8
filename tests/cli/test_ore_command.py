"""`simcal ore` on the example project, cut to a few paths and dates."""

import gzip
import importlib.util
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import simcal as sc
from simcal.formats.ore import engine_cube
from simcal.formats.ore.comparison import check_means, drifts
from simcal.formats.ore_cube import Cube, read_cube
from simcal.report.ore import plot_profiles

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "examples" / "ore_project" / "Input"
COMMAND = "ore", "Input/ore.xml", "--out", "out"


def edit(name, pattern, replacement):
    file = Path("Input") / name
    text, count = re.subn(pattern, replacement, file.read_text())
    assert count
    file.write_text(text)


@pytest.fixture
def project(simcal):
    if not importlib.util.find_spec("ORE"):
        pytest.skip("open-source-risk-engine is not installed")
    shutil.copytree(EXAMPLE, "Input")
    edit("simulation.xml", "<Samples>1000", "<Samples>200")
    edit("simulation.xml", "24,1M", "3,3M")
    edit(
        "ore.xml", '(?=<Parameter name="cva">)', '<Parameter name="rawCubeOutputFile">rawcube.csv</Parameter>'
    )


def trade(id, kind, terms):
    envelope = "<Envelope><CounterParty>FUND</CounterParty><NettingSetId>FUND</NettingSetId></Envelope>"
    return f'<Trade id="{id}"><TradeType>{kind}</TradeType>{envelope}<{kind}Data>{terms}</{kind}Data></Trade>'


def engine(kind, model, name):
    product = f'<Product type="{kind}"><Model>{model}</Model><ModelParameters/><Engine>{name}</Engine>'
    edit("pricingengine.xml", "(?=</PricingEngines>)", f"{product}<EngineParameters/></Product>")


def seasoned_trades():
    """In January the share fell to 70, and the dollar rose to one euro. Its index runs the unusual way."""
    with open("Input/fixings.txt", "a") as file:
        for day in pd.bdate_range("2025-01-06", "2025-02-07").date:
            share, dollar = (70, 1.0) if day.day == 15 else (100, 0.91)
            file.write(f"{day} EQ-ACME {share}\n{day} FX-ECB-USD-EUR {dollar}\n")
    engine("FxBarrierOption", "GarmanKohlhagen", "AnalyticBarrierEngine")
    engine("EquityAsianOptionGeometricPrice", "BlackScholesMerton", "AnalyticDiscreteGeometricAPEngine")

    def option(side, more=""):
        dates = "<ExerciseDates><ExerciseDate>2025-09-15</ExerciseDate></ExerciseDates>"
        terms = f"<OptionType>{side}</OptionType><Style>European</Style><Settlement>Cash</Settlement>"
        return f"<OptionData><LongShort>Long</LongShort>{terms}{dates}{more}</OptionData>"

    def barrier(kind, level):
        watch = "<StartDate>2025-01-06</StartDate><Calendar>TARGET</Calendar>"
        return f"{watch}<BarrierData><Type>{kind}</Type><Levels><Level>{level}</Level></Levels></BarrierData>"

    size = "<Currency>USD</Currency><Strike>100</Strike><Quantity>1000</Quantity>"
    put = f"<Name>ACME</Name>{size}<EQIndex>EQ-ACME</EQIndex>{option('Put')}"
    dollars = "<BoughtCurrency>USD</BoughtCurrency><BoughtAmount>110000</BoughtAmount><SoldCurrency>EUR"
    dollars += (
        f"</SoldCurrency><SoldAmount>100000</SoldAmount><FXIndex>FX-ECB-USD-EUR</FXIndex>{option('Call')}"
    )
    days = "".join(f"<Date>2025-{month:02}-15</Date>" for month in (1, 5, 9))
    average = option("Put", "<PayoffType>Asian</PayoffType><PayoffType2>Geometric</PayoffType2>")
    average += f"<ObservationDates><Dates><Dates>{days}</Dates></Dates></ObservationDates>"
    average += "<Underlying><Type>Equity</Type><Name>ACME</Name></Underlying>"
    return [
        trade("knocked_in", "EquityBarrierOption", put + barrier("DownAndIn", 72)),
        trade("knocked_out", "EquityBarrierOption", put + barrier("DownAndOut", 72)),
        trade("dollar_knocked_in", "FxBarrierOption", dollars + barrier("UpAndIn", 0.99)),
        trade("asian", "EquityAsianOption", size + average),
        trade("left_asian", "EquityAsianOption", size + average),
    ]


def test_each_engine_values_its_own_trades_on_the_same_paths(simcal, project, monkeypatch):
    """The index keeps its smile. The share's vol is flat at ORE's own, so there the two must agree."""
    edit("market.txt", r"(RATE_LNVOL/ACME\S+) \S+", r"\1 0.27")
    edit("ore.xml", "portfolio.xml", "portfolio.xml,more.xml")
    forward = "<LongShort>Long</LongShort><Maturity>2026-01-15</Maturity><Name>INDEX</Name>"
    forward += "<Currency>EUR</Currency><Strike>0</Strike><Quantity>1</Quantity>"
    more = [trade("007", "EquityForward", forward), *seasoned_trades()]
    Path("Input/more.xml").write_text(f"<Portfolio>{''.join(more)}</Portfolio>")
    engine("EquityForward", "DiscountedCashflows", "DiscountingEquityForwardEngine")
    edit("portfolio.xml", r'(?s)("index_knock_in_put".*?<NettingSetId>)FUND', r"\1LEFT")
    left = "<NettingSet><NettingSetId>LEFT</NettingSetId><ActiveCSAFlag>false</ActiveCSAFlag></NettingSet>"
    edit("netting.xml", "(?=</NettingSetDefinitions>)", left)
    facts = json.loads(simcal(*COMMAND, "--leave", "left_asian", "--leave-set", "LEFT", "--json"))
    trades = pd.DataFrame(facts["trades"]).set_index("Trade")
    seasoned = ["knocked_in", "dollar_knocked_in", "asian"]
    ours, kept = (trades[trades.ValuedBy == name] for name in ("simcal", "ORE"))
    assert set(ours.index) == {
        "acme_knock_out_call",
        "acme_put",
        "corporate_euro_put",
        "index_one_touch",
        *seasoned,
    }
    assert (kept.Day0 == kept.Day0OreAlone).all()
    assert kept.Reason["fund_swap"] == "simcal does not read the type Swap"
    assert trades.CVA.notna().all()
    assert kept.Reason["knocked_out"] == "by the past fixings, it is knocked out"
    np.testing.assert_allclose(ours.Day0[seasoned], ours.Day0OreAlone[seasoned], rtol=0.01)

    npv = pd.read_csv("out/ore_alone/npv.csv", index_col=0)["NPV(Base)"]
    alone, merged = (read_cube(f"{folder}/rawcube.csv") for folder in ("out/ore_alone", "out"))
    rows = {id: row for row, id in enumerate(alone.trades)}
    row = rows["index_knock_in_put"]
    np.testing.assert_allclose(merged.values[row], alone.values[row], atol=0.1)
    for id in ("acme_put", "corporate_euro_put"):
        assert ours.Day0[id] == pytest.approx(npv[id], rel=1e-3)
        for theirs, new in ((alone.values, merged.values), (alone.close_outs, merged.close_outs)):
            assert np.std(new[rows[id]] - theirs[rows[id]]) < 0.15 * np.std(theirs[rows[id]])
        assert ours.CVA[id] == pytest.approx(ours.CVAOreAlone[id], rel=0.04)
    assert ours.Day0["acme_knock_out_call"] == pytest.approx(npv["acme_knock_out_call"], rel=0.04)

    # ORE has valued the index's forward on the model's spots, which are skewed where its own are not.
    before, after = (pd.Series(np.log(each.values[rows["007"], 1])).skew() for each in (alone, merged))
    assert after < -0.5 < before
    xva = pd.read_csv("out/xva.csv")
    assert xva.CVA[xva["#TradeId"].isna()].tolist() == [each["CVA"] for each in facts["netting_sets"]]
    assert "--overwrite" in simcal(*COMMAND, fails=True)

    run = sc.open_run("out/run.zarr")
    assert set(run.trade.values) == set(ours.index)
    assert run.ore_cva.sel(ore_run="with simcal").values.tolist() == [x["CVA"] for x in facts["netting_sets"]]
    profile = pd.read_csv("out/exposure_nettingset_FUND.csv")
    np.testing.assert_array_equal(run.ore_pfe.sel(ore_run="with simcal", ore_netting_set="FUND"), profile.PFE)
    assert len(plot_profiles(run, Figure().subplots(), netting_set="FUND").lines) == 4
    monkeypatch.setattr("simcal.report.html._Section.draw", lambda *_, **__: None)  # most of a report's time
    simcal("report", "out/run.zarr", "--out", "page.html")
    assert all(
        each in Path("page.html").read_text() for each in ("ORE project", "fund_swap", "Scenarios: INDEX")
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("simulation.xml", "ActualDate", "StickyDate"), "set MporMode to ActualDate"),
        (("ore.xml", 'name="cva"', 'name="dim"'), "cannot join ORE's `dim`"),
        (("ore.xml", 'type="xva"', 'type="other"'), "has no `xva` analytic"),
        (("ore.xml", ">Input<", ">Elsewhere<"), "from the folder that ORE is run from"),
    ],
)
def test_a_project_that_cannot_take_simcals_values_is_refused(simcal, project, change, message):
    edit(*change)
    assert message in simcal(*COMMAND, fails=True)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("option", "message"),
    [("--model=local-vol", "choose another --model"), ("--calibrator=drect", "calibrator must be one of")],
)
def test_a_wrong_choice_is_refused_before_ore_runs(simcal, option, message):
    assert message in simcal(*COMMAND, option, fails=True)


def test_a_trade_whose_mean_value_moves_with_the_new_spots_is_refused():
    random, ids = np.random.default_rng(0), dict.fromkeys(("drifting", "noisy", "simcal's"), "set")
    noise = random.normal(size=(3, 2, 400)) * np.outer([0.1, 30, 0.1], [0, 1])[..., None]
    alone, new = (
        Cube(10 + each, ["2026-01-01", "2026-07-01"], ids)
        for each in (0 * noise, noise + np.array([[0], [-1]]))
    )
    assert drifts(alone, new, ["drifting", "noisy"]) == {"drifting": pytest.approx(-0.1, abs=0.002)}
    check_means(alone, new, {"noisy": "it is odd"})
    with pytest.raises(sc.InputError, match=r"'drifting': -10% .* it is odd\n.*--leave-set set --overwrite"):
        check_means(alone, new, dict.fromkeys(["drifting", "noisy"], "it is odd"))


def test_ores_own_cube_is_netted_by_its_portfolio(simcal):
    values = [[[0, 0], [5, 1]], [[0, 0], [-2, -3]]]
    engine_cube.write(
        "cube.csv", Cube(values, ["2025-02-10", "2025-03-10"], dict.fromkeys(["acme_put", "fund_swap"]))
    )
    Path("cube.csv.gz").write_bytes(
        gzip.compress(re.sub(b" # netting sets.*", b"", Path("cube.csv").read_bytes()))
    )
    assert "--portfolio" in simcal("exposure", "cube.csv.gz", "--out", "out", fails=True)
    simcal("exposure", "cube.csv.gz", "--out", "out", "--portfolio", EXAMPLE / "portfolio.xml")
    assert pd.read_csv("out/exposure_nettingset_FUND.csv").EPE[1] == 1.5
