"""Runs a session in a `Service` with several replicas, parking, an inbox, readers and faulty checkpoints."""

import contextlib
from collections import Counter, defaultdict
from functools import partial
from random import Random

import anyio
import attrs

from session_handlers.approvals import Inbox, NotPendingError
from session_router import APIError, Done, PendingMessageError, Service, SessionError, StoreError, events

from . import scripts
from .history_trial import LATE_EVENT_TIMEOUT, HistoryTrial
from .replicas import CheckpointFaults, Replica, SharedStore, current_replica
from .trial import EXTERNAL_API_KEY, get_event_key

SERVICE_NAME = "chaos"
POLL_INTERVAL = 3
"""Longer than the default, because heartbeats are most of a trial's CPU time."""
PARKING_DELAY = 15
"""Seconds after which an inactive session is normally parked."""
WAKE_TIMEOUT = 4 * POLL_INTERVAL
"""Seconds from an allow in the inbox until it is sent, if there is no fault."""
SETTLE_TIMEOUT = 120
"""Seconds for readers and the inbox to reach their final state once the faults have stopped."""


class ServiceTrial(HistoryTrial):
    escalation_timeout = 60

    def __init__(self, seed):
        super().__init__(seed)
        self.has_competing_process = False
        if self.rng.random() < 0.5:
            self.remaining_injection_count = 0
        self.replicas = []
        """The replicas that have started and have not been asked to stop."""
        self.observed = []
        self.observed_keys = defaultdict(list)
        """The keys of the observed events, by the `Session` of each attach."""
        self.outcome_texts = []
        self.reader_events = []
        """For each reader, the events from all of its connections."""
        self.allow_times = {}
        """When each call was allowed in the inbox, by call id."""
        self.closed_call_ids = set()
        """The calls that another client closed before they were allowed in the inbox."""
        self.is_last_turn = False

    def create_store(self):
        return SharedStore(":memory:")

    def create_session(self):
        script = partial(scripts.run_primary_thread_with_escalation, self.seed)
        return self.install_history_faults(self.create_sim_session(script))

    def register_escalation(self, router):
        router.include(Inbox(poll=POLL_INTERVAL))

    async def run_processes(self):
        self.inbox = Inbox(self.store, name=SERVICE_NAME)
        async with anyio.create_task_group() as self.replica_tasks:
            for _ in range(2):
                await self.replica_tasks.start(self.run_replica)
            await self.replicas[0].service.add(self.sim_session.id)
            async with anyio.create_task_group() as reader_tasks:
                for reader_index in range(self.rng.choice([0, 0, 1, 2])):
                    reader_tasks.start_soon(self.run_reader, Random(f"reader {reader_index} {self.seed}"))
                await self.run_turns_with_faults()
                await self.stop_faults()
                await self.check_inbox()
                await self.check_readers()
                reader_tasks.cancel_scope.cancel()
            await self.check_late_events(self.observed)
            self.stop_replicas()
        self.check_duplicates()

    async def run_turns_with_faults(self):
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(self.review_requests, task_group)
            if self.has_restarts:
                task_group.start_soon(self.replace_replicas)
            if self.rng.random() < 0.5:
                task_group.start_soon(self.inject_checkpoint_faults)
            await self.run_turns()
            task_group.cancel_scope.cancel()

    async def run_replica(self, task_status=anyio.TASK_STATUS_IGNORED):
        replica = Replica(self.sim.transport)
        current_replica.set(replica)
        router = self.build_router(self.observed)

        @router.on("*")
        async def record_event_key(event, ctx):
            self.observed_keys[ctx.session].append(get_event_key(event))

        @router.on_finish
        async def record_outcome(outcome, ctx):
            if isinstance(outcome, Done):
                self.outcome_texts.append(outcome.text)

        options = {
            "store": self.store,
            "name": SERVICE_NAME,
            "follow": self.follows_children,
            "poll": POLL_INTERVAL,
            "lease": 8 * POLL_INTERVAL,
            "park_after": self.rng.choice([0, 3]),
            "sweep_every": 20,
            "grace": self.rng.choice([0, 0, 10]),
        }
        async with (
            self.sim.client(transport=replica) as client,
            Service(router, client, **options) as replica.service,
            anyio.create_task_group() as replica.reader_tasks,
        ):
            self.replicas.append(replica)
            task_status.started()
            await replica.stop_requested.wait()
            replica.reader_tasks.cancel_scope.cancel()

    def stop_replica(self, replica, *, is_killed=False):
        self.replicas.remove(replica)
        replica.is_killed = is_killed
        replica.stop_requested.set()

    def stop_replicas(self):
        for replica in self.replicas.copy():
            self.stop_replica(replica)

    async def replace_replicas(self):
        """Repeatedly start a replica, and shut down or kill the one that owns the session."""
        rng = Random(f"handovers {self.seed}")
        while True:
            await anyio.sleep(self.sample_process_lifetime())
            with anyio.CancelScope(shield=True):
                await self.replica_tasks.start(self.run_replica)
            owner = max(self.replicas, key=lambda replica: replica.service.health().sessions)
            self.stop_replica(owner, is_killed=rng.random() < 0.5)

    async def inject_checkpoint_faults(self):
        rng = Random(f"checkpoints {self.seed}")
        faults = CheckpointFaults(self.store, Random(f"checkpoint faults {self.seed}"))
        while True:
            await anyio.sleep(rng.expovariate(1 / 10))
            await faults.inject_fault()

    async def run_turns(self):
        turn_count = self.rng.randint(1, self.max_turn_count)
        for turn_index in range(turn_count):
            await anyio.sleep(self.rng.choice([0, PARKING_DELAY]))
            if self.rng.random() < 0.5:
                await self.age_history()
            self.is_last_turn = turn_index == turn_count - 1
            message = f"turn {turn_index}"
            outcome = await self.run_turn(message)
            if not self.was_interrupted:
                self.check_outcome(outcome, message, self.observed)
                self.check_guarantee(2, f"finished {message}" in self.outcome_texts, f"no on_finish for {message!r}")

    async def run_turn(self, message):
        """Return the outcome of `message`, and retry on another replica as the manual prescribes for each error."""
        is_queued = False
        while True:
            service = self.rng.choice(self.replicas).service
            try:
                if is_queued:
                    return await service.wait(self.sim_session.id)
                return await service.run(self.sim_session.id, message)
            except PendingMessageError, StoreError:  # a StoreError means that the replica was killed after queueing
                is_queued = True
            except SessionError:
                pass
            await anyio.sleep(1)

    async def review_requests(self, task_group):
        """Start one review for each request in the inbox, as a process that is not a replica."""
        rng = Random(f"reviews {self.seed}")
        reviewed_ids = set()
        while True:
            await anyio.sleep(5)
            call_order = list(self.sim_session.calls)
            for request in sorted(await self.inbox.pending(), key=lambda request: call_order.index(request.call_id)):
                if request.id not in reviewed_ids:
                    reviewed_ids.add(request.id)
                    task_group.start_soon(self.review_request, request, Random(rng.random()))

    async def review_request(self, request, rng):
        await anyio.sleep(rng.choice([0, PARKING_DELAY, PARKING_DELAY]))
        action = rng.choice(["allow"] * 4 + ["deny", "expire", "external denial", "external denial", "interrupt"])
        if action == "external denial":
            await self.close_call(
                request, {"type": "user.tool_confirmation", "tool_use_id": request.call_id, "result": "deny"}
            )
        elif action == "interrupt" and self.is_last_turn and self.sim_session.calls[request.call_id].open:
            self.was_interrupted = True
            await self.close_call(request, {"type": "user.interrupt"})
        # After another client has closed the call, either the sweep detects it or an obsolete allow is recorded.
        if action == "expire" or (request.call_id in self.closed_call_ids and rng.random() < 0.5):
            return
        with contextlib.suppress(NotPendingError):
            if action == "deny":
                await self.inbox.deny(request.id, by="reviewer")
            else:
                await self.inbox.allow(request.id, by="reviewer")
                self.allow_times[request.call_id] = self.sim.now

    async def close_call(self, request, event):
        with contextlib.suppress(APIError):
            async with self.sim.client(api_key=EXTERNAL_API_KEY) as client:
                await client.send_events(self.sim_session.id, [event])
        await anyio.sleep(self.sim.quirks.echo_delay + self.sim.quirks.interrupt_delay + 0.1)
        if not self.sim_session.calls[request.call_id].open:
            self.closed_call_ids.add(request.call_id)

    async def run_reader(self, rng):
        """Read the primary thread as a browser does: reconnect to any replica, and resume after the last event."""
        received_events = []
        self.reader_events.append(received_events)

        async def read_events(service, disconnected):
            last_event_id = received_events[-1].id if received_events else None
            connection_ids = set()
            try:
                with contextlib.suppress(APIError, SessionError, StoreError), anyio.move_on_after(rng.uniform(5, 200)):
                    async with service.events(
                        self.sim_session.id, events.AgentMessage, replay=True, after=last_event_id
                    ) as event_iterator:
                        async for event in event_iterator:
                            self.check_guarantee(2, event.id not in connection_ids, f"read twice: {event}")
                            connection_ids.add(event.id)
                            received_events.append(event)
            finally:
                disconnected.set()

        while True:
            await anyio.sleep(rng.uniform(0, 10))
            replica = rng.choice(self.replicas)
            disconnected = anyio.Event()
            replica.reader_tasks.start_soon(read_events, replica.service, disconnected)
            await disconnected.wait()

    async def check_readers(self):
        # Resuming after an id skips the earlier events that were not listable yet.
        if self.sim.quirks.list_lag or self.late_event_ids:
            return
        expected_ids = [event["id"] for event in self.sim_session.history if event["type"] == "agent.message"]
        with anyio.move_on_after(SETTLE_TIMEOUT + 300):  # an idle session's stalled stream is probed every 300 s
            while any(len(received_events) < len(expected_ids) for received_events in self.reader_events):
                await anyio.sleep(5)
        for received_events in self.reader_events:
            received_ids = [event.id for event in received_events]
            self.check_guarantee(2, received_ids == expected_ids, f"a reader got {received_ids}, not {expected_ids}")

    async def check_inbox(self):
        if self.was_interrupted:
            await anyio.sleep(10)
        pending_requests = await self.inbox.pending()
        stale_requests = [request for request in pending_requests if not self.sim_session.calls[request.call_id].open]
        self.check_guarantee(6, not stale_requests, f"pending although the call has closed: {stale_requests}")

    async def check_late_events(self, observed):
        """A parked session is not read, so its late events are due at a later wake."""
        if self.find_missed_late_ids(observed):
            self.stop_replicas()
            await anyio.sleep(LATE_EVENT_TIMEOUT)
            await self.replica_tasks.start(self.run_replica)
            await self.replicas[0].service.wake(self.sim_session.id)
            await self.wait_for_late_events(observed, SETTLE_TIMEOUT)

    def list_message_ids(self, thread_events):
        return list(dict.fromkeys(super().list_message_ids(thread_events)))  # a handover can repeat events

    def check_duplicates(self):
        """Only a handover may repeat an event or an outcome. Parking and checkpoint faults may not."""
        key_lists = list(self.observed_keys.values())
        if not self.has_restarts:
            key_lists = [[key for keys in key_lists for key in keys], self.outcome_texts]
        for keys in key_lists:
            repeated_keys = [key for key, count in Counter(keys).items() if count > 1]
            self.check_guarantee(2, not repeated_keys, f"observed twice: {repeated_keys[:2]}")

    async def run_tool(self, call, seconds, *, is_idempotent):
        self.check_guarantee(3, call.id not in self.closed_call_ids, f"started after another client closed {call.id}")
        return await super().run_tool(call, seconds, is_idempotent=is_idempotent)

    def check_sent_events(self):
        super().check_sent_events()
        for call in self.sim_session.calls.values():
            if call.event["input"].get("approval") == "escalate" and call.id not in self.allow_times:
                has_allow = any(answer.get("result") == "allow" for answer in call.answers)
                self.check_guarantee(4, not has_allow, f"allowed without an allow in the inbox: {call}")

    def check_fault_free_session(self):
        super().check_fault_free_session()
        for call_id, allow_time in self.allow_times.items():
            call = self.sim_session.calls[call_id]
            is_timely = call.confirmation and not call.denied and call.answered_at - allow_time < WAKE_TIMEOUT
            self.check_guarantee(
                1, is_timely, f"allowed in the inbox at {allow_time:.1f}, but not sent in time: {call}"
            )

    def check_confirmation_time(self, call):
        """A call that precedes a stream cut and the padding is found only after the padding's pages are listed."""
        if self.is_full_scale and not self.late_event_ids and call.answered_at is not None:
            paging_time = self.padding_count // self.page_size * self.sim.quirks.request_time
            call = attrs.evolve(call, answered_at=call.answered_at - paging_time)
        super().check_confirmation_time(call)

    def has_faults(self):
        return super().has_faults() or bool(self.closed_call_ids)
