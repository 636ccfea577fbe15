"""The lines of Claude Code's transcripts and stream-json logs, decoded without their text."""

import codecs
from collections.abc import Iterator
from datetime import datetime
from io import BufferedIOBase, BytesIO
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from spendbus.audit.logs.sessions import Logs

Count = Annotated[int, Meta(ge=0, le=10**13)]
Usd = Annotated[float, Meta(ge=0, le=9_000_000)]
Time = Annotated[datetime, Meta(tz=True)]

_CHUNK_BYTES = 256 * 1024
_WITH_USAGE = ("assistant", "result", "cost-state")


class CacheCreation(Struct, gc=False):
    ephemeral_1h_input_tokens: Count = 0


class ServerTools(Struct, gc=False):
    web_search_requests: Count = 0


class Usage(Struct, gc=False):
    input_tokens: Count
    output_tokens: Count
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cache_creation: CacheCreation | None = None
    server_tool_use: ServerTools | None = None
    speed: str | None = None


class Message(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    usage: Usage | None = None


class ModelUsage(Struct, gc=False, rename="camel"):
    input_tokens: Count
    output_tokens: Count
    cost_usd: Usd = field(name="costUSD")
    cache_read_input_tokens: Count = 0
    cache_creation_input_tokens: Count = 0
    one_hour_tokens: Count | None = field(default=None, name="cacheCreationEphemeral1hInputTokens")
    web_search_requests: Count = 0
    cost_basis: str | None = None


class Progress(Struct, gc=False):
    message: "Line | str | None" = None


class Line(Struct, gc=False):
    type: str
    message: Message | str | None = None
    timestamp: Time | None = None
    session: str | None = field(default=None, name="sessionId")
    request: str | None = field(default=None, name="requestId")
    data: Progress | None = None
    stream_session: str | None = field(default=None, name="session_id")
    totals: dict[str, ModelUsage] | None = field(default=None, name="modelUsage")
    rise: dict[str, ModelUsage] | None = field(default=None, name="model_usage_since_last_result")
    usage: Usage | None = None
    total_cost_usd: Usd | None = None
    is_error: bool = False
    written_at: Time | None = None
    version: str | None = field(default=None, name="claude_code_version")
    start_ms: float | None = field(default=None, name="startTime")
    has_guess: bool | None = field(default=None, name="hasUnknownModelCost")

    def __post_init__(self) -> None:
        if self.type == "assistant":
            if not (type(message := self.message) is Message and message.usage and message.model and message.id):
                raise ValueError("an assistant line lacks its message's id, model or usage")
        elif self.type in _WITH_USAGE and (self.totals is None or (self.total_cost_usd and not self.totals)):
            raise ValueError(f"a {self.type} line has no modelUsage")


class _Kind(Struct):
    type: str


_lines = msgspec.json.Decoder(Line)
_kind = msgspec.json.Decoder(_Kind)
_FAULTS = (msgspec.DecodeError, UnicodeError, RecursionError)


def read_lines(path: str, faults: Logs) -> Iterator[list[Line]]:
    """In batches. Lines are counted only once one is unreadable, since counting costs a pass over the bytes."""
    with _opened(path) as file:
        counted_bytes, number = file.tell(), 1
        for start, chunk in _chunks(file):
            try:
                yield _lines.decode_lines(chunk)
            except _FAULTS:
                file.seek(counted_bytes)
                while (left := start - file.tell()) and (part := file.read(min(left, _CHUNK_BYTES))):
                    number += part.count(b"\n")
                counted_bytes = start
                yield list(_one_by_one(bytes(chunk), path, number, faults))


def _chunks(file: BufferedIOBase) -> Iterator[tuple[int, memoryview]]:
    """Whole lines and where they start, in one buffer that is used again: fresh memory costs more than reading."""
    buffer, start = bytearray(_CHUNK_BYTES), file.tell()
    while size := file.readinto(buffer):
        if end := size if size < len(buffer) else buffer.rfind(b"\n") + 1:
            yield start, memoryview(buffer)[:end]
            if size < len(buffer):
                return
        else:
            buffer = bytearray(2 * size)
        start = file.seek(start + end)


def _opened(path: str) -> BufferedIOBase:
    file = open(path, "rb")  # noqa: SIM115
    start = file.read(3)
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # What `>` writes in Windows PowerShell.
        with file:
            return BytesIO((start + file.read()).decode("utf-16", "replace").encode())
    if start != codecs.BOM_UTF8:
        file.seek(0)
    return file


def _one_by_one(chunk: bytes, path: str, first: int, faults: Logs) -> Iterator[Line]:
    for number, text in enumerate(chunk.split(b"\n"), first):
        try:
            yield from _lines.decode_lines(text.removeprefix(codecs.BOM_UTF8))
        except _FAULTS as error:
            if not _is_beside_the_point(text):
                faults.leave_out(f"{path}:{number}", error)


def _is_beside_the_point(text: bytes) -> bool:
    """Lines of other types may use the same field names for other things."""
    try:
        kind = _kind.decode(text).type
    except _FAULTS:
        return False
    return kind not in _WITH_USAGE and not (kind == "progress" and b'"input_tokens"' in text)
