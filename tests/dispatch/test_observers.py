"""Event selection, filtering and ordering for observers."""

import anyio
import attrs
import pytest

from session_router import Done, Failed, SessionError, ThreadState, WiringError, events
from session_router.testing import Quirks

from ..session.support import (
    RUNNING,
    allow_all_calls,
    block_observers,
    build_agent_message,
    build_builtin_call,
    build_custom_call,
    build_idle_event,
    build_user_message,
    cross_post,
    get_content_text,
    get_texts,
    record_errors,
    record_events,
    register_work_tool,
)

pytestmark = pytest.mark.anyio


async def echo_message(agent):
    await agent.say(agent.message)


@pytest.mark.parametrize(
    ("event_types", "expected"),
    [
        ([events.AgentMessage], ["agent.message"]),
        (["agent.message"], ["agent.message"]),
        (["agent.*", events.AgentMessage], ["agent.message", "agent.tool_use", "agent.unknown"]),
        ([events.ToolUse, "session.status_running"], ["session.status_running", "agent.tool_use"]),
        ([events.Unknown], ["agent.unknown", "future.event"]),
        (["*"], ["session.status_running", "agent.message", "agent.tool_use", "agent.unknown", "future.event"]),
    ],
)
async def test_event_types_are_selected_by_class_name_or_pattern(sim, client, router, event_types, expected):
    observed = record_events(router, *event_types)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        for event in (
            RUNNING,
            build_agent_message("Hi"),
            build_builtin_call(permission="allow"),
            {"type": "agent.unknown"},
            {"type": "future.event"},
        ):
            sim_session.emit(event)
        await anyio.sleep(1)
    assert [event.type for event in observed] == expected


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, "main review work"),
        ({"thread": "primary"}, "main"),
        ({"thread": "children"}, "review work"),
        ({"agent": "reviewer"}, "review"),
        ({"agent": ["reviewer", "worker"]}, "review work"),
        ({"run": True}, "work"),
        ({"run": False}, "main review"),
        ({"run": "audit"}, "work"),
        ({"run": "wrun_1"}, "work"),
        ({"run": "other"}, ""),
        ({"tool": "main"}, "main"),
        ({"when": lambda event, ctx: event.name == "work" or ctx.thread.is_primary}, "main work"),
        ({"thread": "children", "run": False}, "review"),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)
async def test_observer_runs_only_if_all_filters_match(sim, client, router, filters, expected):
    observed = record_events(router, events.ToolUse, **filters)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        sim_session.emit({"type": "workflow_run.created", "workflow_run_id": "wrun_1", "name": "audit", "phases": []})
        sim_session.emit(build_custom_call("main"))
        cross_post(sim_session, sim_session.add_thread("reviewer"), build_custom_call("review"))
        cross_post(sim_session, sim_session.add_thread("worker", run_id="wrun_1"), build_custom_call("work"))
        await anyio.sleep(5)
    assert sorted(event.name for event in observed) == expected.split()


async def test_thread_filter_accepts_a_thread_id(sim, client, router):
    sim_session = sim.session()
    selected_thread = sim_session.add_thread("worker")
    other_thread = sim_session.add_thread("worker")
    observed = record_events(router, events.AgentMessage, thread=selected_thread.id)
    async with router.attach(client, sim_session.id, follow=True):
        sim_session.emit(build_agent_message("one"), to=selected_thread)
        sim_session.emit(build_agent_message("other"), to=other_thread)
        await anyio.sleep(1)
    assert get_texts(observed) == ["one"]


async def test_tool_filter_matches_confirmations_and_results(sim, client, router):
    observed = record_events(router, "*", tool="mcp__github__merge")
    allow_all_calls(router)

    async def run_primary(agent):
        await agent.call("merge", {}, server="gitlab", permission="ask")
        await agent.call("merge", {}, server="github", permission="ask")

    async with router.attach(client, sim.session(run_primary).id) as session:
        await session.run("Go")
    assert [event.type for event in observed] == [
        "agent.mcp_tool_use",
        "user.tool_confirmation",
        "agent.mcp_tool_result",
    ]


async def test_observers_of_one_thread_run_sequentially_in_registration_order(sim, client, router):
    steps = []
    sim_session = sim.session()

    @router.on("*")
    async def observe_slowly(event, ctx):
        steps.append(f"start {event.text}")
        await anyio.sleep(1)
        steps.append(f"end {event.text}")

    @router.on(events.AgentMessage)
    async def observe_immediately(event, ctx):
        steps.append(f"quick {event.text}")

    async with router.attach(client, sim_session.id):
        sim_session.emit(build_agent_message("a"))
        sim_session.emit(build_agent_message("b"))
        await anyio.sleep(5)
    assert steps == ["start a", "end a", "quick a", "start b", "end b", "quick b"]


async def test_observers_of_different_threads_run_concurrently(sim, client, router):
    agent_names = []
    all_started = anyio.Event()
    sim_session = sim.session()

    @router.on(events.SessionThreadCreated)
    async def wait_for_other_observers(event, ctx):
        agent_names.append(ctx.thread.agent_name)
        if len(agent_names) == 3:
            all_started.set()
        await all_started.wait()

    async with router.attach(client, sim_session.id):
        for name in "abc":
            sim_session.add_thread(name)
        await anyio.sleep(1)
        assert sorted(agent_names) == ["a", "b", "c"]


@pytest.mark.parametrize("error_source", ["observer", "predicate"])
async def test_exception_goes_to_on_error_and_other_observers_still_run(sim, client, router, error_source):
    errors = []

    @router.on(events.AgentMessage, when=lambda event, ctx: error_source == "observer" or int(event.text))
    async def parse_text(event, ctx):
        int(event.text)

    @router.on_error
    async def raise_key_error(error, ctx):
        raise KeyError

    @router.on_error
    async def record_error(error, ctx):
        errors.append((type(error), ctx.thread.is_primary))

    observed = record_events(router, events.AgentMessage)
    async with router.attach(client, sim.session(echo_message).id) as session:
        await session.run("one")
        await session.run("two")
    assert get_texts(observed) == ["one", "two"]
    assert errors == [(ValueError, True)] * 2


async def test_predicate_that_returns_a_coroutine_raises_wiring_error(sim, client, router):
    errors = record_errors(router)

    async def reject_event(event):
        return False

    observed = record_events(router, events.AgentMessage, when=lambda event, ctx: reject_event(event))
    async with router.attach(client, sim.session(echo_message).id) as session:
        await session.run("Go")
    assert (observed, [type(error) for error in errors]) == ([], [WiringError])


@pytest.mark.parametrize("queued_echo", [True, False])
async def test_user_event_is_dispatched_once_and_its_queued_echo_is_opt_in(sim, client, router, queued_echo):
    sim.quirks = Quirks(queued_echo=queued_echo, echo_delay=1)
    processed_events = record_events(router, events.UserMessage)
    all_events = record_events(router, events.UserMessage, queued=True)
    async with router.attach(client, sim.session(echo_message).id) as session:
        await session.run("Go")
        await anyio.sleep(30)
    assert [event.queued for event in processed_events] == [False]
    assert [event.queued for event in all_events] == [True] * queued_echo + [False]


@pytest.mark.parametrize("answers_on", ["both", "child", "primary"])
@pytest.mark.parametrize("same_status_id", [True, False])
async def test_event_on_two_streams_is_dispatched_once(sim, client, router, answers_on, same_status_id):
    sim.quirks = Quirks(child_answers_on=answers_on, status_copies_share_id=same_status_id, queued_echo=True)
    calls = record_events(router, events.ToolUse, events.Answer, agent="helper")
    statuses = record_events(router, events.ThreadStatus, agent="helper")
    allow_all_calls(router)
    register_work_tool(router)

    async def run_subagent(agent):
        await agent.call("work", {}, permission="ask")

    async def run_primary(agent):
        await agent.delegate("helper", run_subagent)

    sim_session = sim.session(run_primary)
    async with router.attach(client, sim_session.id) as session:
        await session.run("Go")
    assert sorted(event.type for event in calls) == [
        "agent.custom_tool_use",
        "user.custom_tool_result",
        "user.tool_confirmation",
    ]
    assert [event.raw for event in statuses] == [
        event for event in sim_session.history if "thread_status" in event["type"] and event["agent_name"] == "helper"
    ]


async def test_interrupts_with_empty_ids_are_each_dispatched_once_across_reconnects(sim, client, router):
    sim.quirks = attrs.evolve(sim.quirks, empty_interrupt_ids=True)
    observed = record_events(router, events.UserInterrupt)
    async with router.attach(client, sim.session().id) as session:
        for _ in range(2):
            await session.interrupt()
            await anyio.sleep(1)
            sim.faults.cut_streams()
            await anyio.sleep(10)
    assert [event.id for event in observed] == ["", ""]


@pytest.mark.parametrize("replay", [True, False])
async def test_history_is_observed_only_with_replay(sim, client, router, replay):
    sim_session = sim.session()
    observed = record_events(router, events.AgentMessage)
    item_types = []
    sim_session.emit(build_user_message("Go"))
    sim_session.emit(RUNNING)
    sim_session.announce(sim_session.primary, "running")
    sim_session.emit(build_agent_message("old"))
    sim_session.emit(build_idle_event())

    @router.on_thread(ThreadState.RUNNING)
    @router.on_finish
    async def record_item(item, ctx):
        item_types.append(type(item).__name__)

    async with router.attach(client, sim_session.id, replay=replay) as session:
        assert (await session.wait()).text == "old"
        sim_session.emit(build_agent_message("new"))
        await anyio.sleep(30)
    assert get_texts(observed) == ["old"] * replay + ["new"]
    assert item_types == ["ThreadChange", "Done"] * replay


async def test_reconnect_dispatches_missed_events_first_and_includes_late_listed_events(sim, client, router):
    observed = record_events(router, events.AgentMessage)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        await anyio.sleep(30)
        sim.faults.cut_streams()
        await sim.until(lambda: not sim.streams)
        sim_session.emit(build_agent_message("missed 1"))
        sim_session.emit(build_agent_message("late"), listed_after=2)
        sim_session.emit(build_agent_message("missed 2"))
        await sim.until(lambda: sim.streams)
        sim_session.emit(build_agent_message("live"))
        await anyio.sleep(30)
    assert get_texts(observed) == ["missed 1", "missed 2", "live", "late"]


async def test_on_thread_receives_all_changes_or_the_selected_states(sim, client, router):
    all_changes = []
    selected_changes = []
    allow_all_calls(router)

    @router.on_thread(agent="helper")
    async def record_change(change, ctx):
        all_changes.append((change.old, change.new))

    @router.on_thread(ThreadState.REQUIRES_ACTION, "archived")
    async def record_selected_change(change, ctx):
        selected_changes.append((ctx.thread.agent_name, change.new))

    async def run_subagent(agent):
        await agent.call("bash", {}, permission="ask")

    async def run_primary(agent):
        await agent.delegate("helper", run_subagent)

    async with router.attach(client, sim.session(run_primary).id) as session:
        await session.run("Go")
        await session.archive_thread(next(thread for thread in session.threads.values() if not thread.is_primary))
    assert all_changes[:4] == [
        ("idle", "running"),
        ("running", "requires_action"),
        ("requires_action", "running"),
        ("running", "idle"),
    ]
    assert selected_changes == [("helper", "requires_action"), ("helper", "archived")]


async def test_on_finish_receives_each_outcome_once_after_its_events(sim, client, router):
    observed = record_events(router, events.AgentMessage)
    failures = []

    @router.on_finish
    async def record_outcome(outcome, ctx):
        await anyio.sleep(5)
        observed.append(outcome)

    @router.on_finish(Failed)
    async def record_failure(outcome, ctx):
        failures.append(outcome)

    async def run_primary(agent):
        await (agent.say("Fine") if agent.message == "Go" else agent.fail("billing_error"))

    async with router.attach(client, sim.session(run_primary).id) as session:
        await session.run("Go")
        await session.wait()
        outcome = await session.run("Fail")
        assert [type(item) for item in observed] == [events.AgentMessage, Done, Failed]
    assert failures == [outcome]


async def test_blocked_observer_delays_wait_but_not_answers(sim, client, router):
    release = block_observers(router)
    allow_all_calls(router)
    register_work_tool(router)

    async def run_primary(agent):
        await agent.say((await agent.call("work", {}, permission="ask")).text)

    sim_session = sim.session(run_primary)
    async with router.attach(client, sim_session.id) as session:
        with pytest.raises(TimeoutError, match="observers to catch up"):
            await session.run("Go", timeout=60)
        assert sim_session.stop_reason == {"type": "end_turn"}
        release.set()
        assert (await session.wait()).text == "worked"


@pytest.mark.parametrize("role", ["observer", "approver", "tool", "on_finish"])
async def test_run_and_wait_raise_inside_a_handler_and_send_succeeds(sim, client, router, role):
    errors = []

    async def call_session_methods(current_role):
        if current_role == role and not errors:
            for blocking_method in (session.wait, lambda: session.run("Again")):
                with pytest.raises(SessionError, match=r"Use send\(\)") as error_info:
                    await blocking_method()
                errors.append(error_info)
            await session.send("Sent")

    router.on(events.UserMessage)(build_handler(call_session_methods, "observer"))
    router.on_finish(build_handler(call_session_methods, "on_finish"))
    router.approver(gate=True)(build_handler(call_session_methods, "approver"))

    @router.tool
    async def work():
        await call_session_methods("tool")

    async def run_primary(agent):
        await agent.call("work", {}, permission="allow")

    sim_session = sim.session(run_primary)
    async with router.attach(client, sim_session.id) as session:
        await session.run("Go")
        await anyio.sleep(30)
    assert len(errors) == 2
    assert [get_content_text(event) for event in sim_session.received if event["type"] == "user.message"] == [
        "Go",
        "Sent",
    ]


def build_handler(function, argument):
    async def call_function(item, ctx):
        await function(argument)

    return call_function


async def test_handler_can_run_another_session(sim, client, router):
    first = sim.session(echo_message)
    second = sim.session(echo_message)
    replies = []

    @router.on(events.AgentMessage, when=lambda event, ctx: ctx.session.id == first.id)
    async def forward_message(event, ctx):
        async with router.attach(client, second.id) as other_session:
            replies.append((await other_session.run(f"{event.text}!")).text)

    async with router.attach(client, first.id) as session:
        await session.run("Hi")
    assert replies == ["Hi!"]
