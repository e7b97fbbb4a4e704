"""Answers a session's open calls."""
