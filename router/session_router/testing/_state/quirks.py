"""The choices that the protocol leaves to the server."""

from random import Random
from typing import Any, Literal, Self

import attrs


def _define_quirk[T](default: T, *alternatives: Any) -> T:
    """Define a field whose value `Quirks.random` chooses from `default` and `alternatives`."""
    return attrs.field(default=default, metadata={"choices": (default, *alternatives)})


@attrs.frozen(kw_only=True)
class Quirks:
    """How the server behaves where the protocol allows several ways. Times are in seconds.

    The defaults follow the live service, with shorter delays and with its intermittent behaviours disabled.
    """

    # Timing
    step_time: float = _define_quirk(0.0, 0.01, 0.5)
    """How long each action of a script takes."""
    request_time: float = _define_quirk(0.0, 0.02, 0.3)
    """How long each request takes to arrive."""
    echo_delay: float = _define_quirk(0.0, 0.05, 1.0)
    """How long a sent event stays queued."""
    interrupt_delay: float = _define_quirk(0.0, 2.0)
    """How much longer an interrupt stays queued."""
    crosspost_delay: float = _define_quirk(0.1, 0.0, 1.5)
    """How long a child's call takes to reach the primary. Above zero, the idle that lists it is first."""
    report_delay: float = _define_quirk(0.05, 0.0, 0.25)
    """How long a child's report or a run's result takes to reach the primary agent."""
    status_lag: float = _define_quirk(0.0, 0.5)
    """How long the session object's `status` lags behind the status events."""
    list_lag: float = _define_quirk(0.0, 2.0)
    """Each event becomes listable up to this long after it was streamed."""
    output_lag: float = 1.0
    """How long after the session goes idle its output files become listable."""
    child_stream_delay: float = _define_quirk(0.0, 0.5)
    """How long a new child's stream answers 404."""

    # Streams
    frame_names: Literal["message", "type"] = _define_quirk("message", "type")
    """What the `event:` line of a frame holds."""
    heartbeat: Literal["comment", "ping"] | None = _define_quirk(None, "comment", "ping")
    """The heartbeat that an idle stream sends."""
    heartbeat_interval: float = _define_quirk(15.0, 45.0)
    """How long a stream is idle before a heartbeat."""
    max_stream_age: float | None = _define_quirk(600.0, 20.0, None)
    """The age at which the server closes a stream."""
    max_streams: int | None = None
    """How many streams may be open before the next gets 429."""
    max_unread_frames: int | None = None
    """How many unread frames a stream buffers before the server resets the connection."""
    idle_ends_streams: bool = _define_quirk(False, True)
    """Whether an idle session ends its primary streams."""
    dead_streams: Literal["silent", "closed", "refused"] = _define_quirk("silent", "closed", "refused")
    """What a stream opened on a terminated session or thread does."""
    archive_event: Literal["streamed", "stored", "none"] = _define_quirk("streamed", "stored", "none")
    """Where the `session.status_terminated` of an archive is emitted."""
    silent_delete: bool = _define_quirk(True, False)
    """Whether a delete leaves streams open and idle, with no `session.deleted`."""
    max_deltas: int | None = _define_quirk(None, 1)
    """How many deltas of a preview are sent before the rest are dropped."""

    # Lists and timestamps
    page_size: int = _define_quirk(1000, 7, 50)
    """The maximum page size, regardless of the request's `limit`."""
    queued_in_lists: Literal["last", "first", "hidden"] = _define_quirk("last", "first", "hidden")
    """Where a queued event is listed."""
    queued_pass_time_filters: bool = _define_quirk(False, True)
    """Whether a list filtered by time includes queued events."""
    timestamps: Literal["increasing", "tied", "backdated"] = _define_quirk("increasing", "tied", "backdated")
    """`tied` rounds down to milliseconds; `backdated` sets the end of a model request 74 ms back."""
    backdate_crossposts: bool = _define_quirk(False, True)
    """Whether the primary's copy of a call keeps the child's earlier timestamp."""
    usage_listed: bool = _define_quirk(True, False)
    """Whether `session.usage` is stored as well as streamed."""
    cost_in_dollars: bool = False
    """Whether a cost of two cents reads "0.02" instead of "2"."""
    max_listed_calls: int | None = _define_quirk(5, 1, None)
    """The maximum number of open calls in an idle event's `event_ids`."""

    # Echoes and copies
    queued_echo: bool = _define_quirk(False, True)
    """Whether messages, interrupts and confirmations are also streamed while queued."""
    queued_time_is_null: bool = _define_quirk(False, True)
    """Whether a queued event has a null `processed_at` instead of none."""
    send_reply: Literal["events", "other_ids", "empty"] = "events"
    """What a send returns: the events, the events under ids that never recur, or no `data`."""
    empty_interrupt_ids: bool = _define_quirk(False, True)
    """Whether an interrupt's id is the empty string."""
    child_answers_on: Literal["both", "child", "primary"] = _define_quirk("both", "child", "primary")
    """Where the answer to a child's call is emitted. Two copies have different ids."""
    status_copies_share_id: bool = _define_quirk(True, False)
    """Whether a child's status event has the same id on the primary."""
    copy_child_errors: bool = _define_quirk(False, True)
    """Whether a child's `session.error` is also emitted on the primary."""
    copy_interrupts: bool = _define_quirk(False, True)
    """Whether an interrupt that names a child is also emitted on that child."""
    copy_server_results: bool = _define_quirk(False, True)
    """Whether the server's result for a cross-posted call is also emitted on the primary."""
    copy_denied_calls: bool = _define_quirk(False, True)
    """Whether a child's custom call that the server denied is also emitted on the primary."""
    custom_calls_closed_by: Literal["agent.tool_result", "user.custom_tool_result"] = _define_quirk(
        "agent.tool_result", "user.custom_tool_result"
    )
    """The type of the result with which the server closes a custom call."""

    # Request validation
    max_events_per_send: int = 1000
    """How many events one request may hold."""
    refuse_early_answers: bool = _define_quirk(True, False)
    """Whether an answer gets 400 until its call has reached the primary."""
    child_result_delay: float = _define_quirk(0.0, 1.0)
    """How long after a child's call reached the primary its result still gets 400."""
    refuse_late_answers: bool = _define_quirk(True, False)
    """Whether a second confirmation, or an answer to a call the server closed, gets 400."""
    refuse_unknown_answers: bool = _define_quirk(True, False)
    """Whether an answer that names no call gets 400."""
    refuse_parallel_answers: bool = _define_quirk(True, False)
    """Whether answers get 400 while another request with answers is in flight for the session."""
    result_needs_allow: Literal["sent", "accepted", "processed"] = _define_quirk("accepted", "sent", "processed")
    """The stage that an allow must reach before the call's result. `sent` lets the two share a request."""
    refuse_blocked_redirect: bool = _define_quirk(False, True)
    """Whether an interrupt plus a message gets 400 while calls are open."""
    refuse_second_archive: bool = _define_quirk(False, True)
    """Whether archiving a thread or session twice gets 400."""
    open_runs_block_archive: bool = _define_quirk(True, False)
    """Whether a paused run stops its session from being archived or deleted."""
    budget_error_codes: bool = _define_quirk(True, False)
    """Whether a refused budget has an `error_code`, or names the reason only in its message."""

    # Turn lifecycle
    announce_twice: bool = _define_quirk(False, True)
    """Whether a waiting thread runs and goes idle once more before an answer's echo."""
    stale_idles: bool = _define_quirk(False, True)
    """Whether a session idle lists a child's call once more after its answer."""
    messages_join_turn: bool = _define_quirk(True, False)
    """Whether a message sent during a turn shares that turn's idle."""
    idle_interrupt: Literal["echo", "idle", "nothing"] = _define_quirk("echo", "idle", "nothing")
    """What interrupting a finished session emits: its echo, a new idle as well, or nothing."""
    interrupt_drops_messages: bool = False
    """Whether an interrupt discards the messages still queued."""
    interrupt_pauses_runs: bool = _define_quirk(False, True)
    """Whether an interrupt pauses open runs, with no event, until the next message."""
    runs_keep_running: bool = _define_quirk(True, False)
    """Whether a run keeps the session running while every thread waits for the client."""
    archive_writes_results: bool = _define_quirk(False, True)
    """Whether the calls of an archived thread get error results."""
    idle_before_report: bool = False
    """Whether the session goes idle while a report is in transit to the primary agent."""
    idle_before_grading: bool = _define_quirk(False, True)
    """Whether the session goes idle before each evaluation of an outcome."""
    announce_graders: bool = _define_quirk(False, True)
    """Whether a grader's thread is announced and listed."""
    late_advice: bool = _define_quirk(False, True)
    """Whether advice arrives after the advisor's thread has terminated."""
    bare_failures: bool = _define_quirk(True, False)
    """Whether billing and terminal errors skip the thread's status event, and termination is emitted twice."""

    @classmethod
    def random(cls, seed: int, **fixed: Any) -> Self:
        """Choose random quirks under which a correct client can still finish its work.

        Args:
            seed: The random seed. Equal seeds give equal quirks.
            **fixed: Fields to set instead of choosing them.
        """
        rng = Random(seed)
        values = {field.name: rng.choice(field.metadata["choices"]) for field in attrs.fields(cls) if field.metadata}
        return cls(**values | fixed)
