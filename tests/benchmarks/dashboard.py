"""The dashboard on a full bus, and what its viewers cost. As a program: PORT, and it views until stdin ends."""

import asyncio
import itertools
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import psutil

from spendbus.bus import lag, streams
from spendbus_events import runs, subjects
from spendbus_events.limits import Limits
from spendbus_events.usage import Usage
from tests.benchmarks.harness import Figure, own_bus, percentile
from tests.benchmarks.shared import _append, _envelope, _past_run, _settled, _sync, _unsynced
from tests.support import commands
from tests.support.dashboard import VIEW, Dashboard, chromium

LIVE_RUNS = 1_000
PAST_RUNS = 100_000
VIEWERS = 50
SAMPLES = 60
LOADS = 5
_TICK_S, _RUNS_A_TICK = 0.05, 10
_DOLLAR = 10**9
_PAGE_ASKS = ("/api/spend?by=model&range=24h", "/api/budgets?limit=20")
_SEEN_AT = """([selector, text]) => { window.seen = new Promise((resolve) => {
  const look = () => document.querySelector(selector)?.textContent.startsWith(text) && (watch.disconnect(), true)
  const watch = new MutationObserver(() => look() && requestAnimationFrame(() => resolve(Date.now())))
  watch.observe(document, { subtree: true, childList: true })
}) }"""


def measure():
    with own_bus() as folder, _unsynced(folder / "cluster") as cluster:
        cluster.start(*streams.SERVICES)
        asyncio.run(_fill(cluster))
        cluster.kill(*streams.SERVICES)
        cluster.processes["nats"].terminate()
        cluster.processes.pop("nats").wait()
        _sync(cluster, "always")
        cluster.start("nats", *streams.SERVICES)
        began_s = time.perf_counter()
        with Dashboard(cluster.environment("service")) as web:
            yield Figure("the web service's start", time.perf_counter() - began_s, "{:.1f} s")
            yield from asyncio.run(_figures(cluster, web))


async def _fill(cluster):
    async with await cluster.connect("admin") as bus:
        await _append(bus, (event for number in range(PAST_RUNS) for event in _past_run(number, 100)))
        await _settled(bus)


class _Fleet:
    def __init__(self, bus):
        self.bus = bus
        self._seqs = {}
        self._turns = itertools.cycle(f"live-{number}" for number in range(LIVE_RUNS))

    def event(self, kind, run_id, data):
        seq = self._seqs[run_id] = self._seqs.get(run_id, 0) + 1
        return kind(**_envelope(run_id, seq), seq=seq, data=data)

    def started(self, run_id):
        start = runs.Start(limits=Limits(budget_nano_usd=100 * _DOLLAR), labels={"team": f"team-{run_id[-1]}"})
        return self.event(runs.RunStarted, run_id, start)

    def spent(self, run_id, nano_usd):
        usage = Usage(model_key="m", cost_nano_usd=nano_usd, cost_source="provider")
        return self.event(runs.UsageReported, run_id, usage)

    async def start(self):
        await _append(self.bus, map(self.started, itertools.islice(self._turns, LIVE_RUNS)))

    async def report(self, count):
        turns = itertools.islice(self._turns, count)
        await _append(self.bus, [self.spent(run_id, self._seqs[run_id] * 10**7) for run_id in turns])

    async def work(self):
        while True:
            await asyncio.gather(self.report(_RUNS_A_TICK), asyncio.sleep(_TICK_S))


async def _figures(cluster, web):
    async with await cluster.connect("admin") as bus:
        await asyncio.to_thread(_set_budget, cluster)
        await (fleet := _Fleet(bus)).start()
        await _settled(bus)
        working = asyncio.create_task(fleet.work())
        with ThreadPoolExecutor(1) as pool:
            loop = asyncio.get_running_loop()
            loads_s, delays_s = await loop.run_in_executor(pool, _look, web, fleet, loop)
        none_s, none_bytes = await _abort_s_and_bytes(fleet, web, "alone")
        command = [sys.executable, "-m", "tests.benchmarks.dashboard", str(web.port)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as viewers:
            assert await asyncio.to_thread(viewers.stdout.readline) == "ready\n"
            many_s, many_bytes = await _abort_s_and_bytes(fleet, web, "watched")
            stalled, _ = await asyncio.to_thread(viewers.communicate)
        assert viewers.returncode == 0
        assert len(web.get("/api/runs?state=running&limit=1000")["runs"]) == LIVE_RUNS
        working.cancel()
    return [
        Figure("page load, slowest", max(loads_s), "{:.2f} s", 1),
        Figure("event to page, median", median(delays_s) * 1000, "{:.0f} ms", 250),
        Figure("event to page, 95th percentile", percentile(delays_s, 95) * 1000, "{:.0f} ms", 250),
        Figure("usage to abort, no viewer", none_s * 1000, "{:.1f} ms"),
        Figure(f"usage to abort, {VIEWERS} viewers", many_s * 1000, "{:.1f} ms"),
        Figure("usage to abort, ratio", many_s / none_s, "{:.2f}", 1.5),
        Figure("web service's RSS, no viewer", none_bytes / 1e6, "{:.0f} MB"),
        Figure(f"web service's RSS, {VIEWERS} viewers", many_bytes / 1e6, "{:.0f} MB"),
        Figure("web service's RSS, ratio", many_bytes / none_bytes, "{:.2f}", 1.5),
        Figure("the stalled viewer", stalled.strip()),
    ]


def _set_budget(cluster):
    done = commands.spendbus("budget", "set", "org", "--limit", 10**6, env=cluster.environment("operator"))
    assert done.returncode == 0, done.stderr


def _look(web, fleet, loop):
    def publish(*events):
        asyncio.run_coroutine_threadsafe(_append(fleet.bus, events), loop).result()

    loads_s, delays_s = [], []
    with chromium() as browser:
        for _ in range(LOADS):
            for earlier in browser.contexts:
                earlier.close()
            page = browser.new_page()
            page.add_init_script(f"({_SEEN_AT})(['#status', 'Live'])")
            page.goto(web.link(VIEW))
            loads_s.append(page.evaluate("seen.then((at) => at - performance.timeOrigin)") / 1000)
        publish(fleet.started("shown"))
        for cents in range(SAMPLES):  # Above half of its budget, the run stays in the first row.
            page.evaluate(_SEEN_AT, ["[data-run=shown] .cost", f"$60.{cents:02}"])
            time.sleep(cents % 10 / 100)  # Out of step with the feed's ticks.
            began_s = time.time()
            publish(fleet.spent("shown", 60 * _DOLLAR + cents * 10**7))
            delays_s.append(page.evaluate("seen") / 1000 - began_s)
    return loads_s, delays_s


async def _abort_s_and_bytes(fleet, web, name):
    """A burst comes first, to fill what the kernel buffers for the stalled viewer."""
    process, sizes, times_s, heard = psutil.Process(web.process.pid), [], [], asyncio.Queue()
    for _ in range(10):
        await asyncio.gather(fleet.report(LIVE_RUNS), asyncio.sleep(0.5))
        sizes.append(process.memory_info().rss)
    await lag.catch_up(fleet.bus, 60)
    subscription = await fleet.bus.subscribe(f"{subjects.LIVE}.command.run.>", heard.put)
    for run_id in (f"{name}-{number}" for number in range(SAMPLES)):
        await _append(fleet.bus, [fleet.started(run_id)])
        await asyncio.sleep(0.123)
        began_s = time.perf_counter()
        await _append(fleet.bus, [fleet.spent(run_id, 120 * _DOLLAR)])
        assert run_id in (await asyncio.wait_for(heard.get(), 30)).subject
        times_s.append(time.perf_counter() - began_s)
        sizes.append(process.memory_info().rss)
    await subscription.unsubscribe()
    return median(times_s), max(sizes)


def _request(path):
    return f"GET {path} HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {VIEW}\r\n\r\n".encode()


async def _listen(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(_request("/api/events"))
    while await reader.read(2**20):
        pass
    raise AssertionError("a viewer that kept up was dropped")


async def _poll(port, after_s):
    """What the page asks for while runs are changing, at its pace."""
    await asyncio.sleep(after_s)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    while True:
        for path in _PAGE_ASKS:
            writer.write(_request(path))
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200"), head
            await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        await asyncio.sleep(1)


async def _view(port):
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        stalled.connect(("127.0.0.1", port))
        stalled.sendall(_request("/api/events"))
        async with asyncio.TaskGroup() as group:
            jobs = [job for number in range(VIEWERS - 1) for job in (_listen(port), _poll(port, number / VIEWERS))]
            tasks = list(map(group.create_task, jobs))
            print("ready", flush=True)
            await asyncio.to_thread(sys.stdin.read)
            for task in tasks:
                task.cancel()
        ends_s, tail = time.monotonic() + 3, b""
        while not tail.endswith(b"\r\n0\r\n\r\n") and time.monotonic() < ends_s:
            tail = tail[-8:] + stalled.recv(2**20)
        print("dropped" if tail.endswith(b"\r\n0\r\n\r\n") else "kept")


if __name__ == "__main__":
    asyncio.run(_view(int(sys.argv[1])))
