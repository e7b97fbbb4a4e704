"""Scenarios for the quirks of timing, streams, lists, echoes and copies."""

from datetime import datetime

import anyio
import httpx

from ..support import (
    INTERRUPT,
    build_delegate_script,
    build_message,
    build_result,
    collect_streamed_events,
    filter_by_type,
    get_only_child,
    say_hello,
    start_blocked_child,
    start_session,
    summarize_events,
    think_slowly,
)
from .registry import register_quirk


@register_quirk("step_time", default=0, alternatives={2: 2})
@register_quirk("request_time", default=0, alternatives={2: 2})
@register_quirk("echo_delay", default=0, alternatives={2: 2})
async def measure_turn_duration(sim):
    client = start_session(sim, say_hello)
    await client.send(build_message())
    await sim.until(lambda: client.session.stop_reason)
    return sim.now


@register_quirk("report_delay", default=0.05, alternatives={2: 2})
async def measure_delegation_duration(sim):
    client = start_session(sim, build_delegate_script(say_hello))
    await client.send(build_message())
    await sim.until(lambda: client.session.stop_reason)
    return sim.now


@register_quirk("interrupt_delay", default="idle", alternatives={60: "running"})
async def get_status_after_interrupt(sim):
    client = start_session(sim, think_slowly)
    await client.send_and_collect(build_message())
    await client.send_and_collect(INTERRUPT)
    return client.session.status


@register_quirk("crosspost_delay", default="custom_tool_use", alternatives={0: "status_idle:requires_action"})
async def get_last_event_after_child_call(sim):
    client, _ = await start_blocked_child(sim)
    return summarize_events(client.session.history)[-1]


@register_quirk("backdate_crossposts", default=True, alternatives={True: False})
async def is_crosspost_listed_last(sim):
    client, call = await start_blocked_child(sim)
    return (await client.list_all())[-1]["id"] == call.id


@register_quirk("status_lag", default=("idle", 200), alternatives={5: ("running", 400)}, other_quirks={"step_time": 9})
async def archive_immediately_after_idle(sim):
    client = start_session(sim, say_hello)
    await client.send(build_message())
    await sim.until(lambda: client.session.stop_reason)
    return (await client.get()).json()["status"], (await client.post("/archive")).status_code


@register_quirk("list_lag", default=[1, 1], alternatives={2: [0, 1]})
async def count_listed_events_before_and_after_lag(sim):
    client = start_session(sim)
    client.session.emit({"type": "a"})
    initial_events = await client.list_all()
    await anyio.sleep(2)
    return [len(initial_events), len(await client.list_all())]


@register_quirk("output_lag", default=[0, 1], alternatives={0: [1, 1], 3: [0, 0]})
async def count_listed_outputs_before_and_after_lag(sim):
    session = sim.session()
    session.add_output("report.txt", "text")
    counts = []
    for _ in range(2):
        counts.append(len((await sim.client().request("GET", "/v1/files", params={"scope_id": session.id}))["data"]))
        await anyio.sleep(2)
    return counts


@register_quirk("child_stream_delay", default=200, alternatives={1: 404})
@register_quirk("max_streams", default=200, alternatives={1: 429})
async def open_new_child_stream(sim):
    client = start_session(sim)
    async with (
        client.open_stream(),
        client.open_stream(f"/threads/{client.session.add_thread('a').id}/stream") as stream,
    ):
        return stream.response.status_code


@register_quirk("frame_names", default=b"event: message", alternatives={"type": b"event: a"})
async def get_first_frame_line(sim):
    client = start_session(sim)
    async with client.open_stream() as stream:
        client.session.emit({"type": "a"})
        await stream.read_events()
    return stream.raw.splitlines()[2]


@register_quirk("heartbeat", default=(0, 0, False), alternatives={"comment": (2, 0, False), "ping": (0, 2, False)})
@register_quirk(
    "heartbeat_interval", default=(2, 0, False), alternatives={10: (3, 0, False)}, other_quirks={"heartbeat": "comment"}
)
@register_quirk("max_stream_age", default=(0, 0, False), alternatives={20: (0, 0, True)})
async def read_idle_stream(sim):
    async with start_session(sim).open_stream() as stream:
        await stream.read_all(35)
    return stream.raw.count(b": heartbeat"), stream.raw.count(b"event: ping"), stream.has_ended


@register_quirk("max_unread_frames", default="open", alternatives={3: "dropped"})
@register_quirk("idle_ends_streams", default="open", alternatives={True: "ended"})
async def read_stream_after_turn(sim):
    client = start_session(sim, say_hello)
    async with client.open_stream() as stream:
        await client.send_and_collect(build_message())
        try:
            await stream.read_all()
        except httpx.RemoteProtocolError:
            return "dropped"
    return "ended" if stream.has_ended else "open"


@register_quirk("dead_streams", default=(200, False), alternatives={"closed": (200, True), "refused": (400, True)})
async def stream_archived_session(sim):
    client = start_session(sim)
    client.session.archive()
    async with client.open_stream() as stream:
        await stream.read_all()
    return stream.response.status_code, stream.has_ended


@register_quirk("archive_event", default=(1, 0), alternatives={"stored": (1, 1), "none": (0, 0)})
async def count_streamed_and_stored_archive_events(sim):
    client = start_session(sim)
    return len(await collect_streamed_events(client, lambda: client.post("/archive"))), len(await client.list_all())


@register_quirk("silent_delete", default=[], alternatives={False: ["deleted"]})
async def list_streamed_events_on_delete(sim):
    client = start_session(sim)
    return summarize_events(await collect_streamed_events(client, lambda: client.http.delete(client.path)))


@register_quirk("max_deltas", default=2, alternatives={1: 1})
async def count_deltas_of_two_words(sim):
    client = start_session(sim, say_hello)
    events = await collect_streamed_events(
        client, lambda: client.send(build_message()), **{"event_deltas[]": "agent.message"}
    )
    return len(filter_by_type(events, "event_delta"))


@register_quirk("page_size", default=9, alternatives={4: 4})
@register_quirk("usage_listed", default=9, alternatives={False: 8})
async def count_events_on_first_page(sim):
    client = start_session(sim, say_hello)
    await client.send_and_collect(build_message())
    return len((await client.get("/events")).json()["data"])


async def start_session_with_queued_message(sim):
    client = start_session(sim)
    client.session.auto_echo = False
    await client.send(build_message())
    return client, client.session.emit({"type": "a"})


@register_quirk("queued_in_lists", default=["a", "message"], alternatives={"first": ["message", "a"], "hidden": ["a"]})
async def list_events_with_queued_message(sim):
    client, _ = await start_session_with_queued_message(sim)
    return summarize_events(await client.list_all(limit=1))


@register_quirk("queued_pass_time_filters", default=["a"], alternatives={True: ["a", "message"]})
async def filter_events_with_queued_message(sim):
    client, event = await start_session_with_queued_message(sim)
    return summarize_events(await client.list_all(**{"created_at[gte]": event["processed_at"]}))


@register_quirk("timestamps", default=(True, True), alternatives={"tied": (True, False), "backdated": (False, True)})
async def are_timestamps_sorted_and_distinct(sim):
    client = start_session(sim, say_hello)
    times = [
        datetime.fromisoformat(event["processed_at"])
        for event in await collect_streamed_events(client, lambda: client.send(build_message()))
    ]
    return times == sorted(times), len(set(times)) == len(times)


@register_quirk("cost_in_dollars", default="2", alternatives={True: "0.02"})
async def get_amount_for_two_cents(sim):
    events = await start_session(sim, lambda agent: agent.spend(2)).send_and_collect(build_message())
    return filter_by_type(events, "session.usage")[0]["usage"]["list_cost"]["amount"]


@register_quirk("max_listed_calls", default=5, alternatives={None: 7})
async def count_listed_ids_for_seven_calls(sim):
    events = await start_session(sim, lambda agent: agent.gather(*map(agent.call, "abcdefg"))).send_and_collect(
        build_message()
    )
    return len(events[-1]["stop_reason"]["event_ids"])


@register_quirk("queued_echo", default=["processed"], alternatives={True: ["absent", "processed"]})
@register_quirk(
    "queued_time_is_null",
    default=["absent", "processed"],
    alternatives={True: [None, "processed"]},
    other_quirks={"queued_echo": True},
)
async def list_streamed_message_states(sim):
    client = start_session(sim)
    events = await collect_streamed_events(client, lambda: client.send(build_message()))
    assert len({event["id"] for event in events}) == 1
    return [event["processed_at"] and "processed" if "processed_at" in event else "absent" for event in events]


@register_quirk("send_reply", default=[True], alternatives={"other_ids": [False], "empty": []})
async def compare_response_and_echo_ids(sim):
    client = start_session(sim)
    response = (await client.send(build_message())).json()
    return [event["id"] == client.session.history[0]["id"] for event in response.get("data", [])]


@register_quirk("empty_interrupt_ids", default=True, alternatives={True: False})
async def has_interrupt_id(sim):
    return bool((await start_session(sim).send_and_collect(INTERRUPT))[0]["id"])


def count_copies(session, event_type):
    """Return the count of `event_type` events on the primary, their count on the child, and their distinct ids."""
    primary, child = (filter_by_type(thread.history, event_type) for thread in session.threads.values())
    return len(primary), len(child), len({event["id"] for event in primary + child})


@register_quirk("child_answers_on", default=(1, 1, 2), alternatives={"child": (0, 1, 1), "primary": (1, 0, 1)})
async def count_answer_copies(sim):
    client, call = await start_blocked_child(sim)
    await client.send_and_collect(build_result(call.id))
    assert call.result["session_thread_id"] == call.thread.id
    return count_copies(client.session, "user.custom_tool_result")


def build_interrupt_scenario(event_type):
    async def count_copies_after_interrupt(sim):
        async def run_child(agent):
            await agent.retry()
            await agent.gather(agent.call("bash", permission="ask"), agent.call("pay", permission="deny"))

        client = start_session(sim, build_delegate_script(run_child))
        await client.send_and_collect(build_message())
        await client.send_and_collect(INTERRUPT | {"session_thread_id": get_only_child(client.session).id})
        return count_copies(client.session, event_type)

    return count_copies_after_interrupt


for name, event_type, default, alternatives in [
    ("status_copies_share_id", "session.thread_status_rescheduled", (1, 1, 1), {False: (1, 1, 2)}),
    ("copy_child_errors", "session.error", (0, 1, 1), {True: (1, 1, 1)}),
    ("copy_interrupts", "user.interrupt", (1, 0, 1), {True: (1, 1, 2)}),
    ("copy_server_results", "agent.tool_result", (0, 2, 2), {True: (1, 2, 2)}),
    ("copy_denied_calls", "agent.custom_tool_use", (0, 1, 1), {True: (1, 1, 1)}),
    ("custom_calls_closed_by", "user.custom_tool_result", (0, 0, 0), {"user.custom_tool_result": (0, 1, 1)}),
]:
    register_quirk(name, default=default, alternatives=alternatives)(build_interrupt_scenario(event_type))
