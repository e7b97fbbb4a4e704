"""A store written by commit 28a162f opens, and each kind of record in it is used.

The dumps pin the implicit formats too: the names that go into hashes, and the keys of stored JSON. Never regenerate
them with newer code to make a test pass.
"""

import contextlib
import json
import sqlite3
import time

import anyio
import httpx
import pytest

from session_router import Blocked, BudgetReached, Done, Failed, Interrupted, Refused, Store, Terminated, Unsatisfied
from session_router.testing import Says

from ..clocks import build_virtual_time_options
from .released.application import BASE_URL, CONVERSATION_OPTIONS, Application
from .released.generate import BASH_CALL, OUTPUT_DIRECTORY, RUNNING, build_call, build_idle, build_message
from .support import execute_sql
from .virtual import inline_worker_threads  # noqa: F401

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("location", ["sqlite", "postgresql"], indirect=True)]

TIME_COLUMNS = {
    "approvals": ["asked_at", "deadline", "settled_at"],
    "records": ["expires_at"],
    "sessions": ["changed_at"],
    "conversations": ["saved_at"],
}


@pytest.fixture
def anyio_backend():
    return "asyncio", build_virtual_time_options("asyncio")


def restore_dump(location):
    """Load the dump as if it had just been written, and return the recording of its sessions."""
    database_name = "postgresql" if "://" in location else "sqlite"
    script = (OUTPUT_DIRECTORY / f"{database_name}.sql").read_text(encoding="utf-8")
    recording = json.loads((OUTPUT_DIRECTORY / f"{database_name}.json").read_text(encoding="utf-8"))
    elapsed = time.time() - recording["generated_at"]
    for table, columns in TIME_COLUMNS.items():
        script += f"UPDATE session_router_{table} SET {', '.join(f'{name} = {name} + {elapsed}' for name in columns)};"
    if database_name == "postgresql":
        execute_sql(location, script)
    else:
        with contextlib.closing(sqlite3.connect(location, isolation_level=None)) as connection:
            connection.executescript(f"PRAGMA synchronous = OFF; {script}")
    return recording["sessions"]


class RestoredApplication(Application, httpx.AsyncBaseTransport):
    """Serves each recorded session under its recorded id, which is part of scopes and hashes."""

    def __init__(self, sim, location):
        super().__init__()
        self.sim = sim
        self.ids = {}
        self.sessions = {}
        for name, recorded in restore_dump(location).items():
            self.ids[name] = recorded["id"]
            self.sessions[name] = sim.play(recorded["events"], live=False)
            self.sessions[name].fields |= {"id": recorded["id"], "updated_at": recorded["updated_at"]}

    async def handle_async_request(self, request):
        for name, session_id in self.ids.items():
            request.url = request.url.copy_with(path=request.url.path.replace(session_id, self.sessions[name].id))
        return await self.sim.transport.handle_async_request(request)

    async def get_answer(self, name, event=None):
        """The answer to a new call, or to the call that the session was recorded with."""
        sim_session = self.sessions[name]
        call = sim_session.calls[sim_session.emit(event)["id"]] if event else next(iter(sim_session.calls.values()))
        await self.service.wake(self.ids[name])
        return await self.sim.until(lambda: call.result or call.confirmation)


@pytest.fixture
async def application(sim, location):
    application = RestoredApplication(sim, location)
    async with Store(location) as store, sim.client(base_url=BASE_URL, transport=application) as client:
        application.store = store
        application.client = client
        application.service = application.create_service(client, store, poll=1)
        yield application


def assert_contains(actual, expected):
    """Stored JSON may gain keys, but keeps those that the released code reads."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


async def test_pending_request_saved_answer_and_queued_message_are_delivered(application, location):
    (request,) = await application.inbox.pending()
    assert (request.origin, request.tool) == (application.ids["pending_request"], "bash")
    assert (request.input, request.why) == ({"command": "ls"}, "Shell access")
    async with application.service:
        assert (await application.get_answer("saved_answer"))["content"][0]["text"] == "Charged B2 in Київ"
        assert not application.tool_runs

        assert [pending.id for pending in await application.inbox.pending()] == [request.id]
        await application.inbox.allow(request.id, by="bo")
        assert (await application.get_answer("pending_request"))["result"] == "allow"

        sim_session = application.sessions["queued_message"]
        (call_id,) = sim_session.open_calls
        sim_session.emit({"type": "user.custom_tool_result", "custom_tool_use_id": call_id, "content": []})
        sim_session.emit(build_idle())
        await application.sim.until(lambda: sim_session.received)
        assert [event["content"][0]["text"] for event in sim_session.received] == ["Queued"]


async def test_parked_session_keeps_its_business_keys_and_its_allow(application):
    async with application.service:
        application.sessions["parked"].emit(RUNNING)
        result = await application.get_answer("parked", build_call("charge", order="A1"))
        assert result["content"][0]["text"] == "Charged A1 in Київ"
        assert (await application.get_answer("parked", BASH_CALL))["result"] == "allow"
        application.sessions["failed"].emit(RUNNING)
        result = await application.get_answer("failed", build_call("pay", invoice=7))
        assert result["content"][0]["text"] == "Paid 7"
    assert not application.tool_runs


async def test_stored_outcomes_are_read_and_observers_get_no_event_twice(application, location):
    expected_types = {
        "parked": Done,
        "refused": Refused,
        "failed": Failed,
        "interrupted": Interrupted,
        "budget_reached": BudgetReached,
        "unsatisfied": Unsatisfied,
        "terminated": Terminated,
        "queued_message": Blocked,
    }
    query = "SELECT id, verdict FROM session_router_sessions"
    released_json = dict(execute_sql(location, query))
    application.sim.faults.fail(f"POST */{application.sessions['saved_answer'].id}/events", 503, times=1000)
    async with application.service as service:
        await anyio.sleep(5)  # the first sweep finds each stored marker unchanged
        assert await service.counts() == {"live": 3, "parked": 6, "ended": 1}
        outcomes = {name: await service.wait(application.ids[name], 60) for name in expected_types}
        assert {name: type(outcome) for name, outcome in outcomes.items()} == expected_types
        assert all(outcome.text == name for name, outcome in outcomes.items())
        assert (outcomes["parked"].usage.output_tokens, outcomes["parked"].usage.list_cost.amount) == (5, "3")
        assert (outcomes["refused"].category, outcomes["refused"].explanation) == ("bio", "No")
        assert (outcomes["unsatisfied"].result, outcomes["unsatisfied"].explanation) == ("failed", "Short")
        assert outcomes["failed"].error.message == "Overloaded"
        assert outcomes["queued_message"].calls[0].input == {"size": 1}

        # Each session is replayed, which computes its progress hashes and its outcome's JSON again.
        for session_id in application.ids.values():
            await service.add(session_id)
        for name in expected_types:
            session_id = application.ids[name]
            await service.wait(session_id, 60)
            assert_contains(
                json.loads(dict(execute_sql(location, query))[session_id]), json.loads(released_json[session_id])
            )
        assert application.observed == []

        application.sessions["parked"].emit(build_message("agent", "New"))
        await anyio.sleep(1)
        assert [event.text for event in application.observed] == ["New"]


async def test_conversation_continues_with_its_transcript_and_its_business_key(application, location):
    sim = application.sim
    query = "SELECT head FROM session_router_conversations"
    released_head = json.loads(execute_sql(location, query)[0][0])
    sim.messages.reply(Says(Says.call("charge", {"order": "C3"})), "It was charged before.")
    conversation = application.router.conversation(application.client, store=application.store, **CONVERSATION_OPTIONS)
    assert (await conversation.send("Charge C3 again")).text == "It was charged before."
    assert not application.tool_runs
    assert len(conversation.messages) == 8
    assert conversation.messages[3]["content"][0]["text"] == "It is charged."
    # The stored thread has no token count to verify a continue with, so the history is sent.
    assert conversation.traffic.replays == ["unverified"]
    head = json.loads(execute_sql(location, query)[0][0])
    assert head.keys() >= released_head.keys()
    assert head["position"].keys() >= released_head["position"].keys()
    assert_contains(head["notes"], released_head["notes"])
