"""Builds a form from a tool's input schema, and applies the edited fields to the input.

Values travel as text in both directions, because JavaScript rounds large integers. The page sends only the fields
that were edited, so the others are never parsed again.
"""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, Literal

from attrs import frozen

from ..inert import visible
from ._errors import InvalidAnswerError
from ._request import Request
from ._request_row import JsonObject

_MISSING: Any = object()
_MAX_FORM_DEPTH = 4
"""An object that is nested more deeply is edited as JSON."""
_MAX_SCHEMA_DEPTH = 4
_ESCAPE = re.compile(r"⟨U\+((?:10|[0-9A-F])?[0-9A-F]{4})⟩")
_INTEGER = re.compile(r"-?(0|[1-9][0-9]*)")
_NUMBER = re.compile(_INTEGER.pattern + r"(\.[0-9]+)?([eE][-+]?[0-9]{1,4})?")
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


@frozen
class FormField:
    path: tuple[str, ...]
    variants: list[JsonObject]
    """The schemas of which the value must match one."""
    is_required: bool
    value: Any
    original_value: Any

    @property
    def key(self) -> str:
        return json.dumps(self.path)

    @property
    def label(self) -> str:
        return visible(".".join(self.path))

    @property
    def types(self) -> set[str]:
        names = (name for variant in self.variants for name in _wrap_in_list(variant.get("type")))
        return {"number" if name == "integer" else name for name in names if isinstance(name, str)}

    @property
    def options(self) -> list[Any]:
        """The possible values, or nothing if the schema does not enumerate them."""
        options = []
        for variant in self.variants:
            if "enum" in variant or "const" in variant:
                options += _wrap_in_list(variant.get("enum", [variant.get("const")]))
            elif variant.get("type") in ("boolean", "null"):
                options += [True, False] if variant["type"] == "boolean" else [None]
            else:
                return []
        return options

    @property
    def control(self) -> Literal["select", "text", "number", "json"]:
        if self.options:
            return "select"
        types = self.types - {"null"}
        if self.value is not _MISSING and self.value is not None:
            value_type = _JSON_TYPES[type(self.value)]
            types = {value_type} if value_type in types else set()
        return "text" if types == {"string"} else "number" if types == {"number"} else "json"

    def describe_control(self) -> JsonObject:
        value = self._format_value(self.value)
        description = next((variant["description"] for variant in self.variants if "description" in variant), "")
        options = {self._format_value(option): _format_option(option) for option in self.options}
        if options:
            options.setdefault(value, _format_option(self.value))
        if options and not self.is_required:
            options.setdefault("", _format_option(_MISSING))
        return {
            "key": self.key,
            "label": self.label,
            "description": visible(str(description), multiline=True),
            "control": self.control,
            "value": value,
            "placeholder": self._describe_empty_value() if value else _format_literal(self.value),
            "options": list(options.items()),
            "change": self.describe_change(),
        }

    def describe_change(self) -> str:
        """Return how the value differs from the agent's, or an empty string."""
        old_text = _format_literal(self.original_value)
        new_text = _format_literal(self.value)
        return "" if old_text == new_text else f"{old_text} → {new_text}"

    def parse_text(self, text: str) -> Any:
        """Return the value that `text` stands for. Raises ValueError."""
        text = unescape_text(text)
        if self.control == "text":
            return None if not text and "null" in self.types else text
        text = text.strip()
        if not text:
            if "null" in self.types and self.control != "select":
                return None
            if self.is_required:
                raise ValueError("a value is required")
            return _MISSING
        if self.control == "number" and "string" in self.types and not _is_exact_number(text):
            return text  # the schema of a Decimal, or of a union such as `int | str`
        if self.control == "number" and not _NUMBER.fullmatch(text):
            raise ValueError("expected a number, such as 1200 or 12.5")
        return json.loads(text, parse_float=_parse_exact_float, parse_constant=_parse_exact_float)

    def _describe_empty_value(self) -> str:
        return "null" if "null" in self.types else ""

    def _format_value(self, value: Any) -> str:
        control = self.control
        if value is _MISSING or (value is None and control in ("text", "number")):
            return ""
        text = value if control == "text" else json.dumps(value, indent=2, ensure_ascii=False)
        return visible(text, multiline=True)


def list_form_fields(request: Request) -> list[FormField]:
    """Return fields that cover the whole input, or nothing if it cannot be changed."""
    if request.schema is None or request.input is None:
        return []
    original_input = request.input if request.original_input is None else request.original_input
    schema = next(_list_variants(request.schema, request.schema))
    return list(_list_fields((), schema, request.schema, request.input, original_input))


def apply_form_changes(request: Request, changes: Mapping[str, str]) -> JsonObject:
    """Return the request's input with `changes`, which has the text of each edited field by its key."""
    fields = {field.key: field for field in list_form_fields(request)}
    if not changes.keys() <= fields.keys():
        raise InvalidAnswerError(request, "A changed field is not in this request's form. Undo the changes.")
    updated_input = copy.deepcopy(request.input or {})
    for key, text in changes.items():
        field = fields[key]
        try:
            value = field.parse_text(text)
        except (ValueError, RecursionError) as error:
            cause = f"expected JSON ({error})" if isinstance(error, json.JSONDecodeError) else error
            raise InvalidAnswerError(request, f"{field.label}: {cause}.") from None
        parent = updated_input
        for name in field.path[:-1]:
            parent = parent[name]
        if value is _MISSING:
            parent.pop(field.path[-1], None)
        else:
            parent[field.path[-1]] = value
    return updated_input


def unescape_text(text: str) -> str:
    """Reverse `inert.visible`."""
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)


def _list_fields(
    path: tuple[str, ...], schema: JsonObject, root: JsonObject, values: JsonObject, original_values: JsonObject
) -> Iterator[FormField]:
    properties = schema.get("properties", {})
    for name in properties | original_values | values:
        variants = list(_list_variants(properties.get(name), root))
        value = values.get(name, _MISSING)
        original_value = original_values.get(name, _MISSING)
        objects = [variant for variant in variants if variant.get("properties")]
        is_object = isinstance(value, dict) and isinstance(original_value, dict)
        if is_object and len(objects) == 1 and len(path) + 1 < _MAX_FORM_DEPTH:
            yield from _list_fields((*path, name), objects[0], root, value, original_value)
        else:
            yield FormField((*path, name), variants, name in schema.get("required", ()), value, original_value)


def _list_variants(schema: object, root: JsonObject, depth: int = 0) -> Iterator[JsonObject]:
    """Follow local references, and expand unions. A schema that is not understood becomes an empty one."""
    if not isinstance(schema, dict) or depth > _MAX_SCHEMA_DEPTH:
        yield {}
        return
    alternatives = schema.get("anyOf") or schema.get("oneOf") or []
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for name in reference.split("/")[1:]:
            target = target.get(name) if isinstance(target, dict) else None
        alternatives = [target]
    siblings = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf", "$ref")}
    if not alternatives:
        yield siblings
    for alternative in alternatives:
        for variant in _list_variants(alternative, root, depth + 1):
            yield variant | siblings


def _wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _format_literal(value: Any) -> str:
    return "not set" if value is _MISSING else visible(json.dumps(value, ensure_ascii=False))


def _format_option(value: Any) -> str:
    return visible(value) if isinstance(value, str) and value.strip() else _format_literal(value)


def _is_exact_number(text: str) -> bool:
    return bool(_INTEGER.fullmatch(text)) or _is_exact_float(text)


def _is_exact_float(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text)) and Decimal(text) == Decimal(repr(float(text)))


def _parse_exact_float(text: str) -> float:
    if not _is_exact_float(text):
        raise ValueError("the tool cannot receive that number exactly; use at most 15 significant digits")
    return float(text)
