"""Summarizes whether a replica can route its sessions."""

from attrs import frozen

from ...errors import APIError, AuthenticationError, BillingError, SessionError, StoreError
from .._storage.outcome_codec import format_error
from .replica import Replica


@frozen(kw_only=True)
class Health:
    """The health of one replica."""

    ok: bool
    """Whether the replica is running, holds its lease, and can use the store and the API."""
    replicas: int = 0
    """The number of replicas, including this one."""
    sessions: int = 0
    """The number of sessions that this replica owns."""
    attaching: int = 0
    """The number of owned sessions that are not routed yet, for example because of the rate limit."""
    failing: int = 0
    """The number of owned sessions whose last attach failed, or whose stream or POSTs fail repeatedly."""
    error: str | None = None
    """The reason that `ok` is false or, if it is true, the error of one failing session."""


def compute_health(replica: Replica | None) -> Health:
    if replica is None or replica.is_leaving:
        return Health(ok=False, error="The service is not running.")
    owned_sessions = [
        owned_session for owned_session in replica.owned_sessions.copy().values() if not owned_session.is_released
    ]
    errors = [error for owned_session in owned_sessions if (error := owned_session.current_error)]
    is_serving = any(owned_session.is_serving and not owned_session.current_error for owned_session in owned_sessions)
    outages = [error for error in errors if isinstance(error, StoreError) or (_is_outage(error) and not is_serving)]
    holds_lease = replica.holds_lease
    cause: Exception | None = next(iter(outages or errors), None)
    if not holds_lease:
        cause = replica.heartbeat_error or SessionError("The lease was not renewed in time.")
    return Health(
        ok=holds_lease and not outages,
        replicas=len(replica.replica_ids),
        sessions=len(owned_sessions),
        attaching=sum(not owned_session.is_serving for owned_session in owned_sessions),
        failing=len(errors),
        error=format_error(cause) if cause else None,
    )


def _is_outage(error: Exception) -> bool:
    """Whether `error` affects the API or the account, and not only one session."""
    return isinstance(error, AuthenticationError | BillingError) or (
        isinstance(error, APIError) and (error.transient or error.status is None)
    )
