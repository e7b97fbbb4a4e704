"""Classifies common programs: which are read-only, and which arguments make them run, delete or write."""

import re
from collections.abc import Callable, Iterator

from .script import NUMBER_ESTIMATE, Command, Script, Word
from .searches import parse_search
from .wrappers import FIND_EXEC_OPTIONS, SHELLS

_METADATA_PROGRAMS = {
    *("[", "basename", "dirname", "du", "echo", "ls", "printf", "readlink", "realpath", "stat", "test", "wc"),
}
"""Programs that do not print the contents of their file arguments."""

READ_ONLY_PROGRAMS = _METADATA_PROGRAMS | {
    *("awk", "cat", "cd", "cmp", "column", "comm", "cut", "date", "df", "diff", "egrep", "false", "fgrep", "file"),
    *("find", "fold", "grep", "head", "hexdump", "id", "jq", "md5sum", "nl", "nproc", "od", "paste", "pwd", "rev"),
    *("rg", "sed", "seq", "sha1sum", "sha256sum", "sleep", "sort", "strings", "tac", "tail", "tr", "tree", "true"),
    *("type", "uname", "uniq", "which", "whoami"),
}
"""Programs that modify nothing, unless `find_unsafe_indexes` finds an unsafe argument."""

READ_ONLY_GIT_COMMANDS = (
    *("blame", "branch --list", "cat-file", "check-ignore", "config --get", "describe", "diff", "diff-tree"),
    *("for-each-ref", "grep", "log", "ls-files", "ls-tree", "merge-base", "reflog show", "remote get-url"),
    *("rev-list", "rev-parse", "shortlog", "show", "show-ref", "stash list", "stash show", "status", "tag --list"),
    *("tag -l", "worktree list", "branch --contains", "branch --merged", "branch --no-merged"),
)
_READ_ONLY_GIT_PREFIXES = tuple(f"{command} " for command in READ_ONLY_GIT_COMMANDS)
_AWK_PROGRAMS = ("awk", "gawk", "mawk")
_COMMIT_MESSAGE_OPTION = re.compile(r"-[aqs]*m|--message")
_COMMIT_FLAG = re.compile(r"-[aqs]+|--(?:all|quiet|signoff|amend|no-verify|allow-empty)")
_JQ_FLAGS = re.compile(r"-[MSacejrs]+")

type UnsafeArgumentFinder = Callable[[list[str]], Iterator[int]]
"""Takes a command's words, and yields the indexes of the unsafe ones."""


def find_unsafe_indexes(command: Command) -> list[int]:
    """Return the indexes of the arguments that run, delete or write something, or may expand to one that does."""
    find_indexes = _FINDERS_BY_PROGRAM.get(command.program)
    if not find_indexes:
        return []
    dynamic_indexes = (
        index
        for index, word in enumerate(command.words)
        if (word.is_unknown and word.estimates != (NUMBER_ESTIMATE,))
        or (word.is_glob and _is_unsafe_glob(command, index))
    )
    return sorted({*find_indexes([word.text for word in command.words]), *dynamic_indexes})


def _is_unsafe_glob(command: Command, index: int) -> bool:
    """Whether a file name that the glob at `index` expands to could act as an option, a script or an output file."""
    words = command.words
    if command.program == "jq" or words[:2] == [Word("git"), Word("add")]:  # no option is unsafe
        return False
    if words[index].text[0] in "-*?[" or command.program in ("uniq", "date"):
        return True
    if command.program not in ("sed", *_AWK_PROGRAMS):
        return False
    script_index = next(_iter_operand_indexes([word.text for word in words[:32]], ("-F", "-v")), index)
    return index <= script_index or words[index - 1].text.startswith("-")


def is_read_only(command: Command) -> bool:
    """Whether the command is known to change no file."""
    subcommand = " ".join(word.text for word in command.words[1:3]) + " "
    is_git_read = command.program == "git" and subcommand.startswith(_READ_ONLY_GIT_PREFIXES)
    return (command.program in READ_ONLY_PROGRAMS or is_git_read) and not find_unsafe_indexes(command)


def list_file_arguments(command: Command) -> list[Word]:
    """Return the words that may name files: all except a commit message, a jq filter, and search patterns."""
    first, *words = command.words[: command.inner_index or None]
    if "/" in first.text or "=" in first.text:
        return [first, *words]
    if first.text == "git" and words[:1] == [Word("commit")]:
        return _remove_commit_messages(words[1:])
    if any(word.is_unknown and not word.estimates for word in words):
        return words
    if search := parse_search(command):
        for word in search.non_files:
            if word in words:
                words.remove(word)
    elif first.text == "jq":
        index = next((index for index, word in enumerate(words) if not _JQ_FLAGS.fullmatch(word.text)), len(words))
        # Any other option may supply the filter, which makes this word a file.
        has_other_option = any(word.text[:1] == "-" and not _JQ_FLAGS.fullmatch(word.text) for word in words)
        if not has_other_option and all(word.is_literal for word in words[: index + 1]):
            del words[index : index + 1]
    return words


def _remove_commit_messages(words: list[Word]) -> list[Word]:
    index = 0
    while index < len(words):
        has_single_value = all(word.is_literal or word.is_single for word in words[index + 1 : index + 2])
        if _COMMIT_MESSAGE_OPTION.fullmatch(words[index].text) and has_single_value:
            index += 2
        elif _COMMIT_FLAG.fullmatch(words[index].text):
            index += 1
        else:
            break
    return words[index:]


def get_metadata_program(command: Command) -> str:
    """Return the command's name if it does not open its file arguments, and otherwise ""."""
    program = command.program
    if all(word.is_assignment for word in command.words):
        return "export"
    if program == "git" and command.words[1:2] == [Word("check-ignore")]:
        return "git check-ignore"
    if program in _METADATA_PROGRAMS:  # `wc --files0-from` prints a file's contents in its errors
        return "" if any(word.text.startswith("--f") for word in command.words) else program
    return program if program in ("export", "seq", "sleep") else ""


def iter_cd_targets(script: Script) -> Iterator[tuple[Word, tuple[str, ...]]]:
    """Yield the argument of each `cd` and `pushd` in `script`, and the directories it may run in if they are known."""
    for command in script.possible_commands:
        if command.program in ("cd", "pushd"):
            target = next((word for word in command.words[1:] if not word.text.startswith("-")), Word("~"))
            for variant in [Word(text, is_glob=True) for text in target.estimates] or [target]:
                yield variant, command.directories.paths if command.directories else ()


def _build_option_finder(short_options: str = "", long_options: str = "") -> UnsafeArgumentFinder:
    """Build a finder for the letters in `short_options`, also clustered, and `long_options`, also abbreviated."""

    def find_indexes(words: list[str]) -> Iterator[int]:
        for index, word in enumerate(words):
            if word.startswith("--"):
                if len(word) > 2 and f" {word[2:].partition('=')[0]}" in f" {long_options}":
                    yield index
            elif word.startswith("-") and any(letter in word for letter in short_options):
                yield index

    return find_indexes


def _build_regex_finder(pattern: str) -> UnsafeArgumentFinder:
    return lambda words: (index for index, word in enumerate(words) if re.fullmatch(pattern, word, re.DOTALL))


def _iter_operand_indexes(words: list[str], value_options: tuple[str, ...]) -> Iterator[int]:
    """Yield the index of the first operand and of every later word, because any of those may be an operand."""
    index = 1
    while index < len(words) and words[index].startswith("-") and words[index] not in ("-", "--"):
        index += 2 if words[index] in value_options else 1
    if words[index : index + 1] == ["--"]:
        index += 1
    yield from range(index, len(words))


def _find_unsafe_uniq_arguments(words: list[str]) -> Iterator[int]:
    yield from list(_iter_operand_indexes(words, ("-f", "-s", "-w")))[1:]


def _find_unsafe_date_arguments(words: list[str]) -> Iterator[int]:
    yield from (index for index in _build_option_finder("s", "set")(words) if not words[index].startswith("-I"))
    value_options = ("-d", "-r", "--date")
    for index in _iter_operand_indexes(words, value_options):
        is_option_value = words[index - 1] in value_options and words[index - 2].startswith("+")
        if not (words[index].startswith(("+", "-")) or is_option_value):
            yield index


def _find_unsafe_tar_arguments(words: list[str]) -> Iterator[int]:
    long_options = "to-command checkpoint-action use-compress-program rsh-command info-script new-volume-script"
    dashed_words = [f"-{word}" if index == 1 and not word.startswith("-") else word for index, word in enumerate(words)]
    return _build_option_finder("IF", f"{long_options} remove-files delete")(dashed_words)


def _build_sed_regex(delimiter: str) -> str:
    # Implementations disagree on whether a delimiter ends a bracket expression, so this pattern rejects one there.
    # The exception is `[^/]`, which is an invalid expression if the delimiter ends it.
    return (
        rf"(?:[^{delimiter}\\\n\[]|\\.|\[\^[{delimiter}]\]"
        rf"|\[\^?+\]?+(?:\[:[a-z]+:\]|\\[a-z]|[^\]\[{delimiter}\\\n])*+\])*+"
    )


_SED_ADDRESS = rf"(?:\+?\d++(?:~\d++)?|\$|/{_build_sed_regex('/')}/I?)"
_SED_REPLACE = "|".join(
    rf"s[{delimiter}]{_build_sed_regex(delimiter)}[{delimiter}](?:[^{delimiter}\\\n]|\\.)*+[{delimiter}][gpiI\d]*+"
    for delimiter in "/|#,:@~!%"
)
_SED_TEXT = r"[aic](?:[ ]|\\\n?)(?:[^\\\n]|\\[^\n]|\\\n)*+\Z"  # the text that `a`, `i` and `c` insert
_SED_COMMAND = rf"[{{pdqnNlhHgGxDP=]|[:bt]\w*+(?![^;\n])|{_SED_REPLACE}"
_SED_RANGE = rf"(?:{_SED_ADDRESS}(?:,{_SED_ADDRESS})?)? *+!?"
# After `s`, the letter `i` would be a flag, so a command that inserts text must be the whole script.
_SAFE_SED_SCRIPT = rf"{_SED_RANGE}{_SED_TEXT}|(?:[ ;\n{{}}]*+{_SED_RANGE}(?:{_SED_COMMAND}))*+[ ;\n}}]*+"


def _find_unsafe_sed_arguments(words: list[str]) -> Iterator[int]:
    """Only scripts that select, print and replace are known to be safe."""
    script_indexes = {index + 1 for index, word in enumerate(words) if re.fullmatch("-[nErsuz]*e", word)}
    option_indexes = {index for index, word in enumerate(words) if word.startswith("-")}
    for index in option_indexes:
        if not re.fullmatch(
            "-[nErsuz]*e?|--(?:quiet|silent|regexp-extended|null-data|separate|unbuffered)", words[index]
        ):
            yield index
    # In `-i ''`, BSD's sed takes the empty word as a suffix. GNU's takes it as a script that does nothing.
    suffix_indexes = {index + 1 for index in option_indexes if words[index : index + 2] == ["-i", ""]}
    first_operand = min(set(range(1, len(words))) - option_indexes - suffix_indexes, default=len(words))
    for index in script_indexes or {first_operand}:
        if index < len(words) and not re.fullmatch(_SAFE_SED_SCRIPT, words[index]):
            yield index


# A redirect in the same statement as `print`. After a regular expression or a comment, its end is not known.
_AWK_REDIRECT = re.compile(r"""print(?:"(?:[^"\\\n]|\\.)*+"|\|\||[^;}>|/#"])*+(?:[>|"]|[/#](?:\|\||[^>|])*+[>|])""")


def _find_unsafe_awk_arguments(words: list[str]) -> Iterator[int]:
    """Only programs that cannot run a command or open another file are known to be safe."""
    yield from _build_regex_finder("-[^Fv].*|--|/inet.*")(words)
    if index := next(_iter_operand_indexes(words, ("-F", "-v")), None):
        has_external_access = re.search(r"system|getline|ARGV|ENVIRON|SYMTAB|@|\\\n", words[index])
        # Each `print` starts a scan, so their number is limited.
        if has_external_access or words[index].count("print") > 64 or _AWK_REDIRECT.search(words[index]):
            yield index


_find_unsafe_git_options = _build_option_finder("", "output ext-diff exec upload-pack receive-pack no-list no-get")
_FINDERS_BY_GIT_COMMAND = {
    "bisect": _build_regex_finder("run"),
    "branch": _build_option_finder(
        "dDmMcCfu", "delete move copy force edit-description set-upstream-to unset-upstream"
    ),
    "clone": _build_option_finder("uc", "config template"),
    "difftool": _build_option_finder("xt", "extcmd tool"),
    "filter-branch": _build_regex_finder("--.*-filter.*|--setup"),
    "grep": _build_option_finder("O", "open-files-in-pager"),
    "push": _build_option_finder("d", "delete mirror prune"),
    "rebase": _build_option_finder("x"),
    "submodule": _build_regex_finder("foreach"),
    "tag": _build_option_finder("d", "delete"),
}


def _find_unsafe_git_arguments(words: list[str]) -> Iterator[int]:
    index = 1
    while index < len(words) and words[index].startswith("-"):
        if words[index] not in ("--no-pager", "-P", "-C", "--version"):
            yield index
        index += 2 if words[index] in ("-C", "-c", "--git-dir", "--work-tree") else 1
    subcommand_words = words[index:]
    yield from (index + offset for offset in _find_unsafe_git_options(subcommand_words))
    if subcommand_words and (find_indexes := _FINDERS_BY_GIT_COMMAND.get(subcommand_words[0])):
        yield from (index + offset for offset in find_indexes(subcommand_words))


_FINDERS_BY_PROGRAM: dict[str, UnsafeArgumentFinder] = {
    **dict.fromkeys(SHELLS, _build_option_finder("c")),
    **dict.fromkeys(_AWK_PROGRAMS, _find_unsafe_awk_arguments),
    **dict.fromkeys(("fd", "fdfind"), _build_option_finder("xX", "exec-batch")),
    **dict.fromkeys(("scp", "ssh"), _build_option_finder("oFS")),
    **dict.fromkeys(("test", "["), _build_regex_finder("-[vR]")),
    "date": _find_unsafe_date_arguments,
    "file": _build_option_finder("C", "compile"),
    "find": _build_regex_finder("|".join([*FIND_EXEC_OPTIONS, "-delete", "-fprint[0f]?", "-fls"])),
    "git": _find_unsafe_git_arguments,
    "go": _build_regex_finder("--?(?:exec|toolexec|vettool)(?:=.*)?"),
    "jq": _build_regex_finder(r"(?:.*[^\w./\"-])?(?:env|\$ENV)(?![\w/-]|\.json).*"),  # reads the environment
    "make": _build_option_finder("E", "eval"),
    "man": _build_option_finder("PH", "pager html"),
    "npm": _build_regex_finder("--(?:script-shell|node-options)(?:=.*)?"),
    "printf": _build_regex_finder(r"-v.*|.*%[-+ #'\d.*hjlLtz]*+n.*"),  # both set a variable
    "rg": _build_option_finder("z", "pre hostname-bin search-zip"),
    "rsync": _build_regex_finder("-[^-]*e.*|--(?:rsh|rsync-path|del|remove-s).*"),
    "sed": _find_unsafe_sed_arguments,
    "sort": _build_option_finder("o", "output compress-program"),
    "tar": _find_unsafe_tar_arguments,
    "tree": _build_option_finder("oR"),
    "uniq": _find_unsafe_uniq_arguments,
    "zip": _build_option_finder("Tm", "unzip-command move"),
}
