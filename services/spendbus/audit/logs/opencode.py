"""OpenCode's stored sessions: one SQLite file, with a total for each session and a cost for each message."""

import os
import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec import Struct, field

from spendbus.audit.logs.lines import Count, Usd
from spendbus.audit.logs.sessions import Logs, Session, merged
from spendbus.audit.spend import Spend, bucket_of
from spendbus.errors import SettingsError
from spendbus.prices import Prices
from spendbus_events.money import to_nano_usd
from spendbus_events.usage import Tokens

_ROUNDING_NANO_USD = 1000
_SESSIONS = """SELECT id, parent_id, fork_session_id, model, time_created, time_updated, idle_outcome, cost,
    tokens_input, tokens_output, tokens_reasoning, tokens_cache_read, tokens_cache_write FROM session_v2"""
_MESSAGES = """SELECT rowid, time_created, CAST(data AS BLOB) FROM session_message
    WHERE session_id = ? AND type != 'user' ORDER BY seq"""


class _Model(Struct):
    id: str = "unknown"
    provider: str | None = field(default=None, name="providerID")


class _Cache(Struct):
    read: Count = 0
    write: Count = 0


class _Tokens(Struct):
    input: Count
    output: Count
    reasoning: Count = 0
    cache: _Cache = field(default_factory=_Cache)

    @property
    def tokens(self) -> Tokens:
        return Tokens(self.input, self.output + self.reasoning, self.reasoning, self.cache.read, self.cache.write)


class _Message(Struct):
    model: _Model | None = None
    cost: Usd = 0
    tokens: _Tokens | None = None


class _Row(Struct, array_like=True):
    id: str
    parent: str | None
    forked_from: str | None
    model: str | None
    created_ms: int
    updated_ms: int
    outcome: str | None
    cost: Usd
    input: Count
    output: Count
    reasoning: Count
    cache_read: Count
    cache_write: Count


def read_store(path: Path, prices: Prices) -> Logs:
    # SQLite cannot open a write-ahead database in a read-only folder unless it is told that nobody writes.
    frozen = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
    address = f"{path.resolve().as_uri()}?mode=ro{'&immutable=1' if frozen else ''}"
    try:
        with closing(sqlite3.connect(address, uri=True)) as store:
            store.execute("BEGIN")  # Totals and messages of one moment, though OpenCode may be running.
            return _read(store, path, prices)
    except sqlite3.Error as error:
        raise SettingsError(f"{str(path)!r} cannot be read as the store of OpenCode 2: {error}") from error


def _read(store: sqlite3.Connection, path: Path, prices: Prices) -> Logs:
    logs, rows = Logs(), {}
    for number, values in enumerate(store.execute(_SESSIONS), 1):
        try:
            rows[values[0]] = msgspec.convert(values, _Row)
        except msgspec.ValidationError as error:
            logs.leave_out(f"{path}:{number}", f"in session_v2: {error}")
    families: dict[str, list[_Row]] = defaultdict(list)
    for row in rows.values():
        root, passed = row, {row.id}
        while root.parent in rows and root.parent not in passed:
            root = rows[root.parent]
            passed.add(root.id)
        families[root.id].append(row)
    for name, members in families.items():
        spends = [spend for row in members for spend in _spends(store, path, name, row, prices, logs)]
        start_s = min([rows[name].created_ms / 1000, *(spend.bucket_start_s + 899 for spend in spends)])
        end_s = max([*(row.updated_ms / 1000 for row in members), *(spend.bucket_start_s for spend in spends)])
        logs.sessions.append(Session(name, "opencode", start_s, end_s, rows[name].outcome == "failed", merged(spends)))
    return logs


def _spends(store: sqlite3.Connection, path: Path, root: str, row: _Row, prices: Prices, logs: Logs) -> list[Spend]:
    try:
        model = msgspec.json.decode(row.model or "{}", type=_Model)
    except msgspec.DecodeError:
        model = _Model()
    spends, last_ms = [], row.created_ms
    left = _Tokens(row.input, row.output, row.reasoning, _Cache(row.cache_read, row.cache_write)).tokens
    left_nano_usd = to_nano_usd(row.cost)
    for number, at_ms, data in store.execute(_MESSAGES, (row.id,)):
        if row.forked_from and at_ms < row.created_ms:
            continue
        try:
            message = msgspec.json.decode(data, type=_Message)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            logs.leave_out(f"{path}:{number}", f"in session_message: {error}")
            continue
        if message.tokens and (tokens := message.tokens.tokens) != Tokens():
            model, last_ms, nano_usd = message.model or model, at_ms, to_nano_usd(message.cost)
            spends.append(_spend(root, at_ms, model, tokens, nano_usd, prices))
            left, left_nano_usd = left - tokens, left_nano_usd - nano_usd
    # Titles and reverted messages are only in the session's total.
    left = Tokens(*(max(0, count) for count in msgspec.structs.astuple(left)))
    if left != Tokens() or left_nano_usd > _ROUNDING_NANO_USD:
        spends.append(_spend(root, last_ms, model, left, max(0, left_nano_usd), prices))
    return spends


def _spend(root: str, at_ms: int, model: _Model, tokens: Tokens, nano_usd: int, prices: Prices) -> Spend:
    at_s = bucket_of(at_ms / 1000)
    if nano_usd and not prices.names(model.id):
        cost = prices.cost(model.id, tokens, reported_nano_usd=nano_usd).nano_usd
        return Spend(root, at_s, model.id, tokens, cost, model.provider, recorded_nano_usd=nano_usd)
    # OpenCode records $0 for a model whose price it does not know.
    cost = prices.cost(model.id, tokens, at_s=at_s).nano_usd
    return Spend(root, at_s, model.id, tokens, cost, model.provider, {}, nano_usd or None, estimated=cost is not None)
