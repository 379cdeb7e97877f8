import dataclasses
import datetime
import importlib.util
import pickle
import re
import subprocess
import sys

import flat_market
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ore_inputs import xml
from ore_trades import (
    BUY_DOLLARS,
    BUY_EUROS,
    CALL,
    EQUITIES,
    EXOTICS,
    EXPIRY,
    LATE,
    SHARE,
    VANILLAS,
    barrier,
    option,
    portfolio,
    premiums,
    rules,
    trade,
)

import simcal as sc
from simcal.formats.fixings import read_ore_fixings, under_names
from simcal.formats.ore import read_ore_portfolio, read_ore_trades
from simcal.formats.ore.schedules import CALENDARS

MARKET = flat_market.markets(EQUITIES, ["EURUSD"])
ALL = VANILLAS | EXOTICS


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("ore") / "portfolio.xml"

    def saved(text):
        path.write_text(text)
        return path

    return saved


def averaged_on(schedule):
    late = option(PayoffType="Asian", ExerciseDates=xml("ExerciseDate", "2045-01-01"))
    return trade("EquityAsianOption", late, schedule, **CALL)


def test_a_forward_becomes_a_portfolio(saved):
    sold = trade("EquityForward", LongShort="Short", Maturity="03/04/2026", **CALL)
    sets = [sc.NettingSet("N", collateral=sc.Collateral())]
    book = read_ore_portfolio(saved(portfolio(f=sold)), sets, quantile=0.9)
    fields = {"strike": 95, "quantity": -1000, "underlying": "A", "currency": "EUR", "netting_set": "N"}
    assert book.trades == (sc.Forward("f", expiry=datetime.date(2026, 4, 3), **fields),)
    assert (book.netting_sets, book.quantile) == (tuple(sets), 0.9)


@pytest.mark.slow
def test_every_type_has_ores_value_under_flat_vols(tmp_path):
    ores = flat_market.ores_values(tmp_path, portfolio(**ALL), EQUITIES, samples=20_000)
    found = read_ore_trades(tmp_path / "portfolioFile", market=MARKET)
    assert not found.left_to_ore
    ours = flat_market.simcals_values(found.read, MARKET)
    for id in VANILLAS:
        assert ours.value[id] == pytest.approx(ores[id], rel=1e-4), id
    for id in EXOTICS:
        assert ours.value[id] == pytest.approx(ores[id], rel=0.01, abs=3 * ours.error[id]), id


@pytest.mark.slow
def test_a_forward_starting_variance_swap_pays_for_each_of_its_returns(saved):
    """ORE's engine counts two days too few for such a swap, so the reference is the formula."""
    terms = {
        "Currency": "EUR",
        "Strike": 0.2,
        "Calendar": "WeekendsOnly",
        "LongShort": "Long",
        "Notional": 1000,
    }
    swap = trade("EquityVarianceSwap", SHARE, StartDate="2025-03-03", EndDate="2025-06-02", **terms)
    read = read_ore_trades(saved(portfolio(v=swap))).read
    variance, discount = 0.25**2 * 91 / 365 * 252 / 65, np.exp(-0.025 * 112 / 365)
    in_euros = 1000 / (2 * 20) * (1e4 * variance - 20**2) * discount
    assert flat_market.simcals_values(read, MARKET).value["v"] == pytest.approx(1.18 * in_euros, rel=2e-3)


@pytest.mark.slow
def test_contracts_that_pay_between_fixings_and_abroad_are_martingales(saved):
    chosen = {id: ALL[id] for id in ("tarf_in_points", "period_decumulator", "worst_of", "fx_put")}
    trades = read_ore_trades(saved(portfolio(**chosen)), market=MARKET).trades
    closes = {name: flat_market.closes(each.spot) for name, each in MARKET.items()}
    book = sc.Portfolio(sc.roll(trades, closes, MARKET).trades)
    models = dict.fromkeys(MARKET, sc.Heston(0.02, 1, 0.02, 0, 0))
    scenario = sc.Scenario(models, [0.2, 0.4, 1.1], market=MARKET, correlation=np.eye(4))
    run = sc.Valuation(book, scenario).run(1024).to_dataset()
    assert (abs(run.drift) <= 4 * run.drift_error + 0.02 * abs(run.trade_value.isel(time=0))).all()
    assert not run.trade_value.isel(time=-1).any()


def test_two_readings_are_equal_and_can_go_to_a_cluster(saved):
    first, second = (read_ore_trades(saved(portfolio(**ALL)), market=MARKET).trades for _ in range(2))
    assert first == second == pickle.loads(pickle.dumps(first))


def test_no_field_is_ignored(saved):
    """A new field is put into each element of each trade in turn."""
    changed = {
        f"{id} {place.start()}": (data[: place.start()] + "<Twist>2</Twist>" + data[place.start() :], kind)
        for id, (data, kind) in ALL.items()
        for place in re.finditer("(?<=>)</", data)
    }
    found = read_ore_trades(saved(portfolio(**changed)), market=MARKET)
    assert len(changed) > 150
    assert not found.read
    assert all(reason.endswith("Twist") for reason in found.left_to_ore.values())


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(sorted(ALL)),
    st.data(),
    st.sampled_from(["", "0", "-1", "x", "1e999", "0D", "1900-01-01"]),
)
def test_a_bad_field_gives_a_reason_and_no_crash(saved, id, choices, text):
    data, kind = ALL[id]
    start, end = choices.draw(st.sampled_from([each.span() for each in re.finditer("(?<=>)[^<]+", data)]))
    found = read_ore_trades(saved(portfolio(t=(data[:start] + text + data[end:], kind))), market=MARKET)
    assert [*found.read, *found.left_to_ore] == ["t"]


@pytest.mark.parametrize(
    ("booked", "reason"),
    [
        (trade("Swaption", Strike=1), "does not read the type Swaption"),
        (trade("FxOption", option("Long", "Call", LATE), **BUY_DOLLARS), "over a week after its expiry"),
        (
            trade("FxEuropeanBarrierOption", option(), barrier("UpAndIn", 1, Rebate=5), **BUY_EUROS),
            "Rebate '5'",
        ),
        (
            trade("FxDoubleBarrierOption", option(), barrier("KnockIn", 1, 2, Rebate=5), **BUY_EUROS),
            "Rebate '5'",
        ),
        (
            trade("EquityForward", LongShort="L", Maturity=EXPIRY, StrikeCurrency="USD", **CALL),
            "in EUR and USD",
        ),
        (trade("EquityOption", option(Style="Bermudan"), **CALL), "Style 'Bermudan'"),
        (trade("EquityOption", option(), **CALL | {"Currency": "GBp"}), "'GBp' is not the code of a major"),
        (trade("EquityOption", option(), **CALL | {"Strike": "1,250"}), "Strike '1,250' is not a number"),
        (
            trade("EquityOption", option(), **CALL, StrikeCurrency="EUR"),
            "a composite unless A is priced in EUR",
        ),
        (
            trade("EquityOption", option(ExerciseDates=2 * xml("ExerciseDate", EXPIRY)), **CALL),
            "ExerciseDate",
        ),
        (trade("EquityOption", option(), xml('Strike startDate="2025-01-01"', "9"), **CALL), "Data/Strike"),
        (
            trade("EquityBarrierOption", option(), barrier("UpAndIn", 99), **CALL, StartDate=EXPIRY),
            "a `date`",
        ),
        (
            trade("FxBarrierOption", option(), barrier("UpAndIn", 1, Rebate=5), **BUY_DOLLARS),
            "its rebate is in",
        ),
        (averaged_on(rules("ObservationDates", "2025-01-02", EXPIRY, "1M", "Mars")), "the calendar 'Mars'"),
    ],
)
def test_a_trade_is_left_to_ore_with_the_reason(saved, booked, reason):
    path = saved(portfolio(good=ALL["forward"], bad=booked))
    found = read_ore_trades(path)
    assert [each.id for each in found.trades] == ["good"]
    assert reason in found.left_to_ore["bad"]
    with pytest.raises(sc.InputError, match=f"(?s)1 of its 2 trades.*bad: .*{re.escape(reason)}"):
        read_ore_portfolio(path)


def test_a_scenario_file_refuses_a_seasoned_barrier_without_its_past_closes(saved, tmp_path):
    knock_in = trade(
        "EquityBarrierOption", option(), barrier("DownAndIn", 90), **CALL, StartDate="2025-02-06"
    )
    (tmp_path / "closes.csv").write_text("date,A\n2025-02-06,100\n2025-02-07,89\n")
    text = f"""paths = 64\ntimes = [1]\nunderlying = "A"\nmarket = {{ date = 2025-02-10, currency = "EUR" }}
        model = {{ name = "heston", v0 = 0.04, kappa = 1, theta = 0.04, sigma = 0.3, rho = 0 }}
        portfolio.file = '{saved(portfolio(old=knock_in))}'\n"""
    (path := tmp_path / "scenario.toml").write_text(text)
    with pytest.raises(sc.InputError, match=r"'old'.* may have been hit before day 0: .*`fixings`"):
        sc.read_scenario(path)
    path.write_text(text + 'portfolio.fixings = "closes.csv"')
    assert sc.read_scenario(path).portfolio.trades[0].knocked


def test_a_basket_swaps_period_under_way_pays_its_fixing_by_its_day_count(saved):
    market = {name: dataclasses.replace(each, date="2025-03-03") for name, each in MARKET.items()}
    fixings, text = {"EUR 3M": {"2025-02-12": 0.04}}, portfolio(swap=ALL["worst_of"])
    (swap,), _ = sc.roll(read_ore_trades(saved(text), market=market).trades, fixings, market)
    (swap := swap.dated(datetime.date(2025, 3, 3))).terms(script := sc.Script(swap, market))
    assert script.payments[1].amount == pytest.approx(-(0.04 + 0.01) * 89 / 360)
    overnight = read_ore_trades(saved(text.replace("EURIBOR-3M", "ESTER-1D")), market=market).trades
    with pytest.raises(sc.InputError, match="overnight rate has been compounding since 2025-02-12"):
        sc.roll(overnight, fixings, market)


def test_a_projects_fixings_give_a_basket_swap_its_past_rate(saved, tmp_path):
    market = {name: dataclasses.replace(each, date="2025-03-03") for name, each in MARKET.items()}
    (prices := tmp_path / "prices.txt").write_text("20250212 EQ-A 100\n20250212 FX-ECB-EUR-USD 1.1\n")
    (rates := tmp_path / "rates.txt").write_text(
        "20250211 EUR-EURIBOR-3M -0.001\n20250212 EUR-EURIBOR-3M 0.04\n20250212 EUR-EURIBOR-6M 0.05\n"
        "20250212 EUR-ESTER -0.002\n"
    )

    def rolled():
        fixings = read_ore_fixings([prices, rates])
        trades = read_ore_trades(saved(portfolio(swap=ALL["worst_of"])), market=market).trades
        return sc.roll(trades, under_names(fixings, market), market).trades[0]

    assert list(rolled().current_rate) == [0.04]
    assert read_ore_fixings([prices]).equals(sc.read_fixings(prices))
    rates.write_text("20250212 EUR-EURIBOR-3M 0.04\n20250212 EUR-LIBOR-3M 0.041\n")
    with pytest.raises(sc.InputError, match="no series 'EUR 3M'"):
        rolled()


def test_a_pair_takes_the_markets_name_and_direction(saved):
    path = saved(portfolio(call=trade("FxOption", option(), **BUY_EUROS)))
    (usual,) = read_ore_trades(path).trades
    assert (usual.underlying, usual.option, usual.strike, usual.quantity) == ("EURUSD", "call", 1.15, 1e6)
    (put,) = read_ore_trades(path, market={"dollar": sc.Market(0.9, currency="EUR", foreign="USD")}).trades
    assert (put.underlying, put.option, put.strike, put.quantity) == ("dollar", "put", 1e6 / 1.15e6, 1.15e6)
    assert "no FX rate between EUR and USD" in read_ore_trades(path, market={}).left_to_ore["call"]


def test_premiums_that_are_paid_are_left_out(saved):
    paid = premiums((1, "USD", "2025-02-10"), (2, "USD", "2025-02-11"), (3, "EUR", "2025-02-12"))
    path = saved(portfolio(c=trade("FxOption", option("Short", "Call", paid), **BUY_EUROS)))
    call, payment = read_ore_trades(path, market=MARKET).read["c"]
    assert (call.premium, payment.id, payment.quantity, payment.currency) == (-2, "c/premium 1", 3, "EUR")


def test_envelopes(saved):
    def read(*children, **fields):
        return read_ore_trades(saved(portfolio(xml("Envelope", *children, **fields), f=ALL["forward"])))

    assert read(CounterParty="Bank", NettingSetId="").trades[0].netting_set == "Bank"
    details = xml("NettingSetDetails", NettingSetId="N", AgreementType="ISDA")
    assert read(details, xml("AdditionalFields", desk="a")).trades[0].netting_set == "N/ISDA"
    assert "discount_curve" in read(xml("AdditionalFields", discount_curve="X")).left_to_ore["f"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("<ORE/>", "starts with <ORE>"),
        ("<Portfolio/>", "has 0 <Trade>"),
        ("<Portfolio><Trade>", "not well-formed"),
        (portfolio(a=ALL["put"], b=ALL["put"]).replace('"b"', '"a"'), "trade 2 needs an id of its own"),
        (portfolio(a=ALL["put"], b=ALL["put"]).replace(">X<", ">Y<", 1), "two counterparties, Y and X"),
    ],
)
def test_a_bad_file_is_refused(saved, text, problem):
    with pytest.raises(sc.InputError, match=problem):
        read_ore_trades(saved(text))


@pytest.mark.slow
def test_schedules_and_calendars_are_ores(saved):
    if not importlib.util.find_spec("ORE"):
        pytest.skip("open-source-risk-engine is not installed")
    names = [name for each in CALENDARS.values() for name in each.split()] + ["US,TGT", "NullCalendar"]
    cases = [("2024-01-01", "2027-12-25", "1D", name, "F", "F", "Forward") for name in names]
    cases += [
        (start, "2027-05-30", every, "TARGET", *rolls.split(), rule)
        for start, every in (("2025-01-31", "1M"), ("2025-03-01", "2W"), ("2024-08-31", "6M"))
        for rolls in ("MF U", "P F", "U MF", "F P")
        for rule in ("Forward", "Backward")
    ]
    script = """import ORE as o, sys
readers = 2 * [o.parseDate] + [o.parsePeriod, o.parseCalendar] + 2 * [o.parseBusinessDayConvention]
for *words, rule in map(str.split, sys.stdin):
    terms = [read(word) for read, word in zip(readers, words)]
    print(*(day.ISO() for day in o.Schedule(*terms, getattr(o.DateGeneration, rule), False)))"""
    lines = "\n".join(map(" ".join, cases))
    ores = subprocess.check_output([sys.executable, "-c", script], input=lines, text=True).splitlines()
    asians = {
        " ".join([*terms, roll, last, rule]): averaged_on(
            rules("ObservationDates", *terms, Convention=roll, TermConvention=last, Rule=rule)
        )
        for *terms, roll, last, rule in cases
    }
    for asian, line in zip(read_ore_portfolio(saved(portfolio(**asians))).trades, ores, strict=True):
        assert list(map(str, asian.fixings)) == line.split(), asian.id
