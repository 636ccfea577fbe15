import json
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import pytest
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent
from msgspec import inspect

from spendbus import asyncapi
from spendbus_events import codec
from tests.support import commands, node

COMMITTED = Path(__file__).parents[2] / "docs" / "asyncapi.json"


def test_the_committed_document_is_current():
    assert COMMITTED.read_text() == asyncapi.document(), "run `python -m spendbus.asyncapi > docs/asyncapi.json`"


def test_the_asyncapi_parser_accepts_it():
    done = commands.finish(node.start("parse.mjs", COMMITTED))
    assert json.loads(done.stdout) == {"parsed": True, "errors": []}


def example(kind):
    match kind:
        case inspect.StructType():
            return kind.cls(**{field.name: example(field.type) for field in kind.fields if field.required})
        case inspect.LiteralType():
            return kind.values[0]
    return {inspect.StrType: "x", inspect.IntType: 1, inspect.DateTimeType: datetime.now(UTC)}[type(kind)]


@pytest.mark.parametrize("kind", asyncapi.KINDS)
def test_the_cloudevents_sdk_parses_every_kind(kind):
    event = example(inspect.type_info(kind))
    parsed = JSONFormat().read(CloudEvent, codec.encode(event))
    assert (parsed.get_type(), parsed.get_time()) == (kind.__struct_config__.tag, event.time)
    assert parsed.get_data() == msgspec.json.decode(codec.encode(event)).get("data")
