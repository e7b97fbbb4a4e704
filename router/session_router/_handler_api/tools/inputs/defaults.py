"""Converts a tool's arguments back to JSON input, which then includes their defaults."""

import datetime
import enum
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set
from decimal import Decimal
from typing import Any

import msgspec

from ...json_values import convert_to_builtin, is_pydantic_model, is_secret
from .fields import Field, is_named_tuple, is_record, read_fields

OMITTED: Any = object()
"""A sentinel for a value that is absent from the input or is not JSON serializable."""

_TYPES_WITH_MULTIPLE_ENCODINGS = (float, Decimal, datetime.date, datetime.time, datetime.timedelta)
_VOLATILE_FUNCTION_NAMES = frozenset(
    ["now", "utcnow", "today", "time", "time_ns", "monotonic", "strftime", "random", "randint", "randrange", "choice"]
)


class JsonDumper:
    """Uses input names and raw attributes: a serializer or `exclude=` must not hide a value from an approver."""

    def __init__(self) -> None:
        self._fields_by_class: dict[type, list[Field]] = {}

    def dump_value(self, value: Any, raw_input: Any = OMITTED) -> Any:
        """Return `value` as JSON, or `raw_input`, from which it was parsed, if it is not serializable."""
        if value is None or type(value) in (str, int, bool):
            return value
        if value is OMITTED or value is msgspec.UNSET or value is msgspec.NODEFAULT or is_secret(value):
            return raw_input
        if isinstance(value, enum.Enum):
            return self.dump_value(value.value, raw_input)
        if getattr(value, "__pydantic_root_model__", False):
            return self.dump_value(value.root, raw_input)
        if is_record(type(value)):
            return self._dump_record(value, raw_input)
        if isinstance(value, Mapping):
            return self._dump_mapping(value, raw_input)
        if isinstance(value, Set):
            return self._dump_set(value, raw_input)
        if isinstance(value, list | tuple | deque):
            return self._dump_sequence(value, raw_input)
        return _dump_scalar(value, raw_input)

    def dump_fields(self, fields: Sequence[Field], values: Mapping[str, Any], raw_input: Any) -> dict[str, Any]:
        dumped = dict(raw_input) if isinstance(raw_input, dict) else {}
        for field in fields:
            value = values.get(field.name, OMITTED)
            raw_value = dumped.get(field.json_name, OMITTED)
            if raw_value is OMITTED and field.default_factory and _is_volatile(field.default_factory, value):
                continue
            if (item := self.dump_value(value, raw_value)) is not OMITTED:
                dumped[field.json_name] = item
        return dumped

    def _dump_record(self, record: Any, raw_input: Any) -> Any:
        cls = type(record)
        if cls not in self._fields_by_class:
            try:
                self._fields_by_class[cls] = read_fields(cls)
            except NameError, TypeError:  # the class of a default or a validator's result was never checked
                return _dump_scalar(record, raw_input)
        fields = self._fields_by_class[cls]
        values = {field.name: getattr(record, field.name, OMITTED) for field in fields}
        for field in fields:
            if field.is_init_only and isinstance(raw_input, dict) and field.json_name in raw_input:
                del values[field.name]  # the attribute is the class's default, not the given value
        config = getattr(cls, "__struct_config__", None)
        tag = {config.tag_field: config.tag} if config and config.tag_field else {}
        if is_named_tuple(cls) or (config and config.array_like):
            return self._dump_sequence([*tag.values(), *values.values()], raw_input)
        extras = self._dump_mapping(record.model_extra or {}, raw_input) if is_pydantic_model(record) else {}
        return tag | self.dump_fields(fields, values, raw_input) | extras

    def _dump_mapping(self, mapping: Mapping[Any, Any], raw_input: Any) -> Any:
        dumped = {}
        for key, value in mapping.items():
            if (json_key := self.dump_value(key)) is OMITTED:
                return raw_input
            name = json_key if isinstance(json_key, str) else msgspec.json.encode(json_key).decode()
            item = self.dump_value(value, raw_input.get(name, OMITTED) if isinstance(raw_input, dict) else OMITTED)
            if item is not OMITTED:
                dumped[name] = item
        return dumped

    def _dump_sequence(self, values: Sequence[Any], raw_input: Any) -> Any:
        raw_items = raw_input if isinstance(raw_input, list) else []
        items = [
            self.dump_value(value, raw_items[index] if index < len(raw_items) else OMITTED)
            for index, value in enumerate(values)
        ]
        return raw_input if any(item is OMITTED for item in items) else items

    def _dump_set(self, values: Set[Any], raw_input: Any) -> Any:
        items = self._dump_sequence(list(values), OMITTED)
        if items is OMITTED:
            return raw_input
        items.sort(key=repr)
        return raw_input if isinstance(raw_input, list) and sorted(raw_input, key=repr) == items else items


def remove_nondeterministic_values(first: Any, second: Any, raw_input: Any) -> Any:
    """Keep the values that are equal in two dumps of the same input, and use `raw_input` for the rest."""
    if first == second:
        return first
    if isinstance(first, dict) and isinstance(second, dict):
        raw_items = raw_input if isinstance(raw_input, dict) else {}
        items = {
            key: remove_nondeterministic_values(item, second.get(key, OMITTED), raw_items.get(key, OMITTED))
            for key, item in first.items()
        }
        return {key: item for key, item in items.items() if item is not OMITTED}
    if all(isinstance(part, list) and len(part) == len(first) for part in (first, second, raw_input)):
        return list(map(remove_nondeterministic_values, first, second, raw_input, strict=True))
    return raw_input


def _is_volatile(factory: Callable[..., Any], value: Any) -> bool:
    """Whether `factory` reads a clock or a random source, in which case two equal results prove nothing."""
    function = getattr(factory, "func", factory)
    names = function.__code__.co_names if hasattr(function, "__code__") else ()
    is_temporal = isinstance(value, datetime.date | datetime.time)
    return is_temporal or not _VOLATILE_FUNCTION_NAMES.isdisjoint([*names, getattr(function, "__name__", "")])


def _dump_scalar(value: Any, raw_input: Any) -> Any:
    try:
        if isinstance(value, _TYPES_WITH_MULTIPLE_ENCODINGS) and _is_convertible_to(raw_input, value):
            return raw_input
        return msgspec.json.decode(msgspec.json.encode(value, enc_hook=convert_to_builtin))
    except TypeError, ValueError:
        return raw_input


def _is_convertible_to(raw_input: Any, value: Any) -> bool:
    try:
        return bool(msgspec.convert(raw_input, type(value)) == value)
    except msgspec.ValidationError, ArithmeticError:
        return False
