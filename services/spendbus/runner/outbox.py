"""The outbox: a run's events on the local disk, one JSON line each, until the bus has acknowledged them all.

Its runner holds a lock on the file. A file that nobody holds was left behind, and the next command delivers it.
"""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self

import psutil
from msgspec.structs import replace

from spendbus.bus.connection import NOT_PROVISIONED, Address, Bus, NoResponders, Write
from spendbus.errors import BusError, SettingsError
from spendbus.ledger.fold import fold
from spendbus.log import logger
from spendbus.runner.endings import RUNNER_LOST
from spendbus.settings import Site
from spendbus_events import codec, subjects
from spendbus_events.envelope import Envelope
from spendbus_events.runs import Numbered, RunEnded

SOURCE = "spendbus/runner"
BATCH = 256


def folder_of(site: Site) -> Path:
    """One folder for each bus, so that a run never lands on another's."""
    servers = ",".join(sorted(map(str.strip, str(Address(site.nats_url or "")).split(","))))
    name = hashlib.sha256(servers.encode()).hexdigest()[:16] if servers else "embedded"
    return site.home / "outbox" / name


class Outbox:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.unacknowledged: list[Write] = []
        self._file = file

    @classmethod
    def create(cls, site: Site, run_id: str) -> Self:
        path = folder_of(site) / f"{run_id}.jsonl"
        draft = path.with_suffix(".new")
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file = open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise SettingsError(f"SPENDBUS_HOME must be a folder that you can write to: {error}") from error
        fcntl.flock(file, fcntl.LOCK_EX)
        draft.rename(path)  # Only now may another command see it, or it would take it for one left behind.
        return cls(path, file)

    def add(self, event: Envelope) -> None:
        write = _write_of(event)
        self.unacknowledged.append(write)
        try:
            self._file.write(write.data + b"\n")
        except OSError as error:  # A full disk must not lift the limit; the event still goes out from memory.
            logger().warning("outbox_unwritable", path=str(self.path), error=str(error))

    def sync(self) -> None:
        with suppress(OSError, ValueError):
            os.fsync(self._file.fileno())

    async def deliver(self, bus: Bus, count: int) -> None:
        """The oldest `count` events."""
        while count > 0:
            batch = self.unacknowledged[: min(count, BATCH)]
            try:
                await bus.append(batch)
            except NoResponders as error:
                lacks = "no leader for its events, or no" if bus.clustered else "no"
                raise NoResponders(f"NATS at {bus.address} has {lacks} spendbus streams; {NOT_PROVISIONED}") from error
            del self.unacknowledged[: len(batch)]
            count -= len(batch)

    def close(self) -> None:
        if not self.unacknowledged:
            self.path.unlink(missing_ok=True)
        else:
            self.sync()
        self._file.close()


async def deliver_left_behind(site: Site, bus: Bus) -> None:
    for outbox in _left_behind(site):
        try:
            await outbox.deliver(bus, len(outbox.unacknowledged))
        except BusError as error:
            logger().warning("outbox_undelivered", path=str(outbox.path), error=str(error))
        finally:
            outbox.close()


def _left_behind(site: Site) -> Iterator[Outbox]:
    folder = folder_of(site)
    for path in sorted(folder.parent.glob("*/*.jsonl")):
        try:
            file = path.open("rb")
        except FileNotFoundError:
            continue
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            continue
        if path.parent != folder:  # Perhaps this bus under another address, but only the user can know.
            logger().warning("outbox_of_another_bus", path=str(path), this_bus=str(folder))
            file.close()
            continue
        # The runner may have died in the middle of a line.
        outbox, events = Outbox(path, file), list(filter(None, map(codec.readable, file)))
        outbox.unacknowledged = [_write_of(event) for event in _ended(events, file)]
        yield outbox


def _ended(events: list[Envelope], file: BinaryIO) -> list[Envelope]:
    """The free lock proves that the runner is gone, so its last event can be written for it.

    Not after a power cut: the file may then lack events that the bus has, and the run is left to be found lost.
    """
    numbered = [event for event in events if isinstance(event, Numbered)]
    if not numbered or (snapshot := fold(numbered)).end or os.fstat(file.fileno()).st_mtime < psutil.boot_time():
        return events
    run_id, seq = snapshot.run_id, snapshot.last_seq + 1
    end = replace(RUNNER_LOST, cost_nano_usd=snapshot.total_nano_usd)
    ended = RunEnded(id=f"{run_id}:{seq}", source=SOURCE, subject=run_id, time=snapshot.updated_at, seq=seq, data=end)
    return [*events, ended]


def _write_of(event: Envelope) -> Write:
    return Write(subjects.of(event), codec.encode(event), message_id=event.id)
