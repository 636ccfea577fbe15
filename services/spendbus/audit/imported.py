"""Events for what a log holds and the bus does not. Pure."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import astuple, replace

from spendbus.audit.spend import Spend, spend_of
from spendbus.prices import plain_name
from spendbus_events.envelope import MAX_NAME_LENGTH
from spendbus_events.runs import End, Numbered, RunEnded, RunStarted, Start, UsageReported
from spendbus_events.snapshots import BUCKET_S, Snapshot
from spendbus_events.usage import Tokens, Usage

SOURCE = "spendbus/import"
PREFIX = "log-"


def run_id_of(session_id: str) -> str:
    return PREFIX + hashlib.sha256(session_id.encode()).hexdigest()[:16]


def sessions_of(run: Snapshot) -> set[str]:
    return {*run.sessions, *([run.start.session_id] if run.start and run.start.session_id else [])}


def uncounted(logged: Sequence[Spend], runs: Sequence[Snapshot]) -> list[Spend]:
    """What a session's log shows beyond the runs that have counted that session, metered or imported.

    A log and a meter may put a call on either side of a bucket's edge, so the excess of the whole sets the limit.
    """
    counted: dict[tuple[int, str], tuple[Tokens, int]] = defaultdict(lambda: (Tokens(), 0))
    for spend in (spend for run in runs for spend in spend_of(run)):
        tokens, nano_usd = counted[key := _key(spend)]
        counted[key] = tokens + spend.tokens, nano_usd + (spend.cost_nano_usd or 0)
    if not counted:
        return list(logged)
    excess = sum(_size(spend.tokens) for spend in logged) - sum(_size(tokens) for tokens, _ in counted.values())
    found = []
    for spend in logged:
        tokens, nano_usd = counted.pop(_key(spend), (Tokens(), 0))
        more = spend.tokens.beyond(tokens)
        if excess > 0 and _size(more):
            share = min(1, excess / _size(more))
            excess -= _size(more)
            cost = None if spend.cost_nano_usd is None else round(max(0, spend.cost_nano_usd - nano_usd) * share)
            found.append(replace(spend, tokens=Tokens(*(round(n * share) for n in astuple(more))), cost_nano_usd=cost))
    return found


def events_for(
    run_id: str, start: Start, spends: Sequence[Spend], life_s: tuple[float, float], end: End, before: Snapshot | None
) -> Iterator[Numbered]:
    """They go on from `before`, the run as an earlier import of a shorter log left it."""
    seq = before.last_seq if before else 0
    usages = {key: entry.usage for key, entry in before.entries.items()} if before else {}

    def event(kind: type[Any], at_s: float, data: object) -> Any:
        nonlocal seq
        seq += 1
        time = datetime.fromtimestamp(at_s, UTC)
        return kind(id=f"{run_id}:{seq}", source=SOURCE, subject=run_id, time=time, seq=seq, data=data)

    if not before:
        yield event(RunStarted, life_s[0], start)
    for spend in sorted(spends, key=lambda each: each.bucket_start_s):
        source: Any = "unknown" if spend.cost_nano_usd is None else "estimated" if spend.estimated else "provider"
        key = f"{source}:{spend.model}"[:MAX_NAME_LENGTH]
        so_far = usages.get(key, Usage())
        usages[key] = Usage(
            returned_model=spend.model[:MAX_NAME_LENGTH],
            model_key=key,
            provider=spend.provider and spend.provider[:MAX_NAME_LENGTH],
            tokens=so_far.tokens + spend.tokens,
            cost_nano_usd=None if spend.cost_nano_usd is None else (so_far.cost_nano_usd or 0) + spend.cost_nano_usd,
            cost_source=source,
            incomplete=so_far.incomplete or spend.incomplete,
        )
        last_s = spend.bucket_start_s + BUCKET_S - 1
        yield event(UsageReported, max(spend.bucket_start_s, min(last_s, life_s[1])), usages[key])
    if not (before and before.end):
        yield event(RunEnded, life_s[1], end)


def _key(spend: Spend) -> tuple[int, str]:
    return spend.bucket_start_s, plain_name(spend.model)


def _size(tokens: Tokens) -> int:
    return tokens.context + tokens.output
