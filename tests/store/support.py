"""A harness with a `charge` tool, and helpers that inspect a store's database."""

import contextlib
import sqlite3
import subprocess
from pathlib import Path

import anyio
import pytest
lazy import psycopg

from session_router import Call, Router

from ..clocks import wait_until
from ..session.support import build_custom_call, get_content_text

UNKNOWN_OUTCOME_TEXT = "outcome of this call is unknown"
RECORDS_TABLE = "session_router_records"

on_disk = pytest.mark.parametrize("location", ["sqlite", "postgresql"], indirect=True)
in_memory = pytest.mark.parametrize("location", ["memory"], indirect=True)
on_sqlite = pytest.mark.parametrize("location", ["sqlite"], indirect=True)


def execute_sql(location, statement):
    """Run a statement on a separate connection, and return its rows."""
    if location.startswith("postgresql://"):
        connection = psycopg.connect(location, autocommit=True)
    else:
        connection = sqlite3.connect(location, isolation_level=None)
    with contextlib.closing(connection):
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


def age_records(location, days):
    """Move every record's expiry and lease `days` into the past."""
    seconds = days * 86400
    execute_sql(
        location,
        f"UPDATE {RECORDS_TABLE} SET expires_at = expires_at - {seconds}, lease_until = lease_until - {seconds}",
    )


@contextlib.contextmanager
def lock_database(path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


def is_text_on_disk(location, text):
    """Whether the database or its log contains `text`. Closing either file in this process would drop its locks."""
    command = ["grep", "-q", text, *map(str, Path(location).parent.glob("store.db*"))]
    return subprocess.run(command).returncode == 0


async def run_concurrently(*coroutines):
    async def await_coroutine(coroutine):
        await coroutine

    async with anyio.create_task_group() as tasks:
        for coroutine in coroutines:
            tasks.start_soon(await_coroutine, coroutine)


class StoreHarness:
    """A simulated session with no script, and routers whose `charge` tool appends each call to `starts`."""

    def __init__(self, sim, client, store):
        self.sim = sim
        self.client = client
        self.store = store
        self.sim_session = sim.session()
        self.starts = []

    def create_sibling(self):
        """Return a harness for a second session, with the same `store` and `starts`."""
        other = StoreHarness(self.sim, self.client, self.store)
        other.starts = self.starts
        return other

    def create_router(self, *steps, **options):
        """Each run of the tool consumes one of `steps`: an exception to raise, or an async function to await."""
        router = Router()
        steps = list(steps)

        @router.tool(**options)
        async def charge(order: str, call: Call, cents: int = 100):
            self.starts.append(call)
            receipt = f"receipt {len(self.starts)}"
            if steps:
                step = steps.pop(0)
                if isinstance(step, Exception):
                    raise step
                await step()
            return receipt

        return router

    def create_sync_router(self, finish_event, **options):
        """The tool blocks a worker thread until `finish_event` is set."""
        router = Router()

        @router.tool(**options)
        def charge(order: str, call: Call):
            self.starts.append(call)
            finish_event.wait(60)
            return "late receipt"

        return router

    def attach(self, router=None, **options):
        defaults = {"store": self.store, "grace": 0}
        return (router or self.create_router()).attach(self.client, self.sim_session.id, **defaults | options)

    def emit_call(self, order="A", *, thread=None, permission="allow", **arguments):
        event = build_custom_call("charge", permission, input={"order": order, **arguments})
        if thread:
            event = self.sim_session.emit(event, to=thread) | {"session_thread_id": thread.id}
        return self.sim_session.calls[self.sim_session.emit(event)["id"]]

    async def wait_for_result(self, call):
        return get_content_text(await self.sim.until(lambda: call.result, timeout=30))

    async def call_charge(self, order="A", **arguments):
        return await self.wait_for_result(self.emit_call(order, **arguments))

    async def wait_for_starts(self, count=1):
        await wait_until(lambda: len(self.starts) >= count)

    async def abandon_call(self, **options):
        """Return a call whose tool was still running when its attach ended."""
        count = len(self.starts) + 1
        async with self.attach(self.create_router(anyio.sleep_forever, **options)):
            call = self.emit_call()
            await self.wait_for_starts(count)
        return call

    def interrupt_call(self, call):
        self.sim_session.emit({"type": "user.interrupt"})
        self.sim_session.emit({"type": "agent.tool_result", "tool_use_id": call.id, "is_error": True})

    def fail_posts(self):
        """Fail this session's answers with a 503, until the returned fault's `remaining` is set to 0."""
        return self.sim.faults.fail(f"POST */{self.sim_session.id}/events", 503, times=1000)
