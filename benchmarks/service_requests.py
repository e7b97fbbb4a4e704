"""Counts the GET requests that a service makes per session, on a virtual clock."""

import anyio
from trio.testing import MockClock

from session_router import Router, Service
from session_router.testing import Quirks, Simulator

SECONDS_PER_HOUR = 3600


def build_endless_script(message_interval):
    async def emit_messages(agent):
        while True:
            await agent.think(message_interval)
            await agent.say("Still working")

    return emit_messages


async def think_for_one_minute(agent):
    for _ in range(6):
        await agent.think(10)
    await agent.say("Finished")


def count_reads(script, *, session_count=1, starts_turn=False, duration_seconds=SECONDS_PER_HOUR):
    """Return the GET requests per session in `duration_seconds`, starting when each session is running or parked."""

    async def run_service():
        async with (
            Simulator(quirks=Quirks(max_stream_age=600)) as sim,
            sim.client(reads_per_minute=None) as client,
            Service(Router(), client, store=":memory:", poll=1) as service,
        ):
            session_ids = [sim.session(script).id for _ in range(session_count)]
            for session_id in session_ids:
                await service.add(session_id)
                await service.send(session_id, "Go")
            await anyio.sleep(130)  # until a one-minute turn has finished and its session is parked
            start_index = len(sim.requests)
            if starts_turn:
                for session_id in session_ids:
                    await service.send(session_id, "Again")
            await anyio.sleep(duration_seconds)
            read_count = sum(request.method == "GET" for request in sim.requests[start_index:])
            return round(read_count / session_count, 2)

    return anyio.run(run_service, backend="trio", backend_options={"clock": MockClock(autojump_threshold=0)})


def measure_requests():
    return {
        "live, an event every 10 s, per hour": count_reads(build_endless_script(10)),
        "live and silent, per hour": count_reads(build_endless_script(10 * SECONDS_PER_HOUR)),
        "parked, per hour": count_reads(think_for_one_minute, session_count=500),
        "a one-minute turn, from parked to parked": count_reads(
            think_for_one_minute, starts_turn=True, duration_seconds=90
        ),
    }
