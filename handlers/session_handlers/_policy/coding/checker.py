"""Caches the commands that the models allow, because agents repeat the parts of their command lines."""

from collections.abc import Hashable

from ..shell import Command
from .matcher import ProgramMatcher
from .workspace import Workspace

_MAX_CACHED_COMMAND_COUNT = 1024
_MAX_CACHED_CHARACTERS = 200


class CommandChecker:
    """Checks commands in one workspace."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._allowed_keys: set[Hashable] = set()

    def check_command(self, command: Command) -> None:
        """As `ProgramMatcher.check_command`. The key must hold everything that it reads from `command`."""
        key = (command.directories, command.is_in_subshell, command.inner is None, *command.words)
        if key in self._allowed_keys:
            return
        ProgramMatcher(self.workspace, command.directories).check_command(command)
        if len(self._allowed_keys) >= _MAX_CACHED_COMMAND_COUNT:
            self._allowed_keys.clear()
        if len(str(command)) <= _MAX_CACHED_CHARACTERS and not any(word.estimates for word in command.words):
            self._allowed_keys.add(key)
