"""Collects the messages and the failed subagents that the next outcome reports."""

from collections.abc import Container
from typing import Any

from attrs import define, field

from .. import events
from .failed_thread import FailedThread
from .ordering import MIN_SORT_KEY, SortKey
from .outcomes import Outcome
from .threads import Thread

MAX_MESSAGES = 10_000
MAX_MESSAGE_BYTES = 16 * 2**20
_FAILURE_STOP_REASONS = ("retries_exhausted", "refusal")


@define
class Report:
    """What happened between two outcomes."""

    messages: dict[str, tuple[SortKey, events.AgentMessage]] = field(factory=dict)
    """By event id, in arrival order."""
    failed_threads: dict[str, FailedThread] = field(factory=dict)
    omitted_count: int = 0
    byte_count: int = 0

    def build_fields(self, unrecovered_ids: Container[str]) -> dict[str, Any]:
        """Return the fields of an outcome. `unrecovered_ids` are the messages whose text the history did not have."""
        entries = sorted(self.messages.values(), key=lambda entry: entry[0])
        messages = tuple(message for _, message in entries if message.id not in unrecovered_ids)
        return {
            "messages": messages,
            "omitted_message_count": self.omitted_count + len(entries) - len(messages),
            "failed_threads": tuple(self.failed_threads.values()),
        }

    def set_message(self, message_id: str, message: events.AgentMessage, sort_key: SortKey) -> None:
        messages = self.messages
        if message_id in messages:
            self.byte_count -= messages[message_id][1].size
        messages[message_id] = sort_key, message
        self.byte_count += message.size

    def omit_oldest_messages(self, max_bytes: int) -> None:
        """Omit a tenth at once, so that the cost per message stays constant."""
        for message_id in list(self.messages)[:-1]:
            if len(self.messages) <= 0.9 * MAX_MESSAGES and self.byte_count <= 0.9 * max_bytes:
                return
            self.byte_count -= self.messages.pop(message_id)[1].size
            self.omitted_count += 1


class ReportTracker:
    """Items stay pending until an outcome has them, so one that is listed late goes to the next outcome."""

    def __init__(self) -> None:
        self.pending = Report()
        self.reported = Report()
        """The report of the last outcome, which is computed again for as long as the session stays idle."""
        self.reported_key = ""
        self.max_bytes = MAX_MESSAGE_BYTES
        """The limit on the JSON of the pending messages."""
        self.infers_outcomes = False
        """Whether each earlier turn counts as reported, because a history is read whose outcomes are not computed."""
        self.max_listing_lag = 0.0
        """Seconds for which a message from a checkpoint stays pending, if no listing has had its content."""
        self._has_inferred_outcome = False

    def stop_inferring(self, *, has_outcome: bool) -> None:
        """Record that the history was read. An outcome at its end also counts as reported once a new turn starts."""
        self._has_inferred_outcome = self.infers_outcomes and has_outcome
        self.infers_outcomes = False

    def get_report(self, outcome_key: str) -> Report:
        return self.reported if outcome_key == self.reported_key else self.pending

    def record_message(self, message: events.AgentMessage, sort_key: SortKey, *, is_reordering: bool) -> None:
        if not is_reordering or message.id in self.pending.messages:
            pending = self.pending
            pending.set_message(message.id or repr(sort_key), message, sort_key)
            if len(pending.messages) > MAX_MESSAGES or pending.byte_count > self.max_bytes:
                pending.omit_oldest_messages(self.max_bytes)

    def record_thread_status(self, thread: Thread, event: events.ThreadStatus) -> None:
        """Record a child's status, before it is applied to `thread`."""
        failed_threads = self.pending.failed_threads
        if isinstance(event, events.SessionThreadStatusIdle):
            if event.stop_reason.type in _FAILURE_STOP_REASONS:
                details = event.stop_details or events.StopDetails()
                failed_threads[thread.id] = FailedThread(
                    id=thread.id,
                    agent_name=event.agent_name or thread.agent_name,
                    stop_reason=event.stop_reason.type,
                    category=details.category,
                    explanation=details.explanation,
                )
            elif thread.id in failed_threads and failed_threads[thread.id].stop_reason == "terminated":
                del failed_threads[thread.id]  # the idle event that preceded its end was listed late
        # A workflow run also terminates its working threads when it is stopped.
        elif isinstance(event, events.SessionThreadStatusTerminated) and thread.working and not thread.run_id:
            agent_name = event.agent_name or thread.agent_name
            failed_threads[thread.id] = FailedThread(id=thread.id, agent_name=agent_name, stop_reason="terminated")

    def record_turn_start(self) -> None:
        if self.infers_outcomes or self._has_inferred_outcome:
            self.pending = Report()
        self._has_inferred_outcome = False

    def mark_reported(self, outcome: Outcome) -> None:
        """Move the items of `outcome` out of `pending`."""
        if outcome._key == self.reported_key:
            return
        self._has_inferred_outcome = False
        previous = self.pending
        self.pending = Report()
        self.reported = Report(omitted_count=previous.omitted_count)
        self.reported_key = outcome._key
        reported_ids = {message.id for message in outcome.messages} | {thread.id for thread in outcome.failed_threads}
        latest_key = max((sort_key for sort_key, _ in previous.messages.values()), default=MIN_SORT_KEY)
        for message_id, (sort_key, message) in previous.messages.items():
            may_be_listed = (latest_key[0] - sort_key[0]).total_seconds() < self.max_listing_lag
            is_reported = message.id in reported_ids or not (message.content or may_be_listed)
            (self.reported if is_reported else self.pending).set_message(message_id, message, sort_key)
        for thread_id, failure in previous.failed_threads.items():
            (self.reported if thread_id in reported_ids else self.pending).failed_threads[thread_id] = failure
