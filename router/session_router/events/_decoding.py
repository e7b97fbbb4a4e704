"""Decodes JSON into event classes."""

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, get_args, get_origin

import msgspec

from ..errors import LimitError
from . import _json_fallback, catalogue
from ._record import RecordMeta
from .base import Event, ToolUse, Unknown, set_json

MAX_EVENT_BYTES = 128 * 2**20


CLASSES: Mapping[str, type[Event]] = MappingProxyType(
    {cls.type: cls for cls in vars(catalogue).values() if getattr(cls, "__module__", "") == catalogue.__name__}
)
"""Each event type of the API, with its class."""

_MAX_UNCHECKED_BYTES = 2 * _json_fallback.MAX_DEPTH  # shorter JSON cannot exceed MAX_DEPTH


def decode(text: bytes) -> Event:
    """Decode one event into its class, or into `Unknown` if its type is new or it is malformed.

    Args:
        text: The event's JSON.

    Raises:
        ValueError: `text` is not a JSON object.
        LimitError: `text` is over 128 MiB.
    """
    pruned_text = text
    if len(text) > _MAX_UNCHECKED_BYTES:
        if len(text) > MAX_EVENT_BYTES:
            raise create_event_size_error()
        pruned_text = _json_fallback.limit_depth(text)  # deeper fields could not be compared, copied or pickled
    try:
        event = _get_decoder()(pruned_text)
    except _json_fallback.DECODE_ERRORS:
        event = _decode_leniently(pruned_text)
    if pruned_text is not text and pruned_text != text and isinstance(event, ToolUse):
        # With pruned input, approvers and tools would see a different call.
        event = Unknown(type=event.type, id=event.id, processed_at=event.processed_at)
    set_json(event, text)
    return event


def create_event_size_error() -> LimitError:
    return LimitError(
        f"The server sent an event of more than {MAX_EVENT_BYTES >> 20} MiB, which is the limit. "
        "Have the agent write large output to a file."
    )


def convert_object[T](value: object, target_type: type[T]) -> T | None:
    """Convert part of a session or thread object to `target_type`, or return None if its structure differs."""
    try:
        converted: T = _convert_leniently(value, target_type)
    except _json_fallback.DECODE_ERRORS:
        return None
    return converted


@functools.cache
def _get_decoder() -> Callable[[bytes], Event]:
    return msgspec.json.Decoder(functools.reduce(operator.or_, CLASSES.values())).decode


@functools.cache
def _get_fields(cls: Any) -> tuple[msgspec.structs.FieldInfo, ...]:
    return msgspec.structs.fields(cls)


def _decode_leniently(text: bytes) -> Event:
    raw = _json_fallback.parse_json(text)
    if not isinstance(raw, dict):
        raise ValueError("An event must be a JSON object.")
    common_fields = _convert_valid_fields(raw, Unknown)
    cls = CLASSES.get(common_fields.get("type", ""))
    if cls is not None:
        fields = _convert_valid_fields(raw, cls)
        # An invalid optional field is dropped, so that an event such as an idle is not lost. But a call without
        # its permission or its thread would be a different call, so it becomes Unknown.
        dropped_fields = {name for name in raw.keys() - fields.keys() if raw[name] is not None}
        if not (issubclass(cls, ToolUse) and dropped_fields & {"evaluated_permission", "session_thread_id"}):
            with contextlib.suppress(TypeError):  # a required field is missing
                return cls(**fields)
    return Unknown(**common_fields)


def _convert_valid_fields(raw: dict[str, Any], cls: Any) -> dict[str, Any]:
    fields = {}
    for field in _get_fields(cls):
        if field.name in raw:
            with contextlib.suppress(*_json_fallback.DECODE_ERRORS):
                fields[field.name] = _convert_leniently(raw[field.name], field.type)
    return fields


def _convert_leniently(value: object, hint: Any) -> Any:
    """Convert `value` to the type `hint`, dropping the invalid optional fields of nested objects."""
    try:
        return msgspec.convert(value, hint)
    except _json_fallback.DECODE_ERRORS:
        for candidate_type in (hint, *get_args(hint)):
            if get_origin(candidate_type) is tuple and isinstance(value, list):
                return tuple([_convert_leniently(item, get_args(candidate_type)[0]) for item in value])
            if get_origin(hint) is not tuple and isinstance(candidate_type, RecordMeta) and isinstance(value, dict):
                with contextlib.suppress(TypeError):  # a required field is missing
                    return candidate_type(**_convert_valid_fields(value, candidate_type))
        raise
