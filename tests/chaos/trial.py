"""The basic trial: a random session with random faults and restarts, checked against the six guarantees.

The guarantees are numbered as in docs/reference/guarantees.md.
"""

import json
from collections import Counter
from functools import partial
from random import Random

import anyio

from session_router import Allow, APIError, Call, Deny, Done, Escalate, Interrupted, Router, Store, events
from session_router._core.output_tracker import REMINDER_TEXT
from session_router.testing import Quirks, Simulator

from . import scripts

TRIAL_TIMEOUT = 3 * 3600
CALL_ID_KEYS = {"user.tool_confirmation": "tool_use_id", "user.custom_tool_result": "custom_tool_use_id"}
EXTERNAL_API_KEY = "external-client"
"""Identifies the requests of a client that is not a router."""
FAULT_RATES = {
    "errors": 0.1,
    "rate_limits": 0.05,
    "drops": 0.05,
    "hangs": 0.02,
    "swallows": 0.1,
    "cuts": 0.05,
    "stalls": 0.02,
}


class GuaranteeViolation(AssertionError):
    pass


class Trial:
    max_turn_count = 3
    escalation_timeout = 900

    def __init__(self, seed):
        self.seed = seed
        self.rng = Random(seed)
        self.fault_profile = {name: rate for name, rate in FAULT_RATES.items() if self.rng.random() < 0.4}
        self.has_restarts = self.rng.random() < 0.5
        self.has_competing_process = self.rng.random() < 0.3
        if self.rng.random() < 0.2:
            self.fault_profile = {}
            self.has_restarts = False
            self.has_competing_process = False
        self.follows_children = self.rng.random() < 0.5
        self.start_counts = Counter()
        """Tool starts, by call id."""
        self.payment_counts = Counter()
        """Starts of the `pay` tool, by order id."""
        self.completed_ids = set()
        """The call id and order id of each tool run that completed."""
        self.late_event_ids = set()
        """The events that no stream delivered and that became listable after more than `Quirks.list_lag`."""
        self.violations = []
        self.was_interrupted = False

    def check_guarantee(self, number, is_satisfied, detail):
        """Record a violation for `run` to raise, because the router would catch an exception inside a handler."""
        if not is_satisfied:
            self.violations.append(f"seed {self.seed}, guarantee {number}: {detail}")

    async def run(self):
        """Return a summary of each request, or raise `GuaranteeViolation`."""
        async with Simulator(quirks=self.build_quirks(), seed=self.seed) as self.sim, self.create_store() as self.store:
            self.sim_session = self.create_session()
            self.sim.faults.chaos(**self.fault_profile)
            with anyio.move_on_after(TRIAL_TIMEOUT) as timeout_scope:
                await self.run_processes()
            open_calls = list(self.sim_session.open_calls.values())
            self.check_guarantee(6, not timeout_scope.cancelled_caught, f"no outcome; open calls: {open_calls}")
            self.check_sent_events()
        if self.violations:
            raise GuaranteeViolation("\n".join(self.violations[:5]))
        return [
            (round(request.time, 4), request.method, request.status, len(request.events))
            for request in self.sim.requests
        ]

    def build_quirks(self):
        return Quirks.random(self.seed)

    def create_store(self):
        return Store(":memory:")

    def create_session(self):
        return self.create_sim_session(partial(scripts.run_primary_thread, self.seed))

    def create_sim_session(self, script, **options):
        return self.sim.session(script, async_tools=self.rng.random() < 0.3, **options)

    async def run_processes(self):
        async with anyio.create_task_group() as task_group:
            if self.has_competing_process:
                task_group.start_soon(self.run_competing_process)
            await self.run_turns()
            task_group.cancel_scope.cancel()

    async def run_turns(self):
        """Send up to `max_turn_count` messages and check each outcome, starting a new process whenever one exits."""
        unsent_messages = [f"turn {index}" for index in range(self.rng.randint(1, self.max_turn_count))]
        current_message = None

        async def run_turns_until_exit(session, observed):
            nonlocal current_message
            exit_time = anyio.current_time() + (self.sample_process_lifetime() if self.has_restarts else TRIAL_TIMEOUT)
            while current_message or unsent_messages:
                if not current_message:
                    current_message = unsent_messages.pop(0)
                    try:
                        await session.send(current_message)
                    except APIError:  # raised after five minutes of failures; the server may have accepted the message
                        if not self.was_received(current_message):
                            unsent_messages.insert(0, current_message)
                            current_message = None
                        return
                    await self.sim.until(partial(self.was_received, current_message), timeout=None)
                    if not unsent_messages and self.rng.random() < 0.3:
                        await anyio.sleep(self.rng.uniform(0, 20))
                        self.was_interrupted = True
                        await session.interrupt()
                        # Do not restart: interrupting an idle session may emit no event for the next process to read.
                        exit_time = TRIAL_TIMEOUT * 2
                with anyio.move_on_at(exit_time) as lifetime_scope:
                    outcome = await session.wait()
                if lifetime_scope.cancelled_caught:
                    return
                self.check_outcome(outcome, current_message, observed)
                current_message = None
            await self.check_late_events(observed)

        while current_message or unsent_messages:
            await self.simulate_process(run_turns_until_exit)
            await anyio.sleep(self.rng.choice([0, 1, 30]))

    async def check_late_events(self, observed):
        """Check that observers receive `late_event_ids` after the last turn. The basic trial has no late events."""

    def sample_process_lifetime(self):
        """The mean grows with time, so that some process runs long enough for a hanging approver to time out."""
        return self.rng.expovariate(1 / (30 + self.sim.now / 10))

    def was_received(self, message):
        return any(message in str(event) for event in self.sim_session.received)

    async def run_competing_process(self):
        """Repeatedly attach a second process with the same store, as in a rolling deployment."""
        rng = Random(f"rival {self.seed}")  # changing this string changes the scenario of every seed
        while True:
            await self.simulate_process(lambda session, observed: anyio.sleep(rng.expovariate(1 / 60)))
            await anyio.sleep(rng.uniform(0, 20))

    async def simulate_process(self, use_session):
        """Attach, await `use_session` and detach. With grace=0, tools are cancelled and queued answers are not sent."""
        observed = []
        was_attached = False
        grace = self.rng.choice([0, 0, 10])
        options = {"store": self.store, "replay": True, "follow": self.follows_children, "grace": grace}
        try:
            async with (
                self.sim.client() as client,
                self.build_router(observed).attach(client, self.sim_session.id, **options) as session,
            ):
                was_attached = True
                await use_session(session, observed)
        except APIError:
            if was_attached:
                raise
        key_counts = Counter(get_event_key(event) for event, _ in observed)
        self.check_guarantee(
            2, max(key_counts.values(), default=1) == 1, f"observed twice: {key_counts.most_common(1)}"
        )

    def build_router(self, observed):
        """Build a router that appends `(event, thread)` to `observed` for each event."""
        router = Router()

        @router.on("*")
        async def record_event(event, ctx):
            observed.append((event, ctx.thread))

        @router.approver
        async def decide_call(call, ctx):
            match call.input["approval"]:
                case "raise":
                    raise RuntimeError("injected approver failure")
                case "hang":
                    await anyio.sleep_forever()
                case "random":
                    return self.rng.choice([Allow(), Deny()])
                case "escalate":
                    return Escalate(timeout=self.escalation_timeout)
            decisions = {"allow": Allow(), "deny": Deny(), "invalid": True, "abstain": None}
            return decisions[call.input["approval"]]

        self.register_escalation(router)

        @router.tool
        async def charge(approval: str, seconds: float, call: Call):
            return await self.run_tool(call, seconds, is_idempotent=False)

        @router.tool(idempotent=True)
        async def lookup(approval: str, seconds: float, call: Call):
            return await self.run_tool(call, seconds, is_idempotent=True)

        @router.tool(key="order")
        async def pay(approval: str, seconds: float, order: str, call: Call):
            self.payment_counts[order] += 1
            self.check_guarantee(3, self.payment_counts[order] == 1, f"{order} was paid twice")
            return await self.run_tool(call, seconds, is_idempotent=False)

        return router

    def register_escalation(self, router):
        @router.escalation
        async def decide_after_delay(call, escalate, ctx):
            await anyio.sleep(5)
            return self.rng.choice([Allow(), Deny()])

    async def run_tool(self, call, seconds, *, is_idempotent):
        sim_call = self.sim_session.calls[call.id]
        self.start_counts[call.id] += 1
        self.check_guarantee(3, self.start_counts[call.id] == 1 or is_idempotent, f"started twice: {sim_call}")
        is_allowed = not sim_call.asks or [answer.get("result") for answer in sim_call.answers[:1]] == ["allow"]
        self.check_guarantee(3, is_allowed and not sim_call.denied, f"started without permission: {sim_call}")
        await anyio.sleep(seconds)
        self.completed_ids |= {call.id, call.input.get("order", call.id)}
        return f"ran {call.id}"

    def check_outcome(self, outcome, message, observed):
        sim_session = self.sim_session
        if self.was_interrupted and isinstance(outcome, Interrupted):
            return
        self.check_guarantee(5, isinstance(outcome, Done), f"expected Done, got {outcome}")
        is_finished = sim_session.status == "idle" and not sim_session.open_calls and not sim_session.open_runs
        self.check_guarantee(5, is_finished, "Done was returned before the turn ended")
        self.check_guarantee(
            5, outcome.text == f"finished {message}", f"{outcome.text!r} is not the reply to {message!r}"
        )
        self.check_observed_events(observed)

    def check_observed_events(self, observed):
        sim_session = self.sim_session
        observed_keys = {get_event_key(event) for event, _ in observed} | self.late_event_ids
        for thread in sim_session.threads.values() if self.follows_children else [sim_session.primary]:
            history = [events.decode(json.dumps(event).encode()) for event in thread.history]
            if thread is not sim_session.primary:
                # The router dispatches a child's status events from the primary thread, where their ids may differ.
                history = [event for event in history if not isinstance(event, events.ThreadStatus)]
            missed = [event for event in history if get_event_key(event) not in observed_keys and not event.queued]
            self.check_missed_events(missed, thread)
            if not self.sim.quirks.list_lag:
                observed_ids = self.list_message_ids(event for event, source in observed if source.id == thread.id)
                self.check_guarantee(
                    2, observed_ids == self.list_message_ids(history), "messages observed out of order"
                )

    def check_missed_events(self, missed, thread):
        self.check_guarantee(2, not missed, f"never observed: {missed[:2]}")

    def list_message_ids(self, thread_events):
        """Return the ids of the agent messages whose order is guaranteed."""
        message_ids = [event.id for event in thread_events if isinstance(event, events.AgentMessage)]
        return [message_id for message_id in message_ids if message_id not in self.late_event_ids]

    def check_sent_events(self):
        first_decisions = {}
        for request in self.sim.requests:
            for event in request.events if request.credential != EXTERNAL_API_KEY else ():
                if event["type"] not in CALL_ID_KEYS:
                    continue
                call = self.sim_session.calls[event[CALL_ID_KEYS[event["type"]]]]
                is_on_primary = call.reached_primary_at is not None and call.reached_primary_at <= request.time
                self.check_guarantee(1, is_on_primary, f"answered before it reached the primary thread: {call}")
                if event["type"] == "user.tool_confirmation":
                    decision = event["result"]
                    first_decision = first_decisions.setdefault(call.id, decision)
                    self.check_guarantee(3, decision == first_decision, f"conflicting decisions: {call}")
                    is_valid = decision == "deny" or call.event["input"]["approval"] in scripts.ALLOWABLE_MODES
                    self.check_guarantee(4, is_valid, f"allowed without an Allow decision: {call}")
        for call in self.sim_session.calls.values():
            results = [str(answer["content"]) for answer in call.answers if "content" in answer]
            if results and not self.completed_ids.isdisjoint([call.id, call.event["input"].get("order")]):
                self.check_guarantee(3, "ran sevt" in results[0] or self.was_interrupted, f"result was lost: {call}")
        messages = [str(event["content"]) for event in self.sim_session.received if event["type"] == "user.message"]
        messages = [message for message in messages if REMINDER_TEXT not in message]
        self.check_guarantee(5, len(messages) == len(set(messages)), "a message was sent twice")
        if not self.has_faults():
            self.check_fault_free_session()

    def has_faults(self):
        return bool(self.fault_profile or self.has_restarts or self.has_competing_process or self.was_interrupted)

    def check_fault_free_session(self):
        """Without faults, each confirmation must arrive in time and each permitted tool must return its result."""
        quirks = self.sim.quirks
        closes_streams = quirks.idle_ends_streams or quirks.max_stream_age == 20
        for call in self.sim_session.calls.values():
            if call.asks and call.event["input"]["approval"] in ("allow", "deny") and not closes_streams:
                self.check_confirmation_time(call)
            if call.name in ("charge", "lookup") and not call.denied:
                has_run_once = self.start_counts[call.id] == 1 and f"ran {call.id}" in str(call.result)
                self.check_guarantee(1, has_run_once, f"did not run once and return its result: {call}")

    def check_confirmation_time(self, call, extra_seconds=0):
        is_timely = call.answered_at is not None and call.answered_at - call.reached_primary_at < 4 + extra_seconds
        self.check_guarantee(1, is_timely, f"answered late: {call}")


def get_event_key(event):
    """Identify an event across streams. A mirrored answer has a different id on each stream."""
    if isinstance(event, events.Answer):
        return event.type, event.call_id
    return event.id or (event.type, event.processed_at)
