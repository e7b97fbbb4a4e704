"""Checks the six guarantees under random faults. `python -m tests.chaos SEED 1` reruns one seed."""

import anyio
import msgspec
import pytest

from session_router import Allow
from session_router._core import outcome_rules
from session_router._core.call_tracker import CallTracker, RequiredAction
from session_router._core.deduplicator import EventDeduplicator
from session_router._core.ordering import ReadPass
from session_router._core.session_state import SessionState
from session_router._dispatch.approver_chain import ApproverChain
from session_router._session import outcome_tracker
from session_router._session.consumer import history_lister
from session_router._session.consumer.history_lister import HistoryLister
from session_router._session.consumer.primary_reader import PrimaryReader
from session_router._session.message_sender import MessageSender
from session_router._session.responder.answer_sender import AnswerSender
from session_router._store import records
from session_router.service._replica.owned_session import OwnedSession

from .seeds import FIRST_EXTENDED_SEED, run_seed
from .trial import GuaranteeViolation


def mark_slow(seeds):
    return [pytest.param(seed, marks=pytest.mark.slow) for seed in seeds]


@pytest.mark.parametrize("first_seed", [0, *mark_slow(range(6, 300, 6))])
def test_guarantees_hold_under_random_faults(first_seed):
    for seed in range(first_seed, first_seed + 6):
        run_seed(seed)


@pytest.mark.parametrize("offset", [16, *mark_slow([0, 8, *range(24, 200, 8)])])
def test_guarantees_hold_with_late_events_and_in_services(offset):
    for seed in range(FIRST_EXTENDED_SEED + offset, FIRST_EXTENDED_SEED + offset + 8):
        run_seed(seed)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(13_369, id="queued answer is not a copy"),
        pytest.param(13_801, id="equal timestamps span two pages", marks=pytest.mark.slow),
        pytest.param(16_797, id="equal timestamps follow the last read"),
        pytest.param(14_336, id="call is read on the child first"),
        pytest.param(17_164, id="copies of an answer differ in timestamp", marks=pytest.mark.slow),
    ],
)
def test_eviction_neither_drops_nor_repeats_child_events(seed):
    run_seed(seed)


@pytest.mark.parametrize("seed", [0, 10_003, *mark_slow([*range(1, 6), *range(10_004, 10_012)])])
def test_seed_is_deterministic(seed):
    assert run_seed(seed) == run_seed(seed)


def inject_rerun_after_crash(monkeypatch):
    original = records.acquire_claim

    def report_lost_claim_as_fresh(*args, **kwargs):
        state, *other_results = original(*args, **kwargs)
        return records.ClaimState.FRESH if state is records.ClaimState.LOST else state, *other_results

    monkeypatch.setattr(records, original.__name__, report_lost_claim_as_fresh)


def inject_unsaved_results(monkeypatch):
    original = records.save_value

    def save_only_decisions(db, key, value, *args):
        return original(db, key, value, *args) if key.kind == "decision" else (value, True)

    monkeypatch.setattr(records, original.__name__, save_only_decisions)


def inject_takeover_of_live_claim(monkeypatch):
    monkeypatch.setattr(records, "_HAS_NO_LIVE_HOLDER", "1 = 1")


def inject_run_without_confirmation(monkeypatch):
    original = CallTracker.get_required_action

    def skip_confirmation(self, open_call):
        return RequiredAction.RESULT if open_call.call.kind == "custom" else original(self, open_call)

    monkeypatch.setattr(CallTracker, original.__name__, skip_confirmation)


def inject_allow_on_approver_failure(monkeypatch):
    monkeypatch.setattr(ApproverChain, ApproverChain._handle_failure.__name__, lambda *_: Allow())


def inject_no_resend_of_discarded_answer(monkeypatch):
    monkeypatch.setattr(AnswerSender, AnswerSender._wait_for_echo.__name__, lambda *_, **__: anyio.sleep_forever())


def inject_resend_of_accepted_message(monkeypatch):
    async def report_not_accepted(*_):
        return False

    monkeypatch.setattr(MessageSender, MessageSender._check_accepted.__name__, report_not_accepted)
    monkeypatch.setattr(MessageSender, MessageSender._may_be_queued.__name__, lambda *_: False)


def inject_done_at_any_idle_event(monkeypatch):
    def compute_premature_outcome(state: SessionState, **_):
        return state.turn.idle_event and outcome_rules._compute_graded_outcome(state)

    monkeypatch.setattr(outcome_tracker, outcome_rules.compute_outcome.__name__, compute_premature_outcome)


def inject_duplicate_dispatch_of_mirrored_answer(monkeypatch):
    original = EventDeduplicator.admit_event

    def admit_mirrored_answer(self: EventDeduplicator, event, read_pass: ReadPass):
        is_mirrored = read_pass.thread_id and read_pass.is_live and event.type == "user.tool_confirmation"
        return original(self, event, read_pass) or (
            self._threads.get_thread(read_pass.thread_id) if is_mirrored else None
        )

    monkeypatch.setattr(EventDeduplicator, original.__name__, admit_mirrored_answer)


def inject_no_search_for_late_events(monkeypatch):
    monkeypatch.setattr(HistoryLister, HistoryLister.list_unverified.__name__, lambda *_: anyio.lowlevel.checkpoint())


def inject_no_search_for_unknown_call(monkeypatch):
    monkeypatch.setattr(PrimaryReader, PrimaryReader.poll_for_missing_events.__name__, lambda _: None)


def inject_dispatch_of_evicted_events(monkeypatch):
    monkeypatch.setattr(EventDeduplicator, EventDeduplicator._read_archived_flags.__name__, lambda *_: 0)


def inject_checkpoint_without_open_calls(monkeypatch):
    original = CallTracker.restore_checkpoint

    def drop_open_calls(self, checkpoint, *args):
        original(self, msgspec.structs.replace(checkpoint, open_calls=[]), *args)

    monkeypatch.setattr(CallTracker, original.__name__, drop_open_calls)


def inject_wrong_wake_keys(monkeypatch):
    original = OwnedSession.register_wake_keys

    async def register_wrong_keys(self, timeouts):
        await original(self, {f"wrong {key}": timeout for key, timeout in timeouts.items()})

    monkeypatch.setattr(OwnedSession, original.__name__, register_wrong_keys)


def inject_no_listing_after_wake(monkeypatch):
    async def list_no_events(*_):
        return []

    monkeypatch.setattr(history_lister, history_lister.list_tail.__name__, list_no_events)


@pytest.mark.parametrize(
    ("inject_bug", "guarantee_number", "detecting_seed"),
    [
        (inject_duplicate_dispatch_of_mirrored_answer, 2, 6),
        (inject_rerun_after_crash, 3, 16),
        (inject_unsaved_results, 3, 0),
        (inject_takeover_of_live_claim, 3, 13),
        (inject_run_without_confirmation, 3, 20),
        (inject_allow_on_approver_failure, 4, 0),
        (inject_done_at_any_idle_event, 5, 0),
        (inject_resend_of_accepted_message, 5, 2933),
        (inject_no_resend_of_discarded_answer, 6, 2179),
        (inject_no_search_for_late_events, 2, 10_456),
        (inject_no_search_for_unknown_call, 1, 10_173),
        (inject_dispatch_of_evicted_events, 2, 10_013),
        pytest.param(inject_checkpoint_without_open_calls, 6, 10_279, marks=pytest.mark.slow),
        (inject_wrong_wake_keys, 1, 10_279),
        (inject_no_listing_after_wake, 2, 10_098),
    ],
)
def test_injected_bug_is_detected(monkeypatch, inject_bug, guarantee_number, detecting_seed):
    """The seeds after `detecting_seed` are a fallback, because a change in the router's timing changes each trial."""
    inject_bug(monkeypatch)
    seeds = range(detecting_seed, detecting_seed + 300)
    for seed in seeds:
        try:
            run_seed(seed)
        except GuaranteeViolation as violation:
            if f"guarantee {guarantee_number}" in str(violation):
                return
    pytest.fail(f"No seed in {seeds} reported a violation of guarantee {guarantee_number}.")
