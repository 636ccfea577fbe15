"""`spendbus status`, `stop`, `serve` and `provision`."""

import asyncio
import os
import time
from collections.abc import Callable
from typing import Annotated, Literal

import pytimeparse2
from cyclopts import Parameter, validators

from spendbus import health
from spendbus.bus import embedded, locate, streams
from spendbus.cli.output import print_json, print_table, say
from spendbus.errors import SettingsError
from spendbus.operate import operator_bus
from spendbus.settings import Site


async def status(*, json: bool = False) -> int:
    """Show the bus, and each service's health and lag. It starts nothing. The exit status is 1 if something is wrong.

    Args:
        json: Print the status as JSON.
    """
    site = Site.from_environment()
    endpoint = None if site.nats_url else embedded.find(site.home)
    if site.nats_url or endpoint:
        async with operator_bus() as bus:
            found = await health.status(
                bus, "embedded" if endpoint else "cluster", endpoint.websocket_url if endpoint else None
            )
    else:
        found = health.not_running()
    if json:
        print_json(found)
    elif found.nats_url:
        rows = [("bus", f"{found.nats_url} ({found.mode})")]
        if found.websocket_url:
            rows.append(("websocket", found.websocket_url))
        for name, service in found.services.items():
            state = "up" if service.healthy else "DOWN"
            rows.append((name, f"{state}, lag {service.lag:,}"))
        if found.dashboard_url:
            rows += [("dashboard", found.dashboard_url), ("metrics", found.metrics_url or "")]
        print_table(None, [*rows, ("events", f"{found.events:,} stored, {found.set_aside:,} set aside")])
    else:
        print("The embedded bus is not running. The next command that needs it will start it.")
    for problem in found.problems if not json else ():
        say(f"problem: {problem}")
    return 1 if found.problems else 0


def stop() -> None:
    """Stop the embedded bus. What it stored is kept, and a run that is still live starts it again."""
    stopped = embedded.stop(Site.from_environment().home)
    say("Stopped the embedded bus." if stopped else "The embedded bus was not running.")


async def serve(
    service: Literal["ledger", "policy", "web", "all"], /, *, host: str = "127.0.0.1", port: int | None = None
) -> None:
    """Run a service against the bus at SPENDBUS_NATS_URL, until SIGTERM. Any number of replicas may run.

    Args:
        service: Which one. `all` includes web if SPENDBUS_VIEW_TOKEN is set.
        host: The address to listen on. Default: 127.0.0.1.
        port: Web's port, 8321 by default. For another service, a port for /healthz and /readyz.
    """
    from spendbus import serve as serving

    site = Site.from_environment()
    if not site.nats_url:
        raise SettingsError("serve needs SPENDBUS_NATS_URL; the embedded bus runs its services by itself")
    stopping, jobs = serving.on_termination(), []
    if service == "web" or (service == "all" and os.environ.get("SPENDBUS_VIEW_TOKEN")):
        from spendbus.cli.dashboard import PORT, access_for
        from spendbus.web import service as web

        access = access_for(host, generate=False)
        jobs.append(web.run(site, access, web.listen(host, PORT if port is None else port), stopping, lambda _: None))
    if core := [each for each in serving.CORE if service in (each.name, "all")]:
        ready = asyncio.Event()
        if port is not None and not jobs:
            _answer_probes(host, port, lambda: ready.is_set() and not stopping.is_set())
        jobs.append(serving.serve(core, lambda: locate.connect(site, "service"), stopping, ready))
    await asyncio.gather(*jobs)


def _answer_probes(host: str, port: int, ready: Callable[[], bool]) -> None:
    from spendbus.probes import answer_probes

    beat_s = 0.0

    def beat() -> None:
        nonlocal beat_s
        beat_s = time.monotonic()
        asyncio.get_running_loop().call_later(1, beat)

    beat()
    answer_probes(host, port, lambda: beat_s, ready)


async def provision(
    *,
    replicas: Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=5))] = None,
    retention: str | None = None,
) -> None:
    """Make the streams and consumers. Safe to repeat.

    Args:
        replicas: Copies of each stream. Default: as it is now; for a new stream 3 in a cluster, else 1.
        retention: How long to keep events and saved state, such as 400d, or `none` for ever. Default: as it is now.
    """
    retention_s = _retention_s(retention)
    async with await locate.connect(Site.from_environment(), "operator") as bus:
        await streams.provision(bus, replicas, retention_s)
    say(f"The streams and consumers at {bus.address} are ready.")


def _retention_s(text: str | None) -> float | None:
    if text is None or text == "none":
        return None if text is None else 0
    seconds = pytimeparse2.parse(text)
    # Any shorter, and an outage of the ledger could outlast the events that it has yet to fold.
    if not isinstance(seconds, (int, float)) or not 7 * 86400 <= seconds <= 36_500 * 86400:
        raise SettingsError(f"--retention must be `none`, or a duration from 7d to 36500d, not {text!r}")
    return seconds
