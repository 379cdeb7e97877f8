"""`simcal check` lists every fault at once."""

import datetime

import pytest

import simcal as sc
from simcal.cli.check import check

SCENARIO = """
paths = 64
times = [1]
[market]
spot = 100
rate = {rate}
[model]
name = "heston"
v0 = 0.04
kappa = 1.5
theta = 0.04
sigma = 0.5
rho = -0.7
[portfolio]
file = "trades.csv"
[portfolio.netting_sets.A]
counterparty = {{ hazard = {hazard}, recovery = 0.4 }}
[portfolio.netting_sets.B]
counterparty = {{ hazard = 0.02, recovery = 0.4 }}
"""


def checked(folder, rows, rate="0.03", hazard="0.02"):
    (folder / "trades.csv").write_text(
        "\n".join(["id,type,expiry,strike,option,netting_set,start,fixings", *rows])
    )
    (folder / "rates.csv").write_text("maturity,zero rate (%)\n1,3\n2,three\n")
    (folder / "scenario.toml").write_text(SCENARIO.format(rate=rate, hazard=hazard))
    check(folder / "scenario.toml")


def test_five_faults_in_three_files_come_from_one_command(tmp_path):
    rows = [
        "a,european,1,abc,call,A,,",
        "b,european,1,100,call,A,,",
        "c,european,1,100,cal,A,,",
        "d,swapion,1,1,,A,,",
    ]
    with pytest.raises(sc.InputError, match="5 faults") as error:
        checked(tmp_path, rows, '{ zero_rates = "rates.csv" }', "-1")
    lines = str(error.value).splitlines()[1:]
    assert sum("trades.csv" in each for each in lines) == 3
    assert sum("rates.csv" in each for each in lines) == 1
    assert sum("netting_sets.A" in each for each in lines) == 1


def test_faults_that_only_the_engine_sees_are_all_listed_too(tmp_path):
    rows = ["long,european,2,100,call,A,,", "fine,european,1,100,call,B,,"]
    rows += [f"{id},asian,1,100,call,B,-1,4" for id in ("x", "y")]
    with pytest.raises(sc.InputError, match=r"(?s)row 2: trade 'long'.*horizon.*rows 4 to 5: .*fixings"):
        checked(tmp_path, rows)


def test_an_expired_trade_is_told_in_dates():
    trade = sc.Forward("old", expiry=datetime.date(2027, 3, 1), strike=100)
    with pytest.raises(sc.InputError, match="its expiry, 2027-03-01, is not after day 0, 2027-03-15"):
        trade.dated(datetime.date(2027, 3, 15))


def test_a_sound_book_passes(tmp_path, capsys):
    checked(tmp_path, ["a,european,1,100,call,A,,"])
    assert "No faults in 1 underlying and 1 trade." in capsys.readouterr().out
