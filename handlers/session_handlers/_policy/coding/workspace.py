"""The paths that the `coding` preset may read, write and delete."""

import posixpath
import re
from collections.abc import Iterable

from ..paths import Segments, resolve_path
from ..shell.state import HOME_ESTIMATE

_SCRATCH_DIRECTORIES: tuple[Segments, ...] = (("tmp",), ("var", "tmp"), ("private", "tmp"))
_OUTPUT_DIRECTORIES: tuple[Segments, ...] = (("mnt", "session", "outputs"), ("mnt", "memory"))
_STREAM = re.compile(r"/dev/(?:null|stdout|stderr)")
_READABLE_PATH = re.compile(
    r"/(?:(?!(?:etc|proc|run|var|dev|root|home|Users|boot|mnt|media|private|secrets?|vault|certs|keys)\b)\w[^/]*"
    r"|var/(?:log|www|folders)|mnt/(?:session/uploads|workspace))(?:/.*)?"
    r"|/dev/(?:stdin|zero|u?random|fd/\d+)|/proc/(?:[a-z]+info|version|loadavg|uptime|mounts|\w+/(?:status|limits))"
    r"|/etc/(?:[\w*-]*[-_](?:release|version)|hosts|hostname|resolv\.conf|passwd|group|shells|timezone|issue)"
    # Hidden files in a home directory hold credentials under too many names to list.
    r"|/(?:root|(?:home|Users)/[^/]+)/(?:(?!Library)\w.*|\.[^/]+/.*\.(?:md|log|jsonl)"
    r"|\.(?:cargo/registry|rustup|m2/repository|gradle/caches|nuget/packages|pub-cache/hosted|local/lib|nvm|pyenv|cache/(?:uv|pip|go-build))(?:/.*)?)",
    re.DOTALL,
)
_SOURCE_EXTENSIONS = (".c", ".cs", ".go", ".h", ".java", ".js", ".kt", ".md", ".py", ".rb", ".rs", ".ts", ".tsx")
_SECRET_LIKE_PATH = re.compile(
    r"/(?:[^/]*[._-])?(?:secrets?|credentials?|creds|passwords?|(?:api|private|access)[_-]?keys?|token)"
    r"\.(?:txt|json|ya?ml|ini|conf|cfg|properties|csv|xml)$"
    r"|service[_-]?account[^/]*\.json$|adminsdk[^/]*\.json$|/(?:key|keystore|signing)\.properties$|\.ya?ml\.enc$"
    r"|/appsettings\.(?:production|staging)\.json$"
    r"|/\.(?:\w+[_-])?(?:token|credentials|password)$|/auth\.json$"
    r"|/\.?(?:secrets|credentials)/[^/.]*(?:\.(?:txt|json|ya?ml))?$",
    re.IGNORECASE,
)
# git and the shell run commands that are named in these files.
_PROTECTED_NAME = re.compile(r"\.git|\.gitconfig|\.(?:bash|zsh)rc|\.(?:bash_|z)?profile|\.[^/]*[*?\[].*", re.I | re.S)
# These files grant permissions to agents, and name commands that their harnesses run. Replacing a directory that
# contains them has the same effect as writing them.
_AGENT_SETTINGS_PATH = re.compile(
    r"\.claude/(?:settings.*|[^/]*[*?\[][^/.]*(?:\.json)?)|\.(?:codex|cursor|gemini)/(?:config|hooks|mcp|settings)\..*"
    r"|.*/\.(?:mcp\.json|claude|codex|cursor|gemini)",
    re.I | re.S,
)
_SYSTEM_PATH = re.compile(r"(?:usr|opt|sys|lib\w*|s?bin|var|etc|proc|dev|nix|snap)(?:/.*)?|.*/(?:\..*|bin)", re.S)
_GENERATED_NAME = re.compile(
    r"node_modules|__pycache__|htmlcov|\.(?:pytest|mypy|ruff)_cache|\.(?:next|nuxt|turbo|svelte-kit|tox|coverage)"
    r"|\.(?:build|dart_tool|eslintcache|parcel-cache|vite|DS_Store)|DerivedData"
    r"|.*\.(?:pyc|egg-info|tsbuildinfo)"
)
_GENERATED_DIRECTORIES = ("_build", "build", "coverage", "dist", "target")  # deeper down, these may be source code


class Workspace:
    """Classifies absolute paths lexically. A path may contain wildcards."""

    def __init__(self, workdirs: Iterable[Segments]) -> None:
        self.workdirs = tuple(workdirs)
        self._workdir_texts = {("/" + "/".join(workdir),) for workdir in self.workdirs}
        self._roots = (*self.workdirs, *_SCRATCH_DIRECTORIES, *_OUTPUT_DIRECTORIES)

    def contains_directories(self, directories: tuple[str, ...]) -> bool:
        """Whether there are `directories`, and each is writable."""
        return directories in self._workdir_texts or (
            bool(directories) and all(map(self.is_writable, resolve_paths(".", directories)))
        )

    def contains_path(self, path: Segments) -> bool:
        return _find_root(path, self._roots) is not None

    def is_readable(self, path: Segments) -> bool:
        text = "/" + "/".join(path)
        is_accessible = self.contains_path(path) or _READABLE_PATH.fullmatch(text) or _STREAM.fullmatch(text)
        is_source_file = text.endswith(_SOURCE_EXTENSIONS)  # the fast path
        return bool(is_accessible) and (is_source_file or not _SECRET_LIKE_PATH.search("/" + "/".join(path[-2:])))

    def is_writable(self, path: Segments) -> bool:
        root = _find_root(path, self._roots)
        if root is None:
            return bool(_STREAM.fullmatch("/" + "/".join(path)))
        is_agent_settings = _AGENT_SETTINGS_PATH.fullmatch("/".join(path[-2:]))
        names = path[len(root) :]
        # A glob can expand such a name to an option. Agents' own scratch directories have such names.
        is_option_like = any(name[0] == "-" for name in (names[-1:] if root in _SCRATCH_DIRECTORIES else names))
        return not (is_agent_settings or is_option_like or any(map(_PROTECTED_NAME.fullmatch, names)))

    def is_start_directory(self, path: Segments) -> bool:
        """Whether a later call may start in `path`, although its relative paths are checked against a workdir."""
        if not self.is_readable((*path, "file")):
            return False
        if self.contains_path(path):
            return self.is_writable((*path, "settings.json"))
        return not _SYSTEM_PATH.fullmatch("/".join(path))

    def list_escaping_paths(self, text: str, directories: Iterable[str]) -> list[Segments]:
        """If `text` leaves a workdir through `..`, return what it names from `/tmp` and from a project in `~`."""
        segments = posixpath.normpath(text).split("/")
        parent_count = segments.count("..")
        ancestors = resolve_paths("../" * parent_count, directories) if parent_count else []
        if all(_find_root(ancestor, self.workdirs) is not None for ancestor in ancestors):
            return []
        return resolve_paths("/".join(segments[parent_count:]), ("/", HOME_ESTIMATE))

    def is_mergeable(self, path: Segments) -> bool:
        """Whether a directory's whole contents may be copied into `path`. A workdir's hidden files are protected."""
        return path not in self.workdirs

    def is_movable(self, path: Segments) -> bool:
        """Whether `path` is writable, and neither is nor may contain one of the workspace's directories."""
        is_root = any(root[: len(path)] == path for root in self._roots)
        is_scratch_glob = path[:-1] in _SCRATCH_DIRECTORIES and path[-1][0] in "*?["
        return self.contains_path(path) and self.is_writable(path) and not (is_root or is_scratch_glob)

    def is_removable(self, path: Segments) -> bool:
        """Whether `path` is scratch space or a build's output, so that no work is lost with it."""
        if not self.is_movable(path):
            return False
        workdir = _find_root(path, self.workdirs)
        if workdir is None:
            may_match_workdir = bool(re.search(r"[*?\[]", "".join(path))) and any(
                _find_root(directory, _SCRATCH_DIRECTORIES) for directory in self.workdirs
            )
            return _find_root(path, _SCRATCH_DIRECTORIES) is not None and not may_match_workdir
        names = path[len(workdir) :]
        return names[0] in _GENERATED_DIRECTORIES or any(map(_GENERATED_NAME.fullmatch, names))


def resolve_paths(text: str, directories: Iterable[str]) -> list[Segments]:
    """Resolve a shell word against each of `directories`."""
    if text.startswith("~"):
        text = HOME_ESTIMATE + text[1:]
    return [resolve_path(f"{directory}/{text}") for directory in ([""] if text.startswith("/") else directories)]


def _find_root(path: Segments, roots: Iterable[Segments]) -> Segments | None:
    for root in roots:
        if path[: len(root)] == root:
            return root
    return None
