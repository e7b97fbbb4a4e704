"""Rewrites a command to its canonical spelling, by the tables in `aliases`."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from ..errors import InputTooLargeError
from . import aliases
from .script import Command, Word

type Subcommand = tuple[str, ...]
"""A program and its subcommands, such as `("docker", "volume", "rm")`."""

_MAX_KUBERNETES_RESOURCES = 64
"""The limit on the resources in one `kubectl` command."""

_RESOURCE = re.compile(r"(?P<types>[A-Za-z][\w.,-]*)(?:/(?P<name>\S+))?")
_API_GROUP = re.compile(r"\.(?:v\d\w*\.)?(?:apps|batch|[\w.]{1,60}\.k8s\.io)$")
_VERSION_SUFFIX = re.compile(r"(?<=^pip)[\d.]+$|(?<=^python)[\d.]+$|(?<=.)@.*")


def _index_aliases() -> Iterator[tuple[Subcommand, Subcommand]]:
    for text, spellings in aliases.SUBCOMMANDS.items():
        canonical = tuple(text.split())
        for spelling in filter(None, spellings.split(", ")):
            is_complete = " " in spelling or spelling in aliases.PROGRAM_ALIASES
            yield tuple(spelling.split()) if is_complete else (*canonical[:-1], spelling), canonical


def _index_options(text: str) -> dict[str, list[str]]:
    options = {entry.split()[0]: entry.split()[1:] for entry in text.split(", ")}
    return options | {forms[0][:-1]: forms for forms in options.values() if forms[0].endswith("=")}


_ALIASES = dict(_index_aliases())
_OPTIONS = {tuple(command.split()): _index_options(text) for command, text in aliases.OPTIONS.items()}
_NAMED_COMMANDS = (
    *(*aliases.SUBCOMMANDS, *aliases.OPTIONS, *aliases.SCOPE_COMMANDS),
    *(*aliases.IMPLIED_ARGUMENTS, *aliases.IMPLIED_COMMANDS),
)
_SUBCOMMANDS = {
    command[:length]
    for command in (*_ALIASES, *(tuple(text.split()) for text in _NAMED_COMMANDS))
    for length in range(1, len(command) + 1)
}
_IMPLIED_PROGRAMS = {
    program: {implied.split()[0] for command in commands for implied in aliases.IMPLIED_COMMANDS[command].values()}
    for program, commands in groupby(sorted(aliases.IMPLIED_COMMANDS), key=lambda command: command.split()[0])
}


class Invocation(NamedTuple):
    """A command in canonical form."""

    subcommand: Subcommand
    arguments: list[Word]

    @property
    def words(self) -> list[Word]:
        return [*map(Word, self.subcommand), *self.arguments]


def normalize_program(name: str) -> str:
    """Return `name` in lower case, without its directory or version: `/usr/bin/pip3` is `pip`."""
    program = name.rpartition("/")[2].lower()
    return _VERSION_SUFFIX.sub("", program) if "@" in program or program.startswith("p") else program


def get_canonical_program(name: str) -> str:
    """Return the first word of the canonical form of a command that starts with `name`."""
    program = normalize_program(name)
    return _ALIASES.get((program,), (program,))[0]


def list_equivalent_programs(name: str) -> tuple[str, ...]:
    """Return the programs of all the commands that a command starting with `name` can imply."""
    program = get_canonical_program(name)
    return name, program, *_IMPLIED_PROGRAMS.get(program, ())


def canonicalize_command(words: Sequence[Word]) -> Invocation:
    """Resolve aliases and short options: `npm -g rm x` becomes `npm uninstall --global x`."""
    subcommand: Subcommand = (normalize_program(words[0].text),)
    if subcommand not in _SUBCOMMANDS:
        return Invocation(subcommand, list(words[1:]))
    subcommand = _ALIASES.get(subcommand, subcommand)
    arguments: list[Word] = []
    remaining = list(reversed(words[1:]))
    has_operand = False
    may_be_value = False  # the previous word is an option that the tables do not list
    while remaining:
        word = remaining.pop()
        if word.text == "--":
            arguments += [word, *reversed(remaining)]
            break
        if word.is_literal and word.text.startswith(("-", "+")):
            options = list(_expand_option(word.text, subcommand, remaining))
            arguments += map(Word, options)
            may_be_value = "=" not in options[-1]
            continue
        extended_subcommand = (*subcommand, word.text)
        if not has_operand and word.is_literal and extended_subcommand in _SUBCOMMANDS:
            subcommand = _ALIASES.get(extended_subcommand, extended_subcommand)
        else:
            arguments.append(word)
            has_operand = has_operand or not may_be_value
        may_be_value = False
    return Invocation(subcommand, arguments)


def _expand_option(text: str, subcommand: Subcommand, remaining: list[Word]) -> Iterator[str]:
    """Yield the canonical options in `text`. A separate value is popped from `remaining` and joined to its option."""
    if text.startswith("--"):
        name, _, value = text.partition("=")
        candidates = [(name, value)]
    elif re.match(r"-[A-Za-z]", text) and subcommand[0] not in aliases.SINGLE_DASH_PROGRAMS:
        candidates = [(f"-{text[index]}", text[index + 1 :].removeprefix("=")) for index in range(1, len(text[:16]))]
    else:
        candidates = [(text, "")]
    for name, value in candidates:
        forms = _find_option(name, subcommand)
        if forms and forms[0].endswith("="):
            if not value and remaining and remaining[-1].is_literal:
                value = remaining.pop().text
            yield f"{forms[0]}{value}".removesuffix("=")
            return
        yield from forms or [text if name.startswith("--") else name]


def _find_option(name: str, subcommand: Subcommand) -> list[str] | None:
    for length in range(len(subcommand), 0, -1):
        if (options := _OPTIONS.get(subcommand[:length])) and name in options:
            return options[name]
    return None


def list_equivalent_commands(command: Command) -> list[Command]:
    """Return `command`, its canonical form, and the commands that it implies, without duplicates."""
    invocation = canonicalize_command(command.words)
    equivalents = [command]
    for variant in (invocation, *_list_scoped_invocations(invocation), *_list_resource_invocations(invocation)):
        for words in (variant.words, *_list_implied_commands(variant)):
            if all(words != equivalent.words for equivalent in equivalents):
                equivalents.append(Command(words))
    return equivalents


def _list_scoped_invocations(invocation: Invocation) -> Iterator[Invocation]:
    """Remove a scope prefix: `yarn workspace a remove x` becomes `yarn remove x`."""
    subcommand, arguments = invocation
    operand_count = aliases.SCOPE_COMMANDS.get(" ".join(subcommand))
    if operand_count is not None:
        scope_indexes = [index for index, word in enumerate(arguments) if word.text[:1] != "-"][:operand_count]
        remaining = (word for index, word in enumerate(arguments) if index not in scope_indexes)
        yield canonicalize_command([Word(subcommand[0]), *remaining])


def _list_resource_invocations(invocation: Invocation) -> Iterator[Invocation]:
    """Split `kubectl delete pods,svc` or `kubectl delete pod/a svc/b` into one command for each resource."""
    subcommand, arguments = invocation
    if subcommand[0] != "kubectl":
        return
    preceding = [*map(Word, subcommand)]
    resource_count = 0
    for index, word in enumerate(arguments):
        if word.text == "--":
            return
        match = _RESOURCE.fullmatch(word.text)
        if word.is_unknown or not match:
            preceding.append(word)
            continue
        names = [Word(match["name"], is_glob=word.is_glob)] if match["name"] else []
        for resource_type in _list_resource_types(match["types"]):
            if resource_type != word.text:
                resource_count += 1
                if resource_count > _MAX_KUBERNETES_RESOURCES:
                    raise InputTooLargeError(f"it names more than {_MAX_KUBERNETES_RESOURCES} Kubernetes resources")
                yield canonicalize_command([*preceding, Word(resource_type), *names, *arguments[index + 1 :]])
        if not names:
            preceding.append(word)


def _list_resource_types(text: str) -> Iterator[str]:
    for name in text.lower().split(","):
        yield from aliases.KUBERNETES_ALL_RESOURCES if name == "all" else [_API_GROUP.sub("", name)]


def _list_implied_commands(invocation: Invocation) -> Iterator[list[Word]]:
    subcommand, arguments = invocation
    for option, implied in aliases.IMPLIED_COMMANDS.get(" ".join(subcommand), {}).items():
        other_arguments = [word for word in arguments if word.text.removesuffix("=true") != option]
        if (len(other_arguments) < len(arguments)) if option else arguments:
            yield canonicalize_command([*map(Word, implied.split()), *other_arguments]).words
    for length in range(1, len(subcommand) + 1):
        if replacements := aliases.IMPLIED_ARGUMENTS.get(" ".join(subcommand[:length])):
            replaced = [new_word for word in arguments for new_word in _replace_argument(word, replacements)]
            if replaced != arguments:
                yield canonicalize_command([*map(Word, subcommand), *replaced]).words


def _replace_argument(word: Word, replacements: dict[str, str]) -> list[Word]:
    for pattern, template in replacements.items():
        if not word.is_unknown and (match := re.fullmatch(pattern, word.text)):
            return [Word(text, is_glob=word.is_glob and text[0] != "-") for text in match.expand(template).split()]
    return [word]
