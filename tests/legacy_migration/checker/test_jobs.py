"""A job is moved whole or not at all, and a config is judged by the job that uses it."""

import os
from pathlib import Path

import pytest

from legacy_migration.checker import verification, writing
from legacy_migration.checker.analysis import index
from tests.legacy_migration.checker.marks import OLD_ENGINE, assert_marks

NET = "from paddle.distributed.fleet import auto\ndef forward(x):\n    auto.shard_tensor(x, mesh, [None])\n"
JOB = {
    "env.py": "import paddle\npaddle.enable_static()\n",
    "net.py": NET,
    "run.sh": "export @FLAG=True\npython train.py\n",
    "train.py": "import env, net\n" + OLD_ENGINE,
}
SUBCLASS = "from paddle.distributed.fleet import auto\nclass Mine(auto.Engine): pass\n"
PREPARE = "engine.prepare(inputs=feeds, main_program=program, mode='predict')"
IGNORE = "  # legacy-migration: ignore\n"


def changed(repo, *arguments):
    before = repo.contents()
    done = repo.run("fix", *arguments)
    return done, {str(path.relative_to(repo.folder)) for path in before if path.read_bytes() != before[path]}


def test_all_files_of_a_job_move_together(repo):
    done, names = changed(repo.write(JOB))
    assert (done.status, names) == (0, set(JOB))


HELD = {
    "a program by hand": (
        {"train.py": JOB["train.py"] + PREPARE},
        [],
        "train.py:4 gives the Engine a program",
    ),
    "a subclass": (
        {"train.py": "import env, net\n" + SUBCLASS + "auto.Engine(m)"},
        [],
        "derives from the Engine",
    ),
    "no edit": ({"net.py": NET + "getattr(auto, 'shard_op')(f)"}, [], "net.py:4 cannot be fixed"),
    "an edit that fails": ({"net.py": NET + "f'{auto.shard_op=}'"}, [], "could not be proven"),
    "a broken module": ({"net.py": NET + "print x"}, [], "net.py could not be checked"),
    "to_static": (
        {"new.py": "import net\nimport paddle.distributed as dist\ndist.to_static(m)"},
        [],
        "dist.to_static in new.py may run it",
    ),
    "a suppressed annotation": (
        {"net.py": NET.rstrip() + IGNORE},
        [],
        "auto-annotation is ignored at net.py:3",
    ),
    "a suppressed Engine": ({"train.py": JOB["train.py"].rstrip() + IGNORE}, [], "auto-engine is ignored"),
    "a suppressed mode": (
        {"env.py": JOB["env.py"].rstrip() + IGNORE},
        [],
        "static-mode is ignored at env.py:2",
    ),
    "an ignored rule": ({}, ["--ignore", "auto-annotation"], "auto-annotation is ignored"),
    "one selected rule": ({}, ["--select", "auto-engine"], "is ignored"),
    "a rule ignored for a file": (
        {"pyproject.toml": '[tool.legacy-migration.per-file-ignores]\n"net.py" = ["auto-annotation"]'},
        [],
        "auto-annotation is ignored at net.py:3",
    ),
    "excluded": ({}, ["--exclude", "net.py"], "net.py is excluded"),
    "ignored by git": ({".gitignore": "env.py"}, [], "env.py is excluded"),
    "only the script is named": ({}, ["train.py", "run.sh"], "env.py is excluded, or is not among the paths"),
    "only the modules are named": (
        {},
        ["env.py", "net.py"],
        "train.py is excluded, or is not among the paths",
    ),
    "a module with a computed name": (
        {"train.py": "import env, importlib\nimportlib.import_module(name)\n" + OLD_ENGINE},
        ["--exclude", "net.py"],
        "net.py is excluded",
    ),
    "a shared module": ({"other.py": "import net\n" + SUBCLASS}, [], "other.py:3 cannot be fixed"),
    "a chain of shared modules": (
        {
            "second.py": "import net, deep\n" + OLD_ENGINE,
            "deep.py": NET,
            "third.py": "import deep\n" + SUBCLASS,
        },
        [],
        "third.py:3 cannot be fixed",
    ),
}


@pytest.mark.parametrize("case", HELD)
def test_no_file_moves_if_one_cannot(repo, case):
    files, arguments, reason = HELD[case]
    assert not any(finding["fixable"] for finding in repo.write(JOB | files).findings(*arguments))
    done, names = changed(repo, *arguments)
    assert (done.status, names) == (1, set())
    assert "a job is moved whole or not at all" in done.out
    assert reason in done.out
    assert reason in repo.run("fix", "--diff", *arguments).err


@pytest.mark.parametrize("name", ["env.py", "net.py", "train.py"])
def test_a_read_only_file_holds_its_job(repo, name):
    os.chmod(repo.write(JOB).folder / name, 0o444)
    done, names = changed(repo)
    assert (done.status, names) == (2, set())
    assert f"{name} was left as it is (it is read-only)" in done.out
    assert repo.run("fix", "--diff").out == ""


@pytest.mark.parametrize("name", ["env.py", "net.py", "train.py"])
def test_a_failed_write_puts_the_job_back(repo, monkeypatch, name):
    def rewrite(path, old, new, rewrite=writing.rewrite):
        if path.name == name:
            raise OSError(28, "No space left on device")
        rewrite(path, old, new)

    monkeypatch.setattr(writing, "rewrite", rewrite)
    done, names = changed(repo.write(JOB | {"alone.py": OLD_ENGINE}))
    assert (done.status, names) == (2, {"alone.py"})
    assert [line for line in done.err.splitlines() if "Fixed" in line] == ["Fixed alone.py"]


def test_an_edit_that_fails_in_a_later_round_holds_its_job(repo, monkeypatch):
    def fault(before, fixes, fault=verification._fault):
        return "it is late" if "legacy_migration" in before.text else fault(before, fixes)

    monkeypatch.setattr(verification, "_fault", fault)
    both = "from paddle.distributed.auto_parallel import shard_op, shard_tensor\n"
    done, names = changed(repo.write(JOB | {"net.py": both}))
    assert (done.status, names) == (2, set())


def test_a_job_that_was_cut_off_is_completed(repo):
    repo.write(JOB).fix()
    whole = repo.contents()
    for name in JOB:
        assert (repo.write({name: JOB[name]}).fix().status, repo.contents()) == (0, whole)


def test_other_jobs_and_other_rules_are_still_fixed(repo):
    other = {"other.py": "import data\nfrom paddle.fluid import core\n" + SUBCLASS, "data.py": ""}
    other["other.sh"] = "export @FLAG=True\npython other.py\n"
    done, names = changed(repo.write(JOB | other | {"train.py": "import data\n" + JOB["train.py"]}))
    assert (done.status, names) == (1, {*JOB, "other.py"})
    assert "legacy_migration" not in repo.read("other.py")


def test_the_function_that_read_the_flag_moves_with_its_job(repo):
    asking = "from paddle.distributed.auto_parallel.static.utils import use_new_executor\nuse_new_executor()"
    assert changed(repo.write({"env.py": asking, "a.py": "import env\n" + SUBCLASS}))[1] == set()
    assert changed(repo.write({"a.py": "import env\n" + OLD_ENGINE}))[1] == {"a.py", "env.py"}


def test_a_flag_that_stays_holds_no_job(repo):
    done, names = changed(repo.write(JOB), "--exclude", "run.sh")
    assert (done.status, names) == (0, set(JOB) - {"run.sh"})


def test_a_library_waits_for_a_job_and_for_all_jobs(repo):
    assert changed(repo.write({"lib/net.py": NET}))[1] == set()
    assert changed(repo.write({"a.py": OLD_ENGINE, "b.py": SUBCLASS}))[1] == {"a.py"}
    os.remove("b.py")
    assert changed(repo.write({"lib/odd.py": NET + "getattr(auto, 'shard_op')"}))[1] == {"lib/net.py"}


RUNNER = f"""
    import net, paddle
    from paddle.distributed.fleet import auto
    class Runner:
        def __init__(self):
            self.engine = auto.Engine(model)
        def fit(self):
            self.engine.fit(data)
        def export(self):
            paddle.enable_static()
            program, feeds, _ = paddle.static.load_inference_model(path, paddle.static.Executor())
            self.{PREPARE}
            paddle.disable_static()
"""


def test_a_program_by_hand_holds_a_job_only_if_that_needs_it(repo):
    script = "from runner import Runner\nrunner = Runner()\n"
    files = {"net.py": NET, "runner.py": RUNNER, "export.py": script + "runner.export()"}
    assert changed(repo.write(files | {"train.py": script + "runner.fit()\nrunner.export()"}))[1] == set()
    assert changed(repo.write({"train.py": script + "runner.fit()"}))[1] == {"net.py", "runner.py"}
    assert repo.locations() == ["runner.py:12 engine-internals"]


def test_a_moved_job_keeps_its_seed_beside_one_that_stays(repo):
    repo.write(
        {"a.py": OLD_ENGINE + "auto.Strategy().seed = 1", "b.py": SUBCLASS + "auto.Strategy().seed = 1"}
    )
    repo.fix()
    assert repo.locations() == ["b.py:2 auto-engine", "b.py:3 changed-meaning"]


def test_no_job_moves_in_a_project_past_the_limit(repo, monkeypatch):
    monkeypatch.setattr(index, "MAX_FILES", 1)
    assert changed(repo.write(JOB))[1] == set()


CONFIG = "Global: {{seed: 7}}{}\nEngine: {{}}\nQuantization: {{enable: true}}{}\n"
QUIET, REPORTED = CONFIG.format("", ""), CONFIG.format("  <- changed-meaning?", "  <- unsupported-option?")
SCRIPTS = {
    "lib/__init__.py": "from .eager import Eager\nfrom .static import Static",
    "lib/eager.py": "class Eager: pass",
    "lib/static.py": "from paddle.distributed.fleet import auto\ndef Static():\n"
    "    auto.Engine(m)  <- auto-engine",
    "tools/dynamic.py": "import paddle, yaml\nfrom lib import Eager\nEager()",
    "tools/auto.py": "from lib import Static\nStatic()",
}
USES = {
    "a dynamic job": {"a.sh": "python tools/dynamic.py -c configs/a.yaml", "configs/a.yaml": QUIET},
    "an Engine's job": {"a.sh": "python tools/auto.py -c configs/a.yaml", "configs/a.yaml": REPORTED},
    "both": {
        "a.sh": "python tools/dynamic.py -c a.yaml",
        "b.sh": "python -m tools.auto -c a.yaml",
        "a.yaml": REPORTED,
    },
    "one script for two jobs": {
        "run/all.sh": "python -m paddle.distributed.launch ../tools/dynamic.py \\\n  --config=$ROOT/a.yaml\n"
        "python ./tools/auto.py -c b.yaml",
        "a.yaml": QUIET,
        "b.yaml": REPORTED,
    },
    "in a variable": {"a.sh": 'CONFIG="a.yaml"\npython tools/dynamic.py -c $CONFIG', "a.yaml": QUIET},
    "in a CI file": {"ci.yml": "run: python tools/dynamic.py -c a.yaml", "a.yaml": QUIET},
    "opened by a script": {"job.py": "import yaml\nyaml.safe_load(open('a.yaml'))", "a.yaml": QUIET},
    "opened for an Engine": {
        "load.py": "open('a.yaml')",
        "job.py": "import load, lib\nlib.Static()",
        "a.yaml": REPORTED,
    },
    "an Engine by a computed name": {
        "a.sh": "python job.py -c a.yaml",
        "job.py": "import load\nload.build()",
        "load.py": "import importlib\ndef build(): importlib.import_module(name)",
        "a.yaml": REPORTED,
    },
    "no known user": {"a.yaml": REPORTED},
    "a script elsewhere": {"a.sh": "python /opt/train.py -c a.yaml", "a.yaml": REPORTED},
    "an installed library": {
        "a.sh": "python job.py -c a.yaml",
        "job.py": "import ppfleetx",
        "a.yaml": REPORTED,
    },
    "a computed name": {
        "a.sh": "python tools/dynamic.py -c configs/a.yaml\npython tools/auto.py -c configs/${name}.yaml",
        "configs/a.yaml": REPORTED,
    },
    "namesakes": {
        "x/run.sh": "python tools/dynamic.py -c a.yaml",
        "x/a.yaml": QUIET,
        "y/run.sh": "python tools/auto.py -c a.yaml",
        "y/a.yaml": REPORTED,
    },
    "a base": {
        "a.sh": "python tools/dynamic.py -c a.yaml",
        "a.yaml": "_base_: ./base.yaml",
        "base.yaml": QUIET,
    },
    "a base of two": {
        "a.sh": "python tools/dynamic.py -c a.yaml\npython tools/auto.py -c b.yaml",
        "a.yaml": "_base_: base.yaml",
        "b.yaml": "_base_: base.yaml",
        "base.yaml": REPORTED,
    },
    "options": {
        "a.sh": "python tools/dynamic.py -o Engine.max_steps=5\n"
        "python tools/auto.py -o Engine.max_steps=5  <- changed-meaning?"
    },
}


@pytest.mark.parametrize("case", USES)
def test_a_config_is_judged_by_its_job(repo, case):
    assert_marks(repo, SCRIPTS | USES[case])


def test_a_config_is_quiet_once_its_own_job_has_moved(repo):
    files = {"a.py": OLD_ENGINE, "b.py": SUBCLASS, "a.sh": "python a.py -c a.yaml\npython b.py -c b.yaml"}
    repo.write(files | dict.fromkeys(("a.yaml", "b.yaml"), "Global: {seed: 7}\nEngine: {}")).fix()
    assert repo.locations() == ["b.py:2 auto-engine", "b.yaml:1 changed-meaning"]
    assert "runtime" in Path("a.py").read_text()
