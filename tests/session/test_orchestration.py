"""Tracking of threads and workflow runs, and the `Session` methods that control them."""

import anyio
import attrs
import pytest
from structlog.testing import capture_logs

from session_router import Allow, BadRequestError, Block, Deny, Done, SessionError, ThreadState, ToolError

from .support import (
    allow_all_calls,
    build_builtin_call,
    build_custom_call,
    cross_post,
    get_content_text,
    register_work_tool,
)

pytestmark = pytest.mark.anyio


async def think_slowly(agent):
    await agent.think(1000)


async def reply_immediately(agent):
    await agent.say("Brief")


def record_thread_states(router, **filters):
    states = []

    @router.on_thread(**filters)
    async def record_state(change, ctx):
        states.append(str(change.new))

    return states


async def wait_for_child(session, name):
    await anyio.sleep(1)
    return next(thread for thread in session.threads.values() if thread.agent_name == name)


async def test_thread_attributes_reflect_the_current_state(sim, client, router):
    changes = record_thread_states(router, agent="helper")

    async def run_subagent(agent):
        await agent.retry(after=0.1)
        await agent.call("bash", {"command": "ls"}, permission="ask")

    async def run_primary(agent):
        await agent.delegate("helper", run_subagent)

    sim_session = sim.session(run_primary)
    async with router.attach(client, sim_session.id) as session:
        assert (session.primary.id, session.primary.state) == (sim_session.primary.id, "idle")
        await session.send("Go")
        child = await wait_for_child(session, "helper")
        assert (child.parent_id, child.run_id, child.stop_reason) == (session.primary.id, None, "requires_action")
        assert child.open_calls == session.open_calls
        assert [call.input for call in child.open_calls] == [{"command": "ls"}]
        await session.answer(child.open_calls[0], Allow())
        await session.wait()
        assert (child.state, child.stop_reason, child.open_calls) == (ThreadState.IDLE, "end_turn", ())
        assert child.usage.output_tokens == sim_session.threads[child.id].usage.output_tokens > 0
    assert changes == ["running", "rescheduling", "running", "requires_action", "running", "idle"]


async def test_unexpected_thread_transition_is_logged_and_applied(sim, client, router):
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        child = sim_session.add_thread("helper")
        with capture_logs() as logs:
            sim_session.announce(child, "terminated")
            sim_session.announce(child, "running")
            assert (await wait_for_child(session, "helper")).state == "running"
    assert [(line["old"], line["new"]) for line in logs] == [("terminated", "running")]


@pytest.mark.parametrize("late_advice", [True, False])
async def test_advisor_is_tracked_as_a_thread_that_ends(sim, client, router, late_advice):
    sim.quirks = attrs.evolve(sim.quirks, late_advice=late_advice)

    async def run_primary(agent):
        await agent.say(await agent.consult("Measure first"))

    async with router.attach(client, sim.session(run_primary).id) as session:
        assert (await session.run("Go")).text == "Measure first"
        assert [thread.ended for thread in session.threads.values() if thread.is_advisor] == [True]


async def test_workflow_run_tracks_phases_and_its_threads_end_archived(sim, client, router):
    async def run_workflow(run):
        async with run.phase("scan"):
            await run.agents(reply_immediately, "a", "b")
        async with run.phase("fix"):
            await anyio.sleep(10)

    async def run_primary(agent):
        await agent.workflow("audit", run_workflow, phases=["scan", "fix", "never"])

    async with router.attach(client, sim.session(run_primary).id) as session:
        await session.send("Go")
        worker = await wait_for_child(session, "worker")
        (run,) = session.runs.values()
        assert (run.name, run.state, worker.run_id, len(run.declared_phases)) == ("audit", "running", run.id, 3)
        assert [(phase.name, phase.ended) for phase in run.phases] == [("scan", True), ("fix", False)]
        with pytest.raises(SessionError, match="open workflow run"):
            await session.archive_thread(worker, interrupt=True)
        assert isinstance(await session.wait(), Done)
        assert (run.state, run.result.type) == ("ended", "completed")
        assert [thread.state for thread in session.threads.values() if thread.run_id] == ["archived"] * 2
    assert len(sim.posts) == 1


async def test_async_tools_run_concurrently_while_the_session_runs(sim, client, router):
    register_work_tool(router, seconds=10)

    async def run_primary(agent):
        started = [await agent.start(agent.call("work", {}, permission="allow")) for _ in range(3)]
        await agent.think(11)
        assert not agent.session.open_calls
        await agent.gather(*started)

    async with router.attach(client, sim.session(run_primary, async_tools=True).id) as session:
        assert session.async_tools
        assert isinstance(await session.run("Go", timeout=12), Done)


async def test_message_accepts_images_documents_and_a_system_message(sim, client, router):
    sim_session = sim.session(reply_immediately)
    async with router.attach(client, sim_session.id) as session:
        blocks = (
            Block.image(b"png"),
            Block.document("Notes", title="N"),
            Block.document(url="https://example.com/a.pdf"),
        )
        await session.run("Look", *blocks, system="Be terse")
        with pytest.raises(ValueError, match="empty"):
            await session.send(" ")
        with pytest.raises(TypeError, match=r"Block\.image"):
            await session.send(b"png")
    message, system = sim_session.received
    assert [block.get("source", {}).get("type") for block in message["content"]] == [None, "base64", "text", "url"]
    assert (system["type"], get_content_text(system)) == ("system.message", "Be terse")


async def test_wait_raises_the_rejection_of_a_held_message(sim, client, router):
    register_work_tool(router, seconds=5)

    async def run_primary(agent):
        await agent.call("work", {}, permission="allow")

    async with router.attach(client, sim.session(run_primary).id) as session:
        await session.send("Go")
        await anyio.sleep(1)
        await session.send({"type": "redacted"})  # The API rejects this block type with a 400.
        with pytest.raises(BadRequestError):
            await session.wait(timeout=60)
        assert isinstance(await session.wait(timeout=60), Done)


@pytest.mark.parametrize("activity", ["thinking", "asking", "nothing"])
async def test_archive_thread_interrupts_an_active_thread_first(sim, client, router, activity):
    sim.quirks = attrs.evolve(sim.quirks, interrupt_delay=3)

    async def request_confirmation(agent):
        await agent.call("bash", {}, permission="ask")

    async def run_primary(agent):
        await agent.spawn(
            "helper", {"thinking": think_slowly, "asking": request_confirmation, "nothing": reply_immediately}[activity]
        )

    sim_session = sim.session(run_primary)
    async with router.attach(client, sim_session.id) as session:
        await session.send("Go")
        child = await wait_for_child(session, "helper")
        if activity == "thinking":
            with pytest.raises(SessionError, match="interrupt=True"):
                await session.archive_thread(child.id)
        await session.archive_thread(child.id, interrupt=True)
        await session.archive_thread(child.id)
        with pytest.raises(SessionError, match="primary"):
            await session.archive_thread(session.primary)
        assert isinstance(await session.wait(), Done)
        assert child.state == "archived"
    assert not sim.refusals
    assert len(sim.posts) == (1 if activity == "nothing" else 2)
    async with router.attach(client, sim_session.id) as session:
        assert session.threads[child.id].state == "archived"


async def test_wait_for_thread_detects_transient_states_and_raises_when_the_thread_ends(sim, client, router):
    sim_session = sim.session()
    child = sim_session.add_thread("helper")

    async def announce_after_delay(*statuses):
        await anyio.sleep(1)
        for status in statuses:
            sim_session.announce(child, status)

    async with router.attach(client, sim_session.id) as session, anyio.create_task_group() as task_group:
        task_group.start_soon(announce_after_delay, "running", "rescheduled", "running")
        assert await session.wait_for_thread(child.id, "rescheduling") == ThreadState.RESCHEDULING
        with pytest.raises(TimeoutError, match="still running"):
            await session.wait_for_thread(child.id, ThreadState.IDLE, timeout=5)
        task_group.start_soon(announce_after_delay, "terminated")
        with pytest.raises(SessionError, match="terminated"):
            await session.wait_for_thread(child.id, ThreadState.IDLE)
        with pytest.raises(SessionError, match="no thread"):
            await session.wait_for_thread("sthr_other", ThreadState.IDLE)


@pytest.mark.parametrize(
    ("answer", "text", "is_error"),
    [({"n": 1}, '{"n":1}', False), (ToolError("No stock"), "No stock", True), (Deny("Closed"), "Closed", True)],
)
async def test_custom_call_can_be_confirmed_and_answered_manually(sim, client, router, answer, text, is_error):
    results = []

    async def run_primary(agent):
        results.append(await agent.call("work", {}, permission="ask"))

    async with router.attach(client, sim.session(run_primary).id) as session:
        (call,) = (await session.run("Go")).calls
        with pytest.raises(SessionError, match="waits for a confirmation"):
            await session.answer(call, "too soon")
        await session.answer(call, Allow())
        assert (await session.wait(timeout=1)).calls == (call,)
        await session.answer(call.id, answer)
        assert isinstance(await session.wait(), Done)
        with pytest.raises(SessionError, match="not open"):
            await session.answer(call, answer)
    assert text in results[0].text
    assert results[0].is_error == is_error
    assert not sim.refusals


async def test_manual_answer_waits_for_the_cross_post(sim, client, router):
    sim_session = sim.session()

    @router.on("agent.tool_use", thread="children")
    async def deny_manually(event, ctx):
        await ctx.session.answer(event, Deny())

    async with router.attach(client, sim_session.id):
        child = sim_session.add_thread("helper")
        call = sim_session.emit(build_builtin_call(), to=child)
        await anyio.sleep(5)  # The API can reject an answer until the call is on the primary stream.
        sim_session.emit(call | {"session_thread_id": child.id})
        await sim.until(lambda: not sim_session.open_calls, timeout=1)
    assert not sim.refusals


async def test_manual_answer_preempts_an_approver_but_not_a_running_tool(sim, client, router):
    register_work_tool(router, seconds=50)

    @router.approver
    async def approve_after_delay(call, ctx):
        await anyio.sleep(30)
        return Allow()

    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        unconfirmed_call = sim_session.emit(build_builtin_call())
        running_call = sim_session.emit(build_custom_call())
        await anyio.sleep(1)
        await session.answer(unconfirmed_call["id"], Deny())
        with pytest.raises(SessionError, match="already being answered"):
            await session.answer(running_call["id"], "manual result")
        await anyio.sleep(100)
    assert [event.get("result") or get_content_text(event) for event in sim_session.received] == ["deny", "worked"]


async def test_child_call_in_history_is_verified_against_the_child_history(sim, client, router):
    started_call_ids = register_work_tool(router)
    approved_calls = allow_all_calls(router)
    sim_session = sim.session()
    child = sim_session.add_thread("helper")
    sim_session.announce(child, "running")
    confirmed, unconfirmed, answered = (
        cross_post(sim_session, child, call)
        for call in (build_builtin_call(), build_builtin_call(), build_custom_call())
    )
    sim_session.emit({"type": "user.tool_confirmation", "tool_use_id": confirmed["id"], "result": "deny"}, to=child)
    sim_session.emit({"type": "user.custom_tool_result", "custom_tool_use_id": answered["id"]}, to=child)
    async with router.attach(client, sim_session.id):
        await anyio.sleep(1)
    assert (started_call_ids, [call.id for call in approved_calls]) == ([], [unconfirmed["id"]])
    assert sum(child.id in request.path for request in sim.requests) == 1


@pytest.mark.parametrize(("reason", "expected_run_count"), [("end_turn", 0), ("retries_exhausted", 1)])
async def test_cross_post_after_the_thread_idle_runs_only_if_the_call_is_still_open(
    sim, client, router, reason, expected_run_count
):
    # An idle event that does not list a call closes it, except after retries_exhausted.
    started_call_ids = register_work_tool(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        child = sim_session.add_thread("helper")
        call = sim_session.emit(build_custom_call(), to=child)
        sim_session.announce(child, "idle", stop_reason={"type": reason})
        sim_session.emit(call | {"session_thread_id": child.id})
        await anyio.sleep(1)
    assert len(started_call_ids) == expected_run_count


async def test_detach_sends_no_interrupt_or_denial(sim, client, router):
    @router.approver
    async def block_forever(call, ctx):
        await anyio.sleep_forever()

    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        sim_session.emit(build_builtin_call())
        await anyio.sleep(1)
    assert not sim.posts
    assert not sim.streams
    with pytest.raises(SessionError, match="detached"):
        await session.send("Hello")
