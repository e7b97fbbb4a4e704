"""The lifecycle of a workflow run."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Protocol

import anyio

from .._state.protocol import JsonObject
from .._state.runtime import ChangeNotifier
from .._state.session import SimSession


class WorkflowScheduler(Protocol):
    """The session-wide state and operations that a workflow run uses."""

    session: SimSession
    open_workflows: dict[Workflow, None]

    async def run_guarded(self, body: Callable[[], Awaitable[object]]) -> None:
        """Run a script. Its exception stops the simulator, or without `fail_fast` terminates the session."""

    def wake_primary(self, on_read: Callable[[], object]) -> None:
        """Queue a report for the primary agent after `Quirks.report_delay`, during which every thread can be idle."""

    def sync_status(self) -> None:
        """Derive the session's status from its threads and workflow runs, and emit it if it changed."""


class Worker(Protocol):
    """The runner of a thread that a workflow run owns."""

    def terminate_thread(self) -> None: ...


class Workflow:
    def __init__(self, scheduler: WorkflowScheduler, name: str, phases: Sequence[str]) -> None:
        self.scheduler = scheduler
        self.runtime = scheduler.session.runtime
        self.id = self.runtime.generate_id("wrun")
        self.changed = ChangeNotifier()
        self.workers: dict[Worker, None] = {}
        self.result: str | None = None
        """Set once the primary agent has read how the run ended."""
        self.is_paused = False
        self._is_over_budget = False
        self._scope = anyio.CancelScope()
        self._phase_ids = {phase: self.runtime.generate_id("wrph") for phase in phases}
        self._open_phases: dict[str, JsonObject] = {}
        scheduler.open_workflows[self] = None
        declared_phases = [{"id": id, "name": phase, "description": None} for phase, id in self._phase_ids.items()]
        self._emit_run_event("created", name=name[:64], description=None, phases=declared_phases)

    @property
    def is_running(self) -> bool:
        return not self.is_paused and not self._is_over_budget

    def start_program(self, program: Callable[[], Awaitable[object]]) -> None:
        async def run_program() -> None:
            with self._scope:
                await self.scheduler.run_guarded(program)
                await self.wait_for_step()
                self.end_run({"type": "completed"})

        self._emit_run_event("status_running")
        self.runtime.spawn_task(run_program)

    async def wait_for_step(self) -> None:
        await anyio.sleep(self.runtime.quirks.step_time)
        await self.changed.wait_until(lambda: self.is_running and self in self.scheduler.open_workflows)

    def pause_run(self, *, silently: bool = False) -> None:
        if self.is_running and not silently:
            self._emit_run_event("status_idle")
        self.is_paused = True

    def resume_run(self) -> None:
        if self.is_paused and self in self.scheduler.open_workflows:
            self.is_paused = False
            self._announce_if_running()
            self.scheduler.sync_status()

    def sync_with_budget(self) -> None:
        was_running = self.is_running
        self._is_over_budget = self.scheduler.session.is_over_budget
        if not was_running:
            self._announce_if_running()
        elif not self.is_running:
            self._emit_run_event("status_idle")

    def start_phase(self, name: str) -> str:
        phase_id = self._phase_ids.setdefault(name, self.runtime.generate_id("wrph"))
        start_event = self._emit_run_event("phase_started", workflow_run_phase_id=phase_id)
        self._open_phases[start_event["id"]] = start_event
        return str(start_event["id"])

    def end_phase(self, start_id: str) -> None:
        if start_event := self._open_phases.pop(start_id, None):
            self._emit_run_event(
                "phase_ended",
                workflow_run_phase_id=start_event["workflow_run_phase_id"],
                phase_started_id=start_id,
            )

    def fail_run(self, error_type: str, message: str) -> None:
        self.end_run({"type": "error", "error": {"type": error_type, "message": message}})

    def end_run(self, result: JsonObject) -> None:
        if self not in self.scheduler.open_workflows:
            return
        self._scope.cancel()
        if "error" in result:
            self._emit_run_event("error", error=result["error"])
        for worker in list(self.workers):
            worker.terminate_thread()
        for start_id in reversed(list(self._open_phases)):
            self.end_phase(start_id)
        self._emit_run_event("status_ended", result=result)
        del self.scheduler.open_workflows[self]
        if self.scheduler.session.status != "terminated":
            self.scheduler.wake_primary(partial(self._set_result, result["type"]))
            self.scheduler.sync_status()

    def _set_result(self, result_type: str) -> None:
        self.result = result_type

    def _announce_if_running(self) -> None:
        if self.is_running:
            self._emit_run_event("status_running")
            self.changed.notify_waiters()

    def _emit_run_event(self, suffix: str, **fields: object) -> JsonObject:
        session = self.scheduler.session
        event = {"type": f"workflow_run.{suffix}", "workflow_run_id": self.id, **fields}
        # The events that end a run when its session is archived are stored but not streamed.
        return session.emit(event, streamed=session.status != "terminated")
