"""Approval policies: rules in the form `Tool(pattern)` that allow, escalate or deny tool calls."""

from .claude import SettingsNotice
from .errors import PolicyError
from .evaluator import Explanation
from .examples import Example
from .policy import Policy
from .presets import PRESETS
from .rules import Rule, Verdict
from .selector import PolicySelector

__all__ = [
    "PRESETS",
    "Example",
    "Explanation",
    "Policy",
    "PolicyError",
    "PolicySelector",
    "Rule",
    "SettingsNotice",
    "Verdict",
]
