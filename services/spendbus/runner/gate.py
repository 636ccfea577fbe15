"""The gate before each model call: it keeps the holds of calls in flight, and the queue of those that wait."""

import asyncio
from collections import deque
from dataclasses import dataclass

from spendbus.policy import holds
from spendbus_events.limits import Limits


@dataclass(eq=False)
class Hold:
    """One caller's turn. `nano_usd` is None until it is let through, unless the caller named it."""

    caller: str
    root: bool
    nano_usd: int | None
    verdict: asyncio.Future[bool]


class Gate:
    def __init__(self, limits: Limits) -> None:
        self.holds: dict[str, Hold] = {}
        self.empty = asyncio.Event()
        self.empty.set()
        self._limits = limits
        self._spent_nano_usd = 0
        self._recent_nano_usd: deque[int] = deque(maxlen=holds.RECENT_CALLS)
        self._waiting: list[Hold] = []
        self._shut = False

    async def enter(self, caller: str, *, root: bool, hold_nano_usd: int | None = None) -> bool:
        """Whether the call may start. A caller has one hold, however often it asks: wake-ups can share a call."""
        hold = Hold(caller, root, hold_nano_usd, asyncio.get_running_loop().create_future())
        self._waiting.append(hold)
        self._review()
        try:
            return await hold.verdict
        except asyncio.CancelledError:
            self.leave(hold)
            raise

    def leave(self, hold: Hold | None) -> None:
        """Its call's cost must be counted by now, or it would be neither spent nor held."""
        if hold and self.holds.get(hold.caller) is hold:
            del self.holds[hold.caller]
            self._review()

    def count(self, call_nano_usd: int) -> None:
        self._spent_nano_usd += call_nano_usd
        self._recent_nano_usd.append(call_nano_usd)
        self._review()

    def shut(self) -> None:
        self._shut = True
        self._review()

    def refuses(self, *, root: bool) -> bool:
        return self._verdict(root, 0) == "refuse"

    def _verdict(self, root: bool, hold_nano_usd: int) -> holds.Verdict:
        if self._shut:
            return "refuse"
        if self._limits.observe:
            return "go"
        return holds.admit(
            spent_nano_usd=self._spent_nano_usd,
            held_nano_usd=[hold.nano_usd or 0 for hold in self.holds.values()],
            hold_nano_usd=hold_nano_usd,
            # Subagents stop at the budget itself, which leaves the grace to the root.
            limit_nano_usd=self._limits.hard_nano_usd if root else self._limits.budget_nano_usd,
        )

    def _review(self) -> None:
        waiting, self._waiting = self._waiting, []
        usual_nano_usd = holds.next_hold_nano_usd(self._recent_nano_usd) if waiting else 0
        for hold in waiting:
            if hold.verdict.cancelled():
                continue
            nano_usd = hold.nano_usd or usual_nano_usd
            verdict = self._verdict(hold.root, nano_usd)
            if verdict == "wait" and hold.caller not in self.holds:
                self._waiting.append(hold)
                continue
            if verdict != "refuse":
                hold.nano_usd = nano_usd
                self.holds.setdefault(hold.caller, hold)
            hold.verdict.set_result(verdict != "refuse")
        if self.holds:
            self.empty.clear()
        else:
            self.empty.set()
