"""An attach finds a late event exactly once, however many events follow its timestamp."""

import sqlite3
import subprocess
import sys
from collections import Counter

import anyio
import pytest

from session_router import LimitError

from .support import (
    RUNNING,
    build_agent_message,
    build_custom_call,
    build_idle_event,
    get_texts,
    record_events,
    register_work_tool,
)
from .test_long_history import backdate_event, emit_messages, small_key_window  # noqa: F401

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("small_key_window")]


async def test_late_message_and_call_behind_evicted_keys_are_handled_once(sim, client, router):
    observed = record_events(router, "agent.message", "agent.custom_tool_use")
    started_call_ids = register_work_tool(router)
    sim_session = sim.session()
    sim_session.emit(RUNNING)
    async with router.attach(client, sim_session.id):
        message = sim_session.emit(build_agent_message("Late"), streamed=False, listed_after=30)
        call = sim_session.emit(build_custom_call(), streamed=False, listed_after=30)
        other_events = emit_messages(sim_session, 400)
        for _ in range(3):
            await anyio.sleep(31)
            sim.faults.cut_streams()
    assert Counter(event.id for event in observed) == Counter(event["id"] for event in [message, call, *other_events])
    assert started_call_ids == [call["id"]]


@pytest.mark.slow
async def test_audit_finds_an_event_that_is_over_an_hour_late_at_doubling_intervals(sim, client, router):
    observed = record_events(router, "agent.message")
    sim_session = sim.session()
    first_event, *_ = emit_messages(sim_session, 200)
    sim.advance_timestamps(86_400)
    emit_messages(sim_session, 10)
    sim_session.emit(build_idle_event())
    async with router.attach(client, sim_session.id):
        await anyio.sleep(30)
        start_time = sim.now
        sim_session.emit(backdate_event(build_agent_message("Late"), first_event, 1), streamed=False)
        for _ in range(6):
            await anyio.sleep(3000)
            sim.faults.cut_streams()
        await anyio.sleep(30)
    assert get_texts(observed) == ["Late"]
    full_listings = [
        request
        for request in sim.requests
        if request.time > start_time and request.path.endswith("/events") and set(request.query) <= {"limit", "beta"}
    ]
    assert len(full_listings) == 2


def limit_temporary_database(monkeypatch, page_count):
    connect = sqlite3.connect

    def connect_with_limit(database, **options):
        connection = connect(database, **options)
        if not database:
            connection.execute(f"PRAGMA max_page_count = {page_count}")
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_limit)


async def test_keys_stay_in_memory_if_no_file_can_be_written(sim, client, router, monkeypatch):
    limit_temporary_database(monkeypatch, 1)
    observed = record_events(router, "agent.message")
    sim_session = sim.session()
    sim_session.emit(RUNNING)
    async with router.attach(client, sim_session.id):
        messages = [sim_session.emit(build_agent_message("Late"), streamed=False, listed_after=10)]
        messages += emit_messages(sim_session, 200)
        await anyio.sleep(31)
    assert Counter(event.id for event in observed) == Counter(event["id"] for event in messages)


@pytest.mark.slow
def test_key_file_works_in_a_process_that_cannot_write_files():
    code = """
import resource
from session_router._session.consumer.key_file import KeyFile
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
key_file = KeyFile()
for start in range(0, 300_000, 20_000):  # more than SQLite's cache holds
    key_file.write_flags({str(number): 5 for number in range(start, start + 20_000)})
assert (key_file.read_flags("0"), key_file.read_flags("299999"), key_file.read_flags("new")) == (5, 5, 0)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
async def test_disk_that_fills_later_raises_limit_error(sim, client, router, monkeypatch):
    limit_temporary_database(monkeypatch, 20)
    sim_session = sim.session()
    emit_messages(sim_session, 8000)
    with pytest.raises(LimitError, match="TMPDIR"):
        async with router.attach(client, sim_session.id):
            pass
