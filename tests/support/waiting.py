import asyncio
import inspect
import time


def until(condition, timeout_s=30):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s: {inspect.getsource(condition).strip()}"
        time.sleep(0.01)
    return value


async def eventually(condition, timeout_s=30):
    """As `until`, inside an event loop. The condition may be async."""
    async with asyncio.timeout(timeout_s):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.01)
