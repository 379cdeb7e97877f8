import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtr

import simcal as sc

DATES = pd.bdate_range("2024-03-04", periods=12)
SPOTS, LEVELS = 5000 * 1.01 ** np.arange(12), 0.2 + 0.004 * np.arange(12)
RATE, SKEW = 0.04, -0.1


def vol(day, expiry, log_strike):
    """At fixed z it is the same at all expiries."""
    return LEVELS[day] * np.exp(SKEW * log_strike / (LEVELS[day] * np.sqrt(expiry)))


def table(listed=False):
    """Every way to state the quotes. Listed options have fixed dates, and so run down."""
    day, years, z = (each.ravel() for each in np.meshgrid(range(12), [0.2, 0.6, 1.1], np.arange(-8, 7) / 4))
    years = (np.round(365 * years) - (DATES[day] - DATES[0]).days.to_numpy()) / 365 if listed else years
    k, forward = z * LEVELS[day] * np.sqrt(years), SPOTS[day] * np.exp(RATE * years)
    vols = vol(day, years, k)
    columns = {
        "date": DATES[day].strftime("%Y-%m-%d"),
        "expiry": (DATES[day] + pd.to_timedelta(np.round(365 * years), "D")).date if listed else years,
        "spot": SPOTS[day],
        "vol": vols,
        "z": z,
        "moneyness": np.exp(k),
        "spot_moneyness": np.exp(k + RATE * years),
        "forward_delta": ndtr(-k / (vols * np.sqrt(years)) + 0.5 * vols * np.sqrt(years)),
        "strike": forward * np.exp(k),
        "forward": forward,
        "rate": RATE,
    }
    for option in ("call", "put"):
        columns[option] = np.exp(-RATE * years) * sc.black_price(
            vols, forward, columns["strike"], years, option == "call"
        )
    return pd.DataFrame(columns).sort_values("date", kind="stable")


BASIC = ["date", "expiry", "spot", "vol"]


def check(history, days=slice(None), tolerance=2e-4):
    assert history.date.values.tolist() == DATES[days].values.astype("M8[ns]").tolist()
    assert history.spot.values == pytest.approx(SPOTS[days])
    inside = history.implied_vol.sel(z=slice(-1.9, 1.4))
    expected = LEVELS[days, None, None] * np.exp(SKEW * inside.z.values) + 0 * inside.expiry.values[:, None]
    assert inside.values == pytest.approx(expected, abs=tolerance)
    assert history.implied_vol.sel(z=slice(None, -2.1)).isnull().all()


@pytest.mark.parametrize(
    "axis", ["z", "moneyness", "spot_moneyness rate", "forward_delta", "strike forward", "strike rate"]
)
def test_every_kind_of_strike_gives_the_same_history(axis, tmp_path):
    table()[BASIC + axis.split()].to_csv(tmp_path / "h.csv", index=False)
    check(history := sc.read_history(tmp_path / "h.csv"))
    assert history.expiry.values.tolist() == [0.2, 0.6, 1.1]


def test_listed_expiries_are_read_at_usual_ones():
    history = sc.read_history(table(listed=True)[[*BASIC, "strike", "forward"]])
    check(history.sel(expiry=[0.25, 0.5, 0.75, 1]))
    assert history.expiry.max() == 1


def test_a_matrix_by_z_with_tenors(tmp_path):
    wide = table().pivot(index=["date", "spot", "expiry"], columns="z", values="vol").reset_index()
    wide["expiry"] = wide.expiry.map({0.2: "2M", 0.6: "6M", 1.1: "1Y"})
    wide.rename(columns={"expiry": "expiry/z"}).to_csv(tmp_path / "h.csv", index=False)
    check(sc.read_history(tmp_path / "h.csv"), tolerance=1e-9)


@pytest.mark.slow
def test_a_folder_of_prices_with_dates_in_the_names_and_one_bad_file(tmp_path):
    prices = table(listed=True).rename(columns={"call": "call_price", "put": "put_price"})
    (folder := tmp_path / "quotes").mkdir()
    for date, rows in prices.groupby("date"):
        name = f"spx_{date.replace('-', '')}.csv"
        rows[["expiry", "strike", "call_price", "put_price"]].to_csv(folder / name, index=False)
    (folder / "spx_20240304.csv").write_text("The server is down")
    with pytest.raises(sc.InputError, match="give a file of `closes`"):
        sc.read_history(folder)
    pd.DataFrame({"Date": DATES, "Close": SPOTS}).to_csv(tmp_path / "closes.csv", index=False)
    history = sc.read_history(folder, closes=tmp_path / "closes.csv", expiries=["3M", "1Y"])
    check(history, slice(1, None))
    assert "spx_20240304.csv" in history.notes[0]
    assert "Prices are read as European." in history.notes  # the first date settled it for the others
    assert sc.read_history(tmp_path / "closes.csv").spot.values == pytest.approx(SPOTS)


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_the_order_of_rows_and_repeats_of_them_change_nothing(seed):
    rows = table()[[*BASIC, "moneyness"]]
    check(
        sc.read_history(
            pd.concat([rows, rows.sample(200, random_state=seed)]).sample(frac=1, random_state=seed)
        )
    )


@pytest.mark.parametrize("axis", ["moneyness", "strike"])
def test_a_date_with_two_surfaces_is_refused(axis, tmp_path):
    rows = table()[[*BASIC, axis]]
    other = rows[rows.date == "2024-03-06"].eval("vol = 1.1 * vol")
    rows.to_csv(tmp_path / "a.csv", index=False)
    other.to_csv(tmp_path / "b.csv", index=False)
    for source in (tmp_path, pd.concat([rows, other])):
        with pytest.raises(sc.InputError, match="2024-03-06 twice"):
            sc.read_history(source)


def test_a_table_that_lacks_a_column_is_not_taken_for_closes(tmp_path):
    table()[BASIC].to_csv(tmp_path / "h.csv", index=False)
    with pytest.raises(sc.InputError, match="a column for the strike"):
        sc.read_history(tmp_path / "h.csv")
