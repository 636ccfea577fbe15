"""Who may ask the web service for what."""

import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOOPBACK = frozenset({"127.0.0.1", "localhost", "::1"})
_PROBES = ("/healthz", "/readyz")
_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]


@dataclass(frozen=True)
class Access:
    view_token: str
    abort_token: str | None
    """It may view too. Without one, nobody can abort."""
    hosts: frozenset[str] = LOOPBACK


class Guard:
    """The page's own files and the probes hold no data, and need no token. All else does."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        refusal = self._refusal(scope)
        app = JSONResponse({"error": refusal[1]}, refusal[0]) if refusal else self._app
        await app(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> tuple[int, str] | None:
        path, headers = scope["path"], Headers(scope=scope)
        if path in _PROBES:
            return None
        host, origin = headers.get("host", ""), headers.get("origin")
        # A scraper comes by a replica's address, and a foreign page that was pointed here has no token to show.
        if path != "/metrics" and _hostname(host) not in self._access.hosts:
            return 403, "this Host is not allowed; add it to SPENDBUS_WEB_HOSTS"
        if origin is not None and origin.partition("://")[2] != host:
            return 403, "requests from another origin are not allowed"
        if path == "/" or path.startswith("/static/"):
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        may_view, may_abort = (
            scheme.lower() == "bearer" and bool(each) and secrets.compare_digest(token.encode(), (each or "").encode())
            for each in (self._access.view_token, self._access.abort_token)
        )
        scope["may_abort"] = may_abort
        if not (may_view or may_abort):
            return 401, "send a token, as `Authorization: Bearer TOKEN`"
        if scope["method"] not in ("GET", "HEAD") and not may_abort:
            return 403, "this token may only view"
        return None


def _hostname(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None
