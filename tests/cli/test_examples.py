"""The examples, run as examples/README.md describes."""

import json
import signal
import subprocess
import sys

import pytest

from .support import REPOSITORY_ROOT

EXAMPLES_DIRECTORY = REPOSITORY_ROOT / "examples"


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("name", "expected_text"),
    [("smallest.py", "Order 7 has shipped."), ("payment.py", "Receipt for order 7"), ("workflow.py", "Oslo is")],
)
@pytest.mark.slow
async def test_live_example_runs_against_simulate(offline_shell, name, expected_text):
    async with offline_shell.start("simulate", f"{EXAMPLES_DIRECTORY / name}:script", "--json") as simulate:
        await simulate.wait_for_output("}\n")
        offline_shell.environment |= json.loads(simulate.output)
        async with offline_shell.start("--live", command=[sys.executable, EXAMPLES_DIRECTORY / name]) as example:
            assert await example.wait_for_exit() == 0, example.output
    assert expected_text in example.output


@pytest.mark.anyio
@pytest.mark.slow
async def test_live_approval_ignores_requests_of_other_sessions(offline_shell):
    file = EXAMPLES_DIRECTORY / "human_approval.py"
    async with offline_shell.start("simulate", f"{file}:script", "--json") as simulate:
        await simulate.wait_for_output("}\n")
        offline_shell.environment |= json.loads(simulate.output)
        async with offline_shell.start("--live", command=[sys.executable, file], terminal=(40, 120)) as first:
            await first.wait_for_output("[l] later")
            first.send_signal(signal.SIGKILL)
        async with offline_shell.start("--live", command=[sys.executable, file], terminal=(40, 120)) as second:
            await second.wait_for_output("[l] later")
            second.write_input("y\n")
            assert await second.wait_for_exit() == 0
    assert "Installed." in second.output


@pytest.mark.slow
def test_pytest_example_runs_without_dev_plugins(offline_shell):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-pno:timeout",
        "-pno:cacheprovider",
        EXAMPLES_DIRECTORY / "test_handlers.py",
    ]
    process = subprocess.run(
        command, cwd=offline_shell.directory, env=offline_shell.environment, capture_output=True, timeout=60
    )
    assert process.returncode == 0, process.stdout + process.stderr
