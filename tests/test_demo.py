"""The output of `session-router demo`."""

import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def home_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def demo_process(home_directory):
    environment = {
        "HOME": str(home_directory),
        "SESSION_ROUTER_STORE": str(home_directory / "default.db"),
        # A client that read any of these would refuse to start.
        "ANTHROPIC_API_KEY": "clé",
        "ANTHROPIC_BASE_URL": "not a URL",
        "ANTHROPIC_CUSTOM_HEADERS": "x-team: é",
    }
    command = [sys.executable, "-m", "session_router", "demo"]
    process = subprocess.run(command, cwd=home_directory, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


@pytest.fixture(scope="module")
def normalized_output(demo_process):
    return " ".join(demo_process.stdout.split())


@pytest.mark.parametrize(
    "expected_phrases",
    [
        ["starts tester", "tester asks to run bash(command='pytest')", "allows tester's", '"Tests: 128 passed."'],
        ["starts cleaner", "rm -rf", "denies cleaner's call", '"Old builds: kept."', "archives cleaner's"],
        ["starts researcher", "open_tickets(release='2.4')", "runs the tool for researcher", '"Blockers: REL-7'],
        ["drops the event stream", "reconnects", "All three have reported", "Outcome Done"],
    ],
    ids=["allowed", "denied and archived", "custom tool", "dropped stream"],
)
def test_timeline_entries_appear_once_and_in_order(normalized_output, expected_phrases):
    assert re.findall("|".join(map(re.escape, expected_phrases)), normalized_output) == expected_phrases


def test_events_missed_during_disconnect_are_recovered(normalized_output):
    assert re.search(r"reads the [1-9]\d* missed events", normalized_output)
    assert re.search(r"Events ([1-9]\d+) on the server, \1 observed, 0 lost, 0 repeated", normalized_output)


def test_summary_reports_threads_calls_and_requests(normalized_output):
    assert "coordinator idle, tester idle, cleaner archived, researcher idle" in normalized_output
    assert "3 made, 3 answers, 0 left open" in normalized_output
    assert normalized_output.endswith(" 0 refused")


def test_piped_output_has_no_escapes_and_fits_80_columns(demo_process):
    assert demo_process.stderr == ""
    assert "\x1b" not in demo_process.stdout
    assert max(map(len, demo_process.stdout.splitlines())) <= 80


def test_demo_writes_no_files(demo_process, home_directory):
    assert list(home_directory.iterdir()) == []
