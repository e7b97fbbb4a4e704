"""Adds long histories, old calls and events that become listable late to the basic trial."""

import contextlib
from random import Random
from unittest import mock

import anyio
import attrs

from session_router.testing import Quirks

from .trial import Trial, get_event_key

CALL_TYPES = ("agent.tool_use", "agent.mcp_tool_use", "agent.custom_tool_use")
LATE_EVENT_TIMEOUT = 2 * 3600
"""The seconds within which an attached observer must receive a late event that is not an open call."""
LATE_CALL_TIMEOUT = 300
"""The seconds within which a late call must be answered once it is listable, if there is no other fault."""
MAX_LATENESS = 3300
"""The most seconds by which timestamps advance while an event is not listable."""
SCALED_LIMITS = {
    "session_router._core.deduplicator._MAX_SHORT_HISTORY_KEYS": 20,
    "session_router._core.deduplicator._MIN_CHECKPOINT_KEYS": 20,
    "session_router._core.key_window._KEYS_PER_MARKER": 5,
    "session_router._session.consumer.history_lister._OVERLAP_EVENT_COUNT": 10,
}
"""The router's limits for trials with small pages, so that it treats their cheap histories as long ones."""
EVICTION_LIMITS = {
    "session_router._core.deduplicator._MIN_RETAINED_KEYS": 50,
    "session_router._core.deduplicator._EVICTION_BATCH_SIZE": 10,
    "session_router._core.deduplicator._MAX_CHECKPOINT_KEYS": 40,
}
"""Makes the router evict keys from memory, and omit keys of the unverified period from its checkpoints."""


class HistoryTrial(Trial):
    max_turn_count = 2

    def __init__(self, seed):
        super().__init__(seed)
        self.history_rng = Random(f"history {seed}")
        self.is_full_scale = self.history_rng.random() < 0.04
        """Whether the trial has thousands of events, and the real page size and limits."""
        self.page_size = 1000 if self.is_full_scale else self.history_rng.choice([30, 60])
        self.padding_count = 2100 if self.is_full_scale else self.page_size + 10
        """The number of events that follow an old or late event, which is more than one page."""
        self.remaining_injection_count = 1 if self.is_full_scale else self.history_rng.randint(1, 2)
        self.evicts_keys = not self.is_full_scale and self.history_rng.random() < 0.2
        self.last_listable_time = 0
        self.remaining_lateness = MAX_LATENESS

    async def run(self):
        with contextlib.ExitStack() as stack:
            limits = ({} if self.is_full_scale else SCALED_LIMITS) | (EVICTION_LIMITS if self.evicts_keys else {})
            for name, limit in limits.items():
                stack.enter_context(mock.patch(name, limit))
            return await super().run()

    def build_quirks(self):
        return Quirks.random(self.seed, page_size=self.page_size)

    def create_session(self):
        return self.install_history_faults(super().create_session())

    def install_history_faults(self, sim_session):
        """Add a day-old history, and wrap `emit`, so that some of the primary thread's events become old or late."""
        emit = sim_session.emit
        rng = self.history_rng
        for _ in range(rng.choice([0, self.page_size, self.page_size])):
            emit({"type": "agent.thinking"}, listed_after=0)
        self.sim.advance_timestamps(86_400)

        def emit_with_faults(event, *, to=None, **options):
            is_eligible = to in (None, sim_session.primary) and is_call_or_intermediate_message(event)
            if not (is_eligible and self.remaining_injection_count and rng.random() < 0.3):
                return emit(event, to=to, **options)
            self.remaining_injection_count -= 1
            listing_delay = rng.choice([None, 4, 12, 40])
            if listing_delay:
                self.sim.faults.cut_streams("reset", of=sim_session.primary.id)
            emitted_event = emit(event, listed_after=listing_delay)
            if listing_delay:
                self.late_event_ids.add(emitted_event["id"])
                self.last_listable_time = max(self.last_listable_time, self.sim.now + listing_delay)
            # Advancing the timestamps ages the event without the cost of simulating an hour of probes.
            lateness = min(rng.choice([0, 20, 600, MAX_LATENESS]), self.remaining_lateness)
            self.remaining_lateness -= lateness
            self.sim.advance_timestamps(lateness)
            for _ in range(rng.choice([1, self.padding_count, self.padding_count])):
                emit({"type": "agent.thinking"})
            self.sim.advance_timestamps(0.1)  # so that `Quirks.timestamps` backdates no event behind the padding
            if not listing_delay:
                self.sim.faults.cut_streams(of=sim_session.primary.id)
            return emitted_event

        sim_session.emit = emit_with_faults
        return sim_session

    async def age_history(self):
        """Wait until every event is listable, and then make all of them a day older."""
        await anyio.sleep(max(self.last_listable_time - self.sim.now, self.sim.quirks.list_lag))
        self.sim.advance_timestamps(86_400)

    def check_confirmation_time(self, call):
        if self.late_event_ids:  # a late call also delays the calls that follow it
            deadline = max(self.last_listable_time, call.reached_primary_at) + LATE_CALL_TIMEOUT
            self.check_guarantee(1, (call.answered_at or 0) < deadline, f"answered late: {call}")
        else:
            # This trial cuts the stream, so the call may be found by a listing that has several pages.
            super().check_confirmation_time(call, self.count_extra_pages(call) * self.sim.quirks.request_time)

    def count_extra_pages(self, call):
        """Count the requests for a primary listing's second or later page while `call` was unanswered."""
        return sum(
            call.reached_primary_at <= request.time <= (call.answered_at or 0)
            for request in self.sim.requests
            if "page" in request.query and request.path.endswith(f"{self.sim_session.id}/events")
        )

    def check_missed_events(self, missed, thread):
        if self.sim.quirks.list_lag and thread is self.sim_session.primary:
            # More than a page can be emitted within the lag, so the backstop may find these after the outcome.
            newest_ids = {event.get("id") for event in thread.history[-self.page_size :] if self.is_full_scale}
            self.late_event_ids.update(get_event_key(event) for event in missed if event.id not in newest_ids)
            missed = [event for event in missed if event.id in newest_ids]
        super().check_missed_events(missed, thread)

    async def check_late_events(self, observed):
        if not self.late_event_ids:
            return
        await self.stop_faults()
        self.sim.faults.cut_streams()
        await self.wait_for_late_events(observed, LATE_EVENT_TIMEOUT)

    async def stop_faults(self):
        """Remove the faults and quirks that cause reconnects, and wait until every event is listable."""
        self.sim.faults.clear()
        self.sim.quirks = attrs.evolve(self.sim.quirks, max_stream_age=600, heartbeat=None)
        await anyio.sleep(max(self.last_listable_time - self.sim.now, 0))

    async def wait_for_late_events(self, observed, timeout):
        poll_interval = 1
        with anyio.move_on_after(timeout):
            while self.find_missed_late_ids(observed):
                await anyio.sleep(poll_interval)
                poll_interval *= 1.5
        missed_ids = self.find_missed_late_ids(observed)
        self.check_guarantee(2, not missed_ids, f"late events were never observed: {sorted(missed_ids, key=str)}")

    def find_missed_late_ids(self, observed):
        return self.late_event_ids - {get_event_key(event) for event, _ in observed}


def is_call_or_intermediate_message(event):
    """A turn's last message is excluded, because an outcome waits for late events only up to the listing lag."""
    if event["type"] == "agent.message":
        return event["content"][0]["text"].startswith("step")
    return event["type"] in CALL_TYPES
