"""What reading the logs gives."""

from typing import Literal

from msgspec import Struct

from spendbus.audit.spend import Spend

MOST_LOCATED = 1000


class Session(Struct):
    """A root session, with its subagents folded in."""

    id: str
    runtime: Literal["claude", "opencode"]
    started_at_s: float
    ended_at_s: float
    failed: bool
    spends: list[Spend]
    """One for each model and bucket, in order of time."""


class Logs(Struct):
    sessions: list[Session] = []
    unreadable_lines: int = 0
    unreadable: list[str] = []
    """The first of them, as path:line: cause."""

    def leave_out(self, place: str, cause: object) -> None:
        self.unreadable_lines += 1
        if len(self.unreadable) < MOST_LOCATED:
            self.unreadable.append(f"{place}: {cause}")

    def extend(self, other: "Logs") -> None:
        self.sessions += other.sessions
        self.unreadable_lines += other.unreadable_lines
        self.unreadable += other.unreadable[: MOST_LOCATED - len(self.unreadable)]


def merged(spends: list[Spend]) -> list[Spend]:
    """One session's spends, added up by bucket and model. Unpriced usage stays apart from priced."""
    found: dict[tuple[int, str, str, bool], Spend] = {}
    for spend in spends:
        key = (spend.bucket_start_s, spend.model, spend.provider or "", spend.cost_nano_usd is None)
        if (first := found.setdefault(key, spend)) is not spend:
            first.tokens += spend.tokens
            first.estimated |= spend.estimated
            first.incomplete |= spend.incomplete
            if spend.cost_nano_usd is not None:
                first.cost_nano_usd = (first.cost_nano_usd or 0) + spend.cost_nano_usd
            if spend.recorded_nano_usd is not None:
                first.recorded_nano_usd = (first.recorded_nano_usd or 0) + spend.recorded_nano_usd
    return [found[key] for key in sorted(found)]
