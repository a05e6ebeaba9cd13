"""`fix` makes an edit only if the file then means what it meant, but for the intended change."""

import ast
import io
import subprocess
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import strategies as st

from legacy_migration.checker import parsers, verification
from legacy_migration.checker.parsers.edits import Fix, TreeChange
from legacy_migration.checker.parsers.text import Edit, Source
from tests.legacy_migration.checker.conftest import Repo
from tests.legacy_migration.checker.marks import INERT, OLD_ENGINE, for_examples, tidy

UNUSED = "import paddle.fluid as fluid"
OTHER = "FLAGS_use_new_executor"

TRAPS = {
    "continued.py": (f"if a: b(); \\\n    {UNUSED}\nc()\n", "if a: b(); \\\n    pass\nc()\n"),
    "coding.py": (f"{UNUSED}\n# coding: gbk\nprint('模型')\n", "pass\n# coding: gbk\nprint('模型')\n"),
    "third_line.py": (f"{UNUSED}\n\n# coding: gbk\n", "pass\n\n# coding: gbk\n"),
    "shebang.py": (f"{UNUSED}\n#!/bin/false\n", "pass\n#!/bin/false\n"),
    "docstring.py": (f"{UNUSED}\n'text'\n", "pass\n'text'\n"),
    "two_imports.py": (
        f"def f():\n    {UNUSED}\n    import paddle.fluid as old\n    'text'\n",
        "def f():\n    pass\n    'text'\n",
    ),
    "form_feed.py": (f"a()\n\f{UNUSED}\nb()\n", "a()\n\fpass\nb()\n"),
    "added.py": (
        "if a: \\\n  from paddle.distributed.fleet import auto\nauto.Engine(m)\n",
        "if a: \\\n  from paddle.distributed.fleet import auto; from legacy_migration.runtime import Engine\n"
        "Engine(m)\n",
    ),
    "status.sh": ("false\nexport @INERT=1\nexit $?\n", "false\n:\nexit $?\n"),
    "later_status.sh": ("false\n@INERT=1\ncat <<E\n$?\nE\n", "false\n:\ncat <<E\n$?\nE\n"),
    "inner_status.sh": ("false\n@INERT=1\n{\necho \\\n$?\n}\n", "false\n:\n{\necho \\\n$?\n}\n"),
    "function.sh": ("f() {\necho $?\n}\nfalse\n@INERT=1\nf\n", "f() {\necho $?\n}\nfalse\n:\nf\n"),
    "new_status.sh": ("false\n@INERT=1\ncd a || exit\n", "false\ncd a || exit\n"),
    "continued.sh": ("a; \\\n@INERT=1\nb\n", "a; \\\n:\nb\n"),
    "assignments.sh": (f"a && {OTHER}=1 @INERT=1\nb\n@INERT=1\n", "a && :\nb\n:\n"),
    "lines.json": ('{"a": "b\nc", "env": {"@INERT": 1}}', '{"a": "b\nc", "env": {}}'),
    "idle.slurm": ("#!/bin/sh\n@INERT=1\n#SBATCH -N 9\na\n", "#!/bin/sh\n:\n#SBATCH -N 9\na\n"),
    "merged.yaml": (
        "env: &a\n  A: 1\n  @INERT: 0\nb:\n  env:\n    <<: *a\n    @INERT: 1\n",
        "env: &a\n  A: 1\nb:\n  env:\n    <<: *a\n",
    ),
}


@pytest.mark.parametrize("name", TRAPS)
def test_a_layout_that_would_change_the_meaning_gets_another_edit(repo, name):
    before, after = TRAPS[name]
    assert repo.write({name: before}).fix().status == 0
    assert repo.read(name) == tidy(after)


# Each has one finding that must stay, and one that can go.
UNPROVABLE = {
    "shown.py": ("from paddle.distributed.fleet import auto\nprint(f'{auto.Engine=}')\n", f"{UNUSED}\n"),
    "twice.py": (
        "import paddle.distributed.fleet.meta_parallel as d\n"
        "d.LayerDesc(layer_func=a, layer_func_or_spec=b)\n",
        f"{UNUSED}\n",
    ),
    "carriage.sh": ("echo a\r@INERT=1\nb\n", f"{OTHER}=1\n"),
    "keyword.sh": ("@INERT=1 time -v a\n", f"{OTHER}=1\n"),
    "keywords.sh": (f"@INERT=1 {OTHER}=1 time -v a\n", f"{OTHER}=1\n"),
    "listing.sh": ("export @INERT=1 $EXTRA\n", f"{OTHER}=1\n"),
    "two.env": ("export @INERT=1 A=2\n", f"{OTHER}=1\n"),
    "joined.env": ("@INERT=1 \\\nA=2\n", f"{OTHER}=1\n"),
    "two.yaml": ("env:\n- @INERT=1,A=2\n", f"- {OTHER}=1\n"),
    "option.yaml": ("docker_flags:\n- -e\n- @INERT=1\n- image\n", ""),
    "option.json": ('{"envFlags": ["--env", "@INERT=1", "--rm"]}', ""),
    "continued.env": ("A=1 \\\n@INERT=1\nB=2\n", f"{OTHER}=1\n"),
    "Dockerfile": ("ARG @INERT=1\n# syntax=other\nFROM a\n", f"ENV {OTHER}=1\n"),
    "escaped.cmake": (
        'set_tests_properties(a PROPERTIES ENVIRONMENT "A=1\\;@INERT=1;B=2")\n',
        "",
    ),
    "block.yaml": ("env:\n  A: |\n    text\n  @INERT: 1\n    # more\n", f"  {OTHER}: 1\n"),
    "kept.yaml": ("env:\n  A: |+\n    text\n  @INERT: 1\n\n", f"  {OTHER}: 1\n"),
    "uncovered.yaml": (
        "a: &a {@INERT: 0}\nenv:\n  <<: *a\n  @INERT: 1\n",
        f"  {OTHER}: 1\n",
    ),
}


@pytest.mark.parametrize("name", UNPROVABLE)
def test_what_cannot_be_proven_is_left_and_the_rest_is_fixed(repo, name):
    stays, goes = UNPROVABLE[name]
    assert repo.write({name: tidy(stays + goes).encode()}).fix().status == 1
    assert repo.read(name).removesuffix(":\n") == tidy(stays)


def test_the_finding_says_why_it_is_left(repo):
    (finding,) = repo.write({"a.py": UNPROVABLE["shown.py"][0]}).findings()
    assert "`fix` leaves it to you, because the edit could not be proven" in finding["message"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.sh", "export A=1 @INERT=1 B=2\n"),
        ("a.env", "A=1\n@INERT=1\nB=2\n"),
        ("Dockerfile", "FROM a\nENV A=1 @INERT=1 B=2\n"),
        ("a.cmake", 'set_tests_properties(a PROPERTIES ENVIRONMENT "A=1;@INERT=1;B=2")\n'),
        ("a.yaml", "env: {A: 1, @INERT: 1, B: 2}\n"),
        ("a.json", '{"env": {"A": 1, "@INERT": 1, "B": 2}}\n'),
        ("a.py", 'import os\nos.environ.update({"A": 1, "@INERT": 1, "B": 2})\n'),
    ],
)
def test_each_kind_refuses_an_edit_that_does_more_or_less(name, text):
    source = Source(Path(name), tidy(text).encode())
    fix, two = parsers.parse(source).flags[0].removal, source.text.rindex("2")
    assert verification.select(source, {0: fix}) == (list(fix.edits), {})
    for edits in [*fix.edits, Edit(two, two + 1, "3")], []:
        assert verification.select(source, {0: fix._replace(edits=edits)}).rejected


def test_json_gets_no_trailing_comma():
    source = Source(Path("a.json"), b'{"a": 1, "b": 2}')
    assert verification.select(source, {0: Fix([Edit(9, 15)], [TreeChange(9)])}).rejected
    assert not verification.select(source, {0: Fix([Edit(7, 15)], [TreeChange(9)])}).rejected


def test_the_coding_line_decides_how_python_is_read(repo):
    """As GBK, these bytes would swallow the first backslash."""
    rest = "print('é\\\\')\n"
    repo.write({"a.py": f"# coding: latin-1\n{UNUSED}\n{rest}".encode("latin-1")})
    assert repo.fix().status == 0
    assert (repo.folder / "a.py").read_bytes() == f"# coding: latin-1\n{rest}".encode("latin-1")


@pytest.mark.parametrize(("line", "most"), [("auto.Engine(m)\n", 4), ("f'{auto.Engine=}'\n", 400)])
def test_the_count_of_parses_does_not_grow_with_the_edits(repo, monkeypatch, line, most):
    parses, syntax = [], parsers.syntax
    monkeypatch.setattr(verification, "_SEARCHED_CHARACTERS", 0)
    monkeypatch.setattr(parsers, "syntax", lambda *arguments: parses.append(1) or syntax(*arguments))
    findings = repo.write({"a.py": OLD_ENGINE + line * 300}).findings()
    assert len(findings) == 301
    assert 2 <= len(parses) <= most


# A program that is laid out in many ways.
IMPORTS = st.sampled_from(
    [
        UNUSED,
        "import sys, paddle.fluid as fluid",
        "from paddle.fluid import \\\n layers",
        "from paddle.static import (InputSpec,  # why\n ExecutionStrategy)",
        f"os.environ['{INERT}'] = '1'",
        "from paddle.fluid import core; print(core)",
        "from paddle.distributed.fleet import auto; print(auto.Engine('模型'))",
    ]
)
STATEMENTS = st.lists(
    IMPORTS | st.sampled_from(["print('模型é')", "'a string'", "print(1, \\\n 2)"]), min_size=1, max_size=4
)
JOINTS = ["; ", " ;", "; \\\n   ", ";\\\n"]
BREAKS = [
    "\n",
    ";\n",
    "  # why\n",
    "  # a\\\n",
    "\n\n",
    "\n# coding: latin-1\n",
    "\n#!/bin/false\n",
    "\n\f\n",
]
FRAMES = ["{}", "if yes:{}", "if not yes:{}", "for _ in 1, 2:{}", "def f():{}\nf(); print(f.__doc__)"]
ENCODINGS = {
    "utf-8": "",
    "utf-8-sig": "",
    "gbk": "# coding: gbk\n",
    "gb18030": "#!/bin/x\n# coding=gb18030\n",
}


@st.composite
def programs(draw, is_plain):
    text = ""
    for statements in draw(st.lists(STATEMENTS, min_size=1, max_size=3)):
        frame = draw(st.sampled_from(FRAMES))
        indent = "" if frame == "{}" else draw(st.sampled_from(["  ", "\t"]))
        is_inline = not is_plain and draw(st.booleans())
        joints = [f"\n{indent}"] if is_plain else JOINTS + [gap + indent for gap in BREAKS] * (not is_inline)
        body = statements[0] + "".join(draw(st.sampled_from(joints)) + line for line in statements[1:])
        opening = (
            "" if frame == "{}" else draw(st.sampled_from([" ", " \\\n "])) if is_inline else f"\n{indent}"
        )
        text += frame.format(opening + body) + ("\n" if is_plain else draw(st.sampled_from(BREAKS)))
    text += "import os\n" * (not is_plain) + "print(__doc__)" + draw(st.sampled_from(["", "\n"]))
    encoding = draw(st.sampled_from(list(ENCODINGS)))
    text = ENCODINGS[encoding] + "import os\n" * is_plain + text
    return text.replace("\n", draw(st.sampled_from(["\n", "\r\n", "\r"]))).encode(encoding)


def output_of(program):
    """With one stand-in for all of Paddle, old and new."""
    library = SimpleNamespace(
        environ={}, Engine=str, core="core", **dict.fromkeys(["layers", "InputSpec", "ExecutionStrategy"])
    )
    library.auto = library.fluid = library
    builtins = {"__import__": lambda *_: library, "print": print}
    with redirect_stdout(io.StringIO()) as output:
        exec(program, {"__builtins__": builtins, "__doc__": None, "yes": True, "os": library})
    return output.getvalue()


def fixed_in_any_layout(tmp_path_factory, program):
    folder = tmp_path_factory.mktemp("layout")
    status = Repo(folder).write({"job.py": program}).fix(str(folder)).status
    assert output_of((folder / "job.py").read_bytes()) == output_of(program)
    return status


def is_python(program):
    try:
        return bool(ast.parse(program))
    except SyntaxError:  # a coding line beside a BOM
        return False


@for_examples(100, programs(is_plain=False).filter(is_python))
def test_a_program_does_the_same_once_it_is_fixed(tmp_path_factory, program):
    assert fixed_in_any_layout(tmp_path_factory, program) in (0, 1)


@for_examples(30, programs(is_plain=True))
def test_a_plain_layout_is_fixed_in_full(tmp_path_factory, program):
    assert fixed_in_any_layout(tmp_path_factory, program) == 0


COMMANDS = st.sampled_from(
    [
        *(f"export {INERT}=1", f"{INERT}=1", f"{OTHER}=1 {INERT}=1", f"{INERT}=1 A=2 printenv A"),
        *(f"export B=3 \\\n {INERT}='1'", "echo $? $B", "false", "B=$(false)", "echo 模型"),
    ]
)
SEPARATORS = st.sampled_from(["\n", "; ", "; \\\n", " && ", " ||\n", "  # why\n", "\n\n"])
BLOCKS = ["{}", "if true; then\n{}fi", "f() {{\n{}}}\nf", "(\n{})", "case a in a)\n{};; esac"]


@for_examples(60, st.lists(st.tuples(COMMANDS, SEPARATORS), max_size=5), COMMANDS, st.sampled_from(BLOCKS))
def test_a_script_does_the_same_once_it_is_fixed(tmp_path_factory, commands, last, block):
    def run():
        done = subprocess.run(["bash", "job.sh"], cwd=folder, capture_output=True, timeout=60)
        return done.returncode, done.stdout, done.stderr

    folder = tmp_path_factory.mktemp("script")
    script = block.format("".join(map("".join, commands)) + f"{last}\n") + "\n"
    repo = Repo(folder).write({"job.sh": script.encode()})
    before = run()
    assert repo.fix(str(folder)).status == 0
    assert run() == before
