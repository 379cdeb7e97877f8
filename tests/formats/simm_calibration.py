"""A SIMM calibration in ORE's format. Every parameter is made up."""

import itertools

import numpy as np
from ore_inputs import xml

from simcal.risk.simm import EQUITY_BUCKETS, TENORS


def calibration():
    random = np.random.default_rng(5)

    def numbers(tag, low, high, *keys):
        labels = (dict(zip(("bucket", "label1", "label2"), key, strict=False)) for key in keys or [()])
        heads = (tag + "".join(f' {k}="{v}"' for k, v in each.items() if v) for each in labels)
        return "".join(xml(head, f"{random.uniform(low, high):.3f}") for head in heads)

    def symmetric(tag, low, high, labels, bucket="", pairs=itertools.combinations):
        lines = [numbers(tag, low, high, (bucket, *pair)) for pair in pairs(labels, 2)]
        flipped = (
            line.replace("label1", "@").replace("label2", "label1").replace("@", "label2") for line in lines
        )
        return "".join([*lines, *flipped])

    def currencies(*groups):
        listed = (
            xml(f'Currency bucket="{i}"', c) for i, group in enumerate(groups, 1) for c in group.split()
        )
        return xml("CurrencyLists", *listed)

    def risk_class(name, buckets, weights, correlations, lists="", vega_buckets=(), more_weights=""):
        days = {"Delta": weights, "Vega": numbers("Weight", 0.2, 0.6, *vega_buckets * (name == "Equity"))}
        days |= dict.fromkeys(
            ["HistoricalVolatilityRatio", "Inflation", "XCcyBasis", "BaseCorrelation"], "0.7"
        )
        thresholds = xml(
            "ConcentrationThresholds",
            lists,
            Delta=numbers("Threshold", 0.5, 3, *zip(buckets)),
            Vega=numbers("Threshold", 1, 100, *vega_buckets or zip(buckets)),
        )
        dated = (xml(f'{tag} mporDays="10"', text) for tag, text in days.items())
        return xml(
            name, xml("RiskWeights", *dated, more_weights), xml("Correlations", *correlations), thresholds
        )

    with_diagonal = itertools.combinations_with_replacement
    rates = risk_class(
        "InterestRate",
        "1234",
        numbers("Weight", 20, 100, *itertools.product("123", TENORS)),
        [
            xml("IntraBucket", symmetric("Correlation", 0.5, 0.7, TENORS)),
            *(numbers(tag, 0.2, 0.9) for tag in ("SubCurves", "Inflation", "XCcyBasis", "Outer")),
        ],
        currencies("Other", "USD EUR", "CHF", "JPY"),
        more_weights=currencies("USD EUR", "JPY", "Other"),
    )
    fx_within = (symmetric("Correlation", 0.2, 0.6, "12", bucket, with_diagonal) for bucket in "12")
    fx = risk_class(
        "FX",
        "123",
        symmetric("Weight", 5, 20, "12", pairs=with_diagonal),
        [xml("IntraBucket", *fx_within), numbers("Volatility", 0.3, 0.6)],
        currencies("USD EUR JPY", "BRL", "Other"),
        list(zip("123456")),
        currencies("BRL", "Other"),
    )
    by_bucket = list(zip(EQUITY_BUCKETS))
    within = xml("IntraBucket", numbers("Correlation", 0.1, 0.5, *by_bucket))
    across = xml("InterBucket", symmetric("Correlation", 0.1, 0.3, EQUITY_BUCKETS[:-1]))
    others = ["Equity", "Commodity", "CreditQualifying", "CreditNonQualifying"]  # ORE wants them all
    weights, correlations = (
        numbers("Weight", 10, 50, *by_bucket),
        [within, across, xml("BaseCorrelation", "0.1")],
    )
    rest = (risk_class(name, EQUITY_BUCKETS, weights, correlations, "", by_bucket) for name in others)
    classes = xml(
        "RiskClassCorrelations", symmetric("Correlation", 0.1, 0.4, ["InterestRate", "FX", *others])
    )
    names = xml("VersionNames", Name="made-up") + xml("AdditionalFields")
    return xml("SIMMCalibrationData", xml('SIMMCalibration id="a"', names, rates, fx, *rest, classes))
