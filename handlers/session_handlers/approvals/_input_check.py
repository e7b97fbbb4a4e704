"""Checks changed input against a stored JSON Schema, so that a process without a router reports most errors at once.

The router's check, with the tool's own types and the approvers, is the one that counts.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

lazy import jsonschema
lazy import referencing
lazy import referencing.exceptions

from session_router import Allow

_KEYWORDS_WITHOUT_VALUES = ("required", "additionalProperties")
_MAX_ERROR_LENGTH = 500
_MAX_INPUT_BYTES = 4 * 2**20
_MAX_INPUT_DEPTH = 64


def copy_updated_input(updated_input: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return a copy that is safe to store. Every listing must be able to decode it."""
    copied = Allow(updated_input=updated_input).updated_input
    if len(json.dumps(copied)) > _MAX_INPUT_BYTES:
        raise ValueError(f"updated_input exceeds {_MAX_INPUT_BYTES:,} bytes as JSON.")
    level: list[Any] = [copied]
    for _ in range(_MAX_INPUT_DEPTH + 1):
        containers = (value for value in level if isinstance(value, dict | list))
        level = [item for value in containers for item in (value.values() if isinstance(value, dict) else value)]
    if level:
        raise ValueError(f"updated_input is nested more than {_MAX_INPUT_DEPTH} levels deep.")
    return copied


def find_schema_error(value: Any, schema: dict[str, Any]) -> str | None:
    """Return a violation of `schema`. It names the field, but does not quote its value."""
    draft = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    validator = draft(schema, registry=referencing.Registry())  # the default registry fetches URLs
    try:
        # The keywords that compare floats or run regular expressions may be stricter here than in the router.
        errors = (error for error in validator.iter_errors(value) if error.validator not in ("multipleOf", "pattern"))
        error = next(errors, None)
    except re.error, RecursionError, referencing.exceptions.Unresolvable:
        return None
    if error is None:
        return None
    expected = f"expected {json.dumps({str(error.validator): error.validator_value})}"
    message = error.message if error.validator in _KEYWORDS_WITHOUT_VALUES else expected
    return f"at `{error.json_path}`, {message}"[:_MAX_ERROR_LENGTH]
