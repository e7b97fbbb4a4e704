"""Serializes outcomes and errors, so that a replica can wait for a session that another replica owns."""

import json
from collections.abc import Iterable
from typing import cast

import attrs
import msgspec

from ... import events
from ..._core.calls import Call
from ..._core.outcomes import Blocked, Done, Outcome, get_base_fields
from ...errors import APIError, RouterError, SessionError, StoreError

_OUTCOME_CLASSES = {cls.__name__: cls for cls in Outcome.__subclasses__()}


def encode_result(result: Outcome | Exception) -> str:
    if isinstance(result, Outcome):
        fields = msgspec.to_builtins(attrs.evolve(result, output=None, messages=()))
        fields |= {"key": result._key, "messages": [message.raw for message in result.messages]}
        if isinstance(result, Done):
            fields["output_input"] = result._output_input
        return json.dumps({"kind": type(result).__name__, **fields})
    return json.dumps({"kind": None, "text": format_error(result), "transient": is_transient(result)})


def format_error(error: Exception) -> str:
    # Only a RouterError's text is safe to store: a handler's exception may contain message text or tool input.
    return type(error).__name__ + (f": {error}" if isinstance(error, RouterError) else "")


def is_transient(error: Exception) -> bool:
    return isinstance(error, StoreError) or (isinstance(error, APIError) and error.transient)


def get_transient_error(text: str | None) -> str | None:
    """Return the error message if `text` encodes a transient error, which the owner retries and which ends no wait."""
    fields = json.loads(text or "{}")
    return fields["text"] if fields.get("transient") else None


def decode_result(text: str) -> Outcome | SessionError:
    """Decode a result. The `output` of a `Done` is None until it is passed to `restore_output`."""
    fields = json.loads(text)
    if fields["kind"] is None:
        return SessionError(fields["text"])
    messages = _convert_messages(fields.pop("messages", ()))
    outcome: Outcome
    if _OUTCOME_CLASSES[fields["kind"]] is Blocked:  # msgspec cannot build a Call, whose default depends on its id
        calls = tuple(Call(**call) for call in fields["calls"])
        base_fields = get_base_fields(msgspec.convert(fields, Outcome))
        outcome = Blocked(**base_fields, calls=calls, awaits_message=fields.get("awaits_message", False))
    else:
        outcome = msgspec.convert(fields, _OUTCOME_CLASSES[fields["kind"]])
    if isinstance(outcome, Done):
        outcome = attrs.evolve(outcome, output_input=fields.get("output_input"))
    return attrs.evolve(outcome, key=fields.get("key", ""), messages=messages)


def decode_messages(text: str) -> tuple[events.AgentMessage, ...]:
    """Return the messages of an encoded result."""
    return _convert_messages(json.loads(text).get("messages", ()))


def _convert_messages(raw_messages: Iterable[object]) -> tuple[events.AgentMessage, ...]:
    return tuple(cast(events.AgentMessage, events.decode(json.dumps(raw).encode())) for raw in raw_messages)
