"""`replay_policy`, which totals the decisions on many recorded calls."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import BinaryIO

from session_router import Router
from session_router.testing import RecordedCall, ReplayDecision, Replayer, read_recorded_calls

from .._quota import Quota, resolve_replayed_call
from .report import ReplayReport, VerdictChange
from .suggestions import RuleSuggester

type Source = str | os.PathLike[str] | BinaryIO

_MAX_LISTED_CHANGES = 1000
_MAX_ERROR_KINDS = 100


async def replay_policy(
    router: Router,
    sources: Source | Iterable[Source],
    *,
    against: Router | None = None,
    provide: Iterable[object] = (),
    metadata: Mapping[str, str] | None = None,
    timeout: float = math.inf,
    on_call: Callable[[RecordedCall, ReplayDecision], object] | None = None,
) -> ReplayReport:
    """Decide the calls in recordings and audit logs, and return the totals.

    Only approvers and their middleware run, with an in-memory store. Files are read with blocking calls.
    With a `Quota`, all calls are read first, and are decided in the order of their recorded times.

    Args:
        router: A policy, a `PolicySelector` or any other router.
        sources: Paths of files or directories, or binary files.
        against: A baseline to compare with, such as the policy in production.
        provide: The objects for `ctx.get`.
        metadata: Default values for keys that a session's recorded metadata lacks.
        timeout: Seconds after which a call is `undecided`. Each approver's own timeout also applies.
        on_call: A function that receives each replayed call and the router's decision.

    Raises:
        ConfigurationError: A file is malformed, or a source has no recording.
        OSError: A file cannot be read.
    """
    report = ReplayReport()
    suggester = RuleSuggester()
    session_ids = set()
    provided = tuple(provide)
    async with (
        Replayer.open(router, provide=provided, timeout=timeout) as replayer,
        Replayer.open(against or router, provide=provided, timeout=timeout) as baseline_replayer,
    ):
        calls: Iterable[RecordedCall] = read_recorded_calls(
            sources, metadata=metadata, on_warning=report.warnings.append
        )
        if _has_quota(replayer) or _has_quota(baseline_replayer):  # its total may span sessions
            calls = sorted(calls, key=lambda recorded: recorded.timestamp or math.inf)
        for recorded in calls:
            session_ids.add(recorded.session.id)
            if not recorded.has_input:
                report.without_input[recorded.call.full_name, recorded.recorded] += 1
                continue
            decision = await _decide_call(replayer, recorded)
            _count_decision(report, recorded, decision)
            if decision.verdict == "escalate":
                await suggester.record_escalation(recorded.call, decision)
            if against:
                _count_change(report, recorded, await _decide_call(baseline_replayer, recorded), decision)
            if on_call:
                on_call(recorded, decision)
    if report.without_input:
        report.warnings.append(
            f"The audit log has no input for {report.without_input.total():,} of its calls, so they are not replayed. "
            "Write it with AuditLog(inputs=True)."
        )
    report.session_count = len(session_ids)
    report.suggestions = await suggester.suggest_rules()
    return report


def _has_quota(replayer: Replayer) -> bool:
    return any(isinstance(getattr(approver, "__self__", None), Quota) for approver in replayer.approvers)


async def _decide_call(replayer: Replayer, recorded: RecordedCall) -> ReplayDecision:
    """For a quota, an escalated call is allowed unless the recording has a denial."""
    decision = await replayer.decide_call(recorded)
    if decision.verdict != "allow" and _has_quota(replayer):
        is_denied = decision.verdict != "escalate" or recorded.recorded == "deny"
        await resolve_replayed_call(recorded.call, decision.ctx, is_denied=is_denied)
    return decision


def _count_decision(report: ReplayReport, recorded: RecordedCall, decision: ReplayDecision) -> None:
    report.counts[decision.verdict] += 1
    if decision.verdict in ("escalate", "deny"):
        report.causes[decision.verdict, decision.by, recorded.call.full_name] += 1
    report.recorded_difference_count += recorded.differs_from(decision.verdict)
    report.redacted_count += "[redacted]" in repr(recorded.call.input)
    _count_error(report, decision, "")


def _count_error(report: ReplayReport, decision: ReplayDecision, prefix: str) -> None:
    if error := decision.error:
        description = f"{prefix}{type(error).__name__}: {error}"
        is_listed = description in report.errors or len(report.errors) < _MAX_ERROR_KINDS
        report.errors[description if is_listed else prefix + type(error).__name__] += 1


def _count_change(report: ReplayReport, recorded: RecordedCall, before: ReplayDecision, after: ReplayDecision) -> None:
    report.baseline_counts[before.verdict] += 1
    _count_error(report, before, "baseline: ")
    if before.verdict == after.verdict:
        return
    report.change_counts[before.verdict, after.verdict] += 1
    if report.change_counts[before.verdict, after.verdict] <= _MAX_LISTED_CHANGES:
        call = recorded.call
        report.changes.append(
            VerdictChange(
                session_id=recorded.session.id,
                call_id=call.id,
                tool=call.full_name,
                input=call.input,
                before=before.verdict,
                after=after.verdict,
                by=after.by,
            )
        )
