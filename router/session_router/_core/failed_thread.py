"""A failed subagent, as outcomes and checkpoints have it. Its field names are stored."""

from attrs import frozen

from ..events import ErrorDetail


@frozen(kw_only=True)
class FailedThread:
    """A subagent that failed or refused."""

    id: str
    """The thread's id."""
    agent_name: str | None = None
    """The name of its agent, if known."""
    stop_reason: str
    """`retries_exhausted`, `refusal`, or `terminated` if an unrecoverable error ended it while it was working."""
    error: ErrorDetail | None = None
    """The last error in the thread's history. None for a refusal, or if the history could not be read."""
    category: str | None = None
    """The refusal's category, if the server reported one."""
    explanation: str | None = None
    """The refusal's explanation, if the server reported one."""
