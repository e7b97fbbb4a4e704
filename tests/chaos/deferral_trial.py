"""Defers calls in a service whose replicas are replaced, while workers answer them and a user sends messages."""

from collections import Counter, defaultdict
from random import Random

import anyio

from session_router import Call, Defer, DeferredCallError, DeferredCalls, Router, Service, UnknownCallError

from .replicas import Replica, SharedStore, current_replica
from .trial import Trial

POLL_INTERVAL = 2
DEFERRAL_TIMEOUT = 90
RESULT_TIMEOUT = 10
"""Seconds from an answer or a deadline until the call's result is sent, if there is no fault."""


class DeferralTrial(Trial):
    def __init__(self, seed):
        super().__init__(seed)
        self.replicas = []
        self.messages = []
        self.due_times = {}
        """When each call was answered or reaches its deadline, by call id."""
        self.accepted_answers = defaultdict(list)
        self.closed_counts = Counter()

    def create_store(self):
        return SharedStore(":memory:")

    def create_session(self):
        return self.sim.session(self.run_primary_thread, async_tools=self.rng.random() < 0.3)

    async def run_primary_thread(self, agent):
        if agent.message == "start":
            if self.rng.random() < 0.4:
                await agent.spawn("worker", self.make_calls)
            await self.make_calls(agent)
        await agent.say("Finished")

    async def make_calls(self, agent):
        for _ in range(self.rng.randint(1, 2)):
            names = self.rng.choices(["start_job", "start_idempotent_job"], k=self.rng.randint(1, 3))
            modes = self.rng.choices(["queue", "answer", "interrupt"], weights=[3, 3, 1], k=len(names))
            await agent.gather(*(agent.call(name, {"mode": mode}) for name, mode in zip(names, modes, strict=True)))

    def build_deferring_router(self):
        router = Router()

        async def start_job(mode: str, call: Call) -> Defer:
            is_deferred = await DeferredCalls(self.store).get_call(self.sim_session.id, call.id)
            self.start_counts[call.id] += 1
            may_repeat = call.name == "start_idempotent_job" and not is_deferred
            self.check_guarantee(3, may_repeat or self.start_counts[call.id] == 1, f"{call.id} started again")
            for worker_index in range(self.rng.choice([0, 1, 1, 2])):
                self.tasks.start_soon(self.answer_call, call.id, f"{call.id} {worker_index}")
            await anyio.sleep(self.rng.choice([0, 0, 2]))
            self.due_times.setdefault(call.id, self.sim.now + DEFERRAL_TIMEOUT)
            return Defer(timeout=DEFERRAL_TIMEOUT, on_message=mode)

        router.tool(start_job)
        router.tool(name="start_idempotent_job", idempotent=True)(start_job)

        @router.on_call_closed
        async def count_closed_call(closed, ctx):
            self.closed_counts[closed.call.id] += 1

        return router

    async def answer_call(self, call_id, text):
        current_replica.set(None)  # a worker is independent of the replica that started its job
        await anyio.sleep(self.rng.choice([0, 1, 20, 60, 120]) * self.rng.random())
        try:
            await DeferredCalls(self.store).answer_call(self.sim_session.id, call_id, text)
        except UnknownCallError:
            is_closed = self.has_restarts or call_id not in self.sim_session.open_calls
            self.check_guarantee(1, is_closed, f"the answer to the open call {call_id} was refused")
        except DeferredCallError:
            pass
        else:
            self.accepted_answers[call_id].append(text)
            self.due_times[call_id] = self.sim.now

    async def run_processes(self):
        async with anyio.create_task_group() as self.tasks:
            for _ in range(2):
                await self.tasks.start(self.run_replica)
            await self.replicas[0].service.add(self.sim_session.id)
            async with anyio.create_task_group() as fault_tasks:
                if self.has_restarts:
                    fault_tasks.start_soon(self.replace_replicas)
                for text in ["start", *(f"message {index}" for index in range(self.rng.randint(0, 3)))]:
                    self.messages.append(text)
                    await self.replicas[-1].service.send(self.sim_session.id, text)
                    await self.sim.until(lambda: self.start_counts, timeout=None)
                    await anyio.sleep(self.rng.uniform(0, 40))
                fault_tasks.cancel_scope.cancel()
            service = self.replicas[-1].service
            await service.wait(self.sim_session.id)
            await self.sim.until(lambda: not self.sim_session.open_calls, timeout=None)
            await anyio.sleep(60)
            self.check_guarantee(6, not await service.list_deferred_calls(), "a closed call is still listed")
            for replica in self.replicas:
                replica.stop_requested.set()

    async def run_replica(self, task_status):
        replica = Replica(self.sim.transport)
        current_replica.set(replica)
        options = {"poll": POLL_INTERVAL, "lease": 8 * POLL_INTERVAL, "park_after": self.rng.choice([0, 3])}
        async with (
            self.sim.client(transport=replica) as client,
            Service(self.build_deferring_router(), client, store=self.store, **options) as replica.service,
        ):
            self.replicas.append(replica)
            task_status.started()
            await replica.stop_requested.wait()

    async def replace_replicas(self):
        rng = Random(f"handovers {self.seed}")
        while True:
            await anyio.sleep(rng.expovariate(1 / 15))
            with anyio.CancelScope(shield=True):
                await self.tasks.start(self.run_replica)
            owner = max(self.replicas[:-1], key=lambda replica: replica.service.health().sessions)
            self.replicas.remove(owner)
            owner.is_killed = rng.random() < 0.5
            owner.stop_requested.set()

    def check_sent_events(self):
        results = defaultdict(set)
        result_times = {}
        for request in self.sim.requests:
            for event in request.events:
                if call_id := event.get("custom_tool_use_id"):
                    results[call_id].add(event["content"][0]["text"])
                    result_times.setdefault(call_id, request.time)
        used_messages = Counter(text for texts in results.values() for text in texts)
        used_messages.update(
            event["content"][0]["text"] for event in self.sim_session.received if event["type"] == "user.message"
        )
        was_interrupted = any(event["type"] == "user.interrupt" for event in self.sim_session.received)
        for text in self.messages:
            self.check_guarantee(5, used_messages[text] == 1, f"{text!r} was used {used_messages[text]} times")
        for call_id, texts in self.accepted_answers.items():
            is_sent = results[call_id] == set(texts) or (was_interrupted and not results[call_id])
            self.check_guarantee(3, len(texts) == 1 and is_sent, f"accepted {texts}, and sent {results[call_id]}")
        for call_id in self.start_counts:
            self.check_guarantee(3, len(results[call_id]) <= 1, f"{call_id} has the results {results[call_id]}")
            self.check_guarantee(6, self.closed_counts[call_id], f"on_call_closed did not receive {call_id}")
        if not (self.fault_profile or self.has_restarts):
            for call_id, result_time in result_times.items():
                delay = result_time - self.due_times[call_id]
                self.check_guarantee(1, delay < RESULT_TIMEOUT, f"the result of {call_id} was {delay:.0f} s late")
