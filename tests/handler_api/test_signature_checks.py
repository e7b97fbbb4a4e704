"""An invalid handler fails at registration, with an error that names the fix."""

import functools
import io
from typing import TYPE_CHECKING

import pytest

from session_router import Allow, Call, Context, Done, Router, WiringError, events

if TYPE_CHECKING:
    from decimal import Decimal


async def handle_item(item, ctx): ...
def handle_synchronously(item, ctx): ...
async def handle_without_context(item): ...
async def handle_agent_message(event: events.AgentMessage, ctx: Context): ...
async def handle_with_undefined_hint(event: events.AgentMessage, ctx: Decimal): ...
async def handle_swapped_arguments(ctx: Context, call: Call): ...
async def handle_done(outcome: Done, ctx): ...
async def lookup_order(order_id: str): ...
async def take_unannotated(order_id): ...
async def take_keyword_arguments(**options: str): ...
async def take_stream(stream: io.StringIO): ...
async def take_undefined_type(amount: Decimal): ...
async def take_misspelled_type(block: events.Blok): ...
async def return_undefined_type(amount: int) -> Decimal: ...
async def take_context_list(calls: list[Context]): ...
async def yield_result(order_id: str):
    yield order_id


class Shop:
    async def refund(self, order_id: str): ...


INVALID_REGISTRATIONS = [
    (lambda router: router.on("agent.mesage"), "Did you mean 'agent.message'"),
    (lambda router: router.on("workflow.*"), "No event type matches"),
    (lambda router: router.on(), 'use @router.on("*")'),
    (lambda router: router.on(handle_item), "@router.on(events.AgentMessage)"),
    (lambda router: router.on(Done), "is not an event type"),
    (lambda router: router.on("*", agnet="a"), "Did you mean 'agent'"),
    (lambda router: router.on("*", thread="child"), "Did you mean 'children'"),
    (lambda router: router.on("*", thread="reviewer"), "use agent="),
    (lambda router: router.on("*", thread="code_reviewer"), "use agent="),
    (lambda router: router.on("*", agent=[]), "a name or a list of names"),
    (lambda router: router.on("*", tool="mcp__github__*"), "use when="),
    (lambda router: router.on("*", when=handle_item), "plain function"),
    (lambda router: router.on("*", when=lambda event: True), "lambda event, ctx"),
    (lambda router: router.on(events.AgentMessage, tool="bash"), "Observe events.ToolUse"),
    (lambda router: router.on("*")(handle_synchronously), "async def handle_synchronously(event, ctx)"),
    (lambda router: router.on("*")(handle_without_context), "async def handle_without_context(event, ctx)"),
    (lambda router: router.on("*")(functools.partial(handle_item, 1)), "async def handle_item(event, ctx)"),
    (lambda router: router.on(events.UserMessage)(handle_agent_message), "would get UserMessage as `event`"),
    (lambda router: router.on(events.UserMessage)(handle_with_undefined_hint), "would get UserMessage as `event`"),
    (lambda router: router.on_thread("runing"), "Did you mean 'running'"),
    (lambda router: router.on_thread(tool="bash"), "Filter by thread="),
    (lambda router: router.on_thread(handle_agent_message), "would get ThreadChange"),
    (lambda router: router.on_finish("done"), "on_finish(Done, Failed)"),
    (lambda router: router.on_finish(handle_done), "Correct the annotation or the decorator"),
    (lambda router: router.on_error(handle_without_context), "async def handle_without_context(error, ctx)"),
    (lambda router: router.approver("bash"), "@router.approver(tool='bash')"),
    (lambda router: router.approver(handle_synchronously), "async def handle_synchronously(call, ctx)"),
    (lambda router: router.approver(handle_swapped_arguments), "async def handle_swapped_arguments(call, ctx)"),
    (lambda router: router.approver(timeout=0), "seconds above zero"),
    (lambda router: router.approver(tools="bash"), "Did you mean 'tool'"),
    (lambda router: router.escalation("bash"), "@router.escalation(tool='bash')"),
    (lambda router: router.escalation(handle_item), "async def handle_item(call, escalate, ctx)"),
    (lambda router: router.middleware(handle_item), "async def handle_item(item, ctx, call_next)"),
    (lambda router: router.include(Allow()), "takes routers"),
    (lambda router: router.include(router), "cannot include itself"),
    (lambda router: router.tool("lookup_order"), "@router.tool(name=...)"),
    (lambda router: router.tool(lambda: 1), "Give one with name="),
    (lambda router: router.tool(lookup_order, name="look up"), "letters, digits"),
    (lambda router: router.tool(lookup_order, idempotant=True), "Did you mean 'idempotent'"),
    (lambda router: router.tool(lookup_order, timeout="30"), "seconds above zero"),
    (lambda router: router.tool(lookup_order, permission="always"), "'allow', 'ask' or 'auto'"),
    (lambda router: router.tool(take_unannotated), "`order_id: str`"),
    (lambda router: router.tool(Shop.refund), "Register a bound method"),
    (lambda router: router.tool(take_keyword_arguments), "named parameter"),
    (lambda router: router.tool(take_stream), "Use JSON's types"),
    (lambda router: router.tool(take_context_list), "Use JSON's types"),
    (lambda router: router.tool(take_undefined_type), "module level"),
    (lambda router: router.tool(take_misspelled_type), "cannot be found"),
    (lambda router: router.tool(yield_result), "Return its result"),
    (lambda router: [router.tool(lookup_order), router.tool(return_undefined_type, name="lookup_order")], "Rename one"),
]


@pytest.mark.parametrize(
    ("register", "expected_message"),
    INVALID_REGISTRATIONS,
    ids=[expected_message for _, expected_message in INVALID_REGISTRATIONS],
)
def test_invalid_registration_error_names_the_fix(router, register, expected_message):
    with pytest.raises(WiringError) as raised:
        register(router)
    assert expected_message in str(raised.value)


def test_decorators_return_the_original_function(router):
    decorators = [router.on("*"), router.on_thread, router.on_finish, router.on_error, router.approver]
    assert all(decorate(handle_item) is handle_item for decorate in decorators)
    assert router.tool(lookup_order) is lookup_order


def test_type_checking_only_annotation_is_accepted(router):
    router.on(events.AgentMessage)(handle_with_undefined_hint)
    router.tool(return_undefined_type)
    assert [tool["name"] for tool in router.tool_definitions()] == ["return_undefined_type"]


@pytest.mark.parametrize("is_included_first", [True, False])
def test_tool_name_is_unique_across_nested_routers(router, is_included_first):
    first_router = Router()
    second_router = Router()
    router.include(first_router)
    first_router.tool(lookup_order)
    steps = [lambda: router.include(second_router), lambda: second_router.tool(Shop().refund, name="lookup_order")]
    first, second = steps if is_included_first else reversed(steps)
    first()
    with pytest.raises(WiringError, match=r"lookup_order and Shop\.refund"):
        second()
    assert len(router.tool_definitions()) == 1


def test_duplicate_or_cyclic_include_is_rejected(router):
    child = Router()
    grandchild = Router()
    router.include(child)
    child.include(grandchild)
    with pytest.raises(WiringError, match="Include it once"):
        router.include(grandchild)
    with pytest.raises(WiringError, match="cannot include itself"):
        grandchild.include(router)
    Router().include(grandchild)  # another application may share it
