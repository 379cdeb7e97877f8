"""Stresses, value at risk, and the explanation of a change in CVA."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import norm
from typer.testing import CliRunner

import simcal as sc
from simcal.cli.main import app

BLACK, HESTON = sc.Heston(0.04, 1, 0.04, 0, 0), sc.Heston(0.04, 1.5, 0.05, 0.5, -0.7)
BANK = [sc.NettingSet("default", sc.Credit(hazard=0.02, recovery=0.4))]
QUICK = sc.Pricing(pilot_paths=256)


def test_a_stress_of_nothing_changes_no_bit():
    trades = [
        sc.Autocallable(
            "n",
            underlying=["a", "b"],
            basket="worst",
            expiry=0.5,
            fixings=2,
            coupon=0.02,
            protection_level=0.7,
            mark=0.97,
        ),
        sc.VarianceSwap("v", underlying="a", expiry=0.5, strike=0.2, fixings=10),
    ]
    scenario = sc.Scenario(
        {"a": HESTON, "b": HESTON}, [0.5], market=sc.Market(rate=0.03), correlation=[[1, 0.5], [0.5, 1]]
    )
    stresses = {
        "nothing": sc.Stress(),
        "apart": sc.Stress(correlation=-0.4),
        "steep": sc.Stress(skew={"a": -0.25}),
    }
    table = sc.stress(scenario, 256, stresses, portfolio=sc.Portfolio(trades, BANK, pricing=QUICK))
    assert table.sel(stress="nothing", drop=True).identical(table.sel(stress="base", drop=True))
    assert table.value.sel(stress="apart") < table.value.sel(stress="base")
    assert table.cva_change.sel(stress="steep") != 0


def test_stresses_move_the_market_and_leave_the_contracts_alone():
    def cva(spot=100, vol=0.2, rate=0.03, hazard=0.02):
        price = np.exp(-rate) * sc.black_price(vol, spot * np.exp(rate), 100, 1, False)
        return price, price * 0.6 * -np.expm1(-hazard)

    cases = {
        "crash": (sc.Stress(spot=-0.2), cva(spot=80)),
        "vols": (sc.Stress(vol=0.1), cva(vol=0.3)),
        "rates": (sc.Stress(rates=0.02), cva(rate=0.05)),
        "credit": (sc.Stress(credit={"default": 0.012}), cva(hazard=0.04)),
    }
    book = sc.Portfolio(
        [sc.ForwardStart("struck today", start=0, expiry=1, option="put")], BANK, pricing=QUICK
    )
    scenario = sc.Scenario(BLACK, [1], market=sc.Market(rate=0.03), steps_per_year=12)
    table = sc.stress(scenario, 4096, {name: case[0] for name, case in cases.items()}, portfolio=book)
    expected = np.array([cva(), *(case[1] for case in cases.values())])
    assert table.value[:, 0].values == pytest.approx(expected[:, 0], rel=1e-3)
    assert table.cva[:, 0].values == pytest.approx(expected[:, 1], rel=5e-3)
    with pytest.raises(sc.InputError, match="stress 'typo': each name in spot"):
        sc.stress(scenario, 16, {"typo": sc.Stress(spot={"SPX": -0.1})}, portfolio=book)
    with pytest.raises(sc.InputError, match="is a fall of 20%"):
        sc.Stress(spot=-20)


@pytest.mark.slow
@pytest.mark.parametrize("continuous", [False, True])
def test_a_crash_pays_what_it_triggers_and_ends_what_it_knocks_out(continuous):
    terms = {"start": -0.25, "expiry": 0.25, "barrier": 80, "continuous": continuous, "knocked": False}
    trades = [
        sc.Touch("touch", kind="down-and-in", pay_at_hit=True, netting_set="touch", **terms),
        sc.Barrier("out", kind="down-and-out", strike=100, option="call", netting_set="out", **terms),
    ]
    scenario, book = sc.Scenario(BLACK, [0.25], market=sc.Market(rate=0)), sc.Portfolio(trades, pricing=QUICK)
    table = sc.stress(scenario, 64, {"crash": sc.Stress(spot=-0.3)}, portfolio=book)
    assert table.value.sel(stress="crash").values == pytest.approx([1, 0], abs=1e-3)


@pytest.mark.parametrize("expiry", [1, 0.01])
def test_a_forwards_value_at_risk_and_shortfall(expiry):
    book = sc.Portfolio([sc.Forward("f", expiry=expiry, strike=100, quantity=1000)], BANK)
    scenario = sc.Scenario(BLACK, [2], market=sc.Market(rate=0, drift=0.05))
    table = sc.value_at_risk(scenario, 32_768, portfolio=book)
    years = min(expiry, 14 / 365)
    spread, mean, z = 0.2 * years**0.5, 1e5 * np.exp(0.05 * years), norm.ppf(0.01)
    assert table.total_var == pytest.approx(1e5 - mean * np.exp(spread * z - spread**2 / 2), rel=0.02)
    assert table.total_es == pytest.approx(1e5 - mean * norm.cdf(z - spread) / 0.01, rel=0.02)
    assert 0 < table.total_var_error < 0.02 * table.total_var


FILE = """
paths = 256
times = [0.25, 0.6]
underlying = "A"
[model]
name = "heston"
v0 = {variance}
kappa = 1.5
theta = 0.05
sigma = 0.5
rho = -0.7
[market]
date = {date}
spot = {spot}
rate = {rate}
[stresses.crash]
spot = {{ A = -0.3 }}
vol = 0.1
[portfolio]
fixings = "closes.csv"
pricing = {{ pilot_paths = 128 }}
netting_sets.default.counterparty = {{ hazard = {hazard}, recovery = 0.4 }}
[[portfolio.trades]]
id = "asian"
type = "asian"
start = 2024-01-02
expiry = 2024-07-01
fixings = [2024-01-04, 2024-07-01]
strike = 100
option = "call"
[[portfolio.trades]]
id = "put"
type = "european"
expiry = 2024-06-03
strike = 100
option = "put"
quantity = {quantity}
"""
OLD = {"variance": 0.04, "date": "2024-01-02", "spot": 100, "rate": 0.03, "hazard": 0.02, "quantity": 1}
CHANGES = {
    "time": {"date": "2024-01-09"},
    "spot": {"spot": 97},
    "trades": {"quantity": 2},
    "vol": {"variance": 0.06},
    "rates": {"rate": 0.04},
    "credit": {"hazard": 0.03},
}


def write(folder, name, changes):
    (folder / "closes.csv").write_text("date,A\n2024-01-04,100\n")
    (folder / name).write_text(FILE.format(**OLD | changes))
    return str(folder / name)


@pytest.mark.slow
@pytest.mark.parametrize("part", CHANGES)
def test_only_the_part_whose_input_changed_is_not_zero(tmp_path, part):
    old, new = (
        sc.read_scenario(write(tmp_path, n, c)) for n, c in (("a.toml", {}), ("b.toml", CHANGES[part]))
    )
    change = sc.explain(old, new).total_change.to_series()
    assert list(change.index[change != 0]) == [part]


@pytest.mark.slow
def test_the_parts_add_up_and_the_commands_print_them(tmp_path):
    everything = {key: value for each in CHANGES.values() for key, value in each.items()}
    old, new = write(tmp_path, "old.toml", {}), write(tmp_path, "new.toml", everything)
    runner = CliRunner()
    table = json.loads(runner.invoke(app, ["explain", old, new, "--json"]).stdout)["data_vars"]
    cvas = [sc.exposure_of(sc.read_scenario(path).simulate()).cva.item() for path in (old, new)]
    assert sum(table["total_change"]["data"]) == pytest.approx(cvas[1] - cvas[0], rel=1e-9)
    for command, words in (
        (["explain", old, new], "credit"),
        (["stress", new], "crash"),
        (["var", new], "whole book"),
    ):
        assert words in runner.invoke(app, command, catch_exceptions=False).stdout


@pytest.mark.slow
def test_dva_and_fva_are_explained_too(tmp_path):
    terms = {
        "own_credit": sc.Credit(hazard=0.01, recovery=0.4),
        "funding": sc.Funding(borrowing=0.01, lending=0.002),
    }
    everything = {key: value for each in CHANGES.values() for key, value in each.items()}
    files = [
        sc.read_scenario(write(tmp_path, name, changes))
        for name, changes in (("old.toml", {}), ("new.toml", everything))
    ]
    files = [
        dataclasses.replace(each, portfolio=dataclasses.replace(each.portfolio, **terms)) for each in files
    ]
    table, (old, new) = sc.explain(*files), (sc.exposure_of(each.simulate()) for each in files)
    for name in ("dva", "fva"):
        assert table[f"total_{name}_change"].sum() == pytest.approx((new[name] - old[name]).item(), rel=1e-9)
    assert table.total_fva_change.sel(part="spot") != 0
    assert table.mva_change.isnull().any()


@pytest.mark.slow
def test_a_swap_ages_at_the_old_rates_whether_it_stays_or_is_unwound(tmp_path):
    swap = """
[[portfolio.trades]]
id = "swap"
type = "swap"
start = 2024-01-04
expiry = 2024-07-04
fixings = [2024-04-04, 2024-07-04]
fixed_rate = 0.02
quantity = 1000
"""

    def file(name, changes, more):
        path = Path(write(tmp_path, name, changes))
        path.write_text(path.read_text() + more)
        return sc.read_scenario(path)

    old = file("old.toml", {}, swap)
    forward = np.expm1(0.03 * 91 / 365) * 365 / 91
    expected, higher, unwound = (
        sc.explain(old, file("new.toml", CHANGES["time"], more)).total_change.to_series()
        for more in (f"{swap}current_rate = {forward}", f"{swap}current_rate = 0.05", "")
    )
    assert expected["rates"] == pytest.approx(0, abs=1e-12)
    assert expected["time"] == higher["time"] == unwound["time"]
    assert list(higher.index[higher != 0]) == ["time", "rates"]
    assert list(unwound.index[unwound != 0]) == ["time", "trades"]


@pytest.mark.slow
@pytest.mark.parametrize("credit", [{"hazard": 0.02}, {"cds": {"1Y": 0.01, "3Y": 0.02, "5Y": 0.03}}])
def test_the_credit_sensitivities_add_up_to_a_credit_stress(credit):
    terms = sc.NettingSet("default", sc.Credit(recovery=0.4, **credit))
    book = sc.Portfolio([sc.European("call", expiry=2, strike=100, option="call")], [terms])
    market = sc.Market(rate=0.05, date="2025-04-07")
    scenario = sc.Scenario(sc.Heston(0.04, 1.5, 0.04, 0.3, -0.5), [1, 2], market=market)
    stressed = sc.stress(scenario, 64, {"wider": sc.Stress(credit=1e-4)}, portfolio=book)
    table = sc.cva_sensitivities(sc.Valuation(book, scenario), 64, factors=()).table_of(["credit"])
    assert len(table) == 2
    assert 1e-4 * table.cva.sum() == pytest.approx(stressed.cva_change.sel(stress="wider").item(), rel=1e-3)


def test_frozen_vanillas_keep_todays_smile_in_every_analysis():
    """A straddle under a frozen model has no vega risk, so it is as if the model priced it."""
    world, frozen = sc.Heston(0.04, 1.5, 0.04, 0.8, -0.7), sc.Frozen(sc.Heston)
    trades = [sc.European(side, expiry=1, strike=100, option=side, quantity=-1) for side in ("call", "put")]

    def var(calibrator, **pricing):
        book = sc.Portfolio(trades, pricing=sc.Pricing(**pricing))
        return sc.value_at_risk(
            sc.Scenario(world, [1]), 2048, portfolio=book, calibrator=calibrator
        ).total_var.item()

    assert var(frozen) == var(frozen, vanillas="model")
    assert abs(var(frozen) / var(None) - 1) > 0.3
