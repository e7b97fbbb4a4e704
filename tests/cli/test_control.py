"""`threads`, `send`, `interrupt`, `archive` and `record`."""

import signal

import anyio
import pytest

from .support import create_bash_script, parse_json_lines, start_turn

pytestmark = pytest.mark.anyio


async def think_slowly(agent):
    await agent.think(3600)


async def spawn_slow_subagents(agent):
    for name in "duplicate", "duplicate", "single":
        await agent.spawn(name, think_slowly)
    await think_slowly(agent)


@pytest.mark.slow
async def test_threads_are_listed_interrupted_and_archived(shell, simulator):
    sim_session = simulator.session(spawn_slow_subagents)
    await shell("send", sim_session.id, "Go")
    await simulator.until(lambda: sum(thread.status == "running" for thread in sim_session.threads.values()) == 4)
    _, first, second, single = sim_session.threads.values()

    assert "2 threads are named 'duplicate'" in await shell(
        "interrupt", sim_session.id, "--thread", "duplicate", status=1
    )
    await shell("interrupt", sim_session.id, "--thread", first.id)
    await shell("archive", sim_session.id, "--thread", "single", "--interrupt")
    states = {line["id"]: line["state"] for line in parse_json_lines(await shell("threads", sim_session.id, "--json"))}
    assert [states[thread.id] for thread in (first, second, single)] == ["idle", "running", "archived"]

    assert "pass --interrupt" in await shell("archive", sim_session.id, status=1)
    await shell("archive", sim_session.id, "--interrupt")
    assert sim_session.fields["archived_at"]
    assert not shell.default_store.exists()


async def test_rejected_message_is_reported_as_error(shell, simulator):
    sim_session = simulator.session(create_bash_script("ls"))
    await start_turn(simulator, sim_session)
    await simulator.until(lambda: sim_session.stop_reason)
    assert "waiting on responses" in await shell("send", sim_session.id, "Hello", status=1)
    assert "drop them with `interrupt`" in shell.stderr
    await shell("interrupt", sim_session.id)
    await shell("send", sim_session.id, "Hello")


async def test_watch_does_not_warn_about_open_calls_or_waiting(shell, simulator):
    blocked_session = simulator.session(create_bash_script("ls"))
    unstarted_session = simulator.session()
    await start_turn(simulator, blocked_session)
    for sim_session in blocked_session, unstarted_session:
        await shell("watch", sim_session.id, "--timeout", "0.3", status=124)
        assert shell.stderr.count("\n") == 1, shell.stderr


async def test_fatal_routing_error_is_reported_once(shell, simulator):
    sim_session = simulator.session()

    async def revoke_key():
        await simulator.until(lambda: simulator.streams)
        simulator.faults.fail("GET *", 401, times=100)
        simulator.faults.cut_streams()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(revoke_key)
        await shell("watch", sim_session.id, status=1)
    (line,) = (shell.stdout + shell.stderr).splitlines()
    assert line.startswith("Error: ")


async def test_record_creates_private_file_and_overwrites_only_with_force(shell, simulator):
    sim_session = simulator.session()
    file = shell.directory / "out.jsonl"
    sim_session.emit({"type": "agent.message", "content": [{"type": "text", "text": "é\u2028"}], "new_field": 1})
    file.write_text("existing content")
    file.chmod(0o644)
    assert "--force" in await shell("record", sim_session.id, file, status=1)
    assert "sesn_nope" in await shell("record", "sesn_nope", file, "--force", status=1)
    assert file.read_text() == "existing content"
    await shell("record", sim_session.id, file, "--force")
    recorded = parse_json_lines(file.read_text())
    assert recorded[0].pop("recorded_session")["id"] == sim_session.id
    assert recorded == sim_session.history
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
async def test_record_wait_streams_events_until_sigterm(shell, simulator):
    sim_session = simulator.session()
    sim_session.emit({"type": "session.status_running"})
    async with shell.start("record", sim_session.id, "-", "--wait") as record:
        await record.wait_for_output("status_running")
        sim_session.emit({"type": "agent.thinking"})
        await record.wait_for_output("thinking")
        record.send_signal(signal.SIGTERM)
        assert await record.wait_for_exit() == 143
    recorded = parse_json_lines(record.output)
    del recorded[0]["recorded_session"]
    assert recorded == sim_session.history
