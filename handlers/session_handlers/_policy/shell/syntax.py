"""The syntax tree of a command line, and the builder that groups tokens into it."""

from msgspec import Struct

from .script import Script, Word

_OPENING_KEYWORDS = {"if", "while", "until", "for", "{"}
_PREDECESSORS = {
    "then": {"if", "elif"},
    "elif": {"then"},
    "else": {"then"},
    "fi": {"then", "else"},
    "do": {"while", "until", "for"},
    "done": {"do"},
    "}": {"{"},
}
_CLOSING_KEYWORDS = {"fi", "done", "}"}
_UNSUPPORTED_KEYWORDS = {"case", "esac", "select", "function", "coproc", "in", "[[", "]]"}
KEYWORDS = {"!", *_OPENING_KEYWORDS, *_PREDECESSORS, *_UNSUPPORTED_KEYWORDS}


class Text(Struct, frozen=True):
    """Literal text, and its mask as `expansion` defines it."""

    text: str
    mask: str


class Variable(Struct, frozen=True):
    name: str
    is_quoted: bool
    is_modified: bool = False
    """Whether it has an operator, as in `${name%.py}`, so that its value is unknown."""


class Substitution(Struct, frozen=True):
    nodes: list[Node]
    is_quoted: bool
    is_process: bool = False
    """Whether it is `<(...)` or `>(...)`, which expands to the path of a pipe."""


class Arithmetic(Struct, frozen=True):
    """`$((...))` with no assignment."""

    names: list[str]
    is_quoted: bool


type Part = Text | Variable | Substitution | Arithmetic


class Template(Struct, frozen=True):
    """A word whose expansion depends on the shell's state or, if it has the form `NAME=...`, on its position."""

    parts: list[Part]
    assigned_name: str = ""


type RawWord = Word | Template


class Redirection(Struct):
    operator: str
    target: RawWord
    """The file or, for a here-document or a here-string, the text."""


class SimpleCommand(Struct):
    words: list[RawWord] = []
    redirections: list[Redirection] = []
    source: str = ""
    is_conditional: bool = False
    """Whether it is `[[ ... ]]`, in which case `words` is the expression."""


class Block(Struct):
    """A subshell, a group, an `if` or a loop."""

    keyword: str
    body: list[Node] = []
    words: list[RawWord] = []
    """The words between `for` and `do`."""
    redirections: list[Redirection] = []


type Node = SimpleCommand | Block | str
"""A string is an operator, `!`, or a keyword that divides a block."""


class TreeBuilder:
    """Groups words into commands and blocks, and validates the positions of operators and keywords."""

    def __init__(self, text: str, script: Script) -> None:
        self._text = text
        self._script = script
        self._open_blocks = [Block("")]
        self._open_keywords: list[str] = []
        self._current: SimpleCommand | Block | None = None  # the node that the next word or redirection belongs to
        self._start_index = 0
        self._end_index = 0
        self._requires_command = False  # the previous operator or keyword must be followed by a command
        self._header_keyword = ""  # the keyword that the next words belong to

    @property
    def is_at_command_start(self) -> bool:
        return not (self._current or self._header_keyword)

    @property
    def is_in_header(self) -> bool:
        return bool(self._header_keyword)

    def add_word(self, words: list[RawWord], source: str, end_index: int) -> None:
        if self._header_keyword == "function":
            self._header_keyword = ""
        elif self._header_keyword == "for":
            self._requires_command = False
            if source == "do":
                self._script.mark_unsupported("a loop without a list")
                self.add_separator(";")
            else:
                self._open_blocks[-1].words += words
                self._current = self._open_blocks[-1]
        elif source in KEYWORDS and not (isinstance(self._current, SimpleCommand) and self._current.words):
            self._add_keyword(source)
        else:
            if isinstance(self._current, Block):
                self._check_syntax(False)
                self._flush_command()
            self._extend_node(end_index - len(source), end_index).words += words

    def add_redirection(self, redirection: Redirection, start_index: int, end_index: int) -> None:
        self._check_syntax(not self._header_keyword)
        self._extend_node(start_index, end_index).redirections.append(redirection)

    def add_block(self, block: Block) -> None:
        """Add a block that has no closing keyword."""
        self._check_syntax(self.is_at_command_start)
        self._flush_command()
        self._open_blocks[-1].body.append(block)
        self._current = block
        self._requires_command = False

    def add_separator(self, operator: str) -> None:
        if self._header_keyword or not self._current:
            self._check_syntax(operator == "\n" or (operator == ";" and bool(self._current)))
        if self._current:
            self._requires_command = operator not in ("\n", ";", "&")
            self._open_blocks[-1].body.append(operator)
        self._flush_command()

    def finish_tree(self) -> list[Node]:
        self._check_syntax(not (self._requires_command or self._open_keywords))
        self._flush_command()
        return self._open_blocks[0].body

    def _extend_node(self, start_index: int, end_index: int) -> SimpleCommand | Block:
        if not self._current:
            self._current = SimpleCommand()
            self._open_blocks[-1].body.append(self._current)
            self._start_index = start_index
            self._requires_command = False
        self._end_index = end_index
        return self._current

    def _add_keyword(self, keyword: str) -> None:
        self._check_syntax(not self._current or (isinstance(self._current, Block) and keyword in _PREDECESSORS))
        self._flush_command()
        if keyword in _UNSUPPORTED_KEYWORDS:
            self._script.mark_unsupported(f"`{keyword}`")
        elif keyword in _OPENING_KEYWORDS:
            block = Block(keyword)
            self._open_blocks[-1].body.append(block)
            self._open_blocks.append(block)
            self._open_keywords.append(keyword)
        elif keyword == "!":
            self._open_blocks[-1].body.append(keyword)
        elif self._open_keywords:
            self._check_syntax(not self._requires_command and self._open_keywords[-1] in _PREDECESSORS[keyword])
            if keyword in _CLOSING_KEYWORDS:
                self._open_keywords.pop()
                self._current = self._open_blocks.pop()
            else:
                block = self._open_blocks[-1]
                # Nothing may come between the list of a `for` and its `do`.
                self._check_syntax(block.keyword != "for" or len(block.body) == 1)
                self._open_keywords[-1] = keyword
                block.body.append(keyword)
        else:
            self._check_syntax(False)
        self._requires_command = not self._current
        self._header_keyword = keyword if keyword in ("for", "function") else ""

    def _flush_command(self) -> None:
        if isinstance(self._current, SimpleCommand):
            self._current.source = self._text[self._start_index : self._end_index]
        self._current = None
        self._header_keyword = ""

    def _check_syntax(self, is_valid: bool) -> None:
        if not is_valid:
            self._script.mark_unsupported("a syntax error, or syntax that is not supported")
