"""The `session-router` command."""

from .commands import main

__all__ = ["main"]
