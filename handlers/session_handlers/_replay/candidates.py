"""Proposes a narrow allow rule for an escalated call, or none if the call looks as if it needs a person."""

import functools
import re
import shlex
from typing import NamedTuple

from session_router import Call

from .._policy.claude.paths import is_protected
from .._policy.errors import InputTooLargeError
from .._policy.hosts import parse_host
from .._policy.paths import CandidatePath, resolve_path
from .._policy.rule_set import RuleSet
from .._policy.shell import parse_script
from .._policy.shell.programs import READ_ONLY_PROGRAMS, find_unsafe_indexes

_MAX_EXACT_CHARACTERS = 200
# These take any arguments safely enough. `make test *` is left out, because it would allow `make test deploy`.
_SAFE_PREFIX = re.compile(
    r"(?:(?:uv|poetry|pdm|pipenv) run |npx |bunx |(?:pnpm|bundle) exec |python3? -m )?"
    r"(?:pytest|unittest|mypy|pyright|flake8|ruff (?:check|format)|black|eslint|prettier|tsc|jest|vitest|rspec|rubocop)"
    r"|(?:npm|pnpm|yarn|bun)(?: run)? (?:test|lint|build|check|typecheck|format)(?::(?:unit|fix|check|types))?"
    r"|(?:cargo|go|dotnet|swift|mix|bazel|deno) (?:test|build|check|vet|fmt|clippy|lint)|gofmt|golangci-lint run"
    r"|git (?:status|log|diff|show|blame|add|rev-parse|ls-files|merge-base)"
    r"|gh (?:pr|issue|run) (?:view|list|diff|checks)|docker (?:ps|images)|terraform (?:fmt|validate|plan)"
    r"|cd|ls|pwd|wc|echo|which|du|df|stat|sleep|true|test|basename|dirname|tr"
)
_RISKY_PROGRAM = re.compile(
    r"rm|rmdir|shred|dd|mkfs.*|truncate|mv|ln|ch(?:mod|own|grp)|sudo|doas|su|p?kill(?:all)?|reboot|shutdown|systemctl"
    r"|curl|wget|https?|ssh|scp|sftp|rsync|nc|socat|telnet|env|printenv|set|export|source|\.|crontab|mail|sendmail"
    r"|psql|mysql|mongosh|redis-cli|sqlite3|vault|op|pass|gpg|aws|gcloud|az|vercel|netlify|heroku|fly(?:ctl)?|ansible.*"
)
_RISKY_WORD = re.compile(
    r"push|publish|deploy|release|upload|apply|destroy|delete|del|remove|rm|rmi|drop|prune|purge|wipe|clean|clear|reset"
    r"|restore|checkout|rebase|merge|amend|force|hard|migrate|install|uninstall|exec|eval|login|auth|token|secrets?"
    r"|credentials?|passwords?|keys?|prod|production|send|create|update|set|config|post|put|patch|kill|stop|down|api",
    re.IGNORECASE,
)
_INSPECTING_WORD = re.compile(r"get|list|search|read|view|show|find|lookup|describe|status|ps|logs|plan|diff|version")
_PROGRAM_NAME = re.compile(r"[\w./+-]+")
_REMOTE_PROGRAMS = ("docker", "gh", "git", "helm", "kubectl", "terraform")
_INLINE_OPTIONS = ("-", "-c", "-e", "-p", "-r")


class Candidate(NamedTuple):
    rule: str
    keyword: str
    """Text in the tool's name or the JSON input of each call that the rule can allow."""


def propose_rule(call: Call, part: str, rule_set: RuleSet) -> Candidate | None:
    """`part` is the part of `call` that no rule allows."""
    if call.kind != "builtin":
        words = _split_words(call.name)
        is_read_only = any(map(_INSPECTING_WORD.fullmatch, words[:2])) and not any(map(_RISKY_WORD.fullmatch, words))
        is_plain_name = re.fullmatch(r"[\w-]+", call.full_name, re.ASCII)
        return Candidate(call.full_name, call.full_name) if is_read_only and is_plain_name else None
    if not (part.isascii() and part.isprintable()):
        return None
    if call.name == "bash":
        return _propose_command_rule(part, rule_set)
    if call.name == "web_search":
        return Candidate("WebSearch", "web_search")
    if call.name == "web_fetch":
        host = parse_host(part) or ""
        is_public_name = re.fullmatch(r".+\.(?!internal$|local$|localhost$)[a-z]+", host)
        return Candidate(f"WebFetch(domain:{host})", "web_fetch") if is_public_name else None
    return _propose_path_rule(call.name, part, rule_set) if call.name in ("read", "grep", "edit", "write") else None


@functools.cache
def _get_reference_rule_set() -> RuleSet:
    return RuleSet(extends=["coding"], otherwise="escalate")


def _propose_command_rule(text: str, rule_set: RuleSet) -> Candidate | None:
    try:
        script = parse_script(text)
    except InputTooLargeError:
        return None
    if script.unsupported_construct or not script.commands:
        return None
    command = script.commands[0]
    words = [word.text for word in command.words]
    reference = _get_reference_rule_set().explain_call("bash", {"command": text})
    if (reference.rule and reference.verdict != "allow") or any(map(find_unsafe_indexes, script.possible_commands)):
        return None  # it may read a secret, or has an option that runs, deletes or writes
    keyword = max(re.findall(r"\w+", words[0]), key=len, default="")
    for count in range(min(len(words), 4), 0, -1):
        if _SAFE_PREFIX.fullmatch(prefix := " ".join(words[:count])):
            return Candidate(f"Bash({prefix} *)", keyword)
    if words[0] in READ_ONLY_PROGRAMS and _guards_secrets(rule_set):
        return Candidate(f"Bash({words[0]} *)", keyword)
    if not _PROGRAM_NAME.fullmatch(words[0]):
        return None
    if len(text) > _MAX_EXACT_CHARACTERS or not all(word.is_literal for word in command.words):
        return None
    if reference.verdict != "allow" and (command.inner or _is_risky(command.program, words)):
        return None
    return Candidate(f"Bash({shlex.join(words)})", keyword)


def _guards_secrets(rule_set: RuleSet) -> bool:
    """Without rules for secrets, `Bash(cat *)` would let the agent print them."""
    explanations = (rule_set.explain_call("bash", {"command": f"cat {path}"}) for path in (".env", "/root/.ssh/id_rsa"))
    return all(explanation.rule and explanation.verdict != "allow" for explanation in explanations)


def _is_risky(program: str, words: list[str]) -> bool:
    names = _split_words(" ".join(words))
    if program in _REMOTE_PROGRAMS and not any(map(_INSPECTING_WORD.fullmatch, words[1:3])):
        return True
    return (
        any(_RISKY_PROGRAM.fullmatch(word.rpartition("/")[2]) for word in words if word != ".")
        or program == "."
        or any(map(_RISKY_WORD.fullmatch, names))
        or any(word in _INLINE_OPTIONS for word in words[1:2])
        or any(re.match(r"[/~]|\.\.", word) for word in words[1:])
        or (len(words) == 1 and bool(re.fullmatch(r"(?:ba|z)?sh|python[\d.]*|node|ruby|perl", program)))
    )


def _propose_path_rule(tool: str, text: str, rule_set: RuleSet) -> Candidate | None:
    """Propose a top-level directory or file of `workdir` that is not hidden."""
    path = resolve_path(text, rule_set.workdir)
    depth = len(rule_set.workdir)
    if text.startswith("~") or path[:depth] != rule_set.workdir or len(path) == depth:
        return None
    name = path[depth]
    reference = _get_reference_rule_set().explain_call("read", {"file_path": "/".join(path[depth:])})
    if reference.verdict != "allow" or is_protected(CandidatePath(path)) or not re.fullmatch(r"\w[\w.-]*", name):
        return None
    if any(map(_RISKY_WORD.fullmatch, _split_words(name))):
        return None
    suffix = "/**" if len(path) > depth + 1 or tool == "grep" else ""
    return Candidate(f"{tool.title()}(/{'/'.join(['', *path[: depth + 1]])}{suffix})", name)


def _split_words(text: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", text)]
