"""Rules for shell commands. These tests evaluate commands and never execute them."""

import pytest

from session_handlers import Policy, Rule


def get_verdict(policy, command):
    return policy.explain("bash", {"command": command}).verdict


@pytest.mark.parametrize(
    ("rules", "allowed", "denied"),
    [
        (["git status"], ["git status", " git  'status' 2>&1"], ["git status -s", "git", "git statusx"]),
        (["git diff *"], ["git diff", "git diff a 'b c'"], ["git difftool", "'git diff'", "git -C x diff"]),
        (["git diff:*"], ["git diff", "git diff a"], ["git diffx", "git diff $X", "git dif?"]),
        (["npm run test:*"], ["npm run test -- -u"], ["npm run test:e2e"]),
        (["rm '*'"], ["rm \\*"], ["rm *"]),
        (["CI=1 npm test *"], ["CI=1 npm test x"], ["CI=2 npm test", "npm test", "CI=1 A=1 npm test"]),
        (["find . -delete"], ["find . -delete"], ["find / -delete"]),
        (["sed -i *"], ["sed -i s/a/b/ x"], ["sed -i 1eid x"]),
        (["sudo apt *"], ["sudo apt update"], ["apt update", "sudo ls"]),
        (["sudo find *"], ["sudo find ."], ["sudo find . -delete"]),
        (["nice *", "ls *"], ["nice -n 5 ls"], ["nice rm x", "nice --odd ls"]),
        (["bash -c *", "ls *"], ["bash -c 'ls | ls'"], ["bash -c 'ls; rm x'", "bash -c 'ls > x'"]),
        (["sh -c *", "ls *"], ["sh -c ls"], ["sh -c 'ls &>/dev/null rm x'"]),
        (["tar *"], ["tar xf a.tar"], ["tar xIf ./x a.tar", "tar xf a --to-command=x"]),
        (["git *"], ["git commit -m 'a; b'"], ["git -c a=b log", "git rebase -x id", "git submodule foreach id"]),
        (["git add *"], ["git add *.py"], ["git ad? x"]),
        (["uv run *"], ["uv run pytest -c a.ini", "uv run bash -c 'make $A'"], ["uv run bash -c 'ls > x'"]),
        (["ssh host *"], ["ssh host 'df -h | head'"], ["ssh host 'df -h'; df"]),
        (["python *"], ["python -m pip list"], ["python3 x", "pip list"]),
        (["*"], ["ls $(pwd) > x"], ["$X", "ls 'a"]),
    ],
)
def test_allow_rule_matches_only_its_literal_words(rules, allowed, denied):
    policy = Policy(allow=[f"Bash({rule})" for rule in rules])
    assert [command for command in allowed + denied if get_verdict(policy, command) == "allow"] == allowed


@pytest.mark.parametrize(
    "template",
    [
        *("X", "ls; X", "ls | X", "(X)", "{ X; }", "! X", "A=1 B=2 X", "/usr/bin/X", "\\X", "2>&1 X", "X &"),
        *("echo $(X)", 'echo "a `X`"', "cat <(X)", "echo ${a:-$(X)}", "echo $((1 + $(X)))", "A=$(X)", "ls > $(X)"),
        *("cat <<E\n$(X)\nE", "if X; then ls; fi", "for a in b; do X; done", "while ls; do X; done"),
        *("case a in a) X;; esac", "f() { X; }", "function f { X; }", "[[ -n $(X) ]]", "coproc X", "time X"),
        *("env -u A B=1 X", "env a.b=1 X", "sudo -u me X", "timeout -k 1 5 nice -n5 nohup X", "command X", "exec X"),
        *("xargs -n1 X", "find . -exec X \\;", "bash -lc 'X'", "sh -o errexit -c \"bash -c 'X'\"", "eval 'X'"),
        *("bash <<E\nX\nE", "bash <<< 'X'", "env -S 'X'", "watch -n1 X", "trap 'X' EXIT", "uv run X", "flock f X"),
        *("uv run bash -c 'X'", "poetry run env sh -ec 'ls; X'", "npx -c 'X'", "docker compose exec app X"),
        *("kubectl exec pod -- X", "ssh host 'X'", "fd . -x X", "git submodule foreach X", "git rebase -x 'X' main"),
        *("git -C x bisect run X", "python3 -m X"),
    ],
)
def test_deny_rule_matches_nested_and_wrapped_commands(template):
    policy = Policy(allow=["Bash"], deny=["Bash(git push *)"], otherwise="escalate")
    explanation = policy.explain("bash", {"command": template.replace("X", "git push origin", 1)})
    assert (explanation.verdict, explanation.rule) == ("deny", "Bash(git push *)")
    assert get_verdict(policy, template.replace("X", "git log", 1)) != "deny"


@pytest.mark.parametrize(
    ("rule", "denied", "allowed"),
    [
        ("rm -rf *", ["rm -fr x", "rm -r x -f", "rm $FLAGS x", "{rm,-rf} x", "$'rm' -rf"], ["rm -r x", "echo rm -rf"]),
        ("git push *", ["git -C x push", "git -c a=b push", "git $X", "git pu?h"], ["git log push", "git log $X"]),
        ("git push --force *", ["git push o m --force", "git push --forc"], ["git push --follow-tags"]),
        ("rm -rf *", ["rm -Rf x", "rm --recursive --force x", "rm --rec -f x"], ["rm -R x", "rm --force x"]),
        ("git push --force *", ["git push -f", "git push -uf o m"], ["git push -u o m"]),
        ("pip install *", ["pip3 install x", "python3.11 -m pip install x", "uv pip install x"], ["uv pip list"]),
        ("env", ["env"], ["python -m venv env"]),
        ("git push", ["git push", "git $X"], ["git push origin", "git push origin $X"]),
    ],
)
def test_deny_rule_ignores_option_order_and_spelling(rule, denied, allowed):
    policy = Policy(deny=[f"Bash({rule})"], otherwise="allow")
    assert [command for command in denied + allowed if get_verdict(policy, command) == "allow"] == allowed


@pytest.mark.parametrize(
    "command",
    [
        *("ls 'a", 'ls "a', "ls `a", "ls $(a", "ls \\", "ls &&", "; ls", "ls;; ls", "ls >", "(ls) ls", "fi", "ls\r"),
        *("ls\0", "$X", "l? x", "python$?", "l\\\ns", "echo a | sh", "sh /dev/stdin", "source <(ls)", 'bash -c "$X"'),
        *("cat <<E\nx", ">&-ls x", "$'\\x6cs'", "env A=$X ls", "hash -p /bin/rm ls", "read 'a[$(ls)]'", "# only"),
        *("echo $(cat <<E\nE)\nls\nE\n)", "{,} ls", "a[b | c]", "ls {a,$}{x@P}", "ls {Z..a}", "", " ", None, 7, ["ls"]),
        *("shopt -s dotglob; cat *", "GLOBIGNORE=x; cat *", "PS4='$(ls)'; set -x", "export BASH_ENV='$(ls)'"),
    ],
)
def test_unsupported_syntax_is_never_allowed(command):
    assert get_verdict(Policy(allow=["Bash"], otherwise="allow"), command) == "deny"
    assert get_verdict(Policy(allow=["Bash"], otherwise="escalate"), command) == "escalate"


def test_redirect_requires_a_path_rule():
    Policy(
        allow=["Bash(cat *)", "Write(/workspace/**)", "Read(/data/*)", Rule("Write", when=lambda call: True)],
        deny=["Edit(**/*.lock)"],
        examples={
            "allow": ["Bash(cat < /data/a >> /workspace/b)", "Bash(cat a.lock)"],
            "deny": [
                *("Bash(cat > b)", "Bash(cat > /workspace/../b)", "Bash(cat > /workspace/a.lock)"),
                *("Bash(cat < /etc/a)", "Bash(cat <> /data/a)", "Bash(cat > /workspace/*)"),
            ],
        },
    )
    assert get_verdict(Policy(allow=["Bash", "Write"], escalate=["Write"]), "ls > /a") == "escalate"


def test_write_deny_rule_does_not_restrict_reads():
    policy = Policy(deny=["Write(/etc/**)"], otherwise="allow")
    reads = ["cat /etc/hosts", "git diff /etc/hosts", "sed p /etc/hosts"]
    writes = ["tee /etc/hosts", "sed -i p /etc/hosts", "dd of=/etc/hosts", "cd / && rm etc/hosts", "rm $X"]
    assert [command for command in reads + writes if get_verdict(policy, command) == "allow"] == reads


def test_possible_deny_match_overrides_an_escalate_match():
    policy = Policy(escalate=["Bash(git push *)"], deny=["Bash(sudo *)"])
    assert [get_verdict(policy, command) for command in ("git push", "git push; $X")] == ["escalate", "deny"]


def test_any_bash_allow_rule_allows_restart():
    policy = Policy(allow=["Bash(ls)"])
    assert policy.explain("bash", {"restart": True}).verdict == "allow"
    assert policy.explain("bash", {"restart": True, "command": "rm x"}).verdict == "deny"
    assert Policy(allow=["Read"]).explain("bash", {"restart": True}).verdict == "deny"


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("echo " + "a" * 140_000, "characters"),
        ("ls|" * 30_000 + "ls", "words"),
        ("echo " + "{a,b}" * 30, "words"),
        ("echo " + "$(" * 17 + "ls" + ")" * 17, "nested"),
        ("nice " * 20 + "ls", "nested"),
        ("".join(f"cd d{index}; " for index in range(20)) + "cat *", "directory"),
        ("cat " + "a/" * 20_000, "files"),
    ],
    ids=lambda value: value[:12],
)
def test_oversized_input_is_denied_with_the_exceeded_limit(command, limit):
    explanation = Policy(allow=["Bash"], deny=["Read(.env)"], otherwise="escalate").explain(
        "bash", {"command": command}
    )
    assert explanation.verdict == "deny"
    assert limit in explanation.reason


def test_comparison_count_is_limited():
    policy = Policy(deny=[f"Bash(git task{index} *)" for index in range(100)], otherwise="escalate")
    assert [get_verdict(policy, "git $X;" * count) for count in (1, 100)] == ["escalate", "deny"]


def test_large_here_document_is_within_the_limits():
    command = "cat > /workspace/a <<'EOF'\n" + "some $(text) here\n" * 6000 + "EOF"
    assert get_verdict(Policy(extends=["read_only_shell", "secrets", "workspace_writes"]), command) == "allow"
