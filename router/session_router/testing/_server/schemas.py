"""The request bodies and query parameters that each route accepts, in the notation of `validation.Schema`.

They mirror the parameter types of the official SDK, and a test compares the two.
"""

from .._state.catalog import PACKAGE_MANAGERS
from .._state.validation import Schema

_OPTIONAL_STRING = (str, None)
_OPTIONAL_BOOLEAN = (bool, None)
_OPTIONAL_STRINGS = ([str], None)
_METADATA_PATCH = ({str: _OPTIONAL_STRING}, None)


def _build_variants(*type_names: str) -> Schema:
    return tuple({"type": type_name} for type_name in type_names)


# Events

_TEXT = {"type": "text", "text": str}
_SOURCE = (
    {"type": "base64", "data": str, "media_type": str},
    {"type": "url", "url": str},
    {"type": "file", "file_id": str},
)
_IMAGE = {"type": "image", "source": _SOURCE}
_DOCUMENT = {
    "type": "document",
    "source": (_SOURCE, {"type": "text", "data": str, "media_type": "text/plain"}),
    "context?": _OPTIONAL_STRING,
    "title?": _OPTIONAL_STRING,
}
_SEARCH_RESULT = {
    "type": "search_result",
    "citations": {"enabled": bool},
    "content": [_TEXT],
    "source": str,
    "title": str,
}
# The SDK's types omit session_thread_id on answers. The service accepts it, and routes by the call id.
_THREAD_ID = {"session_thread_id?": _OPTIONAL_STRING}
_RESULT = {"content?": [(_TEXT, _IMAGE, _DOCUMENT, _SEARCH_RESULT)], "is_error?": _OPTIONAL_BOOLEAN, **_THREAD_ID}
_USER_MESSAGE = {"type": "user.message", "content": [(_TEXT, _IMAGE, _DOCUMENT, {"type": "redacted"})]}
_DEFINE_OUTCOME = {
    "type": "user.define_outcome",
    "description": str,
    "rubric": ({"type": "file", "file_id": str}, {"type": "text", "content": str}),
    "max_iterations?": (int, None),
}
_EVENT = (
    _USER_MESSAGE,
    _DEFINE_OUTCOME,
    {"type": "user.interrupt", **_THREAD_ID},
    {
        "type": "user.tool_confirmation",
        "tool_use_id": str,
        "result": ("allow", "deny"),
        "deny_message?": _OPTIONAL_STRING,
        **_THREAD_ID,
    },
    {"type": "user.custom_tool_result", "custom_tool_use_id": str, **_RESULT},
    {"type": "user.tool_result", "tool_use_id": str, **_RESULT},
    {"type": "system.message", "content": [_TEXT]},
)
SEND_EVENTS: Schema = {"events": [_EVENT]}

# Tools

_PERMISSION_POLICY = (_build_variants("always_allow", "always_ask", "auto"), None)
_TOOL_CONFIG = {"enabled?": _OPTIONAL_BOOLEAN, "permission_policy?": _PERMISSION_POLICY}
_DOMAINS = {"allowed_domains?": [str], "blocked_domains?": [str]}
_ALL_OR_NONE = ("all", "none", _build_variants("all", "none"), None)
_TOOL_REFERENCES = [{"type": "tool_reference", "name": str}]
_URL_SOURCE = (_ALL_OR_NONE, {"type": "only", "tools": _TOOL_REFERENCES}, {"type": "except", "tools": _TOOL_REFERENCES})
_URL_SOURCES = {"client_tool_results?": _URL_SOURCE, "server_tool_results?": _URL_SOURCE, "user_input?": _ALL_OR_NONE}
_USER_LOCATION = {"type": "approximate"} | dict.fromkeys(
    ("city?", "country?", "region?", "timezone?"), _OPTIONAL_STRING
)
_BUILTIN_OPTIONS: dict[str, Schema] = {
    **{name: {} for name in ("bash", "edit", "read", "write", "glob", "grep")},
    "web_fetch": {**_DOMAINS, "max_content_tokens?": (int, None), "url_sources?": (_URL_SOURCES, None)},
    "web_search": {**_DOMAINS, "user_location?": (_USER_LOCATION, None)},
}
_BUILTIN_CONFIG = tuple(
    {"name": name, "type?": name, **_TOOL_CONFIG, **options} for name, options in _BUILTIN_OPTIONS.items()
)
_TOOL = (
    {"type": "agent_toolset_20260401", "configs?": [_BUILTIN_CONFIG], "default_config?": (_TOOL_CONFIG, None)},
    {
        "type": "mcp_toolset",
        "mcp_server_name": str,
        "configs?": [{"name": str, **_TOOL_CONFIG}],
        "default_config?": (_TOOL_CONFIG, None),
    },
    {"type": "custom", "name": str, "description": str, "input_schema": dict, "permission_policy?": _PERMISSION_POLICY},
)
_MCP_SERVER = {"type": "url", "name": str, "url": str}

# Agents

_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_MODEL = (
    str,
    {
        "id": str,
        "effort?": (_EFFORTS, _build_variants(*_EFFORTS), None),
        "inference_geo?": _OPTIONAL_STRING,
        "speed?": ("standard", "fast", None),
    },
)
_SKILL = tuple({"type": source, "skill_id": str, "version?": _OPTIONAL_STRING} for source in ("anthropic", "custom"))
_AGENT_REFERENCE = (str, {"type": "agent", "id": str, "version?": int})
_PREDEFINED_AGENT = (_AGENT_REFERENCE, {"type": "self"})
_ROSTER = (
    {
        "type": "enabled",
        "inline_agents?": (_build_variants("enabled", "disabled"), None),
        "predefined_agents?": ([_PREDEFINED_AGENT], None),
    },
    {"type": "disabled"},
    None,
)
_MULTIAGENT = (
    {"type": "coordinator", "agents": [(_PREDEFINED_AGENT, {"type": "advisor", "model": str})]},
    {
        "type": "multiagent_20261001",
        "advisor?": ({"type": "enabled", "model": str}, {"type": "disabled"}, None),
        "subagents?": _ROSTER,
        "workflows?": _ROSTER,
    },
    None,
)
_AGENT_SETTINGS = {
    "description?": _OPTIONAL_STRING,
    "execution_identity?": ({"type": "aws_role", "role_arn": str}, {"type": "service_account"}, None),
    "multiagent?": _MULTIAGENT,
    "system?": _OPTIONAL_STRING,
}
_AGENT_LISTS = {"mcp_servers?": [_MCP_SERVER], "skills?": [_SKILL], "tools?": [_TOOL]}
_NULLABLE_AGENT_LISTS = {name: (schema, None) for name, schema in _AGENT_LISTS.items()}
CREATE_AGENT: Schema = {"name": str, "model": _MODEL, "metadata?": {str: str}, **_AGENT_SETTINGS, **_AGENT_LISTS}
UPDATE_AGENT: Schema = {
    "name?": str,
    "model?": _MODEL,
    "metadata?": _METADATA_PATCH,
    "version?": int,
    **_AGENT_SETTINGS,
    **_NULLABLE_AGENT_LISTS,
}

# Sessions

_AGENT_WITH_OVERRIDES = {
    "type": "agent_with_overrides",
    "id": str,
    "version?": int,
    "model?": _MODEL,
    "system?": _OPTIONAL_STRING,
    **_NULLABLE_AGENT_LISTS,  # the documentation says that null clears a list; the SDK's types omit null
}
_BUDGET = {"type": "limit", "max_list_cost": {"amount": str, "currency": "USD"}}
_RESOURCE = (
    {
        "type": "github_repository",
        "url": str,
        "authorization_token?": str,
        "checkout?": ({"type": "branch", "name": str}, {"type": "commit", "sha": str}, None),
        "mount_path?": _OPTIONAL_STRING,
    },
    {"type": "file", "file_id": str, "mount_path?": _OPTIONAL_STRING},
    {
        "type": "memory_store",
        "memory_store_id": str,
        "access?": ("read_write", "read_only", None),
        "instructions?": _OPTIONAL_STRING,
    },
)
CREATE_SESSION: Schema = {
    "agent": (_AGENT_REFERENCE, _AGENT_WITH_OVERRIDES),
    "environment_id": str,
    "async_tools?": _build_variants("enabled", "disabled"),
    "budget?": _BUDGET,
    "initial_events?": [(_USER_MESSAGE, _DEFINE_OUTCOME)],
    "metadata?": {str: str},
    "resources?": [_RESOURCE],
    "title?": _OPTIONAL_STRING,
    "vault_ids?": [str],
}
UPDATE_SESSION: Schema = {
    "agent?": {"mcp_servers?": [_MCP_SERVER], "tools?": [_TOOL]},
    "budget?": (_BUDGET, None),
    "metadata?": _METADATA_PATCH,
    "title?": _OPTIONAL_STRING,
    "vault_ids?": [str],
}

# Environments

_LIMITED_NETWORK = {
    "type": "limited",
    "allow_mcp_servers?": _OPTIONAL_BOOLEAN,
    "allow_package_managers?": _OPTIONAL_BOOLEAN,
    "allowed_hosts?": _OPTIONAL_STRINGS,
}
_CLOUD_CONFIG = {
    "type": "cloud",
    "networking?": ({"type": "unrestricted"}, _LIMITED_NETWORK, None),
    "packages?": ({"type?": "packages", **{f"{manager}?": _OPTIONAL_STRINGS for manager in PACKAGE_MANAGERS}}, None),
}
CREATE_ENVIRONMENT: Schema = {
    "name": str,
    "config?": (_CLOUD_CONFIG, {"type": "self_hosted"}, None),
    "description?": _OPTIONAL_STRING,
    "metadata?": {str: str},
    "scope?": ("organization", "account", None),
}

# Messages: only the top-level field names. `Messages` validates the values that it reads.

_MESSAGE_OPTIONS = (
    *("billing_policy", "cache_control", "compaction", "container", "context_management", "diagnostics"),
    *("fallback_credit_token", "fallbacks", "inference_geo", "mcp_servers", "metadata", "output_config", "resumption"),
    *("server_timeout_minutes", "service_tier", "speed", "stop_sequences", "stream", "system", "thinking", "thread"),
    *("tool_choice", "tools"),
    *("temperature", "top_k", "top_p"),  # only in API version 2023-06-01, so absent from the SDK's types
)
CREATE_MESSAGE: Schema = {"model": str, "max_tokens": int, "messages": [dict]} | {
    f"{name}?": object for name in _MESSAGE_OPTIONS
}

# Query parameters

PAGE_QUERY = ("limit", "page")
_TIME_QUERY = ("order", "created_at[gt]", "created_at[gte]", "created_at[lt]", "created_at[lte]")
LIST_EVENTS_QUERY = (*PAGE_QUERY, *_TIME_QUERY, "types[]")
LIST_THREADS_QUERY = (*PAGE_QUERY, "statuses[]")
LIST_SESSIONS_QUERY = (
    *PAGE_QUERY,
    *_TIME_QUERY,
    *("agent_id", "agent_version", "deployment_id", "include_archived", "memory_store_id", "statuses[]"),
)
LIST_FILES_QUERY = (*PAGE_QUERY, "ids[]", "scope_id")
STREAM_QUERY = ("event_deltas[]",)
GET_AGENT_QUERY = ("version",)
