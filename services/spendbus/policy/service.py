"""The policy service: it writes the decisions that snapshots call for, each once, and answers runners."""

from typing import Any

import msgspec
from cachetools import LRUCache

from spendbus.bus import answers, pull, streams
from spendbus.bus.connection import Bus, Write
from spendbus.errors import UnknownRun
from spendbus.ledger import store
from spendbus.policy.changes import follow_changes, nudge_on_changes
from spendbus.policy.counting import Counting
from spendbus.policy.ladder import decide
from spendbus.policy.lessor import Lessor
from spendbus.policy.queries import answer_queries
from spendbus.policy.shared import Shared
from spendbus.policy.standing import thread_pool
from spendbus.policy.watch import Watch, watch_write
from spendbus.tasks import Loop
from spendbus_events import codec, subjects
from spendbus_events.asks import Pending, Resumable
from spendbus_events.budgets import THREAD

_REMEMBERED = 8192


async def start(bus: Bus) -> list[Loop]:
    shared = Shared(bus)
    await shared.log.refresh()

    async def pending(run_id: str, _: bytes) -> bytes:
        [snapshot] = await store.snapshots(bus, [run_id])
        return msgspec.json.encode(Pending(decide(snapshot) if snapshot else [], shared.log.catalogue.revision))

    async def resume(run_id: str, _: bytes) -> bytes:
        try:  # From the events, since the run may have ended too lately for its snapshot.
            start = (await store.refolded(bus, run_id)).start
        except UnknownRun:
            return msgspec.json.encode(Resumable(known=False))
        [state] = await store.saved_states(bus, [run_id])
        labels, cap_nano_usd = (start.labels, start.thread_cap_nano_usd) if start else ({}, None)
        if cap_nano_usd and THREAD in labels:  # A later run may have changed it.
            pool = await thread_pool(bus, labels[THREAD])
            cap_nano_usd = pool.limits.budget_nano_usd if pool.limits else cap_nano_usd
        return msgspec.json.encode(Resumable(True, state, labels, cap_nano_usd))

    await answers.answer(bus, "pending", pending)
    await answers.answer(bus, "resume", resume)
    await answers.answer(bus, "lease", Lessor(shared).answer)
    await answer_queries(bus, shared.log)
    watch = await Watch.start(bus)
    counting = Counting(shared)
    deciders = [_decide(bus, counting, stream, name) for stream, name, _ in streams.consumers("policy")]
    return [watch.run(), counting.run(), nudge_on_changes(bus), follow_changes(shared), *deciders]


async def _decide(bus: Bus, counting: Counting, stream: str, consumer: str) -> None:
    # It only saves writes: each goes to a subject of its own, which takes one message.
    written: LRUCache[Any, bool] = LRUCache(_REMEMBERED)
    async for batch in pull.consume(bus, stream, consumer):
        writes: dict[Any, Write] = {}
        snapshots = await store.snapshots_in(bus, {each.subject: each.data for each in batch}.items())
        for snapshot in snapshots:
            for decision in decide(snapshot):
                if not written.get(decision.id):
                    writes[decision.id] = Write(subjects.of(decision), codec.encode(decision), after=0)
            spell = (snapshot.run_id, snapshot.lost_after_seq)
            if snapshot.state == "running" and not written.get(spell):
                writes[spell] = watch_write(snapshot.run_id)
        await bus.append(list(writes.values()))
        written.update(dict.fromkeys(writes, True))
        counting.add(snapshots, batch)
