"""Finds the files that a call may read or write."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from .conditions import WILDCARD
from .errors import InputTooLargeError
from .paths import HOME_DIRECTORIES, CandidatePath, NameFilter, Segments, resolve_path
from .policy_input import ACCESS_BY_TOOL, MAX_PATH_CHARACTERS, AccessMode, PolicyInput
from .shell import Script, Word
from .shell.programs import get_metadata_program, is_read_only, iter_cd_targets, list_file_arguments

_MAX_SEGMENT_COUNT = 5000
"""The limit on the total number of segments in the candidate paths of one script."""
_MAX_WORKING_DIRECTORIES = 256
_GLOB_COST_FACTOR = 20  # a glob is compared with many more rules than a literal path is

_JAVASCRIPT_NAMES = ("process.env", "import.meta.env", "Bun.env", "Deno.env")  # not files that `*.env` should match
_PATH_DELIMITER = re.compile(r"[=:@,]")
_OPTION_CLUSTER = re.compile(r"/(-[^/-][^/]++)")
_PARENT_DIRECTORY_GLOB = re.compile(r"(?:^|/)\.\.?[*?\[][^/]*+/")  # before bash 5.2, `.*` matches `..`


class FileAccess(NamedTuple):
    """A possible access to a file that the call names as `text`. If `path` is None, it may be any file."""

    modes: tuple[AccessMode, ...]
    path: CandidatePath | None
    text: str
    program: str = ""
    """The program that receives `text`, if it is known to print at most the file's name and metadata."""
    is_estimate: bool = False
    """Whether `path` is one of the estimates of an unknown word or, if it is None, whether the word has estimates."""


def list_file_accesses(
    tool: str, policy_input: PolicyInput, workdir: Segments, name_filter: NameFilter
) -> list[FileAccess]:
    """Return each file access that may pass `name_filter`. Raises `InputTooLargeError` if there are too many."""
    accesses = [
        FileAccess(ACCESS_BY_TOOL[tool], candidate, text)
        for text in policy_input.files
        for candidate in _iter_candidate_paths(text, [CandidatePath(workdir)], is_glob=False)
    ]
    if policy_input.script and _may_pass_filter(_list_words(policy_input.script, workdir), name_filter):
        segment_count = 0
        for access in _iter_script_accesses(policy_input.script, workdir, name_filter):
            path = access.path or CandidatePath(())
            cost_factor = _GLOB_COST_FACTOR if path.is_glob else 1
            segment_count += max(len(path.segments), access.text.count("../"), 1) * cost_factor
            if segment_count > _MAX_SEGMENT_COUNT:
                raise InputTooLargeError("it names too many files")
            accesses.append(access)
    return accesses


def _list_words(script: Script, workdir: Segments) -> list[Word]:
    """Return the words from which any path that `script` accesses is built."""
    words = [*script.loop_words, Word("/".join(workdir))]
    for command in script.possible_commands:
        words += command.words
        if command.program in ("cd", "pushd") and all(word.text.startswith("-") for word in command.words[1:]):
            words.append(Word("~"))
    return words + [redirect.target for redirect in script.redirects]


def _iter_script_accesses(script: Script, workdir: Segments, name_filter: NameFilter) -> Iterator[FileAccess]:
    directories = _list_working_directories(script, workdir)
    directory_names = {name for directory in directories for name in directory.segments}
    has_matching_directory = any(path.is_glob for path in directories) or name_filter.may_match(directory_names)

    def may_match(words: list[Word]) -> bool:
        return has_matching_directory or _may_pass_filter(words, name_filter)

    for word, modes, program in dict.fromkeys(_iter_file_words(script, may_match)):
        opens_file = not program
        if opens_file and word.is_unknown:
            yield FileAccess(modes, None, word.text, is_estimate=bool(word.estimates))
        for variant in word, *(Word(text, is_glob=True) for text in word.estimates if opens_file):
            if opens_file and variant.is_glob and _PARENT_DIRECTORY_GLOB.search(variant.text):
                yield FileAccess(modes, None, word.text)
            for path in _iter_word_paths(variant, directories, opens_file=opens_file):
                yield FileAccess(modes, path, word.text, program, is_estimate=variant is not word)


def _iter_word_paths(word: Word, directories: list[CandidatePath], *, opens_file: bool) -> Iterator[CandidatePath]:
    for text in _iter_embedded_paths(word.text):
        if word.is_glob:  # the unexpanded text may already be a definite match
            yield from _iter_candidate_paths(text, directories[:1], is_glob=False)
        for path in _iter_candidate_paths(text, directories, is_glob=word.is_glob and opens_file):
            if opens_file or not (path.has_unknown_base or (path.is_glob and text in ("~", "~/"))):
                yield path


def _list_working_directories(script: Script, workdir: Segments) -> list[CandidatePath]:
    # The shell persists between calls, so an earlier call may have changed to an unknown directory.
    directories = [CandidatePath(workdir), CandidatePath((), has_unknown_base=True)]
    for target, start_paths in iter_cd_targets(script):
        bases = directories
        if start_paths:
            bases = [CandidatePath(resolve_path(path), bool(WILDCARD.search(path))) for path in start_paths]
            # The same directories, if the shell did not start in `workdir`.
            bases += [
                base._replace(segments=base.segments[len(workdir) :], has_unknown_base=True)
                for base in bases
                if base.segments[: len(workdir)] == workdir
            ]
        targets = _iter_candidate_paths(target.text[:MAX_PATH_CHARACTERS], bases, is_glob=target.is_glob)
        directories = list(dict.fromkeys([*directories, *targets]))
        if len(directories) > _MAX_WORKING_DIRECTORIES:
            raise InputTooLargeError("it changes directory too often")
    return directories


def _may_pass_filter(words: list[Word], name_filter: NameFilter) -> bool:
    texts = [word.text for word in words if not (word.is_glob or word.is_unknown)]
    text = "/".join(texts)
    if len(texts) < len(words) or "~" in text or len(text) > MAX_PATH_CHARACTERS:
        return True
    names = text.split("/")
    # These are the names in the paths that `_iter_embedded_paths` yields.
    if _PATH_DELIMITER.search(text):
        names += _PATH_DELIMITER.sub("/", text).split("/")
    for name in _OPTION_CLUSTER.findall("/" + "/".join(names)):
        names += [name[index:] for index in range(2, min(len(name), 10))]
    return name_filter.may_match(set(names))


def _iter_file_words(
    script: Script, may_match: Callable[[list[Word]], bool]
) -> Iterator[tuple[Word, tuple[AccessMode, ...], str]]:
    """Yield each word that may name a file, its access modes, and the program if it does not open the file."""
    for command in script.possible_commands:
        # `possible_commands` also contains a command's equivalents.
        if command.equivalent_commands or not may_match(command.words):
            continue
        modes: tuple[AccessMode, ...] = ("read",) if is_read_only(command) else ("read", "write")
        program = get_metadata_program(command)
        for word in list_file_arguments(command):
            if word.text not in _JAVASCRIPT_NAMES and may_match([word]):
                yield _drop_hidden_estimates(word) if command.program in ("grep", "rg") else word, modes, program
    for target, is_write, *_ in script.redirects:
        yield target, ("write",) if is_write else ("read",), ""
    for word in script.loop_words:
        yield word, ("read",), "for"


def _drop_hidden_estimates(word: Word) -> Word:
    """Treat `find . | xargs grep` as `grep -r`, whose reach `search_exposure` judges by its pattern."""
    return replace(word, estimates=tuple(text for text in word.estimates if not text.endswith("/.*")) or word.estimates)


def _iter_embedded_paths(text: str) -> Iterator[str]:
    """Yield `text`, and the paths inside arguments such as `--file=x`, `HEAD:x`, `@x` and `-fx`."""
    yield text
    if _PATH_DELIMITER.search(text) and len(text) <= MAX_PATH_CHARACTERS:
        yield from filter(None, _PATH_DELIMITER.split(text))
    if cluster := re.match(r"-[A-Za-z0-9]{1,8}", text):
        yield from (text[index:] for index in range(2, min(cluster.end() + 1, len(text))))


def _iter_candidate_paths(text: str, directories: list[CandidatePath], *, is_glob: bool) -> Iterator[CandidatePath]:
    """Resolve `text` against each of `directories` and, if it starts with `~`, each possible home directory."""
    if text == "~" or text.startswith("~/"):
        homes = [*(CandidatePath(home, is_glob="*" in home) for home in HOME_DIRECTORIES), *directories]
        yield from _iter_candidate_paths(f".{text[1:]}", homes, is_glob=is_glob)
    elif text.startswith("/"):
        directories = [CandidatePath(())]
    for directory in directories:
        segments = resolve_path(text, directory.segments)
        yield CandidatePath(segments, is_glob or directory.is_glob, directory.has_unknown_base)
