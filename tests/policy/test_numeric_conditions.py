"""A value that cannot be compared never satisfies an allow rule, and never escapes a deny or escalate rule."""

import math
from decimal import Decimal

import pytest

from session_handlers import Policy, PolicyError, Rule

INCOMPARABLE_VALUES = ("10", True, False, None, math.nan, math.inf, -math.inf, [10], {"le": 1})
MATCHES_BY_OPERATOR = {"lt": "11000", "le": "11100", "gt": "00011", "ge": "00111"}
BOUND = 2**53  # the next integer has no float
NUMBERS = (-(10**400), BOUND - 1, float(BOUND), BOUND + 1, 10**400)


@pytest.mark.parametrize("verdict", ["allow", "escalate", "deny"])
@pytest.mark.parametrize("operator", MATCHES_BY_OPERATOR)
def test_operator_in_python_and_toml(tmp_path, verdict, operator):
    otherwise = "deny" if verdict == "allow" else "allow"
    path = tmp_path / "policy.toml"
    rule_text = f'{{ pattern = "refund", input.order.cents = {{ {operator} = {BOUND} }} }}'
    path.write_text(f'otherwise = "{otherwise}"\n{verdict} = [{rule_text}]')
    rule = Rule("refund", input={"order": {"cents": {operator: BOUND}}})
    incomparable_inputs = [{"order": {"cents": value}} for value in INCOMPARABLE_VALUES]
    incomparable_inputs += [{}, {"order": {}}, {"order": 1}, {"order": [{"cents": "1"}]}]
    for policy in Policy.load(path), Policy(otherwise=otherwise, **{verdict: [rule]}):
        verdicts = [policy.explain("refund", {"order": {"cents": number}}).verdict for number in NUMBERS]
        assert "".join(str(int(actual == verdict)) for actual in verdicts) == MATCHES_BY_OPERATOR[operator]
        assert "allow" not in {policy.explain("refund", input).verdict for input in incomparable_inputs}


@pytest.mark.parametrize("bound", ['"5"', "true", "nan", "inf", "[5]"])
def test_bound_must_be_a_finite_number(tmp_path, bound):
    path = tmp_path / "policy.toml"
    path.write_text(f'deny = [{{ pattern = "refund", input.cents.gt = {bound} }}]')
    with pytest.raises(PolicyError, match="finite number"):
        Policy.load(path)


@pytest.mark.parametrize("condition", [{"ge": Decimal("0.3")}, {"le": Decimal("0.3")}, Decimal("0.3")])
def test_decimal_bound_equals_the_same_json_number(condition):
    policy = Policy(deny=[Rule("refund", input={"amount": condition})], otherwise="allow")
    assert policy.explain("refund", {"amount": 0.3}).verdict == "deny"
