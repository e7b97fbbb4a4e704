"""The official SDK calls the simulator on loopback, with strict response validation."""

import typing

import anthropic
import anyio
import pytest

from session_router.testing import ENVIRONMENT_KEY, Quirks, Says, Simulator

from .support import (
    IDLE,
    INTERRUPT,
    OUTCOME,
    build_allow,
    build_budget,
    build_call_script,
    build_delegate_script,
    build_message,
    build_result,
    build_text,
    say_hello,
)

pytestmark = pytest.mark.anyio

USER_MESSAGE = {"role": "user", "content": "Hi"}
TOOLS = [
    {"type": "agent_toolset_20260401", "configs": [{"name": "bash", "permission_policy": {"type": "always_ask"}}]},
    {"type": "mcp_toolset", "mcp_server_name": "docs", "configs": [{"name": "search", "enabled": False}]},
    {"type": "custom", "name": "lookup", "description": "Look up", "input_schema": {"type": "object"}},
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def sim():
    async with Simulator(quirks=Quirks(crosspost_delay=0, report_delay=0), fail_fast=False) as sim:
        yield sim


@pytest.fixture
async def sdk(sim):
    # The environment key is valid for every route, including a worker's results.
    options = {"api_key": ENVIRONMENT_KEY, "max_retries": 0, "_strict_response_validation": True}
    async with sim.serve() as base_url, anthropic.AsyncAnthropic(base_url=base_url, **options) as client:
        yield client


async def run_worker(agent):
    await agent.gather(
        agent.call("bash", {"command": "ls"}, permission="ask"),
        agent.call("lookup"),
        agent.call("lookup", permission="deny"),
        agent.call("search", server="docs"),
    )


async def run_program(run):
    async with run.phase("check"):
        await run.agents(run_worker, "a")
    await run.pause(0)
    await run.fail()


async def emit_every_event_type(agent):
    await agent.think()
    await agent.retry("mcp_connection_failed_error", mcp_server_name="docs")
    await agent.emit({"type": "agent.thread_context_compacted"})
    await agent.delegate("helper", run_worker)
    await agent.consult("Secret", redacted=True)
    await agent.workflow("audit", run_program, phases=["check"])
    await agent.call("bash", permission="deny")
    await agent.call("search", server="docs", permission="allow")
    await agent.spend(3)
    await agent.say("All done")


def list_stream_event_types():
    """The `type` of each class that the SDK can read from a session's stream."""
    union = typing.get_args(anthropic.types.beta.sessions.BetaManagedAgentsStreamSessionEvents)[0]
    return {typing.get_args(event_class.model_fields["type"].annotation)[0] for event_class in typing.get_args(union)}


@pytest.mark.parametrize("queued_echo", [False, True])
async def test_every_event_type_is_valid(sim, sdk, queued_echo):
    sim.quirks = Quirks(crosspost_delay=0, report_delay=0, silent_delete=False, queued_echo=queued_echo)
    session = sim.session(emit_every_event_type, self_hosted=True, budget=100, grader=["satisfied"])
    sessions = sdk.beta.sessions

    async def send_events(*events):
        await sessions.events.send(session.id, events=events)

    def is_finished():
        return session.stop_reason == {"type": "end_turn"} and not session.open_runs

    async def answer_calls():
        while True:
            call = await sim.until(lambda: next(iter(session.open_calls.values()), None))
            if call.needs == "confirmation":
                await send_events(build_allow(call.id))
            elif call.name == "bash":
                await send_events({"type": "user.tool_result", "tool_use_id": call.id, "content": build_text("a.py")})
            else:
                await send_events(build_result(call.id))

    async def drive_session():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(answer_calls)
            await send_events(OUTCOME)
            await sim.until(is_finished)
            await send_events(build_message(), {"type": "system.message", "content": build_text("Be brief")})
            await sim.until(is_finished)
            tasks.cancel_scope.cancel()
        await send_events(INTERRUPT)
        await sessions.update(session.id, title="Renamed", budget=build_budget(200), agent={"tools": [TOOLS[0]]})
        listed = [event async for event in sessions.events.list(session.id, limit=20)]
        assert [event.id for event in listed] == [event["id"] for event in session.history]
        async for thread in sessions.threads.list(session.id):
            events = [event async for event in sessions.threads.events.list(thread.id, session_id=session.id)]
            assert len(events) == len(session.threads[thread.id].history)
        assert (await sessions.archive(session.id)).outcome_evaluations[0].result == "satisfied"
        await sessions.delete(session.id)

    stream = await sessions.events.stream(session.id, event_deltas=["agent.message", "agent.thinking"])
    async with stream, anyio.create_task_group() as tasks:
        tasks.start_soon(drive_session)
        seen = {event.type async for event in stream}
    assert seen == list_stream_event_types()
    assert not sim.refusals


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (lambda agent: agent.refuse("cyber", "No"), "refusal"),
        (lambda agent: agent.fail(), "retries_exhausted"),
        (lambda agent: agent.spend(9), "budget_reached"),
    ],
)
async def test_every_stop_reason_is_valid(sim, sdk, script, reason):
    session = sim.session(script, budget=5)
    await sdk.beta.sessions.events.send(session.id, events=[build_message()])
    await sim.until(lambda: session.stop_reason)
    assert [event async for event in sdk.beta.sessions.events.list(session.id)][-1].stop_reason.type == reason


@pytest.mark.parametrize("multiagent_type", ["coordinator", "multiagent_20261001"])
async def test_every_resource_is_valid(sim, sdk, multiagent_type):
    agents = sdk.beta.agents
    sessions = sdk.beta.sessions
    member = sim.agent(say_hello, name="helper")
    sim.agent(build_delegate_script(say_hello), name="coordinator")
    roster = {"subagents": {"type": "enabled", "predefined_agents": [member]}}
    multiagent = {
        "type": multiagent_type,
        **({"agents": [member, {"type": "self"}]} if multiagent_type == "coordinator" else roster),
    }
    servers = [{"type": "url", "name": "docs", "url": "https://docs.invalid/mcp"}]
    agent = await agents.create(
        name="coordinator", model="claude-opus-5", tools=TOOLS, mcp_servers=servers, multiagent=multiagent
    )
    assert (await agents.update(agent.id, version=1, system="Lead")).version == 2
    assert (await agents.retrieve(agent.id, version=1)).system is None
    with pytest.raises(anthropic.ConflictError):
        await agents.update(agent.id, version=1, system="Stale")
    config = {"type": "cloud", "networking": {"type": "limited"}}
    environment = await sdk.beta.environments.create(name="test", config=config)

    created = await sessions.create(agent=agent.id, environment_id=environment.id, initial_events=[build_message()])
    assert (created.status, created.agent.system) == ("running", "Lead")
    await sim.until(lambda: sim.sessions[created.id].stop_reason)
    assert [session.id async for session in sessions.list(agent_id=agent.id)] == [created.id]
    assert (await sessions.retrieve(created.id)).usage.output_tokens == 40
    primary, child = [thread async for thread in sessions.threads.list(created.id)]
    assert child.parent_thread_id == primary.id

    async with await sessions.threads.events.stream(child.id, session_id=created.id) as stream:
        assert (await sessions.threads.archive(child.id, session_id=created.id)).archived_at
        assert (await anext(stream)).type == "session.thread_status_terminated"
    assert (await sessions.threads.retrieve(child.id, session_id=created.id)).status == "terminated"


async def test_answer_before_the_crosspost_returns_400(sim, sdk):
    """crosspost_delay is long so that a slow machine cannot hide the race."""
    sim.quirks = Quirks(crosspost_delay=60)
    session = sim.session(build_delegate_script(build_call_script("bash", permission="ask")))
    events = sdk.beta.sessions.events
    async with await events.stream(session.id) as stream:
        await events.send(session.id, events=[build_message()])
        with pytest.raises(anthropic.BadRequestError, match="no thread is waiting") as error_info:
            async for event in stream:
                if event.type == IDLE:
                    await events.send(session.id, events=[build_allow(id) for id in event.stop_reason.event_ids])
    assert error_info.value.request_id.startswith("req_")


def list_thread_requests(sim):
    return [(request.body.get("thread", {}).get("type"), request.status) for request in sim.requests]


async def test_thread_helper_continues_streams_and_replays(sim, sdk):
    thread = sdk.beta.messages.thread(model="claude-sonnet-5", max_tokens=9, system="s")
    await thread.send(USER_MESSAGE)
    sim.messages.reply(Says({"type": "thinking", "thinking": "Hm"}, "Looking", Says.call("look", {"at": "é"})))
    async with thread.stream(USER_MESSAGE) as stream:
        thinking_block, text_block, call = (await stream.get_final_message()).content
    assert (thinking_block.thinking, text_block.text, call.input) == ("Hm", "Looking", {"at": "é"})
    sim.messages.forget()
    sim.messages.reply(Says("Instead", fallback=True))
    await thread.send({"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "x"}]})
    await thread.send(USER_MESSAGE)
    assert list_thread_requests(sim) == [
        ("create", 200),
        ("continue", 200),
        ("continue", 404),
        ("create", 200),
        ("create", 200),
    ]
    assert len(sim.messages.prompts[-1].messages) == 7


async def test_thread_helper_handles_unsupported_threads(sim, sdk):
    sim.messages.unsupported = ["hipaa"]
    fields = {"model": "claude-sonnet-5", "max_tokens": 9}
    with pytest.raises(anthropic.BadRequestError):
        await sdk.beta.messages.thread(**fields).send(USER_MESSAGE)
    await sdk.beta.messages.thread(**fields, unsupported_request_behavior="continue_unthreaded").send(USER_MESSAGE)
    assert list_thread_requests(sim) == [("create", 400), ("create", 400), (None, 200)]
