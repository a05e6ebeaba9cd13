"""Choosing what is checked."""

import os

import pytest

from legacy_migration.checker import workers
from tests.legacy_migration.checker.marks import OLD_ENGINE, assert_marks

FLUID = "import paddle.fluid as fluid\nfluid.layers.fc\n"


def test_select_and_ignore_hold_for_fix_too(repo):
    repo.write({"a.py": OLD_ENGINE + "from paddle.fluid import core; core.Scope()\n"})
    assert repo.locations("--select", "fluid,removed-flag") == ["a.py:3 fluid"]
    assert repo.locations("--ignore", "fluid", "--ignore", "removed-flag") == ["a.py:2 auto-engine"]
    assert repo.fix("--select", "fluid").status == 0
    assert repo.read("a.py") == OLD_ENGINE + "from paddle.base import core; core.Scope()\n"


def test_the_flag_stays_if_the_engine_is_not_to_move(repo):
    text = 'import os\nos.environ["@FLAG"] = "False"\n' + OLD_ENGINE
    before = repo.write({"a.py": text}).contents()
    repo.fix("--ignore", "auto-engine")
    assert repo.contents() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--select", "fluids"], "no such rule"),
        (["gone"], "no such file"),
        (["--exclude", "\\"], "not a pattern"),
    ],
)
def test_a_wrong_argument_is_refused(repo, arguments, message):
    done = repo.run("check", *arguments)
    assert (done.status, done.out) == (2, "")
    assert message in done.err


def test_comments_suppress(repo):
    python = """
        import paddle
        paddle.fluid  # legacy-migration: ignore
        paddle.fluid  # legacy-migration: ignore[removed-flag, fluid] until the port
        paddle.fluid  # legacy-migration: ignore[removed-flag]  <- fluid
        # legacy-migration: ignore[fluid]
        paddle.fluid
        paddle.fluid  <- fluid
    """
    shell = (
        "# legacy-migration: ignore-file[executor-flag]\n\nexport @FLAG=0\nexport @INERT=0  <- removed-flag?"
    )
    yaml, json = "@FLAG: 0  # legacy-migration: ignore", '{"@FLAG": 0}  // legacy-migration: ignore'
    assert_marks(repo, {"a.py": python, "a.sh": shell, "a.yaml": yaml, "a.json": json})


def test_what_is_suppressed_is_not_fixed(repo):
    before = repo.write({"a.py": "from paddle.fluid import core  # legacy-migration: ignore\n"}).contents()
    assert (repo.fix().status, repo.contents()) == (0, before)


def test_what_git_ignores_is_left_out(repo):
    names = "a.py", "out/a.py", "src/old_a.py", "src/old_kept.py", "src/deep/a.py", "env/lib/a.py"
    repo.write(
        dict.fromkeys(names, FLUID) | {"env/pyvenv.cfg": "", "src/.gitignore": "!old_kept.py\n/deep\n"}
    )
    repo.write({".gitignore": b"\xef\xbb\xbfout/\r\nold_*\r\n"}).git("init")

    def paths(*arguments):
        return [finding["path"] for finding in repo.findings(*arguments)]

    assert paths() == ["a.py", "src/old_kept.py"]
    assert paths("src") == ["src/old_kept.py"]
    assert paths("out", "src/old_a.py", "out/a.py") == ["out/a.py", "src/old_a.py"]
    assert paths("--exclude", "src/") == ["a.py"]
    assert paths("--no-gitignore") == sorted(names[:-1])


def test_names_and_gitignore_files_may_be_in_gbk(repo):
    name = os.fsdecode("训练.py".encode("gbk"))
    repo.write({name: FLUID, "old.py": FLUID, ".gitignore": "# 旧的脚本\nold.py\n".encode("gbk")})
    assert repo.locations() == [f"{name}:1 fluid"]


def test_many_files_give_the_same_on_all_cores(repo):
    repo.write(
        {f"{n}.py": [FLUID, OLD_ENGINE, "def f(:", ""][n % 4] for n in range(2 * workers.ITEMS_PER_WORKER)}
    )
    together, cores = repo.findings(), os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert repo.findings() == together
    finally:
        os.sched_setaffinity(0, cores)
    assert len(together) == 150
    repo.fix()
    assert len(repo.findings()) == 100
