"""Rejects the characters that a word processor or a web page leaves in a pasted rule, which would then never match."""

import re
import unicodedata

from .errors import PolicyError

_BLANK_LETTERS = re.compile(r"[\u034f\u115f\u1160\u2800\u3164\ufe00-\ufe0f\uffa0]")
_TYPOGRAPHIC = re.compile(
    r"[\u2010-\u2015\u2026\u2212\u2217\ufb00-\ufb06\ufe58\ufe63\uff01-\uff5e]"  # dashes, ligatures, full-width forms
    r"|(?<=[A-Za-z])[\u0370-\u052f]|[\u0370-\u052f](?=[A-Za-z])"  # a Greek or Cyrillic letter in a Latin word
)


def reject_invisible_characters(text: str) -> None:
    """Raise `PolicyError` if `text` has an invisible character, or a space other than U+0020."""
    for character in text:
        if character not in "\t\n" and (not character.isprintable() or _BLANK_LETTERS.match(character)):
            raise PolicyError(f"remove {_describe_character(character)}, and use plain spaces.", about=text)


def reject_lookalike_characters(word: str) -> None:
    """Raise `PolicyError` if a name, a path or a command's word has a character that only resembles an ASCII one."""
    if match := _TYPOGRAPHIC.search(word):
        raise PolicyError(f"{word!r} has {_describe_character(match[0])}. Retype it in ASCII, or in a path as ?.")


def _describe_character(character: str) -> str:
    return f"U+{ord(character):04X} ({unicodedata.name(character, 'control character').lower()})"
