"""The `policy check`, `policy explain` and `policy test` commands."""

import json
import tomllib
from pathlib import Path

import anyio
import attrs
import click

from session_handlers import Policy, PolicyError
from session_handlers._policy import Example
from session_handlers.inert import visible

from .loading import load_policy
from .output import print_json
from .process import suppress_logs


async def explain_call(
    file: Path, call: str, input: str, agent: str, in_run: bool, workdir: str | None, as_json: bool
) -> None:
    try:
        fields = json.loads(input)
    except ValueError, RecursionError:
        fields = None
    if not isinstance(fields, dict):
        raise click.ClickException("""--input must be a JSON object, such as '{"target": "staging"}'.""")
    try:
        arguments = Example(call, input=fields).parse_call()
    except PolicyError:
        advice = "Write a built-in tool's as 'Bash(git push)', and any other as its name, with --input."
        raise click.ClickException(f"{call!r} is not a call. {advice}") from None
    explanation = load_policy([file], workdir).explain(*arguments, agent=agent, run=in_run)
    if as_json:
        print_json(attrs.asdict(explanation))
        return
    print(explanation.verdict)
    for label, value in (
        ("Rule:", explanation.rule or "none"),
        ("Part:", explanation.part),
        ("Reason:", explanation.reason),
    ):
        if value:
            print(f"  {label:<8}{visible(value)}")


async def check_policy(files: tuple[Path, ...], workdir: str | None, strict: bool, as_json: bool) -> None:
    suppress_logs(lambda fields: "entry" in fields)  # the notices are printed in full
    policy = load_policy(files, workdir)
    rule_counts = {verdict: len(rules) for verdict, rules in policy.rules.items()}
    if as_json:
        print_json({"rules": rule_counts, "notices": [attrs.asdict(notice) for notice in policy.notices]})
    else:
        for notice in policy.notices:
            print(visible(str(notice)))
        counts = ", ".join(f"{count} {verdict}" for verdict, count in rule_counts.items())
        print(f"Rules, with inherited and implicit ones: {counts}. Notices: {len(policy.notices)}.")
    if strict and policy.notices:
        raise click.ClickException("Some entries do not apply as written. Correct them, or omit --strict.")


async def check_examples(file: Path) -> None:
    policy = Policy.load(file)  # raises for a failing example, with its line number
    settings = tomllib.loads(await anyio.Path(file).read_text(encoding="utf-8-sig"))
    example_count = policy.test(settings.get("examples", {}))
    if not example_count:
        raise click.ClickException(f"{file} has no examples. List calls under allow, escalate or deny in [examples].")
    print(f"{file}: {example_count} of {example_count} examples pass.")
