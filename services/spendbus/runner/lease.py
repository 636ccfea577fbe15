"""A run's lease on its shared budgets, which the gate consults before each call.

A call starts only when the run's earlier usage is acknowledged and the lease is unexpired on this host's monotonic
clock. So a runner that is lost can hide only its calls in flight.
"""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from spendbus.bus.connection import NoResponders, WrongRole
from spendbus.errors import BusError
from spendbus.log import logger
from spendbus.runner import endings
from spendbus.runner.gate import Gate, Hold
from spendbus.runner.link import Link
from spendbus_events.asks import Admission, Claim, Grant, Verdict
from spendbus_events.decisions import Decision
from spendbus_events.runs import End

GIVE_UP_S = 300.0
ADMISSION_S = 30.0
_ASK_AGAIN_S = 1.0
_RETRY_S = 0.2


class Lease:
    def __init__(self, link: Link, gate: Gate, obey: Callable[[Decision], None], stop: Callable[[End], None]) -> None:
        self.refusal: End | None = None
        """Why a shared budget last refused a call."""
        self._link = link
        self._gate = gate
        self._obey = obey
        self._stop = stop
        self._numbers = itertools.count(1)
        self._grant = Grant("go", shared=False)
        self._ceiling_nano_usd = 0
        self._usable_until_s = 0.0
        self._root_only = False
        self._refused: tuple[bool, ...] = ()
        """Whom the last answer refused: True stands for the root, and False for subagents."""
        self._wanted: tuple[Hold, int] | None = None
        self._due = asyncio.Event()
        self._unanswered_since_s: float | None = None

    async def admit(self, labels: dict[str, str], thread_cap_nano_usd: int | None) -> End | None:
        """Why the run may not start, if it may not. Without an answer nobody knows which limits hold."""
        began_s = answered_s = time.monotonic()
        warned = False
        while True:
            try:
                self._grant = await self._link.ask_lease(Admission(labels, thread_cap_nano_usd, time.time()))
                if self._grant.verdict != "wait":
                    return _ending(self._grant) if self._grant.verdict == "refuse" else None
                answered_s, trouble = time.monotonic(), "a new budget has yet to count what was spent before it"
            except WrongRole:
                raise
            except BusError as error:
                if time.monotonic() - answered_s > ADMISSION_S:
                    advice = "see `spendbus status`, or on a new bus run `spendbus provision`"
                    raise BusError(f"the policy service does not answer ({error}); {advice}") from error
                if isinstance(error, NoResponders) and not warned:
                    await self._link.check_provisioned()
                trouble = str(error)
            if (waited_s := time.monotonic() - began_s) > GIVE_UP_S:
                raise BusError(f"the run could not start: {trouble}; see `spendbus status`")
            if not warned and (self._grant.verdict != "wait" or waited_s > _ASK_AGAIN_S):
                warned = True
                logger().warning("waiting_for_policy", error=trouble)
            await asyncio.sleep(_RETRY_S)

    def refuses(self, *, root: bool) -> bool:
        return root in self._refused and time.monotonic() < self._usable_until_s

    def verdict(self, hold: Hold, hold_nano_usd: int, committed_nano_usd: int) -> Verdict:
        """For a call that the run's own budget allows. Committed is its spend and all holds, this one too."""
        if not self._grant.shared:
            return "go"
        if self.refuses(root=hold.root):
            return "refuse"
        covered = committed_nano_usd <= self._ceiling_nano_usd and (hold.root or not self._root_only)
        if covered and time.monotonic() < self._usable_until_s:
            if not self._link.acknowledged:
                self._link.hurry()
                return "wait"
            if not self._grant.roomy:
                self._ceiling_nano_usd = -1
            return "go"
        if not self._wanted or self._wanted[0].verdict.done():
            self._wanted = hold, hold_nano_usd
            self._due.set()
        return "wait"

    def on_call_end(self) -> None:
        if self._grant.shared:
            self._link.hurry()  # The next call will wait for this one's usage to be acknowledged.
            if not self._grant.roomy:
                self._due.set()

    def recall(self, budgets_revision: int | None = None) -> None:
        """Claim again, since something has changed; or only if the budgets have moved past this revision."""
        if budgets_revision is None or budgets_revision > self._grant.budgets_revision:
            self._usable_until_s = 0
            self._due.set()

    async def keep(self) -> None:
        next_s = math.inf
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(None if next_s == math.inf else next_s):
                    await self._due.wait()
            self._due.clear()
            try:
                next_s = await self._claim()
                self._unanswered_since_s = None
            except BusError as error:
                next_s = _RETRY_S
                self._unanswered_since_s = self._unanswered_since_s or time.monotonic()
                if self._wanted and time.monotonic() - self._unanswered_since_s > GIVE_UP_S:
                    self._stop(endings.failed("bus_unavailable", f"its shared budget could not be checked: {error}"))
                    return

    async def _claim(self) -> float:
        """Gives the time until the next claim is due, unless something happens first."""
        self._usable_until_s, self._refused = 0, ()
        self._wanted = None
        self._gate.review()  # With no lease, it names the first call that waits.
        self._due.clear()
        wanted = cast(tuple[Hold, int] | None, self._wanted)
        holds, spent_nano_usd, asked_at_s = self._gate.holds, self._gate.spent_nano_usd, time.monotonic()
        claim = Claim(
            number=next(self._numbers),
            seq=self._link.last_seq,
            held_nano_usd=sum(hold.nano_usd or 0 for hold in holds.values()),
            in_flight=bool(holds),
            want_nano_usd=wanted[1] if wanted else None,
            root=wanted[0].root if wanted else True,
            waiting_since_s=wanted[0].since_s if wanted else 0,
        )
        grant, was_shared = await self._link.ask_lease(claim), self._grant.shared
        if grant.verdict == "wait" and grant.error and grant.error != self._grant.error:
            logger().warning("waiting_for_budget", error=grant.error)
        self._grant = grant
        for notice in grant.notices:
            self._obey(notice)
        granted = grant.verdict == "go" and wanted is not None
        self._ceiling_nano_usd = spent_nano_usd + grant.room_nano_usd if granted else -1
        self._root_only = claim.root and not grant.roomy
        if grant.verdict == "refuse":
            self.refusal, self._refused = _ending(grant), (True, False) if claim.root else (False,)
        if grant.verdict != "wait" and not self._due.is_set():
            self._wanted = None
        # A nudge that came meanwhile may be about a change that this answer does not know of.
        if not self._due.is_set() or not grant.roomy:
            self._usable_until_s = asked_at_s + grant.valid_s
        self._gate.review()
        if not grant.shared:
            return math.inf
        if not was_shared or (granted and not grant.roomy and not self._gate.holds and self._link.acknowledged):
            return 0  # Calls began that the claim does not cover, or the call that it was for has gone.
        if grant.verdict == "wait":
            return _ASK_AGAIN_S
        return max(0.01, grant.valid_s / 2) if granted or claim.in_flight else math.inf


def _ending(refusal: Grant) -> End:
    return endings.failed(refusal.reason or "budget_exceeded", refusal.error or "")
