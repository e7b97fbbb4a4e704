"""Workflow runs and their phases."""

from typing import Literal

from attrs import define, field, frozen

from .. import events
from .checkpoint_types import RunCheckpoint
from .ordering import MIN_SORT_KEY, Latest, SortKey


@frozen
class Phase:
    """One execution of a phase of a workflow run. Phases can overlap and repeat."""

    id: str
    """The id of the declared phase."""
    name: str | None
    """The declared name, or None if the phase was not declared."""
    ended: bool
    """Whether this execution has ended."""


@define(eq=False)
class Run:
    """A live view of one workflow run. Its threads are those whose `run_id` is this `id`."""

    id: str
    """The run's id."""
    name: str = ""
    """The name that the agent gave the run."""
    description: str | None = None
    """The description that the agent gave the run, if any."""
    declared_phases: tuple[events.DeclaredPhase, ...] = ()
    """The phases that the agent declared when it created the run."""
    result: events.RunResult | None = None
    """The run's result, or None while the run is open."""
    _is_running: Latest[bool] = field(factory=Latest, repr=False)
    _phase_starts: dict[str, tuple[SortKey, str]] = field(factory=dict, repr=False)
    _ended_start_ids: set[str] = field(factory=set, repr=False)

    @property
    def state(self) -> Literal["pending", "running", "idle", "ended"]:
        """The run's state. Only `ended` is certain: an interrupt can pause a run without a status event."""
        if self.result:
            return "ended"
        if self._is_running.value is None:
            return "pending"
        return "running" if self._is_running.value else "idle"

    @property
    def phases(self) -> list[Phase]:
        """The phases that have started, in order."""
        names = {phase.id: phase.name for phase in self.declared_phases}
        return [
            Phase(phase_id, names.get(phase_id), start_id in self._ended_start_ids)
            for start_id, (_, phase_id) in sorted(self._phase_starts.items(), key=lambda item: item[1])
        ]

    def _apply_event(self, event: events.RunEvent, sort_key: SortKey) -> None:
        match event:
            case events.WorkflowRunCreated():
                self.name = event.name
                self.description = event.description
                self.declared_phases = event.phases
            case events.WorkflowRunStatusRunning() | events.WorkflowRunStatusIdle():
                self._is_running.set_if_newer(isinstance(event, events.WorkflowRunStatusRunning), sort_key)
            case events.WorkflowRunPhaseStarted():
                self._phase_starts[event.id] = sort_key, event.workflow_run_phase_id
            case events.WorkflowRunPhaseEnded():
                self._ended_start_ids.add(event.phase_started_id)
            case events.WorkflowRunStatusEnded():
                self.result = event.result


class RunTracker:
    """All runs of a session."""

    def __init__(self) -> None:
        self.all_runs: dict[str, Run] = {}
        self.open_runs: dict[str, Run] = {}
        self.last_end_key = MIN_SORT_KEY

    def apply_event(self, event: events.RunEvent, sort_key: SortKey) -> None:
        run = self.all_runs.get(event.workflow_run_id)
        if run is None:
            run = Run(event.workflow_run_id)
            self.all_runs[run.id] = run
            self.open_runs[run.id] = run
        run._apply_event(event, sort_key)
        if isinstance(event, events.WorkflowRunStatusEnded):
            self.open_runs.pop(run.id, None)
            self.last_end_key = max(self.last_end_key, sort_key)

    def export_checkpoint(self) -> list[RunCheckpoint]:
        return [
            RunCheckpoint(
                run.id,
                run.name,
                run.description,
                run.declared_phases,
                run.result,
                (run._is_running.value, run._is_running.sort_key),
                dict(run._phase_starts),
                set(run._ended_start_ids),
            )
            for run in self.all_runs.values()
        ]

    def restore_checkpoint(self, checkpoints: list[RunCheckpoint], last_end_key: SortKey) -> None:
        for checkpoint in checkpoints:
            self.all_runs[checkpoint.id] = Run(
                checkpoint.id,
                checkpoint.name,
                checkpoint.description,
                checkpoint.declared_phases,
                checkpoint.result,
                Latest(*checkpoint.is_running),
                dict(checkpoint.phase_starts),
                set(checkpoint.ended_start_ids),
            )
        self.open_runs = {run.id: run for run in self.all_runs.values() if run.result is None}
        self.last_end_key = last_end_key
