"""The fold and the ladder against a model of the rules that shares no code with them."""

from collections import Counter
from fractions import Fraction

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from spendbus.ledger.fold import blank, evolve, fold
from spendbus.ledger.projector import snapshot_write
from spendbus.ledger.store import snapshot_in
from spendbus.policy.ladder import decide
from spendbus_events.usage import Usage
from tests.unit.given import CENT, names, reported, started

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=HealthCheck)

_MODELS = st.sampled_from([None, "a", "b"])
USAGES = st.builds(
    Usage,
    model_key=st.sampled_from([None, None, "a", "c"]),
    returned_model=_MODELS,
    requested_model=_MODELS,
    cost_nano_usd=st.sampled_from([None, *range(0, 85 * CENT, 5 * CENT)]),
    cost_source=st.sampled_from(["provider", "estimated", "provider", "unknown", None]),
    final=st.booleans(),
)


@st.composite
def histories(draw):
    """A whole run in order, on a budget of $1. Its clock may go back."""
    rows = draw(st.lists(st.tuples(USAGES, st.integers(0, 50)), min_size=1, max_size=10))
    return [started(), *(reported(seq, *row) for seq, row in enumerate(rows, 2))]


def delivered(data, events):
    repeats = data.draw(st.lists(st.sampled_from(events), max_size=4))
    return data.draw(st.permutations(events + repeats))


def model(events):
    """After each usage event: the event, and the costs that count."""
    entries = {}
    for event in events:
        if isinstance(new := event.data, Usage):
            key = next((name for name in (new.model_key, new.returned_model, new.requested_model) if name), None)
            if new.model_key is not None or key not in entries or new.final or not entries[key].final:
                entries[key] = new
            priced = [each.cost_nano_usd for each in entries.values() if each.cost_source != "unknown"]
            yield event, [cost for cost in priced if cost is not None]


def model_decisions(events):
    ladder = {50: "info", 75: "warning", 90: "critical", 100: "exhausted", 115: "budget_exceeded"}
    highest, due = 0, {}
    for event, costs in model(events):
        crossed = [percent for percent in ladder if highest < percent <= Fraction(sum(costs), CENT)]
        if crossed:
            highest = max(crossed)
            due[ladder[highest]] = event.seq
        if event.data.cost_source == "unknown":
            due.setdefault("inactive", event.seq)
    return list(due.items())


def spend_by_bucket(snapshot):
    spend = Counter()
    for entry in snapshot.entries.values():
        before = 0
        stood = [(bucket.start_s, bucket.cost_nano_usd) for bucket in entry.earlier]
        for start_s, cost in [*stood, (entry.bucket_start_s, entry.usage.known_cost_nano_usd or 0)]:
            spend[start_s] += cost - before
            before = cost
    return spend


@seeded
@given(histories(), st.data())
def test_any_order_and_duplication_gives_the_models_total_buckets_and_decisions(events, data):
    snapshot = fold(delivered(data, events))

    rises, total = Counter(), 0
    for event, costs in model(events):
        rises[event.time.replace(minute=event.time.minute // 15 * 15).timestamp()] += sum(costs) - total
        total = sum(costs)
    assert (snapshot.total_nano_usd, snapshot.has_known_cost) == (total, bool(costs))
    assert spend_by_bucket(snapshot) == rises
    decisions = decide(snapshot)
    assert list(zip(names(decisions), (each.data.seq for each in decisions), strict=True)) == model_decisions(events)
    assert snapshot == fold(events)
    assert not snapshot.incomplete


@seeded
@given(histories(), st.data())
def test_missing_events_are_listed_and_the_rest_still_count(events, data):
    missing = data.draw(st.sets(st.integers(1, len(events) - 1), min_size=1))
    present = [event for event in events if event.seq not in missing]

    snapshot = fold(delivered(data, present))

    assert [seq for first, last in snapshot.gaps for seq in range(first, last + 1)] == sorted(missing)
    assert snapshot.total_nano_usd == sum(list(model(present))[-1][1])
    assert snapshot.incomplete
    notices = [each for each in decide(snapshot) if each.id != "run:budget_exceeded"]
    assert all(notice in decide(fold(events)) for notice in notices), "a notice was guessed across a gap"


@seeded
@given(histories(), USAGES, st.data())
def test_a_rival_event_is_a_conflict_with_one_result_in_any_order(events, other, data):
    rival = reported(data.draw(st.integers(2, len(events))), other, minute=55)

    snapshot = fold(delivered(data, [*events, rival]))

    assert [conflict.seq for conflict in snapshot.conflicts] == [rival.seq]
    assert snapshot == fold([*events, rival]) == fold([rival, *events])


@seeded
@given(histories(), st.sets(st.integers(1, 10)))
def test_batching_never_changes_a_decision(events, cuts):
    snapshot, issued = blank(events[0]), {}
    for event in events:
        evolve(snapshot, event)
        if event.seq in cuts or event is events[-1]:
            snapshot = snapshot_in(snapshot_write(snapshot, 0).data)
            for decision in decide(snapshot):
                issued.setdefault(decision.id, decision)

    assert list(issued.values()) == decide(fold(events))
