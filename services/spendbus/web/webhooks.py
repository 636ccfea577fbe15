"""Posts notices and aborts to an endpoint. The bus holds each one until the endpoint has taken it."""

import asyncio
import base64
import hashlib
import html
import logging
import os
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

import httpx
import msgspec
from standardwebhooks.webhooks import Webhook

from spendbus.bus import pull, streams
from spendbus.bus.connection import Bus
from spendbus.errors import SettingsError
from spendbus.ledger import store
from spendbus.log import logger
from spendbus.tasks import Loop, until_first_ends
from spendbus_events import codec, subjects
from spendbus_events.decisions import Decision, NoticeIssued
from spendbus_events.money import dollars

_AT_ONCE = 64
_TIMEOUT_S = 10
_ACK_WAIT_S = 20
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.5, 300
_GIVE_UP_S = 24 * 3600
_SHORTEST_KEY_BYTES = 24
_SLACK_CHARACTERS = 3000


@dataclass(frozen=True, repr=False)
class Endpoint:
    """The URL is as secret as the key, so no message shows either."""

    url: httpx.URL
    slack: bool
    key: bytes | None

    @classmethod
    def from_environment(cls) -> Self | None:
        url, kind, secret = (
            os.environ.get(f"SPENDBUS_WEBHOOK_{name}", "").strip() for name in ("URL", "FORMAT", "SECRET")
        )
        if not url:
            return None
        if kind not in ("", "standard", "slack"):
            raise SettingsError("SPENDBUS_WEBHOOK_FORMAT must be standard or slack")
        return cls(_url(url), kind == "slack", _key(secret) if secret or kind != "slack" else None)


class Webhooks:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        logging.getLogger("httpx").setLevel(logging.WARNING)  # It logs each request's URL.

    async def start(self, bus: Bus) -> list[Loop]:
        await streams.provision_webhooks(bus, _ACK_WAIT_S, _AT_ONCE)
        return [self._run(bus)]

    async def _run(self, bus: Bus) -> None:
        # There is a sender for each message that the consumer lets out, so none waits behind a slow one.
        waiting: asyncio.Queue[pull.Delivery] = asyncio.Queue(_AT_ONCE)

        async def receive() -> None:
            async for batch in pull.consume(bus, streams.DECISIONS, streams.WEBHOOKS):
                for delivery in batch:
                    await waiting.put(delivery)

        async def send(client: httpx.AsyncClient) -> None:
            while True:
                await self._deliver(bus, client, await waiting.get())

        async with _client() as client:
            await until_first_ends(receive(), *(send(client) for _ in range(_AT_ONCE)))

    async def _deliver(self, bus: Bus, client: httpx.AsyncClient, delivery: pull.Delivery) -> None:
        decision = codec.decision_in(delivery.data)
        if decision and time.time() - delivery.stored_at_s > _GIVE_UP_S:
            logger().warning("webhook_dropped", decision=decision.id)
        elif decision:
            payload = (slack_message if self._endpoint.slack else cloud_event)(decision, await _labels(bus, decision))
            message_id = "msg_" + hashlib.sha256(delivery.subject.encode()).hexdigest()[:32]
            if failure := await self._post(client, message_id, msgspec.json.encode(payload)):
                cause, asked_s = failure
                backoff_s = _FIRST_RETRY_S * 2 ** min(delivery.attempt - 1, 16)
                delay_s = min(max(backoff_s, asked_s), _LONGEST_RETRY_S) * random.uniform(1, 1.2)
                logger().warning("webhook_failed", decision=decision.id, cause=cause, retry_in_s=round(delay_s, 1))
                return await pull.put_off(bus, delivery, delay_s)
        return await pull.acknowledge(bus, [delivery])

    async def _post(self, client: httpx.AsyncClient, message_id: str, body: bytes) -> tuple[str, int] | None:
        """On failure, the cause and the seconds that the endpoint asked to be left alone."""
        now = datetime.now(UTC)
        headers = {"content-type": "application/json", "user-agent": "spendbus", "webhook-id": message_id}
        if key := self._endpoint.key:
            headers["webhook-timestamp"] = str(int(now.timestamp()))
            headers["webhook-signature"] = Webhook(key).sign(message_id, now, body.decode())
        try:
            async with (
                asyncio.timeout(_TIMEOUT_S),
                client.stream("POST", self._endpoint.url, content=body, headers=headers) as response,
            ):
                asked = response.headers.get("retry-after", "")[:6]
                asked_s = int(asked) if asked.isdecimal() else 0
                return None if response.is_success else (f"status {response.status_code}", asked_s)
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            return type(error).__name__, 0  # Its text may hold the URL.


def cloud_event(decision: Decision, labels: Mapping[str, str]) -> dict[str, Any]:
    event: dict[str, Any] = msgspec.to_builtins(decision)
    if basis := event["data"].get("budget"):
        event["data"]["budget"] = {"scope": basis["scope"], "revision": basis["revision"]}
    if labels:
        event["data"]["labels"] = labels
    return event


def slack_message(decision: Decision, labels: Mapping[str, str]) -> dict[str, Any]:
    """Users' text goes only into a block of plain text, where Slack makes no link or mention."""
    data = decision.data
    what = decision.data.level if isinstance(decision, NoticeIssued) else f"aborted ({decision.data.reason})"
    headline = (
        f"{'Budget' if data.budget else 'Run'} {decision.subject}: {what}, "
        f"{dollars(data.total_nano_usd)} of {dollars(data.limit_nano_usd)}{' (observed only)' if data.observe else ''}"
    )
    facts = [
        ("for", data.budget.scope.value if data.budget else None),
        ("model with no price", data.model),
        ("by", None if isinstance(decision, NoticeIssued) else decision.data.by),
        *labels.items(),
    ]
    lines = [_escaped(line) for line in (headline, *(f"{name}: {value}" for name, value in facts if value))]
    while len(text := "\n".join(lines)) > _SLACK_CHARACTERS:
        lines.pop()
    block = {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}
    return {"text": _escaped(headline), "mrkdwn": False, "blocks": [block]}


def _escaped(line: str) -> str:
    return html.escape("".join(each if each.isprintable() else repr(each)[1:-1] for each in line), quote=False)


async def _labels(bus: Bus, decision: Decision) -> Mapping[str, str]:
    if decision.data.budget or not subjects.is_run_id(decision.subject):
        return {}
    [run] = await store.snapshots(bus, [decision.subject])
    return run.start.labels if run and run.start else {}


def _client() -> httpx.AsyncClient:
    try:
        return httpx.AsyncClient(timeout=_TIMEOUT_S, follow_redirects=False)
    except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
        advice = "check HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and SSL_CERT_FILE"
        raise SettingsError(f"cannot set up webhooks ({type(error).__name__}); {advice}") from None


def _url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and (url.port is None or 0 < url.port < 2**16):
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    raise SettingsError("SPENDBUS_WEBHOOK_URL must be an http:// or https:// URL with a host")


def _key(secret: str) -> bytes:
    encoded = secret.removeprefix("whsec_").rstrip("=")
    try:
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        key = b""
    if len(key) < _SHORTEST_KEY_BYTES:
        raise SettingsError(
            f"SPENDBUS_WEBHOOK_SECRET must hold at least {_SHORTEST_KEY_BYTES} bytes in base64; "
            "make one with: echo whsec_$(openssl rand -base64 32)"
        )
    return key
