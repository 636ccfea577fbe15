"""Calendar windows in a named time zone. Pure. A week starts on Monday."""

from datetime import date, datetime, time, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

from spendbus_events.budgets import Period
from spendbus_events.snapshots import BUCKET_S


def window_at(at_s: float, period: Period | None, tz: str) -> tuple[int, int | None]:
    """Its start and end. With no period, all time is one window."""
    return _window(int(at_s) // BUCKET_S * BUCKET_S, period, tz) if period else (0, None)


@lru_cache(4096)
def _window(at_s: int, period: Period, tz: str) -> tuple[int, int]:
    zone = ZoneInfo(tz)
    day = datetime.fromtimestamp(at_s, zone).date()
    first = {"day": day, "week": day - timedelta(day.weekday()), "month": day.replace(day=1)}[period]
    following = (first + timedelta(31)).replace(day=1) if period == "month" else first + timedelta(_DAYS[period])
    start_s, end_s = _midnight_s(first, zone), _midnight_s(following, zone)
    # Where clocks go back across midnight, the repeated hour stays with the window that has begun.
    return (start_s, end_s) if at_s < end_s else _window(end_s, period, tz)


_DAYS = {"day": 1, "week": 7}


def _midnight_s(day: date, zone: ZoneInfo) -> int:
    """Where clocks skip midnight this is the moment of the skip, and where they repeat it, the first one."""
    return int(datetime.combine(day, time(), zone).timestamp())
