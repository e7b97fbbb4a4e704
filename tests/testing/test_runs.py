"""Workflow runs, budgets, outcomes and failures."""

import anyio
import pytest

from .support import (
    IDLE,
    INTERRUPT,
    OUTCOME,
    TURN_END_EVENTS,
    TURN_START_EVENTS,
    advance_clock,
    build_allow,
    build_budget,
    build_call_script,
    build_message,
    build_result,
    build_text,
    filter_by_type,
    get_only_call,
    get_only_child,
    run_in_simulator,
    say_hello,
    start_session,
    summarize_events,
    think_slowly,
)


def build_workflow_script(program, **options):
    async def run_primary(agent):
        if agent.message == "Go":
            await agent.say(f"Run {await agent.workflow('audit', program, **options)}")

    return run_primary


@run_in_simulator
async def test_run_ends_its_phases_and_threads_before_the_agent_resumes(sim):
    async def run_program(run):
        async with run.phase("check"):
            assert await run.agents(say_hello, "a") == ["Hello there"]

    client = start_session(sim, build_workflow_script(run_program, phases=["check"]))
    events = await client.send_and_collect(build_message())
    run = [event for event in events if event["type"].startswith("workflow_run")]
    assert summarize_events(run) == ["created", "status_running", "phase_started", "phase_ended", "status_ended"]
    assert run[3]["phase_started_id"] == run[2]["id"]
    assert run[2]["workflow_run_phase_id"] == run[0]["phases"][0]["id"]
    assert (
        get_only_child(client.session).archived_at
        and get_only_child(client.session).run_id == run[0]["workflow_run_id"]
    )
    assert (
        summarize_events(events)[-4:] == ["thread_status_running", "message", *TURN_END_EVENTS]
        and len(filter_by_type(events, IDLE)) == 1
    )


@run_in_simulator
async def test_run_ignores_an_interrupt_and_fails_after_its_lifetime(sim):
    async def run_worker(agent):
        await agent.gather(agent.call("lookup"), agent.call("bash", permission="ask"))

    client = start_session(sim, build_workflow_script(lambda run: run.agents(run_worker, "a"), lifetime=80))
    await client.send_and_collect(build_message())
    await client.send_and_collect(INTERRUPT)
    lookup, bash = client.session.open_calls
    await advance_clock()
    (error,), (end,) = (
        filter_by_type(client.session.history, f"workflow_run.{event_type}") for event_type in ("error", "status_ended")
    )
    assert error["error"] == end["result"]["error"] and error["error"]["type"] == "timeout_error"
    assert (await client.send_for_status(build_result(lookup)), await client.send_for_status(build_allow(bash))) == (
        400,
        200,
    )


@run_in_simulator
async def test_paused_run_lets_the_session_idle_and_blocks_changes(sim):
    async def run_program(run):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run.agents, build_call_script("lookup"), "a")
            await anyio.sleep(1)
            await run.pause()

    client = start_session(sim, build_workflow_script(run_program))
    assert summarize_events(await client.send_and_collect(build_message()))[-2:] == [
        "status_idle",
        "status_idle:requires_action",
    ]
    for response in [
        await client.post(agent={"tools": []}, title="Voided"),
        await client.post(f"/threads/{get_only_child(client.session).id}/archive"),
        await client.post("/archive"),
    ]:
        assert response.json()["error"]["details"] == {"error_code": "workflow_run_open"}
    assert (await client.get()).json()["title"] is None
    assert (
        summarize_events(await client.send_and_collect(build_result(get_only_call(client.session).id)))[-1]
        == "status_idle:end_turn"
    )
    assert client.session.open_runs
    assert filter_by_type(await client.send_and_collect(build_message("On")), "agent.message")[0][
        "content"
    ] == build_text("Run completed")


@run_in_simulator
async def test_eleventh_run_is_refused_and_the_agent_can_stop_the_rest(sim):
    async def run_primary(agent):
        start_results = [await agent.workflow("w", lambda run: anyio.sleep_forever(), wait=False) for _ in range(11)]
        assert start_results == [None] * 10 + ["refused"]
        await agent.stop_workflows()

    events = await start_session(sim, run_primary).send_and_collect(build_message())
    assert [event["workflow_run_id"] for event in filter_by_type(events, "workflow_run.error")] == [None]
    assert [event["result"] for event in filter_by_type(events, "workflow_run.status_ended")] == [
        {"type": "stopped"}
    ] * 10


@run_in_simulator
async def test_budget_pauses_threads_and_runs_until_it_is_raised(sim):
    async def exceed_budget(agent):
        await agent.spend(7)
        await agent.say("More")

    client = start_session(sim, build_workflow_script(lambda run: run.agents(exceed_budget, "a")), budget=5)
    events = await client.send_and_collect(build_message())
    assert summarize_events(events)[-1] == "status_idle:budget_reached" and filter_by_type(
        events, "workflow_run.status_idle"
    )
    assert await client.send_for_status(build_message()) == 400
    assert await client.send_and_collect(INTERRUPT) == []
    assert (await client.post(budget=build_budget(7))).json()["error"]["details"] == {"error_code": "budget_not_raised"}
    await client.post(budget=build_budget(8))
    await advance_clock()
    assert filter_by_type(client.session.history, "agent.message")[0]["content"] == build_text("Run completed")
    await client.post(budget=None)
    assert "budget_create_only" in (await client.post(budget=build_budget(99))).text


@pytest.mark.parametrize(
    ("grader", "results", "turn_count"),
    [
        (["needs_revision", "satisfied"], ["needs_revision", "satisfied"], 2),
        (["failed"], ["failed"], 1),
        (["needs_revision"], ["needs_revision", "needs_revision", "max_iterations_reached"], 4),
    ],
)
@run_in_simulator
async def test_outcome_is_graded_until_a_terminal_result(sim, grader, results, turn_count):
    client = start_session(sim, say_hello, grader=grader)
    events = await client.send_and_collect(OUTCOME)
    end_events = filter_by_type(events, "span.outcome_evaluation_end")
    assert [(end["iteration"], end["result"]) for end in end_events] == list(enumerate(results))
    assert (len(filter_by_type(events, "agent.message")), len(filter_by_type(events, IDLE))) == (turn_count, 1)
    assert (await client.get()).json()["outcome_evaluations"][0]["result"] == results[-1]


@run_in_simulator
async def test_interrupt_ends_an_outcome_before_any_evaluation(sim):
    client = start_session(sim, think_slowly)
    await client.send_and_collect(OUTCOME)
    assert await client.send_for_status(OUTCOME) == 400
    (end,) = filter_by_type(await client.send_and_collect(INTERRUPT), "span.outcome_evaluation_end")
    assert (end["result"], end["outcome_evaluation_start_id"]) == ("interrupted", "")


@run_in_simulator
async def test_failed_child_terminates_and_a_failed_turn_keeps_queued_messages(sim):
    async def run_primary(agent):
        if agent.message == "Go":
            assert await agent.delegate("helper", lambda child: child.fail()) is None
            await agent.think(40)
            await agent.fail()

    client = start_session(sim, run_primary)
    await client.send_and_collect(build_message())
    failure_events = ["error", "thread_status_idle:retries_exhausted"]
    assert summarize_events(get_only_child(client.session).history)[-3:] == [
        *failure_events,
        "thread_status_terminated",
    ]
    events = await client.send_and_collect(build_message("Queued"))
    assert summarize_events(events) == [
        "thinking",
        *failure_events,
        "status_idle:retries_exhausted",
        *TURN_START_EVENTS,
        "message",
        *TURN_END_EVENTS,
    ]


@run_in_simulator
async def test_failure_emits_idle_while_a_run_is_open(sim):
    async def run_primary(agent):
        await agent.workflow("audit", lambda run: anyio.sleep(5), wait=False)
        await agent.fail()

    idles = filter_by_type(await start_session(sim, run_primary).send_and_collect(build_message()), IDLE)
    assert summarize_events(idles) == ["status_idle:retries_exhausted", "status_idle:end_turn"]
