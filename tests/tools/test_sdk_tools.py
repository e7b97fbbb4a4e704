"""The official SDK's tool objects."""

import contextlib
import datetime
import ipaddress
import subprocess
import sys
from typing import Annotated

import anthropic
import anyio
import pydantic
import pytest
from anthropic.lib.tools.agent_toolset import AgentToolContext, beta_bash_tool
from anthropic.tools import BetaAsyncAbstractBrowserToolset20260801, ToolError
from anthropic.tools.memory import BetaLocalFilesystemMemoryTool

from session_router import Allow, Escalate, Service, WiringError
from session_router._handler_api.tools.inputs.keywords import KEYWORD_CHECKS

pytestmark = pytest.mark.anyio
real_time = pytest.mark.parametrize("anyio_backend", ["asyncio"])


class Order(pydantic.BaseModel):
    id: str
    due: datetime.datetime
    host: ipaddress.IPv4Address = ipaddress.IPv4Address("127.0.0.1")

    @pydantic.field_validator("id")
    @classmethod
    def normalize_id(cls, value):
        if not value.isalnum():
            raise ValueError("id must be alphanumeric")
        return value.upper()


async def test_function_tool_is_validated_before_approval(router, run_calls, approved_inputs):
    runs = []

    @router.tool(key="order")
    @anthropic.beta_async_tool
    async def refund(order: Order, cents: Annotated[int, pydantic.Field(le=5000)] = 100):
        """Refund an order."""
        runs.append((order.id, order.due.year, cents))
        return [{"type": "text", "text": "refunded"}]

    order = {"id": "a1", "due": "2026-01-02T03:04:05"}
    invalid = [
        {"cents": "90"},
        {"cents": 9000},
        {"order": order | {"id": "a 1"}},
        {"order": order | {"x": 1}},
        {"x": 1},
    ]
    changes = [{}, {"order": order | {"id": "A1"}}, *invalid]
    results = await run_calls(*(("refund", {"order": order} | change) for change in changes))
    assert [result.is_error for result in results] == [False] * 2 + [True] * 5
    assert results[0].text == "refunded"
    assert runs == [("A1", 2026, 100)]
    assert approved_inputs == [{"order": order | {"id": "A1", "host": "127.0.0.1"}, "cents": 100}] * 2
    assert router.tool_definitions() == [{"type": "custom", **refund.to_dict()}]


async def test_tool_runs_on_the_input_that_a_person_changed(router, run_calls):
    @router.tool(permission="ask")
    @anthropic.beta_async_tool
    async def refund(cents: int):
        return f"refunded {cents}"

    @router.approver
    async def escalate_call(call, ctx):
        return Escalate("A refund")

    @router.escalation
    async def reduce_refund(call, escalate, ctx):
        return Allow(by="ana", updated_input={"cents": 2000})

    [result] = await run_calls(("refund", {"cents": 9000}))
    assert "refunded 2000" in result.text


async def test_parameter_can_have_a_type_that_only_pydantic_knows(router, run_calls):
    @router.tool
    @anthropic.beta_async_tool
    async def find_host(host: ipaddress.IPv4Address, unannotated=None):
        return str(host.is_loopback)

    valid, invalid = await run_calls(("find_host", {"host": "127.0.0.1"}), ("find_host", {"host": 1}))
    assert valid.text == "True" and invalid.text.startswith("Invalid input")


async def test_tool_error_of_a_function_tool_releases_its_key(router, run_calls):
    failures = [ToolError("Try again.")]

    @router.tool(key="order_id")
    @anthropic.beta_async_tool
    async def refund(order_id: str):
        if failures:
            raise failures.pop()
        return "refunded"

    assert await run_calls(*[("refund", {"order_id": "A1"})] * 2) == [("Try again.", True), ("refunded", False)]


async def test_async_context_manager_is_held_for_the_attach_or_turn(router, run_calls):
    steps = []

    @router.tool
    @anthropic.beta_async_tool(input_schema={"type": "object", "properties": {"value": {"type": "integer"}}})
    @contextlib.asynccontextmanager
    async def double():
        steps.append("enter")
        if len(steps) == 1:
            raise ConnectionError
        sender, receiver = anyio.create_memory_object_stream(1)

        async def call_worker(value: int):
            tasks.start_soon(sender.send, value * 2)
            return str(await receiver.receive())

        async with sender, receiver, anyio.create_task_group() as tasks:
            yield call_worker
        await anyio.sleep(1)
        steps.append("exit")

    results = await run_calls(*(("double", {"value": value}) for value in (1, 2, 3)))
    assert [result.text for result in results] == ["The tool failed with ConnectionError.", "4", "6"]
    assert await run_calls(("double", {"value": 4})) == [("8", False)]
    assert steps == ["enter", "enter", "exit", "enter", "exit"]


@real_time
async def test_sync_context_manager_and_memory_tools(router, run_calls, tmp_path):
    @router.tool(name="greet")
    @anthropic.beta_tool
    @contextlib.contextmanager
    def open_greeter():
        def format_greeting(name: str):
            return f"Hello {name}"

        yield format_greeting

    router.tool(BetaLocalFilesystemMemoryTool(base_path=str(tmp_path)))
    create = {"command": "create", "path": "/memories/a.txt"}
    results = await run_calls(("greet", {"name": "Ada"}), ("memory", create), ("memory", create | {"file_text": "x"}))
    assert results[0].text == "Hello Ada"
    assert [result.is_error for result in results] == [False, True, False]
    assert (tmp_path / "memories/a.txt").read_text() == "x"


@real_time
@pytest.mark.slow
async def test_failed_command_of_the_bash_tool_is_not_repeated(router, run_calls, tmp_path):
    router.tool(beta_bash_tool(AgentToolContext(workdir=tmp_path)), name="shell", key="command")
    first, second = await run_calls(*[("shell", {"command": "echo run >> log; false"})] * 2)
    assert first.is_error and "unknown" in second.text
    assert (tmp_path / "log").read_text() == "run\n"


async def test_messages_api_fields_are_sent_only_in_conversations(sim, client, router, tmp_path):
    @router.tool
    @anthropic.beta_async_tool(strict=True, input_examples=[{"id": "A1"}])
    async def find(id: str):
        """Find an order."""

    router.tool(BetaLocalFilesystemMemoryTool(base_path=str(tmp_path)))
    sim.messages.reply("Done")
    await router.conversation(client, model="claude-sonnet-5", max_tokens=100).send("Go")
    assert sim.requests[0].body["tools"] == [find.to_dict(), {"type": "memory_20250818", "name": "memory"}]
    definition = router.tool_definitions()[0]
    assert definition.keys() == {"type", "name", "description", "input_schema"}
    assert definition["input_schema"]["examples"] == [{"id": "A1"}]
    router.tool(anthropic.beta_async_tool(find.func, name="batch", allowed_callers=["code_execution_20260120"]))
    with pytest.raises(WiringError, match="allowed_callers"):
        router.tool_definitions()


@real_time
@pytest.mark.slow
async def test_service_exits_a_context_manager_when_the_session_is_removed(sim, client, router, tmp_path):
    exited = anyio.Event()

    @router.tool
    @anthropic.beta_async_tool(input_schema={"type": "object"})
    @contextlib.asynccontextmanager
    async def work():
        async def get_status():
            return "worked"

        yield get_status
        exited.set()

    async def run_agent(agent):
        await agent.say((await agent.call("work", {})).text)

    session_id = sim.session(run_agent).id
    async with Service(router, client, store=tmp_path / "store.db", name="shop") as service:
        await service.add(session_id)
        assert (await service.run(session_id, "Go", timeout=30)).text == "worked"
        await service.remove(session_id)
        with anyio.fail_after(10):
            await exited.wait()


@pytest.mark.slow
def test_sync_context_manager_is_exited_once_at_process_exit():
    program = """
import contextlib, anthropic, session_router

@anthropic.beta_tool
@contextlib.contextmanager
def open_ledger():
    def get_balance():
        return "0"
    yield get_balance
    print("exited")

session_router.Router().tool(open_ledger)
session_router.Router().tool(open_ledger)
print("registered")
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (process.stdout, process.stderr) == ("registered\nexited\n", "")


def test_toolset_is_rejected(router):
    class Browser(BetaAsyncAbstractBrowserToolset20260801):
        _browser_state = None

    with pytest.raises(WiringError, match="Browser is a toolset"):
        router.tool(Browser.__new__(Browser))


@pytest.mark.parametrize("run_calls", ["session"], indirect=True)
async def test_input_is_validated_once_and_defaults_only_at_registration(router, run_calls, monkeypatch):
    checked_values = []

    def record_pattern_check(validator, pattern, value, schema):
        checked_values.append(value)

    monkeypatch.setitem(KEYWORD_CHECKS, "pattern", record_pattern_check)

    @router.tool
    @anthropic.beta_async_tool(input_schema={"properties": {"sku": {"pattern": "^A", "default": "A0"}}})
    async def get_stock(**input):
        return input["sku"]

    checked_values.clear()
    assert await run_calls(("get_stock", {"sku": "A1"})) == [("A1", False)]
    assert checked_values == ["A1"]
