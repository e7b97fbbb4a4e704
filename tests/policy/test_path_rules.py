"""The base directory of a rule's path, and the files that the presets protect."""

import pytest

from session_handlers import Policy, PolicyError

PRESETS = ["read_only_shell", "secrets", "workspace_reads", "workspace_writes"]
POLICIES = [Policy(extends=PRESETS), Policy(extends=PRESETS, workdir="/workspace/shop")]


def get_verdict(policy, tool, path):
    return policy.explain(tool, {"file_path": path}).verdict


@pytest.mark.parametrize(
    ("pattern", "path"),
    [
        ("./vault.yml", "/workspace/shop/vault.yml"),
        ("keys/**", "/workspace/shop/keys/a"),
        ("config/*.yml", "/workspace/shop/config/a.yml"),
        ("/keys/**", "/workspace/keys/a"),
        ("/keys/**", "/workspace/shop/keys/a"),
        ("/keys/**", "/keys/a"),
        ("/data/**", "/workspace/shop/data/a"),
    ],
)
def test_deny_rule_covers_each_project_root(pattern, path):
    policy = Policy(deny=[f"Read({pattern})"], otherwise="allow")
    assert get_verdict(policy, "read", path) == "deny"
    assert policy.explain("bash", {"command": f"cat {path}"}).verdict == "deny"
    assert get_verdict(policy, "read", "/workspace/shop/README.md") == "allow"


@pytest.mark.parametrize("pattern", ["/**", "/src/**", "/*.md"])
def test_allow_rule_with_an_ambiguous_root_is_rejected(pattern):
    with pytest.raises(PolicyError, match="sandbox's root"):
        Policy(allow=[f"Write({pattern})"])


def test_inherited_rules_keep_their_workdir():
    base = Policy(workdir="/workspace/api", allow=["Write(./**)"], deny=["Write(migrations/**)"])
    policy = Policy(extends=[Policy(extends=[base])], workdir="/workspace/web")
    paths = "/workspace/api/migrations/1.sql", "/workspace/api/main.py", "/workspace/web/main.py"
    assert [get_verdict(policy, "write", path) for path in paths] == ["deny", "allow", "deny"]


@pytest.mark.parametrize(
    "command",
    [
        *("head staging.env", "tail gcp/credentials.json", "cat infra/prod.tfstate", "cat secrets.yaml"),
        *("cat prod.tfvars", "cat cred*.json", "cat service-account.json", "jq -n env"),
        *("grep -rn BEGIN --include='id_*' src", "grep -r x --include '*.pem' src", "rg x -g '.env*' src"),
        *("rg x --glob='*.{ts,key}'", "git grep x -- '*.pem'"),
        *("grep -r API_KEY .", "grep -R API_KEY", "egrep --recursive x /workspace", "grep -d recurse x /"),
        *("cd src && grep -r x ..", "grep -r x /workspace/shop", "grep -r x --exclude-dir=.git ."),
        *("rg -uu API_KEY", "rg --hidden --no-ignore x .", "git grep --no-index x", "diff -rN . /tmp/empty"),
        *("timeout 5 grep -r x ~", "grep -r x --include='*' .", "rg -t sh KEY", "cat gcp-key.json", "cat .env~"),
        *("cat *.json", "cat .e*", "head k8s/*.yaml", "cat gcp-*.json", "grep -r x --include='*.yaml' ."),
        *("cat config/secrets.prod.yaml", "cat .flaskenv", "cat ~/.bash_history", "grep -r x /workspace/other"),
    ],
)
def test_secrets_preset_denies_reads_of_secret_files(command):
    assert [policy.explain("bash", {"command": command}).verdict for policy in POLICIES] == ["deny", "deny"]


@pytest.mark.parametrize(
    "command",
    [
        *(
            "rg -l API_KEY",
            "rg -t py API_KEY",
            "rg main",
            "git grep API_KEY",
            "grep -r API_KEY --include='*.py' .",
            "grep -rn x src",
        ),
        *("cd src && grep -r x .", "head data/*.csv", "grep -rn x README.md", "grep -n process.env src/a.ts"),
        *("diff /workspace/a.txt /workspace/b.txt", "diff a.js b.js", "grep -rn x packages scripts Makefile"),
        "grep -r x --include='*.php' .",
    ],
)
def test_secrets_preset_allows_routine_reads(command):
    assert [policy.explain("bash", {"command": command}).verdict for policy in POLICIES] == ["allow", "allow"]


@pytest.mark.parametrize("root", ["shop", "./shop/", "../shop", "src shop", "example.com", "/workspace/next.js"])
def test_search_of_a_repository_under_the_default_workdir_is_denied(root):
    assert POLICIES[0].explain("bash", {"command": f"grep -r KEY {root}"}).verdict == "deny"


@pytest.mark.parametrize(
    "command",
    [
        "rg API_KEY",
        "rg -i password config",
        "grep -r KEY src",
        "grep -rv x src",
        "rg . src",
        "grep KEY data/*.csv",
        "cat *.csv",
    ],
)
def test_secrets_preset_denies_a_search_or_glob_that_is_likely_to_print_a_secret(command):
    assert [policy.explain("bash", {"command": command}).verdict for policy in POLICIES] == ["deny", "deny"]


@pytest.mark.parametrize("command", ["rg KEYWORD", "grep -rn resetPassword src", "git log | rg KEY", "rg KEY src/a.py"])
def test_secrets_preset_allows_other_searches(command):
    assert [policy.explain("bash", {"command": command}).verdict for policy in POLICIES] == ["allow", "allow"]


def test_secrets_preset_judges_the_grep_tool_by_its_pattern():
    inputs = [{"pattern": "SECRET"}, {"pattern": "SECRET", "path": "src/a.py"}, {"pattern": "def main"}]
    assert [POLICIES[1].explain("grep", tool_input).verdict for tool_input in inputs] == ["deny", "allow", "allow"]


def test_denied_search_names_an_alternative():
    reason = POLICIES[0].explain("bash", {"command": "grep -r API_KEY ."}).reason
    assert all(alternative in reason for alternative in ("`rg`", "`git grep`", "--include"))


@pytest.mark.parametrize(
    ("tool", "path", "expected"),
    [
        ("write", "/mnt/session/outputs/chart.png", "allow"),
        ("read", "/mnt/session/uploads/notes.txt", "allow"),
        ("edit", "/mnt/memory/team/notes.md", "allow"),
        ("write", "/mnt/session/uploads/notes.txt", "deny"),
        ("read", "/mnt/session/uploads/.env", "deny"),
    ],
)
def test_workspace_presets_cover_platform_directories(tool, path, expected):
    assert get_verdict(POLICIES[1], tool, path) == expected
