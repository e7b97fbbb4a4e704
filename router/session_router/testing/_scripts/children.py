"""Runners for child threads: subagents, the advisor, graders and the agents of a workflow run."""

from collections.abc import Callable
from functools import partial

from .._state.protocol import JsonObject, build_text_blocks
from .._state.threads import SimThread
from .thread_runner import AgentInput, Scheduler, ScriptBody, ThreadRunner


class ChildRunner(ThreadRunner):
    """Runs one task on a child thread, then terminates the thread."""

    def __init__(self, scheduler: Scheduler, thread: SimThread, on_end: Callable[[], object] = lambda: None) -> None:
        super().__init__(scheduler, thread)
        self.is_interrupted = False
        self._on_end = on_end

    @property
    def is_terminated(self) -> bool:
        return self.thread.status == "terminated"

    @property
    def has_succeeded(self) -> bool:
        return self.stop_reason_type == "end_turn" and not self.is_interrupted

    def assign_task(self, message: str, body: ScriptBody) -> None:
        def read_input() -> None:
            self.is_interrupted = False
            self.last_text = None
            sender = self.session.primary.id
            self.emit_event(
                "agent.thread_message_received", from_session_thread_id=sender, content=build_text_blocks(message)
            )

        self.enqueue_input(AgentInput(read_input, body))

    def interrupt_turn(self) -> None:
        self.is_interrupted = self in self.scheduler.active_runners
        self.inputs.clear()
        super().interrupt_turn()

    def finish_work(self) -> None:
        super().finish_work()
        self.terminate_thread()

    def terminate_thread(self) -> None:
        if not self.is_terminated:
            super().terminate_thread()
            if self.thread.run_id:  # The server archives a workflow's threads when they terminate.
                self.thread.archived_at = self.runtime.generate_timestamp()
            self._on_end()

    def send_to_primary(self, content: list[JsonObject]) -> Callable[[], object]:
        """Emit `agent.thread_message_sent`, and return a function that emits `agent.thread_message_received`."""
        self.emit_event("agent.thread_message_sent", to_session_thread_id=self.session.primary.id, content=content)
        sender = {"from_session_thread_id": self.thread.id, "from_agent_name": self.thread.name}
        return partial(self.session.emit, {"type": "agent.thread_message_received", **sender, "content": content})


class SubagentRunner(ChildRunner):
    """Runs a subagent, which reports after each turn and can be assigned further tasks."""

    def __init__(self, scheduler: Scheduler, thread: SimThread) -> None:
        super().__init__(scheduler, thread)
        self.report: str | None = None
        self.is_report_pending = False
        self._assignment_count = 0

    def assign_task(self, message: str, body: ScriptBody) -> None:
        self.report = None
        self.is_report_pending = True
        self._assignment_count += 1
        receiver = {"to_session_thread_id": self.thread.id, "to_agent_name": self.thread.name}
        self.session.emit({"type": "agent.thread_message_sent", **receiver, "content": build_text_blocks(message)})
        super().assign_task(message, body)

    def finish_work(self) -> None:
        if self not in self.scheduler.active_runners:
            return
        report = (self.last_text or "Done.") if self.has_succeeded else None
        emit_received = self.send_to_primary(build_text_blocks(report)) if report else None
        assignment_number = self._assignment_count

        def read_input() -> None:
            if emit_received:
                emit_received()
            if assignment_number == self._assignment_count:
                self.report = report
                self.is_report_pending = False

        ThreadRunner.finish_work(self)  # Not ChildRunner's, which would terminate the thread.
        if self.is_interrupted:  # An interrupted subagent does not wake the primary agent.
            self.scheduler.deferred_reads.append(read_input)
            return
        if self.stop_reason_type == "retries_exhausted":
            self.terminate_thread()
        self.scheduler.wake_primary(read_input)

    def terminate_thread(self) -> None:
        if self in self.scheduler.active_runners:
            self.scheduler.deferred_reads.append(self._cancel_report)
        self.scheduler.subagents.pop(self, None)
        super().terminate_thread()

    def _cancel_report(self) -> None:
        self.is_report_pending = False


class AdvisorRunner(ChildRunner):
    """Runs one consultation of the advisor."""

    def __init__(self, scheduler: Scheduler, thread: SimThread, on_end: Callable[[], object], redacted: bool) -> None:
        super().__init__(scheduler, thread, on_end)
        self.redacted = redacted

    def finish_work(self) -> None:
        if not (self.has_succeeded and self.last_text):
            super().finish_work()
            return
        emit_received = self.send_to_primary(
            [{"type": "redacted"}] if self.redacted else build_text_blocks(self.last_text)
        )
        steps = [emit_received, super().finish_work]
        for step in reversed(steps) if self.runtime.quirks.late_advice else steps:
            step()
