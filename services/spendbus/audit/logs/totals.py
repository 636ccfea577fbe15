"""What each of Claude Code's recorded totals adds. They are cumulative across turns, and often resumes and forks."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from operator import ge
from typing import NamedTuple

from spendbus.audit.logs.copies import Owned
from spendbus.audit.logs.lines import ModelUsage, Usage
from spendbus.audit.logs.scan import Total
from spendbus_events.money import to_nano_usd
from spendbus_events.usage import Tokens


class Counts(NamedTuple):
    """Unlike in Tokens, `one_hour` is a part of `cache_write`: older totals do not split it."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    one_hour: int = 0
    searches: int = 0

    def beyond(self, other: "Counts") -> "Counts":
        more = Counts(*[max(0, mine - theirs) for mine, theirs in zip(self, other, strict=True)])
        return more if more.one_hour <= more.cache_write else more._replace(one_hour=more.cache_write)

    @property
    def tokens(self) -> Tokens:
        five_minutes = self.cache_write - self.one_hour
        return Tokens(self.input, self.output, 0, self.cache_read, five_minutes, self.one_hour, self.searches)


def added(counts: Iterable[tuple[int, ...]]) -> Counts:
    return Counts(*map(sum, zip(*counts, strict=True)))


class Rise(NamedTuple):
    model: str
    counts: Counts
    nano_usd: int
    usage: ModelUsage
    total: Total


@cache
def family(model: str) -> str:
    """Totals name the model that was asked for, and messages the one that answered."""
    return re.sub(r"^.*?(?=claude-)|[-@]\d{8}|-v\d+(:\d+)?|\[1m\]", "", model.lower())


class Totals:
    def __init__(self, sessions: Mapping[str, Owned]) -> None:
        self._sessions = sessions
        self._results = {_size(t.models): (name, t) for name in sessions for t in self._of(name) if t.turn}

    def rises(self, session: str) -> Iterator[Rise]:
        before = {
            id(later): earlier
            for piece in self._sessions[session].pieces
            for earlier, later in zip(piece.totals, piece.totals[1:], strict=False)
        }
        done: list[Total] = []
        seen = set()
        for total in sorted(self._of(session), key=lambda each: (sum(_size(each.models)), each.turn is None)):
            if (key := (_size(total.models), total.last_call, total.lineage)) in seen:
                continue
            seen.add(key)
            candidates = filter(None, [before.get(id(total))]) if total.restarts else reversed(done)
            base = next((each for each in candidates if _continues(total, each)), None)
            if base is None and total.rise is not None:
                yield from _rises(total, total.rise, {})
            else:
                base = base or self._forked_from(session, total)
                yield from _rises(total, total.models, base.models if base else {})
            done.append(total)

    def _of(self, session: str) -> list[Total]:
        return [total for piece in self._sessions[session].pieces for total in piece.totals if total.models]

    def _forked_from(self, session: str, total: Total) -> Total | None:
        if total.turn and not total.restarts:
            inherited = tuple(a - b for a, b in zip(_size(total.models), _turn_size(total.turn), strict=True))
            name, base = self._results.get(inherited, (session, total))
            if name != session and any(inherited):
                return base
        own = self._sessions[session]
        if not own.origins or total.restarts:
            return None
        forked_s = min((call.at_s for call in own.calls), default=total.at_s)
        earlier = [t for name in own.origins for t in self._of(name) if t.at_s <= forked_s and _continues(total, t)]
        return max(earlier, key=lambda each: sum(_size(each.models)), default=None)


def _counts(usage: ModelUsage) -> Counts:
    write = usage.cache_creation_input_tokens
    one_hour, searches = min(write, usage.one_hour_tokens or 0), usage.web_search_requests
    return Counts(usage.input_tokens, usage.output_tokens, usage.cache_read_input_tokens, write, one_hour, searches)


def _size(models: Mapping[str, ModelUsage]) -> tuple[int, ...]:
    return added(map(_counts, models.values()))[:4]


def _turn_size(turn: Usage) -> tuple[int, ...]:
    read, write = turn.cache_read_input_tokens or 0, turn.cache_creation_input_tokens or 0
    return turn.input_tokens, turn.output_tokens, read, write


def _continues(total: Total, base: Total) -> bool:
    """Whether the total has room for all of `base`, and for its own turn besides."""
    if total.lineage and base.lineage and total.lineage != base.lineage:
        return False
    for model, usage in base.models.items():
        if model not in total.models or not all(map(ge, _counts(total.models[model])[:4], _counts(usage))):
            return False
    least = added([_size(base.models), _turn_size(total.turn)]) if total.turn else ()
    return all(map(ge, _size(total.models), least))


def _rises(total: Total, now: Mapping[str, ModelUsage], before: Mapping[str, ModelUsage]) -> Iterator[Rise]:
    root = family(
        total.turn_calls[0].model if total.turn_calls else max(now, key=lambda m: _counts(now[m]), default="")
    )
    for model, usage in now.items():
        counts, nano_usd = _counts(usage), to_nano_usd(usage.cost_usd)
        if earlier := before.get(model):
            counts, nano_usd = counts.beyond(_counts(earlier)), max(0, nano_usd - to_nano_usd(earlier.cost_usd))
        if usage.one_hour_tokens is None:
            one_hour = sum(call.one_hour for call in total.turn_calls if family(call.model) == family(model))
            if total.turn and total.turn.cache_creation and (family(model) == root or len(now) == 1):
                one_hour = max(one_hour, total.turn.cache_creation.ephemeral_1h_input_tokens)
            counts = counts._replace(one_hour=min(one_hour, counts.cache_write))
        if nano_usd or any(counts):
            yield Rise(model.removesuffix("[1m]"), counts, nano_usd, usage, total)
