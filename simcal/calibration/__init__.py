"""The calibrator protocol, its implementations, their training and the back-test.

`DirectNet` tries the cheap way first: one pass through a net (`direct_kernel`), then a few Gauss-Newton steps
(`polish`), and last the `Solver` (`search`). "Scaled bp" are those of `Objective.in_bp`.
"""
