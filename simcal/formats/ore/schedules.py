"""ORE's calendars, date shifts and schedules."""

from __future__ import annotations

import datetime
import re
from collections.abc import Sequence

from simcal.errors import InputError
from simcal.formats.ore.nodes import Node
from simcal.market.calendars import period, rolled, schedule
from simcal.market.dates import tenor
from simcal.trades.trades import MAX_FIXINGS

Dates = tuple[datetime.date, ...]

# ORE's names for the calendars whose holidays simcal has too. tests/formats/ore compares them with ORE's.
CALENDARS = {
    "TARGET": "TARGET TGT EUR EUTA",
    "US": "US USA USD US-SET USNY NYB",
    "NYSE": "US-NYSE XNYS",
    "London": "UK GB GBR GBP GBLO LNB XLON",
    "XJPX": "JP JPN JPY JPTO TKB Japan",
    "XSWX": "XSWX",
    "XTSE": "XTSE",
    "weekends": "WeekendsOnly",
}
_CALENDAR_OF = {name: ours for ours, names in CALENDARS.items() for name in names.split()}
_ROLLS = {
    "F Following": "following",
    "MF ModifiedFollowing MODIFIEDF MODFOLLOWING": "modified following",
    "P Preceding": "preceding",
    "MP ModifiedPreceding MODIFIEDP": "modified preceding",
    "U Unadjusted INDIFF": "none",
}
_ROLL_OF = {name: roll for names, roll in _ROLLS.items() for name in [*names.split(), roll]}


def calendar_of(node: Node, path: str) -> str | None:
    """Return simcal's name for a calendar, or None for one on which every day is a business day."""
    names = {name.strip() for name in node.text(path, "").split(",")} - {"", "NullCalendar"}
    for name in names - _CALENDAR_OF.keys():
        raise InputError(f"simcal does not have the holidays of the calendar {name!r}")
    return "+".join(sorted({_CALENDAR_OF[name] for name in names})) or None


def moved(dates: Sequence[datetime.date], calendar: str | None, roll: str = "none", days: int = 0) -> Dates:
    """Move each date by some business days or, if there are none, by the rule `roll`."""
    if calendar is None:
        return tuple(day + datetime.timedelta(days) for day in dates)
    return tuple(rolled(dates, calendar, "none" if days else roll, days))


def shifted(dates: Dates, node: Node, fields: str, usual_roll: str = "U") -> Dates:
    """Move dates as the three `fields` of a node say: a shift such as 2D, a calendar and a convention."""
    shift_field, calendar_field, roll_field = fields.split()
    shift, calendar = node.text(shift_field, "0"), calendar_of(node, calendar_field)
    roll = node.choice(roll_field, _ROLL_OF, usual_roll)
    if days := re.fullmatch(r"([-+]?\d{1,3})D?", shift, re.IGNORECASE):
        return moved(dates, calendar, roll, int(days[1]))
    step = period(shift_field, shift.lstrip("+-")) * (-1 if shift.startswith("-") else 1)
    return moved([day + step for day in dates], calendar, roll)


def schedule_of(node: Node) -> Dates:
    """Return the dates of a schedule, which is made of lists of dates and of rules."""
    dates = {day for part in node.all("Rules") for day in _by_rules(part)}
    for part in node.all("Dates"):
        part.skip("Tenor")
        listed = [each.date() for each in part.all("Dates/Date")] or [part.date("Dates/Date")]
        dates.update(moved(listed, calendar_of(part, "Calendar"), part.choice("Convention", _ROLL_OF, "MF")))
    if not dates:
        raise InputError(f"{node.element.tag} needs Dates or Rules")
    return tuple(sorted(dates))


def _by_rules(rules: Node) -> Dates:
    start, end, every = rules.date("StartDate"), rules.date("EndDate"), rules.text("Tenor")
    calendar, roll = calendar_of(rules, "Calendar"), rules.choice("Convention", _ROLL_OF, "MF")
    last_roll = rules.choice("TermConvention", _ROLL_OF, roll)
    stub = rules.choice("Rule", {"Forward": "last", "Backward": "first"}, "Forward")
    for flag in ("EndOfMonth", "RemoveFirstDate", "RemoveLastDate", "AdjustEndDateToPreviousMonthEnd"):
        rules.accept(flag, False)
    if start == end:
        return (start,)
    if (step := tenor(every)) and (start + step - start) * MAX_FIXINGS < end - start:
        raise InputError(f"a schedule has more than {MAX_FIXINGS:,} dates")
    between = schedule(start, end, every, roll="none", stub=stub)[:-1]
    (last,) = moved([end], calendar, last_roll)
    return (*(day for day in moved([start, *between], calendar, roll) if day < last), last)
