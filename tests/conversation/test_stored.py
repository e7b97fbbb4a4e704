"""Conversations with an id, on each kind of store. These run in real time, because a database runs in a thread."""

import asyncio
import json
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from session_handlers import AuditLog, Inbox
from session_router import Allow, Escalate, Router, SessionError, Store, StoreError
from session_router._store import records
from session_router.testing import Says

from ..approvals.support import wait_for_result
from ..clocks import wait_until
from ..postgres import postgres, postgres_url  # noqa: F401
from ..session.support import allow_all_calls, register_work_tool
from ..store.conftest import common_database, location  # noqa: F401
from .support import (
    UNKNOWN_OUTCOME_TEXT,
    WORK_REPLY,
    assert_prompt_matches_history,
    get_message_texts,
    get_request_kinds,
    get_tool_results,
)

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    """Overrides this directory's virtual time."""
    return request.param


@pytest.fixture
def reopen_conversation(create_conversation, location):  # noqa: F811
    """A factory that opens the same conversation on a new connection, as another process would."""
    return lambda **fields: create_conversation(
        id="chat", store=location if location == ":memory:" else Store(location), **fields
    )


def expire_leases(path):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE session_router_records SET holder = NULL")


async def test_concurrent_owners_serialize_their_turns_on_one_thread(sim, reopen_conversation):
    sim.messages.model = lambda prompt: Says(f"re {prompt.messages[-1]['content']}", seconds=0.02)
    first = reopen_conversation()
    second = reopen_conversation()
    async with anyio.create_task_group() as tasks:
        for conversation, text in (first, "a"), (second, "b"), (first, "c"):
            tasks.start_soon(conversation.send, text)
    await second.load()
    message_texts = get_message_texts(second)
    assert sorted(zip(message_texts[::2], message_texts[1::2], strict=True)) == [
        ("a", "re a"),
        ("b", "re b"),
        ("c", "re c"),
    ]
    assert get_request_kinds(sim) == ["create", "continue", "continue"]

    await first.edit(lambda messages: messages[:2])
    await second.send("d")
    assert get_message_texts(second) == [*message_texts[:2], "d", "re d"]
    assert_prompt_matches_history(sim, second)
    await first.delete()
    await second.send("e")
    assert get_message_texts(second) == ["e", "re e"]


async def test_another_owner_resumes_a_pending_approval(sim, router, reopen_conversation, location, tmp_path):  # noqa: F811
    starts = register_work_tool(router, permission="ask")
    inbox = Inbox(location, poll=0.01)
    router.include(inbox, AuditLog(tmp_path / "audit"))

    @router.approver
    async def escalate_call(call, ctx):
        return Escalate()

    sim.messages.reply(WORK_REPLY, "Done")
    first = reopen_conversation()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(first.send, "a")
        pending = await wait_for_result(inbox.pending)
        tasks.cancel_scope.cancel()
    second = reopen_conversation()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(second.resume)
        await wait_until(lambda: second.thread.state == "requires_action")
        await inbox.allow(pending[0].id, by="ana")
    assert await first.resume() is None
    assert (
        len(starts) == 1 and get_message_texts(first)[-1] == "Done" and get_request_kinds(sim) == ["create", "continue"]
    )
    lines = [json.loads(line) for line in (tmp_path / "audit").read_text().splitlines()]
    assert [(line["session"], line["decision"], line["by"]) for line in lines if line["delivered"]] == [
        ("chat", "allow", "ana"),
        ("chat", "result", "tool"),
    ]


@pytest.mark.slow
async def test_turn_of_a_killed_process_can_be_resumed(sim, router, create_conversation, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "TAKEOVER_GRACE_PERIOD", 0)
    starts = register_work_tool(router, permission="ask")
    approver_calls = allow_all_calls(router)
    sim.messages.model = lambda prompt: "Done" if prompt.results else WORK_REPLY

    async def run_worker_until_killed(step):
        command = [sys.executable, Path(__file__).with_name("worker.py"), base_url, tmp_path / step, step]
        assert (await anyio.run_process(command, check=False)).returncode == -signal.SIGKILL

    async with sim.serve() as base_url, anyio.create_task_group() as tasks:
        tasks.start_soon(run_worker_until_killed, "tool")
        tasks.start_soon(run_worker_until_killed, "approval")
    assert (await create_conversation(id="tool", store=tmp_path / "tool").resume()).text == "Done"
    assert get_tool_results(sim)[0][0].startswith(UNKNOWN_OUTCOME_TEXT) and not starts and not approver_calls
    assert (await create_conversation(id="approval", store=tmp_path / "approval").resume()).text == "Done"
    assert get_tool_results(sim) == [("worked", False)] and len(starts) == len(approver_calls) == 1


async def test_stalled_owner_cannot_overwrite_its_successor(sim, router, create_conversation, tmp_path):
    starts = register_work_tool(router)
    path = tmp_path / "store.db"
    sim.messages.reply(WORK_REPLY, "From the successor")
    hang_fault = sim.faults.hang(accepted=True, seconds=0)
    released = anyio.Event()
    hang_fault.inject = released.wait

    async def send_and_expect_takeover():
        with pytest.raises(SessionError, match="took this conversation over"):
            await first.send("a")

    first = create_conversation(id="chat", store=Store(path))
    second = create_conversation(id="chat", store=Store(path))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(send_and_expect_takeover)
        await sim.until(lambda: sim.messages.prompts)
        expire_leases(path)
        await second.send("b")
        released.set()
    await first.load()
    assert get_message_texts(first) == ["b", "From the successor"] and not starts


@pytest.mark.parametrize("should_edit", [False, True])
async def test_stalled_owner_starts_no_call_that_its_successor_closed(
    sim, router, create_conversation, tmp_path, should_edit
):
    starts = register_work_tool(router, permission="ask", idempotent=True)
    path = tmp_path / "store.db"
    first = create_conversation(id="chat", store=Store(path))
    second = create_conversation(id="chat", store=Store(path))

    @router.approver
    async def take_over_then_allow(call, ctx):
        expire_leases(path)
        await (second.edit([]) if should_edit else second.cancel_calls())
        expire_leases(path)
        return Allow()

    sim.messages.reply(WORK_REPLY)
    with pytest.raises(SessionError, match="took this conversation over"):
        await first.send("a")
    assert not starts


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_asyncio_cancellation_releases_the_stored_lock(create_conversation, tmp_path):
    path = tmp_path / "store.db"
    conversation = create_conversation(id="chat", store=path)
    await conversation.send("a")
    with closing(sqlite3.connect(path)) as db:
        db.execute("BEGIN IMMEDIATE")  # so that it is cancelled while its claim is being committed
        asyncio.get_running_loop().call_later(0.2, db.rollback)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(conversation.send("b"), 0.1)
        await anyio.sleep(0.2)
    with anyio.fail_after(5):
        await conversation.send("c")
    assert get_message_texts(conversation) == ["a", "OK", "c", "OK"]


async def test_saved_gate_decision_does_not_approve_a_tool_that_now_needs_approval(
    sim, router, client, create_conversation, tmp_path
):
    starts = register_work_tool(router, seconds=60)
    store = tmp_path / "store.db"
    approver_calls = allow_all_calls(router, gate=True)
    sim.messages.reply(Says(*WORK_REPLY.content * 2))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(create_conversation(id="chat", store=store, grace=0).send, "a")
        await wait_until(lambda: starts and len(approver_calls) == 2)
        tasks.cancel_scope.cancel()
    strict_router = Router()
    later_starts = register_work_tool(strict_router, permission="ask")
    await strict_router.conversation(client, model="m", max_tokens=9, id="chat", store=store).resume()
    (interrupted_text, _), (denied_text, _) = get_tool_results(sim)
    assert (
        not later_starts
        and interrupted_text.startswith(UNKNOWN_OUTCOME_TEXT)
        and denied_text.startswith("The call was denied")
    )


async def test_conversation_without_an_id_leaves_no_content_on_disk(sim, router, create_conversation, tmp_path):
    store = tmp_path / "store.db"
    conversation = create_conversation(store=store)
    await conversation.send("private")
    assert not store.exists()
    register_work_tool(router, result="private")
    sim.messages.reply(WORK_REPLY)
    await conversation.send("private")
    assert store.exists() and not any(b"private" in file.read_bytes() for file in tmp_path.glob("store.db*"))


async def test_no_tool_starts_without_the_store(sim, router, create_conversation, tmp_path):
    starts = register_work_tool(router)
    (tmp_path / "broken.db").write_text("not a database" * 100)
    sim.messages.reply(WORK_REPLY)
    conversation = create_conversation(store=tmp_path / "broken.db")
    with pytest.raises(StoreError):
        await conversation.send("a")
    assert not starts and len(conversation.thread.calls) == 1
