"""The presets' rules for secret files, which weigh a possible match against routine work."""

import re

from attrs import frozen

from .paths import CandidatePath
from .rules import Rule

# A template such as `.env.example`, or a jq filter such as `.[].key`.
_NON_SECRET_ARGUMENT = re.compile(r"\.env\.(?:\w+\.)?(?:example|sample|template|dist)$|^\.[\w.]*\[\](?:\.| \|)")
_DATA_EXTENSION = re.compile(r"\.(?:json|ya?ml|toml|ini|csv|txt|xml|php)$")
_WILDCARDS = re.compile(r"(?:[*?]|\[[^\]]*\]?)+")
_SECRET_DIRECTORY = re.compile(r"secret|cred|cert|key|private|ssl|tls", re.IGNORECASE)
_PRESENCE_PROGRAMS = ("[", "echo", "git check-ignore", "ls", "printf", "stat", "test", "wc")


@frozen
class SecretRule(Rule):
    """A rule for files that hold credentials. It also applies to a search that looks for credentials."""


@frozen
class NamedFileRule(SecretRule):
    """A rule for a name with a data or source extension. A glob such as `data/*.csv` does not match it."""


@frozen
class LenientSecretRule(SecretRule):
    """A rule of the `coding` preset. It applies if a call names the file, or selects it by more than its extension."""


def ignores_glob(rule: Rule, glob: str) -> bool:
    """Whether `rule` does not apply to `glob`, although the two may match the same file."""
    *directories, name = glob.split("/")
    if isinstance(rule, NamedFileRule):
        return name.startswith("*.")
    if not isinstance(rule, LenientSecretRule) or any(map(_SECRET_DIRECTORY.search, directories[-1:])):
        return False
    pattern_directory, _, pattern = rule.pattern.partition("(")[2][:-1].rpartition("/")
    if pattern_directory and directories:  # the glob is in the directory that the rule names
        return False
    glob_texts = [
        text for text in _WILDCARDS.split(_DATA_EXTENSION.sub("", name)) if text.strip("_-.") or text == name[0] == "."
    ]
    pattern_texts = filter(None, _WILDCARDS.split(_DATA_EXTENSION.sub("", pattern)))
    has_hidden_name = name.startswith(".") and pattern.startswith(".")
    return not (
        has_hidden_name or any(text in pattern for text in glob_texts) or any(text in name for text in pattern_texts)
    )


def ignores_access(rule: Rule, path: CandidatePath, text: str, program: str) -> bool:
    """Whether `rule` does not apply to `path`, which it matches and which `program` receives as `text`."""
    if isinstance(rule, LenientSecretRule):
        reveals_nothing = program in _PRESENCE_PROGRAMS or _NON_SECRET_ARGUMENT.search(text)
        if path.has_unknown_base or (reveals_nothing and not rule.pattern.endswith("**)")):
            return True
    # A downloaded credential file is at the top of a directory tree, and data sets are usually further down.
    is_top_level = isinstance(rule, NamedFileRule) and re.fullmatch(r"(?:\./|~/(?:Downloads/)?)?[^/]*", text)
    return path.is_glob and not is_top_level and ignores_glob(rule, "/".join(path.segments[-2:]))
