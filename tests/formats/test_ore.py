import os

import numpy as np
import pandas as pd
import pytest
from ore_inputs import engine_inputs, run_ore

import simcal as sc
from simcal.formats.ore.reports import write_reports
from simcal.formats.ore_cube import Cube, read_cube, write_cube, write_engine_cube

DATES = np.array(["2024-01-15", "2024-07-15", "2025-01-15", "2026-01-15"], "datetime64[D]")


def example(trades):
    values = np.random.default_rng(1).normal(1, 10, (len(trades), len(DATES), 25))
    values[:, 0] = values[:, 0, :1]
    return Cube(1e4 * values, DATES, trades)


def test_cubes_come_back_bit_for_bit_and_names_stay_text(tmp_path):
    cube = example({"../x,y": "@bank", "=1+1": "@bank", "NA": "fund"})
    write_cube(cube, path := tmp_path / "rawcube.csv")
    back = read_cube(path)
    assert (back.trades, back.dates.tolist()) == (cube.trades, DATES.tolist())
    np.testing.assert_array_equal(back.values, cube.values)
    write_reports(path, out := tmp_path / "out")
    np.testing.assert_array_equal(read_cube(out / "netcube.csv").values[0], cube.values[0] + cube.values[1])
    assert len(os.listdir(out)) == 7
    for file in (path, *out.iterdir()):
        cells = pd.read_csv(file, dtype=str, keep_default_na=False).stack()
        assert not cells.str.match("[=@]").any()
    assert pd.read_csv(out / "xva.csv")[["CVA", "BaselEPE"]].isna().all(axis=None)
    with pytest.raises(sc.InputError, match="exists"):
        write_reports(path, out)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: lines[:-1], "incomplete: 1 ids, 4 dates and 25 samples need 76 rows, and it has 75"),
        (lambda lines: [*lines[:-1], lines[5]], "row 77: #Id 'a' has a second value"),
        (lambda lines: [*lines[:-1], lines[-1].replace("bank", "fund")], "netting set"),
        (lambda lines: [*lines[:-1], lines[-1].rsplit(",", 1)[0]], "row 77: Value"),
        (lambda lines: [lines[0], *lines[2:]], "row 2: Sample '1' must be 0 on day 0"),
    ],
)
def test_damaged_cubes(tmp_path, damage, message):
    write_cube(example({"a": "bank"}), path := tmp_path / "rawcube.csv")
    path.write_text("\n".join(damage(path.read_text().splitlines())))
    with pytest.raises(sc.InputError, match=message):
        read_cube(path)


@pytest.mark.parametrize("name", ["rawcube.csv", "netcube.csv"])
def test_ores_example(shared, tmp_path, name):
    profile, folder = "exposure_nettingset_CPTY_A.csv", shared / "ore"
    theirs = pd.read_csv(folder / profile)
    times = (pd.to_datetime(theirs.Date) - pd.Timestamp(theirs.Date[0])).dt.days[1:41] / 365
    rate = sc.Curve.from_averages(times, np.log(theirs.BaselEE / theirs.EPE)[1:41] / times)
    write_reports(folder / name, tmp_path, rate=rate)
    ours = pd.read_csv(tmp_path / profile)
    assert (list(ours), list(ours.Date)) == (list(theirs), list(theirs.Date))
    np.testing.assert_allclose(ours.Time, theirs.Time, atol=1e-6)
    for column in set(theirs.columns[3:]) - {"ExpectedCollateral"}:
        np.testing.assert_allclose(ours[column], theirs[column], rtol=0, atol=1e-6 * theirs.EPE.max())
    ours, theirs = pd.read_csv(tmp_path / "xva.csv"), pd.read_csv(folder / "xva.csv")
    assert list(ours) == list(theirs)
    basel = ["BaselEPE", "BaselEEPE"]
    np.testing.assert_allclose(ours[basel], theirs[basel][: 4 if name == "rawcube.csv" else 1], rtol=1e-6)


def test_a_runs_cube_gives_the_runs_exposure(tmp_path):
    market = sc.Market(rate=0.05, date="2024-01-15")
    book = sc.Portfolio([sc.Forward("a", expiry=3, strike=110, netting_set="bank")])
    model = sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7)
    run = sc.simulate(model, DATES[1:], 100, market=market, portfolio=book).compute()
    cube = Cube.of_run(run)
    assert cube.dates.tolist() == DATES.tolist()
    found = write_reports(cube, tmp_path, quantile=book.quantile)
    np.testing.assert_allclose(found.epe, run.epe)
    np.testing.assert_allclose(found.pfe[:, 1:], run.pfe[:, 1:] * run.discount.values)


XVA_INPUTS = {
    "rate": 0.03,
    "counterparty": sc.Credit(hazard=0.02, recovery=0.4),
    "funding": sc.Funding(borrowing=0.02, lending=0.01),
}
XVA_FIGURES = ["CVA", "FCA", "FBA", "BaselEPE", "BaselEEPE"]


def test_collateralised_xva_from_ores_own_cubes(tmp_path):
    run_ore(tmp_path, engine_inputs({"a": "bank", "b": "bank"}, simulated=True))
    terms = {"collateral": sc.Collateral(threshold=2000, independent_amount=500)}
    with pytest.raises(sc.InputError, match="after collateral already"):
        write_reports(tmp_path / "netcube.csv", tmp_path / "twice", **terms)
    with pytest.raises(sc.InputError, match="numeraire"):
        write_reports(tmp_path / "rawcube.csv", tmp_path / "undiscounted", **terms)
    terms["scenario_data"] = tmp_path / "scenariodata.csv"
    theirs = pd.read_csv(tmp_path / "xva.csv")[XVA_FIGURES]
    assert (theirs.iloc[0] > 20).all()
    for name, options in (("netcube", {}), ("rawcube", terms)):
        write_reports(tmp_path / f"{name}.csv", out := tmp_path / name, **XVA_INPUTS, **options)
        ours = pd.read_csv(out / "xva.csv")[XVA_FIGURES]
        np.testing.assert_allclose(ours, theirs[: len(ours)], rtol=1e-5, atol=0.01)
    ours, theirs = (pd.read_csv(each / "exposure_nettingset_bank.csv") for each in (out, tmp_path))
    np.testing.assert_allclose(ours.iloc[:, 3:], theirs.iloc[:, 3:], rtol=1e-4)


def test_ore_itself_reads_a_cube_and_reports_the_same(tmp_path):
    cube = example({"b": "bank", "a": "bank", "c": "fund"})
    write_engine_cube(cube, tmp_path)
    run_ore(tmp_path, engine_inputs(cube.trades))
    held = read_cube(tmp_path / "rawcube.csv")
    assert held.trades == cube.trades
    np.testing.assert_allclose(held.values, cube.values[[1, 0, 2]], rtol=0, atol=5e-5)  # it prints 4 decimals
    write_reports(cube, out := tmp_path / "ours", **XVA_INPUTS)
    for name in ("exposure_nettingset_bank.csv", "exposure_trade_a.csv", "xva.csv"):
        ours, theirs = pd.read_csv(out / name), pd.read_csv(tmp_path / name)
        assert list(ours) == list(theirs)
        figures = XVA_FIGURES if name == "xva.csv" else ["EPE", "ENE", "PFE", "BaselEEE"]
        np.testing.assert_allclose(
            ours[figures], theirs[figures], rtol=0, atol=0.5 if "trade" in name else 0.02
        )
