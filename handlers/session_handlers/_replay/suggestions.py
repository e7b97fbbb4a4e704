"""Finds the allow rules that remove most escalations, and verifies each by evaluating the calls again."""

import json
from collections import Counter

import anyio
from attrs import define, evolve

from session_router import Call
from session_router.testing import ReplayDecision

from .._policy.errors import PolicyError
from .._policy.rule_router import RuleRouter
from .._policy.rule_set import RuleSet, get_caller
from .._policy.rules import Caller
from .candidates import Candidate, propose_rule
from .report import RuleSuggestion

_MAX_VERIFIED_COUNT = 40
_MAX_SUGGESTION_COUNT = 10


@define
class _Escalation:
    """Identical calls that a policy escalated because no rule allows them."""

    call: Call
    caller: Caller
    part: str
    session_id: str
    count: int = 0


class RuleSuggester:
    def __init__(self) -> None:
        self._escalations: dict[RuleSet, dict[tuple[str, str, Caller], _Escalation]] = {}

    async def record_escalation(self, call: Call, decision: ReplayDecision) -> None:
        """Keep `call` only if an allow rule can help: no escalate rule or other approver has escalated it."""
        routers = [getattr(function, "__self__", None) for function, _ in decision.escalations]
        router = routers[0]
        if not isinstance(router, RuleRouter) or any(
            not isinstance(owner, RuleRouter) or escalate.by != "otherwise"
            for owner, (_, escalate) in zip(routers, decision.escalations, strict=True)
        ):
            return
        try:
            rule_set = await router._select_rule_set(decision.ctx)
        except Exception:  # a selector that has just succeeded
            return
        caller = get_caller(decision.ctx)
        input_text = json.dumps(call.input)
        escalation = _Escalation(call, caller, decision.escalations[0][1].part, decision.ctx.origin)
        escalations = self._escalations.setdefault(rule_set, {})
        escalations.setdefault((call.full_name, input_text, caller), escalation).count += 1

    async def suggest_rules(self) -> list[RuleSuggestion]:
        estimates: Counter[tuple[RuleSet, Candidate]] = Counter()
        for rule_set, escalations in self._escalations.items():
            candidates: dict[tuple[str, str], Candidate | None] = {}
            for escalation in escalations.values():
                key = escalation.call.full_name, escalation.part
                if key not in candidates:
                    candidates[key] = propose_rule(escalation.call, escalation.part, rule_set)
                    await anyio.lowlevel.checkpoint()
                if candidate := candidates[key]:
                    estimates[rule_set, candidate] += escalation.count
        suggestions = [await self._verify_rule(*key) for key, _ in estimates.most_common(_MAX_VERIFIED_COUNT)]
        return sorted(filter(None, suggestions), key=lambda suggestion: -suggestion.count)[:_MAX_SUGGESTION_COUNT]

    async def _verify_rule(self, rule_set: RuleSet, candidate: Candidate) -> RuleSuggestion | None:
        try:
            extended_rule_set = rule_set.add_allow_rule(candidate.rule)
        except PolicyError:  # the call's text is not valid in a pattern
            return None
        allowed = []
        for (tool, input_text, _), escalation in self._escalations[rule_set].items():
            if candidate.keyword in tool or candidate.keyword in input_text:
                call = evolve(escalation.call, permission="ask")
                if extended_rule_set.evaluate_call(call, escalation.caller).verdict == "allow":
                    allowed.append(escalation)
                await anyio.lowlevel.checkpoint_if_cancelled()
        count = sum(escalation.count for escalation in allowed)
        return RuleSuggestion(rule=candidate.rule, count=count, session_id=allowed[0].session_id) if count else None
