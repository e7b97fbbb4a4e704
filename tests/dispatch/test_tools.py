"""Tool definitions, input conversion, results and execution order."""

from __future__ import annotations  # Tools must also work with string annotations.

import contextvars
import dataclasses
import datetime
import enum
import functools
import threading
from typing import Annotated, Literal, NotRequired, TypedDict

import anyio
import attrs
import msgspec
import pytest

from session_router import Block, Call, Context, Store, ToolError
from session_router._store.store import get_backend
from session_router.testing import Quirks

from ..session.support import (
    allow_all_calls,
    build_custom_call,
    cross_post,
    get_content_text,
    real_clock,
    record_errors,
    register_work_tool,
)

pytestmark = pytest.mark.anyio


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


@dataclasses.dataclass
class Item:
    sku: str
    count: int = 1


@attrs.frozen
class Address:
    city: str


class Extras(TypedDict):
    gift: bool
    note: NotRequired[str]


async def create_order(
    items: list[Item],
    to: Address,
    ctx: Context,
    *,
    speed: Speed = Speed.SLOW,
    currency: Literal["EUR", "USD"] = "EUR",
    tip: Annotated[int, msgspec.Meta(ge=0, description="In cents.")] = 0,
    by: datetime.date | None = None,
    extras: Extras | None = None,
    tags: list[str] = [],  # noqa: B006
) -> str:
    """Create an order.

    It ships the same day.

    Args:
        items: What to buy.
        ctx: Not for the model.
    """
    tags.append("seen")
    return repr((items, to, speed, by, tags))


class Shop:
    async def find(self, tenant: str, query: str, limit: int = 5) -> str:
        """Search the catalogue."""
        return f"{tenant} {query} {limit}"

    async def __call__(self, query: str) -> str:
        """Ask the shop."""
        return query


def test_definition_is_derived_from_the_signature_and_docstring(router):
    router.tool(create_order)
    [definition] = router.tool_definitions()
    schema = definition.pop("input_schema")
    assert definition == {
        "type": "custom",
        "name": "create_order",
        "description": "Create an order.\n\nIt ships the same day.",
    }
    assert (schema["type"], schema["required"], schema["additionalProperties"]) == ("object", ["items", "to"], False)
    properties = schema["properties"]
    assert list(properties) == ["items", "to", "speed", "currency", "tip", "by", "extras", "tags"]
    assert properties["items"] == {"type": "array", "items": {"$ref": "#/$defs/Item"}, "description": "What to buy."}
    assert properties["tip"] == {"type": "integer", "minimum": 0, "default": 0, "description": "In cents."}
    assert properties["currency"]["enum"] == ["EUR", "USD"]
    assert schema["$defs"].keys() == {"Item", "Address", "Speed", "Extras"}


def test_definitions_match_the_sdk_parameter_type(router):
    import pydantic
    from anthropic.types.beta import BetaManagedAgentsCustomToolParams

    router.tool(create_order, permission="ask")
    router.tool(Shop().find, permission="auto", name="search", description="Finds things.")
    register_work_tool(router, permission="allow")
    definitions = router.tool_definitions()
    adapter = pydantic.TypeAdapter(BetaManagedAgentsCustomToolParams)
    for definition in definitions:
        assert adapter.validate_python(definition).keys() == definition.keys()
    assert [(tool["name"], tool["permission_policy"]["type"]) for tool in definitions] == [
        ("create_order", "always_ask"),
        ("search", "auto"),
        ("work", "always_allow"),
    ]
    assert [tool["description"] for tool in definitions[1:]] == ["Finds things.", "work"]


async def test_input_is_converted_to_annotated_types_with_fresh_defaults(router, call_tool):
    router.tool(create_order)
    for _ in range(2):
        result = await call_tool(
            "create_order", items=[{"sku": "a"}], to={"city": "Oslo"}, speed="fast", by="2030-01-02"
        )
        assert get_content_text(result) == repr(
            ([Item("a")], Address("Oslo"), Speed.FAST, datetime.date(2030, 1, 2), ["seen"])
        )


@pytest.mark.parametrize(
    ("input", "expected_error"),
    [
        ({}, "missing required field `items`"),
        ({"items": [{"sku": 1}]}, "$.items[0].sku"),
        ({"items": [], "tip": -1}, "$.tip"),
        ({"items": [], "ctx": {}}, "unknown field `ctx`"),
    ],
)
async def test_invalid_input_returns_the_validation_error_to_the_model(router, call_tool, input, expected_error):
    router.tool(create_order)
    result = await call_tool("create_order", to={"city": "Oslo"}, **input)
    assert result["is_error"]
    assert expected_error in get_content_text(result)


@pytest.mark.parametrize(
    "bind_tenant", [lambda find: functools.partial(find, "acme"), lambda find: functools.partial(find, tenant="acme")]
)
async def test_arguments_bound_by_partial_cannot_be_set_by_the_model(router, call_tool, bind_tenant):
    router.tool(bind_tenant(Shop().find))
    [definition] = router.tool_definitions()
    assert (definition["name"], definition["description"]) == ("find", "Search the catalogue.")
    assert list(definition["input_schema"]["properties"]) == ["query", "limit"]
    assert get_content_text(await call_tool("find", query="tea")) == "acme tea 5"
    assert (await call_tool("find", query="tea", tenant="other"))["is_error"]


async def test_methods_callable_objects_and_decorated_functions_are_tools(router, call_tool):
    find = Shop().find

    @functools.wraps(find)
    async def find_uppercase(*args, **kwargs):
        return (await find(*args, **kwargs)).upper()

    router.tool(find)
    router.tool(find_uppercase, name="find_uppercase")
    router.tool(Shop(), name="ask")
    assert [tool["description"] for tool in router.tool_definitions()] == [find.__doc__, find.__doc__, "Ask the shop."]
    assert get_content_text(await call_tool("find", tenant="a", query="b")) == "a b 5"
    assert get_content_text(await call_tool("find_uppercase", tenant="a", query="b")) == "A B 5"
    assert get_content_text(await call_tool("ask", query="b")) == "b"


async def test_call_and_context_are_injected_by_annotation(router, call_tool):
    @router.tool
    async def describe_call(call: str, current_call: Call, context: Annotated[Context | None, "metadata"] = None):
        return f"{call} {current_call.id} {context.thread.is_primary}"

    assert list(router.tool_definitions()[0]["input_schema"]["properties"]) == ["call"]
    result = await call_tool("describe_call", call="me")
    assert get_content_text(result) == f"me {result['custom_tool_use_id']} True"


IMAGE = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}


@pytest.mark.parametrize(
    ("value", "content"),
    [
        ("text", ["text"]),
        ("bad \udcff name", ["bad ? name"]),
        (0, ["0"]),
        (False, ["false"]),
        ([], ["[]"]),
        ({"day": datetime.date(2030, 1, 2)}, ['{"day":"2030-01-02"}']),
        ([Item("é")], ['[{"sku":"é","count":1}]']),
        (Block(**IMAGE), [IMAGE]),
        (["Look:", " ", Block(**IMAGE)], ["Look:", IMAGE]),
    ],
    ids=ascii,
)
async def test_return_value_is_converted_to_content_blocks(router, call_tool, value, content):
    register_work_tool(router, value)
    result = await call_tool("work")
    assert [block.get("text", block) for block in result["content"]] == content
    assert not result.get("is_error")


async def test_unserializable_result_reports_that_the_tool_ran(router, call_tool):
    register_work_tool(router, object())
    result = await call_tool("work")
    assert result["is_error"]
    assert get_content_text(result).startswith("The tool ran")


@pytest.mark.parametrize(
    ("error", "text", "error_count"),
    [(ToolError("No such order"), "No such order", 0), (KeyError("password"), "The tool failed with KeyError.", 1)],
)
async def test_only_tool_error_messages_reach_the_model(router, call_tool, error, text, error_count):
    errors = record_errors(router)

    @router.tool
    async def work():
        raise error

    result = await call_tool("work")
    assert (get_content_text(result), result["is_error"], errors) == (text, True, [error] * error_count)


@pytest.mark.parametrize(
    ("options", "seconds", "text"),
    [
        ({}, 299, "worked"),
        ({}, 301, "The tool timed out after 300 seconds. Its outcome is unknown"),
        ({"timeout": 5, "idempotent": True}, 6, "The tool timed out after 5 seconds."),
    ],
)
async def test_timeout_reports_an_unknown_outcome_unless_the_tool_is_idempotent(
    router, call_tool, options, seconds, text
):
    register_work_tool(router, seconds=seconds, **options)
    result = await call_tool("work")
    assert get_content_text(result).partition(":")[0] == text
    assert result.get("is_error", False) == (text != "worked")


async def test_slow_store_delays_a_result_by_at_most_two_seconds(sim, client, router):
    store = Store(":memory:")
    resolve_claim = get_backend(store).resolve_claim

    async def resolve_claim_slowly(claim, value):
        await anyio.sleep(100)
        return await resolve_claim(claim, value)

    get_backend(store).resolve_claim = resolve_claim_slowly

    register_work_tool(router, timeout=300)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id, store=store):
        sim_session.emit(build_custom_call())
        (result,) = await sim.until(lambda: sim_session.received, timeout=1000)
        assert sim.now == pytest.approx(2, abs=0.1)
    assert get_content_text(result) == "worked"


@real_clock
async def test_sync_tool_runs_in_a_worker_thread_with_the_caller_context(router, call_tool):
    tenant = contextvars.ContextVar("tenant")
    loop_thread_id = threading.get_ident()
    tenant.set("acme")

    @router.tool
    def describe_thread(number: int, call: Call):
        return [number, call.name, tenant.get(), threading.get_ident() != loop_thread_id]

    assert get_content_text(await call_tool("describe_thread", number=1)) == '[1,"describe_thread","acme",true]'


@real_clock
async def test_sync_tool_timeout_is_answered_while_the_tool_still_runs(sim, client, router):
    release = threading.Event()
    sim_session = sim.session()

    @router.tool(timeout=0.01)
    def block_thread():
        release.wait()

    async with router.attach(client, sim_session.id, store=":memory:"):
        try:
            sim_session.emit(build_custom_call("block_thread"))
            await sim.until(lambda: not sim_session.open_calls)
        finally:
            release.set()
    assert ["timed out" in get_content_text(result) for result in sim_session.received] == [True]


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [("one thread", "+3 -3 +2 -2 +1 -1"), ("async_tools", "-1 -2 -3"), ("three threads", "-1 -2 -3")],
)
async def test_tools_of_one_thread_run_sequentially_unless_async_tools_is_set(sim, client, router, scenario, expected):
    steps = []
    sim_session = sim.session(async_tools=scenario == "async_tools")

    @router.tool
    async def sleep_for(seconds: int):
        steps.append(f"+{seconds}")
        await anyio.sleep(seconds)
        steps.append(f"-{seconds}")

    async with router.attach(client, sim_session.id):
        for seconds in 3, 2, 1:
            call = build_custom_call("sleep_for", input={"seconds": seconds})
            if scenario == "three threads":
                cross_post(sim_session, sim_session.add_thread("helper"), call)
            else:
                sim_session.emit(call)
        await sim.until(lambda: not sim_session.open_calls)
    assert " ".join(steps).endswith(expected)


async def test_calls_allowed_together_run_in_event_order(sim, client, router):
    allow_all_calls(router)
    started_call_ids = register_work_tool(router, seconds=1)
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        call_ids = [sim_session.emit(build_custom_call(permission="ask"))["id"] for _ in range(8)]
        await sim.until(lambda: not sim_session.open_calls)
    assert started_call_ids == call_ids


async def test_tool_starts_only_after_its_confirmation_is_accepted(sim, client, router):
    sim.quirks = Quirks(request_time=1)
    allow_all_calls(router)
    sim_session = sim.session()

    @router.tool
    async def work():
        return [event["type"] for event in sim_session.received]

    async with router.attach(client, sim_session.id):
        sim.faults.fail("POST */events", 500, times=2)
        sim_session.emit(build_custom_call(permission="ask"))
        await sim.until(lambda: not sim_session.open_calls)
    assert get_content_text(sim_session.received[-1]) == '["user.tool_confirmation"]'
