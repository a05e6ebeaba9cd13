import ast
import json
import os
import subprocess

import pytest
from hypothesis import strategies as st
from ruamel.yaml import YAML

from tests.legacy_migration.checker.conftest import Repo
from tests.legacy_migration.checker.marks import FLAG, INERT, OLD_ENGINE, for_examples, sides, tidy
from tests.processes import python

CHANGES = {
    "carried.py": """
         import os
        -os.environ['@FLAG'] = 'False'  # the old executor
        +# the old executor
         from paddle.distributed.fleet import auto  # noqa
        +from legacy_migration.runtime import Engine
        +from legacy_migration.runtime import shard_tensor
        -auto.shard_tensor(x, mesh, ['x'])
        +shard_tensor(x, mesh, ['x'])
        -engine = auto.Engine(
        +engine = Engine(
             model,
             strategy=auto.Strategy(),  # semi
        +    new_executor=False,
         )
    """,
    "imports.py": """
        -from paddle.distributed.auto_parallel.static.engine import Engine as E
        +from legacy_migration.runtime import Engine as E
        -from paddle.distributed.auto_parallel import Strategy, shard_op
        +from paddle.distributed.auto_parallel import Strategy
        +from legacy_migration.runtime import shard_op
        -from paddle.distributed.auto_parallel.static.utils import use_new_executor
        +from legacy_migration.runtime import use_new_executor
        -from paddle.distributed.fleet.fleet_executor_utils import TaskNode
        -from paddle.fluid import core
        +from paddle.base import core
         from paddle.static import (
        -    ExecutionStrategy,
             InputSpec,  # for the inputs
         )
         E(m), core.CPUPlace(), use_new_executor()
    """,
    "taken.py": """
         class Engine:
             def __init__(self):
                 from paddle.distributed.fleet import auto
        +        from legacy_migration.runtime import Engine as LegacyEngine
        -        self.inner = auto.Engine(m)
        +        self.inner = LegacyEngine(m)
    """,
    "star.py": """
         from paddle.distributed.fleet import auto
        +from legacy_migration.runtime import Engine as LegacyEngine
         from tools import *
        -auto.Engine(m)
        +LegacyEngine(m)
    """,
    "keywords.py": """
         from paddle.distributed import ProcessMesh, fleet
        -fleet.meta_parallel.LayerDesc(layer_func=Block)
        -ProcessMesh([0], ["x"]).get_dim_size(dim_name = "x")
        +fleet.meta_parallel.LayerDesc(layer_func_or_spec=Block)
        +ProcessMesh([0], ["x"]).get_dim_size(dim = "x")
    """,
    "flags.py": """
         import os, paddle
         if old:
        -    os.environ["@INERT"] = "0"
        -    os.environ["@FLAG"] = "True"
        +    pass
        -paddle.set_flags({"FLAGS_use_new_executor": 1, 'FLAGS_check_nan_inf': 1, "@INERT": 0})
        +paddle.set_flags({'FLAGS_check_nan_inf': 1})
    """,
    "run.sh": r"""
        -export @FLAG=True  # faster
        +# faster
         if [ -n "$1" ]; then
        -    export @INERT=1
        +    :
         fi
        -export A='1' @INERT=1
        +export A='1'
         A=1 \
        -    @FLAG=1 \
             python train.py
    """,
    ".env": """
         A=1
        -export @INERT="1"
         B=2
    """,
    "Dockerfile": r"""
         FROM paddle
        -ENV @INERT=1
         ENV A=1 \
        -    @FLAG=True \
             B="2"
    """,
    "CMakeLists.txt": """
        -set_tests_properties(old PROPERTIES ENVIRONMENT "A=1;@FLAG=True;B=2")
        +set_tests_properties(old PROPERTIES ENVIRONMENT "A=1;B=2")
    """,
    "job.yaml": """
         env:  # for all
        -  - name: @INERT
        -    value: "1"
           - name: 'A'
             value: "1"
         Global:
        -  flags:
        -    @INERT: 1
        +  flags: {}
        -environment: {A: 1, @FLAG: true}
        +environment: {A: 1}
    """,
    "tabs.yaml": " env:\n \tA:\t1\n-\t@INERT:\t1\n \tB:\t2\n-\t@FLAG: 1\n",
    "launch.json": """
         {"env": {
        -    "A": "1",
        -    "@INERT": "1"
        +    "A": "1"
         }}
    """,
}


@pytest.mark.parametrize("name", CHANGES)
def test_only_the_tokens_change(repo, name):
    before, after = sides(CHANGES[name])
    assert repo.write({name: before.encode()}).fix().status == 0
    assert repo.read(name) == after


SETTING = 'import os\nos.environ["@FLAG"] = "False"\n'
MOVED = "from legacy_migration.runtime import Engine\n"
ASKING = "from paddle.distributed.auto_parallel.static.utils import use_new_executor\n"
KEPT = {
    "no engine here": {"a.py": SETTING},
    "a script sets it": {"a.sh": "export @FLAG=False\npython b.py", "b.py": OLD_ENGINE},
    "True overrides a False": {"a.sh": "export @FLAG=True\npython b.py", "Dockerfile": "ENV @FLAG=False"},
    "True is read": {"a.sh": "export @FLAG=True\npython b.py", "b.py": 'import os\nos.environ["@FLAG"]'},
    "computed": {"a.py": 'import os\nos.environ["@FLAG"] = choice\n' + OLD_ENGINE},
    "in a branch": {"a.py": 'import os\nif old:\n    os.environ["@FLAG"] = "False"\n' + OLD_ENGINE},
    "after the engine": {"a.py": OLD_ENGINE + SETTING},
    "read in the file": {"a.py": SETTING + OLD_ENGINE + 'print(os.getenv("@FLAG"))'},
    "an imported engine": {"a.py": SETTING + "import b\n" + OLD_ENGINE, "b.py": OLD_ENGINE},
    "imported by another": {"a.py": SETTING + OLD_ENGINE, "b.py": "import a\n" + OLD_ENGINE},
    "a library's engine": {"a.py": SETTING + "import ppfleetx\n" + OLD_ENGINE},
    "a child process": {"a.py": SETTING + OLD_ENGINE + 'os.system("python b.py")'},
    "a helper's child process": {"a.py": SETTING + "import b\n" + OLD_ENGINE, "b.py": "import subprocess"},
    "a helper's library": {
        "a.py": SETTING + "from lib import b\n" + OLD_ENGINE,
        "lib/deep/b.py": "from . import c",
        "lib/deep/c.py": "import ppfleetx",
    },
    "a helper asks Paddle": {
        "a.py": SETTING + "import b\n" + OLD_ENGINE,
        "b.py": ASKING + "use_new_executor()",
    },
    "True overrides a Makefile": {"a.sh": "export @FLAG=True\npython b.py", "Makefile": "export @FLAG=False"},
    "True overrides what git ignores": {
        "a.sh": ". .env\nexport @FLAG=True\npython b.py",
        ".env": "@FLAG=False",
        ".gitignore": ".env",
    },
    "imported within a line": {"a.py": SETTING + OLD_ENGINE, "b.py": "if old: import a\n" + OLD_ENGINE},
    "imported in a list": {"j/a.py": SETTING + OLD_ENGINE, "b.py": "from j import (  # (all)\n a,\n)"},
    "run by its path": {"j/a.py": SETTING + OLD_ENGINE, "t/b.py": OLD_ENGINE + "runpy.run_path(sys.argv[1])"},
    "loaded from above": {"j/a.py": SETTING + OLD_ENGINE, "b.py": OLD_ENGINE + "import_module(name)"},
    "loaded from its package": {
        "j/a.py": SETTING + OLD_ENGINE,
        "t/b.py": OLD_ENGINE + 'import_module(f"j.{n}")',
    },
    "named by a config": {
        "j/a.py": SETTING + OLD_ENGINE,
        "t/b.py": OLD_ENGINE + "import_module(config.job)",
        "c.yaml": "job: j.a",
    },
    "one of a runner's tests": {"test_a.py": SETTING + OLD_ENGINE, "test_b.py": OLD_ENGINE},
    "its package's engine": {"j/a.py": SETTING + OLD_ENGINE, "j/__init__.py": OLD_ENGINE},
    "an engine behind a package": {
        "a.py": SETTING + "import lib.data\n" + OLD_ENGINE,
        "lib/data.py": "",
        "lib/__init__.py": "from .core import *",
        "lib/core/__init__.py": "__all__ = ['run']",
        "lib/core/run.py": OLD_ENGINE,
    },
    "a namesake's engine": {
        "j/a.py": SETTING + "import b\n" + OLD_ENGINE,
        "j/b.py": "",
        "k/b.py": OLD_ENGINE,
    },
    "a helper reads it": {
        "a.py": SETTING + "import b\n" + OLD_ENGINE,
        "b.py": "import os\nos.getenv('@FLAG')",
    },
    "an engine by way of a helper's auto": {
        "a.py": SETTING + "import b\n" + OLD_ENGINE,
        "b.py": "from c import auto\nauto.Engine(m)",
        "c.py": "from paddle.distributed.fleet import auto",
    },
    "a broken helper": {"a.py": SETTING + "import b\n" + OLD_ENGINE, "b.py": "def f(:"},
    "a compiled helper": {
        "a.py": SETTING + "from j import b\n" + OLD_ENGINE,
        "j/__init__.py": "",
        "j/b.so": "",
    },
    "a folder with a library's name": {
        "a.py": SETTING + "from ppfleetx import run\n" + OLD_ENGINE,
        "ppfleetx/notes.py": "",
    },
    "unknown arguments": {"a.py": SETTING + MOVED + "Engine(model, **options)"},
    "a factory": {"a.py": SETTING + MOVED + "Engine(model), build(Engine)"},
}


@pytest.mark.parametrize("case", KEPT)
def test_the_flag_stays_while_its_meaning_cannot_be_carried_over(repo, case):
    name = next(iter(KEPT[case]))
    repo.write(KEPT[case])
    assert repo.fix().status == 1
    assert repo.read(name).count(FLAG) == tidy(KEPT[case][name]).count(FLAG)
    assert "new_executor=" not in repo.read(name)


def test_the_flag_is_carried_past_helpers_that_cannot_read_it(repo):
    repo.write({"src/a.py": SETTING + "from src import b\n" + OLD_ENGINE, "src/b.py": "import numpy"})
    assert repo.fix().status == 0
    assert "optimizer, new_executor=False)" in repo.read("src/a.py")


def test_the_flag_is_carried_whatever_other_jobs_import(repo):
    files = {
        "jobs/a.py": SETTING + "from lib.data import load\n" + OLD_ENGINE,
        "lib/data.py": "from . import words",
        "lib/words.py": "from .data import load",
        "lib/run.py": "import subprocess\n" + OLD_ENGINE,
        "other/b.py": "import lib.run\nimport_module(f'plugins.{name}')",
        "run.sh": "python jobs/a.py",
    }
    assert repo.write(files).fix().status == 0
    assert "optimizer, new_executor=False)" in repo.read("jobs/a.py")
    assert "new_executor" not in repo.read("lib/run.py")


def test_an_import_that_another_file_takes_is_not_unused(repo):
    fluid = "import paddle.fluid as fluid\n"
    repo.write({"compat.py": ASKING + fluid, "a.py": "from compat import fluid, use_new_executor"}).fix()
    assert repo.read("compat.py") == "from legacy_migration.runtime import use_new_executor\n" + fluid


def test_annotations_stay_where_to_static_may_run_them(repo):
    marked = "from paddle.distributed.fleet import auto\nauto.shard_tensor(x, mesh, ['x'])\n"
    repo.write({"model.py": marked, "old.py": OLD_ENGINE + marked})
    repo.write({"new.py": "import paddle.distributed as dist\ndist.to_static(model)"}).fix()
    assert repo.locations() == ["model.py:2 auto-annotation"]
    os.remove("new.py")
    assert repo.fix().status == 0


def test_cmake_keeps_an_argument_that_is_no_tests_environment(repo):
    before = repo.write({"a.cmake": 'add_test(NAME a COMMAND cmake -E env "@INERT=1" python)\n'}).contents()
    assert (repo.fix().status, repo.contents()) == (1, before)


def test_a_file_that_is_named_answers_to_its_whole_repository(repo):
    repo.write({"scripts/a.sh": "export @FLAG=True\npython b.py\n", "docker/Dockerfile": "ENV @FLAG=0\n"})
    repo.git("init")
    os.chdir("scripts")
    assert repo.run("fix", "a.sh").status == 1
    assert FLAG in repo.read("scripts/a.sh")


@pytest.mark.parametrize(
    "text",
    [
        "from paddle.distributed.fleet import auto\nclass Mine(auto.Engine): pass\n",
        "from paddle.distributed.fleet import auto\nauto.Engine().prepare(main_program=program)\n",
        "from paddle.distributed.fleet import auto\nauto.shard_tensor(x, mesh, ['x'])\n",
        "from paddle.distributed.fleet.fleet_executor_utils import TaskNode\n__all__ = ['TaskNode']\n",
        "import paddle.fluid as fluid\nfluid.layers.fc(x)\n",
        "mesh.get_dim_size(dim_name='x')\n",
        f"import paddle\ntry:\n    paddle.set_flags({{'{INERT}': 1}})\nexcept ValueError:\n    other()\n",
        "import paddle\npaddle.set_flags({'FLAGS_cpu_deterministic': 1})\n",
        "import paddle\npaddle.enable_static()\n" + MOVED + "Engine(m), paddle.static.data('x', [1])\n",
    ],
)
def test_what_needs_a_person_stays_a_finding(repo, text):
    assert repo.write({"a.py": text}).fix().status == 1
    assert repo.read("a.py") == text


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16", "utf-32", "latin-1"])
def test_encoding_line_ends_and_mode_stay(repo, encoding, newline):
    def saved(text):
        comment = "# café\n" if encoding == "latin-1" else "# 训练脚本\n"
        return (comment + text).replace("\n", newline).encode(encoding)

    texts = {name: list(sides(change)) for name, change in CHANGES.items() if name != "carried.py"}
    del texts["launch.json"]  # it takes no such comment
    clean = repo.write({name: "#\n" + before for name, (before, _) in texts.items()}).findings()
    repo.write({name: saved(before) for name, (before, _) in texts.items()})
    os.chmod("run.sh", 0o751)
    assert repo.findings() == clean
    repo.fix()
    assert repo.contents() == {repo.folder / name: saved(after) for name, (_, after) in texts.items()}
    assert os.stat("run.sh").st_mode & 0o777 == 0o751


def test_the_diff_writes_nothing_and_is_what_fix_does(repo):
    texts = {f"a b/{name}": list(sides(CHANGES[name])) for name in ("carried.py", "run.sh")}
    texts["a.env"] = ["@INERT=1\r\nA=1".replace("@INERT", INERT), "A=1"]
    before = repo.write({name: pair[0].encode() for name, pair in texts.items()}).contents()
    done = repo.run("fix", "--diff")
    assert (done.status, repo.contents()) == (1, before)
    subprocess.run(["git", "apply", "-p0"], input=done.out.encode(), check=True, timeout=60)
    assert [repo.read(name) for name in texts] == [after for _, after in texts.values()]
    assert repo.run("fix", "--diff")[:2] == (0, "")


def test_a_link_stays_one_and_leads_to_no_file_outside(repo):
    repo.write({"job/real.py": OLD_ENGINE, "outside.py": OLD_ENGINE})
    os.symlink("real.py", "job/inner.py")
    os.symlink("../outside.py", "job/outer.py")
    done = repo.run("fix", "job")
    assert done.status == 2
    assert "job/outer.py was left as it is" in done.err
    assert os.path.islink("job/inner.py")
    assert "legacy_migration" in repo.read("job/real.py")
    assert repo.read("outside.py") == OLD_ENGINE


def test_a_failed_write_leaves_the_old_content(repo):
    before = repo.write({"a.py": OLD_ENGINE + "#" * 5000}).contents()
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    done = python("-Bc", f"{limit}; from legacy_migration.cli import main; exit(main(['fix']))", status=2)
    assert "a.py was left as it is: File too large" in done.stderr
    assert repo.contents() == before


NAMES = st.lists(st.sampled_from([INERT, "FLAGS_use_new_executor", "A", "B", "C"]), min_size=1, unique=True)


def fixed(tmp_path_factory, name, text):
    repo = Repo(tmp_path_factory.mktemp("fixed")).write({name: text.encode()})
    assert repo.fix(str(repo.folder)).status == 0, text
    return repo.read(name)


def kept(names):
    return {name: "1" for name in names if not name.startswith("FLAGS_")}


@for_examples(
    60,
    NAMES,
    st.sampled_from([", ", ",", ",\n  ", " ,  # why\n  ", "\n  , "]),
    st.sampled_from(["", ",", "\n "]),
)
def test_the_other_items_of_a_mapping_stay(tmp_path_factory, names, comma, end):
    mapping = "{" + comma.join(f'"{name}": "1"' for name in names) + end + "}"
    code = fixed(tmp_path_factory, "a.py", f"import paddle\npaddle.set_flags({mapping})")
    assert ast.literal_eval(code.partition("set_flags")[2]) == kept(names)
    assert code.count("# why") == mapping.count("# why")
    assert YAML().load(fixed(tmp_path_factory, "a.yaml", f"env: {mapping}")) == {"env": kept(names)}
    if "#" not in comma and end != ",":
        assert json.loads(fixed(tmp_path_factory, "a.json", f'{{"env": {mapping}}}')) == {"env": kept(names)}


@for_examples(
    60,
    NAMES,
    st.sampled_from([" ", " \\\n  ", "\nexport ", "; export ", " && export ", "  # why\nexport "]),
    st.sampled_from(["{}", "if true; then\n{}\nfi", "f() {{ {}; }}\nf", "true && {}", "false || {{\n{}\n}}"]),
)
def test_a_shell_gives_the_same_other_variables(tmp_path_factory, names, joint, frame):
    script = "set -e\n" + frame.format("export " + joint.join(f"{name}=1" for name in names)) + "\nenv\n"
    script = fixed(tmp_path_factory, "a.sh", script)
    seen = subprocess.run(
        ["bash", "-c", script], env={}, capture_output=True, text=True, check=True, timeout=60
    )
    assert {line for line in seen.stdout.split() if line[0] in "ABCF"} == {
        f"{name}=1" for name in kept(names)
    }
