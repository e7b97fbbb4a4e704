"""Finds the commands that may be in the arguments of a program whose syntax is not known."""

import re
from collections.abc import Container, Iterator
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

from ..errors import InputTooLargeError
from .aliases import LAUNCH_MARKERS, NON_LAUNCHERS, SUBCOMMAND_PROGRAMS
from .canonical import get_canonical_program
from .programs import READ_ONLY_PROGRAMS
from .script import Command, Script
from .wrappers import SHELLS, add_commands

_NON_LAUNCHERS = NON_LAUNCHERS | READ_ONLY_PROGRAMS | set(SHELLS)
_INTERPRETERS = ("mysql", "node", "perl", "psql", "python", "ruby", "sqlite3")
_OPTION_PREFIX = re.compile(r"^--?[\w-]+=")
_NAME = re.compile(r"[\w.-]+")


class Specificity(IntEnum):
    """How unlikely a pattern is to match arguments that are not a command."""

    BARE_PROGRAM = 0  # Bash(env)
    ANY_ARGUMENTS = 1  # Bash(curl *)
    NAMED_ARGUMENTS = 2  # Bash(git push *)


class Candidate(NamedTuple):
    """A command that may be run. The weaker the evidence that it is one, the higher `min_specificity` is."""

    command: Command
    min_specificity: Specificity = Specificity.BARE_PROGRAM


def find_launched_commands(script: Script, programs: Container[str]) -> Iterator[Candidate]:
    """Yield the commands in other commands' arguments whose canonical program is one of `programs`."""
    quoted_scripts = Script()  # shared, so that the size limits apply to all of them together
    for command in script.possible_commands:
        if command.inner:
            continue
        launcher = get_canonical_program(command.program)
        if launcher in _NON_LAUNCHERS:
            continue
        min_specificity = Specificity.NAMED_ARGUMENTS if launcher in SUBCOMMAND_PROGRAMS else Specificity.ANY_ARGUMENTS
        for index, word in enumerate(command.words[1:], 1):
            if " " in word.text:
                if launcher not in _INTERPRETERS and _mentions_program(word.text, programs):
                    threshold = max(min_specificity, Specificity.ANY_ARGUMENTS)
                    text = _OPTION_PREFIX.sub("", word.text)
                    yield from (Candidate(inner, threshold) for inner in _parse_commands(text, quoted_scripts))
            elif _may_be_program(word.text) and get_canonical_program(word.text) in programs:
                yield Candidate(Command(command.words[index:]), min_specificity)
            if word.text in LAUNCH_MARKERS and launcher not in _INTERPRETERS:
                min_specificity = Specificity.BARE_PROGRAM


def _may_be_program(text: str) -> bool:
    return "/" not in text or "bin/" in text


def _mentions_program(text: str, programs: Container[str]) -> bool:
    return any(get_canonical_program(name) in programs for name in set(_NAME.findall(text)))


def _parse_commands(text: str, script: Script) -> list[Command]:
    start = len(script.possible_commands)
    with suppress(InputTooLargeError):  # the text is more likely data than a script
        add_commands(text, script)
    return script.possible_commands[start:]
