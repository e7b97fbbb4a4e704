"""One class for each event type of the API."""

from typing import Any

from .base import Answer, ClientEvent, Event, HasText, PreviewEvent, RunEvent, ThreadStatus, ToolResult, ToolUse
from .parts import (
    Block,
    Budget,
    DeclaredPhase,
    Delta,
    ErrorDetail,
    ModelUsage,
    Previewed,
    Rubric,
    RunResult,
    StopDetails,
    StopReason,
    UsageSnapshot,
)


class UserMessage(HasText, ClientEvent):
    """A message to the primary agent.

    Attributes:
        content: The content blocks.
    """

    type = "user.message"
    content: tuple[Block, ...]


class UserInterrupt(ClientEvent):
    """An interrupt for one thread, or for all if none is named.

    Attributes:
        session_thread_id: The thread to interrupt, or None for all threads.
    """

    type = "user.interrupt"
    session_thread_id: str | None = None


class UserToolConfirmation(ClientEvent, Answer):
    """A client's `allow` or `deny` for a call.

    Attributes:
        tool_use_id: The call's id.
        result: `allow` or `deny`.
        deny_message: The reason for a `deny`, which the model receives.
    """

    type = "user.tool_confirmation"
    tool_use_id: str
    result: str
    deny_message: str | None = None

    @property
    def call_id(self) -> str:
        return self.tool_use_id


class UserCustomToolResult(ClientEvent, ToolResult):
    """A client's result for a custom call.

    Attributes:
        custom_tool_use_id: The call's id.
    """

    type = "user.custom_tool_result"
    custom_tool_use_id: str

    @property
    def call_id(self) -> str:
        return self.custom_tool_use_id


class UserToolResult(ClientEvent, ToolResult):
    """A self-hosted worker's result for a built-in call.

    Attributes:
        tool_use_id: The call's id.
    """

    type = "user.tool_result"
    tool_use_id: str

    @property
    def call_id(self) -> str:
        return self.tool_use_id


class UserDefineOutcome(ClientEvent):
    """A task whose result is graded against a rubric.

    Attributes:
        outcome_id: The outcome's id.
        description: The task.
        rubric: The grading criteria.
        max_iterations: The maximum number of attempts.
    """

    type = "user.define_outcome"
    outcome_id: str = ""
    description: str = ""
    rubric: Rubric | None = None
    max_iterations: int | None = None


class SystemMessage(HasText, ClientEvent):
    """An addition to the primary agent's system prompt.

    Attributes:
        content: The content blocks.
    """

    type = "system.message"
    content: tuple[Block, ...]


class AgentMessage(HasText, Event):
    """A message from an agent.

    Attributes:
        content: The content blocks.
    """

    type = "agent.message"
    content: tuple[Block, ...]


class AgentThinking(Event):
    """An agent is thinking. The event does not include the reasoning."""

    type = "agent.thinking"


class AgentToolUse(ToolUse):
    """A call to a built-in tool."""

    type = "agent.tool_use"


class AgentMCPToolUse(ToolUse):
    """A call to an MCP server's tool.

    Attributes:
        mcp_server_name: The MCP server's name.
    """

    type = "agent.mcp_tool_use"
    mcp_server_name: str


class AgentCustomToolUse(ToolUse):
    """A call to a tool that the client runs."""

    type = "agent.custom_tool_use"


class AgentToolResult(ToolResult):
    """The server's result for a built-in call.

    Attributes:
        tool_use_id: The call's id.
    """

    type = "agent.tool_result"
    tool_use_id: str

    @property
    def call_id(self) -> str:
        return self.tool_use_id


class AgentMCPToolResult(ToolResult):
    """The server's result for an MCP call.

    Attributes:
        mcp_tool_use_id: The call's id.
    """

    type = "agent.mcp_tool_result"
    mcp_tool_use_id: str

    @property
    def call_id(self) -> str:
        return self.mcp_tool_use_id


class AgentThreadMessageSent(HasText, Event):
    """This thread sent a message to another thread.

    Attributes:
        content: The content blocks.
        to_session_thread_id: The receiving thread's id.
        to_agent_name: The name of the receiving thread's agent.
    """

    type = "agent.thread_message_sent"
    content: tuple[Block, ...]
    to_session_thread_id: str
    to_agent_name: str | None = None


class AgentThreadMessageReceived(HasText, Event):
    """This thread received a message from another thread: a task, a report or advice.

    Attributes:
        content: The content blocks.
        from_session_thread_id: The sending thread's id.
        from_agent_name: The name of the sending thread's agent.
    """

    type = "agent.thread_message_received"
    content: tuple[Block, ...]
    from_session_thread_id: str
    from_agent_name: str | None = None


class AgentThreadContextCompacted(Event):
    """The thread's context was summarized to reduce its size."""

    type = "agent.thread_context_compacted"


class SessionStatusRunning(Event):
    """At least one thread is running."""

    type = "session.status_running"


class SessionStatusRescheduled(Event):
    """The server is retrying after an error."""

    type = "session.status_rescheduled"


class SessionStatusIdle(Event):
    """No thread is running. This does not imply that the turn has ended.

    Attributes:
        stop_reason: Why it became idle.
        stop_details: The details of a refusal.
    """

    type = "session.status_idle"
    stop_reason: StopReason
    stop_details: StopDetails | None = None


class SessionStatusTerminated(Event):
    """The session has ended permanently."""

    type = "session.status_terminated"


class SessionError(Event):
    """An error in the session, which often continues afterwards.

    Attributes:
        error: The error's details.
    """

    type = "session.error"
    error: ErrorDetail


class SessionUpdated(Event):
    """The session's settings changed. Only the changed fields are present.

    Attributes:
        title: The new title.
        metadata: The new metadata.
        agent: The new agent configuration.
        budget: The session's budget.
    """

    type = "session.updated"
    title: str | None = None
    metadata: dict[str, str | None] | None = None
    agent: dict[str, Any] | None = None
    budget: Budget | None = None


class SessionUsage(Event):
    """The session's cumulative usage.

    Attributes:
        usage: The cumulative usage.
        budget: The session's budget.
    """

    type = "session.usage"
    usage: UsageSnapshot
    budget: Budget | None = None


class SessionDeleted(Event):
    """The session was deleted."""

    type = "session.deleted"


class SessionThreadCreated(Event):
    """A thread was created for a subagent, an advisor or a workflow run.

    Attributes:
        session_thread_id: The thread's id.
        agent_name: The name of the thread's agent.
        workflow_run_id: The workflow run's id.
    """

    type = "session.thread_created"
    session_thread_id: str
    agent_name: str | None = None
    workflow_run_id: str | None = None


class SessionThreadStatusRunning(ThreadStatus):
    """A thread is running."""

    type = "session.thread_status_running"


class SessionThreadStatusRescheduled(ThreadStatus):
    """The server is retrying a thread after an error."""

    type = "session.thread_status_rescheduled"


class SessionThreadStatusIdle(ThreadStatus):
    """A thread became idle.

    Attributes:
        stop_reason: Why it became idle.
        stop_details: The details of a refusal.
    """

    type = "session.thread_status_idle"
    stop_reason: StopReason
    stop_details: StopDetails | None = None


class SessionThreadStatusTerminated(ThreadStatus):
    """A thread ended."""

    type = "session.thread_status_terminated"


class SpanModelRequestStart(Event):
    """A model request started."""

    type = "span.model_request_start"


class SpanModelRequestEnd(Event):
    """A model request ended.

    Attributes:
        model_request_start_id: The id of the matching `SpanModelRequestStart`.
        model_usage: The request's token counts.
        is_error: Whether the request failed.
    """

    type = "span.model_request_end"
    model_request_start_id: str = ""
    model_usage: ModelUsage = ModelUsage()
    is_error: bool | None = None


class SpanOutcomeEvaluationStart(Event):
    """The grader started to evaluate an outcome.

    Attributes:
        outcome_id: The outcome's id.
        iteration: The index of the attempt, from 0.
    """

    type = "span.outcome_evaluation_start"
    outcome_id: str
    iteration: int = 0


class SpanOutcomeEvaluationOngoing(Event):
    """The grader is still evaluating.

    Attributes:
        outcome_id: The outcome's id.
        iteration: The index of the attempt, from 0.
    """

    type = "span.outcome_evaluation_ongoing"
    outcome_id: str
    iteration: int = 0


class SpanOutcomeEvaluationEnd(Event):
    """The grader's verdict on one attempt.

    Attributes:
        outcome_id: The outcome's id.
        result: The verdict, such as `satisfied` or `failed`.
        iteration: The index of the attempt, from 0.
        explanation: The grader's explanation.
        outcome_evaluation_start_id: The id of the matching `SpanOutcomeEvaluationStart`.
        usage: The token counts of the evaluation.
    """

    type = "span.outcome_evaluation_end"
    outcome_id: str
    result: str
    iteration: int = 0
    explanation: str = ""
    outcome_evaluation_start_id: str = ""
    usage: ModelUsage = ModelUsage()


class WorkflowRunCreated(RunEvent):
    """The primary agent opened a workflow run.

    Attributes:
        name: The run's name.
        description: The run's description.
        phases: The phases that the run declares.
    """

    type = "workflow_run.created"
    name: str = ""
    description: str | None = None
    phases: tuple[DeclaredPhase, ...] = ()


class WorkflowRunStatusRunning(RunEvent):
    """A run started or resumed."""

    type = "workflow_run.status_running"


class WorkflowRunStatusIdle(RunEvent):
    """A run is paused."""

    type = "workflow_run.status_idle"


class WorkflowRunPhaseStarted(RunEvent):
    """A run entered a phase.

    Attributes:
        workflow_run_phase_id: The phase's id.
    """

    type = "workflow_run.phase_started"
    workflow_run_phase_id: str


class WorkflowRunPhaseEnded(RunEvent):
    """A run left a phase, successfully or not.

    Attributes:
        workflow_run_phase_id: The phase's id.
        phase_started_id: The id of the matching `WorkflowRunPhaseStarted`.
    """

    type = "workflow_run.phase_ended"
    workflow_run_phase_id: str
    phase_started_id: str


class WorkflowRunStatusEnded(RunEvent):
    """A run ended.

    Attributes:
        result: How the run ended.
    """

    type = "workflow_run.status_ended"
    result: RunResult = RunResult(type="unknown")


class WorkflowRunError(Event):
    """A run had an error, which does not end it. If `workflow_run_id` is None, a run could not start.

    Attributes:
        error: The error's details.
        workflow_run_id: The workflow run's id.
    """

    type = "workflow_run.error"
    error: ErrorDetail
    workflow_run_id: str | None = None


class EventStart(PreviewEvent):
    """A preview starts. `Preview` combines these events with their deltas.

    Attributes:
        event: The type and id of the previewed event.
    """

    type = "event_start"
    event: Previewed


class EventDelta(PreviewEvent):
    """A preview has new content. `Preview` combines these events.

    Attributes:
        event_id: The id of the previewed event.
        delta: The new content.
    """

    type = "event_delta"
    event_id: str
    delta: Delta
