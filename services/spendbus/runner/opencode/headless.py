"""A job on OpenCode, from starting its server to the last reading.

Events only make things prompt. Whatever matters is also polled for, so a lost event changes nothing.
"""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from spendbus.errors import RuntimeUnfit, SettingsError
from spendbus.runner import endings, saving
from spendbus.runner.job import Activity, Job, Show
from spendbus.runner.meter import Meter
from spendbus.runner.opencode import channel, wire
from spendbus.runner.opencode.adapter import Adapter
from spendbus.runner.opencode.server import Server
from spendbus.tasks import despite_cancellation, until_first_ends
from spendbus_events.runs import End

_POLL_S = 0.25
_STOPPING_S = 10.0
_PROMPTING = ["session.execution.succeeded", "session.execution.failed", "permission.asked", "form.created"]
_SHOWN = ["session.text.ended", "session.tool.input.started", "session.tool.called"]


async def run(meter: Meter, job: Job, show: Show) -> str | None:
    """The agent's last answer. How the run ended is on the meter."""
    if job.permission_mode:
        raise SettingsError("--permission-mode is Claude's; for OpenCode use --allowed-tools or its own configuration")
    work = _Work(meter, job, show)
    async with channel.listening(work.adapter, work.on_event) as socket:
        try:
            await work.start(socket)
            await until_first_ends(work.attend(), meter.drained())
        finally:
            await despite_cancellation(work.wind_up)
    return work.answer


def title(meter: Meter) -> str | None:
    """Naming the session saves the call in which OpenCode would."""
    return f"spendbus run {meter.run_id}"


class _Work:
    def __init__(self, meter: Meter, job: Job, show: Show) -> None:
        self.adapter = Adapter(meter)
        self.answer: str | None = None
        self._meter = meter
        self._job = job
        self._show = show
        self._server = Server(job.cwd or Path.cwd(), job.env | meter.agent_environment, meter.run_id)
        self._changed = asyncio.Event()
        self._tool_names: dict[str, str] = {}
        self._last_error: dict[str, Any] | None = None

    async def start(self, socket: str) -> None:
        meter, server, own_tool = self._meter, self._server, self._meter.settings.state_tool
        tool = {"name": saving.TOOL, "description": saving.DESCRIPTION, "input": saving.SCHEMA}
        options = {"socket": socket, "events": _PROMPTING + _SHOWN, "tool": not own_tool and tool, "own_tool": own_tool}
        await meter.open()
        try:
            await server.start(options)
            self.adapter.cards = await server.rate_cards()
            self.adapter.contracted = await server.priced_by_user()
            allowed = [*self._job.allowed_tools, *([] if own_tool else [saving.TOOL])]
            session = {
                "title": title(meter),
                "location": {"directory": server.directory},
                "model": self._model(),
                "permissions": [{"action": name, "resource": "*", "effect": "allow"} for name in allowed],
            }
            self.adapter.root_id = await server.open_session(session)
        except httpx.HTTPError as error:
            raise RuntimeUnfit(f"OpenCode did not start a session: {error or type(error).__name__}") from error
        await meter.begin("opencode", session_id=self.adapter.root_id)

    def _model(self) -> dict[str, str] | None:
        if not (wanted := self._job.model):
            return None
        name, _, variant = wanted.partition("#")
        models = self.adapter.cards
        found = [m for m in models if name == f"{m.provider}/{m.id}"] or [m for m in models if name == m.id]
        if len(found) != 1:
            raise SettingsError(
                f"{wanted!r} is not one model of OpenCode's; give PROVIDER/MODEL from `opencode models`"
            )
        return {"id": found[0].id, "providerID": found[0].provider} | ({"variant": variant} if variant else {})

    def on_event(self, event: wire.Event) -> None:
        data, subagent = event.data, event.data.get("sessionID") != self.adapter.root_id
        if event.name in _PROMPTING:
            self._last_error = self._last_error if subagent else data.get("error")
            self._changed.set()
        elif event.name == "session.text.ended":
            self._show(Activity("text", data["text"], subagent))
        elif event.name == "session.tool.input.started":
            self._tool_names[data["id"]] = data["name"]
        else:
            self._show(Activity.of_tool(self._tool_names.pop(data["id"], "tool"), data["input"], subagent))

    async def attend(self) -> None:
        """Until the run is over. It goes on polling after that, for the calls that may finish."""
        self._meter.clock.run()
        try:
            prompt = {"text": self._job.prompt + self._meter.handover}
            await self._server.call("POST", f"session/{self.adapter.root_id}/prompt", prompt)
            quiet_since: float | None = None
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), _POLL_S)
                self._changed.clear()
                now = asyncio.get_running_loop().time()
                quiet_since = None if await self._busy() else quiet_since or now
                # Nothing is active between a background subagent's end and the waking of its parent.
                if quiet_since and (len(self.adapter.sessions) <= 1 or now - quiet_since >= _POLL_S):
                    await self._finish()
        except httpx.HTTPError as error:
            await self._lose(error)

    async def _busy(self) -> bool:
        server, adapter = self._server, self.adapter
        unsettled = adapter.unsettled()
        active = await server.call("GET", "session/active")
        for session_id in unsettled.keys() - active.keys():
            session = await server.session(session_id)
            if adapter.unsettled().get(session_id) == unsettled[session_id]:  # It has not been woken meanwhile.
                adapter.settle(session)
        adapter.release_blind_parents()
        if active:
            await self._refuse_questions()
        return bool(active)  # They are all ours, a subagent that has yet to make a call included.

    async def _refuse_questions(self) -> None:
        for request in await self._server.call("GET", "permission/request"):
            action = request["action"]
            advice = f"allow it with --allowed-tools {action}, or in OpenCode's configuration"
            self._stop_for_question(f"the agent needs the permission {action!r} and nobody can give it; {advice}")
        if await self._server.call("GET", "form"):
            advice = "deny the action `question` in OpenCode's configuration"
            self._stop_for_question(f"the agent asked a question and nobody can answer it; {advice}")

    def _stop_for_question(self, error: str) -> None:
        self._meter.stop(endings.failed("needs_answer", error))

    async def _finish(self) -> None:
        root = await self._server.session(self.adapter.root_id)
        if root.outcome:  # Otherwise it has yet to start.
            path = f"session/{root.id}/message"
            [last] = await self._server.call("GET", path, type="assistant", order="desc", limit=1) or [{}]
            self.answer = "".join(part["text"] for part in last.get("content", []) if part["type"] == "text") or None
            succeeded = root.outcome == "succeeded" or self.adapter.wrapped_up
            self._meter.finish(endings.COMPLETED if succeeded else _failure(last.get("error") or self._last_error))

    async def _lose(self, error: httpx.HTTPError) -> None:
        assert self._server.process
        with suppress(TimeoutError):
            await asyncio.wait_for(self._server.process.wait(), 0.5)
        status = self._server.process.returncode
        cause = "stopped answering" if status is None else f"ended by itself, with status {status}"
        self._meter.cut(endings.failed("runtime_error", f"the OpenCode server {cause}", status is None and error))

    async def wind_up(self) -> None:
        """Interrupt the whole tree, since background children outlive their parent, and read each session's totals."""
        meter, server = self._meter, self._server
        meter.cut(endings.BY_CALLER)
        idle = False
        if meter.snapshot:
            if meter.gate.holds:
                meter.mark_incomplete()
            with suppress(httpx.HTTPError, TimeoutError):
                async with asyncio.timeout(_STOPPING_S):
                    await self._interrupt()
                    for session_id in list(self.adapter.sessions):
                        self.adapter.settle(await server.session(session_id))
                    await self._interrupt()  # A subagent's end may have woken its parent.
                    idle = True
            if self.adapter.unsettled():
                meter.mark_incomplete()
        await server.stop(idle=idle)
        await meter.end()

    async def _interrupt(self) -> None:
        while active := await self._server.call("GET", "session/active"):
            for session_id in active:
                await self._server.call("POST", f"session/{session_id}/interrupt")


def _failure(error: dict[str, Any] | None) -> End:
    error = error or {"message": "the session failed"}
    if error.get("type") == "provider.auth":
        return endings.sign_in_failed("sign in with `opencode auth login`, or check the provider's key")
    return endings.failed("agent_error", f"OpenCode {error.get('type', 'error')}", error.get("message"))
