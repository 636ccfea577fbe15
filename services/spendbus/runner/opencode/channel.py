"""The socket that the plugin talks over: one JSON message a line, in a folder that only the user can enter."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec

from spendbus.runner.opencode import wire
from spendbus.runner.opencode.adapter import Adapter

_LONGEST_LINE_BYTES = 64 << 20
_decode = msgspec.json.Decoder(wire.FromPlugin).decode


@asynccontextmanager
async def listening(adapter: Adapter, on_event: Callable[[wire.Event], None]) -> AsyncIterator[str]:
    """The socket's path. Once the block ends, the plugin refuses every call."""
    tasks: set[asyncio.Task[Any]] = set()

    def keep(task: asyncio.Task[Any]) -> None:
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def answer(ask: int | None, fields: dict[str, Any]) -> None:
            if ask is not None and not writer.is_closing():
                writer.write(msgspec.json.encode({"ask": ask} | fields) + b"\n")

        async def gate(message: wire.Gate) -> None:
            answer(message.ask, await adapter.gate(message))

        try:
            with suppress(ConnectionError):
                async for line in reader:
                    match message := _decode(line):
                        case wire.Gate():
                            adapter.before_gate(message)
                            keep(asyncio.create_task(gate(message)))
                        case wire.Save():
                            answer(message.ask, adapter.save(message))
                        case wire.Event():
                            on_event(message)
                        case wire.Response() | wire.UsageLine() | wire.ResponseEnd():
                            adapter.on_response(message)
        finally:
            writer.close()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        keep(asyncio.create_task(converse(reader, writer)))

    with tempfile.TemporaryDirectory(prefix="spendbus-") as folder:
        server = await asyncio.start_unix_server(accept, path := f"{folder}/gate", limit=_LONGEST_LINE_BYTES)
        try:
            yield path
        finally:
            server.close()
            for task in tasks:
                task.cancel()
