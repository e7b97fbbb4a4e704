"""`PolicySelector`: a router that applies another policy to each session."""

import inspect
from collections.abc import Awaitable, Callable

from attrs import evolve

from session_router import Context, Log, SessionDraft, Thread

from .agents import JsonObject, iter_agents
from .errors import PolicyError
from .policy import Policy
from .rule_router import RuleRouter
from .rule_set import RuleSet


class PolicySelector(RuleRouter):
    """Applies the policy that a function selects for each session or conversation.

    If the function raises, or returns anything but a `Policy`, the call is denied.

    Args:
        select: A sync or async function that takes the `Context`. It is called for every decision, before every
            message, and before a session is created, so it should be fast. In a conversation, `ctx.session` is None.

    Raises:
        PolicyError: `select` is not a function of one argument.
    """

    def __init__(self, select: Callable[[Context], Policy | Awaitable[Policy]]) -> None:
        super().__init__()
        try:
            inspect.signature(select).bind(None)
        except TypeError:
            raise PolicyError("`select` must be a function of one argument, such as `lambda ctx: policy`.") from None
        self._select = select
        self._denying_rule_set = RuleSet()
        self._add_optional_handlers(self._denying_rule_set, can_change=True)
        self.check_session(self._check_agent)
        self.before_create(self._require_confirmations)

    async def _select_rule_set(self, ctx: Context) -> RuleSet:
        selected = self._select(ctx)
        policy = await selected if inspect.isawaitable(selected) else selected
        if not isinstance(policy, Policy):
            raise PolicyError(f"The function of a PolicySelector returned {type(policy).__name__}. Return a Policy.")
        if policy.count_handlers() != policy._own_handler_count:
            raise PolicyError(
                "A PolicySelector applies only a policy's rules, but the selected policy has handlers or routers of "
                "its own. Register them on the router that includes the selector, with when= filters."
            )
        policy._dependents.add(self)
        self._add_optional_handlers(policy._rule_set, can_change=True)
        return policy._rule_set

    async def _select_or_deny(self, ctx: Context) -> RuleSet:
        """A failure denies every call, which the server must therefore ask about."""
        try:
            return await self._select_rule_set(ctx)
        except Exception as error:
            reason = str(error) if isinstance(error, PolicyError) else ""
            Log(session=ctx.origin).error(
                "no policy was selected, so every call is denied", error=type(error).__name__, reason=reason
            )
            return self._denying_rule_set

    async def _check_agent(self, agent: JsonObject, ctx: Context) -> None:
        rule_set = await self._select_or_deny(ctx)
        try:
            rule_set.check_agent(agent)
        except PolicyError as error:
            if rule_set is self._denying_rule_set:
                raise PolicyError(f"The PolicySelector failed, so every call must be denied. {error}") from None
            raise
        # The function may select by `ctx.thread`.
        for member in iter_agents(agent):
            if member is not agent and member.get("name"):
                thread = Thread("", agent_name=member["name"], announced=True)
                member_rule_set = await self._select_or_deny(evolve(ctx, thread=thread))
                if member_rule_set is not rule_set:
                    member_rule_set.enforcement_checker.check_agent(member)

    async def _require_confirmations(self, draft: SessionDraft, ctx: Context) -> None:
        (await self._select_or_deny(ctx)).require_confirmations(draft)
