"""Checks closed calls, changed input, typed output and `outcome.messages` under random faults."""

import pytest
from attrs import evolve

from session_router._core.report_tracker import ReportTracker
from session_router._dispatch.call_closures import CallClosures
from session_router._dispatch.input_change import InputChange

from .seeds import FIRST_REPORT_SEED, run_seed
from .trial import GuaranteeViolation

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("offset", range(24))
def test_every_reply_and_call_is_reported(offset):
    run_seed(FIRST_REPORT_SEED + offset)


def inject_no_report_after_restart(monkeypatch):
    async def watch_no_calls(self):
        return []

    monkeypatch.setattr(CallClosures, CallClosures.watch_recorded_calls.__name__, watch_no_calls)


def inject_run_on_other_input(monkeypatch):
    monkeypatch.setattr(
        InputChange,
        InputChange.apply_to_call.__name__,
        lambda self, call: evolve(call, input=call.input | {"seconds": 4.5}),
    )


def inject_repeated_messages(monkeypatch):
    monkeypatch.setattr(ReportTracker, ReportTracker.mark_reported.__name__, lambda *_: None)


@pytest.mark.parametrize(
    ("inject_bug", "message"),
    [
        (inject_no_report_after_restart, "has the reports []"),
        (inject_run_on_other_input, "did not run on its changed input"),
        (inject_repeated_messages, "the messages of"),
    ],
)
def test_injected_bug_is_detected(monkeypatch, inject_bug, message):
    inject_bug(monkeypatch)
    for offset in range(200):
        try:
            run_seed(FIRST_REPORT_SEED + offset)
        except GuaranteeViolation as violation:
            if message in str(violation):
                return
    pytest.fail(f"No seed reported {message!r}.")
