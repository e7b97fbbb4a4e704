"""Limits on the number of a tool's calls, or on the sum of one of their input fields."""

from .quota import Quota, resolve_replayed_call

__all__ = ["Quota", "resolve_replayed_call"]
