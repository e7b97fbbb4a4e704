"""Static analysis of a bash command line: the commands that it may run and the files that it may open."""

from .script import Command, Script, Word
from .wrappers import parse_script

__all__ = ["Command", "Script", "Word", "parse_script"]
