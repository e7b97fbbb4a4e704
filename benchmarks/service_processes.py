"""The simulator and replica subprocesses of `benchmarks.service`, controlled by JSON lines on stdin and stdout."""

import asyncio
import gc
import itertools
import json
import os
import random
import resource
import signal
import statistics
import sys

import anyio

from session_router import Allow, Call, Client, Deny, Router, Service, events
from session_router.testing import Says, Simulator

from .harness import start_subprocess


class WorkerProcess:
    """The parent's handle on a subprocess: a replica if given the arguments of `run_replica`, or else the simulator."""

    def __init__(self, *arguments):
        self.popen = start_subprocess("benchmarks.service_processes", json.dumps(arguments))

    def call(self, method_name, *arguments):
        """Call a method of the subprocess's `SimulatorCommands` or `ReplicaCommands`, and return its result."""
        print(json.dumps([method_name, *arguments]), file=self.popen.stdin, flush=True)
        return json.loads(self.popen.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.kill()

    def kill(self):
        with self.popen:
            self.popen.kill()


async def serve_commands(commands):
    """For each line `[method_name, *arguments]` on stdin, call that method of `commands` and print the result."""
    reader = asyncio.StreamReader(limit=2**26)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
    async for line in reader:
        method_name, *arguments = json.loads(line)
        print(json.dumps(await getattr(commands, method_name)(*arguments)), flush=True)


class SimulatorCommands:
    def __init__(self, sim, url):
        self._sim = sim
        self._url = url
        self._triggers = {}
        self._unanswered_session_ids = set()
        self._latencies = {}
        """Seconds from the last triggered call to its confirmation, by session id."""
        self._is_finishing = False

    async def get_url(self):
        return self._url

    async def create_looping_sessions(self, count, mean_call_interval=None, calls_charge=False):
        """Create sessions whose turn repeats a `bash` call that asks for permission, until `finish_sessions`.

        Each call follows `trigger_calls`, or a random delay if `mean_call_interval` is set. If `calls_charge`, a call
        of the `charge` tool follows it.
        """
        return [self._create_looping_session(mean_call_interval, calls_charge) for _ in range(count)]

    async def create_short_sessions(self, count):
        async def call_bash_and_charge(agent):
            await agent.call("bash", {"command": "ls"}, permission="ask")
            await agent.say((await agent.call("charge", {})).text)

        return [self._sim.session(call_bash_and_charge).id for _ in range(count)]

    async def create_scripted_sessions(self, count, tools):
        """Create sessions that make the call which their message describes, and return the ids of `scenarios.Setup`."""

        async def make_call(agent):
            result = await agent.call(*json.loads(agent.message))
            await agent.say("Failed" if result.is_error else "Succeeded")

        return {
            "sessions": [self._sim.session(make_call, tools=tools).id for _ in range(count)],
            "template": {"agent": self._sim.agent(make_call), "environment_id": self._sim.environment()},
        }

    def _create_looping_session(self, mean_call_interval, calls_charge):
        async def repeat_calls(agent):
            while not self._is_finishing:
                with anyio.move_on_after(mean_call_interval and random.uniform(0, 2 * mean_call_interval)):
                    await self._triggers[session_id].wait()
                is_triggered = self._triggers[session_id].is_set()
                self._triggers[session_id] = anyio.Event()
                await agent.call("bash", {"command": "ls"}, permission="ask")
                if is_triggered:
                    call = next(reversed(self._sim.sessions[session_id].calls.values()))
                    self._latencies[session_id] = call.answered_at - call.reached_primary_at
                    self._unanswered_session_ids.discard(session_id)
                if calls_charge:
                    await agent.call("charge", {})
            await agent.say("Finished")

        session_id = self._sim.session(repeat_calls).id
        self._triggers[session_id] = anyio.Event()
        return session_id

    async def trigger_calls(self, session_ids):
        self._unanswered_session_ids.update(session_ids)
        for session_id in session_ids:
            self._triggers[session_id].set()

    async def count_unanswered_calls(self):
        """Count the calls from `trigger_calls` that have no confirmation yet."""
        return len(self._unanswered_session_ids)

    async def measure_latency(self, session_ids):
        """Trigger one call at a time, and return the median and 95th percentile of confirmation latency in ms."""
        latencies_ms = []
        for session_id in session_ids:
            await self.trigger_calls([session_id])
            while self._unanswered_session_ids:
                await anyio.sleep(0.05)
            latencies_ms.append(1000 * self._latencies[session_id])
        return statistics.median(latencies_ms), statistics.quantiles(latencies_ms, n=20)[-1]

    async def finish_sessions(self):
        self._is_finishing = True
        await self.trigger_calls(list(self._triggers))

    async def count_traffic(self):
        return {"streams": len(self._sim.streams), "requests": len(self._sim.requests)}

    async def audit_calls(self):
        """Return the number of calls under "calls", and each kind of failure under another key."""

        def has_conflicting_answers(call):
            return len({json.dumps([answer.get("result"), answer.get("content")]) for answer in call.answers}) > 1

        sessions = self._sim.sessions.values()
        calls = [call for session in sessions for call in session.calls.values()]
        message_counts = [sum(event["type"] == "user.message" for event in session.received) for session in sessions]
        return {
            "calls": len(calls),
            "unanswered": sum(call.open or call.abandoned for call in calls),
            "contradicted": [call.name for call in calls if has_conflicting_answers(call)],
            "cut_off": sum(call.name == "charge" and bool((call.result or {}).get("is_error")) for call in calls),
            "messages_not_once": sum(count != 1 for count in message_counts),
        }


class ReplicaCommands:
    def __init__(self, service, task_group):
        self._service = service
        self._task_group = task_group
        self._finished_turn_count = 0

    async def add_sessions(self, session_ids, message):
        async def add_session(session_id):
            await self._service.add(session_id)
            await self._service.send(session_id, message)

        for batch in itertools.batched(session_ids, 50, strict=False):
            async with anyio.create_task_group() as task_group:
                for session_id in batch:
                    task_group.start_soon(add_session, session_id)

    async def start_turns(self, session_ids):
        """Add each session and run one turn in the background. Every second session is then removed; the rest park."""

        async def run_turn(session_id):
            await self._service.add(session_id)
            await self._service.run(session_id, "Go", timeout=120)
            self._finished_turn_count += 1
            if self._finished_turn_count % 2:
                await self._service.remove(session_id)

        for session_id in session_ids:
            self._task_group.start_soon(run_turn, session_id)

    async def wait_for_outcomes(self, session_ids):
        """Return the class name of each session's outcome."""
        outcome_names = []

        async def wait_for_outcome(session_id):
            outcome_names.append(type(await self._service.wait(session_id, 120)).__name__)

        async with anyio.create_task_group() as task_group:
            for session_id in session_ids:
                task_group.start_soon(wait_for_outcome, session_id)
        return outcome_names

    async def get_health(self):
        health = self._service.health()
        return {"ok": health.ok, "routed": health.sessions - health.attaching, "replicas": health.replicas}

    async def measure_usage(self):
        gc.collect()
        resident_pages = int((await anyio.Path("/proc/self/statm").read_text()).split()[1])
        return {
            "rss_kb": resident_pages * resource.getpagesize() // 1024,
            "python_blocks": sys.getallocatedblocks(),
            "tasks": len(asyncio.all_tasks()),
            "fds": len(os.listdir("/proc/self/fd")),
            "visited": self._finished_turn_count,
        }


def build_service_router(log_descriptor):
    """Build a router that writes a line to `log_descriptor` for each tool run, observed call and finished turn."""
    router = Router()

    def write_log_line(kind, identifier):
        os.write(log_descriptor, f"{kind} {identifier}\n".encode())

    @router.approver
    async def decide_randomly(call, ctx):
        # If a call is decided twice, the answers are likely to conflict, which `audit_calls` detects.
        return random.choice([Allow(), Deny("Denied at random")])

    @router.tool
    async def charge(call: Call) -> str:
        write_log_line("charge", call.id)
        await anyio.sleep(0.1)
        return f"Receipt from {os.getpid()}"

    @router.on(events.ToolUse)
    async def log_call(event, ctx):
        write_log_line("seen", event.id)

    @router.on_finish
    async def log_outcome(outcome, ctx):
        write_log_line("finished", ctx.origin)

    return router


def reply_to_prompt(prompt):
    """The model of a conversation. It behaves as the agent of `create_scripted_sessions` does."""
    if prompt.results:
        return "Failed" if prompt.results[0].get("is_error") else "Succeeded"
    content = prompt.messages[-1]["content"]
    return Says(Says.call(*json.loads(content if isinstance(content, str) else content[0]["text"])))


async def run_simulator():
    gc.set_threshold(100_000)  # the real API is remote, so minimize the CPU time taken from the replicas
    async with Simulator() as sim, sim.serve() as url:
        sim.messages.model = reply_to_prompt
        await serve_commands(SimulatorCommands(sim, url))


async def run_replica(api_url, store_url, log_path, reads_per_minute, service_options):
    """Run a `Service` until SIGTERM."""
    router = build_service_router(os.open(log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT))
    async with (
        Client("simulated", base_url=api_url, trust_env=False, reads_per_minute=reads_per_minute) as client,
        Service(router, client, store=store_url, **service_options) as service,
        anyio.create_task_group() as task_group,
    ):
        with anyio.open_signal_receiver(signal.SIGTERM) as signals:
            task_group.start_soon(serve_commands, ReplicaCommands(service, task_group))
            await anext(signals)
        task_group.cancel_scope.cancel()


if __name__ == "__main__":
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    arguments = json.loads(sys.argv[1])
    anyio.run(run_replica if arguments else run_simulator, *arguments)
