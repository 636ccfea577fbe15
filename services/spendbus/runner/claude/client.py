"""`spendbus.Client`: a ClaudeSDKClient under a budget."""

import asyncio
import shutil
import warnings
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any, Self, Unpack

import anyio
from claude_agent_sdk import CanUseToolShadowedWarning, ClaudeAgentOptions, CLINotFoundError, Message

from spendbus.outcome import Outcome
from spendbus.runner import endings
from spendbus.runner.claude import usage
from spendbus.runner.claude.adapter import Adapter
from spendbus.runner.claude.frames import Frames
from spendbus.runner.claude.hooks import Hooks
from spendbus.runner.claude.options import STATE_TOOL, governed
from spendbus.runner.claude.private import Cli, ClientOnCli, Frame
from spendbus.runner.meter import Meter
from spendbus.settings import RunOptions, run_settings

Prompt = str | AsyncIterable[Frame]


class Client(ClientOnCli):
    """One run, from connect to disconnect. Once spendbus stops it, sending or receiving raises RunStopped."""

    def __init__(
        self,
        options: ClaudeAgentOptions | None = None,
        *,
        max_budget_usd: float | None = None,
        **run_options: Unpack[RunOptions],
    ) -> None:
        options = options or ClaudeAgentOptions()
        ceiling_usd = options.max_budget_usd if max_budget_usd is None else max_budget_usd
        self._govern(options, Meter(run_settings(ceiling_usd, **run_options)))

    @classmethod
    def on(cls, meter: Meter, options: ClaudeAgentOptions) -> Self:
        client = cls.__new__(cls)
        client._govern(options, meter)
        return client

    def _govern(self, options: ClaudeAgentOptions, meter: Meter) -> None:
        self.run_id = meter.run_id
        self._meter = meter
        self._adapter = Adapter(meter)
        self._frames = Frames(self._adapter, options)
        self._supervisor: asyncio.Task[None] | None = None
        self._used = False
        super().__init__(governed(options, meter, Hooks(self._adapter)))

    @property
    def outcome(self) -> Outcome | None:
        """None before connecting, live while the run goes on, and final after it."""
        return self._meter.outcome

    @property
    def last_result(self) -> Frame | None:
        """The CLI's last result for a turn that the agent took, as it sent it."""
        return self._frames.last_result

    def make_cli(self) -> Cli:
        if (path := self.options.cli_path) and not shutil.which(path):
            raise CLINotFoundError(cli_path=str(path))
        self._adapter.cli = Cli(
            self, see=self._frames.see, on_input_end=self._frames.on_input_end, on_exit=self._frames.on_exit
        )
        return self._adapter.cli

    async def connect(self, prompt: Prompt | None = None) -> None:
        if self._used:
            raise RuntimeError("a spendbus.Client is one run; make a new one to connect again")
        self._used = True
        opening = asyncio.create_task(self._meter.open())  # The bus and the CLI start side by side.
        try:
            # Our own tool is meant to pass without a question.
            warnings.filterwarnings("ignore", f".*invoked for: {STATE_TOOL}\\. ", CanUseToolShadowedWarning)
            await super().connect()
            await opening
            await self._begin(await self._adapter.attach())
        except BaseException:
            opening.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.gather(opening, return_exceptions=True)
                await self._wind_up()
                await super().disconnect()
            raise
        self._supervisor = asyncio.create_task(self._supervise())
        if isinstance(prompt, str):
            await self.query(prompt)
        elif prompt is not None:
            self._adapter.cli.stream(self._prepared(prompt))

    async def query(self, prompt: Prompt, session_id: str = "default") -> None:
        if self._meter.gate.refuses(root=True):
            self._meter.enforce()
        await self._raise_if_stopped()
        await super().query(self._prepared(as_stream(prompt)), session_id)

    async def receive_messages(self) -> AsyncIterator[Message]:
        async for message in super().receive_messages():
            yield message
        await self._raise_if_stopped()

    async def receive_response(self) -> AsyncIterator[Message]:
        async for message in super().receive_response():
            yield message
        await self._raise_if_stopped()

    async def disconnect(self) -> None:
        if self._supervisor:
            self._frames.finish()
            with anyio.CancelScope(shield=True):
                await asyncio.shield(self._supervisor)
        await super().disconnect()

    async def __aenter__(self) -> Self:
        await self.connect()
        return self

    async def _begin(self, first_usage: Frame) -> None:
        account = (await self.get_server_info() or {}).get("account") or {}
        await self._meter.begin(
            "claude",
            session_id=self.options.session_id or (None if self.options.fork_session else self.options.resume),
            provider=usage.provider_name(account.get("apiProvider")),
            billing="subscription" if first_usage.get("subscription_type") else "metered",
        )

    async def _prepared(self, prompt: AsyncIterable[Frame]) -> AsyncIterator[Frame]:
        async for frame in prompt:
            if self._meter.handover and frame.get("type") == "user":
                handover, self._meter.handover = self._meter.handover, ""
                content: Any = frame["message"]["content"]
                content = content + (handover if isinstance(content, str) else [{"type": "text", "text": handover}])
                frame = frame | {"message": frame["message"] | {"content": content}}
            yield self._frames.sending(frame)

    async def _raise_if_stopped(self) -> None:
        if self._supervisor and self._meter.over.is_set():
            await asyncio.shield(self._supervisor)
            if not self._frames.ended_by_agent:
                raise self._meter.error()

    async def _supervise(self) -> None:
        """Ends the run whether or not the caller is reading, and even as the event loop closes."""
        while True:
            try:
                await self._meter.drained()
                return await self._wind_up()
            except asyncio.CancelledError:
                self._frames.finish()

    async def _wind_up(self) -> None:
        self._meter.cut(endings.BY_CALLER)
        if hasattr(self._adapter, "cli"):
            await self._adapter.stop()
        await self._meter.end()


async def as_stream(prompt: Prompt) -> AsyncIterator[Frame]:
    if isinstance(prompt, str):
        yield {"type": "user", "message": {"role": "user", "content": prompt}, "parent_tool_use_id": None}
    else:
        async for frame in prompt:
            yield frame
