import dataclasses

import numpy as np
import pytest

import simcal as sc
from simcal.formats.scenario.book import Book
from simcal.formats.scenario.schema import PortfolioSection
from simcal.market.currencies import Currencies
from simcal.trades.program import Program
from simcal.trades.roll import aged, with_rates_of
from simcal.trades.script import RateProbe, Script

MARKET = sc.Market(spot=100, rate=0.03, date="2024-05-01", currency="USD")
ENDS = ["2024-04-02", "2024-07-02", "2024-10-02"]
TERMS = {"start": "2024-01-02", "expiry": ENDS[-1], "fixings": ENDS, "underlying": "A"}
# It has no coupon and no put, so it is a floating leg until it is called.
NOTE = sc.Autocallable("n", coupon=0, protection_level=0, call_level=9, funding_spread=0.01, **TERMS)
CLOSES = {"A": {"2024-01-02": 100, "2024-04-02": 95}}
RATES = {"USD 3M": {"2024-01-02": 0.02, "2024-04-02": 0.045}}


def payments(trade, market=MARKET):
    trade = trade.dated(market.date)
    trade.terms(script := Script(trade, {"A": market}))
    return [each.amount for each in script.payments]


@pytest.mark.slow
def test_a_notes_period_under_way_pays_its_fixing():
    (note,), _ = sc.roll([dataclasses.replace(NOTE, call_level=None)], CLOSES | RATES, MARKET)
    assert note.current_rate == (0.045,)
    scenario = sc.Scenario({"A": sc.Heston(0.04, 1, 0.04, 0, 0)}, [0.1], market=MARKET)
    first, last = np.exp(-0.03 * np.array([62, 154]) / 365)
    right = (0.045 + 0.01) * 91 / 365 * first + first - last + 0.01 * 92 / 365 * last
    assert sc.Valuation(sc.Portfolio([note]), scenario).day0.value == pytest.approx([-right], rel=1e-5)


@pytest.mark.parametrize("rates", [(), (0.02, 0.045)])
def test_a_wrong_number_of_fixings_is_refused(rates):
    note = dataclasses.replace(NOTE, past_fixings=[100, 95], current_rate=rates).dated(MARKET.date)
    with pytest.raises(sc.InputError, match=f"'n': it has 1 unpaid .* but {len(rates)} in current_rate"):
        Program(note, {"A": MARKET})


def test_a_roll_names_the_missing_series_unless_the_note_has_ended():
    with pytest.raises(sc.InputError, match=r"'n': .* fixed on 2024-04-02, .* no series 'USD 3M'"):
        sc.roll([NOTE], CLOSES, MARKET)
    assert sc.roll([dataclasses.replace(NOTE, call_level=0.9)], CLOSES, MARKET).events == {"n": "called"}


def test_a_contract_needs_each_past_rate_that_it_still_pays_on():
    def compounded(c):  # its periods began before its start, and the first is over
        c.pay(c.expiry, (1 + c.interest(-120 / 365, -29 / 365)) * (1 + c.interest(-29 / 365, 62 / 365, 0.25)))

    (contract,), _ = sc.roll([sc.Contract("c", expiry=1, script=compounded, underlying="A")], RATES, MARKET)
    assert payments(contract) == pytest.approx([(1 + 0.02 * 91 / 365) * (1 + 0.045 / 4)])


def test_a_stated_fixing_of_day_0_moves_the_interest_and_no_bond():
    def both(c):
        c.pay(1, c.interest(0, 1))
        c.pay(1, c.bond(0, 1))

    contract = sc.Contract("c", expiry=1, script=both, current_rate=0.05)
    assert payments(contract) == pytest.approx([0.05, np.exp(-0.03)])


def test_an_aged_note_keeps_its_fixing_and_fixes_a_new_period_on_the_curve():
    note = dataclasses.replace(NOTE, past_fixings=[100, 95], current_rate=0.045, payment_lag_days=5)
    on_curve = np.expm1(0.03 * 92 / 365) * 365 / 92
    for date, days, rates in (
        ("05-02", 1, [0.045]),
        ("07-03", 63, [0.045, on_curve]),
        ("07-09", 69, [on_curve]),
    ):
        markets = {"A": dataclasses.replace(MARKET, date=f"2024-{date}")}
        older = aged(note, markets, Currencies(markets, None), days)
        assert older.current_rate == pytest.approx(rates)
    # Where only the old spots would have called it, the real booking keeps its rate.
    called = aged(dataclasses.replace(note, call_level=1), markets, Currencies(markets, None), days)
    assert (called.current_rate, with_rates_of(older, called)) == ((), older)


def two_currencies(date):
    euros = sc.Market(spot=100, rate=0.01, date=date, currency="EUR")
    return {
        "A": dataclasses.replace(MARKET, date=date),
        "B": euros,
        "USDEUR": dataclasses.replace(euros, spot=0.9, foreign="USD", dividend=0.03),
    }


@pytest.mark.parametrize(
    ("underlying", "own", "base", "fixing", "rate"),
    [
        (["A", "B"], None, "EUR", 0.015, 0.01),
        (["A", "B"], None, "USD", 0.045, 0.03),
        (["A", "B"], "USD", "EUR", 0.045, 0.03),
        (["A"], None, "EUR", 0.045, 0.03),
    ],
)
def test_a_rolled_and_an_aged_note_float_in_the_currency_that_they_pay_in(
    underlying, own, base, fixing, rate
):
    note = dataclasses.replace(NOTE, underlying=underlying, basket="worst", currency=own)
    fixings = CLOSES | RATES | {"B": CLOSES["A"], "EUR 3M": {"2024-04-02": 0.015}}
    (note,), _ = sc.roll([note], fixings, two_currencies("2024-05-01"), currency=base)
    assert note.current_rate == (fixing,)
    later = two_currencies("2024-07-03")
    older = aged(note, later, Currencies(later, base), 63)
    assert older.current_rate == pytest.approx([np.expm1(rate * 92 / 365) * 365 / 92])


@pytest.mark.parametrize(("base", "cause"), [(None, "the markets name several"), ("GBP", "currency must be")])
def test_a_roll_guesses_no_base_currency(base, cause):
    note = dataclasses.replace(NOTE, underlying=["A", "B"], basket="worst")
    with pytest.raises(sc.InputError, match=cause):
        sc.roll([note], CLOSES | RATES | {"B": CLOSES["A"]}, two_currencies("2024-05-01"), currency=base)


def test_an_aged_total_return_swap_floats_in_its_underlyings_currency():
    swap, later = (
        sc.TotalReturnSwap("t", past_fixings=[95], current_rate=0.045, **TERMS),
        two_currencies("2024-07-03"),
    )
    older = aged(swap, later, Currencies(later, "EUR"), 63)
    assert older.current_rate == pytest.approx([np.expm1(0.03 * 92 / 365) * 365 / 92])


def test_a_period_before_the_start_is_looked_for_once(monkeypatch):
    probes = []
    monkeypatch.setattr("simcal.trades.past_resets.RateProbe", lambda *x: probes.append(x) or RateProbe(*x))
    contract = sc.Contract("c", expiry=1, script=lambda c: c.pay(1, c.interest(-29 / 365, 62 / 365)))
    (rolled,), _ = sc.roll([contract], CLOSES | RATES, MARKET)
    assert (rolled.current_rate, len(probes)) == ((0.045,), 1)


def test_a_file_gives_a_note_its_fixing(tmp_path):
    (path := tmp_path / "notes.csv").write_text(
        "id,type,start,expiry,fixings,coupon,protection level,funding spread,past fixings,current rate\n"
        "n,autocallable,-0.25,0.25,1,0,0,1%,100,4.5%\n"
    )
    assert payments(sc.read_portfolio(path).trades[0])[0] == pytest.approx(-0.055 / 2)


def test_a_scenario_file_rolls_in_its_base_currency(tmp_path):
    section = PortfolioSection(file="notes.csv", fixings="past.csv")
    (tmp_path / "notes.csv").write_text(
        "id,type,underlying,basket,start,expiry,fixings,coupon,protection level,funding spread\n"
        "n,autocallable,A B,worst,2024-04-02,2024-07-02,1,0,0,1%\n"
    )
    (tmp_path / "past.csv").write_text("date,A,B,USD 3M,EUR 3M\n2024-04-02,95,95,0.045,0.015\n")
    markets = two_currencies("2024-05-01")
    models = dict.fromkeys(markets, sc.Heston(0.04, 1, 0.04, 0, 0))
    scenario = sc.Scenario(models, [0.1], market=markets, currency="EUR", correlation=np.eye(3))
    portfolio, *_ = Book.in_scenario(section, tmp_path, scenario).portfolio()
    assert portfolio.trades[0].current_rate == (0.015,)
