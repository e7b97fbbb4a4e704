"""Event builders, and handlers that record what they receive."""

import bisect

import anyio
import pytest

from session_router import Allow, Call

RUNNING = {"type": "session.status_running"}
PREVIEW_START = {"type": "event_start", "event": {"type": "agent.message", "id": "sevt_1"}}

# Overrides the virtual-time backends, for tests that use threads, sockets or CPU time.
real_clock = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])


def build_idle_event(reason="end_turn", *calls, **fields):
    event_ids_field = {"event_ids": [call["id"] for call in calls]} if calls else {}
    return {"type": "session.status_idle", "stop_reason": {"type": reason, **event_ids_field}, **fields}


def build_agent_message(text):
    return {"type": "agent.message", "content": [{"type": "text", "text": text}]}


def build_user_message(text):
    return {"type": "user.message", "content": [{"type": "text", "text": text}]}


def build_builtin_call(name="bash", permission="ask", **fields):
    return {"type": "agent.tool_use", "name": name, "input": {}, "evaluated_permission": permission, **fields}


def build_custom_call(name="work", permission="allow", **fields):
    event = {"type": "agent.custom_tool_use", "name": name, "input": {}, **fields}
    return event | ({"evaluated_permission": permission} if permission else {})


def build_delta(text, **fields):
    """Build a text delta for the message that `PREVIEW_START` starts."""
    chunk = {"type": "content_delta", "content": {"type": "text", "text": text}, **fields}
    return {"type": "event_delta", "event_id": "sevt_1", "delta": chunk}


def build_final_message(text):
    """Build the complete message that `PREVIEW_START` starts."""
    return build_agent_message(text) | {"id": "sevt_1"}


def create_blocked_session(sim):
    """Create a session that is idle with one built-in call that requires confirmation."""
    sim_session = sim.session()
    sim_session.emit(build_idle_event("requires_action", sim_session.emit(build_builtin_call())))
    return sim_session


def cross_post(sim_session, child, event):
    """Emit `event` on the stream of the thread `child` and on the primary stream. Return the primary's copy."""
    return sim_session.emit(sim_session.emit(event, to=child) | {"session_thread_id": child.id})


def record_events(router, *event_types, **filters):
    """Register an observer of `event_types` (default: all). Return the list that it appends events to."""
    observed = []

    @router.on(*event_types or ["*"], **filters)
    async def record_event(event, ctx):
        observed.append(event)

    return observed


def block_observers(router):
    """Register an observer that blocks until the returned `anyio.Event` is set."""
    release = anyio.Event()

    @router.on("*")
    async def wait_for_release(event, ctx):
        await release.wait()

    return release


def record_errors(router):
    """Register an error handler. Return the list that it appends exceptions to."""
    errors = []

    @router.on_error
    async def record_error(error, ctx):
        errors.append(error)

    return errors


def allow_all_calls(router, **options):
    """Register an approver that allows every matching call. Return the list that it appends calls to."""
    approved_calls = []

    @router.approver(**options)
    async def allow_call(call, ctx):
        approved_calls.append(call)
        return Allow()

    return approved_calls


def register_work_tool(router, result="worked", seconds=0, **options):
    """Register a tool `work` that returns `result` after `seconds`. Return the list of started call ids."""
    started_call_ids = []

    @router.tool(**options)
    async def work(call: Call):
        started_call_ids.append(call.id)
        await anyio.sleep(seconds)
        return result

    return started_call_ids


def count_busiest_minute(times):
    """Return the maximum number of `times` (in seconds) in any 60-second window."""
    times = sorted(times)
    return max(bisect.bisect_left(times, time + 60.001) - index for index, time in enumerate(times))


def get_texts(observed):
    return [event.text for event in observed]


def get_content_text(event):
    """Concatenate the text blocks of a raw event."""
    return "".join(block.get("text", "") for block in event["content"])


def record_closed_calls(router, **filters):
    """Register an `on_call_closed` handler. Return the list that it appends each `CallClosed` to."""
    closed_calls = []

    @router.on_call_closed(**filters)
    async def record_closed_call(closed, ctx):
        closed_calls.append(closed)

    return closed_calls
