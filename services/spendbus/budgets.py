"""Shared budgets from Python, as `spendbus budget` manages them. docs/budgets.md describes them."""

import asyncio
import builtins
import re
import time
from collections.abc import Mapping
from typing import Literal, get_args

from msgspec.structs import replace

from spendbus.bus import streams
from spendbus.bus.connection import Bus
from spendbus.errors import BusError, SettingsError
from spendbus.operate import operator_bus, whoami
from spendbus.policy.budget_log import BudgetLog
from spendbus.policy.catalogue import Budget, Catalogue
from spendbus.policy.standing import BudgetStatus, status_of, thread_status
from spendbus.settings import amount_nano_usd, checked_labels, checked_name, checked_on_unpriced, zone_name
from spendbus_events.budgets import (
    THREAD,
    BudgetOverridden,
    BudgetRemoved,
    BudgetSet,
    Definition,
    Override,
    Period,
    Shape,
)
from spendbus_events.limits import Limits, OnUnpriced

__all__ = ["BudgetStatus", "list", "pause", "remove", "resume", "set", "show"]

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_OPENING_S = 120


async def set(
    name: str,
    *,
    limit_usd: float | None = None,
    match: Mapping[str, str] | None = None,
    per: str | None = None,
    window: Period | Literal["none"] | None = None,
    tz: str | None = None,
    grace_percent: int | None = None,
    observe: bool | None = None,
    on_unpriced: OnUnpriced | None = None,
    value: str | None = None,
) -> BudgetStatus:
    """Make a budget, or change one; what is left out stays as it is. With `value`, set that one copy's limit."""
    if not _NAME.fullmatch(name) or name == THREAD:
        raise SettingsError(f"a budget's name is up to 64 letters, digits, _ or -, and not {THREAD!r}; not {name!r}")
    limit_nano_usd = None if limit_usd is None else amount_nano_usd("the limit", limit_usd)
    shape, limits = _shape_changes(match, per, window, tz), _limit_changes(grace_percent, observe, on_unpriced)
    async with operator_bus() as bus:
        log = BudgetLog(bus)
        if value is not None:
            if shape or limits or not limit_nano_usd:
                raise SettingsError("one copy of a budget takes a limit, and nothing else")
            await _override(log, name, value, limit_nano_usd)
        else:
            limits |= {"budget_nano_usd": limit_nano_usd} if limit_nano_usd else {}
            position = await streams.end_of(bus, streams.EVENTS)

            def definition(catalogue: Catalogue) -> Definition:
                if not (budget := catalogue.budgets.get(name)) and not limit_nano_usd:
                    raise SettingsError(f"the new budget {name!r} needs a limit")
                now = budget.definition if budget else Definition(shape=Shape(), limits=Limits())
                return Definition(
                    shape=replace(now.shape, **shape),
                    limits=replace(now.limits, **limits),
                    paused=now.paused,
                    after_position=position,
                )

            await log.append(BudgetSet, name, whoami(), definition)
        return await _once_open(bus, log, name, value)


async def list() -> builtins.list[BudgetStatus]:
    async with operator_bus() as bus:
        budgets = (await BudgetLog(bus).refresh()).budgets
        return [await status_of(bus, budgets[name]) for name in sorted(budgets)]


async def show(name: str, *, value: str | None = None) -> BudgetStatus:
    """With `value`, that one copy. A thread's cap is the budget `thread`, with the thread's id as the value."""
    async with operator_bus() as bus:
        if name == THREAD and value is not None:
            return await thread_status(bus, value)
        return await status_of(bus, _found(await BudgetLog(bus).refresh(), name, value), value)


async def pause(name: str) -> BudgetStatus:
    """Running agents wait before their next call, and new runs are refused."""
    return await _set_paused(name, True)


async def resume(name: str) -> BudgetStatus:
    return await _set_paused(name, False)


async def remove(name: str, *, value: str | None = None) -> None:
    """With `value`, only that copy's own limit is removed."""
    async with operator_bus() as bus:
        if value is not None:
            await _override(BudgetLog(bus), name, value, None)
        else:
            await BudgetLog(bus).append(
                BudgetRemoved, name, whoami(), lambda catalogue: _found(catalogue, name) and None
            )


async def _set_paused(name: str, paused: bool) -> BudgetStatus:
    def definition(catalogue: Catalogue) -> Definition:
        now = _found(catalogue, name).definition
        if paused and now.limits.observe:
            raise SettingsError(
                f"the budget {name!r} only observes, so it cannot hold an agent; set --no-observe first"
            )
        return replace(now, paused=paused)

    async with operator_bus() as bus:
        await (log := BudgetLog(bus)).append(BudgetSet, name, whoami(), definition)
        return await status_of(bus, log.catalogue.budgets[name])


async def _override(log: BudgetLog, name: str, value: str, limit_nano_usd: int | None) -> None:
    def override(catalogue: Catalogue) -> Override:
        if value not in _found(catalogue, name, value).overrides and not limit_nano_usd:
            raise SettingsError(f"{value!r} has no limit of its own in the budget {name!r}")
        return Override(value=checked_name("the value", value), limit_nano_usd=limit_nano_usd)

    await log.append(BudgetOverridden, name, whoami(), override)


async def _once_open(bus: Bus, log: BudgetLog, name: str, value: str | None) -> BudgetStatus:
    deadline_s = time.monotonic() + _OPENING_S
    while not (budget := _found(await log.refresh(), name)).open:
        if time.monotonic() > deadline_s:
            raise BusError(
                f"the budget {name!r} is stored, but its earlier spend is not counted; see `spendbus status`"
            )
        await asyncio.sleep(0.02)
    return await status_of(bus, budget, value)


def _found(catalogue: Catalogue, name: str, value: str | None = None) -> Budget:
    if not (budget := catalogue.budgets.get(name)):
        raise SettingsError(f"there is no budget {name!r}; `spendbus budget list` lists them")
    if value is not None and not budget.shape.per:
        raise SettingsError(f"the budget {name!r} has no copy for each value; give it one with --per LABEL")
    return budget


def _shape_changes(
    match: Mapping[str, str] | None, per: str | None, window: str | None, tz: str | None
) -> dict[str, object]:
    changes: dict[str, object] = {}
    if match is not None:
        changes["match"] = checked_labels(dict(match))
    if per is not None:
        changes["per"] = next(iter(checked_labels({per: ""}))) if per else None
    if window is not None:
        if window not in (*get_args(Period), "none"):
            raise SettingsError(f"the window must be day, week, month or none, not {window!r}")
        changes["window"] = None if window == "none" else window
    if tz is not None:
        changes["tz"] = zone_name(tz)
    return changes


def _limit_changes(grace_percent: int | None, observe: bool | None, on_unpriced: str | None) -> dict[str, object]:
    if grace_percent is not None and (type(grace_percent) is not int or not 0 <= grace_percent <= 1000):
        raise SettingsError(f"the grace must be a whole percentage from 0 to 1000, not {grace_percent!r}")
    changes = {
        "grace_percent": grace_percent,
        "observe": None if observe is None else bool(observe),
        "on_unpriced": on_unpriced and checked_on_unpriced("on_unpriced", on_unpriced),
    }
    return {field: value for field, value in changes.items() if value is not None}
