"""Checks under random faults that an attach does not return an old outcome after another client's message."""

import pytest

from session_router._session.consumer.primary_reader import PrimaryReader

from .seeds import FIRST_FINISHED_SESSION_SEED, run_seed
from .trial import GuaranteeViolation

pytestmark = pytest.mark.slow


def run_seeds():
    for offset in range(40):
        run_seed(FIRST_FINISHED_SESSION_SEED + offset)


def test_outcome_belongs_to_the_latest_turn():
    run_seeds()


def test_outcome_before_the_second_listing_is_detected(monkeypatch):
    monkeypatch.setattr(PrimaryReader, "is_history_complete", True)
    with pytest.raises(GuaranteeViolation, match="guarantee 5"):
        run_seeds()
