"""Uses of the public API, to be type-checked and never run.

Each `type: ignore` marks a line that both checkers must flag: they report one that is not needed.
"""

from typing import assert_type

import anthropic

from session_router import (
    Allow,
    Blocked,
    Call,
    CallNext,
    Client,
    Context,
    Decision,
    Deny,
    Done,
    Escalate,
    Outcome,
    Router,
    Thread,
    ThreadChange,
    ThreadState,
    events,
)

router = Router()


@router.on(events.AgentMessage, agent="reviewer")
async def print_message(event: events.AgentMessage, ctx: Context) -> None:
    print(ctx.thread.agent_name, event.text, event.type, event.id, event.raw, ctx.thread.id, ctx.session)


@router.on("agent.message", "workflow_run.*", thread=["primary"], run=True, when=lambda event, ctx: ctx.thread.working)
async def count_event(event: events.Event, ctx: Context, step: int = 1) -> int:
    return step


@router.on_thread(ThreadState.REQUIRES_ACTION)
async def print_change(change: ThreadChange, ctx: Context) -> None:
    print(change.old, change.new)


@router.on_thread
async def get_new_state(change: ThreadChange, ctx: Context) -> ThreadState:
    return change.new


@router.on_finish(Done)
async def handle_done(outcome: Done, ctx: Context) -> str:
    return outcome.text


@router.on_finish
async def handle_outcome(outcome: Outcome, ctx: Context) -> str:
    return outcome.text


@router.on_error
async def handle_error(error: Exception, ctx: Context) -> str:
    return str(error)


@router.approver
async def decide_call(call: Call, ctx: Context) -> Decision | None:
    return Deny("Not on Fridays") if call.name == "deploy" else Allow()


@router.approver(tool="bash", agent="reviewer", timeout=5, gate=True)
async def escalate_call(call: Call, ctx: Context) -> Escalate:
    return Escalate("Shell", timeout=60)


@router.escalation
async def decide_escalation(call: Call, escalate: Escalate, ctx: Context) -> Deny:
    return Deny(escalate.reason)


@router.tool
async def lookup_order(order_id: str) -> str:
    """Look an order up by its id."""
    return order_id


@router.tool(idempotent=True, timeout=30)
def add_numbers(a: int, b: int = 1) -> int:
    return a + b


@router.tool(timeout=30)
@anthropic.beta_async_tool
async def cancel_order(order_id: str) -> str:
    return order_id


@router.tool(input_schema={"type": "object"})
async def lookup_record(**input: object) -> str:
    return cancel_order.name


@router.middleware
async def wrap_handler(item: object, ctx: Context, call_next: CallNext) -> None:
    await call_next()


async def use_session(key: str, url: str, session_id: str, thread_id: str, call: Call) -> None:
    async with Client(api_key=key, base_url=url) as client, router.attach(client, session_id) as session:
        outcome = await session.run("Review the pull request")
        outcome = await session.wait(timeout=600, on_timeout="interrupt")
        assert_type(session.threads[thread_id], Thread)
        assert_type(session.threads[thread_id].state, ThreadState)
        await session.send("Also check the tests")
        await session.define_outcome("A review", "It names each fault")
        await session.interrupt(thread=thread_id)
        await session.archive_thread(thread_id, interrupt=True)
        await session.answer(call, Allow())
        async for event in session.events():
            assert_type(event, events.Event)
        match outcome:
            case Blocked(calls=calls):
                assert_type(calls[0], Call)
            case _:
                assert_type(outcome.text, str)
        await session.wait(on_timeout="abort")  # type: ignore[arg-type]


async def check_handler_types(
    event: events.AgentMessage, change: ThreadChange, outcome: Done, call: Call, ctx: Context
) -> None:
    assert_type(await count_event(event=event, ctx=ctx, step=2), int)
    assert_type(await get_new_state(change, ctx), ThreadState)
    assert_type(await handle_done(outcome, ctx), str)
    assert_type(await handle_outcome(outcome, ctx), str)
    assert_type(await handle_error(KeyError(), ctx), str)
    assert_type(await decide_call(call, ctx), Allow | Deny | Escalate | None)
    assert_type(await decide_escalation(call, await escalate_call(call, ctx), ctx), Deny)
    assert_type(await lookup_order(order_id="1"), str)
    assert_type(add_numbers(1, b=2), int)
    await print_message(change, ctx)  # type: ignore[arg-type]
    await print_change(event, ctx)  # type: ignore[arg-type]
    await lookup_order(1)  # type: ignore[arg-type]


def handle_synchronously(event: events.Event, ctx: Context) -> None: ...
async def handle_without_context(event: events.Event) -> None: ...
async def handle_swapped_arguments(ctx: Context, event: events.Event) -> None: ...
async def return_boolean(call: Call, ctx: Context) -> bool:
    return True


async def return_no_decision(call: Call, escalate: Escalate, ctx: Context) -> None: ...


router.on("*")(handle_synchronously)  # type: ignore[type-var]
router.on("*")(handle_without_context)  # type: ignore[type-var]
router.on("*")(handle_swapped_arguments)  # type: ignore[type-var]
router.on(Done)  # type: ignore[arg-type]
router.on("*", agnet="reviewer")  # type: ignore[call-arg]
router.on_thread(print_message)  # type: ignore[type-var]
router.on_finish(handle_without_context)  # type: ignore[type-var]
router.approver(return_boolean)  # type: ignore[type-var]
router.approver(tool="bash")(return_boolean)  # type: ignore[type-var]
router.escalation(return_no_decision)  # type: ignore[type-var]
router.middleware(print_message)  # type: ignore[type-var]
router.tool(timeout="30")  # type: ignore[call-overload]
