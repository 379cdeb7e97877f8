import contextlib
import datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simcal as sc

MONTHS = [1, 6, 12, 24, 60, 120]
SPELLINGS = [
    ["1M", "6M", "1Y", "2Y", "5Y", "10Y"],
    ["1 Mo", "6 Mo", "1 Yr", "2 Yr", "5 Yr", "10 Yr"],
    ["1 month", "6 months", "12 months", "2 years", "5 years", "10 years"],
]
PER = {"decimal": 1, "%": 100, "bp": 10_000}


def down(tenors, title, cells):
    return [["Tenor", title], *zip(tenors, cells, strict=True)], {}


def down_in_months(tenors, title, cells):
    return [["maturity (months)", title], *zip(map(str, MONTHS), cells, strict=True)], {}


def down_beside_others(tenors, title, cells):
    rows = [[tenor, "7", cell, "x"] for tenor, cell in zip(tenors, cells, strict=True)]
    return [["term", "other", title, "source"], *rows], {"column": title}


def down_by_date(tenors, title, cells):
    rows = [["2025-03-03", *pair] for pair in zip(tenors, cells, strict=True)]
    return [["date", "tenor", title], *rows, ["2025-03-04", tenors[0], "7"]], {"row": "2025-03-03"}


def own_titles(tenors, title, cells):
    rows = [
        ["Laufzeit", "Nr", title],
        *([tenor, "7", cell] for tenor, cell in zip(tenors, cells, strict=True)),
    ]
    return rows, {"columns": {"maturity": "Laufzeit", "value": title}}


def across_by_date(tenors, title, cells):
    titles = [tenor + title.partition(" ")[1] + title.partition(" ")[2] for tenor in tenors]
    rows = [["Date", *titles], ["02/28/2025", *["7"] * 6], ["03/03/2025", *cells]]
    return rows, {"row": datetime.date(2025, 3, 3)}


def across_by_name(tenors, title, cells):
    word, _, unit = title.partition(" ")
    titles = [f"{word}{tenor} {unit}" for tenor in tenors]
    return [["Ticker", *titles, "Recovery"], ["BOLT", *["7"] * 6, "0.25"], ["ACME", *cells, "0.4"]], {
        "row": "acme"
    }


LAYOUTS = [down, down_in_months, down_beside_others, down_by_date, own_titles, across_by_date, across_by_name]


def months_of(tenor):
    return int(tenor[:-1]) * (12 if tenor.endswith("Y") else 1)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@given(
    kind=st.sampled_from(["rate", "spread"]),
    level=st.floats(np.log(0.00101), np.log(0.5)).map(np.exp),
    start=st.floats(0.2, 1),
    unit=st.sampled_from(list(PER)),
    stated_in=st.sampled_from(["nowhere", "nowhere", "title", "cell", "option"]),
    tenors=st.sampled_from(SPELLINGS),
    separator=st.sampled_from(",;\t"),
)
@settings(max_examples=40)
def test_a_known_curve_is_read_back_or_asked_about(
    written, layout, kind, level, start, unit, stated_in, tenors, separator
):
    # A flat curve under 0.15% cannot be told from one in decimals, as the manual says.
    start = min(start, 0.6) if level < 0.0015 else start
    values = np.linspace(start * level, level, 6).round(7)
    sign = unit * (stated_in == "cell" and unit != "decimal")
    cells = [
        f"{value * PER[unit]:.7f}{sign}".replace(".", "," if separator == ";" else ".") for value in values
    ]
    rows, options = layout(tenors, f"{kind} ({unit})" if stated_in == "title" else kind, cells)
    path = written("\n".join(separator.join(row) for row in rows))
    try:
        curve = sc.read_curve(path, **options, unit=unit if stated_in == "option" else None)
    except sc.InputError as error:
        assert not sign and stated_in in ("nowhere", "cell") and f'`unit` as "{unit}"' in str(error)  # noqa: PT017, PT018
        curve = sc.read_curve(path, **options, unit=unit)
    assert [months_of(tenor) for tenor in curve] == MONTHS
    np.testing.assert_allclose(list(curve.values()), values, rtol=1e-12)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("T,DF\n0,1\n5,0.85", {0: 1, 5: 0.85}),
        ("Maturities;Rates\n0.5;2.1\n5;2.9", {0.5: 0.021, 5: 0.029}),
        ("maturity (days),rate\n7,0.02\n90,0.04", {"7D": 0.02, "90D": 0.04}),
        ("date,rate\n2030-06-21,0.03", {datetime.date(2030, 6, 21): 0.03}),
        ("ex_date,amount\n2030-06-21,1\n2030-06-21,2", {datetime.date(2030, 6, 21): 3}),
        (",zero\nO/N,-0.48\n10Y,0.1", {"1D": -0.0048, "10Y": 0.001}),
        ("tenor,rate\n1Y,0.1175\n10Y,0.135", {"1Y": 0.1175, "10Y": 0.135}),
        ("tenor,BP\n1Y,0.004\n5Y,0.007", {"1Y": 0.004, "5Y": 0.007}),
        ("tenor,bid,mid,ask\n5Y,70,74,78", {"5Y": 0.0074}),
        ("DATE,DGS3MO,DGS1,DGS10\n2025-03-03,4.3,.,4.2", {"3M": 0.043, "10Y": 0.042}),
        ("Date,1.5 Month,1 Yr\n2025-03-03,4.3,4.2", {0.125: 0.043, "1Y": 0.042}),
        ("Zero rates\n\ndate,0.5,1,2\n2025-03-03,0.02,0.03,0.04", {0.5: 0.02, 1: 0.03, 2: 0.04}),
    ],
)
def test_curves_that_need_no_option(written, text, expected):
    assert sc.read_curve(written(text)) == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("tenor,rate\n1Y,0.12\n5Y,0.33", {}, "row 3: rate '0.33' may mean 33% or 0.33%"),
        ("name,3Y,5Y\nACME,14.4,24.4", {}, "may mean 24.4% or 0.244%"),
        ("tenor,rate\n1Y,2%\n5Y,0.03", {}, "may mean 3% or 0.03%"),
        ("tenor,rate (%)\n1Y,2", {"unit": "bp"}, "says %, but `unit` says bp"),
        ("tenor,rate\n1Y,2%", {"unit": "decimal"}, "row 2: rate '2%' is not in the `unit`"),
        ("tenor,rate\n1Y,2", {"unit": "permille"}, "a unit must be one of"),
        ("tenor,rate\n3,0.02\n6,0.03\n12,0.03", {}, 'may be years, months or days.*"maturity": "months"'),
        ("tenor,rate\n1Y,0.02\n5Y,#N/A", {}, "row 3: rate '#N/A' is not a number"),
        ("tenor,a,b\n1Y,0.02,0.03", {}, "give `column` as one of a, b"),
        ("name,1Y,5Y\nA,1,2\nB,2,3", {}, 'has 2 curves: give `row`, as in {"name": "A"}'),
        ("name,1Y,5Y\nA,1,2\nB,2,3", {"row": "C"}, "no row with C.*name has A, B"),
        ("name,tenor,rate\nA,1Y,2\nB,1Y,3", {}, "maturity more than once: give `row`"),
        ("Frist,Satz\n1,2\n5,3", {}, 'give `columns`, as in {"maturity": "TITLE"}'),
        ("1Y,0.02\n5Y,0.03", {}, "needs a row of titles"),
        ("tenor,rate\n1Y,2", {"colums": {}}, "must be one of 'sheet', 'columns'"),
    ],
)
def test_a_doubt_is_named(written, text, options, message):
    with pytest.raises(sc.InputError, match=message):
        sc.read_curve(written(text), **options)


def test_the_unit_of_the_maturities(written):
    path = written("tenor,rate\n3,0.02\n12,0.03")
    assert sc.read_curve(path, unit={"maturity": "months"}) == {"3M": 0.02, "12M": 0.03}


@given(st.text('15Y,;%.\n-T"', max_size=30))
def test_any_text_gives_a_curve_or_a_clear_error(written, text):
    with contextlib.suppress(sc.InputError):
        assert np.isfinite(list(sc.read_curve(written("tenor,rate\n" + text)).values())).all()
