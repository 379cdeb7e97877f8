"""A what-if's charge and its usage of limits, against a full run of the changed book."""

import dataclasses

import numpy as np
import pytest
import xarray as xr
from simm_calibration import calibration
from stand_ins import HESTON, Smoother

import simcal as sc

pytestmark = pytest.mark.slow
CREDIT = sc.Credit(hazard=0.02, recovery=0.4)
GROUP = sc.Counterparty("Group", limits={"6M": 900, "1Y": 500})
BANK = sc.Counterparty("Bank", GROUP, {"1Y": 300}, credit=CREDIT)
FUND = sc.Counterparty("Fund", GROUP, credit=CREDIT)
OTHER = sc.Counterparty("Other", limits={"3M": 50, "9M": 50}, credit=CREDIT)
WORLD = {
    "model": dict.fromkeys("ABC", HESTON),
    "times": [0.5, 1.0],
    "market": sc.Market(100, 0.02),
    "driver_correlation": 0.5 + 0.5 * np.eye(3),
    "steps_per_year": 12,
}
SETTINGS = {
    "own_credit": sc.Credit(hazard=0.01, recovery=0.4),
    "funding": sc.Funding(borrowing=0.01, lending=0.005),
    "pricing": sc.Pricing(pilot_paths=128, inner_paths=32, inner_steps_per_year=12),
    "capital": sc.Capital(cost=0.1),
}
ADJUSTMENTS = {"cva": 1, "dva": -1, "fva": 1, "mva": 1, "colva": 1, "kva": 1}


def forward(id, home, **terms):
    return sc.Forward(id, netting_set=home, **{"expiry": 0.9, "strike": 90, "underlying": "A"} | terms)


def trades_of(home):
    note = {"fixings": 3, "coupon": 0.03, "protection_level": 0.8, "quantity": -200, "netting_set": home}
    return [
        forward(f"{home} large", home, quantity=20, expiry=0.95),
        sc.European(f"{home} put", expiry=0.6, strike=95, option="put", underlying="B", netting_set=home),
        sc.Autocallable(f"{home} note", expiry=0.9, underlying="B", **note),
    ]


def simulate(book, store=None, world=WORLD):
    run = sc.simulate(
        **world,
        paths=96,
        calibrator=Smoother(),
        portfolio=book,
        chunk_size=64 if store else 96,  # a reference is quickest in one chunk
        store=store,
        keep=store and [],
    )
    return run.drop_dims("path").compute() if store is None else run


def quote(run, book, trades=(), world=WORLD, **options):
    return sc.what_if(run, sc.Scenario(**world), trades, portfolio=book, calibrator=Smoother(), **options)


def rerun(book, trades=(), unwind=(), netting_sets=(), world=WORLD):
    after = [each for each in book.trades if each.id not in unwind] + list(trades)
    terms = {each.id: each for each in (*book.netting_sets, *netting_sets)}
    return simulate(dataclasses.replace(book, trades=after, netting_sets=[*terms.values()]), world=world)


def check(table, run, full):
    """Check each adjustment and the charge, for the netting sets that were there before."""
    sets = [id for id in table.netting_set.values if id in run.netting_set]
    table, run, full = (each.sel(netting_set=sets) for each in (table, run, full))
    names = [name for name in ADJUSTMENTS if name in run and run[name].fillna(0).any()]
    for name in (*names, "peak_pfe"):
        np.testing.assert_allclose(
            table[name].sel(case="after"), full[name], rtol=2e-5, atol=1e-9, err_msg=name
        )
    charge = sum(ADJUSTMENTS[name] * (full[name] - run[name]).fillna(0) for name in names)
    np.testing.assert_allclose(table.charge, charge, rtol=1e-3, atol=1e-6)


@pytest.fixture(scope="module")
def simm(tmp_path_factory):
    (path := tmp_path_factory.mktemp("simm") / "simm.xml").write_text(calibration())
    return path


@pytest.fixture(scope="module")
def book(simm):
    margin = sc.Simm(simm, buckets={"A": 11, "B": 5, "C": 5}, threshold=100)
    sets = [
        sc.NettingSet("plain", FUND),
        sc.NettingSet("spread", BANK, sc.Collateral(spread=0.01)),
        sc.NettingSet("simm", CREDIT, sc.Collateral(initial_margin=margin)),
        sc.NettingSet("other", OTHER),
    ]
    trades = [each for terms in sets[:3] for each in trades_of(terms.id)]
    return sc.Portfolio([*trades, forward("other", "other", expiry=0.4)], sets, **SETTINGS)


@pytest.fixture(scope="module")
def run(book, tmp_path_factory):
    return simulate(book, tmp_path_factory.mktemp("stored") / "run.zarr")


def test_the_charge_has_every_adjustment_and_the_limits_are_those_of_a_full_run(run, book):
    new = [forward(f"new {home}", home, underlying="C", quantity=4) for home in ("spread", "simm")]
    change = {"trades": new, "unwind": ["spread put", "simm note"]}
    table, full = quote(run, book, **change), rerun(book, **change)
    assert (table.revalued, table.netting_set.values.tolist()) == ([], ["spread", "simm"])
    check(table, run, full)
    moves = table.sel(case="change")
    assert min(abs(moves.colva[0]), abs(moves.kva).min(), abs(moves.mva[1])) > 0.01
    assert (table.kva_change_error > 0).all()
    np.testing.assert_allclose(table.ead[1], full.ead.sel(netting_set=table.netting_set)[:, 0], rtol=1e-5)
    # The group's set that is not traded in counts too. The run has more buckets, for another client's limits.
    assert table.counterparty.values.tolist() == ["Group", "Bank"]
    for case, whole in (("before", run), ("after", full)):
        usage = whole.limit_usage.sel(counterparty=table.counterparty)
        expected = [usage.sel(bucket=ends).max("bucket") for ends in (["3M", "6M"], ["9M", "1Y"])]
        np.testing.assert_allclose(table.limit_usage.sel(case=case).T, expected, rtol=2e-5)


def test_only_the_new_trades_underlying_is_simulated_for_a_set_under_simm(book, tmp_path, monkeypatch):
    book = dataclasses.replace(book, trades=trades_of("simm"), capital=None)
    run, stepped, steps = simulate(book, tmp_path), set(), sc.Scenario.steps

    def noted(scenario, paths, at=(), names=None):
        stepped.update(names if paths != 1 else ())  # one path of each tells whether the run is outdated
        return steps(scenario, paths, at, names)

    monkeypatch.setattr(sc.Scenario, "steps", noted)
    assert quote(run, book, [forward("new", "simm", underlying="C")]).mva[2] > 0
    assert stepped == {"C"}


def test_a_new_client_past_the_horizon_breaches_its_groups_last_tenor(run, book):
    client = sc.NettingSet("new", sc.Counterparty("New", GROUP, {"1Y": 40}, credit=CREDIT))
    trade = forward("new", "new", expiry=1.5, underlying="C", quantity=2)
    table = quote(run, book, [trade], netting_sets=[client])
    assert table.revalued == []
    assert table.limit_usage.sel(bucket="later").values[:2].tolist() == [[0, 0], [np.inf, np.inf]]
    assert not table.limit_usage.sel(counterparty="New", case="before").any()
    longer = rerun(book.with_trades([trade], netting_sets=[client]), world=WORLD | {"times": [0.5, 1, 1.5]})
    for name in ("cva", "kva"):
        error = np.hypot(table[f"{name}_change_error"], longer[f"{name}_error"])
        assert abs(table[name][1] - longer[name]) < 3 * error < 0.3 * longer[name]
    assert table.notional == 200
    assert table.running_spread == table.running_charge / 200


def test_a_set_that_must_be_valued_again_joins_those_that_need_not(run, book):
    margined = sc.NettingSet("spread", BANK, sc.Collateral(margin_period_days=5))
    change = {"trades": [forward("new", "spread")], "unwind": ["plain put"], "netting_sets": [margined]}
    table, full = quote(run, book, **change), rerun(book, **change)
    assert (table.revalued, table.reasons) == (["spread"], ["its margin period changes"])
    check(table, run, full.assign(colva=0 * full.cva))
    peaks = table.counterparty_bucket_pfe.sel(case="after").max("bucket")
    np.testing.assert_allclose(peaks, full.counterparty_peak_pfe.sel(counterparty=peaks.counterparty), 2e-5)


def test_other_terms_of_capital_or_limits_are_not_mixed_with_the_runs(run, book):
    new = [forward("new", "other", expiry=0.4)]
    dearer = quote(run, dataclasses.replace(book, capital=sc.Capital(cost=0.2)), new)
    assert dearer.reasons == ["the terms of capital are not the run's"]
    assert dearer.kva[0].item() == pytest.approx(2 * run.kva.values[-1])
    firm = dataclasses.replace(OTHER, limits={"1M": 10, "1Y": 50})
    stricter = quote(run, book, new, netting_sets=[sc.NettingSet("other", firm)])
    assert stricter.reasons == ["the run lacks a tenor of the limits"]
    first = stricter.sel(bucket="1M", counterparty="Other")
    assert first.limit.values[:2].tolist() == [50, 10]
    # The same trade again, under a fifth of the limit.
    assert first.limit_usage[1].item() == pytest.approx(10 * first.limit_usage[0].item())


def test_a_part_of_the_book_serves_if_it_has_the_whole_group(run, book):
    def part(*sets):
        return book.with_trades([each for each in book.trades if each.netting_set in sets])

    new = [forward("new", "other", expiry=0.4)]
    xr.testing.assert_identical(quote(run, part("other"), new), quote(run, book, new))
    client, again = sc.NettingSet("new", sc.Counterparty("New", GROUP)), [sc.NettingSet("simm", CREDIT)]
    for sets, trade, terms in [
        (["plain"], forward("new", "plain"), []),
        (["other"], forward("new", "new"), [client]),
        (["other"], forward("new", "simm"), again),
        (["other"], forward("simm put", "other"), []),
    ]:
        with pytest.raises(sc.InputError, match="differs from this scenario in portfolio"):
            quote(run, part(*sets), [trade], netting_sets=terms)


def test_limits_that_the_run_checks_in_the_real_world_are_checked_there(run, book):
    run, new = run.assign(real_world_limit_usage=run.limit_usage), [forward("new", "other", expiry=0.4)]
    with pytest.raises(sc.InputError, match="give real_world"):
        quote(run, book, new)
    world = WORLD | {"market": sc.Market(100, 0.02, drift=0.3)}
    table = quote(run, book, new, real_world=sc.Scenario(**world))
    full = rerun(book.with_trades(book.trades[-1:]).without_prices(), new, world=world)
    assert table.limit_usage[1].max().item() == pytest.approx(full.limit_usage.max().item())
    assert table.reasons == ["its limits are checked in the real world"]


def test_simm_of_swaps_and_currencies_is_replayed(simm, tmp_path):
    rates = {"rate_model": sc.HullWhite(0.03, 0.01), "foreign_rate_model": sc.HullWhite(0.05, 0.012)}
    fx = sc.Market(0.9, 0.03, 0.04, currency="EUR", foreign="USD", **rates)
    share = sc.Market(rate=0.04, currency="USD", rate_model=rates["foreign_rate_model"])
    world = WORLD | {"market": {"A": fx, "B": share, "C": share}}

    def trades(tag, size):
        terms = {"quantity": size, "fixings": 2, "expiry": 0.95}
        return [
            sc.Swap(f"swap{tag}", fixed_rate=0.03, **terms),
            sc.CrossCurrencySwap(f"xccy{tag}", foreign="USD", fx_rate=0.9, **terms),
            sc.European(f"fx{tag}", expiry=0.95, strike=0.9, option="put", underlying="A", quantity=size),
            sc.European(
                f"put{tag}", expiry=0.95, strike=99, option="put", underlying="B", quantity=size / 99
            ),
        ]

    margin = sc.Simm(simm, buckets={"B": 11}, currency="EUR", usd=0.9)
    terms = sc.NettingSet("default", CREDIT, sc.Collateral(initial_margin=margin))
    book = sc.Portfolio(trades("", 1000) + trades(" small", 300), [terms], **SETTINGS)
    run, change = simulate(book, tmp_path, world), {"trades": trades(" new", 100), "unwind": ["xccy small"]}
    table = quote(run, book, world=world, **change)
    assert table.revalued == []
    check(table, run, rerun(book, world=world, **change))
