"""An in-process cluster of replicas, and agent scripts for its sessions."""

import contextlib

import anyio

from session_router import Outcome, Service


class Cluster(anyio.AsyncContextManagerMixin):
    """Replicas that start and stop in any order, each with a separate client."""

    def __init__(self, sim, router, store, **options):
        self._sim = sim
        self._router = router
        self.store = store
        self._options = options
        self._running = {}

    @contextlib.asynccontextmanager
    async def __asynccontextmanager__(self):
        async with anyio.create_task_group() as self._tasks:
            yield self
            self._tasks.cancel_scope.cancel()

    async def start(self, reads_per_minute=None, **options):
        return await self._tasks.start(
            self._run_replica, reads_per_minute, {"store": self.store} | self._options | options
        )

    async def stop(self, service, wait=True):
        stop_requested, stopped = self._running[service]
        stop_requested.set()
        if wait:
            await stopped.wait()

    async def _run_replica(self, reads_per_minute, options, task_status):
        stop_requested = anyio.Event()
        stopped = anyio.Event()
        async with (
            self._sim.client(reads_per_minute=reads_per_minute) as client,
            Service(self._router, client, **options) as service,
        ):
            self._running[service] = stop_requested, stopped
            task_status.started(service)
            await stop_requested.wait()
        stopped.set()


async def echo_message(agent):
    await agent.say(f"Echo {agent.message}")


async def echo_after_delay(agent):
    await agent.think(3)
    await echo_message(agent)


async def call_work_tool(agent):
    result = await agent.call("work", {})
    await agent.say(result.text)


async def request_confirmation(agent):
    result = await agent.call("bash", {"command": "ls"}, permission="ask")
    await agent.say("Allowed" if result.allowed else "Denied")


def collect_outcomes(router):
    """Return a list to which each outcome is appended."""
    outcomes = []

    @router.on_finish
    async def record_outcome(outcome: Outcome, ctx):
        outcomes.append(outcome)

    return outcomes


def list_received_messages(sim_session):
    return [event["content"][0]["text"] for event in sim_session.received if event["type"] == "user.message"]


async def send_external_message(sim, sim_session, text):
    async with sim.client() as client:
        await client.send_events(
            sim_session.id, [{"type": "user.message", "content": [{"type": "text", "text": text}]}]
        )
