"""Builds the create-session request for a router. It reads agents, and creates nothing."""

import copy
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from attrs import frozen

from .._core.session_labels import MARK_KEY, format_mark
from .._core.session_state import SessionState
from .._handler_api.content import JsonObject
from .._handler_api.context import Context
from .._handler_api.detached_session import create_detached_session
from .._handler_api.reachability import check_approver, iter_subagents
from .._handler_api.registry import Registry, get_routes
from .._handler_api.session_draft import SessionDraft
from .._handler_api.signature_checks import is_async
from .._http.client import Client
from .._http.options import RequestOptions
from .._store.store import Store
from ..errors import WiringError
from .agent_tools import add_custom_tools, check_tool_count, convert_to_params, require_confirmations
from .concurrency import run_concurrently
from .fields import OVERRIDE_FIELDS, parse_agent_reference, parse_fields
from .uploads import Files, Upload, parse_files

_MAX_CONCURRENT_READS = 20


@frozen
class CreateRequest:
    """A validated request. `options.body` has neither the mark nor the resources of `uploads`."""

    options: RequestOptions
    uploads: list[Upload]

    @property
    def body(self) -> JsonObject:
        return self.options.body or {}


async def build_create_request(
    router: Registry,
    client: Client,
    *,
    agent: object,
    environment_id: str,
    files: Files = (),
    fields: Mapping[str, Any],
    store: Store,
    provided: Sequence[object],
    external_id: str | None = None,
) -> CreateRequest:
    """Validate the arguments, and give the session the router's tools and the permissions that its handlers need."""
    reference = parse_agent_reference(agent)
    request = CreateRequest(parse_fields(environment_id, fields), [])
    request.uploads.extend(parse_files(files, request.body.get("resources", ())))
    routes = get_routes(router)
    routes.check_gates()
    definitions = router.tool_definitions()
    inspects_agents = bool(routes.agent_checks or routes.session_checks or routes.create_hooks)
    # Before an upload, the read also shows that the agent exists.
    if not (definitions or inspects_agents or request.uploads):
        request.body["agent"] = reference
        return request

    headers = {name: value for name, value in request.options.headers.items() if value is not None}
    stored_agent = await client.get_agent(reference["id"], version=reference.get("version"), extra_headers=headers)
    resolved = stored_agent | {name: reference[name] for name in OVERRIDE_FIELDS if name in reference}
    resolved["tools"] = [convert_to_params(tool) for tool in resolved.get("tools") or ()]
    original_tools = copy.deepcopy(resolved["tools"])
    add_custom_tools(resolved, definitions)
    if inspects_agents:
        await _expand_subagents(client, resolved, headers)
    require_confirmations(resolved, routes)
    metadata = MappingProxyType(request.body.get("metadata", {}))
    draft = SessionDraft(
        agent=MappingProxyType(resolved), metadata=metadata, title=request.body.get("title"), external_id=external_id
    )
    ctx = _create_draft_context(draft, resolved, definitions, store, provided)
    for hook in routes.create_hooks:
        if is_async(hook.function):
            await hook.function(draft, ctx)
        else:
            hook.function(draft)
    check_tool_count(resolved)
    try:
        for check in routes.agent_checks:
            check.function(resolved)
        for session_check in routes.session_checks:
            await session_check.function(resolved, ctx)
        for approver in routes.approvers:  # an attach accepts `auto`, because it cannot choose the permissions
            check_approver(approver.name, approver.filter, routes.tools, resolved, trusts_auto=False)
    except WiringError as error:
        if any(member.get("id", resolved["id"]) != resolved["id"] for member in iter_subagents(resolved)):
            error.add_note("A session cannot override the tools of a predefined subagent. Update that agent itself.")
        raise
    # The version is pinned, as the tools were derived from it and an override replaces the whole list.
    request.body["agent"] = reference | {"version": stored_agent["version"]}
    if resolved["tools"] != original_tools or reference.get("tools"):
        request.body["agent"] |= {"type": "agent_with_overrides", "tools": resolved["tools"]}
    return request


def _create_draft_context(
    draft: SessionDraft, agent: JsonObject, definitions: list[JsonObject], store: Store, provided: Sequence[object]
) -> Context:
    state = SessionState()
    metadata = {**draft.metadata, MARK_KEY: format_mark("", draft.external_id or "")}
    state.record_session({"agent": agent, "title": draft.title, "metadata": metadata})
    schemas = {definition["name"]: definition["input_schema"] for definition in definitions}
    return Context(
        create_detached_session("", state), state.threads.primary, store, "", provided, draft_schemas=schemas
    )


async def _expand_subagents(client: Client, agent: JsonObject, headers: Mapping[str, str]) -> None:
    """Replace the references in the agent's rosters with definitions, as in a session object."""
    members_by_version: dict[tuple[str, int | None], list[JsonObject]] = {}
    for member in iter_subagents(agent):
        is_same_agent = member.get("id") == agent["id"] and member.get("version") in (None, agent["version"])
        if is_same_agent or member.get("type") == "self":
            member |= agent | {"multiagent": None}  # shares the list of tools, because overrides apply to a copy
        elif "id" in member:
            members_by_version.setdefault((member["id"], member.get("version")), []).append(member)

    async def read_subagent(key: tuple[str, int | None]) -> None:
        subagent = await client.get_agent(key[0], version=key[1], extra_headers=headers)
        for member in members_by_version[key]:
            member |= subagent

    await run_concurrently(read_subagent, members_by_version, limit=min(len(members_by_version), _MAX_CONCURRENT_READS))
