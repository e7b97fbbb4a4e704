"""Deferred annotations, aliases and docstrings of handlers, and business keys that take the context."""

import dataclasses
import hashlib
import json
from typing import TYPE_CHECKING, Annotated

import pydantic
import pytest

from session_router import Allow, Call, Context, WiringError, events

from ..session.support import build_custom_call, get_content_text

if TYPE_CHECKING:
    from decimal import Decimal

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

type Ctx = Context
type OptionalCall = Annotated[Call | None, "documentation"]
type Message = events.AgentMessage


async def test_every_handler_accepts_names_that_only_type_checkers_import(router, call_tool):
    def is_match(item: Decimal, ctx: Ctx) -> Decimal:
        return True

    def compute_key(invoice: Decimal, context: Ctx) -> Decimal:
        return context.origin, invoice

    async def handle_item(item: Decimal, ctx: Ctx) -> Decimal: ...

    for register in router.on("*", when=is_match), router.on_thread, router.on_finish, router.on_error:
        register(handle_item)

    @router.middleware
    async def pass_through(item: Decimal, ctx: Ctx, call_next: Decimal) -> Decimal:
        await call_next()

    @router.approver(gate=True, when=is_match)
    async def approve_call(call: OptionalCall, ctx: Decimal) -> Decimal:
        return Allow()

    @router.tool(key=compute_key, recover=handle_item)
    async def pay(invoice: int, ctx: Ctx, call: OptionalCall) -> Decimal:
        return f"{type(ctx).__name__} {call.name}"

    assert list(router.tool_definitions()[0]["input_schema"]["properties"]) == ["invoice"]
    assert get_content_text(await call_tool("pay", invoice=7)) == "Context pay"


async def test_handler_annotation_is_checked_through_an_alias(router):
    async def observe_message(event: Message, ctx: Ctx): ...

    with pytest.raises(WiringError, match="would get UserMessage"):
        router.on(events.UserMessage)(observe_message)


DOCSTRINGS = {
    "google": "Refund.\n\nArgs:\n    cents: The amount,\n        in cents.\n\n"
    "Never for gift cards.\n\nNote:\n    Slow.",
    "numpy": "Refund.\n\nParameters\n----------\ncents : int\n    The amount,\n    in cents.\n\n"
    "Never for gift cards.\n\nNotes\n-----\nSlow.",
    "sphinx": "Refund.\n\n:param cents: The amount,\n    in cents.\n:type cents: int\n\nNever for gift cards. Slow.",
}


@pytest.mark.parametrize("docstring", DOCSTRINGS.values(), ids=DOCSTRINGS)
async def test_description_keeps_the_text_after_the_parameters(router, docstring):
    async def refund(cents: int): ...

    refund.__doc__ = docstring
    router.tool(refund)
    [definition] = router.tool_definitions()
    assert definition["description"].startswith("Refund.\n\nNever for gift cards.")
    assert definition["description"].endswith("Slow.")
    assert definition["input_schema"]["properties"]["cents"]["description"] == "The amount,\nin cents."


def compute_hash(*parts):
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


async def test_key_of_a_dataclass_has_the_hash_of_the_first_release(router, client, call_tool):
    @dataclasses.dataclass
    class Invoice:
        number: int
        currency: str = "EUR"
        notes: list[str] = dataclasses.field(default_factory=list)

    @router.tool(key="invoice", key_scope="store", key_lifetime=3600)
    async def pay(invoice: Invoice, call: Call):
        return call.idempotency_key

    expected = compute_hash(client.base_url, compute_hash("pay", '[{"notes":[],"number":7}]'))
    assert get_content_text(await call_tool("pay", invoice={"number": 7})) == expected


def register_payment_tool(router, key):
    calls = []

    @router.tool(key=key, key_scope="store", key_lifetime=3600)
    async def pay(invoice: int, call: Call):
        calls.append(call)
        return f"receipt {len(calls)}"

    return calls


@pytest.fixture
def pay_invoice(sim, router, tmp_path):
    async def pay(workspace_id=None, provide=()):
        sim_session = sim.session()
        async with (
            sim.client(workspace_id=workspace_id) as client,
            router.attach(client, sim_session.id, store=tmp_path / "store.db", provide=provide),
        ):
            sim_session.emit(build_custom_call("pay", input={"invoice": 7}))
            await sim.until(lambda: not sim_session.open_calls)
        return get_content_text(sim_session.received[0])

    return pay


async def test_key_function_takes_the_context(router, pay_invoice):
    register_payment_tool(router, lambda invoice, ctx: (ctx.get(str), invoice))
    receipts = [await pay_invoice(provide=[customer]) for customer in ["ana", "bo", "ana"]]
    assert receipts == ["receipt 1", "receipt 2", "receipt 1"]


async def test_store_key_is_separate_for_each_workspace(router, client, pay_invoice):
    calls = register_payment_tool(router, "invoice")
    receipts = [await pay_invoice(workspace_id) for workspace_id in ["wrkspc_a", "wrkspc_b"] * 2]
    assert receipts == ["receipt 1", "receipt 2"] * 2

    # The formula of the first release, whose keys are in users' stores and payment services.
    assert calls[0].idempotency_key == compute_hash(client.base_url, compute_hash("pay", "[7]"))
    assert calls[1].idempotency_key != calls[0].idempotency_key


@pytest.mark.parametrize("workspace_ids", [(None, "wrkspc_a"), ("wrkspc_a", None)], ids=["first", "second"])
async def test_store_key_is_shared_if_one_workspace_is_unknown(router, pay_invoice, workspace_ids):
    register_payment_tool(router, "invoice")
    assert [await pay_invoice(workspace_id) for workspace_id in workspace_ids] == ["receipt 1"] * 2


async def test_key_includes_secret_fields_of_a_model(sim, client, router):
    class Card(pydantic.BaseModel):
        number: pydantic.SecretStr

    @router.tool(key="card")
    async def pay(card: Card):
        return card.number.get_secret_value()

    sim_session = sim.session()
    async with router.attach(client, sim_session.id, store=":memory:"):
        for number in "12":
            sim_session.emit(build_custom_call("pay", input={"card": {"number": number}}))
        await sim.until(lambda: not sim_session.open_calls)
    assert [get_content_text(result) for result in sim_session.received] == ["1", "2"]
