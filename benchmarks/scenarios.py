"""Short turns that each use one feature, and the interfaces that run many of them at once against the simulator."""

import contextlib
import json
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import anyio
from attrs import define, field, frozen

from session_handlers import Inbox, Policy, PolicySelector, Questions, Quota
from session_router import (
    Allow,
    Call,
    CallClosed,
    Client,
    Context,
    Conversation,
    Defer,
    DeferredCalls,
    Done,
    Escalate,
    Router,
    Service,
    Store,
)

from .service_processes import WorkerProcess
from .trial import API_KEY, check_requirement

CHARGE_CALL = ("charge", {"cents": 5})
_POLL_INTERVAL = 0.05


@frozen
class Report:
    totals: list[int]


@define
class Setup:
    """The objects of one trial. `ids` has a list of `sessions`, and the `template` of a new one."""

    router: Router
    client: Client
    store: Store
    ids: dict[str, Any]
    message: str
    """The calls that the simulator makes, as JSON."""
    inbox: Inbox
    service: Any = None
    conversations: dict[str, Conversation] = field(factory=dict)
    answered: dict[str, anyio.Event] = field(factory=lambda: defaultdict(anyio.Event))
    """By origin, set when its deferred call has an answer."""


type RunTurn = Callable[[Setup, str], Awaitable[str]]
"""Runs the turn for a session id, and returns the agent's last text."""


async def run_attached_turn(setup: Setup, session_id: str) -> str:
    async with setup.router.attach(setup.client, session_id, store=setup.store) as session:
        return _get_text(await session.run(setup.message))


async def run_started_turn(setup: Setup, session_id: str) -> str:
    async with setup.router.start_session(setup.client, store=setup.store, **setup.ids["template"]) as session:
        return _get_text(await session.run(setup.message))


async def run_service_turn(setup: Setup, session_id: str, **options: str) -> str:
    await setup.service.add(session_id)
    return _get_text(await setup.service.run(session_id, setup.message, **options))


async def run_repeated_turn(setup: Setup, session_id: str) -> str:
    key = uuid.uuid4().hex
    await run_service_turn(setup, session_id, idempotency_key=key)
    return _get_text(await setup.service.run(session_id, setup.message, idempotency_key=key))


async def run_external_turn(setup: Setup, external_id: str) -> str:
    get_session_id = partial(setup.service.get_or_create_session, external_id, **setup.ids["template"])
    session_id = await get_session_id()
    check_requirement(await get_session_id() == session_id, "create one session for each external id")
    return _get_text(await setup.service.run(session_id, setup.message))


async def run_conversation_turn(setup: Setup, conversation_id: str) -> str:
    if conversation_id not in setup.conversations:
        setup.conversations[conversation_id] = setup.router.conversation(
            setup.client, model="claude-sonnet-5", max_tokens=1024, id=conversation_id, store=setup.store
        )
    conversation = setup.conversations[conversation_id]
    reply = await conversation.send(setup.message)
    if reply.deferred_calls:
        await setup.answered[conversation_id].wait()
        del setup.answered[conversation_id]
        reply = await conversation.resume()
    return reply.text


def add_charge_tool(setup: Setup, decision: Allow | Escalate = Allow(), result: object = "Paid") -> None:  # noqa: B008
    @setup.router.tool
    async def charge(cents: int) -> Any:
        """Charge the customer."""
        return result

    @setup.router.approver(gate=True, tool="charge")
    async def decide_call(call: Call, ctx: Context) -> Allow | Escalate:
        return decision


def add_closure_handler(setup: Setup) -> None:
    add_charge_tool(setup)

    @setup.router.on_call_closed
    async def check_status(closed: CallClosed, ctx: Context) -> None:
        check_requirement(closed.status == "completed", "complete each call")


def add_quota(setup: Setup) -> None:
    setup.router.include(Quota("charge", limit=10**9, window=3600, sum_field="cents", key=lambda call, ctx: "shared"))
    add_charge_tool(setup)


def add_policy_selector(setup: Setup) -> None:
    policies = [Policy(allow=["charge"], deny=[f"Bash(admin{index} *)"]) for index in range(10)]
    setup.router.include(PolicySelector(lambda ctx: policies[hash(ctx.origin) % len(policies)]))
    add_charge_tool(setup)


def add_inbox(setup: Setup) -> None:
    setup.router.include(setup.inbox)
    add_charge_tool(setup, decision=Escalate("Requires review"))


async def answer_deferred_calls(setup: Setup) -> None:
    deferred_calls = DeferredCalls(setup.store)
    while True:
        await anyio.sleep(_POLL_INTERVAL)
        for call in await deferred_calls.list_calls():
            await deferred_calls.answer_call(call.origin, call.call.id, "Paid")
            setup.answered[call.origin].set()


async def answer_requests(setup: Setup) -> None:
    while True:
        await anyio.sleep(_POLL_INTERVAL)
        for request in await setup.inbox.pending():
            if request.kind == "question":
                await setup.inbox.answer(request.id, "Yes", by="ana")
                setup.answered[request.origin].set()
            else:
                await setup.inbox.allow(request.id, by="ana")


INTERFACES: dict[str, RunTurn] = {
    "attach": run_attached_turn,
    "sqlite": run_service_turn,
    "postgres": run_service_turn,
    "conversation": run_conversation_turn,
}
SERVICE_INTERFACES = ("sqlite", "postgres")


@frozen
class Scenario:
    title: str
    configure_router: Callable[[Setup], object] = add_charge_tool
    interfaces: dict[str, RunTurn] = INTERFACES
    call: tuple[str, dict[str, Any]] = CHARGE_CALL
    """The name and input of the turn's only call."""
    answer_calls: Callable[[Setup], Awaitable[None]] | None = None
    """Runs in the background, and its CPU time is included."""
    output_type: type | None = None


SCENARIOS = {
    "tool": Scenario("Turns with a gated tool"),
    "output": Scenario(
        "With typed output", lambda setup: None, call=("submit_output", {"totals": [*range(100)]}), output_type=Report
    ),
    "start": Scenario("With `start_session`", interfaces={"attach": run_started_turn}),
    "external-id": Scenario(
        "With `get_or_create_session` twice", interfaces=dict.fromkeys(SERVICE_INTERFACES, run_external_turn)
    ),
    "idempotency": Scenario(
        "With an idempotency key twice", interfaces=dict.fromkeys(SERVICE_INTERFACES, run_repeated_turn)
    ),
    "call-closed": Scenario("With `on_call_closed`", add_closure_handler),
    "quota": Scenario("With a `Quota`", add_quota),
    "selector": Scenario("With a `PolicySelector`", add_policy_selector),
    "defer": Scenario(
        "With `Defer`", partial(add_charge_tool, result=Defer(timeout=3600)), answer_calls=answer_deferred_calls
    ),
    "escalation": Scenario("With an escalation", add_inbox, answer_calls=answer_requests),
    "question": Scenario(
        "With a question",
        lambda setup: setup.router.include(Questions(setup.inbox, on_message="queue")),
        call=("ask_user", {"question": "Proceed?"}),
        answer_calls=answer_requests,
    ),
}


@contextlib.asynccontextmanager
async def open_setup(
    simulator: WorkerProcess, location: str, scenario: Scenario, session_count: int, *, has_service: bool
) -> AsyncIterator[Setup]:
    async with (
        Client(API_KEY, base_url=simulator.call("get_url"), reads_per_minute=None) as client,
        Store(location) as store,
        contextlib.AsyncExitStack() as exit_stack,
    ):
        router = Router(output_type=scenario.output_type)
        setup = Setup(router, client, store, {}, json.dumps(scenario.call), Inbox(store=store))
        scenario.configure_router(setup)
        setup.ids = simulator.call("create_scripted_sessions", session_count, router.tool_definitions())
        if has_service:
            setup.service = await exit_stack.enter_async_context(Service(router, client, store=store))
        yield setup


async def time_turns(simulator: WorkerProcess, location: str, scenario: Scenario, interface: str, count: int) -> float:
    """Return the CPU seconds of `count` concurrent turns. One earlier turn creates the tables, and is not timed."""

    async def run_turn(session_id: str) -> None:
        text = await scenario.interfaces[interface](setup, session_id)
        check_requirement(text == "Succeeded", "answer each call without an error")

    has_service = interface in SERVICE_INTERFACES
    async with (
        open_setup(simulator, location, scenario, 1 + count, has_service=has_service) as setup,
        anyio.create_task_group() as background_tasks,
    ):
        if scenario.answer_calls:
            background_tasks.start_soon(scenario.answer_calls, setup)
        with anyio.fail_after(120):
            await run_turn(setup.ids["sessions"].pop())
            start_time = time.process_time()
            async with anyio.create_task_group() as turns:
                for session_id in setup.ids["sessions"]:
                    turns.start_soon(run_turn, session_id)
        cpu_seconds = time.process_time() - start_time
        background_tasks.cancel_scope.cancel()
    return cpu_seconds


async def time_readers(simulator: WorkerProcess, location: str, count: int) -> float:
    """Return the CPU seconds of one turn of a service's session, whose events `count` readers receive."""

    async def read_turn(*, task_status: anyio.abc.TaskStatus[None]) -> None:
        async with setup.service.events(session_id) as events:
            task_status.started()
            async for event in events:
                if event.type == "agent.message":
                    return

    async with open_setup(simulator, location, SCENARIOS["tool"], 1, has_service=True) as setup:
        (session_id,) = setup.ids["sessions"]
        await run_service_turn(setup, session_id)
        start_time = time.process_time()
        with anyio.fail_after(120):
            async with anyio.create_task_group() as readers:
                for _ in range(count):
                    await readers.start(read_turn)
                await setup.service.run(session_id, setup.message)
        return time.process_time() - start_time


def _get_text(outcome: object) -> str:
    check_requirement(isinstance(outcome, Done), f"finish each turn: {outcome}")
    return outcome.text
