"""A notebook's cell as IPython reads it: Python, with magics and shell commands in between."""

import ast
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from legacy_migration.checker.parsers.edits import Span
from legacy_migration.checker.parsers.text import SourceError, syntax_error

_CELL_MAGIC = re.compile(r"\s*(?P<line>%%(?P<name>\w+|!)(?P<arguments>.*))\n")
_LINE_MAGIC = re.compile(
    r"[ \t]*(?P<target>[\w(\[*][\w.,()\[\]* \t]*=[ \t]*(?=[!%]))?"
    r"(?P<magic>(?:(?P<shell>!!?)|%(?P<name>\w*)|\?|[\w.*]+\?\??(?=[ \t]*\n))[ \t]*(?P<rest>(?:\\\n|.)*))\n"
)
# In a cell of one line, IPython takes these without the percent sign.
_BARE_MAGIC = re.compile(
    r"\s*(?P<magic>(?P<name>pip|conda|cd|ls|ll|cat|mkdir|rm|cp|mv|env|set_env|run|load_ext|matplotlib)"
    r"[ \t]+(?P<rest>[^=(\s].*))\n\s*"
)
_TOKEN = re.compile(
    r"""(?s:'''(?:\\.|[^\\])*?(?:'''|\Z)|\"\"\"(?:\\.|[^\\])*?(?:\"\"\"|\Z))"""
    r"""|'(?:\\[\s\S]|[^\\'\n])*'?|"(?:\\[\s\S]|[^\\"\n])*"?|#.*|\\\n|[\n()\[\]{}]"""
)
_PROMPT = re.compile(r"^(?:>>>|\.\.\.|In \[\d+\]:| +\.{3,}:)(?: |$)", re.MULTILINE)  # pasted from a console
_OPTIONS = re.compile(r"(?:-[nrpls] ?\w+\s+|--?[\w-]+\s+)*")
_TIMERS = {"time", "timeit", "prun"}
_IN_PLACE = {"time", "capture", "prun", "debug"}  # their cells run among the notebook's names
_SHELLS = {"bash", "sh", "zsh", "sx", "system", "!"}
_FOR_PEOPLE = {"markdown", "html", "HTML", "latex", "svg"}


class MagicKind(Enum):
    """What the text of a magic is."""

    SHELL = auto()
    ENVIRONMENT = auto()  # %env
    PROSE = auto()
    OTHER = auto()


class Magic(NamedTuple):
    """A part of a cell that is no Python."""

    kind: MagicKind
    span: Span
    argument: Span  # the command or the setting in it
    is_statement: bool = False  # it stands alone where a statement would


@dataclass
class CellCode:
    """A cell's text with all that is no Python blanked, at the same offsets."""

    python: str
    magics: list[Magic] = field(default_factory=list)
    is_separate: bool = False  # its Python goes to a file, or has names of its own
    failure: SourceError | None = None


def is_indented(cell: str) -> bool:
    """IPython takes such a cell. Prompts count, since they are blanked."""
    lines = (line for line in cell.split("\n") if line.strip() and not line.lstrip().startswith(("#", "%%")))
    return next(lines, "")[:1].isspace() or bool(_PROMPT.match(cell))


def has_empty_body(cell: str) -> bool:
    """IPython refuses such a cell magic."""
    match = _CELL_MAGIC.match(cell)
    return bool(match and not cell[match.end() :].strip())


def read_cell(text: str, start: int) -> CellCode:
    """The cell begins at `start`, after its heading, and ends in a line end."""
    if _PROMPT.match(text, start):
        text = _PROMPT.sub(lambda prompt: _blanked(prompt[0]), text)
    code, masks = CellCode(text), []
    while header := _CELL_MAGIC.match(text, start):
        name, target = header["name"], header["arguments"].strip().rpartition(" ")[2].strip("\"'")
        start = header.end()
        code.magics.append(Magic(MagicKind.OTHER, header.span("line"), header.span("arguments")))
        masks.append((header.span("line"), ""))
        language = _language(name, header["arguments"].split(), target)
        if language is not None:
            body = start, len(text)
            return CellCode(_blanked(text), [*code.magics, Magic(language, body, body)])
        code.is_separate |= name not in _IN_PLACE
    for magic, stand_in in _line_magics(text, start):
        code.magics.append(magic)
        masks.append((magic.span, stand_in))
    code.python = _masked(text, masks)
    try:
        _parse(code.python)
    except (SyntaxError, ValueError) as error:
        if bare := _BARE_MAGIC.fullmatch(text, start):
            return CellCode(_blanked(text), [Magic(_kind(bare), bare.span("magic"), bare.span("rest"))])
        body = start, len(text)
        magics = [
            *(magic for magic in code.magics if magic.span[0] < start),
            Magic(MagicKind.OTHER, body, body),
        ]
        return CellCode(_blanked(text), magics, failure=syntax_error(error, text))
    return code


def _language(name: str, arguments: list[str], target: str) -> MagicKind | None:
    """What the body of a cell magic is. None stands for Python."""
    if name == "script":
        name = arguments[0].rpartition("/")[2] if arguments else ""
    elif name in ("writefile", "file"):
        name = {"py": "python", "sh": "sh", "md": "markdown"}.get(target.rpartition(".")[2], "")
    if name in _IN_PLACE | _TIMERS or re.fullmatch(r"python(3[\d.]*)?", name):
        return None
    return MagicKind.SHELL if name in _SHELLS else MagicKind.PROSE if name in _FOR_PEOPLE else MagicKind.OTHER


def _line_magics(text: str, offset: int) -> Iterator[tuple[Magic, str]]:
    """Each with the Python that takes its place."""
    while offset < len(text):
        if not (match := _LINE_MAGIC.match(text, offset)):
            offset = _end_of_statement(text, offset)
            continue
        offset, (start, end) = match.end(), match.span("magic")
        options = _OPTIONS.match(text, match.start("rest"), end)
        if match["name"] in _TIMERS and options:
            stand_in = "" if match["target"] else "0;"
            with suppress(SyntaxError, ValueError):  # else it is a loop or the like, or no Python
                _parse((match["target"] or stand_in) + text[options.end() : end])
                yield Magic(MagicKind.OTHER, (start, options.end()), options.span()), stand_in
                continue
        is_statement = not match["target"]
        stand_in = "pass" if is_statement and len(match["magic"].partition("\n")[0]) > 3 else "0"
        yield Magic(_kind(match), (start, end), match.span("rest"), is_statement), stand_in


def _kind(match: re.Match[str]) -> MagicKind:
    if match.groupdict().get("shell") or match["name"] in (*_SHELLS, "run"):
        return MagicKind.SHELL
    return MagicKind.ENVIRONMENT if match["name"] in ("env", "set_env") else MagicKind.OTHER


def _end_of_statement(text: str, offset: int) -> int:
    """Within brackets and strings, a line that begins with % or ! is Python."""
    depth = 0
    for token in _TOKEN.finditer(text, offset):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "\n" and depth <= 0:
            return token.end()
    return len(text)


def _masked(text: str, masks: list[tuple[Span, str]]) -> str:
    pieces: list[str] = []
    done = 0
    for (start, end), stand_in in masks:
        pieces += text[done:start], stand_in, _blanked(text[start + len(stand_in) : end])
        done = end
    return "".join(pieces) + text[done:]


def _blanked(text: str) -> str:
    return re.sub(".", " ", text)


def _parse(python: str) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(python)
    except (MemoryError, RecursionError):
        raise SyntaxError("it is nested too deeply") from None
