"""Combines and compares the requirements of escalations: who may answer, and how many must agree."""

from collections.abc import Collection

from attrs import evolve

from .._handler_api.decisions import Escalate


def add_requirements(escalate: Escalate, other: Escalate) -> Escalate | None:
    """Return `escalate`, restricted so that whoever satisfies it also satisfies `other`. None if nobody can."""
    approvers = escalate.approvers or other.approvers
    required_approvals = max(escalate.required_approvals, other.required_approvals)
    if approvers:
        approvers = tuple(name for name in approvers if other.approvers is None or name in other.approvers)
        if len(approvers) < required_approvals:
            return None
    return evolve(escalate, approvers=approvers, required_approvals=required_approvals)


def merge_escalations(first: Escalate, second: Escalate) -> Escalate | None:
    """Return one escalation with the reasons and requirements of both. None if nobody can satisfy it."""
    reason = first.reason if second.reason in first.reason else f"{first.reason}\n{second.reason}".strip()
    merged = evolve(first, reason=reason, timeout=min(first.timeout, second.timeout), part=first.part or second.part)
    return add_requirements(merged, second)


def is_stricter(escalate: Escalate, than: Escalate) -> bool:
    """Whether some people who satisfy `than` do not satisfy `escalate`."""
    return add_requirements(than, escalate) != than


def is_satisfied(escalate: Escalate, approved_by: Collection[str]) -> bool:
    eligible_names = {name for name in approved_by if escalate.approvers is None or name in escalate.approvers}
    return len(eligible_names) >= escalate.required_approvals
