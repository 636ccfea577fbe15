"""Metered loops that call the simulated provider over HTTP. As a program: URL RUNS, and a line on stdin starts them."""

import asyncio
import json
import sys
from urllib.parse import urlsplit

import spendbus
from spendbus.simulator.calls import MODEL


async def ask(url, text):
    address = urlsplit(url)
    body = json.dumps({"model": MODEL, "messages": [{"role": "user", "content": text}]}).encode()
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    try:
        writer.write(
            b"POST /v1/messages HTTP/1.1\r\nconnection: close\r\ncontent-length: %d\r\n\r\n" % len(body) + body
        )
        return json.loads((await reader.read()).partition(b"\r\n\r\n")[2])
    finally:
        writer.close()


async def call_once(run, url, **how):
    async with run.call(**how) as call:
        reply = await ask(url, " ".join([run.run_id, *call.notices]))
        call.record(model=reply["model"], usage=reply["usage"])


async def work(url, calls=sys.maxsize, *, ready=None, **options):
    """The run's outcome. Its first call waits for `ready`."""
    try:
        async with spendbus.meter(**{"timeout_s": 60} | options) as run:
            if ready:
                await ready()
            for _ in range(calls):
                await call_once(run, url)
    except spendbus.RunStopped as stop:
        return stop.outcome
    return run.outcome


async def _main(url, count):
    started, go = asyncio.Barrier(count + 1), asyncio.Event()

    async def ready():
        await started.wait()
        await go.wait()

    working = asyncio.gather(*(work(url, ready=ready) for _ in range(count)))
    await started.wait()
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.readline)
    go.set()
    print(json.dumps([outcome.reason for outcome in await working]))


if __name__ == "__main__":
    asyncio.run(_main(sys.argv[1], int(sys.argv[2])))
