"""A single-pass parser for the subset of bash's grammar that can be analyzed reliably.

Any other construct is marked as unsupported, which prevents an allow verdict. Parsing continues after it, so that
deny rules still match the rest. tree-sitter-bash is not used: it misparses some input without reporting an error,
and takes many seconds on some short input.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from .expansion import decode_ansi_c_string, expand_word, quote_text
from .script import Script, Word
from .syntax import (
    KEYWORDS,
    Arithmetic,
    Block,
    Node,
    Part,
    RawWord,
    Redirection,
    SimpleCommand,
    Substitution,
    Template,
    Text,
    TreeBuilder,
    Variable,
)

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")
_BLANKS_AND_COMMENT = re.compile(r"(?:[ \t]++|\\\n)*+(?:#[^\n]*+)?")
_WORD_END = r"(?![^ \t\n;&|)])"
_PLAIN_WORD = r"(?:-[A-Za-z0-9_./:@%+,^=-]*+|[A-Za-z0-9_./:@%+,^-]++)" + _WORD_END
_QUOTED_WORD = rf"""(?:"(?:[^"\\$`]++|\\[^"\\$`\n])*+"|'[^']*+'){_WORD_END}"""
_PLAIN_WORDS = f"{_PLAIN_WORD}(?: (?:{_PLAIN_WORD}|{_QUOTED_WORD})){{0,31}}+"
_PLAIN_WORD_TEXT = re.compile(r"""'([^']*+)'|"([^"]*+)"|([^ ]++)""")
# The usual form of a commit message. A line that starts with the delimiter or is continued needs the general path.
_MESSAGE = r"\"\$\(cat <<'EOF'\n(?P<body>(?:(?!EOF)[^\n]*+(?<!\\)\n)*+)EOF\n\)\""
_TOKEN = re.compile(
    _BLANKS_AND_COMMENT.pattern + rf"+(?:(?P<plain>(?P<words>{_PLAIN_WORDS})(?: 2>(?:&1|/dev/null){_WORD_END})?)"
    rf"|(?P<quoted>{_QUOTED_WORD})|(?P<duplication>2>&1){_WORD_END}"
    rf"|(?P<message>{_MESSAGE}){_WORD_END}"
    r"|(?P<redirect>(?P<fd>[0-9]*+|\{\w++\})(?P<op><<<|<<-|<<|>>|>\||>&|<&|<>|[<>](?!\())|&>>?)"
    r"|(?P<separator>&&|\|\||\|&|[;&|\n])|(?P<open>\()|(?P<close>\))|(?P<end>\Z))?"
)
_WORD_PART = re.compile(
    r"(?P<bare>[^ \t\n;&|()<>'\"\\$`]++)|'(?P<quoted>[^']*+)'|\\(?P<escaped>.)"
    r"|\$'(?P<ansi>(?:[^'\\]++|\\.)*+)'|(?P<double>\")|(?P<process>[<>]\()|(?P<expansion>[$`])|(?P<broken>['\\])",
    re.DOTALL,
)
_CONDITIONAL_OPERATOR = re.compile(r"(?:&&|\|\||[()<>])(?=[ \t])")
_QUOTED_TEXT = re.compile(r'(?:[^"\\$`]++|\\[^"\\$`\n])++')
_EXIT_STATUS = re.compile(r"\?|\{\?\}|\{PIPESTATUS\[[0-9]\]\}")
_MODIFIED_VARIABLE = re.compile(r"\{([A-Za-z_]\w*+)(?:%%?|##?|:-)[\w*./-]*+\}", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_]\w*+|[0-9@*#$!-]|\{\w++\}", re.ASCII)
_OPERAND = r"(?:\$?[A-Za-z_]\w*+|[0-9]++)"
_ARITHMETIC = re.compile(rf"\(\( *+{_OPERAND}(?: *+[-+*/%] *+{_OPERAND}){{0,16}} *+\)\)", re.ASCII)
_ARITHMETIC_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_ASSIGNED_NAME = re.compile(r"[A-Za-z_]\w*+\+?(?==)", re.ASCII)
_BACKTICKS = re.compile(r"((?:[^`\\]++|\\.)*+)`", re.DOTALL)
_DELIMITER = re.compile(r"""(['"]?)[\w.-]{1,64}\1|\\\w{1,64}""")
_UNSPACED_CONTINUATION = "a line continuation with no space before it"


def build_tree(text: str, script: Script) -> list[Node]:
    """Parse `text`. Unsupported syntax is recorded in `script`."""
    script.count_work(character_count=len(text))
    if not text.isprintable() and _CONTROL_CHARACTER.search(text):
        script.mark_unsupported("a control character")
    return _Scanner(text, script).scan_commands()


def _split_plain_words(text: str) -> list[str]:
    has_quotes = '"' in text or "'" in text
    return [*map("".join, _PLAIN_WORD_TEXT.findall(text))] if has_quotes else text.split(" ")


@lru_cache(maxsize=16)
def _compile_last_line(delimiter: str, operator: str, is_in_substitution: bool) -> re.Pattern[str]:
    indent = "\t*+" if operator == "<<-" else ""
    # Within a substitution, bash may also end the document at a line that only starts with the delimiter.
    anchor = "" if is_in_substitution else "$"
    return re.compile(rf"^{indent}{re.escape(delimiter)}{anchor}(.*)\n?", re.MULTILINE)


class _Heredoc(NamedTuple):
    redirection: Redirection
    delimiter: str
    is_expanded: bool


class _Scanner:
    """Tokenizes `text`."""

    def __init__(self, text: str, script: Script) -> None:
        self._text = text
        self._script = script
        self._position = 0
        self._pending_heredocs: list[_Heredoc] = []  # their bodies start after the next newline
        self._is_in_substitution = False

    def scan_commands(self, *, in_parentheses: bool = False) -> list[Node]:
        script = self._script
        builder = TreeBuilder(self._text, script)
        while token := _TOKEN.match(self._text, self._position):
            script.count_work()
            self._position = token.end()
            match token.lastgroup:
                case "plain":  # the fast path, for words that need no expansion and a redirect that opens no file
                    source = token["plain"]
                    texts = _split_plain_words(token["words"])
                    if texts[0] in KEYWORDS or builder.is_in_header:
                        source = texts[0]
                        del texts[1:]
                        self._position = token.start("plain") + len(source)
                    script.count_work(len(texts) - 1)
                    builder.add_word([*map(Word, texts)], source, self._position)
                case "quoted":
                    builder.add_word([Word(token["quoted"][1:-1])], token["quoted"], self._position)
                case "message":
                    script.stdin_texts.append(token["body"])
                    command = SimpleCommand([Word("cat")], [Redirection("<<", Word(token["body"]))], "cat <<'EOF'")
                    template = Template([Substitution([command], is_quoted=True)])
                    builder.add_word([template], token["message"], self._position)
                case "duplication":
                    builder.add_redirection(Redirection(">&", Word("1")), token.start("duplication"), self._position)
                case None:
                    words, source = self._scan_word()
                    if source == "[[" and builder.is_at_command_start:
                        builder.add_block(Block("{", [self._scan_conditional()]))
                    else:
                        builder.add_word(words, source, self._position)
                case "redirect":
                    redirection = self._scan_redirection(token["fd"] or "", token["op"] or ">")
                    builder.add_redirection(redirection, token.start("redirect"), self._position)
                case "separator":
                    builder.add_separator(token["separator"])
                    if token["separator"] == "\n":
                        self._scan_heredocs()
                    elif token["separator"] == "&" and self._is_at_continuation():  # bash would join it to a `>`
                        script.mark_unsupported(_UNSPACED_CONTINUATION)
                case "open":
                    builder.add_block(Block("(", self._scan_parentheses()))
                case "close" if not in_parentheses:
                    script.mark_unsupported("an unmatched parenthesis")
                    builder.add_separator("\n")
                case kind:
                    if kind == "end" and (in_parentheses or self._pending_heredocs):
                        script.mark_unsupported("an unclosed parenthesis or here-document")
                    break
        return builder.finish_tree()

    def _consume_pattern(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._position):
            self._position = match.end()
        return match

    def _peek_character(self) -> str:
        return self._text[self._position : self._position + 1]

    def _is_at_continuation(self) -> bool:
        return self._text.startswith("\\\n", self._position)

    def _scan_parentheses(self) -> list[Node]:
        if self._peek_character() in ("(", ")") or self._is_at_continuation():
            self._script.mark_unsupported("arithmetic or empty parentheses")
        with self._script.track_depth():
            return self.scan_commands(in_parentheses=True)

    def _scan_conditional(self) -> SimpleCommand:
        """Scan the rest of `[[ ... ]]`, which must be on one line and have blanks around its operators."""
        start = self._position - len("[[")
        command = SimpleCommand(is_conditional=True)
        while self._peek_character() in (" ", "\t"):
            self._script.count_work()
            self._consume_pattern(_BLANKS_AND_COMMENT)
            # The operand of `=~` has its own syntax, in which a parenthesis continues the word.
            if command.words[-1:] != [Word("=~")] and (operator := self._consume_pattern(_CONDITIONAL_OPERATOR)):
                command.words.append(Word(operator[0]))
                continue
            words, source = self._scan_word()
            if source == "]]":
                command.source = self._text[start : self._position]
                return command
            command.words += words
        self._script.mark_unsupported("this use of `[[`")
        return command

    def _scan_word(self) -> tuple[list[RawWord], str]:
        """Return the next word, expanded if that needs no state, and its source text."""
        start = self._position
        parts: list[Part] = []
        while match := _WORD_PART.match(self._text, self._position):
            self._position = match.end()
            if match.start() > start:
                self._script.count_work()
            parts += self._scan_word_part(match)
        source = self._text[start : self._position]
        if source.startswith(("~''", '~""', "~$''")):
            self._script.mark_unsupported("a tilde before empty quotes")
        texts = [part for part in parts if isinstance(part, Text)]
        assigned_name = _ASSIGNED_NAME.match(source)
        if assigned_name or len(texts) < len(parts):
            return [Template(parts, assigned_name[0] if assigned_name else "")], source
        text = "".join([part.text for part in texts])
        return [*expand_word(text, "".join([part.mask for part in texts]), self._script)], source

    def _scan_word_part(self, match: re.Match[str]) -> list[Part]:
        """Consume the rest of the construct that `match` opens."""
        match match.lastgroup:
            case "bare":
                return [Text(match[0], match[0])]
            case "escaped" if match[0] == "\\\n":
                if self._peek_character() not in (" ", "\t"):
                    self._script.mark_unsupported(_UNSPACED_CONTINUATION)
                return []
            case "ansi":
                return [quote_text(decode_ansi_c_string(match["ansi"], self._script))]
            case "double":
                return self.scan_quoted_text(terminator='"')
            case "process":
                return [Substitution(self._scan_substitution(), is_quoted=True, is_process=True)]
            case "expansion":
                return [self._scan_expansion(match[0], is_quoted=False)]
            case "broken":
                self._script.mark_unsupported("an unclosed quote")
                return []
            case kind:
                return [quote_text(match[kind or 0])]

    def scan_quoted_text(self, terminator: str) -> list[Part]:
        """Scan to `terminator`, or to the end if it is empty. Only `$`, backticks and backslashes are special."""
        parts: list[Part] = []
        while True:
            self._script.count_work()
            if quoted_text := self._consume_pattern(_QUOTED_TEXT):
                parts.append(quote_text(quoted_text[0]))
            character = self._peek_character()
            self._position += len(character)
            if character in (terminator, ""):
                if character != terminator:
                    self._script.mark_unsupported("an unclosed quote")
                return parts or [quote_text("")]
            if character == "\\":
                character = self._peek_character()
                self._position += len(character)
                keeps_backslash = character == '"' and not terminator
                parts.append(quote_text('\\"' if keeps_backslash else character.strip("\n")))
            else:
                parts.append(quote_text('"') if character == '"' else self._scan_expansion(character, is_quoted=True))

    def _scan_expansion(self, sigil: str, *, is_quoted: bool) -> Part:
        next_character = self._peek_character()
        if sigil == "`":
            return Substitution(self._scan_backticks(), is_quoted)
        if arithmetic := self._consume_pattern(_ARITHMETIC):
            return Arithmetic(_ARITHMETIC_NAME.findall(arithmetic[0]), is_quoted)
        if next_character == "(":
            self._position += 1
            return Substitution(self._scan_substitution(), is_quoted)
        if self._consume_pattern(_EXIT_STATUS):
            return Variable("?", is_quoted)
        if modified_variable := self._consume_pattern(_MODIFIED_VARIABLE):
            return Variable(modified_variable[1], is_quoted, is_modified=True)
        if name := self._consume_pattern(_VARIABLE):
            if self._is_at_continuation() and name[0][0] != "{":  # the name continues on the next line
                self._script.mark_unsupported(_UNSPACED_CONTINUATION)
            return Variable(name[0].strip("{}"), is_quoted)
        if next_character in ("{", "[") or self._is_at_continuation() or (next_character == '"' and not is_quoted):
            self._script.mark_unsupported("an expansion other than $NAME, ${NAME} and $(...)")
        return quote_text("$") if is_quoted else Text("$", "$")

    def _scan_substitution(self) -> list[Node]:
        outer_heredocs = self._pending_heredocs
        was_in_substitution = self._is_in_substitution
        self._pending_heredocs = []
        self._is_in_substitution = True
        nodes = self._scan_parentheses()
        if self._pending_heredocs:
            self._script.mark_unsupported("an unclosed here-document")
        self._pending_heredocs = outer_heredocs
        self._is_in_substitution = was_in_substitution
        return nodes

    def _scan_backticks(self) -> list[Node]:
        body = self._consume_pattern(_BACKTICKS)
        if not body or "\\" in body[1]:
            self._script.mark_unsupported("unclosed or escaped backticks")
        with self._script.track_depth():
            return build_tree(body[1].replace("\\`", "`"), self._script) if body else []

    def _scan_redirection(self, descriptor: str, operator: str) -> Redirection:
        self._consume_pattern(_BLANKS_AND_COMMENT)
        (target, *extra_words), source = self._scan_word()
        if not source or extra_words or descriptor not in ("", "0", "1", "2"):
            self._script.mark_unsupported("an unusual redirect")
        redirection = Redirection(operator, target)
        if operator in ("<<", "<<-"):
            if not _DELIMITER.fullmatch(source) or descriptor not in ("", "0"):
                self._script.mark_unsupported("an unusual here-document delimiter")
            delimiter = target.text if isinstance(target, Word) else source
            self._pending_heredocs.append(_Heredoc(redirection, delimiter, is_expanded=source == delimiter))
        elif operator.endswith("&") and source not in ("0", "1", "2", "-"):
            self._script.mark_unsupported("a redirect to a descriptor or a socket")
            redirection.operator = operator[0]
        return redirection

    def _scan_heredocs(self) -> None:
        for redirection, delimiter, is_expanded in self._pending_heredocs:
            self._script.count_work(10)  # for compiling the pattern
            last_line = _compile_last_line(delimiter[:64], redirection.operator, self._is_in_substitution)
            end = last_line.search(self._text, self._position)
            body = self._text[self._position : end.start() if end else None]
            self._position = end.end() if end else len(self._text)
            # Versions of bash differ on whether they join continued lines within a substitution.
            if not end or end[1] or ((is_expanded or self._is_in_substitution) and "\\\n" in body):
                self._script.mark_unsupported("a here-document with no clear end")
            self._script.stdin_texts.append(body)
            if is_expanded:
                with self._script.track_depth():
                    redirection.target = Template(_Scanner(body, self._script).scan_quoted_text(terminator=""))
            else:
                redirection.target = Word(body)
        self._pending_heredocs = []
