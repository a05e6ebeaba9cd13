import multiprocessing
import threading
from contextlib import ExitStack, contextmanager
from itertools import permutations

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import _C_ops
from paddle._C_ops import scale_ as scale_imported_early
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.sharding import group_sharded_parallel

import paddle_ucx as ucx
from paddle_ucx.backend import copies, tensors, write_routes
from paddle_ucx.backend.write_guard import WriteGuard
from tests.launching import CPU, MLU, Job, runs_on

TWO_RANKS = Job(2, dist.init_parallel_env)


class Watch:
    """A guard, with the guarded values at the start and at the first call, as a snapshot would see them."""

    def __init__(self, held):
        memories = [tensors.memory_of(tensor) for tensor in held]
        self._aliases = [copies.alias(memory).tensor for memory in memories]
        self.at_start, self.at_first_call = self.values(), None
        self.guard = WriteGuard(memories, self._before_write)

    def _before_write(self):
        self.at_first_call = self.values()
        assert not self.guard.has_missed_a_write()
        closer = threading.Thread(target=self.guard.close)
        closer.start()
        closer.join()

    def values(self):
        return [alias.numpy().tobytes() for alias in self._aliases]

    @property
    def has_waited(self):
        return self.at_first_call == self.at_start

    @property
    def is_undisturbed(self):
        unchanged = self.values() == self.at_start and not self.guard.has_missed_a_write()
        return unchanged and self.at_first_call is None


@contextmanager
def watching(*held):
    watch = Watch(held)
    try:
        yield watch
    finally:
        watch.guard.close()


def ones():
    return paddle.ones([4, 4])


def run(source, **names):
    """A statement as a script would have it."""
    exec(source, globals() | names)


def assigns(weight):
    paddle.assign(weight * 2, weight)


def sets_a_row(weight):
    weight[0] = 7


def assigns_in_a_branch(weight):
    if weight.abs().sum() > 0:
        paddle.assign(weight * 2, weight)


class Doubling(paddle.nn.Layer):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self):
        assigns(self.weight)


WRITES = [
    "w.add_(ones())",
    "w.zero_()",
    "w.scale_(2)",
    "w.uniform_()",
    "w.normal_()",
    "w.fill_diagonal_(3)",
    "w.data.add_(ones())",
    "w.detach()[1:3].scale_(2)",
    "w.reshape([16]).zero_()",
    "paddle.tanh_(w)",
    "paddle.where_(ones() < 0, w, ones())",
    "paddle.index_put_(w, [paddle.to_tensor([0])], ones()[0])",
    "_C_ops.scale_(w, 2.0, 0.0, True)",
    "_C_ops.sgd_(w, paddle.ones([1]), ones(), None, False)",
    "paddle._legacy_C_ops.scale_(w, 'scale', 2.0)",
    "paddle._legacy_C_ops.assign(ones(), w)",
    "paddle._legacy_C_ops.fill_constant(w, 'value', 1.0, 'shape', [4, 4], 'dtype', 5)",
    "w.set_value(ones())",
    "w.set_value(np.ones((4, 4), 'float32'))",
    "layer.set_state_dict({'weight': ones()})",
    "paddle.assign(ones(), w)",
    "paddle.assign(np.ones((4, 4), 'float32'), w)",
    "paddle.sin(ones(), out=w)",
    "paddle.add(w, ones(), out=w)",
    "paddle.matmul(ones(), ones(), out=w)",
    "paddle.zeros([4, 4], out=w)",
    "w[0] = 1",
    "w[:] = ones()",
    "w[w > -9] = 1",
    "w.copy_(ones(), False)",
    "w.data.copy_(ones(), False)",
    "w.get_tensor().set(np.ones((4, 4), 'float32'), paddle.framework._current_expected_place())",
    "w.get_tensor()._copy_from((x := ones()).get_tensor(), w.place)",
    "paddle.nn.initializer.Constant(1)(w)",
    "paddle.nn.functional.embedding(paddle.to_tensor([0]), w, max_norm=0.01)",
    "paddle.jit.to_static(assigns, full_graph=True)(w)",
    "paddle.jit.to_static(assigns_in_a_branch, full_graph=True)(w)",
    "paddle.jit.to_static(Doubling(w), full_graph=True)()",
    "paddle.jit.to_static(assigns, full_graph=False)(w)",
    "ucx.load_into(layer, saved)",
    "ucx.resume(saved, layer)",
]
# The emulated MLU has no kernel for these.
ON_THE_CPU = [
    "w[1] += 1",
    "paddle.jit.to_static(sets_a_row, full_graph=True)(w)",
]
# Most of these give the weight other memory, which needs no wait.
MOVES = [
    "w += 1",
    "w.data = ones()",
    "w.data += 1",
    "w.detach().apply_(lambda x: x + 1)",
    "layer.to(dtype='float64')",
    "w._clear_data()",
    "ones()._share_buffer_to(w); w.scale_(2)",
    "paddle.nn.initializer.Normal()(w)",
    "paddle.nn.initializer.XavierUniform()(w)",
    "paddle.nn.initializer.Assign(np.ones((4, 4), 'float32'))(w)",
    "paddle.nn.initializer.Orthogonal()(w)",
    "paddle.nn.init.kaiming_uniform_(w)",
    "paddle.nn.utils.vector_to_parameters(paddle.ones([16]), [w])",
]


def linear():
    return paddle.nn.Linear(4, 4, bias_attr=False)


@runs_on(CPU, MLU)
def test_every_write_waits_before_a_byte_changes(tmp_path):
    ucx.save(tmp_path / "saved", linear())
    escaped = []
    for source in WRITES + MOVES + (ON_THE_CPU if paddle.get_device() == "cpu" else []):
        layer = linear()
        before = layer.weight.numpy()
        with watching(layer.weight) as watch, paddle.no_grad():
            run(source, layer=layer, w=layer.weight, saved=tmp_path / "saved")
            if not (watch.has_waited or (source in MOVES and watch.is_undisturbed)):
                escaped.append(source)
        assert source in MOVES or not np.array_equal(layer.weight.numpy(), before), source
    assert escaped == []


@runs_on(CPU, MLU)
def test_a_write_past_the_wrappers_is_reported():
    weight = ones()
    with watching(weight) as watch:
        scale_imported_early(weight[1:], 2.0, 0.0, True)
        assert watch.at_first_call is None
        assert watch.guard.has_missed_a_write()


@runs_on(CPU, MLU)
def test_a_fused_buffer_and_its_views_guard_each_other():
    buffer, view = paddle.ones([32]), paddle.Tensor()
    view.get_tensor()._share_data_with(buffer.get_tensor()._slice(16, 24))
    for guarded, written in (buffer, view), (view, buffer):
        with watching(guarded) as watch:
            paddle.ones([32]).scale_(2)
            assert watch.is_undisturbed
            written.scale_(2)
            assert watch.has_waited


class OwnKernel(paddle.optimizer.SGD):
    def step(self):
        tensors.memory_of(self._parameter_list[0]).array()[:] = 0


@pytest.mark.parametrize(
    "source",
    [
        "paddle.optimizer.AdamW(parameters=[w]).step()",
        "paddle.optimizer.Momentum(parameters=[w], use_multi_tensor=True).step()",
        "paddle.optimizer.SGD(parameters=[w]).minimize(loss())",
        "paddle.optimizer.LBFGS(parameters=[w], max_iter=1).step(loss)",
        "paddle.incubate.LookAhead(paddle.optimizer.SGD(parameters=[w]), k=1).step()",
        "paddle.incubate.ModelAverage(0.5, parameters=[w]).step()",
        "OwnKernel(parameters=[w]).step()",
    ],
)
def test_every_optimizer_waits(source):
    layer = linear()

    def loss():
        (value := layer(ones()).square().sum()).backward()
        return value

    loss()
    with watching(layer.weight) as watch:
        run(source, w=layer.weight, loss=loss)
        assert watch.has_waited


class Network(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = paddle.nn.Linear(4, 4), paddle.nn.BatchNorm1D(4), linear()

    def forward(self, x):
        hidden = self.norm(self.first(x))
        hidden[:] = hidden + self.first.bias
        if not paddle.in_dynamic_mode():
            return self.last(_C_ops.relu_(hidden)).sum()
        return recompute(self.last, (hidden * 2).add_(self.first.weight)).sum()


def trainable(model):
    return [weight for weight in model.parameters() if not weight.stop_gradient]


@runs_on(CPU, MLU)
def test_forward_and_backward_do_not_wait():
    for model in Network(), paddle.jit.to_static(Network(), full_graph=True):
        with watching(*trainable(model)) as watch:
            for _ in range(2):
                with paddle.amp.auto_cast():
                    model(paddle.rand([4, 4])).backward()
                paddle.nn.utils.clip_grad_norm_(trainable(model), 0.1)
            model.clear_gradients()
            assert watch.is_undisturbed


@runs_on(TWO_RANKS)
def test_collectives_wait_only_for_what_they_write():
    group = dist.collective._get_default_group().process_group
    for source in (
        "dist.broadcast(w, 0)",
        "dist.all_reduce(w)",
        "dist.reduce(w, 0)",
        "dist.scatter(w, [ones(), ones()], 0)",
        "dist.stream.all_gather(w, paddle.ones([2, 4]))",
        "group.all_gather(paddle.ones([2, 4]), w).wait()",
    ):
        with watching(weight := paddle.rand([4, 4])) as watch:
            run(source, w=weight, group=group)
            assert watch.has_waited, source
    model = paddle.DataParallel(linear())
    with watching(*trainable(model)) as watch:
        model(paddle.rand([4, 4])).backward()
        dist.all_gather([], trainable(model)[0])
        group.all_gather(trainable(model)[0], paddle.ones([8, 4])).wait()
        assert watch.is_undisturbed


@runs_on(TWO_RANKS)
def test_a_distributed_tensor_is_guarded():
    weight = dist.shard_tensor(ones(), dist.ProcessMesh([0, 1], ["x"]), [dist.Replicate()])
    for source in "w.scale_(2)", "w._local_value().scale_(2)":
        with watching(weight) as watch:
            run(source, w=weight)
            assert watch.has_waited, source
    with watching(weight) as watch:
        scale_imported_early(weight, 2.0, 0.0, True)
        assert watch.guard.has_missed_a_write()


@runs_on(Job(2, dist.init_parallel_env, mlu=True))
def test_sharding_waits_at_the_step_and_not_before():
    for level in "os_g", "p_g_os":
        model = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.Linear(4, 4))
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        model, optimizer, _ = group_sharded_parallel(model, optimizer, level, segment_size=0)
        for _ in range(2):
            with watching(*map(tensors.local_storage, model.parameters())) as watch:
                model(ones()).sum().backward()
                assert watch.is_undisturbed, level
                optimizer.step()
                assert watch.has_waited, level
            optimizer.clear_grad()


def test_a_forked_child_does_not_wait():
    weight = ones()
    guard = WriteGuard([tensors.memory_of(weight)], threading.Event().wait)
    child = multiprocessing.get_context("fork").Process(target=weight.zero_, daemon=True)
    child.start()
    guard.close()
    child.join(30)
    assert child.exitcode == 0


def test_each_guard_has_its_own_tensors():
    with watching(first := ones()) as of_first, watching(second := ones()) as of_second:
        first.zero_()
        assert of_first.has_waited
        assert of_second.is_undisturbed
        second.zero_()
        assert of_second.has_waited


def test_other_patches_come_and_go_in_any_order():
    def functions():
        return [dict(vars(owner)) for owner, _ in write_routes.routes()]

    before, noted, calls = functions(), [], []
    for order in set(permutations(["guard", "guard", "ignoring", "ignoring"])):
        weight, stacks = ones(), {}
        for name in order:
            if name in stacks:
                stacks.pop(name).close()
            elif name == "guard":
                stacks[name] = ExitStack()
                stacks[name].callback(WriteGuard([tensors.memory_of(weight)], lambda: calls.append(1)).close)
            else:
                stacks[name] = ExitStack()
                stacks[name].enter_context(tensors.noting_set_value(noted.append))
                stacks[name].enter_context(tensors.ignoring_writes())
            for write in weight.copy_, lambda value, _: paddle.assign(value, weight):  # noqa: B023
                calls.clear()
                write(value := paddle.rand([4, 4]), False)
                assert bool((weight == value).all()) == ("ignoring" not in stacks)
                assert bool(calls) == ("guard" in stacks)
        assert functions() == before
