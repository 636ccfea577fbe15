"""Liveness and readiness over HTTP, for services that serve nothing else."""

import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from spendbus.errors import SettingsError

STUCK_AFTER_S = 30


def answer_probes(host: str, port: int, last_beat_s: Callable[[], float], ready: Callable[[], bool]) -> None:
    """From a thread, so that a stuck event loop gets a "no" and not a silence. A bus that is away is not a death."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            alive = time.monotonic() - last_beat_s() < STUCK_AFTER_S
            answers = {"/healthz": alive, "/readyz": alive and ready()}
            self.send_response(404 if self.path not in answers else 200 if answers[self.path] else 503)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, format: str, *args: Any) -> None:
            """A probe every few seconds is not news."""

    try:
        server = ThreadingHTTPServer((host, port), Handler)
    except (OSError, OverflowError) as error:
        raise SettingsError(f"cannot listen on {host} port {port} ({error}); choose another with --port") from error
    threading.Thread(target=server.serve_forever, daemon=True).start()
