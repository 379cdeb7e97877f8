import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import simcal as sc

# Each gives the header, the cells of one day, and the options that the layout lacks.
LAYOUTS = {
    "wide": (["Date", "OTHER", "acme"], lambda day, close: [day, "7", close], {}),
    "long": (["date", "ticker", "close"], lambda day, close: [day, "ACME", close], {}),
    "one series": (["DATE", "DEXUSEU"], lambda day, close: [day, close], {}),
    "untitled dates": (["", "ACME", "OTHER"], lambda day, close: [day, close, "7"], {}),
    "download": (
        ["Date", "Open", "High", "Low", "Close", "Adj Close", "Volume"],
        lambda day, close: [day, "7", "8", "6", close, "5", "0"],
        {},
    ),
    "with changes": (
        ["Date", "Price", "Open", "Vol.", "Change %"],
        lambda d, c: [d, c, "7", "1.2M", "-1%"],
        {},
    ),
    "own titles": (
        ["Data", "Otwarcie", "Zamkniecie"],
        lambda day, close: [day, "7", close],
        {"columns": {"date": "Data", "fixing": "Zamkniecie"}},
    ),
    "ORE": (["#Date", "Index", "Value"], lambda day, close: [day, "EQ-ACME", close], {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@given(
    closes=st.lists(st.floats(0.001, 90_000).map(lambda x: round(x, 3)), min_size=1, max_size=12),
    start=st.dates(pd.Timestamp("2001-01-01").date(), pd.Timestamp("2030-01-01").date()),
    spelling=st.sampled_from(["%Y-%m-%d", "%Y%m%d", "%m/%d/%Y", "%d/%m/%y", "%d.%m.%Y"]),
    separator=st.sampled_from(",;\t"),
    holiday=st.sampled_from([".", "null", "#N/A"]),
    per=st.sampled_from([1, 100]),
)
def test_known_closes_are_read_back_or_asked_about(
    written, layout, closes, start, spelling, separator, holiday, per
):
    header, cells_of, options = LAYOUTS[layout]
    days, mark = pd.bdate_range(start, periods=len(closes) + 1), "," if separator == ";" else "."
    cells = [f"{close * per:.4f}".replace(".", mark) for close in closes] + [holiday]
    rows = [cells_of(f"{day:{spelling}}", cell) for day, cell in zip(days, cells, strict=True)]
    path = written("\n".join(separator.join(row) for row in [header, *rows[::-1]]))
    if per > 1:  # in pence
        title = "fixing" if layout == "ORE" else header[cells_of("", "close").index("close")]
        options = {"columns": options.get("columns", {}) | {"fixing": f"{title} / 100"}}
    try:
        found = sc.read_fixings(path, underlying="ACME", **options)
    except sc.InputError as error:
        assert "/" in spelling and "give `day_first`" in str(error)  # noqa: PT017, PT018
        found = sc.read_fixings(path, underlying="ACME", day_first=spelling.startswith("%d"), **options)
    assert (list(found), list(found.index)) == (["ACME"], list(days[:-1]))
    np.testing.assert_allclose(found.ACME, closes, rtol=1e-12)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("date,name,fixing\n2025-03-03,SPX,1\n2025-03-04,spx,2\n2025-03-05,SPX,3", {"SPX": [1, 2, 3]}),
        ("date,LOW,SPOT\n2025-03-03,1,2", {"LOW": [1], "SPOT": [2]}),
        ("20250303 EQ-A 1\n\n# rates\n20250303 EUR-EURIBOR-6M -0.01", {"EQ-A": [1]}),
        ("Price,Close,Close,Open\nTicker,A,B,A\nDate,,,\n2025-03-03,1,2,3", {"A": [1], "B": [2]}),
        ("timestamp,open,close\n1740960000000,1,2", {"close": [2]}),
    ],
)
def test_the_series_in_a_file(written, text, expected):
    assert sc.read_fixings(written(text)).to_dict("list") == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (
            "date,A,B\n2025-03-03,1,2",
            {"underlying": "C"},
            'give `columns` as {"fixing": "NAME"} with one of A, B',
        ),
        ("Date,Open,High,Adj Close\n2025-03-03,1,2,3", {}, "needs a column of closes"),
        ("Data,Otwarcie,Zamkniecie\n2025-03-03,1,2", {}, "needs a column of dates: give `columns`"),
        ("date,A\n2025-03-03,0", {}, "row 2: A '0' must be above 0"),
        ("date,A\n13/03/2025,1", {"day_first": False}, "with the day first, against"),
        ("2025-03-03 EQ-A 1\n2025-03-04 EQ-A", {}, "row 2 must hold a date, a name and a value"),
    ],
)
def test_a_doubt_is_named(written, text, options, message):
    with pytest.raises(sc.InputError, match=message):
        sc.read_fixings(written(text), **options)
