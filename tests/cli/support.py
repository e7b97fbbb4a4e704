"""Runs the command in process, or as a subprocess with pipes or a pseudo-terminal."""

import contextlib
import json
import os
import pty
import subprocess
import sys
import termios
from pathlib import Path

import anyio

from .in_process import run_in_process

REPOSITORY_ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "session_router"]
POLICY = 'allow = ["Bash(pytest *)"]\nescalate = ["Bash(git push *)"]\ndeny = ["refund"]\n'
UNSAFE_TEXT = "[red]x[/red] \x1b]0;title\x07 \u202e"
ESCAPED_TEXT = "[red]x[/red] ⟨U+001B⟩]0;title⟨U+0007⟩ ⟨U+202E⟩"
COMMAND_TIMEOUT = 60


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def create_bash_script(*commands):
    async def run_commands(agent):
        results = [await agent.call("bash", {"command": command}, permission="ask") for command in commands]
        await agent.say(" ".join("allowed" if result.allowed else f"denied: {result.text}" for result in results))

    return run_commands


async def start_turn(sim, sim_session):
    async with sim.client() as client:
        await client.send_events(
            sim_session.id, [{"type": "user.message", "content": [{"type": "text", "text": "Go"}]}]
        )


class Shell:
    def __init__(self, directory):
        self.directory = directory
        self._needs_subprocess = False
        self.default_store = directory / "default.db"
        self.environment = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
            "PYTHONPATH": os.pathsep.join(
                [str(REPOSITORY_ROOT / "router"), str(REPOSITORY_ROOT / "handlers")]
            ),  # not an installed copy
            "HOME": str(directory),
            "LOGNAME": "ana",
            "PYTHONUTF8": "1",
            "TERM": "xterm-256color",
            "SESSION_ROUTER_STORE": str(self.default_store),
        }

    def hide_module(self, module):
        """Make importing `module` fail. Commands then run in a subprocess, so mark the test `slow`."""
        self._needs_subprocess = True
        hidden_directory = self.directory / "hidden"
        hidden_directory.mkdir(exist_ok=True)
        (hidden_directory / f"{module}.py").write_text("raise ModuleNotFoundError")
        self.environment["PYTHONPATH"] += os.pathsep + str(hidden_directory)

    async def __call__(self, *arguments, status=0, input=b"\n"):
        """Run the command and assert its exit status. Returns the one-line stderr if `status` is 1, or else stdout."""
        with anyio.fail_after(COMMAND_TIMEOUT):
            options = {"input": input, "cwd": self.directory, "env": self.environment}
            if self._needs_subprocess:
                process = await anyio.run_process([*COMMAND, *arguments], check=False, **options)
            else:
                process = await run_in_process(arguments, **options)
        self.stdout = process.stdout.decode()
        self.stderr = process.stderr.decode()
        assert process.returncode == status, self.stdout + self.stderr
        assert "Traceback" not in self.stderr
        assert "\x1b" not in self.stdout + self.stderr
        if status == 1:
            assert self.stderr.count("\n") == 1, self.stderr
            return self.stderr
        return self.stdout

    @contextlib.asynccontextmanager
    async def start(self, *arguments, terminal=None, command=COMMAND):
        """Start a subprocess with stderr merged into stdout. `terminal` is the (rows, columns) of a pseudo-terminal."""
        parent_fd, child_fd = pty.openpty() if terminal else os.pipe()
        if terminal:
            termios.tcsetwinsize(child_fd, terminal)
        streams = {"stdin": child_fd if terminal else subprocess.DEVNULL, "stdout": child_fd, "stderr": child_fd}
        process = await anyio.open_process([*command, *arguments], cwd=self.directory, env=self.environment, **streams)
        os.close(child_fd)
        async with process:
            try:
                with anyio.fail_after(COMMAND_TIMEOUT):
                    yield RunningCommand(process, parent_fd)
            finally:
                os.close(parent_fd)
                if process.returncode is None:
                    process.kill()


class RunningCommand:
    def __init__(self, process, descriptor):
        self.send_signal = process.send_signal
        self._process = process
        self._descriptor = descriptor
        self._output_bytes = b""

    @property
    def output(self):
        return self._output_bytes.decode(errors="replace")

    def write_input(self, text):
        os.write(self._descriptor, text.encode())

    async def wait_for_output(self, text):
        while text not in self.output:
            assert await self._read_chunk(), f"{text!r} is not in {self.output}"

    async def wait_for_exit(self):
        while await self._read_chunk():
            pass
        assert "Traceback" not in self.output
        return await self._process.wait()

    async def _read_chunk(self):
        await anyio.wait_readable(self._descriptor)
        with contextlib.suppress(OSError):  # reading a closed pseudo-terminal raises EIO
            chunk = os.read(self._descriptor, 65536)
            self._output_bytes += chunk
            return chunk
