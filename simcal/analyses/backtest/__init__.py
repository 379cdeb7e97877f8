"""The back-test of scenarios against what a history went on to do."""
