"""Answering runners under shared budgets: whether a run may start, and whether its next call may."""

import asyncio
import time
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import msgspec

from spendbus.errors import UnknownRun
from spendbus.ledger import store
from spendbus.policy import leases, pool_store
from spendbus.policy.catalogue import Budget, Part, Terms, thread_budget
from spendbus.policy.pool import count, judge
from spendbus.policy.shared import Shared
from spendbus.settings import seconds_in
from spendbus_events import subjects
from spendbus_events.asks import Admission, Claim, Grant
from spendbus_events.budgets import THREAD, Pool
from spendbus_events.decisions import NoticeIssued, Scope
from spendbus_events.snapshots import Snapshot

LEASE_S = seconds_in("SPENDBUS_LEASE_S", 10)
_MOST_SKEW_S = 300
# After an outage, runners with calls in flight get this long to renew before a lease is taken for a dead runner's.
_AMNESTY_S = 4.0
_LEDGER_WAITS_S = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064)
_decode = msgspec.json.Decoder(Admission | Claim).decode


class _Answer(NamedTuple):
    offer: leases.Offer
    notices: list[NoticeIssued]
    overdue: dict[str, int]


class Lessor:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._up_since_s = time.monotonic()
        self._reclaiming: set[tuple[Scope, str]] = set()

    async def answer(self, run_id: str, body: bytes) -> bytes:
        request = _decode(body)
        grant = await (self._admit(request) if isinstance(request, Admission) else self._lease(run_id, request))
        return msgspec.json.encode(grant)

    async def _admit(self, request: Admission) -> Grant:
        catalogue, now_s = await self._shared.log.refresh(), time.time()
        if request.asked_at_s is not None and abs(skew_s := request.asked_at_s - now_s) > _MOST_SKEW_S:
            return _refusal(
                f"this host's clock is {skew_s:+,.0f} s off the policy service's; set it right", "wrong_clock"
            )
        budgets, revision = catalogue.matching(request.labels), catalogue.revision
        if THREAD in request.labels:
            budgets.append(thread_budget(request.thread_cap_nano_usd, now_s))
        held_by = [terms for budget in budgets if (terms := budget.terms_for(request.labels, now_s)).enforced]
        pools = await pool_store.read(self._shared.bus, [terms.scope for terms in held_by])
        for terms, pool in zip(held_by, pools, strict=True):
            assert terms.limits
            if terms.paused:
                return _refusal(f"{_name(terms.scope)} is paused")
            if pool.spent_nano_usd >= terms.limits.budget_nano_usd:
                return _spent(terms.scope)
        return Grant("go" if all(terms.open for terms in held_by) else "wait", revision, shared=bool(held_by))

    async def _lease(self, run_id: str, claim: Claim) -> Grant:
        """The pools are taken in a fixed order, and if one says no, the others get back all but the calls in flight."""
        run = await self._folded(run_id, claim.seq)
        catalogue, now_s = await self._shared.log.refresh(), time.time()
        revision = catalogue.revision
        parts = [part for budget in catalogue.of_run(run) if (part := _part_now(budget, run, now_s)).terms.enforced]
        if not parts or run.end:
            return Grant("go", revision, shared=False)
        barred = _barred(run, parts) if claim.want_nano_usd is not None else None
        no_more = msgspec.structs.replace(claim, want_nano_usd=None)
        answers: list[_Answer] = []
        for part in parts:
            answers.append(answer := await self._claim(run, part, no_more if barred else claim))
            if answer.offer.verdict != "go" and not barred:
                barred = _spent(part.terms.scope) if answer.offer.verdict == "refuse" else Grant("wait")
                await asyncio.gather(*(self._give_back(run, earlier, claim) for earlier in parts[: len(answers) - 1]))
                await self._reclaim(part.terms, answer.overdue)
        notices = [notice for answer in answers for notice in answer.notices]
        valid_s = min([LEASE_S, *(part.terms.scope.end_s - now_s for part in parts if part.terms.scope.end_s)])
        grant = barred or Grant(
            "go",
            room_nano_usd=min(answer.offer.room_nano_usd for answer in answers),
            roomy=all(answer.offer.roomy for answer in answers),
        )
        return msgspec.structs.replace(grant, budgets_revision=revision, valid_s=valid_s, notices=notices)

    async def _claim(self, run: Snapshot, part: Part, claim: Claim) -> _Answer:
        assert run.start
        most_nano_usd = max(0, run.start.limits.hard_nano_usd - run.total_nano_usd)

        def apply(pool: Pool) -> _Answer:
            now_s = time.time()
            if not part.stale:
                count(pool, run, part)
            if part.terms.open:
                judge(pool, now_s)
            offer = leases.claim(pool, run.run_id, claim, most_nano_usd=most_nano_usd, now_s=now_s, valid_s=LEASE_S)
            return _Answer(offer, list(pool.for_agents), leases.overdue(pool, now_s) if offer.verdict == "wait" else {})

        return await self._shared.pools.edit(part.terms, [run.run_id], apply)

    async def _give_back(self, run: Snapshot, part: Part, claim: Claim) -> None:
        def apply(pool: Pool) -> None:
            leases.keep_in_flight(pool, run.run_id, claim, expires_at_s=time.time() + LEASE_S + leases.MARGIN_S)

        await self._shared.pools.edit(part.terms, [run.run_id], apply)

    async def _reclaim(self, terms: Terms, overdue: dict[str, int]) -> None:
        if time.monotonic() - self._up_since_s < _AMNESTY_S:
            return
        for run_id, request in overdue.items():
            if (key := (terms.scope, run_id)) not in self._reclaiming:
                self._reclaiming.add(key)
                try:
                    await self._shared.count([await store.refolded(self._shared.bus, run_id)])
                    await self._shared.pools.edit(terms, [], partial(leases.reclaim, run_id=run_id, request=request))
                finally:
                    self._reclaiming.discard(key)

    async def _folded(self, run_id: str, seq: int) -> Snapshot:
        """Spend is taken from the record alone, never from the request."""
        for wait_s in _LEDGER_WAITS_S:
            [run] = await store.snapshots(self._shared.bus, [run_id])
            if run and run.last_seq >= seq:
                return run
            await self._shared.bus.send(subjects.awaited(run_id))
            await asyncio.sleep(wait_s)
        try:
            return await store.refolded(self._shared.bus, run_id)
        except UnknownRun as error:
            raise ValueError(str(error)) from error


def _part_now(budget: Budget, run: Snapshot, now_s: float) -> Part:
    assert run.start
    terms = budget.terms_for(run.start.labels, now_s)
    return next((part for part in budget.parts(run) if part.terms.scope == terms.scope), Part(terms, 0, None, False))


def _barred(run: Snapshot, parts: list[Part]) -> Grant | None:
    for terms, *_ in parts:
        if run.unpriced and terms.limits and terms.limits.on_unpriced == "stop":
            return _refusal(
                f"the model {run.unpriced.name!r} has no price, which {_name(terms.scope)} forbids", "unpriced_model"
            )
    if paused := next((part.terms.scope for part in parts if part.terms.paused), None):
        return Grant("wait", error=f"{_name(paused)} is paused")
    return None if all(part.terms.open for part in parts) else Grant("wait")


def _refusal(error: str, reason: str = "budget_exceeded") -> Grant:
    return Grant("refuse", reason=reason, error=error)


def _spent(scope: Scope) -> Grant:
    resets = (
        f"resets at {datetime.fromtimestamp(scope.end_s, UTC):%Y-%m-%d %H:%M} UTC" if scope.end_s else "does not reset"
    )
    return _refusal(f"{_name(scope)} is spent, and {resets}; `spendbus budget set` can raise it")


def _name(scope: Scope) -> str:
    return f"the budget {scope.name!r}" + ("" if scope.value is None else f" for {scope.value!r}")
