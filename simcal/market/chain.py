"""Options as they are quoted, by price, vol or delta, on their way to European vols by strike."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from simcal.errors import InputError, one_of
from simcal.kernels.black import implied_vol, intrinsic_value
from simcal.market import chain_checks, deltas, parity
from simcal.market.american import NO_CASH, CashDividends, american_vol
from simcal.market.grid import MAX_EXPIRY

_FAR = 20  # a vol this many times off the median is in another unit, or a placeholder
_HARMLESS = 0.002  # an error in a discount factor that moves a vol of 20% by 4 bp
_STEADY = 0.01  # futures whose growth rates are this close have no large dividend between them
_SHARES = {
    "moneyness": "Relative strikes are read as strike / forward.",
    "spot moneyness": "Relative strikes are read as strike / spot.",
    "log moneyness": "Relative strikes are read as ln(strike / forward).",
    "z": "Relative strikes are read as ln(strike / forward) over the ATM vol x sqrt(expiry).",
}


@dataclass(frozen=True)
class Conventions:
    """What the quotes mean where they do not say.

    Without a `delta`, it follows from `spot_deltas_until` and `premium_adjusted`.
    """

    exercise: str | None = None
    delta: str | None = None
    atm: str = "forward"
    butterfly: str = "smile"
    likely_american: bool = False
    spot_deltas_until: float = 0.0
    premium_adjusted: bool = False
    forwards_are_futures: bool = False
    rate_has_no_unit: bool = False

    def __post_init__(self) -> None:
        one_of("exercise", self.exercise or "european", ("european", "american"))
        one_of("delta", self.delta or "spot", deltas.DELTAS)
        one_of("atm", self.atm, ("forward", "spot", "delta-neutral"))
        one_of("butterfly", self.butterfly, ("smile", "broker"))


class Chain:
    """A table of quotes that `to_vols` cleans and converts in place.

    `rows` holds one quote each, with NaN for what is not stated:

    expiry, side                 years; 1 for a call, -1 for a put, or 0
    kind, strike                 what `strike` is: a "strike", a key of _SHARES, a "delta", "risk reversal" or
                                 "butterfly", or "atm", which its convention may follow, as in "atm spot"
    basis                        the kind of delta, or ""
    bid, ask, mid                vols, or prices where is_price; only `mid` unless two_sided
    price, own_vol               the mid price and the vol, whichever of them is the quote
    forward, discount, dividend
    in_forwards                  whether prices are undiscounted shares of the forward, as for coins
    """

    def __init__(
        self, rows: pd.DataFrame, spot: float | None, conventions: Conventions, cash: CashDividends = NO_CASH
    ) -> None:
        self.cash = cash
        self.rows, self.spot, self.conventions = rows, spot, conventions
        self.forwards_follow_spot = False
        self.notes: list[str] = []
        self.left_out: dict[str, int] = {}
        self.is_american = False
        self.has_rough_rate = False
        self._american_pairs: list[parity.Pairs] = []
        """The calls and puts at one strike, unless they are known to be European."""

    def drop(self, bad: Any, reason: str) -> pd.DataFrame:
        """Leave out the `bad` rows, count them under `reason`, and return the rest."""
        if count := int(bad.sum()):
            self.left_out[reason] = self.left_out.get(reason, 0) + count
            self.rows = self.rows[~bad].copy()
        if self.rows.empty:
            reasons = "; ".join(f"left out {count:,}: {reason}" for reason, count in self.left_out.items())
            raise InputError(f"there are no usable quotes; {reasons}")
        return self.rows

    def to_vols(self) -> None:
        """Leave `rows` with absolute strikes, forwards, and vols under bid, ask and mid."""
        self.drop(self.rows.expiry > MAX_EXPIRY, f"expiry beyond {MAX_EXPIRY:g} years")
        rows = self.drop(self.rows.expiry <= 0, "expired")
        is_outright = ~rows.kind.isin(["risk reversal", "butterfly"])
        self._mark_unbid_twins()
        self.drop(is_outright & rows.two_sided & ~(rows.bid > 0), "no bid")
        self.drop(self.rows.two_sided & self.rows.bid.notna() & self.rows.ask.isna(), "no ask")
        self.drop(is_outright.loc[self.rows.index] & (self.rows.ask <= 0), "no ask")
        self.drop(self.rows.bid > self.rows.ask, "crossed")
        self.drop(
            self.rows.mid.isna() | (is_outright.loc[self.rows.index] & (self.rows.mid <= 0)), "no quote"
        )
        self._find_forwards()
        self._find_strikes()
        chain_checks.check_strikes(rows := self.rows)
        intrinsic = intrinsic_value(rows.forward, rows.strike, rows.side > 0) * rows.discount.fillna(1)
        if rows.is_price.any():
            chain_checks.check_bounds(rows[rows.is_price], intrinsic[rows.is_price])
        outside = (rows.side != 0) & (intrinsic == 0) & ((rows.side > 0) | (rows.strike != rows.forward))
        has_twin = outside.groupby([rows.expiry, rows.strike]).transform("any")
        self.drop(~outside & (rows.side != 0) & has_twin, "in the money, beside an out-of-the-money quote")
        if self.rows.is_price.any():
            self._invert()
        distance = abs(np.log(self.rows.mid / self.rows.mid.median()))
        self.drop(distance > np.log(_FAR), f"vol over {_FAR} times off the median")
        self.drop(self.rows.duplicated(["expiry", "strike", "mid"]), "duplicate")
        if repeats := self.rows.duplicated(["expiry", "strike"]).sum():
            self.notes.append(
                f"{repeats:,} quotes repeat an expiry and strike with another vol; all are kept."
            )
        if self.has_rough_rate:
            self.rows["discount"] = np.nan

    def _mark_unbid_twins(self) -> None:
        """Mark the strikes at which an option has an ask but no bid.

        That option is worth next to nothing, so the opposite one at its strike has no time value.
        """
        rows = self.rows
        unbid = rows.is_price & rows.two_sided & ~(rows.bid > 0) & (rows.ask > 0)
        rows["has_unbid_twin"] = unbid.groupby([rows.expiry, rows.strike]).transform("any")

    def _find_forwards(self) -> None:
        """Fill in the forwards: as stated, or else by put-call parity, or else from spot and rates."""
        rows = self.rows
        if rows.in_forwards.any():
            if rows.forward.isna().all():
                raise InputError("prices in coins need a column with each expiry's forward")
            rows["discount"] = rows.discount.fillna(1.0)
            for name in ("price", "bid", "ask", "mid") if rows.is_price.all() else ("price",):
                rows[name] *= rows.forward * rows.discount
        for name in ("forward", "discount", "dividend"):
            rows[name] = rows.groupby("expiry")[name].transform("median")
        self._use_pairs()
        if rows.forward.notna().any():
            rows = self.drop(~(rows.forward > 0), "no forward for the expiry")
        needs_rate = rows.forward.isna() | rows.is_price | self._bases().str.startswith("spot")
        if (needs_rate & rows.discount.isna()).any():
            if rows.discount.notna().any():
                rows = self.drop(needs_rate & rows.discount.isna(), "no rate")
            else:
                self.notes.append("No rate is given, so it is taken as 0: give `rate` (--rate) otherwise.")
        is_relative = ~rows.kind.isin(["strike", "spot moneyness"]) & ~rows.is_price
        if self.spot is None and rows.forward.isna().any() and is_relative.all():
            self.spot = 100.0
            self.notes.append("No spot is given, so it is taken as 100: give `spot` (--spot) otherwise.")
        on_spot = rows.kind.str.contains("spot") | self._bases().str.startswith("spot")
        if self.spot is None:
            if (rows.forward.isna() | on_spot).any() or self.is_american:
                raise InputError("these quotes need the spot: give `spot` (--spot), or add a column")
            return
        if rows.forward.isna().any():
            self.forwards_follow_spot = True
            if rows.dividend.isna().any() and not len(self.cash.times):
                self.notes.append(
                    "Forwards come from the spot and the rate, with no dividends where none are given."
                )
            growth = -rows.dividend.fillna(0) - np.log(rows.discount.fillna(1)) / rows.expiry
            paid = self.cash.value(growth.to_numpy(), rows.expiry.to_numpy())
            rows["forward"] = (self.spot - paid) * np.exp(growth * rows.expiry)
        else:
            self.drop(chain_checks.far_from_spot(rows, self.spot), "forward far from the spot")

    def _use_pairs(self) -> None:
        """Find the exercise style, and missing forwards and rates, from calls and puts at one strike."""
        rows, given = self.rows, self.conventions
        # Beside quoted vols, prices may be old trades: they serve only where nothing else gives a forward.
        is_used = rows.is_price | (rows.forward.isna() & (self.spot is None))
        priced = rows[is_used & (rows.price > 0) & (rows.kind == "strike") & (rows.side != 0)]
        pairs = parity.pairs_of(priced, self.cash) if len(priced) else []
        if pairs:
            chain_checks.check_parity(pairs)
            rough = parity.european_forwards([each._replace(rate=0.0) for each in pairs]).by_expiry
            if self.spot:
                chain_checks.far_from_spot(rough.assign(expiry=rough.index), self.spot)
        if len(priced):
            shown = None if given.exercise else parity.looks_american(pairs, self.spot)
            self.is_american = given.exercise == "american" or (
                given.exercise is None and (given.likely_american if shown is None else shown)
            )
            if self.is_american or (given.exercise is None and shown is None):
                self._american_pairs = pairs
            why = "" if given.exercise else ", as put-call parity shows" if shown is not None else ""
            self.notes.append(
                f"Prices are read as {'American' if self.is_american else 'European'}{why}"
                + ("." if given.exercise or why else ": give `exercise` (--exercise) otherwise.")
            )
        unknown = priced.forward.isna().any(), priced.discount.isna().any()
        if pairs and given.rate_has_no_unit and not self.is_american:
            chain_checks.check_rate_unit(pairs)
        if not pairs or not any(unknown):
            return
        if self.is_american and self.spot is None:
            self.spot = parity.american_spot(pairs)
            self.notes.append(f"The spot, {self.spot:.6g}, is implied from the forwards.")
        found = self._implied(pairs)
        if (
            not found.has_usable_rate
            and (rate := self._rate_in_place_of(found, pairs[-1].expiry)) is not None
        ):
            rows["discount"] = rows.discount.fillna(np.exp(-rate * rows.expiry))
            found, unknown = self._implied([each._replace(rate=rate) for each in pairs]), (unknown[0], False)
        implied = found.by_expiry
        what = " and ".join(np.compress(unknown, ["forwards", "discount factors"])).capitalize()
        self.notes += [f"{what} are implied from put-call parity."] * bool(what)
        for name in ("forward", "discount"):
            rows[name] = rows[name].fillna(rows.expiry.map(implied[name]))
        if rows.discount.isna().any():
            rates = np.interp(rows.expiry, implied.index, -np.log(implied.discount) / implied.index)
            rows["discount"] = rows.discount.fillna(np.exp(-rates * rows.expiry))
            self.notes.append("An expiry with no pair of a call and a put takes the rate of its neighbours.")

    def check_cash_dividends(self) -> None:
        """After `to_vols`, refuse prices that show a large cash dividend, if none was given."""
        if len(self.cash.times) or not (self._american_pairs and self.spot and self.rows.is_price.any()):
            return
        by_expiry = self.rows.groupby("expiry")[["forward", "discount"]].median()
        if not self.is_american:  # a dividend blurs the exercise, and European parity then hides it
            by_expiry = parity.american_forwards(self._american_pairs, self.spot).by_expiry
        if expiry := parity.after_cash_dividend(self._american_pairs, by_expiry, self.spot):
            raise InputError(
                f"the prices are American, and show a cash dividend shortly before the expiry at "
                f"{expiry:.3g} years. As a yield it would give wrong vols: give the amounts by ex-date as "
                "`cash_dividends` (--cash-dividend in `simcal calibrate`)"
            )

    def _implied(self, pairs: list[parity.Pairs]) -> parity.Implied:
        if self.is_american and self.spot:
            return parity.american_forwards(pairs, self.spot)
        return parity.european_forwards(pairs)

    def _rate_in_place_of(self, found: parity.Implied, longest: float) -> float | None:
        """Return the futures' growth rate for a rate that parity leaves open, or None if no vol needs one."""
        futures = self.rows.groupby("expiry").forward.first().dropna()
        if self.conventions.forwards_are_futures and len(futures) > 2:
            growth = np.diff(np.log(futures)) / np.diff(futures.index)
            if np.ptp(growth) < _STEADY and growth.min() > 0:
                rate = float(np.average(growth, weights=np.diff(futures.index)))
                self.notes.append(
                    f"The prices are too noisy to give a rate. It is the futures' growth, {rate:.2%}, "
                    "which is too low by any dividend yield: give `rate` (--rate) otherwise."
                )
                return rate
        if found.rate_error * longest <= _HARMLESS:
            self.has_rough_rate = True
            self.notes.append("The expiries are too short to give a rate for a run: give `rate` (--rate).")
            return None
        known = f"only to within {found.rate_error:.1%}" if found.rate_error < 1 else "as no sensible number"
        raise InputError(f"put-call parity gives the rate in these prices {known}: give `rate` (--rate)")

    def _kinds(self) -> pd.Series:
        return self.rows.kind.replace("atm", f"atm {self.conventions.atm}")

    def _bases(self) -> pd.Series:
        """Return the delta convention of each row, or "" where it needs none."""
        rows, given = self.rows, self.conventions
        usual = np.where(rows.expiry <= given.spot_deltas_until, "spot", "forward").astype(object)
        usual += "-premium-adjusted" * given.premium_adjusted
        bases = rows.basis.where(rows.basis != "", given.delta or usual)
        return bases.where(
            self._kinds().isin(["delta", "risk reversal", "butterfly", "atm delta-neutral"]), ""
        )

    def _find_strikes(self) -> None:
        """Turn every kind of relative strike and delta into an absolute strike."""
        rows, spot = self.rows, self.spot or np.nan
        rows["kind"], rows["basis"] = self._kinds(), self._bases()
        if (rows.is_price & (rows.basis != "")).any():
            raise InputError("prices by delta do not give a strike: quote vols instead")
        if (rows.is_price & (rows.kind == "z")).any():
            raise InputError("prices by z do not give a strike: quote vols instead")
        if (rows.kind == "z").any():
            is_atm = (rows.kind == "atm forward") | ((rows.kind == "z") & (rows.strike == 0))
            rows["atm_vol"] = rows.mid.where(is_atm).groupby(rows.expiry).transform("mean")
            rows = self.drop((rows.kind == "z") & rows.atm_vol.isna(), "no vol at z = 0 for the expiry")
        self.notes += [_SHARES[kind] for kind in _SHARES if (rows.kind == kind).any()]
        self.notes += [f"ATM is read as {kind[4:]}." for kind in rows.kind.unique() if kind.startswith("atm")]
        for basis, last in rows[rows.basis != ""].groupby("basis").expiry.max().sort_values().items():
            self.notes.append(f"Deltas to {last:.3g} years are read as {basis} deltas.")
        # A spot delta is the forward delta times the dividend discount factor.
        by_delta = rows.kind.isin(["delta", "risk reversal", "butterfly"]) & rows.basis.str.startswith("spot")
        rows["strike"] /= np.where(by_delta, rows.forward * rows.discount.fillna(1) / spot, 1)
        rows["adjusted"] = rows.basis.str.endswith("adjusted")
        if rows.kind.isin(["risk reversal", "butterfly"]).any():
            self._find_wings()
        rows = self.rows
        rows["strike"] = np.where(rows.kind == "strike", rows.strike, rows.forward * self._moneyness(rows))
        self.drop(~((rows.strike > 0) & np.isfinite(rows.strike / rows.forward)), "no strike has this delta")

    def _moneyness(self, rows: pd.DataFrame) -> np.ndarray:
        """Convert strikes given by delta, z or a share to strike / forward."""
        deviation, spot = rows.mid * np.sqrt(rows.expiry), (self.spot or np.nan) / rows.forward
        by_kind = {
            "moneyness": rows.strike,
            "spot moneyness": rows.strike * spot,
            "log moneyness": np.exp(rows.strike),
            "z": np.exp(rows.strike * rows.get("atm_vol", np.nan) * np.sqrt(rows.expiry)),
            "delta": np.exp(deltas.delta_strike(rows.strike, deviation, rows.adjusted)),
            "atm spot": spot,
            "atm delta-neutral": np.exp(deltas.neutral_strike(deviation, rows.adjusted)),
        }
        return np.select([rows.kind == kind for kind in by_kind], list(by_kind.values()), 1.0)

    def _find_wings(self) -> None:
        """Turn each risk reversal (call less put) into a call, and its butterfly into a put."""
        rows = self.drop(self.rows.duplicated(["expiry", "kind", "strike", "mid"]), "duplicate")
        is_broker = self.conventions.butterfly == "broker"
        self.notes.append(f"Butterflies are read as {'broker' if is_broker else 'smile'} strangles.")
        spreads = rows[rows.kind.isin(["risk reversal", "butterfly"])].sort_values("kind")
        for (expiry, delta), pair in spreads.groupby(["expiry", "strike"]):
            atm = rows[(rows.expiry == expiry) & rows.kind.str.startswith("atm")]
            if len(atm) != 1 or pair.kind.tolist() != ["butterfly", "risk reversal"]:
                raise InputError(
                    f"the smile at {expiry:.3g} years needs one ATM vol and, at each delta, "
                    "one risk reversal and one butterfly"
                )
            (butterfly, reversal), level, root = pair.mid, atm.mid.iloc[0], np.sqrt(expiry)
            if is_broker:
                centre, adjusted = np.log(self._moneyness(atm))[0], pair.adjusted.iloc[0]
                butterfly = deltas.smile_butterfly(
                    centre, root * level, root * reversal, root * butterfly, delta, adjusted
                )
                butterfly /= root
            if level + butterfly <= abs(reversal) / 2:
                raise InputError(f"the risk reversal at {expiry:.3g} years leaves one wing with no vol")
            rows.loc[pair.index, "mid"] = level + butterfly + np.array([-reversal, reversal]) / 2
            rows.loc[pair.index, "strike"] = [-delta, delta]
        rows.loc[spreads.index, "kind"] = "delta"
        rows.loc[spreads.index, ["bid", "ask"]] = np.nan

    def _invert(self) -> None:
        """Replace prices by their implied vols, and leave out those that have none."""
        rows = self.rows
        floor = intrinsic_value(rows.forward, rows.strike, rows.side > 0) * rows.discount.fillna(1)
        if self.is_american:
            floor = np.maximum(floor, intrinsic_value(self.spot or np.nan, rows.strike, rows.side > 0))
        # Where the bid, or a slightly different forward, would leave no time value, any vol fits.
        is_empty = (floor > 0) & ((rows.bid <= floor) | (rows.mid < 1.002 * floor) | rows.has_unbid_twin)
        self.drop(rows.is_price & (rows.mid <= floor), "below intrinsic")
        rows = self.drop(
            self.rows.is_price & is_empty.loc[self.rows.index], "in the money, with no time value"
        )
        forward, strike, expiry = rows[["forward", "strike", "expiry"]].to_numpy().T
        discount, is_call = rows.discount.fillna(1).to_numpy(), rows.side.to_numpy() > 0
        prices = rows[["bid", "ask", "mid"]].to_numpy().T
        if self.is_american and self.spot:
            rate = -np.log(discount) / expiry
            dividend = rate - self.cash.growth(self.spot, forward, expiry)
            vols = american_vol(prices, self.spot, strike, expiry, rate, dividend, is_call, self.cash)
        else:
            vols = implied_vol(prices / discount, forward, strike, expiry, is_call)
        rows[["bid", "ask", "mid"]] = np.where(rows.is_price, vols, prices).T
        rows = self.drop(~(rows.mid > 0), "above the price of any vol")
        if rows.is_price.any():
            chain_checks.check_implied(rows[rows.is_price])
