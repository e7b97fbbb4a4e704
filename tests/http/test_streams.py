"""SSE framing, malformed events in streams and pages, and size limits."""

import contextlib
import json
import tracemalloc

import anyio
import httpx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from session_router import APIConnectionError, APIError, LimitError, NotFoundError, ServerError, events

from .support import (
    MockServer,
    build_agent_message,
    build_response,
    create_endless_body,
    encode_frame,
    list_events_from_body,
    stream_chunks,
)

pytestmark = pytest.mark.anyio

MIB = 2**20
TEXT = "é \u2028 \u2029 \x85 \U0001f600"
SAMPLE = (
    '\ufeffdata:{"type":"first"}\n\n'
    ": connected\n\n"
    f"event: message\nid: 7\nretry: 5\ndata: {json.dumps(build_agent_message(TEXT), ensure_ascii=False)}   \n\n"
    'event: ping\ndata: not JSON\n\ndata: {"type": "ping"}\n\n'
    "event: error\n\ndata:\n\ndata\n\n\n\n"
    'data: {"type":\n: between the lines\ndata\ndata: "last"}\nevent: other\n\n'
    'data: {"type": "never finished"}\n'
)
SAMPLE_EVENTS = [{"type": "first"}, build_agent_message(TEXT), {"type": "last"}]


def split_bytes(data, offsets):
    offsets = sorted(offsets)
    return [data[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]


async def collect_raw_events(*chunks):
    seen = []
    async with MockServer(build_response(*chunks)).create_client() as client, client.stream_events("s") as stream:
        with contextlib.suppress(APIError):
            async for event in stream:
                seen.append(repr(event.raw))
            seen.append("end")
    return seen


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
async def test_frames_are_parsed_at_every_chunk_boundary(newline):
    data = SAMPLE.replace("\n", newline).encode()
    for offsets in [range(len(data)), *([offset] for offset in range(len(data)))]:
        assert [event.raw for event in await stream_chunks(*split_bytes(data, offsets))] == SAMPLE_EVENTS


FRAGMENTS = [b"data:", b"data: ", b"event:", b"error", b"ping", b":", b"\n", b"\n\n", b"\r", b"\r\n", b"\xef\xbb\xbf"]
RANDOM_FRAGMENTS = st.lists(
    st.sampled_from([*FRAGMENTS, b"{", b"}", b"data: {}\n", encode_frame(build_agent_message("a"))])
    | st.binary(max_size=3)
)


@settings(max_examples=200)
@given(RANDOM_FRAGMENTS.map(b"".join), st.lists(st.integers(0, 60)))
@example(b"data: {\r\ndata: }\r\n\r\n", [8, 8, 9])
def test_events_do_not_depend_on_chunk_boundaries(data, offsets):
    async def compare_events():
        assert await collect_raw_events(*split_bytes(data, offsets)) == await collect_raw_events(data)

    anyio.run(compare_events)


@pytest.mark.parametrize(
    ("data", "expected_class", "message"),
    [
        (b'{"error": {"type": "overloaded_error", "message": "Busy"}}', ServerError, "Busy .529"),
        (b'{"error": {"type": "not_found_error", "message": "Gone"}}', NotFoundError, "Gone .404"),
        (b"plain text", ServerError, "b'plain text'"),
    ],
)
async def test_error_frame_raises_after_the_preceding_events(data, expected_class, message):
    body = (
        encode_frame(build_agent_message("before"))
        + b"event: error\ndata: %b\n\n" % data
        + encode_frame(build_agent_message("after"))
    )
    async with (
        MockServer(build_response(body, headers={"request-id": "req_1"})).create_client().stream_events("s") as stream
    ):
        assert [event.text for event in await stream.receive()] == ["before"]
        with pytest.raises(expected_class, match=message) as raised:
            await stream.receive()
    assert (raised.value.request_id, raised.value.transient) == ("req_1", True)


@pytest.mark.parametrize("data", [b'{"type": "agent.mess', b"[]", b"null"])
async def test_frame_that_is_not_a_json_object_raises_connection_error(data):
    with pytest.raises(APIConnectionError):
        await stream_chunks(b"data: %b\n\n" % data)


@pytest.mark.parametrize("failure_mode", ["mid_frame", "reset"])
async def test_lost_connection_raises_on_every_receive(sim, client, failure_mode):
    async with client.stream_events(sim.session().id) as stream:
        sim.faults.cut_streams(failure_mode)
        for _ in range(2):
            with pytest.raises(APIConnectionError):
                await stream.receive()


async def test_iterating_and_receiving_can_be_mixed():
    async with (
        MockServer(build_response(encode_frame(build_agent_message("a")) + encode_frame(build_agent_message("b"))))
        .create_client()
        .stream_events("s") as stream
    ):
        assert (await anext(stream)).text == "a"
        assert [event.text for event in await stream.receive()] == ["b"]


async def test_exiting_the_context_closes_the_stream():
    body = create_endless_body(repeated_chunk=encode_frame(build_agent_message("again")))
    async with MockServer(build_response(body=body)).create_client().stream_events("s") as stream:
        await anext(stream)
    assert body.is_closed


def encode_call(value):
    return b'{"type": "agent.tool_use", "id": "odd", "name": "bash", "input": {"a": %b}}' % value


@pytest.mark.parametrize(
    ("unusual_event", "expected_class"),
    [
        (b'{"type": "agent.dream", "id": "odd"}', events.Unknown),
        (b'{"type": "agent.message", "id": "odd", "content": 5}', events.Unknown),
        (json.dumps(build_agent_message("\ud83d", id="odd")).encode(), events.AgentMessage),
        (b'{"type": "agent.message", "id": "odd", "content": [{"type": "text", "text": "\xff"}]}', events.AgentMessage),
        (b'{"type": "agent.thinking", "id": "odd", "new": %b}' % (b"[" * 9999 + b"]" * 9999), events.AgentThinking),
        (encode_call(b"9" * 5000), events.AgentToolUse),
        (encode_call(b"[" * 198 + b"]" * 198), events.AgentToolUse),
        (encode_call(b"[" * 199 + b"]" * 199), events.Unknown),
        (encode_call(b"[" * 9999 + b"]" * 9999), events.Unknown),
    ],
    ids=["new", "malformed", "surrogate", "not UTF-8", "deep extra", "long number", "200 deep", "201 deep", "deep"],
)
async def test_unusual_event_fails_neither_a_stream_nor_a_page(unusual_event, expected_class):
    valid_event = json.dumps(build_agent_message("fine", id="plain")).encode()
    expected = [(events.AgentMessage, "plain"), (expected_class, "odd"), (events.AgentMessage, "plain")]
    for received in (
        await stream_chunks(*(b"data: %b\n\n" % text for text in (valid_event, unusual_event, valid_event))),
        await list_events_from_body(b'{"data": [%b, %b, %b]}' % (valid_event, unusual_event, valid_event)),
    ):
        assert [(type(event), event.raw["id"]) for event in received] == expected


async def test_page_items_that_are_not_objects_are_skipped():
    assert [event.type for event in await list_events_from_body(b'{"data": [null, 5, {"type": "new"}, []]}')] == ["new"]


def build_large_event_chunks(size, chunk_size):
    start, end = json.dumps(build_agent_message("@")).encode().split(b"@")
    return [start, *[b"x" * chunk_size] * (size // chunk_size), end]


async def test_64_mib_event_is_decoded():
    # With 4 KiB chunks, a splitter that copied its buffer for each chunk would copy 512 GiB.
    (event,) = await stream_chunks(b"data: ", *build_large_event_chunks(64 * MIB, 4096), b"\n\n")
    assert len(event.text) == 64 * MIB


@pytest.mark.parametrize("repeated_chunk", [b"x" * MIB, b"x" * MIB + b"\ndata: "], ids=["one line", "many lines"])
async def test_endless_event_raises_limit_error(repeated_chunk):
    body = create_endless_body(encode_frame(build_agent_message("before")) + b"data: ", repeated_chunk)
    async with MockServer(build_response(body=body)).create_client().stream_events("s") as stream:
        assert (await anext(stream)).text == "before"
        with pytest.raises(LimitError, match="128 MiB"):
            await anext(stream)
    assert 128 * MIB < body.read_bytes < 131 * MIB


async def test_comments_do_not_count_towards_the_size_limit():
    comments = [b":" + b"x" * MIB + b"\n"] * 130
    tracemalloc.start()
    try:
        assert len(await stream_chunks(*comments, encode_frame(build_agent_message("after")))) == 1
        assert tracemalloc.get_traced_memory()[1] < 10 * MIB
    finally:
        tracemalloc.stop()


async def test_endless_response_raises_limit_error():
    body = create_endless_body()
    with pytest.raises(LimitError, match="256 MiB"):
        await MockServer(build_response(body=body)).create_client().get_session("s")
    assert (body.read_bytes // MIB, body.is_closed) == (257, True)


async def test_endless_error_page_is_truncated():
    body = create_endless_body()
    with pytest.raises(NotFoundError):
        await MockServer(build_response(body=body, status=404)).create_client().get_session("s")
    assert (body.read_bytes // MIB, body.is_closed) == (2, True)


async def test_oversized_page_is_requested_again_with_a_smaller_limit():
    def build_oversized_response():
        return httpx.Response(200, stream=create_endless_body())

    server = MockServer(
        build_oversized_response,
        build_oversized_response,
        {"data": [build_agent_message("fits")], "next_page": "a"},
        build_oversized_response,
    )
    listing = server.create_client().list_events("s")
    assert (await anext(listing)).text == "fits"
    with pytest.raises(LimitError):
        await anext(listing)
    assert [request.url.params["limit"] for request in server.requests] == ["1000", "100", "10", "10", "1"]
