import dataclasses
import datetime

import numpy as np
import pytest
import xarray as xr
from hypothesis import example, given
from hypothesis import strategies as st
from simm_calibration import calibration

import simcal as sc
from simcal.calibration.quote_fit import fit_quotes

HESTON = 'name = "heston", v0 = 0.04, kappa = 1.5, theta = 0.06, sigma = 0.5, rho = -0.7'
PLAIN = f"""paths = 40
seed = 3
times = [0.5, 2025-01-02]
model = {{ {HESTON} }}
[market]
date = 2024-01-02
spot = 4500.5
rate = 0.02
"""


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def read(text, **files):
        folder = tmp_path_factory.mktemp("scenario")
        for name, content in {"scenario.toml": text, **{f"{n}.csv": c for n, c in files.items()}}.items():
            (folder / name).write_bytes(content.encode())
        return sc.read_scenario(folder / "scenario.toml")

    return read


@pytest.mark.slow
def test_a_file_gives_the_run_of_the_same_call(read):
    model, market = sc.Heston(0.04, 1.5, 0.06, 0.5, -0.7), sc.Market(4500.5, 0.02, date="2024-01-02")
    xr.testing.assert_identical(
        read(PLAIN).simulate(), sc.simulate(model, [0.5, 366 / 365], 40, seed=3, market=market)
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN.replace("\n", "\r\n\r\n"),
        PLAIN.upper(),
        PLAIN.replace(" = ", "\t=\t"),
        PLAIN.replace("0.02", '"2%"').replace("4500.5", '"4.500,50"').replace("0.04", '"0,04"'),
        PLAIN.replace("2024-01-02", '"2 Jan 2024"').replace("2025-01-02", '"02.01.2025"'),
        PLAIN.replace("2024-01-02", "2024-01-02T17:30:00").replace("2025-01-02", '"1Y"'),
        PLAIN.replace("40", "4e1"),
    ],
)
def test_other_spellings_give_the_same_scenario(read, text):
    assert read(text).simulate().recipe == read(PLAIN).simulate().recipe


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seed", "sead", "unknown key 'sead'; the keys allowed here are .*seed"),
        ("spot", "price", "market: unknown key 'price'.*date, spot, rate"),
        ("kappa", "kapa", "model: unknown key 'kapa'.*v0, kappa, theta"),
        ("kappa = 1.5,", "", "model: needs the key kappa"),
        ("-0.7", "-7", "model: rho must be .* at least -1 and at most 1"),
        ("heston", "sabr", "must be one of 'heston', 'rough-bergomi', 'bergomi'"),
        ("paths = 40", "", "needs the key paths"),
        ("paths = 40", "paths = 0", "paths must be a whole number from 1"),
        ("paths = 40", "paths = true", "paths: .*integer"),
        ("seed = 3", "seed = 3\nSeed = 4", "'seed' is given twice"),
        ("0.5, 2025", "1.5, 2025", "times must be strictly increasing"),
        ("0.5, 2025", "-1, 2025", "times: each time.* at least 0 and at most 60"),
        ("date = 2024-01-02", "", r"2025-01-02 needs day 0.*\[market\]"),
        ("2024-01-02", '"03/04/2024"', "market.date: '03/04/2024' may have the day or the month first"),
        ("0.02", "2", r"rate \(0.02 is 2%\)"),
        ("0.02", "0,02", "line 8.*'rate = 0,02'.*decimal point"),
        ("paths", "My scenario\npaths", "line 1.*# before a title"),
        ("seed = 3", "format = 2", "has format 2"),
        ("seed = 3", 'calibrator.name = "fast"', "calibrator must be one of 'direct', 'solver'"),
        ("seed = 3", 'calibrator = { name = "solver", wieghts = "atm" }', "wieghts"),
        ("4500.5", "9" * 400, "market.spot"),
        ("0.02", "9" * 400, "rate"),
        ("0.04", "9" * 400, "v0"),
        ("0.5, 2025", "9" * 400 + ", 2025", "times"),
        ("seed = 3", "seed = " + "9" * 5000, "too many digits"),
        ("2024-01-02", "2263-01-02", "not a date from 1900 to 2200"),
        ("0.02", "{ zero_rates = { 0.5 = 0.02 } }", 'market.rate: .*"1.5" = '),
        ("0.02", '{ swap_rates = { 1Y = 0.02 }, lag = "x" }', "lag must be like 0"),
        ("seed = 3", 'quotes = "spx.csv"', "the quotes set the parameters"),
        ("seed = 3", 'portfolio = "book.csv"', "portfolio: cannot read .*book.csv"),
        ("seed = 3", "seed = " + "[" * 5000, "nested more than 32 deep"),
        ("seed = 3", "a." * 10**5 + "b = 1", "nested more than 32 deep"),
        ("[0.5, 2025-01-02]", "{ every = 1e-9, until = 1 }", "the limit is 25,000"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named(read, old, new, message):
    with pytest.raises(sc.InputError, match=message):
        read(PLAIN.replace(old, new))


@given(
    st.sampled_from(
        [
            "grid",
            "correlation",
            "keep",
            "underlyings",
            "portfolio",
            "calibrator",
            "steps_per_year",
            "chunk_size",
            "calibrator.fixed",
            "calibrator.weights",
            "portfolio.pricing",
            "portfolio.netting_sets.a.collateral",
            "trades.trades",
        ]
    ),
    st.sampled_from(
        ['""', '"x"', "-1", "nan", "true", "[]", "[[1], 2]", "{}", "{ a = 1 }", "[{}]", "12:00:00"]
    ),
)
@example("calibrator", "{}")  # one that is valid, which few draws are
def test_any_value_gives_a_scenario_or_a_clear_error(read, key, value):
    try:
        file = read(f"{key} = {value}\n{PLAIN}")
    except sc.InputError as error:
        assert "scenario.toml" in str(error)  # noqa: PT017
    else:
        assert file.paths == 40


def test_regular_dates_follow_the_calendar_if_there_is_one(read):
    text = PLAIN.replace("[0.5, 2025-01-02]", '{ every = "1M", until = "3M" }')
    np.testing.assert_allclose(read(text).scenario.times * 365, [31, 60, 91])
    np.testing.assert_allclose(read(text.replace("date = 2024-01-02", "")).scenario.times * 12, [1, 2, 3])
    uneven = PLAIN.replace("[0.5, 2025-01-02]", "{ every = 0.4, until = 1 }")
    np.testing.assert_allclose(read(uneven).scenario.times, [0.4, 0.8, 1])


def test_curves_credit_and_dates_as_desks_give_them(read):
    file = read(
        f"""
        paths = 10
        times = {{ every = "3M", until = "6M", calendar = "NYSE" }}
        model = {{ {HESTON} }}
        [market]
        date = 2023-12-29
        rate = {{ swap_rates = "swaps.csv", day_count = "ACT/360", lag = 2 }}
        dividend.zero_rates = {{ "0.5" = "1%", 2025-06-20 = 0.02 }}
        [portfolio]
        netting_sets.default.counterparty = {{ cds = "cds.csv", recovery = 0.4 }}
        trades = [{{ id="a", type="asian", option="c", expiry="6M", strike=1, fixings="every 3M" }}]
        """,
        swaps="Tenor;Rate (%)\n6M;3,8\n2Y;3,1\n",
        cds="maturity,spread (bp)\n1Y,60\n5Y,110\n",
    )
    market = file.scenario.markets["underlying"]
    swaps = sc.swap_curve({"6M": 0.038, "2Y": 0.031}, "2023-12-29", day_count="ACT/360", lag=2)
    np.testing.assert_allclose(market.rate.values, swaps.values)
    assert market.dividend.integral([0.5, 539 / 365]) == pytest.approx([0.005, 0.02 * 539 / 365])
    assert file.portfolio.netting_sets[0].counterparty == sc.Credit(
        cds={"1Y": 0.006, "5Y": 0.011}, recovery=0.4
    )
    # 29 March is Good Friday, and 29 June a Saturday.
    np.testing.assert_allclose(file.scenario.times * 365, [90, 182])
    assert file.portfolio.trades[0].fixings == (datetime.date(2024, 3, 29), 183 / 365)


@pytest.mark.slow
def test_quotes_under_the_users_titles(read):
    rows = "".join(
        f"{days},{100 * k},{0.2 - (k - 100) / 500}\n" for days in (91, 365) for k in (90, 100, 110)
    )
    quotes = 'quotes = { file = "q.csv", columns = { days = "Tage", strike = "Basis / 100", vol = "Vola" } }'
    file = read(
        f"paths = 1\ntimes = 1\nmodel.name = 'heston'\nmarket.spot = 100\n{quotes}",
        q=f"Tage,Basis,Vola\n{rows}",
    )
    assert set(file.fits["underlying"].quotes.strike) == {90, 100, 110}


@pytest.mark.slow
def test_currencies_are_stated_once(read):
    file = read(
        f"""
        paths = 10
        times = [1]
        currency = "EUR"
        driver_correlation = [[1, 0.2], [0.2, 1]]
        rate_correlation = {{ EUR.USD = 0.5, USD.SPX = "30%" }}
        market.date = 2024-03-04
        currencies.EUR = {{ rate = 0.03, rate_model = {{ reversion = 0.03, vol = 0.01 }} }}
        [portfolio]
        first_to_default = true
        own_credit = {{ hazard = 0.01, recovery = 0.4 }}
        netting_sets.default.collateral.currency = "USD"
        netting_sets.default.counterparty = {{ hazard = 0.02, recovery = 0.4, underlying="SPX", jump=-0.2 }}
        trades = [{{ id = "a", type = "swap", expiry = 5, fixings = 5, fixed_rate = "3%", currency = "usd" }}]
        [currencies.USD]
        rate.zero_rates = {{ 1Y = 0.05, 10Y = 0.04 }}
        rate_model = {{ reversion = 0.05, swaption_vols = {{ 1Yx9Y = 0.009, "5Y x 5Y" = 0.008 }} }}
        [underlyings.SPX]
        model = {{ {HESTON} }}
        market = {{ currency = "USD", cash_dividends = "cash.csv" }}
        [underlyings.USDEUR]
        model.name = "heston"
        quotes = "fx.csv"
        market = {{ spot = 0.9, foreign = "USD" }}
        """,
        cash="Ex-date,Amount\n2024-02-15,1\n2024-05-16,2\n",
        fx="tenor,ATM,25RR,25BF\n3M,8,0.5,0.2\n1Y,9,0.6,0.3\n",
    )
    spx, fx = file.scenario.markets.values()
    assert (spx.currency, spx.cash_dividends, fx.currency, fx.rate) == ("USD", ((73 / 365, 2),), "EUR", 0.03)
    assert (fx.dividend, fx.foreign_rate_model, fx.rate_model) == (
        spx.rate,
        spx.rate_model,
        sc.HullWhite(0.03, 0.01),
    )
    (terms,), (swap,) = file.portfolio.netting_sets, file.portfolio.trades
    assert (terms.collateral.currency, terms.counterparty.underlying, swap.currency) == ("USD", "SPX", "USD")
    assert file.portfolio.first_to_default
    assert spx.rate_model.swaption_vol(spx.rate, 5, 5) == pytest.approx(0.008)


def test_initial_margin(read):
    text = f"""{PLAIN}[portfolio]
        trades = [{{ id = "a", type = "forward", expiry = 1, strike = 1 }}]
        netting_sets.default.collateral = {{ balance = 5, initial_margin = MARGIN }}"""

    def collateral(margin, **files):
        return read(text.replace("MARGIN", margin), **files).portfolio.netting_sets[0].collateral

    assert collateral('{ quantile = "97.5%" }') == sc.Collateral(
        balance=5, initial_margin=sc.VarMargin(0.975)
    )
    simm = collateral('{ simm = "simm.csv", buckets.SPX = 11 }', simm=calibration()).initial_margin
    assert simm.buckets == {"SPX": "11"}


def test_past_fixings_roll_the_book(read):
    file = read(
        PLAIN.replace("seed = 3", 'underlying = "X"')
        + '[portfolio]\nfile = "book.csv"\nfixings = "past.csv"',
        book="id,type,expiry,strike,option,fixings\na,call,2023-12-15,1,,\n"
        "b,asian,2024-06-03,1,c,2023-12-01 2024-06-03",
        past="date,X\n2023-12-01,4400\n",
    )
    assert (file.events, file.portfolio.trades[0].past_fixings) == ({"a": "expired"}, (4400,))


def test_underlyings_share_the_market_and_trades_come_inline_and_from_a_file(read):
    file = read(
        f"""
        paths = 10
        times = [1]
        correlation = [[1, 0.8], [0.8, 1]]
        market.rate = {{ times = [1, 2], averages = [0.01, 0.02] }}
        underlyings.SPX = {{ model = {{ {HESTON} }}, market.spot = 4000 }}
        underlyings.Dax.model = {{ name = "Rough Bergomi", xi = 0.04, eta = 1.9, rho = -0.9, hurst = 0.1 }}
        [portfolio]
        file = "book.csv"
        trades = [{{ id = "b", type = "put", underlying = "Dax", expiry = 1, strike = 1, netting_set = "X" }}]
        netting_sets.X.collateral = {{ threshold = 5, own_threshold = inf, flows = "Paid" }}
        """,
        book="id,type,underlying,expiry,strike,netting_set\na,call,SPX,1,4000,X\n",
    )
    assert [market.spot for market in file.scenario.markets.values()] == [4000, 100]
    assert file.scenario.markets["Dax"].discount(2) == pytest.approx(np.exp(-0.04))
    assert [(trade.id, trade.underlying) for trade in file.portfolio.trades] == [("a", "SPX"), ("b", "Dax")]
    assert file.portfolio.netting_sets[0].collateral == sc.Collateral(
        threshold=5, own_threshold=np.inf, flows="paid"
    )


@pytest.mark.slow
def test_a_model_fitted_to_spx_has_its_forwards_and_a_piecewise_curve(read, shared):
    path = shared / "market" / "spx_implied_vol_20230215.csv"
    quotes = sc.read_quotes(path)
    times, first = np.unique(quotes.expiry, return_index=True)
    file = read(f"paths = 8\ntimes = {times.tolist()}\nmodel.name = 'rough-bergomi'\nquotes = '{path}'")
    run = file.simulate()
    np.testing.assert_allclose(run.forward[0], quotes.forward[first], rtol=1e-12)
    assert len(file.scenario.models["underlying"].xi.values) > 5
    assert file.scenario.date == datetime.date(2023, 2, 15)
    assert run.sizes["quote"] == 6749
    assert (
        (run.quote_bid_vol <= run.quote_surface_vol) & (run.quote_surface_vol <= run.quote_ask_vol)
    ).mean() > 0.99


def test_a_grid_of_tenors_and_deltas(read):
    file = read('grid = { expiries = ["3M", 1], delta = [-0.25, "50%", 0.25] }\n' + PLAIN)
    assert file.scenario.grid == sc.Grid([0.25, 1], delta=[-0.25, 0.5, 0.25])


@pytest.mark.slow
def test_a_curve_of_any_name_is_fitted_to_quotes():
    @dataclasses.dataclass(frozen=True)
    class Levels(sc.Model):
        variance: float = sc.parameter(1e-4, 1, 1, power=2, curve=True)

        def implied_vol(self, expiry, moneyness):
            total = sc.Curve.of("variance", self.variance, 0, 1).integral(expiry)
            return np.sqrt(total / expiry) * np.ones_like(moneyness)

    quotes = sc.Quotes(expiry=[[1], [2]], strike=[90, 100, 110], forward=100, vol=[[0.2], [0.25]])
    assert fit_quotes(quotes, Levels, anchor=False).model.variance.values == pytest.approx([0.04, 0.085])


BOOK = '[portfolio]\ntrades = [{ id = "a", type = "forward", expiry = 1, strike = 1 }]\n'


def test_a_curve_file_gives_day_0s_row_and_the_column_of_its_kind(read):
    def rate(value, text):
        return read(PLAIN.replace("0.02", value), c=text).scenario.markets["underlying"].rate

    history = "Date,1 Yr,5 Yr\n01/03/2024,7,7\n01/02/2024,0.2,0.4\n"
    expected = sc.zero_curve({"1Y": 0.002, "5Y": 0.004}, "2024-01-02")
    assert rate('{ zero_rates = { file = "c.csv", unit = "%" } }', history) == expected
    with pytest.raises(sc.InputError, match=r'may mean 40% or 0.4%.*{ file = "c.csv", unit = '):
        rate('{ zero_rates = "c.csv" }', history)
    with pytest.raises(sc.InputError, match="no curve of day 0, 2024-01-02"):
        rate('{ zero_rates = "c.csv" }', "date,tenor,rate\n2023-12-29,1Y,2\n2023-12-29,5Y,2")
    assert rate('{ zero_rates = "c.csv" }', "tenor,DF,zero (%)\n1Y,0.99,0.2\n5Y,0.98,0.4") == expected
    with pytest.raises(sc.InputError, match="holds discount factor values, where rate values are needed"):
        rate('{ zero_rates = "c.csv" }', "tenor,discount factor\n1Y,0.97\n5Y,0.85")


def test_cds_by_name_and_by_upfront(read):
    def credit(table, text=""):
        file = read(f"{PLAIN}{BOOK}netting_sets.default.counterparty = {{ {table} }}", c=text)
        return file.portfolio.netting_sets[0].counterparty

    names = "Ticker,Spread1y,Spread5y,Recovery\nACME,0.27%,0.74%,40%\nBOLT,,1.6%,25%"
    assert credit('cds = { file = "c.csv", row = "BOLT" }', names) == sc.Credit(
        cds={"5Y": 0.016}, recovery=0.25
    )
    hazards = sc.hazard_curve({"1Y": -0.005, "5Y": 0.02}, 0.4, 0.02, "2024-01-02", coupon=0.01)
    for found in (
        credit('cds = { 1Y = "-0.5%", 5Y = 0.02 }, coupon = "100bp", recovery = 0.4'),
        credit('cds = "c.csv"', "tenor,coupon,upfront (%),recovery\n1Y,100,-0.5,40\n5Y,100,2,40"),
    ):
        assert sc.hazard_curve(found.cds, 0.4, 0.02, "2024-01-02").values == pytest.approx(hazards.values)
    with pytest.raises(sc.InputError, match=r'may be a percentage: write "0\.45%", or else "45%"'):
        credit("cds = { 1Y = 0.3, 5Y = 0.45 }, recovery = 0.4")
    assert credit("cds = { 1Y = 0.45, 5Y = 0.35 }, recovery = 0.4").cds[0] == ("1Y", 0.45)


@pytest.mark.parametrize(
    ("fixings", "text"),
    [
        ('"past.csv"', "Date,Open,Close\n2023-12-01,1,4400"),
        ('"past.csv"', "20231201 EQ-x 4400\n20231201 EQ-Y 1"),
        ('[{ file = "past.csv", underlying = "X", day_first = true }]', "DATE,SP500\n01/12/2023,4400"),
    ],
)
def test_closes_come_under_the_scenarios_names(read, fixings, text):
    file = read(
        PLAIN.replace("seed = 3", 'underlying = "X"')
        + f'[portfolio]\nfile = "book.csv"\nfixings = {fixings}\ncolumns.id = "Nr"\nignore = ["Ref"]',
        book="Nr,Ref,type,expiry,strike,option,fixings\nb,r,asian,2024-06-03,1,c,2023-12-01 2024-06-03",
        past=text,
    )
    assert file.portfolio.trades[0].past_fixings == (4400,)


def test_five_faults_in_four_files_are_told_at_once(read):
    with pytest.raises(sc.InputError) as error:
        read(
            PLAIN.replace("0.02", '{ zero_rates = "rates.csv" }')
            + '[portfolio]\nfile = "book.csv"\nfixings = "past.csv"\nfunding = { borrowing = 0.01 }',
            rates="tenor,rate\n1Y,x1\n2Y,0.02",
            book="id,type,expiry,strike\na,call,1,x\nb,call,1,9\nc,cal,1,9",
            past="date,X\n2023-12-01,-1",
        )
    places = [
        "5 faults",
        "rates.csv, row 2",
        "book.csv, row 2",
        "book.csv, row 4",
        "past.csv, row 2",
        "funding",
    ]
    assert all(place in line for place, line in zip(places, str(error.value).split("\n"), strict=True))
