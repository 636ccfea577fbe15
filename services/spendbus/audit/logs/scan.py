"""One Claude Code log, reduced to its calls and recorded totals. This is the part that runs in several processes."""

import math
import os
import re
from collections.abc import Iterable
from datetime import datetime
from itertools import chain
from pathlib import Path
from zlib import crc32

import msgspec
from msgspec import Struct

from spendbus.audit.logs.lines import Line, Message, ModelUsage, Usage, read_lines
from spendbus.audit.logs.sessions import Logs
from spendbus_events.snapshots import BUCKET_S

_CARRIES_TOTALS_SINCE = (2, 1, 277)
_CLAUDE_TIER_STEP = 100_000
_UNDATED = -1.0


class Call(Struct, array_like=True, gc=False):
    """One call, or the sum of several that have the same price per token."""

    id: str
    request: str | None
    model: str
    at_s: float
    size: int
    """The context of each call, as far as its price can depend on it."""
    fast: bool
    input: int
    output: int
    cache_read: int
    cache_write: int
    one_hour: int
    searches: int
    streamed: bool = False
    """From a stream-json log, whose output count is a placeholder."""
    cut_off: bool = False
    """Streamed, and followed by no result."""


class Total(Struct):
    """A `result` or `cost-state` line: cumulative, by model."""

    models: dict[str, ModelUsage]
    at_s: float
    covers_until_s: float
    rise: dict[str, ModelUsage] | None = None
    turn: Usage | None = None
    """The root agent's usage since the last result."""
    turn_calls: list[Call] = []
    last_call: str | None = None
    lineage: float | None = None
    """When counting began. Resumes and forks keep it."""
    restarts: bool = False
    """Written by a CLI that counts from zero in each process."""
    has_guess: bool | None = None
    failed: bool | None = None


class Piece(Struct):
    """What one file holds of one session."""

    session: str
    first_line_s: float
    started_at_s: float
    ended_at_s: float
    totals: list[Total]
    sums: list[Call]
    fingerprints: list[int]
    """Of the message ids. Unless another piece has one of them, `sums` will do and `calls` stays packed."""
    calls: bytes


class Scan(Struct):
    pieces: list[Piece]
    faults: Logs


class _Gathered:
    def __init__(self) -> None:
        self.calls: dict[str, Call] = {}
        self.turn: dict[str, Call] = {}
        self.totals: list[Total] = []
        self.times: list[datetime] = []
        self.restarts = False
        self.closed = False


def scan(path: str) -> Scan:
    faults = Logs()
    sessions: dict[str, _Gathered] = {}
    modified_s = 0.0
    try:
        modified_s = os.stat(path).st_mtime
        name, now = "", _Gathered()
        for lines in read_lines(path, faults):
            for line in lines:
                kind = line.type
                if (session := line.session or line.stream_session) != name:
                    if session or (not name and (kind == "assistant" or line.totals is not None)):
                        name = session or Path(path).stem
                        now = sessions.setdefault(name, _Gathered())
                    elif not name:
                        continue
                if line.timestamp:
                    now.times.append(line.timestamp)
                    if now.closed:
                        now.closed, now.totals[-1].covers_until_s = False, line.timestamp.timestamp() - 0.001
                if kind == "assistant":
                    _add_call(now, line)
                elif kind == "progress":
                    if line.data and isinstance(inner := line.data.message, Line) and inner.type == "assistant":
                        _add_call(now, inner)
                elif line.totals is not None:
                    _add_total(now, line, line.totals)
                elif line.version:
                    now.restarts = tuple(map(int, re.findall(r"\d{1,9}", line.version))) < _CARRIES_TOTALS_SINCE
    except OSError as error:
        faults.leave_out(f"{path}:1", error.strerror or error)
    return Scan([_piece(name, each, modified_s) for name, each in sessions.items()], faults)


def _add_call(now: _Gathered, line: Line) -> None:
    message = line.message
    assert isinstance(message, Message) and message.usage and message.id and message.model
    usage, model = message.usage, message.model
    earlier = now.calls.get(message.id)
    if (earlier and earlier.output >= usage.output_tokens) or model == "<synthetic>":
        return
    read, write = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
    one_hour = usage.cache_creation.ephemeral_1h_input_tokens if usage.cache_creation else 0
    if one_hour > write:
        write = one_hour
    size = usage.input_tokens + read + write
    streamed = line.session is None and line.stream_session is not None
    now.calls[message.id] = call = Call(
        message.id,
        line.request,
        model,
        earlier.at_s if earlier else now.times[-1].timestamp() if now.times else _UNDATED,
        -(-size // _CLAUDE_TIER_STEP) * _CLAUDE_TIER_STEP if "claude" in model else size,
        usage.speed == "fast",
        usage.input_tokens,
        usage.output_tokens,
        read,
        write,
        one_hour,
        usage.server_tool_use.web_search_requests if usage.server_tool_use else 0,
        streamed,
    )
    if streamed:
        now.turn[message.id] = call


def _add_total(now: _Gathered, line: Line, models: dict[str, ModelUsage]) -> None:
    if line.written_at:
        now.times.append(line.written_at)
    at_s = now.times[-1].timestamp() if now.times else _UNDATED
    if line.type == "cost-state":
        now.totals.append(Total(models, at_s, math.inf, lineage=line.start_ms, has_guess=line.has_guess))
        now.closed = True
    elif line.type == "result":
        calls, last = summed(now.turn.values()), next(reversed(now.calls), None)
        turn = line.usage
        now.totals.append(
            Total(models, at_s, at_s, line.rise, turn, calls, last, None, now.restarts, None, line.is_error)
        )
        now.closed = False
        if models:  # A process that fails early reports nothing, whatever it has spent.
            now.turn = {}


def _piece(session: str, gathered: _Gathered, modified_s: float) -> Piece:
    for call in gathered.turn.values():
        call.cut_off = True
    calls, times = list(gathered.calls.values()), gathered.times
    first_s, start_s, end_s = [t.timestamp() for t in (times[0], min(times), max(times))] if times else [modified_s] * 3
    for total in gathered.totals:
        if total.at_s == _UNDATED:
            total.at_s = first_s
            total.covers_until_s = max(total.covers_until_s, first_s)
    for call in chain(calls, *(total.turn_calls for total in gathered.totals)):
        if call.at_s == _UNDATED:  # It came before the first line with a time.
            call.at_s = first_s
    fingerprints = [crc32(each.encode()) for each in gathered.calls]
    packed = msgspec.msgpack.encode(calls)
    return Piece(session, first_s, start_s, end_s, gathered.totals, summed(calls), fingerprints, packed)


def summed(calls: Iterable[Call]) -> list[Call]:
    sums: dict[object, Call] = {}
    for call in calls:
        key = (call.model, call.at_s // BUCKET_S, call.size, call.fast, call.streamed, call.cut_off)
        if (total := sums.get(key)) is None:
            sums[key] = msgspec.structs.replace(call, id="", request=None)
        else:
            total.input += call.input
            total.output += call.output
            total.cache_read += call.cache_read
            total.cache_write += call.cache_write
            total.one_hour += call.one_hour
            total.searches += call.searches
    return list(sums.values())
