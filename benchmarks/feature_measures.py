"""The functions that measure one row of the scaling table. Each runs one trial at one `count`."""

import contextlib
import gc
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from pathlib import Path

import anyio
from attrs import evolve, frozen

from session_handlers import Inbox, Policy
from session_router import Call, Client, Context, Done, Escalate, Router, Service, Store, events
from tests.postgres import Postgres

from .harness import run_server, scale_count
from .scenarios import Scenario, time_readers, time_turns
from .script import TrialConfig
from .service_processes import WorkerProcess, build_service_router
from .sides.router import RouterSide, build_router, run_turn
from .trial import API_KEY, Trial, check_requirement
from .workloads import generate_traffic

type CostsByUnit = dict[str, float]


class SharedResources(contextlib.ExitStack):
    """The servers that all trials share. Each starts on first use, and stops when the `with` block ends."""

    @cached_property
    def simulator(self) -> WorkerProcess:
        return self.enter_context(WorkerProcess())

    @cached_property
    def postgres(self) -> Postgres:
        return self.enter_context(Postgres())

    def create_store_location(self, *, uses_postgres: bool) -> str:
        if uses_postgres:
            return self.postgres.create_database()
        return os.path.join(self.enter_context(tempfile.TemporaryDirectory()), "store.db")


@frozen
class RunContext:
    url: str
    backend: str
    size: float
    resources: SharedResources

    def run_stream_trial(
        self,
        config: TrialConfig,
        configure_router: Callable[[Router], object] | None = None,
        *,
        has_approver: bool = True,
        **attach_options: object,
    ) -> Trial:
        async def process_stream(trial: Trial) -> None:
            router = build_router(trial, has_approver=has_approver)
            if configure_router:
                configure_router(router)
            async with RouterSide(attach_options=attach_options).attach_session(trial, router) as session:
                await run_turn(trial, session)

        return Trial(self.url, config).run(process_stream, self.backend, timeout=20)


def measure_handlers(run: RunContext, count: int, *, filters_by_agent: bool) -> CostsByUnit:
    async def record_unexpected_event(event: events.Event, ctx: Context) -> None:
        unexpected_events.append(event)

    def register_handlers(router: Router) -> None:
        for index in range(count):
            register = router.on("*", agent=f"agent-{index}") if filters_by_agent else router.on(events.SessionError)
            register(record_unexpected_event)

    unexpected_events: list[events.Event] = []
    config = TrialConfig("traffic", {"event_count": scale_count(10_000, run.size)})
    trial = run.run_stream_trial(config, register_handlers)
    check_requirement(not unexpected_events, "apply the handlers' filters")
    return _compute_unit_cost("an event", trial.cpu_seconds, len(trial.received_ids))


def measure_threads(run: RunContext, count: int) -> CostsByUnit:
    options = {"event_count": scale_count(20_000, run.size), "thread_count": count, "delegation_probability": 1}
    trial = run.run_stream_trial(TrialConfig("traffic", options))
    return _compute_unit_cost("an event", trial.cpu_seconds, len(trial.received_ids))


def measure_calls(run: RunContext, count: int, *, is_custom: bool) -> CostsByUnit:
    burst_count = scale_count(min(200, 2000 // count), run.size)
    options = {"thread_count": count, "burst_count": burst_count, "is_custom": is_custom}
    trial = run.run_stream_trial(TrialConfig("calls", options))
    return _compute_unit_cost("a call", trial.cpu_seconds, len(trial.call_ids))


def measure_policy(run: RunContext, count: int) -> CostsByUnit:
    templates = ("Bash(pytest task{} *)", "Bash(admin{} *)", "Read(**/private{}/**)")
    deny_rules = [templates[index % len(templates)].format(index) for index in range(count)]
    policy = Policy(allow=["Bash(pytest *)"], deny=deny_rules)
    config = TrialConfig("calls", {"thread_count": 25, "burst_count": scale_count(40, run.size)})
    # Without the default approver, only the policy can allow a call.
    trial = run.run_stream_trial(config, lambda router: router.include(policy), has_approver=False)
    return _compute_unit_cost("a call", trial.cpu_seconds, len(trial.call_ids))


def measure_previews(run: RunContext, count: int) -> CostsByUnit:
    async def record_delta(preview: events.Preview, ctx: Context) -> None:
        if preview.state == "streaming":
            deltas.append(preview.delta)

    deltas: list[str] = []
    message_count = scale_count(20_000 // count, run.size)
    config = TrialConfig("previews", {"message_count": message_count, "delta_count": count})
    trial = run.run_stream_trial(config, lambda router: router.on(events.Preview)(record_delta))
    check_requirement(len(deltas) == message_count * count, "dispatch each preview delta")
    return _compute_unit_cost("a step", trial.cpu_seconds, len(deltas))


def measure_followed_threads(run: RunContext, count: int) -> CostsByUnit:
    config = TrialConfig("child_messages", {"thread_count": count, "message_count": 20})
    trial = run.run_stream_trial(config, follow=True)
    return _compute_unit_cost("a thread", trial.cpu_seconds, count)


def measure_long_session(run: RunContext, count: int) -> CostsByUnit:
    retained_bytes = 0

    async def process_stream(trial: Trial) -> None:
        nonlocal retained_bytes
        initial_bytes = _measure_heap_bytes(excluded=trial.received_ids)
        async with RouterSide().attach_session(trial, build_router(trial)) as session:
            # Wait for the second listing of the history, or only the longer trial would include its cost.
            await anyio.sleep(3 * run.size)
            await run_turn(trial, session)
            retained_bytes = _measure_heap_bytes(excluded=trial.received_ids) - initial_bytes

    trial = Trial(run.url, TrialConfig("traffic", {"event_count": count})).run(process_stream, run.backend)
    event_count = len(trial.received_ids)
    costs = _compute_unit_cost("an event", trial.cpu_seconds, event_count)
    return costs | {"bytes kept an event": retained_bytes / event_count}


def measure_attach(run: RunContext, count: int, *, workload: str) -> CostsByUnit:
    config = TrialConfig(workload, {"event_count": count}, is_history_only=True)
    trial = Trial(run.url, config).run(RouterSide().read_history, run.backend)
    return _compute_unit_cost("an event", trial.cpu_seconds, count)


def measure_inbox(run: RunContext, count: int, *, is_concurrent: bool = False) -> CostsByUnit:
    async def escalate_call(call: Call, ctx: Context) -> Escalate:
        return Escalate("Requires review")

    async def allow_all_requests(inbox: Inbox) -> None:
        while len(await inbox.seconds_left()) < count:
            await anyio.sleep(0.05)
        async with anyio.create_task_group() as task_group:
            for request in await inbox.pending():
                if is_concurrent:
                    task_group.start_soon(partial(inbox.allow, request.id, by="ana"))
                else:
                    await inbox.allow(request.id, by="ana")

    async def process_stream(trial: Trial) -> None:
        router = build_router(trial, has_approver=False)
        inbox = Inbox(name=trial.session_id)
        router.include(inbox)
        router.approver(escalate_call)
        async with RouterSide().attach_session(trial, router) as session, anyio.create_task_group() as task_group:
            task_group.start_soon(allow_all_requests, inbox)
            await run_turn(trial, session)

    # The server sends no echo until the last answer, so idle events would make the router resend earlier answers.
    config = TrialConfig("calls", {"thread_count": count, "burst_count": 1, "emits_idle_events": False})
    trial = Trial(run.url, config).run(process_stream, run.backend)
    return _compute_unit_cost("a request", trial.cpu_seconds, count)


def measure_inbox_reads(run: RunContext, count: int, *, uses_postgres: bool) -> CostsByUnit:
    async def escalate_call(call: Call, ctx: Context) -> Escalate:
        return Escalate("Requires review")

    async def time_reads(unit: str, read: Callable[[], Awaitable[object]]) -> None:
        start_time = time.process_time()
        for _ in range(20):
            await read()
        costs.update(_compute_unit_cost(unit, time.process_time() - start_time, 20))

    async def process_stream(trial: Trial) -> None:
        router = build_router(trial, has_approver=False)
        router.approver(escalate_call)
        async with Store(run.resources.create_store_location(uses_postgres=uses_postgres)) as store:
            inbox = Inbox(store=store)
            router.include(inbox)
            async with RouterSide(attach_options={"store": store}).attach_session(trial, router) as session:
                await session.send("Go.")
                while len(await inbox.seconds_left()) < count:
                    await anyio.sleep(0.05)
                changes = await inbox.read_changes(limit=count)
                await time_reads("a page of 20", partial(inbox.pending, limit=20))
                await time_reads("a poll of the feed", partial(inbox.read_changes, changes.cursor))
                async with anyio.create_task_group() as task_group:
                    for request in changes.requests:
                        task_group.start_soon(partial(inbox.allow, request.id, by="ana"))
                await trial.completed.wait()

    costs: CostsByUnit = {}
    config = TrialConfig("calls", {"thread_count": count, "burst_count": 1, "emits_idle_events": False})
    Trial(run.url, config).run(process_stream, run.backend)
    return costs


def measure_service(run: RunContext, count: int, *, uses_postgres: bool) -> CostsByUnit:
    async def run_session(service: Service, session_id: str) -> None:
        await service.add(session_id)
        check_requirement(isinstance(await service.run(session_id, "Go", timeout=120), Done), "finish each turn")

    async def measure_cpu_seconds() -> float:
        async with Client(API_KEY, base_url=simulator.call("get_url"), reads_per_minute=None) as client:
            await client.get_session(session_ids[0])  # loads the CA certificates, which a process does once
            async with Service(build_service_router(log.fileno()), client, store=store, park_after=1) as service:
                start_time = time.process_time()
                async with anyio.create_task_group() as task_group:
                    for session_id in session_ids:
                        task_group.start_soon(run_session, service, session_id)
                with anyio.fail_after(120):
                    while (await service.counts())["parked"] < count:
                        await anyio.sleep(0.25)
            return time.process_time() - start_time

    store = run.resources.create_store_location(uses_postgres=uses_postgres)
    with WorkerProcess() as simulator, open(os.devnull, "wb") as log:
        session_ids = simulator.call("create_short_sessions", count)
        cpu_seconds = anyio.run(measure_cpu_seconds, backend=run.backend)
        audit = simulator.call("audit_calls")
    call_count = audit.pop("calls")
    check_requirement(call_count == 2 * count and not any(audit.values()), "answer each call once and correctly")
    return _compute_unit_cost("a session", cpu_seconds, count)


def measure_scenario(run: RunContext, count: int, *, scenario: Scenario, interface: str) -> CostsByUnit:
    location = run.resources.create_store_location(uses_postgres=interface == "postgres")
    arguments = run.resources.simulator, location, scenario, interface, count
    return _compute_unit_cost("a turn", anyio.run(time_turns, *arguments, backend=run.backend), count)


def measure_readers(run: RunContext, count: int, *, uses_postgres: bool) -> CostsByUnit:
    arguments = run.resources.simulator, run.resources.create_store_location(uses_postgres=uses_postgres), count
    return _compute_unit_cost("a reader", anyio.run(time_readers, *arguments, backend=run.backend), count)


def measure_conversation(run: RunContext, count: int) -> CostsByUnit:
    async def measure_cpu_seconds(url: str) -> float:
        async with Client(API_KEY, base_url=url) as client:
            conversation = open_conversation(client)
            start_time = time.process_time()
            for _ in range(count):
                check_requirement((await conversation.send("word " * 200)).text == "OK", "read each reply")
            cpu_seconds = time.process_time() - start_time
            reopened = open_conversation(client)
            await reopened.send("And one more.")
            check_requirement(len(reopened.messages) == 2 * (count + 1), "store each turn")
            return cpu_seconds

    open_conversation = partial(Router().conversation, model="claude-sonnet-5", max_tokens=1024, id=os.urandom(8).hex())
    with run_server("benchmarks.messages_server") as url:
        return _compute_unit_cost("a turn", anyio.run(measure_cpu_seconds, url, backend=run.backend), count)


def measure_replay_command(run: RunContext, count: int) -> CostsByUnit:
    recording = [event for burst in generate_traffic(count) for event in burst]
    with tempfile.TemporaryDirectory() as directory:
        policy_path = Path(directory, "policy.toml")
        policy_path.write_text('allow = ["Bash(pytest *)", "mcp__github__*"]')
        recording_path = Path(directory, "session.jsonl")
        recording_path.write_text("\n".join(map(json.dumps, recording)))
        lines, cpu_seconds = _run_cli(run, "replay", "--json", "--policy", str(policy_path), str(recording_path))
    allowed_ids = [record["id"] for record in map(json.loads, lines) if record["decision"] == "allow"]
    call_ids = [event["id"] for event in recording if "evaluated_permission" in event]
    check_requirement(allowed_ids == call_ids, "allow each call")
    return _compute_unit_cost("an event", cpu_seconds, len(recording))


def measure_watch_command(run: RunContext, count: int) -> CostsByUnit:
    async def watch_session(trial: Trial) -> None:
        lines, trial.cpu_seconds = _run_cli(run, "watch", "--json", trial.session_id)
        trial.received_ids = [record["event"]["id"] for record in map(json.loads, lines) if "event" in record]

    trial = Trial(run.url, TrialConfig("traffic", {"event_count": count}, is_history_only=True)).run(watch_session)
    return _compute_unit_cost("an event", trial.cpu_seconds, len(trial.received_ids))


def measure_run_command(run: RunContext, count: int) -> CostsByUnit:
    simulator = run.resources.simulator
    template = simulator.call("create_scripted_sessions", 0, [])["template"]
    arguments = ["--agent", template["agent"], "--environment", template["environment_id"], "--no-save"]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "policy.toml").write_text('allow = ["Bash(ls)"]')
        arguments += ["--policy", f"{directory}/policy.toml"]
        for index in range(count):
            Path(directory, f"{index}.csv").write_text("order,cents\n" * 1000)
            arguments += ["--file", f"{directory}/{index}.csv"]
        simulator_run = evolve(run, url=simulator.call("get_url"))
        lines, cpu_seconds = _run_cli(simulator_run, "run", "--json", *arguments, "-m", '["bash", {"command": "ls"}]')
    check_requirement(any("Succeeded" in line for line in lines), "finish the turn")
    return _compute_unit_cost("a file", cpu_seconds, count)


def _compute_unit_cost(unit: str, cpu_seconds: float, count: int) -> CostsByUnit:
    return {f"µs {unit}": 1e6 * cpu_seconds / count}


def _run_cli(run: RunContext, command: str, *arguments: str) -> tuple[list[str], float]:
    """Return the output lines of a CLI command, and its CPU seconds minus those of importing its module."""

    def get_child_cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    def run_python(*arguments: str) -> tuple[str, float]:
        environment = os.environ | {"ANTHROPIC_API_KEY": API_KEY, "ANTHROPIC_BASE_URL": run.url}
        initial_seconds = get_child_cpu_seconds()
        output = subprocess.check_output([sys.executable, *arguments], env=environment, text=True, timeout=120)
        return output, get_child_cpu_seconds() - initial_seconds

    _, import_seconds = run_python("-c", f"import session_router._cli.{command}")
    output, total_seconds = run_python("-m", "session_router", command, *arguments)
    return output.splitlines(), total_seconds - import_seconds


def _measure_heap_bytes(excluded: object) -> int:
    """Sum the sizes of all live Python objects except `excluded`. Unlike the resident size, this omits freed memory."""
    gc.collect()
    stack = gc.get_objects()
    visited_ids = {id(excluded)}
    total_bytes = 0
    while stack:
        item = stack.pop()
        if id(item) not in visited_ids:
            visited_ids.add(id(item))
            total_bytes += sys.getsizeof(item)
            stack += gc.get_referents(item)
            if type(item) is dict:
                stack += item  # get_referents omits the keys of a dict whose keys are all strings
    return total_bytes
