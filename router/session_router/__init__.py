"""Route Claude Managed Agents session events to handlers, approvers and tools."""

# Imports are lazy: `session-router --help` and the pytest plugin load this package and use none of these names.
lazy from . import events
lazy from ._conversation.conversation import Conversation
lazy from ._conversation.model_requester import Traffic
lazy from ._conversation.reply import Reply
lazy from ._conversation.streaming import ReplyStream
lazy from ._core.calls import Call
lazy from ._core.failed_thread import FailedThread
lazy from ._core.outcomes import (
    AnyOutcome,
    Blocked,
    BudgetReached,
    Done,
    Failed,
    Interrupted,
    Outcome,
    Refused,
    Terminated,
    Unsatisfied,
)
lazy from ._core.runs import Phase, Run
lazy from ._core.threads import Thread, ThreadChange, ThreadState
lazy from ._core.usage import Usage
lazy from ._dispatch.deferred_calls import DeferredCalls
lazy from ._handler_api.context import Context
lazy from ._handler_api.decisions import Allow, Decision, Deny, Escalate
lazy from ._handler_api.deferrals import Defer, DeferredCall
lazy from ._handler_api.reports import Answered, AuditRecord, CallClosed
lazy from ._handler_api.routes import CallNext
lazy from ._handler_api.session import Session
lazy from ._handler_api.session_draft import SessionDraft
lazy from ._handler_api.session_files import SessionFile
lazy from ._http.client import Client
lazy from ._http.listing import Listing
lazy from ._http.stream import EventStream
lazy from ._logging import Log
lazy from ._router import Router
lazy from ._store.extensions import Schema, Transaction
lazy from ._store.store import Store
lazy from .errors import (
    APIConnectionError,
    APIError,
    AuthenticationError,
    BadRequestError,
    BillingError,
    CallAnsweredError,
    CallCancelledError,
    CallExpiredError,
    ConfigurationError,
    ConflictError,
    DeferredCallError,
    IdempotencyError,
    LimitError,
    NotFoundError,
    PendingMessageError,
    PermissionDeniedError,
    RateLimitError,
    RequestTooLargeError,
    RouterError,
    ServerError,
    SessionError,
    SpendLimitError,
    StoreError,
    ToolError,
    UnknownCallError,
    WiringError,
)
lazy from .events import Block
lazy from .service._replica.health import Health
lazy from .service._replica.service import Service

__all__ = [
    "APIConnectionError",
    "APIError",
    "Allow",
    "Answered",
    "AnyOutcome",
    "AuditRecord",
    "AuthenticationError",
    "BadRequestError",
    "BillingError",
    "Block",
    "Blocked",
    "BudgetReached",
    "Call",
    "CallAnsweredError",
    "CallCancelledError",
    "CallClosed",
    "CallExpiredError",
    "CallNext",
    "Client",
    "ConfigurationError",
    "ConflictError",
    "Context",
    "Conversation",
    "Decision",
    "Defer",
    "DeferredCall",
    "DeferredCallError",
    "DeferredCalls",
    "Deny",
    "Done",
    "Escalate",
    "EventStream",
    "Failed",
    "FailedThread",
    "Health",
    "IdempotencyError",
    "Interrupted",
    "LimitError",
    "Listing",
    "Log",
    "NotFoundError",
    "Outcome",
    "PendingMessageError",
    "PermissionDeniedError",
    "Phase",
    "RateLimitError",
    "Refused",
    "Reply",
    "ReplyStream",
    "RequestTooLargeError",
    "Router",
    "RouterError",
    "Run",
    "Schema",
    "ServerError",
    "Service",
    "Session",
    "SessionDraft",
    "SessionError",
    "SessionFile",
    "SpendLimitError",
    "Store",
    "StoreError",
    "Terminated",
    "Thread",
    "ThreadChange",
    "ThreadState",
    "ToolError",
    "Traffic",
    "Transaction",
    "UnknownCallError",
    "Unsatisfied",
    "Usage",
    "WiringError",
    "events",
]
