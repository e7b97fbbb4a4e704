"""Differential test: real bash must run each command with the words, and in a directory, that the parser predicts.

The commands are harmless: the only programs on PATH record their arguments, and no fragment has a slash or a dot, so
none can name a path outside the temporary directory.
"""

import random
import shutil
import subprocess

import pytest

from session_handlers._policy.errors import InputTooLargeError
from session_handlers._policy.shell import parse_script

from .test_against_bash import BASH, ROUND_COUNT

pytestmark = pytest.mark.skipif(not BASH, reason="needs bash")

RECORDER_SCRIPT = '#!/bin/sh\nprintf "%s\\0" "$PWD" "${0##*/}" "$@" > "$RECORDS/$$"\n[ "${0##*/}" = aa ]\n'
WORDS = ["$v", '"$v"', "$w", '"$w"', "x$v", "${v}y", '"$v $w"', "$v$w", '$v""', "x", "{a,b}$v", "$v,", "k=$v", ">out"]
WORDS += ["\"$(cat <<'E'\na $v ) '\n\nE\n)\"", '$(cat <<E\n$v \\"b\nE\n)', '"$PWD"', "$(pwd)", "$((1 + 2))", ">$v"]
VALUES = ["d", "e", "'a b'", "''", "$w", "$v$v", '"$v x"', "'o*'", "{a,b}", "$(aa)", "' a'", "'\\x'", "'[de]'", "~"]
WORDS += ["${v%d}", "${PWD%d}", '"${w:-d}"', "\"$(cat <<'EOF'\na ) $v\nEOF\n)\"", "2>&1", '"a\\|b"']
STATEMENTS = ["v={}", "w={}", "v={} w=$v", "export v={} w=$v", "v+={}", "v={} aa $v", "v={} >out", "declare v={}"]
STATEMENTS += ["cd d", "cd e", "cd no", "cd $v", "cd", "cd -", "command cd d", "time cd d", "v=e cd d", "pushd d"]
STATEMENTS += ["break", "continue", "exit 1", "unset v", "read v <<<e", "printf -v v e", "IFS=d", "set -f", "eval v=e"]
STATEMENTS += ["[[ $v == d ]]", "[[ -n $v && ( -d $w || a < b ) ]]", "[[ $v =~ ^d ]]"]
TEMPLATES = ["{0}; {1}", "{0}\n{1}", "{0} && {1}", "{0} || {1}"] * 3
TEMPLATES += ["{0} | {1}", "{0} & {1}", "({0}); {1}", "{{ {0}; }} && {1}", "! {0} && {1}", 'aa "$({0})"; {1}']
TEMPLATES += ["if {0}; then {1}; fi", "if {0}; then {1}; else {2}; fi", "if bb; then {0}; elif {1}; then {2}; fi"]
TEMPLATES += ["for v in d e; do {0}; {1}; done", "for w in *; do {0}; {1}; done", "for v in $w; do {0}; done"]
TEMPLATES += ["while read w; do {0}; {1}; done <<<$'d\\ne'", "{{ {0}; }} >out", "{0} && {1} || {2}"]
NOISE = [*" \n;&|()'\"\\$#{}!=", "\\\n", " ]] ", " do "]


def generate_command(rng, depth):
    if depth and rng.random() < 0.8:
        return rng.choice(TEMPLATES).format(*(generate_command(rng, depth - 1) for _ in range(3)))
    if rng.random() < 0.5:
        return rng.choice(STATEMENTS).format(rng.choice(VALUES))
    return " ".join([rng.choice(["aa", "aa", "bb"]), *rng.choices(WORDS, k=rng.randint(1, 2))])


def generate_supported_script(rng, start_directory):
    while True:
        command = f"v=d; w=e; {generate_command(rng, 3)}; aa $v $w"
        if "while" not in command and rng.random() < 0.3:  # a mutated `while` might not end
            index = rng.randrange(len(command))
            command = command[:index] + rng.choice(NOISE) + command[index:]
        try:
            script = parse_script(command, start_directory)
        except InputTooLargeError:
            continue
        if not script.unsupported_construct:
            return command, script


def is_predicted(directory, arguments, command):
    literal_count = next((index for index, word in enumerate(command.words) if not word.is_literal), None)
    texts = [word.text for word in command.words[:literal_count]]
    paths = command.directories.paths if command.directories else [directory]
    return arguments[:literal_count] == texts and (directory in paths or any(set(path) & set("*[") for path in paths))


@pytest.mark.parametrize(
    "seeds",
    [pytest.param(range(30), id="sample"), pytest.param(range(30, ROUND_COUNT), id="rest", marks=pytest.mark.slow)],
)
def test_bash_runs_the_predicted_words_in_a_predicted_directory(tmp_path, monkeypatch, seeds):
    bin_directory = tmp_path / "bin"
    record_directory = tmp_path / "records"
    work_directory = tmp_path / "work"
    for directory in bin_directory, record_directory, work_directory / "d/e/d", work_directory / "e/d":
        directory.mkdir(parents=True)
    for name in "aa", "bb":
        (bin_directory / name).write_text(RECORDER_SCRIPT)
        (bin_directory / name).chmod(0o700)
    (bin_directory / "cat").symlink_to(shutil.which("cat"))
    for module in "state", "templates":
        monkeypatch.setattr(f"session_handlers._policy.shell.{module}.HOME_ESTIMATE", str(work_directory))
    environment = {"PATH": str(bin_directory), "RECORDS": str(record_directory), "HOME": str(work_directory)}
    exact_count = 0
    for seed in seeds:
        command, script = generate_supported_script(random.Random(seed), str(work_directory))
        arguments = [BASH, "--norc", "-c", command]
        subprocess.run(arguments, cwd=work_directory, env=environment, input=b"", capture_output=True, timeout=20)
        for file in record_directory.iterdir():
            directory, *words = file.read_text().split("\0")[:-1]
            file.unlink()
            matches = [parsed for parsed in script.possible_commands if is_predicted(directory, words, parsed)]
            assert matches, (command, directory, words)
            exact_count += any(
                parsed.directories and all(word.is_literal for word in parsed.words) for parsed in matches
            )
        for file in [path for path in work_directory.rglob("*") if path.is_file()]:
            assert any(
                not (target.is_literal and directories)
                or str(file) in (f"{path}/{target.text}" for path in directories.paths)
                or any(set(path) & set("*[") for path in directories.paths)
                or str(file) == target.text
                for target, _, directories, _ in script.redirects
            ), (command, file)
            file.unlink()
    assert exact_count > len(seeds) / 2
