"""Decoding of unknown, malformed and random events."""

import copy
import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from session_router import Block, LimitError, events

CALL = {"type": "agent.tool_use", "id": "c", "name": "bash", "input": {}, "evaluated_permission": "ask"}


def decode_object(raw):
    return events.decode(json.dumps(raw).encode())


def build_message(*blocks, **fields):
    return {"type": "agent.message", "content": list(blocks), **fields}


def build_text_block(text):
    return {"type": "text", "text": text}


def test_unknown_type_keeps_its_id_timestamp_and_json():
    raw = {"type": "agent.dream", "id": "e", "processed_at": "2026-10-21T00:00:00Z", "of": "sheep"}
    event = pickle.loads(pickle.dumps(decode_object(raw)))
    assert (type(event), event.type, event.id, event.processed_at.year) == (events.Unknown, "agent.dream", "e", 2026)
    assert event.raw == raw


@pytest.mark.parametrize(
    "raw",
    [
        {},
        {"type": 5},
        {"type": ["agent.message"]},
        {"type": "preview", "state": "final"},
        {"type": "agent.message"},
        build_message("not a block"),
        {"type": "agent.message", "content": build_text_block("not a list")},
        {"type": "session.status_idle", "stop_reason": "end_turn"},
        CALL | {"input": "ls"},
        CALL | {"name": None},
        CALL | {"evaluated_permission": {"type": "deny"}},
        CALL | {"session_thread_id": 5},
    ],
)
def test_malformed_event_is_unknown(raw):
    event = decode_object(raw)
    assert (type(event), event.raw) == (events.Unknown, raw)


@pytest.mark.parametrize("data", [b"", b"[]", b"5", b'"type"', b'{"type": "agent.thinking"', b"{} {}", b"[" * 9999])
def test_non_object_json_raises_value_error(data):
    with pytest.raises(ValueError):
        events.decode(data)


def test_unknown_enum_values_are_accepted():
    assert decode_object({"type": "session.status_idle", "stop_reason": {"type": "nap"}}).stop_reason.type == "nap"
    assert decode_object(CALL | {"evaluated_permission": "perhaps"}).evaluated_permission == "perhaps"


def test_invalid_optional_field_is_dropped():
    idle = {"type": "session.status_idle", "stop_reason": {"type": "end_turn", "event_ids": None}, "stop_details": 5}
    assert decode_object(idle | {"processed_at": "today"}) == events.SessionStatusIdle(
        stop_reason=events.StopReason(type="end_turn")
    )
    usage = {"input_tokens": 7, "cache_read_input_tokens": None}
    assert decode_object({"type": "span.model_request_end", "model_usage": usage}).model_usage.input_tokens == 7
    error = {"type": "new_error", "message": "Oh", "retry_status": "soon"}
    assert decode_object({"type": "session.error", "error": error}).error.message == "Oh"


def test_unknown_block_type_does_not_fail_the_message():
    event = decode_object(
        build_message(
            build_text_block("a"),
            {"type": "chart", "source": [1], "title": {}},
            {"type": "redacted"},
            build_text_block("b"),
        )
    )
    assert ([block.type for block in event.content], event.text) == (["text", "chart", "redacted", "text"], "ab")


@pytest.mark.parametrize("text", ["cut \ud83d", "\udc00", "a\u2028b", "\x00", '\\"' + "[{" * 300])
def test_special_characters_are_preserved(text):
    assert decode_object(build_message(build_text_block(text) | {text: 1}, **{text: 1})).text == text
    assert decode_object(CALL | {"input": {text: [text]}}).input == {text: [text]}


@pytest.mark.parametrize("depth", [190, 600, 9999])
def test_deep_event_can_be_compared_copied_and_pickled(depth):
    nested_arrays = b"[" * depth + b"]" * depth
    event = events.decode(b'{"type": "session.updated", "title": "T", "agent": {"a": %b}}' % nested_arrays)
    assert pickle.loads(pickle.dumps(event)) == copy.deepcopy(event) == event
    assert event.title == event.raw["title"] == "T"


def test_event_over_the_size_limit_raises_limit_error():
    with pytest.raises(LimitError, match="128 MiB"):
        events.decode(bytes(128 * 2**20 + 1))


def test_raw_is_a_fresh_copy():
    event = decode_object(CALL | {"_json": "a field like any other"})
    event.raw["input"]["a"] = 1
    assert (event.raw, event.input) == (CALL | {"_json": "a field like any other"}, {})


def test_raw_of_a_constructed_event_is_built_from_its_fields():
    assert decode_object(events.AgentMessage(content=(Block(type="text", text="Hi"),)).raw).text == "Hi"
    assert copy.replace(decode_object(CALL), name="read").raw["name"] == "read"


def test_only_unprocessed_client_events_are_queued():
    interrupt = {"type": "user.interrupt"}
    assert decode_object(interrupt).queued
    assert decode_object(interrupt | {"processed_at": None}).queued
    assert not decode_object(interrupt | {"processed_at": "2026-10-21T00:00:00Z"}).queued
    assert not decode_object(CALL).queued


def test_timestamps_of_different_precision_are_ordered():
    times = [
        decode_object(CALL | {"processed_at": f"2026-10-21T00:00:00.{fraction}Z"}).processed_at
        for fraction in ("628", "628001")
    ]
    assert times[0] < times[1]


@pytest.mark.parametrize(
    "raw",
    [
        {"type": "user.tool_confirmation", "tool_use_id": "c", "result": "allow"},
        {"type": "user.custom_tool_result", "custom_tool_use_id": "c"},
        {"type": "user.tool_result", "tool_use_id": "c"},
        {"type": "agent.tool_result", "tool_use_id": "c"},
        {"type": "agent.mcp_tool_result", "mcp_tool_use_id": "c"},
    ],
)
def test_every_answer_has_a_call_id(raw):
    assert decode_object(raw).call_id == "c"


def test_image_and_document_blocks_build_their_source():
    assert Block.image(b"abc").source == {"type": "base64", "media_type": "image/png", "data": "YWJj"}
    assert Block.image(url="https://a.invalid").source == {"type": "url", "url": "https://a.invalid"}
    assert Block.document(file_id="f").source == {"type": "file", "file_id": "f"}
    assert Block.document("Notes").source == {"type": "text", "media_type": "text/plain", "data": "Notes"}
    for sources in {}, {"data": b""}, {"data": b"abc", "file_id": "f"}:
        with pytest.raises(ValueError, match="exactly one"):
            Block.image(**sources)


STRINGS = st.sampled_from(["", "text", "\ud800", "2026-10-21T00:00:00Z", "0000-01-01T00:00:00+24:00"])
KEYS = st.sampled_from(["type", "id", "text", "content", "event_ids", "error", "retry_status", "amount", "\ud800"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | STRINGS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
EVENTS = st.one_of(
    st.fixed_dictionaries({"type": st.just(name)}, optional=dict.fromkeys(cls.__struct_fields__, VALUES))
    for name, cls in events.CLASSES.items()
)


@settings(max_examples=300)
@given(EVENTS)
def test_any_object_becomes_an_event(raw):
    event = decode_object(raw)
    assert (event.type, event.raw) == (raw["type"], raw)
    assert pickle.loads(pickle.dumps(event)) == event
    assert isinstance(getattr(event, "text", ""), str)


VALID_JSON = json.dumps(CALL | {"input": {"a": [1.5, "é"]}, "extra": {"b": ["c", 10]}}).encode()
CORRUPTIONS = (
    st.sampled_from([b"\\", b'"', b"\\ud800", b"\xff", b"\x00", b"[" * 2000, b"e999", b"9" * 5000]) | st.binary()
)


@settings(max_examples=500)
@given(st.integers(0, len(VALID_JSON)), st.integers(0, 3), CORRUPTIONS)
def test_corrupted_json_decodes_or_raises_value_error(offset, length, corruption):
    try:
        event = events.decode(VALID_JSON[:offset] + corruption + VALID_JSON[offset + length :])
    except ValueError:
        return
    assert isinstance(event.raw, dict)
