"""`spendbus.query`: claude_agent_sdk.query under a budget."""

import weakref
from collections.abc import AsyncGenerator
from typing import Unpack

from claude_agent_sdk import ClaudeAgentOptions, Message, ResultError

from spendbus.outcome import Outcome
from spendbus.runner.claude.client import Client, Prompt, as_stream
from spendbus.settings import RunOptions


class Query:
    """One run's messages, to iterate once. Leaving the loop, in any way, ends the run."""

    def __init__(self, client: Client, prompt: Prompt) -> None:
        self.run_id = client.run_id
        self._client = client
        self._prompt = prompt
        self._loop: weakref.ref[AsyncGenerator[Message]] | None = None
        self._stepped: AsyncGenerator[Message] | None = None

    @property
    def outcome(self) -> Outcome | None:
        """None before the run starts, live while it goes on, and final after it."""
        return self._client.outcome

    def __aiter__(self) -> AsyncGenerator[Message]:
        # Only the caller's loop holds the generator, so a `break` drops it and Python closes it at once.
        messages = (self._loop and self._loop()) or _messages(self._client, self._prompt)
        self._loop = weakref.ref(messages)
        return messages

    async def __anext__(self) -> Message:
        self._stepped = aiter(self)
        return await anext(self._stepped)

    async def aclose(self) -> None:
        """End the run, and wait until `outcome` is final."""
        await self._client.disconnect()


async def _messages(client: Client, prompt: Prompt) -> AsyncGenerator[Message]:
    try:
        await client.connect(as_stream(prompt))
        async for message in client.receive_messages():
            yield message
    finally:
        await client.disconnect()
    if (result := client.last_result) and result.get("is_error") and (outcome := client.outcome):
        raise ResultError(outcome.error or "the agent failed", data=result)


def query(
    *,
    prompt: Prompt,
    options: ClaudeAgentOptions | None = None,
    max_budget_usd: float | None = None,
    **run_options: Unpack[RunOptions],
) -> Query:
    """Like claude_agent_sdk.query. It raises BudgetExceeded, or another RunStopped, if spendbus ends the run."""
    return Query(Client(options, max_budget_usd=max_budget_usd, **run_options), prompt)
