"""Pools on the bus, changed by compare-and-set.

An organisation's pool is a hot key, so all the changes that queue up during one write share the next.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar

import msgspec
from cachetools import LRUCache

from spendbus.bus import pull, streams
from spendbus.bus.connection import Bus, Write
from spendbus.policy import leases
from spendbus.policy.catalogue import Terms
from spendbus.policy.ladder import SOURCE
from spendbus.policy.pool import adopt, judge
from spendbus_events import codec, subjects
from spendbus_events.budgets import Pool, PoolTaken, Share
from spendbus_events.decisions import Scope
from spendbus_events.envelope import sequence_of

T = TypeVar("T")

_CACHED_POOLS = 16_384
_MOST_DONE_SHARES = 64
_RECEIPTS_AT_ONCE = 256
_decode_pool = msgspec.json.Decoder(PoolTaken).decode
_decode_receipt = msgspec.json.Decoder(Share).decode


class _Stored(NamedTuple):
    position: int
    pool: Pool


class _Edit(NamedTuple):
    terms: Terms
    run_ids: Sequence[str]
    apply: Callable[[Pool], Any]
    result: asyncio.Future[Any]


def pool_in(data: bytes) -> Pool:
    return _decode_pool(data).data


def pool_write(pool: Pool, after: int) -> Write:
    scope = pool.scope
    event = PoolTaken(
        id=f"{scope.name}:{subjects.scope_key(scope)}:snapshot:{after}",
        source=SOURCE,
        subject=scope.name,
        time=datetime.now(UTC),
        data=pool,
        sequence=sequence_of(after),
    )
    return Write(subjects.pool(scope), codec.encode(event), after)


async def send_decisions(bus: Bus, pool: Pool) -> None:
    await bus.append([Write(subjects.of(each), codec.encode(each), after=0) for each in pool.unsent])
    pool.unsent = []


async def read(bus: Bus, scopes: Sequence[Scope]) -> list[Pool]:
    stored = await bus.last(streams.POOLS, [subjects.pool(scope) for scope in scopes])
    return [pool_in(each.data) if each else Pool(scope, 0) for each, scope in zip(stored, scopes, strict=True)]


async def read_copies(bus: Bus, scope: Scope) -> list[Pool]:
    """Every copy that has been used in the scope's window."""
    newest: dict[str, bytes] = {}
    async for batch in pull.read(bus, streams.POOLS, subjects.pools(scope)):
        newest |= {delivery.subject: delivery.data for delivery in batch}
    return [pool_in(data) for data in newest.values()]


class PoolStore:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        # It only saves a read. If another replica has moved on, the write fails and the pool is read again.
        self._cache: LRUCache[Scope, _Stored] = LRUCache(_CACHED_POOLS)
        self._queued: dict[Scope, list[_Edit]] = {}
        self._writers: set[asyncio.Task[None]] = set()

    def edit(self, terms: Terms, run_ids: Sequence[str], apply: Callable[[Pool], T]) -> asyncio.Future[T]:
        """What `apply` returned, once that is stored. It may run again, and adds only these runs' shares."""
        edit = _Edit(terms, run_ids, apply, asyncio.get_running_loop().create_future())
        if terms.scope not in self._queued:
            self._writers.add(writer := asyncio.create_task(self._write_all(terms.scope)))
            writer.add_done_callback(self._writers.discard)
        self._queued.setdefault(terms.scope, []).append(edit)
        return edit.result

    async def _write_all(self, scope: Scope) -> None:
        while edits := self._queued[scope]:
            self._queued[scope] = []
            try:
                while (results := await self._write(scope, edits)) is None:
                    pass
            except Exception as error:  # noqa: BLE001 - It is raised to each caller.
                for edit in edits:
                    if not edit.result.done():
                        edit.result.set_exception(error)
                        edit.result.exception()
            else:
                for edit, result in zip(edits, results, strict=True):
                    if not edit.result.done():
                        edit.result.set_result(result)
        del self._queued[scope]

    async def _write(self, scope: Scope, edits: list[_Edit]) -> list[Any] | None:
        """None if another replica wrote first."""
        position, pool = self._cache.pop(scope) if scope in self._cache else await self._load(scope)
        await send_decisions(self._bus, pool)  # What a replica decided, and died before sending.
        await self._file_receipts(pool)
        await self._recall_receipts(pool, {run_id for edit in edits for run_id in edit.run_ids})
        now_s, results = time.time(), []
        for edit in edits:
            adopt(pool, edit.terms, now_s)
            results.append(edit.apply(pool))
        if any(edit.terms.open for edit in edits):
            judge(pool, now_s)
        [written] = await self._bus.append([pool_write(pool, position)])
        if written is None:
            return None
        for run_id in leases.to_nudge(pool, now_s):
            await self._bus.send(f"{subjects.NUDGE}.run.{run_id}")
        await send_decisions(self._bus, pool)
        self._cache[scope] = _Stored(written, pool)
        return results

    async def _load(self, scope: Scope) -> _Stored:
        [stored] = await self._bus.last(streams.POOLS, [subjects.pool(scope)])
        return _Stored(stored.position, pool_in(stored.data)) if stored else _Stored(0, Pool(scope, 0))

    async def _recall_receipts(self, pool: Pool, run_ids: set[str]) -> None:
        """A run that comes back, as a redelivery or a late event, goes on from what it was counted at."""
        filed_nano_usd = pool.spent_nano_usd - pool.opening_nano_usd
        if (absent := list(run_ids - pool.shares.keys())) and filed_nano_usd:
            stored = await self._bus.last(streams.RECEIPTS, [subjects.receipt(pool.scope, run_id) for run_id in absent])
            pool.shares |= {
                run_id: _decode_receipt(each.data) for run_id, each in zip(absent, stored, strict=True) if each
            }

    async def _file_receipts(self, pool: Pool) -> None:
        """A share leaves the pool only when its receipt is stored."""
        now_s = time.time()
        done = [
            (run_id, share)
            for run_id, share in pool.shares.items()
            if share.done and not (share.lease and share.lease.expires_at_s > now_s)
        ]
        if len(done) > _MOST_DONE_SHARES:
            for at in range(0, len(done), _RECEIPTS_AT_ONCE):
                await self._file(pool, done[at : at + _RECEIPTS_AT_ONCE])

    async def _file(self, pool: Pool, done: list[tuple[str, Share]]) -> None:
        stored = await self._bus.last(streams.RECEIPTS, [subjects.receipt(pool.scope, run_id) for run_id, _ in done])
        writes = {}
        for (run_id, share), each in zip(done, stored, strict=True):
            receipt = Share(share.spent_nano_usd, share.seq, share.position, done=True, request=share.request)
            data = msgspec.json.encode(receipt)
            if each and each.data == data:
                del pool.shares[run_id]
            elif not each or _decode_receipt(each.data).position <= share.position:
                writes[run_id] = Write(subjects.receipt(pool.scope, run_id), data, each.position if each else 0)
        for run_id, written in zip(writes, await self._bus.append(list(writes.values())), strict=True):
            if written:
                del pool.shares[run_id]
