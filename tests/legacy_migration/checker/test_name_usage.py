"""Imports that only seem unused, and the names that `fix` adds."""

import os

import pytest

from legacy_migration.checker.analysis import index
from tests.legacy_migration.checker.marks import OLD_ENGINE

DECAY = "from paddle.fluid.regularizer import L2Decay\n"

LOOKUPS = [
    "eval(name)",
    "def f(): exec(text)",
    "run = eval",
    "import builtins\nbuiltins.eval(name)",
    "from builtins import eval as run\nrun(name)",
    "def f(): return globals()[name]",
    "locals()[name]",
    "vars().get(name)",
    "table = {name: value for name, value in locals().items()}",
    "import sys\ngetattr(sys.modules[__name__], name)",
    "from sys import modules as m\nm[__name__].__dict__[name]",
    "import importlib\nmod = importlib.import_module(__name__)",
    "getattr(__import__(__name__), name)",
    "import __main__ as me\ngetattr(me, name)",
    "import compat\ngetattr(compat, name)",
    "f.__globals__[name]",
    "__all__ = [kind + 'Decay' for kind in kinds]",
    "def f(decay: 'L2Decay'): pass",
    "'>>> L2Decay(1)'",
]
USERS = {
    "an attribute": {"a.py": "import compat as c\nc.L2Decay"},
    "getattr": {"a.py": "import compat\ngetattr(compat, name)"},
    "passed on": {"a.py": "import compat as c\nbuild(c, config)"},
    "its dict": {"a.py": "import compat\ncompat.__dict__[name]"},
    "eval on it": {"a.py": "import compat\neval('compat.' + name)"},
    "a star and eval": {"a.py": "from compat import *\neval(name)"},
    "a chain of stars": {"a.py": "from compat import *", "b.py": "from a import *\nL2Decay()"},
    "a star and getattr": {"a.py": "from compat import *", "b.py": "import a\ngetattr(a, name)"},
    "a star and an import": {"a.py": "from compat import *", "b.py": "from a import L2Decay"},
    "a package's star": {"p/__init__.py": "from compat import *", "p/a.py": "from . import L2Decay"},
    "the module passed on": {"a.py": "import compat as c", "b.py": "from a import c\ngetattr(c, name)"},
    "loaded by its name": {"t/a.py": "from compat import x\ngetattr(import_module('compat'), name)"},
    "loaded by any name": {"a.py": "getattr(importlib.import_module(module), name)"},
    "loaded from a list": {"a.py": "__import__('lib', fromlist=[module])"},
    "run by its path": {"t/a.py": "runpy.run_path(path)[name]"},
    "a dotted string": {"a.py": "build('compat.L2Decay')"},
    "a config": {"a.yaml": "_target_: compat.L2Decay"},
    "a config in two parts": {"a.json": '{"module": "compat", "class": "L2Decay"}'},
    "an entry point": {"setup.cfg": "decay = compat:L2Decay"},
    "a notebook": {"a.ipynb": '{"cells": [{"source": ["from compat import *\\n"]}]}'},
    "a caller's globals": {"a.py": "import b, compat", "b.py": "sys._getframe(1).f_globals[name]"},
    "blanks in its name": {"a.py": "from . compat import L2Decay"},
    "a continued import": {"a.py": "from \\\n compat \\\n import x, \\\n L2Decay"},
    "after a comment's backslash": {"a.py": "x = 1  # C:\\\nfrom compat import L2Decay"},
    "a command in a string": {"a.py": "run(['python', '-c', 'from compat import L2Decay'])"},
    "a doctest": {"a.py": "'>>> from compat import L2Decay'"},
    "a config in Python": {"a.py": "build({'module': 'compat', 'class': 'L2Decay'})"},
    "a command's list of imports": {"a.sh": "python -c 'import os as o, compat; f(compat)'"},
    "a notebook runs it": {"a.ipynb": '{"cells": [{"source": ["%run ./compat.py\\n"]}]}'},
    "run by a folder of any name": {"legacy_migration/a.py": "runpy.run_path(path)[name]"},
    "located": {"a.py": "pydoc.locate(name)"},
    "loaded by Paddle": {"t/a.py": "getattr(try_import('compat'), name)"},
    "loaded from a spec": {"a.py": "module_from_spec(find_spec(name))"},
    "its dict imported": {"a.py": "from compat import __dict__"},
    "the main module": {"a.py": "import os, __main__, compat"},
    "the table of modules": {"a.py": "import compat\nfrom sys import modules\nmodules[f.__module__]"},
    "a build script names it": {"setup.py": "import setuptools\nexec(open('compat.py').read())"},
    "too large to read": {"t/a.py": b" " * 5_000_001},
}


def assert_stays(repo, files, name="compat.py"):
    before = repo.write(files).contents()
    assert (repo.fix(name).status, repo.contents()) == (1, before)


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_an_import_stays_where_its_file_may_look_it_up(repo, lookup):
    assert_stays(repo, {"compat.py": DECAY + lookup})


@pytest.mark.parametrize("case", USERS)
def test_an_import_stays_where_another_file_may_use_it(repo, case):
    assert_stays(repo, {"compat.py": DECAY} | USERS[case])
    assert "`fix` leaves it to you, because" in repo.findings("compat.py")[0]["message"]


@pytest.mark.parametrize(
    "user",
    ["import lib\ngetattr(lib.compat, name)", "from lib import *\nbuild(compat)", "import lib\nbuild(lib)"],
)
def test_an_import_stays_where_its_package_leads_to_it(repo, user):
    files = {"lib/compat.py": DECAY, "lib/__init__.py": "from .compat import x", "a.py": user}
    assert_stays(repo, files, "lib/compat.py")


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_import_stays_that_is_used_through_a_link(repo, link):
    repo.write({"compat.py": DECAY, "a.py": "from twin import L2Decay"})
    link("compat.py", "twin.py")
    assert_stays(repo, {})


@pytest.mark.parametrize(
    "text",
    [
        "from paddle.fluid.regularizer import L2Decay as L2Decay\n",
        f"with suppress(ImportError):\n    {DECAY}    is_old = True\n",
        f"with pytest.raises(ModuleNotFoundError):\n    {DECAY}",
    ],
)
def test_an_import_stays_that_is_exported_or_probes_paddle(repo, text):
    assert_stays(repo, {"compat.py": text})


def test_a_long_chain_of_stars_is_fixed_in_one_run(repo):
    chain = {f"m{number}.py": f"{DECAY}from m{number + 1} import *\n" for number in range(40)}
    assert repo.write(chain).fix().status == 0


def test_a_function_and_a_class_answer_for_their_own_imports(repo):
    assert_stays(repo, {"compat.py": f"def f():\n    {DECAY}    return locals()\nclass A:\n    {DECAY}"})
    assert (
        repo.write({"compat.py": f"def f():\n    {DECAY}", "a.py": "import compat\nbuild(compat)"})
        .fix()
        .status
        == 0
    )


def test_an_import_goes_beside_what_only_resembles_a_use(repo):
    rest = "model.eval()\nvars(args)\ndef f(): return locals()\n'a' in sys.modules\n__all__ = ['f']\n"
    others = {
        "a.py": "import compat\ncompat.f()\nimport_module('json')",
        "b.py": "from compat import *\nf()",
        "c.py": "from compat import f\nfrom paddle.regularizer import L2Decay\neval(name)",
        "e.py": "print('import compat failed', L2Decay)",
        "f.py": "detector.locate(face)",
        "setup.py": "import setuptools\nexec(open('version.py').read())",
        "d.yaml": "regularizer: L2Decay",
        "run.sh": "python compat.py --decay L2Decay",
    }
    assert repo.write({"compat.py": DECAY + rest} | others).fix().status == 0
    assert repo.read("compat.py") == rest


STARS = {
    "after": ({"job.py": "from serving import Engine\nfrom tools import *"}, "_LegacyEngine"),
    "before": ({"job.py": "from tools import *\nfrom serving import *"}, "_LegacyEngine"),
    "a chain": (
        {"a.py": "from tools import *", "job.py": "class Engine: pass\nfrom a import *"},
        "_LegacyEngine",
    ),
    "a namesake": ({"job.py": "from tools import *\n_LegacyEngine = 1"}, "_LegacyEngine2"),
    "patched": ({"job.py": "import tools\ntools.Engine = None"}, "_LegacyEngine"),
    "executed": ({"job.py": "exec(open('tools.py').read())"}, "_LegacyEngine"),
    "copied": ({"job.py": "globals().update(vars(import_module(name)))"}, "_LegacyEngine"),
    "only a function is taken": ({"job.py": "from tools import build\nEngine = 1"}, "Engine"),
}


@pytest.mark.parametrize("case", STARS)
def test_an_added_name_shadows_no_other(repo, case):
    others, name = STARS[case]
    assert repo.write({"tools.py": OLD_ENGINE} | others).fix().status == 0
    assert f"engine = {name}(" in repo.read("tools.py")


def test_a_star_does_not_shadow_an_added_name(repo):
    files = {"a.py": "from b import *", "b.py": "Engine = LegacyEngine = None"}
    repo.write(files | {"job.py": OLD_ENGINE.replace("\n", "\nfrom a import *\n", 1)}).fix()
    assert "engine = LegacyEngine2(" in repo.read("job.py")


def test_a_project_past_the_limit_is_not_called_clean(repo, monkeypatch):
    monkeypatch.setattr(index, "MAX_FILES", 1)
    repo.write({"a.py": "import paddle\npaddle.enable_static()", "compat.py": DECAY}).fix()
    assert repo.locations() == ["a.py:2 static-mode", "compat.py:1 fluid"]
