"""American options under Black-Scholes: prices, and the European vols that American prices imply.

The exercise boundary B solves the fixed point "FP-B" of Andersen, Lake and Offengenden, "High-performance
American option pricing" (2016). Only puts of strike 1 are priced: a call is the put with spot and strike, and
rate and yield, swapped. Eight options run side by side.

Cash dividends are escrowed: the spot less the value of those up to the expiry is lognormal. They break the
boundary into pieces, so such options go to a tree.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from simcal.kernels import vmath
from simcal.kernels.black import black_price, implied_vol
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES64, Cell, Pack, View, lanewise, padded, span

_NODES, _ROUNDS = 7, 6
_STEPS, _REACH = 200, 60
"""The tree's steps, and its nodes on each side: over five standard deviations at the expiry.
tests/pricing/test_americans.py checks its prices against QuantLib's."""
# The boundary is held at Chebyshev points in sqrt(time to expiry / expiry). At expiry it is known.
_ROOTS = (1 - np.cos(np.pi * np.arange(1, _NODES + 1) / _NODES)) / 2


def _rule(roots: np.ndarray, count: int) -> np.ndarray:
    """Build Gauss points (node, point, column) for integrals over the wait w from each time node.

    The columns are sqrt(w / expiry), the weight, and the weights that interpolate the nodes at that time.
    Substituting w = time x cos(angle)^2 removes the square roots at both ends.
    """
    points, weights = np.polynomial.legendre.leggauss(count)
    angle, root = np.pi / 4 * (points + 1), roots[:, None]
    powers = np.arange(1, _NODES + 1)
    basis = (root * np.sin(angle))[..., None] ** powers @ np.linalg.inv(_ROOTS[:, None] ** powers)
    return np.dstack([root * np.cos(angle), np.pi / 4 * weights * root**2 * np.sin(2 * angle), basis])


_BOUNDARY_RULE, _PRICE_RULE = _rule(_ROOTS, 6), _rule(np.ones(1), 24)


def _integrals(
    terms: list[Pack], depths: View, rule: View, node: Pack | int, height: Pack, sign: int
) -> tuple[Pack, Pack]:
    """Integrate r exp(-r w) N(sign d-) and q exp(-q w) N(sign d+) over the wait w.

    `terms` are r, q and the variance, each times the expiry. `height` is ln(level / B at expiry), and
    `depths` are ln(B at expiry / B) squared, which is nearly a polynomial.
    """
    r, q, variance = terms
    deviation, by_rate, by_yield = variance.sqrt(), Cell(r.like(0)), Cell(r.like(0))
    for point in span(rule.shape[1]):
        root, weight = rule[node, point, 0], rule[node, point, 1]
        square = r.like(0)
        for each in range(_NODES):
            square = square + depths[each, 0:] * rule[node, point, 2 + each]
        wait = root * root
        upper = (height + square.at_least(0).sqrt() + (r - q + 0.5 * variance) * wait) / (deviation * root)
        by_rate.value += vmath.exp(-r * wait) * vmath.normal_cdf(sign * (upper - deviation * root)) * weight
        by_yield.value += vmath.exp(-q * wait) * vmath.normal_cdf(sign * upper) * weight
    return r * by_rate.value, q * by_yield.value


@lanewise
def _premium(options: View, i: Pack, depths: View, roots: View, rule: View, last: View, rounds: Pack) -> None:
    """Replace the log spots in row 3 of `options` with early exercise premiums."""
    r, q, variance = terms = [options[row, i:] for row in range(3)]
    top = (q > r).select(vmath.log(r / q), 0)
    # Start from Bjerksund and Stensland's boundary, which runs from `top` to that of the perpetual put.
    drift = (r - q) / variance - 0.5
    power = -drift - (drift * drift + 2 * r / variance).sqrt()
    fall = (1 - power / (power - 1) * vmath.exp(-top)).at_least(1e-9).at_most(0.999)
    for node in span(roots.shape[0]):
        guess = vmath.log(1 + fall * vmath.expm1(-2 * variance.sqrt() * roots[node] / fall))
        depths[node, 0:] = guess * guess
    for _ in span(rounds):
        for node in span(roots.shape[0]):
            height, time = -depths[node, 0:].sqrt(), roots[node] * roots[node]
            by_rate, by_yield = _integrals(terms, depths, rule, node, height, 1)
            deviation = variance.sqrt() * roots[node]
            upper = (height + top + (r - q + 0.5 * variance) * time) / deviation
            above = by_rate + vmath.exp(-r * time) * vmath.normal_cdf(upper - deviation)
            below = by_yield + vmath.exp(-q * time) * vmath.normal_cdf(upper)
            depth = (top - vmath.log(above.at_least(1e-300) / below.at_least(1e-300))).at_least(0)
            depths[node, 0:] = depth * depth
    by_rate, by_yield = _integrals(terms, depths, last, 0, options[3, i:] - top, -1)
    options[3, i:] = by_rate - vmath.exp(options[3, i:]) * by_yield


@kernel
def _premiums(options: np.ndarray, roots: np.ndarray, rule: np.ndarray, last: np.ndarray) -> None:
    depths = np.empty((len(roots), LANES64))
    for i in range(0, options.shape[1], LANES64):
        _premium(options, i, depths, roots, rule, last, _ROUNDS)


class CashDividends(NamedTuple):
    """Cash dividends by ex-date, in years."""

    times: np.ndarray = np.zeros(0)
    amounts: np.ndarray = np.zeros(0)

    def value(self, growth: ArrayLike, expiry: ArrayLike) -> np.ndarray:
        """Discount the dividends up to `expiry` to day 0, at `growth`: the rate less the yield."""
        is_due = np.greater_equal.outer(np.add(expiry, 1e-9), self.times)
        return (is_due * np.exp(-np.multiply.outer(growth, self.times))) @ self.amounts

    def growth(self, spot: float, forward: ArrayLike, expiry: ArrayLike) -> np.ndarray:
        """Solve for the rate less the yield at which `spot` has this forward."""
        growth = np.log(np.divide(forward, spot)) / expiry
        for _ in range(10 * bool(len(self.times))):
            growth = np.log(forward / (spot - self.value(growth, expiry))) / expiry
        return growth


NO_CASH = CashDividends()


@kernel
def _tree_premiums(options: np.ndarray, times: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """Return the early exercise premium of each row of `options`, on a trinomial tree.

    It is the American less the European on the same tree, so that most of the tree's error cancels. The nodes
    are fixed shares of the forward, so steps may be of any length, and one ends on each ex-date.
    """
    premiums, order, count = np.empty(len(options)), np.argsort(times)[::-1], 2 * _REACH + 1
    levels, american, european = np.empty(count), np.empty(count), np.empty(count)
    held, unexercised = np.empty(count), np.empty(count)
    for i in range(len(options)):
        vol, pure, strike, expiry, rate, growth, sign = options[i]
        up = np.exp(vol * np.sqrt(1.5 * expiry / _STEPS))  # a full step then goes each way with a third
        for j in range(count):
            levels[j] = levels[j - 1] * up if j else pure / up**_REACH
            american[j] = european[j] = max(sign * (levels[j] * np.exp(growth * expiry) - strike), 0.0)
        end, ahead = expiry, 0.0  # `levels` and the dividends `ahead` are in day 0's money
        for k in range(len(times) + 1):
            start, amount = (times[order[k]], amounts[order[k]]) if k < len(times) else (0.0, 0.0)
            if start > expiry + 1e-9:
                continue
            steps = int(np.ceil((end - start) / expiry * _STEPS - 1e-6))
            step = (end - start) / max(steps, 1)
            discount = np.exp(-rate * step)
            rise = discount * np.expm1(vol * vol * step) / ((up - 1) ** 2 * (1 + 1 / up))
            fall, stay = rise * up, discount - rise * (1 + up)
            for n in range(steps - 1, -1, -1):
                for j in range(count - 2):
                    held[j + 1] = fall * american[j] + stay * american[j + 1] + rise * american[j + 2]
                    unexercised[j + 1] = fall * european[j] + stay * european[j + 1] + rise * european[j + 2]
                for j in (0, count - 1):  # the outermost nodes stay where they are
                    held[j], unexercised[j] = discount * american[j], discount * european[j]
                grown = np.exp(growth * (start + n * step))
                for j in range(count):
                    american[j] = max(held[j], sign * ((levels[j] + ahead) * grown - strike))
                    european[j] = unexercised[j]
            grown = np.exp(growth * start)
            end, ahead = start, ahead + amount / grown
            for j in range(count):  # just before the ex-date
                american[j] = max(american[j], sign * ((levels[j] + ahead) * grown - strike))
        premiums[i] = american[_REACH] - european[_REACH]
    return premiums


def _columns(*arrays: ArrayLike) -> list[np.ndarray]:
    return [np.array(each, float) for each in np.broadcast_arrays(*map(np.atleast_1d, arrays))]


def american_price(
    vol: ArrayLike,
    spot: ArrayLike,
    strike: ArrayLike,
    expiry: ArrayLike,
    rate: ArrayLike,
    dividend: ArrayLike,
    call: ArrayLike,
    cash: CashDividends = NO_CASH,
) -> np.ndarray:
    """Price American options under Black-Scholes, with NumPy broadcasting.

    `rate` and `dividend` are continuous, and `cash` holds any cash dividends.

    >>> american_price(0.2, 36, 40, 1, 0.06, 0, call=False).round(2)
    array([4.49])
    """
    vol, spot, strike, expiry, rate, dividend, call = _columns(
        vol, spot, strike, expiry, rate, dividend, call
    )
    pure = spot - cash.value(rate - dividend, expiry)
    held, paid = np.where(call, (strike, pure), (pure, strike))
    r, q = np.where(call, (dividend, rate), (rate, dividend)) * expiry
    price = np.exp(-r) * black_price(vol, held * np.exp(r - q), paid, expiry, False)
    # With q < r < 0 there are two boundaries. Raising both rates until r is 0 bounds that tiny premium.
    r, q = np.maximum(r, 0), q - np.minimum(r, 0)
    if count := int((early := ((r > 0) | (q < 0)) & (pure == spot)).sum()):
        options = np.ones((4, padded(count, LANES64)))
        options[:, :count] = [each[early] for each in (r, q, vol**2 * expiry, np.log(held / paid))]
        _premiums(options, _ROOTS, _BOUNDARY_RULE, _PRICE_RULE)
        price[early] += paid[early] * np.maximum(options[3, :count], 0)
    if (rows := pure < spot).any():
        options = np.column_stack([vol, pure, strike, expiry, rate, rate - dividend, 2 * call - 1])
        price[rows] += _tree_premiums(options[rows], *cash)
    return np.maximum(price, (spot - strike) * (2 * call - 1))


def american_vol(
    price: ArrayLike,
    spot: ArrayLike,
    strike: ArrayLike,
    expiry: ArrayLike,
    rate: ArrayLike,
    dividend: ArrayLike,
    call: ArrayLike,
    cash: CashDividends = NO_CASH,
) -> np.ndarray:
    """Invert `american_price`. The vol is NaN where none gives the price, or where many do."""
    price, *terms = _columns(price, spot, strike, expiry, rate, dividend, call)
    spot, strike, expiry, rate, dividend, call = terms
    growth = np.exp(rate * expiry)
    forward = (spot - cash.value(rate - dividend, expiry)) * np.exp((rate - dividend) * expiry)

    def as_european(prices: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return implied_vol(prices * growth[rows], forward[rows], strike[rows], expiry[rows], call[rows])

    # Read as a European's, a price gives a vol that is too high, and nearly linear in the true one.
    rows = price > np.maximum((spot - strike) * (2 * call - 1), 0)
    target, found = np.full((2, *price.shape), np.nan)
    target[rows] = as_european(price[rows], rows)
    rows = target > 0
    vol = high = target[rows]
    low, before, miss_before = np.zeros((3, len(vol)))
    for attempt in range(40):
        arguments: list[Any] = [vol, *(each[rows] for each in terms), cash]
        miss = as_european(american_price(*arguments), rows) - target[rows]
        low, high = np.where(miss < 0, (vol, high), (low, vol))
        with np.errstate(all="ignore"):
            step = miss * ((vol - before) / (miss - miss_before) if attempt else 1)
        is_open = ~(abs(step) < 1e-5 * vol)
        found[rows] = np.where(is_open, np.nan, vol - step)
        after = np.where((low < vol - step) & (vol - step < high), vol - step, (low + high) / 2)
        vol, low, high, before, miss_before = (each[is_open] for each in (after, low, high, vol, miss))
        rows[rows.copy()] = is_open
        if not len(vol):
            break
    return found
