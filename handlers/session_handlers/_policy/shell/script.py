"""The result of parsing a shell command line, and the parser's size limits."""

import re
from typing import NamedTuple, Self

from msgspec import Struct

from ..errors import InputTooLargeError

MAX_CHARACTERS = 128 * 1024
MAX_TOKEN_COUNT = 2000
MAX_DEPTH = 16

NUMBER_ESTIMATE = "[0-9\0]*"
"""The estimate of a value that is certainly a number. No supported command line contains its NUL character."""
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*+\+?=", re.ASCII)


class Word(Struct, frozen=True):
    """One argument, with its quotes removed."""

    text: str
    is_glob: bool = False
    """Whether the shell expands it to file names."""
    is_unknown: bool = False
    """Whether its value is only known at run time. It may expand to any number of words."""
    is_single: bool = False
    """Whether its unknown value is quoted, and so is exactly one word."""
    estimates: tuple[str, ...] = ()
    """Globs that describe an unknown value, such as `src/*.py`. Only the `coding` preset relies on them."""
    is_assignment: bool = False
    """Whether it sets a variable. In another position, `NAME=value` is an argument or the path of a program."""

    @property
    def is_literal(self) -> bool:
        return not (self.is_glob or self.is_unknown)


class Directories(Struct, frozen=True):
    """The absolute paths of the directories in which a command may run."""

    paths: tuple[str, ...]
    is_exact: bool
    """If False, the paths are estimates: they assume where the shell started, or have wildcards."""


class Command(Struct):
    """A program with its arguments. Variable prefixes count as a wrapper around the rest."""

    words: list[Word]
    inner: Command | None = None
    """The command that this one wraps."""
    inner_index: int = 0
    """The index in `words` at which `inner` starts."""
    equivalent_commands: list[Command] = []
    """A sequence of simpler commands with the same effect."""
    directories: Directories | None = None
    source: str = ""
    """The text that it was parsed from."""
    piped_command: Command | None = None
    """The command whose output it reads."""
    is_in_subshell: bool = False
    """Whether it is known to have no effect on the state of the shell, which persists between calls."""
    program: str = ""

    def __post_init__(self) -> None:
        self.program = self.words[0].text.rpartition("/")[2]

    def build_subcommand(self, words: list[Word]) -> Command:
        """Return a command that this one runs, in the same directory."""
        return Command(words, directories=self.directories, source=self.source)

    def __str__(self) -> str:
        return " ".join([word.text for word in self.words])


class Redirect(NamedTuple):
    target: Word
    is_write: bool
    directories: Directories | None
    source: str


class Script(Struct):
    """The commands and redirects of one command line, at any nesting depth."""

    start_directory: str = "/"
    """The directory in which the shell is assumed to start."""
    commands: list[Command] = []
    """The commands that each need an allow rule."""
    possible_commands: list[Command] = []
    """`commands`, and those that they wrap or may launch. Deny and escalate rules are matched against these."""
    redirects: list[Redirect] = []
    stdin_texts: list[str] = []
    """The text of here-documents and here-strings."""
    loop_words: list[Word] = []
    loop_variables: list[str] = []
    environment_variables: list[str] = []
    """The variables that it expands without having set them."""
    dynamic_construct: str = ""
    """A description of the first construct that is parsed but that no command pattern allows, such as a variable."""
    unsupported_construct: str = ""
    """A description of the first construct that cannot be analyzed."""
    _token_count: int = 0
    _character_count: int = 0
    _depth: int = 0

    def mark_unsupported(self, description: str) -> None:
        self.unsupported_construct = self.unsupported_construct or description

    def mark_dynamic(self, description: str) -> None:
        self.dynamic_construct = self.dynamic_construct or description

    def count_work(self, token_count: int = 1, character_count: int = 0) -> None:
        """Add to the totals, and enforce their limits. Text that is parsed again, as by `sh -c`, counts again."""
        self._token_count += token_count
        self._character_count += character_count
        if self._token_count > MAX_TOKEN_COUNT:
            raise InputTooLargeError(f"it has more than {MAX_TOKEN_COUNT:,} words, quotes and operators")
        if self._character_count > MAX_CHARACTERS:
            raise InputTooLargeError(f"it has more than {MAX_CHARACTERS:,} characters")

    def track_depth(self) -> Self:
        """Return a context manager for one level of nesting."""
        return self

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise InputTooLargeError(f"it is nested more than {MAX_DEPTH} deep")

    def __exit__(self, *exception_info: object) -> None:
        self._depth -= 1
