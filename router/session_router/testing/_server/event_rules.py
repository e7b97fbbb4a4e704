"""The rules for sent events that their schema cannot express, whatever state the session is in."""

from .._state.calls import CONFIRMATION_TYPE, RESULT_TYPES
from .._state.protocol import JsonObject, require

_NON_EMPTY_BLOCK_FIELDS = {"text": ("text",), "search_result": ("source", "title", "content")}


def validate_event_rules(events: list[JsonObject], max_count: int) -> None:
    require(0 < len(events) <= max_count, f"events must hold 1 to {max_count} events")
    for index, event in enumerate(events):
        _check_fields(event)
        if event["type"] == "system.message":
            has_valid_predecessor = index > 0 and events[index - 1]["type"] in ("user.message", *RESULT_TYPES)
            require(
                has_valid_predecessor and index == len(events) - 1,
                "system.message goes last, after a message or result",
            )


def _check_fields(event: JsonObject) -> None:
    event_type = event["type"]
    if event_type in ("user.message", "system.message"):
        require(event["content"], "content must have at least one block")
        require(
            event_type == "user.message" or len(event["content"]) <= 1000, "system.message holds at most 1000 blocks"
        )
    elif event_type == CONFIRMATION_TYPE:
        require(event["result"] == "deny" or event.get("deny_message") is None, "deny_message needs deny")
    elif event_type == "user.define_outcome":
        rubric = event["rubric"]
        max_iterations = event.get("max_iterations")
        require(event["description"], "an outcome needs a description")
        require(rubric["content" if rubric["type"] == "text" else "file_id"], "an outcome needs a rubric")
        require(len(rubric.get("content", "")) <= 262_144, "the rubric is too long")
        require(max_iterations is None or 1 <= max_iterations <= 20, "max_iterations must be 1 to 20")
    for block in event.get("content", ()):
        require(block["type"] != "redacted", "a client cannot send a redacted block")
        for field in _NON_EMPTY_BLOCK_FIELDS.get(block["type"], ()):
            require(block[field], f"a {block['type']} block needs a non-empty {field}")
