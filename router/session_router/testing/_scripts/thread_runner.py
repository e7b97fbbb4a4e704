"""Runs one thread's scripts, and derives the thread's status from them."""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

import anyio
import attrs

from .._state.calls import CALL_ID_FIELDS, CUSTOM_TOOL_USE, MCP_TOOL_USE
from .._state.protocol import JsonObject, build_text_blocks
from .._state.threads import SimCall, SimThread
from .tool_uses import ToolUse
from .workflows import WorkflowScheduler

type ScriptBody = Callable[[ScriptRun], Awaitable[None]]

MODEL_USAGE = {
    "input_tokens": 100,
    "output_tokens": 20,
    "cache_creation_input_tokens": 0,
    "cache_read_input_tokens": 0,
}


@attrs.define(eq=False)
class AgentInput:
    """A message or report that is queued until the agent reads it."""

    on_read: Callable[[], object]
    body: ScriptBody | None = None
    client_events: list[JsonObject] = attrs.Factory(list)
    """The client's events that make up this input."""


class Scheduler(WorkflowScheduler, Protocol):
    """The session-wide state and operations that thread runners use. The dicts serve as ordered sets."""

    runners: dict[str, ThreadRunner]
    """Every runner, by thread id."""
    running_runners: dict[ThreadRunner, None]
    active_runners: dict[ThreadRunner, None]
    """The runners with unfinished work, whether they are running or waiting."""
    subagents: dict[ThreadRunner, None]
    pending_reports: dict[AgentInput, None]
    """Reports that have not reached the primary agent yet."""
    deferred_reads: list[Callable[[], object]]
    """Callbacks for reports that do not wake the primary agent. They run when it next reads an input."""

    def mark_running(self) -> None:
        """Emit `session.status_running` unless the session is running."""

    def emit_idle(self, reason: JsonObject) -> None:
        """Emit `session.usage`, then `session.status_idle` with this stop reason."""

    def build_requires_action(self, calls: dict[str, SimCall]) -> JsonObject | None:
        """Return the `requires_action` stop reason for `calls`, or None if there are none."""

    def terminate_session(self) -> None:
        """Terminate the session after an unrecoverable error."""


class ScriptRun:
    """One run of a script. A thread has several when a message comes while an earlier one waits."""

    def __init__(self, runner: ThreadRunner) -> None:
        self.runner = runner
        self.scope = anyio.CancelScope()
        self.waits: dict[anyio.Event, Callable[[], object]] = {}
        self.request_id: str | None = None
        self.tool_uses: list[ToolUse] = []

    def end_request(self, *, is_error: bool) -> None:
        """Close the model request in progress, if there is one, and count its tokens."""
        runner = self.runner
        start_id = self.request_id
        self.request_id = None
        if start_id is None:
            return
        for usage in (runner.thread.usage, runner.session.usage):
            usage.input_tokens += MODEL_USAGE["input_tokens"]
            usage.output_tokens += MODEL_USAGE["output_tokens"]
        is_backdated = runner.runtime.quirks.timestamps == "backdated"
        runner.emit_event(
            "span.model_request_end",
            processed_at=runner.runtime.generate_timestamp(seconds_ago=0.074 if is_backdated else 0),
            model_request_start_id=start_id,
            is_error=is_error,
            model_usage=MODEL_USAGE,
        )

    async def sleep_for(self, seconds: float) -> None:
        """Sleep while the thread stays running. A script that is cancelled as the sleep ends must not continue."""
        await anyio.sleep(seconds)
        await self._block_if_cancelled()

    async def _block_if_cancelled(self) -> None:
        if self.scope.cancel_called:
            await anyio.sleep_forever()

    async def wait_for_step(self) -> None:
        """Sleep for `Quirks.step_time`, then wait while the session is over its budget."""
        await self.sleep_for(self.runner.runtime.quirks.step_time)
        await self.wait_until(lambda: True)
        self.runner.mark_running()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Let the thread go idle until a condition holds."""
        if not condition() or self.runner.session.is_over_budget:
            wakeup = anyio.Event()
            self.waits[wakeup] = condition
            try:
                self.runner.advance_state()
                await wakeup.wait()
            finally:
                self.waits.pop(wakeup, None)
            await self._block_if_cancelled()


class ThreadRunner:
    """Runs the scripts of one thread, and emits its calls, server results and status events."""

    def __init__(self, scheduler: Scheduler, thread: SimThread) -> None:
        self.scheduler = scheduler
        self.session = scheduler.session
        self.runtime = scheduler.session.runtime
        self.thread = thread
        self.inputs: deque[AgentInput] = deque()
        self.script_runs: dict[ScriptRun, None] = {}
        self.stop_reason_type = "end_turn"
        self.stop_details: JsonObject | None = None
        self.last_text: str | None = None
        self._server_outputs: dict[SimCall, tuple[str, bool]] = {}
        scheduler.runners[thread.id] = self

    @property
    def is_working(self) -> bool:
        return any(not script_run.waits for script_run in self.script_runs)

    def emit_event(self, event_type: str, **fields: object) -> JsonObject:
        return self.session.emit({"type": event_type, **fields}, to=self.thread)

    def enqueue_input(self, agent_input: AgentInput) -> None:
        self.inputs.append(agent_input)
        self.advance_state()

    def advance_state(self) -> None:
        """Resume the scripts that can continue and read queued inputs, then update the thread's status."""
        if self.thread.status == "terminated":
            return
        if not self.session.is_over_budget:
            self._release_waits()
            while not self.is_working and self.inputs and (self.session.async_tools or not self.thread.open_calls):
                self._read_input(self.inputs.popleft())
                self._release_waits()
            if self._server_outputs and not self.thread.open_calls:
                self.mark_running()
        if self.is_working:
            self.mark_running()
        elif self.script_runs or self.inputs or self.thread.open_calls:
            self.mark_idle()
        else:
            self.finish_work()
        self.scheduler.sync_status()

    def mark_running(self) -> None:
        if self.thread.status != "running":
            self.scheduler.running_runners[self] = None
            self.scheduler.active_runners[self] = None
            self.scheduler.mark_running()
            self.set_status("running")
        for call in [call for call in self._server_outputs if not call.open]:
            self._write_result(call)

    def mark_idle(self) -> None:
        self.scheduler.running_runners.pop(self, None)
        is_paused_by_budget = self.session.is_over_budget and (self.script_runs or self.inputs)
        reason_type = "budget_reached" if is_paused_by_budget else self.stop_reason_type
        reason = self.scheduler.build_requires_action(self.thread.open_calls) or {"type": reason_type}
        # After a partial answer, the idle event is repeated with the remaining call ids.
        if self.thread.status != "idle" or self.thread.stop_reason not in (None, reason):
            self.set_status("idle", stop_reason=reason, stop_details=self.stop_details)

    def finish_work(self) -> None:
        """Go idle with no remaining work."""
        self.scheduler.active_runners.pop(self, None)
        self.mark_idle()

    def set_status(self, status: str, **fields: JsonObject | None) -> None:
        if self.thread.is_announced:
            self.session.announce(self.thread, status, **fields)
        else:
            self.thread.status = status
            self.thread.stop_reason = fields.get("stop_reason")

    def start_script(self, body: ScriptBody) -> None:
        script_run = ScriptRun(self)
        self.script_runs[script_run] = None
        self.runtime.spawn_task(partial(self._run_body, script_run, body))

    def cancel_scripts(self) -> None:
        for script_run in self.script_runs:
            script_run.scope.cancel()
        self.script_runs.clear()

    def abort_turn(self, error_text: str | None) -> None:
        """Cancel every script and abandon every open call. If `error_text` is given, emit it as their result."""
        for script_run in self.script_runs:
            script_run.end_request(is_error=True)
        self.cancel_scripts()
        for call in list(self._server_outputs):
            if call.open:
                self._crosspost_call(call)  # The primary's copy of a call must precede its result.
                self.session.abandon_call(call)
                self._server_outputs[call] = error_text or "", True
            if error_text:
                self._write_result(call)
        self._server_outputs.clear()

    def interrupt_turn(self) -> None:
        self.abort_turn("The call was interrupted.")
        self.stop_reason_type = "end_turn"
        self.stop_details = None
        self.last_text = None

    def terminate_thread(self) -> None:
        self.abort_turn("The thread has ended." if self.runtime.quirks.archive_writes_results else None)
        self.inputs.clear()
        self.scheduler.running_runners.pop(self, None)
        self.scheduler.active_runners.pop(self, None)
        if self.thread.status != "terminated":
            self.set_status("terminated")

    def fail_turn(self, stop_reason_type: str, details: JsonObject | None = None, *, silently: bool = False) -> None:
        """End the turn with a failure as its stop reason. With `silently`, emit no thread status event."""
        self.cancel_scripts()
        self.stop_reason_type = stop_reason_type
        self.stop_details = details
        if silently:
            self.thread.status = "idle"
            self.thread.stop_reason = None
        self.handle_failure()

    def handle_failure(self) -> None:
        self.advance_state()

    def issue_call(self, event: JsonObject, output: str, is_error: bool) -> SimCall:
        quirks = self.runtime.quirks
        call = self.session.calls[self.session.emit(event, to=self.thread)["id"]]
        self._server_outputs[call] = output, is_error
        if call.open:
            delay = quirks.crosspost_delay if self.thread.parent_id else 0
            self.runtime.call_later(delay, partial(self._crosspost_call, call))
        elif call.denied and event["type"] == CUSTOM_TOOL_USE and quirks.copy_denied_calls:
            self._crosspost_call(call)
        return call

    def process_answer(self, call: SimCall, event: JsonObject) -> None:
        self._crosspost_call(call)
        can_run = not self.session.is_over_budget
        if can_run and self.runtime.quirks.announce_twice and self.thread.status == "idle":
            self.mark_running()
            self.mark_idle()
            self.scheduler.sync_status()
        self.session.echo(event)
        if can_run and self.session.async_tools:  # With async tools, each answer resumes the thread.
            self.mark_running()

    def _crosspost_call(self, call: SimCall) -> None:
        if call.reached_primary_at is None and self.session.status != "terminated":
            event_copy = call.event | {"session_thread_id": self.thread.id}
            if not self.runtime.quirks.backdate_crossposts:
                del event_copy["processed_at"]
            self.session.emit(event_copy)

    def _write_result(self, call: SimCall) -> None:
        quirks = self.runtime.quirks
        text, is_error = self._server_outputs.pop(call)
        if call.result:
            return
        if call.denied:
            text = (call.confirmation or {}).get("deny_message") or "Permission denied."
            is_error = True
        event_types = {MCP_TOOL_USE: "agent.mcp_tool_result", CUSTOM_TOOL_USE: quirks.custom_calls_closed_by}
        event_type = event_types.get(call.event["type"], "agent.tool_result")
        result = self.emit_event(
            event_type, **{CALL_ID_FIELDS[event_type]: call.id}, content=build_text_blocks(text), is_error=is_error
        )
        if quirks.copy_server_results and self.thread.parent_id and call.reached_primary_at is not None:
            self.session.emit(result)

    def _release_waits(self) -> None:
        for script_run in self.script_runs:
            for wakeup in [wakeup for wakeup, condition in script_run.waits.items() if condition()]:
                del script_run.waits[wakeup]
                wakeup.set()

    def _read_input(self, agent_input: AgentInput) -> None:
        self.stop_reason_type = "end_turn"
        self.stop_details = None
        self.mark_running()
        agent_input.on_read()
        if agent_input.body:
            self.start_script(agent_input.body)

    async def _run_body(self, script_run: ScriptRun, body: ScriptBody) -> None:
        with script_run.scope:
            await self.scheduler.run_guarded(partial(body, script_run))
        if script_run in self.script_runs:
            del self.script_runs[script_run]
            self.handle_script_end()

    def handle_script_end(self) -> None:
        self.advance_state()
