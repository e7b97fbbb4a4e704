"""The events that the server sends.

A workload generates bursts of events. After each burst, the server waits for the answers to its calls.
"""

import itertools
import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

type JsonObject = dict[str, Any]
type Burst = list[JsonObject]

PRIMARY_THREAD_ID = "sthr_primary"
PRIMARY_AGENT_NAME = "lead"
USER_MESSAGE: JsonObject = {"type": "user.message", "content": [{"type": "text", "text": "Go."}]}
CUSTOM_TOOL_NAME = "lookup_order"
"""The tool must return its `order_id` argument."""
CHILD_STREAM_KEY = "child_stream"
"""The event key that holds the id of the child thread whose stream carries the event. It is removed before sending."""
TRACES_DIRECTORY = Path(__file__).parents[2] / "shared" / "traces"

_WORDS = ["the", "session", "test", "passed", "file.py:", "return", '"value"', "naïve", "→", "error\n", "and", "of"]
_USAGE = {"input_tokens": 2012, "output_tokens": 134, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 900}
_END_TURN = {"type": "end_turn"}
_event_counter = itertools.count()


def generate_traffic(
    event_count: int, burst_size: int = 20_000, thread_count: int = 4, delegation_probability: float = 0.1
) -> Iterator[Burst]:
    """At least `event_count` events of tool calls, messages and delegation. None requires an answer."""
    events = _iter_traffic_events(event_count, thread_count, delegation_probability)
    return map(list, itertools.batched(events, burst_size, strict=False))


def generate_recordings(event_count: int) -> Iterator[Burst]:
    """The recorded sessions, repeated with new ids up to `event_count` events, as one session that never terminates."""
    traces = [path.read_text() for path in sorted(TRACES_DIRECTORY.glob("*.jsonl"))]
    _, burst = _build_turn_start(thread_count=0)
    for index, trace in enumerate(itertools.cycle(text for text in traces if "session.status_running" in text)):
        first_status = next(json.loads(line) for line in trace.splitlines() if "session.thread_status_" in line)
        trace = trace.replace(first_status["session_thread_id"], PRIMARY_THREAD_ID)
        trace = trace.replace('"sevt_', f'"sevt_{index}_').replace('"sthr_0', f'"sthr_{index}_')
        events = map(json.loads, trace.splitlines())
        burst += [event for event in events if event["type"] != "session.status_terminated"]
        if len(burst) >= event_count:
            break
    yield burst


def generate_calls(
    thread_count: int, burst_count: int, is_custom: bool = False, emits_idle_events: bool = True
) -> Iterator[Burst]:
    """`burst_count` bursts in which each subagent asks to run a command or, if `is_custom`, calls the custom tool."""
    thread_ids, burst = _build_turn_start(thread_count)
    yield burst + _build_running_statuses(thread_ids)
    for _ in range(burst_count):
        calls = [
            _build_custom_call(thread_id) if is_custom else _build_call("ask", session_thread_id=thread_id)
            for thread_id in thread_ids
        ]
        yield calls + [_build_requires_action(call) for call in calls if emits_idle_events]
        echoes = [
            build_echo(build_expected_answer(call) or {}) | {"session_thread_id": call["session_thread_id"]}
            for call in calls
        ]
        yield echoes + _build_running_statuses(thread_ids)
    yield _build_turn_end(*thread_ids)


def generate_calls_without_results(event_count: int) -> Iterator[Burst]:
    """Custom calls of 25 subagents, with no results on the primary thread. Only the final idle events close them."""
    thread_ids, burst = _build_turn_start(thread_count=25)
    for thread_id in itertools.islice(itertools.cycle(thread_ids), event_count // 3):
        call = _build_custom_call(thread_id)
        burst += [call, _build_requires_action(call), _build_status(thread_id, "running")]
    yield burst + _build_turn_end(*thread_ids)


def generate_large_event(byte_count: int) -> Iterator[Burst]:
    """A tool result whose JSON encoding has about `byte_count` bytes."""
    line = '    return f"{order.id} has shipped"  # one line of a long file\n'
    call = _build_call("allow")
    text = line * (byte_count // (len(json.dumps(line)) - 2))
    _, burst = _build_turn_start(thread_count=0)
    yield [*burst, call, _build_result(call, [{"type": "text", "text": text}]), *_build_turn_end()]


def generate_previews(message_count: int, delta_count: int) -> Iterator[Burst]:
    """`message_count` messages, each previewed in `delta_count` deltas."""
    _, burst = _build_turn_start(thread_count=0)
    yield burst
    delta = {"type": "content_delta", "content": {"type": "text", "text": "a word "}}
    for _ in range(message_count):
        message = _build_event("agent.message", content=[{"type": "text", "text": "a word " * delta_count}])
        start = {"type": "event_start", "event": {"type": "agent.message", "id": message["id"]}}
        deltas = [{"type": "event_delta", "event_id": message["id"], "delta": delta} for _ in range(delta_count)]
        yield _build_model_request(start, *deltas, message)
    yield _build_turn_end()


def generate_child_messages(thread_count: int, message_count: int) -> Iterator[Burst]:
    """`message_count` messages on the stream of each of `thread_count` subagents."""
    rng = random.Random(0)
    thread_ids, burst = _build_turn_start(thread_count)
    yield burst + _build_running_statuses(thread_ids)
    yield [
        _build_event("agent.message", content=_build_content(rng, 60)) | {CHILD_STREAM_KEY: thread_id}
        for thread_id in thread_ids
        for _ in range(message_count)
    ]
    yield _build_turn_end(*thread_ids)


WORKLOADS: dict[str, Callable[..., Iterator[Burst]]] = {
    "traffic": generate_traffic,
    "recordings": generate_recordings,
    "calls": generate_calls,
    "results_missing": generate_calls_without_results,
    "large_event": generate_large_event,
    "previews": generate_previews,
    "child_messages": generate_child_messages,
    "empty": lambda: iter(()),
}


def build_expected_answer(event: JsonObject) -> JsonObject | None:
    """Return the answer that the server waits for after `event`, or None if it requires no answer."""
    if event.get("evaluated_permission") == "ask":
        return build_confirmation(event["id"])
    if event.get("name") == CUSTOM_TOOL_NAME:
        content = [{"type": "text", "text": event["input"]["order_id"]}]
        return {"type": "user.custom_tool_result", "custom_tool_use_id": event["id"], "content": content}
    return None


def get_answered_call_id(answer: JsonObject) -> str:
    """Return the id of the call that `answer` answers correctly, or an empty string if it is incorrect."""
    if answer.get("result") == "allow":
        return str(answer["tool_use_id"])
    text = "".join(block["text"] for block in answer.get("content", ()))
    return text if text == answer.get("custom_tool_use_id") else ""


def build_confirmation(call_id: str) -> JsonObject:
    return {"type": "user.tool_confirmation", "tool_use_id": call_id, "result": "allow"}


def build_echo(event: JsonObject) -> JsonObject:
    """Return a client's `event` with the id that the server assigns to it."""
    return event | {"id": f"{event.get('tool_use_id') or event.get('custom_tool_use_id') or 'sevt_message'}_echo"}


def _iter_traffic_events(event_count: int, thread_count: int, delegation_probability: float) -> Iterator[JsonObject]:
    rng = random.Random(0)
    thread_ids, events = _build_turn_start(thread_count)
    emitted_count = 0
    while emitted_count < event_count:
        yield from events
        emitted_count += len(events)
        if rng.random() >= delegation_probability:
            call = _build_call("allow", is_mcp=rng.random() < 0.05)
            thinking = [_build_event("agent.thinking")] if rng.random() < 0.3 else []
            messages = [_build_event("agent.message", content=_build_content(rng, 60))] if rng.random() < 0.35 else []
            events = [*_build_model_request(*thinking, *messages, call), _build_result(call, _build_content(rng, 200))]
        else:
            thread_id = rng.choice(thread_ids)
            task = _build_content(rng, 60)
            report = _build_content(rng, 200)
            usage = {"input_tokens": 100 * emitted_count, "output_tokens": emitted_count}
            events = [
                _build_event("agent.thread_message_sent", to_session_thread_id=thread_id, content=task),
                _build_status(thread_id, "running"),
                _build_status(thread_id, "idle", stop_reason=_END_TURN),
                _build_event("agent.thread_message_received", from_session_thread_id=thread_id, content=report),
                _build_event("session.usage", usage=usage),
            ]
    yield from _build_turn_end()


def _build_turn_start(thread_count: int) -> tuple[list[str], Burst]:
    """Return the ids of `thread_count` subagent threads, and the events that start a turn and create them."""
    thread_ids = [f"sthr_{index:024}" for index in range(thread_count)]
    created_events = [
        _build_event("session.thread_created", session_thread_id=thread_id, agent_name="helper")
        for thread_id in thread_ids
    ]
    statuses = [_build_event("session.status_running"), _build_status(PRIMARY_THREAD_ID, "running")]
    return thread_ids, [*statuses, build_echo(USER_MESSAGE), *created_events]


def _build_turn_end(*running_thread_ids: str) -> Burst:
    thread_ids = (*running_thread_ids, PRIMARY_THREAD_ID)
    statuses = [_build_status(thread_id, "idle", stop_reason=_END_TURN) for thread_id in thread_ids]
    return [*statuses, _build_event("session.status_idle", stop_reason=_END_TURN)]


def _build_model_request(*output_events: JsonObject) -> Burst:
    start = _build_event("span.model_request_start")
    end = _build_event("span.model_request_end", model_request_start_id=start["id"], is_error=False, model_usage=_USAGE)
    return [start, *output_events, end]


def _build_call(permission: str, *, is_mcp: bool = False, **fields: object) -> JsonObject:
    fields |= {"evaluated_permission": permission}
    if is_mcp:
        fields |= {"mcp_server_name": "github"}
        return _build_event("agent.mcp_tool_use", name="get_pull", input={"number": 7}, **fields)
    return _build_event("agent.tool_use", name="bash", input={"command": "pytest -q tests/test_orders.py"}, **fields)


def _build_custom_call(thread_id: str) -> JsonObject:
    call = _build_event("agent.custom_tool_use", name=CUSTOM_TOOL_NAME, evaluated_permission="allow")
    return call | {"session_thread_id": thread_id, "input": {"order_id": call["id"]}}


def _build_requires_action(call: JsonObject) -> JsonObject:
    stop_reason = {"type": "requires_action", "event_ids": [call["id"]]}
    return _build_status(call["session_thread_id"], "idle", stop_reason=stop_reason)


def _build_result(call: JsonObject, content: list[JsonObject]) -> JsonObject:
    kind = call["type"].removeprefix("agent.").removesuffix("_use")
    return _build_event(f"agent.{kind}_result", content=content, is_error=False, **{f"{kind}_use_id": call["id"]})


def _build_running_statuses(thread_ids: list[str]) -> Burst:
    return [_build_status(thread_id, "running") for thread_id in thread_ids]


def _build_status(thread_id: str, status: str, **fields: object) -> JsonObject:
    agent_name = PRIMARY_AGENT_NAME if thread_id == PRIMARY_THREAD_ID else "helper"
    return _build_event(f"session.thread_status_{status}", session_thread_id=thread_id, agent_name=agent_name, **fields)


def _build_content(rng: random.Random, max_words: int) -> list[JsonObject]:
    return [{"type": "text", "text": " ".join(rng.choices(_WORDS, k=rng.randint(1, max_words)))}]


def _build_event(event_type: str, **fields: object) -> JsonObject:
    return {"id": f"sevt_{next(_event_counter):024}", "type": event_type, **fields}
