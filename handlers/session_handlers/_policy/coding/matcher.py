"""Checks one command against the model of its program."""

import re
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NoReturn

from msgspec.structs import replace

from ..errors import NotAllowedError, quote_text
from ..paths import Segments
from ..shell import Command, Word
from ..shell.programs import find_unsafe_indexes
from ..shell.script import ASSIGNMENT, MAX_DEPTH, NUMBER_ESTIMATE, Directories
from ..shell.variables import is_harmless_assignment, is_sensitive_variable
from .arguments import Arguments, Option, apply_estimates, split_arguments, split_before_subcommand
from .models import Form, ProgramNode, load_programs
from .names import has_risky_word, is_risky_option, is_routine_script, is_routine_task
from .workspace import Workspace, resolve_paths

_SYSTEM_TOOLCHAIN = "system"
_SYSTEM_PROGRAM = re.compile(
    r"(?:/usr(?:/local(?:/go|/cargo)?|/lib/jvm/\w[\w.-]*)?|/opt/homebrew(?:/opt/\w[\w.@-]*)?|(?:~|\$HOME|/root|/home/\w+)"
    r"/(?:go|flutter|\.(?:bun|cargo|deno|foundry|local|pub-cache|nvm/versions/node/v[\d.]+)))?/bin"
    r"|(?:~|\$HOME|/root|/home/\w+)/\.(?:dotnet(?:/tools)?|(?:asdf|pyenv|rbenv|local/share/mise)/shims)"
)
_SEARCH_PATH_ASSIGNMENT = re.compile(rf"PATH=(?:(?:\$PATH|{_SYSTEM_PROGRAM.pattern})(?::(?!$)|$))+")
_TOOLCHAIN_ASSIGNMENT = re.compile(
    r"(?:JAVA_HOME|ANDROID_(?:HOME|SDK_ROOT)|DOTNET_ROOT)=(?:/usr/(?:lib|share)|/opt|/Library/Java"
    r"|(?:~|\$HOME|/root|/home/\w+)/(?:\.sdkman|\.jdks|\.dotnet|Android|Library/Android))(?:/\w[\w.@+-]*)*"
    r"|(?:CC|CXX)=(?:gcc|g\+\+|clang(?:\+\+)?)(?:-\d+)?"
)
# These are routine if the value is a path in the workspace or a server in the sandbox.
_PROJECT_ASSIGNMENT = re.compile(
    r"(?:PYTHONPATH|MYPYPATH|TMPDIR|GO(?:MOD)?CACHE|CARGO_TARGET_DIR|UV_CACHE_DIR)="
    r"|(?:TEST_)?(?:DATABASE|REDIS|BASE)_URL=[\w+]+://"
)
_DISPOSABLE_DIRECTORY_VARIABLES = ("TMPDIR", "CARGO_TARGET_DIR")  # as in `rm -r $TMPDIR/a` and `cargo clean`
_PROJECT_PROGRAM = re.compile(r"(?:.*/)?(?:node_modules/\.bin|\.?venv/bin|vendor/bin)|(?:\./)?bin|\.\.?")
_VERSION_SUFFIX = re.compile(r"(?<=^python)3[\d.]*$|(?<=^pip)3[\d.]*$|(?<=.)@(?:latest|\d[\d.]*)$")
_INFORMATION_OPTIONS = ("--help", "--version")
_PROJECT_KINDS = ("project", "task", "tasks", "arguments", "script", "command")
_PROTECTED_STEMS = "git|claude|codex|cursor|gemini|mcp"  # of the hidden files that `Workspace.is_writable` may refuse
# A path that may not be writable, at the start of an argument or after a delimiter or a short option.
_ESCAPING_PATH = re.compile(
    rf"(?:^-\w|^|[=:,@])((?:[/~]|[^=:,@]*(?:\.\.(?!\.)|\.(?:{_PROTECTED_STEMS})\b|\.[*?\[]))[^=:,]*)"
)
_LOCAL_URL = re.compile(
    r"(?<![\w+])[\w+]++://(?:(?:\w+(?::\w+)?@)?(?:localhost|127\.0\.0\.1)(?::\d+)?(?:/[\w/-]*)?|/:memory:)$"
)
_NON_PROJECT_ARGUMENT = re.compile(r"[\s;`]|\$\(|://|(?:^|=|settings\.)(?:prod|production|staging)$|\w@[\w.-]+:")
# A simple option or relative path, which `_ESCAPING_PATH` and `_NON_PROJECT_ARGUMENT` cannot match.
_PLAIN_ARGUMENT = re.compile(
    r"(?!prod|staging)(?:[A-Za-z0-9_-]++(?:=[0-9]++)?"
    rf"|(?:\./)?(?:[A-Za-z0-9_][A-Za-z0-9_-]*+/)*+(?:\.\.\.|[\w-]*+(?:\.(?!{_PROTECTED_STEMS}|prod|staging)\w++)*+))"
)
_OPTION_GLOB = re.compile(r"[*?]+(?![^/]*(?:/|\.\w+$))|\[(?!0-9)")  # may expand to a name such as `--exec=x`
_TEST_OPERATOR = re.compile(r"-[defhnrswxzL]|[=!]?=|=~|-(?:eq|ne|[lg][te])")
_PATTERN_OPTION = re.compile(r"-[ef]|--file|--reg(?:e|ex|exp)?")
_MAX_SUGGESTED_COMMANDS = 20

_get_text = attrgetter("text")
_MISSING_VALUE = Word("")
_MERGE_ADVICE = "would also receive hidden files such as .git and .claude. Copy the files by name."
_WORKSPACE_ADVICE = "Use a path in the workspace or in /tmp."


class ProgramMatcher:
    """Raises `NotAllowedError`, with advice, for anything that is not routine work in `workspace`."""

    def __init__(self, workspace: Workspace, directories: Directories | None) -> None:
        self._workspace = workspace
        self._directories = directories.paths if directories else ()
        self._is_directory_exact = bool(directories and directories.is_exact)
        self._launch_count = 0

    def check_command(self, command: Command) -> None:
        """Check `command` itself. If it wraps another, the caller must check that one."""
        first = command.words[0]
        if first.is_assignment:
            self._check_assignment(first)
        else:
            self._check_words(apply_estimates(command.words), is_wrapping=command.inner is not None)
        if (first.is_assignment or first.text in ("cd", "export")) and not command.is_in_subshell:
            self._check_persistent_state(command)

    def check_file(self, word: Word, *, is_write: bool) -> None:
        for estimated_word in apply_estimates([word]):
            (self._require_writable if is_write else self._require_readable)(estimated_word)

    def _check_persistent_state(self, command: Command) -> None:
        """The shell persists between calls, so refuse a state that would invalidate the check of a later call."""
        if command.program == "cd":
            advice = "may not be the directory of later calls. Use a subshell, as in `(cd /full/path && ls)`."
            for word in apply_estimates(command.words[1:]):
                self._require_paths(word, self._workspace.is_start_directory, advice)
        elif any(word.text.startswith("IFS=") for word in command.words) and (
            command.program == "export" or all(word.is_assignment for word in command.words)
        ):
            _refuse("`IFS` would change how later calls are split into words. Set it for one command only.")

    def _check_words(self, words: list[Word], *, is_wrapping: bool = False, toolchain: str | None = None) -> None:
        """`toolchain` is None for a command that the shell runs, and "" for one of any development tool."""
        first, *arguments = words
        node = self._find_program(first)
        if not (node and first.is_literal):
            return self._check_script(words)
        if toolchain is not None and (node.toolchain == _SYSTEM_TOOLCHAIN or toolchain not in ("", node.toolchain)):
            raise NotAllowedError(f"Run {quote_text(first.text)} directly.")
        node, arguments = self._find_subcommand(node, arguments)
        if len(arguments) == 1 and arguments[0].text in _INFORMATION_OPTIONS:
            return None
        errors = []
        directories = self._directories
        for form in node.forms:
            try:
                if form.model.operands != "subcommand":
                    return self._check_form(node, form, arguments, is_wrapping=is_wrapping)
            except NotAllowedError as error:
                errors.append(form.model.advice or error.advice)
                self._directories = directories
        raise NotAllowedError(errors[0] if errors else _suggest_subcommands(node))

    def _find_program(self, word: Word) -> ProgramNode | None:
        programs = load_programs()
        if node := programs.get(word.text) or programs.get(_VERSION_SUFFIX.sub("", word.text)):
            return node
        directory, _, name = word.text.rpartition("/")
        node = programs.get(_VERSION_SUFFIX.sub("", name))
        if not node or _SYSTEM_PROGRAM.fullmatch(directory):
            return node
        if node.toolchain == _SYSTEM_TOOLCHAIN or not _PROJECT_PROGRAM.fullmatch(directory):
            return None
        self._require_writable(word)
        return node

    def _find_subcommand(self, node: ProgramNode, arguments: list[Word]) -> tuple[ProgramNode, list[Word]]:
        """Return the longest subcommand that `arguments` names, and the arguments after it."""
        while node.children and arguments:
            options: list[Option] = []
            remaining = arguments
            if arguments[0].text not in node.children and node.forms:
                options, remaining = split_before_subcommand(arguments, node)
            is_known = not options or all(
                option.role not in (None, "trailing", "unsafe") and option.name != "--" for option in options
            )
            if not (is_known and remaining and remaining[0].is_literal and remaining[0].text in node.children):
                break
            if options:
                self._check_options(options, node.forms[0])
            node = node.children[remaining[0].text]
            arguments = remaining[1:]
        return node, arguments

    def _check_form(self, node: ProgramNode, form: Form, words: list[Word], *, is_wrapping: bool) -> None:
        model = form.model
        kind = model.operands
        if form.accepts_any_option and (kind in ("text", "list") or (kind == "read" and _has_only_counts(words))):
            return None
        if kind == "wrapper":
            return None if is_wrapping else _refuse("It runs no command that can be checked. Name the command.")
        if kind == "variables":
            return self._check_variables(split_arguments(words, form))
        if model.check:
            self._check_unsafe_arguments(node, form, words)
        if kind == "text" and model.pattern is None and not model.unsafe:
            return None
        arguments = split_arguments(words, form, stops_at_operand=model.leading or kind == "command")
        options = arguments.options
        operands = arguments.operands
        for word in words if model.reject else ():
            if re.search(model.reject, word.text):
                _refuse_argument(word)
        if model.require and set(model.require.split()).isdisjoint(option.name for option in options):
            _refuse(f"Add one of these options: {model.require}.")
        if options:
            self._check_options(options, form)
        for word in operands:
            if word.is_unknown and (kind != "list" or form.guarded_options or model.pattern is not None):
                _refuse(f"The value of {quote_text(word.text)} is not known. Write it out.")
            if word.is_glob and form.guarded_options and not model.wildcards and _OPTION_GLOB.match(word.text):
                _refuse(f"{quote_text(word.text)} may expand to an option. Start it with ./")
        if model.pattern is not None and not re.fullmatch(model.pattern, " ".join(map(_get_text, operands)), re.DOTALL):
            _refuse(f"These operands of `{node.name}` are not routine. Try another way.")
        if kind in _PROJECT_KINDS:
            return self._check_project_arguments(form, words, arguments)
        return self._check_paths(form, arguments)

    def _check_unsafe_arguments(self, node: ProgramNode, form: Form, words: list[Word]) -> None:
        """Apply the program's own finder, except to the options that the model lists."""
        # A glob such as `*.py` is taken to name files, which are not named like options.
        words = [replace(word, text=f"./{word.text}") if _is_file_glob(word) else word for word in words]
        command = Command([Word(node.name), *words])
        for index in find_unsafe_indexes(command):
            word = command.words[index]
            if not word.is_literal and _is_inert_value(command, index):
                continue
            if word.text not in form.roles:
                _refuse_argument(word)

    def _check_options(self, options: list[Option], form: Form) -> None:
        for option in options:
            if option.role == "unsafe" or (option.role is None and form.model.strict):
                _refuse_argument(option.word)
            if option.word.is_unknown and not (option.word.is_single and option.role == "values"):
                _refuse(f"The value of {quote_text(option.word.text)} is not known. Write it out.")
            value = option.value or _MISSING_VALUE
            expected_value = form.expected_values.get(option.name)
            if expected_value and (value.is_unknown or not re.fullmatch(expected_value, value.text, re.DOTALL)):
                _refuse(f"{quote_text(value.text)} is not a routine value of `{option.name}`. Try another way.")
            if option.value and option.role == "directory":
                self._directories = tuple("/" + "/".join(path) for path in self._resolve_word(option.value))
        for option in options:
            if option.value and option.role == "reads":
                self._require_readable(option.value)
            elif option.value and option.role == "writes" and option.value.text != "-":
                self._require_writable(option.value)

    def _check_paths(self, form: Form, arguments: Arguments) -> None:
        options = arguments.options
        operands = arguments.operands
        match form.model.operands:
            case "read":
                self._check_each(self._require_readable, operands)
            case "search" | "edit" as kind:
                has_pattern_option = any(_PATTERN_OPTION.fullmatch(option.name) for option in options)
                has_pattern_operand = not has_pattern_option and all(word.is_literal for word in operands[:1])
                require = self._require_readable if kind == "search" else self._require_writable
                has_suffix = kind == "edit" and operands[:1] == [Word("")]  # as in `sed -i ''`
                self._check_each(require, operands[has_pattern_operand + has_suffix :] or [Word(".")])
            case "write":
                self._check_each(self._require_writable, operands)
            case "copy" | "move" as kind:
                # An estimated operand may expand to no word, which makes an earlier one the target.
                has_clear_target = all(word.is_literal or word.is_single for word in operands[-1:])
                self._check_each(self._require_writable, operands[-1:] if has_clear_target else operands)
                self._check_each(self._require_readable if kind == "copy" else self._require_movable, operands[:-1])
                for source in operands[:-1]:
                    if source.text.rstrip("/").endswith(".") or any(option.name == "-T" for option in options):
                        self._require_paths(operands[-1], self._workspace.is_mergeable, _MERGE_ADVICE)
                    self._check_copy_target(source, operands[-1], is_move=kind == "move")
            case "remove":
                self._check_each(self._require_removable, operands)

    def _check_copy_target(self, source: Word, target: Word, *, is_move: bool) -> None:
        """Check the path that `source` gets if `target` is a directory."""
        if is_move or not (target.text == "-" or target.text.startswith("/dev/")):  # `mv` would replace a device
            name = source.text.rstrip("/").rpartition("/")[2]
            self._require_writable(replace(target, text=f"{target.text.rstrip('/')}/{name}"))

    def _check_project_arguments(self, form: Form, words: list[Word], arguments: Arguments) -> None:
        model = form.model
        options = arguments.options
        operands = arguments.operands
        if not self._workspace.contains_directories(self._directories):
            _refuse("It may run outside the workspace. Start the command with `cd` and a full path in the workspace.")
        if options and model.operands in ("task", "arguments", "script", "command"):
            leading_options = split_arguments(words, form, stops_at_operand=True).options
            for option in leading_options:  # the operand may be this option's value
                if option.role in (None, "trailing") and ("=" not in option.word.text or model.operands != "task"):
                    _refuse_argument(option.word)
        if model.operands == "command":
            self._launch_count += 1
            if not operands or self._launch_count > MAX_DEPTH:
                _refuse("Name one tool for it to run.")
            return self._check_words(operands, toolchain=model.toolchain)
        for option in options:
            if option.role is None and len(option.name) > 2 and is_risky_option(option.name):
                _refuse_argument(option.word)
        for word in [*operands, *dict.fromkeys([option.word for option in options if option.role in (None, "flags")])]:
            if not (model.ignore and re.fullmatch(model.ignore, word.text)):
                self._check_project_argument(word)
        if model.operands == "script":
            self._require_routine_script(operands[0] if operands else Word("-"))
            self._check_tasks([word for word in operands[1:] if has_risky_word(word.text)])
        elif model.operands != "project":
            tasks = operands[model.skip :]
            if model.skip and tasks[:1] == [Word("run")]:
                del tasks[0]
            self._check_tasks(tasks if model.operands == "tasks" else tasks[:1])
            if model.operands == "arguments":
                self._check_tasks([word for word in tasks if has_risky_word(word.text) or "=" in word.text])
        return None

    def _check_tasks(self, operands: list[Word]) -> None:
        for word in operands:
            if ASSIGNMENT.match(word.text):
                self._check_assignment(word)
            elif not (word.text in (NUMBER_ESTIMATE, *"123456789") or (word.is_literal and is_routine_task(word.text))):
                _refuse(f"{quote_text(word.text)} is not named like a task that builds, tests, lints or formats.")

    def _check_project_argument(self, word: Word) -> None:
        if _PLAIN_ARGUMENT.fullmatch(word.text):
            return
        text = _LOCAL_URL.sub("", word.text) if "://" in word.text else word.text
        if _NON_PROJECT_ARGUMENT.search(text):
            _refuse(f"{quote_text(word.text)} may name a command or a server. Leave it out.")
        for path in _ESCAPING_PATH.findall(text):
            self._require_writable(Word(path))

    def _check_script(self, words: list[Word]) -> None:
        """Check a program that has no model, such as `./scripts/test.sh`."""
        if "/" not in words[0].text or self._launch_count:
            _refuse(f"{quote_text(words[0].text)} is not a known development tool. Use the project's own tasks.")
        self._check_words([Word("bash"), *words])

    def _require_routine_script(self, word: Word) -> None:
        *directories, name = word.text.split("/")
        is_routine = is_routine_script(name) and not has_risky_word("/".join(directories[-2:]))
        if not is_routine:
            _refuse(f"{quote_text(word.text)} is not named like a script that builds, tests, lints or formats.")
        workdirs = self._workspace.workdirs
        self._require_paths(
            word, lambda path: any(path[: len(root)] == root for root in workdirs), "is not in the project."
        )

    def _check_variables(self, arguments: Arguments) -> None:
        if not arguments.operands or any(option.role is None for option in arguments.options):
            _refuse("The environment may hold secrets. Name one variable, with no option.")
        for word in arguments.operands:
            self._check_assignment(word if "=" in word.text else replace(word, text=f"{word.text}=1"))

    def _check_assignment(self, word: Word) -> None:
        name = word.text.partition("=")[0]
        if not ASSIGNMENT.match(word.text):
            _refuse_argument(word)
        if _SEARCH_PATH_ASSIGNMENT.fullmatch(word.text) or _TOOLCHAIN_ASSIGNMENT.fullmatch(word.text):
            return
        for estimated_word in apply_estimates([word]):
            if is_harmless_assignment(estimated_word.text) and not estimated_word.is_unknown:
                continue
            is_project_setting = _PROJECT_ASSIGNMENT.match(estimated_word.text)
            if estimated_word.is_unknown or (
                (has_risky_word(name) or is_sensitive_variable(name)) and not is_project_setting
            ):
                _refuse(f"The variable {quote_text(name)} can change what a program does. Leave it out.")
            self._check_project_argument(estimated_word)
            if name in _DISPOSABLE_DIRECTORY_VARIABLES:
                path = f"{estimated_word.text.partition('=')[2]}/file"
                self._require_paths(Word(path), self._workspace.is_removable, f"may be deleted. Set {name} to /tmp.")

    def _resolve_word(self, word: Word) -> list[Segments]:
        paths = [] if word.is_unknown else resolve_paths(word.text, self._directories)
        if paths and ".." in word.text and not self._is_directory_exact:
            paths += self._workspace.list_escaping_paths(word.text, self._directories)
        return paths or _refuse(f"The location of {quote_text(word.text)} is not known. Write its full path.")

    def _check_each(self, require: Callable[[Word], None], words: Iterable[Word]) -> None:
        for word in words:
            if word.text != "-":
                require(word)

    def _require_paths(self, word: Word, predicate: Callable[[Segments], bool], description: str) -> None:
        if not all(map(predicate, self._resolve_word(word))):
            if word.text.startswith("..") and not self._is_directory_exact:
                description = "depends on the directory in which an earlier call left the shell. Write its full path."
            _refuse(f"{quote_text(word.text)} {description}")

    def _require_readable(self, word: Word) -> None:
        self._require_paths(word, self._workspace.is_readable, "may hold secrets, so go on without it.")

    def _require_writable(self, word: Word) -> None:
        self._require_paths(word, self._workspace.is_writable, f"may not be changed. {_WORKSPACE_ADVICE}")

    def _require_movable(self, word: Word) -> None:
        self._require_paths(word, self._workspace.is_movable, f"may not be moved. {_WORKSPACE_ADVICE}")

    def _require_removable(self, word: Word) -> None:
        advice = "may hold uncommitted work. Use `git rm` for a tracked file, or move it to /tmp."
        self._require_paths(word, self._workspace.is_removable, advice)


def _has_only_counts(words: list[Word]) -> bool:
    """The fast path for the most common end of a pipeline, as in `head -20`."""
    return all(word.text[1:].isdecimal() and word.text[0] == "-" for word in words)


def _is_file_glob(word: Word) -> bool:
    return word.is_glob and word.text[0] == "*" and not _OPTION_GLOB.match(word.text)


def _is_inert_value(command: Command, index: int) -> bool:
    """Whether the glob or unknown word at `index` is in a position where it cannot be an option."""
    word = command.words[index]
    previous_words = command.words[1:index]
    if command.program == "printf":
        return bool(previous_words) and previous_words[0].is_literal and previous_words[0].text != "--"
    if command.program in ("[", "test"):
        operators = [other for other in command.words[index - 1 : index + 2] if other.is_literal]
        return word.is_single and any(_TEST_OPERATOR.fullmatch(other.text) for other in operators)
    return False


def _refuse(advice: str) -> NoReturn:
    raise NotAllowedError(advice)


def _refuse_argument(word: Word) -> NoReturn:
    _refuse(f"{quote_text(word.text)} is not part of its routine use. Leave it out.")


def _suggest_subcommands(node: ProgramNode) -> str:
    advice = node.forms[0].model.advice if node.forms else ""
    names = ", ".join([name for name in node.children if len(name) > 2][:_MAX_SUGGESTED_COMMANDS])
    return advice or (f"The routine subcommands of `{node.name}` include {names}." if names else "Try another way.")
