"""The rules of shared budgets under faults, judged by an auditor with a bill of its own."""

import itertools
import random

import pytest

from spendbus.policy import holds, leases
from spendbus.policy import pool as rules
from spendbus_events.budgets import Shape
from spendbus_events.limits import Limits
from tests.support.auditor import Auditor, copy_of
from tests.support.fleet import MIDNIGHT_S, Fleet, Network, Plan, Setting, Step

CENT = 10**7
ROUGH = Network(delay_s=0.05, repeats=0.1, losses=0.05)
HORIZON_S = 900


def limits(cents, grace_percent=15):
    return Limits(budget_nano_usd=cents * CENT, grace_percent=grace_percent)


def rough_day(seed):
    """No call costs more than its hold: 40 cents at first, and later three times the dearest."""
    chance = random.Random(seed)

    def agent():
        return [
            Step(chance.randint(14, 40) * CENT, chance.uniform(0.1, 2), 40 if chance.random() < 0.03 else 0.1)
            for _ in range(chance.randint(2, 10))
        ]

    plans = [
        Plan(
            {"team": chance.choice("ab")} | chance.choice([{}, {"user": "ann"}, {"user": "bo"}]),
            [agent() for _ in range(chance.choice([1, 1, 3]))],
            starts_after_s=chance.uniform(0.1, 5),
            crashes_after_s=chance.uniform(0, 10) if chance.random() < 0.25 else None,
        )
        for _ in range(chance.randint(3, 8))
    ]
    shapes = {"org": Shape(), "team": Shape(match={"team": "a"}), "each": Shape(per="user", window="day")}
    grace = chance.choice([0, 15])
    settings = [Setting(name, limits(chance.choice([200, 500, 3000]), grace), shapes[name]) for name in shapes]
    for name in chance.sample(list(shapes), chance.randint(0, 2)):
        settings.append(Setting(name, limits(chance.randint(100, 900), grace), shapes[name], chance.uniform(1, 20)))
    auditor = Auditor()
    fleet = Fleet(seed, settings, plans, ROUGH, auditor, begins_s=MIDNIGHT_S - chance.choice([8, 20, 5000]))
    auditor.close(fleet.run(HORIZON_S))
    return fleet, auditor


@pytest.mark.parametrize("seed", range(40))
def test_the_auditor_finds_no_fault(seed):
    fleet, auditor = rough_day(seed)
    assert auditor.faults == []
    for scope, pool in fleet.service.pools.items():
        assert pool.spent_nano_usd == auditor.reported_nano_usd(copy_of(scope))


def endless(cents=3):
    return itertools.repeat(Step(cents * CENT, 0.2, 0.01))


def spend(plans, cents):
    auditor = Auditor()
    fleet = Fleet(1, [Setting("org", limits(cents))], plans, Network(), auditor)
    assert auditor.close(fleet.run(HORIZON_S)) == []
    return auditor


def test_fifty_cold_runs_stop_within_one_call_and_climb_each_level_once():
    auditor = spend([Plan({}, [endless()]) for _ in range(50)], 100)
    assert sum(call.cost_nano_usd for call in auditor.calls) == 117 * CENT
    assert [step for _, step in auditor.decisions["org", None, 0]] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("crashes_after_s", [None, 0.1, 0.5])
def test_an_idle_or_dead_run_leaves_the_rest_to_others(crashes_after_s):
    idle = Plan({}, [[Step(3 * CENT, 0.2, 600)]], crashes_after_s=crashes_after_s)
    auditor = spend([idle, Plan({}, [endless(30)], starts_after_s=1)], 1000)
    assert auditor.reported_nano_usd(("org", None, 0)) >= 1150 * CENT
    assert auditor.calls[-1].ended_s < MIDNIGHT_S + 30


def ignoring_holds(admit):
    return lambda **named: admit(**named | {"held_nano_usd": []})


def taking_holds_for_spend(admit):
    return lambda **named: admit(**named | {"spent_nano_usd": named["spent_nano_usd"] + sum(named["held_nano_usd"])})


def forgetful(judge):
    def broken(pool, now_s):
        pool.steps_reached = 0
        judge(pool, now_s)

    return broken


def doing_nothing(_):
    return lambda *_: None


@pytest.mark.parametrize(
    ("module", "rule", "broken", "fault"),
    [
        (holds, "admit", ignoring_holds, "overshoot"),
        (holds, "admit", taking_holds_for_spend, "early stop"),
        (leases, "reclaim", doing_nothing, "deadlock"),
        (rules, "judge", forgetful, "repeated notice"),
        (rules, "judge", doing_nothing, "missing notice"),
    ],
)
def test_the_auditor_catches_a_broken_rule(monkeypatch, module, rule, broken, fault):
    monkeypatch.setattr(module, rule, broken(getattr(module, rule)))
    assert any(found.startswith(fault) for seed in range(40) for found in rough_day(seed)[1].faults)
