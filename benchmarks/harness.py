"""Helpers shared by the benchmark commands: environment isolation, server subprocesses and Markdown output."""

import asyncio
import contextlib
import math
import os
import platform
import re
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import click

WARM_UP_SIZE = 0.02
"""The `--size` of the discarded trial that warms up imports and caches."""

size_option = click.option(
    "--size", default=1.0, type=click.FloatRange(0, min_open=True), show_default=True, help="Scales the work."
)


def scale_count(count: int, size: float) -> int:
    """Return `count * size`, rounded, and at least 1."""
    return max(round(count * size), 1)


@contextlib.contextmanager
def isolate_environment() -> Iterator[None]:
    """Remove credentials and proxies from `os.environ`, and point the default store at a temporary file."""
    for name in list(os.environ):
        if name.startswith("ANTHROPIC_") or name.lower().endswith("_proxy"):
            del os.environ[name]
    with tempfile.TemporaryDirectory() as directory:
        os.environ["SESSION_ROUTER_STORE"] = os.path.join(directory, "store.db")
        yield


def start_subprocess(module: str, *arguments: str) -> subprocess.Popen[str]:
    """Start `python -m module` in the repository root, with pipes for stdin and stdout."""
    command = [sys.executable, "-m", module, *arguments]
    root_directory = Path(__file__).parents[1]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=root_directory)


@contextlib.contextmanager
def run_server(module: str = "benchmarks.server", *arguments: str) -> Iterator[str]:
    """Run a module that calls `serve_until_stdin_closes` in a subprocess, and yield its base URL."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # only the largest rows need thousands of sockets
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, 8192), hard_limit))
    with start_subprocess(module, *arguments) as process:
        assert process.stdout
        yield process.stdout.readline().strip()


async def serve_until_stdin_closes(listener: asyncio.Server, scheme: str = "http") -> None:
    """Print the base URL for `run_server`, and return when the parent process closes stdin or exits."""
    print(f"{scheme}://127.0.0.1:{listener.sockets[0].getsockname()[1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)


def print_header(packages: list[str], method_note: str, column_names: list[str]) -> None:
    """Print the hardware, the versions of `packages`, `method_note` and the table's header rows."""
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    machine = f"{platform.system()}, {os.cpu_count()} cores of {_read_processor_name()}"
    click.echo(f"{machine}, load average {os.getloadavg()[0]:.1f} at the start.")
    click.echo(f"Python {platform.python_version()}, {versions}.\n{method_note}\n")
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def print_row(*cells: str) -> None:
    click.echo(f"| {' | '.join(cells)} |")


def format_number(value: float) -> str:
    """Format `value` with 0 to 2 decimal places, depending on its magnitude. Infinity marks a trial that timed out."""
    if math.isinf(value):
        return "stalls"
    decimal_count = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{decimal_count}f}"


def _read_processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    return match[1] if match else platform.machine()
