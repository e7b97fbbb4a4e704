"""`start_session` validates its arguments, creates exactly one session, and interrupts it after a failure."""

import asyncio
import math

import anyio
import pytest

from session_router import APIError, Done, NotFoundError, StoreError, events
from session_router.testing import Quirks

from .support import CREATE, assert_only_reads, list_live_sessions, list_received_types, list_request_lines

pytestmark = pytest.mark.anyio

BUDGET = {"type": "limit", "max_list_cost": {"amount": "500", "currency": "USD"}}
INITIAL_EVENTS = [{"type": "user.message", "content": [{"type": "text", "text": "Go"}]}]
FULL_METADATA = {f"{index:064}": "v" * 512 for index in range(16)}


async def think_forever(agent):
    await agent.think(10**6)


async def test_fields_and_attach_options_apply_with_few_requests(sim, router, start):
    provided_values = []

    @router.tool
    async def get_time() -> str:
        return "noon"

    @router.on_attach
    async def record_provided(ctx):
        provided_values.append(ctx.get(int))

    async with start(title="Q3", metadata={"tenant": "acme"}, budget=BUDGET, vault_ids=None, provide=[7]) as session:
        assert isinstance(await session.run("Go"), Done)
        assert (session.title, session.metadata, provided_values) == ("Q3", {"tenant": "acme"}, [7])
        assert session.budget.max_list_cost.amount == "500"
    path = f"/v1/sessions/{session.id}"
    assert list_request_lines(sim) == [
        f"GET /v1/agents/{session.agent['id']}",
        CREATE,
        f"GET {path}/events/stream",
        f"GET {path}/threads",
        f"POST {path}/events",
    ]
    assert list_received_types(sim) == ["user.message"]


async def test_observers_receive_the_turn_of_initial_events(sim, router, start):
    sim.quirks = Quirks(request_time=0.3)
    texts = []

    @router.on(events.AgentMessage)
    async def record_text(event, ctx):
        texts.append(event.text)

    async with start(initial_events=INITIAL_EVENTS) as session:
        assert (await session.wait()).text == "Done."
    assert texts == ["Done."]


@pytest.mark.parametrize(
    ("options", "error_class", "message"),
    [
        ({"titel": "x"}, TypeError, "Did you mean 'title'"),
        ({"system": "x"}, TypeError, "agent_with_overrides"),
        ({"workspace_id": "w"}, TypeError, "Client"),
        ({"extra_body": {"agent": "a"}}, TypeError, "agent="),
        ({"title": 5}, TypeError, "title must be a str"),
        ({"resources": ["a.csv"]}, TypeError, "files="),
        ({"metadata": FULL_METADATA | {"a": "b"}}, ValueError, "17 keys"),
        ({"metadata": {"k" * 65: "v"}}, ValueError, "64 characters"),
        ({"metadata": {"k": "v" * 513}}, ValueError, "513 characters"),
        ({"metadata": {"k": 1}}, TypeError, "must be a str"),
        ({"metadata": {"session_router": "x"}}, ValueError, "reserved"),
        ({"budget": {"max_list_cost": 5}}, ValueError, "whole cents"),
        ({"initial_events": INITIAL_EVENTS * 51}, ValueError, "limit is 50"),
        ({"environment_id": ""}, ValueError, "environment_id"),
        ({"agent": None}, ValueError, "id of an agent"),
        ({"agent": {"id": "a", "verison": 1}}, TypeError, "Did you mean 'version'"),
        ({"agent": "agent_missing"}, NotFoundError, "no agent"),
        ({"grace": -1}, ValueError, "grace"),
        ({"files": [__file__, "missing.csv"]}, FileNotFoundError, "missing.csv"),
        ({"files": ["."]}, IsADirectoryError, "directory"),
        ({"files": [__file__, __file__]}, ValueError, "Two files"),
        ({"files": [b"content"]}, TypeError, "takes paths"),
        ({"files": {"../a": b""}}, ValueError, "relative path"),
        ({"files": {str(index): b"" for index in range(501)}}, ValueError, "limit is 500"),
        ({"resources": [{"type": "file", "file_id": "f", "mount_path": "/a.txt"}]}, ValueError, "Two files"),
    ],
)
async def test_invalid_argument_creates_nothing(sim, start, options, error_class, message):
    with pytest.raises(error_class, match=message):
        async with start(**{"files": {"a.txt": b"a"}} | options):
            pass
    assert_only_reads(sim)


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_unusable_store_creates_nothing(sim, router, start, tmp_path):
    router.tool(lambda: "", name="noop")
    (tmp_path / "store.db").write_text("This is not a database. " * 100)
    with pytest.raises(StoreError):
        async with start(store=tmp_path / "store.db"):
            pass
    assert_only_reads(sim)


@pytest.mark.parametrize("is_accepted", [True, False])
@pytest.mark.parametrize("fault", ["drop", "fail", "hang"])
async def test_lost_response_gives_one_session(sim, start, fault, is_accepted):
    getattr(sim.faults, fault)(CREATE, accepted=is_accepted)
    async with start() as session:
        assert isinstance(await session.run("Go"), Done)
    assert list(sim.sessions) == [session.id]


async def test_lost_response_is_found_among_identical_requests(sim, start):
    sim.quirks = Quirks(page_size=2)
    options = {"agent": sim.agent(think_forever), "environment_id": sim.environment()}
    sim.faults.drop(CREATE, accepted=True, times=5)
    session_ids = []

    async def record_session_id():
        async with start(**options) as session:
            session_ids.append(session.id)

    async with anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(record_session_id)
    assert sorted(session_ids) == sorted(sim.sessions)


async def test_duplicate_from_a_late_request_is_deleted(sim, client, start):
    sim.faults.drop(CREATE)
    async with start() as session:
        await client.request("POST", "/v1/sessions", json=sim.requests[0].body)  # the first request arrives
    assert [sim_session.id for sim_session in list_live_sessions(sim)] == [session.id]
    assert len(sim.sessions) == 2


@pytest.mark.parametrize("options", [{}, {"metadata": FULL_METADATA}])
async def test_request_is_not_repeated_if_its_session_cannot_be_searched_for(sim, start, options):
    sim.faults.drop(CREATE, accepted=True)
    sim.faults.fail("GET /v1/sessions", times=math.inf)
    with pytest.raises(APIError, match="may have been created"):
        async with start(**options):
            pass
    assert len(sim.sessions) == 1


async def test_all_metadata_keys_are_usable(start):
    async with start(metadata=FULL_METADATA) as session:
        assert session.metadata == FULL_METADATA


@pytest.mark.parametrize("options", [{}, {"initial_events": INITIAL_EVENTS}])
async def test_cancelled_create_leaves_no_session_or_file(sim, client, start, options):
    sim.faults.hang(CREATE, accepted=True)
    with anyio.move_on_after(5):
        async with start(think_forever, files={"a.txt": b"a"}, **options):
            pass
    assert (len(sim.sessions), list_live_sessions(sim)) == (1, [])
    assert (await client.request("GET", "/v1/files"))["data"] == []


async def test_session_that_is_created_after_the_cancellation_is_deleted(sim, client, start):
    async def deliver_request_late():
        await anyio.sleep(3)
        await client.request("POST", "/v1/sessions", json=sim.requests[0].body)

    sim.faults.hang(CREATE)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(deliver_request_late)
        with anyio.move_on_after(1):
            async with start():
                pass
    assert (len(sim.sessions), list_live_sessions(sim)) == (1, [])


async def test_exception_interrupts_the_session_and_drops_held_messages(sim, router, start):
    @router.tool
    async def wait_forever() -> str:
        await anyio.sleep_forever()

    async def call_tool(agent):
        await agent.call("wait_forever")

    with pytest.raises(KeyError):
        async with start(call_tool) as session:
            await session.send("Go")
            await anyio.sleep(1)
            await session.send("Held")
            raise KeyError
    assert list_received_types(sim) == ["user.message", "user.interrupt"]
    assert sim.now < 5, "the exit waited for the tool"


async def test_cancellation_interrupts_the_session(sim, start):
    with anyio.move_on_after(5):
        async with start(think_forever) as session:
            await session.run("Go")
    assert list_received_types(sim) == ["user.message", "user.interrupt"]


async def test_native_asyncio_cancellation_interrupts_the_session(sim, start, anyio_backend_name):
    if anyio_backend_name != "asyncio":
        pytest.skip("trio has only cancel scopes")
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(5), start(think_forever) as session:
            await session.run("Go")
    assert list_received_types(sim) == ["user.message", "user.interrupt"]


async def test_interrupt_follows_a_message_that_was_in_flight(sim, start):
    sim.faults.hang("POST */events", seconds=4)
    with anyio.move_on_after(1):
        async with start(think_forever) as session:
            await session.run("Go")
    assert list_received_types(sim)[-2:] == ["user.message", "user.interrupt"]


async def test_failed_attach_interrupts_the_session(sim, start):
    sim.faults.fail("GET */stream", 403)
    with pytest.raises(APIError):
        async with start(think_forever, initial_events=INITIAL_EVENTS):
            pass
    assert list_received_types(sim) == ["user.message", "user.interrupt"]


async def test_failed_interrupt_is_bounded_and_reported(sim, start):
    with pytest.raises(KeyError, match="could not be interrupted"):
        async with start(think_forever) as session:
            await session.send("Go")
            sim.faults.hang("POST */events", times=math.inf)
            raise KeyError
    assert sim.now < 11
