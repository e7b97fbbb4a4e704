"""The `replay` command, which reports how recorded calls would be decided."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import click

from session_handlers import replay_policy
from session_handlers.inert import shortened, visible

from .. import Router
from .._handler_api.registry import get_routes
from ..testing import RecordedCall, ReplayDecision
from ..testing._replay.formats import iter_records
from .dry_run import UNDECIDED, CallReport, DryRun
from .loading import import_object, load_router
from .output import format_call, print_json
from .process import EXIT_DECISIONS_DIFFER, EXIT_TIMEOUT, run_command
from .recording import print_warning, read_recording
from .replay_summary import print_summary, serialize_report


def run_replay(
    arguments: tuple[str, ...],
    *,
    policy_file: Path | None,
    against: str | None,
    workdir: str | None,
    provide: tuple[str, ...],
    metadata: tuple[tuple[str, str], ...],
    lists_calls: bool | None,
    run_tools: bool,
    run_observers: bool,
    **options: Any,
) -> None:
    has_router = len(arguments) > 1 and _is_router_name(arguments[0])
    paths = arguments[has_router:]
    if any(path.endswith((".py", ".toml")) or _is_router_name(path) for path in paths):
        raise click.UsageError("Expected one router, as in app:router, or --policy FILE, and then the recordings.")
    baseline_name = against if against and _is_router_name(against) else None
    baseline_file = Path(against) if against is not None and not baseline_name else None
    workdirs = {file: workdir for file in (policy_file, baseline_file) if str(file).lower().endswith(".json")}
    if workdir is not None and not workdirs:
        raise click.UsageError("--workdir applies to Claude Code's .json settings. Set `workdir` in the policy.")
    router = load_router(arguments[0] if has_router else None, policy_file, workdirs.get(policy_file))
    options |= {"provided": [import_object(name) for name in provide], "metadata": dict(metadata)}
    if run_tools or run_observers:
        if len(paths) > 1 or against or lists_calls is False:
            raise click.UsageError("--run-tools and --run-observers take one recording, and no --against or --summary.")
        run_command(
            _replay_with_handlers, router, paths[0], run_tools=run_tools, run_observers=run_observers, **options
        )
    baseline = None
    if against is not None:
        baseline = load_router(baseline_name, baseline_file, workdirs.get(baseline_file))
    run_command(_replay_sources, router, paths, against=baseline, lists_calls=lists_calls, **options)


def _is_router_name(argument: str) -> bool:
    return argument.rpartition(":")[2].isidentifier() and ":" in argument and not os.path.exists(argument)


async def _replay_sources(
    router: Router,
    paths: Sequence[str],
    *,
    against: Router | None,
    provided: Sequence[object],
    metadata: dict[str, str],
    lists_calls: bool | None,
    check: bool,
    timeout: float,
    as_json: bool,
) -> int:
    """If `lists_calls` is None, the calls of a single recording are listed, and other sources are summarized."""
    if lists_calls is None:
        lists_calls = len(paths) == 1 and not against and _is_one_recording(paths[0])
    report = await replay_policy(
        router,
        [sys.stdin.buffer if path == "-" else path for path in paths],
        against=against,
        provide=provided,
        metadata=metadata,
        timeout=timeout,
        on_call=partial(_print_decision, router, as_json) if lists_calls else None,
    )
    for warning in report.warnings:
        print_warning(warning)
    if not as_json:
        print_summary(report)
        _print_totals(report.counts, report.recorded_difference_count)
    elif not lists_calls or against or report.without_input:
        print_json(serialize_report(report))
    if check and report.without_input:
        raise click.ClickException("--check cannot compare calls that have no input. Use AuditLog(inputs=True).")
    changed_count = report.change_counts.total() if against else report.recorded_difference_count
    return _get_exit_status(report.counts, check and changed_count > 0)


async def _replay_with_handlers(
    router: Router,
    path: str,
    *,
    provided: Sequence[object],
    metadata: dict[str, str],
    run_tools: bool,
    run_observers: bool,
    check: bool,
    timeout: float,
    as_json: bool,
) -> int:
    with click.open_file(path, "rb") as file:
        session, recording = read_recording(file)  # type: ignore[arg-type]
    fields = {
        "id": str(session.get("id") or Path(path).stem),
        "title": session.get("title"),
        "metadata": metadata | (session.get("metadata") or {}),
    }
    dry_run = DryRun(router, run_tools=run_tools, run_observers=run_observers)
    reports = await dry_run.replay_events(recording, timeout, session_fields=fields, provided=provided)
    for report in reports:
        _print_report(report, as_json)
    counts = Counter(report.decision for report in reports)
    changed_count = sum(report.has_changed_decision for report in reports)
    if not as_json:
        _print_totals(counts, changed_count)
    return _get_exit_status(counts, check and changed_count > 0)


def _is_one_recording(path: str) -> bool:
    if not os.path.isfile(path):  # a pipe can be read only once
        return not os.path.isdir(path)
    with open(path, "rb") as file:
        return next(iter_records(file, path, lambda message: None))[0] != "audit"


def _get_exit_status(counts: Counter[str], has_failed_check: bool) -> int:
    if counts[UNDECIDED]:
        return EXIT_TIMEOUT
    return EXIT_DECISIONS_DIFFER if has_failed_check else 0


def _print_totals(counts: Counter[str], changed_count: int) -> None:
    totals = "".join(f", {decision}: {count}" for decision, count in sorted(counts.items()))
    print(f"Replayed calls: {counts.total()}{totals}. Unlike the recording (*): {changed_count}.")


def _print_decision(router: Router, as_json: bool, recorded: RecordedCall, decision: ReplayDecision) -> None:
    call = recorded.call
    report = CallReport(
        id=call.id,
        session=recorded.session.id,
        agent=recorded.thread.agent_name or "agent",
        tool=call.full_name,
        input=call.input,
        recorded=recorded.recorded,
        decision=decision.verdict,
        by=decision.by,
        reason=decision.reason,
        result="Not run." if decision.verdict == "allow" and get_routes(router).has_tool(call) else None,
    )
    _print_report(report, as_json)


def _print_report(report: CallReport, as_json: bool) -> None:
    if as_json:
        print_json(attrs.asdict(report, recurse=False) | {"differs": report.has_changed_decision})
        return
    marker = "*" if report.has_changed_decision else " "
    print(visible(f"{marker} {report.decision:<10}  {report.agent}: {format_call(report.tool, report.input)}"))
    details = {"recorded": report.recorded, "by": report.by, "reason": report.reason, "result": report.result}
    for label, value in details.items():
        if value:
            print(visible(f"{'':14}{label + ':':<10}{shortened(value, 200)}"))
