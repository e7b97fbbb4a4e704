"""Write the SQL dumps and session histories in this directory by running the released code.

With commit 28a162f checked out in $RELEASED, run this from the root of the current checkout:

    PYTHONPATH=$RELEASED/router:$RELEASED/handlers python -m tests.store.released.generate
"""

import contextlib
import json
import sqlite3
import subprocess
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import anyio

from session_router import Store
from session_router.testing import Quirks, Says, Simulator

from ...postgres import Postgres
from .application import BASE_URL, CONVERSATION_OPTIONS, Application

OUTPUT_DIRECTORY = Path(__file__).parent
RUNNING = {"type": "session.status_running"}
ERROR = {"type": "model_overloaded_error", "message": "Overloaded", "retry_status": {"type": "exhausted"}}
USAGE = {"input_tokens": 7, "output_tokens": 5, "list_cost": {"amount": "3", "currency": "USD"}, "active_seconds": 2}
EVALUATION_IDS = {"outcome_id": "outc_1", "iteration": 0, "outcome_evaluation_start_id": "sevt_1"}
BASH_CALL = {"type": "agent.tool_use", "name": "bash", "input": {"command": "ls"}, "evaluated_permission": "ask"}


def build_message(role, text):
    return {"type": f"{role}.message", "content": [{"type": "text", "text": text}]}


def build_idle(reason="end_turn", **fields):
    return {"type": "session.status_idle", "stop_reason": {"type": reason, **fields}}


def build_call(name, **input):
    return {"type": "agent.custom_tool_use", "name": name, "input": input, "evaluated_permission": "allow"}


FINAL_EVENTS = {
    "refused": [build_idle("refusal") | {"stop_details": {"type": "refusal", "category": "bio", "explanation": "No"}}],
    "failed": [{"type": "session.error", "error": ERROR}, build_idle("retries_exhausted")],
    "interrupted": [{"type": "user.interrupt", "id": ""}, build_idle()],
    "budget_reached": [build_idle("budget_reached")],
    "unsatisfied": [
        {"type": "user.define_outcome", "description": "A report", "rubric": {"type": "text", "content": "Long"}},
        build_message("agent", "unsatisfied"),
        {"type": "span.outcome_evaluation_end", "result": "failed", "explanation": "Short"} | EVALUATION_IDS,
        build_idle(),
    ],
    "terminated": [{"type": "session.status_terminated"}],
}


class Generator:
    def __init__(self, sim, service, inbox):
        self.sim = sim
        self.service = service
        self.inbox = inbox
        self.sessions = {}

    async def start_session(self, name):
        sim_session = self.sim.session()
        self.sessions[name] = sim_session
        for event in (RUNNING, build_message("user", "Go"), build_message("agent", name)):
            sim_session.emit(event)
        await self.service.add(sim_session.id)
        return sim_session

    def emit_call(self, sim_session, event):
        call_id = sim_session.emit(event)["id"]
        sim_session.emit(build_idle("requires_action", event_ids=[call_id]))
        return sim_session.calls[call_id]

    async def wait_for_request(self):
        while not (requests := await self.inbox.pending()):
            await anyio.sleep(0.05)
        return requests[0]

    async def write_finished_sessions(self):
        for name, events in FINAL_EVENTS.items():
            sim_session = await self.start_session(name)
            for event in events:
                sim_session.emit(event)

    async def write_parked_session(self):
        """Two business keys, an allow for the session, each thread state, and a turn that has no outcome."""
        sim_session = await self.start_session("parked")
        for event in (build_call("charge", order="A1"), build_call("pay", invoice=7), BASH_CALL):
            call = self.emit_call(sim_session, event)
            if event is BASH_CALL:
                await self.inbox.allow((await self.wait_for_request()).id, by="ana", for_session=True)
            await self.sim.until(lambda call=call: not call.open)
            sim_session.emit(RUNNING)
        child = sim_session.add_thread("researcher")
        for status in ("running", "rescheduled", "running", "idle", "terminated"):
            sim_session.announce(child, status)
        sim_session.auto_echo = False
        await self.service.send(sim_session.id, "And then?")
        await self.sim.until(lambda: sim_session.received[-1]["type"] == "user.message")
        sim_session.emit(build_idle())
        sim_session.emit(RUNNING)
        sim_session.echo(sim_session.received[-1])
        for event in (build_message("agent", "parked"), {"type": "session.usage", "usage": USAGE}, build_idle()):
            sim_session.emit(event)

    async def write_live_sessions(self):
        self.emit_call(await self.start_session("pending_request"), BASH_CALL)
        await self.wait_for_request()

        sim_session = await self.start_session("queued_message")
        self.emit_call(sim_session, build_call("unregistered", size=1))
        await self.service.wait(sim_session.id)
        await self.service.send(sim_session.id, "Queued")

        sim_session = await self.start_session("saved_answer")
        self.sim.faults.fail(f"POST */{sim_session.id}/events", 503, times=1000)
        call = self.emit_call(sim_session, build_call("charge", order="B2"))
        await self.sim.until(lambda: any(post[0].get("custom_tool_use_id") == call.id for post in self.sim.posts))


async def write_store(location):
    """Return the server's side of each session."""
    application = Application()
    async with Simulator(quirks=Quirks(status_lag=0)) as sim, Store(location) as store:
        sim._world._epoch = datetime(2025, 1, 1, tzinfo=UTC)  # older than any event that a test adds
        async with sim.client(base_url=BASE_URL) as client:
            async with application.create_service(client, store, park_after=1) as service:
                generator = Generator(sim, service, application.inbox)
                await generator.write_finished_sessions()
                await generator.write_parked_session()
                await generator.write_live_sessions()
                while (await service.counts())["live"] > 3:
                    await anyio.sleep(0.05)
            sim.messages.reply(Says(Says.call("charge", {"order": "C3"})), "It is charged.")
            await application.router.conversation(client, store=store, **CONVERSATION_OPTIONS).send("Charge C3")
    return {
        name: {"id": sim_session.id, "updated_at": sim_session.fields["updated_at"], "events": sim_session.history}
        for name, sim_session in generator.sessions.items()
    }


def write_files(database_name, sessions, statements):
    recording = {"generated_at": time.time(), "sessions": sessions}
    text = json.dumps(recording).replace('{"id": ', '\n{"id": ')
    (OUTPUT_DIRECTORY / f"{database_name}.json").write_text(text + "\n", encoding="utf-8")
    (OUTPUT_DIRECTORY / f"{database_name}.sql").write_text("\n".join(statements) + "\n", encoding="utf-8")


def main():
    with tempfile.TemporaryDirectory() as directory:
        sessions = anyio.run(write_store, f"{directory}/store.db")
        with contextlib.closing(sqlite3.connect(f"{directory}/store.db")) as connection:
            write_files("sqlite", sessions, connection.iterdump())
    with Postgres() as server:
        sessions = anyio.run(write_store, server.get_url())
        dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", server.get_url()], encoding="utf-8")
        # Settings and psql commands depend on the version of pg_dump.
        lines = [line for line in dump.splitlines() if line and not line.startswith(("--", "\\", "SET ", "SELECT "))]
        write_files("postgresql", sessions, lines)


if __name__ == "__main__":
    main()
