"""Trades that a node's surface and curves price by formula."""
