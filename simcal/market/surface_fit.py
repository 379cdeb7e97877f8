"""Fits a surface to a chain of quotes.

1. Each expiry gets a sketch: a robust smooth curve through its quotes, with wings.
2. The sketches are put in calendar order, and continued past the last expiry.
3. Each is replaced by the closest mixture of lognormals that respects the spreads (`mixture`).
4. The mixtures become splines on common knots, whose coefficients rise with the expiry.

Step 3 rules out butterfly arbitrage, and step 4 calendar arbitrage. The density of the result is checked, and
quotes so wild that it fails are fitted again with more caution. w is total variance and k the log strike.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.interpolate import BSpline, make_interp_spline
from scipy.optimize import isotonic_regression

from simcal.errors import InputError
from simcal.kernels.black import deviation_of, log_otm_price
from simcal.market.grid import MAX_EXPIRY
from simcal.market.mixture import NO_QUOTES, Smile, closest_mixture

_SPACING = 0.03  # of the common knots, in asinh(k / the first ATM deviation)
_FARTHEST = 40.0  # log strike, beyond which total variance is flat
_STEEPEST = 0.8  # dw / dk of a wing; Lee's moment formula allows up to 2
_LOWEST = 0.8  # of the last quote's variance, to which a falling wing sinks
_WIDEST = 10.0  # vol x sqrt(expiry) of a quote
_MID_SPREAD = 0.004  # the half spread of a quote without one, as a share of its vol
_MARGIN = 0.005  # the least density between expiries, as a share of Black's
_ENOUGH = 7  # quotes of an expiry, for one to be judged by the others
# examples/benchmarks/anchored_paths.py checks that paths can follow what these give.
_SOON_AFTER = 1.125  # times the last quoted expiry: its smile's ripples are gone by then
_RIPPLE = 0.3  # ATM deviations, over which that smile is smoothed
_CAUTIONS = 5
_PIECES = 14  # of a sketch
_STIFFNESS = 10.0 ** np.arange(4, -3, -1)  # the candidates for a sketch; a tie goes to the stiffest


class _NoImpliedVol(Exception):
    """A mixture has prices that no vol gives."""


def fit_splines(quotes: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit the total variance w at each expiry as a cubic B-spline in the log strike k.

    The result is the expiries, the knots, and the coefficients (expiry, coefficient).
    """
    if (widest := (quotes.vol * np.sqrt(quotes.expiry)).max()) > _WIDEST or quotes.expiry[-1] > MAX_EXPIRY:
        raise InputError(
            f"a surface needs expiries of at most {MAX_EXPIRY:g} years and vol x sqrt(expiry) of at most "
            f"{_WIDEST:g}, not {quotes.expiry[-1]:.4g} and {widest:.3g}: are the vols in percent?"
        )
    expiries, smiles = quotes.expiries, [_smile(quotes, rows) for rows in quotes.smiles()]
    unit = min(np.median(smile.deviation[abs(smile.k).argsort()[:3]]) for smile in smiles)
    count = int(np.arcsinh(_FARTHEST / unit) / _SPACING) + 1
    k = unit * np.sinh(_SPACING * np.arange(-count, count + 1))
    sketches = np.array([_sketch(smile, k) for smile in smiles])
    ordered = _in_calendar_order(expiries, smiles, k, sketches)
    moves = np.sqrt(ordered / sketches)
    smiles = [smile.scaled(np.interp(smile.k, k, move)) for smile, move in zip(smiles, moves, strict=True)]
    for caution in range(_CAUTIONS):
        try:
            w = np.array(
                [_mixture_with_wings(k, *each, caution) for each in zip(ordered, smiles, strict=True)]
            )
            times, w = _with_later_expiries(expiries, k, w, ordered[-1], caution)
        except _NoImpliedVol:
            continue
        times, w = _with_bridging_expiries(times, k, _rising_splines(k, w)(k).T)
        spline = _rising_splines(k, w)
        if _least_density(k, spline, np.linspace(0, 1, 6)).min() > 0:
            return times, spline.t, np.ascontiguousarray(spline.c.T)
    raise InputError(
        f"no arbitrage-free surface comes near these {len(quotes):,} quotes: check_arbitrage(quotes) shows "
        "the worst. To do without one, use quotes.market(anchor=False), or anchor = false under [quotes]"
    )


def _rising_splines(k: np.ndarray, w: np.ndarray) -> BSpline:
    """Interpolate the smiles by splines whose total variance never falls with the expiry.

    B-splines are not negative, so it is enough to put their coefficients in order.
    """
    spline = make_interp_spline(k, w.T, k=3)
    return BSpline(spline.t, np.maximum.accumulate(spline.c, axis=1), 3)


def _least_density(k: np.ndarray, spline: BSpline, shares: np.ndarray) -> np.ndarray:
    """Find the lowest density over Black's (Durrleman's g) at `shares` of the way between smiles."""
    ends = (spline(k, order) for order in range(3))
    w, slope, bend = (each[:, :-1] + shares[:, None, None] * np.diff(each) for each in ends)
    density = (1 - 0.5 * k[:, None] * slope / w) ** 2 - 0.25 * slope**2 * (1 / w + 0.25) + 0.5 * bend
    return density.min(axis=(0, 1))


def _sound_between(k: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Tell, for each two neighbouring smiles, whether the density stays positive between them."""
    return _least_density(k, make_interp_spline(k, w.T, k=3), np.array([0.1, 0.3, 0.6])) > _MARGIN


def _with_bridging_expiries(
    expiries: np.ndarray, k: np.ndarray, w: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Add expiries wherever a straight line in w between two smiles holds butterfly arbitrage.

    A straight line in prices holds none, but fattens the tails. So only as much of it as needed is mixed in.
    """
    shares, times, rows = np.arange(1, 8)[:, None] / 8, [expiries], [w]
    for i in np.flatnonzero(~_sound_between(k, w)):
        first, last = log_otm_price(k, np.sqrt(w[i : i + 2]))
        by_price = np.logaddexp(np.log(1 - shares) + first, np.log(shares) + last)
        by_variance = log_otm_price(k, np.sqrt(w[i] + shares * (w[i + 1] - w[i])))
        for part in (0.03, 0.1, 0.3, 1 - 1e-9):
            mixed = deviation_of(k, np.logaddexp(np.log(part) + by_price, np.log1p(-part) + by_variance)) ** 2
            if not np.isfinite(mixed).all():
                break
            if part > 0.5 or _sound_between(k, np.vstack([w[i], mixed, w[i + 1]])).all():
                times.append(expiries[i] + shares[:, 0] * (expiries[i + 1] - expiries[i]))
                rows.append(mixed)
                break
    order = np.argsort(np.concatenate(times))
    return np.concatenate(times)[order], np.vstack(rows)[order]


def _smile(quotes: Any, rows: slice) -> Smile:
    root, vol, bid, ask = np.sqrt(quotes.expiry[rows]), quotes.vol[rows], quotes.bid[rows], quotes.ask[rows]
    two_sided, k = ask > bid, np.log(quotes.strike[rows] / quotes.forward[rows])
    middle = np.where(two_sided, 0.5 * (bid + ask), vol)
    half_spread = np.where(two_sided, np.maximum(0.5 * (ask - bid), 2e-5), _MID_SPREAD * vol)
    order = np.argsort(k, kind="stable")
    return Smile(*(each[order] for each in (k, middle * root, half_spread * root, two_sided)))


def _sketch(smile: Smile, k: np.ndarray) -> np.ndarray:
    """Smooth a smile's quotes, and return the total variance at `k`.

    The curve is a penalised spline for the log deviation in a stretched strike.
    """
    scale = 2 * np.interp(0, smile.k, smile.deviation)
    low, high = np.arcsinh(smile.k[[0, -1]] / scale)
    step = max(1.001 * (high - low) / _PIECES, 0.03)
    knots = 0.5 * (low + high) + step * (np.arange(-3, _PIECES + 4) - _PIECES / 2)
    basis = BSpline.design_matrix(np.arcsinh(smile.k / scale), knots, 3).toarray()
    tilt, bend, twist = (
        (rows := np.diff(np.eye(_PIECES + 3), n, axis=0) / step ** (n - 0.5)).T @ rows for n in (1, 2, 3)
    )
    # Tilt and bend only settle smiles of one or two quotes.
    penalties = (
        1e-2 * tilt
        + 2.5e-3 * bend
        + (_STIFFNESS if len(smile.k) > 4 else np.full(1, 0.01))[:, None, None] * twist
    )
    logs, precision = np.log(smile.deviation), smile.deviation / smile.half_spread
    weights = _first_weights(smile)
    for _ in range(3):
        rows, targets = basis * (precision * weights)[:, None], logs * precision * weights
        solutions = np.linalg.inv(rows.T @ rows + penalties) @ rows.T
        candidates, leverages = solutions @ targets, (rows.T * solutions).sum(axis=1)
        # Keep the stiffness that best predicts each inner quote from the others.
        left_out = abs(candidates @ rows.T - targets) / np.maximum(1 - leverages, 1e-9)
        best = np.maximum(left_out, 0.5 * smile.two_sided)[:, 1:-1].sum(axis=1).argmin()
        coefficients = candidates[best]
        weights = smile.trust((basis @ coefficients - logs) * smile.deviation)
    spline, (first, last) = BSpline(knots, coefficients, 3), smile.k[[0, -1]]

    def variance(log_strikes: np.ndarray) -> np.ndarray:
        return np.exp(2 * spline(np.arcsinh(log_strikes / scale)))

    reached, span = k.clip(first, last), np.clip(last - first, 1e-3 * scale, 0.5 * scale)
    slopes = np.where(k < first, _edge_slope(variance, first, span), _edge_slope(variance, last, -span))
    return _wing(variance(reached), slopes, k - reached, reached)


def _edge_slope(variance: Callable[[np.ndarray], np.ndarray], edge: float, span: float) -> float:
    """Return the slope with which a wing leaves the last quote, from the curve over a signed `span` inwards.

    The tangent serves as far as a parabola through that stretch confirms it, and otherwise a straight line's
    slope. So one noisy quote does not tilt a whole wing, and with it the fair variance.
    """
    steps = np.append(np.linspace(0, 1, 17), 1e-4)
    w = variance(edge + span * steps)
    line, parabola = (np.polyfit(steps[:-1], w[:-1], degree)[-2] for degree in (1, 2))
    tangent, bend = (w[-1] - w[0]) / steps[-1], (parabola - line) ** 2
    trust = bend / (bend + (tangent - parabola) ** 2 + 1e-300)
    return float(line + trust * (tangent - line)) / span


def _first_weights(smile: Smile) -> np.ndarray:
    """Give a low first weight to each quote that lies off every line through two of its neighbours."""
    count, logs = len(smile.k), np.log(smile.deviation)
    if count < _ENOUGH:
        return np.ones(count)
    own = np.arange(count)
    window = (own - 2).clip(0, count - 5)[:, None] + np.arange(5)
    others = window[window != own[:, None]].reshape(count, 4)
    first, second = others[:, :-1], others[:, 1:]
    slopes = (logs[second] - logs[first]) / np.maximum(smile.k[second] - smile.k[first], 1e-12)
    gaps = abs(logs[first] + slopes * (smile.k[:, None] - smile.k[first]) - logs[:, None]).min(axis=1)
    return smile.trust(gaps * smile.deviation)


def _steepest(w: Any, k: Any) -> np.ndarray:
    # From a slope of 2 w / k on, far options would be dearer than near ones.
    return np.minimum(_STEEPEST, 1.5 * w / np.maximum(abs(k), np.sqrt(w)))


def _wing(w: Any, slope: Any, beyond: np.ndarray, edge: Any) -> np.ndarray:
    """Extend the total variance by the signed distance `beyond` an `edge` in k.

    It is linear if it rises, and levels off if it falls.
    """
    change, room = np.minimum(slope * np.sign(beyond), _steepest(w, edge)) * abs(beyond), (1 - _LOWEST) * w
    return w + np.where(change > 0, change, room * np.expm1(np.minimum(change, 0) / room))


def _mixture_with_wings(k: np.ndarray, sketch: np.ndarray, smile: Smile, caution: int) -> np.ndarray:
    """Return the closest mixture's total variance, with wings whose slope settles to the sketch's."""
    w = closest_mixture(k, sketch, smile, caution)
    known = np.flatnonzero(np.isfinite(w))
    if len(known) < 3 or np.ptp(known) >= len(known):
        raise _NoImpliedVol
    edges = np.arange(len(k)).clip(known[0], known[-1])
    first, final = (
        np.gradient(each[known], k[known], edge_order=2)[edges - known[0]] for each in (w, sketch)
    )
    beyond, reach = k - k[edges], np.sqrt(w[edges])
    final = np.sign(beyond) * np.minimum(final * np.sign(beyond), _steepest(w[edges], k[edges]))
    w = _wing(w[edges], final, beyond, k[edges]) + (first - final) * reach * np.tanh(beyond / reach)
    if not (w > 0).all():
        raise _NoImpliedVol
    return w


def _in_calendar_order(expiries: np.ndarray, smiles: list[Smile], k: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Adjust the sketched smiles so that total variance never falls with the expiry.

    Where two cross, a wing gives way to quotes, and an expiry that is out of line to its neighbours.
    """
    logs, ends = np.log(w), np.array([smile.k[[0, -1]] for smile in smiles])
    beyond = np.maximum(np.maximum(ends[:, :1] - k, k - ends[:, 1:]), 0) / np.sqrt(w[:, [len(k) // 2]])
    vols = 0.5 * (logs[:, len(k) // 2] - np.log(expiries))
    around = (np.arange(len(w)) - 1).clip(0, max(len(w) - 3, 0))[:, None] + np.arange(min(len(w), 3))
    oddness = abs(vols - np.median(vols[around], axis=1))
    trust = 1 / (1 + (oddness[:, None] / 0.005) ** 2) / (1 + 1e4 * beyond) ** 2
    for column in np.flatnonzero((np.diff(logs, axis=0) < 0).any(axis=0)):
        logs[:, column] = isotonic_regression(logs[:, column], weights=trust[:, column]).x
    return np.exp(logs)


def _without_ripples(k: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Smooth a smile's log variance, and add back the smoothed rest, which restores its slope and bend."""
    places = np.arcsinh(k / np.sqrt(w[len(k) // 2]))
    bells = np.exp(-0.5 * np.minimum(((places[:, None] - places) / _RIPPLE) ** 2, 200)) * np.gradient(places)
    bells /= bells.sum(axis=1, keepdims=True)
    smooth = bells @ np.log(w)
    near = np.exp(smooth + bells @ (np.log(w) - smooth))
    return w + (near - w) * np.clip((places[-1] - abs(places)) / (4 * _RIPPLE) - 1, 0, 1)  # ends stay


def _with_later_expiries(
    expiries: np.ndarray, k: np.ndarray, w: np.ndarray, last_sketch: np.ndarray, caution: int
) -> tuple[np.ndarray, np.ndarray]:
    """Add expiries up to MAX_EXPIRY: one soon after the last, and then each twice the one before.

    The smile keeps the shape in z of the last sketch, without the ripples that meet single quotes: any
    diffusion soon evens those out. ATM variance grows at its mean rate over the second half of the quotes.
    """
    middle, last, smile = len(k) // 2, expiries[-1], _without_ripples(k, last_sketch)
    atm = np.maximum.accumulate(np.append(0, w[:, middle]))
    rate = max(2 * (atm[-1] - np.interp(last / 2, np.append(0, expiries), atm)), 0.1 * atm[-1]) / last
    later = last * np.append(_SOON_AFTER, 2.0 ** np.arange(1, np.log2(2 * MAX_EXPIRY / last) + 1e-9))
    rows = [w.max(axis=0)]
    # Stretching steepens the wings. Where they would get too steep, the rest of the variance is flat.
    most = max(0.6 * _STEEPEST / max(abs(np.diff(smile) / np.diff(k)).max(), 1e-9), 1)
    for level in atm[-1] + rate * (later - last):
        if level > 16:
            rows.append(rows[-1] + level - rows[-1][middle])
            continue
        stretch = min(np.sqrt(level / atm[-1]), most)
        sketch = stretch**2 * (np.interp(k / stretch, k, smile) - smile[middle]) + level
        rows.append(_mixture_with_wings(k, np.maximum(sketch, rows[-1]), NO_QUOTES, caution))
    return np.append(expiries, later), np.vstack([w, *rows[1:]])
