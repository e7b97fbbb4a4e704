"""The tools of a real MCP server, through the SDK's helpers."""

import contextlib
import pathlib
import sys

import pytest
lazy import anthropic
lazy import mcp
lazy from anthropic.lib.tools.mcp import async_mcp_tool, mcp_tool

from session_router import WiringError

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@contextlib.asynccontextmanager
async def open_mcp_session():
    script = pathlib.Path(__file__).with_name("mcp_server.py")
    parameters = mcp.StdioServerParameters(command=sys.executable, args=[str(script)])
    async with mcp.stdio_client(parameters) as streams, mcp.ClientSession(*streams) as session:
        await session.initialize()
        yield session


async def test_mcp_tools_are_validated_and_never_repeated(router, run_calls, approved_inputs):
    async with open_mcp_session() as session:
        charge, logo, jingle = (await session.list_tools()).tools
        router.tool(async_mcp_tool(charge, session), key="order_id")
        router.tool(async_mcp_tool(jingle, session))
        with pytest.raises(WiringError, match=r"'shop\.logo' needs a name .* name="):
            router.tool(async_mcp_tool(logo, session))
        router.tool(mcp_tool(logo, session), name="logo")
        assert router.tool_definitions()[2]["description"] == "logo"
        orders = ["A1", "A1", "fails", "fails", "A2", "exits", "exits"]
        invalid, image, audio, *results = await run_calls(
            ("charge", {"order_id": "A1", "cents": "9000"}),
            ("logo", {}),
            ("get_jingle", {}),
            *(("charge", {"order_id": order_id}) for order_id in orders),
        )
    assert invalid.is_error and "`$.cents`" in invalid.text
    assert not image.is_error
    assert audio.is_error and audio.text.startswith("The tool ran, but")
    assert [input["cents"] for input in approved_inputs if input] == [100] * len(orders)
    expected_texts = ["charge 1: 100", "charge 1: 100", "Error", "unknown", "charge 3: 100", "unknown", "unknown"]
    for expected, result in zip(expected_texts, results, strict=True):
        assert expected in result.text


@pytest.mark.parametrize("run_calls", ["session"], indirect=True)
async def test_context_manager_tool_can_keep_an_mcp_client(router, run_calls):
    @router.tool
    @anthropic.beta_async_tool(input_schema={"type": "object"})
    @contextlib.asynccontextmanager
    async def charge():
        async with open_mcp_session() as session:

            async def call_server():
                return (await session.call_tool("charge", {"order_id": "A1"})).content

            yield call_server

    results = await run_calls(("charge", {}), ("charge", {}))
    assert [result.text for result in results] == ["charge 1: 100", "charge 2: 100"]
