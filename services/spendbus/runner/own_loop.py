"""`spendbus.meter`: a budget around any agent loop."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Unpack

import anyio

from spendbus.outcome import Outcome
from spendbus.prices import Cost
from spendbus.runner import endings
from spendbus.runner.gate import Hold
from spendbus.runner.meter import Meter
from spendbus.runner.notices import ROOT
from spendbus.runner.provider_usage import read_usage
from spendbus.settings import RunOptions, amount_nano_usd, checked_name, run_settings
from spendbus.tasks import despite_cancellation
from spendbus_events.usage import Tokens


class Call:
    """One model call that the budget has let through."""

    def __init__(self, meter: Meter, agent: str, notices: list[str], hold: Hold | None) -> None:
        self.notices = notices
        """Text to add to this call's prompt."""
        self.recorded = False
        self._meter = meter
        self._agent = agent
        self._hold = hold

    def record(
        self, *, model: str, usage: Any = None, provider: str | None = None, cost_usd: float | None = None
    ) -> None:
        """Count the call. `usage` is the provider's usage object, or a dict of it; `cost_usd` is its own charge."""
        model = checked_name("model", model)
        provider = provider and checked_name("provider", provider)
        tokens, terms = (Tokens(), None) if usage is None and cost_usd is not None else read_usage(usage)
        if cost_usd is None:
            cost = self._meter.settings.prices.cost(model, tokens, provider=provider, terms=terms)
        else:
            cost = Cost(amount_nano_usd("cost_usd", cost_usd) if cost_usd else 0, "provider")
        self._meter.record(model, tokens, cost, agent=self._agent, provider=provider)
        self._meter.gate.leave(self._hold)
        self.recorded = True


class Run:
    """A run in progress."""

    def __init__(self, meter: Meter) -> None:
        self.run_id = meter.run_id
        self.resumed_state = meter.resumed_state
        """What the run named by `resume=` saved."""
        self._meter = meter
        self._numbers = itertools.count()

    @property
    def outcome(self) -> Outcome:
        """Live while the run goes on, and final after its block."""
        outcome = self._meter.outcome
        assert outcome
        return outcome

    def save_state(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"the state must be text, such as from json.dumps, not {type(text).__name__}")
        self._meter.save_state(text)

    @asynccontextmanager
    async def call(self, *, max_cost_usd: float | None = None, subagent: str | None = None) -> AsyncIterator[Call]:
        """Wait for room for one model call, or raise BudgetExceeded. A subagent is refused from 100% of the budget."""
        meter, caller = self._meter, str(next(self._numbers))
        agent = checked_name("subagent", subagent) if subagent else ROOT
        hold_nano_usd = None if max_cost_usd is None else amount_nano_usd("max_cost_usd", max_cost_usd)
        notices = await meter.admit(agent, caller=caller, hold_nano_usd=hold_nano_usd)
        if notices is None:
            # Raised now, it would cancel the caller's other calls, and their cost would never be known.
            await meter.gate.empty.wait()
            raise meter.error()
        hold = meter.gate.holds.get(caller)
        call = Call(meter, agent, notices, hold)
        try:
            yield call
        finally:
            if not call.recorded:
                meter.mark_incomplete()
            meter.gate.leave(hold)


def meter(**options: Unpack[RunOptions]) -> AbstractAsyncContextManager[Run]:
    """One run. A timeout or an operator's abort cancels the block, and raises RunStopped."""
    return governing(Meter(run_settings(None, **options)))


@asynccontextmanager
async def governing(governed: Meter) -> AsyncIterator[Run]:
    body = anyio.CancelScope()
    cutter = asyncio.ensure_future(governed.cutting.wait())
    cutter.add_done_callback(lambda _: body.cancel())
    stopped = False
    try:
        await governed.open()
        await governed.begin("custom", built_in_tool="")
        governed.clock.run()
        with body:
            yield Run(governed)
        stopped = body.cancelled_caught
        governed.finish(endings.COMPLETED)
    except Exception as error:
        stopped = endings.is_stop_of(governed.run_id, error)
        if not stopped:
            governed.finish(endings.failed("error", f"the agent's loop raised {type(error).__name__}"))
            raise
        governed.enforce()
    finally:
        cutter.cancel()
        await despite_cancellation(governed.end)
    if stopped:
        raise governed.error()
