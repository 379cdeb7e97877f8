"""Counterparties, limits and agreements from tables."""

import datetime
import math

import pytest

import simcal as sc

GROUP = sc.Counterparty("Group", limits={"6M": 5e6, "5Y": 2e6})
BANK = sc.Counterparty("Bank", GROUP, credit=sc.Credit(cds={"1Y": 0.008, "5Y": 0.012}, recovery=0.4))


@pytest.fixture
def saved(tmp_path):
    def save(text, name="table.csv"):
        (path := tmp_path / name).write_text(text)
        return path

    return save


@pytest.mark.parametrize(
    "limits",
    [
        "counterparty,tenor,limit\nGroup,6M,5000000\ngroup,5 years,2e6\n",
        "Credit lines\n\nCpty;Limit 6m;Limit 5Y (EUR);Comment\nGROUP;5.000.000,00;2.000.000,00;reviewed\n",
    ],
)
def test_a_hierarchy_is_read_in_any_order_and_spelling(saved, limits):
    firms = saved(
        "Name,Parent,CDS 1Y (bp),CDS 5Y (bp),Recovery (%)\nBank,group,80,120,40\nGroup,,,,\n", "firms.csv"
    )
    assert sc.read_counterparties(firms, sc.read_limits(saved(limits))) == {"Group": GROUP, "Bank": BANK}


def test_agreements_are_read(saved):
    path = saved(
        "Netting set,Counterparty,CSA,Threshold,Own threshold,MTA,Haircut,Spread,"
        "Initial margin,IM threshold,Break date\n"
        "A,bank,yes,100,unlimited,5,2%,10bp,VaR,50000000,21.06.2030\n"
        "B,Bank,no,0,0,0,0,,,0,\n"
        "C,Group,Y,,,,,,,,\n"
    )
    terms = {
        "threshold": 100,
        "own_threshold": math.inf,
        "minimum_transfer": 5,
        "haircut": 0.02,
        "spread": 0.001,
    }
    collateral = sc.Collateral(initial_margin=sc.VarMargin(threshold=5e7), **terms)
    assert sc.read_netting_sets(path, {"Group": GROUP, "Bank": BANK}) == [
        sc.NettingSet("A", BANK, collateral, break_date=datetime.date(2030, 6, 21)),
        sc.NettingSet("B", BANK),
        sc.NettingSet("C", GROUP, sc.Collateral()),
    ]


@pytest.mark.parametrize(
    ("read", "text", "messages"),
    [
        (sc.read_counterparties, "name,parent\nA,B\nB,A\nC,Grup\nc,\n", ["circle", "'Grup' is not", "row 5"]),
        (
            sc.read_counterparties,
            "name,hazard,rating\nA,0.02,AA\n",
            ["'rating' is none of", "needs a recovery"],
        ),
        (sc.read_counterparties, "name,cds,recovery\nA,0.5,0.4\n", ['`unit` as {"cds": "%"}']),
        (
            sc.read_limits,
            "name,tenor,limit\nA,1Y,x\nA,2Y,1\nA,2y,2\nB,1Y,\n",
            ["row 2", "two limits", "row 5"],
        ),
        (sc.read_limits, "name,tenor,limit (m)\nA,1Y,5\n", ["not in plain units"]),
        (sc.read_netting_sets, "id,csa,threshold\nA,,0\nB,maybe,0\n", ["yes or no", "neither yes nor no"]),
        (sc.read_netting_sets, "id,im model,im threshold\nA,simm,1\nB,,1\n", ["calibration", "simm or var"]),
    ],
)
def test_one_error_names_all_the_faults(saved, read, text, messages):
    with pytest.raises(sc.InputError) as error:
        read(saved(text))
    assert [each for each in messages if each not in str(error.value)] == []
