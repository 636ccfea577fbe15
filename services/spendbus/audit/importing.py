"""Putting other tools' logs, or an export, on the bus. Imported runs raise no notice and count against no budget."""

import asyncio
import codecs
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from spendbus.audit import export_file, imported
from spendbus.audit.logs import read_logs
from spendbus.audit.selected import selected_runs
from spendbus.audit.spend import Selection, spend_of
from spendbus.bus import lag, streams
from spendbus.bus.connection import Bus, Write
from spendbus.errors import BusError
from spendbus.prices import Prices
from spendbus.runner.endings import RUNNER_LOST
from spendbus_events import codec, subjects
from spendbus_events.envelope import MAX_NAME_LENGTH, Envelope
from spendbus_events.limits import Limits
from spendbus_events.runs import End, Numbered, RunLost, RunStarted, Start
from spendbus_events.snapshots import Snapshot, SnapshotTaken

_BATCH = 500
_STALLED_S = 30
_LOCATED = 1000


class Imported(Struct):
    runs: int = 0
    events: int = 0
    already_there: int = 0
    """Sessions and runs that the bus had counted in full."""
    unreadable_lines: int = 0
    unreadable: list[str] = []


def is_export(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            first = next((line for line in file if line.removeprefix(codecs.BOM_UTF8).strip()), b"")
        return type(codec.decode(first.removeprefix(codecs.BOM_UTF8))) is not Envelope
    except (OSError, codec.Undecodable):
        return False


class Importer:
    def __init__(self, bus: Bus) -> None:
        self.result = Imported()
        self._bus = bus
        self._runs: dict[str, Snapshot] = {}
        self._by_session: dict[str, dict[str, Snapshot]] = defaultdict(dict)

    async def look(self) -> Self:
        """Learn what the bus has counted. Do so before each import."""
        await self.folded()
        async for runs in selected_runs(self._bus, Selection()):
            for run in runs:
                self._runs[run.run_id] = run
                for session_id in imported.sessions_of(run):
                    self._by_session[session_id][run.run_id] = run
        return self

    async def logs(self, paths: Sequence[Path], prices: Prices, labels: Mapping[str, str]) -> None:
        logs = await asyncio.to_thread(read_logs, paths, prices)  # The connection must go on answering pings.
        self._unreadable(logs.unreadable_lines, logs.unreadable)
        events: list[Numbered] = []
        for session in logs.sessions:
            session_id = session.id[:MAX_NAME_LENGTH]
            run_id, counting = imported.run_id_of(session_id), list(self._by_session[session_id].values())
            metering = any(run.state == "running" and run.run_id != run_id for run in counting)
            spends = [] if metering else imported.uncounted(session.spends, counting)
            before = self._runs.get(run_id)
            if not spends and not (before and not before.end):
                self.result.already_there += bool(counting)
                continue
            start = Start(
                limits=Limits(observe=True),
                runtime=session.runtime,
                session_id=session_id,
                labels=dict(labels),
                origin="imported",
                billing="subscription" if any(spend.subscription for spend in spends) else None,
            )
            end = End(state="failed", reason="agent_error") if session.failed else End(state="completed")
            events += imported.events_for(
                run_id, start, spends, (session.started_at_s, session.ended_at_s), end, before
            )
            self.result.runs += 1
        await self._publish(events)

    async def export(self, path: Path) -> None:
        """Its runs come in as history. Their decisions and the budgets stay in the file, where `replay` checks them."""
        taken: set[str] = set()
        passed_over: set[str] = set()
        seen: set[str] = set()
        shifted: set[str] = set()
        summed_up: set[str] = set()
        for batch in export_file.in_file(path):
            self._unreadable(len(batch.unreadable), [f"{path}: {each}" for each in batch.unreadable])
            events: list[Envelope] = []
            for event in _unfolded(batch.events, summed_up):
                run_id = event.subject
                if not isinstance(event, (Numbered, RunLost)) or not subjects.is_run_id(run_id):
                    continue
                if run_id in passed_over or self._counted_otherwise(event):
                    passed_over.add(run_id)
                    continue
                before = self._runs.get(run_id)
                seen.add(run_id)
                for each in _as_history(event, shifted):
                    if not before or _is_new(each, before):
                        events.append(each)
                        taken.add(run_id)
            await self._publish(events)
        self.result.runs += len(taken)
        self.result.already_there += len(passed_over | seen) - len(taken)

    async def folded(self) -> None:
        """Wait for the ledger, for as long as it makes headway."""
        end = await streams.end_of(self._bus, streams.EVENTS)
        loop, least, headway_s = asyncio.get_running_loop(), float("inf"), 0.0
        while not await lag.is_past(self._bus, "ledger", end):
            if (behind := await lag.of(self._bus, "ledger")) < least:
                least, headway_s = behind, loop.time()
            elif loop.time() - headway_s > _STALLED_S:
                raise BusError("the ledger is not folding events; see `spendbus status`")
            await asyncio.sleep(0.02)

    def _counted_otherwise(self, event: Envelope) -> bool:
        """The run was metered on this bus, or its session has been imported from its log."""
        if before := self._runs.get(event.subject):
            return not before.start or before.start.origin != "imported"
        session_id = event.data.session_id if isinstance(event, RunStarted) else None
        return session_id is not None and imported.run_id_of(session_id) in self._runs

    def _unreadable(self, count: int, places: Sequence[str]) -> None:
        self.result.unreadable_lines += count
        self.result.unreadable += places[: _LOCATED - len(self.result.unreadable)]

    async def _publish(self, events: Iterable[Envelope]) -> None:
        writes = map(_write_of, events)
        while batch := list(islice(writes, _BATCH)):
            await self._bus.append(batch)
            self.result.events += len(batch)


def _unfolded(events: list[Envelope], summed_up: set[str]) -> Iterator[Envelope]:
    """A run that is past its bus's retention comes as a snapshot, which stands for all of it."""
    for event in events:
        if isinstance(event, SnapshotTaken) and (run := event.data).start:
            summed_up.add(run.run_id)
            life_s, end = (run.started_at.timestamp(), run.updated_at.timestamp()), run.end or RUNNER_LOST
            yield from imported.events_for(run.run_id, run.start, list(spend_of(run)), life_s, end, None)
        elif event.subject not in summed_up:
            yield event


def _is_new(event: Numbered | RunLost, run: Snapshot) -> bool:
    if isinstance(event, Numbered):
        return event.seq > run.last_seq
    return run.lost_after_seq is None or event.data.after_seq > run.lost_after_seq


def _as_history(event: Numbered | RunLost, shifted: set[str]) -> list[Numbered | RunLost]:
    """Only a start can mark a run as imported, so a run without one gets one, and its numbers move up."""
    if isinstance(event, RunStarted):
        return [replace(event, data=replace(event.data, origin="imported"))]
    run_id, first = event.subject, []
    if isinstance(event, Numbered) and event.seq == 1:
        shifted.add(run_id)
        start = Start(limits=Limits(), origin="imported")
        first = [
            RunStarted(id=f"{run_id}:0", source=imported.SOURCE, subject=run_id, time=event.time, seq=1, data=start)
        ]
    if run_id not in shifted:
        return [event]
    if isinstance(event, Numbered):
        return [*first, replace(event, seq=event.seq + 1)]
    return [replace(event, data=replace(event.data, after_seq=event.data.after_seq + 1))]


def _write_of(event: Envelope) -> Write:
    """With its digest as its id, two imports at once store it once."""
    data = codec.encode(event)
    return Write(subjects.of(event), data, message_id=hashlib.sha256(data).hexdigest()[:32])
