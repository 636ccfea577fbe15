"""The user's `opencode`, as a server of our own on loopback."""

import asyncio
import os
import re
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx
import json5
import msgspec

from spendbus import watchdog
from spendbus.errors import RuntimeUnfit, SettingsError
from spendbus.runner.opencode import wire
from spendbus.runner.opencode.sweeper import Sweeper

PLUGIN = Path(__file__).with_name("plugin")
INSTALL = "install it with `npm install -g @opencode/cli`"
_CONFIG = "OPENCODE_CONFIG_CONTENT"
_START_S = 60


class Server:
    """Call `stop` whatever becomes of `start`."""

    def __init__(self, cwd: Path, env: Mapping[str, str], run_id: str) -> None:
        self.process: asyncio.subprocess.Process | None = None
        self.directory = str(cwd.resolve())
        self._env = {**os.environ, **env, "PWD": self.directory}
        self._http = httpx.AsyncClient(trust_env=False, verify=False, timeout=30)  # Plain HTTP on loopback.
        self._run_id = run_id
        self._watchdog: watchdog.Watchdog | None = None
        self._sweeper: Sweeper | None = None
        self._output: asyncio.Task[None] | None = None

    async def start(self, plugin_options: Mapping[str, object]) -> None:
        if not (binary := shutil.which("opencode", path=self._env.get("PATH"))):
            raise RuntimeUnfit(f"`opencode` is not on PATH; {INSTALL}")
        password = secrets.token_urlsafe(32)
        self.process = await asyncio.create_subprocess_exec(
            *(binary, "serve", "--hostname", "127.0.0.1", "--port", "0"),
            env=self._env | {"OPENCODE_SERVER_PASSWORD": password, _CONFIG: self._config(plugin_options)},
            cwd=self.directory,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,  # So that a terminal's Ctrl-C does not reach it before its usage has been read.
        )
        self._watchdog = watchdog.Watchdog(self.process, self._run_id)
        try:
            async with asyncio.timeout(_START_S):
                self._http.base_url = httpx.URL(await self._address())
                self._http.auth = httpx.BasicAuth("opencode", password)
                await self._check_version(binary)
                await self._check_plugin()
        except TimeoutError:
            raise RuntimeUnfit(f"OpenCode did not start with the spendbus gate loaded in {_START_S} s") from None

    async def open_session(self, fields: Mapping[str, object]) -> str:
        session_id: str = (await self.call("POST", "session", fields))["id"]
        self._sweeper = Sweeper(session_id, self._env)
        return session_id

    async def stop(self, *, idle: bool) -> None:
        """Unless every session is known to be `idle`, they are deleted."""
        if self._watchdog:
            await self._watchdog.end()
        if self._sweeper:
            await self._sweeper.end(keep=idle)
        if self._output:
            self._output.cancel()
        await self._http.aclose()

    async def call(self, method: str, path: str, body: object = None, **query: str | int) -> Any:
        """The `data` of the API's answer."""
        params = {"location[directory]": self.directory, **query}
        response = await self._http.request(method, f"/api/{path}", json=body, params=params)
        if response.is_error:
            raise httpx.HTTPError(f"OpenCode answered {path} with {response.status_code}: {response.text[:300]}")
        answer = msgspec.json.decode(response.content or b"{}")
        return answer.get("data", answer) if isinstance(answer, dict) else answer

    async def session(self, session_id: str) -> wire.Session:
        return msgspec.convert(await self.call("GET", f"session/{session_id}"), wire.Session)

    async def rate_cards(self) -> dict[wire.Model, list[wire.Rates]]:
        """A model with no price has an empty card. OpenCode reports it at $0, like one that is free."""
        listings = msgspec.convert(await self.call("GET", "model"), list[wire.Listing])
        return {wire.Model(listing.id, listing.provider): listing.cost for listing in listings}

    async def priced_by_user(self) -> set[wire.Model]:
        return {
            wire.Model(name, provider)
            for source in await self.call("GET", "config")
            for provider, settings in (source.get("info") or {}).get("providers", {}).items()
            for name, model in settings.get("models", {}).items()
            if "cost" in model
        }

    def _config(self, plugin_options: Mapping[str, object]) -> str:
        """OpenCode lays this over the user's own files."""
        try:
            config = msgspec.convert(json5.loads(self._env.get(_CONFIG) or "{}"), dict[str, Any])
            plugins = [*config.get("plugins", []), {"package": str(PLUGIN), "options": plugin_options}]
        except (ValueError, TypeError) as error:
            raise SettingsError(f"{_CONFIG} is not an OpenCode configuration: {error}") from error
        return msgspec.json.encode(config | {"plugins": plugins}).decode()

    async def _address(self) -> str:
        assert self.process and self.process.stdout
        last = ""
        async for line in self.process.stdout:
            last = line.decode(errors="replace").strip() or last
            if found := re.search(r"listening on (http://127\.0\.0\.1:\d+)", last):
                self._output = asyncio.create_task(_discard(self.process.stdout))
                return found[1]
        raise RuntimeUnfit(f"OpenCode ended as it started ({last[:300] or 'with no message'}); V2 is needed")

    async def _check_version(self, binary: str) -> None:
        try:
            version = str((await self.call("GET", "info"))["version"])
        except (httpx.HTTPError, ValueError, KeyError):
            version = "1"
        if version.partition(".")[0] in ("0", "1"):
            raise RuntimeUnfit(f"{binary} is not OpenCode V2 (the package `opencode-ai` is V1); {INSTALL}")

    async def _check_plugin(self) -> None:
        """OpenCode goes on without a plugin that fails to load."""
        while not (plugins := await self.call("GET", "plugin")):
            await asyncio.sleep(0.01)
        ours = [each["state"] for each in plugins if each["source"].get("path", "").startswith(str(PLUGIN))]
        if not ours or ours[0]["status"] != "active":
            cause = ours[0].get("error") if ours else "it is not among its plugins"
            raise RuntimeUnfit(f"OpenCode did not load the spendbus gate, so the run was not started: {cause}")


async def _discard(output: asyncio.StreamReader) -> None:
    while await output.read(1 << 16):
        pass
