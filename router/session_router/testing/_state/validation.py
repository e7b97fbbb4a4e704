"""Validates JSON against a schema that is written as plain Python values."""

from typing import Any

from .protocol import HttpError, require

type Schema = Any
"""One of these:

- `str`, `int`, `bool` or `dict`: any value of that type. `object` is any value at all.
- A string or None: that literal.
- `[schema]`: an array.
- `{str: schema}`: an object with arbitrary keys.
- `{"name": schema, "other?": schema}`: an object with only these fields. A `?` marks an optional field.
- A tuple: a union, which may nest. The first field of each object in it is the discriminator.
"""

_TYPE_NAMES = {str: "a string", int: "an integer", bool: "a boolean", dict: "an object", list: "an array"}


def validate_json(value: Any, schema: Schema, path: str = "body") -> None:
    """Raise a 400 `HttpError` that names the path of the first mismatch. It never quotes a value."""
    if isinstance(schema, tuple):
        schema = _select_variant(value, flatten_union(schema), path)
    if not _matches_type(value, schema):
        raise HttpError(f"{path} must be {_describe_schema(schema)}")
    if isinstance(schema, list):
        for index, item in enumerate(value):
            validate_json(item, schema[0], f"{path}[{index}]")
    elif isinstance(schema, dict) and str in schema:
        for name, item in value.items():
            validate_json(item, schema[str], f"{path}.{name}")
    elif isinstance(schema, dict):
        _validate_fields(value, schema, path)


def flatten_union(schema: Schema) -> list[Schema]:
    """The variants of a union, with nested unions expanded."""
    return [variant for item in schema for variant in flatten_union(item)] if isinstance(schema, tuple) else [schema]


def _validate_fields(value: dict[str, Any], schema: dict[str, Schema], path: str) -> None:
    fields = {key.removesuffix("?"): field_schema for key, field_schema in schema.items()}
    if unknown_names := value.keys() - fields.keys():
        accepted_names = ", ".join(fields) or "none"
        raise HttpError(f"{path} has no field {', '.join(sorted(unknown_names))}; its fields are: {accepted_names}")
    for name, field_schema in fields.items():
        if name in value:
            validate_json(value[name], field_schema, f"{path}.{name}")
        else:
            require(name not in schema, f"{path}.{name} is required")


def _select_variant(value: Any, variants: list[Schema], path: str) -> Schema:
    candidates = [variant for variant in variants if _matches_type(value, variant)]
    if not candidates:
        raise HttpError(f"{path} must be {' or '.join(dict.fromkeys(map(_describe_schema, variants)))}")
    if len(candidates) == 1 or not isinstance(value, dict):
        return candidates[0]
    discriminator = next(iter(candidates[0]))
    for candidate in candidates:
        if candidate[discriminator] == value.get(discriminator):
            return candidate
    raise HttpError(f"{path}.{discriminator} must be one of {', '.join(each[discriminator] for each in candidates)}")


def _matches_type(value: Any, schema: Schema) -> bool:
    if schema is None or isinstance(schema, str):
        return bool(value == schema)
    if isinstance(schema, list):
        return isinstance(value, list | tuple)  # Simulator.session passes Python values, not decoded JSON
    if isinstance(schema, dict):
        return isinstance(value, dict)
    return isinstance(value, schema) and not (schema is int and isinstance(value, bool))


def _describe_schema(schema: Schema) -> str:
    if schema is None:
        return "null"
    if isinstance(schema, str):
        return f'"{schema}"'
    return _TYPE_NAMES[schema if isinstance(schema, type) else type(schema)]
