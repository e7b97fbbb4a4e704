"""Adds closed calls, changed input, typed output and `outcome.messages` to the other trials."""

from collections import Counter, defaultdict

import anyio

from session_router import Allow, Call, Done, Router

from .history_trial import HistoryTrial
from .service_trial import ServiceTrial
from .trial import Trial

CHANGED_SECONDS = 0.7
"""An approver replaces `ORIGINAL_SECONDS` with this in the input of `charge`."""
ORIGINAL_SECONDS = 4
SETTLE_SECONDS = 120


class ReportChecks:
    """A mixin for a `Trial`."""

    def __init__(self, seed):
        super().__init__(seed)
        self.received_ids = set()
        """The calls that an approver or a tool received."""
        self.closed_reports = defaultdict(list)
        self.finished_outcomes = {}
        """The outcomes that an `on_finish` handler has processed, by output."""
        self.attempt_counts = Counter()
        self.current_message = None

    def create_sim_session(self, script, **options):
        async def submit_output(agent):
            is_reminder = not agent.message.startswith("turn")
            if not is_reminder:
                self.current_message = agent.message
                await script(agent)
            if is_reminder or self.rng.random() < 0.7:
                await agent.call("submit_output", {"output": self.current_message}, permission="allow")

        sim_session = super().create_sim_session(submit_output, **options)
        sim_session.fields["agent"]["tools"] += Router(output_type=str).tool_definitions()
        return sim_session

    def build_router(self, observed):
        router = Router(output_type=str)

        @router.middleware
        async def record_received_call(item, ctx, call_next):
            if isinstance(item, Call):
                self.received_ids.add(item.id)
            return await call_next()

        @router.approver(when=lambda call, ctx: call.asks and call.name == "charge", restrict_only=True)
        async def change_input(call, ctx):
            if call.input["seconds"] == ORIGINAL_SECONDS:
                return Allow(updated_input=call.input | {"seconds": CHANGED_SECONDS})
            return None

        @router.on_call_closed
        async def record_closed_call(closed, ctx):
            self.closed_reports[closed.call.id].append(closed)

        @router.on_finish(Done, max_attempts=100)
        async def record_outcome_on_retry(outcome, ctx):
            self.attempt_counts[outcome.output] += 1
            if self.attempt_counts[outcome.output] == 1:
                raise RuntimeError("injected on_finish failure")
            self.finished_outcomes[outcome.output] = outcome

        router.include(super().build_router(observed))
        return router

    async def run_tool(self, call, seconds, *, is_idempotent):
        if self.must_change_input(self.sim_session.calls[call.id]):
            self.check_guarantee(3, seconds == CHANGED_SECONDS, f"{call.id} did not run on its changed input")
        return await super().run_tool(call, seconds, is_idempotent=is_idempotent)

    def must_change_input(self, sim_call):
        return sim_call.asks and sim_call.name == "charge" and sim_call.event["input"]["seconds"] == ORIGINAL_SECONDS

    def check_outcome(self, outcome, message, observed):
        super().check_outcome(outcome, message, observed)
        if isinstance(outcome, Done):
            self.check_guarantee(5, outcome.output == message, f"{outcome.output!r} is not the output of {message!r}")
            self.check_messages(outcome)

    def check_messages(self, outcome):
        """`outcome` must have each message of its turn. One that is listed late may be in a later outcome."""
        expected_ids = []
        turn_text = None
        for event in self.sim_session.history:
            if event["type"] == "user.message" and event["content"][0]["text"].startswith("turn"):
                turn_text = event["content"][0]["text"]
            elif event["type"] == "agent.message" and turn_text == outcome.output:
                expected_ids.append(event["id"])
        message_ids = {message.id for message in outcome.messages}
        differing_ids = message_ids.symmetric_difference(expected_ids) - self.late_event_ids
        detail = (
            f"the messages of {outcome.output!r} differ by {differing_ids}; {outcome.omitted_message_count} omitted"
        )
        self.check_guarantee(2, not (differing_ids or outcome.omitted_message_count), detail)

    async def check_late_events(self, observed):
        await anyio.sleep(SETTLE_SECONDS)  # for retries, and for a killed replica's lease to expire
        await super().check_late_events(observed)

    def check_sent_events(self):
        super().check_sent_events()
        for outcome in self.finished_outcomes.values():
            self.check_messages(outcome)
        self.check_guarantee(
            2, self.attempt_counts.keys() == self.finished_outcomes.keys(), "on_finish was not retried"
        )
        for call_id, sim_call in self.sim_session.calls.items():
            reports = self.closed_reports[call_id]
            is_required = call_id in self.received_ids and not sim_call.open
            self.check_guarantee(
                2, len(reports) == 1 or not (reports or is_required), f"{call_id} has the reports {reports}"
            )
            for closed in reports:
                self.check_closed_call(closed, sim_call)

    def check_closed_call(self, closed, sim_call):
        expected_statuses = self.list_valid_statuses(sim_call)
        answers = [answer.get("result") or answer["content"] for answer in sim_call.answers]
        detail = f"{closed} is not {expected_statuses}; answers: {answers}; interrupted: {self.was_interrupted}"
        self.check_guarantee(2, closed.status in expected_statuses, detail)
        if self.start_counts[sim_call.id]:
            self.check_guarantee(2, closed.has_started, detail)
            self.check_guarantee(2, bool(closed.updated_input) == self.must_change_input(sim_call), detail)

    def list_valid_statuses(self, sim_call):
        results = [answer for answer in sim_call.answers if "content" in answer]
        if sim_call.denied:
            return ["denied"]
        if results:
            text = results[0]["content"][0]["text"]
            if not results[0].get("is_error"):
                return ["completed"]
            return ["denied"] if "was denied" in text else ["unknown"] if "unknown" in text else ["failed"]
        if sim_call.id in self.completed_ids:
            return ["completed"]
        if self.start_counts[sim_call.id]:
            return ["unknown"]
        is_own_tool = sim_call.event["type"] == "agent.custom_tool_use"
        if not self.was_interrupted:
            return ["allowed"] if sim_call.answers and not is_own_tool else ["cancelled"]
        # A decision can race with the interrupt. A call that the server ran is never `cancelled`.
        if is_own_tool:
            return ["cancelled", "denied"]
        return (
            ["allowed"]
            if sim_call.result and not sim_call.result.get("is_error")
            else ["allowed", "cancelled", "denied"]
        )


class BasicReportTrial(ReportChecks, Trial):
    pass


class HistoryReportTrial(ReportChecks, HistoryTrial):
    pass


class ServiceReportTrial(ReportChecks, ServiceTrial):
    pass
