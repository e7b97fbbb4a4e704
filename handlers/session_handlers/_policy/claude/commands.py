"""Claude Code's `Bash(...)` patterns, in which `*` matches any text."""

import contextlib
import re
from collections.abc import Callable, Sequence

from ..commands import CommandPattern
from ..errors import InputTooLargeError, PolicyError
from ..paths import CandidatePath, Segments, resolve_path
from ..settings_rules import Glob, PredicatePattern, RestrictedText, Target, match_glob, normalize_spaces
from ..shell import Command, parse_script
from ..shell.syntax import KEYWORDS
from .notices import InapplicableEntryError
from .paths import is_protected

_WILDCARD = re.compile(r"(?<!\\)\*+")
_OPEN_END = re.compile(r"(?::+| )\*\Z")
_QUOTED_TEXT = re.compile(r"""'[^']*+(?:'|\Z)|"[^"]*+(?:"|\Z)""")
_OPERATOR = re.compile(r"[|;&<>\n]")
_PARENT_DIRECTORY = re.compile(r"(?<![^/ =])\.\.(?![^/ ])")
_PLAIN_OPTIONS = re.compile(r"-[A-Za-su-z]+|--|--(?:append|force|parents|recursive|verbose)")  # `-t` takes a directory


def is_exact(text: str) -> bool:
    return not _WILDCARD.search(text)


def parse_allowed_command(text: str) -> CommandPattern | None:
    """Return None for an exact command that has no native pattern, such as a pipeline."""
    prefix = _OPEN_END.sub("", text)
    if prefix != text and prefix.partition(" ")[0] in KEYWORDS:
        raise InapplicableEntryError("A shell keyword needs no rule. Allow the commands that it contains.")
    if is_exact(prefix) and (pattern := _parse_native_pattern(prefix, is_open_ended=prefix != text)):
        return pattern
    if is_exact(text):
        try:
            construct = parse_script(text).unsupported_construct
        except InputTooLargeError:
            construct = "too many parts"
        if construct:
            raise InapplicableEntryError(f"A command that has {construct} is never allowed here.")
        return None
    if _OPERATOR.search(_QUOTED_TEXT.sub("", text)) or re.search(r"\$[\w({]|`", text):
        raise InapplicableEntryError(
            "A wildcard pattern is matched against one command, with no operator or variable. Split it up."
        )
    globs = _list_globs(_remove_quotes(text))
    may_leave_directory = _PARENT_DIRECTORY.search(text)

    def accepts_command(command: Command) -> bool:
        spelling = normalize_spaces(str(command))
        program = command.words[0]
        if " " in program.text or (program.is_assignment and "=" not in globs[0][0]):
            return False
        is_confined = may_leave_directory or not (_PARENT_DIRECTORY.search(spelling) and "/" in text + program.text)
        return bool(is_confined) and any(match_glob(glob, spelling) for glob in globs)

    return PredicatePattern(tuple(globs[0][0].split(" ")[:-1]) or ("*",), True, accepts_command)


def parse_restricted_command(text: str, remarks: list[str]) -> list[Target]:
    """Return the native pattern, which also matches equivalent commands, and the text that it does not cover."""
    if text.endswith("=:*"):
        remarks.append("In Claude Code a space must follow the prefix. Here the rule applies to any value after `=`.")
        text = text.removesuffix(":*") + "*"
    prefix = _OPEN_END.sub("", text)
    is_open_ended = prefix != text
    if re.search(r"^:\*|:\*[ |]", prefix):
        remarks.append("Claude Code reads `:*` as a wildcard only at the end. Here it is one in every position.")
        text = prefix.replace(":*", "*") + (":*" if is_open_ended else "")
    if text.endswith(" :*"):
        remarks.append("A final `:*` is a wildcard, so the rule applies whatever follows.")
    literal_prefix = prefix.rstrip("*")
    targets: list[Target] = []
    if is_exact(literal_prefix) and (
        pattern := _parse_native_pattern(literal_prefix, is_open_ended=literal_prefix != text)
    ):
        targets += pattern.list_equivalents()
    globs = [*_list_globs(text), *_list_globs(_remove_quotes(text))]
    if text.endswith(":*"):  # `npm run deploy:*` also stops `npm run deploy:prod`
        globs.append(_split_glob(text))
    spans_commands = text.startswith("*") or text.split(" ")[0].removesuffix(":*") in KEYWORDS
    if _OPERATOR.search(text):  # `> /dev/sda` follows any command, and `curl * | sh` may have more arguments
        spans_commands = True
        pipeline = f"*{prefix}" if _OPERATOR.match(text) else prefix
        globs += [_split_glob(pipeline), _split_glob(f"{pipeline} *"), _split_glob(f"{pipeline}|*")]
    if targets and literal_prefix == prefix and not spans_commands:  # the native pattern covers all but `prefix:...`
        globs = globs[-1:] if text.endswith(":*") and " " in prefix else []
    return [*targets, RestrictedText(tuple(dict.fromkeys(globs)), spans_commands)] if globs else targets


def confine_pattern(pattern: CommandPattern, directories: Sequence[Segments], *, is_write: bool) -> CommandPattern:
    """Return a pattern that also requires every operand to be a path in `directories`."""

    def is_inside(path: Segments) -> bool:
        if is_write and (path in directories or is_protected(CandidatePath(path))):
            return False
        return any(path[: len(directory)] == directory for directory in directories)

    def has_confined_operands(command: Command) -> bool:
        bases = command.directories.paths if command.directories else ()
        for word in command.words[len(pattern.words) :]:
            text = word.text
            if (
                word.is_unknown
                or text.startswith("~")
                or (word.is_glob and (is_write or ".." in text or "." in text[:1]))
            ):
                return False
            if text.startswith("-") and (
                text == "-" or "/" in text or (is_write and not _PLAIN_OPTIONS.fullmatch(text))
            ):
                return False
            paths = [resolve_path(text, resolve_path(base)) for base in (("/",) if text[:1] == "/" else bases)]
            if not (paths and all(map(is_inside, paths))):
                return False
        return command.program != "cd" or any(word.text[:1] != "-" for word in command.words[1:])

    return narrow_pattern(pattern, has_confined_operands)


def narrow_pattern(pattern: CommandPattern, accepts: Callable[[Command], bool]) -> CommandPattern:
    return PredicatePattern(
        pattern.words, pattern.is_open_ended, lambda command: pattern.matches_literally(command) and accepts(command)
    )


def _parse_native_pattern(text: str, *, is_open_ended: bool) -> CommandPattern | None:
    with contextlib.suppress(PolicyError):
        if "*" not in text and text.strip():
            return CommandPattern.parse_pattern(f"{text.strip()} *" if is_open_ended else text)
    return None


def _list_globs(text: str) -> list[Glob]:
    """A final ` *` or `:*` is optional. In Claude Code, ` *` is so only if it is the only wildcard."""
    prefix = _OPEN_END.sub("", text)
    if prefix == text or (text.endswith(" *") and not is_exact(prefix)):
        return [_split_glob(text)]
    return [_split_glob(f"{prefix} *"), _split_glob(prefix.rstrip())]


def _split_glob(text: str) -> Glob:
    return tuple(literal.replace("\\*", "*") for literal in _WILDCARD.split(normalize_spaces(text)))


def _remove_quotes(text: str) -> str:
    """Commands are compared after quote removal."""
    return _QUOTED_TEXT.sub(lambda quoted: quoted[0][1:].removesuffix(quoted[0][0]), text)
