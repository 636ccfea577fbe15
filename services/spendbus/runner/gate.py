"""The gate before each model call: it keeps the holds of calls in flight, and the queue of those that wait."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from spendbus.policy import holds
from spendbus_events.asks import Verdict
from spendbus_events.limits import Limits


@dataclass(eq=False)
class Hold:
    """One caller's turn. `nano_usd` is None until it is let through, unless the caller named it."""

    caller: str
    root: bool
    nano_usd: int | None
    verdict: asyncio.Future[bool]
    since_s: float = field(default_factory=time.time)


class SharedBudgets(Protocol):
    def refuses(self, *, root: bool) -> bool: ...
    def verdict(self, hold: Hold, hold_nano_usd: int, committed_nano_usd: int) -> Verdict: ...
    def on_call_end(self) -> None: ...


class Gate:
    def __init__(self, limits: Limits) -> None:
        self.holds: dict[str, Hold] = {}
        self.empty = asyncio.Event()
        self.empty.set()
        self.shared: SharedBudgets | None = None
        self._limits = limits
        self.spent_nano_usd = 0
        self._recent_nano_usd: deque[int] = deque(maxlen=holds.RECENT_CALLS)
        self._waiting: list[Hold] = []
        self._shut = False

    async def enter(self, caller: str, *, root: bool, hold_nano_usd: int | None = None) -> bool:
        """Whether the call may start. A caller has one hold, however often it asks: wake-ups can share a call."""
        hold = Hold(caller, root, hold_nano_usd, asyncio.get_running_loop().create_future())
        self._waiting.append(hold)
        self.review()
        try:
            return await hold.verdict
        except asyncio.CancelledError:
            self.leave(hold)
            raise

    def leave(self, hold: Hold | None) -> None:
        """Its call's cost must be counted by now, or it would be neither spent nor held."""
        if hold and self.holds.get(hold.caller) is hold:
            del self.holds[hold.caller]
            if self.shared:
                self.shared.on_call_end()
            self.review()

    def count(self, call_nano_usd: int) -> None:
        self.spent_nano_usd += call_nano_usd
        self._recent_nano_usd.append(call_nano_usd)
        self.review()

    def shut(self) -> None:
        self._shut = True
        self.review()

    def refuses(self, *, root: bool) -> bool:
        return self._verdict(root, 0) == "refuse" or bool(self.shared and self.shared.refuses(root=root))

    def _verdict(self, root: bool, hold_nano_usd: int) -> Verdict:
        if self._shut:
            return "refuse"
        if self._limits.observe:
            return "go"
        return holds.admit(
            spent_nano_usd=self.spent_nano_usd,
            held_nano_usd=[hold.nano_usd or 0 for hold in self.holds.values()],
            hold_nano_usd=hold_nano_usd,
            limit_nano_usd=self._limits.limit_nano_usd(root=root),
        )

    def review(self) -> None:
        waiting, self._waiting = self._waiting, []
        usual_nano_usd = holds.next_hold_nano_usd(self._recent_nano_usd) if waiting else 0
        for hold in waiting:
            if hold.verdict.cancelled():
                continue
            nano_usd = hold.nano_usd or usual_nano_usd
            verdict = self._verdict(hold.root, nano_usd)
            if verdict == "go" and self.shared and hold.caller not in self.holds:
                held_nano_usd = sum(each.nano_usd or 0 for each in self.holds.values())
                verdict = self.shared.verdict(hold, nano_usd, self.spent_nano_usd + held_nano_usd + nano_usd)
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
