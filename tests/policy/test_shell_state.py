"""Variables, loops, substitutions and `cd`, under ordinary rules. These tests never execute a command."""

import pytest

from session_handlers import Policy

POLICY = Policy(
    allow=["Bash(git commit *)", "Bash(ls *)", "Bash(cd *)", "Bash([ *)", "Bash(make test)", "Write(./src/**)"],
    deny=["Bash(git commit --amend *)"],
    otherwise="escalate",
)


def get_verdict(command, policy=POLICY):
    return policy.explain("bash", {"command": command}).verdict


@pytest.mark.parametrize(
    "command",
    [
        "git commit -m \"$(cat <<'EOF'\nIt's `a` (b) $(c)\nEOF\n)\"",
        *("T=test; make $T", "A='make test'; $A", "for t in test test; do make $t; done", 'ls "$(pwd)/a" $PWD'),
        *("[[ -f a && ( b == c* || ! -d d ) ]] && ls", "[[ $? -eq 0 ]]", "ls $((1 + 2))", "CI=1 NO_COLOR=1 make test"),
        *("cd /workspace/src && ls > a", "cd /workspace && cd src && { ls; } > a", "ls > /dev/stderr"),
        *("cd /workspace/src && ls > $(pwd)/a", "cd /workspace/src/a && (cd /; ls) && ls > ../b"),
    ],
)
def test_command_with_known_values_is_allowed(command):
    assert get_verdict(command) == "allow"


@pytest.mark.parametrize(
    "command",
    [
        *("ls && T=test; make $T", "(T=test); make $T", "T=test | ls; make $T", "T=test & make $T", "T=test make $T"),
        *(
            "T=test; if ls; then T=a; fi; make $T",
            "T=test; while ls; do make $T; T=a; done",
            "RANDOM=test; make $RANDOM",
        ),
        *("for t in test a; do make $t; done", "for t in *; do make $t; done", "T=test; IFS=e; make $T"),
        *(
            "cd src && ls > a",
            "cd /workspace/src; ls > a",
            "cd /workspace/src || ls > a",
            "! cd /workspace/src && ls > a",
        ),
        *("cd /workspace/src | ls && ls > a", "{ cd /workspace/src; } > a", "ls || cd /workspace/src && ls > a"),
        *("cd /workspace/src && while ls; do ls > a; cd ..; done", "cd /workspace/src && cd - && ls > a"),
        *("[[ a -eq 1 ]]", "[[ -v a ]]", "ls $((a))", "NODE_ENV=production make test", "CI=$(ls) make test", "A=1"),
        *('git commit -m "$(cat <<EOF\n$(ls)\nEOF\n)"', "T=test; make $T{a,}"),
    ],
)
def test_command_with_an_uncertain_value_is_escalated(command):
    assert get_verdict(command) == "escalate"


@pytest.mark.parametrize(
    "command",
    [
        "A=--am; git commit ${A}end",
        "for a in -q --amend; do git commit $a; done",
        "git commit $(cat <<E\n--amend\nE\n)",
    ],
)
def test_deny_rule_matches_a_known_value(command):
    assert get_verdict(command) == "deny"


def test_long_loop_is_checked_without_unrolling():
    items = " ".join(f"a{index}" for index in range(500))
    policy = Policy(extends=["coding"], otherwise="escalate")
    commands = [f"for a in {items}; do {body}; done" for body in ("echo $a", "cat $a")]
    assert [get_verdict(command, policy) for command in commands] == ["allow", "escalate"]


@pytest.mark.parametrize(
    "command",
    ["a=xxxxxxxx;" + "a=$a$a;" * 60, "if ls; then " * 17 + "ls" + "; fi" * 17],
    ids=["doubled variable", "nested blocks"],
)
def test_expansion_is_limited(command):
    assert "too large" in POLICY.explain("bash", {"command": command}).reason
