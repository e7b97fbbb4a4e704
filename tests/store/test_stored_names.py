"""Names that go into stored hashes, including those that the released dumps lack."""

from session_router import ThreadState


def test_thread_states_keep_their_released_values():
    expected = {"running", "rescheduling", "idle", "requires_action", "terminated", "archived"}
    assert {state.value for state in ThreadState} >= expected
