"""The scenarios of `benchmarks.reads`. Each takes a store's location, and returns values by the keys of `ROWS`."""

import contextlib
import json
import math
import os
import signal
import sys
import time
from datetime import UTC, datetime, timedelta

import anyio
import anyio.to_thread

from session_handlers.approvals import Inbox
from session_router import Allow, Client, Escalate, Router, Service, events
from session_router.service.web import EventFeed
from session_router.testing import Simulator

from .service_processes import WorkerProcess

COUNT_SECONDS = 17
TIMEOUT = 30
"""Seconds after which a measured delay is reported as infinite."""
_SETUP_TIMEOUT = 120
_EVENT_COUNT = 20_000
_EVENTS_PER_TURN = 100
_PAGE_SIZE = 1000
_ROUND_TRIP_SECONDS = 0.5
"""The latency at which round trips are counted. The CPU time of a scenario must be less than this."""
_ALLOW_PROGRAM = """
import sys, time, anyio
from session_handlers.approvals import Inbox

async def main():
    await Inbox(sys.argv[1]).allow(sys.argv[2], by="benchmark")
    print(time.time())

anyio.run(main)
"""


class Server:
    """A simulator on a loopback port."""

    def __init__(self, sim, url):
        self.sim = sim
        self.url = url

    def create_client(self, **options):
        return Client("simulated", base_url=self.url, trust_env=False, **options)

    @contextlib.asynccontextmanager
    async def run_service(self, store, router=None, *, client_options=None, sweep_every=3600, **options):
        async with (
            self.create_client(**client_options or {}) as client,
            Service(router or build_router(), client, store=store, sweep_every=sweep_every, **options) as service,
        ):
            yield service

    async def create_old_session(self, script, event_interval, event_count=_EVENT_COUNT):
        """Create a session whose history has finished turns, with `event_interval` seconds between events."""
        sim_session = self.sim.session(script)
        content = [{"type": "text", "text": "Earlier"}]
        turn_events = [
            {"type": "session.status_running"},
            {"type": "user.message", "content": content},
            *[{"type": "agent.message", "content": content}] * (_EVENTS_PER_TURN - 3),
            {"type": "session.status_idle", "stop_reason": {"type": "end_turn"}},
        ]
        end_time = datetime.now(UTC) - timedelta(seconds=1)  # the simulator's clock is up to 1 s behind
        for index in range(event_count):
            timestamp = end_time - timedelta(seconds=(event_count - index) * event_interval)
            sim_session.emit(turn_events[index % _EVENTS_PER_TURN] | {"processed_at": timestamp.isoformat()})
            if index % _PAGE_SIZE == 0:
                await anyio.lowlevel.checkpoint()
        return sim_session

    async def send_message(self, sim_session):
        async with self.create_client() as client:
            message = {"type": "user.message", "content": [{"type": "text", "text": "Go"}]}
            await client.send_events(sim_session.id, [message])

    async def count_reads(self, start_time):
        """Wait for `COUNT_SECONDS`, and return the number of reads since `start_time`."""
        await anyio.sleep(COUNT_SECONDS)
        return self.sim.count_reads(since=start_time)

    async def measure_delay(self, condition, start_time):
        """Return the seconds from `start_time` until `condition` is true, or infinity after `TIMEOUT`."""
        try:
            await self.sim.until(condition, timeout=TIMEOUT)
        except TimeoutError:
            return math.inf
        return self.sim.now - start_time


@contextlib.asynccontextmanager
async def start_server(latency=0):
    async with Simulator(latency=latency) as sim, sim.serve() as url:
        yield Server(sim, url)


def build_router():
    router = Router()

    @router.on("*")
    async def observe_event(event, ctx):
        pass

    @router.approver
    async def allow_call(call, ctx):
        return Allow()

    return router


async def reply(agent):
    await agent.think(0.5)
    await agent.say("Finished")


async def think_indefinitely(agent):
    await agent.think(3600)


async def request_confirmation(agent):
    await agent.call("bash", {"command": "ls"}, permission="ask")


async def delegate_confirmation(agent):
    await agent.delegate("helper", request_confirmation)


async def wait_until(condition):
    with anyio.fail_after(_SETUP_TIMEOUT):
        while not condition():
            await anyio.sleep(0.1)


async def wait_until_parked(service):
    with anyio.fail_after(_SETUP_TIMEOUT):
        while (await service.counts())["live"]:
            await anyio.sleep(0.2)


async def measure_reconnect(store, event_interval):
    read_counts = {}

    async def attach_and_reconnect(event_count):
        async with start_server() as server, server.create_client() as client:
            sim_session = await server.create_old_session(think_indefinitely, event_interval, event_count)
            await server.send_message(sim_session)
            await server.sim.until(lambda: sim_session.status == "running")
            attach_time = server.sim.now
            async with build_router().attach(client, sim_session.id, store=store):
                page_count = math.ceil(len(sim_session.history) / _PAGE_SIZE)
                await anyio.sleep(max(attach_time + COUNT_SECONDS - server.sim.now, 0))
                read_counts["attach", event_count] = server.sim.count_reads(since=attach_time) - page_count
                await anyio.sleep(10)  # until the attach's search for late events has finished
                sim_session.emit({"type": "agent.thinking"})  # postpones the probe of a silent stream
                await anyio.sleep(0.5)
                start_time = server.sim.now
                server.sim.faults.cut_streams()
                read_counts["reconnect", event_count] = await server.count_reads(start_time)

    async with anyio.create_task_group() as task_group:
        task_group.start_soon(attach_and_reconnect, _EVENT_COUNT)
        task_group.start_soon(attach_and_reconnect, 100)
    return {
        "attach": read_counts["attach", _EVENT_COUNT],
        "reconnect": read_counts["reconnect", _EVENT_COUNT],
        "reconnect_excess": read_counts["reconnect", _EVENT_COUNT] - read_counts["reconnect", 100],
    }


async def measure_parked_history(store, event_interval):
    async with start_server() as server, server.run_service(store) as service:
        sim_session = await server.create_old_session(reply, event_interval)
        await service.add(sim_session.id)
        await wait_until_parked(service)
        start_time = server.sim.now
        await service.run(sim_session.id, "Go", timeout=_SETUP_TIMEOUT)
        await anyio.sleep(start_time + COUNT_SECONDS - server.sim.now)
        run_read_count = server.sim.count_reads(since=start_time)
        await wait_until_parked(service)

        last_seen_id, *expected_ids = [event["id"] for event in sim_session.history[-4:]]
        start_time = server.sim.now
        async with service.events(sim_session.id, replay=True, after=last_seen_id) as event_iterator:
            with anyio.fail_after(_SETUP_TIMEOUT):
                received_ids = [(await anext(event_iterator)).id for _ in expected_ids]
            if received_ids != expected_ids:
                raise RuntimeError(f"The reader resumed with {received_ids}, expected {expected_ids}.")
            return {"parked_run": run_read_count, "resume": await server.count_reads(start_time)}


async def measure_takeover(store, event_interval, signal_name):
    async with start_server() as server:
        sim_session = await server.create_old_session(think_indefinitely, event_interval)
        owner = WorkerProcess(server.url, store, os.devnull, None, {})
        try:
            await anyio.to_thread.run_sync(owner.call, "add_sessions", [sim_session.id], "Go")
            await server.sim.until(lambda: sim_session.status == "running", timeout=_SETUP_TIMEOUT)
            async with server.run_service(store) as successor:
                await anyio.sleep(COUNT_SECONDS)
                start_time = server.sim.now
                owner.popen.send_signal(signal.Signals[signal_name])
                await wait_until(lambda: successor.health().sessions)
                return {signal_name: await server.count_reads(start_time)}
        finally:
            owner.kill()


async def read_with_events(service, session_id, received_ids):
    async with service.events(session_id, events.AgentMessage) as event_iterator:
        async for event in event_iterator:
            received_ids.append(event.id)


async def read_with_watch(service, session_id, received_ids):
    async with service.watch(session_id) as session:
        async for event in session.events(events.AgentMessage):
            received_ids.append(event.id)


async def read_with_feed(service, session_id, received_ids):
    async def send(message):
        lines = message.get("body", b"").splitlines()
        received_ids.extend(
            json.loads(line.removeprefix(b"data:"))["id"] for line in lines if line.startswith(b"data:")
        )

    await EventFeed(service, session_id, events.AgentMessage)(
        {"type": "http", "headers": []}, anyio.sleep_forever, send
    )


async def measure_readers(store):
    can_finish = anyio.Event()

    async def reply_on_signal(agent):
        await can_finish.wait()
        await reply(agent)

    async with start_server() as server, server.run_service(store) as service, anyio.create_task_group() as readers:
        sim = server.sim
        sim_session = sim.session(reply_on_signal)
        await service.add(sim_session.id)
        await service.send(sim_session.id, "Go")
        await sim.until(lambda: sim_session.status == "running")
        await anyio.sleep(COUNT_SECONDS)
        sim_session.emit({"type": "agent.thinking"})  # postpones the probe of a silent stream
        start_time = sim.now
        id_lists = [[] for _ in range(50)]
        for index, received_ids in enumerate(id_lists):
            read_events = (read_with_events, read_with_watch, read_with_feed)[index % 3]
            readers.start_soon(read_events, service, sim_session.id, received_ids)
        values = {"reader_reads": await server.count_reads(start_time), "reader_streams": len(sim.streams)}

        can_finish.set()
        await wait_until_parked(service)
        await anyio.sleep(2)
        values["parked_reader_streams"] = len(sim.streams)
        await service.run(sim_session.id, "Again", timeout=_SETUP_TIMEOUT)
        await anyio.sleep(4)
        expected_ids = [event["id"] for event in sim_session.history if event["type"] == "agent.message"]
        values["incorrect_readers"] = sum(received_ids != expected_ids for received_ids in id_lists)
        readers.cancel_scope.cancel()
    return values


async def measure_inbox(store):
    router = Router()
    inbox = Inbox()
    router.include(inbox)

    @router.approver
    async def escalate_call(call, ctx):
        return Escalate(timeout=60 if ctx.origin == expiring_session.id else 3600)

    async with start_server() as server, server.run_service(store, router) as service:
        sim = server.sim
        sim_sessions = [sim.session(request_confirmation) for _ in range(10)]
        expiring_session, allowed_session, *_ = sim_sessions
        for sim_session in sim_sessions:
            await service.add(sim_session.id)
            await service.send(sim_session.id, "Go")
        await sim.until(lambda: all(sim_session.open_calls for sim_session in sim_sessions))
        await anyio.sleep(COUNT_SECONDS + 2)
        values = {"inbox_reads": await server.count_reads(sim.now), "inbox_streams": len(sim.streams)}
        requests = {request.origin: request for request in await inbox.pending()}

        async def measure_answer_delay(sim_session, start_timestamp):
            (call,) = sim_session.calls.values()
            start_time = sim.now + start_timestamp - time.time()
            await anyio.sleep(max(start_time - sim.now, 0))
            delay = await server.measure_delay(lambda: call.answers, start_time)
            return delay if math.isinf(delay) else max(call.answered_at - start_time, 0.0)

        deadline = requests[expiring_session.id].deadline
        values["deadline_delay"] = await measure_answer_delay(expiring_session, deadline.timestamp())
        process = await anyio.run_process(
            [sys.executable, "-c", _ALLOW_PROGRAM, store, requests[allowed_session.id].id]
        )
        values["allow_delay"] = await measure_answer_delay(allowed_session, float(process.stdout))
    return values


def convert_to_round_trips(seconds):
    """The last request counts as a round trip, although only half of it has passed when the server receives it."""
    return seconds if math.isinf(seconds) else math.floor(seconds / _ROUND_TRIP_SECONDS + 0.5)


@contextlib.asynccontextmanager
async def park_session(store, latency):
    """Yield a server, a service, and a session that has run one turn and is parked."""
    async with start_server(latency) as server, server.run_service(store, park_after=1) as service:
        sim_session = server.sim.session(reply)
        await service.add(sim_session.id)
        await service.run(sim_session.id, "Go", timeout=_SETUP_TIMEOUT)
        await wait_until_parked(service)
        yield server, service, sim_session


async def measure_message_round_trips(store):
    async with (
        park_session(store, _ROUND_TRIP_SECONDS) as (server, service, sim_session),
        anyio.create_task_group() as task_group,
    ):
        task_group.start_soon(service.run, sim_session.id, "Again")
        delay = await server.measure_delay(lambda: len(sim_session.received) == 2, server.sim.now)
    return {"message_round_trips": convert_to_round_trips(delay)}


async def measure_ask_round_trips(store):
    async def count_round_trips(script):
        async with start_server(_ROUND_TRIP_SECONDS) as server, server.create_client() as client:
            sim_session = server.sim.session(script)
            await server.send_message(sim_session)
            await anyio.sleep(1)
            (call,) = sim_session.open_calls.values()
            start_time = server.sim.now
            async with build_router().attach(client, sim_session.id, store=store):
                await server.sim.until(lambda: call.answers)
            return convert_to_round_trips(call.answered_at - start_time)

    return {
        "ask_round_trips": await count_round_trips(request_confirmation),
        "child_ask_round_trips": await count_round_trips(delegate_confirmation),
    }


async def measure_outcome_delay(store):
    async with park_session(store, 0.15) as (server, service, sim_session):
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(service.run, sim_session.id, "Again")
            await server.sim.until(lambda: sim_session.status == "running")
            await server.sim.until(lambda: sim_session.status == "idle")
            idle_time = server.sim.now
        return {"outcome_delay": server.sim.now - idle_time}


async def measure_restart(store):
    is_stopped = anyio.Event()

    async def request_confirmation_after_stop(agent):
        await is_stopped.wait()
        await request_confirmation(agent)

    async with start_server() as server:
        sim = server.sim
        scripts = [think_indefinitely] * 299
        scripts.insert(250, request_confirmation_after_stop)
        sim_sessions = [sim.session(script) for script in scripts]
        async with server.run_service(store, client_options={"reads_per_minute": None}) as service:
            for sim_session in sim_sessions:
                await service.add(sim_session.id)
                await service.send(sim_session.id, "Go")
            await wait_until(lambda: all(sim_session.status == "running" for sim_session in sim_sessions))
            await anyio.sleep(3)
        is_stopped.set()
        (call,) = await sim.until(lambda: list(sim_sessions[250].open_calls.values()))

        values = {}

        async def record_delay(key, condition, start_time):
            values[key] = await server.measure_delay(condition, start_time)

        restart_time = sim.now
        async with server.run_service(store) as service, anyio.create_task_group() as task_group:
            task_group.start_soon(record_delay, "restart_call_delay", lambda: call.answers, restart_time)
            await anyio.sleep(1)  # so that the old sessions' attaches are already queued
            new_session = sim.session(reply)
            task_group.start_soon(record_delay, "restart_message_delay", lambda: new_session.received, sim.now)
            await service.add(new_session.id)
            await service.send(new_session.id, "Go")
    return values
