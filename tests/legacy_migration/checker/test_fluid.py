import pytest

from tests.legacy_migration.checker.marks import sides
from tests.processes import python

MOVED = """
     import paddle
    -import paddle.fluid.unique_name
    +import paddle.base.unique_name
    -import paddle.fluid.core as kernel
    +import paddle.base.core as kernel
    -from paddle.fluid import framework, core as c
    +from paddle.base import framework, core as c
    -from paddle.fluid.data_feeder import convert_dtype
    +from paddle.base.data_feeder import convert_dtype
    -from paddle.fluid.dygraph import base as imperative
    +from paddle.base.dygraph import base as imperative
    -from paddle import fluid, nn
    +from paddle import base as fluid, nn
    -from paddle import fluid as old
    +from paddle import base as old
     short = fluid.dygraph
     print(framework.in_dygraph_mode(), c, convert_dtype("float32"), imperative.no_grad, short.guard, nn)
    -print(paddle.fluid.unique_name.generate("a"), old.CPUPlace(), hasattr(kernel, "Scope"))
    +print(paddle.base.unique_name.generate("a"), old.CPUPlace(), hasattr(kernel, "Scope"))
"""

# Each with what the finding says about it.
KEPT = {
    "from paddle.fluid.core import Scope, GraphPyClient\nScope, GraphPyClient": "core.GraphPyClient either",
    "from paddle.fluid import core\ncore.Scope, core.GraphPyClient": "core.GraphPyClient either",
    "import paddle.fluid as fluid\nfluid.CPUPlace(), fluid.layers.fc(x)": "layers.fc either",
    "from paddle import fluid\nshort = fluid.dygraph\nshort.Linear(1, 1)": "dygraph.Linear either",
    "import paddle\npaddle.fluid.core.CPUPlace().no_such_method()": "no_such_method either",
    "from paddle.fluid.dygraph.nn import Linear\nLinear": "dygraph.nn either",
    "from paddle.fluid.Executor import run\nrun": "base.Executor either",
    "from paddle.fluid import layers\nbuild(layers)": "is passed on",
    "from paddle.fluid import layers\ngetattr(layers, name)": "is passed on",
    "from paddle.fluid.layers import *\nfc(x)": "star import",
}


def test_what_paddle_base_has_is_moved_and_runs(repo):
    before, after = sides(MOVED)
    assert repo.write({"job.py": before}).fix().status == 0
    assert repo.read("job.py") == after
    assert "Place(cpu) True" in python("job.py").stdout


@pytest.mark.parametrize("job", KEPT)
def test_a_move_that_could_hide_an_error_is_not_made(repo, job):
    assert repo.write({"job.py": job}).fix().status == 1
    assert repo.read("job.py") == job
    assert KEPT[job] in repo.findings("--select", "fluid")[0]["message"]


@pytest.mark.parametrize(
    "user",
    [
        "from compat import layers\nlayers.fc",
        "from compat import *\nlayers.fc",
        "import compat\ncompat.layers.fc",
    ],
)
def test_a_module_that_another_file_takes_is_not_moved(repo, user):
    compat = "from paddle.fluid import layers\nfrom paddle.{}.core import Scope\nlayers.io, Scope\n"
    repo.write({"compat.py": compat.format("fluid"), "user.py": user}).fix()
    assert repo.read("compat.py") == compat.format("base")


def test_a_moved_call_that_fails_in_pir_mode_stays_an_error(repo):
    repo.write({"job.py": "import paddle.fluid as fluid\nfluid.CompiledProgram(program)\n"}).run("fix")
    assert repo.locations() == ["job.py:2 static-program"]
