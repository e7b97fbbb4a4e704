"""Lexically normalized paths, and the patterns that match them."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from attrs import frozen

from .conditions import WILDCARD
from .errors import PolicyError
from .typography import reject_lookalike_characters

type Segments = tuple[str, ...]

HOME_DIRECTORIES: tuple[Segments, ...] = (("root",), ("home", "*"))
"""The possible values of `~`. The client cannot query the sandbox for it."""

DEFAULT_WORKDIR: Segments = ("workspace",)
MOUNT_DIRECTORIES: tuple[Segments, ...] = (DEFAULT_WORKDIR, ("mnt", "workspace"))
"""The directories in which the platform mounts each repository under its own name."""

# Claude Code reads `/x` from the project's root. Only these first segments refer to the sandbox's root.
_SYSTEM_DIRECTORIES = ("boot", "dev", "etc", "home", "mnt", "opt", "proc", "root", "run", "sys", "usr", "workspace")
_DATA_DIRECTORIES = ("data", "srv", "tmp", "var")  # projects have these too, so a deny rule covers both

_WILDCARD_SPAN = re.compile(r"[*?\[](?:.*[*?\]])?", re.DOTALL)


class CandidatePath(NamedTuple):
    """A path that a call may access."""

    segments: Segments
    is_glob: bool = False
    """Whether the segments may contain shell wildcards."""
    has_unknown_base: bool = False
    """Whether the segments are relative to an unknown directory."""


def resolve_path(text: str, base: Segments = ()) -> Segments:
    """Return the segments of the absolute path of `text`, relative to `base`, with `.` and `..` resolved."""
    segments = [] if text.startswith("/") else list(base)
    for name in text.split("/"):
        if name == "..":
            del segments[-1:]
        elif name not in ("", "."):
            segments.append(name)
    return tuple(segments)


def widen_glob(glob: str) -> str:
    """Return a glob with at most one `*` that matches everything that `glob` matches."""
    return _WILDCARD_SPAN.sub("*", glob, count=1)


@frozen
class PathPattern:
    """The path in a rule such as `Read(/workspace/**)`. A trailing `/**` also matches the directory itself."""

    segments: Segments
    includes_contents: bool = False
    """Whether the pattern also matches the descendants of a matching path."""

    @classmethod
    def parse_pattern(cls, text: str, workdir: Segments, *, is_allow_rule: bool) -> list[PathPattern]:
        """Return one pattern for each directory that `text` may be relative to, or raise `PolicyError`."""
        if invalid_syntax := re.search(r"[{}\\$]|^!|^[A-Za-z]:/|^~[^/]|(?:^|/)\.\.(?:/|$)|[^/]\*\*|\*\*[^/]", text):
            raise PolicyError(
                f"{invalid_syntax[0]!r} is not valid in a path. Use names between `/`, with `*`, `?` and `[...]` "
                "within a name and `**` for any directories, and give each path a rule of its own."
            )
        if re.search(r""",\s|^["'\u2018\u201c]""", text):
            raise PolicyError("write one path, with no quotes around it. Give each path a rule of its own.")
        if not is_allow_rule:  # a real file name can be matched with `?` for such a character
            reject_lookalike_characters(text)
        if text.endswith("/"):
            text += "**"
        includes_contents = not is_allow_rule and not WILDCARD.search(text.rpartition("/")[2])
        if text.startswith("~"):
            if is_allow_rule:
                raise PolicyError("the value of `~` in the sandbox is unknown. Write the directory's full path.")
            return [cls(resolve_path(f".{text[1:]}", home), includes_contents) for home in HOME_DIRECTORIES]
        if text.startswith("/"):
            first_segment = text.split("/")[1]
            is_system_path = first_segment in ("", *_SYSTEM_DIRECTORIES, *workdir[:1])
            if is_system_path or (is_allow_rule and first_segment in _DATA_DIRECTORIES):
                return [cls(resolve_path(text), includes_contents)]
            if is_allow_rule:
                raise PolicyError(f"write .{text} for a path in `workdir`, or /{text} for one from the sandbox's root.")
            bases = [(), *_list_project_roots(workdir)]
        elif is_allow_rule:
            bases = [workdir]
        elif text.startswith("**"):
            bases = [()]
        else:
            bases = _list_project_roots(workdir) if "/" in text else [("**",)]
        return [cls(resolve_path(f"./{text}", base), includes_contents) for base in bases]

    def may_match_within(self, directory: Segments) -> bool:
        """Whether the pattern can match a path below `directory`."""
        for index, name in enumerate(directory):
            if index == len(self.segments):
                return False
            if self.segments[index] == "**":
                return True
            if not _match_segment(name, self.segments[index]):
                return False
        return len(directory) < len(self.segments)

    def matches_path(self, path: CandidatePath) -> bool:
        """Whether `path` matches or, if it is a glob or has an unknown base, whether it may match."""
        segments = self.segments
        match_segment = _may_match_segment if path.is_glob else _match_segment
        # Fast path for a bare file name, which is the most common pattern.
        if len(segments) == 2 and segments[0] == "**" != segments[1]:
            candidates = path.segments if self.includes_contents and not path.is_glob else path.segments[-1:]
            return not path.has_unknown_base and any(match_segment(name, segments[1]) for name in candidates)
        # Simulate an NFA whose states are the indexes of the pattern segments that can match next.
        indexes = self._skip_globstars(range(self._literal_prefix_length) if path.has_unknown_base else [0])
        for name in path.segments:
            if self.includes_contents and len(segments) in indexes and not (path.is_glob or path.has_unknown_base):
                return True
            pending_indexes = [index for index in indexes if index < len(segments)]
            indexes = self._skip_globstars(
                index + (segments[index] != "**")
                for index in pending_indexes
                if segments[index] == "**" or match_segment(name, segments[index])
            )
            if not indexes:
                return False
        return len(segments) in indexes

    @property
    def _literal_prefix_length(self) -> int:
        return next((index for index, name in enumerate(self.segments) if WILDCARD.search(name)), len(self.segments))

    def _skip_globstars(self, indexes: Iterable[int]) -> set[int]:
        """Return `indexes` and those that are reachable from them when `**` matches no segment."""
        reachable_indexes = set()
        for index in indexes:
            reachable_indexes.add(index)
            while self.segments[index : index + 1] == ("**",):
                index += 1
                reachable_indexes.add(index)
        return reachable_indexes


def _list_project_roots(workdir: Segments) -> list[Segments]:
    return [workdir, (*workdir, "*")] if workdir in MOUNT_DIRECTORIES else [workdir]


def _match_segment(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern) if WILDCARD.search(pattern) else name == pattern


def _may_match_segment(glob: str, pattern: str) -> bool:
    """Whether some file name may match both the shell's `glob` and the rule's `pattern`."""
    head, wildcard, tail = widen_glob(glob).partition("*")
    if not wildcard:
        return _match_segment(glob, pattern)
    if pattern.startswith(".") and not head:  # the shell's wildcards skip hidden files
        return False
    start, pattern_wildcard, end = widen_glob(pattern).partition("*")
    if not pattern_wildcard:
        return pattern.startswith(head) and pattern[len(head) :].endswith(tail)
    return (head.startswith(start) or start.startswith(head)) and (tail.endswith(end) or end.endswith(tail))


class PathIndex[T]:
    """Indexes patterns by a literal segment or an extension, so that a lookup compares only a few of them."""

    def __init__(self) -> None:
        self._by_name: dict[str, list[tuple[PathPattern, T]]] = defaultdict(list)
        self._by_extension: dict[str | None, list[tuple[PathPattern, T]]] = defaultdict(list)
        self._by_directory: dict[str, list[tuple[PathPattern, T]]] = defaultdict(list)
        self.entries: list[tuple[PathPattern, T]] = []

    def add_pattern(self, pattern: PathPattern, item: T) -> None:
        self.entries.append((pattern, item))
        for name in set(pattern.segments[:-1]):
            self._by_directory[name].append((pattern, item))
        if literal_segments := [name for name in pattern.segments if not WILDCARD.search(name)]:
            self._by_name[literal_segments[-1]].append((pattern, item))
        else:
            self._by_extension[_get_extension(pattern.segments)].append((pattern, item))

    def list_entries_within(self, directory: Segments, workdir: Segments) -> list[tuple[PathPattern, T]]:
        """Return the entries whose pattern names `directory`, or one of its parents other than those of `workdir`."""
        return [entry for name in directory if name not in workdir for entry in self._by_directory.get(name, ())]

    def find_matches(self, path: CandidatePath) -> Iterator[T]:
        """Yield the item of each pattern that matches `path`."""
        segments = dict.fromkeys(path.segments)
        extension = _get_extension(path.segments)
        extensions: Iterable[str | None] = [None, extension] if extension else [None]
        if path.is_glob:
            for head, wildcard, tail in (widen_glob(name).partition("*") for name in path.segments):
                if wildcard:
                    segments |= {name: None for name in self._by_name if name.endswith(tail) and name.startswith(head)}
            if not extension:  # a wildcard may match any extension
                extensions = self._by_extension
        groups = [*map(self._by_name.get, segments), *map(self._by_extension.get, extensions)]
        return (item for group in groups if group for pattern, item in group if pattern.matches_path(path))


class NameFilter:
    """A quick test that rules out most literal paths before they are resolved and compared with patterns."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._extensions: set[str] = set()
        self._globs: set[str] = set()
        self._glob_regex: re.Pattern[str] | None = None

    def add_pattern(self, pattern: PathPattern) -> None:
        if literal_segments := [name for name in pattern.segments if not WILDCARD.search(name)]:
            self._names.add(literal_segments[-1])
        elif extension := _get_extension(pattern.segments):
            self._extensions.add(extension)
        else:
            self._globs.add(pattern.segments[-1] if pattern.segments else "*")
            self._glob_regex = None

    def __bool__(self) -> bool:
        return bool(self._names or self._extensions or self._globs)

    def may_match(self, names: set[str]) -> bool:
        """Whether a pattern may match a path whose segments are among `names`."""
        self._glob_regex = self._glob_regex or re.compile("|".join(map(fnmatch.translate, self._globs)) or "(?!)")
        return not (
            self._names.isdisjoint(names)
            and self._extensions.isdisjoint([name.rpartition(".")[2] for name in names if "." in name])
            and not any(map(self._glob_regex.match, names))
        )


def _get_extension(segments: Segments) -> str | None:
    _, dot, extension = (segments[-1] if segments else "").rpartition(".")
    return extension if dot and extension.isalnum() else None
