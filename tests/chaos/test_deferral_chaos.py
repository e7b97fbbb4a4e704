"""Checks the guarantees for deferred calls under random faults."""

import pytest

from session_router import Transaction
from session_router._store import records
from session_router.service._storage.session_table import SessionTable

from .seeds import FIRST_DEFERRAL_SEED, run_seed
from .trial import GuaranteeViolation


@pytest.mark.slow
@pytest.mark.parametrize("offset", range(20))
def test_guarantees_hold_for_deferred_calls(offset):
    run_seed(FIRST_DEFERRAL_SEED + offset)


def inject_rerun_of_deferred_call(monkeypatch):
    original = records.acquire_claim

    def report_deferral_as_lost(*args):
        state, value = original(*args)
        return (records.ClaimState.LOST, None) if state is records.ClaimState.DEFERRED else (state, value)

    monkeypatch.setattr(records, original.__name__, report_deferral_as_lost)
    monkeypatch.setattr(records, records.find_deferred_key.__name__, lambda *_: None)


def inject_answer_that_stays_queued(monkeypatch):
    monkeypatch.setattr(SessionTable, SessionTable.consume_message.__name__, lambda *_, **__: True)


def inject_answer_without_wake(monkeypatch):
    monkeypatch.setattr(Transaction, Transaction.fire_wake_key.__name__, lambda *_: None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inject_bug", "guarantee_number"),
    [(inject_rerun_of_deferred_call, 3), (inject_answer_that_stays_queued, 5), (inject_answer_without_wake, 1)],
)
def test_injected_bug_is_detected(monkeypatch, inject_bug, guarantee_number):
    inject_bug(monkeypatch)
    for offset in range(100):
        try:
            run_seed(FIRST_DEFERRAL_SEED + offset)
        except GuaranteeViolation as violation:
            if f"guarantee {guarantee_number}" in str(violation):
                return
    pytest.fail(f"No seed reported a violation of guarantee {guarantee_number}.")
