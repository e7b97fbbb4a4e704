"""What is known about the shell's variables and working directory at one point of a command line."""

import posixpath
import re
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from .script import NUMBER_ESTIMATE, Directories, Word

HOME_ESTIMATE = "/root"
MAX_ESTIMATE_COUNT = 16
_MAX_DIRECTORY_CHARACTERS = 1024
_ROOT = Directories(("/",), is_exact=True)
# bash computes these variables itself, or changes how it expands words or runs `cd` when they are set.
_SPECIAL_VARIABLE = re.compile(
    r"_|BASH\w*|CDPATH|COLUMNS|COMP_\w+|DIRSTACK|EPOCH\w+|E?UID|FUNCNAME|GLOBIGNORE|GROUPS|HIST\w+|HOME|IFS|LINENO|LINES"
    r"|MAILCHECK|(?:OLD)?PWD|OPT[A-Z]+|PIPESTATUS|POSIXLY_CORRECT|PPID|REPLY|S?RANDOM|SECONDS|SHELLOPTS|SHLVL"
)


class Value(Struct, frozen=True):
    """The value of a variable or a substitution."""

    text: str | None = None
    """The exact value, or None if it is only known at run time."""
    estimates: tuple[str, ...] = ()
    """As in `Word`."""

    @property
    def is_number(self) -> bool:
        return self.estimates == (NUMBER_ESTIMATE,) if self.text is None else self.text.isdecimal()


class State(Struct, frozen=True):
    directories: Directories | None
    """None if the working directory is unknown."""
    variables: Mapping[str, Value]
    """The variables that the command line has definitely set. Any other comes from the environment."""
    is_opaque: bool = False
    """Whether a command such as `declare` may have changed the meaning of assignments, expansions or `cd`."""

    def set_variable(self, name: str, value: Value) -> State:
        if _SPECIAL_VARIABLE.fullmatch(name):
            return OPAQUE_STATE
        return replace(self, variables={**self.variables, name: Value() if self.is_opaque else value})

    def change_directory(self, target: Word) -> State:
        """Return the state after a successful `cd target`."""
        paths = []
        is_exact = target.is_literal and not target.text.startswith("~")
        for text in target.estimates if target.is_unknown else (target.text,):
            path = HOME_ESTIMATE + text[1:] if text.startswith("~") else text
            bases = _ROOT if path.startswith("/") else self.directories
            if self.is_opaque or not bases or path.startswith("-"):
                return State(None, self.variables, self.is_opaque)
            paths += [posixpath.normpath(f"{base}/{path}").replace("//", "/") for base in bases.paths]
            is_exact = is_exact and bases.is_exact
        return State(_build_directories(paths, is_exact) if paths else None, self.variables, self.is_opaque)


OPAQUE_STATE = State(None, {}, is_opaque=True)


def join_states(first: State | None, second: State | None) -> State | None:
    """Return what holds in both states. None is the state of a point that is never reached."""
    if first is second or second is None:
        return first
    if first is None:
        return second
    directories = None
    if first.directories and second.directories:
        paths = [*first.directories.paths, *second.directories.paths]
        directories = _build_directories(paths, first.directories.is_exact and second.directories.is_exact)
    variables = first.variables
    if variables is not second.variables:
        variables = {
            name: _join_values(value, second.variables[name])
            for name, value in variables.items()
            if name in second.variables
        }
    return State(directories, variables, first.is_opaque or second.is_opaque)


def _join_values(first: Value, second: Value) -> Value:
    if first == second:
        return first
    return Value(estimates=(NUMBER_ESTIMATE,) if first.is_number and second.is_number else ())


def _build_directories(paths: list[str], is_exact: bool) -> Directories | None:
    unique_paths = tuple(dict.fromkeys(paths))
    is_within_limits = len(unique_paths) <= MAX_ESTIMATE_COUNT and max(map(len, paths)) <= _MAX_DIRECTORY_CHARACTERS
    return Directories(unique_paths, is_exact) if is_within_limits else None
