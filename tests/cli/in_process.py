"""Runs the command in a thread of the test process, which saves starting an interpreter."""

import contextlib
import importlib
import io
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import anyio

from session_router._cli import main


async def run_in_process(arguments, *, input, cwd, env):
    """Like `anyio.run_process`. The global state that a command changes is restored, so run one at a time."""
    arguments = [os.fspath(argument) for argument in arguments]
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        with _redirect_streams(input, stdout, stderr), _isolate_globals(cwd, env):
            status = await anyio.to_thread.run_sync(_call_main, arguments, abandon_on_cancel=True)
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


def _call_main(arguments):
    try:
        main(arguments, prog_name="session-router")
    except SystemExit as exit:
        return exit.code or 0


@contextlib.contextmanager
def _redirect_streams(input, stdout_file, stderr_file):
    stdin_buffer = io.BytesIO(input)
    stdin_buffer.name = "<stdin>"
    with (
        io.TextIOWrapper(stdin_buffer, "utf-8") as stdin,
        open(stdout_file.fileno(), "w", encoding="utf-8", closefd=False) as stdout,
        open(stderr_file.fileno(), "w", encoding="utf-8", closefd=False) as stderr,
        mock.patch.multiple(sys, stdin=stdin, stdout=stdout, stderr=stderr),
    ):
        try:
            yield
        finally:
            sys.stdout.close()  # the command may have replaced it


@contextlib.contextmanager
def _isolate_globals(cwd, env):
    importlib.invalidate_caches()
    with (
        contextlib.chdir(cwd),
        mock.patch.dict(os.environ, env, clear=True),
        mock.patch.multiple(sys, path=list(sys.path), dont_write_bytecode=True),
        mock.patch("signal.signal"),  # only the main thread may set a handler
        mock.patch.object(logging.getLogger("session_router"), "filters", []),
        mock.patch.object(logging.root, "handlers", []),  # without pytest's handlers, warnings go to stderr
    ):
        try:
            yield
        finally:
            for path in Path(cwd).glob("*.py"):
                sys.modules.pop(path.stem, None)
