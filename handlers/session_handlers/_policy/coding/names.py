"""Classifies the names that a project chooses itself: those of tasks, scripts, options and variables."""

import re
from functools import lru_cache

_WORD = re.compile(r"e2e|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ROUTINE_WORD = re.compile(
    r"analy[sz]e|assemble|bench(?:marks?)?|biome|black|build|checks?|checkstyle|clippy|codegen|compile|cov|coverage"
    r"|credo|detekt|dialyzer|doctest|e2e|eslint|flake|fmt|format|javadoc|jest|ktlint|lint(?:ers?)?|mypy|phpcs|phpstan"
    r"|phpunit|precommit|prettier|psalm|pyright|pytest|rspec|rubocop|ruff|scalafmt|specs?|spellcheck|spotless|stylelint"
    r"|ksp|kapt|dokka|sorbet|oxlint|swiftlint|shellcheck|golangci|nextest|playwright|cypress"
    r"|tests?|tidy|tsc|kover|jacoco|jar|typecheck|unittest|validate|verify|vet|vitest"
)
# These make a name routine only if it has no other word: `fix` is routine, and `fix-accounts` is not.
_GENERIC_WORD = re.compile(
    r"all|audit|ci|clean|cs|docs?|fix|gen|generate|help|integration|dependencies|vendor|list|mocks?|package|proto|debug|quality|smoke|types?|typing|unit"
    r"|bundle|deps|lib|qa|resources|process|style|wrapper|assets|css|configure|static|analysis"
)
_TEST_FILE = re.compile(r"test_[\w*]+\.py|[\w*]+_(?:tests?|spec)(?:\.py|\.rb)?|.*\.(?:test|spec)\.[cm]?[jt]s")
_RISKY_WORD = re.compile(
    r"(?:re|un|pre|post)?(?:deploy|publish|releas|install|upload|push|provision|migrat|destroy|promot)[a-z]*"
    r"|apply|aws|azure|backup|bump|canary|cdk|cloud|cluster|commit|credentials?|database|db|delete|deliver|distribute"
    r"|docker|drop|email|env|gcp|gh|git|global|helm|heroku|infra|jib|keys?|kube|live|login|merge|netlify|notify|nuke"
    r"|pages|passwords?|prod|production|prune|purge|pypi|remote|remove|reset|restart|restore|rollback|rollout|rotate"
    r"|secrets?|seed|send|ship|sign|sonar|ssh|stage|staging|submit|sudo|sync|tag|terraform|tf|tokens?|vercel|wipe"
)
# In these names, a risky word is a build's configuration or the subject of a test.
_ROUTINE_PHRASE = re.compile(
    r"(?:assemble|bundle|compile|lint|test)Release(?:UnitTest|Kotlin)?$|^build[:-](?:prod|production)$"
    r"|spotlessApply$|^db:(?:generate|test:prepare)$"
    r"|^(?:test|lint)[:_-](?:commit|database|db|env|git|keys?|login|merge|migrations?|pages|sync|tokens?)$"
)
_RISKY_OPTION_WORD = re.compile(
    r"cmd|command|deploy|eval|exec|executable|execute|global|hook|host|key|launcher|linker|live|password|prod|production"
    r"|publish|push|registry|remote|runner|script|secret|shell|ssh|sudo|system|token|upload|wrapper"
)


def _split_words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def has_risky_word(name: str) -> bool:
    return any(map(_RISKY_WORD.fullmatch, _split_words(name)))


@lru_cache(maxsize=256)
def is_routine_task(name: str) -> bool:
    """Whether a task's name says that it builds, tests, lints or formats, and names nothing such as a deployment."""
    if "/" in name or re.search(r"\.(?:[cm]?[jt]sx?|sh|py)$", name):  # some runners also run files
        return is_routine_script(name.rpartition("/")[2]) and not has_risky_word(name)
    if name.startswith(":"):  # Gradle's path of projects
        name = name.rpartition(":")[2]
    name = _ROUTINE_PHRASE.sub("build", name)
    words = _split_words(name)
    return (any(map(_ROUTINE_WORD.fullmatch, words)) or _are_all_routine(words)) and not has_risky_word(name)


def is_routine_script(name: str) -> bool:
    """Whether a file is a test, or has a name such as `run_tests.sh`. This is stricter than for a task."""
    words = [word for word in _split_words(name.partition(".")[0]) if word != "run"]
    return _are_all_routine(words) or bool(_TEST_FILE.fullmatch(name) and not has_risky_word(name))


def _are_all_routine(words: list[str]) -> bool:
    return bool(words) and all(_ROUTINE_WORD.fullmatch(word) or _GENERIC_WORD.fullmatch(word) for word in words)


@lru_cache(maxsize=256)
def is_risky_option(name: str) -> bool:
    """Whether the name of an option that no model lists suggests that it runs a program or reaches a server."""
    return not name.startswith("--no-") and any(map(_RISKY_OPTION_WORD.fullmatch, _split_words(name)))
