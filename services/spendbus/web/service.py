"""The web service: one HTTP server, which stays up while its connection to the bus comes and goes."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import uvicorn
from starlette.routing import Route

from spendbus import serve
from spendbus.bus import locate
from spendbus.errors import SettingsError
from spendbus.settings import Site
from spendbus.web.access import Access
from spendbus.web.api import application
from spendbus.web.feed import Feed
from spendbus.web.metrics import Metrics, namespace_from_environment
from spendbus.web.webhooks import Endpoint, Webhooks


class _Server(uvicorn.Server):
    def capture_signals(self) -> Any:
        return nullcontext()  # They are the caller's.


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise SettingsError(f"cannot listen on {host} port {port} ({error}); choose another with --port") from error


async def run(
    site: Site, access: Access, listener: socket.socket, stopping: asyncio.Event, on_ready: Callable[[str], None]
) -> None:
    """Until `stopping` is set. `on_ready` gets the service's URL."""
    host, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    feed = Feed()
    endpoint = Endpoint.from_environment()
    metrics = Metrics(feed, namespace_from_environment(), webhooks=endpoint is not None)
    services = [serve.Service("web", metrics.start, url)]
    if endpoint:
        services.insert(0, serve.Service("webhooks", Webhooks(endpoint).start))
    app = application(feed, access, [Route("/metrics", metrics.page)])
    server = _Server(uvicorn.Config(app, log_level="error", lifespan="off", timeout_graceful_shutdown=2, ws="none"))
    ready, began = asyncio.Event(), False

    async def serve_http() -> None:
        nonlocal began
        await ready.wait()
        began = True
        on_ready(url)
        await server.serve([listener])

    http = asyncio.create_task(serve_http())
    try:
        await serve.serve(services, lambda: locate.connect(site, "service"), stopping, ready)
    finally:
        server.should_exit = True
        feed.dismiss_viewers()
        if began:
            await http
        http.cancel()
