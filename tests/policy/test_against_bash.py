"""Differential test: real bash runs generated, allowed commands, and must do only what the parser found.

The commands are harmless: the only programs on PATH record their arguments, and no fragment can form a path outside
the temporary directory.
"""

import os
import random
import shutil
import subprocess
from itertools import islice

import pytest

from session_handlers import Policy
from session_handlers._policy.shell import parse_script

BASH = shutil.which("bash")
pytestmark = pytest.mark.skipif(not BASH, reason="needs bash")

ROUND_COUNT = int(os.environ.get("POLICY_ROUNDS", "700"))
PROGRAMS = ("aa", "bb", "zz")
RECORDER_SCRIPT = '#!/bin/sh\nprintf "%s\\0" "${0##*/}" "$@" > "$RECORDS/$$"\n'

WORDS = ["x", "-n", "zz", "k=v", "'a b'", '"a b"', "a\\ b", "''", "'$(zz)'", '"\\$(zz)"', "';zz'", "{a,b}", "a#b", "é"]
WORDS += ["$'a\\n'", '"a\\b"', "{}", "x{1}", '"$"', "2>&1", ">&2", "secret", "sec*", "$(aa)", "`bb x`", "<<<x", ">out"]
TEMPLATES = ["{0}; {1}", "{0} && {1}", "{0} || {1}", "{0} | {1}", "{0} & {1}", "{0}\n{1}", "({0})", "{{ {0}; }}"]
TEMPLATES += [
    "if {0}; then {1}; fi",
    "{0} # {1}",
    "{0} <<E\n{1}\nE",
    "{0} <<'E'\n{1}\nE",
    "{0} <<-E\n\tE\n{1}",
    "! {0}",
]
TEMPLATES += ['aa "$({0})"', "V=1 {0}", "command {0}", "time {0}", "for v in x; do {0}; done"]
NOISE = [*" \t\n\r;&|()<>'\"\\`$#{},!=*?[]-2E", "\\\n", "zz", " zz ", "$(", "${", "$'", "<<", ">&", "<(", "\nE\n", "''"]

POLICIES = {
    "allow list": Policy(allow=["Bash(aa *)", "Bash(bb x *)", "Bash(command *)"], deny=["Read(secret)"]),
    "deny list": Policy(deny=["Bash(zz *)", "Bash(bb -n *)", "Read(secret)", "Write(out)"], otherwise="allow"),
}


def generate_command(rng, depth=2):
    if depth and rng.random() < 0.6:
        return rng.choice(TEMPLATES).format(generate_command(rng, depth - 1), generate_command(rng, depth - 1))
    return " ".join(
        [rng.choice(["aa", "aa", "aa", "bb x", "bb x", "bb", "zz"]), *rng.choices(WORDS, k=rng.randrange(3))]
    )


def iter_allowed_commands(policy, rng):
    while True:
        command = generate_command(rng)
        for _ in range(rng.choice([0, 1, 1, 2, 3, 4])):
            index = rng.randrange(len(command) + 1)
            command = command[:index] + rng.choice(NOISE) + command[index:]
        if policy.explain("bash", {"command": command}).verdict == "allow":
            yield command


@pytest.fixture
def run_bash(tmp_path):
    """Return a function that runs a command and returns each executed program's arguments and the written files."""
    bin_directory = tmp_path / "bin"
    record_directory = tmp_path / "records"
    work_directory = tmp_path / "work"
    for directory in bin_directory, record_directory, work_directory:
        directory.mkdir()
    for name in PROGRAMS:
        (bin_directory / name).write_text(RECORDER_SCRIPT)
        (bin_directory / name).chmod(0o700)
    # A program that does not exist is recorded too.
    not_found_handler = 'command_not_found_handle() { printf "%s\\0" "$@" > "$RECORDS/$BASHPID"; }\n'
    environment = {"PATH": str(bin_directory), "RECORDS": str(record_directory), "HOME": str(work_directory)}

    def run_bash(command):
        (work_directory / "secret").write_text("kept")
        # Reading the output to its end waits for background jobs.
        arguments = [BASH, "--norc", "-c", not_found_handler + command]
        subprocess.run(arguments, cwd=work_directory, env=environment, input=b"", capture_output=True, timeout=20)
        executed_commands = [
            file.read_bytes().decode(errors="replace").split("\0")[:-1] for file in record_directory.iterdir()
        ]
        written_files = {file.name for file in work_directory.iterdir() if file.read_bytes() != b"kept"}
        for file in *record_directory.iterdir(), *work_directory.iterdir():
            file.unlink()
        return [words for words in executed_commands if words], written_files

    return run_bash


def matches_parsed_words(arguments, parsed_words):
    """Whether `arguments` equals `parsed_words`, up to the first word that is not a literal."""
    literal_count = next((index for index, word in enumerate(parsed_words) if not word.is_literal), None)
    return arguments[:literal_count] == [word.text for word in parsed_words[:literal_count]]


def test_stub_programs_record_arguments_and_writes(run_bash):
    executed_commands, written_files = run_bash("zz 'a b' > out; other")
    assert (sorted(executed_commands), written_files) == ([["other"], ["zz", "a b"]], {"out"})


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize(
    ("start", "stop"),
    [
        pytest.param(0, ROUND_COUNT // 10, id="sample"),
        pytest.param(ROUND_COUNT // 10, ROUND_COUNT, id="rest", marks=pytest.mark.slow),
    ],
)
def test_bash_runs_and_writes_only_what_the_parser_found(run_bash, name, start, stop):
    execution_count = 0
    for command in islice(iter_allowed_commands(POLICIES[name], random.Random(name)), start, stop):
        executed_commands, written_files = run_bash(command)
        script = parse_script(command)
        execution_count += len(executed_commands)
        assert written_files <= {target.text for target, is_write, *_ in script.redirects if is_write} - {"out"} or any(
            target.is_glob for target, *_ in script.redirects
        ), command
        for words in executed_commands:
            assert any(matches_parsed_words(words, parsed.words) for parsed in script.possible_commands), (
                command,
                words,
            )
            assert words[0] != "zz" and "secret" not in words[1:], command
            assert words[:2] != ["bb", "-n"], command
        if name == "allow list":
            assert not written_files and all(
                words[0] == "aa" or words[:2] == ["bb", "x"] for words in executed_commands
            ), command
    assert execution_count > (stop - start) / 2
