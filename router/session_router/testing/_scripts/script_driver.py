"""Drives a scripted session: dispatches the client's events to threads, and derives the session's status."""

from collections.abc import Awaitable, Callable
from itertools import islice

from .._state.calls import get_call_id
from .._state.failures import find_failed_assertion
from .._state.protocol import JsonObject
from .._state.session import Driver, SimSession
from .._state.threads import SimCall, SimThread
from .agent import Script
from .primary_runner import Grader, PrimaryRunner
from .thread_runner import AgentInput, ThreadRunner
from .workflows import Workflow


class ScriptDriver(Driver):
    """Implements `Scheduler`, which documents the attributes and methods that runners use."""

    def __init__(self, session: SimSession, script: Script, grader: Grader) -> None:
        super().__init__(session)
        self.runtime = session.runtime
        self.runners: dict[str, ThreadRunner] = {}
        # Dicts serve as sets whose order is the same on every run.
        self.running_runners: dict[ThreadRunner, None] = {}
        self.active_runners: dict[ThreadRunner, None] = {}
        self.subagents: dict[ThreadRunner, None] = {}
        self.open_workflows: dict[Workflow, None] = {}
        self.pending_reports: dict[AgentInput, None] = {}
        self.deferred_reads: list[Callable[[], object]] = []
        self.primary_runner = PrimaryRunner(self, script, grader)
        self._is_interrupting = False

    def process_events(self, events: list[JsonObject]) -> None:
        answered_calls: list[SimCall] = []
        for index, event in enumerate(events):
            if call := self.session.calls.get(get_call_id(event) or ""):
                if call.thread.id not in self.runners:  # The test created this thread with add_thread.
                    self.session.echo(event)
                elif call.open:
                    self.runners[call.thread.id].process_answer(call, event)
                    answered_calls.append(call)
                self.session.primary.dequeue_event(event)
            elif event["type"] == "user.interrupt":
                self._process_interrupt(event)
            elif event["type"] != "system.message":
                system_messages = [
                    next_event for next_event in events[index + 1 : index + 2] if next_event["type"] == "system.message"
                ]
                self.primary_runner.enqueue_message([event, *system_messages])
            elif events[index - 1]["type"] != "user.message":
                self.session.echo(event)
        for thread_id in {call.thread.id: None for call in answered_calls}:
            self.runners[thread_id].advance_state()
        child_call_ids = [call.id for call in answered_calls if call.thread.parent_id]
        if child_call_ids and self.runtime.quirks.stale_idles:
            self.emit_idle({"type": "requires_action", "event_ids": child_call_ids})
            self.sync_status()

    def handle_budget_change(self) -> None:
        for workflow in list(self.open_workflows):
            workflow.sync_with_budget()
        for runner in [*self.active_runners, self.primary_runner]:
            runner.advance_state()

    def terminate_thread(self, thread: SimThread) -> None:
        if thread.id in self.runners:
            self.runners[thread.id].terminate_thread()
            self.primary_runner.advance_state()
        else:
            super().terminate_thread(thread)

    def shut_down(self) -> None:
        self.session.status = "terminated"
        self.pending_reports.clear()
        for runner in self.runners.values():
            runner.cancel_scripts()
            runner.thread.status = "terminated"
        for workflow in list(self.open_workflows):
            workflow.end_run({"type": "stopped"})

    def terminate_session(self) -> None:
        is_bare_failure = self.runtime.quirks.bare_failures
        if not is_bare_failure:
            self.primary_runner.terminate_thread()
        self.shut_down()
        for _ in range(2 if is_bare_failure else 1):
            self.session.emit({"type": "session.status_terminated"})

    async def run_guarded(self, body: Callable[[], Awaitable[object]]) -> None:
        try:
            await body()
        except BaseException as error:
            collector = self.runtime.failure_collector
            if collector.fail_fast or not (isinstance(error, Exception) or find_failed_assertion(error)):
                raise
            collector.record_failure(error)
            self.terminate_session()

    def wake_primary(self, on_read: Callable[[], object]) -> None:
        agent_input = AgentInput(on_read)
        self.pending_reports[agent_input] = None

        def deliver_report() -> None:
            if agent_input in self.pending_reports:
                del self.pending_reports[agent_input]
                self.primary_runner.enqueue_input(agent_input)

        if not self.running_runners:
            self._emit_usage()
        self.runtime.call_later(self.runtime.quirks.report_delay, deliver_report)

    def build_requires_action(self, calls: dict[str, SimCall]) -> JsonObject | None:
        call_ids = list(islice(calls, self.runtime.quirks.max_listed_calls))
        return {"type": "requires_action", "event_ids": call_ids} if call_ids else None

    def mark_running(self) -> None:
        if self.session.status != "running":
            self.session.emit({"type": "session.status_running"})

    def emit_idle(self, reason: JsonObject) -> None:
        self._emit_usage()
        details = self.primary_runner.stop_details if reason["type"] == "refusal" else None
        self.session.emit({"type": "session.status_idle", "stop_reason": reason, "stop_details": details})

    def sync_status(self) -> None:
        session = self.session
        quirks = self.runtime.quirks
        if session.status == "terminated" or self._is_interrupting:
            return
        for workflow in self.open_workflows:
            workflow.sync_with_budget()
        are_workflows_counted = quirks.runs_keep_running or not session.open_calls
        has_pending_report = self.pending_reports and not quirks.idle_before_report
        if (
            self.running_runners
            or has_pending_report
            or (are_workflows_counted and any(workflow.is_running for workflow in self.open_workflows))
        ):
            self.mark_running()
            return
        stop_reason_type = "budget_reached" if session.is_over_budget else self.primary_runner.stop_reason_type
        reason = self.build_requires_action(session.open_calls) or {"type": stop_reason_type}
        if session.status != "idle" or session.stop_reason not in (None, reason):
            self.emit_idle(reason)

    def _emit_usage(self) -> None:
        session = self.session
        usage = {"usage": session.usage.serialize_object(self.runtime), "budget": session.fields["budget"]}
        session.emit({"type": "session.usage", **usage}, listed=self.runtime.quirks.usage_listed)

    def _process_interrupt(self, event: JsonObject) -> None:
        session = self.session
        quirks = self.runtime.quirks
        target_thread_id = event.get("session_thread_id")
        # A session that is paused at its budget accepts an interrupt and ignores it.
        is_paused = session.status == "idle" and session.is_over_budget and not session.open_calls
        is_finished = session.status == "idle" and not self.active_runners and not self.open_workflows
        for workflow in self.open_workflows if quirks.interrupt_pauses_runs and not target_thread_id else ():
            workflow.pause_run(silently=True)
        if is_paused or (is_finished and quirks.idle_interrupt == "nothing"):
            session.primary.dequeue_event(event)
            return
        # An interrupt without a thread id reaches every thread, except those of workflow runs.
        candidates = dict.fromkeys([*self.active_runners, self.primary_runner])
        interrupted_runners = [
            runner for runner in candidates if target_thread_id in (None, runner.thread.id) and not runner.thread.run_id
        ]
        self._is_interrupting = True  # Defers sync_status, so that all the threads share one session idle event.
        for runner in interrupted_runners:
            runner.interrupt_turn()
        session.echo(event)  # The echo follows the results that close the calls.
        for runner in interrupted_runners:
            if runner is self.primary_runner:
                self.primary_runner.interrupt_outcome()
                runner.mark_idle()
            else:
                runner.advance_state()
        self._is_interrupting = False
        if is_finished and quirks.idle_interrupt == "idle":
            self.emit_idle({"type": "end_turn"})
        self.sync_status()  # The interrupted turn ends before a queued message starts the next one.
        self.primary_runner.advance_state()
