"""Pydantic models of many kinds as parameters and results."""

import contextlib
import datetime
import decimal
import enum
import json
import random
import uuid
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from session_handlers import Policy, PolicyError, Rule
from session_router import Router
from session_router._handler_api.tools.inputs.pydantic_types import PydanticValidator
from session_router._handler_api.tools.inputs.schema_types import SchemaChecker
from session_router._handler_api.tools.inputs.schemas import find_mismatch
from session_router.testing import Says

pytestmark = pytest.mark.anyio


class Priority(enum.StrEnum):
    LOW = "low"
    HIGH = "high"


class Card(BaseModel):
    kind: Literal["card"]
    number: pydantic.SecretStr


class Transfer(BaseModel):
    kind: Literal["transfer"]
    iban: Annotated[str, Field(min_length=4)]


class Page[T](BaseModel):
    items: Annotated[list[T], Field(max_length=2)]
    next: Page[T] | None = None


class Order(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, frozen=True)

    order_id: uuid.UUID
    due: datetime.date | None = None
    price: Annotated[decimal.Decimal, Field(gt=0, decimal_places=2)]
    weight: Annotated[float, Field(gt=0, le=1.5)] = 1
    is_gift: bool = False
    priority: Priority = Priority.LOW
    payment: Annotated[Card | Transfer, Field(discriminator="kind")]
    counts: Page[pydantic.PositiveInt]
    point: tuple[int, str] = (0, "")
    labels: dict[str, Any] = {}
    url: pydantic.HttpUrl | None = None


class Receipt(BaseModel):
    total: decimal.Decimal
    payment: Card | Transfer

    @pydantic.computed_field
    def is_large(self) -> bool:
        return self.total > 100


ORDER = {
    "orderId": "12345678-1234-1234-1234-123456789012",
    "due": "2026-01-02",
    "price": "19.99",
    "weight": 1.5,
    "isGift": True,
    "priority": "high",
    "payment": {"kind": "card", "number": "4242"},
    "counts": {"items": [1, 2], "next": {"items": [3], "next": None}},
    "point": [1, "a"],
    "labels": {"a": [1]},
    "url": "https://example.com/",
}


async def test_models_are_validated_as_json_before_approval(router, run_calls, approved_inputs):
    @router.tool
    async def submit_order(order: Order, cents: Annotated[int, Field(le=5000)]) -> Receipt:
        return Receipt(total=order.price + cents, payment=order.payment)

    changes = [{"isGift": "true"}, {"due": "86400"}, {"price": "1.001"}, {"weight": "1"}, {"order_id": "x"}]
    changes += [{"counts": {"items": [1], "next": {"items": ["3"]}}}, {"payment": {"kind": "transfer", "iban": "x"}}]
    inputs = [{"order": ORDER, "cents": cents} for cents in (1, "1", 9000)]
    inputs += [{"order": ORDER | change, "cents": 1} for change in changes]
    valid, *invalid = await run_calls(*(("submit_order", input) for input in inputs))
    payment = {"kind": "card", "number": "**********"}
    assert json.loads(valid.text) == {"total": "20.99", "payment": payment, "is_large": False}
    assert all(result.is_error and "Invalid input" in result.text for result in invalid)
    assert approved_inputs == inputs[:1]


@pytest.mark.parametrize(
    ("condition", "expected_error"),
    [
        ({"payment": {"iban": "DE*"}, "counts": {"next": {"next": None}}, "labels": {"any": 1}}, None),
        ({"order_id": "A1"}, "has no field 'order_id'"),
        ({"payment": {"ibam": "DE*"}}, "has no field 'ibam'"),
        ({"counts": {"next": {"item": 1}}}, "has no field 'item'"),
        ({"priority": "urgent"}, "is one of"),
        ({"due": {"le": 5}}, "has the type string"),
    ],
)
@pytest.mark.parametrize(("anyio_backend", "run_calls"), [("asyncio", "session")], indirect=["run_calls"])
async def test_policy_conditions_are_checked_inside_models(router, run_calls, condition, expected_error):
    @router.tool
    async def submit_order(order: Order) -> None:
        pass

    router.include(Policy(deny=[Rule("submit_order", input={"order": condition})], otherwise="allow"))
    with pytest.raises(PolicyError, match=expected_error) if expected_error else contextlib.nullcontext():
        assert await run_calls(("submit_order", {"order": ORDER})) == [("(no output)", False)]


async def test_conversation_publishes_the_same_output_schema_as_a_session(sim, client):
    router = Router(output_type=Transfer)
    [definition] = router.tool_definitions()
    sim.messages.reply(Says(Says.call(definition["name"], {"kind": "transfer", "iban": "DE89"})), "Done")
    await router.conversation(client, model="claude-sonnet-5", max_tokens=100).send("Go")
    assert sim.requests[0].body["tools"][0]["input_schema"] == definition["input_schema"]


def mutate_value(value, generator):
    if generator.random() < 0.03:
        return generator.choice([None, True, 0, -1, 2, 1.0, 10**30, "", "1", "low", "\ud800", [], [1, 2, 3], {}])
    if isinstance(value, list):
        return [mutate_value(item, generator) for item in value]
    if isinstance(value, dict):
        items = {name: mutate_value(item, generator) for name, item in value.items() if generator.random() > 0.02}
        return items | ({"other": 1} if generator.random() < 0.02 else {})
    return value


def test_translated_schema_agrees_with_the_schema():
    definitions = {}
    schema = PydanticValidator(Order, definitions).schema
    checker = SchemaChecker(schema, definitions)
    generator = random.Random(0)
    values = [mutate_value(ORDER, generator) for _ in range(1000)]
    mismatches = [find_mismatch(value, schema, definitions) for value in values]
    assert list(map(checker.find_mismatch, values)) == mismatches
    assert 100 < mismatches.count(None) < 900
