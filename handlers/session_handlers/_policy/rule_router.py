"""The handlers that `Policy` and `PolicySelector` share."""

from abc import ABC, abstractmethod

from session_router import Call, Context, Decision, Deny, Router

from .rule_set import OUTPUT_TOOL, RuleSet


class RuleRouter(Router, ABC):
    def __init__(self) -> None:
        super().__init__()
        self._has_output_approver = False
        self._has_start_check = False
        self.approver(gate=True, recheck=True)(self._decide_by_rule)
        self.approver(gate=True, fallback=True, recheck=True)(self._decide_by_default)

    @abstractmethod
    async def _select_rule_set(self, ctx: Context) -> RuleSet: ...

    def _add_optional_handlers(self, rule_set: RuleSet, *, can_change: bool) -> None:
        if rule_set.has_output_rule and not self._has_output_approver:
            self._has_output_approver = True
            self.approver(tool=OUTPUT_TOOL, gate=True, recheck=True)(self._decide_by_rule)  # other gates skip it
            self.approver(tool=OUTPUT_TOOL, gate=True, fallback=True, recheck=True)(self._decide_by_default)
        if can_change and not self._has_start_check:
            self._has_start_check = True
            self.check_tool_start(self._check_deny_rules)

    async def _decide_by_rule(self, call: Call, ctx: Context) -> Decision | None:
        return (await self._select_rule_set(ctx)).decide_by_rule(call, ctx)

    async def _decide_by_default(self, call: Call, ctx: Context) -> Decision | None:
        return (await self._select_rule_set(ctx)).decide_by_default(call, ctx)

    async def _check_deny_rules(self, call: Call, ctx: Context) -> Deny | None:
        """The rules may have changed while an allowed call waited for an earlier tool, or for a restart."""
        decision = await self._decide_by_rule(call, ctx)
        return decision if isinstance(decision, Deny) else None
