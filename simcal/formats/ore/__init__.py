"""The files of the Open Source Risk Engine (ORE)."""

from simcal.formats.ore.reports import write_reports

__all__ = ["write_reports"]
