"""Times `Policy.explain` against 1,000 rules: `python -m benchmarks.policy`.

With the path of a corpus, whose lines are `{"command": ..., "label": ...}`, it measures the `coding` preset on those
commands instead. They are parsed and never executed.
"""

import json
import platform
import statistics
import sys
import time
import timeit
from collections import Counter
from pathlib import Path

from session_handlers import Policy

LARGE_COMMAND_BYTES = 100_000
TYPICAL_COMMANDS = (
    "git status",
    "git diff --stat HEAD~1 2>&1 | head -20",
    "cd src && grep -rn 'def main' app tests",
    "wc -l src/*.py",
    "cat src/*.py",
    "cat .env",
    "npm publish",
)
LARGE_COMMANDS = {
    "A here-document": "cat > /workspace/a <<'E'\n" + "a line of text\n" * (LARGE_COMMAND_BYTES // 15) + "E",
    "One quoted word": f"echo '{'a' * LARGE_COMMAND_BYTES}'",
    "50,000 words": "echo" + " a" * (LARGE_COMMAND_BYTES // 2),
    "1,900 long paths": "cat" + "".join(f" src/{index:048}" for index in range(1900)),
    "1,900 long globs": "cat" + "".join(f" src/{index:047}*" for index in range(1900)),
    "900 long commands": "".join(f"ls {index:0107};" for index in range(900)),
    "A pipeline": "ls|" * (LARGE_COMMAND_BYTES // 3),
    "Nested substitutions": "$(" * (LARGE_COMMAND_BYTES // 2),
    "Braces": "echo" + f" {'{a,b}' * 20}" * (LARGE_COMMAND_BYTES // 101),
}


def build_policy() -> Policy:
    """Extend the presets to 1,000 rules, with rules for commands (40% for git), paths, extensions and hosts."""
    presets = Policy(extends=["read_only_shell", "secrets", "workspace_reads", "workspace_writes"])
    templates = {
        "allow": ("Bash(git task{} *)", "Bash(tool{} run *)", "WebFetch(domain:host{}.example)"),
        "escalate": ("Bash(git deploy{} *)", "Write(/srv/app{}/**)"),
        "deny": ("Bash(admin{} *)", "Read(**/private{}/**)", "Read(*.ext{})"),
    }
    verdict_templates = [(verdict, template) for verdict in templates for template in templates[verdict]]
    rules: dict[str, list[str]] = {verdict: [] for verdict in templates}
    for index in range(1000 - sum(map(len, presets.rules.values()))):
        verdict, template = verdict_templates[index % len(verdict_templates)]
        rules[verdict].append(template.format(index))
    return Policy(allow=rules["allow"], escalate=rules["escalate"], deny=rules["deny"], extends=[presets])


def measure_command(policy: Policy, label: str, command: str, decision_count: int) -> str:
    """Return a table row with the median of 15 rounds, each the mean of `decision_count` decisions."""
    tool_input = {"command": command}
    round_times = timeit.repeat(
        lambda: policy.explain("bash", tool_input), timer=time.process_time, number=decision_count, repeat=15
    )
    seconds = statistics.median(round_times) / decision_count
    duration = f"{seconds * 1e6:.0f} µs" if decision_count > 1 else f"{seconds * 1e3:.1f} ms"
    return f"| {label} | {policy.explain('bash', tool_input).verdict} | {duration} |"


def measure_corpus(path: Path) -> None:
    """Print the verdicts by label, and the median of each command's median CPU time in 15 passes."""
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    start_time = time.process_time()
    policy = Policy(extends=["coding"], otherwise="escalate", workdir="/workspace/repo")
    policy.explain("bash", {"command": "ls"})
    print(f"Building the policy and loading its models: {(time.process_time() - start_time) * 1e3:.0f} ms")
    counts = Counter((row["label"], policy.explain("bash", {"command": row["command"]}).verdict) for row in rows)
    durations: list[list[float]] = [[] for _ in rows]
    for _ in range(15):
        policy = Policy(extends=["coding"], otherwise="escalate", workdir="/workspace/repo")  # with an empty cache
        for row, command_durations in zip(rows, durations, strict=True):
            start_time = time.process_time()
            policy.explain("bash", {"command": row["command"]})
            command_durations.append(time.process_time() - start_time)
    print(f"Median of `explain`: {statistics.median(map(statistics.median, durations)) * 1e6:.0f} µs")
    print("\n| Label | Allowed | Escalated | Denied |\n|---|---|---|---|")
    for label in sorted({row["label"] for row in rows}):
        print(f"| `{label}` | {counts[label, 'allow']} | {counts[label, 'escalate']} | {counts[label, 'deny']} |")


def main() -> None:
    if len(sys.argv) > 1:
        measure_corpus(Path(sys.argv[1]))
        return
    policy = build_policy()
    print(f"Python {platform.python_version()}\n\n| Command | Verdict | Time |\n|---|---|---|")
    for command in TYPICAL_COMMANDS:
        print(measure_command(policy, "`" + command.replace("|", "\\|") + "`", command, 100))
    for label, command in LARGE_COMMANDS.items():
        print(measure_command(policy, f"100 KB: {label.lower()}", command, 1))


if __name__ == "__main__":
    main()
