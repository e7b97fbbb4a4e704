"""A change to a call's input, which is saved with the decision that allows it."""

import json
from typing import Any, Self

from attrs import asdict, evolve, frozen

from .._core.calls import Call, normalize_numbers
from .._handler_api.content import build_blocks
from . import answers
from .answers import SavedAnswer

_MAX_VALUE_LENGTH = 2000
_PLACEHOLDER_TEXT = f"{answers.UNKNOWN_OUTCOME_TEXT} It was approved only with other input, which could not be read."


@frozen
class InputChange:
    input: dict[str, Any]
    """The whole input with which the tool runs."""
    notice: str
    """Tells the model what was changed."""

    def apply_to_call(self, call: Call) -> Call:
        return evolve(call, input=self.input)

    def append_notice(self, saved: SavedAnswer) -> SavedAnswer:
        event = saved.decode_event()
        event["content"] += build_blocks([self.notice])
        return SavedAnswer(answers.encode_answer(event), saved.is_new)

    def encode_json(self) -> str:
        return json.dumps(asdict(self, recurse=False))

    @classmethod
    def decode_json(cls, text: str) -> Self:
        return cls(**json.loads(text))


def build_placeholder(call: Call) -> str:
    """Return the result that is saved for the original input, so that no process of any release can run that."""
    return answers.encode_answer(answers.build_error_result(call, _PLACEHOLDER_TEXT))


def is_same_json(first: object, second: object) -> bool:
    """Unlike `==`, this distinguishes `true` from `1`."""
    return json.dumps(normalize_numbers(first), sort_keys=True) == json.dumps(normalize_numbers(second), sort_keys=True)


def describe_change(original: dict[str, Any], updated: dict[str, Any]) -> str:
    changes = [f"{name} was removed" for name in original if name not in updated]
    for name, value in updated.items():
        if name not in original:
            changes.append(f"{name} was set to {_format_value(value)}")
        elif not is_same_json(original[name], value):
            changes.append(f"{name} was changed from {_format_value(original[name])} to {_format_value(value)}")
    return f"This call was approved with changed input, and the result is for that input: {'; '.join(changes)}."


def _format_value(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}... ({len(text)} characters)"
