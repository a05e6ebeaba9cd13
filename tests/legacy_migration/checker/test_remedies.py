"""Each replacement that a finding names, run on the installed Paddle."""

import pkgutil
import random

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import static

from legacy_migration.checker.rules.static_programs import REMEDIES
from legacy_migration.removed import SUCCESSORS
from tests.launching import Job, runs_on

ONES = np.ones([2, 2], "float32")


def successor(name):
    path, _, members = SUCCESSORS[name].partition("()")
    value = pkgutil.resolve_name(path)
    for member in members.split(".")[1:]:
        value = getattr(value(), member.removesuffix("()"))
    return value


def test_the_dense_tensors(tmp_path):
    tensor, loaded, from_memory = (successor("LoDTensor")() for _ in range(3))
    tensor.set(ONES, paddle.CPUPlace())
    successor("save_lod_tensor")(tensor, str(tmp_path / "tensor"))
    successor("load_lod_tensor")(loaded, str(tmp_path / "tensor"))
    successor("load_lod_tensor_from_memory")(from_memory, successor("save_lod_tensor_to_memory")(tensor))
    assert np.array(loaded).tolist() == np.array(from_memory).tolist() == ONES.tolist()
    (array := successor("LoDTensorArray")()).append(tensor)
    variable = paddle.base.core.Variable()
    queue = successor("init_lod_tensor_blocking_queue")(variable, 2, False)
    assert isinstance(queue, successor("LoDTensorBlockingQueue"))
    assert queue.push(array)
    assert queue.size() == 1


def test_tensors_and_dtypes():
    assert successor("to_variable")(ONES).tolist() == ONES.tolist()
    sizes = [
        paddle.ones([1]).astype(successor(name)).element_size() for name in ("FP16", "BF16", "FP32", "FP64")
    ]
    assert sizes == [2, 2, 4, 8]


def test_the_internals():
    with successor("_to_static_mode_guard_")(True):
        assert paddle.base.dygraph.base.in_to_static_mode()
    assert successor("utils_helper")(paddle.ones([2]), [-1]) is None
    assert hasattr(successor("get_spmd_rule")("matmul"), "infer_forward")
    assert pkgutil.resolve_name(f"{SUCCESSORS['checkpoint']}.metadata").Metadata().storage_metadata is None
    assert successor("pipeline_pass_base").PipelinePassBase._check_self(None)
    states = paddle.get_rng_state(), {}, np.random.get_state(), random.getstate()
    first = paddle.rand([1]).item()
    with successor("swith_rng_state_tracker")(*states):
        assert paddle.rand([1]).item() == first


@runs_on(Job(2, dist.init_parallel_env, name="pair"))
def test_the_collectives():
    mine, both = paddle.to_tensor([dist.get_rank() + 1.0]), []
    successor("c_allgather")(both, mine)
    successor("c_allreduce_sum_")(total := mine.clone())
    successor("c_allreduce_max_")(largest := mine.clone(), dist.ReduceOp.MAX)
    successor("c_broadcast")(mine, 0)
    assert [tensor.item() for tensor in (*both, total, largest, mine)] == [1, 2, 3, 2, 1]


def test_a_detached_tensor_is_sharded_without_its_gradient():
    hidden = paddle.create_parameter([2], "float32") * 2
    layout = dist.ProcessMesh([0], dim_names=["x"]), [dist.Replicate()]
    assert [dist.shard_tensor(data, *layout).stop_gradient for data in (hidden, hidden.detach())] == [
        False,
        True,
    ]


@pytest.fixture
def program():
    paddle.enable_static()
    with static.program_guard(static.Program(), static.Program()), static.scope_guard(static.Scope()):
        yield static.default_main_program()
    paddle.disable_static()


def fetched(program, value, **feed):
    (executor := static.Executor(paddle.CPUPlace())).run(static.default_startup_program())
    return executor.run(program, feed, [value])[0]


LAYERS = {
    **{name: ((2, 2, 1), [2, 2, 2, 2]) for name in ("conv2d", "conv2d_transpose")},
    **{name: ((2, 2, 1), [2, 2, 2, 2, 2]) for name in ("conv3d", "conv3d_transpose")},
    **{name: ((2,), [2, 2, 2, 2]) for name in ("batch_norm", "layer_norm", "instance_norm", "prelu")},
    "group_norm": ((1, 2), [2, 2, 2, 2]),
    "embedding": ((2, 2), [2]),
    "bilinear_tensor_product": ((2, 2, 2), [2, 2]),
}


@pytest.mark.parametrize("name", [name for name, remedy in REMEDIES.items() if "paddle.nn." in remedy])
def test_a_layer_runs_in_a_static_program(program, name):
    (arguments, shape), dtype = LAYERS[name], "int64" if name == "embedding" else "float32"
    layer = pkgutil.resolve_name(REMEDIES[name].removeprefix("Use "))(*arguments)
    inputs = [static.data("x", shape, dtype)] * (2 if "bilinear" in name else 1)
    assert np.isfinite(fetched(program, layer(*inputs), x=np.ones(shape, dtype))).all()


def test_a_program_is_read_run_and_saved(program, tmp_path):
    constant = paddle.nn.initializer.Constant(2.0)
    weight = static.create_parameter([2, 2], "float32", name="weight", default_initializer=constant)
    weight.stop_gradient = True
    product = paddle.matmul(static.data("x", [2, 2]), weight)
    assert isinstance(product, successor("OpResult"))
    assert fetched(program, product, x=ONES).tolist() == (ONES * 4).tolist()
    assert "pd_op.matmul" in [op.name() for op in program.global_block().ops]
    assert [value.name for value in program.list_vars() if value.persistable] == ["weight"]
    assert [value.name for value in program.global_block().all_parameters()] == ["weight"]
    program.set_state_dict(program.state_dict(), static.global_scope())
    static.save(program, str(tmp_path / "model"))
    assert list(static.load_program_state(str(tmp_path / "model"))) == ["weight"]


def test_the_metric_gives_the_auc():
    (metric := paddle.metric.Auc()).update(np.array([[0.9, 0.1], [0.2, 0.8]]), np.array([[0], [1]]))
    assert metric.accumulate() == 1
