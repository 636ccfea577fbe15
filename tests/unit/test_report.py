from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from spendbus.audit import imported
from spendbus.audit.report import Tally
from spendbus.audit.spend import Spend, spend_of
from spendbus.audit.suggest import suggest
from spendbus.cli.selection import Filters
from spendbus.errors import SettingsError
from spendbus.ledger.fold import fold
from spendbus_events.limits import Limits
from spendbus_events.runs import End, Start
from spendbus_events.usage import Tokens

MIDNIGHT = int(datetime(2026, 3, 1, tzinfo=UTC).timestamp())
CENT = 10**7


def spend(quarter, cents, model="m", **more):
    cost = None if cents is None else cents * CENT
    return Spend("r", MIDNIGHT + 900 * quarter, model, Tokens(input=100 * (cents or 1)), cost, **more)


def events(spends, before=None):
    life_s = (spends[0].bucket_start_s, spends[-1].bucket_start_s + 10)
    return list(imported.events_for("r", Start(limits=Limits()), spends, life_s, End(state="completed"), before))


@pytest.mark.parametrize(
    ("zone", "rows"),
    [
        ("UTC", [("2026-02", "2026-02-28", 0.01), ("2026-03", "2026-03-01", 0.02)]),
        ("Asia/Kathmandu", [("2026-03", "2026-03-01", 0.03)]),
    ],
)
def test_a_run_that_crosses_midnight_is_split_in_the_zone_asked_for(zone, rows):
    tally = Tally(["month", "day"], ZoneInfo(zone))
    tally.add(spend_of(fold(events([spend(-1, 1), spend(0, 2)]))))
    assert [(row["month"], row["day"], row["cost_usd"]) for row in tally.report().rows] == rows


def test_usage_that_is_not_exact_is_marked():
    tally = Tally(["model"], UTC)
    tally.add(
        [spend(0, None, "a"), spend(0, 1, "b", estimated=True, incomplete=True, subscription=True), spend(0, 2, "c")]
    )
    report = tally.report()
    marks = [(row["cost_usd"], row["marks"]) for row in report.rows]
    assert marks == [(None, ["unpriced"]), (0.01, ["estimated", "incomplete", "subscription"]), (0.02, [])]
    assert (report.cost_usd, report.unpriced_models, report.tokens.input) == (0.03, ["a"], 400)


def test_a_log_that_has_grown_adds_only_its_growth():
    first = events([spend(0, 1), spend(1, 2)])
    grown = [spend(0, 1), spend(1, 5), spend(2, 7, "other")]
    more = events(imported.uncounted(grown, [fold(first)]), fold(first))
    run = fold(first + more)
    assert (run.total_nano_usd, run.conflicts, run.gaps) == (13 * CENT, [], [])
    assert imported.uncounted(grown, [run]) == []


def test_a_call_on_the_other_side_of_a_buckets_edge_is_not_counted_again():
    metered = fold(events([spend(1, 3)]))
    assert imported.uncounted([spend(0, 1), spend(1, 2)], [metered]) == []


def test_the_suggestion_is_above_the_99th_percentile():
    found = suggest(None, [cents * CENT for cents in range(1, 200)] + [9000 * CENT])
    assert (found.percentiles_usd["p99"], found.budget_usd, found.note) == (1.98, 2.5, None)
    assert sum(each.runs for each in found.distribution) == 200
    few = suggest(None, [CENT] * 19)
    assert few.budget_usd is None and "too few" in few.note


def test_until_includes_its_day_also_when_clocks_change():
    selection = Filters(since="2026-03-29", until="2026-03-29", tz="europe/berlin").selection
    assert selection.until_s - selection.since_s == 23 * 3600


@pytest.mark.parametrize("text", ["01/02/2026", "2026-03-01T09:31", "soon", "2026-13-01"])
def test_a_time_that_cannot_be_read_is_refused_by_name(text):
    with pytest.raises(SettingsError, match="--since"):
        _ = Filters(since=text).selection
