"""Telling when a call's cost has become visible while its tools still run.

No hook fires then, and a parent that kept its hold would deadlock its foreground subagents. Each assistant message
announces its call's input tokens, so once the totals hold all that were announced, those calls are booked.
"""

import time
from typing import Any

from spendbus.runner.gate import Hold

# A stream that failed was announced but is never booked. The wait for it ends here.
_LONGEST_WAIT_S = 60
_INPUT_FIELDS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class Calls:
    def __init__(self) -> None:
        self.booked_tokens = 0
        self._announced_tokens = 0
        self._last_message: dict[str, str] = {}
        self._last_tool_use: dict[str, str] = {}
        self._finished_tool_uses: dict[str, set[str]] = {}
        self._running_tools: dict[Hold, float] = {}
        self._answered: set[str] = set()

    @property
    def unbooked(self) -> bool:
        return bool(self._running_tools) or self.booked_tokens < self._announced_tokens

    def announce(self, agent: str, message: dict[str, Any], hold: Hold | None) -> None:
        if message.get("id") != self._last_message.get(agent):
            self._last_message[agent] = message.get("id", "")
            self._announced_tokens += sum((message.get("usage") or {}).get(name) or 0 for name in _INPUT_FIELDS)
        tool_uses = [block["id"] for block in message["content"] if block["type"] == "tool_use"]
        if tool_uses:
            self._last_tool_use[agent] = tool_uses[-1]
            # A message can trail the hook that follows it, and then the hold is already the next call's.
            if hold and tool_uses[-1] not in self._finished_tool_uses.get(agent, ()):
                self._running_tools[hold] = time.monotonic()
        else:
            self._answered.add(agent)

    def at_gate(self, agent: str, tool_uses: set[str], hold: Hold | None, *, alone: bool) -> None:
        """The agent's last call is booked. If no other is in flight, the counts are squared: side calls skew them."""
        self._finished_tool_uses[agent] = tool_uses
        self._answered.discard(agent)
        if hold:
            self._running_tools.pop(hold, None)
        if alone and (not tool_uses or self._last_tool_use.get(agent) in tool_uses):
            self._announced_tokens = self.booked_tokens

    def answered(self, agent: str) -> bool:
        """Whether the call that the gate last let through has been made."""
        return agent in self._answered

    def take_booked(self, announced_before_s: float) -> list[Hold]:
        """The holds that can end, going by a reading that was asked for after this time."""
        if self.booked_tokens < self._announced_tokens:
            announced_before_s -= _LONGEST_WAIT_S
        booked = [hold for hold, at_s in self._running_tools.items() if at_s <= announced_before_s]
        for hold in booked:
            del self._running_tools[hold]
        return booked
