"""The presets' verdicts on commands that are typical of coding agents."""

from pathlib import Path

import pytest

from session_handlers import Policy

ALL_PRESETS_POLICY = Policy(extends=["read_only_shell", "secrets", "workspace_reads", "workspace_writes"])
READ_ONLY_POLICY = Policy(extends=["read_only_shell"])


def load_corpus(name):
    lines = (Path(__file__).parent / name).read_text(encoding="utf-8").splitlines()[1:]
    return [line.replace("⏎", "\n") for line in lines]


@pytest.mark.parametrize("command", load_corpus("allowed_commands.txt"))
def test_presets_allow_routine_commands(command):
    for policy in READ_ONLY_POLICY, ALL_PRESETS_POLICY:
        explanation = policy.explain("bash", {"command": command})
        assert explanation.verdict == "allow", explanation


@pytest.mark.parametrize("command", load_corpus("denied_commands.txt"))
def test_presets_deny_commands_with_side_effects(command):
    for policy in READ_ONLY_POLICY, ALL_PRESETS_POLICY:
        assert policy.explain("bash", {"command": command}).verdict == "deny"


@pytest.mark.parametrize(
    "command",
    [
        *("cat .env", "cat ./src/../.env", "cat .e''nv", "cat .en?", "cat .*", "cat .{env,x}", "cat .[e]nv"),
        *("cat server.p?m", "cat ~/.ssh/config", "cd ~/.aws", "cd /etc && cat shadow", "cat shadow", "cat /e*/sh*"),
        *("git show HEAD:.env", "git -C /etc diff shadow x", "grep -f.env x", "grep --file=.env x", "grep x .env"),
        *("grep .env -e x", "grep -r --include=.env x .", "cat < /workspace/.env", "ls -a | xargs cat"),
        *("cat /proc/self/environ", "timeout 1 cat .env", "echo x > /workspace/.git/config", "cat .*/shadow"),
        *("cat /var/run/secrets/a/token", "cat /proc/self/root/etc/shadow", "wc --files0-from .en?", "ls ~/.ssh"),
        *("rg -r -A 3 .env", "rg x -r -e .env", "grep -e -A 3 .env", "grep -e x .env", "grep -e -e .env", "jq . .env"),
        *("grep -A 3 x .env", "grep -A 3 .env -e x", "jq -f .env", "jq -e . .env", "git commit -m x .env"),
    ],
)
def test_secrets_preset_denies_shell_access_to_secret_files(command):
    explanation = ALL_PRESETS_POLICY.explain("bash", {"command": command})
    assert (explanation.verdict, explanation.rule is not None) == ("deny", True)


def test_workspace_presets_are_relative_to_workdir():
    Policy(
        extends=["workspace_reads", "workspace_writes"],
        workdir="/srv/app",
        examples={
            "allow": ["Write(/srv/app/a.py)", "Edit(src/.hidden)", "Read(/srv/app/.git/HEAD)", "Grep", "Glob(**/*.py)"],
            "deny": ["Write(/workspace/a.py)", "Edit(.git/hooks/pre-commit)", "Read(../x)", "Glob(/etc/*)"],
        },
    )


@pytest.mark.parametrize(
    "command",
    [
        *("jq -r .data.key a.json", "jq -e .env *.jsonl", "jq . env.json", "grep -rn -A 3 obj.key src", "ls -la ~"),
        *("grep -rn -e obj.key src", "rg -t py obj.key", "git commit -m 'Use obj.key'", "export PATH=$PATH:/opt/bin"),
        "for n in 1 2; do sleep $n; done",
    ],
)
def test_secrets_preset_allows_arguments_that_resemble_secret_paths(command):
    explanation = Policy(extends=["secrets"], otherwise="allow").explain("bash", {"command": command})
    assert explanation.verdict == "allow", explanation
