"""`legacy-migration run` and `install`."""

import re

from tests.processes import python

JOB = """\
import os, sys
os.environ["FLAGS_check_nan_inf_level"] = "2"
import paddle, pytest, beside
from paddle.distributed.auto_parallel.static.engine import Engine
from paddle.distributed.auto_parallel.static.utils import use_new_executor
from paddle.distributed.fleet.fleet_executor_utils import TaskNode
from legacy_migration import MigrationError, runtime

assert (__name__, sys.argv[1:]) == ("__main__", ["-h", "--", "a b", "$HOME"])
assert paddle.get_flags("FLAGS_check_nan_inf_level") == {"FLAGS_check_nan_inf_level": 2}
assert issubclass(Engine, runtime.Engine) and Engine is paddle.distributed.fleet.auto.Engine
for _ in range(3):
    assert use_new_executor()
    paddle.set_flags({"FLAGS_cpu_deterministic": True})
paddle.set_flags({"FLAGS_new_executor_micro_batching": False})
assert not use_new_executor()
with pytest.raises(ValueError):
    paddle.set_flags({"FLAGS_that_never_existed": True})
for use in lambda: TaskNode(rank=0), lambda: paddle.base.core.DependType.NORMAL:
    with pytest.raises(MigrationError, match="belonged to the fleet executor"):
        use()
paddle.set_flags({"FLAGS_tracer_mkldnn_ops_off": "relu"})
assert paddle.get_flags("FLAGS_tracer_onednn_ops_off") == {"FLAGS_tracer_onednn_ops_off": "relu"}
sys.exit(7)
"""


def test_the_script_gets_its_arguments_its_flags_and_the_old_names(tmp_path):
    (tmp_path / "old job.py").write_text(JOB)
    (tmp_path / "beside.py").touch()
    done = python(
        "-m", "legacy_migration", "run", tmp_path / "old job.py", "-h", "--", "a b", "$HOME", status=7
    )
    assert re.findall(r"old job.py:(\d+): LegacyWarning: Paddle 3 has no (\w+)", done.stderr) == [
        ("13", "use_new_executor"),
        ("14", "FLAGS_cpu_deterministic"),
        ("15", "FLAGS_new_executor_micro_batching"),
        ("16", "use_new_executor"),
        ("22", "FLAGS_tracer_mkldnn_ops_off"),
    ]


def test_install_does_the_same_from_code_and_importing_does_nothing():
    script = """
import sys, legacy_migration
assert "paddle" not in sys.modules
legacy_migration.install()
from paddle.distributed.fleet import auto
first = auto.shard_tensor
legacy_migration.install()
assert hasattr(auto.Engine, "dataloader_from_generator") and auto.shard_tensor is first
"""
    python("-c", script)


def test_a_missing_script_is_explained():
    assert (
        "'absent.py' is not a file" in python("-m", "legacy_migration", "run", "absent.py", status=2).stderr
    )


def test_a_warning_from_a_traced_model_names_its_line_once(tmp_path):
    (tmp_path / "job.py").write_text("""\
import paddle
from paddle.distributed.fleet import auto
class Block(paddle.nn.Linear):
    def forward(self, x):
        if x.shape[0] > 1:
            auto.shard_tensor(self.weight, auto.ProcessMesh([0]), [None, None])
        return paddle.matmul(x, self.weight)
engine = auto.Engine(paddle.nn.Sequential(Block(2, 2), Block(2, 2)), paddle.mean)
for mode in "predict", "eval":
    engine.prepare([paddle.static.InputSpec([4, 2], "float32", "x")], mode=mode)
""")
    warned = python("-m", "legacy_migration", "run", tmp_path / "job.py").stderr
    assert re.findall(r"(\w+\.py):(\d+): LegacyWarning: auto\.(\w+)", warned) == [
        ("job.py", "8", "Engine"),
        ("job.py", "6", "shard_tensor"),
    ]
