"""Walks a syntax tree in execution order, to expand each command with the state in which it may run."""

import re
from itertools import pairwise, takewhile
from typing import cast

from msgspec.structs import replace

from .outputs import estimate_output
from .scanner import build_tree
from .script import ASSIGNMENT, NUMBER_ESTIMATE, Command, Directories, Redirect, Script, Word
from .state import HOME_ESTIMATE, MAX_ESTIMATE_COUNT, OPAQUE_STATE, State, Value, join_states
from .syntax import (
    Arithmetic,
    Block,
    Node,
    Part,
    RawWord,
    Redirection,
    SimpleCommand,
    Substitution,
    Template,
    Text,
    Variable,
)
from .templates import expand_parts, join_parts

_MAX_UNROLLED_WORD_COUNT = 400
"""The limit on the words that unrolling adds to one script. Past it, a loop's variable is unknown."""

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_ENVIRONMENT_ESTIMATES = {"HOME": HOME_ESTIMATE, "TMPDIR": "/tmp", "$": NUMBER_ESTIMATE, "RANDOM": NUMBER_ESTIMATE}
_STREAM_DEVICES = (Word("/dev/null"), Word("/dev/stdout"), Word("/dev/stderr"))
_ARITHMETIC_OPERATORS = ("-eq", "-ne", "-lt", "-le", "-gt", "-ge")
# These builtins can change variables or the working directory in ways that this module does not follow.
_OPAQUE_BUILTINS = {
    *(".", "alias", "builtin", "declare", "enable", "eval", "fc", "getopts", "let", "local", "mapfile", "popd"),
    *("pushd", "readarray", "readonly", "shopt", "source", "trap", "typeset"),
}
_STATE_BUILTINS = {
    *_OPAQUE_BUILTINS,
    *("break", "cd", "command", "continue", "exit", "export", "printf", "read", "set", "time", "unset", "wait"),
}
_NEUTRAL_BUILTIN = re.compile(
    r"set(?: [-+](?:[euxv]*o (?:pipefail|errexit|nounset|xtrace)|[euxv]+))*|wait|command -[vV] .*|printf [^-].*"
    r"|(?:source|\.) (?:[\w./-]*bin/activate|~/\.cargo/env)",
    re.DOTALL,
)


type _Result = tuple[State | None, State | None]
"""The states after a node succeeds, and after it fails."""


def scan_script(text: str, script: Script, directories: Directories | None = None) -> None:
    """Add the commands and redirects in `text`, which starts in one of `directories`, to `script`."""
    _Interpreter(script).run_list(build_tree(text, script), State(directories, {}))


class _Interpreter:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._jump_state: State | None = None  # covers every `break` and `continue` so far
        self._last_command: Command | None = None  # the last node, if it was a simple command
        self._unrolled_word_count = 0

    def run_list(self, nodes: list[Node], state: State | None, piped_command: Command | None = None) -> _Result:
        """Run `nodes`. The first of them reads the output of `piped_command`."""
        list_state = state
        success = failure = state
        skipped_success = skipped_failure = None  # the states in which `||` or `&&` skips the current pipeline
        branch_state = None  # covers the end of each earlier section of an `if` or a `while`
        is_status_unclear = False
        for node in nodes:
            if not isinstance(node, str):
                success, failure = self._run_node(node, state or OPAQUE_STATE, piped_command)
                if is_status_unclear and not (success is failure is state):
                    success = failure = join_states(state, join_states(success, failure))
                if skipped_success or skipped_failure or not state:
                    success = join_states(state and success, skipped_success)
                    failure = join_states(state and failure, skipped_failure)
                piped_command = None
            elif node in ("|", "|&", "!"):
                is_status_unclear = True
                piped_command = self._last_command if node == "|" else None
            elif node in ("&&", "||"):
                is_status_unclear = False
                state = success if node == "&&" else failure
                skipped_success = success if node == "||" else None
                skipped_failure = failure if node == "&&" else None
            else:
                is_status_unclear = False
                if node == "&":
                    success = failure = list_state
                state = join_states(success, failure)
                if node.isalpha():
                    branch_state = join_states(branch_state, state)
                    state = success = failure = branch_state
                list_state = state
                skipped_success = skipped_failure = None
        if branch_state:
            return join_states(success, branch_state), join_states(failure, branch_state)
        return success, failure

    def _run_node(self, node: SimpleCommand | Block, state: State, piped_command: Command | None) -> _Result:
        if node.redirections and any("<" in redirection.operator for redirection in node.redirections):
            piped_command = None
        if isinstance(node, SimpleCommand):
            success, failure = self._run_command(node, state, piped_command)
        else:
            self._add_redirects(node.redirections, state, "")
            with self._script.track_depth():
                success, failure = self._run_block(node, state, piped_command)
            self._last_command = None
        # A command does not run if one of its redirections fails.
        return success, join_states(failure, state) if node.redirections else failure

    def _run_block(self, block: Block, state: State, piped_command: Command | None) -> _Result:
        if block.keyword in ("{", "if"):
            return self.run_list(block.body, state)
        final_state: State | None = state
        if block.keyword == "(":
            self._run_subshell(block.body, state)
        elif block.keyword == "for":
            final_state = self._run_for_loop(block, state)
        else:
            final_state = self._repeat_body(block.body, state, piped_command=piped_command)
        return final_state, final_state

    def _run_subshell(self, nodes: list[Node], state: State) -> None:
        command_count = len(self._script.commands)
        self.run_list(nodes, state)
        for command in self._script.commands[command_count:]:
            command.is_in_subshell = True

    def _run_for_loop(self, block: Block, state: State) -> State | None:
        words = self._expand_words(block.words, state)
        self._script.loop_words += words[2:]
        if words[1:2] != [Word("in")] or not (isinstance(block.words[0], Word) and _NAME.fullmatch(words[0].text)):
            self._script.mark_unsupported("a loop without a list")
            return self._repeat_body(block.body, OPAQUE_STATE)
        name = words[0].text
        self._script.loop_variables.append(name)
        items = words[2:]
        added_word_count = _count_words(block.body) * len(items)
        is_known = bool(items) and all(item.is_literal and not item.text.startswith("~") for item in items)
        if is_known and self._unrolled_word_count + added_word_count <= _MAX_UNROLLED_WORD_COUNT:
            self._unrolled_word_count += added_word_count
            for item in items:
                result = self.run_list(block.body[2:], state.set_variable(name, Value(item.text)))
                state = join_states(join_states(*result), self._jump_state) or state
            return state
        choices = [item.estimates if item.is_unknown else (item.text,) for item in items]
        estimates = tuple(dict.fromkeys(text for texts in choices for text in texts))
        value = Value(estimates=estimates if all(choices) and len(estimates) <= MAX_ESTIMATE_COUNT else ())
        return self._repeat_body(block.body, state, loop_variable=(name, value))

    def _repeat_body(
        self,
        body: list[Node],
        state: State,
        *,
        loop_variable: tuple[str, Value] | None = None,
        piped_command: Command | None = None,
    ) -> State:
        """Run a loop's body until `state` covers the start and the end of every iteration."""
        command_count = len(self._script.commands)
        redirect_count = len(self._script.redirects)
        while True:
            result = self.run_list(body, state.set_variable(*loop_variable) if loop_variable else state, piped_command)
            next_state = join_states(state, join_states(join_states(*result), self._jump_state)) or state
            if next_state == state:
                return state
            state = next_state if next_state.directories == state.directories else replace(next_state, directories=None)
            self._script.count_work(_count_words(body))
            del self._script.commands[command_count:]
            del self._script.redirects[redirect_count:]

    def _run_command(self, node: SimpleCommand, state: State, piped_command: Command | None) -> _Result:
        assignments: list[Word] = []
        assigned_state = state
        if node.is_conditional:
            words = self._expand_conditional(node.words, state)
        elif Template not in map(type, node.words):  # the fast path
            words = cast("list[Word]", node.words)
        else:
            for template in takewhile(_is_assignment, node.words):
                assignments.append(self._expand_assignment(template, assigned_state))
                assigned_state = _apply_assignment(assignments[-1], assigned_state)
            words = self._expand_words(node.words[len(assignments) :], state)
        if words and "=" in words[0].text and ASSIGNMENT.match(words[0].text):
            self._script.mark_unsupported("a program whose name is not written out")
        # Whether an assignment is visible to a redirection, and after a builtin, depends on the shell's mode.
        uncertain_state = (assignments and join_states(state, assigned_state)) or state
        if node.redirections:
            self._add_redirects(node.redirections, uncertain_state, node.source)
        self._last_command = None
        if assignments or words:
            self._last_command = Command(assignments + words, directories=state.directories, source=node.source)
            self._script.commands.append(self._last_command)
        if not (words and self._last_command):
            return assigned_state, assigned_state
        self._last_command.piped_command = piped_command
        if words[0].text not in _STATE_BUILTINS:
            return state, state
        if words[0].text == "read" and [word.text for word in assignments] in (["IFS="], ["IFS=\n"]):
            uncertain_state = state
        return self._run_builtin(words, uncertain_state, piped_command)

    def _run_builtin(self, words: list[Word], state: State, piped_command: Command | None) -> _Result:
        program, *arguments = words
        if program.text == "cd":
            target = arguments[0] if len(arguments) == 1 else Word("-" if arguments else "~")
            return state.change_directory(target), state
        text = " ".join(word.text if word.is_literal else "-" for word in words)
        if re.fullmatch(r"exit(?: \d{1,3})?", text):
            return None, None
        if program.text in ("break", "continue", "exit"):
            self._jump_state = join_states(self._jump_state, state)
        elif program.text == "export" and all(word.is_assignment for word in arguments):
            for word in arguments:
                state = _apply_assignment(word, state)
        elif match := re.fullmatch(r"(?:read(?: -r)?|unset)((?: \w+)+)", text):
            names = match[1].split()
            is_line = program.text == "read" and len(names) == 1
            value = Value(estimates=estimate_output(piped_command, self._script) if is_line else ())
            for name in names:
                state = state.set_variable(name, value)
        elif program.text in ("time", "command") and not _NEUTRAL_BUILTIN.fullmatch(text):
            if any(word.text in _STATE_BUILTINS or "=" in word.text or not word.is_literal for word in arguments[:2]):
                state = OPAQUE_STATE
        elif not _NEUTRAL_BUILTIN.fullmatch(text):
            state = OPAQUE_STATE
        return state, state

    def _add_redirects(self, redirections: list[Redirection], state: State, source: str) -> None:
        for redirection in redirections:
            operator = redirection.operator
            if operator.startswith("<<"):
                text = self._expand_assignment(redirection.target, state).text
                self._script.stdin_texts += [text] if operator == "<<<" else []
            elif not operator.endswith("&"):
                targets = self._expand_words([redirection.target], state)
                if len(targets) != 1:
                    self._script.mark_unsupported("an unusual redirect")
                for target in targets:
                    if target.text.startswith(("/dev/tcp/", "/dev/udp/")):
                        self._script.mark_unsupported("a redirect to a descriptor or a socket")
                    if target not in _STREAM_DEVICES:
                        modes = [True, False] if operator == "<>" else [">" in operator]
                        self._script.redirects += (Redirect(target, mode, state.directories, source) for mode in modes)

    def _expand_words(self, raw_words: list[RawWord], state: State) -> list[Word]:
        words = []
        for raw_word in raw_words:
            if isinstance(raw_word, Word):
                words.append(raw_word)
            elif raw_word.assigned_name and raw_words[0] == Word("export") and not _has_braces(raw_word):
                words.append(self._expand_assignment(raw_word, state))
            else:
                # Braces expand first, so they can append to a variable's name: `$a{b,c}` is `$ab $ac`.
                if any(_may_extend_name(*pair) for pair in pairwise(raw_word.parts)):
                    self._script.mark_unsupported("braces that could build another expansion")
                words += expand_parts(self._evaluate_parts(raw_word.parts, state), self._script)
        return words

    def _expand_assignment(self, raw_word: RawWord, state: State) -> Word:
        """Expand a word in a position where bash does not split it."""
        if isinstance(raw_word, Word):
            return raw_word
        word = join_parts(self._evaluate_parts(raw_word.parts, state), self._script)
        return replace(word, is_assignment=bool(raw_word.assigned_name))

    def _expand_conditional(self, raw_words: list[RawWord], state: State) -> list[Word]:
        """Treat `[[ ... ]]` as `[ ... ]`, unless it evaluates an operand as arithmetic, which can run commands."""
        words = [Word("["), *(self._expand_assignment(word, state) for word in raw_words), Word("]")]
        for index, word in enumerate(words):
            operands = (words[index - 1], words[index + 1]) if word.text in _ARITHMETIC_OPERATORS else ()
            is_numeric = all(
                operand.text.isdecimal() or operand.estimates == (NUMBER_ESTIMATE,) for operand in operands
            )
            if word.text in ("-v", "-R") or not is_numeric:
                self._script.mark_unsupported("a test of a variable's name or arithmetic value in `[[`")
        return [replace(word, is_glob=False) for word in words]

    def _evaluate_parts(self, parts: list[Part], state: State) -> list[tuple[Part, Value]]:
        return [(part, self._evaluate_part(part, state)) for part in parts]

    def _evaluate_part(self, part: Part, state: State) -> Value:
        if isinstance(part, Text):
            return Value(part.text)
        if isinstance(part, Substitution):
            return self._evaluate_substitution(part, state)
        if isinstance(part, Arithmetic):
            # bash evaluates a variable's text as an expression, which can run commands.
            if not all(state.variables.get(name, Value()).is_number for name in part.names):
                self._script.mark_unsupported("arithmetic on a variable that may not be a number")
            return Value(estimates=(NUMBER_ESTIMATE,))
        if part.name == "?":
            return Value(estimates=(NUMBER_ESTIMATE,))
        if part.name == "PWD" and not (state.is_opaque or part.is_modified):
            return _get_directory_value(state)
        value = state.variables.get(part.name)
        if value is None:
            self._script.environment_variables.append(part.name)
            estimate = None if state.is_opaque else _ENVIRONMENT_ESTIMATES.get(part.name)
            value = Value(estimates=(estimate,) if estimate else ())
        if part.is_modified:
            value = Value()
        if value.text is None:
            self._script.mark_dynamic("a variable")
        return value

    def _evaluate_substitution(self, substitution: Substitution, state: State) -> Value:
        script = self._script
        nodes = list(substitution.nodes)
        if nodes[-1:] in (["\n"], [";"]):
            nodes.pop()
        match nodes if not (substitution.is_process or state.is_opaque) else None:
            case [SimpleCommand(words=[Word(text="pwd")], redirections=[])]:
                script.possible_commands.append(Command([Word("pwd")]))
                return _get_directory_value(state)
            case [SimpleCommand(words=[Word(text="cat")], redirections=[Redirection(operator="<<", target=target)])]:
                script.possible_commands.append(Command([Word("cat")]))
                if (document := self._expand_assignment(target, state)).is_literal:
                    return Value(document.text.rstrip("\n"))
                script.mark_dynamic("a substitution")
                return Value()
        script.mark_dynamic("a substitution")
        with script.track_depth():
            self._run_subshell(nodes, state)
        if substitution.is_process:
            return Value(estimates=("/dev/fd/63",))
        is_pipeline = bool(nodes) and all(node == "|" for node in nodes[1::2]) and not state.is_opaque
        return Value(estimates=estimate_output(self._last_command, script) if is_pipeline else ())


def _is_assignment(raw_word: RawWord) -> bool:
    return isinstance(raw_word, Template) and bool(raw_word.assigned_name)


def _apply_assignment(word: Word, state: State) -> State:
    name, _, text = word.text.partition("=")
    if name.endswith("+"):
        return state.set_variable(name[:-1], Value())
    estimates = tuple(estimate.partition("=")[2] for estimate in word.estimates)
    return state.set_variable(name, Value(None if word.is_unknown else text, estimates))


def _get_directory_value(state: State) -> Value:
    if not state.directories:
        return Value()
    paths = state.directories.paths
    return Value(paths[0]) if state.directories.is_exact and len(paths) == 1 else Value(estimates=paths)


def _has_braces(template: Template) -> bool:
    return any(isinstance(part, Text) and "{" in part.mask for part in template.parts)


def _may_extend_name(part: Part, next_part: Part) -> bool:
    return (
        isinstance(part, Variable)
        and not part.is_quoted
        and isinstance(next_part, Text)
        and next_part.mask[:1] in ("{", ",", "}")
    )


def _count_words(nodes: list[Node]) -> int:
    """Return the size of a tree, in words and operators."""
    word_count = len(nodes)
    for node in nodes:
        if not isinstance(node, str):
            words = [*node.words, *(redirection.target for redirection in node.redirections)]
            parts = [part for word in words if isinstance(word, Template) for part in word.parts]
            word_count += len(words) + len(parts) + (_count_words(node.body) if isinstance(node, Block) else 0)
            word_count += sum(_count_words(part.nodes) for part in parts if isinstance(part, Substitution))
    return word_count
