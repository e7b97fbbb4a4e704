"""Splits a command's arguments into options and operands, by its model."""

import re
from collections.abc import Iterator
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from ..errors import NotAllowedError, quote_text
from ..shell import Word
from ..shell.script import NUMBER_ESTIMATE
from .models import Form, OptionRole, ProgramNode, normalize_option

_OPTION_LIKE = re.compile(r"--?\w\S*")
_get_estimates = attrgetter("estimates")
_PASSTHROUGH_KINDS = (
    "project",
    "task",
    "tasks",
    "arguments",
    "script",
)  # what follows `--` is another program's options


class Option(Struct, frozen=True):
    name: str
    role: OptionRole | None
    """None if the model does not list it."""
    value: Word | None
    word: Word


class Arguments(Struct, frozen=True):
    options: list[Option]
    operands: list[Word]


def apply_estimates(words: list[Word]) -> list[Word]:
    """Replace each unknown word that has estimates by one glob for each of them."""
    if not any(map(_get_estimates, words)):
        return words
    return [
        estimated_word
        for word in words
        for estimated_word in (
            [Word(text, is_glob=True, is_single=word.is_single and len(word.estimates) == 1) for text in word.estimates]
            or [word]
        )
    ]


def split_arguments(words: list[Word], form: Form, *, stops_at_operand: bool = False) -> Arguments:
    """With `stops_at_operand`, every word from the first operand on is an operand."""
    options: list[Option] = []
    operands: list[Word] = []
    index = 0
    while index < len(words):
        word = words[index]
        index += 1
        if word.text == "--":
            options.append(Option("--", "flags", None, word))
            if stops_at_operand or form.model.operands not in _PASSTHROUGH_KINDS:
                break
        elif word.text == "-" or not (word.text[:1] == "-" or word.text in form.roles):
            operands.append(word)
            if stops_at_operand:
                break
        else:
            options += _parse_options(word, form)
            option = options[-1]
            takes_value = option.role not in (None, "flags", "unsafe") and option.value is None
            if takes_value and index < len(words) and _is_option_value(words[index], option):
                options[-1] = replace(option, value=words[index])
                index += 1
    return Arguments(options, operands + words[index:])


def split_before_subcommand(words: list[Word], node: ProgramNode) -> tuple[list[Option], list[Word]]:
    """Return the leading options and the other words. A subcommand may look like an option, as in `python -u -m`."""
    end_index = next((index for index, word in enumerate(words) if word.text in node.children), len(words))
    if end_index < len(words) and words[end_index].text.startswith("-"):
        arguments = split_arguments(words[:end_index], node.forms[0], stops_at_operand=True)
        if all(option.value or option.role == "flags" for option in arguments.options):
            return arguments.options, arguments.operands + words[end_index:]
    arguments = split_arguments(words, node.forms[0], stops_at_operand=True)
    return arguments.options, arguments.operands


def _is_option_value(word: Word, option: Option) -> bool:
    """A data option's value is checked as an argument too if it may be several words, or if it looks like an option."""
    return option.role not in ("values", "trailing") or (
        (word.is_literal or word.is_single) and not _OPTION_LIKE.fullmatch(word.text)
    )


def _parse_options(word: Word, form: Form) -> Iterator[Option]:
    text = word.text.replace(NUMBER_ESTIMATE, "1")
    if text.startswith("--") or form.model.single_dash:
        name, separator, value = text.partition("=")
        name = normalize_option(name, form.model)
        role = form.roles.get(name)
        if role is None and not form.model.single_dash and f" {name}" in form.guarded_options:
            role = "unsafe"
        _require_literal_name(name, word)
        yield Option(name, role, replace(word, text=value) if separator else None, word)
    elif text in form.roles:
        yield Option(text, form.roles[text], None, word)
    else:
        for index, letter in enumerate(text[1:64], 2):
            name = f"-{letter}"
            role = form.roles.get(name)
            _require_literal_name(name, word)
            if role not in (None, "flags"):
                value = text[index:].removeprefix("=")
                yield Option(name, role, replace(word, text=value) if text[index:] else None, word)
                return
            yield Option(name, role, None, word)
        if len(text) > 64:
            yield Option(text, "unsafe", None, word)


def _require_literal_name(name: str, word: Word) -> None:
    if (word.is_glob or word.is_unknown) and re.search(r"[$*?\[{]", name):
        raise NotAllowedError(f"The option {quote_text(word.text)} is not written out. Write it in full.")
