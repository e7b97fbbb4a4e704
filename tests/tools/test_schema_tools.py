"""Tools that are registered with `input_schema=`."""

import datetime
import functools
from typing import Annotated

import msgspec
import pytest

from session_handlers import Policy, PolicyError, Rule
from session_router import Context, WiringError

pytestmark = pytest.mark.anyio

ORDER_SCHEMA = {
    "type": "object",
    "properties": {
        "id": {"type": "string", "pattern": r"^A\d+$"},
        "cents": {"type": "integer", "maximum": 5000, "default": 100},
        "note": {"type": "string", "default": None},
        "lines": {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/Line"}, {"type": "null"}]}},
    },
    "required": ["id"],
    "additionalProperties": False,
    "$defs": {"Line": {"type": "object", "properties": {"count": {"type": "integer", "default": 1}}}},
}


async def echo_input(**input: object):
    return input


async def test_approver_and_tool_get_the_same_input_with_defaults(router, run_calls, approved_inputs):
    router.tool(echo_input, input_schema=ORDER_SCHEMA)
    [result] = await run_calls(("echo_input", {"id": "A1", "lines": [{}, None, {"count": 2.0}]}))
    assert result.text == '{"id":"A1","lines":[{"count":1},null,{"count":2}],"cents":100}'
    assert approved_inputs == [msgspec.json.decode(result.text)]
    assert router.tool_definitions()[0]["input_schema"] == ORDER_SCHEMA


async def test_invalid_input_reaches_no_approver_and_is_not_quoted(router, run_calls, approved_inputs):
    router.tool(echo_input, input_schema=ORDER_SCHEMA)
    nested = functools.reduce(lambda value, _: [value], range(70), [])
    cases = {
        "`$.cents`": {"id": "A1", "cents": "9000"},
        '{"maximum": 5000}': {"id": "A1", "cents": 9000},
        '{"type": "integer"}': {"id": "A1", "cents": True},
        "pattern": {"id": "A1\n"},
        "'id' is a required": {},
        "'other' was unexpected": {"id": "A1", "other": 9000},
        "64 levels": {"id": "A1", "lines": nested},
    }
    results = await run_calls(*(("echo_input", input) for input in cases.values()))
    for expected, result in zip(cases, results, strict=True):
        assert result.is_error and expected in result.text and "9000" not in result.text
    assert approved_inputs == []


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_formats_and_numeric_keywords_take_effect(router, run_calls):
    cases = [
        ({"format": "date-time"}, "2026-01-02T03:04:05Z", "2026-13-02T03:04:05Z"),
        ({"format": "date"}, "2026-01-02", "tomorrow"),
        ({"format": "time"}, "03:04:05+01:00", "3pm"),
        ({"format": "duration"}, "P1DT2H", "P"),
        ({"format": "email"}, "a@example.com", "@"),
        ({"format": "hostname"}, "a.example.com", "-a b"),
        ({"format": "uri"}, "https://example.com/a?b", "example.com"),
        ({"format": "uuid"}, "12345678-1234-1234-1234-123456789012", "1"),
        ({"format": "int32"}, 5, 2**31),
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"uniqueItems": True}, [{"a": 1}, {"a": True}], [{"a": 1, "b": 2}, {"b": 2, "a": 1.0}]),
    ]
    schema = {"properties": {str(index): case[0] for index, case in enumerate(cases)}}
    router.tool(echo_input, input_schema=schema)
    valid_input = {str(index): case[1] for index, case in enumerate(cases)}
    inputs = [valid_input, *({str(index): case[2]} for index, case in enumerate(cases))]
    results = await run_calls(*(("echo_input", input) for input in inputs))
    assert [result.is_error for result in results] == [False] + [True] * len(cases)


async def test_named_parameters_keep_their_types_and_cannot_be_overridden(router, run_calls, approved_inputs):
    async def reserve_trip(
        ctx: Context, day: datetime.date, tenant, seats: Annotated[int, msgspec.Meta(le=4)] = 2, **rest
    ):
        return [day.year, seats, tenant, rest]

    schema = {"properties": {"day": {"type": "string"}}, "required": ["day"]}
    router.tool(functools.partial(reserve_trip, tenant="acme"), input_schema=schema)
    extras = [{"meal": "vegan"}, {"seats": 5}, {"ctx": 1}, {"tenant": "other"}]
    results = await run_calls(*(("reserve_trip", {"day": "2026-01-02"} | extra) for extra in extras))
    assert results[0].text == '[2026,2,"acme",{"meal":"vegan"}]'
    assert [result.is_error for result in results] == [False, True, True, True]
    assert approved_inputs == [{"day": "2026-01-02", "meal": "vegan", "seats": 2}]


async def test_business_key_uses_properties_and_their_defaults(router, run_calls):
    runs = []

    @router.tool(input_schema=ORDER_SCHEMA, key=["id", "cents", "note"])
    async def refund(**input):
        runs.append(input)

    await run_calls(("refund", {"id": "A1"}), ("refund", {"id": "A1", "cents": 100.0}), ("refund", {"id": "A2"}))
    assert [input["id"] for input in runs] == ["A1", "A2"]


async def test_policy_conditions_see_defaults_and_misspelt_fields_are_rejected(router, run_calls):
    router.tool(echo_input, input_schema=ORDER_SCHEMA)
    router.include(Policy(deny=[Rule("echo_input", input={"cents": 100})], otherwise="allow"))
    results = await run_calls(("echo_input", {"id": "A1"}), ("echo_input", {"id": "A1", "cents": 1}))
    assert [result.is_error for result in results] == [True, False]
    router.include(Policy(deny=[Rule("echo_input", input={"centz": 100})], otherwise="allow"))
    with pytest.raises(PolicyError, match="no field 'centz'"):
        await run_calls(("echo_input", {"id": "A1"}))


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ("{}", "must be a dict"),
        ({"type": "array"}, 'must be "object"'),
        ({"required": "id"}, "is not of type 'array'"),
        ({"properties": {"a": {"pattern": "("}}}, "is not a 'regex'"),
        ({"properties": {"a": {"$ref": "http://schemas.invalid/a.json"}}}, "no URL is fetched"),
        ({"properties": {"a": {"$ref": "#/$defs/missing"}}}, "is not in the schema"),
        ({"allOf": [{"$ref": "#"}]}, "refers to itself"),
        ({"properties": {"a": {"format": "iban"}}}, "'iban' cannot be checked"),
        ({"properties": {"a": {"maximun": 5}}}, "did you mean `maximum`"),
        ({"properties": {"a": {"max": 5}}}, "did you mean `maximum`"),
        ({"dependencies": {"a": ["b"]}}, "another draft"),
        ({"$schema": "http://schemas.invalid/draft"}, "must name draft"),
    ],
)
def test_unenforceable_schema_is_rejected(router, schema, expected):
    with pytest.raises(WiringError, match=expected):
        router.tool(echo_input, input_schema=schema)


def test_signature_and_key_must_match_the_schema(router):
    with pytest.raises(WiringError, match="no parameter for the property `cents`"):
        router.tool(lambda id: id, name="work", input_schema=ORDER_SCHEMA)
    with pytest.raises(WiringError, match="requires `note`"):
        router.tool(lambda note, **input: note, name="work", input_schema=ORDER_SCHEMA)
    with pytest.raises(WiringError, match="Did you mean 'cents'"):
        router.tool(echo_input, input_schema=ORDER_SCHEMA, key="centz")
