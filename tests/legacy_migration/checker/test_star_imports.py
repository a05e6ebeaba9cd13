"""Files that get the name `paddle` through a star import."""

import pytest

from tests.legacy_migration.checker.marks import OLD_ENGINE, assert_marks, sides

COMMON = {"common.py": "import paddle\n"}
IMPORT = "from legacy_migration.runtime import enable_static as legacy_enable_static"


def test_the_rules_take_it_for_paddle(repo):
    job = """
    from common import *
    paddle.enable_static()  <- static-mode
    paddle.distributed.fleet.auto.Engine(model)  <- auto-engine
    paddle.fluid.core  <- fluid
    paddle.jit.api.not_to_static  <- removed-name
    x.dtype == paddle.base.core.VarDesc.VarType.FP16  <- dtype-comparison?
    def own(paddle):
        paddle.fluid.core
    """
    assert_marks(repo, COMMON | {"job.py": job, "no_star.py": "paddle.fluid.core"})
    repo.fix()
    assert repo.locations() == ["job.py:7 removed-name"]


def test_a_module_of_the_job_is_fixed_with_it(repo):
    setup = "from common import *\ndef start():\n    paddle.enable_static()\n"
    repo.write(COMMON | {"mode.py": setup, "job.py": f"import mode\nmode.start()\n{OLD_ENGINE}"})
    assert "mode.py:3 static-mode" in repo.locations()
    assert repo.fix().status == 0
    assert "paddle.enable_static" not in repo.read("mode.py")


@pytest.mark.parametrize(
    "change",
    [
        # Not after the first, since Paddle would then start before its flags are set.
        f"""
         from flags import *
         from common import *
        +{IMPORT}
        -paddle.enable_static()
        +legacy_enable_static()
         from others import *
        """,
        f"""
         try:
             from common import *
        +    {IMPORT}
         except ImportError:
             from others import *
        +    {IMPORT}
        -paddle.enable_static()
        +legacy_enable_static()
        """,
    ],
)
def test_the_stand_in_is_imported_after_the_star_import(repo, change):
    before, after = sides(change)
    assert repo.write(COMMON | {"job.py": before + OLD_ENGINE}).fix().status == 0
    assert repo.read("job.py").startswith(after)
