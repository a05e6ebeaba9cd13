import io
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from legacy_migration.checker.discovery import discover
from legacy_migration.checker.fix import plan_fixes
from legacy_migration.checker.output.diffs import Diff
from legacy_migration.checker.parsers.edits import FileChange
from legacy_migration.checker.parsers.text import Edit, Source
from legacy_migration.checker.rules import RULES
from tests.legacy_migration.checker.marks import INERT, sides
from tests.legacy_migration.checker.test_fixing import CHANGES

TOOLS = {"git": ["git", "apply", "-p0"], "patch": ["patch", "-p0", "--fuzz=0", "--no-backup-if-mismatch"]}


def shown():
    """In bytes, which need not be UTF-8."""
    return b"".join(
        line
        for change in plan_fixes([Path()], list(discover([Path()])), RULES.values()).changes.values()
        for line in Diff(change)
    )


@pytest.mark.parametrize("tool", TOOLS)
def test_it_applies_whatever_the_encoding_and_line_ends(repo, tool):
    forms = {
        "a b": str.encode,
        "crlf": lambda text: text.replace("\n", "\r\n").encode(),
        "unended": lambda text: text.rstrip("\n").encode(),
        "gbk": lambda text: f"# 训练\n{text}".encode("gbk"),
        "bom": lambda text: text.encode("utf-8-sig"),
        "cr": lambda text: text.replace("\n", "\r").encode(),
        "one cr": lambda text: f"# a\r# b\n{text}".encode(),
    }
    files = {
        f"{folder}/{name}": saved(next(sides(CHANGES[name])))
        for folder, saved in forms.items()
        for name in ("imports.py", "flags.py", "run.sh", "job.yaml")
    } | {"emptied.env": f"{INERT}=1".encode()}
    repo.write(files)
    patch = shown()
    assert repo.run("fix").status == 0
    fixed = repo.contents()
    repo.write(files)
    subprocess.run(TOOLS[tool], input=patch, check=True, capture_output=True, timeout=60)
    assert repo.contents() == fixed


def test_among_identical_lines_only_the_edited_ones_are_shown(repo):
    lines = repo.write({".env": ("A=1\n" * 10 + f"{INERT}=1\n") * 300}).run("fix", "--diff").out.splitlines()
    assert [line for line in lines[2:] if line[0] in "+-"] == [f"-{INERT}=1"] * 300
    assert lines[2:4] == ["@@ -8,7 +8,6 @@", " A=1"]


TEXTS = st.text("ab\n", max_size=4)


@settings(max_examples=200)
@given(
    st.text("ab\n\r", max_size=40), st.lists(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4), TEXTS)))
)
def test_the_hunks_make_the_result_of_any_edits(text, plans):
    change = FileChange.unchanged(Source(Path("a"), text.encode()))
    for plan in plans:
        edits, end = [], -1
        for gap, size, new in plan:
            if (end := end + 1 + gap + size) <= len(change.after.text):
                edits.append(Edit(end - size, end, new))
        change = change.edited(edits)
    old, made, done = io.BytesIO(change.before.content).readlines(), [], 0
    for line in list(Diff(change))[1:]:
        mark, content = line[:1], line[1:].removesuffix(b"\n\\ No newline at end of file\n")
        if mark == b"@":
            start, size = map(int, line.split()[1][1:].split(b","))
            made, done = made + old[done : start - bool(size)], start - bool(size)
        elif mark != b"+":
            assert old[done] == content
            done += 1
        made += [content] if mark in b" +" else []
    assert b"".join(made + old[done:]) == change.after.content
