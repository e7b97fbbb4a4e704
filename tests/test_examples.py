"""Each example runs on the simulator and prints the expected output."""

import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import anyio
import httpx
import pytest

from .cli.support import Shell

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"
EXPECTED_OUTPUT = {
    "smallest.py": ["Order 7 has shipped."],
    "code_review.py": ["Do not merge", "'style': 'archived', 'security': 'archived'"],
    "ci_review.py": ["approve\n"],
    "payment.py": ["Charging 500 cents\nCrashed; attaching again\nAsked twice", "'Receipt for order 7', 'Receipt"],
    "workflow.py": ["cities: describe", "Oslo is", "Lima is", "Pune is", "['completed']"],
    "conversation.py": ["It has shipped.\nYou are welcome.\n", "requests=3"],
    "support_desk_demo.py": [
        "[ticket-42] Warehouse: please inspect A-17.\nThe desk restarts during the inspection.\n[ticket-42] Question:",
        "pending (1 of 2 approvals: ana)",
        "allowed by ana, bo with changed input",
        "Payments: refund 2000 cents for A-17.\n",
        "Reply: Refunded 2000 cents.",
    ],
    "shop_demo.py": ["Refunded order 7", '"by": "slack:SLACK_APPROVER"'],
}


def run_python(tmp_path, *arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=tmp_path, input="", capture_output=True, text=True, timeout=60)


def test_every_example_has_a_test():
    separately_tested = {"human_approval.py", "test_handlers.py", "stage.py", "shop.py", "service.py"}
    separately_tested.add("support_desk.py")  # its demo runs it
    assert {path.name for path in EXAMPLES_DIRECTORY.glob("*.py")} == EXPECTED_OUTPUT.keys() | separately_tested


@pytest.mark.parametrize("name", EXPECTED_OUTPUT)
@pytest.mark.slow
def test_example_prints_expected_output(name, tmp_path):
    process = run_python(tmp_path, EXAMPLES_DIRECTORY / name)
    assert process.returncode == 0, process.stderr
    for text in EXPECTED_OUTPUT[name]:
        assert text in process.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("smallest.py --live", "There is no API key"),
        ("conversation.py --live", "There is no API key"),
        ("service.py 0 --live", "There is no API key"),
        ("support_desk_demo.py --live", "There is no API key"),
        ("shop_demo.py --live", "set SLACK_TOKEN"),
        ("human_approval.py", "run it in a terminal"),
    ],
)
@pytest.mark.slow
def test_missing_prerequisite_is_reported_in_one_line(command, message, tmp_path, monkeypatch):
    monkeypatch.delenv("SLACK_TOKEN", raising=False)
    name, *arguments = command.split()
    process = run_python(tmp_path, EXAMPLES_DIRECTORY / name, *arguments)
    (line,) = process.stderr.splitlines()
    assert message in line
    assert process.returncode == 1


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.slow
async def test_live_service_uses_base_url_from_environment(tmp_path):
    shell = Shell(tmp_path)
    async with shell.start("simulate", "--json") as simulate:
        await simulate.wait_for_output("}\n")
        shell.environment |= json.loads(simulate.output)
        async with shell.start("--live", "0", command=[sys.executable, EXAMPLES_DIRECTORY / "service.py"]) as service:
            await service.wait_for_output("\n")
            url, password = re.fullmatch(r"Open (\S+) as ana, with password (\S+)\n", service.output).groups()
            async with httpx.AsyncClient(base_url=url, auth=("ana", password), timeout=30, trust_env=False) as http:
                session = (await http.post("/sessions", json={"text": "Refund"})).json()["id"]
            async with shell.start("watch", session) as watch:
                await watch.wait_for_output("Refund")


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.slow
async def test_live_review_fails_the_job_on_a_finding(tmp_path):
    (tmp_path / "change.diff").write_text("+eval(input())")
    shell = Shell(tmp_path)
    async with shell.start("simulate", f"{EXAMPLES_DIRECTORY}/ci_review.py:script", "--json") as simulate:
        await simulate.wait_for_output("}\n")
        command = [sys.executable, EXAMPLES_DIRECTORY / "ci_review.py", "change.diff", "--live"]
        environment = shell.environment | json.loads(simulate.output)
        process = await anyio.run_process(command, cwd=tmp_path, env=environment, check=False)
    assert process.stdout == b"request_changes\n- eval() runs the user's input.\n"
    assert process.returncode == 1


@pytest.mark.slow
def test_pytest_example_passes(tmp_path):
    assert (
        "4 passed"
        in run_python(
            tmp_path, "-m", "pytest", "-p", "no:cacheprovider", EXAMPLES_DIRECTORY / "test_handlers.py"
        ).stdout
    )


@pytest.mark.slow
def test_user_approves_in_terminal(tmp_path):
    parent_fd, child_fd = pty.openpty()
    command = [sys.executable, EXAMPLES_DIRECTORY / "human_approval.py"]
    with subprocess.Popen(command, stdin=child_fd, stderr=child_fd, stdout=subprocess.PIPE, text=True) as process:
        try:
            terminal_output = b""
            while b"[y]" not in terminal_output:
                terminal_output += os.read(parent_fd, 4096)
            os.write(parent_fd, b"y\n")
            transcript = process.communicate(timeout=30)[0]
        finally:
            process.kill()
            os.close(parent_fd)
            os.close(child_fd)
    assert b"pip install cowsay" in terminal_output
    assert "denies bash (Read(.env))" in transcript
    assert "Installed." in transcript


def test_shop_example_has_at_most_50_lines():
    assert len((EXAMPLES_DIRECTORY / "shop.py").read_text().splitlines()) <= 50
