"""`spendbus dashboard`, and the settings that it shares with `serve web`."""

import asyncio
import os
import secrets
import sys
import webbrowser

from spendbus import serve
from spendbus.errors import SettingsError
from spendbus.settings import Site
from spendbus.web import service
from spendbus.web.access import LOOPBACK, Access

PORT = 8321
_SHORTEST_TOKEN = 16


async def dashboard(*, host: str = "127.0.0.1", port: int = PORT, no_browser: bool = False) -> None:
    """Serve the live page, its API and metrics, until Ctrl-C.

    Args:
        host: The address to listen on. Default: 127.0.0.1.
        port: Default: 8321. 0 picks a free one.
        no_browser: Do not open the page.
    """
    await show(Site.from_environment(), host, port, serve.on_termination(), browser=not no_browser)


async def show(site: Site, host: str, port: int, stopping: asyncio.Event, *, browser: bool) -> None:
    """Tokens that the environment does not give are made for this once."""
    access = access_for(host, generate=True)

    def on_ready(url: str) -> None:
        link = f"{url}/#token={access.abort_token or access.view_token}"
        print(f"{link}\nTo view only: {url}/#token={access.view_token}", flush=True)
        if browser and sys.stdout.isatty() and (sys.platform == "darwin" or os.environ.get("DISPLAY")):
            webbrowser.open(link)

    await service.run(site, access, service.listen(host, port), stopping, on_ready)


def access_for(host: str, *, generate: bool) -> Access:
    view, abort = map(_token, ("SPENDBUS_VIEW_TOKEN", "SPENDBUS_ABORT_TOKEN"))
    if generate and not view:
        view, abort = secrets.token_urlsafe(24), abort or secrets.token_urlsafe(24)
    if not view:
        raise SettingsError("the web service needs SPENDBUS_VIEW_TOKEN; make one with: openssl rand -hex 24")
    if view == abort:
        raise SettingsError("SPENDBUS_VIEW_TOKEN and SPENDBUS_ABORT_TOKEN must differ")
    hosts = {name.strip().lower() for name in os.environ.get("SPENDBUS_WEB_HOSTS", "").split(",") if name.strip()}
    return Access(view, abort, LOOPBACK | hosts | {host})


def _token(variable: str) -> str | None:
    token = os.environ.get(variable, "").strip()
    if token and (
        len(token) < _SHORTEST_TOKEN or not token.replace("-", "").replace("_", "").isalnum() or not token.isascii()
    ):
        raise SettingsError(f"{variable} must be at least {_SHORTEST_TOKEN} letters, digits, _ or -")
    return token or None
