"""The expansions that need no running shell: braces, tildes, wildcards and `$'...'`.

Each word has a `mask` of the same length, in which every quoted character is replaced by `_`.
"""

import re

from .script import NUMBER_ESTIMATE, Script, Word
from .syntax import Text

_MAX_EXPANDED_CHARACTERS = 1024  # a longer word with braces or wildcards is treated as unknown
_EXPANSION_CHARACTER = re.compile(r"[*?\[{~]")
_WILDCARD = re.compile(r"[*?]|^[^\[]*+\[.*\]", re.DOTALL)
_NAMED_USER_HOME = re.compile(r"~[^/]")
_NUMBER_RANGE = re.compile(r"\{[0-9]++\.\.[0-9]++\}")
_FIRST_BRACE_GROUP = re.compile(r"[^{}]*+\{([^{},]*+,[^{}]*+)\}")
_BRACE_EXPANSION = re.compile(r"[^{]*+\{(?>.*?(?:,|\.\.)).*\}", re.DOTALL)
# Braces expand first, so they can put a `$` before a name, and a range across cases yields a backtick.
_SYNTAX_BUILDING_BRACES = re.compile(r"^[^$]*+\$[^{]*+\{|^[^{]*+\{[^$]*+\$|\{[A-Z]\.\.[a-z]|\{[a-z]\.\.[A-Z]")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{1,4}|[0-7]{1,3}|.)", re.DOTALL)
_SIMPLE_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}


def quote_text(text: str) -> Text:
    return Text(text, "_" * len(text))


def expand_word(text: str, mask: str, script: Script) -> list[Word]:
    """Return the words that `text` expands to."""
    if "{" in mask and _SYNTAX_BUILDING_BRACES.search(mask):
        script.mark_unsupported("braces that could build another expansion")
    if not _EXPANSION_CHARACTER.search(mask):
        return [Word(text)]
    if len(mask) <= _MAX_EXPANDED_CHARACTERS:
        words = [_classify_word(*expansion) for expansion in _expand_braces(text, mask, script)]
        if all(word.text and not word.is_unknown for word in words):
            return words
    script.mark_dynamic("an expansion")
    return [Word(text, is_unknown=True, estimates=(NUMBER_ESTIMATE,) if _NUMBER_RANGE.fullmatch(mask) else ())]


def _expand_braces(text: str, mask: str, script: Script) -> list[tuple[str, str]]:
    expansions = []
    pending = [(text, mask)]
    while pending:
        text, mask = pending.pop()
        group = _FIRST_BRACE_GROUP.match(mask)
        if not group:
            expansions.append((text, mask))
            continue
        start, end = group.span(1)
        choice_end = end
        for choice in reversed(group[1].split(",")):
            script.count_work(character_count=len(text))
            choice_text = text[choice_end - len(choice) : choice_end]
            pending.append(
                (text[: start - 1] + choice_text + text[end + 1 :], mask[: start - 1] + choice + mask[end + 1 :])
            )
            choice_end -= len(choice) + 1
    return expansions


def _classify_word(text: str, mask: str) -> Word:
    is_unknown = _BRACE_EXPANSION.match(mask) or _NAMED_USER_HOME.match(mask)
    return Word(text, is_glob=bool(_WILDCARD.search(mask)), is_unknown=bool(is_unknown))


def decode_ansi_c_string(text: str, script: Script) -> str:
    """Return the value of `$'text'`. Numeric escapes are decoded for deny rules, but marked as unsupported."""

    def decode_escape(match: re.Match[str]) -> str:
        script.count_work()
        escape = match[1]
        if escape in _SIMPLE_ESCAPES:
            return _SIMPLE_ESCAPES[escape]
        script.mark_unsupported("an escape in $'...'")
        if escape[0] in "01234567":
            return chr(int(escape, 8))
        return chr(int(escape[1:], 16)) if len(escape) > 1 else escape

    return _ESCAPE.sub(decode_escape, text)
