"""Regulatory capital at every node: SA-CCR, BA-CVA, and KVA from them."""
