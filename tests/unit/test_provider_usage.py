import json
from types import SimpleNamespace

import pytest

from spendbus.runner.provider_usage import read_usage
from spendbus_events.usage import Tokens

CACHED_AND_THOUGHT = Tokens(input=70, cache_read=30, output=50, reasoning=20)
SHAPES = {
    "anthropic": (
        {
            "input_tokens": 100,
            "output_tokens": 50,
            "cache_read_input_tokens": 30,
            "cache_creation_input_tokens": 9,
            "cache_creation": {"ephemeral_5m_input_tokens": 5, "ephemeral_1h_input_tokens": 4},
            "server_tool_use": {"web_search_requests": 2},
        },
        Tokens(input=100, output=50, cache_read=30, cache_write_5m=5, cache_write_1h=4, web_searches=2),
    ),
    "nulls": ({"input_tokens": 1, "output_tokens": 2, "cache_creation": None}, Tokens(input=1, output=2)),
    "chat completions": (
        {
            "prompt_tokens": 100,
            "completion_tokens": 50,
            "prompt_tokens_details": {"cached_tokens": 30},
            "completion_tokens_details": {"reasoning_tokens": 20},
        },
        CACHED_AND_THOUGHT,
    ),
    "responses": (
        {
            "input_tokens": 100,
            "output_tokens": 50,
            "input_tokens_details": {"cached_tokens": 30},
            "output_tokens_details": {"reasoning_tokens": 20},
        },
        CACHED_AND_THOUGHT,
    ),
    "gemini": (
        {
            "prompt_token_count": 100,
            "cached_content_token_count": 30,
            "candidates_token_count": 30,
            "thoughts_token_count": 20,
        },
        CACHED_AND_THOUGHT,
    ),
}


@pytest.mark.parametrize(("usage", "tokens"), SHAPES.values(), ids=SHAPES)
def test_a_dict_or_an_object_gives_counts_that_do_not_overlap(usage, tokens):
    as_object = json.loads(json.dumps(usage), object_hook=lambda fields: SimpleNamespace(**fields))
    assert read_usage(usage)[0] == read_usage(as_object)[0] == tokens


def test_terms_that_change_the_price_are_kept():
    assert read_usage({"input_tokens": 1, "service_tier": "batch"})[1]["processing"] == "batch"


@pytest.mark.parametrize("usage", [None, {}, {"tokens": 5}, {"input_tokens": -1}, {"input_tokens": "many"}])
def test_unreadable_usage_is_never_taken_as_free(usage):
    with pytest.raises(ValueError, match="the usage"):
        read_usage(usage)


def test_compaction_on_the_providers_side_counts():
    answer = {"input_tokens": 23_000, "output_tokens": 1000}
    iterations = [{"type": "compaction", "input_tokens": 180_000, "output_tokens": 3500}, {"type": "message", **answer}]
    assert read_usage(answer | {"iterations": iterations})[0] == Tokens(input=203_000, output=4500)


def test_geminis_names_over_rest():
    usage = {"promptTokenCount": 100, "cachedContentTokenCount": 30, "candidatesTokenCount": 30}
    assert read_usage(usage | {"thoughtsTokenCount": 20})[0] == CACHED_AND_THOUGHT
