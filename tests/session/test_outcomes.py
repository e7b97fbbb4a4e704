"""The outcome that `Session.wait()` and `Session.run()` return for each way a turn can end."""

import anyio
import attrs
import pytest
from structlog.testing import capture_logs

from session_router import (
    Allow,
    BadRequestError,
    Blocked,
    BudgetReached,
    Done,
    Failed,
    Interrupted,
    Refused,
    Router,
    SessionError,
    Terminated,
    Unsatisfied,
    events,
)

from .support import (
    RUNNING,
    allow_all_calls,
    build_agent_message,
    build_builtin_call,
    build_custom_call,
    build_idle_event,
    build_user_message,
    cross_post,
    register_work_tool,
)

pytestmark = pytest.mark.anyio

RUN_CREATED = {"type": "workflow_run.created", "workflow_run_id": "wrun_1", "name": "audit", "phases": []}
RUN_STARTED = {"type": "workflow_run.status_running", "workflow_run_id": "wrun_1"}
RUN_ENDED = {"type": "workflow_run.status_ended", "workflow_run_id": "wrun_1", "result": {"type": "completed"}}


async def echo_message(agent):
    await agent.think(5)
    await agent.say(f"Got {agent.message}")


async def emit_and_wait(session, sim_session, *raw_events, timeout=20):
    """Emit `raw_events` and return the outcome, or None if there is none within `timeout` seconds."""
    for event in raw_events:
        sim_session.emit(event)
    await anyio.sleep(0.1)
    with anyio.move_on_after(timeout):
        return await session.wait()


@pytest.mark.parametrize("send_reply", ["events", "other_ids", "empty"])
@pytest.mark.parametrize("queued_echo", [True, False])
async def test_each_run_returns_the_outcome_of_its_own_turn(sim, client, router, send_reply, queued_echo):
    sim.quirks = attrs.evolve(sim.quirks, send_reply=send_reply, queued_echo=queued_echo, echo_delay=1)
    async with router.attach(client, sim.session(echo_message).id) as session:
        replies = [(await session.run(text)).text for text in ["a", "b", "b"]]
        repeated_outcome = await session.wait()
    assert replies == ["Got a", "Got b", "Got b"]
    assert repeated_outcome.text == "Got b"
    assert repeated_outcome.usage.output_tokens == 6 * 20


@pytest.mark.parametrize("messages_join_turn", [True, False])
async def test_outcome_waits_until_both_messages_are_processed(sim, client, router, messages_join_turn):
    sim.quirks = attrs.evolve(sim.quirks, messages_join_turn=messages_join_turn)
    async with router.attach(client, sim.session(echo_message).id) as session:
        await session.send("a")
        await anyio.sleep(1)
        assert (await session.run("b")).text == "Got b"


async def test_wait_returns_its_outcome_when_the_next_turn_starts_immediately(sim, client, router):
    sim_session = sim.session()

    async def emit_two_turns():
        await anyio.sleep(1)
        for event in (RUNNING, build_agent_message("first"), build_idle_event(), RUNNING, build_user_message("next")):
            sim_session.emit(event)

    async with router.attach(client, sim_session.id) as session, anyio.create_task_group() as task_group:
        task_group.start_soon(emit_two_turns)
        assert (await session.wait(timeout=5)).text == "first"


async def test_message_queued_by_another_client_postpones_done(sim, client, router):
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        external_message = sim_session.emit(build_user_message("more") | {"processed_at": None}, listed=False)
        assert (
            await emit_and_wait(session, sim_session, RUNNING, build_agent_message("one"), build_idle_event()) is None
        )
        processed = build_user_message("more") | {"id": external_message["id"]}
        assert (
            await emit_and_wait(
                session, sim_session, RUNNING, processed, build_agent_message("two"), build_idle_event()
            )
        ).text == "two"


async def test_unprocessed_message_raises_after_thirty_seconds(sim, client, router):
    sim_session = sim.session()
    sim_session.auto_echo = False
    async with router.attach(client, sim_session.id) as session:
        sim_session.emit(build_idle_event())
        with pytest.raises(SessionError, match="without reading it"):
            await session.run("Hello")
        assert 30 <= sim.now < 32


async def test_wait_before_the_first_turn_blocks_and_logs_the_reason(sim, client, router):
    async with router.attach(client, sim.session().id) as session:
        with capture_logs() as logs, pytest.raises(TimeoutError, match="first turn"):
            await session.wait(timeout=200)
    assert len([line for line in logs if "first turn" in line.get("waiting_for", "")]) > 1


async def test_done_requires_all_workflow_runs_to_end_before_an_idle(sim, client, router):
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        assert await emit_and_wait(session, sim_session, RUNNING, RUN_CREATED, build_idle_event(), timeout=500) is None
        assert await emit_and_wait(session, sim_session, RUN_ENDED, timeout=500) is None
        assert isinstance(await emit_and_wait(session, sim_session, RUNNING, build_idle_event()), Done)


async def test_rejected_workflow_start_creates_no_run(sim, client, router):
    refusal = {"type": "workflow_run.error", "workflow_run_id": None, "error": {"type": "max_workflow_runs_error"}}
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        assert isinstance(await emit_and_wait(session, sim_session, RUNNING, refusal, build_idle_event()), Done)
        assert not session.runs


async def test_exhausted_retries_wait_for_the_turn_that_reads_a_workflow_result(sim, client, router):
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        exhausted = build_idle_event("retries_exhausted")
        assert (
            await emit_and_wait(session, sim_session, RUNNING, RUN_CREATED, RUN_STARTED, exhausted, timeout=100) is None
        )
        assert await emit_and_wait(session, sim_session, RUN_ENDED) is None
        assert isinstance(
            await emit_and_wait(session, sim_session, RUNNING, build_agent_message("Read"), build_idle_event()), Done
        )


async def test_exhausted_retries_fail_if_no_turn_reads_the_workflow_result(sim, client, router):
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        raw_events = RUNNING, RUN_CREATED, RUN_ENDED, build_idle_event("retries_exhausted")
        assert isinstance(await emit_and_wait(session, sim_session, *raw_events, timeout=40), Failed)


async def test_idle_interval_before_a_child_report_is_not_done(sim, client, router):
    sim.quirks = attrs.evolve(sim.quirks, report_delay=5)

    async def run_primary(agent):
        await agent.say(f"Report: {await agent.delegate('helper', echo_message, 'x')}")

    async with router.attach(client, sim.session(run_primary).id) as session:
        assert (await session.run("Go")).text == "Report: Got x"


async def test_idle_in_history_is_verified_against_the_session_object(sim, client, router):
    sim_session = sim.session()
    sim_session.emit(build_idle_event())
    sim_session.emit(RUNNING, streamed=False, listed=False)
    async with router.attach(client, sim_session.id) as session:
        assert await emit_and_wait(session, sim_session, timeout=100) is None
        assert isinstance(await emit_and_wait(session, sim_session, build_idle_event()), Done)


async def test_outcome_text_includes_a_late_listed_last_message(sim, client, router):
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        await emit_and_wait(session, sim_session, RUNNING, build_agent_message("early"), timeout=1)
        sim.faults.cut_streams()
        sim_session.emit(build_agent_message("last"), listed_after=2)
        assert (await emit_and_wait(session, sim_session, build_idle_event())).text == "last"


async def test_late_listed_old_idle_does_not_end_the_turn(sim, client, router):
    started_call_ids = register_work_tool(router, seconds=50)
    sim_session = sim.session()
    sim_session.emit(build_idle_event(), listed_after=2)
    for event in (RUNNING, build_user_message("Go"), build_custom_call()):
        sim_session.emit(event)
    async with router.attach(client, sim_session.id) as session:
        assert await emit_and_wait(session, sim_session, timeout=100) is None
    assert len(started_call_ids) == len(sim_session.received) == 1


@pytest.mark.parametrize("idle_before_grading", [True, False])
@pytest.mark.parametrize(
    ("verdicts", "expected_type", "result"),
    [
        (["needs_revision", "satisfied"], Done, "satisfied"),
        (["failed"], Unsatisfied, "failed"),
        (["needs_revision"] * 2, Unsatisfied, "max_iterations_reached"),
    ],
)
async def test_grader_verdict_determines_the_outcome(
    sim, client, router, verdicts, expected_type, result, idle_before_grading
):
    sim.quirks = attrs.evolve(sim.quirks, idle_before_grading=idle_before_grading, step_time=1)
    async with router.attach(client, sim.session(echo_message, grader=verdicts).id) as session:
        await session.define_outcome("A report", "It is short", max_iterations=2)
        outcome = await session.wait()
        assert (type(outcome), getattr(outcome, "result", result), session.evaluation.result) == (
            expected_type,
            result,
            result,
        )
        assert isinstance(await session.run("Thanks"), Done)


async def test_calls_from_an_unannounced_grader_thread_are_answered(sim, client, router):
    sim.quirks = attrs.evolve(sim.quirks, child_answers_on="child")
    started_call_ids = register_work_tool(router)

    async def run_grader(agent):
        await agent.call("work", {}, permission="allow")
        return "satisfied"

    async with router.attach(client, sim.session(echo_message, grader=run_grader).id) as session:
        await session.define_outcome("A report", "It is short")
        assert isinstance(await session.wait(timeout=20), Done)
    assert len(started_call_ids) == 1


@pytest.mark.parametrize("from_this_client", [True, False])
@pytest.mark.parametrize("primary_only", [True, False])
async def test_interrupt_from_any_client_returns_interrupted(sim, client, router, from_this_client, primary_only):
    sim.quirks = attrs.evolve(sim.quirks, empty_interrupt_ids=True, interrupt_delay=1)
    sim_session = sim.session(echo_message)
    thread_id = sim_session.primary.id if primary_only else None
    async with router.attach(client, sim_session.id) as session:
        for _ in range(2):
            await session.send("Go")
            await anyio.sleep(1)
            if from_this_client:
                await session.interrupt(thread_id)
            else:
                await client.send_events(sim_session.id, [{"type": "user.interrupt", "session_thread_id": thread_id}])
            assert isinstance(await session.wait(timeout=5), Interrupted)
        assert (await session.run("Again")).text == "Got Again"


async def test_message_after_an_interrupt_returns_the_outcome_of_the_new_turn(sim, client, router):
    sim.quirks = attrs.evolve(sim.quirks, echo_delay=1)
    async with router.attach(client, sim.session(echo_message).id) as session:
        await session.send("old")
        await anyio.sleep(2)
        await session.interrupt()
        outcome = await session.run("new")
    assert (type(outcome), outcome.text) == (Done, "Got new")


async def test_interrupt_with_an_open_workflow_run_does_not_wait_for_idle(sim, client, router):
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        await emit_and_wait(session, sim_session, RUNNING, RUN_CREATED, RUN_STARTED, timeout=1)
        await session.interrupt()
        assert isinstance(await session.wait(timeout=1), Interrupted)


async def test_interrupting_a_child_does_not_change_the_outcome(sim, client, router):
    async def run_primary(agent):
        await agent.spawn("helper", echo_message)
        await agent.think(3)

    async with router.attach(client, sim.session(run_primary).id) as session:
        await session.send("Go")
        await anyio.sleep(1)
        await session.interrupt(thread=list(session.threads)[1])
        assert isinstance(await session.wait(), Done)


async def spend_budget(agent):
    await agent.spend(100)
    await agent.say("Affordable")


@pytest.mark.parametrize("cents", [500, None])
async def test_raising_the_budget_resumes_the_turn(sim, client, router, cents):
    sim.quirks = attrs.evolve(sim.quirks, step_time=1)
    async with router.attach(client, sim.session(spend_budget, budget=50).id) as session:
        outcome = await session.run("Go")
        assert (type(outcome), outcome.usage.list_cost.amount) == (BudgetReached, "100")
        with pytest.raises(BadRequestError):
            await session.send("More")
        with pytest.raises(BadRequestError):  # The new limit must exceed the cost so far.
            await session.set_budget(cents=60)
        assert isinstance(await session.wait(timeout=1), BudgetReached)
        await session.set_budget(cents=cents)
        assert (await session.wait()).text == "Affordable"
        assert session.budget == (cents and events.Budget(max_list_cost=events.Money(amount="500")))


async def test_interrupt_at_the_budget_limit_does_not_wait_for_an_echo(sim, client, router):
    async with router.attach(client, sim.session(spend_budget, budget=50).id) as session:
        await session.run("Go")
        await session.interrupt()
        assert isinstance(await session.wait(timeout=1), Interrupted)


async def test_failure_is_reported_while_a_sent_message_is_still_queued(sim, client, router):
    sim_session = sim.session()
    sim_session.auto_echo = False
    async with router.attach(client, sim_session.id) as session:
        await emit_and_wait(
            session,
            sim_session,
            RUNNING,
            build_user_message("old"),
            build_agent_message("Old reply"),
            build_idle_event(),
        )
        await session.send("new")
        outcome = await emit_and_wait(session, sim_session, RUNNING, build_idle_event("retries_exhausted"))
    assert (type(outcome), outcome.text) == (Failed, "")


async def test_refused_outcome_has_category_and_explanation(sim, client, router):
    async def run_primary(agent):
        await agent.refuse("cyber", "Not that")

    async with router.attach(client, sim.session(run_primary).id) as session:
        outcome = await session.run("Go")
    assert (type(outcome), outcome.category, outcome.explanation) == (Refused, "cyber", "Not that")


async def test_terminal_error_ends_the_session_and_its_threads(sim, client, router):
    async def run_primary(agent):
        await agent.fail("unknown_error", terminal=True)

    async with router.attach(client, sim.session(run_primary).id) as session:
        outcome = await session.run("Go")
        assert (type(outcome), outcome.error.type, session.primary.state) == (Terminated, "unknown_error", "terminated")
        assert await session.run("Again") == outcome
        with pytest.raises(SessionError, match="terminated"):
            await session.send("Again")


@pytest.mark.parametrize(("shared", "expected_type"), [(False, Blocked), (True, type(None))])
async def test_call_unhandled_for_a_minute_returns_blocked_unless_shared(sim, client, router, shared, expected_type):
    sim_session = sim.session(async_tools=True)
    async with router.attach(client, sim_session.id, shared=shared) as session:
        assert await emit_and_wait(session, sim_session, RUNNING, build_builtin_call(), timeout=59) is None
        assert isinstance(await emit_and_wait(session, sim_session, timeout=2), expected_type)


async def test_idle_that_lists_an_answered_call_does_not_block(sim, client, router):
    allow_all_calls(router)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id) as session:
        call = cross_post(sim_session, sim_session.add_thread("helper"), build_builtin_call())
        await sim.until(lambda: not sim_session.open_calls)
        assert await emit_and_wait(session, sim_session, build_idle_event("requires_action", call), timeout=200) is None
    assert len(sim.posts) == 1


async def test_self_hosted_worker_call_does_not_block(sim, client, router):
    sim_session = sim.session(self_hosted=True)
    async with router.attach(client, sim_session.id) as session:
        idle_event = build_idle_event("requires_action", sim_session.emit(build_builtin_call(permission="allow")))
        assert await emit_and_wait(session, sim_session, idle_event, timeout=200) is None
    assert not sim.posts


async def test_call_claimed_by_another_process_does_not_block(sim, client, router):
    worker_router = Router()
    sim_session = sim.session()
    register_work_tool(worker_router, seconds=100)
    async with worker_router.attach(client, sim_session.id):
        sim_session.emit(build_idle_event("requires_action", sim_session.emit(build_custom_call())))
        await anyio.sleep(1)
        async with router.attach(client, sim_session.id) as session:
            assert await emit_and_wait(session, sim_session, timeout=90) is None


async def test_call_answered_manually_by_an_observer_does_not_block(sim, client, router):
    @router.on(events.AgentToolUse)
    async def allow_manually(event, ctx):
        await anyio.sleep(1)
        await ctx.session.answer(event, Allow())

    async def run_primary(agent):
        await agent.call("bash", {}, permission="ask")

    async with router.attach(client, sim.session(run_primary).id) as session:
        assert isinstance(await session.run("Go"), Done)
