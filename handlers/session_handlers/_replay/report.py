"""The result of a replay."""

from collections import Counter
from typing import Any

from attrs import define, field, frozen


@frozen(kw_only=True)
class VerdictChange:
    """A call that the router and the baseline decide differently.

    Attributes:
        session_id: The id of the call's session.
        call_id: The id of the call.
        tool: The tool's full name.
        input: The call's input.
        before: The baseline's verdict.
        after: The router's verdict.
        by: The rule or handler that gives the router's verdict.
    """

    session_id: str
    call_id: str
    tool: str
    input: dict[str, Any] = field(repr=False, hash=False)
    before: str
    after: str
    by: str


@frozen(kw_only=True)
class RuleSuggestion:
    """An allow rule that would remove escalations.

    Attributes:
        rule: The rule to add to `allow`.
        count: The number of escalated calls that are allowed if this rule alone is added.
        session_id: A session with such a call, which identifies the policy if a selector chose among several.
    """

    rule: str
    count: int
    session_id: str


@define(kw_only=True)
class ReplayReport:
    """The totals of a replay.

    Attributes:
        session_count: The number of sessions that have a call.
        counts: The number of calls with each verdict: `allow`, `escalate`, `deny`, `left alone` or `undecided`.
        causes: The number of escalated or denied calls for each verdict, deciding rule or handler, and tool.
        baseline_counts: As `counts`, for the baseline. Empty without one.
        change_counts: The number of calls for each pair of the baseline's and the router's differing verdicts.
        changes: The first 1,000 calls of each of those pairs.
        suggestions: Up to 10 rules, those that remove most escalations first.
        recorded_difference_count: The number of calls whose verdict differs from the recorded allow or denial.
        without_input: The number of audit log calls that have no input, by tool and recorded decision. They are
            not replayed, and are in no other total.
        redacted_count: The number of calls that were decided on input with a redacted value.
        errors: The number of calls that were denied because an approver raised, by the exception's description.
        warnings: A message for each skipped file or line, and one for the calls without input.
    """

    session_count: int = 0
    counts: Counter[str] = field(factory=Counter)
    causes: Counter[tuple[str, str, str]] = field(factory=Counter)
    baseline_counts: Counter[str] = field(factory=Counter)
    change_counts: Counter[tuple[str, str]] = field(factory=Counter)
    changes: list[VerdictChange] = field(factory=list, repr=False)
    suggestions: list[RuleSuggestion] = field(factory=list)
    recorded_difference_count: int = 0
    without_input: Counter[tuple[str, str]] = field(factory=Counter)
    redacted_count: int = 0
    errors: Counter[str] = field(factory=Counter)
    warnings: list[str] = field(factory=list)

    @property
    def call_count(self) -> int:
        """The number of calls that were replayed."""
        return self.counts.total()

    @property
    def shares(self) -> dict[str, float]:
        """The fraction of the replayed calls with each verdict. `allow`, `escalate` and `deny` are always keys."""
        verdicts = ("allow", "escalate", "deny", *self.counts)
        return {verdict: self.counts[verdict] / (self.call_count or 1) for verdict in verdicts}
