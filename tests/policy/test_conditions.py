"""Conditions on a call's input, and the rejection of misleading rule text."""

import pytest

from session_handlers import Policy, PolicyError, Rule


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ({"lt": 50}, [49.5]),
        ({"le": 50}, [49.5, 50]),
        ({"gt": 50}, [51]),
        ({"ge": 50}, [50, 51]),
        ({"gt": 49.5, "lt": 51}, [50]),
        ([{"lt": 50}, {"gt": 50}], [49.5, 51]),
    ],
)
def test_numeric_conditions_compare_numbers(bounds, expected):
    rule = Rule("order", input={"units": bounds})
    for verdict, policy in ("allow", Policy(allow=[rule])), ("deny", Policy(deny=[rule], otherwise="allow")):
        verdicts = {units: policy.explain("order", {"units": units}).verdict for units in (49.5, 50, 51)}
        assert [units for units in verdicts if verdicts[units] == verdict] == expected


@pytest.mark.parametrize("item", [None, {}, *({"units": units} for units in (None, "1", True, [1], {}, float("nan")))])
def test_non_numeric_value_is_not_allowed_and_does_not_escape_a_deny_rule(item):
    allow_policy = Policy(allow=[Rule("order", input={"item": {"units": {"le": 50}}})])
    deny_policy = Policy(deny=[Rule("order", input={"item": {"units": {"gt": 50}}})], otherwise="allow")
    assert [policy.explain("order", {"item": item}).verdict for policy in (allow_policy, deny_policy)] == [
        "deny",
        "deny",
    ]


def test_numeric_condition_loads_from_toml(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text('allow = [{ pattern = "refund", input = { cents = { gt = 0, le = 5000 } } }]')
    policy = Policy.load(path)
    assert [policy.explain("refund", {"cents": cents}).verdict for cents in (0, 5000, 5001)] == [
        "deny",
        "allow",
        "deny",
    ]


@pytest.mark.parametrize(
    "condition",
    [
        *(">=50", "< 5", "≥ 50", "!=0", "50+", "1..5", "units > 50", "gte 50", "!production"),
        *("^prod", "prod$", "prod.*", "prod|staging", r"\d+", "[0-9]+", "(?i)prod", "{a,b}", "re:prod"),
        *({"gte": 50}, {">": 50}, {"$gt": 50}, {"le": "50"}, {"le": True}, {"le": 5, "eq": 1}, {"gt": 9, "lt": 1}),
        *([], {}, ["a", ">5"], float("nan")),
    ],
    ids=repr,
)
def test_misleading_condition_is_rejected(condition):
    with pytest.raises(PolicyError):
        Policy(deny=[Rule("order", input={"units": condition})])


@pytest.mark.parametrize(
    ("pattern", "value"),
    [("*.csv", "a.csv"), ("v1.*", "v1.2"), ("*@example.com", "a@example.com"), ("eu-[12]", "eu-1"), ("C++", "C++")],
)
def test_wildcard_condition_is_accepted(pattern, value):
    assert Policy(allow=[Rule("send", input={"to": pattern})]).explain("send", {"to": value}).verdict == "allow"


@pytest.mark.parametrize(
    ("tool", "conditions"),
    [
        ("Bash", {"command": "make check*"}),
        ("Bash", {"cmd": "ls"}),
        ("Write", {"file_path": "/workspace/*"}),
        ("WebFetch", {"url": "https://example.com*"}),
    ],
)
def test_text_condition_on_a_parsed_field_is_rejected(tool, conditions):
    with pytest.raises(PolicyError):
        Policy(allow=[Rule(tool, input=conditions)])


@pytest.mark.parametrize(
    ("field", "pattern", "allowed", "denied"),
    [("command", "make check*", "make check -j2", "make check; make release"), ("path", "a/*", "a/b", "a/../c")],
)
def test_wildcard_allows_no_second_command_or_parent_directory(field, pattern, allowed, denied):
    policy = Policy(allow=[Rule("run", input={field: pattern})])
    assert [policy.explain("run", {field: value}).verdict for value in (allowed, denied)] == ["allow", "deny"]


@pytest.mark.parametrize(
    "pattern",
    [
        *("Bash(git push \u2013force *)", "Bash(git\u200b push *)", "Bash(git\xa0push *)", "Bash($ git push *)"),
        *("Bash(Git push *)", "Bash(git Push *)", "Bash(git push --Force *)", "Bash(git push \u2026)"),
        *("Read(.en\u200bv)", "Read(prod\u2011keys/**)", "Read(keys/\uff0a)", "re\xadfund", "r\u0435fund"),
    ],
    ids=ascii,
)
def test_pasted_typography_is_rejected(pattern):
    with pytest.raises(PolicyError):
        Policy(deny=[pattern])
