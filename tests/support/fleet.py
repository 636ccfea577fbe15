"""Runs under shared budgets, in seeded virtual time, over a network that delays, repeats, reorders and loses.

The rules are the real ones. The runner and the service around them are models of runner/lease.py and policy/lessor.py.
"""

import heapq
import itertools
import random
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from msgspec.structs import replace

from spendbus.ledger.fold import fold
from spendbus.policy import holds, leases
from spendbus.policy import pool as rules
from spendbus.policy.catalogue import Catalogue, Part
from spendbus_events import runs
from spendbus_events.asks import Claim, Grant
from spendbus_events.budgets import BudgetOpened, BudgetSet, Definition, Opening, Pool, Shape
from spendbus_events.limits import Limits
from spendbus_events.usage import Usage

MIDNIGHT_S = 20_000 * 86_400
LEASE_S = 10.0
_ANSWER_S = 2.0
_ASK_AGAIN_S = 1.0
_TOLD_TO_WAIT = -2
_NO_CAP = Limits(budget_nano_usd=10**14)


@dataclass(frozen=True)
class Step:
    cost_nano_usd: int
    call_s: float
    tools_s: float


@dataclass(frozen=True)
class Plan:
    labels: dict[str, str]
    agents: list[Iterable[Step]]
    """The root, and then its subagents."""
    starts_after_s: float = 0
    crashes_after_s: float | None = None


@dataclass(frozen=True)
class Setting:
    name: str
    limits: Limits
    shape: Shape = field(default_factory=Shape)
    after_s: float = 0


@dataclass(frozen=True)
class Network:
    delay_s: float = 0.005
    repeats: float = 0
    losses: float = 0


class Fleet:
    """The witness is told what a provider and a user could see, and nothing of the pools."""

    def __init__(self, seed, settings, plans, network, witness, *, begins_s=MIDNIGHT_S):
        self.now_s = begins_s
        self.chance = random.Random(seed)
        self.network = network
        self.witness = witness
        self.service = _Service(self)
        self.runners = {f"run{number}": _Runner(self, f"run{number}", plan) for number, plan in enumerate(plans)}
        self._agenda = []
        self._order = itertools.count()
        for setting in settings:
            self.after(setting.after_s, self.service.change, setting)
        for runner in self.runners.values():
            self.after(runner.plan.starts_after_s, runner.begin)

    def run(self, for_s):
        """Gives the runs that are still unfinished."""
        until_s = self.now_s + for_s
        while self._agenda and self.now_s < until_s:
            self.now_s, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
        return [run_id for run_id, runner in self.runners.items() if not runner.gone]

    @property
    def now(self):
        return datetime.fromtimestamp(self.now_s, UTC)

    def after(self, delay_s, action, *arguments):
        heapq.heappush(self._agenda, (self.now_s + delay_s, next(self._order), action, arguments))

    def delay_s(self):
        """Now and then it outlasts the asker's patience."""
        late = self.chance.random() < self.network.losses / 4
        return self.chance.uniform(0, 1.5 * _ANSWER_S if late else 2 * self.network.delay_s)

    def send(self, action, *arguments, stored=False):
        if stored or self.chance.random() >= self.network.losses:
            self.after(self.delay_s(), action, *arguments)
        if self.chance.random() < self.network.repeats:
            self.after(self.delay_s(), action, *arguments)


class _Service:
    def __init__(self, fleet):
        self.fleet = fleet
        self.catalogue = Catalogue()
        self.pools = {}
        self.events = {}
        self.snapshots = {}
        self._positions = itertools.count(1)

    def change(self, setting):
        self._log(BudgetSet, setting.name, Definition(shape=setting.shape, limits=setting.limits))
        budget = self.catalogue.budgets[setting.name]
        self.fleet.witness.limit_set(self.fleet.now_s, setting)
        if not budget.open:
            self._log(BudgetOpened, setting.name, Opening(budget.generation))
        for scope in [scope for scope in self.pools if scope.name == setting.name]:
            self.fleet.send(self._edit, budget.terms(scope.value, self.fleet.now_s), lambda _: None, stored=True)
        for runner in self.fleet.runners.values():
            self.fleet.send(runner.recall)

    def _log(self, kind, name, data):
        envelope = {"id": "change", "source": "test", "subject": name, "time": self.fleet.now}
        self.catalogue.evolve(kind(**envelope, revision=self.catalogue.revision + 1, by="test", data=data))

    def store(self, event):
        events = self.events.setdefault(event.subject, [])
        events.append(event)
        run = self.snapshots[event.subject] = fold(events)
        run.position = next(self._positions)
        self.fleet.send(self._count, run, stored=True)

    def _count(self, run):
        for budget in self.catalogue.of_run(run):
            for part in budget.parts(run):
                self._edit(part.terms, rules.count, run, part)

    def _edit(self, terms, apply, *arguments, **named):
        pool, now_s = self.pools.setdefault(terms.scope, Pool(terms.scope, 0)), self.fleet.now_s
        rules.adopt(pool, terms, now_s)
        result = apply(pool, *arguments, **named)
        rules.judge(pool, now_s)
        for run_id in sorted(leases.to_nudge(pool, now_s)):
            self.fleet.send(self.fleet.runners[run_id].recall)
        while pool.unsent:
            self.fleet.witness.decided(now_s, pool.unsent.pop(0))
        return result

    def claim(self, run_id, claim):
        self._resume(self._lease(self.snapshots[run_id], claim))

    def _resume(self, steps):
        """Anything may happen between two steps, the replica's death too."""
        if next(steps, None) and self.fleet.chance.random() >= self.fleet.network.losses / 4:
            self.fleet.after(self.fleet.chance.uniform(0, self.fleet.network.delay_s), self._resume, steps)

    def _lease(self, run, claim):
        parts, now_s = [], self.fleet.now_s
        for budget in self.catalogue.of_run(run):
            terms = budget.terms_for(run.start.labels, now_s)
            parts.append(next((each for each in budget.parts(run) if each.terms == terms), Part(terms, 0, None, False)))
        offers, barred = [], None
        for part in parts:
            yield True
            asked = replace(claim, want_nano_usd=None) if barred else claim
            offers.append(offer := self._edit(part.terms, self._offer, run, part, asked))
            if offer.verdict != "go" and not barred:
                barred = Grant(offer.verdict)
                overdue = leases.overdue(self.pools[part.terms.scope], self.fleet.now_s)
                if offer.verdict == "refuse":
                    self.fleet.witness.refused(self.fleet.now_s, part.terms.scope, claim.root)
                for earlier in parts[: len(offers) - 1]:
                    yield True
                    expires_at_s = self.fleet.now_s + LEASE_S + leases.MARGIN_S
                    self._edit(earlier.terms, leases.keep_in_flight, run.run_id, claim, expires_at_s=expires_at_s)
                for run_id, request in overdue.items():
                    self._count(self.snapshots[run_id])
                    yield True
                    self._edit(part.terms, leases.reclaim, run_id, request)
        room_nano_usd, roomy = min(each.room_nano_usd for each in offers), all(each.roomy for each in offers)
        valid_s = min([LEASE_S, *(part.terms.scope.end_s - now_s for part in parts if part.terms.scope.end_s)])
        grant = replace(barred or Grant("go", room_nano_usd=room_nano_usd, roomy=roomy), valid_s=valid_s)
        self.fleet.send(self.fleet.runners[run.run_id].answered, claim, grant)

    def _offer(self, pool, run, part, claim):
        rules.count(pool, run, part)
        now_s = self.fleet.now_s
        return leases.claim(pool, run.run_id, claim, most_nano_usd=_NO_CAP.hard_nano_usd, now_s=now_s, valid_s=LEASE_S)


class _Runner:
    """Agent 0 is the root. The run ends when every agent has finished or been refused."""

    def __init__(self, fleet, run_id, plan):
        self.fleet, self.run_id, self.plan = fleet, run_id, plan
        self.gone = False
        self.agents = dict(enumerate(map(iter, plan.agents)))
        self.waiting, self.holds = {}, {}
        self.recent = deque(maxlen=holds.RECENT_CALLS)
        self.outbox = deque()
        self.spent_nano_usd = self.seq = self.number = 0
        self.ceiling_nano_usd, self.usable_until_s, self.roomy = -1, 0, False
        self.root_only = self.due = False
        self.asked = None

    def begin(self):
        self._emit(runs.RunStarted, runs.Start(limits=_NO_CAP, labels=self.plan.labels))
        for agent in list(self.agents):
            self._want(agent)
        if self.plan.crashes_after_s is not None:
            self.fleet.after(self.plan.crashes_after_s, self._crash)

    def _crash(self):
        self.gone = True
        self.outbox.clear()
        self.fleet.witness.crashed(self.run_id)

    def _emit(self, kind, data, call=None):
        self.seq += 1
        event = kind(id=str(self.seq), source="test", subject=self.run_id, time=self.fleet.now, seq=self.seq, data=data)
        self.outbox.append((event, call))
        self.fleet.send(self._deliver, stored=True)

    def _deliver(self):
        if self.outbox:
            event, call = self.outbox.popleft()
            for _ in range(1 + (self.fleet.chance.random() < self.fleet.network.repeats)):
                self.fleet.service.store(event)
            if call:
                self.fleet.witness.reported(call)
            self._review()

    def _want(self, agent):
        if self.gone:
            return
        if step := next(self.agents[agent], None):
            self.waiting[agent] = self.fleet.now_s, step
        else:
            del self.agents[agent]
        self._review()

    def _review(self):
        if self.gone:
            return
        if not self.agents:
            self.gone = True
            self._emit(runs.RunEnded, runs.End(state="completed"))
        elif not self.outbox and not self.asked:
            hold_nano_usd = holds.next_hold_nano_usd(self.recent)
            for agent in list(self.waiting):
                covered = self.spent_nano_usd + sum(self.holds.values()) + hold_nano_usd <= self.ceiling_nano_usd
                if covered and self.fleet.now_s < self.usable_until_s and not (agent and self.root_only):
                    self._call(agent, hold_nano_usd)
            if self.due or (self.waiting and self.ceiling_nano_usd != _TOLD_TO_WAIT):
                self._claim(hold_nano_usd)

    def _call(self, agent, hold_nano_usd):
        _, step = self.waiting.pop(agent)
        self.holds[agent] = hold_nano_usd
        if not self.roomy:
            self.ceiling_nano_usd = -1
        call = self.fleet.witness.called(self.fleet.now_s, self.run_id, self.plan.labels, step)
        self.fleet.after(step.call_s, self._returned, agent, step, call)

    def _returned(self, agent, step, call):
        if not self.gone:
            del self.holds[agent]
            self.spent_nano_usd += step.cost_nano_usd
            self.recent.append(step.cost_nano_usd)
            self.due |= not self.roomy
            usage = Usage(model_key="model", cost_nano_usd=self.spent_nano_usd, cost_source="provider")
            self._emit(runs.UsageReported, usage, call)
            self.fleet.after(step.tools_s, self._want, agent)

    def recall(self):
        if self.seq:
            self.usable_until_s, self.due = 0, True
            self._review()

    def _claim(self, hold_nano_usd):
        self.number += 1
        self.usable_until_s, self.due = 0, False
        claim = Claim(self.number, self.seq, sum(self.holds.values()), bool(self.holds))
        if (agent := next(iter(self.waiting), None)) is not None:
            claim = replace(claim, want_nano_usd=hold_nano_usd, root=not agent, waiting_since_s=self.waiting[agent][0])
        self.asked = claim, self.spent_nano_usd, self.fleet.now_s
        self.fleet.send(self.fleet.service.claim, self.run_id, claim)
        self.fleet.after(_ANSWER_S, self._time_out, claim)

    def _time_out(self, claim):
        if self.asked and self.asked[0] is claim:
            self.asked, self.due = None, True
            self._review()

    def _renew(self, number):
        if number == self.number:
            self.due = True
            self._review()

    def answered(self, claim, grant):
        if not self.asked or self.asked[0] is not claim:
            return
        (_, spent_nano_usd, asked_at_s), self.asked = self.asked, None
        granted = grant.verdict == "go" and claim.want_nano_usd is not None
        self.ceiling_nano_usd = spent_nano_usd + grant.room_nano_usd if granted else -1
        self.roomy, self.root_only = grant.roomy, claim.root and not grant.roomy
        if not self.due or not grant.roomy:
            self.usable_until_s = asked_at_s + grant.valid_s
        if grant.verdict == "refuse":
            for agent in [agent for agent in self.waiting if agent or claim.root]:
                del self.waiting[agent], self.agents[agent]
        if grant.verdict == "wait":
            self.ceiling_nano_usd = _TOLD_TO_WAIT
            self.fleet.after(_ASK_AGAIN_S, self._renew, claim.number)
        elif granted or claim.in_flight:
            self.fleet.after(max(0.01, grant.valid_s / 2), self._renew, claim.number)
        self._review()
