"""Claude Code's path patterns: gitignore syntax after one of four anchors."""

import re
from itertools import pairwise

from attrs import frozen

from ..conditions import WILDCARD
from ..paths import HOME_DIRECTORIES, MOUNT_DIRECTORIES, CandidatePath, PathPattern, Segments, resolve_path
from .notices import InapplicableEntryError

_MAX_EXPANSION_COUNT = 64
_WINDOWS_PATH = re.compile(r"[A-Za-z]:[\\/]|\\\\\w|%\w+%")
_ESCAPE = re.compile(r"\\([][*?!# ()\\])")
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_LEADING_VARIABLE = re.compile(r"\$\{?(\w+)\}?/")
_HOST_DIRECTORIES = ("Users", "etc", "home", "mnt", "opt", "root", "tmp", "usr", "var", "workspace")
_PROTECTED_DIRECTORIES = (".cargo", ".claude", ".devcontainer", ".git", ".husky", ".idea", ".mvn", ".vscode", ".yarn")
_PROTECTED_FILE = re.compile(
    r"\.(?:gitconfig|gitmodules|bashrc|bash_(?:profile|login|aliases|logout)|z(?:shrc|profile|shenv|login|logout)"
    r"|profile|envrc|npmrc|yarnrc(?:\.yml)?|pnp\.(?:cjs|loader\.mjs)|pnpmfile\.cjs|bazel(?:rc|version|iskrc)"
    r"|pre-commit-config\.yaml|(?:devcontainer|mcp|claude)\.json|ripgreprc)"
    r"|\.?bunfig\.toml|\.?lefthook\.ya?ml|(?:gradle|maven)-wrapper\.properties|pyrightconfig\.json"
)


def is_protected(path: CandidatePath) -> bool:
    """Whether Claude Code asks before a write to `path`, whatever the allow rules say."""
    names = [name.lower() for name in path.segments]
    return bool(names and _PROTECTED_FILE.fullmatch(names[-1])) or any(
        (name in _PROTECTED_DIRECTORIES and (name, child) != (".claude", "worktrees"))
        or (name, child) == (".config", "git")
        for name, child in pairwise([*names, ""])
    )


@frozen
class Anchors:
    """The directories in which the paths of one settings file start."""

    workdir: Segments
    home: Segments | None
    is_user_file: bool

    def parse_directory(self, text: str) -> Segments:
        """Parse an item of `additionalDirectories`, which is an ordinary path."""
        if _WINDOWS_PATH.match(text) or re.search(r"[\\$*?\[]", text) or not text.strip():
            raise InapplicableEntryError("Write a directory of the sandbox, with no wildcard, variable or backslash.")
        if text.startswith("~"):
            return resolve_path(f".{text[1:]}", self._list_homes(is_allow_rule=True)[0])
        return resolve_path(text, self.workdir)

    def parse_allowed_path(self, text: str, remarks: list[str]) -> list[PathPattern]:
        if _WINDOWS_PATH.match(text) or "\\" in _ESCAPE.sub("", text):
            raise InapplicableEntryError("A Windows path matches no file in the sandbox. Write it relative to workdir.")
        if text.startswith("!") or ".." in text.split("/") or "$" in text or _BRACES.search(text):
            raise InapplicableEntryError("An allowed path cannot have `!`, `..`, a variable or braces. Write it out.")
        if text.startswith("/") and text.split("/")[1] in _HOST_DIRECTORIES:
            remarks.append("As in Claude Code, one `/` starts in the project. Write `//` for an absolute path.")
        return self._build_patterns(_convert_escapes(text), is_allow_rule=True)

    def parse_restricted_path(self, text: str, remarks: list[str]) -> list[PathPattern]:
        """A path that would match nothing in Claude Code matches what its author probably meant."""
        if _WINDOWS_PATH.match(text):
            names = re.split(r"[\\/]+", text)[1:]
            start = max((index for index, name in enumerate(names) if name and not WILDCARD.search(name)), default=0)
            text = "/".join(["//**", *names[start:]])
            remarks.append(f"A Windows path matches no file in the sandbox, so the rule applies to {text}.")
        windows_variants = [text.replace("\\", "/")] if re.search(r"\w\\\*", text) else []  # as in `secrets\**`
        text = _convert_escapes(text)
        if variable := _LEADING_VARIABLE.match(text):
            text = ("~/" if variable[1] == "HOME" else "//**/") + text[variable.end() :]
            remarks.append(f"Claude Code does not expand variables. The rule applies to {text}.")
        variants = _expand_braces(text)
        if len(variants) > 1:
            remarks.append("Claude Code does not expand braces. The rule applies to each alternative.")
        if "\\" in text or windows_variants:
            variants += [variant.replace("\\", "/") for variant in variants] + windows_variants
            remarks.append("Each backslash also matches `/`.")
        return [pattern for variant in variants for pattern in self._build_patterns(variant, is_allow_rule=False)]

    def _build_patterns(self, text: str, *, is_allow_rule: bool) -> list[PathPattern]:
        projects = [self.workdir]
        if not is_allow_rule and self.workdir in MOUNT_DIRECTORIES:
            projects.append((*self.workdir, "*"))
        bases: list[Segments]
        if text.startswith("//"):
            bases = [()]
        elif text == "~" or text.startswith("~/"):
            bases = self._list_homes(is_allow_rule=is_allow_rule)
            text = text[1:]
        elif text.startswith("/"):
            bases = projects
            if self.is_user_file:
                bases = [(*home, ".claude") for home in self._list_homes(is_allow_rule=is_allow_rule)]
            if not is_allow_rule and not WILDCARD.search(text.split("/")[1] or "*"):
                bases = [*bases, ()]  # often meant as an absolute path
        else:
            name = (text if is_allow_rule else text.removeprefix("./").removesuffix("/**")).rstrip("/")
            is_at_any_depth = "/" not in name and name not in ("", ".", "..")
            bases = [(*self.workdir, "**")] if is_at_any_depth else projects
        includes_contents = not is_allow_rule or not WILDCARD.search(text.rpartition("/")[2])
        return [PathPattern(resolve_path(f"./{text}", base), includes_contents) for base in bases]

    def _list_homes(self, *, is_allow_rule: bool) -> list[Segments]:
        if self.home is not None:
            return [self.home] if is_allow_rule else [self.home, *HOME_DIRECTORIES]
        if is_allow_rule:
            raise InapplicableEntryError(
                "The value of `~` in the sandbox is unknown. Pass home=, or write a full path."
            )
        return list(HOME_DIRECTORIES)


def _convert_escapes(text: str) -> str:
    return _ESCAPE.sub(lambda escape: f"[{escape[1]}]" if escape[1] in "[*?" else escape[1], text)


def _expand_braces(text: str) -> list[str]:
    variants = [text]
    for variant in variants:
        if braces := _BRACES.search(variant):
            variants += [
                variant[: braces.start()] + choice + variant[braces.end() :] for choice in braces[1].split(",")
            ]
        if len(variants) > _MAX_EXPANSION_COUNT:
            raise InapplicableEntryError(f"It has more than {_MAX_EXPANSION_COUNT} alternatives. Split it up.")
    return variants
