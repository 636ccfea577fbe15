"""The embedded bus's host: one background process that runs nats-server and the services, and exits when idle."""

import asyncio
import fcntl
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from spendbus import serve
from spendbus.bus import accounts, server, streams
from spendbus.bus.connection import Address, Bus
from spendbus.bus.embedded import Endpoint, Folder
from spendbus.errors import BusError
from spendbus.settings import seconds_in
from spendbus.tasks import until_first_ends
from spendbus.version import VERSION

IDLE_EXIT_S = seconds_in("SPENDBUS_IDLE_EXIT_S", 600)


async def host(folder: Folder) -> None:
    """If the server dies the host does too. The next command, or a live run, starts both again."""
    stopping = serve.on_termination()
    last = folder.last_endpoint()
    port = _port_as_in(last.url if last else None)
    websocket_port = _port_as_in(last.websocket_url if last else None)
    while websocket_port == port:
        websocket_port = server.free_port()
    websocket = f"127.0.0.1:{websocket_port}"
    address = Address(f"nats://127.0.0.1:{port}", accounts.creds_path(folder.path, "service"))
    config = accounts.server_config(accounts.public_keys(folder.path), folder.path, f"127.0.0.1:{port}", websocket)
    async with server.running(server.find_binary(), config, folder.path / "nats.conf") as process:
        async with await _first_connection(
            Address(address.url, accounts.creds_path(folder.path, "operator")), process, folder
        ) as bus:
            await streams.provision(bus)
        ready = asyncio.Event()
        services = asyncio.create_task(serve.serve(serve.CORE, lambda: Bus.connect(address), stopping, ready))
        await until_first_ends(ready.wait(), asyncio.wait([services]))
        if services.done():
            return services.result()
        folder.endpoint.write_bytes(
            msgspec.json.encode(Endpoint(address.url, os.getpid(), VERSION, f"ws://{websocket}"))
        )
        _report("ready")
        endings = [services, asyncio.create_task(process.wait()), asyncio.create_task(_idle(folder, process.pid))]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        stopping.set()
        return await services


def _port_as_in(last_url: str | None) -> int:
    """The same as last time if it is free, so that subscribers find the bus again."""
    return server.free_port(int(last_url.rpartition(":")[2]) if last_url else 0)


async def _first_connection(address: Address, process: asyncio.subprocess.Process, folder: Folder) -> Bus:
    retry = retry_if_exception_type(BusError)
    async for attempt in AsyncRetrying(retry=retry, stop=stop_after_delay(100), wait=wait_fixed(0.02), reraise=True):
        if process.returncode is not None:
            break
        with attempt:
            return await Bus.connect(address)
    raise BusError(f"the embedded nats-server did not start; see {folder.log}")


async def _idle(folder: Folder, server_pid: int) -> None:
    """Returns when no command has looked for the bus, and no client but the services has been on it, for long."""
    used_at_s = time.time()
    while time.time() - max(used_at_s, folder.endpoint.stat().st_mtime) < IDLE_EXIT_S:
        await asyncio.sleep(IDLE_EXIT_S / 20)
        connections = psutil.Process(server_pid).net_connections("tcp4")
        if sum(each.status == psutil.CONN_ESTABLISHED for each in connections) > 1:
            used_at_s = time.time()


def _report(line: str) -> None:
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), f"{line}\n".encode())


def main() -> None:
    if os.fork():  # So that no command is left with a child to wait for.
        os._exit(0)
    os.setsid()
    os.umask(0o077)
    folder = Folder(Path(sys.argv[1]))
    lock = os.open(folder.host_lock, os.O_WRONLY | os.O_CREAT)  # Never closed: it is free once this process is gone.
    fcntl.flock(lock, fcntl.LOCK_EX)
    try:
        asyncio.run(host(folder))
    except BusError as error:
        _report(str(error))
    os._exit(0)


if __name__ == "__main__":
    main()
