"""Loading policy files, and the errors for invalid settings and patterns."""

import pytest

from session_handlers import Policy, PolicyError, Rule

VALID_POLICY = """\
extends = ["secrets", "base.toml"]
allow = ["Bash(cat *)", { pattern = "deploy", agent = "lead", input = { target = "staging" } }]
otherwise = "escalate"

[[deny]]
pattern = "Bash(sudo *)"
reason = "Do without root."

[examples]
allow = ["Bash(cat a | ls)", { call = "deploy", agent = "lead", input = { target = "staging" } }]
deny = ["Bash(cat .env)"]
"""


@pytest.mark.parametrize("options", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_load_includes_extended_files_and_presets(tmp_path, options):
    (tmp_path / "base.toml").write_text('allow = ["Bash(ls)"]')
    (tmp_path / "policy.toml").write_text(VALID_POLICY, **options)
    policy = Policy.load(tmp_path / "policy.toml")
    assert policy.explain("deploy", {"target": "staging"}).verdict == "escalate"
    assert policy.rules["deny"][0] == Rule("Bash(sudo *)", reason="Do without root.")
    assert policy.test({"allow": ["Bash(ls)"], "deny": ["Bash(sudo ls)"]}) == 2


@pytest.mark.parametrize(
    ("text", "expected_fragments"),
    [
        ('\nalow = ["Read"]', ["policy.toml:2:", "Did you mean 'allow'?"]),
        ('deny = "Read"', ["policy.toml:1:", "deny = [...]"]),
        ('deny = [\n"Read",\n"Bash(ls",\n]', ["policy.toml:3: deny[1]", "both parentheses"]),
        ('deny = ["Read" "Edit"]', ["policy.toml", "line 1", "commas"]),
        ("", ["sets nothing"]),
        ("deny = [7]", ["deny[0]", "`pattern`"]),
        ('[[deny]]\npattern = "Read"\nagnet = "a"', ["policy.toml:3:", "Did you mean 'agent'?"]),
        ('[[deny]]\npattern = "Read"\nrun = "yes"', ["policy.toml:3:", "true or false"]),
        ('[[deny]]\npattern = "Read"\nwhen = "x"', ["Python function"]),
        ('[[allow]]\npattern = "Read"\nagent = []', ["a name or a list"]),
        ('otherwise = "ask"', ["policy.toml:1: otherwise", "allow, escalate, deny"]),
        ('extends = ["secret"]', ["Did you mean 'secrets'?"]),
        ('extends = ["policy.toml"]', ["extends itself"]),
        ('extends = ["gone.toml"]', ["gone.toml", "Check the path"]),
        ('workdir = "src"', ["full path"]),
        ("escalation_timeout = 0", ["above 0"]),
        ('unenforced = ["Bash(ls)"]', ["unenforced[0]"]),
        ('[examples]\nalow = ["Read(a)"]', ["policy.toml:2:", "Did you mean 'allow'?"]),
        ('[examples]\nallow = ["Read(a)", "b"]', ["policy.toml:2:", "allow[0]: Read(a) gets deny", "allow[1]"]),
        ('[examples]\ndeny = ["Bsh(ls)"]', ["examples.deny[0]", "built-in"]),
        ("# caf\udce9", ["Save it as UTF-8"]),
    ],
)
def test_invalid_file_error_names_the_location_and_the_fix(tmp_path, text, expected_fragments):
    (tmp_path / "policy.toml").write_text(text, encoding="utf-8", errors="surrogateescape")
    with pytest.raises(PolicyError) as exc_info:
        Policy.load(tmp_path / "policy.toml")
    assert [fragment for fragment in expected_fragments if fragment not in str(exc_info.value)] == []


@pytest.mark.parametrize(
    ("pattern", "fix"),
    [
        ("Bash(git * main)", "last word"),
        ("Bash(ls*)", "last word"),
        ("Bash(ls && pwd)", "one command"),
        ("Bash(echo $X)", "a variable"),
        ("Bash()", "empty"),
        ("Bsh(ls)", "only Bash"),
        ("Webfetch", "write WebFetch"),
        ("WebFetch(https://example.com)", "domain:example.com"),
        ("WebFetch(domain:example.com/docs)", "only a host name"),
        ("Read(*.{a,b})", "a rule of its own"),
        ("Read(src/**.py)", "for any directories"),
        ("Read(~/a)", "full path"),
        ("Read(.env, .netrc)", "one path"),
        ('Read(".env")', "no quotes"),
        ('Bash("rm -rf")', "no quotes"),
        ("Bash(git push, git commit)", "one command"),
        ("Bash(rm\xa0-rf *)", "plain spaces"),
        ("Bash(\u201crm\u201d *)", "straight quotes"),
        ("Read,Write", "a rule of its own"),
        ("*", "otherwise"),
    ],
)
def test_invalid_pattern_error_names_the_fix(pattern, fix):
    with pytest.raises(PolicyError, match=fix):
        Policy(allow=[pattern])
