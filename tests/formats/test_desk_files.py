"""The generated look-alikes of public files, with the readings that their README gives."""

import datetime

import numpy as np
import pytest

import simcal as sc

DAY0 = "2025-03-03"


@pytest.fixture
def folder(shared):
    return shared / "desk_files"


@pytest.mark.parametrize(
    ("name", "options", "maturity", "value"),
    [
        ("curve_in_percent_below_one", {"unit": "%"}, "10Y", 0.0061),
        ("cds_in_percent_below_one", {"unit": "%"}, "1Y", 0.0031),
        ("curve_tenors_across", {"row": DAY0}, "10Y", 0.038),
        ("curve_mo_yr_tenors", {}, "1M", 0.0311),
        ("curve_other_titles", {}, 5, 0.029),
        ("curve_t_df", {}, 5, 0.85),
        ("curve_several_value_columns", {"column": "CDS"}, 5, 0.01047),
        ("cds_names_down_tenors_across", {"row": "ACME"}, "5Y", 0.0074),
    ],
)
def test_curves(folder, name, options, maturity, value):
    assert sc.read_curve(folder / f"{name}.csv", **options)[maturity] == value
    for option in options:
        with pytest.raises(sc.InputError, match=f"give `{option}`"):
            sc.read_curve(folder / f"{name}.csv")


@pytest.mark.parametrize(
    ("name", "columns", "closes"),
    [
        ("closes_zero_volume.csv", None, [102, 103.5, 104]),
        ("closes_change_column.csv", None, [2410.5, 2431]),
        ("closes_dot_for_holiday.csv", None, [1.211, 1.2085]),
        ("closes_polish_titles.csv", {"date": "Data", "fixing": "Zamkniecie"}, [102, 103.5]),
        ("closes_ore_lines.txt", None, [102, 103.5]),
    ],
)
def test_closes(folder, name, columns, closes):
    assert sc.read_fixings(folder / name, columns=columns).to_numpy().T.tolist() == [closes]


@pytest.mark.slow
def test_quotes(folder):
    def read(name, **options):
        return sc.read_quotes(folder / name, **options)

    low = read("rate_in_percent_below_one.csv")
    assert (low.forward[-1], low.market(anchor=False).rate(1)) == pytest.approx((28_930, 0.0035), 1e-4)
    assert read("closes_at_different_times.csv").market(anchor=False).rate(1) == pytest.approx(0.06, abs=5e-4)
    assert str(read("own_date_beside_last_trade.csv").date) == DAY0
    vendor = read("vendor_vols_beside_prices.csv")
    assert (vendor.forward[-1], vendor.discount[-1]) == pytest.approx((539.87, 0.9262), 1e-4)
    assert 365 * read("month_first_dates.csv", date="2025-03-04").expiry[0] == pytest.approx(3)
    with pytest.raises(sc.InputError, match=r'columns={"put_price": "Price"}'):
        read("puts_without_type.csv", date=DAY0)
    assert (
        len(read("puts_without_type.csv", date=DAY0, spot=500, rate=0.04, columns={"put_price": "Price"}))
        == 21
    )
    headed = read("two_title_rows_expiry_in_headings.xlsx", date=DAY0)
    np.testing.assert_allclose([headed.forward, headed.discount], [[3.5] * 10, [1] * 10], 1e-6)


def test_trades_and_sensitivities(folder):
    (forward,) = sc.read_portfolio(folder / "trades_own_titles.csv").trades
    expiry = datetime.date(2026, 3, 3)
    assert forward == sc.Forward("D1", expiry=expiry, quantity=1000, strike=98, netting_set="Fund")
    (ores,) = sc.read_portfolio(folder / "trades_ore.xml").trades
    assert (ores.expiry, ores.quantity, ores.strike, ores.netting_set) == (expiry, 1000, 98, "Fund")
    assert sc.read_crif(folder / "crif.csv") == [("Equity", "Risk_Equity", "ACME", "11", "", "", 2500)]
