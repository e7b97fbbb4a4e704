"""Count the API reads of old, shared and waiting sessions on loopback, and print them beside their targets."""

import contextlib
import itertools
import logging
import math
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import anyio
import click

from tests.postgres import Postgres

from . import read_scenarios as scenarios
from .harness import isolate_environment, print_header, print_row

ROWS = {
    "reconnect": ("Reconnect with 20,000 events, reads", 5),
    "reconnect_excess": ("The same, reads beyond those with 100 events", 0),
    "attach": ("First attach, reads beyond one listing", 6),
    "parked_run": ("`run` on a parked session with 20,000 events, reads", 5),
    "SIGTERM": ("Takeover of that session after a shutdown, reads", 5),
    "SIGKILL": ("The same after a SIGKILL, reads", 5),
    "reader_streams": ("50 readers of one session, streams", 1),
    "reader_reads": ("The same, reads", 5),
    "parked_reader_streams": ("The same readers while the session is parked, streams", 0),
    "incorrect_readers": ("Readers that miss or repeat an event when it wakes", 0),
    "resume": ("A reader resumes 3 events from the end of 20,000, reads", 5),
    "inbox_streams": ("10 sessions that wait only on the inbox, streams", 0),
    "inbox_reads": ("The same, reads other than the sweep's", 0),
    "allow_delay": ("From an allow in another process until it is sent, s", 2),
    "deadline_delay": ("From a deadline until the denial is sent, s", 2),
    "message_round_trips": ("`run` on a parked session until the server has the message, round trips", 3),
    "ask_round_trips": ("Attach until a pending ask is confirmed, round trips", 3),
    "child_ask_round_trips": ("The same for a child's ask, round trips", 4),
    "outcome_delay": ("From the final idle until that `run` returns, at 150 ms a request, s", 0.45),
    "restart_message_delay": ("Restart with 300 live sessions: a new session's message, s", 2),
    "restart_call_delay": ("The same: an old session that is idle on a call, s", 5),
}
"""The title and the maximum allowed value of each row, by the key that a scenario returns."""

_HISTORY_SCENARIOS = [
    scenarios.measure_reconnect,
    scenarios.measure_parked_history,
    partial(scenarios.measure_takeover, signal_name="SIGTERM"),
    partial(scenarios.measure_takeover, signal_name="SIGKILL"),
]
PHASES = [
    [
        *(partial(scenario, event_interval=interval) for scenario in _HISTORY_SCENARIOS for interval in (0.0001, 15)),
        scenarios.measure_readers,
        scenarios.measure_inbox,
    ],
    [scenarios.measure_message_round_trips, scenarios.measure_ask_round_trips, scenarios.measure_outcome_delay],
    [scenarios.measure_restart],
]
"""The scenarios of a phase run concurrently. Those that measure short times are apart from those that load the CPU."""


def measure_store(locations: list[str]) -> dict[str, float]:
    """Run each scenario on its own store from `locations`, and return the worst value of each row."""
    values: dict[str, float] = {}
    unused_locations = iter(locations)

    async def run_scenario(scenario, location):
        for key, value in (await scenario(location)).items():
            values[key] = max(value, values.get(key, value))

    async def run_phases():
        for phase in PHASES:
            async with anyio.create_task_group() as task_group:
                for scenario in phase:
                    task_group.start_soon(run_scenario, scenario, next(unused_locations))

    logging.getLogger("session_router").setLevel(logging.ERROR)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS rejects an unlimited value
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    anyio.run(run_phases)
    return values


def format_value(value: float) -> str:
    if math.isinf(value):
        return f"over {scenarios.TIMEOUT}"
    return f"{value:.2f}" if isinstance(value, float) else str(value)


@click.command(help=__doc__)
def main() -> None:
    method_note = f"Reads are counted for {scenarios.COUNT_SECONDS} s after the action. Each target is a maximum."
    print_header(["session-router"], method_note, ["Case", "SQLite", "PostgreSQL", "Target", "Met"])
    scenario_indexes = range(len(list(itertools.chain(*PHASES))))
    with (
        isolate_environment(),
        tempfile.TemporaryDirectory() as directory,
        Postgres() as postgres,
        ProcessPoolExecutor(2) as executor,
    ):
        sqlite_paths = [str(Path(directory) / f"{index}.db") for index in scenario_indexes]
        postgres_urls = [postgres.create_database() for _ in scenario_indexes]
        store_values = list(executor.map(measure_store, [sqlite_paths, postgres_urls]))
    for key, (title, target) in ROWS.items():
        row_values = [values[key] for values in store_values]
        print_row(title, *map(format_value, row_values), str(target), "Yes" if max(row_values) <= target else "No")


if __name__ == "__main__":
    main()
