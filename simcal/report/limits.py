"""Peak PFE by tenor bucket and the usage of limits, as the terminal, the JSON and the report show them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from simcal.report.numbers import amount, with_error

Columns = dict[str, list[str]]
_NAMED = 3  # the breaches that a check names


def with_real_world(exposure: xr.Dataset, run: xr.Dataset) -> xr.Dataset:
    """Take the figures by bucket and counterparty from the run's real world, where it has one."""
    names = [name for name in exposure if {"bucket", "counterparty"} & {*exposure[name].dims}]
    if not (names and all(f"real_world_{name}" in run for name in names)):
        return exposure
    real = run[[f"real_world_{name}" for name in names]].compute()
    found = {name: exposure[name].copy(data=real[f"real_world_{name}"].values) for name in names}
    return exposure.assign(found).assign_attrs(limits_world="real-world ")


def bucket_rows(exposure: xr.Dataset, level: str) -> list[dict[str, Any]]:
    """Return a record for each bucket of each "netting_set" or "counterparty"."""
    peak = "counterparty_" * (level == "counterparty") + "bucket_pfe"
    if peak not in exposure:
        return []
    names = {peak: "pfe"} | {f"{peak}_{each}": each for each in ("error", "time", "date")}
    names |= {"limit": "limit", "limit_usage": "usage"} if level == "counterparty" else {}
    table = (
        exposure[[name for name in names if name in exposure]]
        .reset_coords(drop=True)
        .to_dataframe([level, "bucket"])
    )
    rows: list[dict[str, Any]] = table.rename(columns=names).reset_index().to_dict("records")
    more = exposure.get(f"{peak}_by_quantile")
    for i, row in enumerate(rows):
        if "date" in row:
            row["date"] = None if np.isnan(row["time"]) else str(row["date"].date())
        if "usage" in row:
            row["breach"] = None if np.isnan(row["usage"]) else bool(row["usage"] > 1)
        if more is not None:
            own = more.values.reshape(len(rows), -1)[i]
            row["by_quantile"] = dict(zip(more["pfe_quantile"].values.tolist(), own.tolist(), strict=True))
    return rows


def limits_as_dict(exposure: xr.Dataset) -> dict[str, Any]:
    """Return the parts of the JSON that the run has."""
    facts: dict[str, Any] = {}
    if "counterparty_peak_pfe" in exposure:
        columns = (
            exposure[name].values.tolist() for name in ("counterparty", "parent", "counterparty_peak_pfe")
        )
        facts["counterparties"] = {
            name: {"parent": parent or None, "peak_pfe": peak}
            for name, parent, peak in zip(*columns, strict=True)
        }
    for level in ("netting_set", "counterparty"):
        if rows := bucket_rows(exposure, level):
            facts[f"{level}_buckets"] = rows
    if "limit_usage" in exposure:
        facts["breaches"] = [row for row in _fullest_first(facts["counterparty_buckets"]) if row["breach"]]
    return facts


def _fullest_first(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the rows with a limit. One whose usage is not known follows the breaches."""
    limited = (row for row in rows if np.isfinite(row.get("limit", np.nan)))
    return sorted(limited, key=lambda row: -1 if np.isnan(row["usage"]) else -row["usage"])


def usage_text(usage: float) -> str:
    if np.isnan(usage):
        return "unknown"
    # Rounded up, so that a breach never reads as 100%.
    return f"{np.ceil(100 * usage):,.0f}%" if np.isfinite(usage) else "none allowed"


def _when(row: dict[str, Any]) -> str:
    return row.get("date") or (f"{amount(row['time'], 3)} years" if np.isfinite(row["time"]) else "-")


def _columns(rows: list[dict[str, Any]], level: str, sign: str) -> Columns:
    columns = {
        level.replace("_", " "): [row[level] for row in rows],
        "up to": [row["bucket"] for row in rows],
    }
    columns["peak PFE"] = [with_error(row["pfe"], row["error"], sign) for row in rows]
    columns["on"] = list(map(_when, rows))
    for quantile in rows[0].get("by_quantile", ()):
        columns[f"at {100 * quantile:g}%"] = [amount(row["by_quantile"][quantile]) for row in rows]
    if np.isfinite(rows[0].get("limit", np.nan)):
        columns["limit"] = [amount(row["limit"]) for row in rows]
        columns["usage"] = [usage_text(row["usage"]) + ", breach" * bool(row["breach"]) for row in rows]
    return columns


def limit_tables(exposure: xr.Dataset, sign: str, most: int | None) -> Iterator[tuple[str, Columns]]:
    """Yield captions and columns of text, with the `most` pressing rows of each table."""

    def titled(title: str, count: int) -> str:
        return f"{title} (the first {most} of {count:,})" if most and count > most else title

    pfe = f"{exposure.attrs.get('limits_world', '')}PFE {100 * exposure.attrs['quantile']:g}%"
    if firms := limits_as_dict(exposure).get("counterparties"):
        names = sorted(firms, key=lambda name: -firms[name]["peak_pfe"])[:most]
        columns = {"counterparty": names, "parent": [firms[name]["parent"] or "-" for name in names]}
        columns[f"peak {pfe}"] = [amount(firms[name]["peak_pfe"]) for name in names]
        yield titled("By counterparty, with all netting sets below it", len(firms)), columns
    rows = bucket_rows(exposure, "counterparty")
    if limited := _fullest_first(rows):
        yield (
            titled(f"Limits on {pfe}, fullest first", len(limited)),
            _columns(limited[:most], "counterparty", sign),
        )
    others = {"counterparty": [row for row in rows if np.isnan(row.get("limit", np.nan))]}
    for level, own in (others | {"netting_set": bucket_rows(exposure, "netting_set")}).items():
        if own and not (limited and most and len(own) > most):
            title = f"Peak {pfe} by {level.replace('_', ' ')} and bucket"
            yield titled(title, len(own)), _columns(own[:most], level, sign)


def limit_checks(exposure: xr.Dataset) -> Iterator[tuple[str, str, str]]:
    """Yield the name, the result and any advice of the checks on limits."""
    if not (rows := _fullest_first(bucket_rows(exposure, "counterparty"))):
        return
    breaches, unknown = ([row for row in rows if row["breach"] is each] for each in (True, None))
    named = [
        f"{row['counterparty']} up to {row['bucket']}: {usage_text(row['usage'])} on {_when(row)}"
        for row in breaches
    ]
    advice = "Reduce or hedge the exposure, or have the limit raised." * bool(breaches)
    if any(np.isinf(row["usage"]) for row in breaches):
        advice += ' No exposure is allowed after the last tenor, unless a limit is given for "later".'
    yield "Limits breached", "; ".join([f"{len(breaches):,} of {len(rows):,}", *named[:_NAMED]]), advice
    if unknown:
        first = f"{unknown[0]['counterparty']} up to {unknown[0]['bucket']}"
        advice = "The run ends before these buckets do, while trades are left. Give it a later last date."
        yield "Limits not checked in full", f"{len(unknown):,}, such as {first}", advice
