"""The contract language, the built-in trades written in it, and portfolios."""
