import asyncio

import pytest

from spendbus.policy import holds
from spendbus.runner.gate import Gate
from spendbus_events.limits import Limits
from tests.unit.given import CENT

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("spent", "held", "hold", "verdict"),
    [(50, [20, 10], 20, "go"), (50, [20, 10], 21, "wait"), (99, [], 500, "go"), (100, [], 0, "refuse")],
)
def test_admission_under_a_limit_of_100(spent, held, hold, verdict):
    assert holds.admit(spent_nano_usd=spent, held_nano_usd=held, hold_nano_usd=hold, limit_nano_usd=100) == verdict


def test_the_hold_starts_high_and_then_follows_the_dearest_call():
    assert holds.next_hold_nano_usd([]) >= 10 * CENT
    assert CENT <= holds.next_hold_nano_usd([1] * (holds.RECENT_CALLS - 1) + [CENT]) < 10 * CENT


def gate_of_one_dollar(**limits):
    return Gate(Limits(budget_nano_usd=100 * CENT, **limits))


async def ask(gate, caller, cents, root=False):
    asking = asyncio.create_task(gate.enter(caller, root=root, hold_nano_usd=cents * CENT))
    await asyncio.sleep(0)
    return asking


@pytest.mark.parametrize(("cost_cents", "may_go"), [(10, True), (100, False)])
async def test_a_call_waits_for_a_hold_and_only_real_spend_refuses_it(cost_cents, may_go):
    gate = gate_of_one_dollar()
    await ask(gate, "first", 60)
    second = await ask(gate, "second", 60)
    assert not second.done()

    gate.count(cost_cents * CENT)
    gate.leave(gate.holds["first"])

    assert await second is may_go


async def test_the_grace_is_the_roots():
    gate = gate_of_one_dollar()
    gate.count(100 * CENT)
    assert not await gate.enter("subagent", root=False)
    assert await gate.enter("root", root=True)
    gate.count(15 * CENT)
    assert not await gate.enter("root", root=True)


async def test_a_cancelled_waiter_holds_nothing():
    gate = gate_of_one_dollar()
    await ask(gate, "first", 60)
    second = await ask(gate, "second", 60)
    second.cancel()
    await asyncio.wait([second])
    gate.leave(gate.holds["first"])
    assert gate.empty.is_set()


async def test_shutting_refuses_those_that_wait():
    gate = gate_of_one_dollar()
    await ask(gate, "first", 60)
    second = await ask(gate, "second", 60)
    gate.shut()
    assert not await second


async def test_an_observed_run_never_waits():
    gate = gate_of_one_dollar(observe=True)
    gate.count(500 * CENT)
    assert [(await ask(gate, caller, 60)).result() for caller in "ab"] == [True, True]
