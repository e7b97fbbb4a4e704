"""The fields that each route accepts are those of the installed SDK's parameter types, at every depth."""

import collections.abc
import types
from typing import Annotated, Literal, NotRequired, Required, Union, get_args, get_origin, get_type_hints

import pytest
from anthropic.types import beta
from anthropic.types.beta import sessions
from anthropic.types.beta.sessions import threads
from typing_extensions import is_typeddict

from session_router.testing._server.file_endpoints import UPLOAD_FIELDS
from session_router.testing._server.gateway import ROUTES
from session_router.testing._state.validation import flatten_union

NON_BODY_PARAMETERS = {"betas", "session_id", "workspace_id", "user_profile_id"}  # headers and path parameters


def collect_sdk_paths(annotation, path=""):
    """Each field's path. An object with a constant `type` has it in its path."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Annotated, Required, NotRequired):
        return collect_sdk_paths(arguments[0], path)
    if origin in (Union, types.UnionType, list, collections.abc.Iterable, collections.abc.Sequence):
        return {field_path for argument in arguments for field_path in collect_sdk_paths(argument, path)}
    if not is_typeddict(annotation) or path.endswith(".input_schema"):
        return set()
    fields = get_type_hints(annotation)
    if not path:
        fields = {name: hint for name, hint in fields.items() if name not in NON_BODY_PARAMETERS}
    if get_origin(fields.get("type")) is Literal:
        path += f"<{get_args(fields['type'])[0]}>"
    return {
        field_path
        for name, hint in fields.items()
        for field_path in {f"{path}.{name}", *collect_sdk_paths(hint, f"{path}.{name}")}
    }


def collect_schema_paths(schema, path=""):
    if isinstance(schema, tuple | list):
        return {
            field_path for variant in flatten_union(tuple(schema)) for field_path in collect_schema_paths(variant, path)
        }
    if not isinstance(schema, dict) or str in schema:
        return set()
    fields = {name.removesuffix("?"): value for name, value in schema.items()}
    if "type" in fields:
        path += f"<{fields['type']}>"
    return {
        field_path
        for name, value in fields.items()
        for field_path in {f"{path}.{name}", *collect_schema_paths(value, f"{path}.{name}")}
    }


BODY_TYPES = {
    "POST /v1/sessions": beta.SessionCreateParams,
    "POST /v1/sessions/*": beta.SessionUpdateParams,
    "POST /v1/sessions/*/events": sessions.EventSendParams,
    "POST /v1/agents": beta.AgentCreateParams,
    "POST /v1/agents/*": beta.AgentUpdateParams,
    "POST /v1/environments": beta.EnvironmentCreateParams,
}
QUERY_TYPES = {
    "GET /v1/sessions": beta.SessionListParams,
    "GET /v1/sessions/*/events": sessions.EventListParams,
    "GET /v1/sessions/*/events/stream": sessions.EventStreamParams,
    "GET /v1/sessions/*/threads": sessions.ThreadListParams,
    "GET /v1/sessions/*/threads/*/events": threads.EventListParams,
    "GET /v1/sessions/*/threads/*/stream": threads.EventStreamParams,
    "GET /v1/files": beta.FileListParams,
    "GET /v1/agents/*": beta.AgentRetrieveParams,
}


@pytest.mark.parametrize("route", BODY_TYPES)
def test_body_fields_match_the_sdk(route):
    sdk_paths = collect_sdk_paths(BODY_TYPES[route])
    schema_paths = collect_schema_paths(ROUTES[route].body)
    assert sdk_paths - schema_paths == set()
    assert {path for path in schema_paths - sdk_paths if not path.endswith(".session_thread_id")} == set()


@pytest.mark.parametrize("route", QUERY_TYPES)
def test_query_parameters_match_the_sdk(route):
    names = {name.removesuffix("[]").replace("[", "_").removesuffix("]") for name in ROUTES[route].query}
    assert names == get_type_hints(QUERY_TYPES[route]).keys() - NON_BODY_PARAMETERS


def test_upload_fields_match_the_sdk():
    assert get_type_hints(beta.FileUploadParams).keys() - NON_BODY_PARAMETERS == UPLOAD_FIELDS


def test_message_fields_match_the_sdk():
    sdk_names = beta.message_create_params.MessageCreateParamsStreaming.__annotations__.keys() - NON_BODY_PARAMETERS
    names = {name.removesuffix("?") for name in ROUTES["POST /v1/messages"].body}
    assert names ^ sdk_names == {"temperature", "top_k", "top_p"}  # only in API version 2023-06-01
