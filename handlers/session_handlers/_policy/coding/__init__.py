"""The `coding` preset: models of common programs, and the matcher that checks a command against them."""

from .checker import CommandChecker
from .matcher import ProgramMatcher
from .workspace import Workspace

__all__ = ["CommandChecker", "ProgramMatcher", "Workspace"]
