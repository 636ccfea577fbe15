"""All that spendbus uses of the SDK's private parts. tests/e2e/test_sdk_contract.py pins each of them down."""

import sys
from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Any

import anyio
from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient, ProcessError
from claude_agent_sdk._internal.permissions import configure_can_use_tool
from claude_agent_sdk._internal.query import run_end_ceiling_seconds
from claude_agent_sdk._internal.session_resume import apply_materialized_options
from claude_agent_sdk._internal.transport.subprocess_cli import SubprocessCLITransport

Frame = dict[str, Any]

# The SDK buffers 100 messages, and beyond that an unread stream would freeze the gate.
_BUFFERED_MESSAGES = 100_000
# In a session of its own, the CLI does not get the terminal's Ctrl-C before its last usage has been read.
_IN_OWN_SESSION = "import os, sys; os.setsid(); os.execvp(sys.argv[1], sys.argv[1:])"


def background_wait_s(options: ClaudeAgentOptions) -> float | None:
    """How long the SDK's query() waits for a background command; None for no limit."""
    return run_end_ceiling_seconds(options.env)


class Cli(SubprocessCLITransport):
    """The CLI's process. `see` gets each frame before the SDK does, and says whether to pass it on."""

    def __init__(
        self,
        client: ClaudeSDKClient,
        *,
        see: Callable[[Frame], bool],
        on_input_end: Callable[[], None],
        on_exit: Callable[[Exception | None], bool],
    ) -> None:
        options = configure_can_use_tool(client.options)
        if client._materialized is not None:
            options = apply_materialized_options(options, client._materialized)
        super().__init__("", options)
        self._client = client
        self._see = see
        self._on_input_end = on_input_end
        self._on_exit = on_exit

    @property
    def process(self) -> Any:
        return self._process

    def _build_command(self) -> list[str]:
        return [sys.executable, "-I", "-S", "-c", _IN_OWN_SESSION, *super()._build_command()]

    async def end_input(self) -> None:
        """Closing the CLI's input would remove the gate, and the last reading with it."""
        self._on_input_end()

    async def read_messages(self) -> AsyncIterator[Frame]:
        query = self._query()
        query._message_send._stream, query._message_receive = anyio.create_memory_object_stream(_BUFFERED_MESSAGES)
        try:
            async for frame in super().read_messages():
                if self._see(frame):
                    yield frame
        except Exception as error:
            if not (self._on_exit(error) and isinstance(error, ProcessError)):
                raise
        else:
            self._on_exit(None)

    async def request(self, subtype: str, timeout_s: float, **fields: object) -> Frame:
        query = self._query()
        if query._read_task.done() and self.process.returncode is None:
            query._read_task = None  # A closing event loop cancels every task, the SDK's reader too.
            await query.start()
        answer: Frame = await query._send_control_request({"subtype": subtype, **fields}, timeout_s)
        return answer

    def stream(self, prompt: AsyncIterable[Frame]) -> None:
        """Send a prompt as the SDK's query() does, which ends the input when all the work is done."""
        self._query().spawn_task(self._query().stream_input(prompt))

    def _query(self) -> Any:
        return self._client._query


class ClientOnCli(ClaudeSDKClient):
    """A client whose transport comes from `make_cli`, after the SDK has loaded any stored session."""

    def make_cli(self) -> Cli:
        raise NotImplementedError

    async def _connect_inner(self, prompt: Any, actual_prompt: Any) -> None:
        self._custom_transport = self.make_cli()
        await super()._connect_inner(prompt, actual_prompt)
