"""Worker processes that are killed or overlap. The scenarios run concurrently, so their lease waits overlap."""

import contextlib
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import anyio
import pytest

from session_router import Client
from session_router._store.records import TAKEOVER_GRACE_PERIOD
from session_router._store.store import LEASE
from session_router.testing import Simulator

from ..clocks import wait_until
from .support import UNKNOWN_OUTCOME_TEXT, StoreHarness, run_concurrently

pytestmark = pytest.mark.slow


class Worker:
    def __init__(self, process):
        self.process = process
        self.output = ""

    @property
    def starts(self):
        return [line.split()[1] for line in self.output.splitlines() if line.startswith("started ")]

    async def wait_for_output(self, text):
        await wait_until(lambda: text in self.output, timeout=60)

    async def read_output(self):
        async for chunk in self.process.stdout:
            self.output += chunk.decode()


class ProcessHarness(StoreHarness):
    """A harness whose session can also be routed by worker processes."""

    launch_slots: anyio.Semaphore
    """Limits concurrent process startups, so that they do not starve the running workers of CPU."""

    @contextlib.asynccontextmanager
    async def run_worker(self, mode="normal"):
        script = Path(__file__).with_name("worker.py")
        command = [sys.executable, script, self.client.base_url, self.sim_session.id, self.store, mode]
        async with self.launch_slots:
            process = await anyio.open_process(command, stderr=subprocess.STDOUT, env={})
            worker = Worker(process)
            worker.output = (await process.stdout.receive()).decode()
        async with process, anyio.create_task_group() as tasks:
            tasks.start_soon(worker.read_output)
            try:
                assert "Traceback" not in worker.output
                yield worker
            finally:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()

    async def kill_while_posting(self, *, accepted, **arguments):
        fault = self.sim.faults.hang(f"POST */{self.sim_session.id}/events", accepted=accepted)
        async with self.run_worker("to_be_killed") as first:
            call = self.emit_call(**arguments)
            await wait_until(lambda: call.answers if accepted else not fault.remaining)
        return first, call


async def check_kill_before_result(harness, step):
    async with harness.run_worker(step) as first:
        call = harness.emit_call()
        assert await first.process.wait() == -signal.SIGKILL
    async with harness.run_worker() as second:
        assert UNKNOWN_OUTCOME_TEXT in await harness.wait_for_result(call)
    assert (first.starts, second.starts) == ([call.id] if step == "running" else [], [])


async def check_kill_after_save(harness):
    first, call = await harness.kill_while_posting(accepted=False)
    async with harness.run_worker() as second:
        assert await harness.wait_for_result(call) == "receipt for A"
    assert (first.starts, second.starts) == ([call.id], [])


async def check_kill_after_send(harness):
    harness.sim_session.auto_echo = False  # so that the next process finds the call open
    first, call = await harness.kill_while_posting(accepted=True)
    async with harness.run_worker() as second:
        later_call = harness.emit_call("B")
        await harness.sim.until(lambda: later_call.answers)
        harness.sim_session.echo(call.answers[0])
        assert await harness.wait_for_result(call) == "receipt for A"
    assert (first.starts, second.starts) == ([call.id], [later_call.id])


async def check_kill_after_decision(harness):
    _, call = await harness.kill_while_posting(accepted=False, permission="ask")
    async with harness.run_worker():
        assert "to_be_killed" in (await harness.sim.until(lambda: call.confirmation))["deny_message"]


async def check_takeover_within_20_seconds(harness):
    async with harness.run_worker("running") as first:
        call = harness.emit_call()
        await first.process.wait()
    kill_time = anyio.current_time()
    async with harness.attach(harness.create_router(idempotent=True)):
        assert await harness.wait_for_result(call) == "receipt 1"
    print(f"Taken over after {anyio.current_time() - kill_time:.1f} s")
    assert anyio.current_time() - kill_time < 20


async def check_lease_renewal(harness, mode):
    async with harness.run_worker(mode) as owner:
        call = harness.emit_call()
        await owner.wait_for_output("started")
        if mode == "detaches":
            owner.process.send_signal(signal.SIGUSR1)
            await owner.wait_for_output("detached")
        async with harness.attach():
            await anyio.sleep(LEASE + TAKEOVER_GRACE_PERIOD + 3)
            assert not call.answers
            await owner.process.stdin.send(b"\n")
            assert (UNKNOWN_OUTCOME_TEXT if mode == "detaches" else "receipt for A") in await harness.wait_for_result(
                call
            )
    assert not harness.starts


async def check_two_processes_run_each_tool_once(harness):
    threads = [harness.sim_session.add_thread(f"child {number}") for number in range(5)]
    async with harness.run_worker() as first_worker, harness.run_worker() as second_worker:
        calls = [harness.emit_call(str(order), thread=threads[order % 5]) for order in range(30)]
        assert [await harness.wait_for_result(call) for call in calls] == [
            f"receipt for {order}" for order in range(30)
        ]
    assert sorted(first_worker.starts + second_worker.starts) == sorted(call.id for call in calls)


SCENARIOS = {
    "blocked_loop": partial(check_lease_renewal, mode="blocks"),
    "thread_outlives_attach": partial(check_lease_renewal, mode="detaches"),
    "takeover": check_takeover_within_20_seconds,
    "killed_claimed": partial(check_kill_before_result, step="claimed"),
    "killed_running": partial(check_kill_before_result, step="running"),
    "killed_saved": check_kill_after_save,
    "killed_sent": check_kill_after_send,
    "killed_decided": check_kill_after_decision,
    "two_processes": check_two_processes_run_each_tool_once,
}


async def run_scenarios(scenarios, stores):
    """Return the exception, or None, of each scenario on each store."""
    errors = {}
    launch_slots = anyio.Semaphore(3)

    async def run_scenario(name, kind):
        harness = ProcessHarness(sim, client, stores[kind])
        harness.launch_slots = launch_slots
        errors[name, kind] = None
        try:
            with anyio.fail_after(100):
                await scenarios[name](harness)
        except Exception as error:
            errors[name, kind] = error

    async with Simulator() as sim, sim.serve() as url, Client(api_key="test", base_url=url) as client:
        await run_concurrently(*(run_scenario(name, kind) for name in scenarios for kind in stores))
    return errors


@pytest.fixture(scope="module")
def errors(request, tmp_path_factory):
    stores = {"sqlite": str(tmp_path_factory.mktemp("processes") / "store.db")}
    with contextlib.suppress(pytest.skip.Exception):
        stores["postgresql"] = request.getfixturevalue("postgres").create_database()
    with pytest.MonkeyPatch.context() as patch:  # a module fixture runs before `clean_environment`
        for name in [name for name in os.environ if name.startswith("ANTHROPIC_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        return anyio.run(run_scenarios, SCENARIOS, stores)


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario_passes_on_each_store(request, errors, name, kind):
    if kind == "postgresql":
        request.getfixturevalue("postgres")  # skips the test if PostgreSQL is unavailable
    if error := errors[name, kind]:
        raise error


def test_full_disk_starts_no_tool(tmp_path):
    async def check_full_disk(harness):
        async with harness.run_worker("full") as worker:
            call = harness.emit_call()
            assert await worker.process.wait() == 1
            await worker.wait_for_output(f"StoreError: The store at {harness.store} cannot be used")
        assert not worker.starts
        async with harness.attach():
            assert await harness.wait_for_result(call) == "receipt 1"

    if error := anyio.run(run_scenarios, {"full": check_full_disk}, {"sqlite": str(tmp_path / "store.db")})[
        "full", "sqlite"
    ]:
        raise error


OPEN_STORES_SCRIPT = """
import sys, anyio, session_router
from session_router._store.store import get_backend
async def main():
    for line in sys.stdin:
        async with session_router.Store(line.strip()) as store:
            await get_backend(store).prune_records()
        print("opened", flush=True)
anyio.run(main)
"""


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_many_processes_create_one_store_at_once(request, tmp_path, kind):
    server = kind == "postgresql" and request.getfixturevalue("postgres")
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", OPEN_STORES_SCRIPT]
        processes = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(4)]
        for round_index in range(4):  # after the first round, all processes are blocked on stdin
            location = server.create_database() if server else tmp_path / str(round_index) / "new" / "store.db"
            for process in processes:
                print(location, file=process.stdin, flush=True)
            assert {process.stdout.readline() for process in processes} == {"opened\n"}
