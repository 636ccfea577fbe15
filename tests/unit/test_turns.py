import pytest

from spendbus.ledger import turns
from spendbus.ledger.fold import fold, is_pressing
from tests.unit.given import abort_requested, ended, reported, run_of, usage

pytestmark = pytest.mark.anyio


def queue_of(count):
    queue = turns.Turns()
    for number in range(count):
        queue.join(str(number), number, "event", written_at_s=0)
    return queue


async def test_a_hurried_run_goes_first_and_starves_no_other():
    queue = queue_of(1000)
    queue.hurry("900")
    queue.hurry("not waiting")
    assert list(await queue.next())[:2] == ["900", "0"]


async def test_a_runs_events_share_a_turn_and_a_redelivery_adds_nothing():
    queue = queue_of(1)
    for position in (7, 0, 7):
        queue.join("0", position, "event", written_at_s=0)
    assert await queue.next() == {"0": {0: "event", 7: "event"}}
    assert not queue.waiting


async def test_an_old_backlog_goes_in_long_turns():
    queue = queue_of(1000)
    queue.waiting = {run_id: (due_s - 2, items) for run_id, (due_s, items) in queue.waiting.items()}
    assert len(await queue.next()) == turns.LONGEST_TURN


@pytest.mark.parametrize(
    ("event", "pressing"),
    [
        (reported(3, usage(49)), False),
        (reported(3, usage(50)), True),
        (reported(3, usage(9, "b")), False),
        (reported(3, usage(10, "b")), True),
        (abort_requested("ann"), True),
        (ended(3), True),
    ],
)
def test_an_event_is_pressing_if_it_calls_for_a_decision_or_ends_the_run(event, pressing):
    assert is_pressing(fold(run_of(usage(40))), event) == pressing
