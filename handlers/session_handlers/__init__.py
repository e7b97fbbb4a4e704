"""Stock handlers, which use only the public API of `session_router`."""

from ._archiving import AutoArchive
from ._audit import AuditLog
from ._cost import CostGuard
from ._policy import Explanation, Policy, PolicyError, PolicySelector, Rule, SettingsNotice
from ._quota import Quota
from ._transcript import Transcript
from .approvals import Inbox, Questions
lazy from ._replay import ReplayReport, RuleSuggestion, VerdictChange, replay_policy

__all__ = [
    "AuditLog",
    "AutoArchive",
    "CostGuard",
    "Explanation",
    "Inbox",
    "Policy",
    "PolicyError",
    "PolicySelector",
    "Questions",
    "Quota",
    "ReplayReport",
    "Rule",
    "RuleSuggestion",
    "SettingsNotice",
    "Transcript",
    "VerdictChange",
    "replay_policy",
]
