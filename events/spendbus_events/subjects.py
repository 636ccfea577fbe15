"""Where each message goes."""

import hashlib
import re
import zlib

from spendbus_events.budgets import Change, PoolTaken
from spendbus_events.decisions import AbortIssued, NoticeIssued, Scope
from spendbus_events.envelope import Envelope
from spendbus_events.runs import Numbered, StateText
from spendbus_events.snapshots import SnapshotTaken

PARTITIONS = 8

EVENTS = "spendbus.v1.events"
STATE = "spendbus.v1.state"
SNAPSHOTS = "spendbus.v1.snapshots"
DECISIONS = "spendbus.v1.decisions"
SET_ASIDE = "spendbus.v1.set_aside"
RUNNING = "spendbus.v1.running"
BUDGETS = "spendbus.v1.budgets"
POOLS = "spendbus.v1.pools"
RECEIPTS = "spendbus.v1.receipts"
NUDGE = "spendbus.v1.nudge"
LIVE = "spendbus.v1.live"
ASK = "spendbus.v1.ask"
QUERY = "spendbus.v1.query"
HEALTH = "spendbus.v1.health"

_RUN_ID = re.compile(r"[A-Za-z0-9_-]{1,80}")


def is_run_id(text: str) -> bool:
    """Only such text may stand in a subject."""
    return _RUN_ID.fullmatch(text) is not None


def partition(run_id: str) -> int:
    return zlib.crc32(run_id.encode()) % PARTITIONS


def history(run_id: str, writer: str = "*") -> str:
    """A run's events: `run` for its runner's, `control` for those of operators and services."""
    return f"{EVENTS}.{partition(run_id)}.{writer}.{run_id}"


def snapshot(run_id: str) -> str:
    return f"{SNAPSHOTS}.{partition(run_id)}.{run_id}"


def awaited(run_id: str) -> str:
    """Where the policy tells the ledger that it waits for this run's snapshot."""
    return f"{NUDGE}.ledger.{run_id}"


def state(run_id: str) -> str:
    return f"{STATE}.{run_id}"


def decisions(run_id: str, root: str = DECISIONS, kind: str = "*", name: str = "*") -> str:
    """A run's decisions: stored under DECISIONS, and pushed under LIVE."""
    return f"{root}.{kind}.run.{run_id}.{name}"


def scope_key(scope: Scope) -> str:
    """One token. A label's value is the user's text, so only its digest stands in a subject."""
    copy = "all" if scope.value is None else hashlib.sha256(scope.value.encode()).hexdigest()[:24]
    return f"{scope.generation}-{scope.start_s}-{copy}"


def pools(scope: Scope) -> str:
    """Every copy in the scope's window."""
    return f"{POOLS}.{scope.name}.{scope.generation}-{scope.start_s}.*"


def pool(scope: Scope) -> str:
    return f"{POOLS}.{scope.name}.{'.'.join(scope_key(scope).rsplit('-', 1))}"


def receipt(scope: Scope, run_id: str) -> str:
    return f"{RECEIPTS}.{scope_key(scope)}.{run_id}"


def of(event: Envelope) -> str:
    match event:
        case Numbered():
            return history(event.subject, "run")
        case SnapshotTaken():
            return snapshot(event.subject)
        case StateText():
            return state(event.subject)
        case Change():
            return BUDGETS
        case PoolTaken():
            return pool(event.data.scope)
        case NoticeIssued() | AbortIssued() if basis := event.data.budget:
            kind = "notice" if isinstance(event, NoticeIssued) else "command"
            return f"{DECISIONS}.{kind}.budget.{basis.scope.name}.{scope_key(basis.scope)}-{event.data.seq}"
        case NoticeIssued():
            return decisions(event.subject, kind="notice", name=event.data.level)
        case AbortIssued():
            return decisions(event.subject, kind="command", name=event.data.reason)
    return history(event.subject, "control")
