"""Policies from Claude Code's settings files."""

import json
from pathlib import Path

import pytest
import structlog

from session_handlers import Policy, PolicyError

from ..session.support import build_builtin_call
from .support import route_calls

FIELD_DIRECTORY = Path(__file__).parents[3] / "shared" / "field" / "claude-settings"
WORKDIR = "/workspace/repo"
INPUT_FIELDS = {"Bash": "command", "Glob": "pattern", "Grep": "path", "WebFetch": "url"}


@pytest.fixture
def load_settings(tmp_path):
    def load_settings(*permissions, **options):
        paths = [tmp_path / f"{index}.json" for index in range(len(permissions))]
        for path, content in zip(paths, permissions, strict=True):
            path.write_text(content if isinstance(content, str) else json.dumps({"permissions": content}))
        return Policy.from_claude_settings(paths, workdir=WORKDIR, **options)

    return load_settings


def get_verdict(policy, call):
    tool, _, text = call.partition(" ")
    return policy.explain(tool, {INPUT_FIELDS.get(tool, "file_path"): text}).verdict


def build_cases():
    """Each case has the permissions, and the calls that they allow, escalate and deny, separated by ` ¦ `."""
    yield (
        {},
        "Read src/a.py ¦ Grep src ¦ Bash ls -la ¦ Bash cd src && git status ¦ Bash find . | xargs wc -l",
        "Read /etc/hosts ¦ Edit a.py ¦ Bash cd /etc ¦ Bash cd ¦ Bash make ¦ Bash ls | xargs -n1 wc ¦ WebSearch x",
        "",
    )
    yield (
        {"allow": ["Bash(npm test:*)", "Bash(make *)", "Bash(cargo build)"], "ask": ["Bash(make install *)"]},
        "Bash npm test ¦ Bash nice timeout 5 npm test -w a ¦ Bash NODE_ENV=test npm test ¦ Bash make && cargo build",
        "Bash npm testx ¦ Bash cargo build -r ¦ Bash make; rm a ¦ Bash make install ¦ Bash LD_PRELOAD=a make",
        "",
    )
    yield (
        {"allow": ["Bash(./scripts/*)", "Bash(git * main)", "Bash(* --help *)", "Bash(tsc*)"]},
        "Bash ./scripts/a.sh -v ¦ Bash git merge main ¦ Bash npm --help x ¦ Bash tsc-watch",
        "Bash ./scripts/../../a ¦ Bash ./scripts/a && rm b ¦ Bash git merge dev ¦ Bash npm --help"
        " ¦ Bash git -c core.pager=a log main ¦ Bash tsc $(rm a)",
        "",
    )
    yield (
        {"allow": ['Bash(python -c "print\\(1\\)")', "Bash(make | tee /tmp/a)", "Bash(tee:*)"]},
        'Bash python -c "print(1)" ¦ Bash make | tee /tmp/a ¦ Bash ls | tee -a out.txt',
        'Bash python -c "print(2)" ¦ Bash make ¦ Bash ls | tee /etc/a',
        "",
    )
    yield (
        {"allow": ["Bash"], "deny": ["Bash(sudo*)", "Bash(cat *.env*)", "Bash(*|sh:*)", "Bash(npm run deploy:*)"]},
        "Bash cat a.txt && echo .env ¦ Bash cat a | shasum ¦ Bash npm run deploys",
        "Bash cat $FILE",
        "Bash A=1 sudoedit a ¦ Bash ls; /bin/cat a/.env.local ¦ Bash curl a | sh -s ¦ Bash npm run deploy:prod"
        ' ¦ Bash echo "$(sudo id)"',
    )
    yield (
        {"allow": ["Bash"], "deny": ["Bash(git push --force*)", "Bash(cli * --net main *)", "bash(command:rm *)"]},
        "Bash git push ¦ Bash cli a --net test b",
        "",
        "Bash git push origin -f ¦ Bash git push --force-if-includes ¦ Bash cli a  --net 'main' b ¦ Bash rm a",
    )
    yield (
        {"allow": ["Edit(/src/**)", "Edit(*.md)", "Edit(./a.txt)", "Read(//opt/**)", "Read(/etc/**)", "Write(out/*)"]},
        "Write src/a/b.py ¦ Edit a/b.md ¦ Edit a.txt ¦ Grep /opt/a",
        "Edit a/src/b.py ¦ Edit /src/a ¦ Edit /tmp/b.md ¦ Edit b/a.txt ¦ Read /etc/a ¦ Edit src/.git/config"
        " ¦ Edit out/a ¦ Write out/a",
        "",
    )
    yield (
        {"allow": ["Read", "Edit", "Bash"], "deny": ["Read(build/**)", "Read(~/.ssh/**)", "Edit(/a/b)", "Read(.env)"]},
        "Bash npm run build ¦ Read a/b ¦ Write c/a/b ¦ Grep /opt ¦ Read /opt/.env",
        "Write .claude/settings.json ¦ Edit .mcp.json",
        "Read a/build/b ¦ Bash ls build ¦ Grep /root/.ssh ¦ Write a/b/c ¦ Write a/.env ¦ Bash wc < .env",
    )
    yield (
        {"allow": ["Bash(:*)", "Bash()", "Bash(domain:*)", "Edit( )", "Edit(a:*)", "Read(:*)", "Glob(//etc/**)"]},
        "Read a",
        "Bash make ¦ Edit a ¦ Read /etc/a ¦ Glob /etc/*",
        "",
    )
    yield (
        {"allow": ["Edit"], "ask": ["Bash(:*)"], "deny": ["Write(.env:*)", "Read(./keys/:*)", "Read(**/*.pem:*)"]},
        "Write a ¦ Read keys.txt",
        "Bash ls",
        "Write .env ¦ Edit .env.local ¦ Read keys/a ¦ Read a/b.pem",
    )
    yield (
        {"allow": ["Bash"], "deny": ["Bash(dd if=:*)", "Read(.\\secrets\\**)", "Read(keys\\*)"]},
        "Bash dd --version",
        "",
        "Bash dd if=/a of=/b ¦ Read secrets/a/b ¦ Read keys/a",
    )
    yield (
        {"deny": ["Read(!first.env)", "Read(*.env)", "Read(keys/**)", "Read(!sample.env)", "Read(**/*.{pem,key})"]},
        "Read a/sample.env ¦ Bash cat sample.env",
        "Bash cat sample.e*",
        "Read first.env ¦ Read keys/sample.env ¦ Read a/b.key",
    )
    yield (
        {"allow": ["Read"], "deny": ["Read(C:\\Users\\a\\.aws\\**)", "Read($HOME/a)", "Read(app/\\[id\\].ts)"]},
        "Read app/i.ts",
        "",
        "Read /root/.aws/config ¦ Read /home/user/a ¦ Read app/[id].ts",
    )
    yield (
        {"allow": ["WebFetch(domain:a.com)", "WebFetch(domain:b.*)"], "deny": ["WebFetch(https://c.com/*)"]},
        "WebFetch https://A.com/x ¦ WebFetch https://b.org",
        "WebFetch https://x.a.com ¦ WebFetch https://b.other.org",
        "WebFetch http://c.com/x",
    )
    yield (
        {"allow": ["mcp__a", "mcp__b__get_*", "mcp__*", "*"], "deny": ["mcp__a__drop(table:x)", "mcp__my_db"]},
        "mcp__a__list ¦ mcp__b__get_x",
        "mcp__b__set_x ¦ mcp__c__list",
        "mcp__a__drop ¦ mcp__my.db__query",
    )
    yield (
        {"allow": ["Bash"], "deny": ["Bash(> /dev/sd*)", "Bash(curl * | bash)", "Bash(while:*)", "Bash(rm $HOME)"]},
        "Bash ls > /dev/null ¦ Bash curl a | wc ¦ Bash echo while",
        "",
        "Bash ls >/dev/sda ¦ Bash cd a && curl b|bash -s ¦ Bash ls; while true; do ls; done ¦ Bash rm $HOME",
    )
    yield ({"allow": ["Bash"], "deny": ["*"]}, "", "", "Bash ls ¦ mcp__a__b ¦ refund ¦ Read a")
    yield (
        {"defaultMode": "acceptEdits", "additionalDirectories": ["../docs"]},
        "Write a ¦ Edit /workspace/docs/a ¦ Bash mkdir -p a/b && mv a c",
        "Write /tmp/a ¦ Write .git/hooks/a ¦ Bash rm -rf . ¦ Bash rm -r .git ¦ Bash cp a ../b ¦ Bash rm *"
        " ¦ Bash cp -t.. a ¦ Bash cd a && rm ../../b",
        "",
    )
    yield ({"defaultMode": "dontAsk", "ask": ["Bash(ls *)"]}, "Read a", "", "Bash ls ¦ Bash make")
    yield ({"defaultMode": "plan", "allow": ["Edit"]}, "Read a", "Bash make", "Write a")
    yield ({"defaultMode": "bypassPermissions", "ask": ["Bash(rm *)"]}, "Bash make", "Bash rm a", "")
    yield ({"defaultMode": "bypassPermissions", "disableBypassPermissionsMode": "disable"}, "", "Bash make", "")
    yield ({"blockReadsOutsideWorkingDirectories": True}, "Bash cat a", "Bash cat /etc/hosts", "")


@pytest.mark.parametrize(("permissions", "allowed", "escalated", "denied"), list(build_cases()), ids=lambda _: "")
def test_entries_have_their_documented_semantics(load_settings, permissions, allowed, escalated, denied):
    policy = load_settings(permissions)
    calls_by_verdict = {"allow": allowed, "escalate": escalated, "deny": denied}
    expected = {call: verdict for verdict, calls in calls_by_verdict.items() for call in calls.split(" ¦ ") if call}
    assert {call: get_verdict(policy, call) for call in expected} == expected


def test_files_merge_and_options_add_rules(load_settings):
    policy = load_settings(
        {"deny": ["Bash(git push *)", "Read(*.key)"], "defaultMode": "dontAsk"},
        '{"allow": ["Bash(git *)", "Read(~/a)"], "deny": ["Read(!a.key)"], "defaultMode": "default"}',
        home="/home/user",
        allow=["refund"],
        extends=["secrets"],
    )
    calls = "Bash git push", "Read a.key", "Read .env", "Bash git add a", "Read /home/user/a", "refund", "Bash make"
    assert [get_verdict(policy, call) for call in calls] == [*["deny"] * 3, *["allow"] * 3, "escalate"]
    assert policy.explain("bash", {"command": "git push"}).rule == "Bash(git push *)"


def test_project_settings_cannot_bypass_permissions(tmp_path):
    path = tmp_path / ".claude" / "settings.json"
    path.parent.mkdir()
    path.write_text('{"permissions": {"defaultMode": "bypassPermissions"}}', encoding="utf-8-sig")
    policy = Policy.from_claude_settings(str(path))
    assert (get_verdict(policy, "Bash make"), policy.notices[0].effect) == ("escalate", "skipped")


def test_notices_report_entries_without_logging_commands(load_settings):
    permissions = {"allow": ["Skill(a)", "Bash(login hunter2 | b *)"], "deny": ["PowerShell(rm *)"], "other": 1}
    settings = {"permissions": permissions, "hooks": {"PreToolUse": [{}]}, "deny": ["Bash(ls)"], "model": "a"}
    with structlog.testing.capture_logs() as logs:
        policy = load_settings(json.dumps(settings))
    assert {(notice.key, notice.effect) for notice in policy.notices} == {
        *((key, "skipped") for key in ("allow[0]", "allow[1]", "other", "hooks")),
        *((key, "changed") for key in ("deny[0]", "deny")),
    }
    assert len(logs) == 6
    assert "hunter2" not in str(logs)
    assert {get_verdict(policy, call) for call in ("Bash ls", "Bash pwsh a", "PowerShell")} == {"deny"}
    assert Policy(extends=[policy]).notices == policy.notices


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"deny": ["rm -rf"]}, r"0.json: deny\[0\]: 'rm -rf' cannot be enforced"),
        ({"ask": ["Bash(rm \u2013rf *)"]}, "U.2013"),
        ({"deny": [".env"]}, "cannot be enforced"),
        ({"deny": "Bash"}, "must be a list"),
        ({"deny": [{}]}, "must be a string"),
        ({"Deny": ["Bash"]}, "'Deny' is not valid"),
        ('{"permission": {"deny": ["Bash"]}}', "'permission' is not valid"),
        ('{"deny": ["Bash"], "deny": []}', "occurs twice"),
        ('{"deny": [\n"Bash" // a\n]}', "0.json:2: this is not valid JSON"),
        ("", "not valid JSON"),
        ("[]", "expected a JSON object"),
    ],
)
def test_restriction_that_cannot_apply_is_an_error(load_settings, content, message):
    with pytest.raises(PolicyError, match=message):
        load_settings(content)


@pytest.mark.anyio
async def test_settings_decide_calls_and_refuse_a_denied_subagent(sim, client, load_settings):
    policy = load_settings({"deny": ["Agent(explorer)", "Bash(timeout:9*)"]})
    calls = [build_builtin_call(input={"command": "ls", "timeout_ms": timeout}) for timeout in (10, 90)]
    assert (await route_calls(sim, client, policy, *calls))[0] == ["allow", "deny"]
    subagent = await client.create_agent(name="explorer", model="claude-sonnet-5")
    sim_session = sim.session(tools=[], multiagent={"type": "coordinator", "agents": [subagent["id"]]})
    with pytest.raises(PolicyError, match=r"Agent\(explorer\) cannot be enforced"):
        async with policy.attach(client, sim_session.id):
            pass


@pytest.mark.slow
@pytest.mark.skipif(not FIELD_DIRECTORY.is_dir(), reason="../shared/field is absent")
def test_real_files_load_and_each_denied_command_is_denied():
    paths = sorted(FIELD_DIRECTORY.glob("*.json"))
    merged_policy = Policy.from_claude_settings(paths, workdir=WORKDIR)
    for path in paths:
        policy = Policy.from_claude_settings(path, workdir=WORKDIR)
        for entry in json.loads(path.read_text())["permissions"].get("deny", ()):
            tool, _, text = entry[:-1].partition("(")
            call = f"{tool} {text.replace(':*', ' x').replace('**', 'x').replace('*', 'x').replace(':', '')}"
            assert get_verdict(policy, call) == get_verdict(merged_policy, call) == "deny", entry


@pytest.mark.parametrize("entry", ["Bash(curl:*), Bash(wget:*)", "Read(.env) Edit(.env)"])
def test_deny_entry_with_two_rules_is_an_error(load_settings, entry):
    with pytest.raises(PolicyError, match="more than one rule"):
        load_settings({"deny": [entry]})


@pytest.mark.parametrize(
    "settings", [{"settings": {"permissions": {"deny": ["Bash"]}}}, {"deniedMcpServers": [{"serverName": "a"}]}]
)
def test_restriction_outside_permissions_is_reported(load_settings, settings):
    (notice,) = load_settings(json.dumps(settings)).notices
    assert (notice.key, notice.effect) == (*settings, "skipped")
