"""Finds the commands that other commands run."""

import re
from collections.abc import Callable
from itertools import islice, pairwise, takewhile
from typing import NamedTuple

from msgspec.structs import replace

from .aliases import NON_LAUNCHERS
from .flow import scan_script
from .outputs import estimate_found_paths, estimate_output
from .script import ASSIGNMENT, Command, Directories, Script, Word
from .syntax import KEYWORDS

SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash")
FIND_EXEC_OPTIONS = ("-exec", "-execdir", "-ok", "-okdir")


class _WrapperSyntax(NamedTuple):
    """The supported options, as regular expressions, of a program that runs its remaining arguments."""

    flags: str = ""
    value_options: str = ""
    operand_count: int = 0


_WRAPPERS = {
    "builtin": _WrapperSyntax(),
    "busybox": _WrapperSyntax(),
    "command": _WrapperSyntax("-p"),
    "doas": _WrapperSyntax("-n", "-u"),
    "env": _WrapperSyntax("-i?|--ignore-environment", "-u|--unset"),
    "exec": _WrapperSyntax("-c"),
    "ionice": _WrapperSyntax("-t", "-[cn]"),
    "nice": _WrapperSyntax(r"-\d+", "-n|--adjustment"),
    "nohup": _WrapperSyntax(),
    "setsid": _WrapperSyntax("-[cfw]+"),
    "stdbuf": _WrapperSyntax(value_options="-[ioe]"),
    "sudo": _WrapperSyntax("-[EHnS]+", "-[ug]|--user|--group"),
    "time": _WrapperSyntax("-[pv]"),
    "timeout": _WrapperSyntax("-v|--foreground|--preserve-status", "-[ks]|--kill-after|--signal", operand_count=1),
    "xargs": _WrapperSyntax("-[0rtx]+|--null|--no-run-if-empty", "-[dILnPs]|--max-args|--max-procs"),
}
# These programs run their arguments in ways that this module does not analyze.
_OPAQUE_PROGRAMS = {
    *("alias", "bind", "chroot", "chrt", "compgen", "complete", "csh", "enable", "eval", "fakeroot", "fc", "fish"),
    *("flock", "let", "ltrace", "mapfile", "nsenter", "parallel", "pkexec", "readarray", "runuser", "script"),
    *("setpriv", "sg", "strace", "su", "taskset", "tcsh", "trap", "unbuffer", "unshare", "watch"),
}
# Each program runs a command after one of its marker words, or always if it has none. Deny rules match that command.
_LAUNCHERS = {
    **dict.fromkeys(("bundle", "cargo", "conda", "docker", "docker-compose", "kubectl", "npm"), ("run", "exec")),
    **dict.fromkeys(("pdm", "pipenv", "pipx", "pnpm", "podman", "poetry", "uv", "yarn"), ("run", "exec")),
    **dict.fromkeys(("fd", "fdfind"), ("-x", "-X", "--exec", "--exec-batch")),
    **dict.fromkeys(("npx", "ssh", "uvx", "xvfb-run"), ()),
}
_GIT_LAUNCHERS = {"bisect": ("run",), "rebase": ("-x", "--exec"), "submodule": ("foreach",)}
_GIT_LEADING_OPTIONS = (Word("--no-pager"), Word("-P"), Word("-C"))
_SHELL_LAUNCHERS = ("git", "ssh")  # they pass the launched command to a shell
_PYTHON_PROGRAM = re.compile(r"(pip|python)[\d.]*")
# These variables make bash execute quoted text, or make wildcards match more files.
_BASH_CONTROL_ASSIGNMENT = re.compile(r"(?:BASH_ENV|BASHOPTS|GLOBIGNORE|PROMPT_COMMAND|PS4)\+?=")
# These builtins take variable names. bash runs a substitution in a name's subscript, even if it is quoted.
_NAME_BUILTINS = {"[", "declare", "export", "local", "printf", "read", "readonly", "test", "typeset", "unset", "wait"}
_SUBSCRIPT_SUBSTITUTION = re.compile(r"[^\[]*+\[.*(?:\$\(|`)", re.DOTALL)
_BASH_ONLY_SYNTAX = re.compile(r"&>|\$'|\{")
_SHELL_OPTION = re.compile(r"-[ceulnx]+|-[eux]*o|--(?:login|norc|noprofile|version)")
_AMBIGUOUS_PROGRAM = re.compile(r"=|.\[")  # `env` reads `a.b=1` as a variable, and bash reads `a[ ; ]` as one word
_COMMAND_STRING_OPTION = re.compile(r"-[a-z]*c")
_MAX_PROGRAM_INDEX = 8


def parse_script(text: str, start_directory: str = "/") -> Script:
    """Parse a command line. Raises `InputTooLargeError` if it exceeds a size limit."""
    script = Script(start_directory)
    add_commands(text, script, Directories((start_directory,), is_exact=False))
    return script


def add_commands(text: str, script: Script, directories: Directories | None = None) -> None:
    """Add the commands in `text`, and those that they run, to `script`."""
    start = len(script.commands)
    scan_script(text, script, directories)
    for command in islice(script.commands, start, None):  # grows as scripts within commands are found
        _analyze_command(command, script)


def _analyze_command(command: Command, script: Script) -> None:
    """Add `command`, and the commands that it may run, to `script.possible_commands`."""
    script.possible_commands.append(command)
    first = command.words[0]
    program = command.program
    is_assignment = "=" in first.text and ASSIGNMENT.match(first.text)
    if is_assignment or program in _NAME_BUILTINS:
        if any(_SUBSCRIPT_SUBSTITUTION.match(word.text) for word in command.words):
            script.mark_unsupported("a substitution in a subscript")
        if any(_BASH_CONTROL_ASSIGNMENT.match(word.text) for word in command.words):
            script.mark_unsupported("a variable that changes how bash reads commands")
    if is_assignment:
        _set_inner_command(command, 1, script)
    elif first.is_glob or first.is_unknown or first.text in KEYWORDS or _AMBIGUOUS_PROGRAM.search(first.text):
        script.mark_unsupported("a program whose name is not written out")
        _add_possible_commands(command, script)
    elif handler := _HANDLERS.get(program):
        handler(command, script)
    elif program in _OPAQUE_PROGRAMS:
        _handle_opaque_command(command, script)
    elif python_match := _PYTHON_PROGRAM.fullmatch(program):
        _handle_python(command, script, python_match[1])
    elif program not in NON_LAUNCHERS and "sh" in str(command):
        _add_shell_scripts(command, script, command.words)


def _set_inner_command(command: Command, inner_index: int, script: Script, words: list[Word] | None = None) -> None:
    words = words or command.words[inner_index:]
    if words:
        script.count_work(len(words) // 4)
        command.inner = command.build_subcommand(words)
        command.inner_index = inner_index
        with script.track_depth():
            _analyze_command(command.inner, script)


def _add_possible_commands(command: Command, script: Script) -> None:
    """Treat each of the first few arguments as the possible start of a command."""
    script.count_work(len(command.words))
    end_index = min(len(command.words), _MAX_PROGRAM_INDEX)
    script.possible_commands += (Command(command.words[start:]) for start in range(1, end_index))


def _handle_opaque_command(command: Command, script: Script) -> None:
    script.mark_unsupported(f"this use of `{command.program}`")
    _add_possible_commands(command, script)
    for word in command.words[1:]:
        if " " in word.text:
            scan_script(word.text, script)


def _handle_wrapper(command: Command, script: Script) -> None:
    syntax = _WRAPPERS[command.program]
    words = command.words
    if command.program == "command" and words[1:2] in ([Word("-v")], [Word("-V")]):
        return None
    placeholder = None
    index = 1
    while index < len(words) and words[index].text.startswith("-"):
        option = words[index].text
        index += 1
        if option == "--":
            break
        if re.fullmatch(syntax.flags, option):
            continue
        name, value = option.partition("=")[::2] if option.startswith("--") else (option[:2], option[2:])
        if not re.fullmatch(syntax.value_options, name):
            return _handle_opaque_command(command, script)
        if option == name and index < len(words):
            value = words[index].text
            index += 1
        if name == "-I":
            placeholder = value
        elif placeholder is not None and name in ("-L", "-n", "--max-args"):  # these may cancel `-I`
            return _handle_opaque_command(command, script)
    index += syntax.operand_count
    variables = list(takewhile(lambda word: "=" in word.text, words[index:]))
    if not all(word.is_literal for word in (*words[:index], *variables)):
        return _handle_opaque_command(command, script)
    if command.program == "xargs":
        estimates = estimate_output(command.piped_command, script)
        inner_words = _mark_placeholders(words[index:], placeholder, estimates) or [Word("echo")]
        appended_word = Word("(words from xargs)", is_unknown=True, estimates=estimates)
        return _set_inner_command(command, index, script, inner_words if placeholder else [*inner_words, appended_word])
    if command.program == "env":
        end_index = index + len(variables)
        if end_index == len(words):  # prints the environment
            return None
        assignments = [replace(word, is_assignment=True) for word in words[index:end_index]]
        return _set_inner_command(command, index, script, assignments + words[end_index:])
    return _set_inner_command(command, index, script)


def _mark_placeholders(words: list[Word], placeholder: str | None, estimates: tuple[str, ...]) -> list[Word]:
    if placeholder is None:
        return words
    return [
        Word(word.text, is_unknown=True, estimates=estimates if word == Word(placeholder) else ())
        if placeholder in word.text
        else word
        for word in words
    ]


def _handle_shell(command: Command, script: Script) -> None:
    options = ""
    remaining = command.words[1:]
    while remaining and remaining[0].is_literal and _SHELL_OPTION.fullmatch(remaining[0].text):
        option = remaining[0].text
        options += "" if option.startswith("--") else option
        remaining = remaining[2:] if option.endswith("o") else remaining[1:]
    is_literal = all(word.is_literal for word in command.words[: len(command.words) - len(remaining) + 1])
    if not (remaining and is_literal) or remaining[0].text.startswith(("-", "+", "/dev/", "/proc/")):
        if command.words[1:] != [Word("--version")]:
            _handle_opaque_command(command, script)
            while script.stdin_texts:  # the shell may read its commands from stdin
                scan_script(script.stdin_texts.pop(), script)
    elif "c" in options:
        if command.program != "bash" and (command.program != "sh" or _BASH_ONLY_SYNTAX.search(remaining[0].text)):
            script.mark_unsupported("a script for another shell than bash")
        scan_script(remaining[0].text, script, command.directories)


def _handle_source(command: Command, script: Script) -> None:
    if any(not word.is_literal or word.text.startswith(("/dev/", "/proc/")) for word in command.words[1:3]):
        script.mark_unsupported("a script that is not a named file")


def _handle_find(command: Command, script: Script) -> None:
    exec_words: list[Word] | None = None
    action_index = 0
    for index, word in enumerate([*command.words, Word(";")]):
        if exec_words is None:
            exec_words = [] if word.text in FIND_EXEC_OPTIONS else None
            action_index = index
        elif word.text == ";" or (word.text == "+" and exec_words[-1:] == [Word("{}")]):
            if exec_words:
                script.count_work(len(exec_words) + action_index // 8)
                estimates = estimate_found_paths(command.words[:action_index])
                inner = command.build_subcommand(_mark_placeholders(exec_words, "{}", estimates))
                if command.words[action_index].text.endswith("dir"):
                    inner.directories = None
                script.commands.append(inner)
            exec_words = None
        else:
            exec_words.append(word)


def _handle_git(command: Command, script: Script) -> None:
    """Treat `git --no-pager -C src status` as `cd src` and `git status`."""
    git, *remaining = command.words
    cd_commands = []
    while len(remaining) > 1 and remaining[0] in _GIT_LEADING_OPTIONS:
        if remaining.pop(0).text == "-C":
            cd_commands.append(command.build_subcommand([Word("cd"), remaining.pop(0)]))
    for cd_command in cd_commands[1:]:  # each is relative to the one before
        cd_command.directories = None
    if len(remaining) + 1 < len(command.words) and all(cd_command.words[1].is_literal for cd_command in cd_commands):
        command.equivalent_commands = [*cd_commands, Command([git, *remaining], source=command.source)]
        script.possible_commands += command.equivalent_commands
    if remaining and (markers := _GIT_LAUNCHERS.get(remaining[0].text)):
        _add_launched_commands(command, script, markers)


def _handle_launcher(command: Command, script: Script) -> None:
    if command.program == "uv" and command.words[1:2] == [Word("pip")]:
        script.possible_commands.append(Command(command.words[1:]))
    else:
        _add_launched_commands(command, script, _LAUNCHERS[command.program])


def _add_launched_commands(command: Command, script: Script, markers: tuple[str, ...]) -> None:
    """Add the commands after the first of `markers` as possible commands, which need no allow rule."""
    start = next((index for index, word in enumerate(command.words) if not markers or word.text in markers), None)
    if start is None:
        return
    words = command.words[start:]
    _add_possible_commands(Command(words), script)
    _add_shell_scripts(command, script, words)


def _add_shell_scripts(command: Command, script: Script, words: list[Word]) -> None:
    """Add the scripts in `words` that `command` passes to a shell."""
    follows_shell = False
    for previous, word in pairwise(words):
        follows_shell = follows_shell or previous.text.rpartition("/")[2] in (*SHELLS, "npx")
        is_command_string = follows_shell and _COMMAND_STRING_OPTION.fullmatch(previous.text)
        if is_command_string or (command.program in _SHELL_LAUNCHERS and " " in word.text):
            _add_launched_script(word.text, script)


def _add_launched_script(text: str, script: Script) -> None:
    """Parse `text`, and add its commands to `script.possible_commands` only, so that they need no allow rule."""
    command_count = len(script.commands)
    dynamic_construct = script.dynamic_construct
    variable_count = len(script.environment_variables)
    with script.track_depth():
        scan_script(text, script)
        while len(script.commands) > command_count:
            _analyze_command(script.commands.pop(), script)
    script.dynamic_construct = dynamic_construct
    del script.environment_variables[variable_count:]


def _handle_python(command: Command, script: Script, name: str) -> None:
    """Add `pip` as a possible command for `pip3` and `python -m pip`, and likewise for other modules."""
    arguments = command.words[1:]
    if name != command.program:
        script.possible_commands.append(Command([Word(name), *arguments]))
    if name == "python" and Word("-m") in arguments[:-1]:
        script.possible_commands.append(Command(arguments[arguments.index(Word("-m")) + 1 :]))
    elif name == "python" and arguments and (module := re.fullmatch(r"-m(.+)", arguments[0].text)):
        script.possible_commands.append(Command([replace(arguments[0], text=module[1]), *arguments[1:]]))


def _handle_shopt(command: Command, script: Script) -> None:
    if any(not word.is_literal or word.text in ("dotglob", "nocaseglob") for word in command.words):
        script.mark_unsupported("an option that makes wildcards find more")


def _handle_hash(command: Command, script: Script) -> None:
    if command.words[1:] != [Word("-r")]:  # `hash -p` gives a program another name
        _handle_opaque_command(command, script)


_HANDLERS: dict[str, Callable[[Command, Script], None]] = {
    **dict.fromkeys(_WRAPPERS, _handle_wrapper),
    **dict.fromkeys(SHELLS, _handle_shell),
    **dict.fromkeys(_LAUNCHERS, _handle_launcher),
    **dict.fromkeys(("source", "."), _handle_source),
    "find": _handle_find,
    "git": _handle_git,
    "hash": _handle_hash,
    "shopt": _handle_shopt,
}
