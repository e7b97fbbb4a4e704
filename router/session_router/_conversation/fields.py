"""Validates the keywords that become request fields. Unknown fields are accepted, because the API adds new ones."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from .._handler_api.content import JsonObject, build_blocks
from .._http.options import is_omitted
from ..errors import ConfigurationError
from ..events import Block

_CLIENT_OPTIONS = "api_key auth_token auth base_url headers workspace_id timeout max_retries transport proxy verify"
_ATTACH_OPTIONS = "session_id replay follow shared previews max_queue_bytes max_backlog_bytes"
_CONVERSATION_OPTIONS = "client id store exported threads max_turns grace provide allow_client_change"
_COMPACTION_HINT = "would compact on every request. Use a compaction edit in context_management=."
_HEADER_HINT = "is the SDK's option for a header. Pass the header in Client(headers=...)."
_REJECTED_KEYWORDS = {
    **dict.fromkeys(("messages", "stream", "thread"), "is set by the conversation itself. Leave it out."),
    **dict.fromkeys(_CONVERSATION_OPTIONS.split(), "is not a request field. Give it to Router.conversation()."),
    **dict.fromkeys(_ATTACH_OPTIONS.split(), "is an option of Router.attach(). A conversation does not take it."),
    **dict.fromkeys([*_CLIENT_OPTIONS.split(), "aiohttp", "trust_env"], "is not a request field. Give it to Client()."),
    **dict.fromkeys(("reads_per_minute", "creates_per_minute"), "is not a request field. Give it to Client()."),
    **dict.fromkeys(("extra_headers", "default_headers", "user_profile_id"), _HEADER_HINT),
    **dict.fromkeys(
        ("extra_query", "default_query", "http_client", "run_tools_eagerly", "unsupported_request_behavior"),
        "is an option of the SDK, not a request field. Leave it out.",
    ),
    "extra_body": "is an option of the SDK. Pass each of its fields as a keyword.",
    "max_iterations": "is an option of the SDK's tool runner. Use max_turns=.",
    "output_format": "is an option of the SDK. Pass a JSON Schema in output_config={'format': ...}.",
    "compaction": _COMPACTION_HINT,
    "compaction_control": "is an option of the SDK's tool runner. Use a compaction edit in context_management=.",
}


def validate_fields(fields: Mapping[str, Any]) -> JsonObject:
    """Return a deep copy of the request fields, without those that are None, `omit` or `NOT_GIVEN`."""
    present_fields = {name: value for name, value in fields.items() if value is not None and not is_omitted(value)}
    for name in present_fields:
        if hint := _REJECTED_KEYWORDS.get(name):
            raise ConfigurationError(f"{name}= {hint}")
    validated_fields: JsonObject = msgspec.to_builtins(
        {name: _copy_json(value, name) for name, value in present_fields.items()}
    )
    if not {"model", "max_tokens"} <= validated_fields.keys():
        raise ConfigurationError("A conversation needs model= and max_tokens=.")
    betas = validated_fields.get("betas", [])
    if not (isinstance(betas, list) and all(map(_is_beta_name, betas))):
        raise ConfigurationError("betas= must be a list of printable ASCII strings.")
    for name in "tools", "mcp_servers":
        definitions = validated_fields.get(name, [])
        if not (isinstance(definitions, list) and all(isinstance(definition, dict) for definition in definitions)):
            raise ConfigurationError(f"{name}= must be a list of dicts in the API's form.")
    return validated_fields


def _is_beta_name(value: object) -> bool:
    return isinstance(value, str) and value.isascii() and value.isprintable()


def _copy_json(value: object, keyword: str) -> object:
    """Reject other objects: an encoder would send every attribute of a dataclass, credentials included."""
    match value:
        case None | str() | int():
            return value
        case float() if math.isfinite(value):
            return value
        case list() | tuple():
            return [_copy_json(item, keyword) for item in value]
        case Mapping() if all(isinstance(key, str) for key in value):
            return {key: _copy_json(item, keyword) for key, item in value.items() if not is_omitted(item)}
        case Block() if converted := build_blocks([value]):
            return converted[0]
    hint = "Register a function with @router.tool" if keyword == "tools" else "Pass objects for handlers in provide="
    raise ConfigurationError(
        f"{keyword}= is sent to the API and must be JSON, but contains a {type(value).__name__} that is not. {hint}."
    )
