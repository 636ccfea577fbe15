"""Which stored messages count as events. Pure, so that the projector and replay set aside the same ones."""

from spendbus_events import codec, subjects
from spendbus_events.envelope import Envelope

MAX_AHEAD_S = 24 * 3600
MAX_EVENT_BYTES = 128 * 1024


def take_in(subject: str, data: bytes, stored_at_s: float) -> Envelope:
    """The message's event. Raises Undecodable for one to set aside."""
    if len(data) > MAX_EVENT_BYTES:
        raise codec.Undecodable(f"it is {len(data):,} bytes, and an event has at most {MAX_EVENT_BYTES:,}")
    event = codec.decode(data)
    if not subjects.is_run_id(event.subject) or subject != subjects.of(event):
        raise codec.Undecodable(f"the event does not belong on {subject}")
    if not 0 <= event.time.timestamp() <= stored_at_s + MAX_AHEAD_S:
        raise codec.Undecodable(f"its time, {event.time.isoformat()}, is before 1970 or over a day ahead of the bus")
    return event
