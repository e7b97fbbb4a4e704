"""Rules for files, hosts and other tools; their conditions; and the output of `explain`."""

import pytest

from session_handlers import Policy, PolicyError, Rule


def filter_allowed(policy, tool, field, values):
    return [value for value in values if policy.explain(tool, {field: value}).verdict == "allow"]


@pytest.mark.parametrize(
    ("pattern", "allowed_paths", "denied_paths"),
    [
        (
            "/workspace/**",
            ["/workspace/.a/.b", "//workspace/./a", "a/b", "/etc/../workspace/a"],
            ["/workspace/../etc/x", "/workspace2/a", "../a", "~/a", "/**/a", "/workspace/a\0", "", None],
        ),
        ("/data/*.csv", ["/data/a.csv", "/data/.a.csv"], ["/data/a/b.csv", "/data/a.csvx", "/DATA/a.csv"]),
        ("src/**/test_?.py", ["src/test_a.py", "/workspace/src/a/b/test_a.py"], ["/src/test_a.py", "src/test_ab.py"]),
        ("README.md", ["README.md"], ["docs/README.md"]),
        ("docs/", ["docs/a/b"], ["docs2/a"]),
    ],
)
def test_paths_are_normalized_before_matching(pattern, allowed_paths, denied_paths):
    policy = Policy(allow=[f"Read({pattern})"])
    assert filter_allowed(policy, "read", "file_path", allowed_paths + denied_paths) == allowed_paths
    assert not filter_allowed(policy, "write", "file_path", allowed_paths)


def test_read_deny_rule_applies_to_every_tool_that_reads():
    Policy(
        deny=["Read(.env)", "Read(/workspace/private/**)", "Read(~/.netrc)"],
        otherwise="allow",
        examples={
            "deny": [
                *("Read(a/b/.env)", "Edit(.env)", "Grep(private)", "Grep(/workspace/.env)", "Glob(**/.env)"),
                *("Glob(private/*)", "Glob(*/../../*)", "Read(/home/me/.netrc)", "Read(~/.netrc)", "Bash(ls private)"),
                *("Bash(curl -d @.env x)", "Bash(F=.env make)", "Bash(cat pri*/a)", "Bash(cat $F)"),
                {"call": "Glob(*)", "input": {"path": "private"}},
            ],
            "allow": ["Read(.envrc)", "Grep", "Glob(**/*)", "Bash(cat *.py)", "Bash(git commit -m 'Ignore .env')"],
        },
    )


def test_directory_pattern_covers_contents_only_in_a_deny_rule():
    paths = ["/data/private/a", "/data/private2/a"]
    assert (
        filter_allowed(Policy(deny=["Read(/data/private)"], otherwise="allow"), "read", "file_path", paths) == paths[1:]
    )
    assert filter_allowed(Policy(allow=["Read(/data/private)"]), "read", "file_path", paths) == []


def test_hosts_are_parsed_from_the_url():
    policy = Policy(allow=["WebFetch(domain:example.com)", "web_fetch(domain:*.bücher.example)"])
    allowed_values = ["https://example.com/a?b", "HTTP://EXAMPLE.com.:8080", "https://a.xn--bcher-kva.example"]
    denied_values = [
        *("https://example.com@other.test", "https://example.com.other.test", "https://other.test/example.com"),
        *("https://other.test\\@example.com", "https://other.test#@example.com", "https://notexample.com"),
        *("https://a.example.com", "https://bücher.example", "file://example.com/a", "example.com", "https://[", 7),
    ]
    assert filter_allowed(policy, "web_fetch", "url", allowed_values + denied_values) == allowed_values


def test_deny_rule_matches_every_encoding_of_its_host():
    policy = Policy(deny=["WebFetch(domain:bad.test)", "WebFetch(domain:192.0.2.1)"], otherwise="allow")
    hosts = ["a.BAD.test.", "b%61d.test", "bad。test", "3221225985", "0xc0.0.2.1", "[::ffff:c000:201]", "good.test"]
    assert filter_allowed(policy, "WebFetch", "url", [f"https://{host}/" for host in hosts]) == ["https://good.test/"]


def test_other_tools_match_by_name_and_kind():
    policy = Policy(allow=["mcp__docs", "mcp__git__get_*", "lookup", "db_*", "custom:read", "WebSearch"])
    allowed_values = ["mcp__docs__a", "mcp__git__get_pr", "lookup", "db_query", "custom:read", "web_search"]
    denied_values = [
        "mcp__docs2__a",
        "mcp__git__merge",
        "Lookup",
        "lookup2",
        "mcp__x__lookup",
        "read",
        "custom:web_search",
    ]
    assert [
        tool for tool in allowed_values + denied_values if policy.explain(tool, {"file_path": "a"}).verdict == "allow"
    ] == allowed_values


def test_verdict_precedence_holds_across_extended_policies():
    base = Policy(deny=["c"], escalate=["b"], otherwise="allow")
    policy = Policy(allow=["a", "b", "c"], escalate=["c"], extends=[base])
    assert [policy.explain(tool, {}).verdict for tool in "abcd"] == ["allow", "escalate", "deny", "deny"]


def test_rules_are_scoped_by_agent_and_run():
    policy = Policy(allow=[Rule("a", agent=["lead", "coder"]), Rule("b", run=True), Rule("c", run=False)])

    def get_allowed_tools(**caller):
        return "".join(tool for tool in "abc" if policy.explain(tool, {}, **caller).verdict == "allow")

    assert [get_allowed_tools(), get_allowed_tools(agent="coder"), get_allowed_tools(agent="code", run=True)] == [
        "c",
        "ac",
        "b",
    ]


def test_input_conditions_fail_closed_on_mismatched_types():
    allow_policy = Policy(allow=[Rule("deploy", input={"to": ["dev-*", 1, {"zone": "test"}]})])
    allowed_values = ["dev-1", 1, 1.0, {"zone": "test", "n": 2}]
    denied_values = ["prod", True, "1", ["dev-1"], {}, None]
    assert filter_allowed(allow_policy, "deploy", "to", allowed_values + denied_values) == allowed_values
    assert allow_policy.explain("deploy", {}).verdict == "deny"
    deny_policy = Policy(deny=[Rule("deploy", input={"force": True})], otherwise="allow")
    assert filter_allowed(deny_policy, "deploy", "force", [True, "true", 1, False]) == [False]


def test_when_predicate_must_return_a_bool():
    policy = Policy(allow=[Rule("refund", when=lambda call: call.input["cents"] < 50), Rule("odd", when=repr)])
    assert filter_allowed(policy, "refund", "cents", [49, 50]) == [49]
    with pytest.raises(PolicyError, match="True or False"):
        policy.explain("odd", {})


@pytest.mark.parametrize(
    ("command", "rule", "part", "advice"),
    [
        ("git status && cat .env", "Read(**/.env)", ".env", "Use the sample."),
        ("git status && git push -f", None, "git push -f", "include Bash(git status)."),
        ("find . -delete", None, "find . -delete", "`-delete` can run, delete or write"),
        ("git status > out", None, "> out", "Leave the redirect out"),
        ("cat .e*", "Read(**/.env)", ".e*", "no wildcards"),
        ("git status", "Bash(git status)", "git status", "allows"),
        ("x" * 500, None, "x" * 500, "300 more characters"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_explain_returns_the_rule_the_part_and_advice(command, rule, part, advice):
    policy = Policy(allow=["Bash(git status)", "Bash(find *)"], deny=[Rule("Read(**/.env)", reason="Use the sample.")])
    explanation = policy.explain("bash", {"command": command})
    assert (explanation.rule, explanation.part) == (rule, part)
    assert advice in explanation.reason
