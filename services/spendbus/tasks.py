"""Running coroutines side by side."""

import asyncio
from collections.abc import Coroutine
from typing import Any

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
