"""Operations on the JSON schemas that msgspec and pydantic generate."""

import itertools
import operator
import re
from collections.abc import Iterator
from typing import Any

import msgspec

type Schema = dict[str, Any]

_SUFFIX_MARKER = "<definition suffix>"
_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_NUMBER_BOUNDS = {
    "minimum": (operator.ge, ">="),
    "exclusiveMinimum": (operator.gt, ">"),
    "maximum": (operator.le, "<="),
    "exclusiveMaximum": (operator.lt, "<"),
}
_LENGTH_SUFFIXES: dict[type, str] = {str: "Length", list: "Items", dict: "Properties"}


def create_ref_template(placeholder: str) -> str:
    """The `ref_template` with which to generate a schema for `merge_definitions`."""
    return f"#/$defs/{{{placeholder}}}{_SUFFIX_MARKER}"


def merge_definitions(schema: Schema, new_definitions: dict[str, Schema], definitions: dict[str, Schema]) -> Schema:
    """Add `new_definitions` to `definitions`, numbering names that collide. Returns `schema` with final refs."""
    text = msgspec.json.encode([schema, new_definitions]).decode()
    for number in itertools.count(1):
        suffix = str(number) if number > 1 else ""
        schema, new_definitions = msgspec.json.decode(text.replace(_SUFFIX_MARKER, suffix))
        renamed = {name + suffix: definition for name, definition in new_definitions.items()}
        if all(definitions.get(name, definition) == definition for name, definition in renamed.items()):
            definitions |= renamed
            break
    return schema


def iter_subschemas(schema: Any) -> Iterator[Schema]:
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword in ("properties", "patternProperties", "$defs"):
        for child in schema.get(keyword, {}).values():
            yield from iter_subschemas(child)
    for keyword in ("anyOf", "oneOf", "allOf", "prefixItems"):
        for child in schema.get(keyword, ()):
            yield from iter_subschemas(child)
    for keyword in ("items", "additionalProperties"):
        yield from iter_subschemas(schema.get(keyword))


def find_mismatch(value: Any, schema: Any, definitions: dict[str, Schema], path: str = "$") -> str | None:
    """Check JSON types, field names, enums and bounds, but not patterns. Returns the first error message."""
    if isinstance(schema, bool):
        return None if schema else f"Unexpected value - at `{path}`"
    if mismatch := _find_shallow_mismatch(value, schema):
        return mismatch if path == "$" else f"{mismatch} - at `{path}`"
    if "$ref" in schema and (mismatch := find_mismatch(value, _resolve_ref(schema, definitions), definitions, path)):
        return mismatch
    mismatches = []
    for option in _get_union_members(value, schema):
        if (mismatch := find_mismatch(value, option, definitions, path)) is None:
            break
        mismatches.append(mismatch)
    else:
        if mismatches:
            return join_union_errors(mismatches)
    if not isinstance(value, dict | list):
        return None
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        item_path = f"{path}[{key}]" if isinstance(key, int) else f"{path}.{key}"
        if mismatch := find_mismatch(item, _get_child_schema(schema, key), definitions, item_path):
            return mismatch
    return None


def join_union_errors(messages: list[str]) -> str:
    unique_messages = list(dict.fromkeys(messages))
    # Truncated, because the messages of a recursive union multiply at each level.
    return (
        unique_messages[0]
        if len(unique_messages) == 1
        else f"No member of the union matches ({'; '.join(unique_messages)[:2000]})"
    )


def convert_integral_floats(value: Any, schemas: list[Any], definitions: dict[str, Schema]) -> Any:
    """Replace 2.0 with 2 where `schemas` expect an integer: JSON Schema does not distinguish them."""
    if not isinstance(value, float | dict | list):
        return value
    options = list(
        {id(option): option for schema in schemas for option in _iter_union_schemas(schema, definitions)}.values()
    )
    if isinstance(value, float):
        is_exact = value.is_integer() and abs(value) < 2**53  # a larger float may have been rounded
        expects_integer = any(option.get("type") == "integer" or value in option.get("enum", ()) for option in options)
        accepts_float = any(option.get("type") == "number" for option in options)
        return int(value) if is_exact and expects_integer and not accepts_float else value

    def convert_child(key: Any) -> Any:
        return convert_integral_floats(value[key], [_get_child_schema(option, key) for option in options], definitions)

    if isinstance(value, dict):
        return {key: convert_child(key) for key in value}
    return [convert_child(index) for index in range(len(value))]


def _find_shallow_mismatch(value: Any, schema: Schema) -> str | None:
    json_type = _JSON_TYPES.get(type(value))
    expected = schema.get("type", [])
    expected = [expected] if isinstance(expected, str) else expected
    if expected and json_type not in expected and not (json_type == "integer" and "number" in expected):
        return f"Expected `{' | '.join(expected)}`, got `{'null' if value is None else type(value).__name__}`"
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if choices and not any(
        value == choice and isinstance(value, bool) == isinstance(choice, bool) for choice in choices
    ):
        return f"Expected one of {msgspec.json.encode(choices).decode()}"
    if json_type in ("integer", "number"):
        for keyword, (compare, symbol) in _NUMBER_BOUNDS.items():
            if isinstance(schema.get(keyword), int | float) and not compare(value, schema[keyword]):
                return f"Expected a value {symbol} {schema[keyword]}"
    if suffix := _LENGTH_SUFFIXES.get(type(value)):
        if len(value) < schema.get(f"min{suffix}", 0):
            return f"Expected a length >= {schema[f'min{suffix}']}"
        if len(value) > schema.get(f"max{suffix}", len(value)):
            return f"Expected a length <= {schema[f'max{suffix}']}"
    # pydantic reads a numeric string as a Unix timestamp, even in strict mode.
    if json_type == "string" and schema.get("format") in ("date", "date-time") and re.fullmatch(r"[+-]?[\d.]+", value):
        return f"Expected an RFC 3339 {schema['format']}"
    if json_type == "object":
        for name in value:
            if _get_child_schema(schema, name) is False:
                return f"Object contains unknown field `{name}`"
        for name in schema.get("required", ()):
            if name not in value:
                return f"Object missing required field `{name}`"
    return None


def _get_union_members(value: Any, schema: Schema) -> list[Any]:
    """The members of a union, or only the one that its discriminator selects."""
    discriminator = schema.get("discriminator")
    if isinstance(discriminator, dict) and isinstance(value, dict):
        ref = discriminator.get("mapping", {}).get(str(value.get(discriminator["propertyName"])))
        if isinstance(ref, str):
            return [{"$ref": ref}]
    return [*schema.get("anyOf", ()), *schema.get("oneOf", ())]


def _get_child_schema(schema: Schema, key: str | int) -> Any:
    if isinstance(key, int):
        prefix_items = schema.get("prefixItems", ())
        return prefix_items[key] if key < len(prefix_items) else schema.get("items", True)
    if key in schema.get("properties", ()):
        return schema["properties"][key]
    # pydantic generates one pattern for all keys, and checks the keys itself.
    return next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties", True))


def _resolve_ref(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    return definitions.get(schema["$ref"].rpartition("/")[2], {})


def _iter_union_schemas(schema: Any, definitions: dict[str, Schema]) -> Iterator[Schema]:
    if isinstance(schema, dict):
        yield schema
        if "$ref" in schema:
            yield from _iter_union_schemas(_resolve_ref(schema, definitions), definitions)
        for option in _get_union_members(None, schema):
            yield from _iter_union_schemas(option, definitions)
