"""Governs one CLI process: it reads the usage, gates each call through hooks, and stops the agent."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from spendbus import watchdog
from spendbus.errors import RuntimeUnfit
from spendbus.runner import endings
from spendbus.runner.claude import usage
from spendbus.runner.claude.calls import Calls
from spendbus.runner.claude.private import Cli, Frame
from spendbus.runner.gate import Hold
from spendbus.runner.meter import Meter
from spendbus.runner.notices import ROOT
from spendbus_events.runs import End

_ANSWER_S = 30.0
_STOPPING_S = 2.0
_FIRST_POLL_S = 0.025
_LONGEST_POLL_S = 0.5


class Adapter:
    cli: Cli

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.calls = Calls()
        self.tasks: set[str] = set()
        """The CLI's running tasks: subagents and background commands."""
        self.idle = asyncio.Event()
        self.idle.set()
        self._totals: usage.Totals = {}
        self.gated = False
        """Whether any call has been asked for."""
        self.root_call_unseen = False
        """The root was let through, and no message of that call has come."""
        self.empty_turns = 0
        self.last_word_unchecked = False
        """The root was refused after giving structured output, which may have been its last word anyway."""
        self._baseline_usd = 0.0
        self._ended: set[Hold | None] = set()
        self._reading = asyncio.Lock()
        self._announced = asyncio.Event()
        self._chores: set[asyncio.Task[None]] = set()
        self._watchdog: watchdog.Watchdog | None = None

    async def attach(self) -> Frame:
        """Take the baseline, since a resumed session starts from its earlier total."""
        self._watchdog = watchdog.Watchdog(self.cli.process, self.meter.run_id)
        try:
            answer = await self.cli.request("get_usage", _ANSWER_S, skip_behaviors=True)
            self._totals = usage.totals_in(answer)
            self._baseline_usd = _cli_cost_usd(self._totals)
        except Exception as error:
            advice = "use the CLI that comes with claude-agent-sdk"
            raise RuntimeUnfit(f"this Claude CLI cannot report live usage ({error}); {advice}") from error
        self.spawn(self._poll())
        return answer

    async def settle(self, agent: str, hold: Hold | None, tool_uses: set[str] | None = None) -> None:
        """The agent's call is over: count it, and only then end its hold."""
        if await self.read(agent):
            alone = self.meter.gate.holds.keys() <= {agent}
            self.calls.at_gate(agent, tool_uses or set(), hold, alone=alone)
            self.meter.gate.leave(hold)
            self._ended.discard(hold)

    def release(self, agent: str, *, cut: bool) -> None:
        """The agent has ended with no hook to say so."""
        if hold := self.meter.gate.holds.get(agent):
            if cut:
                self.meter.mark_incomplete()
            self._ended.add(hold)
            self.spawn(self.settle(agent, hold))

    async def admit(
        self, agent: str, tool_uses: set[str] | None = None, *, with_notices: bool = True
    ) -> list[str] | None:
        await self.settle(agent, self.meter.gate.holds.get(agent), tool_uses)
        self.gated = True
        notices = await self.meter.admit(agent, with_notices=with_notices)
        self.root_call_unseen |= agent == ROOT and notices is not None and with_notices
        return notices

    def withdraw_root_call(self) -> None:
        """The call that the root was let through for will not be made."""
        if self.root_call_unseen:
            self.root_call_unseen = False
            self.meter.notices.put_back()
            self.meter.gate.leave(self.meter.gate.holds.get(ROOT))

    async def read(self, agent: str | None = None) -> bool:
        """Record what the totals have risen by. An agent whose usage cannot be read is stopped."""
        async with self._reading:
            try:
                totals = usage.totals_in(await self.cli.request("get_usage", _ANSWER_S, skip_behaviors=True))
            except Exception as error:  # noqa: BLE001 - The SDK raises plain Exception.
                self.meter.cut(endings.failed("runtime_error", f"the Claude CLI stopped reporting usage: {error}"))
                return False
            before, self._totals = self._totals, totals
            for rise in usage.rises(before, totals, self.meter.settings.prices):
                self.calls.booked_tokens += rise.tokens.context
                self.meter.record(rise.model, rise.tokens, rise.cost, agent=agent, provider=rise.provider)
        return True

    @property
    def at_sdk_ceiling(self) -> bool:
        ceiling_usd = self.meter.settings.sdk_ceiling_usd
        return ceiling_usd is not None and _cli_cost_usd(self._totals) - self._baseline_usd >= ceiling_usd

    def announce(self, agent: str, message: Frame) -> None:
        self.calls.announce(agent, message, self.meter.gate.holds.get(agent))
        self.root_call_unseen &= agent != ROOT
        self._announced.set()

    async def halt(self, agent: str) -> None:
        """Stop an agent at a point where the CLI ignores a hook's refusal."""
        with suppress(Exception):
            if agent == ROOT:
                await self.cli.request("interrupt", _STOPPING_S)
            else:
                await self.cli.request("stop_task", _STOPPING_S, task_id=agent)

    async def check_ungated(self, agent: str) -> None:
        """The CLI is making a call that no hook announces, as after max_tokens. Past the limit it is cut."""
        await self.read(agent)
        if self.meter.gate.refuses(root=agent == ROOT):
            self.meter.mark_incomplete()
            if agent == ROOT:
                self.meter.enforce()
            await self.halt(agent)

    def spawn(self, chore: Coroutine[Any, Any, None]) -> None:
        self._chores.add(task := asyncio.create_task(chore))
        task.add_done_callback(self._chores.discard)

    def lose(self, ending: End) -> None:
        """The CLI has gone by itself."""
        self.meter.cut(ending)
        self.idle.set()

    async def stop(self) -> None:
        """Interrupt, read the last usage, and end the processes. The gate stays in place until they are gone."""
        if self.meter.snapshot and self.cli.process and self.cli.process.returncode is None:
            await self._quiet()
        if self._watchdog:
            await self._watchdog.end()  # On SIGTERM the CLI completes its transcript and runs the SessionEnd hooks.
        for chore in self._chores:
            chore.cancel()

    async def _quiet(self) -> None:
        if set(self.meter.gate.holds.values()) - self._ended:
            self.meter.mark_incomplete()
        if not self.idle.is_set():
            await asyncio.gather(*(self.halt(agent) for agent in [ROOT, *self.tasks]))
            with suppress(TimeoutError):
                async with asyncio.timeout(_STOPPING_S):
                    await self.idle.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOPPING_S):
                if await self.read():
                    for hold in self._ended:
                        self.meter.gate.leave(hold)
                    return
        self.meter.mark_incomplete()

    async def _poll(self) -> None:
        """Most calls are counted at their next gate. This counts those whose tools take longer."""
        while True:
            await self._announced.wait()
            delay_s = _FIRST_POLL_S
            while self._announced.is_set() or (self.calls.unbooked and self.meter.gate.holds):
                self._announced.clear()
                began_s = time.monotonic()
                await asyncio.sleep(delay_s)
                if self.calls.unbooked and await self.read():
                    for hold in self.calls.take_booked(began_s):
                        self.meter.gate.leave(hold)
                delay_s = _FIRST_POLL_S if self._announced.is_set() else min(2 * delay_s, _LONGEST_POLL_S)


def _cli_cost_usd(totals: usage.Totals) -> float:
    return sum(each.cost_usd for each in totals.values())
