"""The request handler of each route."""

import re
from collections.abc import Callable

from .._scripts.agent import Script
from .._scripts.primary_runner import Grader
from .._scripts.script_driver import ScriptDriver
from .._state.catalog import RESTRICTING_FIELDS, Catalog, apply_agent_changes, patch_metadata
from .._state.files import FileStore
from .._state.paginator import Paginator, parse_time_window, parse_timestamp
from .._state.protocol import HttpError, JsonObject, Request, reject_malformed_input, require
from .._state.resources import build_resource
from .._state.runtime import SimRuntime
from .._state.session import SimSession
from .._state.streams import Stream
from .._state.threads import SimThread
from .event_rules import validate_event_rules
from .event_validator import EventValidator
from .faults import Faults
from .file_endpoints import FileEndpoints
from .messages import Messages

_MAX_MOUNTED_FILES = 500
ENVIRONMENT_KEY = "simulated-environment-key"
"""The credential of a self-hosted worker, the only one that may send `user.tool_result`."""


def _parse_status_filter(request: Request) -> Callable[[str], bool]:
    statuses = request.query.get("statuses[]")
    require({*(statuses or ())} <= {"idle", "running", "rescheduling", "terminated"}, "unknown status")
    return lambda status: not statuses or status in statuses


class Endpoints:
    def __init__(self, runtime: SimRuntime, *, enforce_definitions: bool) -> None:
        self.runtime = runtime
        self._enforce_definitions = enforce_definitions
        self.catalog = Catalog(runtime)
        self._file_store = FileStore(runtime)
        self.files = FileEndpoints(self._file_store)
        self.messages = Messages(runtime)
        self.streams: dict[Stream, None] = {}
        self.faults = Faults(runtime, self.streams)
        self.sessions: dict[str, SimSession] = {}
        self.scripts: dict[str, tuple[Script, Grader]] = {}
        """The script and grader by agent id, by agent name, and under "*" for any other agent."""
        self._paginator: Paginator[SimSession] = Paginator(runtime)
        self._validators: dict[str, EventValidator] = {}

    @reject_malformed_input()
    def add_session(self, body: JsonObject, primary_id: str | None = None, *, id: str | None = None) -> SimSession:
        require(id not in self.sessions, "a session with this id exists")
        environment = self.catalog.get_environment(body["environment_id"])
        file_count = sum(params["type"] == "file" for params in body.get("resources", ()))
        require(file_count <= _MAX_MOUNTED_FILES, f"a session can mount at most {_MAX_MOUNTED_FILES} files")
        now = self.runtime.generate_timestamp()
        fields = {
            "agent": self.catalog.build_snapshot(body["agent"]),
            "environment_id": environment["id"],
            "title": body.get("title"),
            "metadata": patch_metadata({}, body.get("metadata")),
            "budget": self._validate_budget(body.get("budget")),
            "async_tools": body.get("async_tools", {"type": "disabled"}),
            "resources": [build_resource(self.runtime, params) for params in body.get("resources", ())],
            "vault_ids": body.get("vault_ids") or [],
            "archived_at": None,
            "created_at": now,
            "updated_at": now,
        }
        self_hosted = environment["config"]["type"] == "self_hosted"
        session = SimSession(
            self.runtime, fields, self._file_store, self_hosted=self_hosted, primary_id=primary_id, id=id
        )
        session.unspecified_fields = self.catalog.get_unspecified_fields(session.fields["agent"])
        if not self._enforce_definitions:
            session.unspecified_fields = {agent_id: {*RESTRICTING_FIELDS} for agent_id in session.unspecified_fields}
        if isinstance(body["agent"], dict):
            self._mark_specified(session, body["agent"])
        self.sessions[session.id] = session
        self._validators[session.id] = EventValidator(session)
        self._paginator.add_item(parse_timestamp(now), session)
        return session

    def find_session(self, session_id: str) -> SimSession:
        require(session_id in self.sessions and not self.sessions[session_id].deleted, "no such session", 404)
        return self.sessions[session_id]

    def find_thread(self, session_id: str, thread_id: str) -> SimThread:
        threads = self.find_session(session_id).threads
        require(thread_id in threads and threads[thread_id].is_announced, "no such thread", 404)
        return threads[thread_id]

    def register_script(self, key: str, script: Script, grader: Grader) -> None:
        self.scripts[key] = script, grader

    def find_script(self, agent: JsonObject) -> tuple[Script, Grader] | None:
        return self.scripts.get(agent["id"]) or self.scripts.get(agent["name"]) or self.scripts.get("*")

    def create_session(self, request: Request) -> JsonObject:
        return self.start_session(request.body, self.find_script).serialize_object()

    def start_session(
        self, body: JsonObject, find_script: Callable[[JsonObject], tuple[Script, Grader] | None], id: str | None = None
    ) -> SimSession:
        if initial_events := body.get("initial_events"):
            validate_event_rules(initial_events, 50)
            other_types = [event["type"] for event in initial_events if event["type"] != "user.message"]
            require(other_types in ([], ["user.define_outcome"]), "initial_events takes messages and one outcome")
        session = self.add_session(body, id=id)
        if script_and_grader := find_script(session.fields["agent"]):
            session.set_driver(ScriptDriver(session, *script_and_grader))
        if initial_events:
            session.stored_status = "running"
            self._validators[session.id].accept_events(initial_events)
        return session

    def list_sessions(self, request: Request) -> JsonObject:
        has_status = _parse_status_filter(request)
        start_time, end_time = parse_time_window(request)
        require(
            request.get_param("include_archived") in (None, "true", "false"), "include_archived must be true or false"
        )
        include_archived = request.get_param("include_archived") == "true"
        deployment_id = request.get_param("deployment_id")  # No simulated session belongs to a deployment.
        memory_store_id = request.get_param("memory_store_id")
        agent_id = request.get_param("agent_id")
        version = request.get_param("agent_version")
        require(version is None or version.isdecimal(), "agent_version must be an integer")

        def is_listed(time: float, session: SimSession) -> bool:
            agent = session.fields["agent"]
            return (
                not (session.deleted or deployment_id)
                and (include_archived or not session.fields["archived_at"])
                and start_time < time < end_time
                and has_status(session.stored_status)
                and agent_id in (None, agent["id"])
                and (agent_id is None or version in (None, str(agent["version"])))
                and memory_store_id
                in (None, *(resource.get("memory_store_id") for resource in session.fields["resources"]))
            )

        return self._paginator.get_page(
            request, is_listed, SimSession.serialize_object, order="desc", is_bidirectional=True
        )

    def get_session(self, request: Request, session_id: str) -> JsonObject:
        return self.find_session(session_id).serialize_object()

    def update_session(self, request: Request, session_id: str) -> JsonObject:
        session = self.find_session(session_id)
        body = request.body
        require(session.status != "terminated", "the session has ended")
        require("vault_ids" not in body, "vault_ids cannot be updated")
        changes = {"title": body["title"]} if "title" in body else {}
        if "metadata" in body:
            changes["metadata"] = patch_metadata(session.fields["metadata"], body["metadata"])
        if body.get("agent"):
            require(not session.open_runs, "a workflow run is open", code="workflow_run_open")
            require(session.status == "idle", "the agent can be changed only while the session is idle")
            changes["agent"] = apply_agent_changes(session.fields["agent"], body["agent"], ("tools", "mcp_servers"))
        if "budget" in body:
            changes["budget"] = self._validate_budget_update(session, body["budget"])
        self._mark_specified(session, body.get("agent", {}))
        if changes := {key: value for key, value in changes.items() if value != session.fields[key]}:
            session.fields |= changes | {"updated_at": self.runtime.generate_timestamp()}
            session.emit({"type": "session.updated", **changes})
        if "budget" in changes:
            session.driver.handle_budget_change()
        return session.serialize_object()

    def archive_session(self, request: Request, session_id: str) -> JsonObject:
        session = self._get_idle_session(session_id)
        if session.fields["archived_at"]:
            require(not self.runtime.quirks.refuse_second_archive, "the session is already archived")
        else:
            session.archive()
        return session.serialize_object()

    def delete_session(self, request: Request, session_id: str) -> JsonObject:
        self._get_idle_session(session_id).delete(silently=self.runtime.quirks.silent_delete)
        return {"id": session_id, "type": "session_deleted"}

    def send_events(self, request: Request, session_id: str) -> JsonObject:
        validator = self._validators[self.find_session(session_id).id]
        events = request.body["events"]
        has_worker_result = any(event.get("type") == "user.tool_result" for event in request.events)
        require(not has_worker_result or request.credential == ENVIRONMENT_KEY, "needs an environment key", 403)
        validator.validate_events(events)
        self.faults.validate_results(events)
        response_events = validator.accept_events(events, swallow=self.faults.should_swallow_answers(events))
        if self.runtime.quirks.send_reply == "other_ids":
            response_events = [event | {"id": self.runtime.generate_id("sevt")} for event in response_events]
        return {} if self.runtime.quirks.send_reply == "empty" else {"data": response_events}

    def list_events(self, request: Request, session_id: str) -> JsonObject:
        require("session.deleted" not in request.query.get("types[]", ()), "session.deleted is not stored")
        return self.find_session(session_id).primary.list_events(request)

    def stream_events(self, request: Request, session_id: str) -> Stream:
        return self._open_stream(request, self.find_session(session_id).primary)

    def list_threads(self, request: Request, session_id: str) -> JsonObject:
        has_status = _parse_status_filter(request)
        paginator = self.find_session(session_id).thread_paginator
        return paginator.get_page(request, lambda _, thread: has_status(thread.status), SimThread.serialize_object)

    def get_thread(self, request: Request, session_id: str, thread_id: str) -> JsonObject:
        return self.find_thread(session_id, thread_id).serialize_object()

    def archive_thread(self, request: Request, session_id: str, thread_id: str) -> JsonObject:
        session = self.find_session(session_id)
        thread = self.find_thread(session_id, thread_id)
        require(thread.parent_id, "the primary thread cannot be archived")
        if thread.archived_at:
            require(not self.runtime.quirks.refuse_second_archive, "the thread is already archived")
            return thread.serialize_object()
        require(thread.run_id not in session.open_runs, "its workflow run is open", code="workflow_run_open")
        require(thread.status in ("idle", "terminated"), "only an idle thread can be archived")
        thread.archived_at = self.runtime.generate_timestamp()
        if thread.status != "terminated":
            session.driver.terminate_thread(thread)
        return thread.serialize_object()

    def list_thread_events(self, request: Request, session_id: str, thread_id: str) -> JsonObject:
        return self.find_thread(session_id, thread_id).list_events(request)

    def stream_thread(self, request: Request, session_id: str, thread_id: str) -> Stream:
        return self._open_stream(request, self.find_thread(session_id, thread_id))

    def create_agent(self, request: Request) -> JsonObject:
        return self.catalog.create_agent(request.body)

    @reject_malformed_input()
    def get_agent(self, request: Request, agent_id: str) -> JsonObject:
        version = request.get_param("version")
        return self.catalog.get_agent(agent_id, None if version is None else int(version))

    def update_agent(self, request: Request, agent_id: str) -> JsonObject:
        return self.catalog.update_agent(agent_id, request.body)

    def create_environment(self, request: Request) -> JsonObject:
        return self.catalog.create_environment(request.body)

    def _mark_specified(self, session: SimSession, overrides: JsonObject) -> None:
        if self._enforce_definitions:
            session.unspecified_fields[session.fields["agent"]["id"]] -= overrides.keys()

    def _get_idle_session(self, session_id: str) -> SimSession:
        session = self.find_session(session_id)
        require({session.status, session.stored_status} <= {"idle", "terminated"}, "the session is running")
        is_blocked = session.open_runs and self.runtime.quirks.open_runs_block_archive
        require(not is_blocked, "a workflow run is open", code="workflow_run_open")
        return session

    @reject_malformed_input()
    def _validate_budget(self, budget: JsonObject | None) -> JsonObject | None:
        if budget is not None:
            require(re.fullmatch("[1-9][0-9]*", budget["max_list_cost"]["amount"]), "a budget is in whole US cents")
        return budget

    def _validate_budget_update(self, session: SimSession, budget: JsonObject | None) -> JsonObject | None:
        if budget is None:
            return None
        self._validate_budget(budget)
        if not session.fields["budget"]:
            reason = "budget_create_only"
        elif int(budget["max_list_cost"]["amount"]) <= session.usage.cents:
            reason = "budget_not_raised"
        else:
            return budget
        raise HttpError(reason, code=reason if self.runtime.quirks.budget_error_codes else None)

    def _open_stream(self, request: Request, thread: SimThread) -> Stream:
        quirks = self.runtime.quirks
        previews = request.query.get("event_deltas[]", [])
        are_previews_valid = {*previews} <= {"agent.message", "agent.thinking"} and len(previews) <= 100
        require(are_previews_valid, "event_deltas takes agent.message and agent.thinking")
        require(self.runtime.get_time() >= thread.reachable_at, "no such thread", 404)
        require(quirks.max_streams is None or len(self.streams) < quirks.max_streams, "too many streams", 429)
        terminated_behavior = quirks.dead_streams if thread.status == "terminated" else None
        require(terminated_behavior != "refused", "there is nothing more to stream")

        def remove_stream(stream: Stream) -> None:
            self.streams.pop(stream, None)
            thread.streams.pop(stream, None)

        stream = Stream(self.runtime, thread.session_id, thread.id, previews, remove_stream)
        self.streams[stream] = None
        thread.streams[stream] = None
        self.faults.schedule_stream_fault(stream)
        if terminated_behavior == "closed":
            stream.cut()
        return stream
