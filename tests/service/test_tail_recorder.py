"""The order of the events from which a reader resumes, when an attach lists the history more than once."""

from session_router import events
from session_router.service._replica.history_loader import TailRecorder

HISTORY = [events.AgentMessage(id=f"sevt_{index}", content=()) for index in range(6)]


def test_longer_listing_during_the_sync_puts_older_events_first():
    recorder = TailRecorder(lambda: True)
    recorder.publish_events("sesn_1", HISTORY[4:], is_live=False)
    recorder.publish_events("sesn_1", HISTORY, is_live=False)
    assert recorder.take_events() == HISTORY


def test_unfinished_listing_after_the_sync_is_ignored():
    is_syncing = True
    recorder = TailRecorder(lambda: is_syncing)
    recorder.publish_events("sesn_1", HISTORY[4:], is_live=False)
    is_syncing = False
    recorder.publish_events("sesn_1", HISTORY[:2], is_live=False)
    assert recorder.take_events() == HISTORY[4:]
