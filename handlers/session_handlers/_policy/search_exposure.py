"""Finds the path rules whose files a recursive search may read without naming them."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from .errors import InputTooLargeError
from .paths import MOUNT_DIRECTORIES, PathIndex, PathPattern, Segments, resolve_path, widen_glob
from .policy_input import PolicyInput
from .rules import Rule
from .secret_rules import LenientSecretRule, SecretRule, ignores_glob
from .shell import Word
from .shell.programs import iter_cd_targets
from .shell.searches import Search, parse_search

SEARCH_ADVICE = (
    "Search with `git grep`, or select source files, as with `--include='*.py'`. Unless the pattern names a "
    "credential, you may also use `rg`, or name a source directory such as `src`."
)
_MAX_COMPARISON_COUNT = 20_000
_MAX_CODE_PATH_CHARACTERS = 256

_SOURCE_DIRECTORIES = frozenset(
    {
        *("app", "apps", "benchmarks", "bin", "build", "cmd", "components", "controllers", "crates", "dist", "doc"),
        *("docs", "e2e", "examples", "handlers", "hooks", "include", "internal", "lib", "libs", "logs", "migrations"),
        *("models", "modules", "node_modules", "packages", "pages", "pkg", "public", "routes", "scripts", "source"),
        *("spec", "specs", "src", "static", "styles", "templates", "test", "tests", "types", "utils", "vendor"),
        *("views", "__tests__"),
    }
)
# Directories in which projects keep no secret files, unlike `apps`, `config` or `scripts`.
_CODE_PATH = re.compile(
    r"(?:(?!/(?:usr|opt|home|root)/)[\w./-]*/)?(?:src|lib|tests?|spec|docs|components|internal|pkg|cmd|crates|include)"
    r"(?:/(?!(?:config|resources|secrets?|certs?|keys?)\b)[\w-]*)*+"
)
_FILE_NAME = re.compile(r".*\.\w+|[A-Z][a-z]+file|README|LICENSE")
_DOTTED_REPOSITORY_SUFFIXES = (".ai", ".app", ".com", ".dev", ".io", ".net", ".org")
_VARIANT_SUFFIX = re.compile(r"\.?(?:backup|bak|dev|development|local|old|prod|production|staging|test)")
_RECURSION_OPTION = re.compile(r"-[^-]*[rRd]|--[rdi]")
_CREDENTIAL_PATTERN = re.compile(
    r"(?<![A-Za-z])(?:KEY|TOKEN|AKIA|PRIVATE|(?i:secret|passw(?:or)?d|credential|bearer"
    r"|(?:api|access|private|auth)\W{0,4}_?\W{0,4}(?:key|token)))[sS]?(?![A-Za-z])|\b(?:sk[-_]|ghp_|xox[bp])"
    r"|^[\^.*+]*=?[.*]*$"  # matches almost every line
)
_VARIABLE_PATTERN = re.compile(
    r"_(?:UR[IL]|DSN|HOST|USER|PASS|PWD|ID)\b|\b(?:DB|DATABASE|AWS|STRIPE|SMTP|JWT|OPENAI|ANTHROPIC|GEMINI|SUPABASE|REDIS"
    r"|POSTGRES|MYSQL|MONGO(?:DB)?|TWILIO|SENDGRID|RESEND|SLACK|FIREBASE|CLERK|NEXTAUTH)(?:_|\b)"
)  # as on a line of `.env`
# Only in this form is every later command guaranteed to run in the new directory.
_LEADING_CD = re.compile(r"\s*cd +([\w./-]+) *&&(?!.*(?:[;\n]|\|\||(?<![&>])&(?![&>])|\b(?:cd|pushd|popd)\b))")


def find_exposed_rules(
    policy_input: PolicyInput, path_index: PathIndex[Rule], workdir: Segments
) -> Iterator[tuple[Rule, str]]:
    """Yield each rule in `path_index` whose files a search in `policy_input` may read, with that search's text."""
    comparison_count = 0
    for search, text in _iter_searches(policy_input):
        if any(map(_CREDENTIAL_PATTERN.search, search.patterns)):
            comparison_count += len(path_index.entries) * len(search.roots) * (1 + len(search.includes)) // 4
            if comparison_count > _MAX_COMPARISON_COUNT:
                raise InputTooLargeError("it searches too many directories")
            is_code_search = not search.includes and all(map(_is_code_path, search.roots))
            for rule in _find_sought_rules(search, path_index):
                if not (is_code_search and isinstance(rule, LenientSecretRule)):
                    yield rule, text
        if not (search.reads_all_files or search.includes):
            continue
        is_variable_search = any(map(_VARIABLE_PATTERN.search, search.patterns))
        for root, is_top_level in _resolve_roots(search, policy_input, workdir):
            is_exhaustive = bool(search.includes) or is_top_level
            entries = path_index.entries if is_exhaustive else path_index.list_entries_within(root, workdir)
            comparison_count += 1 + len(entries) * (1 + len(search.includes))
            if comparison_count > _MAX_COMPARISON_COUNT:
                raise InputTooLargeError("it searches too many directories")
            for pattern, rule in entries:
                if isinstance(rule, LenientSecretRule) and not (is_variable_search or search.includes):
                    continue
                is_selected = any(
                    _may_select(glob, pattern) and not ignores_glob(rule, glob) for glob in search.includes
                )
                is_read = is_selected or (search.reads_all_files and (is_top_level or not search.includes))
                if is_read and pattern.may_match_within(root) and not _is_excluded(pattern, search, root):
                    yield rule, text


def _iter_searches(policy_input: PolicyInput) -> Iterator[tuple[Search, str]]:
    if policy_input.search_pattern is not None:
        text = policy_input.text
        yield Search([Word(text)], patterns=[policy_input.search_pattern], is_recursive=True), text
    for command in policy_input.script.possible_commands if policy_input.script else ():
        if command.program == "grep" and not any(map(_may_widen_grep, command.words)):
            continue
        if search := parse_search(command):
            is_filter = command.piped_command and command.program == "rg" and Word(".") not in command.words
            if is_filter and search.roots == [Word(".")]:  # `rg` reads a pipe instead of the working directory
                search.is_recursive = False
            yield search, str(command)


def _is_code_path(word: Word) -> bool:
    is_plain = word.is_literal and ".." not in word.text and len(word.text) <= _MAX_CODE_PATH_CHARACTERS
    return is_plain and bool(_CODE_PATH.fullmatch(word.text))


def _may_widen_grep(word: Word) -> bool:
    """Whether `word` may make `grep` read a file that the command does not name."""
    return not word.is_literal or bool(_RECURSION_OPTION.match(word.text))


def _find_sought_rules(search: Search, path_index: PathIndex[Rule]) -> Iterator[Rule]:
    """Yield the rules for secret files that a search for credentials may read, in any directory."""
    globs = []
    for root in search.roots:
        for text in root.estimates or [root.text]:
            name = text.rpartition("/")[2]
            if search.is_recursive and not _FILE_NAME.fullmatch(name):
                globs += search.includes or ([] if search.has_type_filter else ["*"])
            elif not root.is_literal:
                globs.append(name)
    for pattern, rule in path_index.entries if globs else ():
        is_name_rule = isinstance(rule, SecretRule) and pattern.segments[:-1] == ("**",)
        if is_name_rule and any(glob == "*" or _may_select(glob, pattern) for glob in globs):
            yield rule


def _resolve_roots(search: Search, policy_input: PolicyInput, workdir: Segments) -> Iterator[tuple[Segments, bool]]:
    """Yield each possible root of `search`, and whether it is a repository or home directory, or above one."""
    directories = _list_working_directories(policy_input, workdir)
    for word in search.roots:
        # An earlier call may have moved the shell into a repository, where `../name` is another repository.
        may_be_sibling = word.text.startswith("../") and directories == [workdir] and workdir in MOUNT_DIRECTORIES
        for directory in [workdir, (*workdir, "*")] if may_be_sibling else directories:
            root = _resolve_directory(word.text, directory)
            is_home = root == ("root",) or (root[:1] == ("home",) and len(root) <= 2)
            is_above_workdir = workdir[: len(root)] == root or root in MOUNT_DIRECTORIES
            yield root, is_above_workdir or is_home or _may_be_repository(root, word.text)


def _may_be_repository(root: Segments, text: str) -> bool:
    """Whether `root`, spelled as `text`, is in a mount directory and not named like a file or a source directory."""
    if root[:-1] not in MOUNT_DIRECTORIES or root[-1] in _SOURCE_DIRECTORIES:
        return False
    name = root[-1]
    is_file = _FILE_NAME.fullmatch(name) and not name.endswith(_DOTTED_REPOSITORY_SUFFIXES)
    return not is_file or (name.endswith(".js") and text.startswith("/"))  # as in /workspace/next.js


def _list_working_directories(policy_input: PolicyInput, workdir: Segments) -> list[Segments]:
    if match := _LEADING_CD.match(policy_input.text):
        return [resolve_path(match[1], workdir)]
    directories = [workdir]
    for target, start_paths in iter_cd_targets(policy_input.script) if policy_input.script else ():
        bases = [resolve_path(path) for path in start_paths] or directories
        targets = (_resolve_directory(target.text, directory) for directory in bases)
        directories = list(dict.fromkeys([*directories, *targets]))
    return directories


def _resolve_directory(text: str, directory: Segments) -> Segments:
    if text == "~" or text.startswith("~/"):
        return resolve_path(f".{text[1:]}", ("root",))
    return resolve_path(text, directory)


def _may_select(glob: str, pattern: PathPattern) -> bool:
    """Whether a search's file pattern may select a file that `pattern` names. Its `*` matches a leading dot."""
    name = pattern.segments[-1] if pattern.segments else "**"
    head, wildcard, tail = widen_glob(glob).partition("*")
    start, name_wildcard, end = widen_glob(name).partition("*")
    if not (start or end):  # a directory's contents
        return False
    if not wildcard:
        return fnmatchcase(glob, name)
    if not name_wildcard:
        return fnmatchcase(name, glob.replace("[^", "[!"))
    if not head and not tail:  # `*env*`
        return fnmatchcase(start + end, glob)
    if not head and not end:  # `*.py` is not a way to read `.env.*`, but `*.local` is
        return bool(_VARIANT_SUFFIX.fullmatch(tail)) or fnmatchcase(start, glob)
    if not tail and not start:  # likewise, `test_*` is not a way to read `*.pem`, but `server.*` is
        return "." in head
    return (head.startswith(start) or start.startswith(head)) and (tail.endswith(end) or end.endswith(tail))


def _is_excluded(pattern: PathPattern, search: Search, root: Segments) -> bool:
    *directories, name = pattern.segments or ("**",)
    if name != "**" and any(fnmatchcase(name, glob) for glob in search.excludes):
        return True
    below_root = (directory for directory in directories if directory not in root and "*" not in directory)
    return any(fnmatchcase(directory, glob) for directory in below_root for glob in search.excluded_directories)
