"""Scenarios for the quirks of request validation and of the turn lifecycle."""

import anyio

from ..support import (
    IDLE,
    INTERRUPT,
    OUTCOME,
    build_allow,
    build_budget,
    build_call_script,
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


@register_quirk("max_events_per_send", default=200, alternatives={1: 400})
async def send_two_events(sim):
    return await start_session(sim).send_for_status(build_message(), build_message())


@register_quirk("refuse_early_answers", default=400, alternatives={False: 200}, other_quirks={"crosspost_delay": 60})
@register_quirk("child_result_delay", default=200, alternatives={60: 400})
async def answer_child_call(sim):
    client, call = await start_blocked_child(sim)
    return await client.send_for_status(build_result(call.id))


@register_quirk("refuse_late_answers", default=400, alternatives={False: 200})
async def answer_after_interrupt(sim):
    client, call = await start_blocked_child(sim)
    await client.send_and_collect(INTERRUPT)
    return await client.send_for_status(build_result(call.id))


@register_quirk("refuse_unknown_answers", default=400, alternatives={False: 200})
async def answer_unknown_call(sim):
    return await start_session(sim).send_for_status(build_allow("sevt_none"))


@register_quirk("refuse_parallel_answers", default=1, alternatives={False: 0}, other_quirks={"request_time": 1})
async def count_refusals_of_concurrent_answers(sim):
    client = start_session(sim, lambda agent: agent.gather(agent.call("a", server="s"), agent.call("b", server="s")))
    await client.send_and_collect(build_message())
    async with anyio.create_task_group() as tasks:
        for call_id in client.session.calls:
            tasks.start_soon(client.send, build_allow(call_id))
    return len(sim.refusals)


@register_quirk(
    "result_needs_allow",
    default=[400, 200],
    alternatives={"sent": [200], "processed": [400, 400]},
    other_quirks={"echo_delay": 1},
)
async def send_result_with_and_after_allow(sim):
    client, call = await start_blocked_child(sim, permission="ask")
    if await client.send_for_status(build_allow(call.id), build_result(call.id)) == 200:
        return [200]
    await client.send(build_allow(call.id))
    return [400, await client.send_for_status(build_result(call.id))]


@register_quirk("refuse_blocked_redirect", default=200, alternatives={True: 400})
async def send_interrupt_and_message_with_open_call(sim):
    client, _ = await start_blocked_child(sim)
    return await client.send_for_status(INTERRUPT, build_message())


@register_quirk("refuse_second_archive", default=[200] * 4, alternatives={True: [200, 400] * 2})
async def archive_thread_and_session_twice(sim):
    client = start_session(sim)
    thread = f"/threads/{client.session.add_thread('a').id}"
    return [(await client.post(f"{path}/archive")).status_code for path in (thread, thread, "", "")]


def build_workflow_script(program):
    return lambda agent: agent.workflow("audit", program)


@register_quirk(
    "open_runs_block_archive", default=([], []), alternatives={False: (["status_terminated"], ["status_ended"])}
)
async def archive_session_with_paused_run(sim):
    client = start_session(sim, build_workflow_script(lambda run: run.pause()))
    event_count = len(await client.send_and_collect(build_message()))
    return summarize_events(await collect_streamed_events(client, lambda: client.post("/archive"))), summarize_events(
        client.session.history[event_count:]
    )


@register_quirk("budget_error_codes", default=True, alternatives={False: False})
async def has_budget_error_details(sim):
    return "details" in (await start_session(sim).post(budget=build_budget(5))).json()["error"]


@register_quirk("announce_twice", default=(0, 0), alternatives={True: (1, 0)})
@register_quirk("stale_idles", default=(0, 0), alternatives={True: (0, 1)})
async def count_idles_before_and_after_echo(sim):
    client, call = await start_blocked_child(sim)
    events = summarize_events(await client.send_and_collect(build_result(call.id)))
    echo_index = events.index("custom_tool_result")
    return events[:echo_index].count("status_idle:requires_action"), events[echo_index:].count(
        "status_idle:requires_action"
    )


@register_quirk("messages_join_turn", default=1, alternatives={False: 2})
async def count_idles_for_two_messages(sim):
    return len(
        filter_by_type(await start_session(sim, say_hello).send_and_collect(build_message(), build_message()), IDLE)
    )


@register_quirk(
    "idle_interrupt", default=["interrupt"], alternatives={"idle": ["interrupt", "status_idle:end_turn"], "nothing": []}
)
async def interrupt_finished_session(sim):
    client = start_session(sim, say_hello)
    await client.send_and_collect(build_message())
    return summarize_events(await client.send_and_collect(INTERRUPT))


@register_quirk("interrupt_drops_messages", default=2, alternatives={True: 1})
async def count_messages_after_interrupt(sim):
    client = start_session(sim, think_slowly)
    await client.send_and_collect(build_message(), build_message())
    await client.send_and_collect(INTERRUPT)
    return len(filter_by_type(await client.list_all(), "user.message"))


@register_quirk("interrupt_pauses_runs", default="running", alternatives={True: "idle"})
async def get_status_after_interrupting_run(sim):
    client = start_session(sim, build_workflow_script(lambda run: anyio.sleep_forever()))
    await client.send_and_collect(build_message())
    assert not filter_by_type(await client.send_and_collect(INTERRUPT), "workflow_run.status_idle")
    return client.session.status


@register_quirk("runs_keep_running", default="running", alternatives={False: "idle"})
async def get_status_while_run_waits(sim):
    client = start_session(sim, build_workflow_script(lambda run: run.agents(build_call_script("lookup"), "a")))
    await client.send_and_collect(build_message())
    return client.session.status


@register_quirk("archive_writes_results", default=False, alternatives={True: True})
async def has_result_after_thread_archive(sim):
    client, call = await start_blocked_child(sim)
    await client.post(f"/threads/{call.thread.id}/archive")
    assert not call.open and client.session.stop_reason == {"type": "end_turn"}
    return bool(call.result)


@register_quirk("idle_before_report", default=1, alternatives={True: 2})
@register_quirk("idle_before_grading", default=1, alternatives={True: 2})
async def count_idles_in_graded_delegation(sim):
    return len(
        filter_by_type(await start_session(sim, build_delegate_script(say_hello)).send_and_collect(OUTCOME), IDLE)
    )


@register_quirk("announce_graders", default=(0, 1), alternatives={True: (1, 2)})
async def count_announced_graders_and_listed_threads(sim):
    client = start_session(sim, say_hello, grader=build_call_script("lookup"))
    events = await client.send_and_collect(OUTCOME)
    assert filter_by_type(events, "agent.custom_tool_use")[0]["session_thread_id"] == get_only_child(client.session).id
    return len(filter_by_type(events, "session.thread_created")), len(await client.list_all("/threads"))


@register_quirk("late_advice", default=-2, alternatives={True: 1})
async def get_advice_offset_from_termination(sim):
    events = summarize_events(
        await start_session(sim, lambda agent: agent.consult("Do it")).send_and_collect(build_message())
    )
    return events.index("thread_message_received") - events.index("thread_status_terminated")


@register_quirk(
    "bare_failures",
    default=["status_idle:retries_exhausted", "status_terminated", "status_terminated"],
    alternatives={
        False: [
            "thread_status_idle:retries_exhausted",
            "status_idle:retries_exhausted",
            "thread_status_terminated",
            "status_terminated",
        ]
    },
)
async def list_events_after_billing_and_terminal_errors(sim):
    client = start_session(sim, lambda agent: agent.fail("billing_error", terminal=agent.message == "Again"))
    first = summarize_events(await client.send_and_collect(build_message()))
    second = summarize_events(await client.send_and_collect(build_message("Again")))
    return first[first.index("error") + 1 :] + second[second.index("error") + 1 :]
