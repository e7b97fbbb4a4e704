"""Checkpoints store the keys of answers, so their format cannot change."""

import pytest

from session_router import events
from session_router._core.deduplicator import compute_answer_key, compute_key


@pytest.mark.parametrize("call_id", ["sevt_1", "", "it's", "\"'\\\n", "naïve\ud800"])
def test_answer_key_equals_the_general_key(call_id):
    event = events.AgentToolResult(id="sevt_2", tool_use_id=call_id)
    assert compute_answer_key(event) == compute_key(event) == repr(("agent.tool_result", call_id))
