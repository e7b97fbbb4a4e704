"""The compiled patterns of rules from Claude Code's settings, where the native patterns cannot express them."""

import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import takewhile

from attrs import field, frozen

from .commands import CommandPattern
from .hosts import HostPattern
from .paths import CandidatePath, PathPattern
from .rules import Rule
from .shell import Command, Script
from .shell.canonical import list_equivalent_commands
from .shell.programs import READ_ONLY_PROGRAMS
from .tools import ToolName

type Glob = tuple[str, ...]
"""The literal texts between wildcards, each of which matches any text."""
type Target = ToolName | CommandPattern | RestrictedText | HostPattern | tuple[str, PathPattern]

_SPACED_OPERATOR = re.compile(r" ?([|;&<>]) ?")
_LIST_SEPARATOR = re.compile(r"&&|\|\||[;()`]")
_PLAIN_WORD = re.compile(r"[\w:-]+")
_FILE_PROGRAMS = (READ_ONLY_PROGRAMS - {"echo", "printf", "type", "which"}) | {
    *("base64", "bat", "chmod", "chown", "cp", "dd", "gzip", "install", "less", "ln", "mkdir", "more", "mv", "pushd"),
    *("rm", "rmdir", "rsync", "scp", "source", "tar", "tee", "touch", "truncate", "xxd", "zip"),
}


@frozen
class SettingsRule(Rule):
    """A rule from Claude Code's settings. `targets` decide what it matches, and `pattern` only names it."""

    targets: tuple[Target, ...] = field(kw_only=True, repr=False, hash=False)

    def ignores_word(self, text: str, script: Script) -> bool:
        """Whether `text` is no file name, like `build` in `npm run build` under the rule `Read(build/**)`."""
        if not _PLAIN_WORD.fullmatch(text) or any(redirect.target.text == text for redirect in script.redirects):
            return False
        commands = (command for command in script.possible_commands if command.program in _FILE_PROGRAMS)
        return not any(word.text == text for command in commands for word in command.words)


@frozen
class PredicatePattern(CommandPattern):
    """Allows the commands that `accepts`. `words` are their literal first words, or one that no program has."""

    accepts: Callable[[Command], bool]

    def matches_literally(self, command: Command) -> bool:
        return self.accepts(command)


@frozen
class ExcludingPathPattern(PathPattern):
    excludes: Callable[[CandidatePath], bool] = field(kw_only=True)

    def matches_path(self, path: CandidatePath) -> bool:
        return super().matches_path(path) and not self.excludes(path)


@frozen
class WildcardHostPattern(HostPattern):
    """A host in which `*` matches within one label."""

    def matches_host(self, host: str) -> bool:
        expected_labels = self.host.split(".")
        labels = host.split(".")
        extra_count = len(labels) - len(expected_labels)
        has_valid_length = self.includes_host if extra_count == 0 else self.includes_subdomains and extra_count > 0
        return has_valid_length and all(map(fnmatchcase, labels[extra_count:], expected_labels, strict=True))


@frozen
class RestrictedText:
    """The text of the commands that a deny or ask rule matches."""

    globs: tuple[Glob, ...]
    spans_commands: bool
    """Whether it is also matched against each pipeline and the whole command line."""

    def find_match(self, texts: CommandTexts) -> tuple[str, bool] | None:
        """Return the matching part and whether the match is definite."""
        if self.spans_commands and any(match_glob(glob, line) for glob in self.globs for line in texts.lines):
            return texts.text, True
        for spelling, command in texts.spellings:
            if any(match_glob(glob, spelling) for glob in self.globs):
                return str(command), True
        head = self.globs[0][0]
        for known_text, command in texts.known_prefixes if head and not self.spans_commands else ():
            if head.startswith(known_text) or known_text.startswith(head):
                return str(command), False
        return None


class CommandTexts:
    """The texts of one command line that `RestrictedText` is matched against."""

    def __init__(self, text: str, script: Script) -> None:
        self.text = text
        self._commands = script.possible_commands

    @cached_property
    def lines(self) -> list[str]:
        line = normalize_spaces(self.text.replace("\\\n", "").replace("|\n", "|").replace("\n", ";"))
        return list(dict.fromkeys([line, *(part.strip() for part in _LIST_SEPARATOR.split(line))]))

    @cached_property
    def spellings(self) -> list[tuple[str, Command]]:
        return [(text, command) for command in self._commands for text in set(_iter_spellings(command))]

    @cached_property
    def known_prefixes(self) -> list[tuple[str, Command]]:
        """For each command with an unknown word, the text before that word."""
        prefixes = []
        for command in self._commands:
            arguments = [word.text for word in takewhile(lambda word: not word.is_unknown, command.words[1:])]
            if len(arguments) + 1 < len(command.words):
                prefixes.append((" ".join([command.program, *arguments, ""]), command))
        return prefixes


def _iter_spellings(command: Command) -> Iterator[str]:
    yield normalize_spaces(command.source)
    for equivalent in command, *list_equivalent_commands(command):
        yield normalize_spaces(str(equivalent))
        yield normalize_spaces(" ".join([equivalent.program, *(word.text for word in equivalent.words[1:])]))


def normalize_spaces(text: str) -> str:
    """Collapse whitespace, and remove it around shell operators."""
    return _SPACED_OPERATOR.sub(r"\1", re.sub(r"\s+", " ", text))


def match_glob(glob: Glob, text: str) -> bool:
    """Match in one pass: the first occurrence of each literal text leaves the most for the others."""
    if len(glob) == 1:
        return text == glob[0]
    if not text.startswith(glob[0]):
        return False
    position = len(glob[0])
    for literal in glob[1:-1]:
        position = text.find(literal, position)
        if position < 0:
            return False
        position += len(literal)
    return text.endswith(glob[-1], position)
