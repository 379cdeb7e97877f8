SCENARIO = """
paths = 40
chunk_size = 16
times = [0.5, 1]
model = { name = "heston", v0 = 0.04, kappa = 1.5, theta = 0.06, sigma = 0.6, rho = -0.7 }
market = { rate = 0.02, date = 2025-01-02 }
calibrator.name = "solver"
[portfolio]
trades = [{ id = "put", type = "put", expiry = 1, strike = 100, netting_set = "[/b]:smile:" }]
netting_sets."[/b]:smile:".counterparty = { hazard = 0.02, recovery = 0.4 }
"""
