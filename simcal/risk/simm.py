"""ISDA's standard initial margin model (SIMM) for rates, FX and equity, at any number of nodes at once.

Symbols follow ISDA's methodology: WS is a weighted sensitivity, CR a concentration factor, K a bucket's
margin and S its net sensitivity.
"""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError, floats, number, one_of
from simcal.market.curves import tenor_shares
from simcal.market.dates import DAYS_PER_YEAR
from simcal.risk.simm_parameters import SimmParameters

_MARGIN_PERIOD = 14 / DAYS_PER_YEAR
TENORS = {"2w": _MARGIN_PERIOD, "1m": 1 / 12, "3m": 0.25, "6m": 0.5}
TENORS |= {f"{years}y": float(years) for years in (1, 2, 3, 5, 10, 15, 20, 30)}
_YEARS = np.array(list(TENORS.values()))
RESIDUAL = "Residual"
EQUITY_BUCKETS = (*map(str, range(1, 13)), RESIDUAL)
_VOLATILITY_INDICES = "12"  # the equity bucket that has no curvature
RISK_CLASSES = {
    "Risk_IRCurve": "InterestRate",
    "Risk_XCcyBasis": "InterestRate",
    "Risk_IRVol": "InterestRate",
    "Risk_FX": "FX",
    "Risk_FXVol": "FX",
    "Risk_Equity": "Equity",
    "Risk_EquityVol": "Equity",
}
_BASIS = ("basis", "")  # the name of a currency's one cross-currency basis factor
_ACCRUAL_PER_YEAR = {"ACT/360": DAYS_PER_YEAR / 360, "ACT/365": 1.0}
_QUOTED_ACT_365 = "AUD CAD CNY GBP HKD ILS INR JPY KRW MYR NOK NZD PLN SGD THB TWD ZAR".split()  # noqa: SIM905
"""The currencies whose overnight swaps are quoted on ACT/365. The others' are taken to be on ACT/360."""
_VOL_PER_WEIGHT = _MARGIN_PERIOD**-0.5 / NormalDist().inv_cdf(0.99)
_LAMBDA = NormalDist().inv_cdf(0.995) ** 2 - 1
_FX_VEGA_BUCKETS = {"11": "1", "12": "2", "13": "3", "22": "4", "23": "5", "33": "6"}


class Sensitivity(NamedTuple):
    """One row of a CRIF file. `amount` is a number or an array over nodes, in the margin's currency.

    It is per basis point for Risk_IRCurve and Risk_XCcyBasis, per 1% for Risk_FX and Risk_Equity, per vol
    point for their vols, and vega x vol for Risk_IRVol.
    """

    product_class: str
    risk_type: str
    qualifier: str
    bucket: str
    label1: str
    label2: str
    amount: Any


class _Factor(NamedTuple):
    """A risk factor with its netted sensitivity."""

    bucket: str
    name: tuple[str, str]
    """For rates the tenor and sub-curve. Otherwise the qualifier: its expiries move together."""
    risk: Any
    weight: float
    curvature: Any


class Simm:
    """SIMM with the ten-day parameters of `calibration_file`, which is in ORE's XML format.

    `buckets` maps each equity underlying to its SIMM bucket (1 to 12, or "Residual"). `usd` is the value of
    one US dollar in the margin's `currency`: it converts the concentration thresholds.

    In a run, each side posts only what lies above `threshold`, which is in the collateral's currency. With
    `exempt_principal`, FX forwards that deliver and swaps' exchanges of principal do not count. `day_counts`
    maps currencies to "ACT/360" or "ACT/365", where their swaps are not quoted as usual.

    `version` picks one calibration from a file that has several.
    """

    def __init__(
        self,
        calibration_file: str | os.PathLike[str],
        *,
        buckets: Mapping[str, int | str] | None = None,
        currency: str = "USD",
        usd: float | None = None,
        version: str | None = None,
        threshold: float = 0.0,
        exempt_principal: bool = True,
        day_counts: Mapping[str, str] | None = None,
    ) -> None:
        self.threshold = number("the initial margin's threshold", threshold, 0)
        self.exempt_principal = bool(one_of("exempt_principal", exempt_principal, (True, False)))
        if not isinstance(day_counts or {}, Mapping):
            raise InputError(
                f"day_counts must be by currency, as in {{'USD': 'ACT/360'}}, not {day_counts!r}"
            )
        self.day_counts = {
            str(name).upper(): one_of(f"the day count of {name}", str(each).upper(), _ACCRUAL_PER_YEAR)
            for name, each in (day_counts or {}).items()
        }
        self.parameters, self.currency = SimmParameters.read(calibration_file, version), currency
        if usd is None and currency != "USD":
            raise InputError(
                f"SIMM's thresholds are in US dollars: give `usd`, the value of one in {currency}"
            )
        self.usd = number("usd", 1.0 if usd is None else usd, 0, above=True)
        if not isinstance(buckets or {}, Mapping):
            raise InputError(f"buckets must map underlyings to SIMM buckets, not {buckets!r}")
        self.buckets = {
            name: one_of(f"the SIMM bucket of {name!r}", str(bucket), EQUITY_BUCKETS)
            for name, bucket in (buckets or {}).items()
        }

    def describe(self) -> dict[str, Any]:
        """Describe it for a run's recipe, which must not hold the licensed parameters themselves."""
        digest = hashlib.sha256(repr(self.parameters).encode()).hexdigest()[:16]
        options = ("buckets", "currency", "usd", "threshold", "exempt_principal", "day_counts")
        return {"parameters": digest} | {name: getattr(self, name) for name in options}

    def __repr__(self) -> str:
        return f"Simm({self.describe()})"

    def sensitivities(
        self,
        underlying: str,
        cash_delta: Any,
        vega: Any,
        expiries: Any,
        pair: str | None = None,
        product_class: str = "RatesFX",
    ) -> list[Sensitivity]:
        """Return the rows for one underlying's Greeks: spot x delta, and vega (..., expiry) per unit of vol.

        Vega is split linearly between SIMM's two nearest tenors. An FX rate gives its `pair`, such as
        "EURUSD" for the dollars that a euro costs, and the `product_class` of the trades; any other
        underlying needs an entry in `buckets`.
        """
        cash_delta, vega = floats("delta", cash_delta), floats("vega", vega)
        if pair:
            rows = [
                Sensitivity(product_class, "Risk_FX", currency, "", "", "", sign * 0.01 * cash_delta)
                for currency, sign in ((pair[:3], 1), (pair[3:], -1))
            ]
            vol = Sensitivity(product_class, "Risk_FXVol", pair, "", "", "", 0.0)
        elif bucket := self.buckets.get(underlying):
            rows = [Sensitivity("Equity", "Risk_Equity", underlying, bucket, "", "", 0.01 * cash_delta)]
            vol = rows[0]._replace(risk_type="Risk_EquityVol")
        else:
            raise InputError(f"SIMM needs the bucket of {underlying!r}, as in buckets={{{underlying!r}: 11}}")
        for tenor, shares in zip(TENORS, tenor_shares(expiries, _YEARS).T, strict=True):
            if shares.any():
                amount = sum(0.01 * shares[i] * vega[..., i] for i in np.flatnonzero(shares))
                rows.append(vol._replace(label1=tenor, amount=amount))
        return rows

    def rate_sensitivities(
        self,
        currency: str,
        zero_deltas: np.ndarray,
        bonds: Callable[[np.ndarray], np.ndarray],
        product_class: str,
    ) -> list[Sensitivity]:
        """Return the rows for a currency's `zero_deltas` (node, tenor), per unit of zero rate at `TENORS`.

        `bonds(years)` are the nodes' discount factors (year, node). The rows are by par rates, as ISDA asks.
        """
        if not zero_deltas.any():
            return []
        bucket, amounts = (
            self.parameters.group("InterestRate/RiskWeights", currency),
            _by_par_rates(zero_deltas, bonds),
        )
        size = self._basis_point(currency)
        return [
            Sensitivity(product_class, "Risk_IRCurve", currency, bucket, tenor, "OIS", size * amount)
            for tenor, amount in zip(TENORS, amounts, strict=True)
            if amount.any()
        ]

    def basis_sensitivity(self, currency: str, delta: np.ndarray) -> Sensitivity:
        """Return the row for a `delta` by the spread of a currency's basis swaps against the US dollar."""
        return Sensitivity(
            "RatesFX", "Risk_XCcyBasis", currency, "", "", "", self._basis_point(currency) * delta
        )

    def _basis_point(self, currency: str) -> float:
        """Return what a basis point of a quoted rate is in a rate on Actual/365."""
        usual = "ACT/365" if currency in _QUOTED_ACT_365 else "ACT/360"
        return 1e-4 * _ACCRUAL_PER_YEAR[self.day_counts.get(currency, usual)]

    def margin(self, sensitivities: Iterable[Sensitivity]) -> tuple[Any, Any]:
        """Return the margin that we receive and the margin that we post, each shaped like the amounts.

        Each is a sum over product classes of sqrt(sum(psi_rs IM_r IM_s)) over risk classes, and IM is the
        sum of the delta, vega and curvature margins. The two differ only in the sign of curvature.
        """
        if isinstance(sensitivities, str | os.PathLike):
            raise InputError(
                f"margin takes sensitivities and not a file: give sc.read_crif({str(sensitivities)!r})"
            )
        books: dict[str, dict[str, list[Sensitivity]]] = {}
        for each in sensitivities:
            one_of("a SIMM risk type", each.risk_type, RISK_CLASSES)
            margined_as = "Risk_IRCurve" if each.risk_type == "Risk_XCcyBasis" else each.risk_type
            books.setdefault(each.product_class, {}).setdefault(margined_as, []).append(each)
        totals: list[Any] = [0.0, 0.0]
        for book in books.values():
            sides: tuple[dict[str, Any], ...] = {}, {}
            for risk_type, rows in book.items():
                kind, is_vol = RISK_CLASSES[risk_type], risk_type.endswith("Vol")
                buckets = self._buckets(kind, is_vol, rows)
                linear = self._delta_or_vega(kind, is_vol, buckets)
                for side, sign in zip(sides, (1, -1), strict=True):
                    curvature = self._curvature(kind, buckets, sign) if is_vol else 0.0
                    side[kind] = side.get(kind, 0.0) + linear + curvature
            for i, side in enumerate(sides):
                totals[i] = totals[i] + _norm(side, self._psi)
        return totals[0], totals[1]

    def _psi(self, first: str, second: str) -> float:
        return self.parameters("RiskClassCorrelations/Correlation", "", first, second)

    def _buckets(self, kind: str, is_vol: bool, rows: Sequence[Sensitivity]) -> dict[str, dict[Any, _Factor]]:
        buckets: dict[str, dict[Any, _Factor]] = {}
        for row in rows:
            if kind == "FX" and row.qualifier == self.currency:
                continue
            factor = self._factor(kind, is_vol, row)
            factors = buckets.setdefault(factor.bucket, {})
            if known := factors.get(factor.name):
                factor = factor._replace(
                    risk=known.risk + factor.risk, curvature=known.curvature + factor.curvature
                )
            factors[factor.name] = factor
        return buckets

    def _factor(self, kind: str, is_vol: bool, row: Sensitivity) -> _Factor:
        """Vega risk is HVR x sigma x vega, and curvature is 0.5 min(1, 14 days / expiry) sigma x vega."""
        given, weights, qualifier = self.parameters, f"{kind}/RiskWeights", row.qualifier
        amount, tenor = floats(f"the amount of {qualifier}", row.amount), row.label1.lower()
        if row.risk_type == "Risk_XCcyBasis":
            return _Factor(qualifier, _BASIS, amount, given(f"{weights}/XCcyBasis"), 0.0)
        if is_vol or kind == "InterestRate":
            one_of(f"the tenor of {row.risk_type} {qualifier}", tenor, TENORS)
        if kind == "InterestRate":
            bucket, name = qualifier, (tenor, "" if is_vol else row.label2)
            labels: tuple[str, ...] = given.group(weights, qualifier), tenor
        elif kind == "FX":
            pair = sorted((qualifier[:3], qualifier[3:])) if is_vol else [self.currency, qualifier]
            if {len(currency) for currency in pair} != {3}:
                raise InputError(f"{qualifier!r} is not {'a currency pair' if is_vol else 'a currency'}")
            bucket, name = "", ("".join(pair) if is_vol else qualifier, "")
            labels = "", *(given.group(weights, currency) for currency in pair)
        else:
            bucket = one_of(f"the SIMM bucket of {qualifier!r}", row.bucket.capitalize(), EQUITY_BUCKETS)
            name, labels = (qualifier, ""), (bucket,)
        weight = given(f"{weights}/Delta/Weight", *labels)
        if not is_vol:
            return _Factor(bucket, name, amount, weight, 0.0)
        ratio = 1.0
        if kind != "InterestRate":
            amount, ratio = amount * (weight * _VOL_PER_WEIGHT), given(f"{weights}/HistoricalVolatilityRatio")
        scaling = 0.5 * _MARGIN_PERIOD / TENORS[tenor] * (bucket != _VOLATILITY_INDICES)
        return _Factor(
            bucket, name, ratio * amount, given(f"{weights}/Vega/Weight", bucket), scaling * amount
        )

    def _concentration(self, kind: str, is_vol: bool, qualifier: str, bucket: str, net: Any) -> Any:
        """Return CR = max(1, sqrt(|net sensitivity| / threshold)), with thresholds in USD millions."""
        given, section = self.parameters, f"{kind}/ConcentrationThresholds"
        if kind == "FX" and is_vol:
            groups = sorted(given.group(section, each) for each in (qualifier[:3], qualifier[3:]))
            bucket = _FX_VEGA_BUCKETS.get("".join(groups), "6")
        elif kind != "Equity":
            bucket = given.group(section, qualifier)
        threshold = given(f"{section}/{'Vega' if is_vol else 'Delta'}/Threshold", bucket)
        number(f"each threshold under {section}", threshold, 0, above=True)
        return np.sqrt(np.maximum(abs(net) / (1e6 * self.usd * threshold), 1))

    def _rho(self, kind: str, is_vol: bool, bucket: str, first: Any, second: Any) -> float:
        """Return the correlation of two factors in one bucket."""
        given, within = self.parameters, f"{kind}/Correlations/IntraBucket/Correlation"
        if _BASIS in (first, second):
            return given("InterestRate/Correlations/XCcyBasis")
        if kind == "InterestRate":
            tenors = 1.0 if first[0] == second[0] else given(within, "", first[0], second[0])
            return tenors if first[1] == second[1] else tenors * given(f"{kind}/Correlations/SubCurves")
        if kind == "Equity":
            return 0.0 if bucket == RESIDUAL else given(within, bucket)
        if is_vol:
            return given("FX/Correlations/Volatility")
        return given(
            within, *(given.group("FX/RiskWeights", c) for c in (self.currency, first[0], second[0]))
        )

    def _gamma(self, kind: str, first: str, second: str) -> float:
        """Return the correlation of two buckets."""
        if kind == "InterestRate":
            return self.parameters("InterestRate/Correlations/Outer")
        return self.parameters(f"{kind}/Correlations/InterBucket/Correlation", "", first, second)

    def _delta_or_vega(self, kind: str, is_vol: bool, buckets: dict[str, dict[Any, _Factor]]) -> Any:
        """WS = weight x risk x CR, K = sqrt(sum(rho f WS WS)), and the margin is that of `_across`.

        f is the ratio of the lesser CR to the greater. Rates have one CR a currency, so f is between buckets.
        The cross-currency basis neither adds to it nor is scaled by it.
        """
        by_currency: dict[str, Any] = {}

        def within(bucket: str, factors: dict[Any, _Factor]) -> tuple[Any, Any]:
            if kind == "InterestRate":
                net = sum(factor.risk for name, factor in factors.items() if name != _BASIS)
                by_currency[bucket] = self._concentration(kind, is_vol, bucket, bucket, net)
                cr = dict.fromkeys(factors, by_currency[bucket])
            else:
                cr = {n: self._concentration(kind, is_vol, n[0], bucket, f.risk) for n, f in factors.items()}
            ws = {n: f.weight * f.risk * (1.0 if n == _BASIS else cr[n]) for n, f in factors.items()}
            k = _norm(ws, lambda a, b: self._rho(kind, is_vol, bucket, a, b) * _ratio(cr[a], cr[b]))
            return k, sum(ws.values())

        def gamma(a: str, b: str) -> Any:
            return self._gamma(kind, a, b) * _ratio(by_currency.get(a, 1.0), by_currency.get(b, 1.0))

        parts = {bucket: within(bucket, factors) for bucket, factors in buckets.items()}
        residual, _ = parts.pop(RESIDUAL, (0.0, 0.0))
        return _across(parts, gamma) + residual

    def _curvature(self, kind: str, buckets: dict[str, dict[Any, _Factor]], sign: int) -> Any:
        """Return max(sum(CVR) + lambda K, 0), with squared correlations in K. The residual bucket is apart.

        lambda = (z^2 - 1) (1 + theta) - theta, with z at 99.5% and theta = min(sum(CVR) / sum(|CVR|), 0).
        """

        def within(bucket: str) -> tuple[Any, Any]:
            cvr = {name: sign * factor.curvature for name, factor in buckets[bucket].items()}
            return _norm(cvr, lambda a, b: self._rho(kind, True, bucket, a, b) ** 2), sum(cvr.values())

        total = 0.0
        for is_residual in (False, True):
            parts = {bucket: within(bucket) for bucket in buckets if (bucket == RESIDUAL) == is_residual}
            net = sum(part[1] for part in parts.values())
            gross = sum(abs(factor.curvature) for bucket in parts for factor in buckets[bucket].values())
            theta = np.minimum(net / np.where(gross, gross, 1), 0)
            spread = _across(parts, lambda a, b: self._gamma(kind, a, b) ** 2)
            total = total + np.maximum(net + (_LAMBDA * (1 + theta) - theta) * spread, 0)
        if kind == "InterestRate":
            return total / self.parameters("InterestRate/RiskWeights/HistoricalVolatilityRatio") ** 2
        return total


def _by_par_rates(zero_deltas: np.ndarray, bonds: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return (tenor, node): the sizes in par swaps with the same `zero_deltas`, times their annuities.

    The swap to T pays yearly, or once if T is shorter. With A = sum(accrual P(t)), its rate is

        c = (1 - P(T)) / A,   so   dc / dz_j = (T P(T) share_j(T) + c sum(accrual t P(t) share_j(t))) / A.

    That is 0 for tenors beyond T, so the longest swap is solved for first.
    """
    found = zero_deltas.T.copy()
    for k in reversed(range(np.flatnonzero(found.any(axis=1))[-1] + 1)):
        accrual = min(_YEARS[k], 1.0)
        times = accrual * np.arange(1, round(_YEARS[k] / accrual) + 1)
        prices = bonds(times)
        annuity = accrual * sum(prices)
        payments = (1 - prices[-1]) / annuity * accrual * prices
        payments[-1] += prices[-1]
        shares = times[:, None] * tenor_shares(times, _YEARS)[:, : k + 1]
        slopes: Any = (
            sum(share[:, None] * each for share, each in zip(shares, payments, strict=True)) / annuity
        )
        found[k] /= slopes[k]
        found[:k] -= found[k] * slopes[:k]
    return found


def _ratio(first: Any, second: Any) -> Any:
    return 1.0 if first is second else np.minimum(first, second) / np.maximum(first, second)


def _norm(terms: dict[Any, Any], correlation: Callable[[Any, Any], Any], squares: Any = None) -> Any:
    """Return sqrt(squares + the sum over i != j of correlation x term_i x term_j).

    Squares default to the terms'.
    """
    total = sum(term * term for term in terms.values()) if squares is None else squares
    for first, second in itertools.combinations(terms, 2):
        total = total + 2 * correlation(first, second) * terms[first] * terms[second]
    return np.sqrt(np.maximum(total, 0))


def _across(parts: dict[str, tuple[Any, Any]], gamma: Callable[[str, str], Any]) -> Any:
    """Return sqrt(sum(K^2) + sum(gamma S S)), from each bucket's K and its net sensitivity S within +-K."""
    nets = {bucket: np.clip(net, -k, k) for bucket, (k, net) in parts.items()}
    return _norm(nets, gamma, sum(k * k for k, _ in parts.values()))
