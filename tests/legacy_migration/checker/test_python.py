import pytest

from tests.legacy_migration.checker.marks import assert_marks

SAMPLES = {
    "aliases": """
        import paddle as pd
        import paddle.distributed.fleet.auto as a
        import paddle.distributed as dist
        from paddle.distributed.auto_parallel.static.engine import Engine as E  <- auto-engine
        from paddle.distributed import fleet
        import importlib
        pd.distributed.fleet.auto.Engine(m)  <- auto-engine
        a.Engine(m)  <- auto-engine
        dist.auto_parallel.Engine(m)  <- auto-engine
        short = fleet.auto
        short.shard_tensor(x, mesh, [None])  <- auto-annotation
        getattr(short, "shard_op")(f)  <- auto-annotation
        importlib.import_module("paddle.fluid")  <- fluid
        dist.shard_tensor(x, mesh, [dist.Replicate()])
    """,
    "star import": """
        from paddle.distributed.auto_parallel import *
        Engine(m)  <- auto-engine
    """,
    "shadowing": """
        from paddle.distributed.fleet import auto
        def f(auto):
            return auto.Engine()
        def g():
            from enum import auto
            return auto.Engine
        def h():
            return auto.Engine(m)  <- auto-engine
    """,
    "generator": """
        from paddle.distributed.fleet import auto
        class Runner:
            def __init__(self):
                self.engine = auto.Engine(m)  <- auto-engine
            def fit(self):
                loader = self.engine._prepare_dataloader_from_generator(data)  <- generator-dataloader
                loader._inner_dataloader.reset()  <- generator-dataloader
                return loader._steps, self._steps  <- generator-dataloader
    """,
    "an engine from elsewhere": """
        def fit(engine, schedule):
            loader = engine.dataloader_from_generator(data)  <- generator-dataloader
            return loader._steps + schedule._steps  <- generator-dataloader
    """,
    "other generators": """
        import paddle
        from paddle.distributed.auto_parallel.static.dist_loader import (
            DistributedDataLoaderFromGenerator,  <- generator-dataloader
        )
        paddle.io.DataLoader.from_generator(capacity=4)  <- generator-dataloader
        paddle.base.io.DataLoader.from_generator(iterable=False)  <- generator-dataloader
        paddle.base.io.DataLoader.from_generator(iterable=True)
    """,
    "internals": """
        from legacy_migration.runtime import Engine
        engine = Engine(m)
        engine.note = 1
        engine.fit(data), engine.note, engine.main_program, engine.dataloader_from_generator(data)._steps
        engine.concrete_program  <- engine-internals
        engine.save("path", training=False)  <- engine-internals
        engine.save("path", training=training)  <- engine-internals?
        engine.save("path", True)
        engine.program_helper = engine._skip_build = True  <- engine-internals engine-internals
        def given(other: Engine):
            return other.dist_context  <- engine-internals
    """,
    "around the engine": """
        import paddle
        from legacy_migration.runtime import Engine
        engine = Engine(m)
        paddle.static.global_scope().find_var(name), engine.main_program.set_state_dict(weights)
        engine.prepare(specs, None, None, mode="train"), engine.serial_main_program, engine._dp_world_sizes
        engine.prepare(main_program=program)  <- engine-internals
        paddle.static.Executor().run(engine.main_program)  <- engine-internals
        engine.prepare(None, None, feeds)  <- engine-internals
    """,
    "static mode": """
        import paddle
        from legacy_migration.runtime import Engine
        paddle.enable_static()  <- static-mode
        Engine(m)
    """,
    "flags": """
        import os, paddle
        from os import environ as env
        os.environ["@FLAG"] = "False"  <- executor-flag
        env["@FLAG"] = "TRUE"  <- executor-flag
        env["@FLAG"] = "true"  <- executor-flag?
        os.environ.setdefault("@FLAG", choice)  <- executor-flag
        os.getenv("@FLAG")  <- executor-flag?
        os.environ.pop("@FLAG", None)
        paddle.set_flags({"@FLAG": True})  <- executor-flag
        paddle.get_flags(["FLAGS_prim_enabled"])  <- removed-flag
        flags = {"@INERT": False}  <- removed-flag
        paddle.base.framework.set_flags(flags)
        os.environ.update(FLAGS_cpu_deterministic="1")  <- removed-flag?
        os.environ["FLAGS_enable_pir_api"] = "0"  <- pir-disabled?
        os.environ["FLAGS_enable_pir_api"] = "1"
        flags["FLAGS_prim_enabled"] = True  <- removed-flag
        flags.update({"FLAGS_prim_enabled": True})  <- removed-flag
        flags.update(FLAGS_prim_enabled=True)  <- removed-flag
        paddle.base.core.globals()["FLAGS_prim_enabled"] = True  <- removed-flag
        try:
            paddle.set_flags({"@INERT": True})  <- removed-flag?
        except ValueError:
            pass
    """,
    "commands": """
        import os, subprocess
        os.system("@FLAG=False python train.py")  <- executor-flag
        subprocess.run(["env", "@FLAG=0", "python", "-u", "train.py"])  <- executor-flag
        subprocess.run(["python", "train.py", "--pipeline_schedule_mode", "stream"])  <- stream-schedule
        print("@FLAG=False is gone")
        script.write("#!/bin/bash\\nexport @FLAG=False\\n")  <- executor-flag
    """,
    "use_new_executor": """
        from paddle.distributed.auto_parallel.static import utils
        utils.use_new_executor()  <- use-new-executor
    """,
    "fleet executor": """
        import paddle
        from paddle.base import core
        from paddle.distributed.fleet.fleet_executor_utils import TaskNode  <- fleet-executor
        from paddle.distributed.passes import new_pass
        core.DependType.NORMAL  <- fleet-executor
        core.DistModelConfig()  <- fleet-executor
        program._pipeline_opt = {"fleet_opt": {"tasks": [TaskNode(0)]}}  <- fleet-executor
        program._pipeline_opt["fleet_opt"] = options  <- fleet-executor
        program._pipeline_opt = dict(fleet_opt=options)  <- fleet-executor
        program._pipeline_opt = {"standalone_opt": {}}
        new_pass("auto_parallel_pipeline", {})  <- fleet-executor
        exe = paddle.static.Executor()
        exe._fleet_executor  <- fleet-executor
    """,
    "stream": """
        from paddle.distributed.fleet import auto
        strategy = auto.Strategy()
        strategy.pipeline.schedule_mode = "stream"  <- stream-schedule
        auto.Strategy({"pipeline": {"schedule_mode": "stream"}})  <- stream-schedule
        parser.add_argument("--schedule_mode", default="stream")  <- stream-schedule
        assert strategy.pipeline.schedule_mode != "stream"
    """,
    "execution strategy": """
        import paddle
        from paddle.distributed import fleet
        paddle.static.ExecutionStrategy()  <- execution-strategy
        strategy = fleet.DistributedStrategy()
        strategy.execution_strategy = chosen  <- execution-strategy
        strategy.build_strategy.fix_op_run_order = True  <- execution-strategy
        build = paddle.static.BuildStrategy()
        build.enable_sequential_execution = True  <- execution-strategy
        paddle.base.BuildStrategy().remove_unnecessary_lock = True  <- execution-strategy
    """,
    "fluid": """
        import paddle
        import paddle.fluid as fluid  <- fluid
        from paddle import fluid as again  <- fluid
        from paddle.fluid.layers import fc  <- fluid
        paddle.fluid.layers.fc(x)  <- fluid
        fluid.layers.fc(x)
    """,
    "ready for both": """
        import paddle
        try:
            from paddle.fluid import core
        except ImportError:
            from paddle.base import core
        try:
            import paddle.fluid.layers as layers  <- fluid?
        except ImportError:
            layers = None
        if hasattr(paddle.static, "ExecutionStrategy"):
            paddle.static.ExecutionStrategy()  <- execution-strategy?
        try:
            paddle.fluid  <- fluid
        except KeyError:
            pass
        if hasattr(engine, "dataloader_from_generator"):
            engine.dataloader_from_generator(data)  <- generator-dataloader?
        try:
            engine.dataloader_from_generator(data)  <- generator-dataloader
        except Exception:
            log.exception("the job failed")
            raise
    """,
    "other names": """
        from paddle.base import core
        core.LoDTensorArray()  <- removed-name
        from paddle.base.dygraph import to_variable  <- removed-name
        try:
            from paddle.jit.api import set_dynamic_shape
        except ImportError:
            from paddle.jit.dy2static.utils_helper import set_dynamic_shape
    """,
    "names from the comparison": """
        import paddle
        from paddle.base import core
        from paddle.distributed.fleet.proto import index_dataset_pb2  <- removed-name
        from paddle.nn.initializer.Bilinear import Bilinear  <- removed-name
        from paddle.amp.auto_cast import amp_state
        paddle.nn.initializer.Bilinear(), paddle.amp.auto_cast()
        paddle.base.framework.Program.parse_from_string
        paddle.static.Program.parse_from_string  <- removed-name
        paddle._legacy_C_ops.c_broadcast  <- removed-name
        paddle.nn.functional.common.paddle.incubate.nn.FusedEcMoe.forward  <- removed-name
        core.GraphPyClient  <- removed-name
        core.rpc_start_worker  <- removed-name?
        core.CUDAPinnedPlace, core.only_in_a_gpu_build
        def annotated(x: paddle.tensor):
            x.templatedoc, x.math.templatedoc
    """,
    "names that the file supplies": """
        import paddle
        paddle.jit.api.not_to_static = wrap(paddle.jit.api.not_to_static)  <- removed-name removed-name?
        paddle.jit.api.not_to_static(f)
    """,
    "inherited members": """
        import paddle
        class Scaler(paddle.amp.GradScaler):
            def skipped(self):
                return self._cache_founf_inf  <- removed-name
        class Own(paddle.amp.GradScaler):
            def skipped(self):
                self._cache_founf_inf = False
                return self._cache_founf_inf
    """,
    "the checkpoint module": "from paddle.distributed.checkpoint.metadata import Metadata  <- removed-name",
    "the checkpoint module by name": "from paddle.distributed import fleet, checkpoint  <- removed-name",
    "that module as a member": "import paddle.distributed as d\nd.checkpoint.utils  <- removed-name",
    "a predictor on several ranks": """
        from paddle import inference
        config = inference.Config(model, weights)
        config.set_dist_config(config.dist_config())  <- fleet-executor fleet-executor
        other.dist_config()
    """,
    "keywords": """
        from paddle.distributed.fleet.meta_parallel import LayerDesc, SharedLayerDesc
        LayerDesc(layer_func=Block)  <- renamed-keyword
        SharedLayerDesc("embedding", layer_func=Embedding)
        other.LayerDesc(layer_func=Block)
        get_mesh().get_dim_size(dim_name="mp")  <- renamed-keyword
    """,
    "a mesh of its own": """
        class Mesh:
            def get_dim_size(self, dim_name): ...
        mesh.get_dim_size(dim_name="mp")
    """,
    "strategy": """
        from paddle.distributed.fleet import auto
        strategy = auto.Strategy()
        strategy.auto_mode = "semi"
        strategy.auto_mode = "full"  <- unsupported-option?
        qat = strategy.qat
        qat.enable = True  <- unsupported-option?
        strategy.tuning.enable = False
        strategy.seed = 1  <- changed-meaning?
        auto.Strategy({"seed": 1, "amp": {"enable": True}})  <- changed-meaning?
        config = {"tuning": {"enable": True}}  <- unsupported-option?
        auto.Strategy(config=config)
        auto.Engine(m, strategy=strategy)  <- auto-engine
    """,
    "a strategy for dist.to_static": """
        from paddle.distributed.fleet import auto
        strategy = auto.Strategy()
        strategy.sharding.enable_overlap = True
        strategy.qat.enable = True  <- unsupported-option?
    """,
    "installed": """
        import legacy_migration
        legacy_migration.install()
        import paddle
        from paddle.distributed.fleet import auto
        auto.Engine(m).dataloader_from_generator(data)
        paddle.fluid  <- fluid
    """,
    "prose": '''
        """Once: export @FLAG=False, and auto.Engine with paddle.fluid."""
        import paddle
        # os.environ["@FLAG"] = "False"
        def f():
            """engine.dataloader_from_generator(data)"""
            "@FLAG"
            raise ValueError("paddle.fluid is gone, and so is @FLAG=False")
    ''',
    "look-alikes": """
        import os, paddle
        import sqlalchemy
        from enum import auto
        from .paddle import fluid
        paddle.set_flags({"FLAGS_new_executor_serial_run": 1, "FLAGS_new_executor_sequential_run": 1})
        os.environ["FLAGS_new_executor_static_build"] = os.environ["@FLAG_size"] = "0"
        USE_NEW_EXECUTOR = use_new_executor = True
        options = {"fleet_opt": 1, "schedule_mode": "1F1B", "mode": "stream"}
        thing.make_dataloader_from_generator(), thing.dataloader_from_generator_v2()
        program._fleet_opt, paddle.distributed.DistModel, sqlalchemy.Engine, auto.Engine, fluid.layers
        class TaskNode(ExecutionStrategy):
            def dataloader_from_generator(self):
                return self.dataloader_from_generator, self._steps
    """,
}


@pytest.mark.parametrize("name", SAMPLES)
def test_findings(repo, name):
    assert_marks(repo, {"job.py": SAMPLES[name]})


def test_a_script_without_a_suffix_is_known_by_its_first_line(repo):
    assert_marks(
        repo, {"train": "#!/usr/bin/env python3\nimport paddle.fluid  <- fluid", "NOTES": "paddle.fluid"}
    )


def test_static_mode_is_found_in_the_script_that_imports_the_engines_maker(repo):
    script = 'import paddle\n{}\nif __name__ == "__main__":\n    paddle.enable_static(){}'
    files = {
        "lib/core/run.py": "from legacy_migration.runtime import Engine\ndef build(): Engine(m)",
        "a.py": script.format("from lib.core import build", "  <- static-mode"),
        "b.py": script.format("from lib.core import run; run.build()", "  <- static-mode"),
        "c.py": script.format("from lib.core.run import SIZE\nfrom other import build", ""),
    }
    assert_marks(repo, files)


def test_auto_is_followed_through_the_projects_modules(repo):
    files = {
        "lib/compat.py": "from paddle.distributed import fleet\nfrom paddle.distributed.fleet import auto",
        "lib/__init__.py": "from .compat import *",
        "lib/net.py": "from . import auto as ap\nap.shard_tensor(x, mesh, [None])  <- auto-annotation",
        "a.py": "from lib import auto\ne = auto.Engine(m)  <- auto-engine\ne.cost()  <- engine-internals",
        "b.py": "from lib import *\nfleet.auto.Engine(m)  <- auto-engine",
        "c.py": "from lib import compat\ncompat.auto.Engine(m)  <- auto-engine",
        "e.py": "import lib.compat\nshort = lib.compat.auto\nshort.Engine(m)  <- auto-engine",
        "cars/__init__.py": "from . import auto",
        "cars/auto.py": "class Engine: pass",
        "d.py": "from cars import auto\nauto.Engine()",
    }
    assert_marks(repo, files)
    repo.fix()
    assert repo.locations() == [
        "a.py:4 engine-internals",
        "b.py:2 auto-engine",
        "lib/net.py:2 auto-annotation",
    ]


def test_an_engine_from_another_file_is_known_by_its_name_and_its_members(repo):
    hooks = "def dump(engine, helper):\n    engine.program_helper{}\n    helper.dist_context, engine.cost"
    assert_marks(repo, {"hooks.py": hooks.format("")})
    job = "from legacy_migration.runtime import Engine\nEngine(m)"
    assert_marks(repo, {"hooks.py": hooks.format("  <- engine-internals?"), "job.py": job})


def test_columns_count_characters(repo):
    (finding,) = repo.write({"job.py": 'import paddle\n"模型"; paddle.fluid\n'}).findings()
    assert (finding["line"], finding["column"]) == (2, 7)


def test_nothing_is_run(repo):
    repo.write({"job.py": "import paddle.fluid\nopen('ran', 'w')\n", "a.sh": "@FLAG=$(touch ran) true"})
    repo.write({"a.yaml": "@FLAG: !!python/object/apply:os.mkdir [ran]"})
    assert len(repo.findings()) == 3
    repo.fix()
    assert not (repo.folder / "ran").exists()
