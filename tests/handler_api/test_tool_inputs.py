"""Every part of a tool's signature is enforced, or rejected at registration."""

import dataclasses
import datetime
import enum
import time
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import annotated_types
import attrs
import msgspec
import pydantic
import pytest
from pydantic import Field

from session_router import WiringError

from ..session.support import allow_all_calls, get_content_text

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

type Seats = Annotated[int, Field(ge=1)]
type Pair[T] = tuple[T, T]
type Tree = int | list[Tree]


class Speed(enum.Enum):
    SLOW = "slow"


class Tags(TypedDict, extra_items=int):
    name: str


class Label(TypedDict):
    name: str


class Point(NamedTuple):
    x: Seats
    y: int = 0


@dataclasses.dataclass
class Options:
    force: bool = True
    seats: Seats = 1


@dataclasses.dataclass
class Box[T]:
    item: T


@attrs.frozen
class Retry:
    count: int = attrs.field(default=3, validator=attrs.validators.le(5))


class Region(msgspec.Struct, rename="camel"):
    zone_name: str = "eu"


class Order(pydantic.BaseModel):
    sku: str
    cents: int = Field(default=100, le=5000)
    is_gift: bool = Field(default=False, alias="isGift")
    due: datetime.date | None = None
    speed: Speed = Speed.SLOW

    @pydantic.field_validator("sku")
    @classmethod
    def normalize_sku(cls, sku):
        if not sku.isalnum():
            raise ValueError("sku must be alphanumeric")
        return sku.lower()


class Shipment(pydantic.BaseModel):
    options: Options
    due: datetime.date
    count: int = 1

    @pydantic.model_validator(mode="before")
    @classmethod
    def pass_through(cls, data):
        return data


def register_tool(router, hint):
    received = []

    @router.tool
    async def work(value: hint):
        received.append(value)

    return received


DUE_DATE = datetime.date(2030, 1, 2)
# By name: the type hint, a valid input, the argument that it becomes, and invalid inputs.
INPUT_CASES = {
    "field": (Annotated[int, Field(ge=1)], 1, 1, [0, "1", True]),
    "field_pattern": (Annotated[str, Field(pattern="^a+$")], "aa", "aa", ["b"]),
    "max_length": (Annotated[str, annotated_types.MaxLen(2)], "ab", "ab", ["abc"]),
    "interval": (Annotated[float, annotated_types.Interval(gt=0, le=1)], 1, 1.0, [0, 1.5]),
    "predicate": (annotated_types.LowerCase[str], "a", "a", ["A"]),
    "decimal": (Annotated[Decimal, Field(le=5, decimal_places=2)], "1.25", Decimal("1.25"), ["6", "1.255"]),
    "optional": (Annotated[int | None, Field(ge=1)], None, None, [0]),
    "constrained": (pydantic.conlist(pydantic.PositiveInt, max_length=1), [1], [1], [[0], [1, 1], ["1"]]),
    "validator": (Annotated[str, pydantic.AfterValidator(str.lower)], "A", "a", [1]),
    "url": (pydantic.HttpUrl, "https://example.com", pydantic.HttpUrl("https://example.com"), ["x"]),
    "nested_alias": (dict[str, list[Seats]], {"a": [1]}, {"a": [1]}, [{"a": [0]}]),
    "generic_alias": (Pair[Seats], [1, 2], (1, 2), [[1, 0]]),
    "recursive_alias": (Tree, [1, [2]], [1, [2]], [[["a"]]]),
    "generic_class": (Box[Seats], {"item": 1}, Box(1), [{"item": 0}]),
    "extra_items": (Tags, {"name": "a", "n": 1}, {"name": "a", "n": 1}, [{"name": "a", "n": "b"}]),
    "typed_dict": (Label, {"name": "a"}, {"name": "a"}, [{"name": "a", "n": 1}]),
    "named_tuple": (Point, [1], Point(1), [[0], [1, 2, 3]]),
    "dataclass": (list[Options] | None, [{}], [Options()], [[{"Force": False}], [{"seats": 0}]]),
    "attrs": (Retry, {"count": 2.0}, Retry(2), [{"Count": 1}, {"count": 6}]),
    "struct": (Region, {"zoneName": "us"}, Region("us"), [{"zone_name": "us"}]),
    "record_union": (Options | Retry, {"count": 1}, Retry(1), [{"other": 1}]),
    "integral_float": (int, 2.0, 2, [2.5, "2"]),
    "integral_literal": (Literal[1, 2], 2.0, 2, [3.0]),
    "path": (Path, "a/b", Path("a/b"), [1]),
    "model": (
        Order,
        {"sku": "A1", "cents": 2.0, "due": "2030-01-02", "speed": "slow"},
        Order(sku="a1", cents=2, due=DUE_DATE),
        [{"sku": "a"} | fields for fields in [{"cents": "900"}, {"cents": 9000}, {"isGift": "true"}, {"Cents": 1}]],
    ),
    "model_validator": (
        Shipment,
        {"options": {}, "due": "2030-01-02"},
        Shipment(options=Options(), due=DUE_DATE),
        [{"options": {"Force": False}, "due": "2030-01-02"}, {"options": {}, "due": "2030-01-02", "count": "2"}],
    ),
}


@pytest.mark.parametrize(("hint", "valid", "expected", "invalid_inputs"), INPUT_CASES.values(), ids=INPUT_CASES)
async def test_input_is_validated_as_json(router, call_tool, hint, valid, expected, invalid_inputs):
    received = register_tool(router, hint)
    for invalid in invalid_inputs:
        assert "Invalid input for work" in get_content_text(await call_tool("work", value=invalid))
    await call_tool("work", value=valid)
    assert repr(received) == repr([expected])


async def test_field_as_a_default_sets_constraint_default_and_description(router, call_tool):
    @router.tool
    async def reserve_seats(seats: int = Field(ge=1, description="How many."), row: int = Field(default=3, le=9)):
        return f"{seats} {row}"

    schema = router.tool_definitions()[0]["input_schema"]
    assert schema["required"] == ["seats"]
    assert schema["properties"] == {
        "seats": {"type": "integer", "minimum": 1, "description": "How many."},
        "row": {"type": "integer", "maximum": 9, "default": 3},
    }
    assert get_content_text(await call_tool("reserve_seats", seats=2)) == "2 3"
    assert (await call_tool("reserve_seats", seats=0))["is_error"]


UNENFORCEABLE_HINTS = {
    "length_of_number": Annotated[int, annotated_types.MaxLen(2)],
    "bound_of_string": Annotated[str, Field(ge=1)],
    "missing_argument": Annotated[int, annotated_types.Gt],
    "mixed_libraries": Annotated[int, msgspec.Meta(ge=1), pydantic.AfterValidator(abs)],
}


@pytest.mark.parametrize("hint", UNENFORCEABLE_HINTS.values(), ids=UNENFORCEABLE_HINTS)
async def test_unenforceable_constraint_raises_wiring_error(router, hint):
    with pytest.raises(WiringError, match="`value`"):
        register_tool(router, hint)


async def test_schema_omits_a_default_that_does_not_match_its_type(router, call_tool):
    @router.tool
    async def work(count: int = None):  # noqa: RUF013
        return repr(count)

    assert router.tool_definitions()[0]["input_schema"]["properties"] == {"count": {"type": "integer"}}
    assert get_content_text(await call_tool("work")) == "None"


@dataclasses.dataclass
class Job:
    queue: str = "main"
    labels: list[str] = dataclasses.field(default_factory=list)
    id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)
    day: datetime.date = dataclasses.field(default_factory=datetime.date.today)
    start_time: int = dataclasses.field(default_factory=lambda: int(time.time()))


async def test_approver_gets_deterministic_defaults_at_every_depth(router, call_tool):
    calls = allow_all_calls(router, gate=True)

    @router.tool
    async def work(
        orders: list[Order],
        job: Job,
        region: Region,
        retry: Retry,
        count: int,
        target: str = "production",
        handle: Any = time,
    ):
        return job.id.version

    result = await call_tool("work", orders=[{"sku": "A1"}], job={}, region={}, retry={}, count=2.0)
    assert get_content_text(result) == "4"
    assert calls[0].input == {
        "orders": [{"sku": "a1", "cents": 100, "isGift": False, "due": None, "speed": "slow"}],
        "job": {"queue": "main", "labels": []},
        "region": {"zoneName": "eu"},
        "retry": {"count": 3},
        "count": 2,
        "target": "production",
    }
    assert type(calls[0].input["count"]) is int


async def test_approver_is_not_consulted_for_invalid_input(router, call_tool):
    calls = allow_all_calls(router, gate=True)
    received = register_tool(router, Order)
    assert "alphanumeric" in get_content_text(await call_tool("work", value={"sku": "-"}))
    assert calls == received == []
