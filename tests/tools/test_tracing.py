"""The GenAI spans of a plain attach and a conversation."""

import subprocess
import sys

import anyio
import pytest
from opentelemetry import trace

from session_router import ToolError

from ..service.test_telemetry import telemetry_readers  # noqa: F401

pytestmark = pytest.mark.anyio


@pytest.fixture
def find_spans(telemetry_readers):  # noqa: F811
    get_spans, _ = telemetry_readers

    def find_in_start_order(prefix):
        # A tool that timed out can end after the next one.
        return sorted((span for span in get_spans() if span.name.startswith(prefix)), key=lambda span: span.start_time)

    return find_in_start_order


async def test_tool_spans_have_attributes_and_error_types_but_no_content(router, run_calls, find_spans):
    @router.tool(timeout=5)
    async def work(mode: str):
        match mode:
            case "private refusal":
                raise ToolError(mode)
            case "private failure":
                raise KeyError(mode)
            case "private delay":
                await anyio.sleep(10)
            case "private object":
                return object()
        return mode

    modes = ["result", "refusal", "failure", "delay", "object"]
    with trace.get_tracer("shop").start_as_current_span("request") as caller:
        await run_calls(*(("work", {"mode": f"private {mode}"}) for mode in modes))
    spans = find_spans("execute_tool work")
    error_types = [span.attributes.get("error.type") for span in spans]
    assert error_types == [None, "ToolError", "KeyError", "timeout", "invalid_result"]
    assert [span.status.is_ok for span in spans] == [True] + [False] * 4
    assert all(span.parent == caller.context for span in spans)
    attributes = spans[0].attributes
    assert (attributes["gen_ai.operation.name"], attributes["gen_ai.tool.name"]) == ("execute_tool", "work")
    assert attributes["gen_ai.conversation.id"].startswith(("sesn_", "conv_")) and attributes["gen_ai.tool.call.id"]
    assert not any("private" in span.to_json() for span in find_spans(""))


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_span_of_a_sync_tool_is_current_in_its_thread(router, run_calls, find_spans):
    @router.tool
    def work():
        trace.get_tracer("shop").start_span("query").end()

    await run_calls(("work", {}))
    assert find_spans("query")[0].parent == find_spans("execute_tool")[0].context


async def test_each_run_of_one_attach_is_the_parent_of_its_calls(sim, client, router, find_spans):
    @router.tool
    async def work():
        pass

    async def run_agent(agent):
        await agent.call("work", {})

    callers = []
    async with router.attach(client, sim.session(run_agent).id) as session:
        for send_message in session.run, session.send:
            with trace.get_tracer("shop").start_as_current_span("request") as caller:
                await send_message("Go")
            await session.wait()
            callers.append(caller.context)
    assert [span.parent for span in find_spans("execute_tool")] == callers


async def test_conversation_records_a_chat_span(sim, client, router, find_spans):
    sim.messages.reply("Hello")
    reply = await router.conversation(client, model="claude-sonnet-5", max_tokens=100).send("Hi")
    [span] = find_spans("chat claude-sonnet-5")
    assert span.attributes["gen_ai.response.id"] == reply.id
    assert span.attributes["gen_ai.usage.output_tokens"] == reply.usage.output_tokens


PLAIN_TOOL_SCRIPT = """
import sys
import anyio
from session_router import Router
from session_router.testing import Simulator

router = Router()
router.tool(lambda: "worked", name="work")

async def run_agent(agent):
    await agent.call("work", {})

async def main():
    async with Simulator() as sim, sim.client() as client:
        async with router.attach(client, sim.session(run_agent).id, store=":memory:") as session:
            await session.run("Go")

anyio.run(main)
assert not sys.modules.keys() & {"anthropic", "jsonschema", "mcp", "opentelemetry", "pydantic"}
"""


@pytest.mark.slow
def test_unused_libraries_are_not_imported():
    subprocess.run([sys.executable, "-c", PLAIN_TOOL_SCRIPT], check=True)
