"""The commands in the command-line guide run, and the reference lists every option."""

import json
import re
import signal
from pathlib import Path

import click
import pytest

from session_router._cli import main
from session_router._cli.process import OUTCOME_STATUSES

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
GUIDE_TEXT = (DOCS_DIRECTORY / "guides" / "use-the-command-line.md").read_text(encoding="utf-8")
REFERENCE_TEXT = (DOCS_DIRECTORY / "reference" / "command-line.md").read_text(encoding="utf-8")


def read_code_blocks(language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```$", GUIDE_TEXT, re.MULTILINE | re.DOTALL))


@pytest.mark.anyio
@pytest.mark.slow
async def test_guide_commands_run_against_simulate(offline_shell):
    (offline_shell.directory / "policy.toml").write_text(read_code_blocks("toml"))
    (offline_shell.directory / "app.py").write_text(read_code_blocks("python"))
    async with offline_shell.start("simulate", "--pace", "0") as simulate:
        await simulate.wait_for_output("ENVIRONMENT=env_")
        async with offline_shell.start(
            simulate.output + read_code_blocks("sh"), command=["bash", "-ec"], terminal=(40, 120)
        ) as shell:
            await shell.wait_for_output("[l] later")
            shell.write_input("y\n")
            assert await shell.wait_for_exit() == 0, shell.output
        simulate.send_signal(signal.SIGINT)
        assert await simulate.wait_for_exit() == 0
    for text in "2 of 2 examples pass", "Release 2.4 is pushed", "calls: 3, allow: 1, deny: 1, escalate: 1":
        assert text in shell.output
    assert re.search(r"cleaner +archived +\$0.02", shell.output)
    assert json.loads(shell.output.splitlines()[-1])["reason"] == "Only the tests may be run."


def iter_commands(group, prefix=""):
    for name, command in group.commands.items():
        yield from (
            iter_commands(command, f"{name} ") if isinstance(command, click.Group) else [(prefix + name, command)]
        )


def test_reference_lists_every_command_option_and_outcome():
    for name, command in iter_commands(main):
        (options_cell,) = re.findall(rf"^\| `{name}\b.*\|(.*)\|$", REFERENCE_TEXT, re.MULTILINE)
        options = {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}
        assert set(re.findall(r"--[a-z-]+", options_cell)) == options, name
    for outcome, status in OUTCOME_STATUSES.items():
        assert re.search(rf"^\| {status} \|.*`{outcome}`", REFERENCE_TEXT, re.MULTILINE)
