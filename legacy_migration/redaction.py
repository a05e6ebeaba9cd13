"""What a report may show of a file. Reports go into CI logs, and a value beside a finding may be a secret."""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import cache, cached_property

from legacy_migration.sources import flags
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_code import Code
from legacy_migration.sources.removal import Span

_MARK, _SHOWN_MARK = "\0", "<hidden>"
_MARKS = re.compile(rf"{_MARK}+(?:\s+{_MARK}+)*")
_EXCERPT = 100  # characters on each side

# A name and its value, up to where another may begin.
_VALUE = r"""(?:"[\w.+-]*"|'[\w.+-]*'|-?\d+\b|\w[\w.+-]*)"""
_SETTING = re.compile(rf"""["']?[\w.-]+(?:["']?(?::?=|:(?!-) *| [:?]?= ){_VALUE})?["']?""")
_SWITCH = r"(?:[01]|(?i:true|false))"
_HARMLESS_LITERAL = re.compile(rf"""["']*(?:{_SWITCH}|[a-z]{{0,2}}|FLAGS_\w+|__main__)["']*""")
# Outside Python: switches, the sections that hold them, and commands without arguments.
_HARMLESS_WORD = re.compile(
    rf"""
    ["']?(?:FLAGS_\w+|[A-Z][A-Z_]*)["']?(?:=|:\s*)["']?{_SWITCH}["']?
    | name:\s+["']?(?:{flags.NAME.pattern})["']? | value:\s+["']?{_SWITCH}["']?
    | ["']?(?:env|environment|variables|flags|Global)["']?:
    | export|ENV|ARG|if|then|else|fi|do|done|esac|python[\d.]*(?:\s+[\w./-]+\.py)?
    | set\s+-[eux]+ | -[nz]\s+"\$\w+"
    """,
    re.VERBOSE,
)
_HARMLESS_LINE = re.compile(
    rf"(?:[\s,;:\\{{}}\[\]-]|(?:{_HARMLESS_WORD.pattern})(?![^\s,;}}\]]))*", re.VERBOSE
)
_SENSITIVE = re.compile(
    r"(?i)env|token|key|secret|pass|pwd|auth|cred|login|connect|bearer|cookie|hook|url|dsn|system|popen|subprocess"
)
# Short words without digits, as in a sentence or a short name.
_PLAIN = re.compile(r"""(?:[\s"'#.,()!?]|(?:[A-Z]?[a-z]{1,12}|[\u4e00-\u9fff]{1,40})(?!\w))*""")


class Redaction:
    def __init__(self, parsed: Parsed) -> None:
        self.source, self._code = parsed.source, parsed.code

    def excerpt(self, offset: int) -> tuple[str, int]:
        """With the offset's place in it. Outside Python's code it is the setting alone."""
        text, (start, end) = self.source.text, self.source.line_around(offset)
        start, end = max(start, offset - _EXCERPT), min(end, offset + _EXCERPT)
        setting = match[0] if (match := _SETTING.match(text, offset, end)) else ""
        if not self._code:
            return setting, 0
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
            statement, _, comment = part.partition("#")
            if len(part) > 1000 or not _HARMLESS_LINE.fullmatch(statement):
                return False
            if comment and not (with_prose and _PLAIN.fullmatch(comment) and not _SENSITIVE.search(comment)):
                return False
        return True

    def redacted(self, line: Span) -> str:
        """Python's code, and the flags that the rules know."""
        text = self.source.text[slice(*line)]
        masked = list(self._masked_code[slice(*line)] if self._code else re.sub(r"\S", _MARK, text))
        for flag in flags.NAME.finditer(text):
            if setting := _SETTING.match(text, flag.start() - text.endswith(("'", '"'), 0, flag.start())):
                masked[setting.start() : setting.end()] = setting[0]
        return _shown("".join(masked)).replace("\n", " ")

    @cached_property
    def _masked_code(self) -> str:
        return _masked(self.source.text, (span for span, _ in self._values))

    @cached_property
    def _masked_secrets(self) -> str:
        text = self.source.text
        is_sensitive = cache(lambda surroundings: bool(_SENSITIVE.search(text, *surroundings)))
        secrets = (
            span for span, around in self._values if is_sensitive(around) or not _PLAIN.fullmatch(text, *span)
        )
        return _masked(text, secrets)

    @cached_property
    def _values(self) -> list[tuple[Span, Span]]:
        """Python's literals and comments, each with the text that tells what it is for."""
        assert self._code
        literals, text = list(_literals(self._code)), self.source.text
        comments = re.finditer("#.*", _masked(text, (span for span, _ in literals)))
        values = literals + [(comment.span(), comment.span()) for comment in comments]
        return [(span, around) for span, around in values if not _HARMLESS_LITERAL.fullmatch(text, *span)]


def _literals(code: Code) -> Iterator[tuple[Span, Span]]:
    """Strings and long numbers, each with its simple statement or else its line."""
    for node in *code.of(ast.Constant), *code.of(ast.JoinedStr):
        value = getattr(node, "value", "")
        if isinstance(value, str | bytes) or (isinstance(value, int) and value > 999):
            span = code.span(node)
            statement = next(outer for outer in code.ancestors(node) if isinstance(outer, ast.stmt))
            is_simple = not hasattr(statement, "body") and not hasattr(statement, "cases")
            yield span, code.span(statement) if is_simple else code.source.line_around(span[0])


def _masked(text: str, spans: Iterable[Span]) -> str:
    """Of the same length, and with the same lines."""
    pieces: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if end > done:
            start = max(start, done)
            pieces += text[done:start], re.sub(r"[^\n]", _MARK, text[start:end])
            done = end
    return "".join(pieces) + text[done:]


def _shown(masked: str) -> str:
    return _MARKS.sub(_SHOWN_MARK, masked)
