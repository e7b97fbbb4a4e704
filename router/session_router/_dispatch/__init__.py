"""Runs observers, approvers and tools, for both sessions and conversations."""
