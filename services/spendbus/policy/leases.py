"""Leases, which carry holds across hosts. Pure; each function changes the pool that it is given.

A lease is a ceiling on one run's spend in one pool, so what is committed is the sum of max(ceiling, spend).
"""

from collections.abc import Iterator
from typing import NamedTuple

from spendbus.policy import holds
from spendbus.policy.pool import FOR_AGENTS_FROM
from spendbus_events.asks import Claim, Verdict
from spendbus_events.budgets import Lease, Pool, Share, Wait

MARGIN_S = 3.0
"""A pool keeps a lease this much longer than its runner may use it, for clocks that differ between replicas."""
QUEUE_S = 3.0
"""A waiter that has not asked again in this time loses its place."""
_SLACK_DIVISOR = 4


class Offer(NamedTuple):
    verdict: Verdict
    room_nano_usd: int = 0
    roomy: bool = False


def claim(pool: Pool, run_id: str, claimed: Claim, *, most_nano_usd: int, now_s: float, valid_s: float) -> Offer:
    """The run's events up to the claim must be counted first. It has no use for more room than `most_nano_usd`."""
    share = pool.shares.setdefault(run_id, Share())
    if claimed.number <= share.request:  # Overtaken, or a repeat, whose first answer the runner may be acting on.
        return Offer("wait")
    keep_in_flight(pool, run_id, claimed, expires_at_s=now_s + valid_s + MARGIN_S)
    if claimed.want_nano_usd is None:
        return Offer("go")
    wait = Wait(claimed.waiting_since_s, now_s + QUEUE_S, claimed.want_nano_usd, claimed.root)
    queue = _queue(pool, now_s)
    ahead = [each.hold_nano_usd for other, each in queue if (each.since_s, other) < (wait.since_s, run_id)]
    reserved = list(_reserved(pool))
    verdict = _verdict(pool, wait, reserved + ahead)
    if verdict == "wait":
        share.wait = wait
    if verdict != "go":
        return Offer(verdict)
    # Slack ends where the notices to agents begin, so that from there on each call comes back to hear them.
    assert pool.limits
    needed_nano_usd = claimed.held_nano_usd + wait.hold_nano_usd
    free_nano_usd = pool.limits.steps_nano_usd[FOR_AGENTS_FROM] - pool.spent_nano_usd - sum(reserved)
    slack_nano_usd = (free_nano_usd - wait.hold_nano_usd) // (_SLACK_DIVISOR * (len(reserved) + 1))
    roomy = not queue and slack_nano_usd > 0 and slack_nano_usd >= wait.hold_nano_usd
    room_nano_usd = needed_nano_usd + (min(slack_nano_usd, most_nano_usd) if roomy else 0)
    share.lease = Lease(share.spent_nano_usd + room_nano_usd, now_s + valid_s + MARGIN_S, roomy)
    return Offer("go", room_nano_usd, roomy)


def keep_in_flight(pool: Pool, run_id: str, claimed: Claim, *, expires_at_s: float) -> None:
    """Take back all of the run's lease but what covers its calls in flight."""
    share = pool.shares.setdefault(run_id, Share())
    if claimed.number >= share.request:
        share.request, share.wait = claimed.number, None
        share.lease = Lease(share.spent_nano_usd + claimed.held_nano_usd, expires_at_s) if claimed.in_flight else None


def overdue(pool: Pool, now_s: float) -> dict[str, int]:
    """The runs whose lease has run out, and the request that each came from."""
    return {run: each.request for run, each in pool.shares.items() if each.lease and each.lease.expires_at_s < now_s}


def reclaim(pool: Pool, run_id: str, request: int) -> None:
    """All the run's stored events must be counted first. Then it can hide only the calls that it had in flight."""
    if (share := pool.shares.get(run_id)) and share.request == request:
        share.lease = None


def to_nudge(pool: Pool, now_s: float) -> set[str]:
    """Who should claim again now: the waiters whose turn has come, and while others wait, those with room to spare."""
    nudged, waiting = set(), False
    if queue := _queue(pool, now_s):
        taken = list(_reserved(pool))
        for run_id, wait in queue:
            verdict = _verdict(pool, wait, taken)
            waiting |= verdict == "wait"
            if verdict != "wait":
                nudged.add(run_id)
            if verdict != "refuse":
                taken = [sum(taken) + wait.hold_nano_usd]
    if waiting or pool.unsent:
        nudged |= {run_id for run_id, share in pool.shares.items() if share.lease and share.lease.roomy}
    return nudged


def _queue(pool: Pool, now_s: float) -> list[tuple[str, Wait]]:
    """Oldest first. A run's place is the same in every pool, so the oldest waiter of all is never behind another."""
    waits = [(run_id, share.wait) for run_id, share in pool.shares.items() if share.wait and share.wait.until_s > now_s]
    return sorted(waits, key=lambda each: (each[1].since_s, each[0]))


def _reserved(pool: Pool) -> Iterator[int]:
    return (max(0, each.lease.ceiling_nano_usd - each.spent_nano_usd) for each in pool.shares.values() if each.lease)


def _verdict(pool: Pool, wait: Wait, taken_nano_usd: list[int]) -> Verdict:
    assert pool.limits
    return holds.admit(
        spent_nano_usd=pool.spent_nano_usd,
        held_nano_usd=taken_nano_usd,
        hold_nano_usd=wait.hold_nano_usd,
        limit_nano_usd=pool.limits.limit_nano_usd(root=wait.root),
    )
