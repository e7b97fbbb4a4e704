"""Expands a word that contains variables or substitutions, given their values."""

import re
from collections.abc import Sequence

from .expansion import expand_word
from .script import Script, Word
from .state import HOME_ESTIMATE, MAX_ESTIMATE_COUNT, Value
from .syntax import Part, Text, Variable

_FIELD = re.compile(r"[^ \t\n]+")
_SPLIT_CHARACTER = re.compile(r"[ \t\n\\]")
_NON_WILDCARD = re.compile(r"[^*?\[\]]")
_MAX_ESTIMATE_CHARACTERS = 1024

type EvaluatedParts = Sequence[tuple[Part, Value]]


def expand_parts(parts: EvaluatedParts, script: Script) -> list[Word]:
    """Return the words that an argument expands to, after word splitting and with its wildcards marked."""
    text = ""
    mask = ""
    for part, value in parts:
        if value.text is None:
            return [_build_unknown_word(parts, script, is_split=True)]
        script.count_work(0, 0 if isinstance(part, Text) else len(value.text) // 2)
        if isinstance(part, Text):
            mask += part.mask
        elif part.is_quoted:
            mask += "_" * len(value.text)
        elif not _SPLIT_CHARACTER.search(value.text):
            mask += _NON_WILDCARD.sub("_", value.text)
        elif len(parts) == 1 and "\\" not in value.text:
            fields = _FIELD.findall(value.text)
            script.count_work(len(fields))
            return [word for field in fields for word in expand_word(field, _NON_WILDCARD.sub("_", field), script)]
        else:
            script.mark_dynamic("a variable that is split into words")
            return [Word(_format_parts(parts), is_unknown=True)]
        text += value.text
    if text or any(isinstance(part, Text) or part.is_quoted for part, _ in parts):
        return expand_word(text, mask, script)
    return []


def join_parts(parts: EvaluatedParts, script: Script) -> Word:
    """Return the one word of an assignment or a here-document, in which nothing is split or matched with files."""
    has_tilde = any(isinstance(part, Text) and "~" in part.mask for part, _ in parts)
    if has_tilde or any(value.text is None for _, value in parts):
        return _build_unknown_word(parts, script, is_split=False)
    script.count_work(0, sum(len(value.text or "") // 2 for part, value in parts if not isinstance(part, Text)))
    return Word(_format_parts(parts))


def _format_parts(parts: EvaluatedParts) -> str:
    return "".join([_format_placeholder(part) if value.text is None else value.text for part, value in parts])


def _format_placeholder(part: Part) -> str:
    return f"${part.name}" if isinstance(part, Variable) else "$(...)"


def _build_unknown_word(parts: EvaluatedParts, script: Script, *, is_split: bool) -> Word:
    script.count_work(0, sum(len(value.text or "") // 2 for part, value in parts if not isinstance(part, Text)))
    estimates = [""]
    is_single = True
    for part, value in parts:
        choices = value.estimates if value.text is None else (value.text,)
        if isinstance(part, Text):
            if is_split and re.search(r"[{*?\[]", part.mask):
                is_single = False
                expand_word(part.text, part.mask, script)  # rejects braces that build other syntax
                choices = () if "{" in part.mask else choices
            if "~" in part.mask:
                choices = (part.text.replace("~/", f"{HOME_ESTIMATE}/"),) if "~/" in part.mask else ()
        elif is_split and (not part.is_quoted or part == Variable("@", is_quoted=True)):
            is_single = False
            choices = () if any(map(_SPLIT_CHARACTER.search, choices)) else choices
        estimates = [estimate + choice for estimate in estimates for choice in choices]
        if len(estimates) > MAX_ESTIMATE_COUNT or any(len(text) > _MAX_ESTIMATE_CHARACTERS for text in estimates):
            estimates = []
    return Word(_format_parts(parts), is_unknown=True, is_single=is_single, estimates=tuple(estimates))
