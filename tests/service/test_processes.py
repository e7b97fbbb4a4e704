"""A small version of `python -m benchmarks.service chaos`."""

import pytest

from benchmarks.service import run_chaos_test


@pytest.mark.slow
def test_replicas_survive_restarts_sigkill_sigstop_and_a_database_outage():
    results = run_chaos_test(session_count=30, mean_call_interval=10, lease=3)
    assert results["outcomes"] == {"Done": 30} and results["finished"]["distinct"] == 30
    assert results["unanswered"] == results["messages_not_once"] == 0 and not results["contradicted"]
    assert results["charge"]["distinct"] >= 30 and results["charge"]["repeated"] == 0
    assert results["seen"]["distinct"] == results["calls"]
    assert results["kill"]["sessions"] and results["stop"]["sessions"]
