"""Each is reported quickly and clearly, and the other files are still checked."""

import os

import pytest

from legacy_migration.checker.parsers.text import MAX_BYTES
from tests.legacy_migration.checker.marks import FLAG

OTHER = {"z.py": "import paddle.fluid\n"}
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 30))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 60))


def assert_reported(repo, name, cause):
    first, *_, last = repo.write(OTHER).findings()
    assert (first["path"], first["rule"], last["path"]) == (name, "unchecked-file", "z.py")
    assert cause in first["message"]


BROKEN = {
    "a.py": 'print "python 2"\nos.environ["@FLAG"] = "False"\n',
    "a.sh": "fi )\nexport @FLAG=False\n",
    "a.yaml": "a: b: c\n@FLAG: False\n",
    "a.json": '{"a": ?,\n"@FLAG": "False"}',
    "a.env": "a b c\n@FLAG=False\n",
    "a.cmake": "set(A\nset(ENV{@FLAG} False)\n",
    "a.dockerfile": "FORM paddle\nENV @FLAG=False\n",
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_reported_and_searched_and_not_changed(repo, name):
    before = repo.write({name: BROKEN[name] + "\n# @FLAG=False\n"}).contents()
    assert sorted((finding["rule"], finding["line"] == 2) for finding in repo.findings())[0] == (
        "executor-flag",
        True,
    )
    assert sorted(finding["rule"] for finding in repo.findings()) == ["executor-flag", "unchecked-file"]
    assert (repo.fix().status, repo.contents()) == (1, before)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.py", "def f(:\n", "not valid Python"),
        ("a.py", "x = 1\0\n", "not text"),
        ("a.py", "x = " + "(" * 5000 + ")" * 5000, "too many nested"),
        ("a.py", "import paddle.fluid\nx = " + "-" * 100_000 + "1", "nested too deeply"),
        ("a.yaml", BOMB, "aliases expand to more than"),
        ("a.yaml", MERGES, "aliases expand to more than"),
        ("a.yaml", "&a [*a]", "lies within it"),
        ("a.yaml", "[" * 100_000, "levels deep"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", "{'a': 1}", "JSON is not valid"),
        ("a.sh", "$(" * 3000 + "x" + ")" * 3000, "levels deep"),
        ("a.yaml", "_base_: a.yaml", "circle (a.yaml -> a.yaml)"),
        ("a.yaml", "_base_: gone.yaml", "gone.yaml, and it cannot be read"),
        ("a.json", " " * (MAX_BYTES + 1), "larger than 5 MB"),
    ],
    ids=lambda text: text[:12],
)
def test_the_cause_is_reported(repo, name, text, cause):
    assert_reported(repo.write({name: text.encode()}), name, cause)


def test_a_circle_of_bases_keeps_their_findings(repo):
    repo.write({"a.yaml": "_base_: b.yaml", "b.yaml": "_base_: a.yaml\n@FLAG: False"})
    assert_reported(repo, "a.yaml", "a.yaml -> b.yaml -> a.yaml")
    assert "b.yaml:2 executor-flag" in repo.locations()


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a", lambda name: os.symlink(".", name), "leads back to a folder above it"),
        ("a", lambda name: os.symlink(name, name), "Too many levels of symbolic links"),
        ("a.py", lambda name: os.symlink("gone", name), "No such file"),
        ("a.py", os.mkfifo, "not a regular file"),
    ],
)
def test_what_is_no_file(repo, name, make, cause):
    make(name)
    assert_reported(repo, name, cause)


def test_test_data_that_is_broken_on_purpose_gets_a_note(repo):
    done = repo.write({"tests/data/a.py": "def f(:\n"}).run("check")
    assert done.status == 0
    assert "tests/data/a.py:1:7: note:" in done.out
    assert "1 file could not be parsed" in done.out
    assert repo.write({"tests/data/a.py": "import paddle\ndef f(:\n"}).locations() == [
        "tests/data/a.py:2 unchecked-file"
    ]


def test_selecting_rules_does_not_hide_a_broken_file(repo):
    assert repo.write({"a.py": "def f(:"}).locations("--select", "fluid") == ["a.py:1 unchecked-file"]


def test_a_long_line_is_shown_in_part(repo):
    done = repo.write({"a.json": f'{{"a": "{"x" * 100_000}", "{FLAG}": 0}}'}).run("check")
    assert FLAG in done.out.split("\n")[1]
    assert len(done.out) < 1000
