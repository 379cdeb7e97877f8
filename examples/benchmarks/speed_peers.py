"""The same work, done by each peer in its fastest way that we know. Each is imported when it is first
needed."""

import numpy as np


def _pfhedge():
    import torch
    from pfhedge import stochastic

    torch.set_num_threads(1)
    return stochastic


def pfhedge_rough(model, paths, steps):
    settings = {
        "alpha": model.hurst - 0.5,
        "rho": model.rho,
        "eta": model.eta,
        "xi": model.xi,
        "dt": 1 / steps,
    }
    return lambda: _pfhedge().generate_rough_bergomi(paths, steps + 1, **settings)


def _pfhedge_heston(model, paths, steps):
    return lambda: _pfhedge().generate_heston(
        paths, steps + 1, (1.0, model.v0), *model.params[1:].tolist(), 1 / steps
    )


def _pyfeng_heston(model, paths, steps):
    import pyfeng

    settings = {"n_path": paths, "dt": 1 / steps, "antithetic": False}
    peer = pyfeng.HestonMcAndersen2008(model.v0, model.sigma, model.rho, model.kappa, model.theta, **settings)

    def spots():
        variance, logs, random = np.full(paths, model.v0), np.zeros(paths), np.random.default_rng(0)
        for _ in range(steps):
            new, mean = peer.cond_states_step(1 / steps, variance)[:2]
            driven = (new - variance - model.kappa * (model.theta - mean) / steps) / model.sigma
            spread = np.sqrt((1 - model.rho**2) * mean / steps)
            logs += model.rho * driven - 0.5 * mean / steps + spread * random.standard_normal(paths)
            variance = new
        return logs

    return spots


def _quantlib_process(params):
    import QuantLib as ql

    flat = ql.YieldTermStructureHandle(ql.FlatForward(0, ql.NullCalendar(), 0.0, ql.Actual365Fixed()))
    return ql, flat, ql.HestonProcess(flat, flat, ql.QuoteHandle(ql.SimpleQuote(1.0)), *params)


def _quantlib_heston(model, paths, steps):
    ql, _, process = _quantlib_process(model.params)
    normals = ql.GaussianRandomSequenceGenerator(
        ql.UniformRandomSequenceGenerator(2 * steps, ql.UniformRandomGenerator(1))
    )
    generator = ql.GaussianMultiPathGenerator(process, list(ql.TimeGrid(1.0, steps)), normals)
    return lambda: [generator.next() for _ in range(paths)]


HESTON_PATHS = {"pfhedge": _pfhedge_heston, "PyFENG": _pyfeng_heston, "QuantLib": _quantlib_heston}


def pyvolr_vols(prices, forward, strikes, expiries, calls):
    from pyvolr import black76

    flags = np.where(calls, "c", "p")
    return lambda: black76.implied_vol(prices, flags, forward, strikes, expiries, 0.0)


def pyfeng_calls(params, grid):
    import pyfeng

    v0, kappa, theta, sigma, rho = params
    peer, strikes = pyfeng.HestonCos(v0, sigma, rho, kappa, theta), np.array(grid.strikes)
    return [peer.price(strikes, 1.0, expiry) for expiry in grid.expiries]


def quantlib_fit(vols, grid):
    """Levenberg-Marquardt on vol errors with the 64-point engine, from the start that simcal's solver
    uses."""
    ql, flat, process = _quantlib_process([vols[0, 5] ** 2, 2, vols[-1, 5] ** 2, 3 * np.nanmean(vols), -0.6])
    model, helpers = ql.HestonModel(process), []
    engine = ql.AnalyticHestonEngine(model, 64)
    for (row, column), vol in np.ndenumerate(vols):
        if vol > 0:
            term, quote = (
                ql.Period(round(365 * grid.expiries[row]), ql.Days),
                ql.QuoteHandle(ql.SimpleQuote(vol)),
            )
            kind = ql.BlackCalibrationHelper.ImpliedVolError
            helpers.append(
                ql.HestonModelHelper(
                    term, ql.NullCalendar(), 1.0, grid.strikes[column], quote, flat, flat, kind
                )
            )
            helpers[-1].setPricingEngine(engine)
    model.calibrate(
        helpers, ql.LevenbergMarquardt(1e-8, 1e-8, 1e-8), ql.EndCriteria(400, 40, 1e-8, 1e-8, 1e-8)
    )
    return model.v0(), model.kappa(), model.theta(), model.sigma(), model.rho()


def scipy_two_step(net, vols):
    """The ELU net and its analytic Jacobian in NumPy under SciPy's `lm`, from the middle of the ranges."""
    from scipy.optimize import least_squares

    hidden = list(zip(net.matrices[:-1], net.biases[:-1], strict=True))

    def residuals(x):
        for matrix, bias in hidden:
            x = x @ matrix + bias
            x = np.where(x > 0, x, np.expm1(np.minimum(x, 0)))
        return x @ net.matrices[-1] + net.biases[-1] - vols

    def jacobian(x):
        slopes = np.eye(len(x))
        for matrix, bias in hidden:
            x = x @ matrix + bias
            decay = np.exp(np.minimum(x, 0))
            x, slopes = np.where(x > 0, x, decay - 1), slopes @ matrix * decay
        return (slopes @ net.matrices[-1]).T

    found = least_squares(
        residuals, (net.arrays["lower"] + net.arrays["upper"]) / 2, jacobian, method="lm", ftol=1e-5
    )
    return np.sqrt(np.mean(found.fun**2))


def tensorflow_nets(net):
    """The paper's direct net as graphs for several batch sizes. Whitening is in the first layer."""
    import tensorflow as tf

    keras, centre = tf.keras, net.arrays["centre"]
    functions = {"hard_sigmoid": lambda x: tf.clip_by_value(0.2 * x + 0.5, 0, 1)}
    layers = [
        keras.layers.Dense(len(b), functions.get(name, name))
        for b, name in zip(net.biases, net.activations, strict=True)
    ]
    model = keras.Sequential([keras.Input(centre.shape), keras.layers.Rescaling(1.0, -centre), *layers])
    model.set_weights([part for pair in zip(net.matrices, net.biases, strict=True) for part in pair])

    def batched(size, compiled):
        graph = tf.function(model, jit_compile=compiled)
        return lambda rows: np.concatenate([graph(rows[i : i + size]) for i in range(0, len(rows), size)])

    return [batched(size, xla) for size in (1024, 4096, 16384) for xla in (False, True)]
