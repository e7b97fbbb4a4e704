"""Parses the commands that search or compare the contents of directory trees."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from .script import Command, Word


class Search(Struct):
    """Which files a search reads."""

    roots: list[Word]
    non_files: list[Word] = []
    """The arguments that hold a regular expression or an exclusion."""
    includes: list[str] = []
    """Globs for the names of the files to read."""
    excludes: list[str] = []
    excluded_directories: list[str] = []
    reads_all_files: bool = False
    """Whether it reads every file under `roots` that is not excluded, hidden and ignored files too."""
    patterns: list[str] = []
    """The regular expressions whose matching lines it prints. An inverted one counts as `.`."""
    is_recursive: bool = False
    has_type_filter: bool = False


class _Syntax(NamedTuple):
    value_letters: str
    value_names: tuple[str, ...]
    abbreviable_flags: tuple[str, ...] = ()


class _Option(NamedTuple):
    name: str
    value: str
    word: Word
    """The argument that holds `value`."""


_COMMON_VALUE_OPTIONS = ("after-context", "before-context", "context", "max-count", "regexp", "file")
_GREP_SYNTAX = _Syntax(
    "ABCDdefm",
    (
        *_COMMON_VALUE_OPTIONS,
        "binary-files",
        "devices",
        "directories",
        "exclude",
        "exclude-dir",
        "exclude-from",
        "include",
        "label",
    ),
    ("recursive", "dereference-recursive", "binary"),
)
_RIPGREP_SYNTAX = _Syntax(
    "ABCEMTdefgjmrt",
    (
        *_COMMON_VALUE_OPTIONS,
        *("color", "colors", "context-separator", "encoding", "engine", "glob", "iglob", "ignore-file", "max-columns"),
        *("max-depth", "max-filesize", "pre", "pre-glob", "replace", "sort", "sortr", "threads", "type", "type-add"),
        "type-not",
    ),
)
_GIT_GREP_SYNTAX = _Syntax(
    "ABCefm", (*_COMMON_VALUE_OPTIONS[:4], "max-depth", "threads"), ("no-index", "no-exclude-standard", "untracked")
)
_DIFF_SYNTAX = _Syntax("CDFILSUWXx", ("exclude", "exclude-from", "label"), ("recursive",))
_SEARCH_PROGRAMS = frozenset({"ack", "ag", "diff", "egrep", "fgrep", "git", "grep", "rg", "rgrep"})
_BRACES = re.compile(r"([^{}]*)\{([^{}]*)\}([^{}]*)")
_TYPES_WITH_SECRETS = ("all", "config", "sh", "tf")  # ripgrep's `sh` includes .env
_DATA_TYPES = ("csv", "json", "toml", "txt", "xml", "yaml")
_SILENT_OPTIONS = ("l", "c", "q", "count", "files-with-matches", "quiet")


def parse_search(command: Command) -> Search | None:
    """Return the search that `command` performs, or None if it is another kind of command."""
    if command.program not in _SEARCH_PROGRAMS:
        return None
    arguments = command.words[1:]
    match command.program, arguments[0].text if arguments else "":
        case "grep" | "egrep" | "fgrep" | "rgrep", _:
            return _parse_grep(arguments, is_recursive=command.program == "rgrep")
        case "rg", _:
            return _parse_ripgrep(arguments)
        case "ag" | "ack", _:
            options, search = _parse_pattern_and_roots(arguments, _Syntax("ABCGm", ()))
            is_unrestricted = any(option.name in ("u", "unrestricted", "hidden") for option in options)
            return Search(search.roots, reads_all_files=is_unrestricted or command.program == "ack")
        case "diff", _:
            options, roots = _split_arguments(arguments, _DIFF_SYNTAX)
            prints_whole_files = any(option.name in ("N", "new-file", "unidirectional-new-file") for option in options)
            return Search(
                roots, reads_all_files=True, patterns=["."] * prints_whole_files, is_recursive=prints_whole_files
            )
        case "git", "grep":
            return _parse_git_grep(arguments[1:])
        case "git", "diff" if Word("--no-index") in arguments:
            return Search(_split_arguments(arguments[1:], _DIFF_SYNTAX)[1], reads_all_files=True)
        case "git", "diff" | "log" | "show" if Word("--") in arguments:
            return Search([Word(".")], includes=_list_pathspec_globs(arguments[arguments.index(Word("--")) :]))
    return None


def _parse_grep(arguments: list[Word], *, is_recursive: bool) -> Search:
    options, search = _parse_pattern_and_roots(arguments, _GREP_SYNTAX)
    filters = [option for option in options if option.name in ("include", "exclude", "exclude-from")]
    for name, value, word in options:
        if name in ("r", "R", "recursive", "dereference-recursive"):
            is_recursive = True
        elif name in ("d", "directories"):
            is_recursive = is_recursive or value.startswith("rec")
        elif name == "include":
            search.includes.append(value)
        elif name in ("exclude", "exclude-dir"):
            (search.excludes if name == "exclude" else search.excluded_directories).append(value)
            search.non_files += [word] if word.text.startswith("--") or word.is_literal else []
    # grep reads a file that no filter matches, unless the first filter is --include.
    is_filtered = bool(filters) and filters[0].name == "include" and not any(map(_matches_any_name, search.includes))
    if search.includes:  # a later --include overrides an --exclude
        search.excludes = []
    search.includes = [glob for glob in search.includes if not _matches_any_name(glob)]
    search.reads_all_files = is_recursive and not is_filtered
    search.is_recursive = is_recursive
    return search


def _parse_ripgrep(arguments: list[Word]) -> Search:
    options, search = _parse_pattern_and_roots(arguments, _RIPGREP_SYNTAX)
    if any(option.name == "files" for option in options):  # lists names, and takes no pattern
        return Search([])
    is_unrestricted = False
    is_filtered = False
    has_catch_all = False
    for name, value, word in options:
        if name in ("u", ".", "unrestricted", "hidden") or name.startswith("no-ignore"):
            is_unrestricted = True
        elif name in ("t", "type"):
            search.includes += [".env"] if value in ("all", "sh") else []  # a type selects hidden files too
            is_filtered = is_filtered or value not in _TYPES_WITH_SECRETS
            has_catch_all = has_catch_all or (value in _TYPES_WITH_SECRETS and is_unrestricted)
        elif name in ("g", "glob", "iglob") and value.startswith("!"):
            search.excludes.append(value[1:].removeprefix("**/"))
            search.excluded_directories.append(value[1:].removeprefix("**/").removesuffix("/**").rstrip("/"))
            search.non_files += [word] if word.is_literal else []
        elif name in ("g", "glob", "iglob"):
            # A glob overrides the ignore files, and selects hidden files too.
            globs = list(_expand_braces(value.lower() if name == "iglob" else value))
            search.includes += [glob.rpartition("/")[2] for glob in globs if not _matches_any_name(glob.split("/")[-1])]
            search.excludes = []
            has_catch_all = has_catch_all or any(map(_matches_any_name, globs))
            is_filtered = True
    search.reads_all_files = has_catch_all or (is_unrestricted and not is_filtered)
    types = {option.value for option in options if option.name in ("t", "type")}
    search.has_type_filter = bool(types) and types.isdisjoint((*_TYPES_WITH_SECRETS, *_DATA_TYPES))
    search.is_recursive = True
    return search


def _parse_git_grep(arguments: list[Word]) -> Search:
    options, search = _parse_pattern_and_roots(arguments, _GIT_GREP_SYNTAX)
    search.includes = _list_pathspec_globs(search.roots)
    search.roots = [word for word in search.roots if not _list_pathspec_globs([word])] or (
        [Word(".")] if search.includes else []
    )
    reads_untracked = any(option.name in _GIT_GREP_SYNTAX.abbreviable_flags for option in options)
    search.reads_all_files = reads_untracked and not search.includes
    search.is_recursive = reads_untracked
    return search


def _list_pathspec_globs(words: list[Word]) -> list[str]:
    names = (word.text.rpartition("/")[2] for word in words if word.is_literal and not word.text.startswith(":"))
    return [name for name in names if re.search(r"[*?\[]", name) and not _matches_any_name(name)]


def _matches_any_name(glob: str) -> bool:
    return not glob.strip("*/") or glob == "*.*"


def _expand_braces(glob: str) -> Iterator[str]:
    if match := _BRACES.fullmatch(glob):
        yield from (f"{match[1]}{choice}{match[3]}" for choice in match[2].split(","))
    else:
        yield re.sub(r"\{.*\}", "*", glob)


def _parse_pattern_and_roots(arguments: list[Word], syntax: _Syntax) -> tuple[list[_Option], Search]:
    options, operands = _split_arguments(arguments, syntax)
    patterns = [option.word for option in options if option.name in ("e", "regexp")]
    if not any(option.name in ("e", "f", "regexp", "file") for option in options):
        patterns = operands[:1]
        operands = operands[1:]
    search = Search(operands or [Word(".")], non_files=[word for word in patterns if word.is_literal])
    names = {option.name for option in options}
    if names.isdisjoint(_SILENT_OPTIONS):
        prints_any_line = not names.isdisjoint(("v", "invert-match", "passthru", "f", "file"))
        search.patterns = ["."] if prints_any_line else [word.text for word in patterns]
    return options, search


def _split_arguments(arguments: list[Word], syntax: _Syntax) -> tuple[list[_Option], list[Word]]:
    options: list[_Option] = []
    operands: list[Word] = []
    remaining = iter(arguments)
    for word in remaining:
        text = word.text
        if text == "--":
            operands += remaining
        elif text.startswith("--"):
            name, separator, value = text[2:].partition("=")
            name = _expand_abbreviation(name, syntax)
            if name in syntax.value_names and not separator:
                word = next(remaining, Word(""))
                value = word.text
            options.append(_Option(name, value, word))
        elif text.startswith("-") and text != "-":
            end = next((index for index, letter in enumerate(text) if letter in syntax.value_letters), len(text))
            options += (_Option(letter, "", word) for letter in dict.fromkeys(text[1:end]))
            if end < len(text):
                word = word if text[end + 1 :] else next(remaining, Word(""))
                options.append(_Option(text[end], text[end + 1 :].removeprefix("=") or word.text, word))
        else:
            operands.append(word)
    return options, operands


def _expand_abbreviation(name: str, syntax: _Syntax) -> str:
    known_names = (*syntax.value_names, *syntax.abbreviable_flags)
    if not syntax.abbreviable_flags or name in known_names:
        return name
    return next((known for known in known_names if known.startswith(name)), name)
