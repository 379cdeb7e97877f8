import pytest

import simcal as sc
from simcal.risk.simm import Sensitivity

CRIF = """\
TradeID,PortfolioID,ProductClass,RiskType,Qualifier,Bucket,Label1,Label2,AmountCurrency,Amount,AmountUSD
T1,Fund,equity,RISK_EQUITY,ACME,11.0,,,USD,2500,2500
T2,Bank,RatesFX,Risk_IRCurve,EUR,1,5y,OIS,EUR,-100,-110
T3,Bank,RatesFX,Risk_FX,GBP,N/A,,,GBP,40,50
"""


def test_one_netting_set_in_the_currency_of_the_margin(written):
    path = written(CRIF)
    assert sc.read_crif(path, row="Fund") == [
        Sensitivity("Equity", "Risk_Equity", "ACME", "11", "", "", 2500)
    ]
    assert sc.read_crif(path, "USD", row="Bank") == [
        Sensitivity("RatesFX", "Risk_IRCurve", "EUR", "1", "5y", "OIS", -110),
        Sensitivity("RatesFX", "Risk_FX", "GBP", "", "", "", 50),
    ]
    assert sc.read_crif(path, "EUR", row="T2")[0].amount == -100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, 'several margins: give `row`, as in {"PortfolioID": "Fund"}'),
        ({"row": "Bank"}, "row 3: AmountCurrency 'EUR' is not USD: give `currency`"),
        ({"row": "Bank", "currency": "EUR"}, "row 4: AmountCurrency 'GBP' is not EUR"),
    ],
)
def test_sets_and_currencies_are_never_mixed(written, options, message):
    with pytest.raises(sc.InputError, match=message):
        sc.read_crif(written(CRIF), **options)
