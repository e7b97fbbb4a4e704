"""Each route of `Client`, and pagination."""

import json
from datetime import UTC, datetime
from types import MappingProxyType
from urllib.parse import unquote

import anyio
import pytest

from session_router import APIConnectionError, BadRequestError, NotFoundError, events
from session_router.testing import Quirks

from ..clocks import virtual_time  # noqa: F401
from .support import MESSAGE, MockServer, build_agent_message, open_stream

pytestmark = pytest.mark.anyio


async def test_session_is_created_updated_archived_and_deleted(sim, client):
    agent = await client.create_agent(name="lead", model="claude-sonnet-5", system="Be brief")
    environment = await client.create_environment(name="box", config={"type": "cloud"})
    session = await client.create_session(agent["id"], environment["id"], title="One", metadata={"a": "1", "b": "2"})
    assert (await client.get_session(session["id"]))["title"] == "One"

    updated = await client.update_session(session["id"], title="Two", metadata={"a": None})
    assert (updated["title"], updated["metadata"]) == ("Two", {"b": "2"})

    assert (await client.archive_session(session["id"]))["archived_at"]
    assert await client.list_sessions() == []
    assert [s["id"] for s in await client.list_sessions(include_archived=True)] == [session["id"]]

    assert await client.delete_session(session["id"]) == {"id": session["id"], "type": "session_deleted"}
    with pytest.raises(NotFoundError):
        await client.get_session(session["id"])


async def test_agent_keeps_its_versions(client):
    first = await client.create_agent(name="lead", model="claude-sonnet-5", system="Old")
    await client.update_agent(first["id"], version=first["version"], system="New")
    assert (await client.get_agent(first["id"]))["system"] == "New"
    assert (await client.get_agent(first["id"], version=first["version"]))["system"] == "Old"


async def test_sent_event_is_returned_streamed_and_listed(sim, client):
    session = sim.session()
    async with client.stream_events(session.id) as stream:
        (accepted,) = await client.send_events(session.id, iter([MappingProxyType(MESSAGE)]))
        echo = await anext(stream)
    assert isinstance(accepted, events.UserMessage)
    assert (echo.id, echo.text) == (accepted.id, "Go")
    assert accepted.id in [event.id for event in await client.list_events(session.id)]
    assert not sim.streams


async def test_send_may_return_no_data():
    assert await MockServer({}).create_client().send_events("s", [MESSAGE]) == []


async def test_lone_surrogate_is_sent_as_an_escape():
    server = MockServer()
    await server.create_client().send_events("s", [build_agent_message("cut \ud83d")])
    assert json.loads(server.requests[0].content.decode("ascii")) == {"events": [build_agent_message("cut \ud83d")]}


async def test_thread_is_streamed_listed_and_archived(sim, client):
    session = sim.session()
    running_thread = session.add_thread("busy")
    idle_thread = session.add_thread("done")
    session.announce(running_thread, "running")
    session.announce(idle_thread, "idle", stop_reason={"type": "end_turn"})
    async with client.stream_events(session.id, thread_id=running_thread.id) as stream:
        emitted = session.emit(build_agent_message("Working"), to=running_thread)
        assert (await anext(stream)).raw == emitted
    assert (await client.list_events(session.id, thread_id=running_thread.id))[-1].raw == emitted

    assert len(await client.list_threads(session.id)) == 3
    assert [t["id"] for t in await client.list_threads(session.id, statuses=["running"])] == [running_thread.id]
    await client.archive_thread(session.id, idle_thread.id)
    assert (await client.get_thread(session.id, idle_thread.id))["archived_at"]


async def test_archive_retries_a_400_for_a_few_seconds(sim, client):
    session = sim.session()
    fault = sim.faults.fail("POST */archive", 400, times=float("inf"))
    with anyio.fail_after(10), pytest.raises(BadRequestError):
        await client.archive_session(session.id)
    fault.remaining = 2
    assert (await client.archive_session(session.id))["archived_at"]


async def test_delete_does_not_retry_workflow_run_open(sim, client):
    sim.faults.fail("DELETE *", 400, code="workflow_run_open")
    with pytest.raises(BadRequestError, match="workflow_run_open"):
        await client.delete_session(sim.session().id)


@pytest.mark.parametrize("resource_id", ["a/b", "../agents", "a?b=c", "a#b", "%2e%2e", "a b\r\n", "é", "a\\b"])
async def test_id_is_encoded_as_one_path_segment(resource_id):
    server = MockServer()
    await server.create_client().get_thread(resource_id, resource_id)
    segments = server.requests[0].url.raw_path.decode().split("/")
    assert [unquote(segment) for segment in segments] == ["", "v1", "sessions", resource_id, "threads", resource_id]
    assert not server.requests[0].url.query


@pytest.mark.parametrize("resource_id", ["", ".", "..", None, {"id": "sesn_1"}])
async def test_invalid_id_raises_value_error(resource_id):
    with pytest.raises(ValueError, match="not an id"):
        await MockServer().create_client().delete_session(resource_id)


@pytest.mark.parametrize("last_page_fields", [{}, {"next_page": None}, {"next_page": ""}])
async def test_listing_ends_only_when_the_cursor_is_empty(last_page_fields):
    pages = (
        {"data": [{"id": 1}], "next_page": "a+/="},
        {"data": [], "next_page": "b"},
        {"data": [{"id": 2}], **last_page_fields},
    )
    server = MockServer(*pages)
    assert await server.create_client().list_sessions(order="asc") == [{"id": 1}, {"id": 2}]
    assert [dict(request.url.params) for request in server.requests] == [
        {"order": "asc"},
        {"order": "asc", "page": "a+/="},
        {"order": "asc", "page": "b"},
    ]


async def test_pages_are_fetched_on_demand(sim, client):
    sim.quirks = Quirks(page_size=3)
    session = sim.session()
    ids = [session.emit(build_agent_message(str(index)))["id"] for index in range(8)]
    listing = client.list_events(session.id)
    first = await anext(listing)
    assert len(sim.requests) == 1
    assert [first.id, *[event.id async for event in listing]] == ids
    assert len(sim.requests) == 3


async def test_failed_page_can_be_requested_again(sim, client):
    sim.quirks = Quirks(page_size=1)
    session = sim.session()
    session.emit(build_agent_message("a"))
    session.emit(build_agent_message("b"))
    listing = client.list_events(session.id)
    await listing.next_page()
    sim.faults.fail("GET *", 400)
    with pytest.raises(BadRequestError):
        await listing.next_page()
    assert [event.text for event in await listing] == ["b"]


async def test_list_can_start_from_a_cursor():
    server = MockServer({"data": [], "next_page": "b"}, {"data": []})
    await server.create_client().list_threads("s", page="a")
    assert [request.url.params["page"] for request in server.requests] == ["a", "b"]


async def test_repeated_cursor_raises_connection_error():
    server = MockServer(*({"data": [], "next_page": cursor} for cursor in "aba"), {"data": []})
    with pytest.raises(APIConnectionError, match="repeated a page cursor"):
        await server.create_client().list_sessions()


async def test_events_are_filtered_by_type_and_time(sim, client):
    session = sim.session()
    first, second, _ = (
        session.emit(event)
        for event in (build_agent_message("a"), build_agent_message("b"), {"type": "agent.thinking"})
    )
    newest_first = await client.list_events(session.id, types="agent.message", order="desc")
    assert [event.id for event in newest_first] == [second["id"], first["id"]]
    after = {"gt": newest_first[1].processed_at}
    assert [e.id for e in await client.list_events(session.id, types={"agent.message"}, created_at=after)] == [
        second["id"]
    ]


async def test_filters_are_encoded_as_query_parameters():
    server = MockServer()
    since = datetime(2026, 1, 2, tzinfo=UTC)
    await server.create_client().list_sessions(
        statuses=("idle", "running"), include_archived=False, agent_id=None, created_at={"gte": since, "lt": "T"}
    )
    assert server.requests[0].url.params.multi_items() == [
        ("statuses[]", "idle"),
        ("statuses[]", "running"),
        ("include_archived", "false"),
        ("created_at[gte]", "2026-01-02T00:00:00+00:00"),
        ("created_at[lt]", "T"),
    ]


async def test_thread_event_filters_raise_type_error(client):
    with pytest.raises(TypeError, match="no order or types"):
        client.list_events("s", thread_id="t", types=["agent.message"], order="desc", limit=5)


@pytest.mark.parametrize("previews", ["agent.message", ["agent.message"]])
async def test_previews_are_sent_as_event_deltas(sim, client, previews):
    async with client.stream_events(sim.session().id, previews=previews):
        assert sim.requests[0].query == {"event_deltas[]": ["agent.message"]}


@pytest.mark.parametrize("send_request", [open_stream, lambda client: client.get_session("s")])
async def test_closed_client_raises_runtime_error(send_request):
    async with MockServer().create_client() as client:
        await send_request(client)
    with pytest.raises(RuntimeError, match="client is closed"):
        await send_request(client)
