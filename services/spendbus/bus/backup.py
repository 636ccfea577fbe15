"""Backing up and restoring every stream, through JetStream's own snapshots, which keep each message's position."""

import asyncio
from pathlib import Path
from typing import Any

import msgspec
from nats.aio.msg import Msg

from spendbus.bus import streams
from spendbus.bus.connection import Bus, Refused
from spendbus.errors import BusError, SettingsError

_MANIFEST = "manifest.json"
_CHUNK_BYTES = 128 * 1024
_STALL_S = 60
_TRIES = 20


class _Saved(msgspec.Struct):
    config: dict[str, Any]
    state: dict[str, Any]


async def back_up(bus: Bus, folder: Path) -> int:
    """While runs go on. Gives the number of events."""
    try:
        folder.mkdir(mode=0o700, parents=True)
    except OSError as error:
        raise SettingsError(f"a backup needs a new folder: {error}") from error
    for _ in range(_TRIES):
        if saved := await _save_derived(bus, folder):
            break
    else:
        raise BusError("shared budgets or their runs changed too fast for a consistent backup; try at a quieter time")
    for name in (streams.SET_ASIDE, streams.EVENTS, streams.STATE):
        saved[name] = await _save(bus, name, folder)
    (folder / _MANIFEST).write_bytes(msgspec.json.encode(saved))  # Last, so that a cut-off backup has none.
    return int(saved[streams.EVENTS].state["messages"])


async def _save_derived(bus: Bus, folder: Path) -> dict[str, _Saved] | None:
    """What is derived comes before its source, so a restored bus only has catching up to do. None if it is torn."""
    revision = await streams.end_of(bus, streams.BUDGETS)
    saved = {name: await _save(bus, name, folder) for name in (streams.RECEIPTS, streams.POOLS)}
    if await streams.end_of(bus, streams.RECEIPTS) != saved[streams.RECEIPTS].state["last_seq"]:
        return None  # A run moves from its pool to a receipt, and must be in one of the two.
    saved |= {name: await _save(bus, name, folder) for name in (streams.SNAPSHOTS, streams.DECISIONS, streams.BUDGETS)}
    # A budget that opened meanwhile would lack its opening balance.
    return saved if saved[streams.BUDGETS].state["last_seq"] == revision else None


async def restore(bus: Bus, folder: Path) -> int:
    """Into a bus that holds nothing. Gives the number of events."""
    try:
        saved = msgspec.json.decode((folder / _MANIFEST).read_bytes(), type=dict[str, _Saved])
        files = {name: _path(folder, name) for name in streams.ALL if name in saved}
        for path in files.values():
            path.stat()
    except (OSError, msgspec.DecodeError) as error:
        raise SettingsError(f"{folder} is not a whole backup: {error}") from error
    await streams.provision(bus)
    present = {name: await bus.api(f"STREAM.INFO.{name}") for name in files}
    if used := [name for name, info in present.items() if info["state"]["last_seq"]]:
        raise SettingsError(f"{used[0]} at {bus.address} has been used; restore only into an empty bus")
    for name, path in files.items():
        await bus.api(f"STREAM.DELETE.{name}")
        config = saved[name].config | {"num_replicas": present[name]["config"]["num_replicas"]}
        await _load(bus, name, _Saved(config, saved[name].state), path)
    await streams.provision(bus)
    return int((await streams.state(bus, streams.EVENTS))["messages"])


def _path(folder: Path, stream: str) -> Path:
    return folder / f"{stream}.tar.s2"


async def _save(bus: Bus, stream: str, folder: Path) -> _Saved:
    chunks: asyncio.Queue[Msg] = asyncio.Queue()  # The server sends only a few more than have been answered.
    subscription = await bus.subscribe(inbox := bus.client.new_inbox(), chunks.put)
    request = {"deliver_subject": inbox, "no_consumers": True, "chunk_size": _CHUNK_BYTES}
    answer = await bus.api(f"STREAM.SNAPSHOT.{stream}", request)
    try:
        with _path(folder, stream).open("wb") as file:
            while (chunk := await asyncio.wait_for(chunks.get(), _STALL_S)).data:
                file.write(chunk.data)
                if chunk.reply:
                    await bus.send(chunk.reply)
    except (TimeoutError, OSError) as error:
        raise BusError(f"the backup of {stream} broke off: {error or 'no answer'}") from error
    if (status := (chunk.headers or {}).get("Status", "204")) != "204":
        raise BusError(f"the backup of {stream} broke off with status {status}; try again")
    await subscription.unsubscribe()
    return _Saved(answer["config"], answer["state"])


async def _load(bus: Bus, stream: str, saved: _Saved, path: Path) -> None:
    subject = (await bus.api(f"STREAM.RESTORE.{stream}", saved))["deliver_subject"]
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            if complaint := await bus.ask(subject, chunk, _STALL_S):
                raise BusError(f"the bus refused {path.name}: {complaint.decode(errors='replace')}")
    if error := msgspec.json.decode(await bus.ask(subject, timeout_s=10 * _STALL_S)).get("error"):
        raise Refused(path.name, error.get("err_code", 0), error["description"])
