"""Estimates what a command prints, where that is a number, a revision or a list of paths."""

import re

from .script import NUMBER_ESTIMATE, Command, Script, Word
from .searches import parse_search
from .state import HOME_ESTIMATE, MAX_ESTIMATE_COUNT

SOURCE_FILE = re.compile(
    r"(?:.*\.(?:[cm]?[jt]sx?|pyi?|go|rs|rb|java|kts?|scala|swift|dart|exs?|erl|hs|zig|[ch](?:pp|xx)?|cc|mm?|cs|csproj|fs"
    r"|php|lua|sh|sql|proto|graphql|vue|svelte|astro|s?css|html|mdx?|rst|txt|log|jsonl?|ya?ml|toml|xml|gradle|snap)"
    r"|[A-Z][a-z]+file)"
)
"""The name of a file of source code, documentation or data."""

_REVISION = r"(?:HEAD|main|master|develop|origin/[\w/-]+)[~^\d]*"
_ESTIMATES = {
    re.compile(pattern): estimate
    for pattern, estimate in {
        r"nproc|sysctl -n hw\.ncpu|id -[ug]|seq(?: \d+){1,3}|wc -[lcw]|date(?: -u)? \+(?:%[YmdHMSsFTN][-_:TZ]?)+": (
            NUMBER_ESTIMATE
        ),
        r"gh (?:pr|issue) view --json number (?:-q|--jq) \.number"
        r"|gh run list(?: [\w./=-]+)* --json databaseId (?:-q|--jq) \.\[0\]\.databaseId": "1",
        rf"git merge-base(?: \w[\w./~^-]*)+|git rev-parse(?: --short| --verify)? {_REVISION}": "[0-9a-f]*",
        r"git (?:branch --show-current|rev-parse --abbrev-ref HEAD|describe(?: --(?:tags|always|abbrev=0))*)": "HEAD",
        r"mktemp(?: -d)?": "/tmp/tmp.XXXXXXXXXX",
        r"go list \./[\w./-]*": "./...",
        r"go env GOPATH": f"{HOME_ESTIMATE}/go",
        r"go env GOMODCACHE": f"{HOME_ESTIMATE}/go/pkg/mod",
    }.items()
}
# These print a subset of their input's lines.
_LINE_FILTER = re.compile(r"(?:head|tail)(?: -n)?(?: -?\d+)?|sort(?: -[ruzV]+)*|uniq|grep(?: -[viEFz]+)* [^- ][^ ]*")
_GIT_FILE_LIST = re.compile(
    r"git (?:ls-files|diff(?=.* --name-only))(?: (?:-z|--name-only|--cached|--staged|--diff-filter=\w+|--|[^- ][^ ]*))*"
)
_FILE_LISTING = re.compile(r"ls(?: -[1rtS]+)* [\w./*][\w./*-]*\.(?:log|md|jsonl|out|py|[jt]sx?|go|rs)")
_FILE_LIST_SEARCH = re.compile(r"(?:grep|rg)(?: -[rRiEFwZ0]+)* -[rRiEFwZ0]*l[rRiEFwZ0]* ")
_FIND_ARITIES = {
    **dict.fromkeys(("-print", "-print0", "-prune", "-empty", "-a", "-and"), 0),
    **dict.fromkeys(("-type", "-maxdepth", "-mindepth", "-newer", "-mtime", "-mmin", "-size", "-path", "-ipath"), 1),
}


def estimate_output(command: Command | None, script: Script) -> tuple[str, ...]:
    """Return estimates, as in `Word`, of each line that `command` prints. The result is empty if there are none."""
    while command and _LINE_FILTER.fullmatch(str(command)) and all(word.is_literal for word in command.words):
        command = command.piped_command
    if command and _FILE_LISTING.fullmatch(str(command)) and not any(word.is_unknown for word in command.words):
        return (command.words[-1].text,)
    if not (command and all(word.is_literal or _is_include_option(word) for word in command.words)):
        return ()
    text = str(command)
    start_directory = script.start_directory
    if text == "git rev-parse --show-toplevel":
        paths = command.directories.paths if command.directories else ("",)
        return (start_directory,) if all(f"{path}/".startswith(f"{start_directory}/") for path in paths) else ()
    if (text == "rg --files" or _GIT_FILE_LIST.fullmatch(text)) and "--no-index" not in text:
        return ("./*",)
    if command.program == "find":
        return estimate_found_paths(command.words)
    if _FILE_LIST_SEARCH.match(text):
        search = parse_search(command)
        return _combine_paths(search.roots, search.includes) if search else ()
    return next(((estimate,) for pattern, estimate in _ESTIMATES.items() if pattern.fullmatch(text)), ())


def _is_include_option(word: Word) -> bool:
    return word.is_glob and word.text.startswith("--include=")


def estimate_found_paths(words: list[Word]) -> tuple[str, ...]:
    """Return estimates of the paths that `find` prints or passes to `-exec`. `words` ends before that action."""
    index = next((index for index, word in enumerate(words) if word.text[:1] in "-(!"), len(words))
    roots = words[1:index] or [Word(".")]
    alternatives: list[list[str]] = [[]]  # the names that each operand of `-o` requires
    is_negated = False
    remaining = iter(words[index:])
    for word in remaining:
        if word.text in ("-name", "-iname"):
            name = next(remaining, word).text
            alternatives[-1] += [] if is_negated else [name.lower() if word.text == "-iname" else name]
        elif word.text in ("-o", "-or"):
            alternatives.append([])
        elif word.text in _FIND_ARITIES:
            for _ in range(_FIND_ARITIES[word.text]):
                next(remaining, None)
        elif word.text not in ("(", ")", "!", "-not") or is_negated:
            return ()
        is_negated = word.text in ("!", "-not")
    return _combine_paths(roots, [names[0] for names in alternatives] if all(alternatives) else [])


def _combine_paths(roots: list[Word], names: list[str]) -> tuple[str, ...]:
    """A name stands for files at any depth. A named subdirectory is assumed to have no hidden files."""
    if len(roots) * max(len(names), 1) > MAX_ESTIMATE_COUNT // 2 or any(root.is_unknown for root in roots):
        return ()
    paths = []
    for root in roots:
        is_subdirectory = re.fullmatch(r"(?:\./)?\w[\w/-]*", root.text)
        for name in names or ["*"]:
            paths.append(f"{root.text}/{name}")
            if name[:1] in "*?[" and not (SOURCE_FILE.fullmatch(name) or (is_subdirectory and name == "*")):
                paths.append(f"{root.text}/.*")
    return tuple(paths)
