"""Audit records are written before the effects that they describe, and for every way that a call can end."""

import json
import os
import threading

import anyio
import pytest

from session_handlers import AuditLog
from session_router import Allow, Call, Escalate, Service, SessionError

from ..session.support import (
    allow_all_calls,
    block_observers,
    build_builtin_call,
    build_idle_event,
    real_clock,
    register_work_tool,
)

pytestmark = [pytest.mark.anyio, real_clock]


@pytest.fixture
def log_path(router, tmp_path):
    router.include(AuditLog(tmp_path / "audit.jsonl"))
    return tmp_path / "audit.jsonl"


def read_decisions(log_path):
    return [json.loads(line)["decision"] for line in log_path.read_text().splitlines()]


def create_session(sim, name, permission, results):
    async def call_tool(agent):
        results.append(await agent.call(name, {}, permission=permission))

    return sim.session(call_tool)


async def test_lines_precede_allow_and_start_despite_stalled_observer(sim, client, router, log_path):
    release = block_observers(router)
    allow_all_calls(router)
    results = []

    @router.tool
    async def work():
        return read_decisions(log_path)

    async with router.attach(client, create_session(sim, "work", "ask", results).id) as session:
        await session.send("Go")
        await sim.until(lambda: results)
        release.set()
    assert json.loads(results[0].text) == ["allow", "allow", "start"]
    assert read_decisions(log_path)[3:] == ["result", "result"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(("name", "permission"), [("bash", "ask"), ("work", "allow")])
async def test_full_disk_denies_the_call(sim, client, router, name, permission):
    router.include(AuditLog("/dev/full"))
    allow_all_calls(router)
    starts = register_work_tool(router)
    results = []
    async with router.attach(client, create_session(sim, name, permission, results).id) as session:
        await session.run("Go")
    assert "audit log" in results[0].text
    assert starts == []


async def test_failed_auditor_stops_manual_allow(sim, client, router):
    @router.auditor
    async def raise_os_error(record, ctx):
        raise OSError

    sim_session = sim.session()
    call = sim_session.emit(build_builtin_call())
    sim_session.emit(build_idle_event("requires_action", call))
    async with router.attach(client, sim_session.id) as session:
        with pytest.raises(SessionError, match="auditor failed"):
            await session.answer(call["id"], Allow())
    assert not sim.posts


async def test_partial_line_does_not_corrupt_next(sim, client, router, log_path):
    log_path.write_text('{"time": "20')
    allow_all_calls(router)
    async with router.attach(client, create_session(sim, "bash", "ask", []).id) as session:
        await session.run("Go")
    assert [json.loads(line)["decision"] for line in log_path.read_text().splitlines()[1:]] == ["allow", "allow"]


async def test_interrupted_escalation_is_recorded(sim, client, router, log_path):
    escalation_started = anyio.Event()

    @router.approver
    async def escalate_call(call, ctx):
        return Escalate()

    @router.escalation
    async def wait_forever(call, escalate, ctx):
        escalation_started.set()
        await anyio.sleep_forever()

    async with router.attach(client, create_session(sim, "bash", "ask", []).id) as session:
        await session.send("Go")
        await escalation_started.wait()
        await session.interrupt()
        await session.wait()
    assert read_decisions(log_path) == ["cancelled"]


async def test_interrupted_tool_and_its_late_result_are_recorded(sim, client, router, log_path):
    tool_started = threading.Event()
    release = threading.Event()
    result_recorded = anyio.Event()

    @router.tool
    def refund(call: Call):
        tool_started.set()
        release.wait()

    @router.auditor
    async def notify_result(record, ctx):
        if record.decision == "result":
            result_recorded.set()

    async with router.attach(client, create_session(sim, "refund", "allow", []).id) as session:
        await session.send("Go")
        await anyio.to_thread.run_sync(tool_started.wait)
        await session.interrupt()
        await session.wait()
        release.set()
        await result_recorded.wait()
    assert read_decisions(log_path) == ["start", "unknown", "result"]


async def test_tool_that_outlives_the_attach_is_recorded(sim, client, router, log_path):
    starts = register_work_tool(router, seconds=100)
    async with router.attach(client, create_session(sim, "work", "allow", []).id, grace=0.2) as session:
        await session.send("Go")
        while not starts:
            await anyio.wait_all_tasks_blocked()
    assert read_decisions(log_path) == ["start", "unknown"]


async def test_write_only_log_is_appended_to(sim, client, router, log_path, monkeypatch):
    def open_write_only(file, mode, **options):  # file permissions do not apply to root
        if mode == "rb":
            raise PermissionError
        return open(file, mode, **options)

    monkeypatch.setattr("session_handlers._audit.open", open_write_only, raising=False)
    allow_all_calls(router)
    async with router.attach(client, create_session(sim, "bash", "ask", []).id) as session:
        await session.run("Go")
    assert read_decisions(log_path) == ["allow", "allow"]


async def test_answer_from_service_watch_is_audited(sim, client, router, log_path):
    records = []

    @router.auditor
    async def append_record(record, ctx):
        ctx.get(list).append((record.decision, record.by, record.delivered))

    sim_session = sim.session()
    call = sim_session.emit(build_builtin_call())
    sim_session.emit(build_idle_event("requires_action", call))
    async with Service(router, client, name="shop", store=":memory:", provide=[records]) as service:
        await service.add(sim_session.id)
        async with service.watch(sim_session.id) as session:
            await session.answer(call["id"], Allow(by="ana"))
    assert records == [("allow", "ana", None), ("allow", "ana", True)]
    assert read_decisions(log_path) == ["allow", "allow"]
