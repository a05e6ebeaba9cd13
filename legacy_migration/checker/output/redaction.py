"""What a report may show of a file. Reports go into CI logs, and a value beside a finding may be a secret."""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from typing import NamedTuple

from legacy_migration.checker.parsers import flags
from legacy_migration.checker.parsers.edits import Span
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.python_code import PythonCode

_MARK, HIDDEN = "\0", "<hidden>"
_MARKS = re.compile(rf"{_MARK}+(?:\s+{_MARK}+)*")
_EXCERPT = 100  # characters on each side

_SWITCH = r"(?:[01]|(?i:true|false|on|off|yes|no))"
# A name, and its value if that is of a kind which the rules judge. A flag's number may be a misplaced PIN.
_SETTING = re.compile(
    rf"""["']?(?P<flag>FLAGS_)?[\w.-]+
    (?:["']?(?::?=|:(?!-)\ *|\ [:?]?=\ )["']?
    (?:{_SWITCH}|(?(flag)(?!)|(?:-?\d+|stream)))(?![\w.+-]))?["']?""",
    re.VERBOSE,
)
_CREDENTIAL = r"token|key|secret|pass|pw|(?<![a-z])pin(?![a-z])|auth|cred|login|bearer|cookie"
_HARMLESS_LITERAL = re.compile(rf"""["']*(?:{_SWITCH}|[a-z]{{0,2}}|FLAGS_\w+|__main__)["']*""")
# Outside Python: switches, the sections that hold them, and commands without arguments.
_HARMLESS_WORD = re.compile(
    rf"""(?:
    ["']?\b(?:FLAGS_\w+|(?!\w*(?i:{_CREDENTIAL}))[A-Z][A-Z_]*)["']?(?:=|:\s*)["']?{_SWITCH}["']?
    | ENV\s+(?:{flags.NAME.pattern})\s+["']?{_SWITCH}["']? | (?:{flags.NAME.pattern})=(?:""|'')?
    | name:\s+["']?(?:{flags.NAME.pattern})["']? | value:\s+["']?{_SWITCH}["']?
    | ["']?(?:env|environment|variables|flags|Global)["']?:
    | export|local|declare\s+-x|ENV|ARG|if|then|else|fi|do|done|esac
    | python[\d.]*(?:\s+[\w./-]+\.py)? | set\s+-[eux]+ | -[nz]\s+"\$\w+"
    )(?![^\s,;}}\]])""",
    re.VERBOSE,
)
_PUNCTUATION = " \t,;:\\{}[]-"
_COMMENT = re.compile(r"(?<!\S)#")  # within a word it is part of a value
# Outside Python any other word in a comment may be a password.
_HARMLESS_COMMENT = re.compile(
    r"""(?:[\s#.,:()!?]|(?:
    a|an|and|as|by|for|in|is|it|no|not|of|off|on|only|or|the|this|to|with|old|new|legacy|default|deprecated
    |use[sd]?|set|run|enabled?|disabled?|needed|required|keep|remove|todo|note|fast|faster|slow|slower|speed|up
    |paddle|fleet|standalone|executor|flags?|static|graph|mode|micro|batch|batching|pipeline|train|training
    )\b)*""",
    re.VERBOSE | re.IGNORECASE,
)
_SENSITIVE = re.compile(rf"(?i){_CREDENTIAL}|env|connect|hook|url|dsn|system|popen|subprocess")
# Short words without digits, as in a sentence or a short name.
_PLAIN = re.compile(r"""(?:[\s"'#.,()!?]|(?:[A-Z]?[a-z]{1,12}|[\u4e00-\u9fff]{1,40})(?!\w))*""")


class _Value(NamedTuple):
    """A literal, a comment or a notebook's magic in Python."""

    span: Span
    surroundings: Span  # its simple statement, or else its line
    is_setting: bool = False  # it is assigned or stands in a dict, alone or in a sequence


class Redaction:
    """A file's text with the values masked that may be secrets."""

    def __init__(self, parsed: ParsedFile) -> None:
        self.source, self._code = parsed.source, parsed.code

    def excerpt(self, offset: int) -> tuple[str, int]:
        """The line to show, and the offset's column in it. Outside Python it is the setting alone."""
        text, (start, end) = self.source.text, self.source.line_around(offset)
        start, end = max(start, offset - _EXCERPT), min(end, offset + _EXCERPT)
        if not self._code:
            first, last = _setting_at(text, offset, end)
            return text[first:last], offset - first
        setting = text[offset : _setting_at(text, offset, end)[1]]
        masked = self._masked_code
        if masked[offset : offset + 1] != _MARK:
            setting = ""
        before = _shown(masked[start:offset])
        return before + setting + _shown(masked[offset + len(setting) : end]), len(before)

    def is_harmless(self, line: Span, with_prose: bool) -> bool:
        """Whether it has no value but switches. `with_prose` admits plain comments and strings."""
        start, end = line
        if self._code:
            return _MARK not in (self._masked_secrets if with_prose else self._masked_code)[start:end]
        for part in self.source.text[start:end].split("\n"):
            statement, *comment = _COMMENT.split(part, maxsplit=1)
            if len(part) > 1000 or _HARMLESS_WORD.sub("", statement).strip(_PUNCTUATION):
                return False
            if comment and not (with_prose and _HARMLESS_COMMENT.fullmatch(comment[0])):
                return False
        return True

    def redacted(self, line: Span) -> str:
        """The line with only Python's code and the flags that the rules know."""
        text = self.source.text[slice(*line)]
        masked = list(self._masked_code[slice(*line)] if self._code else re.sub(r"\S", _MARK, text))
        for flag in flags.NAME.finditer(text):
            first, last = _setting_at(text, flag.start(), len(text))
            masked[first:last] = text[first:last]
        return _shown("".join(masked)).replace("\n", " ")

    @cached_property
    def _masked_code(self) -> str:
        return _masked(self.source.text, (value.span for value in self._values))

    @cached_property
    def _masked_secrets(self) -> str:
        text = self.source.text
        is_sensitive = cache(lambda surroundings: bool(_SENSITIVE.search(text, *surroundings)))
        secrets = (
            span
            for span, surroundings, is_setting in self._values
            if is_setting or is_sensitive(surroundings) or not _PLAIN.fullmatch(text, *span)
        )
        return _masked(text, secrets)

    @cached_property
    def _values(self) -> list[_Value]:
        assert self._code
        literals, text = list(_literals(self._code)), self.source.text
        literals += [_Value(span, span, is_setting=True) for span in self.source.not_python]
        comments = re.finditer("#.*", _masked(text, (literal.span for literal in literals)))
        values = literals + [_Value(comment.span(), comment.span()) for comment in comments]
        return [value for value in values if not _HARMLESS_LITERAL.fullmatch(text, *value.span)]


def _setting_at(text: str, offset: int, limit: int) -> Span:
    """The span of the setting at the offset, with its name's opening quote."""
    match = _SETTING.match(text, offset, limit)
    return (offset - text.endswith(("'", '"'), 0, offset), match.end()) if match else (offset, offset)


def _literals(code: PythonCode) -> Iterator[_Value]:
    """Strings and long numbers."""
    for node in *code.of(ast.Constant), *code.of(ast.JoinedStr):
        value = getattr(node, "value", "")
        if isinstance(value, str | bytes) or (isinstance(value, int) and value > 999):
            span = code.span(node)
            statement = code.statement_of(node)
            is_simple = not hasattr(statement, "body") and not hasattr(statement, "cases")
            surroundings = code.span(statement) if is_simple else code.source.line_around(span[0])
            users = (outer for outer in code.ancestors(node) if not isinstance(outer, ast.Tuple | ast.List))
            yield _Value(span, surroundings, isinstance(next(users), ast.Assign | ast.AnnAssign | ast.Dict))


def _masked(text: str, spans: Iterable[Span]) -> str:
    """The text with a mark for each character of the spans, except line ends."""
    pieces: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if end > done:
            start = max(start, done)
            pieces += text[done:start], "\n".join(_MARK * len(line) for line in text[start:end].split("\n"))
            done = end
    return "".join(pieces) + text[done:]


def _shown(masked: str) -> str:
    return _MARKS.sub(HIDDEN, masked)
