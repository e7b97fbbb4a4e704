"""Runs the approval prompt on a pseudo-terminal."""

import contextlib
import io
import os
from functools import partial

import anyio

from session_handlers.approvals import prompt

from ..clocks import wait_until


class TerminalDriver:
    """Writes the prompt's input and reads its output."""

    def __init__(self, keyboard):
        self.keyboard = keyboard
        self.screen = io.StringIO()
        self._read_offset = 0

    async def wait_for_output(self, text):
        await wait_until(lambda: text in self.screen.getvalue()[self._read_offset :])
        self._read_offset = len(self.screen.getvalue())

    def type_line(self, line):
        self.keyboard.write(f"{line}\n".encode())

    async def answer_prompt(self, line):
        await self.wait_for_output("later > ")
        self.type_line(line)


@contextlib.asynccontextmanager
async def run_prompt(inbox, *, should_cancel=True):
    """Yield a `TerminalDriver`. On exit, cancel the prompt if `should_cancel`, or else wait for it to return."""
    master_fd, slave_fd = os.openpty()
    with os.fdopen(master_fd, "wb", buffering=0) as keyboard, os.fdopen(slave_fd) as prompt_input:
        terminal = TerminalDriver(keyboard)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(partial(prompt, inbox, by="ana", input=prompt_input, output=terminal.screen))
            yield terminal
            if should_cancel:
                tasks.cancel_scope.cancel()
