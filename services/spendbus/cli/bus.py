"""`spendbus status`, `stop` and `provision`."""

from typing import Annotated

import pytimeparse2
from cyclopts import Parameter, validators

from spendbus import health
from spendbus.bus import embedded, locate, streams
from spendbus.cli.output import print_json, print_table, say
from spendbus.errors import SettingsError
from spendbus.settings import Site


async def status(*, json: bool = False) -> int:
    """Show the bus, and each service's health and lag. It starts nothing. The exit status is 1 if something is wrong.

    Args:
        json: Print the status as JSON.
    """
    site = Site.from_environment()
    endpoint = None if site.nats_url else embedded.find(site.home)
    if site.nats_url or endpoint:
        async with await locate.connect(site, "operator") as bus:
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
