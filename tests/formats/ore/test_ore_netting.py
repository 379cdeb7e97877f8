import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ore_inputs import margin_agreement, xml

import simcal as sc
from simcal.formats.ore import read_ore_netting_sets

CREDIT = sc.Credit(hazard=0.02, recovery=0.4)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("ore") / "netting.xml"

    def read(*sets, **options):
        path.write_text(xml("NettingSetDefinitions", *sets))
        return read_ore_netting_sets(path, **options)

    return read


def margined(*children, **fields):
    return xml("NettingSet", xml("CSADetails", *children, CSACurrency="EUR", **fields), NettingSetId="M")


def test_sets_with_and_without_margin(read):
    inactive = margin_agreement("open", 5, 0).replace(">true<", ">false<")
    sets = read(margin_agreement("tight", 0, 700), inactive, counterparty={"open": CREDIT})
    terms = sc.Collateral(independent_amount=700, margin_period_days=14, currency="EUR")
    assert sets == [sc.NettingSet("tight", None, terms), sc.NettingSet("open", CREDIT)]


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(
    st.integers(30, 99),
    st.integers(30, 99),
    st.integers(-30, 30),
    st.sampled_from(["Bilateral", "CallOnly", "PostOnly"]),
)
def test_the_collateral_is_ores_credit_support_amount(read, receive, pay, held, kind):
    amount = xml("IndependentAmount", IndependentAmountHeld=held)
    terms = read(margined(amount, ThresholdReceive=receive, ThresholdPay=pay, Bilateral=kind))[0].collateral
    value = np.arange(-200.0, 200)
    ores = np.maximum(value + held - receive, 0) * (kind != "PostOnly")
    ores += np.minimum(value + held + pay, 0) * (kind != "CallOnly")
    np.testing.assert_array_equal(terms.required(value) + terms.independent_amount, ores)


@pytest.mark.parametrize(
    ("terms", "problem"),
    [
        (xml("MinimumTransferAmountPay", "5"), "minimum transfers to pay and to receive differ"),
        (xml("MarginingFrequency", CallFrequency="1W"), "CallFrequency '1W'"),
        (xml("CollateralCompoundingSpreadPay", "0.001"), "SpreadPay '0.001'"),
        (xml("ApplyInitialMargin", "true"), "ApplyInitialMargin"),
        (xml("MarginPeriodOfRisk", "10"), "a tenor such as 2W"),
        (xml("Haircut", "0.1"), "does not read its Haircut"),
        (xml("ThresholdPay", "1") + xml("IndependentAmount", IndependentAmountHeld=9), "larger than the"),
    ],
)
def test_terms_that_simcal_lacks_are_refused(read, terms, problem):
    sets = margined(terms), margin_agreement("other", 0, 0)
    with pytest.raises(sc.InputError, match=f"netting set 'M': .*{problem}"):
        read(*sets)
    assert [each.id for each in read(*sets, counterparty=CREDIT, only=["other"])] == ["other"]
