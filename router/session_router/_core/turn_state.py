"""The state of the current turn, from which its outcome is computed."""

from collections.abc import Mapping
from typing import Any

from attrs import define

from .. import events
from .ordering import MIN_SORT_KEY, Latest, SortKey
from .outcomes import EndReason
from .output_tracker import OutputTracker
from .report_tracker import ReportTracker

MAX_LAST_MESSAGE_LENGTH = 2000


@define(eq=False)
class SentEvent:
    """A message, outcome definition or interrupt that this client sends, tracked until its echo is processed."""

    signature: tuple[object, ...]
    prior_status_key: SortKey = MIN_SORT_KEY
    """The sort key of the session's status at the time of sending. That status cannot be its outcome."""
    is_posted: bool = False
    """Whether the request is in flight or may have reached the server."""
    is_accepted: bool = False
    id: str = ""
    preceding_ids: frozenset[str] = frozenset()
    """The ids of the messages that were queued before it."""
    is_lost: bool = False
    """Whether the session has stayed idle without processing it."""
    is_echoed: bool = False
    """Whether the server has echoed it, as queued or as processed."""

    @property
    def is_interrupt(self) -> bool:
        return self.signature[0] == events.UserInterrupt.type


def compute_signature(event: Mapping[str, Any]) -> tuple[object, ...]:
    """Return a key that matches an echo if the POST response is late, lost or has other ids. Its hash is stored."""
    blocks = [(block.get("type"), block.get("text")) for block in event.get("content") or ()]
    return event["type"], event.get("description"), event.get("session_thread_id") or None, *blocks


def get_input_text(event: events.UserMessage | events.UserDefineOutcome) -> str:
    """Return the text of an input, cut one character after the limit so that a reader can tell that it was cut."""
    return (event.text if isinstance(event, events.UserMessage) else event.description)[: MAX_LAST_MESSAGE_LENGTH + 1]


class TurnState:
    """Each field holds the latest value by sort key, so the arrival order of events does not matter."""

    def __init__(self) -> None:
        self.status: Latest[events.Event] = Latest()
        self.message: Latest[events.AgentMessage] = Latest()
        self.error: Latest[events.ErrorDetail] = Latest()
        self.definition: Latest[events.UserDefineOutcome] = Latest()
        self.verdict: Latest[events.SpanOutcomeEvaluationEnd] = Latest()
        self.evaluation: Latest[events.SpanOutcomeEvaluationEnd] = Latest()
        self.has_seen_interrupt = False
        self.interrupt: Latest[events.UserInterrupt] = Latest()
        self.start_key = MIN_SORT_KEY
        self.last_input_key = MIN_SORT_KEY
        self.last_input_text: str | None = None
        """The start of the last input's text. None if there is no input, or a checkpoint has omitted it."""
        self.last_turn_end_key = MIN_SORT_KEY
        self.budget_change_key = MIN_SORT_KEY
        self.primary_activity_key = MIN_SORT_KEY
        self.end_reason: EndReason | None = None
        self.sent_events: list[SentEvent] = []
        """The events from this client that the session has not processed yet."""
        self.queued_ids: set[str] = set()
        """The ids of the queued messages from all clients."""
        self.pending_interrupt: events.UserInterrupt | None = None
        """An accepted interrupt. Its idle event can precede its echo, and a session at its budget sends no echo."""
        self.interrupted_thread_ids: set[str] = set()
        """The ids of the child threads that an accepted interrupt has not stopped yet."""
        self.overridden_status: events.Event | None = None
        """The stream's last status, if a status from a listing has a later timestamp."""
        self.stale_status_key: SortKey | None = None
        """The sort key of a status that an answer, interrupt or budget change has superseded."""
        self.unconfirmed_idle_key: SortKey | None = None
        """The sort key of an idle event from the history that the session object contradicts."""
        self.events_without_text: dict[str, events.Event] = {}
        """By id, the events that were restored from a checkpoint and whose text has not been listed yet."""
        self.output = OutputTracker()
        self.reports = ReportTracker()

    @property
    def idle_event(self) -> events.SessionStatusIdle | None:
        status = self.status.value
        return status if isinstance(status, events.SessionStatusIdle) else None

    @property
    def stop_reason(self) -> str | None:
        return self.idle_event.stop_reason.type if self.idle_event else None

    @property
    def is_running(self) -> bool:
        return self.status.value is not None and self.idle_event is None

    @property
    def has_started(self) -> bool:
        """Whether the session has ever received input."""
        return bool(
            self.status.value
            or self.sent_events
            or self.queued_ids
            or self.end_reason
            or self.last_input_key > MIN_SORT_KEY
        )

    @property
    def is_interrupted(self) -> bool:
        return self.pending_interrupt is not None or self.interrupt.sort_key > self.last_input_key

    @property
    def text(self) -> str:
        turn_start = self.start_key
        for sent in self.sent_events:  # a turn that failed before it processed the sent message has no text
            if (
                sent.prior_status_key <= self.last_turn_end_key
                and sent.prior_status_key != self.status.sort_key
                and not sent.is_interrupt
            ):
                turn_start = max(turn_start, sent.prior_status_key)
        return self.message.value.text if self.message.value and self.message.sort_key > turn_start else ""

    @property
    def latest_error(self) -> events.ErrorDetail | None:
        return self.error.value if self.error.sort_key > self.start_key else None

    def expect_echo(self, event: Mapping[str, Any]) -> SentEvent:
        sent = SentEvent(compute_signature(event), self.status.sort_key, preceding_ids=frozenset(self.queued_ids))
        self.sent_events = [*(earlier for earlier in self.sent_events if not earlier.is_lost), sent]
        return sent

    def discard_sent_event(self, sent: SentEvent) -> None:
        if sent in self.sent_events:
            self.sent_events.remove(sent)

    def record_processed(self, sent: SentEvent) -> None:
        """Record that `sent` was processed. Messages are processed in order, so earlier queued ones were dropped."""
        if sent in self.sent_events and not sent.is_interrupt:
            del self.sent_events[: self.sent_events.index(sent)]
            self.queued_ids -= sent.preceding_ids
        self.discard_sent_event(sent)

    def mark_unprocessed_lost(self) -> None:
        self.queued_ids.clear()
        for sent in self.sent_events:
            sent.is_lost = sent.is_accepted

    def mark_status_stale(self, sort_key: SortKey | None) -> None:
        """Record that an answer, interrupt or budget change has superseded the status at `sort_key`, if given."""
        self.stale_status_key = sort_key or self.stale_status_key

    def mark_idle_unconfirmed(self) -> None:
        """Record that the session object contradicts the current status, an idle from the history."""
        self.unconfirmed_idle_key = self.status.sort_key

    def confirm_idle(self) -> None:
        self.unconfirmed_idle_key = None

    def add_queued_inputs(self, event_ids: set[str]) -> None:
        """Record messages that the server has accepted, but that its history omits while they are queued."""
        self.queued_ids |= event_ids

    def record_accepted_interrupt(self, thread_id: str | None, *, ends_turn: bool) -> None:
        if ends_turn:
            self.pending_interrupt = events.UserInterrupt(session_thread_id=thread_id)
        elif thread_id:
            self.interrupted_thread_ids.add(thread_id)

    def take_pending_interrupt(self) -> events.UserInterrupt | None:
        """Remove and return the accepted interrupt, because the message about to be sent starts a new turn."""
        interrupt = self.pending_interrupt
        self.pending_interrupt = None
        return interrupt

    def restore_pending_interrupt(self, interrupt: events.UserInterrupt | None) -> None:
        """Undo `take_pending_interrupt` after the message failed, unless a newer interrupt is pending."""
        self.pending_interrupt = self.pending_interrupt or interrupt

    def record_thread_stopped(self, thread_id: str) -> None:
        self.interrupted_thread_ids.discard(thread_id)

    def record_primary_activity(self, sort_key: SortKey) -> None:
        self.primary_activity_key = max(self.primary_activity_key, sort_key)

    def record_budget_change(self, sort_key: SortKey) -> None:
        self.budget_change_key = sort_key

    def mark_interrupt_seen(self) -> None:
        self.has_seen_interrupt = True

    def mark_ended(self, reason: EndReason) -> None:
        """Record the end of the session. `archived` and `deleted` are final, and replace `terminated`."""
        if self.end_reason in (None, "terminated"):
            self.end_reason = reason

    def has_pending_interrupt(self, thread_id: str) -> bool:
        """Whether a pending interrupt targets `thread_id`."""
        targets = [sent.signature[2] for sent in self.sent_events if sent.is_interrupt]
        targets += [self.pending_interrupt.session_thread_id or None] if self.pending_interrupt else []
        return thread_id in self.interrupted_thread_ids or thread_id in targets or None in targets

    def record_status(self, event: events.Event, sort_key: SortKey, *, is_live: bool) -> None:
        is_latest = self.status.set_if_newer(event, sort_key)
        if is_latest or is_live:
            self.overridden_status = None if is_latest else event
        if isinstance(event, events.SessionStatusIdle) and event.stop_reason.type != "requires_action":
            self.last_turn_end_key = max(self.last_turn_end_key, sort_key)

    def record_input(self, event: events.UserMessage | events.UserDefineOutcome, sort_key: SortKey) -> None:
        if event.queued:
            self.queued_ids.add(event.id)
            return
        self.queued_ids.discard(event.id)
        if isinstance(event, events.UserDefineOutcome):
            self.definition.set_if_newer(event, sort_key)
        self.output.record_input(event, sort_key)
        if sort_key > self.last_input_key:
            self.last_input_key = sort_key
            self.last_input_text = get_input_text(event)
            if self.last_turn_end_key >= self.start_key:
                self.start_key = sort_key

    def record_inferred_input(self, event: events.UserMessage | events.UserDefineOutcome, sort_key: SortKey) -> None:
        """Record an input that the turn which started at `sort_key` must have processed."""
        if sent := next((sent for sent in self.sent_events if sent.id == event.id), None):
            self.record_processed(sent)
        self.record_input(event, sort_key)

    def record_interrupt(self, event: events.UserInterrupt, sort_key: SortKey) -> None:
        """Record an interrupt of the session or its primary thread."""
        if event.queued:
            self.pending_interrupt = event
        elif self.interrupt.set_if_newer(event, sort_key):
            self.pending_interrupt = None

    def record_client_event(self, event: events.ClientEvent) -> None:
        is_owned = self._match_echo(event)
        # A message after an interrupt starts a new turn. For an owned message, `take_pending_interrupt` cleared it.
        if not (is_owned or event.queued or isinstance(event, events.UserInterrupt)):
            self.pending_interrupt = None

    def _match_echo(self, event: events.Event) -> bool:
        """Match `event` to an entry of `sent_events`, and return whether there is one."""
        if not self.sent_events:
            return False
        match = next((sent for sent in self.sent_events if sent.id and sent.id == event.id), None)
        if match is None:
            echo_signature = compute_signature(event.raw)
            candidates = (
                sent
                for sent in self.sent_events
                if sent.is_posted and sent.signature == echo_signature and event.id not in sent.preceding_ids
            )
            match = next((sent for sent in candidates if not (sent.is_echoed and event.queued)), None)
        if match is None:
            return False
        match.is_echoed = True
        match.is_accepted = True
        match.id = event.id
        if not event.queued:
            self.record_processed(match)
        return True
