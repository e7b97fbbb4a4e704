"""Translates a generated schema to a msgspec type, which accepts valid input far faster than `find_mismatch`."""

import contextlib
import types
import typing
from typing import Annotated, Any

import msgspec

from .schemas import Schema, find_mismatch

_SCALAR_TYPES = {"null": None, "boolean": bool, "integer": int, "number": float, "string": str}
_CONSTRAINT_NAMES = {
    "minimum": "ge",
    "exclusiveMinimum": "gt",
    "maximum": "le",
    "exclusiveMaximum": "lt",
    "minLength": "min_length",
    "maxLength": "max_length",
    "minItems": "min_length",
    "maxItems": "max_length",
}
_IGNORED_KEYWORDS = {"default", "description", "examples", "format", "multipleOf", "pattern", "title", "uniqueItems"}
"""`find_mismatch` leaves these to pydantic."""


class _Untranslated(type):
    """A placeholder class for a subschema that only `find_mismatch` can check."""

    schema: Schema

    def __instancecheck__(cls, instance: object) -> bool:
        return True


class SchemaChecker:
    """`find_mismatch` for one schema. The type accepts nothing that it rejects, and it decides on all the rest."""

    def __init__(self, schema: Schema, definitions: dict[str, Schema]) -> None:
        self._schema = schema
        self._definitions = definitions
        self._types_by_ref: dict[str, Any] = {}
        self._type = self._translate_schema(schema)

    def find_mismatch(self, value: Any) -> str | None:
        try:
            msgspec.convert(value, self._type, dec_hook=self._check_untranslated)
        except msgspec.ValidationError, UnicodeError:
            return find_mismatch(value, self._schema, self._definitions)
        return None

    def _check_untranslated(self, cls: Any, value: Any) -> Any:
        if find_mismatch(value, cls.schema, self._definitions):
            raise ValueError
        return value

    def _translate_schema(self, schema: Any) -> Any:
        with contextlib.suppress(TypeError, ValueError, KeyError, OverflowError):  # msgspec has no equivalent
            translated = self._build_type(schema)
            msgspec.json.Decoder(translated)
            return translated
        return _Untranslated("Untranslated", (), {"schema": schema})

    def _build_type(self, schema: Schema) -> Any:
        constraints = {_CONSTRAINT_NAMES[name]: schema[name] for name in schema if name in _CONSTRAINT_NAMES}
        if schema.get("format") in ("date", "date-time"):
            constraints["pattern"] = r"^\d{4}-"
        keywords = schema.keys() - _IGNORED_KEYWORDS - _CONSTRAINT_NAMES.keys()
        translated: Any
        if keywords == {"$ref"}:
            translated = self._translate_ref(schema["$ref"])
        elif keywords == {"anyOf"}:
            translated = typing.Union[*map(self._translate_schema, schema["anyOf"])]
        elif keywords == {"type"}:
            translated = _SCALAR_TYPES[schema["type"]]
        elif keywords == {"type", "enum"} and schema["type"] == "string":
            translated = typing.Literal[*map(str.__str__, schema["enum"])]
        elif keywords == {"type", "items"} and schema["type"] == "array":
            translated = types.GenericAlias(list, self._translate_schema(schema["items"]))
        elif keywords - {"required"} == {"type", "properties", "additionalProperties"} and schema["type"] == "object":
            translated = self._build_struct(schema)
        else:
            raise TypeError
        return Annotated[translated, msgspec.Meta(**constraints)] if constraints else translated

    def _translate_ref(self, ref: str) -> Any:
        if ref not in self._types_by_ref:
            self._types_by_ref[ref] = _Untranslated("Recursive", (), {"schema": {"$ref": ref}})
            self._types_by_ref[ref] = self._translate_schema(self._definitions[ref.rpartition("/")[2]])
        return self._types_by_ref[ref]

    def _build_struct(self, schema: Schema) -> Any:
        defaults = dict.fromkeys(schema.get("required", ()), msgspec.NODEFAULT)
        if not defaults.keys() <= schema["properties"].keys():
            raise TypeError
        fields = [
            (f"field_{index}", self._translate_schema(child), msgspec.field(name=name, default=defaults.get(name)))
            for index, (name, child) in enumerate(schema["properties"].items())
        ]
        return msgspec.defstruct("Object", fields, kw_only=True, forbid_unknown_fields=True)
