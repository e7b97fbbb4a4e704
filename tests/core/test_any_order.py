"""Any legal reordering, duplication or reconnect gives the same state, one answer per call, and no early answer.

A `stream_id` is a child's thread id, or None for the primary thread's stream.
"""

import json
from collections import Counter
from datetime import UTC, datetime, timedelta

from hypothesis import given, settings
from hypothesis import strategies as st

from session_router import Done, events
from session_router._core.call_tracker import RequiredAction
from session_router._core.ordering import ReadPass
from session_router._core.outcome_rules import compute_outcome
from session_router._core.session_state import SessionState

PRIMARY_ID = "sthr_0"
START_TIME = datetime(2027, 1, 1, tzinfo=UTC)

call_specs = st.fixed_dictionaries(
    {
        "type": st.sampled_from(["agent.tool_use", "agent.mcp_tool_use", "agent.custom_tool_use"]),
        "permission": st.sampled_from(["ask", "allow", "deny", None]),
        "decision": st.sampled_from(["allow", "deny"]),
        "is_queued_first": st.booleans(),  # a confirmation may appear twice with one id: queued, then processed
        "is_mirrored": st.booleans(),  # an answer may also appear on the child's stream, with a different id
    }
)
thread_specs = st.lists(st.lists(call_specs, max_size=3), min_size=1, max_size=3)


class Scenario:
    """The steps of each thread in a session. A step is an event and the set of stream ids that carry it."""

    def __init__(self, specs):
        self.event_count = 0
        self.required_answers = {}
        """By echo event id, the `(call_id, action)` that must be answered before the server emits that echo."""
        self.thread_steps = [list(self.iter_thread_steps(f"sthr_{index}", calls)) for index, calls in enumerate(specs)]

    def build_event(self, event_type, **fields):
        self.event_count += 1
        return {"type": event_type, "id": f"sevt_{self.event_count}", **fields}

    def iter_thread_steps(self, thread_id, specs):
        is_child = thread_id != PRIMARY_ID
        stream_id = thread_id if is_child else None
        thread_field = {"session_thread_id": thread_id} if is_child else {}
        status_fields = {"session_thread_id": thread_id, "agent_name": thread_id}

        def build_status_step(status, **fields):
            return self.build_event(f"session.thread_status_{status}", **status_fields, **fields), {None, stream_id}

        if is_child:
            yield self.build_event("session.thread_created", **status_fields), {None}
            yield build_status_step("running")
        for spec in specs:
            permission = spec["permission"]
            is_custom = spec["type"] == "agent.custom_tool_use"
            call = self.build_event(
                spec["type"], name="t", input={}, evaluated_permission=permission, mcp_server_name="s"
            )
            answers = []
            if permission == "ask":
                confirmation = {"tool_use_id": call["id"], "result": spec["decision"]}
                answers += [(RequiredAction.CONFIRMATION, "user.tool_confirmation", confirmation)]
            if is_custom and permission != "deny" and (permission != "ask" or spec["decision"] == "allow"):
                answers += [(RequiredAction.RESULT, "user.custom_tool_result", {"custom_tool_use_id": call["id"]})]
            idle_step = build_status_step("idle", stop_reason={"type": "requires_action", "event_ids": [call["id"]]})
            yield call, {stream_id}
            if answers:
                yield idle_step
                if is_child:
                    # A child's call can reach the primary thread after the idle event that lists it.
                    yield call | thread_field, {None}
            for action, event_type, fields in answers:
                echo = self.build_event(event_type, **fields, **thread_field)
                self.required_answers[echo["id"]] = call["id"], action
                if spec["is_queued_first"] and action is RequiredAction.CONFIRMATION:
                    yield echo | {"processed_at": None}, {None}
                yield echo, {None}
                if is_child and spec["is_mirrored"]:
                    yield self.build_event(event_type, **fields), {stream_id}
            if answers:
                yield build_status_step("running")
        yield self.build_event("agent.message", content=[{"type": "text", "text": f"from {thread_id}"}]), {stream_id}
        yield self.build_event("span.model_request_end", model_usage={"output_tokens": 7}), {stream_id}
        yield build_status_step("idle", stop_reason={"type": "end_turn"})

    def interleave_steps(self, rng):
        """Yield all threads' steps in a random interleaving, with each event timestamped and decoded."""
        start_events = [
            self.build_event("session.status_running"),
            self.build_event("session.thread_status_running", session_thread_id=PRIMARY_ID, agent_name=PRIMARY_ID),
            self.build_event("user.message", content=[]),
        ]
        steps = [(event, {None}) for event in start_events]
        queues = [list(thread_steps) for thread_steps in self.thread_steps]
        while any(queues):
            steps.append(rng.choice([queue for queue in queues if queue]).pop(0))
        steps.append((self.build_event("session.status_idle", stop_reason={"type": "end_turn"}), {None}))
        for index, (event, stream_ids) in enumerate(steps):
            timestamped_event = {"processed_at": (START_TIME + timedelta(milliseconds=index)).isoformat(), **event}
            yield events.decode(json.dumps(timestamped_event).encode()), stream_ids


class StateDriver:
    """Applies events to a `SessionState` as the runtime does, and counts an answer whenever one becomes required."""

    def __init__(self) -> None:
        self.state: SessionState = SessionState()
        self.state.record_threads([{"id": PRIMARY_ID}])
        self.dispatch_counts = Counter()
        self.answer_counts = Counter()
        self.required_actions = set()
        self.primary_event_ids = set()

    def start_read_pass(self, stream_id, *, is_live):
        return self.state.deduplicator.start_read_pass(stream_id, is_live=is_live)

    def apply_events(self, batch, read_pass: ReadPass):
        for event in batch:
            if read_pass.thread_id is None:
                self.primary_event_ids.add(event.id)
            if self.state.deduplicator.admit_event(event, read_pass) and not event.queued:
                self.dispatch_counts[(event.type, event.call_id) if isinstance(event, events.Answer) else event.id] += 1
        if not read_pass.is_live:
            self.state.deduplicator.finish_listing(read_pass)
        call_tracker = self.state.calls
        required_actions = {
            (call_id, call_tracker.get_required_action(open_call))
            for call_id, open_call in call_tracker.open_calls.items()
        }
        for call_id, action in required_actions - self.required_actions:
            # The server can reject an answer to a call that has not reached the primary thread.
            assert call_id in self.primary_event_ids
            if action is not RequiredAction.WAIT_FOR_IDLE:
                self.answer_counts[call_id, action] += 1
        self.required_actions = required_actions

    def summarize_threads(self):
        return {
            thread.id: (
                thread.is_primary,
                thread.agent_name,
                thread.state,
                thread.stop_reason,
                thread.open_calls,
                thread.usage,
            )
            for thread in self.state.threads.by_id.values()
        }


class UnreliableConnection:
    """Delivers one thread's stream and history to a `StateDriver`, with random delays and disconnections."""

    def __init__(self, driver, stream_id, rng):
        self.driver = driver
        self.stream_id = stream_id
        self.rng = rng
        self.history = []
        self.in_flight = []
        self.stream_pass = None

    def emit_event(self, event):
        self.history.append(event)
        if self.stream_pass:
            self.in_flight.append(event)

    def list_history(self, *, has_lag):
        # An event can become listable some time after it is emitted, so a listing may omit any of the last three.
        listable_count = len(self.history) - 3 * has_lag
        listed = [
            event for index, event in enumerate(self.history) if index < listable_count or self.rng.random() < 0.5
        ]
        self.driver.apply_events(listed, self.driver.start_read_pass(self.stream_id, is_live=False))

    def perform_random_action(self):
        action = self.rng.choice(["deliver"] * 4 + ["disconnect", "connect", "connect", "list", "wait"])
        if action == "disconnect":
            self.stream_pass = None
            self.in_flight = []
        elif action == "connect" and not self.stream_pass:
            self.stream_pass = self.driver.start_read_pass(self.stream_id, is_live=True)
            self.list_history(has_lag=True)
        elif action == "list":
            self.list_history(has_lag=True)
        elif action == "deliver" and self.in_flight:
            batch_size = self.rng.randint(1, len(self.in_flight))
            self.driver.apply_events(self.in_flight[:batch_size], self.stream_pass)
            del self.in_flight[:batch_size]


@settings(max_examples=400)
@given(thread_specs, st.randoms(use_true_random=True))
def test_state_is_independent_of_delivery_order(specs, rng):
    scenario = Scenario(specs)
    in_order = StateDriver()
    reordered = StateDriver()
    stream_ids = [None, *(f"sthr_{index}" for index in range(1, len(specs)))]
    in_order_passes = {stream_id: in_order.start_read_pass(stream_id, is_live=True) for stream_id in stream_ids}
    connections = {stream_id: UnreliableConnection(reordered, stream_id, rng) for stream_id in stream_ids}

    for event, event_stream_ids in scenario.interleave_steps(rng):
        required_answer = scenario.required_answers.get(event.id)
        if required_answer and required_answer not in reordered.answer_counts:
            # The server waits for the answer, so a later listing is complete.
            connections[None].list_history(has_lag=False)
            assert required_answer in reordered.answer_counts
        assert compute_outcome(reordered.state) is None
        for stream_id in sorted(event_stream_ids, key=str):
            in_order.apply_events([event], in_order_passes[stream_id])
            connections[stream_id].emit_event(event)
        for connection in connections.values():
            connection.perform_random_action()
    for connection in connections.values():
        connection.list_history(has_lag=False)

    assert reordered.summarize_threads() == in_order.summarize_threads()
    assert reordered.dispatch_counts == in_order.dispatch_counts
    assert set(reordered.dispatch_counts.values()) == {1}
    assert reordered.answer_counts == in_order.answer_counts == dict.fromkeys(scenario.required_answers.values(), 1)
    outcome = compute_outcome(reordered.state)
    assert outcome == compute_outcome(in_order.state)
    assert (type(outcome), outcome.text, outcome.usage.output_tokens) == (Done, f"from {PRIMARY_ID}", 7 * len(specs))
