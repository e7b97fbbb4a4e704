"""Validates the fields of a create-session request, so that a mistake is reported before a file is uploaded."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from .._core.session_labels import MARK_KEY
from .._handler_api.content import JsonObject
from .._handler_api.signature_checks import format_suggestion
from .._http.bodies import encode_body
from .._http.options import RequestKeywords, RequestOptions, convert_to_builtins, parse_keywords

MAX_METADATA_KEYS = 16
_MAX_KEY_LENGTH = 64
_MAX_VALUE_LENGTH = 512
_MAX_SYSTEM_LENGTH = 100_000
_MAX_INITIAL_EVENTS = 50
_FIELD_TYPES: dict[str, type] = {
    "async_tools": dict,
    "budget": dict,
    "initial_events": list,
    "metadata": dict,
    "resources": list,
    "title": str,
    "vault_ids": list,
}
_REFERENCE_FIELDS = ("type", "id", "version")
OVERRIDE_FIELDS = ("model", "system", "tools", "mcp_servers", "skills")
_BUDGET_EXAMPLE = '{"type": "limit", "max_list_cost": {"amount": "500", "currency": "USD"}}'


def parse_fields(environment_id: str, fields: Mapping[str, Any]) -> RequestOptions:
    """Return the options of the create request. Its body lacks `agent`, and omits the fields that are None."""
    if not (isinstance(environment_id, str) and environment_id.strip()):
        raise ValueError(f"environment_id must be the id of an environment, got {environment_id!r}.")
    fields = {name: value for name, value in convert_to_builtins(fields).items() if value is not None}
    _check_field_names(fields.keys() - RequestKeywords.__optional_keys__)
    if "workspace_id" in fields:
        raise TypeError("workspace_id= must apply to every request of the session. Pass it to Client().")
    if "agent" in fields.get("extra_body", ()):
        raise TypeError("extra_body= cannot replace the agent, which carries the router's tools. Use agent=.")
    options = parse_keywords({"environment_id": environment_id, **fields}, accepts_fields=True)
    body = options.body or {}
    for name, expected_type in _FIELD_TYPES.items():
        if name in body and not isinstance(body[name], expected_type):
            raise TypeError(f"{name} must be a {expected_type.__name__}, got {type(body[name]).__name__}.")
    if not all(isinstance(resource, dict) for resource in body.get("resources", ())):
        raise TypeError("Each item of resources must be a dict. To upload a local file, pass its path in files=.")
    if len(body.get("initial_events", ())) > _MAX_INITIAL_EVENTS:
        raise ValueError(f"initial_events has {len(body['initial_events'])} items. The limit is {_MAX_INITIAL_EVENTS}.")
    _check_metadata(body.get("metadata", {}))
    _check_budget(body.get("budget"))
    encode_body(body)
    return options


def parse_agent_reference(agent: object) -> JsonObject:
    """Return `agent` as a reference object. It is an id, a reference, or an agent as the API returns it."""
    reference = {"id": agent} if isinstance(agent, str) else convert_to_builtins(agent)
    if not (isinstance(reference, dict) and isinstance(reference.get("id"), str) and reference["id"].strip()):
        raise ValueError("agent must be the id of an agent, or a dict with that `id`.")
    if "created_at" in reference:
        reference = {name: reference.get(name) for name in _REFERENCE_FIELDS}
    if reference.get("version") is None:
        reference.pop("version", None)
    reference_type = reference.setdefault("type", "agent")
    if reference_type not in ("agent", "agent_with_overrides"):
        raise ValueError(f"agent['type'] must be 'agent' or 'agent_with_overrides', got {reference_type!r}.")
    known_names = _REFERENCE_FIELDS + (OVERRIDE_FIELDS if reference_type == "agent_with_overrides" else ())
    for name in sorted(reference.keys() - known_names):
        advice = " Set its type to 'agent_with_overrides'." if name in OVERRIDE_FIELDS else ""
        raise TypeError(f"agent has no field {name!r}.{advice or format_suggestion(name, known_names)}")
    if len(reference.get("system") or "") > _MAX_SYSTEM_LENGTH:
        raise ValueError(f"agent['system'] is over the limit of {_MAX_SYSTEM_LENGTH:,} characters.")
    return reference


def _check_field_names(names: Collection[str]) -> None:
    for name in sorted(set(names) - _FIELD_TYPES.keys()):
        if name in OVERRIDE_FIELDS:
            raise TypeError(
                f"{name}= is a field of the agent. Pass agent={{'type': 'agent_with_overrides', 'id': ..., "
                f"{name!r}: ...}}."
            )
        raise TypeError(
            f"Unexpected keyword {name}=.{format_suggestion(name, [*_FIELD_TYPES, 'files'])} A session's fields are "
            f"{', '.join(_FIELD_TYPES)}. Pass a newer field in extra_body=."
        )


def _check_metadata(metadata: JsonObject) -> None:
    if len(metadata) > MAX_METADATA_KEYS:
        raise ValueError(f"metadata has {len(metadata)} keys. The limit is {MAX_METADATA_KEYS}.")
    if MARK_KEY in metadata:
        raise ValueError(f"The metadata key {MARK_KEY!r} is reserved for this library. Use another key.")
    for key, value in metadata.items():
        if not (isinstance(key, str) and 0 < len(key) <= _MAX_KEY_LENGTH):
            raise ValueError(f"A metadata key must be a str of 1 to {_MAX_KEY_LENGTH} characters, got {key!r:.80}.")
        if not isinstance(value, str):
            raise TypeError(f"metadata[{key!r}] must be a str, got {type(value).__name__}.")
        if len(value) > _MAX_VALUE_LENGTH:
            raise ValueError(f"metadata[{key!r}] has {len(value)} characters. The limit is {_MAX_VALUE_LENGTH}.")


def _check_budget(budget: JsonObject | None) -> None:
    match budget:
        case {"type": "limit", "max_list_cost": {"amount": str(cents), "currency": str()}} if re.fullmatch(
            "[1-9][0-9]*", cents
        ):
            pass
        case {}:
            raise ValueError(f"budget must have the form {_BUDGET_EXAMPLE}, where amount is whole cents above zero.")
