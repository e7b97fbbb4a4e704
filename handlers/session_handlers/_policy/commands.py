"""Patterns for shell commands. Allow rules match literally. Deny and escalate rules also match equivalents."""

import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import pairwise

from attrs import frozen

from .errors import InputTooLargeError, PolicyError
from .paths import widen_glob
from .shell import Command, Script, Word
from .shell.aliases import NON_LAUNCHERS, SINGLE_DASH_PROGRAMS, SUBCOMMAND_PROGRAMS
from .shell.canonical import canonicalize_command
from .shell.flow import scan_script
from .shell.launchers import Specificity
from .shell.programs import READ_ONLY_PROGRAMS
from .shell.script import ASSIGNMENT
from .shell.wrappers import SHELLS
from .typography import reject_lookalike_characters

# Punctuation from a pasted list or quotation. A pattern that contains it would never match.
_PASTED_PUNCTUATION = re.compile(r"[\u2018-\u201f\xab\xbb]|^\S+,$|^\.\.\.$")
_COMMIT_PREFIX = re.compile(r"commit(?: -a| --all)? (?:-a?m|--message)")
# Programs with a fixed set of subcommands, all in lower case.
_FIXED_COMMAND_CLIS = ("aws", "cargo", "docker", "gh", "git", "helm", "kubectl", "npm", "pip", "terraform", "uv")
_KNOWN_PROGRAMS = {
    *(*NON_LAUNCHERS, *SUBCOMMAND_PROGRAMS, *READ_ONLY_PROGRAMS, *SHELLS),
    *("dd", "env", "kill", "npx", "ssh", "sudo"),
}


@frozen
class CommandPattern:
    """The command in a rule such as `Bash(git diff *)`."""

    words: tuple[str, ...]
    is_open_ended: bool

    @classmethod
    def parse_pattern(cls, text: str) -> CommandPattern:
        is_open_ended = text.endswith((" *", ":*"))
        script = Script()
        try:
            scan_script(text[:-2] if is_open_ended else text, script)
        except InputTooLargeError as error:
            raise PolicyError(f"the pattern is too large: {error}. Shorten it.") from None
        if construct := script.unsupported_construct or script.dynamic_construct:
            raise PolicyError(f"the pattern has {construct}. Write the command out in full.")
        if len(script.commands) != 1 or script.redirects or script.stdin_texts:
            raise PolicyError("a pattern is one command, with no redirect. Give each command a rule of its own.")
        words = script.commands[0].words
        if any(word.is_glob for word in words):
            raise PolicyError("`*` can only be the last word, as in Bash(git diff *). Quote a literal wildcard.")
        if any(_PASTED_PUNCTUATION.search(word.text) for word in words) or re.match(r"[^/=]* ", words[0].text):
            raise PolicyError("write one command, with plain spaces and straight quotes, and no quotes around it all.")
        pattern = cls(tuple(word.text for word in words), is_open_ended)
        pattern._validate_spelling()
        return pattern

    def _validate_spelling(self) -> None:
        program, *arguments = self.words
        if program in ("$", "%"):
            raise PolicyError("remove the shell prompt before the command.")
        for word in self.words:
            if " " not in word:  # quoted prose may have any character
                reject_lookalike_characters(word)
        capitalized_options = [word.partition("=")[0] for word in arguments if re.match(r"--[A-Z][a-z]", word)]
        if program.lower() in _KNOWN_PROGRAMS:
            has_subcommand = program in _FIXED_COMMAND_CLIS and arguments and arguments[0].isalpha()
            for word in (program, *arguments[: bool(has_subcommand)], *capitalized_options):
                if word != word.lower():
                    raise PolicyError(f"commands are case-sensitive. Write {word.lower()!r} instead of {word!r}.")

    def list_equivalents(self) -> list[CommandPattern]:
        """Return this pattern, its canonical form, and that form with `--name value` as `--name=value`."""
        canonical = tuple(word.text for word in canonicalize_command([*map(Word, self.words)]).words)
        joined_words = [canonical[0]]
        for word in canonical[1:]:
            if self.is_open_ended and _is_option_value(joined_words[-1], word):
                joined_words[-1] += f"={word}"
            else:
                joined_words.append(word)
        variants = dict.fromkeys([self.words, canonical, tuple(joined_words)])
        return [CommandPattern(words, self.is_open_ended) for words in variants]

    @property
    def specificity(self) -> Specificity:
        if len(self.words) > 1:
            return Specificity.NAMED_ARGUMENTS
        return Specificity.ANY_ARGUMENTS if self.is_open_ended else Specificity.BARE_PROGRAM

    @property
    def program(self) -> str:
        return self.words[0].rpartition("/")[2]

    @property
    def _ignores_commit_message(self) -> bool:
        return self.words[:2] == ("git", "commit") and all(re.fullmatch(r"-[a-z-]+", word) for word in self.words[2:])

    def matches_literally(self, command: Command) -> bool:
        """Whether the command has exactly these words, or starts with them if the pattern is open-ended."""
        actual_words = command.words[: len(self.words)] if self.is_open_ended else command.words
        return len(actual_words) == len(self.words) and all(
            word.text == text and word.is_literal for word, text in zip(actual_words, self.words, strict=True)
        )

    def matches_loosely(self, command: Command, *, include_possible: bool) -> bool:
        """Whether the arguments have these options, in any order or cluster, and start with these operands.

        With `include_possible`, a wildcard, a variable or an abbreviation matches whatever it may expand to.
        """
        actual_words = command.words[1:]
        expected_words = self.words[1:]
        program = self.program
        if self._ignores_commit_message:
            actual_words = _mask_commit_message(actual_words)
        # If `--` is all that narrows the pattern, the command must have it. Elsewhere it is optional.
        needs_separator = expected_words[-1:] == ("--",) and not _collect_options(program, expected_words)
        if needs_separator and not any(
            word.text == "--" or (include_possible and word.is_unknown) for word in actual_words
        ):
            return False
        if self.is_open_ended:
            return _contains_arguments(program, actual_words, expected_words, include_possible=include_possible)
        texts = tuple(word.text for word in actual_words if word.is_literal or not include_possible)
        operands = _list_operands(texts)
        expected_operands = _list_operands(expected_words)
        if len(texts) == len(actual_words):
            has_same_options = _collect_options(program, texts) == _collect_options(program, expected_words)
            return has_same_options and operands == expected_operands
        # Every expansion of `A=$B` starts with an operand.
        assignment_count = sum(1 for word in actual_words if word.is_unknown and ASSIGNMENT.match(word.text))
        if len(operands) + assignment_count > len(expected_operands):
            return False
        return _contains_arguments(program, actual_words, expected_words, include_possible=True)


def _mask_commit_message(arguments: list[Word]) -> list[Word]:
    """The value in `commit -m "$(...)"` cannot become an option, so it is replaced by a literal."""
    for index, word in enumerate(arguments[:4]):
        preceding_texts = (previous.text for previous in arguments[:index])
        if word.is_single and _COMMIT_PREFIX.fullmatch(" ".join(preceding_texts)):
            return [*arguments[:index], Word("message"), *arguments[index + 1 :]]
    return arguments


def _contains_arguments(
    program: str, actual_words: list[Word], expected_words: tuple[str, ...], *, include_possible: bool
) -> bool:
    """Whether `actual_words` starts with the operands of `expected_words` and contains all of its options."""
    operands = _list_operands(expected_words)
    follows_option = False
    for word in actual_words:
        if not operands or (include_possible and word.is_unknown):
            operands = []
            break
        if word.text == operands[0]:
            del operands[0]
        elif include_possible and word.is_glob and fnmatchcase(operands[0], widen_glob(word.text)):
            return True  # the glob may also expand to the remaining operands
        elif not (follows_option or word.text.startswith(("-", "+"))):  # an option's value may precede the operand
            return False
        follows_option = word.text.startswith("-")
    if include_possible and any(word.is_unknown for word in actual_words):
        return not operands
    if operands:
        return False
    required_options = _collect_options(program, expected_words)
    if not required_options:
        return True
    texts = tuple(word.text for word in actual_words)
    options = _collect_options(program, texts)
    options |= {f"{name}={value}" for name, value in pairwise(texts) if name[:2] == "--"}
    may_abbreviate = include_possible and program not in SINGLE_DASH_PROGRAMS
    return all(
        required in options or (may_abbreviate and any(_is_abbreviation(option, required) for option in options))
        for required in required_options
    )


def _is_abbreviation(option: str, required: str) -> bool:
    name, _, value = option.partition("=")
    required_name, _, required_value = required.partition("=")
    return len(name) > 2 and required_name.startswith(name) and value == required_value


def _is_option_value(option: str, word: str) -> bool:
    return option.startswith("--") and option != "--" and "=" not in option and not word.startswith("-")


def _list_operands(words: tuple[str, ...]) -> list[str]:
    return [word for word in words if word == "-" or not word.startswith("-")]


def _collect_options(program: str, words: tuple[str, ...]) -> set[str]:
    """Return the individual options: `-ab --color=x` gives `-a`, `-b`, `--color` and `--color=x`."""
    if program in SINGLE_DASH_PROGRAMS:
        words = tuple(f"-{word}" if re.match(r"-[^-]", word) else word for word in words)
    options: set[str] = set()
    for word in words:
        if word.startswith("--") and word != "--":
            options |= {word, word.partition("=")[0]}
        elif word.startswith("-") and word != "--":
            options |= {f"-{letter}" for letter in set(word[1:])}
    return options


class CommandIndex[T]:
    """Indexes patterns by program and last operand, so that a lookup compares only a few of them."""

    def __init__(self) -> None:
        self._programs: dict[str, dict[str | None, list[tuple[CommandPattern, T]]]] = {}
        self._any_program: list[tuple[CommandPattern, T]] = []

    def add_pattern(self, pattern: CommandPattern, item: T) -> None:
        if pattern.program == "*":
            self._any_program.append((pattern, item))
            return
        operands = _list_operands(pattern.words[1:])
        key = operands[-1] if operands else None
        self._programs.setdefault(pattern.program, defaultdict(list))[key].append((pattern, item))

    def __bool__(self) -> bool:
        return bool(self._programs)

    def __contains__(self, program: object) -> bool:
        return program in self._programs

    def find_candidates(self, command: Command) -> Iterator[tuple[CommandPattern, T]]:
        if patterns := self._programs.get(command.program):
            is_literal = all(word.is_literal for word in command.words)
            for key in dict.fromkeys([None, *(word.text for word in command.words)]) if is_literal else patterns:
                yield from patterns.get(key, ())
        yield from self._any_program
