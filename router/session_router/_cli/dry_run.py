"""Replays a recording's calls against a router on a simulated session, so that tools and observers can run.

The recorded events are emitted regardless of the router's answers, so no answer can block the replay.
"""

import contextlib
from collections.abc import Sequence

import anyio
from attrs import define, evolve

from session_handlers.approvals._request_handlers import RequestHandlers

from .. import Answered, Call, CallNext, Context, Deny, Escalate, Router, ToolError, WiringError, events
from .._handler_api.content import JsonObject
from .._handler_api.registry import add_handler, list_handlers
from .._handler_api.routes import AgentCheck, Approver, Escalation, Handler, SessionCheck, ToolHandler
from .._handler_api.tools.tool import Tool
from ..testing import SimCall, SimSession, Simulator
from ..testing._replay.recorded_calls import is_changed_decision

UNHANDLED = "left alone"
UNDECIDED = "undecided"

_CUSTOM_CALL_TYPE = events.AgentCustomToolUse.type
_CALL_TYPES = (events.AgentToolUse.type, events.AgentMCPToolUse.type, _CUSTOM_CALL_TYPE)
_ANSWER_TYPES = (events.UserToolConfirmation.type, events.UserCustomToolResult.type)


@define(kw_only=True)
class CallReport:
    """The recorded decision and the new decision for one call. The field names are the keys of `replay --json`."""

    id: str
    session: str
    agent: str
    tool: str
    input: object
    recorded: str
    """`allow` or `deny` from a client, `unasked` or `refused` from the server, or `unanswered`."""
    decision: str = UNDECIDED
    """`allow`, `deny`, `escalate`, `left alone` or `undecided`."""
    by: str = ""
    reason: str = ""
    result: str | None = None
    """The result of the router's custom tool, or why it did not run."""

    @property
    def has_changed_decision(self) -> bool:
        return is_changed_decision(self.recorded, self.decision)


class _SchemalessTool(Tool):
    """Replaces a tool whose parameters are not known, so approvers get the recorded input unchecked."""

    def fill_defaults(self, call: Call) -> Call:
        return call


class DryRun:
    """Runs a copy of `app_router` without its escalation handlers and, by default, its tools and observers."""

    def __init__(self, app_router: Router, *, run_tools: bool, run_observers: bool) -> None:
        self._run_tools = run_tools
        self._run_observers = run_observers
        self._reports: dict[str, CallReport] = {}
        self._consulted_call_ids: set[str] = set()
        self._tool_names: set[str] = set()
        self._stub_tool_names: set[str] = set()
        self._router = Router()
        for handler in filter(None, map(self._disable_side_effects, list_handlers(app_router))):
            add_handler(self._router, handler)
        self._router.approver(fallback=True)(self._decide_unmatched_call)
        self._router.escalation(self._record_escalation)
        self._router.on_answer(self._record_answer)

    async def replay_events(
        self, recording: list[JsonObject], timeout: float, *, session_fields: JsonObject, provided: Sequence[object]
    ) -> list[CallReport]:
        """Return a report for each call, waiting up to `timeout` seconds per call."""
        primary_status = _find_primary_status(recording)
        confirmations = [event for event in recording if event["type"] == events.UserToolConfirmation.type]
        recorded_decisions = {
            str(event.get("tool_use_id")): str(event.get("result")) for event in reversed(confirmations)
        }
        async with Simulator() as sim, sim.client(reads_per_minute=None) as client:
            sim_session = sim.session(name=str(primary_status.get("agent_name") or "agent"), **session_fields)
            async with self._router.attach(
                client, sim_session.id, store=":memory:", shared=True, grace=timeout, provide=provided
            ):
                for original in recording:
                    event = _rewrite_event(original, sim_session, primary_status)
                    if event["type"] in _CALL_TYPES:
                        if call := self._emit_call(sim_session, event, recorded_decisions):
                            await self._wait_for_answer(sim, call, timeout)
                    elif event["type"] not in _ANSWER_TYPES:
                        sim_session.emit(event)
                await anyio.wait_all_tasks_blocked()  # let the router process the remaining events
        return list(self._reports.values())

    def _emit_call(
        self, sim_session: SimSession, event: JsonObject, recorded_decisions: dict[str, str]
    ) -> SimCall | None:
        """Emit a call, and return it if the router will answer it."""
        permission = event.get("evaluated_permission")
        is_custom = event["type"] == _CUSTOM_CALL_TYPE
        name = str(event.get("name"))
        server_name = event.get("mcp_server_name")
        if permission in (None, "allow"):
            # A custom call goes to the gates without waiting for its idle. Any other call must ask.
            event["evaluated_permission"] = "allow" if is_custom else "ask"
        is_answerable = not is_custom or self._ensure_tool(name)
        call = sim_session.calls[str(sim_session.emit(event)["id"])]
        default_decision = "unanswered" if permission not in (None, "allow") else "unasked"
        report = CallReport(
            id=call.id,
            session=sim_session.id,
            agent=call.thread.name or "agent",
            tool=f"mcp__{server_name}__{name}" if server_name else name,
            input=event.get("input"),
            recorded="refused" if permission == "deny" else recorded_decisions.get(call.id, default_decision),
        )
        self._reports[call.id] = report
        if call.open and is_answerable:
            return call
        report.decision = UNHANDLED
        return None

    async def _wait_for_answer(self, sim: Simulator, call: SimCall, timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            await sim.until(lambda: not call.open, timeout=timeout)
        if call.event["type"] == _CUSTOM_CALL_TYPE and call.result and call.name in self._tool_names:
            blocks = call.result.get("content") or ()
            self._reports[call.id].result = "".join(block.get("text", "") for block in blocks)

    def _ensure_tool(self, name: str) -> bool:
        """Register a stub for an unknown tool, since gates receive only the calls of the router's own tools.

        Returns False if `name` is not a valid tool name.
        """

        async def run_stub() -> None:
            pass

        if name not in self._tool_names and name not in self._stub_tool_names:
            with contextlib.suppress(WiringError):  # `name` is not a valid tool name
                add_handler(self._router, ToolHandler(run_stub, tool=_SchemalessTool(run_stub, {"name": name})))
                self._stub_tool_names.add(name)
        return name in self._tool_names or name in self._stub_tool_names

    def _disable_side_effects(self, handler: Handler) -> Handler | None:
        """Return the version of `handler` to use in a dry run, or None to omit it."""
        if isinstance(handler, Approver):
            return evolve(handler, middleware=(self._record_consultation, *handler.middleware))
        if isinstance(handler, ToolHandler):
            self._tool_names.add(handler.tool.name)
            return handler if self._run_tools else evolve(handler, middleware=(_skip_tool,))
        is_inbox_handler = isinstance(getattr(handler.function, "__self__", None), RequestHandlers)
        if is_inbox_handler or isinstance(handler, Escalation | AgentCheck | SessionCheck):
            return None  # a dry run prompts no user, and a recording has no agent configuration
        return handler if self._run_observers else None

    async def _record_consultation(self, call: Call, ctx: Context, call_next: CallNext) -> None:
        self._consulted_call_ids.add(call.id)
        await call_next()

    async def _decide_unmatched_call(self, call: Call, ctx: Context) -> Deny | None:
        if call.id in self._consulted_call_ids:
            return None
        self._record_decision(call, UNHANDLED, "", "No approver matches it.")
        return Deny()

    async def _record_escalation(self, call: Call, escalate: Escalate, ctx: Context) -> Deny:
        self._record_decision(call, "escalate", escalate.by, escalate.reason)
        return Deny("The call would be escalated.")

    async def _record_answer(self, answered: Answered, ctx: Context) -> None:
        call = answered.call
        if answered.verdict == "deny" or (answered.verdict == "allow" and (call.asks or answered.by != "router")):
            self._record_decision(call, answered.verdict, answered.by, answered.reason)
        elif call.name in self._tool_names:
            self._record_decision(call, "allow", "", "")
        else:
            self._record_decision(call, UNHANDLED, "", "There is no such tool here.")

    def _record_decision(self, call: Call, decision: str, by: str, reason: str) -> None:
        report = self._reports[call.id]
        if report.decision == UNDECIDED:
            report.decision = decision
            report.by = by
            report.reason = reason


async def _skip_tool(call: Call, ctx: Context, call_next: CallNext) -> None:
    raise ToolError("Not run.")


def _rewrite_event(original: JsonObject, sim_session: SimSession, primary_status: JsonObject) -> JsonObject:
    """Return a copy of a recorded event that belongs to `sim_session`."""
    # The simulator assigns new timestamps, which orders the events relative to the router's answers.
    event = {key: value for key, value in original.items() if key != "processed_at"}
    thread_id = event.get("session_thread_id")
    is_unnamed = event.get("agent_name", "") is None
    if primary_status and thread_id == primary_status["session_thread_id"]:
        event["session_thread_id"] = sim_session.primary.id
    elif is_unnamed and isinstance(thread_id, str) and thread_id not in sim_session.threads:
        # Create the thread explicitly, or the simulator would generate an agent name.
        sim_session.create_thread({"type": "inline", "name": None}, id=thread_id, run_id=event.get("workflow_run_id"))
    return event


def _find_primary_status(recording: list[JsonObject]) -> JsonObject:
    """Return the primary thread's first status event. No creation event or cross-posted call names that thread."""
    child_ids = {
        str(event.get("session_thread_id"))
        for event in recording
        if event["type"] in ("session.thread_created", *_CALL_TYPES)
    }
    status_events = (
        event
        for event in recording
        if event["type"].startswith("session.thread_status_") and event.get("session_thread_id")
    )
    return next((event for event in status_events if str(event["session_thread_id"]) not in child_ids), {})
