"""The forms that a tool's result or error can take, and its size limit."""

import collections
import dataclasses
import io
from pathlib import Path

import anthropic.tools
import anthropic.types
import pydantic
import pytest

from session_router import Block, LimitError, ToolError

from ..session.support import build_custom_call, get_content_text, record_errors, register_work_tool

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "YQ=="}}
OVERSIZED_LENGTH = 32 * 2**20 + 1


class Receipt(pydantic.BaseModel):
    cents: int


@dataclasses.dataclass
class Export:
    path: Path
    receipts: list[Receipt]


class Markup(str):
    pass


def create_text(text):
    return {"type": "text", "text": text}


SEARCH_RESULT = {"type": "search_result", "source": "https://example.com", "title": "T", "content": [create_text("a")]}
UNCITED = SEARCH_RESULT | {"citations": {"enabled": False}}
CITED = SEARCH_RESULT | {"citations": {"enabled": True}}
RESULTS = {
    "model": (Receipt(cents=1), [create_text('{"cents":1}')]),
    "path": (Path("a/b"), [create_text("a/b")]),
    "str_subclass": (Markup("a"), [create_text("a")]),
    "nested": (Export(Path("a"), [Receipt(cents=1)]), [create_text('{"path":"a","receipts":[{"cents":1}]}')]),
    "subclass_key": ({Markup("a"): collections.deque([Markup("b")])}, [create_text('{"a":["b"]}')]),
    "iterator": (map(abs, [-1]), [create_text("[1]")]),
    "block_dicts": ([create_text(Markup("a")), IMAGE], [create_text("a"), IMAGE]),
    "block_dict": (IMAGE, [IMAGE]),
    "mixed": (("a", IMAGE, Receipt(cents=1)), [create_text("a"), IMAGE, create_text('{"cents":1}')]),
    "sdk_model": ([anthropic.types.TextBlock(type="text", text="a")], [create_text("a")]),
    "file_data": ([IMAGE | {"source": IMAGE["source"] | {"data": io.BytesIO(b"a")}}], [IMAGE]),
    "data_with_type": ([{"type": "image", "source": "a.png"}], [create_text('[{"type":"image","source":"a.png"}]')]),
    "data_with_text": ([create_text("a") | {"id": 1}], [create_text('[{"type":"text","text":"a","id":1}]')]),
    "search_block": (Block(**SEARCH_RESULT | {"content": [Block(type="text", text="a")]}), [UNCITED]),
    "search_dict": ([SEARCH_RESULT], [UNCITED]),
    "search_citations": ([CITED], [CITED]),
}


@pytest.mark.parametrize(("value", "expected"), RESULTS.values(), ids=RESULTS)
async def test_result_reaches_the_model(router, call_tool, value, expected):
    register_work_tool(router, value)
    result = await call_tool("work")
    assert result["content"] == expected
    assert not result.get("is_error")


@pytest.mark.parametrize("origin", ["async_tool", "sync_tool", "middleware"])
@pytest.mark.parametrize(
    ("content", "expected"),
    [("Out of stock", [create_text("Out of stock")]), ([create_text("a"), IMAGE], [create_text("a"), IMAGE])],
    ids=["text", "blocks"],
)
async def test_sdk_tool_error_becomes_an_error_result(router, call_tool, origin, content, expected):
    errors = record_errors(router)

    def raise_sync():
        raise anthropic.tools.ToolError(content)

    async def raise_async():
        raise_sync()

    async def raise_in_middleware(item, ctx, call_next):
        raise_sync()

    router.tool(raise_sync if origin == "sync_tool" else raise_async, name="work")
    if origin == "middleware":
        router.middleware(raise_in_middleware)
    result = await call_tool("work")
    assert (result["content"], result["is_error"], errors) == (expected, True, [])


async def test_recover_hook_can_raise_the_sdk_tool_error(sim, client, router):
    async def recover_payment(call, ctx):
        raise anthropic.tools.ToolError("Not charged")

    @router.tool(key="invoice", recover=recover_payment)
    async def pay(invoice: int):
        raise ConnectionError

    sim_session = sim.session()
    async with router.attach(client, sim_session.id, store=":memory:"):
        for _ in range(2):
            sim_session.emit(build_custom_call("pay", input={"invoice": 7}))
            await sim.until(lambda: not sim_session.open_calls)
    assert get_content_text(sim_session.received[1]) == "Not charged"


async def test_manual_answer_takes_the_sdk_tool_error_and_enforces_the_limit(sim, client, router):
    sim_session = sim.session()
    call = sim_session.emit(build_custom_call("work"))
    async with router.attach(client, sim_session.id, store=":memory:") as session:
        with pytest.raises(LimitError, match="32 MiB"):
            await session.answer(call["id"], "a" * OVERSIZED_LENGTH)
        await session.answer(call["id"], anthropic.tools.ToolError([IMAGE]))
    [result] = sim_session.received
    assert (result["content"], result["is_error"]) == ([IMAGE], True)


@pytest.mark.parametrize("wrap", [str, Block.document], ids=["text", "document"])
async def test_oversized_result_is_replaced_with_an_error(router, call_tool, wrap):
    errors = record_errors(router)
    register_work_tool(router, wrap("a" * OVERSIZED_LENGTH))
    result = await call_tool("work")
    assert result["is_error"]
    assert get_content_text(result).startswith("The tool ran")
    assert "32 MiB" in get_content_text(result)
    assert [type(error) for error in errors] == [LimitError]


async def test_oversized_error_text_is_replaced(router, call_tool):
    @router.tool
    async def work():
        raise ToolError("a" * OVERSIZED_LENGTH)

    assert "32 MiB" in get_content_text(await call_tool("work"))[:200]
