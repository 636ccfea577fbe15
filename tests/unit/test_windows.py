from datetime import datetime

import pytest

from spendbus.policy.windows import window_at


def utc_s(text):
    return int(datetime.fromisoformat(f"{text}Z").timestamp())


@pytest.mark.parametrize(
    ("period", "tz", "start", "hours"),
    [
        ("day", "Europe/Berlin", "2026-03-28T23:00", 23),
        ("day", "Europe/Berlin", "2026-10-24T22:00", 25),
        ("day", "America/Havana", "2026-03-08T05:00", 23),  # Midnight is skipped.
        ("day", "America/Havana", "2026-11-01T04:00", 25),  # Midnight comes twice.
        ("day", "America/Santiago", "2026-04-04T03:00", 25),  # The hour before midnight comes twice.
        ("day", "America/St_Johns", "2010-11-07T02:30", 25),  # Back from 00:01 into the day before.
        ("day", "Australia/Lord_Howe", "2026-10-03T13:30", 23.5),
        ("day", "Asia/Kathmandu", "2026-05-31T18:15", 24),
        ("day", "Pacific/Chatham", "2026-04-04T10:15", 25),
        ("day", "Pacific/Apia", "2011-12-29T10:00", 24),  # The next date never came.
        ("week", "Europe/Berlin", "2026-03-22T23:00", 7 * 24 - 1),
        ("week", "UTC", "2025-12-29T00:00", 7 * 24),
        ("month", "America/New_York", "2026-11-01T04:00", 30 * 24 + 1),
        ("month", "Asia/Kolkata", "2028-01-31T18:30", 29 * 24),
        ("month", "UTC", "2026-12-01T00:00", 31 * 24),
    ],
)
def test_a_window_holds_each_of_its_moments_and_meets_its_neighbours(period, tz, start, hours):
    start_s = utc_s(start)
    end_s = start_s + int(hours * 3600)
    assert {window_at(at_s, period, tz) for at_s in (*range(start_s, end_s, 900), end_s - 0.001)} == {(start_s, end_s)}
    assert window_at(start_s - 0.001, period, tz)[1] == start_s
    assert window_at(end_s, period, tz)[0] == end_s


def test_without_a_period_all_time_is_one_window():
    assert window_at(utc_s("2026-03-01T12:00"), None, "Asia/Tokyo") == (0, None)
