"""The Messages API on loopback."""

import json
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from spendbus.simulator.calls import Call, Reply, Request, Script


class Provider(ThreadingHTTPServer):
    """Answers with `script` while it is open as a context manager."""

    request_queue_size = 256

    def __init__(self, script: Script) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script
        self.calls: list[Call] = []
        self.closed = threading.Event()
        self._turns: Counter[str] = Counter()
        self._lock = threading.Lock()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}"

    @property
    def bill_nano_usd(self) -> int:
        return sum(call.reply.billed.cost_nano_usd for call in self.calls)

    @property
    def bill_usd(self) -> float:
        return self.bill_nano_usd / 1e9

    def answer(self, request: Request) -> Reply:
        with self._lock:
            request.turn = self._turns[request.agent]
            self._turns[request.agent] += 1
            reply = self.script(request)
            if reply.status == 200:
                self.calls.append(Call(request, reply, time.monotonic()))
        return reply

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.closed.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Provider
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # A stopped agent hangs up mid-call.
            super().handle()

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        if not self.path.partition("?")[0].endswith("/messages"):
            return self._refuse(404, "not_found_error")
        request = Request(json.loads(body))
        reply = self.server.answer(request)
        if reply.status != 200:
            return self._refuse(reply.status, "authentication_error" if reply.status == 401 else "api_error")
        message = _message(request, reply)
        if not request.body.get("stream"):
            self.server.closed.wait(reply.delay_s)
            self._begin(200, "application/json", payload := json.dumps(message).encode())
            self.wfile.write(payload)
            return None
        first, *rest = (f"event: {e['type']}\ndata: {json.dumps(e)}\n\n".encode() for e in _stream(message))
        self._begin(200, "text/event-stream", first + b"".join(rest))
        self.wfile.write(first)
        self.server.closed.wait(reply.delay_s)
        self.wfile.write(b"".join(rest))
        return None

    def _begin(self, status: int, content_type: str, payload: bytes) -> None:
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(payload)))
        self.send_header("request-id", f"req_{uuid.uuid4().hex}")
        self.end_headers()

    def _refuse(self, status: int, kind: str) -> None:
        payload = json.dumps({"type": "error", "error": {"type": kind, "message": f"simulated {kind}"}}).encode()
        self._begin(status, "application/json", payload)
        self.wfile.write(payload)

    def log_message(self, format: str, *args: Any) -> None:
        """The bill is the log."""


def _message(request: Request, reply: Reply) -> dict[str, Any]:
    billed = reply.billed
    text = [{"type": "text", "text": reply.text}] if reply.text else []
    uses = [
        {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": name, "input": arguments}
        for name, arguments in reply.tools
    ]
    return {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": [*text, *uses],
        "stop_reason": reply.stop_reason or ("tool_use" if uses else "end_turn"),
        "stop_sequence": None,
        "usage": {
            "input_tokens": billed.input,
            "output_tokens": billed.output,
            "cache_read_input_tokens": billed.cache_read,
            "cache_creation_input_tokens": billed.cache_write_5m + billed.cache_write_1h,
            "cache_creation": {
                "ephemeral_5m_input_tokens": billed.cache_write_5m,
                "ephemeral_1h_input_tokens": billed.cache_write_1h,
            },
        },
    }


def _stream(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """As from the real API, the true output count comes only at the end."""
    opening = {"content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 1}}
    yield {"type": "message_start", "message": message | opening}
    for index, block in enumerate(message["content"]):
        if block["type"] == "text":
            empty, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            empty = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": message["stop_reason"], "stop_sequence": None},
        "usage": {"output_tokens": message["usage"]["output_tokens"]},
    }
    yield {"type": "message_stop"}
