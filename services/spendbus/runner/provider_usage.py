"""A provider's usage object, as token counts that do not overlap."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from spendbus_events.envelope import Count
from spendbus_events.usage import Tokens


class _Details(Struct):
    cached_tokens: Count | None = None
    cache_write_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    thinking_tokens: Count | None = None
    ephemeral_1h_input_tokens: Count | None = None
    web_search_requests: Count | None = None


class _Usage(Struct):
    """The fields of Anthropic's Messages, OpenAI's Responses and Chat Completions, and Gemini's usage."""

    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cache_creation: _Details | None = None
    server_tool_use: _Details | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    prompt_token_count: Count | None = None
    tool_use_prompt_token_count: Count | None = None
    cached_content_token_count: Count | None = None
    candidates_token_count: Count | None = None
    thoughts_token_count: Count | None = None
    iterations: "list[_Usage] | None" = None
    type: str | None = None
    speed: str | None = None
    service_tier: str | None = None


_NONE = _Details()
_GEMINI_OVER_REST = {
    "promptTokenCount": "prompt_token_count",
    "toolUsePromptTokenCount": "tool_use_prompt_token_count",
    "cachedContentTokenCount": "cached_content_token_count",
    "candidatesTokenCount": "candidates_token_count",
    "thoughtsTokenCount": "thoughts_token_count",
}


def read_usage(usage: Any) -> tuple[Tokens, Mapping[str, str]]:
    """The tokens, and the terms that change their price."""
    if isinstance(usage, dict) and "promptTokenCount" in usage:
        usage = {ours: usage.get(theirs) for theirs, ours in _GEMINI_OVER_REST.items()}
    try:
        given = msgspec.convert(usage, _Usage, from_attributes=True)
    except msgspec.ValidationError as error:
        raise ValueError(f"the usage cannot be read: {error}") from error
    terms = {name: value for name in ("speed", "service_tier") if (value := getattr(given, name))}
    if given.service_tier == "batch":
        terms["processing"] = "batch"
    if given.prompt_token_count is not None:
        return _gemini(given, given.prompt_token_count), terms
    if given.prompt_tokens is not None:
        details = given.prompt_tokens_details, given.completion_tokens_details
        return _cache_inside(given.prompt_tokens, given.completion_tokens, *details), terms
    if given.input_tokens is None:
        raise ValueError(f"the usage has no input_tokens, prompt_tokens or prompt_token_count: {usage!r:.200}")
    if given.input_tokens_details:
        details = given.input_tokens_details, given.output_tokens_details
        return _cache_inside(given.input_tokens, given.output_tokens, *details), terms
    # Compaction on Anthropic's side is billed, and shows only among the iterations.
    compactions = [each for each in given.iterations or () if each.type == "compaction"]
    return sum(map(_anthropic, compactions), _anthropic(given)), terms


def _anthropic(given: _Usage) -> Tokens:
    one_hour = (given.cache_creation or _NONE).ephemeral_1h_input_tokens or 0
    return Tokens(
        input=given.input_tokens or 0,
        output=given.output_tokens or 0,
        reasoning=(given.output_tokens_details or _NONE).thinking_tokens or 0,
        cache_read=given.cache_read_input_tokens or 0,
        cache_write_5m=max(0, (given.cache_creation_input_tokens or 0) - one_hour),
        cache_write_1h=one_hour,
        web_searches=(given.server_tool_use or _NONE).web_search_requests or 0,
    )


def _gemini(given: _Usage, prompt: int) -> Tokens:
    thoughts = given.thoughts_token_count or 0
    return _cache_inside(
        prompt + (given.tool_use_prompt_token_count or 0),
        (given.candidates_token_count or 0) + thoughts,
        _Details(cached_tokens=given.cached_content_token_count),
        _Details(reasoning_tokens=thoughts),
    )


def _cache_inside(prompt: int, output: int | None, of_prompt: _Details | None, of_output: _Details | None) -> Tokens:
    read, written = (of_prompt or _NONE).cached_tokens or 0, (of_prompt or _NONE).cache_write_tokens or 0
    return Tokens(
        input=max(0, prompt - read - written),
        output=output or 0,
        reasoning=(of_output or _NONE).reasoning_tokens or 0,
        cache_read=read,
        cache_write_5m=written,
    )
