"""Translates the permissions in Claude Code's settings files into rules."""

from .foreign_tools import ForeignToolRule, check_subagent_rules
from .notices import SettingsNotice
from .translation import translate_settings

__all__ = ["ForeignToolRule", "SettingsNotice", "check_subagent_rules", "translate_settings"]
