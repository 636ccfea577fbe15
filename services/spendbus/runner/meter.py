"""The meter: all of a run's budget logic, for any runtime.

An adapter only reports usage (`record`), asks before each model call (`admit`), passes on the notices that it gets
back, and stops the agent once `over` is set.
"""

import asyncio
import hashlib
import inspect
import secrets
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import asdict, replace

from spendbus import watchdog
from spendbus.errors import BudgetExceeded, RunStopped
from spendbus.ledger.fold import blank, evolve
from spendbus.log import logger
from spendbus.outcome import Outcome, outcome_of
from spendbus.policy.ladder import decide, notice_text
from spendbus.prices import Cost
from spendbus.runner import endings, saving
from spendbus.runner.clock import Clock
from spendbus.runner.gate import Gate
from spendbus.runner.lease import Lease
from spendbus.runner.link import Link
from spendbus.runner.notices import ROOT, Notices, text_for
from spendbus.runner.outbox import SOURCE
from spendbus.settings import BUS_VARIABLES, WEB_SECRETS, RunSettings, checked_labels
from spendbus.tasks import until_first_ends
from spendbus_events import runs
from spendbus_events.budgets import THREAD
from spendbus_events.decisions import AbortIssued, Decision, Notice
from spendbus_events.envelope import MAX_NAME_LENGTH
from spendbus_events.runs import End
from spendbus_events.snapshots import Snapshot
from spendbus_events.usage import Tokens, Usage

_UNPRICED_KEY = "unpriced:"
_CALLBACKS_S = 5.0


class Meter:
    def __init__(self, settings: RunSettings) -> None:
        self.run_id = secrets.token_hex(8)
        self.settings = settings
        self.gate = Gate(settings.limits)
        self.notices = Notices()
        self.clock = Clock(settings.timeout_s, lambda: self.cut(endings.timed_out(settings.timeout_s)))
        self.snapshot: Snapshot | None = None
        self.handover = ""
        """What a resumed run adds to its first prompt."""
        self.resumed_state: str | None = None
        self.ending: End | None = None
        """Why no further call may start."""
        self.over = asyncio.Event()
        """The ending has taken effect: the adapter must stop the agent, once `drained` returns."""
        self.cutting = asyncio.Event()
        self._link = Link(settings.site, self.run_id, self)
        self._lease = self.gate.shared = Lease(self._link, self.gate, self.obey, self.stop)
        self._leasing: asyncio.Task[None] | None = None
        self._refusal: End | None = None
        self._labels = settings.labels
        self._thread_cap_nano_usd = settings.thread_cap_nano_usd
        self._saved_state: str | None = None
        self._obeyed: set[str] = set()
        self._last_key: str | None = None
        self._callbacks: set[asyncio.Future[Any]] = set()

    @property
    def outcome(self) -> Outcome | None:
        return self._outcome_of(self.snapshot) if self.snapshot else None

    def _outcome_of(self, snapshot: Snapshot) -> Outcome:
        outcome = outcome_of(snapshot, self._saved_state)
        if snapshot.end and isinstance(self.ending, endings.Quoting):
            return replace(outcome, error=f"{outcome.error}: {self.ending.quote}")
        return outcome

    @property
    def agent_environment(self) -> dict[str, str]:
        """To lay over the runtime's: it hides the bus, and marks the agent's processes."""
        hidden = dict.fromkeys(BUS_VARIABLES + WEB_SECRETS, "")
        # Or a run that the agent starts would get a bus of its own, outside the shared budgets.
        no_embedded = {"SPENDBUS_NO_EMBEDDED": "1"} if self.settings.site.nats_url else {}
        return {**hidden, **no_embedded, watchdog.MARK: self.run_id}

    def error(self) -> RunStopped:
        """What to raise to a caller whose call or run was stopped."""
        assert self.snapshot
        ended = replace(
            self.snapshot, end=self.snapshot.end or self.ending or self._lease.refusal or endings.OVER_BUDGET
        )
        outcome = self._outcome_of(ended)
        return BudgetExceeded(outcome) if outcome.budget_exceeded else RunStopped(outcome)

    async def open(self) -> None:
        """Reach the bus. After this, whatever happens, call `end`."""
        await self._link.open()
        if self.settings.resume:
            earlier = await self._link.resumable(self.settings.resume)
            self.resumed_state = earlier.state
            self.handover = saving.handover(earlier.state or "")
            self._labels = checked_labels(earlier.labels | self._labels)
            if self._labels.get(THREAD) == earlier.labels.get(THREAD):
                self._thread_cap_nano_usd = self._thread_cap_nano_usd or earlier.thread_cap_nano_usd
        self._refusal = await self._lease.admit(self._labels, self._thread_cap_nano_usd)
        if self._refusal and self._refusal.reason == "wrong_clock":  # Its cap might pass for the latest for hours.
            self._thread_cap_nano_usd = None

    async def begin(self, runtime: str, *, built_in_tool: str = saving.TOOL, **known: Any) -> None:
        """`known` is what the runtime can say of itself: fields of Start. Raises BudgetExceeded for a refused run."""
        settings = self.settings
        start = runs.Start(
            limits=settings.limits,
            runtime=runtime,
            labels=self._labels,
            origin=settings.origin,
            resumes=settings.resume,
            thread_cap_nano_usd=self._thread_cap_nano_usd,
            timeout_ms=round(settings.timeout_s * 1000),
            state_tool=settings.state_tool or built_in_tool,
            **known,
        )
        started = runs.RunStarted(**self._envelope("1"), seq=1, data=start)
        await self._link.begin(started)
        self.snapshot = blank(started)
        evolve(self.snapshot, started)
        if self._refusal:
            self.cut(self._refusal)
            raise self.error()
        self._leasing = asyncio.create_task(self._lease.keep())

    async def admit(
        self,
        agent: str = ROOT,
        *,
        caller: str | None = None,
        hold_nano_usd: int | None = None,
        with_notices: bool = True,
    ) -> list[str] | None:
        """Wait for room for a call. Gives the notices for its request, or None if it must not be made."""
        self.notices.meet(agent)
        if not await self.gate.enter(caller or agent, root=agent == ROOT, hold_nano_usd=hold_nano_usd):
            if agent == ROOT:
                self.enforce()
            return None
        due = self.notices.take(agent) if with_notices else []
        for notice in due:
            budget = notice.budget.scope.name if notice.budget else None
            self._emit(
                runs.NoticeDelivered, runs.Delivery(level=notice.level, agent=agent[:MAX_NAME_LENGTH], budget=budget)
            )
        return [text_for(agent, notice) for notice in due]

    def record(
        self, model: str, tokens: Tokens, cost: Cost, *, agent: str | None = None, provider: str | None = None
    ) -> None:
        """Add what was used since the last time."""
        assert self.snapshot
        model = model[: MAX_NAME_LENGTH - len(_UNPRICED_KEY)]
        # Unpriced usage takes a key of its own, or it would erase the model's priced spend.
        key = self._last_key = _UNPRICED_KEY + model if cost.nano_usd is None else model
        before = entry.usage if (entry := self.snapshot.entries.get(key)) else Usage()
        usage = Usage(
            returned_model=model,
            model_key=key,
            provider=provider,
            agent=agent and agent[:MAX_NAME_LENGTH],
            tokens=before.tokens + tokens,
            cost_nano_usd=None if cost.nano_usd is None else (before.cost_nano_usd or 0) + cost.nano_usd,
            cost_source="estimated" if before.cost_source == "estimated" else cost.source,
            incomplete=before.incomplete,
        )
        self._emit(runs.UsageReported, usage)
        for decision in decide(self.snapshot):
            self.obey(decision)
        if cost.nano_usd is not None:
            self.gate.count(cost.nano_usd)
        elif not entry:
            self._lease.recall()  # A shared budget may forbid unpriced usage.

    def mark_incomplete(self) -> None:
        """A call was cut off, so the bill may hold more than was recorded."""
        assert self.snapshot
        entry = self.snapshot.entries.get(self._last_key or "")
        if not (entry and entry.usage.incomplete):
            self._emit(runs.UsageReported, replace(entry.usage if entry else Usage(), incomplete=True))

    def note_session(self, session_id: str) -> None:
        if self.snapshot and self.snapshot.start:
            sessions = self.snapshot.sessions or [self.snapshot.start.session_id or ""]
            if session_id != sessions[-1]:
                self._emit(runs.SessionOpened, runs.Session(session_id))

    def save_state(self, text: str) -> None:
        data = text.encode(errors="replace")
        if len(data) > runs.MAX_STATE_BYTES:
            raise ValueError(f"the state is {len(data):,} bytes; save at most {runs.MAX_STATE_BYTES:,}")
        if self.snapshot and not self.snapshot.end:
            self._saved_state = data.decode()
            envelope = self._envelope(f"state:{self.snapshot.last_seq + 1}")
            self._link.add(runs.StateText(**envelope, data=runs.State(self._saved_state)))
            self._emit(runs.StateSaved, runs.Saved(hashlib.sha256(data).hexdigest()))

    def shut(self, ending: End) -> None:
        """Let no further call start. An agent that finishes with the calls it has in flight is still completed."""
        self.ending = self.ending or ending
        self.gate.shut()

    def stop(self, ending: End) -> None:
        """End the run once its calls in flight have finished."""
        self.shut(ending)
        self.over.set()

    def enforce(self) -> None:
        """The root agent has run into a limit, so the run is over."""
        self.stop(self._lease.refusal or endings.OVER_BUDGET)

    def cut(self, ending: End) -> None:
        """End the run now, calls in flight included."""
        self.stop(ending)
        self.cutting.set()

    def finish(self, ending: End) -> None:
        """The agent has come to its own end, which outranks a limit that it never ran into."""
        if not self.over.is_set():
            self.ending = ending
        self.cut(ending)

    async def drained(self) -> None:
        """Returns when the run is over, and the calls that may finish have."""
        await self.over.wait()
        await until_first_ends(self.gate.empty.wait(), self.cutting.wait())

    async def end(self) -> None:
        """Write the ending, once, and flush."""
        self.clock.pause()
        if self._leasing:
            self._leasing.cancel()
        self.cut(endings.BY_CALLER)
        if self.snapshot and self.ending and not self.snapshot.end:
            if self.gate.holds:
                self.mark_incomplete()
            for entry in list(self.snapshot.entries.values()):
                self._emit(runs.UsageReported, replace(entry.usage, final=True))
            self._emit(runs.RunEnded, endings.for_the_bus(self.ending, self.snapshot.total_nano_usd))
            _log_completion(self._outcome_of(self.snapshot))
        await self._link.close()
        if self._callbacks:
            await asyncio.wait(self._callbacks, timeout=_CALLBACKS_S)

    def _envelope(self, name: str) -> dict[str, Any]:
        return {"id": f"{self.run_id}:{name}", "source": SOURCE, "subject": self.run_id, "time": datetime.now(UTC)}

    def _emit(self, kind: type[Any], data: object) -> None:
        if self.snapshot and not self.snapshot.end:
            seq = self.snapshot.last_seq + 1
            event = kind(**self._envelope(str(seq)), seq=seq, data=data)
            evolve(self.snapshot, event)
            self._link.add(event)

    def obey(self, decision: Decision) -> None:
        """From the bus or from our own ladder, whichever is first."""
        if decision.id in self._obeyed:
            return
        self._obeyed.add(decision.id)
        if not isinstance(decision, AbortIssued):
            self._announce(decision.data)
        elif decision.data.reason == "operator":
            self.cut(endings.aborted(decision.data))
        elif not decision.data.observe:
            self.shut(endings.aborted(decision.data))

    def on_nudge(self, budgets_revision: int | None = None) -> None:
        self._lease.recall(budgets_revision)

    def on_acknowledged(self) -> None:
        self.gate.review()

    def _announce(self, notice: Notice) -> None:
        if notice.budget and notice.percent and self.snapshot and (start := self.snapshot.start):
            notice = replace(notice, text=notice_text(notice.level, notice.percent, start.state_tool))
        if notice.level == "inactive":
            logger().warning("COST BUDGET INACTIVE", run_id=self.run_id, model=notice.model)
        elif not notice.observe:
            self.notices.add(notice)
        if self.settings.on_notice:
            self._callbacks.add(callback := asyncio.ensure_future(self._call_back(notice)))
            callback.add_done_callback(self._callbacks.discard)

    async def _call_back(self, notice: Notice) -> None:
        assert self.settings.on_notice
        try:
            if inspect.isawaitable(result := self.settings.on_notice(notice)):
                await result
        except Exception:  # noqa: BLE001 - The user's callback must not lift the limit.
            logger().exception("on_notice_failed", run_id=self.run_id)


def _log_completion(outcome: Outcome) -> None:
    names = ("run_id", "state", "reason", "error", "budget_exceeded", "cost_usd", "budget_usd", "incomplete")
    fields = {name: getattr(outcome, name) for name in (*names, "unpriced_models", "runtime", "labels")}
    fields |= {f"{kind}_tokens": count for kind, count in asdict(outcome.tokens).items()}
    log = logger().info if outcome.state == "completed" else logger().warning
    log("run_completed", **fields, duration_ms=round(outcome.duration_s * 1000))
