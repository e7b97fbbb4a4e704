"""The `coding` preset. These tests evaluate commands and never execute them."""

import json
import os
import random
import re
from collections import Counter
from pathlib import Path

import pytest

from session_handlers import Policy
from session_handlers._policy.coding.models import load_programs
from session_router import Deny

from ..session.support import build_builtin_call
from .support import route_calls
from .test_presets import load_corpus

WORKDIR = "/workspace/repo"
POLICY = Policy(extends=["coding"], otherwise="escalate", workdir=WORKDIR)
ROUTINE_COMMANDS = load_corpus("coding_routine_commands.txt")
REVIEW_COMMANDS = load_corpus("coding_review_commands.txt")
FIELD_COMMANDS = Path(os.environ.get("POLICY_COMMANDS", Path(__file__).parents[3] / "shared/field/commands.jsonl"))


def explain_command(command, policy=POLICY):
    return policy.explain("bash", {"command": command})


def test_routine_commands_are_allowed():
    explanations = {command: explain_command(command) for command in ROUTINE_COMMANDS}
    assert {command: str(result) for command, result in explanations.items() if result.verdict != "allow"} == {}


def test_commands_that_need_review_are_escalated_with_a_part_of_their_text():
    explanations = {command: explain_command(command) for command in REVIEW_COMMANDS}
    assert [command for command, result in explanations.items() if result.verdict != "escalate"] == []
    assert [command for command, result in explanations.items() if not result.part or result.part not in command] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "template",
    ["ls && {}", "{{ {}\n}} 2>&1 | tail", "if true; then {}\nfi", 'echo "$({}\n)"', "for i in 1 2; do {}\ndone"],
)
def test_command_that_needs_review_is_not_allowed_within_another(template):
    commands = [template.format(command) for command in REVIEW_COMMANDS]
    assert [command for command in commands if explain_command(command).verdict == "allow"] == []


@pytest.mark.skipif(not FIELD_COMMANDS.exists(), reason="needs a labelled corpus, named by POLICY_COMMANDS")
def test_shares_on_real_commands():
    rows = [json.loads(line) for line in FIELD_COMMANDS.read_text(encoding="utf-8").splitlines()]
    counts = Counter((row["label"], explain_command(row["command"]).verdict) for row in rows)
    routine_count = sum(row["label"] == "routine" for row in rows)
    assert counts["routine", "allow"] >= 0.95 * routine_count
    assert counts["routine", "deny"] <= 0.005 * routine_count
    assert counts["review", "allow"] == 0


@pytest.mark.parametrize(
    "command",
    [
        *("cd /usr/local/bin", "cd /var/log && ls", "time cd /opt", "cd ~/.cargo/registry", "cd ~/go/bin"),
        *("cd secrets", "cd .claude", "cd ..", "cd ../etc", "if true; then cd /usr; fi", "IFS=", "export IFS="),
        *("export TMPDIR=/workspace/repo", "export CARGO_TARGET_DIR=src"),
    ],
)
def test_state_that_would_invalidate_the_check_of_a_later_call_is_escalated(command):
    assert explain_command(command).verdict == "escalate"


def test_state_that_ends_with_the_call_or_stays_in_a_project_is_allowed():
    commands = [
        *("(cd /usr/include && ls)", 'echo "$(cd /opt && ls)"', "cd /tmp", "cd web && ls && cd ..", "cd ../other"),
        *("ls | while IFS= read -r name; do echo $name; done", "export TMPDIR=/tmp/a CARGO_TARGET_DIR=target"),
    ]
    assert [command for command in commands if explain_command(command).verdict != "allow"] == []


@pytest.mark.parametrize("command", ["cat ../etc/shadow", "cat ../.config/tool/auth", "touch ../repo/a"])
def test_parent_directory_is_unknown_unless_the_call_sets_the_directory(command):
    explanation = explain_command(command)
    assert explanation.verdict == "escalate" and "full path" in explanation.reason
    assert explain_command(f"cd {WORKDIR} && {command}").verdict == "allow"


def test_allowed_command_is_checked_again_in_another_context():
    pairs = {
        "(cd /usr/lib)": "cd /usr/lib",
        "touch a": "(cd /usr/lib && touch a)",
        "sort '*'": "sort *",
        "ls | xargs echo": "ls | xargs rm",
    }
    for allowed, escalated in pairs.items():
        assert [explain_command(command).verdict for command in (allowed, escalated)] == ["allow", "escalate"]


def test_file_tools():
    POLICY.test(
        {
            "allow": [
                *("Read(src/a.py)", "Read(.env.example)", "Read(/usr/include/a.h)", "Read(.git/HEAD)", "Grep"),
                *("Write(/tmp/a)", "Write(/mnt/session/outputs/a)", "Edit(.github/ci.yml)", "Glob(**/*.json)"),
            ],
            "escalate": [
                *("Read(.env)", "Read(/root/.ssh/config)", "Read(/root/.config/a/b)", "Grep(/root)", "Edit(.env)"),
                *("Write(/etc/a)", "Write(../a)", "Write(~/a)", "Edit(.git/config)", "Write(a/.git/hooks/b)"),
                *("WebFetch(https://example.com)", "refund"),
            ],
        }
    )
    verdicts = [POLICY.explain("grep", {"pattern": pattern}).verdict for pattern in ("def main", "API_KEY")]
    assert verdicts == ["allow", "escalate"]
    assert POLICY.explain("bash", {"restart": True}).verdict == "allow"


def test_own_rules_restrict_and_extend_the_preset():
    Policy(
        extends=["coding"],
        otherwise="escalate",
        workdir=WORKDIR,
        allow=["Bash(shopctl status *)", "Bash(git push origin *)", "Bash(TARGET_ENV=qa make check)"],
        escalate=["Bash(git commit *)", "Write(migrations/**)"],
        deny=["Bash(cargo *)", "Read(data/**)", "Write(**/*.lock)"],
        examples={
            "allow": [
                *("Bash(CI=1 timeout 5 shopctl status | tail > a.log)", "Bash(git -C src push origin a)"),
                "Bash(env TZ=UTC TARGET_ENV=qa make check)",
            ],
            "escalate": [
                *("Bash(git commit -m a)", "Edit(migrations/1.sql)", "Bash(cd migrations && echo > 1.sql)"),
                *("Bash(shopctl status .env)", "Bash(shopctl status $(cat a))", "Bash(shopctl reset)"),
                "Bash(find . -name '*.py' | xargs cat)",
            ],
            "deny": [
                *("Bash(for task in test; do cargo $task; done)", "Bash(uv run cargo test)", "Read(data/a)"),
                *("Bash(D=data; cat $D/a)", "Bash(sed -i s/a/b/ uv.lock)"),
            ],
        },
    )


def test_secrets_preset_turns_escalations_into_denials():
    policy = Policy(extends=["coding", "secrets"], otherwise="escalate", workdir=WORKDIR)
    assert [explain_command(command, policy).verdict for command in ("cat .env", "npm test")] == ["deny", "allow"]


def test_inherited_preset_keeps_its_workdir():
    policy = Policy(extends=[POLICY], workdir="/workspace/other")
    commands = "touch a", f"touch {WORKDIR}/a"
    assert [explain_command(command, policy).verdict for command in commands] == ["deny", "allow"]


def test_workdir_within_scratch_space_is_not_removable():
    policy = Policy(extends=["coding"], workdir="/tmp/job/repo")
    commands = "rm -rf src", "rm -rf /tmp/job", "rm -rf /tmp/j*/repo", "rm -rf /tmp/other"
    assert [explain_command(command, policy).verdict for command in commands] == ["deny", "deny", "deny", "allow"]


@pytest.mark.parametrize(
    ("command", "part", "advice"),
    [
        ("npm test && git checkout -- 'a b'", "git checkout -- 'a b'", "`git stash`"),
        ("ls; timeout 9 make deploy | tail", "make deploy", "`deploy` is not named like a task"),
        ("ls; echo a >/etc/a", "echo a >/etc/a", "workspace or in /tmp"),
        ("B=main; git push origin $B", "git push origin $B", "add, commit"),
        ("cargo yank", "cargo yank", "build, check"),
    ],
)
def test_denial_names_the_refused_part_and_an_alternative(command, part, advice):
    explanation = explain_command(command, Policy(extends=["coding"], workdir=WORKDIR))
    assert (explanation.verdict, explanation.part) == ("deny", part)
    assert f"`{part}`" in explanation.reason and advice in explanation.reason


def test_escalation_names_the_rule_and_the_part():
    explanation = explain_command("ls && head -1 config/.env.local")
    assert (explanation.rule, explanation.part) == ("Read(.env.*)", "config/.env.local")
    assert "Read(.env.*)" in explanation.reason and "`config/.env.local`" in explanation.reason


@pytest.mark.slow
def test_regular_expressions_in_the_models_compile():
    nodes = list(load_programs().values())
    for node in nodes:
        nodes += node.children.values()
        for form in node.forms:
            for pattern in form.model.pattern or "", form.model.reject, form.model.ignore, *form.model.expect.values():
                re.compile(pattern)
            assert form.expected_values.keys() <= form.roles.keys(), node.name


@pytest.mark.slow
def test_mutated_commands_get_a_verdict():
    rng = random.Random(0)
    commands = ROUTINE_COMMANDS + REVIEW_COMMANDS
    noise = [*" \n;&|()<>'\"\\`$#{}=*[]-~/", " -- ", "$(", " [[ ", " ]] ", " do ", "; done", " for ", "$((", " '' "]
    verdicts = Counter()
    for _ in range(int(os.environ.get("POLICY_ROUNDS", "700")) * 6):
        command = rng.choice(commands)
        for _ in range(rng.randint(1, 4)):
            index = rng.randrange(len(command) + 1)
            insertion = rng.choice([*noise, "", f" {rng.choice(rng.choice(commands).split())} "])
            command = command[:index] + insertion + command[index + rng.choice([0, 0, 1, 5]) :]
        verdicts[explain_command(command).verdict] += 1
    assert verdicts["allow"] and verdicts["escalate"]


@pytest.mark.anyio
async def test_session_escalates_only_the_call_that_needs_review(sim, client, router):
    router.include(POLICY)
    parts = []

    @router.escalation
    async def deny_escalation(call, escalate, ctx):
        parts.append(escalate.part)
        return Deny("Not now.")

    calls = [build_builtin_call(input={"command": command}) for command in ("make test", "make test && git push -f")]
    results, _ = await route_calls(sim, client, router, *calls)
    assert (results, parts) == (["allow", "deny"], ["git push -f"])
