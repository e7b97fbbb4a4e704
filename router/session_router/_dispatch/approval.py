"""Turns the decisions of approvers and of an escalation handler into one saved decision."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio
from attrs import evolve

from .._core.calls import Call, copy_call
from .._handler_api.context import Context
from .._handler_api.decisions import Allow, Decision, Deny, Escalate
from .._handler_api.reports import AuditRecord
from .._handler_api.suspension import Suspension
from .._store.store import get_backend
from . import answers
from .answers import SavedAnswer
from .approver_chain import ApproverChain
from .audit_queue import AUDIT_FAILURE_TEXT, AuditQueue
from .call_job import CallJob
from .call_records import CallRecordStore
from .escalation_requirements import add_requirements, is_satisfied, is_stricter
from .input_change import InputChange, describe_change, is_same_json
from .runtime import Runtime
from .saved_escalation import SavedEscalation


class Approval:
    """The approval of one call."""

    def __init__(self, runtime: Runtime, audit: AuditQueue, records: CallRecordStore, call: Call, ctx: Context) -> None:
        self._runtime = runtime
        self._audit = audit
        self._records = records
        self._call = call
        self._ctx = ctx
        self._original_chain = ApproverChain(runtime, call, ctx)
        self._chain = self._original_chain
        """The chain of the input that would run."""

    @property
    def has_approvers(self) -> bool:
        return bool(self._original_chain.approvers)

    async def may_change_input(self) -> bool:
        """Whether the approvers may have changed the input. One that fails or denies now may have done so earlier."""
        decision = await self._chain.consult_approvers()
        return isinstance(decision, Escalate | Deny) or bool(self._chain.list_changes())

    async def resolve_decision(
        self,
        job: CallJob,
        *,
        may_be_saved: bool,
        prepare_save: Callable[[Allow | Deny], Awaitable[None]] | None = None,
    ) -> SavedAnswer:
        """Decide, save the confirmation, and return the first one that any process saved."""
        call = self._call
        backend = get_backend(self._records.store)
        key = self._records.register_decision_key(
            call if self._chain.allows_by_default or call.asks else evolve(call, permission="ask")
        )
        if may_be_saved and (saved_json := await backend.read_value(key)):
            return SavedAnswer(saved_json, is_new=False)
        job.wait_reason = "its approvers"
        decision = await self._make_decision(job)
        # An approver may have converted the cancellation to an error.
        await self._runtime.loop_backend.checkpoint_if_cancelled()
        decided_by = self._chain.decided_by
        change = self._build_change() if isinstance(decision, Allow) else None
        if isinstance(decision, Allow) and self._audit.is_enabled:
            job.wait_reason = "its audit record"
            record = AuditRecord(
                call=copy_call(self._original_chain.call),
                decision="allow",
                by=decided_by,
                updated_input=copy_call(self._chain.call).input if change else None,
            )
            if not await self._audit.write_record(record, job.thread):
                decision = Deny(AUDIT_FAILURE_TEXT)
                decided_by = "router"
                change = None
        if prepare_save:
            await prepare_save(decision)
        job.decided_by = decided_by
        job.wait_reason = "the store"
        if change:
            saved, job.change = await self._records.save_changed_allow(key, call, change)
            return saved
        confirmation = answers.encode_answer(answers.build_confirmation(call, decision))
        return SavedAnswer(*await backend.save_value(key, confirmation))

    def _build_change(self) -> InputChange | None:
        original_input = self._original_chain.call.input
        if self._chain is self._original_chain or is_same_json(original_input, self._chain.call.input):
            return None
        return InputChange(self._chain.given_input, describe_change(original_input, self._chain.call.input))

    async def _make_decision(self, job: CallJob) -> Allow | Deny:
        decision = await self._chain.consult_approvers()
        if decision and not isinstance(decision, Deny) and self._chain.list_changes():
            decision = await self._apply_approver_change(decision)
        if job.escalation and not isinstance(decision, Deny):
            saved = job.escalation.escalate
            decision = add_requirements(decision if isinstance(decision, Escalate) else saved, saved)
            decision = decision or self._chain.deny_conflicting_escalations()
        if isinstance(decision, Escalate):
            job.wait_reason = "the answer to its escalation"
            job.leave_tool_queue()
            answer = await self._run_escalation(job, decision)
            return await self._verify_allow(answer, decision) if isinstance(answer, Allow) else answer
        return decision or Deny("No approver allowed this call.")

    async def _apply_approver_change(self, decision: Decision) -> Decision:
        """Consult the other approvers on the input that an approver has changed."""
        approver, updated_input = next(iter(self._chain.list_changes().items()))
        if not self._is_own_tool:
            return self._chain.deny_with_error(f"{approver.name} returned updated_input. {self._describe_refusal()}")
        self._chain = self._create_chain(updated_input, self._ctx)
        self._chain.record_allow(approver)
        self._chain.decided_by = self._original_chain.decided_by
        second_decision = await self._chain.consult_approvers()
        if self._chain.list_changes():
            return self._chain.deny_with_error("Two approvers returned different updated_input for one call.")
        return self._chain.combine_decisions(decision, second_decision) if second_decision else decision

    async def _run_escalation(self, job: CallJob, escalate: Escalate) -> Allow | Deny:
        handler = self._chain.find_escalation_handler()
        if isinstance(handler, Deny):
            return handler
        if handler is None:
            self._runtime.log.warning("denied: there is no @router.escalation handler", call=self._call.id)
            return Deny(f"This call requires human approval, which is not configured. {escalate.reason}".strip())
        if self._is_own_tool and job.requires_confirmation:
            await self._records.save_escalation_marker(self._call)
        timeout = min(escalate.timeout, job.escalation.resume_timeout) if job.escalation else escalate.timeout
        job.escalation = job.escalation or SavedEscalation(escalate, time.time() + timeout)
        job.suspension = Suspension(anyio.current_time() + timeout, self._runtime.notifier.notify_waiters)
        ctx = evolve(self._ctx, suspension=job.suspension, check_input=partial(self._dry_run_change, escalate))
        invoke = partial(handler.function, copy_call(self._chain.call), escalate, ctx)
        try:
            decision = await self._chain.run_handler(handler, invoke, timeout, (Allow, Deny))
        finally:
            job.suspension = None
        assert isinstance(decision, Allow | Deny)
        return decision

    async def _verify_allow(self, allow: Allow, escalate: Escalate) -> Allow | Deny:
        """Check an escalation handler's allow against `escalate`, and against the rules as they are now."""
        chain = self._chain
        approved_by = dict.fromkeys(allow.approved_by or [allow.by])
        if not is_satisfied(escalate, approved_by):
            return chain.deny_with_error(
                f"The escalation requires {escalate.required_approvals} of "
                f"{', '.join(escalate.approvers or ['any people'])}, but its handler's Allow does not name them. "
                "Return Allow(approved_by=[...]) with the people who agreed."
            )
        decided_by = ", ".join(approved_by) if len(approved_by) > 1 or not allow.by else allow.by
        decided_by = decided_by or chain.decided_by
        if allow.updated_input is None or chain.has_input(allow.updated_input):
            denial = await self._find_denial(chain, escalate)
        else:
            changed_chain = self._create_chain(allow.updated_input, self._ctx)
            denial = await self._check_change(changed_chain, escalate)
            self._chain = changed_chain
        if denial is None:
            self._chain.decided_by = decided_by
        return denial or allow

    async def _dry_run_change(self, escalate: Escalate, updated_input: dict[str, Any]) -> Deny | None:
        if self._chain.has_input(updated_input):
            return None
        return await self._check_change(self._create_chain(updated_input, evolve(self._ctx, is_dry_run=True)), escalate)

    async def _check_change(self, chain: ApproverChain, escalate: Escalate) -> Deny | None:
        if not self._is_own_tool:
            return Deny(self._describe_refusal())
        denial = await self._find_denial(chain, escalate)
        return denial and evolve(denial, reason=f"The approver's change to the input was refused. {denial.reason}")

    async def _find_denial(self, chain: ApproverChain, escalate: Escalate) -> Deny | None:
        """Return why the people who satisfy `escalate` cannot allow the input of `chain`, or None if they can."""
        decision = await chain.consult_approvers()
        if isinstance(decision, Deny):
            return decision
        if chain is not self._chain and chain.list_changes():
            return Deny("An approver allows this call only with other input.")
        if isinstance(decision, Escalate) and (
            is_stricter(decision, than=escalate)
            or (chain is not self._chain and chain.find_escalation_handler() != self._chain.find_escalation_handler())
        ):
            return Deny(f"The call needs approval from other or more people. {decision.reason}".strip())
        return None

    def _create_chain(self, updated_input: dict[str, Any], ctx: Context) -> ApproverChain:
        return ApproverChain(self._runtime, evolve(self._call, input=updated_input), ctx, is_changed=True)

    @property
    def _is_own_tool(self) -> bool:
        routes = self._runtime.routes
        # The typed output is read from the history, which has the model's input.
        return routes.has_tool(self._call) and not (routes.output_tool and self._call.name == routes.output_tool.name)

    def _describe_refusal(self) -> str:
        return f"The input of {self._call.full_name} cannot be changed, because this router does not run that tool."
