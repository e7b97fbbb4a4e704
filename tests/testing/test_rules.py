"""Request validation, pagination and stream framing."""

import anyio
import pytest

from session_router.testing import Simulator

from .support import (
    IDLE,
    INTERRUPT,
    OUTCOME,
    SessionClient,
    advance_clock,
    build_allow,
    build_budget,
    build_call_script,
    build_delegate_script,
    build_message,
    build_result,
    build_text,
    create_http_client,
    filter_by_type,
    get_only_call,
    get_only_child,
    run_in_simulator,
    run_with_virtual_clock,
    say_hello,
    start_session,
    summarize_events,
    think_slowly,
)

SYSTEM = {"type": "system.message", "content": build_text("Be brief")}


@run_in_simulator
async def test_answer_before_the_crosspost_returns_400_by_default(sim):
    client = start_session(sim, build_delegate_script(build_call_script("bash", permission="ask")))
    async with client.open_stream() as stream:
        await client.send(build_message())
        while not (idles := filter_by_type(await stream.read_events(), IDLE)):
            pass
        (call_id,) = idles[0]["stop_reason"]["event_ids"]
        assert await client.send_for_status(build_allow(call_id)) == 400
        assert [event["id"] for event in await stream.read_events()] == [call_id]
        assert await client.send_for_status(build_allow(call_id)) == 200
    assert [request.events for request in sim.refusals] == [[build_allow(call_id)]]
    assert sim.posts == [[build_message()], [build_allow(call_id)], [build_allow(call_id)]]


@pytest.mark.parametrize(
    "events",
    [
        [],
        ["hello"],
        [{"type": "agent.message", "content": build_text("x")}],
        [{"type": ["user.message"]}],
        [build_message("")],
        [build_message() | {"id": "client_id"}],
        [build_message() | {"content": [{"type": "redacted"}]}],
        [SYSTEM],
        [build_message(), SYSTEM, build_message()],
        [INTERRUPT, SYSTEM],
        [INTERRUPT | {"session_thread_id": "sthr_none"}],
        [OUTCOME | {"max_iterations": 21}],
        [OUTCOME | {"rubric": "Rhymes"}],
        [OUTCOME, OUTCOME],
        [build_message(), build_allow("sevt_none")],
    ],
)
@run_in_simulator
async def test_invalid_event_rejects_the_whole_request(sim, events):
    client = start_session(sim, say_hello)
    response = await client.send(*events)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
    assert response.json()["request_id"] == response.headers["request-id"]
    assert not client.session.received and not client.session.history


@pytest.mark.parametrize(
    ("event_type", "permission", "answers", "statuses", "echo_count"),
    [
        ("custom_tool_use", "allow", [build_result, build_result], [200, 200], 1),
        ("custom_tool_use", "allow", [build_allow], [400], 0),
        ("custom_tool_use", "ask", [build_result, build_allow, build_result], [400, 200, 200], 2),
        ("custom_tool_use", "deny", [build_result], [200], 0),
        ("tool_use", "ask", [build_allow, build_allow], [200, 400], 1),
        ("tool_use", "ask", [build_result], [400], 0),
        ("tool_use", "ask", [lambda id: build_allow(id) | {"deny_message": "No"}], [400], 0),
    ],
)
@run_in_simulator
async def test_answers_are_validated_against_the_emitted_call(
    sim, event_type, permission, answers, statuses, echo_count
):
    client = start_session(sim)
    call = client.session.emit({"type": f"agent.{event_type}", "name": "t", "evaluated_permission": permission})
    assert [await client.send_for_status(answer(call["id"])) for answer in answers] == statuses
    assert len(client.session.history[1:]) == echo_count


@run_in_simulator
async def test_message_is_rejected_while_calls_are_open(sim):
    client = start_session(sim, build_call_script("lookup"))
    await client.send_and_collect(build_message())
    call = get_only_call(client.session)
    assert f"waiting on responses to events [{call.id}]" in (await client.send(build_message())).text
    assert [event["type"] for event in await client.send_and_collect(build_result(call.id), SYSTEM)][:2] == [
        "user.custom_tool_result",
        "system.message",
    ]


@run_in_simulator
async def test_only_idle_threads_and_sessions_can_be_archived(sim):
    client = start_session(sim, build_delegate_script(think_slowly))
    await client.send_and_collect(build_message())
    child = get_only_child(client.session)
    child_archive_path, primary_archive_path = (
        f"/threads/{thread.id}/archive" for thread in (child, client.session.primary)
    )
    for path in (child_archive_path, primary_archive_path, "/archive"):
        assert (await client.post(path)).status_code == 400
    assert (
        (await client.http.delete(client.path)).status_code
        == (await client.post(agent={"tools": []})).status_code
        == 400
    )

    await client.send_and_collect(INTERRUPT)
    assert (await client.post(child_archive_path)).json()["status"] == "terminated"
    assert [thread["id"] for thread in await client.list_all("/threads", **{"statuses[]": "terminated"})] == [child.id]
    assert await client.send_for_status(INTERRUPT | {"session_thread_id": child.id}) == 400
    assert (await client.post("/archive")).json()["status"] == "terminated"
    assert "archived session" in (await client.send(build_message())).text
    assert (await client.http.delete(client.path)).json() == {"id": client.session.id, "type": "session_deleted"}
    assert (await client.get()).status_code == 404


@pytest.mark.parametrize(
    ("changes", "suffix", "status"),
    [
        ({"authorization": ""}, "", 401),
        ({"authorization": "Bearer wrong"}, "", 401),
        ({"authorization": "", "x-api-key": "right"}, "", 200),
        ({"anthropic-version": ""}, "", 400),
        ({"anthropic-beta": "other"}, "", 400),
        ({"anthropic-beta": "other"}, "/threads", 404),
        ({"anthropic-beta": "other, managed-agents-2026-04-01"}, "/threads", 200),
        ({}, "/nothing", 404),
    ],
)
def test_headers_are_checked(changes, suffix, status):
    async def run_scenario():
        async with Simulator(api_key="right") as sim:
            return await SessionClient(sim, sim.session(), headers=sim.headers | changes).get(suffix)

    assert run_with_virtual_clock(run_scenario).status_code == status


@run_in_simulator
async def test_body_over_32_mb_returns_413(sim):
    assert await start_session(sim).send_for_status(build_message("x" * 2**25)) == 413


@pytest.mark.parametrize(
    "fields",
    [
        {"async_tools": None},
        {"budget": build_budget("05")},
        {"budget": 5},
        {"metadata": {"key": "x" * 513}},
        {"initial_events": [INTERRUPT]},
        {"agent": {"type": "agent"}},
    ],
)
@run_in_simulator
async def test_invalid_create_request_creates_no_session(sim, fields):
    body = {"agent": sim.agent(say_hello), "environment_id": sim.environment(), **fields}
    async with create_http_client(sim) as http:
        assert (await http.post("/v1/sessions", json=body)).status_code == 400
    assert not sim.sessions


@run_in_simulator
async def test_update_patches_metadata_and_emits_only_changed_fields(sim):
    client = start_session(sim, title="Same", metadata={"a": "1", "b": "2"})
    await client.post(title="Same", metadata={"a": None, "c": "3"})
    (event,) = client.session.history
    assert event["metadata"] == {"b": "2", "c": "3"} and "title" not in event


@run_in_simulator
async def test_events_are_paged_ordered_and_filtered(sim):
    client = start_session(sim)
    events = [client.session.emit({"type": event_type}) for event_type in "abcabca"]
    assert await client.list_all(limit=2) == events
    assert await client.list_all(limit=3, order="desc") == events[::-1]
    assert await client.list_all(limit=1, **{"types[]": ["a", "c"]}) == [
        event for event in events if event["type"] != "b"
    ]
    for name, expected in {"gt": events[4:], "gte": events[3:], "lt": events[:3], "lte": events[:4]}.items():
        assert await client.list_all(**{f"created_at[{name}]": events[3]["processed_at"]}) == expected

    cursor = (await client.get("/events", limit=1)).json()["next_page"]
    for params in [{"page": cursor, "order": "desc"}, {"page": "x"}, {"limit": 0}, {"types[]": "session.deleted"}]:
        assert (await client.get("/events", **params)).status_code == 400
    assert (await client.get(f"/threads/{client.session.primary.id}/events", order="desc")).status_code == 400
    assert (await client.get("/events/stream", **{"event_deltas[]": "agent.tool_use"})).status_code == 400


@run_in_simulator
async def test_sessions_are_listed_newest_first_in_both_directions(sim):
    sessions = [sim.session() for _ in range(5)]
    ids = [session.id for session in reversed(sessions)]
    http = create_http_client(sim)

    async def get_page(**params):
        body = (await http.get("/v1/sessions", params=params)).json()
        return [session["id"] for session in body["data"]], body

    _, first = await get_page(limit=2)
    second_page_ids, second = await get_page(limit=2, page=first["next_page"])
    assert second_page_ids == ids[2:4] and first["prev_page"] is None
    assert (await get_page(limit=2, page=second["prev_page"]))[0] == ids[:2]
    sessions[0].archive()
    sessions[1].emit({"type": "session.status_running"})
    assert (await get_page())[0] == ids[:4] and (await get_page(include_archived="true"))[0] == ids
    assert (await get_page(**{"statuses[]": "running"}))[0] == [sessions[1].id]


@run_in_simulator
async def test_stream_uses_the_api_framing_and_replays_no_events(sim):
    client = start_session(sim)
    client.session.emit({"type": "before"})
    async with client.open_stream() as stream:
        client.session.emit({"type": "t", "id": "1", "processed_at": None, "text": "\u2028\ud800"})
        await stream.read_all()
    frame = 'event: message\ndata: {"id":"1","processed_at":null,"type":"t","text":"\u2028\\ud800"}\n\n'
    assert stream.raw.decode() == ": connected\n\n" + frame and not sim.streams


@run_in_simulator
async def test_event_can_be_streamed_listed_or_listed_late(sim):
    client = start_session(sim)
    async with client.open_stream() as stream:
        client.session.emit({"type": "live"}, listed=False)
        client.session.emit({"type": "late"}, listed_after=5)
        client.session.emit({"type": "stored"}, streamed=False)
        assert summarize_events(await client.list_all()) == ["stored"]
        await anyio.sleep(5)
        assert summarize_events(await client.list_all()) == ["late", "stored"]
        assert summarize_events(await stream.read_all()) == ["live", "late"]


@run_in_simulator
async def test_disabling_auto_echo_keeps_events_queued(sim):
    client = start_session(sim)
    client.session.auto_echo = False
    (queued_event,) = (await client.send(build_message())).json()["data"]
    await advance_clock()
    assert await client.list_all() == [queued_event] and "processed_at" not in queued_event
    client.session.echo(client.session.received[-1])
    (echo,) = await client.list_all()
    assert echo["id"] == queued_event["id"] and echo["processed_at"]
