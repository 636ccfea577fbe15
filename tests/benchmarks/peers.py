"""spendbus beside the LiteLLM proxy and the SDK's own ceiling, on the same work.

LiteLLM is installed into a temporary environment, unless `litellm` is on PATH.
"""

import asyncio
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path

import claude_agent_sdk as sdk
import httpx
import psutil

import spendbus
from spendbus.bus import embedded, server
from spendbus.simulator.agents import PROMPT, Team
from spendbus.simulator.calls import MODEL, Billed, Reply
from spendbus.simulator.provider import Provider
from tests.benchmarks.harness import Figure, own_bus, percentile
from tests.support.waiting import until
from tests.support.world import World

LITELLM = "litellm[proxy]==1.108.22"
KEY = "sk-a-dummy-key-for-the-benchmark"
CALL = Billed(input=2000, output=1600, cache_read=0)
CALL_USD, LIMIT_USD, CALLERS = 0.03, 1.15, 50
BODY = json.dumps({"model": MODEL, "max_tokens": 2000, "messages": [{"role": "user", "content": "Go on."}]}).encode()


def measure():
    with own_bus() as folder:
        binary = _litellm(folder)
        asyncio.run(spendbus.budgets.set("large", limit_usd=1e6, match={"team": "large"}))
        with _provider(0) as (port, _), _proxy(binary, folder, port, 1e6) as (proxy_port, proxy_pid):
            ours, theirs = _rss(embedded.find(Path(os.environ["SPENDBUS_HOME"])).pid), _rss(proxy_pid)
            yield Figure("idle memory, spendbus / LiteLLM", f"{ours / 1e6:.0f} / {theirs / 1e6:.0f} MB")
            yield Figure("idle memory, ratio", ours / theirs, "{:.2f}", 1 / 3)
            sides = partial(_plain, port), partial(_governed, port, "large"), partial(_plain, proxy_port)
            for name, pause_s in (("5 ms between calls", 0.005), ("back to back", 0)):
                bare, governed, proxied = asyncio.run(_call_times_s(sides, pause_s))
                for percent in (50, 99):
                    ours, theirs = (
                        percentile(each, percent) - percentile(bare, percent) for each in (governed, proxied)
                    )
                    yield Figure(f"added, p{percent}, {name}", f"{ours * 1000:.2f} / {theirs * 1000:.2f} ms")
                    yield Figure(f"added, p{percent}, {name}, ratio", ours / theirs, "{:.3f}", 1 / 10)
            bare, ours, theirs = (asyncio.run(_calls_a_second(side)) for side in sides)
            yield Figure(
                "calls a second, ungoverned / spendbus / LiteLLM", f"{bare:,.0f} / {ours:,.0f} / {theirs:,.0f}"
            )
            yield Figure("time for a call at full load, ratio", theirs / ours, "{:.3f}", 1 / 20)
        asyncio.run(spendbus.budgets.set("small", limit_usd=1, match={"team": "small"}))
        with _provider(0.2) as (port, calls):
            asyncio.run(_until_refused(partial(_governed, port, "small")))
            yield Figure("50 callers, calls past the limit, spendbus", calls.value - LIMIT_USD / CALL_USD, "{:.1f}", 1)
        with _provider(0.2) as (port, calls), _proxy(binary, folder, port, LIMIT_USD) as (proxy_port, _):
            asyncio.run(_until_refused(partial(_plain, proxy_port)))
            yield Figure("50 callers, calls past the limit, LiteLLM", calls.value - LIMIT_USD / CALL_USD, "{:.1f}")
        for background in (False, True):
            shape = "background" if background else "foreground"
            ours, theirs = (
                asyncio.run(_overshoot_usd(folder / f"{shape}-{side}", background, side)) for side in (True, False)
            )
            yield Figure(f"20 {shape} subagents, spendbus / max_budget_usd", f"${ours:.2f} / ${theirs:.2f}")
            yield Figure(f"20 {shape} subagents, calls past the limit", ours / CALL_USD, "{:.1f}", 1)
            yield Figure(f"20 {shape} subagents, ratio", ours / theirs, "{:.3f}", 1 / 10)


def _litellm(folder):
    if found := shutil.which("litellm"):
        return found
    subprocess.run(["uv", "venv", "--quiet", "--python", sys.executable, folder / "litellm"], check=True)
    subprocess.run(["uv", "pip", "install", "--quiet", "--python", folder / "litellm/bin/python", LITELLM], check=True)
    return folder / "litellm/bin/litellm"


def _rss(pid):
    process = psutil.Process(pid)
    return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])


async def _serve(delay_s, port, calls):
    """One reply of the simulator's, over and over. A real provider takes none of the cores that are measured."""
    with Provider(lambda _: Reply("Done.", billed=CALL)) as provider:
        reply = httpx.post(f"{provider.url}/v1/messages", content=BODY, trust_env=False).content
    answer = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(reply), reply)

    async def converse(reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                await _message(reader)
                calls.value += 1
                if delay_s:
                    await asyncio.sleep(delay_s)
                writer.write(answer)

    listener = await asyncio.start_server(converse, "127.0.0.1", 0)
    port.value = listener.sockets[0].getsockname()[1]
    await listener.serve_forever()


async def _message(reader):
    headers = (await reader.readuntil(b"\r\n\r\n")).lower()
    return headers, await reader.readexactly(int(headers.partition(b"content-length:")[2].split()[0]))


@contextmanager
def _provider(delay_s):
    """In a process of its own. Gives its port, and the count of the calls that it has billed."""
    port, calls = multiprocessing.RawValue("i"), multiprocessing.RawValue("i")
    process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(_serve(delay_s, port, calls)))
    process.start()
    try:
        yield until(lambda: port.value), calls
    finally:
        process.kill()
        process.join()


@contextmanager
def _proxy(binary, folder, provider_port, budget_usd):
    """With no database, its budget is kept in the memory of one worker."""
    model = {"model": f"anthropic/{MODEL}", "api_base": f"http://127.0.0.1:{provider_port}", "api_key": "dummy"}
    config = {
        "model_list": [{"model_name": MODEL, "litellm_params": model}],
        "general_settings": {"master_key": KEY},
        "litellm_settings": {"telemetry": False},
        "router_settings": {"provider_budget_config": {"anthropic": {"budget_limit": budget_usd, "time_period": "1d"}}},
    }
    (path := folder / "litellm.yaml").write_text(json.dumps(config))
    port = server.free_port()
    environment = os.environ | {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOG": "ERROR",
        "LITELLM_MODE": "PRODUCTION",
    }
    command = [binary, "--config", path, "--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def alive():
        assert process.poll() is None, "LiteLLM did not start"
        with suppress(httpx.HTTPError):
            return httpx.get(f"http://127.0.0.1:{port}/health/liveliness", trust_env=False, verify=False).is_success

    try:
        until(alive, timeout_s=180)
        yield port, process.pid
    finally:
        process.kill()
        process.wait()


class _Refused(Exception):
    pass


@asynccontextmanager
async def _plain(port):
    """The least that a client can do, so that its own time hides nothing."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /v1/messages HTTP/1.1\r\nhost: 127.0.0.1\r\nx-api-key: {KEY}\r\ncontent-type: application/json\r\n"
    request = f"{head}content-length: {len(BODY)}\r\n\r\n".encode() + BODY

    async def call():
        writer.write(request)
        headers, body = await _message(reader)
        if headers.split()[1] != b"200":
            assert b"budget" in body.lower() or headers.split()[1] == b"429", body
            raise _Refused
        return json.loads(body)

    try:
        yield call
    finally:
        writer.close()


@asynccontextmanager
async def _governed(port, team):
    async with _plain(port) as ask, spendbus.meter(budget_usd=1e5, labels={"team": team}) as run:

        async def call():
            async with run.call() as metered:
                reply = await ask()
                metered.record(model=reply["model"], usage=reply["usage"])

        yield call


async def _call_times_s(sides, pause_s, rounds=20, calls=100):
    """The sides take turns, and the first round warms them up."""
    times_s = [[] for _ in sides]
    async with sides[0]() as first, sides[1]() as second, sides[2]() as third:
        for _ in range(rounds + 1):
            for call, into in zip((first, second, third), times_s, strict=True):
                for _ in range(calls):
                    began_s = time.perf_counter()
                    await call()
                    into.append(time.perf_counter() - began_s)
                    await asyncio.sleep(pause_s)
    return [each[calls:] for each in times_s]


async def _calls_a_second(side, length_s=20):
    async def caller():
        count = 0
        async with side() as call:
            while time.perf_counter() < began_s + length_s:
                await call()
                count += 1
        return count

    began_s = time.perf_counter()
    return sum(await asyncio.gather(*(caller() for _ in range(CALLERS)))) / (time.perf_counter() - began_s)


async def _until_refused(side):
    async def caller():
        with suppress(_Refused, spendbus.BudgetExceeded):
            async with side() as call:
                for _ in range(100):
                    await call()

    await asyncio.gather(*(caller() for _ in range(CALLERS)))


async def _overshoot_usd(folder, background, governed):
    with World(folder) as world, suppress(spendbus.BudgetExceeded, sdk.ResultError):
        provider = world.script(Team(20, background, delay_s=0.2))
        if governed:
            messages = spendbus.query(prompt=PROMPT, options=world.options(), budget_usd=1)
        else:
            messages = sdk.query(prompt=PROMPT, options=world.options(max_budget_usd=LIMIT_USD))
        async for _ in messages:
            pass
    return provider.bill_usd - LIMIT_USD
