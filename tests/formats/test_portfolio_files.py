import contextlib
import dataclasses
import datetime
import re

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simcal as sc
from simcal.formats.portfolio import read_trades
from simcal.formats.trade_rows import trades_from_rows
from simcal.trades.catalogue import TRADE_TYPES

BOOK = """\
id,type,netting_set,underlying,expiry,quantity,strike,option,barrier,kind,knocked,fixings,past_fixings
a,european,bank,SPX,2025-06-20,-1500,4000.5,put,,,,,
b,barrier,bank,SPX,1.5,10,4000,call,3500.25,down-and-out,false,12,
c,asian,fund,SPX,2025-06-20,2,4100,call,,,,2024-03-02 2024-12-20 2025-06-20,4010.5
d,variance_swap,fund,SPX,0.5,100000,0.2,,,,,,
"""
JUNE, BANK, FUND = datetime.date(2025, 6, 20), {"netting_set": "bank"}, {"netting_set": "fund"}
SPX = {"underlying": "SPX"}
TRADES = [
    sc.European("a", expiry=JUNE, quantity=-1500, strike=4000.5, option="put", **BANK, **SPX),
    sc.Barrier(
        "b", expiry=1.5, quantity=10, strike=4000, option="call", barrier=3500.25, kind="down-and-out",
        knocked=False, fixings=12, **BANK, **SPX,
    ),
    sc.Asian(
        "c", expiry=JUNE, quantity=2, strike=4100, option="call", past_fixings=[4010.5], **FUND, **SPX,
        fixings=[datetime.date(2024, 3, 2), datetime.date(2024, 12, 20), JUNE],
    ),
    sc.VarianceSwap("d", expiry=0.5, quantity=1e5, strike=0.2, **FUND, **SPX),
]  # fmt: skip


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("book") / "book.csv"

    def read(text, **context):
        path.write_bytes(text.encode())
        return read_trades(path, **context)

    return read


@pytest.mark.parametrize(
    "text",
    [
        BOOK,
        BOOK.replace(",", ";").replace(".", ",").replace("-1500", "-1.500"),
        BOOK.replace(",", "\t").replace("4010.5", "4\xa0010.5"),
        "\ufeffMy book\r\n\r\n" + BOOK.replace("\n", "\r\n\r\n"),
        re.sub(r"(\d{4})-(\d\d)-(\d\d)", r"\3/\2/\1", BOOK),
        BOOK.replace("variance_swap", "Variance Swap")
        .replace("down-and-out", "DOWN OUT")
        .replace("put", "P"),
        BOOK.replace("netting_set", "Netting Set").replace("1.5", "18M").replace(",0.2,", ",20%,"),
        BOOK.replace("netting_set", "Counterparty").replace("-1500", '"(1,500.00)"'),
        BOOK.replace("-1500", "1500-") + "Total,,,,,98512,,,,,,,\n",
        BOOK.replace("\n", ",Remarks\n").replace("european", "Put"),
    ],
)
def test_spellings_of_one_book(read, text):
    assert read(text) == TRADES


def test_a_workbook_as_a_portfolio(tmp_path):
    (text := tmp_path / "book.csv").write_text(BOOK)
    pd.read_csv(text).to_excel(book := tmp_path / "book.xlsx")
    sets = [sc.NettingSet("bank"), sc.NettingSet("fund")]
    assert sc.read_portfolio(book, sets, quantile=0.9) == sc.Portfolio(TRADES, sets, quantile=0.9)


NOTES = """\
id;type;underlying;basket;expiry;start;fixings;coupon (%);calllevel;protectionlevel;pastfixings;knock_in;mark
a;autocallable;A + B Index;Worst-of;3;-0,5;3;2 2,5 3;100% 90% 80%;60%;10,5 20;daily;(1.250,5)
b;Reverse Convertible;A;;1;;2;4;;0,7;;6M 1Y;
"""


def test_baskets_and_schedules(read):
    assert read(NOTES) == [
        sc.Autocallable(
            "a", underlying=["A", "B Index"], basket="worst", expiry=3, start=-0.5, fixings=3,
            coupon=[0.02, 0.025, 0.03], call_level=[1, 0.9, 0.8], protection_level=0.6,
            past_fixings=[[10.5, 20]], mark=-1250.5, knock_in="daily",
        ),
        sc.ReverseConvertible(
            "b", underlying="A", expiry=1, fixings=2, coupon=0.04, protection_level=0.7, knock_in=[0.5, 1]
        ),
    ]  # fmt: skip


NEEDED = {"expiry": 2, "strike": 1.1, "option": "put", "fixings": 4, "barrier": 0.9, "kind": "down-and-in"}
NEEDED |= {"coupon": 0.02, "protection_level": 0.6, "target": 0.3, "start": 0.5, "fixed_rate": 0.03}
NEEDED |= {"foreign": "USD", "fx_rate": 0.9}


@pytest.mark.parametrize("name", TRADE_TYPES)
def test_every_field_of_every_type_can_be_booked(read, name):
    fields = dataclasses.fields(TRADE_TYPES[name])[1:]
    needed = NEEDED | ({} if TRADE_TYPES[name].on_underlying else {"strike": 0.03, "option": "payer"})
    trade = TRADE_TYPES[name](
        "a", **{f.name: needed[f.name] for f in fields if f.default is dataclasses.MISSING}
    )
    cells = {field.name: value for field in fields if (value := getattr(trade, field.name)) != ()}
    assert read(pd.DataFrame([{"id": "a", "type": name} | cells]).to_csv(index=False)) == [trade]


def test_the_shared_step_down_note(shared):
    (note,) = read_trades(shared / "quote_files" / "step_down_autocall.csv")
    assert (note.call_level, note.memory) == ((1, 0.9, 0.8), True)


def test_a_netting_set_has_one_counterparty(read):
    book = BOOK.replace("underlying", "counterparty")
    assert [each.netting_set for each in read(book)] == ["bank", "bank", "fund", "fund"]
    with pytest.raises(sc.InputError, match="row 5: the netting set 'fund' has two counterparties"):
        read(book.replace("SPX,0.5", "other,0.5"))


def test_rows_as_mappings():
    row = {"ID": "a", "type": "put", "expiry": JUNE, "qty": 1500, "side": "Sell", "strike": 4000.5}
    context = {"underlyings": ["SPX"], "today": datetime.date(2024, 1, 15)}
    assert trades_from_rows([row | BANK | {"underlying": "spx"}], **context) == TRADES[:1]
    with pytest.raises(sc.InputError, match="trades, row 2: the id 'a' is taken by row 1"):
        trades_from_rows([row, row])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("asian", "ladder", "row 4: type must be one of"),
        ("fund,SPX,0.5", "fund,DAX,0.5", "row 5: underlying must be one of 'SPX', not 'DAX'"),
        ("3500.25", "", "row 3: type 'barrier' needs barrier"),
        ("\nd,", "\na,", "row 5: the id 'a' is taken by row 2"),
        ("\nd,", "\n,", "row 5: .*needs id"),
        ("quantity", "quantiy", "no trade has a field 'quantiy'"),
        ("quantity", "quantity (000s)", "in plain units"),
        ("-1500", "", "row 2: the quantity is missing"),
        ("4000.5", "95%", "row 2: strike must be a level"),
        ("barrier,bank", "barrier,Bank", "row 3: netting_set 'Bank' differs only in case"),
        ("SPX,1.5", "SPX,03/04/2026", "row 3: expiry .* day or the month first"),
        ("SPX,1.5", "SPX,2020-01-01", "row 3: .*expiry"),
        ("4010.5", '"401,402"', "row 4: past_fixings .* one number or several"),
    ],
)
def test_errors_name_the_row(read, old, new, message):
    with pytest.raises(sc.InputError, match=message):
        read(BOOK.replace(old, new), underlyings=["SPX"], today=datetime.date(2024, 1, 15))


@pytest.mark.slow
@given(st.data())
@settings(max_examples=150)
def test_any_text_gives_trades_or_a_clear_error(read, data):
    parts = re.split("([,\n])", BOOK)
    for _ in range(data.draw(st.integers(1, 3))):
        new = st.sampled_from([*parts, "1e308", "-1", "[", "0", "9999Y"]) | st.text(max_size=4)
        parts[data.draw(st.integers(0, len(parts) - 1))] = data.draw(new)
    with contextlib.suppress(sc.InputError):
        assert len(sc.Portfolio(read("".join(parts), today=datetime.date(2024, 1, 15))).trades) <= 4


def test_another_systems_table(written):
    path = written(
        "Status,Art,Dir,Size (000s),Term (months),Type,Level,Spread (bp),Ref\n"
        "live,7,1,2.5,6,x,98,,r\nlive,9,2,1,18,x,,25,r\ndead,7,1,1,6,x,98,,r\n"
    )
    columns = {"id": "=T{row}", "type": "Art", "direction": "Dir", "quantity": "Size (000s) * 1000"}
    columns |= {"expiry": "Term (months)", "strike": "Level", "netting_set": "=Fund"}
    options = {
        "columns": columns,
        "codes": {"type": {7: "forward", 9: "leg"}, "direction": {1: "buy", 2: "sell"}},
    }
    with pytest.raises(sc.InputError, match=r'`ignore` \["Status", "Ref"\]'):
        sc.read_portfolio(path, **options)
    options |= {"ignore": ["status", "Ref"], "row": {"Status": "live"}}
    columns["fixings"] = "=3"
    with pytest.raises(sc.InputError, match="row 2: type 'forward' has no field 'fixings'"):
        sc.read_portfolio(path, **options)
    (leg,) = sc.read_portfolio(path, **options | {"row": 3}).trades
    assert leg == sc.Leg("T3", expiry=1.5, quantity=-1000, spread=0.0025, fixings=3, netting_set="Fund")


def test_all_bad_rows_are_told_at_once(read):
    rows = ["a,call,1,x", "b,ladder,1,9", "c,call,1,9", "a,put,1,9", "d,ladder,1,9", "e,ladder,2,9"]
    with pytest.raises(sc.InputError) as error:
        read("\n".join(["id,type,expiry,strike", *rows]))
    count, *faults = str(error.value).split("\n")
    assert count == "3 faults:"
    assert [each.split("book.csv, ")[1].split(":")[0] for each in faults] == [
        "row 2",
        "rows 3, 6 to 7",
        "row 5",
    ]


def test_xml_goes_to_the_reader_of_ores_portfolio(read):
    fields = {"LongShort": "Long", "Maturity": "2026-03-03", "Name": "ACME", "Currency": "EUR"}
    data = "".join(
        f"<{tag}>{text}</{tag}>" for tag, text in (fields | {"Strike": 98, "Quantity": 10}).items()
    )
    text = f"""<Portfolio><Trade id="T1"><TradeType>EquityForward</TradeType>
        <Envelope><CounterParty>Fund</CounterParty></Envelope><EquityForwardData>{data}</EquityForwardData>
        </Trade></Portfolio>"""
    (trade,) = read(text, underlyings=["Acme"], today=datetime.date(2025, 3, 3))
    assert (trade.underlying, trade.netting_set, trade.strike, trade.quantity) == ("Acme", "Fund", 98, 10)
    with pytest.raises(sc.InputError, match="trade 'T1': netting_set must be one of 'Bank'"):
        read(text, netting_sets=["Bank"])
    with pytest.raises(sc.InputError, match="trade 'T1': simcal does not read the type Swaption"):
        read(text.replace(">EquityForward<", ">Swaption<"))


@pytest.mark.parametrize(
    ("cell", "coupon"), [(".5", 0.005), ("5.", 0.05), ("2, 3 4%", (0.02, 0.03, 0.04)), ("50bp", 0.005)]
)
def test_a_percent_sign_in_a_title_holds_for_each_bare_number(read, cell, coupon):
    text = f"id;type;expiry;fixings;protection_level;coupon (%)\na;autocallable;3;3;0.6;{cell}"
    assert read(text)[0].coupon == coupon


def test_a_value_for_every_row_does_not_replace_a_column(read):
    with pytest.raises(sc.InputError, match="has a column 'type', but `columns` gives every row's type"):
        read(BOOK, columns={"type": "=forward"})
