"""Replays recorded calls against a policy before it is rolled out."""

from .report import ReplayReport, RuleSuggestion, VerdictChange
from .runner import replay_policy

__all__ = ["ReplayReport", "RuleSuggestion", "VerdictChange", "replay_policy"]
