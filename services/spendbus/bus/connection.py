"""One connection to NATS.

It never reconnects by itself. Whoever holds it starts over on a new one, so recovery takes the same path as starting.
"""

import asyncio
import base64
import itertools
import logging
import random
import re
import ssl
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from spendbus.errors import BusError

OLDEST_SERVER = (2, 10, 25)
TIMEOUT_S = 5.0

_WRONG_LAST_SEQUENCE = 10071
_WRITE_IN_PROGRESS = 10164
NO_MESSAGE = 10037
_NO_STREAM = 10059
# JetStream is unavailable, no peers to place on, a stream or consumer is offline, or an earlier write is under way.
_ELECTION_CODES = (10008, 10005, 10118, 10119, 10158)
_MISTAKES = (ssl.SSLError, FileNotFoundError, PermissionError)
NOT_PROVISIONED = "run `spendbus provision` first"


@dataclass(frozen=True)
class Address:
    url: str
    """One URL, or several with commas between."""
    creds: Path | None = None
    ca: Path | None = None
    """With it, the connection must be TLS, to a server whose certificate this authority signed."""

    def __str__(self) -> str:
        return re.sub(r"(^|,|//)[^/,]*@", r"\1", self.url)


class Write(NamedTuple):
    subject: str
    data: bytes
    after: int | None = None
    """Write only if this is the subject's last stream sequence; 0 for none."""
    message_id: str | None = None


class Stored(NamedTuple):
    position: int
    data: bytes


class Refused(BusError):
    def __init__(self, subject: str, code: int, description: str) -> None:
        hint = f"; {NOT_PROVISIONED}" if code == _NO_STREAM else ""
        super().__init__(f"the bus refused {subject}: {description}{hint}")
        self.code = code


class NoResponders(BusError):
    pass


class WrongRole(BusError):
    pass


class ClusterDown(BusError):
    """The address lists several servers, and none of them could be reached."""


class Unanswered(BusError):
    """The request may or may not have taken effect."""


class _Problem(msgspec.Struct):
    err_code: int = 0
    description: str = ""


class _Message(msgspec.Struct):
    seq: int
    data: str = ""


class _Answer(msgspec.Struct):
    seq: int = 0
    message: _Message | None = None
    error: _Problem | None = None


_decode_answer = msgspec.json.Decoder(_Answer).decode


@dataclass
class _Exchange:
    replies: list[Any]
    missing: int
    done: asyncio.Future[None]


def check_version(version: str, where: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < OLDEST_SERVER:
        oldest = ".".join(map(str, OLDEST_SERVER))
        raise BusError(f"nats-server {version} at {where} is too old: spendbus needs {oldest} or newer")


class Bus:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.closed = asyncio.Event()
        self.client = Client()
        self._inbox = self.client.new_inbox()
        self._exchanges: dict[str, _Exchange] = {}
        self._numbers = itertools.count()
        self._last_error: Exception | None = None
        self.intakes: list[Any] = []
        """The subscriptions through which work arrives."""
        self.draining = False
        self.unfinished: set[object] = set()
        """Work that has arrived and is not done."""

    @classmethod
    async def connect(cls, address: Address) -> Self:
        urls = address.url.split(",")
        failure: BusError | None = None
        for url in random.sample(urls, len(urls)):
            bus = cls(address)
            try:
                await bus._open(url.strip())
            except BaseException as error:
                await bus.close()
                if not isinstance(error, BusError):
                    raise
                failure = error
            else:
                return bus
        assert failure
        raise failure

    async def _open(self, url: str) -> None:
        logging.getLogger("asyncio").addFilter(_not_about_tls_closing)
        creds = self.address.creds
        sign_in: dict[str, Any] = {}
        if creds:
            sign_in = {"user_credentials" if creds.suffix == ".creds" else "nkeys_seed": str(creds)}
        try:
            if self.address.ca:
                sign_in["tls"] = ssl.create_default_context(cafile=self.address.ca)
            await self.client.connect(
                url,
                allow_reconnect=False,
                max_reconnect_attempts=1,  # These two govern the first connection as well.
                reconnect_time_wait=0,
                connect_timeout=2,
                ping_interval=2,
                max_outstanding_pings=3,
                error_cb=self._on_error,
                closed_cb=self._on_closed,
                **sign_in,
            )
        except Exception as error:  # A bad credentials file raises whatever its parser happens to.
            cause = str(self._last_error or error) or type(self._last_error or error).__name__
            untrusted = isinstance(self._last_error or error, ssl.SSLError)
            advice = f"check SPENDBUS_NATS_URL and SPENDBUS_NATS_{'CA' if untrusted else 'CREDS'}"
            unreachable = isinstance(self._last_error, OSError) and not isinstance(self._last_error, _MISTAKES)
            kind = ClusterDown if unreachable and "," in self.address.url else BusError
            raise kind(f"cannot connect to NATS at {self.address} ({cause}); {advice}") from error
        server = self.client.connected_server_version
        check_version(f"{server.major}.{server.minor}.{server.patch}", str(self.address))
        with self._errors():
            await self.client.subscribe(f"{self._inbox}.*.*", cb=self._on_reply)

    @property
    def clustered(self) -> bool:
        return bool(self.client._server_info.get("cluster"))

    def may_pass(self, error: BusError) -> bool:
        """Whether this is how a cluster answers while it elects a leader."""
        electing = isinstance(error, Refused) and error.code in _ELECTION_CODES
        return self.clustered and (electing or isinstance(error, Unanswered | NoResponders))

    async def close(self) -> None:
        self._fail_exchanges(self._lost())
        self.closed.set()
        with suppress(OSError, nats.errors.Error, TimeoutError, AssertionError):
            async with asyncio.timeout(1):
                await self.client.close()

    async def drain(self) -> None:
        self.draining = True
        with self._errors():
            await asyncio.gather(*(subscription.drain() for subscription in self.intakes))
            while self.unfinished:
                await asyncio.sleep(0.005)
            await self.client.flush()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def append(self, writes: Sequence[Write]) -> list[int | None]:
        """Store messages, in one round trip. Each gives its position, or None if another writer got there first."""
        replies = await self._exchange([(write.subject, write.data, _headers(write)) for write in writes])
        positions: list[int | None] = []
        for write, reply in zip(writes, replies, strict=True):
            answer = _decode_answer(reply)
            if answer.error is None:
                positions.append(answer.seq)
            elif answer.error.err_code == _WRONG_LAST_SEQUENCE:
                positions.append(None)
            elif answer.error.err_code == _WRITE_IN_PROGRESS:
                await asyncio.sleep(0.005)
                positions += await self.append([write])
            else:
                raise Refused(write.subject, answer.error.err_code, answer.error.description)
        return positions

    async def last(self, stream: str, subjects: Sequence[str]) -> list[Stored | None]:
        """The newest message on each subject, from the stream's leader."""
        api = f"$JS.API.STREAM.MSG.GET.{stream}"
        replies = await self._exchange([(api, msgspec.json.encode({"last_by_subj": each}), None) for each in subjects])
        found: list[Stored | None] = []
        for answer in map(_decode_answer, replies):
            if answer.error and answer.error.err_code != NO_MESSAGE:
                raise Refused(api, answer.error.err_code, answer.error.description)
            message = answer.message
            found.append(Stored(message.seq, base64.b64decode(message.data)) if message else None)
        return found

    async def api(self, name: str, body: object = None, timeout_s: float = TIMEOUT_S) -> dict[str, Any]:
        """A call of the JetStream API."""
        subject = f"$JS.API.{name}"
        answer: dict[str, Any] = msgspec.json.decode(
            await self.ask(subject, msgspec.json.encode(body or {}), timeout_s)
        )
        if error := answer.get("error"):
            raise Refused(subject, error.get("err_code", 0), error["description"])
        return answer

    async def ask(self, subject: str, data: bytes = b"", timeout_s: float = TIMEOUT_S) -> bytes:
        return (await self._exchange([(subject, data, None)], timeout_s))[0]

    async def send(self, subject: str, data: bytes = b"", reply: str = "") -> None:
        try:
            await self.client.publish(subject, data, reply)
        except (OSError, nats.errors.Error) as error:
            raise self._lost(error) from error

    async def subscribe(self, subject: str, hear: Callable[[Msg], Awaitable[None]], queue: str = "") -> Any:
        with self._errors():
            return await self.client.subscribe(subject, queue, cb=hear)

    async def _exchange(
        self, requests: Sequence[tuple[str, bytes, dict[str, str] | None]], timeout_s: float = TIMEOUT_S
    ) -> list[bytes]:
        # nats-py's publish_async never resolves a rejected message, and its request() is several times slower.
        if not requests:
            return []
        number = str(next(self._numbers))
        exchange = _Exchange([None] * len(requests), len(requests), asyncio.get_running_loop().create_future())
        self._exchanges[number] = exchange
        try:
            async with asyncio.timeout(timeout_s):
                with self._errors():
                    for index, (subject, data, headers) in enumerate(requests):
                        await self.client.publish(subject, data, f"{self._inbox}.{number}.{index}", headers)
                await exchange.done
        except TimeoutError:
            raise Unanswered(f"NATS at {self.address} did not answer {requests[0][0]} in {timeout_s:g} s") from None
        finally:
            del self._exchanges[number]
            if not exchange.done.cancel() and not exchange.done.cancelled():
                exchange.done.exception()
        for (subject, *_), reply in zip(requests, exchange.replies, strict=True):
            if not reply.data and reply.headers:
                raise NoResponders(f"nothing at {self.address} answers {subject}")
        return [reply.data for reply in exchange.replies]

    async def _on_reply(self, reply: Msg) -> None:
        _, number, index = reply.subject.rsplit(".", 2)
        exchange = self._exchanges.get(number)
        if exchange and exchange.replies[int(index)] is None:
            exchange.replies[int(index)] = reply
            exchange.missing -= 1
            if not exchange.missing and not exchange.done.done():
                exchange.done.set_result(None)

    async def _on_error(self, error: Exception) -> None:
        self._last_error = error
        if "permissions violation" in str(error):
            needed = "a run needs the runner's key, `serve` the service's, and other commands the operator's"
            self._fail_exchanges(WrongRole(f"these credentials have the wrong role for this ({error}); {needed}"))

    async def _on_closed(self) -> None:
        self._fail_exchanges(self._lost())
        self.closed.set()

    def _fail_exchanges(self, error: BusError) -> None:
        for exchange in self._exchanges.values():
            if not exchange.done.done():
                exchange.done.set_exception(error)

    def _lost(self, cause: object = "closed") -> BusError:
        return Unanswered(f"lost the connection to NATS at {self.address} ({cause})")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, nats.errors.Error) as error:
            raise self._lost(error) from error


def _not_about_tls_closing(record: logging.LogRecord) -> bool:
    """The way that nats-py starts TLS makes asyncio warn at each close, of nothing."""
    return not str(record.msg).startswith("returning true from eof_received()")


def _headers(write: Write) -> dict[str, str] | None:
    if write.after is not None:
        return {"Nats-Expected-Last-Subject-Sequence": str(write.after)}
    return {"Nats-Msg-Id": write.message_id} if write.message_id else None
