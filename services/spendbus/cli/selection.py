"""The flags that choose which runs and times a command is about."""

import re
import time
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo
from typing import Annotated
from zoneinfo import ZoneInfo

import pytimeparse2
from cyclopts import Parameter

from spendbus.audit.spend import Selection, bucket_of
from spendbus.cli.arguments import Pairs
from spendbus.errors import SettingsError
from spendbus.settings import parse_labels, zone_name


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Filters:
    since: str | None = None
    """From this day (2027-01-04), time (2027-01-04T09:30) or so long ago (7d)."""
    until: str | None = None
    """To the end of this day, or up to this time."""
    tz: str | None = None
    """The time zone of days and times. Default: this host's."""
    label: Pairs = None
    """Only runs with this label. May be repeated."""
    run: Annotated[list[str] | None, Parameter(json_list=False)] = None
    """Only this run. May be repeated."""

    @property
    def zone(self) -> tzinfo | None:
        return ZoneInfo(zone_name(self.tz)) if self.tz else None

    @property
    def selection(self) -> Selection:
        since_s = _moment_s("--since", self.since, self.zone, days_on=0) if self.since else None
        until_s = _moment_s("--until", self.until, self.zone, days_on=1) if self.until else None
        if since_s is not None and until_s is not None and until_s <= since_s:
            raise SettingsError(f"--until {self.until} is not after --since {self.since}")
        return Selection(since_s, until_s, parse_labels("--label", self.label or []), frozenset(self.run or ()))


def _moment_s(flag: str, text: str, zone: tzinfo | None, days_on: int) -> int:
    if re.fullmatch(r"[\d. ]+[mM]", text):
        raise SettingsError(f"{flag} {text} could mean minutes or months; write it as in 15min or 30d")
    try:
        if text[-1].isalpha() and text[-1] not in "Zz":
            return bucket_of(time.time() - float(pytimeparse2.parse(text)))
        if ":" in text:
            moment = datetime.fromisoformat(text.upper())
        else:
            moment = datetime.combine(date.fromisoformat(text) + timedelta(days_on), datetime.min.time())
        at_s = moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
    except (ValueError, TypeError, OverflowError):
        raise SettingsError(f"{flag} takes 2027-01-04, 2027-01-04T09:30 or 7d, not {text!r}") from None
    if at_s != bucket_of(at_s):
        raise SettingsError(f"{flag} must be on a quarter of an hour, which is how spend is kept, not {text!r}")
    return int(at_s)
