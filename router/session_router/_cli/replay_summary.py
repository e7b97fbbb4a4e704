"""Formats the totals of a replay."""

from collections import Counter
from collections.abc import Iterable

import attrs

from session_handlers import ReplayReport
from session_handlers.inert import shortened, visible

from .output import format_call

_MAX_ROWS = 10


def print_summary(report: ReplayReport) -> None:
    shares = ((report.counts[verdict], f"{share:>6.1%}  {verdict}") for verdict, share in report.shares.items())
    _print_section(f"Verdicts ({report.session_count:,} sessions)", shares if report.call_count else ())
    if report.baseline_counts:
        baseline_shares = (
            (count, f"{count / report.call_count:>6.1%}  {verdict}")
            for verdict, count in sorted(report.baseline_counts.items())
        )
        _print_section("Verdicts of the baseline", baseline_shares)
        print(f"Changed against the baseline: {report.change_counts.total():,}\n")
    for (before, after), count in report.change_counts.most_common():
        calls = Counter(
            f"{format_call(change.tool, change.input, 100)}  by {change.by or 'no rule'}"
            for change in report.changes
            if (change.before, change.after) == (before, after)
        )
        _print_section(f"{before} -> {after}: {count:,}, such as", _list_most_common(calls))
    for verdict, title in ("escalate", "Escalated by"), ("deny", "Denied by"):
        causes = Counter(
            {f"{by}: {tool}": count for (kind, by, tool), count in report.causes.items() if kind == verdict}
        )
        _print_section(title, _list_most_common(causes))
    _print_section(
        "Allow rules that would remove most escalations (review each before adding it)",
        ((suggestion.count, f"{suggestion.rule}  as in {suggestion.session_id}") for suggestion in report.suggestions),
    )
    _print_section("Denied because an approver failed", _list_most_common(report.errors))
    _print_section(
        f"Not replayed, because the audit log has no input: {report.without_input.total():,}. Recorded decisions",
        ((count, f"{tool}: {recorded}") for (tool, recorded), count in report.without_input.most_common(50)),
    )
    if report.redacted_count:
        print(f"Decided on redacted input, so the live verdict may differ: {report.redacted_count:,}\n")


def serialize_report(report: ReplayReport) -> dict[str, object]:
    def list_rows(counts: Counter[tuple[str, str]] | Counter[tuple[str, str, str]], *keys: str) -> list[object]:
        return [dict(zip(keys, values, strict=True)) | {"count": count} for values, count in counts.most_common()]

    return attrs.asdict(report, recurse=False) | {
        "call_count": report.call_count,
        "shares": report.shares,
        "causes": list_rows(report.causes, "verdict", "by", "tool"),
        "change_counts": list_rows(report.change_counts, "before", "after"),
        "changes": [attrs.asdict(change, recurse=False) for change in report.changes],
        "suggestions": [attrs.asdict(suggestion) for suggestion in report.suggestions],
        "without_input": list_rows(report.without_input, "tool", "recorded"),
    }


def _list_most_common(counts: Counter[str]) -> list[tuple[int, str]]:
    return [(count, text) for text, count in counts.most_common(_MAX_ROWS)]


def _print_section(title: str, rows: Iterable[tuple[int, str]]) -> None:
    if lines := [visible(f"{count:>9,}  {shortened(text, 300)}") for count, text in rows]:
        print(f"{title}:", *lines, "", sep="\n")
