"""The calibrator protocol, its implementations, their training sets and the monitor."""
