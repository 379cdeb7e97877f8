"""`what_if` on a store's netted values, against a full run of the changed book."""

import dataclasses
import shutil

import numpy as np
import pytest
import xarray as xr
from stand_ins import HESTON, Smoother, fill_the_disk

import simcal as sc
from simcal.analyses.what_if import FIGURES
from simcal.scenarios import sobol
from simcal.simulation.store.pages import PageWriter, read_rows

CREDIT = sc.Credit(hazard=0.02, recovery=0.4)
TERMS = {
    "plain": sc.NettingSet("plain", sc.Credit(hazard=0.02, recovery=0.4, underlying="B", elasticity=-2)),
    "margined": sc.NettingSet("margined", CREDIT, sc.Collateral(threshold=2, minimum_transfer=0.5)),
    "paid": sc.NettingSet("paid", CREDIT, sc.Collateral(margin_period_days=40, flows="paid")),
}
WORLD = {
    "model": {"A": HESTON, "B": HESTON},
    "times": [0.25, 0.5, 1.0, 1.5],
    "market": sc.Market(100, 0.02),
    "driver_correlation": [[1, 0.5], [0.5, 1]],
    "steps_per_year": 24,
}
SETTINGS = {
    "own_credit": sc.Credit(hazard=0.01, recovery=0.4),
    "funding": sc.Funding(borrowing=0.01, lending=0.005),
    "pricing": sc.Pricing(pilot_paths=128, inner_paths=32, inner_steps_per_year=12),
}
PATHS = 150


def note(id, home, **terms):
    usual = {"expiry": 0.9, "fixings": 3, "coupon": 0.03, "protection_level": 0.8, "quantity": 100}
    return sc.Autocallable(id, netting_set=home, **usual | {"underlying": "A"} | terms)


def trades_of(home):
    call = {"option": "call", "expiry": 0.52, "underlying": "A", "netting_set": home}
    other = {"underlying": "B", "netting_set": home}
    return [
        # The largest decides the set's own dates, so the others can change and leave those alone.
        sc.European(f"{home} large", expiry=1.45, strike=130, option="call", quantity=9, **other),
        sc.European(f"{home} call", strike=100, **call),
        sc.European(f"{home} twin", strike=110, quantity=-2, **call),  # it shares the call's rows
        sc.Forward(f"{home} forward", expiry=1.1, strike=101, payment_lag_days=9, mark=2, **other),
        sc.European(f"{home} put", expiry=0.7, strike=95, option="put", premium=4, premium_date=0.3, **other),
        note(f"{home} note", home, quantity=-50),
    ]


BOOK = sc.Portfolio([each for home in TERMS for each in trades_of(home)], list(TERMS.values()), **SETTINGS)


def simulate(book=BOOK, store=None, world=WORLD, **options):
    size = 64 if store else PATHS  # a reference is quickest in one chunk
    given = {"calibrator": Smoother(), "portfolio": book, "chunk_size": size, **world, **options}
    return sc.simulate(paths=PATHS, store=store, keep=[] if store else None, **given)


def what_if(run, trades=(), book=BOOK, world=WORLD, **options):
    scenario = sc.Scenario(**world)
    return sc.what_if(run, scenario, trades, portfolio=book, calibrator=Smoother(), **options)


def check(run, trades=(), unwind=(), netting_sets=(), book=BOOK, world=WORLD, table=None):
    """The table, once it is known to equal a full run but for float32's rounding."""
    table = table or what_if(run, trades, book, world, unwind=unwind, netting_sets=netting_sets)
    gone = {*unwind, *(each.id for each in trades)}
    terms = {each.id: each for each in (*book.netting_sets, *netting_sets)}
    after = [each for each in book.trades if each.id not in gone] + list(trades)
    after = [each for each in after if each.netting_set in table.netting_set.values]
    full = simulate(dataclasses.replace(book, trades=after, netting_sets=list(terms.values())), world=world)
    full = full[FIGURES].compute().reindex(netting_set=table.netting_set, fill_value=0.0)
    for name in FIGURES:
        np.testing.assert_allclose(table[name].sel(case="after"), full[name], rtol=3e-6, err_msg=name)
    assert (abs(table.cva.sel(case="change")) > 1e-3 * table.cva.sel(case="before")).all()
    return table


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    simulate(store=(folder := tmp_path_factory.mktemp("stored") / "run.zarr"))
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return sc.open_run(folder)


@pytest.mark.slow
@pytest.mark.parametrize("expiry", [0.02, 0.52, 1.43])
def test_a_new_trade_of_any_expiry_is_the_only_one_valued(run, expiry, monkeypatch):
    new = [note(f"new {home}", home, expiry=expiry, underlying="B") for home in TERMS]
    stepped, steps = set(), sc.Scenario.steps

    def noted(scenario, paths, at=(), names=None):
        stepped.update(names if paths != 1 else ())  # one path of each tells whether the run is outdated
        return steps(scenario, paths, at, names)

    with monkeypatch.context() as patch:
        patch.setattr(sc.Scenario, "steps", noted)
        table = what_if(run, new)
    assert stepped == {"B"}
    assert check(run, new, table=table).revalued == []


@pytest.mark.slow
@pytest.mark.parametrize("gone", [["call"], ["twin", "put"], ["note"], ["forward", "call", "twin"]])
def test_unwound_trades_are_taken_out(run, gone):
    assert check(run, unwind=[f"{home} {id}" for home in TERMS for id in gone]).revalued == []


@pytest.mark.slow
def test_trades_are_amended_moved_and_put_in_a_new_set(run):
    moved, amended = note("plain note", "paid"), note("margined note", "margined", coupon=0.1)
    terms = [
        sc.NettingSet("new", CREDIT),
        sc.NettingSet("paid", CREDIT, dataclasses.replace(TERMS["paid"].collateral, independent_amount=3)),
    ]
    table = check(run, [moved, amended, note("first", "new")], netting_sets=terms)
    assert (table.revalued, set(table.netting_set.values)) == ([], {*TERMS, "new"})


@pytest.mark.slow
def test_a_set_that_loses_all_its_trades_has_no_exposure(run):
    table = check(run, unwind=[each.id for each in trades_of("plain")] + ["paid call"])
    assert table.peak_pfe.sel(case="after", netting_set="plain") == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "terms",
    [
        sc.NettingSet("margined", CREDIT, sc.Collateral(margin_period_days=10)),
        sc.NettingSet("margined", CREDIT, sc.Collateral(initial_margin=sc.VarMargin(0.6))),
        sc.NettingSet("plain", sc.Credit(hazard=0.02, recovery=0.4, underlying="A", jump=-0.3)),
    ],
)
def test_terms_that_need_more_than_the_rows_value_their_set_again(run, terms):
    homes = terms.id, "paid"
    new = [sc.Forward(home, expiry=1, strike=90, underlying="A", netting_set=home) for home in homes]
    assert check(run, new, netting_sets=[terms]).revalued == [terms.id]


@pytest.mark.slow
def test_mending_a_mistyped_quantity_leaves_no_rounding_of_it(tmp_path):
    right, *others = trades_of("plain")[1:4]
    book = dataclasses.replace(BOOK, trades=[dataclasses.replace(right, quantity=-1e9), *others])
    assert check(simulate(book, tmp_path), [right], book=book).revalued == ["plain"]


@pytest.mark.slow
def test_end_of_period_integrals(tmp_path):
    book = dataclasses.replace(BOOK, integration="end-of-period")
    new, gone = [note(f"new {home}", home) for home in TERMS], [f"{home} twin" for home in TERMS]
    assert check(simulate(book, tmp_path), new, gone, book=book).revalued == []


@pytest.mark.slow
def test_swaps_and_collateral_in_two_currencies_with_stochastic_rates(tmp_path):
    eur, usd = sc.HullWhite(0.03, 0.01), sc.HullWhite(0.05, 0.012)
    fx = sc.Market(0.9, 0.03, 0.04, currency="EUR", foreign="USD", rate_model=eur, foreign_rate_model=usd)
    world = WORLD | {"market": {"A": fx, "B": sc.Market(rate=0.04, currency="USD", rate_model=usd)}}

    def trades(home, tag=""):
        terms = {"netting_set": home, "quantity": 100, "fixings": 3}
        paid = {"premium": 3, "premium_date": 0.4, "option": "put", "strike": 99, "netting_set": home}
        return [
            sc.Swap(f"{home} swap{tag}", expiry=1.4 - len(tag) / 10, fixed_rate=0.03, **terms),
            sc.CrossCurrencySwap(f"{home} xccy{tag}", expiry=1.2, foreign="USD", fx_rate=0.9, **terms),
            sc.European(f"{home} put{tag}", expiry=0.8, underlying="B", **paid),
        ]

    sets = [sc.NettingSet("plain", CREDIT), sc.NettingSet("usd", CREDIT, sc.Collateral(currency="USD"))]
    book = sc.Portfolio([*trades("plain"), *trades("usd")], sets, **SETTINGS)
    run = simulate(book, tmp_path, world)
    for home in ("plain", "usd"):
        assert check(run, trades(home, " 2"), [f"{home} swap"], book=book, world=world).revalued == []


@pytest.mark.slow
def test_chunks_and_an_interruption_change_no_bit(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fill_the_disk(patch, 12)
        with pytest.raises(sc.InputError, match="No space"):
            simulate(store=tmp_path, chunk_size=37)
    (tmp_path / "netted/0").write_bytes(b"")
    change = {"trades": [note("new", "margined")], "unwind": ["plain call"]}
    found = what_if(simulate(store=tmp_path), **change)
    xr.testing.assert_identical(found, what_if(run, **change))
    assert found.revalued == []


@pytest.mark.slow
@pytest.mark.parametrize("at_first", [False, True])
def test_a_run_resumes_with_or_without_the_rows(tmp_path, monkeypatch, at_first):
    book = sc.Portfolio(trades_of("paid"), [TERMS["paid"]], **SETTINGS)
    with monkeypatch.context() as patch:
        fill_the_disk(patch, 10)
        with pytest.raises(sc.InputError, match="No space"):
            simulate(book, tmp_path, chunk_size=32, what_if=at_first)
    assert (tmp_path / "blocks/0.zst").exists()
    simulate(book, tmp_path, what_if=not at_first)
    assert (tmp_path / "netted").exists() != at_first
    assert check(sc.open_run(tmp_path), unwind=["paid put"], book=book).revalued == ["paid"] * at_first


@pytest.mark.slow
def test_rows_of_another_run_or_of_other_paths_are_not_used(run, folder, tmp_path, monkeypatch):
    earlier = sc.open_run(shutil.copytree(folder, tmp_path / "run")).compute()
    doubled = [dataclasses.replace(each, quantity=2 * each.quantity) for each in BOOK.trades]
    simulate(dataclasses.replace(BOOK, trades=doubled), tmp_path / "run", overwrite=True)
    assert check(earlier, unwind=["paid put"]).revalued == ["paid"]
    moves = sobol.principal_moves
    monkeypatch.setattr(sobol, "principal_moves", lambda knots: -moves(knots))
    table = check(run, unwind=["paid put"])
    assert table.revalued == ["paid"]
    assert table.cva[0].item() == simulate().cva.sel(netting_set="paid") != run.cva.sel(netting_set="paid")


@pytest.mark.slow
def test_a_trade_that_is_now_valued_otherwise_is_not_taken_out_of_the_rows(tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Fee(sc.Contract):
        script: object = None
        size = 10

        def _check(self):
            pass

        def terms(self, c):
            c.pay(c.expiry, self.size)

    fee = Fee("fee", expiry=1, underlying="A", netting_set="plain")
    book = dataclasses.replace(BOOK, trades=[fee, *trades_of("plain")[:3]])
    run = simulate(book, tmp_path)
    assert check(run, unwind=["fee"], book=book).revalued == []
    Fee.size = 11
    table = check(run, unwind=["fee"], book=book)
    assert table.revalued == ["plain"]
    assert table.cva[0].item() == simulate(book).cva[0] > run.cva[0]


@pytest.mark.slow
def test_a_trade_that_gives_its_set_other_dates_has_that_set_valued_again(run):
    lump = sc.European(
        "lump", expiry=0.8, strike=99, option="put", quantity=20, underlying="A", netting_set="paid"
    )
    assert check(run, [lump, note("new", "margined")]).revalued == ["paid"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["netted/1", "netted/index", "netted/run.json"])
@pytest.mark.parametrize("damage", ["flip", "truncate"])
def test_damaged_rows_are_named(folder, tmp_path, name, damage):
    data = bytearray((shutil.copytree(folder, tmp_path / "run") / name).read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "run" / name).write_bytes(data if damage == "flip" else data[: len(data) // 2])
    with pytest.raises(sc.InputError, match=f"damaged: {name}"):
        what_if(sc.open_run(tmp_path / "run", verify=False), unwind=[f"{home} put" for home in TERMS])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"world": WORLD | {"seed": 1}}, "differs from this scenario in seed"),
        ({"book": dataclasses.replace(BOOK, quantile=0.9)}, "in portfolio"),
        ({"book": dataclasses.replace(BOOK, trades=BOOK.trades[1:])}, "in portfolio"),
        (
            {"book": dataclasses.replace(BOOK, trades=[*BOOK.trades[:-1], note("paid note", "paid")])},
            "in portf",
        ),
        ({"unwind": ["none"]}, "no trade 'none'"),
        ({"unwind": []}, "give new trades"),
        ({"netting_sets": [sc.NettingSet("Paid")]}, "gives terms to 'Paid'"),
        ({"trades": [note("new", "new")]}, "'new' is new"),
    ],
)
def test_bad_input_is_named(run, change, message):
    with pytest.raises(sc.InputError, match=message):
        what_if(run, **{"unwind": ["paid put"]} | change)


def test_any_rows_of_a_file_read_back_with_their_bits(tmp_path):
    random = np.random.default_rng(0)
    rows = random.standard_normal((70, 13), np.float32) * (random.random((70, 13)) < 0.6)
    rows[16:32] = 0
    writer = PageWriter(13)
    for part in np.split(rows, [3, 3, 40]):
        writer.add(part)
    (tmp_path / "rows").write_bytes(writer.finish())
    wanted = np.array([0, 15, 20, 33, 34, 69])
    with (tmp_path / "rows").open("rb") as file:
        np.testing.assert_array_equal(read_rows(file, wanted, 13), rows[wanted])


@pytest.mark.slow
def test_a_trade_beyond_the_horizon_is_valued_on_the_same_paths_continued(run):
    home, expiry = next(iter(TERMS)), WORLD["times"][-1] + 1
    name = next(iter(WORLD["model"]))
    calls = [
        sc.European(id, expiry=expiry, strike=100, option="call", underlying=name, netting_set=id)
        for id in (home, "new")
    ]
    calls[0] = dataclasses.replace(calls[0], id="longer")
    client = sc.NettingSet("new", CREDIT)
    table = what_if(run, calls, netting_sets=[client])
    assert table.attrs["revalued"] == []
    revalued = what_if(simulate(), calls, netting_sets=[client])
    assert revalued.attrs["reasons"] == ["the run has no stored netted values"]
    xr.testing.assert_allclose(table, revalued, rtol=1e-4)
    longer = WORLD | {"times": [*WORLD["times"], expiry]}
    alone = simulate(dataclasses.replace(BOOK, trades=calls[1:], netting_sets=[client]), world=longer)[
        ["cva", "cva_error"]
    ].compute()
    new = table.sel(netting_set="new", case="change")
    assert abs(new.cva - alone.cva[0]) < 3 * np.hypot(new.cva_change_error, alone.cva_error[0])


def test_a_charge_has_the_error_of_its_paths_and_a_running_amount_of_the_same_value(tmp_path):
    world = {"model": HESTON, "times": [1], "market": sc.Market(rate=0.03)}
    old, call = (sc.European(id, expiry=1, strike=100, option="call") for id in ("old", "new"))
    book = sc.Portfolio([old], [sc.NettingSet("default", CREDIT)])
    run = simulate(book, tmp_path, world)
    table = what_if(run, [dataclasses.replace(call, quantity=2)], book, world).isel(netting_set=0)
    # Two more of the same call add twice its CVA on every path.
    assert table.charge == pytest.approx(2 * run.cva.values[0], rel=1e-5)
    assert table.charge_error == pytest.approx(2 * run.cva_error.values[0], rel=1e-4)
    assert table.running_charge == pytest.approx(table.charge.item() * 0.05 / -np.expm1(-0.05), rel=1e-6)
