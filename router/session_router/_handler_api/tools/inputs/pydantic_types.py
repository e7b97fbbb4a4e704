"""Validation of the types that only pydantic understands: models, validators and constrained types."""

import json
import sys
import typing
from collections.abc import Iterator
from typing import Any

lazy import annotated_types
lazy import pydantic

from ...hints import expand_alias, get_base_type, is_alias
from ...json_values import get_package_name
from .constraints import flatten_metadata, is_msgspec_constraint
from .fields import is_record, read_fields
from .schemas import Schema, create_ref_template, iter_subschemas, merge_definitions
lazy from .schema_types import SchemaChecker

_PYDANTIC_ATTRIBUTES = ("__get_pydantic_core_schema__", "__get_pydantic_json_schema__", "__pydantic_validator__")


def requires_pydantic(item: Any) -> bool:
    """Whether a class, or an item of Annotated metadata, is defined in terms of pydantic."""
    return "pydantic" in sys.modules and (
        get_package_name(item) == "pydantic" or any(hasattr(item, name) for name in _PYDANTIC_ATTRIBUTES)
    )


class PydanticValidator:
    """Checks a value against the published schema first, so that pydantic neither coerces it nor ignores a field."""

    def __init__(self, hint: Any, definitions: dict[str, Schema]) -> None:
        _reject_ignored_constraints(hint, set())
        self._adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(hint)
        schema = self._adapter.json_schema(ref_template=create_ref_template("model"))
        for subschema in iter_subschemas(schema):
            if "properties" in subschema:
                subschema.setdefault("additionalProperties", False)
        new_definitions = schema.pop("$defs", {})
        self.schema = merge_definitions(schema, new_definitions, definitions)
        self._checker = SchemaChecker(self.schema, definitions)
        nodes = list(_iter_core_nodes(self._adapter.core_schema))
        if any(_is_alias_path(node.get("validation_alias")) for node in nodes):
            raise TypeError("an AliasPath has no JSON schema")
        # These validators pass on Python objects, among which strict mode rejects a string for a date or an enum.
        has_python_input = any(node.get("type") in ("function-before", "function-wrap") for node in nodes)
        self._strict = None if has_python_input else True

    def convert_value(self, value: Any) -> Any:
        if mismatch := self._checker.find_mismatch(value):
            raise ValueError(mismatch)
        try:
            return self._adapter.validate_json(json.dumps(value), strict=self._strict)
        except pydantic.ValidationError as error:
            first_error = error.errors(include_input=False)[0]
            path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first_error["loc"])
            raise ValueError(f"{first_error['msg']} - at `${path}`" if path else first_error["msg"]) from None


def _reject_ignored_constraints(hint: Any, visited: set[Any]) -> None:
    base = get_base_type(hint)
    children = list(typing.get_args(hint))
    if base is typing.Annotated:
        for item in flatten_metadata(children[1:]):
            if is_msgspec_constraint(item) or isinstance(item, annotated_types.Timezone):
                raise TypeError(f"pydantic would ignore {item!r}; use pydantic.Field or a pydantic type instead")
        del children[1:]
    elif (is_alias(hint) or is_record(base)) and base not in visited:
        visited.add(base)
        children += [expand_alias(hint)] if is_alias(hint) else [field.hint for field in read_fields(hint)]
    for child in children:
        _reject_ignored_constraints(child, visited)


def _iter_core_nodes(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        if isinstance(node.get("type"), str):
            yield node
        node = list(node.values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from _iter_core_nodes(child)


def _is_alias_path(alias: Any) -> bool:
    """Whether no single key can supply the field. A core schema has a key, a path, or a list of paths."""
    if not isinstance(alias, list):
        return False
    return all(len(path) > 1 for path in (alias if isinstance(alias[0], list) else [alias]))
