import pytest

from spendbus.audit import checks
from spendbus.ledger.fold import MAX_KEYS, fold
from spendbus.ledger.timeline import timeline
from spendbus.policy.ladder import decide
from tests.unit.given import CENT, ended, lost, reported, run_of, started, usage


def keyless(cents, **more):
    return usage(cents, key=None, **{"requested_model": "m"} | more)


@pytest.mark.parametrize(
    ("usages", "cents", "known"),
    [
        ([usage(25, final=True), usage(50)], 50, True),
        ([keyless(40), keyless(90, final=True), keyless(60)], 90, True),
        ([usage(25, "a"), usage(75, "b"), usage(500, "c", "unknown")], 100, True),
        ([keyless(90, final=True), keyless(70, final=True)], 70, True),
        ([keyless(10), keyless(20, returned_model="n")], 30, True),
        ([usage(0)], 0, True),
        ([usage(500, source="unknown")], 0, False),
        ([usage(None, source=None)], 0, False),
    ],
)
def test_totals(usages, cents, known):
    snapshot = fold(run_of(*usages))
    assert (snapshot.total_nano_usd, snapshot.has_known_cost) == (cents * CENT, known)


def test_a_second_ending_is_a_conflict_and_the_first_stands():
    snapshot = fold([ended(3, "failed"), started(), ended(2)])
    assert snapshot.state == "completed"
    assert [conflict.seq for conflict in snapshot.conflicts] == [3]


@pytest.mark.parametrize("order", [(10, 120), (120, 10)])
def test_of_rival_events_the_dearer_stands_also_in_the_timeline(order):
    events = [started(), *(reported(2, usage(cents)) for cents in order)]
    assert fold(events).total_nano_usd == 120 * CENT
    assert timeline(events)[-1].cost_usd == 1.2


@pytest.mark.parametrize(
    ("later", "state"), [([], "interrupted"), ([reported(2, usage(1))], "running"), ([ended(2)], "completed")]
)
def test_a_later_event_supersedes_a_loss(later, state):
    snapshot = fold([lost(1), started(), *later])
    assert (snapshot.state, snapshot.incomplete) == (state, state == "interrupted")


def test_usage_beyond_the_bound_on_keys_is_marked():
    snapshot = fold(run_of(*(usage(1, str(key)) for key in range(MAX_KEYS + 1))))
    assert len(snapshot.entries) == MAX_KEYS
    assert snapshot.incomplete


def test_the_audit_names_each_kind_of_problem():
    def kinds(problems):
        return [problem.kind for problem in problems]

    run, cheaper = fold(run_of(usage(60))), fold(run_of(usage(10)))

    assert kinds(checks.in_events(fold([started(), ended(3, cost_nano_usd=1)]))) == ["gap", "differing_total"]
    assert kinds(checks.in_decisions(run, decide(run))) == []
    assert kinds(checks.in_decisions(run, [])) == ["missing_decision"]
    assert kinds(checks.in_decisions(cheaper, decide(run))) == ["unfounded_decision"]
    assert kinds(checks.in_snapshot(run, cheaper)) == ["differing_total"]
    assert kinds(checks.in_snapshot(run, fold([started()]))) == ["stale_snapshot"]
