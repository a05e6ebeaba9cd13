"""Shell and Slurm scripts, and the commands that other files hold."""

import re
import shutil
import subprocess
from collections.abc import Collection, Iterator, Sequence
from functools import cache, cached_property
from itertools import dropwhile, groupby, pairwise, takewhile

import tree_sitter_bash
from tree_sitter import Node

from legacy_migration.checker.parsers import flags, grammars, options
from legacy_migration.checker.parsers.edits import (
    Fix,
    Span,
    TreeChange,
    activates_directive,
    begins_line,
    ends_line,
    is_continued,
    without,
    word_removal,
)
from legacy_migration.checker.parsers.flags import FlagUse, FlagUseKind
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.text import Edit, Source, SourceError

_PREFILTER = re.compile(r"FLAGS_|(?<![\w-])(?:-o|--override)[ =]|schedule_mode[ =]|use_new_executor")

_ONLY_TEXT = {":", "echo", "printf", "grep", "egrep", "sed", "awk", "git", "logger", "log", "die", "warn"}
_TAKE_ASSIGNMENTS = {"env", "eval", "sudo", "time", "export", "ssh", "alias"}
_ENVIRONMENT_OPTION = re.compile(r"(?:-e|-x|-v|-env|-genv|--env|--envs|--export|--setenv)(?:=|$)")
# --FLAGS_x=1, or an override of PaddleFleetX's `flags`, which go to set_flags.
_FLAG_OPTION = re.compile(rf"(?:((?:--override=|-o=?)?\w+\.flags\.)|--)({flags.NAME.pattern})(?:=(.*))?")
_BLOCKS = {"program", "compound_statement", "do_group", "subshell", "if_statement"}
_BLOCKS |= {"elif_clause", "else_clause"}
_WITH_ASSIGNMENTS = {"command", "declaration_command", "variable_assignments"}
_ASSIGNING = {"declaration_command", "variable_assignment", "variable_assignments"}
_SIMPLE = {"command", "test_command", "pipeline", "redirected_statement", *_ASSIGNING}
_SHOWN = re.compile(r":|<<|cat *(?:>&2 *)?<<[^>|\n]*(?:>&2)?\n")  # a here-document as a comment, or as help
_READS_STATUS = re.compile(r"\$\{?[?_](?!\w)|PIPESTATUS|\b(?:exit|return)\b(?![ \t]+\d)")
_NAME = re.compile(r"[\w:.-]+")
_LATER_ASSIGNMENT = re.compile(r"[ \t]\w+=")
_END_OF_LINE = re.compile(r"(?<!\\)\n|[ \t](?=#)")
_UNSURE_STATUS = re.compile(rf"{flags.NAME.pattern}|\$\(|`")  # removable too, or runs a command
_KEYWORDS = {"time", "coproc", "!"}  # after an assignment they are the names of programs
_NO_OP = ":"
_MAX_NESTING = 4


def parse(source: Source) -> ParsedFile:
    """Most commands' options are found even where the grammar does not understand the script."""
    root, parsed = _tree(source.text), ParsedFile(source)
    _Script(parsed, root, 0, 0).read()
    try:
        grammars.require_no_errors(root, "shell syntax")
    except SourceError as failure:
        parsed.flags, parsed.failure = flags.search_flags(source), failure
    return parsed


def require_valid(source: Source) -> None:
    """The grammar refuses some rare but valid forms, so bash has the last word."""
    if (failure := parse(source).failure) and not _is_valid_bash(source.text):
        raise failure


def _is_valid_bash(text: str) -> bool:
    """With -n, bash runs nothing."""
    try:
        command = [shutil.which("bash") or "bash", "-n", "-O", "extglob"]
        subprocess.run(command, input=text.encode(), env={}, capture_output=True, check=True, timeout=5)
    except (OSError, subprocess.SubprocessError):
        return False
    return True


def syntax(source: Source, changes: Collection[TreeChange]) -> list[object]:
    """A command that loses all its assignments equals `:`, which counts only where one is needed."""
    text = grammars.as_executed(source)

    def remaining(node: Node) -> list[Node]:
        return [child for child in node.children if child.type != "comment" and not is_removed(child)]

    def is_removed(node: Node) -> bool:
        return node.type == "variable_assignment" and TreeChange(node.start_byte) in changes

    def simplified(node: Node) -> Node | str:
        if node.type == "variable_assignments" and len(rest := remaining(node)) == 1:
            return rest[0]
        if node.type == "declaration_command":
            words = remaining(node)[1:]
            has_only_options = all(text[word.start_byte] == "-" for word in words)
            is_emptied = has_only_options and len(words) < node.child_count - 1
            return _NO_OP if is_emptied else node
        if node.type == "command" and node.text == _NO_OP.encode():
            return _NO_OP
        return _NO_OP if is_removed(node) else node

    def children(node: Node) -> Sequence[Node | str]:
        if node.type in _WITH_ASSIGNMENTS:
            return remaining(node)
        items = [simplified(child) for child in node.children if child.type not in ("comment", ";", "\n")]
        if node.type not in _BLOCKS:
            return items
        kept: list[Node | str] = []
        for _, run in groupby(items, _is_statement):
            kept += [item for item in run if item is not _NO_OP] or [_NO_OP] * (node.type != "program")
        return kept

    return [_is_valid_bash(text), *grammars.flattened(_tree(text), text, children)]


def _is_statement(item: Node | str) -> bool:
    return isinstance(item, str) or (item.is_named and not item.type.endswith("_clause"))


def _tree(text: str) -> Node:
    text = re.sub(r"\b(for \w+) do\b", r"\1;do", text)
    root = grammars.parse(tree_sitter_bash, text)
    # Without a semicolon, the grammar takes a line of several assignments for the next command's prefix.
    if ends := set(_ends_of_assignments(root, text)):
        text = "".join(";" if offset in ends else character for offset, character in enumerate(text))
        return grammars.parse(tree_sitter_bash, text)
    return root


def _ends_of_assignments(root: Node, text: str) -> Iterator[int]:
    """The line ends, or the blanks before comments, that the grammar has taken to lie within a command."""
    for node, _ in grammars.descend(root) if _LATER_ASSIGNMENT.search(text) else ():
        for word, following in pairwise(node.children) if node.type in _WITH_ASSIGNMENTS else ():
            if word.type == "variable_assignment" and (
                end := _END_OF_LINE.search(text, word.end_byte, following.start_byte + 1)
            ):
                yield end.start()


def matches_prefilter(text: str) -> bool:
    """Whether it is worth parsing as a command."""
    return bool(_PREFILTER.search(text))


def read_embedded(
    parsed: ParsedFile, start: int, end: int, nesting: int = 1, joins_lines: bool = False
) -> None:
    """Read a span that may be a command, or else is prose. Nothing in it is fixed.

    `joins_lines` is for YAML's and JSON's strings, where a line end is a blank. An escaped one is real.
    """
    text = parsed.source.text[start:end]
    if nesting <= _MAX_NESTING and matches_prefilter(text):
        text = text.replace("\n", " ") if joins_lines else text
        _Script(parsed, _tree(text.replace("\\n", " \n")), start, nesting).read()


def read_words(parsed: ParsedFile, words: Sequence[Span], nesting: int = 0, is_saved: bool = False) -> None:
    """Read a command and its arguments. What it prints `is_saved` if that goes to a file other than a log."""
    source = parsed.source
    texts = [source.text[start:end].strip("\"'") for start, end in words]
    if not texts:
        return
    if texts[0] in _ONLY_TEXT and not (is_saved and texts[0] in ("echo", "printf")):
        parsed.prose += words
        return
    takes_assignments = False
    for (start, end), (previous, text) in zip(words, pairwise(["", *texts]), strict=True):
        takes_assignments |= previous.rpartition("/")[2] in _TAKE_ASSIGNMENTS
        is_option = _ENVIRONMENT_OPTION.match(text) or _ENVIRONMENT_OPTION.fullmatch(previous)
        if is_option or ((takes_assignments or not previous) and re.match(r"\w+=\S*$", text)):
            parsed.flags += flags.assignments(source, start, end)
        elif match := _FLAG_OPTION.fullmatch(text):
            kind = FlagUseKind.CALL if match[1] else FlagUseKind.ENVIRONMENT
            value = flags.literal(match[3] or "1")
            parsed.flags.append(FlagUse(match[2], source, source.text.index(match[2], start), kind, value))
        elif re.search(r"\s", text):
            is_quoted = source.text[start] in "\"'"
            read_embedded(parsed, start + is_quoted, end - is_quoted, nesting + 1)
    parsed.documents += options.documents(source, words)


class _Script:
    """A reader of the flags and options in one parsed script."""

    def __init__(self, parsed: ParsedFile, root: Node, start: int, nesting: int) -> None:
        self._parsed, self._source, self._start, self._nesting = parsed, parsed.source, start, nesting
        self._root, self._items = root, cache(_items)
        self._needs_flags = cache(self._find_needs_flags)

    def read(self) -> None:
        parents: dict[int, Node] = {}
        for node, parent in grammars.descend(self._root):
            parents[node.id] = parent
            if node.type == "variable_assignment":
                self._assignment(node, parent, parents[parent.id])
            elif node.type in ("command", "array"):
                self._command(node, parent, parents[parent.id])
            elif node.type == "unset_command":
                self._parsed.prose.append(self._span(node))
            elif node.type == "string" and parent.type == "declaration_command":
                self._parsed.flags += flags.assignments(self._source, *self._span(node))
            elif node.type == "variable_name" and "expansion" in parent.type:
                if (name := self._text(node)) in flags.WATCHED:
                    start, end = self._span(node)
                    sets_default = self._source.text.startswith(("=", ":="), end)
                    kind = FlagUseKind.ENVIRONMENT if sets_default else FlagUseKind.MENTION
                    self._parsed.flags.append(FlagUse(name, self._source, start, kind))
            elif node.type == "comment" and self._text(node).startswith(("#SBATCH", "#PBS")):
                directive = self._text(node).partition(" #")[0]
                start = self._span(node)[0]
                self._parsed.flags += flags.assignments(self._source, start, start + len(directive))
            elif node.type == "heredoc_body" and _SHOWN.match(self._text(parents[parent.id])):
                self._parsed.prose.append(self._span(node))
            elif node.type == "heredoc_body":
                read_embedded(self._parsed, *self._span(node), self._nesting + 1)

    def _command(self, node: Node, parent: Node, grandparent: Node) -> None:
        words = [word for word in node.named_children if word.type not in ("variable_assignment", "comment")]
        # The grammar gives the last redirection of a && b to the entire list.
        outer = grandparent if parent.type == "list" and parent.end_byte == node.end_byte else parent
        target = outer.child_by_field_name("redirect") if outer.type == "redirected_statement" else None
        is_saved = bool(target and re.match(r">+(?!&|.*(log|/dev/))", self._text(target), re.I))
        read_words(self._parsed, list(map(self._span, words)), self._nesting, is_saved)

    def _assignment(self, node: Node, parent: Node, grandparent: Node) -> None:
        name, _, value = self._text(node).partition("=")
        start, end = self._span(node)
        if name in flags.WATCHED:
            plain = flags.literal(value)
            removal = None if plain is None or self._nesting else self._removal(node, parent, grandparent)
            use = FlagUse(name, self._source, start, FlagUseKind.ENVIRONMENT, plain, removal)
            self._parsed.flags.append(use)
        elif name.endswith("schedule_mode"):  # scripts keep an option's value in a variable of its name
            self._parsed.documents += options.documents(self._source, [(start, end)])
        elif value.startswith(('"', "'")):
            read_embedded(self._parsed, end - len(value) + 1, end - 1, self._nesting + 1)

    def _removal(self, node: Node, parent: Node, grandparent: Node) -> Fix | None:
        change = TreeChange(node.start_byte)
        if parent.type not in _WITH_ASSIGNMENTS:
            is_statement = parent.type in (*_BLOCKS, "list", "case_item")
            return Fix([self._without_statement(node, parent)], [change]) if is_statement else None
        words, positions = self._items(parent)
        # A lone `export` would print the environment, and its options do not count.
        count = len(words) - len(list(takewhile(lambda word: self._text(word).startswith("-"), words)))
        if count == 1 and parent.type == "declaration_command":
            return Fix([self._without_statement(parent, grandparent)], [change])
        if self._needs_flags(parent):
            return None
        previous_end = words[-2].end_byte if positions[node.id] == len(words) - 1 > 0 else None
        edit = word_removal(self._source, self._span(node), previous_end)
        return Fix([edit], [change], (parent.start_byte, count))

    def _find_needs_flags(self, command: Node) -> bool:
        """Whether the word after its leading flags would mean something else without them."""
        operands = dropwhile(lambda text: text.startswith("-"), map(self._text, self._items(command)[0]))
        first = next((text for text in operands if text.partition("=")[0] not in flags.WATCHED), None)
        if command.type == "declaration_command":  # `export $NOTHING` prints the environment
            return first is not None and not re.match(r"""["']?\w""", first)
        return first in _KEYWORDS

    def _without_statement(self, node: Node, block: Node) -> Edit:
        """`:` takes its place where the shell needs a command, or where its status counts."""
        start, end = self._span(node)
        statements, positions = self._items(block)
        at = positions[node.id]
        is_followed = at + 1 < len(statements) and _is_statement(statements[at + 1])
        # An assignment before it leaves the same status, if it stays and runs no command.
        before = statements[at - 1] if at else None
        follows_assignment = (
            before and before.type in _ASSIGNING and not _UNSURE_STATUS.search(self._text(before))
        )
        is_needless = is_followed or follows_assignment or (block.type == "program" and len(statements) == 1)
        source, edit = self._source, without(self._source, start, end)
        if is_followed and not follows_assignment and self._reads_status(statements[at + 1]):
            is_needless = False
        if block.type == "program" and not before and activates_directive(source, edit):
            is_needless = False
        is_alone = begins_line(source, start) and ends_line(source, end) and not is_continued(source, start)
        return edit if block.type in _BLOCKS and is_needless and is_alone else Edit(start, end, _NO_OP)

    def _reads_status(self, statement: Node) -> bool:
        text = self._until_first_command(statement)
        return bool(_READS_STATUS.search(text)) or not self._status_readers.isdisjoint(_NAME.findall(text))

    @cached_property
    def _status_readers(self) -> set[str]:
        """The functions that begin by reading the status of what ran before them."""
        return {
            self._text(node.named_children[0])
            for node, _ in grammars.descend(self._root)
            if node.type == "function_definition" and _READS_STATUS.search(self._until_first_command(node))
        }

    def _until_first_command(self, node: Node) -> str:
        """The text up to the end of the first command, which sets a new status."""
        first = next((inner for inner, _ in grammars.descend(node) if inner.type in _SIMPLE), node)
        return self._source.text[self._span(node)[0] : self._span(first)[1]]

    def _span(self, node: Node) -> Span:
        return self._start + node.start_byte, min(self._start + node.end_byte, len(self._source.text))

    def _text(self, node: Node) -> str:
        start, end = self._span(node)
        return self._source.text[start:end]


def _items(node: Node) -> tuple[list[Node], dict[int, int]]:
    items = [item for item in node.named_children if item.type != "comment"]
    return items, {item.id: position for position, item in enumerate(items)}
