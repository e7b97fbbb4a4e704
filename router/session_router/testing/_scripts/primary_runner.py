"""The primary thread: user turns and graded outcomes."""

from collections import deque
from collections.abc import Sequence
from functools import partial

from .._state.catalog import build_inline_agent
from .._state.protocol import JsonObject, get_text
from .agent import Script, run_child, run_script
from .children import ChildRunner
from .thread_runner import MODEL_USAGE, AgentInput, Scheduler, ScriptRun, ThreadRunner

type Grader = Script | Sequence[str]


class PrimaryRunner(ThreadRunner):
    def __init__(self, scheduler: Scheduler, script: Script, grader: Grader) -> None:
        super().__init__(scheduler, scheduler.session.primary)
        self._script = script
        self._grader = grader
        self._outcome_definition: JsonObject | None = None
        self._evaluation_id = ""

    def enqueue_message(self, client_events: list[JsonObject]) -> None:
        """Queue a message or an outcome, with the system message that came with it."""
        first_event = client_events[0]

        def read_input() -> None:
            for event in client_events:
                self.session.echo(event)
            if first_event["type"] == "user.define_outcome":
                self._outcome_definition = first_event
                self.session.outcomes[-1]["result"] = "running"
            for workflow in list(self.scheduler.open_workflows):
                workflow.resume_run()

        text = first_event.get("description") or get_text(first_event)
        self.enqueue_input(
            AgentInput(read_input, partial(run_script, self._script, text, client_events), client_events)
        )

    def _read_input(self, agent_input: AgentInput) -> None:
        super()._read_input(agent_input)
        while self.scheduler.deferred_reads:
            self.scheduler.deferred_reads.pop(0)()

    def handle_script_end(self) -> None:
        if self.inputs and self.inputs[0].client_events and not self.runtime.quirks.messages_join_turn:
            self._mark_end_of_turn()
        self.advance_state()

    def handle_failure(self) -> None:
        self._mark_end_of_turn()
        # The session reports the failure with an idle event even though a workflow run is still open.
        if self.scheduler.open_workflows and self.stop_reason_type == "retries_exhausted":
            self.scheduler.emit_idle({"type": self.stop_reason_type})
        self.advance_state()

    def interrupt_turn(self) -> None:
        super().interrupt_turn()
        # After an interrupt, unread reports start no turn. They are read when the next turn starts.
        self.scheduler.deferred_reads += [
            agent_input.on_read
            for agent_input in (*self.inputs, *self.scheduler.pending_reports)
            if not agent_input.client_events
        ]
        self.scheduler.pending_reports.clear()
        user_inputs = [agent_input for agent_input in self.inputs if agent_input.client_events]
        if self.runtime.quirks.interrupt_drops_messages:
            for agent_input in user_inputs:
                for event in agent_input.client_events:
                    self.thread.dequeue_event(event)
            user_inputs = []
        self.inputs = deque(user_inputs)

    def interrupt_outcome(self) -> None:
        """End the unfinished outcome with the result `interrupted`, unless it is still queued."""
        is_queued = any(agent_input.client_events[0]["type"] == "user.define_outcome" for agent_input in self.inputs)
        if self.session.unfinished_outcome and not is_queued:
            self._end_evaluation("interrupted")

    def finish_work(self) -> None:
        has_other_work = (
            self.scheduler.open_workflows
            or self.scheduler.pending_reports
            or any(runner is not self for runner in self.scheduler.active_runners)
        )
        if (
            not self._outcome_definition
            or has_other_work
            or self.stop_reason_type != "end_turn"
            or self.session.is_over_budget
        ):
            super().finish_work()
            return
        if self.runtime.quirks.idle_before_grading:
            self._mark_end_of_turn()
        self.mark_running()
        self.start_script(partial(self._evaluate_outcome, self._outcome_definition))

    def _mark_end_of_turn(self) -> None:
        self.mark_idle()
        self.scheduler.sync_status()

    def _emit_evaluation_span(self, suffix: str, **fields: object) -> JsonObject:
        outcome_fields = {key: self.session.outcomes[-1][key] for key in ("outcome_id", "iteration")}
        return self.emit_event(f"span.outcome_evaluation_{suffix}", **outcome_fields, **fields)

    def _end_evaluation(self, result: str) -> str:
        explanation = f"The grader's verdict is {result}."
        start_fields = {"outcome_evaluation_start_id": self._evaluation_id}
        self._emit_evaluation_span("end", **start_fields, result=result, explanation=explanation, usage=MODEL_USAGE)
        self._evaluation_id = ""
        if result != "needs_revision":
            self._outcome_definition = None
        return explanation

    async def _evaluate_outcome(self, definition: JsonObject, script_run: ScriptRun) -> None:
        outcome = self.session.outcomes[-1]
        await script_run.wait_for_step()
        outcome["result"] = "evaluating"
        self._evaluation_id = self._emit_evaluation_span("start")["id"]
        await script_run.wait_for_step()
        self._emit_evaluation_span("ongoing")
        if callable(self._grader):
            thread = self.session.create_thread(build_inline_agent("grader"))
            if self.runtime.quirks.announce_graders:
                self.session.announce_thread(thread)
            result = await run_child(ChildRunner, script_run, thread, self._grader, outcome["description"]) or "failed"
        else:
            result = self._grader[min(outcome["iteration"], len(self._grader) - 1)]
        if result == "needs_revision" and outcome["iteration"] + 1 >= definition["max_iterations"]:
            result = "max_iterations_reached"
        explanation = self._end_evaluation(result)
        if result in ("needs_revision", "max_iterations_reached"):
            await run_script(self._script, explanation, [], script_run)
