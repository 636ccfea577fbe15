import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from spendbus.audit.logs import read_logs, workers
from spendbus.errors import SettingsError
from spendbus.prices import ModelPrice, Prices
from tests.support.commands import spendbus_json

DATA = Path(__file__).parents[3] / "shared" / "data"
FOLDERS = sorted(each.parent for kind in ("real", "cases") for each in DATA.glob(f"{kind}/*/expected.json"))
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="the public logs are not beside the repository"))
MODEL = "claude-sonnet-4-6"


@pytest.mark.parametrize("folder", FOLDERS or [ABSENT], ids=lambda folder: folder and folder.name)
def test_public_logs_give_their_expected_figures(folder):
    expected, report = json.loads((folder / "expected.json").read_text()), spendbus_json("report", folder)
    for name in expected.keys() - {"why", "by_model"}:
        assert report[name] == (pytest.approx(expected[name], abs=1e-6) if "usd" in name else expected[name]), name
    assert report["by_model"].keys() == expected["by_model"].keys()
    for model, figures in expected["by_model"].items():
        assert report["by_model"][model]["tokens"] == figures["tokens"]
        assert report["by_model"][model]["cost_usd"] == pytest.approx(figures["cost_usd"], abs=1e-6)


def usage(output=1000, one_hour=0, **more):
    """$0.018 as it stands."""
    cache = {"cache_creation_input_tokens": one_hour, "cache_creation": {"ephemeral_1h_input_tokens": one_hour}}
    return {"input_tokens": 1000, "output_tokens": output} | cache | more


def call(name, session="a", minute=0, model=MODEL, request=True, **counts):
    line = {"type": "assistant", "sessionId": session, "timestamp": f"2026-07-01T10:{minute:02}:00Z"}
    message = {"id": name, "model": model, "usage": usage(**counts)}
    return line | {"message": message, "requestId": f"req-{name}" if request else None}


def totals(calls, model=MODEL, **more):
    return {model: {"inputTokens": 1000 * calls, "outputTokens": 1000 * calls, "costUSD": 0.018 * calls} | more}


def state(calls, session="a", start=1, **more):
    return {"type": "cost-state", "sessionId": session, "startTime": start, "modelUsage": totals(calls, **more)}


def stream(name, calls, version="2.1.300", session="a", one_hour=0, **more):
    models = totals(calls, cacheCreationInputTokens=one_hour, **more)
    lines = [
        {"type": "system", "claude_code_version": version},
        {"type": "assistant", "message": {"id": name, "model": MODEL, "usage": usage(1, one_hour)}},
        {"type": "result", "usage": usage(one_hour=one_hour), "modelUsage": models},
    ]
    return [line | {"session_id": session} for line in lines]


def read(folder, *files, prices=None):
    for number, lines in enumerate(files):
        text = "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines)
        (folder / f"{number}.jsonl").write_text(text)
    return read_logs([folder], prices or Prices())


def costs(logs):
    return {each.id: sum(spend.cost_nano_usd for spend in each.spends) / 1e9 for each in logs.sessions}


CASES = {
    "growing output": ([[call("1", output=1), call("1"), call("1", output=1)]], {"a": 0.018}),
    "no request id": ([[call("1", request=False)] * 3], {"a": 0.018}),
    "one id given twice": (
        [[call("1", request=False)], [call("1", "b", 2, request=False)]],
        {"a": 0.018, "b": 0.018},
    ),
    "one-hour cache": ([[call("1", one_hour=1000)]], {"a": 0.024}),
    "web search": ([[call("1", server_tool_use={"web_search_requests": 2})]], {"a": 0.038}),
    "synthetic": ([[call("1"), call("2", model="<synthetic>")]], {"a": 0.018}),
    "short calls stay in the low tier": (
        [[call(name, model="claude-sonnet-4-5", input_tokens=150_000) for name in "12"]],
        {"a": 0.93},
    ),
    "a long call": ([[call("1", model="claude-sonnet-4-5", input_tokens=250_000)]], {"a": 1.5225}),
    "progress": (
        [[{"type": "progress", "sessionId": "a", "data": {"message": call(name)}} for name in "12"], [call("1")]],
        {"a": 0.036},
    ),
    "compaction is only in the total": ([[call("1"), state(2)]], {"a": 0.036}),
    "resumed": ([[call("1"), state(2), call("2", minute=20), state(3)]], {"a": 0.054}),
    "resumed and still running": ([[call("1"), state(2), call("2", minute=1)]], {"a": 0.054}),
    "killed before its total": ([[call("1"), call("2", minute=1), state(1)]], {"a": 0.036}),
    "counting began again": ([[call("1"), state(2), call("2", minute=1), state(3, start=2)]], {"a": 0.09}),
    "another name in the total": (
        [[call("1", model=f"{MODEL}-20260101"), state(1, model=f"{MODEL}[1m]")]],
        {"a": 0.018},
    ),
    "a gateway's name": ([[call("1", model="house-model"), state(1)]], {"a": 0.018}),
    "forks": (
        [
            [call("1", "b"), call("2", "b", 5), state(3, "b")],
            [call("1", "c"), call("3", "c", 9), state(4, "c")],
            [call("1", "z"), state(2, "z")],
        ],
        {"z": 0.036, "b": 0.018, "c": 0.036},
    ),
    "stream resumed": ([stream("2", 2), stream("1", 1)], {"a": 0.036}),
    "stream resumed by an old CLI": ([stream("1", 1, "2.1.77"), stream("2", 2, "2.1.77")], {"a": 0.054}),
    "old runs appended to one file": ([stream("1", 1, "2.1.77") + stream("2", 1, "2.1.77")], {"a": 0.036}),
    "turns of one old process": ([stream("1", 1, "2.1.77") + stream("2", 2, "2.1.77")], {"a": 0.036}),
    "stream forked": ([stream("1", 1), stream("2", 2, session="b")], {"a": 0.018, "b": 0.018}),
    "stream saved twice": ([stream("1", 1, "2.1.77")] * 2, {"a": 0.018}),
    "stream beside its transcript": ([stream("1", 2), [call("1"), state(2)]], {"a": 0.036}),
    "one-hour writes mispriced": ([stream("1", 1, "2.1.77", one_hour=1000, costUSD=0.02175)], {"a": 0.024}),
    "contracted rates": ([stream("1", 1, one_hour=1000, costUSD=0.01)], {"a": 0.01}),
}


@pytest.mark.parametrize(("files", "expected"), CASES.values(), ids=CASES)
def test_each_kind_of_log(tmp_path, files, expected):
    logs = read(tmp_path, *files)
    assert (costs(logs), logs.unreadable) == (pytest.approx(expected), [])


def test_several_processes_give_the_same(tmp_path, monkeypatch):
    alone = read(tmp_path, *CASES["forks"][0], ["{"], stream("9", 1, session="s"))
    monkeypatch.setattr(workers, "_BATCH_BYTES", 1)
    assert read(tmp_path) == alone


def test_spend_falls_in_its_own_bucket(tmp_path):
    [session] = read(tmp_path, CASES["resumed"][0][0]).sessions
    assert [spend.cost_nano_usd for spend in session.spends] == [36_000_000, 18_000_000]


@pytest.mark.parametrize("lines", [[call("1", model="new-9")], stream("1", 1, model="new-9", costBasis="unknown")])
def test_an_unlisted_model_is_not_free(tmp_path, lines):
    assert [spend.cost_nano_usd for spend in read(tmp_path, lines).sessions[0].spends] == [None]


def test_a_stream_with_no_result_is_incomplete(tmp_path):
    assert read(tmp_path, stream("1", 1)[:2]).sessions[0].spends[0].incomplete


@pytest.mark.parametrize("lines", [[call("1")], [call("1"), state(1)]])
def test_the_users_prices_apply(tmp_path, lines):
    assert costs(read(tmp_path, lines, prices=Prices(50))) == {"a": 0.009}
    assert costs(read(tmp_path, lines, prices=Prices(50, {MODEL: ModelPrice(input=1, output=1)}))) == {"a": 0.002}


@pytest.mark.parametrize("bad", ['{"type":"assistant","mess', "[1]", call("9", output=-1), call("9", output="7")])
def test_an_unreadable_line_is_located_and_the_rest_is_read(tmp_path, bad):
    filler = [{"type": "user", "sessionId": "a", "text": "x" * 100_000}] * 7
    logs = read(tmp_path, [call("1"), "", *filler, bad, *filler, bad, call("2")])
    assert (costs(logs), logs.unreadable_lines) == ({"a": 0.036}, 2)
    assert [place.split(": ")[0].rsplit(":")[-1] for place in logs.unreadable] == ["10", "18"]


@pytest.mark.parametrize("files", [[], [[]], [["not json"]], [[{"type": "other"}]]])
def test_nothing_readable_is_an_error(tmp_path, files):
    with pytest.raises(SettingsError, match="nothing readable"):
        read(tmp_path, *files)


def test_a_missing_path_or_another_database_is_an_error(tmp_path):
    with pytest.raises(SettingsError, match="cannot be read"):
        read_logs([tmp_path / "absent"], Prices())
    with closing(sqlite3.connect(tmp_path / "other.db")) as store:
        store.execute("CREATE TABLE things (id)")
    with pytest.raises(SettingsError, match="OpenCode 2"):
        read_logs([tmp_path / "other.db"], Prices())


def test_a_call_before_the_first_timestamp_is_not_dated_today(tmp_path):
    undated = {name: value for name, value in call("1").items() if name != "timestamp"}
    spends = read(tmp_path, [undated, call("2")]).sessions[0].spends
    assert spends == read(tmp_path, [call("1"), call("2")]).sessions[0].spends
