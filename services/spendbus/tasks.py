"""Running coroutines side by side."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import anyio

Loop = Coroutine[Any, Any, None]


async def until_first_ends(*loops: Coroutine[Any, Any, Any]) -> None:
    """Run these together. When one ends, the rest are cancelled and its error, if any, is raised as it is."""
    tasks = [asyncio.create_task(loop) for loop in loops]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def despite_cancellation(finish: Callable[[], Loop]) -> None:
    """Run a clean-up that is safe to repeat to its end. A cancellation meanwhile is raised afterwards."""
    cancelled = None
    with anyio.CancelScope(shield=True):
        while True:
            try:
                await finish()
                break
            except asyncio.CancelledError as error:
                cancelled = error
    if cancelled:
        raise cancelled
