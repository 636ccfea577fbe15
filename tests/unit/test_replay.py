import json
import random

import pytest
from msgspec.structs import replace

from spendbus.audit.replay import replay_file
from spendbus.errors import SettingsError
from spendbus.ledger.fold import fold
from spendbus.policy.catalogue import Catalogue
from spendbus.policy.ladder import decide
from spendbus.policy.pool import adopt, count, judge
from spendbus_events import budgets, codec
from spendbus_events.limits import Limits
from tests.unit.given import CENT, NOON, ended, run_of, usage


def run(run_id, *cents, source="spendbus/runner", **how):
    events = [*run_of(*map(usage, cents), **how), ended(len(cents) + 2, cost_nano_usd=cents[-1] * CENT)]
    return [replace(each, subject=run_id, id=f"{run_id}:{each.seq}", source=source) for each in events]


def change(kind, revision, data):
    return kind(id=f"budgets:{revision}", source="t", subject="org", time=NOON, revision=revision, by="me", data=data)


def limit(revision, cents):
    data = budgets.Definition(shape=budgets.Shape(window="day"), limits=Limits(budget_nano_usd=cents * CENT))
    return change(budgets.BudgetSet, revision, data)


def record(*steps):
    """The export of these changes and runs, decided by the real policy after each event."""
    catalogue, pools, changes, events, decisions = Catalogue(), {}, [], [], []
    for step in (limit(1, 200), change(budgets.BudgetOpened, 2, budgets.Opening(1)), *steps):
        if not isinstance(step, list):
            catalogue.evolve(step)
            changes.append(step)
            continue
        for length in range(1, len(step) + 1):
            snapshot = replace(fold(step[:length]), position=len(events) + length)
            for part in (part for budget in catalogue.of_run(snapshot) for part in budget.parts(snapshot)):
                pool = pools.setdefault(part.terms.scope, budgets.Pool(part.terms.scope, 0))
                adopt(pool, part.terms, NOON.timestamp())
                count(pool, snapshot, part)
                judge(pool, NOON.timestamp())
        events += step
        decisions += decide(fold(step))
    decisions += [decision for pool in pools.values() for decision in pool.unsent]
    return {each.id: json.loads(codec.encode(each)) for each in changes + events + decisions}


@pytest.fixture
def lines():
    return record(run("a", 10, 20, 30, 60), run("b", 20, 45, 95), run("c", 30, 50))


@pytest.fixture
def replay(tmp_path):
    def replayed(lines, trial_cents=0):
        (tmp_path / "export").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return replay_file(tmp_path / "export", trial_cents * CENT)

    return replayed


def places(result):
    return {(each.kind, each.run_id or each.budget, each.seq) for each in result.problems}


def decided(lines, number):
    return next(line for key, line in lines.items() if key.startswith("org:") and key.endswith(f":{number}"))


def test_order_and_repeated_events_change_nothing(lines, replay):
    mixed = [*lines.values(), *(line for line in lines.values() if "seq" in line)]
    random.Random(1).shuffle(mixed)
    for result in (replay(lines.values()), replay(mixed)):
        assert (result.runs, result.cost_usd, result.problems) == (3, 2.05, [])


def test_no_line_of_a_cost_a_change_or_a_decision_can_be_removed_and_no_decision_repeated(lines, replay):
    for key, line in lines.items():
        if line["type"] not in ("spendbus.run.ended.v1", "spendbus.budget.opened.v1"):
            assert replay(each for each in lines.values() if each is not line).problems, key
        if line["source"] == "spendbus/policy":
            assert replay([*lines.values(), line]).problems, key


@pytest.mark.parametrize(
    ("key", "cents", "place"),
    [
        ("a:2", 25, ("falling_cost", "a", 3)),
        ("a:4", 15, ("falling_cost", "a", 4)),
        ("a:5", 61, ("differing_total", "a", 6)),
        ("b:3", 44, ("unfounded_decision", "b", 3)),
    ],
)
def test_an_altered_cost_is_located(lines, replay, key, cents, place):
    lines[key]["data"]["cost_nano_usd"] = cents * CENT
    assert place in places(replay(lines.values()))


@pytest.mark.parametrize(
    ("removed", "place"),
    [("c:1 c:2 c:3 c:4 c:info", ("c", 2)), ("c:3 c:4 c:info", ("c", 3))],
)
def test_a_removed_run_or_tail_is_located(lines, replay, removed, place):
    kept = [line for key, line in lines.items() if key not in removed.split()]
    assert ("unfounded_decision", *place) in places(replay(kept))


@pytest.mark.parametrize(
    "fields", [{"total_nano_usd": 101 * CENT}, {"limit_nano_usd": 201 * CENT}, {"level": "warning"}, {"observe": True}]
)
def test_an_altered_budget_decision_is_located(lines, replay, fields):
    decided(lines, 1)["data"] |= fields
    assert ("unfounded_decision", "org", 1) in places(replay(lines.values()))


def test_an_added_run_calls_for_a_decision(lines, replay):
    added = [json.loads(codec.encode(each)) for each in run("d", 40)]
    assert places(replay([*lines.values(), *added])) == {("missing_decision", "org", 5)}


def test_a_level_repeats_only_after_a_raise(replay):
    lines = record(run("a", 110), limit(3, 400), run("b", 100))
    assert [decided(lines, number)["data"]["level"] for number in (1, 2)] == ["info", "info"]
    assert not replay(lines.values()).problems
    lines = record(run("a", 110))
    first = decided(lines, 1)
    again = first | {"id": first["id"][:-1] + "2", "data": first["data"] | {"seq": 2}}
    assert places(replay([*lines.values(), again])) == {("unfounded_decision", "org", 2)}


def test_another_runner_may_lower_a_cost(replay):
    assert not replay(record(run("a", 110, 20, source="theirs")).values()).problems


def test_a_file_is_read_whatever_its_line_ends_and_a_bad_line_is_located(lines, tmp_path):
    path, text = tmp_path / "export", "\n\n".join(map(json.dumps, lines.values()))
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert not replay_file(path).problems
    path.write_bytes(b"\n\xff{\n" + text.encode())
    assert [each.detail[:7] for each in replay_file(path).problems] == ["line 2:"]
    for nothing in ("", "\n", "{}\n"):
        path.write_text(nothing)
        with pytest.raises(SettingsError, match="not a spendbus export"):
            replay_file(path)


def test_what_if(replay):
    runs = [run("old", 100, 240, 400, origin="imported"), run("last", 250), run("near", 160), run("cheap", 10)]
    trial = replay(record(*runs).values(), trial_cents=200).what_if
    assert (trial.stopped, trial.stopped_completed, trial.warned, trial.saved_usd) == (1, 1, 1, 1.6)
    rows = [(row.run_id, row.notices, row.stopped_at_seq) for row in trial.rows]
    assert rows == [("old", ["info"], 3), ("last", [], None), ("near", ["warning"], None)]
