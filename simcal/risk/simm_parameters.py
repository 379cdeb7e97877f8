"""SIMM's ten-day parameters, from a calibration file in ORE's XML format. simcal ships none."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass

from simcal.errors import InputError, one_of
from simcal.xml_files import read_xml

_MAX_BYTES = 2**24


@dataclass(frozen=True)
class SimmParameters:
    """Each element's text, by its path under SIMMCalibration and its bucket, label1 and label2."""

    entries: dict[tuple[str, str, str, str], str]
    groups: dict[tuple[str, str], str]
    """The bucket of each currency, by the path of the section that lists it."""

    @classmethod
    def read(cls, path: str | os.PathLike[str], version: str | None = None) -> SimmParameters:
        root = read_xml(path, max_bytes=_MAX_BYTES)
        calibrations = list(root.iter("SIMMCalibration"))
        if not calibrations:
            raise InputError(f"{path} has no SIMMCalibration element: give a file in ORE's format")
        chosen = calibrations[0]
        if version is not None or len(calibrations) > 1:
            named = {name.text: each for each in calibrations for name in each.iterfind("VersionNames/Name")}
            chosen = named[one_of(f"the SIMM version to take from {path}", version, named)]
        found = cls({}, {})
        sections = [(child.tag, child) for child in chosen]
        for place, element in sections:
            if element.get("mporDays", "10") != "10":
                continue
            sections += [(f"{place}/{child.tag}", child) for child in element]
            bucket, first, second = (element.get(name, "") for name in ("bucket", "label1", "label2"))
            text = (element.text or "").strip()
            if element.tag == "Currency":
                found.groups[place.removesuffix("/CurrencyLists/Currency"), text] = bucket
            elif text:
                _check_range(path, place, text)
                found.entries[place, bucket, first, second] = text
        return found

    def __call__(self, place: str, bucket: str = "", first: str = "", second: str = "") -> float:
        """Return a parameter. One without a bucket holds for all, and labels may come in any order."""
        keys = (place, bucket, first, second), (place, bucket, second, first), (place, "", "", "")
        text = next((self.entries[key] for key in keys if key in self.entries), "")
        try:
            if math.isfinite(value := float(text)):
                return value
        except ValueError:
            pass
        labels = ", ".join(filter(None, (bucket and f"bucket {bucket}", first, second)))
        raise InputError(f"the SIMM calibration has no number at {place}{f' for {labels}' if labels else ''}")

    def group(self, section: str, currency: str) -> str:
        if found := self.groups.get((section, currency)) or self.groups.get((section, "Other")):
            return found
        raise InputError(f"the SIMM calibration lists neither {currency} nor Other under {section}")


def _check_range(path: str | os.PathLike[str], place: str, text: str) -> None:
    """Refuse a number that its place rules out. Text that is no number is refused only if it is used."""
    try:
        value = float(text)
    except ValueError:
        return
    section = place.split("/")[:2]
    if {"Correlations", "RiskClassCorrelations"} & {*section} and abs(value) > 1:
        raise InputError(
            f"{path} has the correlation {text} at {place}: give correlations as decimals, as in 0.18 for 18%"
        )
    if ("RiskWeights" in section and value < 0) or ("ConcentrationThresholds" in section and value <= 0):
        raise InputError(f"{path} has {text} at {place}, which must be above 0")
