"""Settings in pyproject.toml, and the same result however a path is spelled."""

import json
import os

import pytest

from tests.legacy_migration.checker.marks import OLD_ENGINE

BOTH = "import paddle.fluid as fluid\nfluid.gone\n" + OLD_ENGINE
TABLE = "[tool.legacy-migration]\n"


def rules(repo, *arguments):
    return [f"{finding['path']} {finding['rule']}" for finding in repo.findings(*arguments)]


def test_the_command_line_wins(repo):
    repo.write({"a.py": BOTH, "pyproject.toml": TABLE + 'ignore = ["fluid"]\nformat = "json"'})
    assert rules(repo) == ["a.py auto-engine"]
    assert rules(repo, "--select", "fluid") == ["a.py fluid"]
    assert rules(repo, "--ignore", "auto-engine") == []
    assert rules(repo, "--isolated") == ["a.py fluid", "a.py auto-engine"]
    assert json.loads(repo.run("check").out)["findings"]
    assert repo.run("check", "--format", "text").out.startswith("a.py:4")


def test_each_file_has_the_nearest_table(repo):
    files = dict.fromkeys(("a.py", "own/a.py", "other/deep/a.py"), BOTH)
    files["pyproject.toml"] = TABLE + 'select = ["fluid"]'
    files["own/pyproject.toml"] = b'\xef\xbb\xbf[tool."legacy-migration"]\r\nselect = ["auto-engine"]\r\n'
    files["other/pyproject.toml"] = "[tool.ruff\n"
    assert rules(repo.write(files)) == ["a.py fluid", "other/deep/a.py fluid", "own/a.py auto-engine"]
    assert rules(repo, "own", "--config", "pyproject.toml") == ["own/a.py fluid"]
    os.chdir("other/deep")
    assert rules(repo) == ["a.py fluid"]


def test_patterns_start_at_the_tables_folder_and_hold_for_named_files(repo):
    settings = """
        [tool.legacy-migration]
        exclude = ["/src/old/*"]
        extend-exclude = ["*_pb2.py"]
        [tool.legacy-migration.per-file-ignores]
        "src/tests/*" = ["fluid"]
        "!src/**" = ["ALL"]
    """
    names = "a.py", "src/a_pb2.py", "src/old/deep/a.py", "src/tests/deep/a.py"
    repo.write(dict.fromkeys(names, BOTH) | {"pyproject.toml": settings})
    assert rules(repo) == rules(repo, *names) == ["src/tests/deep/a.py auto-engine"]
    os.chdir("src")
    assert rules(repo) == ["tests/deep/a.py auto-engine"]
    assert rules(repo, "--extend-exclude", "tests") == []
    assert rules(repo, "--exclude", "tests") == ["old/deep/a.py fluid", "old/deep/a.py auto-engine"]


def test_settings_hold_for_fix_and_for_inherited_values(repo):
    files = {"a.env": "@INERT=1\n", "base.yaml": "env: {@INERT: 1}", "heir.yaml": "_base_: base.yaml"}
    ignores = 'per-file-ignores = {"*.env" = ["removed-flag"], "base.yaml" = ["removed-flag"]}'
    before = repo.write(files | {"pyproject.toml": TABLE + ignores}).contents()
    assert (repo.fix().status, repo.contents()) == (0, before)


def test_what_git_ignores_can_be_taken(repo):
    repo.write(
        {"a.py": OLD_ENGINE, ".gitignore": "a.py", "pyproject.toml": TABLE + "respect-gitignore = false"}
    )
    assert rules(repo) == ["a.py auto-engine"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE + "per_file_ignores = {}", "no such setting. Did you mean per-file-ignores?"),
        (
            TABLE + 'select = "fluid"',
            'select: its value is of the wrong kind. Write a list of rules, such as ["',
        ),
        (TABLE + "exclude = [1]", "a list of patterns"),
        (TABLE + 'respect-gitignore = "no"', "true or false"),
        (TABLE + 'format = ["json"]', '"text" or "json" or "sarif"'),
        (TABLE + 'per-file-ignores = {a.py = ["fluid"]}', "quoted patterns"),
        (TABLE + 'ignore = ["fluids"]', "ignore: 'fluids': there is no such rule. Did you mean fluid?"),
        (TABLE + 'per-file-ignores = {"a" = ["x"]}', "per-file-ignores: 'x': there is no such rule"),
        (TABLE + "exclude = ['\\']", "not a pattern"),
        (TABLE + "select = [", "its TOML is not valid"),
        ("[tool.legacy_migration]", "Put them under [tool.legacy-migration]"),
        ("[[tool.legacy-migration]]", "Put them under [tool.legacy-migration]"),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_is_fixed(repo, text, message):
    before = repo.write({"a.py": OLD_ENGINE, "z/a.py": "", "z/pyproject.toml": text}).contents()
    done = repo.run("fix")
    assert (done.status, done.out, repo.contents()) == (2, "", before)
    assert "z/pyproject.toml: " in done.err
    assert message in done.err


def test_a_named_config_must_have_the_table(repo):
    assert "no [tool.legacy-migration]" in repo.write({"a.toml": ""}).run("check", "--config", "a.toml").err
    assert "cannot be read" in repo.run("check", "--config", "gone.toml").err


SPELLED = {
    "a broken file": ({"a.py": "def f(:"}, ".", 1),
    "a broken file, named": ({"a.py": "def f(:"}, "a.py", 1),
    "test data": ({"tests/data/a.py": "def f(:"}, ".", 0),
    "test data, by its folder": ({"tests/data/a.py": "def f(:"}, "tests", 0),
    "test data, named": ({"tests/data/a.py": "def f(:"}, "tests/data/a.py", 0),
    "the project": (
        {"c/a.yaml": "Global: {seed: 1}\nEngine: {}", "a.py": "from legacy_migration.runtime import Engine"},
        "c",
        0,
    ),
    "an excluded folder": ({"c/old/a.py": BOTH}, "c", 0),
    "an ignored file": ({"c/a.py": BOTH, "c/.gitignore": "/a.py"}, "c", 0),
}


@pytest.mark.parametrize("has_git", [False, True])
@pytest.mark.parametrize("case", SPELLED)
def test_the_result_does_not_depend_on_the_paths_spelling(repo, case, has_git):
    files, path, status = SPELLED[case]
    repo.write({f"test/job/{name}": text for name, text in files.items()})
    os.symlink("test/job", "fixtures")
    os.chdir("test/job")
    if has_git:
        repo.git("init")
    starts = ".", os.getcwd(), "../job", "../../test/job/", str(repo.folder / "fixtures")
    statuses = [repo.run("check", "--exclude", "/c/old", f"{start}/{path}").status for start in starts]
    assert statuses == [status] * len(starts)


def test_folders_above_the_named_one_are_no_test_data(repo):
    repo.write({"test/job/a.py": "def f(:"})
    assert [repo.run("check", path).status for path in ("test/job", str(repo.folder / "test/job"))] == [1, 1]
