"""Where each message goes."""

import re
import zlib

from spendbus_events.decisions import AbortIssued, NoticeIssued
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
LIVE = "spendbus.v1.live"
ASK = "spendbus.v1.ask"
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


def state(run_id: str) -> str:
    return f"{STATE}.{run_id}"


def decisions(run_id: str, root: str = DECISIONS, kind: str = "*", name: str = "*") -> str:
    """A run's decisions: stored under DECISIONS, and pushed under LIVE."""
    return f"{root}.{kind}.run.{run_id}.{name}"


def of(event: Envelope) -> str:
    match event:
        case Numbered():
            return history(event.subject, "run")
        case SnapshotTaken():
            return snapshot(event.subject)
        case StateText():
            return state(event.subject)
        case NoticeIssued():
            return decisions(event.subject, kind="notice", name=event.data.level)
        case AbortIssued():
            return decisions(event.subject, kind="command", name=event.data.reason)
    return history(event.subject, "control")
