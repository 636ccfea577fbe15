"""`spendbus serve`."""

import asyncio
import os
import time
from collections.abc import Callable
from typing import Literal

from spendbus.bus import locate
from spendbus.errors import SettingsError
from spendbus.settings import Site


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
