"""`paddle.enable_static()` in one file, and the Engine in another."""

import pytest

from tests.legacy_migration.checker.marks import OLD_ENGINE, assert_marks
from tests.processes import python

ERROR, WARNING = "  <- static-mode", "  <- static-mode?"
MOVED = "from legacy_migration.runtime import Engine\n"
ON_IMPORT = "import paddle\npaddle.enable_static()"
SETUP = "import paddle\ndef setup():\n    paddle.enable_static()"
BUILD = MOVED + "def build():\n    return Engine(m)\n"
MAIN = 'if __name__ == "__main__":\n'

PROJECTS = {
    "imported": {"env.py": ON_IMPORT + ERROR, "job.py": MOVED + "import env\nEngine(m)"},
    "called": {"env.py": SETUP + ERROR, "job.py": MOVED + "from env import setup as go\ngo()\nEngine(m)"},
    "imported by a library's module": {"env.py": ON_IMPORT + ERROR, "run.py": "import env\n" + BUILD},
    "imported by name": {
        "env.py": ON_IMPORT + ERROR,
        "job.py": MOVED + "import importlib\nimportlib.import_module('env')\nEngine(m)",
    },
    "through packages": {
        "src/lib/__init__.py": "from .utils import *",
        "src/lib/utils/__init__.py": "from .start import start",
        "src/lib/utils/start.py": "from . import env\ndef start(): env.setup()",
        "src/lib/utils/env.py": SETUP + ERROR,
        "src/lib/run.py": BUILD,
        "tools/job.py": f"import lib.run\ndef main(): lib.start(), lib.run.build()\n{MAIN}    main()",
    },
    "a package's own": {
        "lib/__init__.py": ON_IMPORT + ERROR,
        "lib/run.py": BUILD,
        "job.py": "from lib.run import build\nbuild()",
    },
    "the package of a script": {"lib/__init__.py": ON_IMPORT + WARNING, "lib/job.py": MOVED + "Engine(m)"},
    "methods": {
        "env.py": SETUP + ERROR,
        "run.py": f"""
            import env
            {MOVED}
            class Base:
                def __init__(self): self.prepare()
                def prepare(self): env.setup()
            class Trainer(Base):
                def fit(self): Engine(m)
        """,
        "job.py": "from run import Trainer\ntrainer = Trainer()\ntrainer.fit()",
    },
    "in one branch with the engine": {
        "env.py": SETUP + ERROR,
        "job.py": MOVED + "import env\nif train:\n    env.setup()\n    Engine(m)",
    },
    "unless it is on already": {
        "env.py": "import paddle\nif paddle.in_dynamic_mode():\n    paddle.enable_static()" + ERROR,
        "job.py": MOVED + "import env\nEngine(m)",
    },
    "undone too late": {"job.py": f"{MOVED}{ON_IMPORT}{ERROR}\nEngine(m)\npaddle.disable_static()"},
    "undone by what nothing calls": {
        "env.py": SETUP + ERROR + "\ndef leave(): paddle.disable_static()",
        "job.py": MOVED + "import env\nenv.setup()\nEngine(m)",
    },
    "a script that only calls": {"run.py": BUILD, "job.py": f"import run\n{ON_IMPORT}{ERROR}\nrun.build()"},
    "by choice": {
        "env.py": "import paddle\ndef setup(static):\n    if static:\n        paddle.enable_static()"
        + WARNING,
        "job.py": MOVED + "import env\nenv.setup(config.static)\nEngine(m)",
    },
    "in the other branch": {
        "env.py": SETUP + WARNING,
        "job.py": MOVED + "import env\nif export:\n    env.setup()\nelse:\n    Engine(m)",
    },
    "after the engine": {"env.py": SETUP + WARNING, "job.py": MOVED + "import env\nEngine(m)\nenv.setup()"},
    "as a callback": {"env.py": SETUP + WARNING, "job.py": MOVED + "import env\nrun(env.setup)\nEngine(m)"},
    "undone by the job": {
        "env.py": ON_IMPORT + WARNING,
        "job.py": MOVED + "import env, paddle\npaddle.disable_static()\nEngine(m)",
    },
    "a context": {
        "env.py": SETUP + WARNING + "\n    yield\n    paddle.disable_static()",
        "job.py": MOVED + "import env\nwith env.setup():\n    Engine(m)",
    },
    "an engine that a config names": {
        "env.py": SETUP + WARNING,
        "run.py": BUILD,
        "makers.py": "from run import build\ndef make(name): return eval(name)()",
        "job.py": "import env, makers\nenv.setup()\nmakers.make(config.name)",
    },
    "a registered engine": {
        "env.py": SETUP + WARNING,
        "run.py": MOVED + "@MAKERS.register\ndef build(): Engine(m)",
        "job.py": "import env, run\nenv.setup()\nMAKERS[name]()",
    },
    "undone at once": {
        "env.py": SETUP + "\n    try:\n        export()\n    finally:\n        paddle.disable_static()",
        "job.py": MOVED + "import env\nenv.setup()\nEngine(m)",
    },
    "a function that only a static script calls": {
        "env.py": SETUP + "\ndef seed(): pass",
        "run.py": BUILD,
        "job.py": "import env, run\nenv.seed()\nrun.build()",
        "export.py": "import env\nenv.setup()",
    },
    "a static script that shares the job's package": {
        "lib/__init__.py": "from .run import build\nfrom .net import Net",
        "lib/run.py": BUILD,
        "lib/net.py": "class Net: pass",
        "job.py": "import lib\nlib.build()",
        "export.py": f"from lib import Net\n{ON_IMPORT}\nNet()",
    },
    "a static script that the job imports from": {
        "export.py": f"import paddle\nclass Net: pass\n{MAIN}    paddle.enable_static()",
        "job.py": MOVED + "from export import Net\nEngine(Net())",
    },
    "a namesake in another folder": {
        "a/utils.py": ON_IMPORT,
        "a/export.py": "import utils",
        "b/utils.py": "",
        "b/job.py": MOVED + "import utils\nEngine(m)",
    },
    "ignored after install": {
        "env.py": SETUP,
        "job.py": "import env, legacy_migration\nlegacy_migration.install()\nenv.setup()\n" + OLD_ENGINE,
    },
    "circles": {
        "a.py": "from b import *\nfrom b import x\n" + SETUP + ERROR + "\n    setup()",
        "b.py": "from a import *\nfrom a import x",
        "job.py": MOVED + "import b\nb.x.y(), b.z(), b.setup()\nEngine(m)",
    },
}


@pytest.mark.parametrize("case", PROJECTS)
def test_findings(repo, case):
    assert_marks(repo, PROJECTS[case])


def test_a_helper_moves_with_its_job(repo):
    repo.write({"env.py": SETUP, "job.py": "import env\nenv.setup()\n" + OLD_ENGINE})
    assert repo.fix().status == 0
    moved = (
        "import paddle\nfrom legacy_migration.runtime import enable_static\ndef setup():\n    enable_static()"
    )
    assert repo.read("env.py") == moved


def test_an_imported_name_moves_if_all_its_uses_do(repo):
    job = "from paddle import enable_static as static\nstatic()\n" + OLD_ENGINE
    assert repo.write({"job.py": job}).fix().status == 0
    assert "from legacy_migration.runtime import enable_static as static\nstatic()" in repo.read("job.py")
    before = repo.write({"job.py": job + "atexit.register(static)"}).contents()
    assert (repo.fix().status, repo.contents()) == (1, before)


def test_a_guard_that_restores_the_mode_moves(repo):
    job = """
        import contextlib, paddle
        import paddle.distributed.auto_parallel as auto
        @contextlib.contextmanager
        def keeping_mode():
            was_dynamic = paddle.in_dynamic_mode()
            yield
            if was_dynamic:
                paddle.disable_static()
            else:
                paddle.enable_static()
        def main():
            engine = auto.Engine(model, loss, optimizer)
            with keeping_mode():
                engine.enable_job_schedule_profiler = True
        main()
    """
    assert repo.write({"job.py": job}).fix().status == 0
    assert "paddle.enable_static" not in repo.read("job.py")


GRAPH = "paddle.static.data('x', [1])"
NEEDED = {
    "a graph in the job": (
        {"job.py": f"{ON_IMPORT}\n{OLD_ENGINE}{GRAPH}"},
        "job.py:5 builds a graph by hand",
    ),
    "a graph in a function of another file": (
        {
            "job.py": f"import lib\n{ON_IMPORT}\n{OLD_ENGINE}lib.evaluate()",
            "lib.py": "import paddle\ndef evaluate():\n    paddle.static.Executor().run(program)",
        },
        "lib.py:3 builds a graph by hand",
    ),
    "a graph in another test": (
        {
            "job.py": f"{OLD_ENGINE}import paddle\nclass T:\n"
            f" def setUp(s): paddle.enable_static()\n def t(s): {GRAPH}"
        },
        None,
    ),
    "a script without an Engine": (
        {
            "env.py": SETUP,
            "job.py": f"import env\nenv.setup()\n{OLD_ENGINE}",
            "b.py": "import env\nenv.setup()",
        },
        "b.py runs it too, and makes no Engine",
    ),
}


@pytest.mark.parametrize("case", NEEDED)
def test_a_call_stays_where_real_static_mode_is_needed(repo, case):
    files, reason = NEEDED[case]
    before = repo.write(files).contents()
    done = repo.fix()
    assert (done.status, "import enable_static" in str(repo.contents())) == (1, False)
    if reason:  # it comes before the Engine, so its job stays too
        assert (reason in done.out, repo.contents()) == (True, before)


def test_an_export_keeps_its_own_call(repo):
    export = f"def export():\n    paddle.enable_static()\n    {GRAPH}\n"
    repo.write({"job.py": f"{SETUP}\n{export}setup()\n{OLD_ENGINE}export()"}).fix()
    assert f"def setup():\n    enable_static()\n{export}" in repo.read("job.py")
    assert [(item["rule"], item["severity"]) for item in repo.findings()] == [("static-mode", "warning")]


def test_a_library_keeps_a_call_that_the_job_only_may_reach(repo):
    library = "import paddle\nclass Task:\n    def predict(self): paddle.enable_static()\n"
    repo.write({"lib.py": library, "job.py": f"import lib\nlib.Task()\n{OLD_ENGINE}"}).fix()
    assert (repo.read("lib.py"), repo.locations()) == (library, ["lib.py:3 static-mode"])


def test_a_job_of_several_files_trains_once_it_is_fixed(repo):
    net = """
        import paddle
        from paddle.distributed.fleet import auto
        class Net(paddle.nn.Linear):
            def forward(self, x):
                auto.shard_tensor(self.weight, auto.ProcessMesh([0]), [None, None])
                return super().forward(x)
    """
    job = """
        import numpy, paddle, env, net
        from paddle.distributed.fleet import auto
        from paddle.static import InputSpec
        env.setup()
        model = net.Net(1, 1, paddle.nn.initializer.Constant(0.0), bias_attr=False)
        engine = auto.Engine(model, paddle.nn.MSELoss(), paddle.optimizer.SGD(0.25))
        engine.prepare([InputSpec([1, 1], name="x")], [InputSpec([1, 1], name="y")], mode="train")
        ones = numpy.ones([1, 1], "float32")
        print([float(engine.run({"x": ones, "y": ones})["loss"]) for _ in range(3)])
    """
    assert repo.write({"env.py": SETUP, "net.py": net, "job.py": job}).fix().status == 0
    assert python("job.py").stdout.splitlines()[-1] == "[1.0, 0.25, 0.0625]"
