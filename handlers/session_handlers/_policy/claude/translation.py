"""Merges settings files, and adds what Claude Code's permission mode allows without a rule."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from session_router import Log

from ..commands import CommandPattern
from ..errors import PolicyError
from ..files import MAX_FILE_COUNT
from ..paths import PathPattern, Segments
from ..presets import PRESETS
from ..rules import VERDICTS, Rule, Verdict
from ..settings_rules import SettingsRule
from ..tools import split_pattern
from .commands import confine_pattern, narrow_pattern
from .entries import READ_TOOLS, EntryTranslator, build_path_rule
from .notices import InapplicableEntryError, SettingsNotice
from .paths import Anchors
from .settings_file import SettingsFile

_VERDICTS_BY_MODE: dict[str, Verdict] = {
    "default": "escalate",
    "manual": "escalate",
    "acceptEdits": "escalate",
    "plan": "escalate",
    "auto": "escalate",
    "dontAsk": "deny",
    "bypassPermissions": "allow",
}
_MODE_REMARKS = {
    "auto": "No classifier runs here, so a call that no rule decides is escalated.",
    "plan": "A session cannot leave this mode, so Edit and Write are always denied.",
}
_WRAPPERS = ("builtin", "command", "nice", "nohup", "stdbuf")  # the preset has `time` and `timeout`
_EDITING_PROGRAMS = ("cp", "mkdir", "mv", "rm", "rmdir", "touch")


def translate_settings(paths: Sequence[Path], workdir: Segments, home: Segments | None) -> dict[str, Any]:
    """Return the arguments of a `RuleSet`."""
    if len(paths) > MAX_FILE_COUNT:
        raise PolicyError(f"At most {MAX_FILE_COUNT} settings files can be merged, got {len(paths)}.")
    anchors_by_file = {file: Anchors(workdir, home, file.is_user_file) for file in map(SettingsFile, paths)}
    files = list(anchors_by_file)
    directories = [workdir, *(path for item in anchors_by_file.items() for path in _iter_directories(*item))]
    mode = _select_mode(files)
    managed_files = [file for file in files if file.is_enabled("allowManagedPermissionRulesOnly")]
    rules: dict[Verdict, list[Rule]] = {verdict: [] for verdict in VERDICTS}
    for file, anchors in anchors_by_file.items():
        for verdict, rule in _iter_rules(file, anchors, directories, can_allow=file in (managed_files or files)):
            rules["deny" if verdict == "escalate" and mode == "dontAsk" else verdict].append(rule)
    confines_reads = any(file.is_enabled("blockReadsOutsideWorkingDirectories") for file in files)
    rules["allow"] += _iter_implicit_rules(directories, mode, confines_reads=confines_reads)
    if mode == "plan":
        rules["deny"] += [Rule(tool, reason="Only plan, and change no file.") for tool in ("Edit", "Write")]
    notices = [notice for file in files for notice in file.notices]
    for notice in notices:
        _log_notice(notice)
    return {"otherwise": _VERDICTS_BY_MODE[mode], "notices": notices} | {str(key): rules[key] for key in rules}


def _iter_rules(
    file: SettingsFile, anchors: Anchors, directories: list[Segments], *, can_allow: bool
) -> Iterator[tuple[Verdict, Rule]]:
    translators = {verdict: EntryTranslator(verdict, anchors, directories) for verdict in VERDICTS}
    for verdict, location, entry in file.iter_entries():
        if not entry.strip() or entry.lstrip().startswith(("// ", "# ")):
            continue  # JSON has no other way to write a comment
        try:
            if verdict == "allow" and not can_allow:
                raise InapplicableEntryError("Another file sets allowManagedPermissionRulesOnly.")
            rules = translators[verdict].translate_entry(entry)
        except InapplicableEntryError as error:
            if verdict != "allow":
                raise PolicyError(f"{file.path}: {location}: {entry!r} cannot be enforced. {error}") from None
            file.add_notice(location, entry, "skipped", str(error))
        else:
            if remarks := translators[verdict].remarks:
                file.add_notice(location, entry, "changed", " ".join(remarks))
            yield from ((verdict, rule) for rule in rules)


def _iter_directories(file: SettingsFile, anchors: Anchors) -> Iterator[Segments]:
    for location, text in file.iter_strings("additionalDirectories"):
        try:
            yield anchors.parse_directory(text)
        except InapplicableEntryError as error:
            file.add_notice(location, text, "skipped", str(error))


def _select_mode(files: list[SettingsFile]) -> str:
    can_bypass = not any(file.is_enabled("disableBypassPermissionsMode") for file in files)
    selected_mode = "default"
    for file in files:
        mode = file.get_value("defaultMode")
        if mode is None:
            continue
        if not (isinstance(mode, str) and mode in _VERDICTS_BY_MODE):
            file.add_notice("defaultMode", str(mode), "skipped", f"Use one of: {', '.join(_VERDICTS_BY_MODE)}.")
        elif mode == "bypassPermissions" and not can_bypass:
            file.add_notice("defaultMode", mode, "skipped", "disableBypassPermissionsMode is set.")
        elif mode == "bypassPermissions" and file.is_project_file:
            reason = """Claude Code ignores it in a project's settings. To allow all else, pass otherwise="allow"."""
            file.add_notice("defaultMode", mode, "skipped", reason)
        else:
            selected_mode = mode
            if mode in _MODE_REMARKS:
                file.add_notice("defaultMode", mode, "changed", _MODE_REMARKS[mode])
    return selected_mode


def _iter_implicit_rules(directories: list[Segments], mode: str, *, confines_reads: bool) -> Iterator[Rule]:
    for directory in directories:
        name = "/".join(["/", *directory, "**"])
        paths = [PathPattern((*directory, "**"))]
        yield build_path_rule(f"Read({name})", READ_TOOLS, paths)
        if mode == "acceptEdits":
            yield build_path_rule(f"Edit({name})", ("edit", "write"), paths)
    texts = [split_pattern(rule.pattern)[1] or "" for rule in PRESETS["read_only_shell"]["allow"]]
    texts += [f"{program} *" for program in (*_WRAPPERS, *(_EDITING_PROGRAMS if mode == "acceptEdits" else ()))]
    for text in texts:
        pattern = CommandPattern.parse_pattern(text)
        is_write = pattern.program in _EDITING_PROGRAMS
        if pattern.program == "xargs":  # only without options
            pattern = narrow_pattern(pattern, lambda command: command.inner_index == 1)
        elif is_write or pattern.program == "cd" or confines_reads:
            pattern = confine_pattern(pattern, directories, is_write=is_write)
        if pattern.program != "awk":
            yield SettingsRule(f"Bash({text})", targets=(pattern,))


def _log_notice(notice: SettingsNotice) -> None:
    # Claude Code saves approved commands as allow rules, with any credential in them.
    may_have_secret = notice.key.startswith("allow") and not notice.entry.startswith(("Skill(", "Read(", "Edit("))
    entry = notice.entry.partition("(")[0].partition(" ")[0] if may_have_secret else notice.entry
    Log().warning(
        f"a Claude Code setting is {notice.effect}", file=notice.file, key=notice.key, entry=entry, reason=notice.reason
    )
