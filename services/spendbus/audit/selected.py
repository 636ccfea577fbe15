"""The snapshots of the runs that a selection touches."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime

from spendbus.audit.spend import Selection
from spendbus.bus import pull, streams
from spendbus.bus.connection import Bus
from spendbus.ledger import store
from spendbus.ledger.intake import MAX_AHEAD_S
from spendbus_events import subjects
from spendbus_events.snapshots import Snapshot


async def selected_runs(bus: Bus, selection: Selection) -> AsyncIterator[list[Snapshot]]:
    """Each once. With a start time, it reads only the snapshots that were written since."""
    if selection.run_ids:
        yield list(filter(selection.touches, [await store.refolded(bus, each) for each in sorted(selection.run_ids)]))
        return
    since = selection.since_s and datetime.fromtimestamp(max(0, selection.since_s - MAX_AHEAD_S), UTC)
    seen: set[str] = set()
    async for batch in pull.read(bus, streams.SNAPSHOTS, f"{subjects.SNAPSHOTS}.*.*", since=since or None):
        # A live run's snapshot comes again each time that it is rewritten.
        fresh = {each.subject: each.data for each in batch if each.subject not in seen}
        seen.update(fresh)
        yield list(filter(selection.touches, await store.snapshots_in(bus, fresh.items())))
