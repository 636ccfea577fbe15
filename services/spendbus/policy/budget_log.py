"""The log of budget changes on the bus, and the catalogue that it folds to."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, cast

from spendbus.bus import pull, streams
from spendbus.bus.connection import Bus, Write
from spendbus.log import logger
from spendbus.policy.catalogue import Catalogue
from spendbus_events import codec, subjects
from spendbus_events.budgets import Change

SOURCE = "spendbus/budgets"


class BudgetLog:
    def __init__(self, bus: Bus) -> None:
        self.catalogue = Catalogue()
        self._bus = bus
        self._position = 0

    async def refresh(self) -> Catalogue:
        """It then holds every change that was stored before this call."""
        [last] = await self._bus.last(streams.BUDGETS, [subjects.BUDGETS])
        if last and last.position == self._position + 1:
            self._take(last.position, last.data)
        elif last and last.position > self._position:
            async for batch in pull.read(
                self._bus, streams.BUDGETS, subjects.BUDGETS, from_position=self._position + 1
            ):
                for delivery in batch:
                    self._take(delivery.position, delivery.data)
        return self.catalogue

    async def append(self, kind: type[Change], name: str, by: str, data: Callable[[Catalogue], object]) -> None:
        """`data` makes the payload from the catalogue as it stands, and is asked again if that has moved on."""
        while True:
            payload = data(await self.refresh())
            revision = self._position + 1
            fields: dict[str, Any] = {} if payload is None else {"data": payload}
            envelope = {"id": f"budgets:{revision}", "source": SOURCE, "subject": name, "time": datetime.now(UTC)}
            encoded = codec.encode(kind(**fields | cast(Any, envelope), revision=revision, by=by))
            [position] = await self._bus.append([Write(subjects.BUDGETS, encoded, after=self._position)])
            if position:
                return self._take(position, encoded)

    def _take(self, position: int, data: bytes) -> None:
        if position > self._position:
            self._position = position
            if isinstance(change := codec.readable(data), Change):
                self.catalogue.evolve(change)
            elif change is None:  # The log denies deletes, so failing here would stop every run for good.
                logger().warning("budget_change_unreadable", position=position)
