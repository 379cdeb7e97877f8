"""SA-CCR's add-ons (CRE52.29 to CRE52.73) and the effective maturity of each netting set, on every path."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES64, Pack, View, lanewise, span
from simcal.kernels.vmath import normal_cdf
from simcal.risk.capital.positions import Positions
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.capital import Supervisory

_SHORT_END, _LONG_END = 1.0, 5.0  # years; the edges of the rate buckets (CRE52.57)
INSTANTS = (np.arange(4) + 0.5) / 4
"""The shares of an interval at which a maturity factor is averaged. tests/risk/capital checks the KVA."""
_NEAR_ZERO = 1e-12  # stands for a strike or a time to expiry of 0


class AddOns(NamedTuple):
    """Holds arrays (netting set, path)."""

    unmargined: np.ndarray
    margined: np.ndarray
    """It is still to be multiplied by the netting set's maturity factor."""
    maturity: np.ndarray
    """The mean by notional, or 0 without a position."""


class _Terms(NamedTuple):
    """Holds the positions that count at some time, for the kernel. Several columns are as in `Record`."""

    netting_set: np.ndarray
    row: np.ndarray
    strike_row: np.ndarray
    life_row: np.ndarray
    on_price: np.ndarray
    on_strike: np.ndarray
    slope: np.ndarray
    """An option's delta is N(slope x log level + `shift`). Other positions have a slope of 0."""
    shift: np.ndarray
    weights: np.ndarray
    """(position, unmargined or margined): the add-on for a price and a delta of 1."""
    notionals: np.ndarray
    """(position, price or strike): the notional for a price of 1 in either row."""
    maturity: np.ndarray
    correlation: np.ndarray
    ends_entity: np.ndarray
    ends_hedging_set: np.ndarray


class Aggregation:
    """Adds up some `positions`. `life_rows` gives each trade's row among the shares that are alive."""

    def __init__(self, positions: Positions, numbers: Supervisory, life_rows: np.ndarray) -> None:
        self._positions, self._numbers, table = positions, numbers, positions.table
        self._columns = {name: table[name].copy() for name in table.dtype.names or ()}
        self._columns["life_row"] = life_rows[table["trade"]]
        for name in ("start", "expiry"):
            self._columns[f"{name}_forward"] = positions.log_forwards(table["row"], table[name].clip(0))

    def add_ons(
        self, start: float, stops: np.ndarray, prices: np.ndarray, logs: np.ndarray, lives: np.ndarray
    ) -> AddOns:
        """Return the add-ons of the mean positions from `start` to each set's stop, which may be `start` too.

        `prices`, the `logs` of the levels and `lives` are by row, and over paths that fill whole packs.
        """
        totals = np.zeros((4, len(stops), prices.shape[1]))
        _aggregate(self._terms(start, stops), prices, logs, lives, totals)
        maturity = np.divide(totals[3], totals[2], out=totals[3], where=totals[2] > 0)
        return AddOns(totals[0], totals[1], maturity)

    def _terms(self, start: float, stops: np.ndarray) -> _Terms:
        """Work out all that does not depend on the path.

        add-on = factor x amount x price x delta x maturity factor, and for rates times the duration
        delta = side x N(side x (ln(forward / strike) + vol^2 T / 2) / (vol sqrt(T)))
        """
        numbers, whole, stop = self._numbers, self._columns, stops[self._columns["netting_set"]]
        counts = np.flatnonzero((whole["expiry"] > start + SAME_TIME) & (whole["since"] <= stop + SAME_TIME))
        own, stop = {name: column[counts] for name, column in whole.items()}, stop[counts]
        first = np.clip(own["since"], start, stop)
        length = np.minimum(own["expiry"], stop) - first
        share = np.divide(length, stop - start, out=np.ones_like(length), where=stop > start)
        instants, middle = first + length * INSTANTS[:, None], first + length / 2
        amount = own["amount"] * share * self._mean_shares(own["schedule"], middle)

        least, rate = numbers.least_days / numbers.business_days, numbers.duration_rate
        durations, rates = np.ones_like(instants), np.flatnonzero(own["is_rate"])
        near, far = (
            np.exp(-rate * (own[end][rates] - instants[:, rates]).clip(0)) for end in ("start", "expiry")
        )
        durations[:, rates] = np.maximum((near - far) / rate, least)
        maturity_factors = np.sqrt(np.clip(own["paid"] - instants, least, 1))
        weights = np.column_stack([(durations * maturity_factors).mean(axis=0), durations.mean(axis=0)])
        weights *= (amount * own["factor"] * np.where(own["side"] < 0, -1, 1))[:, None]

        now = self._positions.log_forwards(slice(None), np.array([(start + stops.max()) / 2]))[own["row"]]
        carry = own["expiry_forward"] - np.where(own["start"] > middle, own["start_forward"], now)
        deviation = own["vol"] * np.sqrt(np.maximum(own["expiry"] - middle, _NEAR_ZERO))
        slope = own["side"] / deviation
        shift = slope * (carry - np.log(np.maximum(own["strike"], _NEAR_ZERO)) + deviation**2 / 2)

        # With these loadings on one factor, the three rate buckets have Basel's correlations.
        years, outer = own["expiry"] - middle, np.sqrt(numbers.far_bucket_correlation)
        bucket = own["is_rate"] * (1 + (years >= _SHORT_END - SAME_TIME) + (years > _LONG_END + SAME_TIME))
        correlation = np.choose(
            bucket, [own["correlation"], outer, numbers.near_bucket_correlation / outer, outer]
        )
        ends_hedging_set = _is_last(own["netting_set"]) | _is_last(own["hedging_set"])
        notionals = np.column_stack([own["contract_strike"] == 0, own["contract_strike"]])
        return _Terms(
            **{name: own[name] for name in _Terms._fields[: _Terms._fields.index("slope")]},
            slope=slope,
            shift=shift,
            weights=weights,
            notionals=notionals * (abs(amount) * own["notional_share"])[:, None],
            maturity=own["paid"] - middle,
            correlation=correlation,
            ends_entity=ends_hedging_set | _is_last(own["entity"]) | _is_last(bucket),
            ends_hedging_set=ends_hedging_set,
        )

    def _mean_shares(self, schedules: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the mean share of each amount over what is left of its life (CRE52.37)."""
        found, changing = np.ones(len(times)), np.flatnonzero(schedules >= 0)
        starts, ends, shares = self._positions.schedules[:, schedules[changing]]
        lengths = (ends - np.maximum(starts, times[changing, None])).clip(0)
        found[changing] = (lengths * shares).sum(axis=1) / np.maximum(lengths.sum(axis=1), _NEAR_ZERO)
        return found


def _is_last(keys: np.ndarray) -> np.ndarray:
    return np.diff(keys, append=-1) != 0


@lanewise
def _deltas(logs: View, slope: Pack, shift: Pack, out: View) -> None:
    for i in span(out.shape[0], LANES64):
        out[i:] = normal_cdf(logs[i:] * slope + shift)


@kernel
def _aggregate(
    terms: _Terms, prices: np.ndarray, logs: np.ndarray, lives: np.ndarray, totals: np.ndarray
) -> None:
    """Add to `totals`, by netting set: both add-ons, the notional, and the notional times its maturity.

    With each entity's add-on A and correlation r, a hedging set's is sqrt((sum r A)^2 + sum (1 - r^2) A^2).
    """
    paths = prices.shape[1]
    sizes, entity, common, apart = (
        np.empty(paths),
        np.zeros((2, paths)),
        np.zeros((2, paths)),
        np.zeros((2, paths)),
    )
    for j in range(len(terms.row)):
        price, other, life = prices[terms.row[j]], prices[terms.strike_row[j]], lives[terms.life_row[j]]
        if terms.slope[j]:
            _deltas(logs[terms.row[j]], terms.slope[j], terms.shift[j], sizes)
        else:
            sizes.fill(1)
        on_price, on_strike, s = terms.on_price[j], terms.on_strike[j], terms.netting_set[j]
        for p in range(paths):
            sizes[p] *= life[p] * max(on_price * price[p], on_strike * other[p])
        for basis in range(2):
            weight, own = terms.weights[j, basis], entity[basis]
            for p in range(paths):
                own[p] += weight * sizes[p]
        by_price, by_strike, maturity = terms.notionals[j, 0], terms.notionals[j, 1], terms.maturity[j]
        notionals, weighted = totals[2, s], totals[3, s]
        for p in range(paths):
            notional = life[p] * (by_price * price[p] + by_strike * other[p])
            notionals[p] += notional
            weighted[p] += notional * maturity
        for basis in range(2 if terms.ends_entity[j] else 0):
            own, shared, alone, r = entity[basis], common[basis], apart[basis], terms.correlation[j]
            for p in range(paths):
                shared[p] += r * own[p]
                alone[p] += (1 - r * r) * own[p] * own[p]
            own.fill(0)
            if terms.ends_hedging_set[j]:
                total = totals[basis, s]
                for p in range(paths):
                    total[p] += np.sqrt(max(shared[p] * shared[p] + alone[p], 0.0))
                shared.fill(0)
                alone.fill(0)
