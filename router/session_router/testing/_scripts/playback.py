"""Replays recorded events, and waits for the client at each user event."""

import math
from collections import deque
from collections.abc import Mapping, Sequence

from anyio.lowlevel import checkpoint

from .._state.calls import get_call_id
from .._state.paginator import parse_timestamp
from .._state.protocol import JsonObject
from .._state.session import THREAD_STATUSES, Driver, SimSession

_RUNNING_STATUS_TYPES = ("session.status_running", "session.thread_status_running")
_TURN_START_TYPES = ("user.message", "user.define_outcome")


def find_primary_id(events: Sequence[JsonObject]) -> str | None:
    """Return the primary thread's id. The first thread status event of a session names it."""
    return next((event["session_thread_id"] for event in events if event["type"] in THREAD_STATUSES), None)


def _is_client_event(event: JsonObject) -> bool:
    return bool(event["type"].startswith(("user.", "system.")))


def _get_match_key(event: JsonObject) -> tuple[str, str | None]:
    return event["type"], get_call_id(event)


def _get_event_time(event: JsonObject) -> float:
    return parse_timestamp(event["processed_at"]) if event.get("processed_at") else -math.inf


class PlaybackDriver(Driver):
    def __init__(
        self, session: SimSession, events: Sequence[JsonObject], children: Mapping[str, Sequence[JsonObject]]
    ) -> None:
        super().__init__(session)
        self._events = events
        self._children = {thread_id: deque(recorded_events) for thread_id, recorded_events in children.items()}
        self._expected_events: dict[tuple[str, str | None], deque[JsonObject]] = {}
        self._arrived_events: dict[tuple[str, str | None], deque[JsonObject]] = {}
        self._matched_ids: set[str] = set()
        for event in events:
            if _is_client_event(event) and event.get("processed_at"):
                self._expected_events.setdefault(_get_match_key(event), deque()).append(event)

    def generate_event_id(self, event: JsonObject) -> str:
        if expected := self._expected_events.get(_get_match_key(event)):
            recorded_id = str(expected.popleft()["id"])
            self._matched_ids.add(recorded_id)
            return recorded_id
        return super().generate_event_id(event)

    def process_events(self, events: list[JsonObject]) -> None:
        for event in events:
            if event["id"] in self._matched_ids:
                self._arrived_events.setdefault(_get_match_key(event), deque()).append(event)
            else:
                self.session.echo(event)

    def load_recording(self) -> None:
        """Make the whole recording history at once."""
        self._expected_events.clear()
        for event in self._events:
            self._emit_recorded_event(event)
        self._finish_playback()

    async def play_recording(self) -> None:
        for index, event in enumerate(self._events):
            await checkpoint()
            trigger = self._find_trigger(index)
            if trigger:
                arrived_events = self._arrived_events.setdefault(_get_match_key(trigger), deque())
                await self.session.runtime.changed.wait_until(arrived_events.__len__)
            if self.session.deleted or self.session.fields["archived_at"]:
                break
            if trigger is event and event.get("processed_at"):
                client_event = arrived_events.popleft()
                self.session.primary.dequeue_event(client_event)
                event = event | {
                    key: client_event[key] for key in ("content", "is_error", "result") if key in client_event
                }
            self._emit_recorded_event(event)
        self._finish_playback()

    def _find_trigger(self, index: int) -> JsonObject | None:
        """Return the recorded client event that must arrive before the event at `index` is emitted, if any."""
        if _is_client_event(self._events[index]):
            return self._events[index]
        # a message's echo follows the status events that it caused.
        trigger = next(
            (event for event in self._events[index : index + 3] if event["type"] not in _RUNNING_STATUS_TYPES), None
        )
        return trigger if trigger and trigger["type"] in _TURN_START_TYPES else None

    def _emit_recorded_event(self, event: JsonObject) -> None:
        self._emit_child_events(_get_event_time(event))
        self.session.emit(event, listed=bool(event.get("processed_at")))

    def _emit_child_events(self, time: float) -> None:
        for thread_id, recorded_events in self._children.items():
            while recorded_events and thread_id in self.session.threads and _get_event_time(recorded_events[0]) <= time:
                self.session.emit(recorded_events.popleft(), to=self.session.threads[thread_id])

    def _finish_playback(self) -> None:
        self._emit_child_events(math.inf)
        self.session.played = True
        self.session.runtime.changed.notify_waiters()
