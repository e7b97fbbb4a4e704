"""Applies events to the session state, then dispatches them to observers and subscribers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ... import events
from ..._core.ordering import ReadPass
from ..._core.previews import PreviewTracker
from ..._core.session_state import StateChanges
from ..._core.threads import TRANSITIONS, Thread, ThreadChange, ThreadTransition
from ..._dispatch.observers import Item, Observers
from ..._dispatch.spool import Spool
from ..protocols import ProgressTracker
from ..runtime import SessionRuntime
from .key_file import KeyFile
from .subscribers import Subscribers

_MAX_CHUNK_ITEMS = 128
_PREVIEW_FRAME_TYPES = frozenset({events.EventStart, events.EventDelta})


class EventProcessor:
    """All methods are synchronous, so user code never blocks a reader."""

    def __init__(
        self,
        runtime: SessionRuntime,
        spool: Spool,
        observers: Observers,
        subscribers: Subscribers,
        *,
        progress_tracker: ProgressTracker | None,
        on_changes: Callable[[StateChanges], None],
        on_calls_changed: Callable[[], None],
    ) -> None:
        self._runtime = runtime
        self._state = runtime.state
        self._state.deduplicator.key_archive = KeyFile()
        self._spool = spool
        self._observers = observers
        self._subscribers = subscribers
        self._progress_tracker = progress_tracker
        self._on_changes = on_changes
        self._on_calls_changed = on_calls_changed
        self._last_routes = runtime.routes
        self._pending_items: list[Item] = []
        self._pending_threads: list[Thread] = []

    def process_events(
        self, batch: Sequence[events.Event], read_pass: ReadPass, previews: PreviewTracker | None = None
    ) -> None:
        state = self._state
        admit = state.deduplicator.admit_event
        pending_items = self._pending_items
        pending_threads = self._pending_threads
        is_silent = read_pass.silent_until is not None
        is_tracked = self._progress_tracker is not None
        for event in batch:
            if previews:
                self._add_previews(previews.apply_event(event), read_pass)
            # Not deduplicated: a preview frame has the id of the event that follows it.
            if type(event) in _PREVIEW_FRAME_TYPES:
                self._add_previews([event], read_pass)
                continue
            thread = admit(event, read_pass)
            # Changes are taken after each event, to dispatch them in order. A silent listing takes them per batch.
            if state.has_changes and (not is_silent or state.inferred_events):
                self._process_changes(event, thread, is_silent=is_silent)
            elif thread is None:
                continue
            elif is_tracked:
                self._add_item(event, thread)
            else:
                pending_items.append(event)
                pending_threads.append(thread)
        state.deduplicator.finish_batch(batch, read_pass)
        if state.has_changes:
            self._process_changes(is_silent=is_silent)
        self._dispatch_items()
        if state.calls.has_changes:
            self._on_calls_changed()
        if self._last_routes is not self._runtime.routes:  # the agent checks must run again
            self._last_routes = self._runtime.routes
            self._runtime.on_progress()
        self._subscribers.notifier.notify_waiters()

    def flush_changes(self, *, is_silent: bool = False) -> None:
        """Dispatch the state changes that no event caused."""
        self._on_calls_changed()
        self._process_changes(is_silent=is_silent)
        self._dispatch_items()
        self._subscribers.notifier.notify_waiters()

    def dispatch_previews(self, previews: Iterable[events.Event], read_pass: ReadPass) -> None:
        self._add_previews(previews, read_pass)
        self._dispatch_items()

    def _add_item(self, item: Item, thread: Thread) -> None:
        tracker = self._progress_tracker
        selected_items = (
            tracker.select_items(item, thread, is_syncing=not self._runtime.is_synced) if tracker else [item]
        )
        self._pending_items += selected_items
        self._pending_threads += [thread] * len(selected_items)

    def _add_previews(self, previews: Iterable[events.Event], read_pass: ReadPass) -> None:
        for preview in previews:
            # When the spool is full, drop previews, except those that report the end of a preview.
            if self._spool.available_bytes > 0 or getattr(preview, "state", "streaming") != "streaming":
                self._pending_items.append(preview)
                self._pending_threads.append(self._state.threads.get_thread(read_pass.thread_id))

    def _dispatch_items(self) -> None:
        """Enqueue the pending items in chunks, to amortize the overhead of the queues."""
        pending_items = self._pending_items
        pending_threads = self._pending_threads
        observed_types = self._runtime.routes.observers
        for start in range(0, len(pending_items), _MAX_CHUNK_ITEMS):
            items = pending_items[start : start + _MAX_CHUNK_ITEMS]
            threads = pending_threads[start : start + _MAX_CHUNK_ITEMS]
            self._subscribers.publish_items(items, threads)
            items_by_thread: dict[Thread, list[Item]] = defaultdict(list)
            for item, thread in zip(items, threads, strict=True):
                if type(item) in observed_types:
                    items_by_thread[thread].append(item)
            for thread, thread_items in items_by_thread.items():
                self._observers.enqueue_items(thread_items, thread)
        pending_items.clear()
        pending_threads.clear()

    def _process_changes(
        self, event: events.Event | None = None, event_thread: Thread | None = None, *, is_silent: bool
    ) -> None:
        """Queue the inferred events, then `event` if it has a thread to be dispatched on, then the transitions."""
        changes = self._state.take_changes()
        for inferred_event, thread in changes.inferred_events:
            self._add_item(inferred_event, thread)
        if event is not None and event_thread is not None:
            self._add_item(event, event_thread)
        for transition in changes.transitions:
            if not is_silent:
                self._add_transition(transition)
            if transition.thread.ended:
                self._observers.stop_worker(transition.thread)
        self._on_changes(changes)

    def _add_transition(self, transition: ThreadTransition) -> None:
        thread = transition.thread
        old_state = transition.old_state
        new_state = transition.new_state
        if new_state not in TRANSITIONS[old_state]:
            self._runtime.log.warning(
                "unexpected thread transition", thread=thread.id, old=str(old_state), new=str(new_state)
            )
        if self._progress_tracker or ThreadChange in self._runtime.routes.observers:
            self._add_item(ThreadChange(thread.id, old_state, new_state, transition.stop_reason), thread)
