"""Runs the benchmarks at a minimal size. Each trial verifies its own results, and no timing is asserted."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.features import FEATURES
from benchmarks.harness import run_server
from benchmarks.scenarios import INTERFACES, SCENARIOS
from benchmarks.script import TrialConfig
from benchmarks.sides.router import RouterSide, build_router, run_turn
from benchmarks.trial import Trial
from session_handlers import Policy

pytestmark = pytest.mark.slow


def run_benchmark(arguments):
    command = [sys.executable, "-m", *arguments, "--size", "0.001", "--rounds", "1"]
    return subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True, timeout=90)


def test_comparison_and_scaling_commands_print_their_tables():
    io_bound_names = ["watch", "service", "conversation"]  # these mostly wait, so they run in a separate process
    io_bound_names += ["readers", "inbox-reads", "run", "tool-sqlite"]
    # PostgreSQL may not be installed, and test_linear_cost.py runs each scenario.
    skipped_names = {*io_bound_names, *(f"{name}-{interface}" for name in SCENARIOS for interface in INTERFACES)}
    cpu_bound_names = [name for name in FEATURES if not (name in skipped_names or name.endswith("postgres"))]
    commands = [["benchmarks"], ["benchmarks.scaling", *io_bound_names], ["benchmarks.scaling", *cpu_bound_names]]
    with ThreadPoolExecutor() as executor:
        comparison_table, *scaling_tables = executor.map(run_benchmark, commands)
    assert "| Import, ms | SDK |" in comparison_table
    assert all(f"| {FEATURES[name].title} |" in "".join(scaling_tables) for name in [*io_bound_names, *cpu_bound_names])


def test_long_session_command_prints_each_size():
    command = [sys.executable, "-m", "benchmarks.long_session", "--size", "0.001"]
    table = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True, timeout=60)
    assert all(f"| {event_count} |" in table for event_count in ("100", "1,000", "10,000"))


@pytest.mark.parametrize(
    ("allow_rule", "extra_event_ids", "requirement"),
    [("Bash(ls)", [], "answer each call"), ("Bash(pytest *)", ["sevt_0"], "receive each event")],
)
def test_trial_raises_on_an_incorrect_answer_or_an_extra_event(allow_rule, extra_event_ids, requirement):
    async def process_stream(trial):
        router = build_router(trial, has_approver=False)
        router.include(Policy(allow=[allow_rule]))
        async with RouterSide(attach_options={"store": ":memory:"}).attach_session(trial, router) as session:
            await run_turn(trial, session)
        trial.received_ids += extra_event_ids

    with run_server() as url, pytest.raises(RuntimeError, match=f"A side did not {requirement}"):
        Trial(url, TrialConfig("calls", {"thread_count": 1, "burst_count": 1})).run(process_stream, timeout=20)


def test_memory_command_prints_each_case():
    command = [sys.executable, "-m", "benchmarks.memory", "--size", "0.005"]
    table = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True, timeout=90)
    assert table.count("| 40: ") == 4
