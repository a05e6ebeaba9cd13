"""Jupyter notebooks: their Python, and the flags and commands in their magics."""

import re
from bisect import bisect_right
from collections.abc import Collection

from legacy_migration.checker.parsers import flags, python_files, python_syntax, shell
from legacy_migration.checker.parsers.edits import Fix, TreeChange, without
from legacy_migration.checker.parsers.flags import FlagUse, FlagUseKind
from legacy_migration.checker.parsers.magics import Magic, MagicKind
from legacy_migration.checker.parsers.notebook_source import Notebook
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.text import Edit, Source, SourceError

_SETTING = re.compile(rf"({flags.NAME.pattern})(?:[ \t]*[= \t][ \t]*(\S.*))?")


def parse(source: Source) -> ParsedFile:
    """A cell that is not valid is only searched for the flags, and the others are still checked."""
    notebook = _as_notebook(source)
    parsed = python_files.parse(notebook)
    parsed.failure = notebook.failure
    for magic in notebook.magics:
        if magic.kind is MagicKind.SHELL:
            _read_script(parsed, magic)
        elif magic.kind is MagicKind.ENVIRONMENT:
            _read_setting(parsed, magic)
        elif magic.kind is MagicKind.PROSE:
            parsed.prose.append(magic.span)
    if "FLAGS_" in notebook.text:
        python_uses = len(parsed.flags)
        parsed.search_remaining_flags()
        parsed.flags[python_uses:] = [
            use for use in parsed.flags[python_uses:] if _is_in_magic(notebook, use)
        ]
    return parsed


def syntax(source: Source, changes: Collection[TreeChange]) -> list[object]:
    """A change of a magic has an offset as its target."""
    notebook = _as_notebook(source)
    if notebook.failure:
        raise notebook.failure
    offsets = {change.target for change in changes if isinstance(change.target, int)}
    in_python = [change for change in changes if change.target not in offsets]
    items = python_syntax.syntax(_part(notebook, notebook.python, ".py"), in_python)
    for magic in notebook.magics:
        start, end = magic.argument
        if magic.is_statement and magic.span[0] in offsets:
            continue
        script = _part(notebook, notebook.text[start:end], ".sh")
        try:
            if magic.kind is not MagicKind.SHELL:
                raise SourceError("it is no script")
            items.append(
                shell.syntax(script, [TreeChange(at - start) for at in offsets if start <= at < end])
            )
        except SourceError:  # then it must stay as it is
            items.append(notebook.text[slice(*magic.span)])
    return items


def _as_notebook(source: Source) -> Notebook:
    """A file that is no notebook was read as plain text, and raises its fault here."""
    return source if isinstance(source, Notebook) else Notebook(source)


def _part(notebook: Source, text: str, suffix: str) -> Source:
    return Source(notebook.path.with_suffix(suffix), text.encode())


def _read_script(parsed: ParsedFile, magic: Magic) -> None:
    source, (start, end), known = parsed.source, magic.argument, len(parsed.flags)
    shell.read_embedded(parsed, start, end)
    if not parsed.flags[known:]:
        return
    script = shell.parse(_part(source, source.text[start:end], ".sh"))
    removals = {use.offset + start: use.removal for use in script.flags}
    for position, use in enumerate(parsed.flags[known:], known):
        if removal := removals.get(use.offset):
            parsed.flags[position] = use._replace(removal=_in_notebook(source, magic, removal))


def _in_notebook(source: Source, magic: Magic, removal: Fix) -> Fix | None:
    """The fix of a script, at the script's place in the notebook."""
    start, end = magic.argument
    if list(removal.edits) == [Edit(0, end - start)]:
        return _line_removal(source, magic)
    edits = [Edit(edit.start + start, edit.end + start, edit.text) for edit in removal.edits]
    offsets = (change.target for change in removal.changes if isinstance(change.target, int))
    siblings = removal.siblings and (removal.siblings[0] + start, removal.siblings[1])
    return Fix(edits, [TreeChange(offset + start) for offset in offsets], siblings)


def _read_setting(parsed: ParsedFile, magic: Magic) -> None:
    """`%env NAME=value` and `%env NAME value`. Quotes and comments become a part of the value."""
    source = parsed.source
    if match := _SETTING.match(source.text, *magic.argument):
        value = match[2] and match[2].strip()
        use = FlagUse(
            match[1], source, match.start(), FlagUseKind.ENVIRONMENT if value else FlagUseKind.MENTION
        )
        if value and not re.search(r"[${\\]", value):
            use = use._replace(value=value, removal=_line_removal(source, magic))
        parsed.flags.append(use)


def _line_removal(source: Source, magic: Magic) -> Fix | None:
    """An indented line may be all of a block."""
    start, end = magic.span
    if not magic.is_statement or "#" in source.text[start:end]:
        return None
    edit = without(source, start, end) if source.line_around(start)[0] == start else Edit(start, end, "pass")
    return Fix([edit], [TreeChange(start)])


def _is_in_magic(notebook: Notebook, use: FlagUse) -> bool:
    position = bisect_right(notebook.not_python, use.offset, key=lambda span: span[0])
    return position > 0 and use.offset < notebook.not_python[position - 1][1]
