"""Splits a tool's docstring into its description and the descriptions of its parameters."""

import inspect
import itertools
import re
from collections.abc import Collection

_HEADING = re.compile(r"(Keyword |Other )?(Args|Arguments|Parameters|Params):?", re.IGNORECASE)
_OTHER_HEADING = re.compile(r"[A-Z][A-Za-z ]*:")
_UNDERLINE = re.compile(r"-{3,}")
_NAMES = r"(?:[-*] )?`?(?P<names>\w+(?:, *\w+)*)`?"
_GOOGLE_ENTRY = re.compile(_NAMES + r" *(?:\(.*?\))? *:(?P<text>.*)")
_NUMPY_ENTRY = re.compile(_NAMES + r"(?: *:.*)?(?P<text>)")
_SPHINX_ENTRY = re.compile(
    r"[:@](?P<tag>param|parameter|arg|argument|key|keyword|type) (?:[^:]* )?(?P<names>\w+):(?P<text>.*)"
)


def split_docstring(docstring: str, parameter_names: Collection[str]) -> tuple[str, dict[str, str]]:
    """Extract the entries for `parameter_names`, in Google, NumPy or Sphinx style. All other text is kept."""
    lines = docstring.splitlines()
    description_lines: list[str] = []
    descriptions: dict[str, str] = {}
    entry_pattern = _SPHINX_ENTRY
    heading: list[str] = []  # kept only if its section has an entry that is not extracted
    index = 0
    while index < len(lines):
        line = lines[index]
        text = line.strip()
        is_underlined = index + 1 < len(lines) and bool(_UNDERLINE.fullmatch(lines[index + 1].strip()))
        if _HEADING.fullmatch(text):
            entry_pattern = _NUMPY_ENTRY if is_underlined else _GOOGLE_ENTRY
            heading = lines[index : index + 1 + is_underlined]
            index += len(heading)
            continue
        entry = entry_pattern.fullmatch(text) or _SPHINX_ENTRY.fullmatch(text)
        names = re.split(r", *", entry["names"]) if entry else []
        if entry and all(name in parameter_names for name in names):
            body = _take_indented_lines(lines[index + 1 :], _get_indent(line))
            if entry.groupdict().get("tag") != "type":
                descriptions |= dict.fromkeys(names, inspect.cleandoc("\n".join([entry["text"], *body])).strip())
            index += 1 + len(body)
            continue
        if is_underlined or _OTHER_HEADING.fullmatch(text):
            entry_pattern = _SPHINX_ENTRY
            heading = []
        elif entry and heading:
            description_lines += heading
            heading = []
        description_lines.append(line)
        index += 1
    return re.sub(r"\n{3,}", "\n\n", "\n".join(description_lines)).strip(), descriptions


def _take_indented_lines(lines: list[str], indent: int) -> list[str]:
    body = list(itertools.takewhile(lambda line: not line.strip() or _get_indent(line) > indent, lines))
    while body and not body[-1].strip():
        body.pop()
    return body


def _get_indent(line: str) -> int:
    return len(line) - len(line.lstrip())
