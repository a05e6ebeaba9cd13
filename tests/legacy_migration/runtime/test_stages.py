"""Tensors that several pipeline stages use, against the same model in dynamic mode."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed.fleet import auto

from legacy_migration import MigrationError
from tests.launching import Job, runs_on
from tests.legacy_migration.runtime.launches import TWO_RANKS, start
from tests.legacy_migration.runtime.old_models import WIDTH, linear, mlp_engine, points

pytestmark = runs_on(TWO_RANKS)

BATCH = 8
FOUR_STAGES = Job(4, start, env={"MESHES": "stages"}, name="4stages")  # its own, as Paddle keeps old groups


class Staged(nn.Layer):
    """A layer on each rank. `share` makes what all stages get, and `use` applies it after each layer."""

    def __init__(self, share, use):
        super().__init__()
        self.share, self.use, self.is_annotated = share, use, True
        self.layers = nn.LayerList([linear(rank, WIDTH, WIDTH) for rank in range(dist.get_world_size())])
        self.register_buffer("table", paddle.linspace(0.5, 1, WIDTH), persistable=False)
        self.register_buffer("calls", paddle.ones([1]))

    def forward(self, x):
        shared = self.share(self, x)
        for rank, layer in enumerate(self.layers):
            if self.is_annotated:
                auto.shard_tensor(x, auto.ProcessMesh([rank]), [None, None])
            x = self.use(paddle.tanh(layer(x)), shared)
        return x[:, :2]


def mask_of_the_shape(model, x):
    return paddle.triu(paddle.ones([paddle.shape(x)[0], paddle.shape(x)[1]]))


def on_the_global_mesh(model, x):
    everywhere = auto.ProcessMesh(list(range(dist.get_world_size())), dim_names=["pp"])
    positions = auto.shard_op(paddle.arange, everywhere)(WIDTH, dtype="float32") / WIDTH
    return auto.shard_tensor(positions, everywhere, [None])


def counted(model, x):
    paddle.assign(model.calls + 1, model.calls)
    return 1 / model.calls


def written_in_place(model, x):
    factor = paddle.ones([WIDTH])
    paddle.assign(factor / 2, factor)
    return factor


def in_a_branch(x, shared):
    if x.mean() > 0:
        x = x * shared
    return x


def recomputed(x, shared):
    return (
        x * shared
        if paddle.in_dynamic_mode()
        else auto.recompute(paddle.multiply)(paddle.tanh(x).atanh(), shared)
    )


SHARED = {
    "mask_of_the_shape": (mask_of_the_shape, paddle.add),
    "mask_of_the_data": (lambda _, x: x > 0, lambda x, mask: paddle.where(mask, x, x / 2)),
    "one_number": (lambda model, x: (x * model.layers[0].bias.exp()).mean(), paddle.multiply),
    "buffer": (lambda model, _: model.table, paddle.multiply),
    "buffer_that_changes": (counted, paddle.add),
    "written_in_place": (written_in_place, paddle.multiply),
    "tied_weight": (lambda model, _: model.layers[0].weight, paddle.matmul),
    "activation": (
        lambda model, x: x * model.layers[0].bias.exp(),
        lambda x, skip: sum(paddle.concat([x, skip], 1).chunk(2, 1)),
    ),
    "global_mesh": (on_the_global_mesh, paddle.add),
    "in_a_branch": (lambda _, x: x.abs(), in_a_branch),
    "recomputed": (lambda _, x: x.abs(), recomputed),
}


def eager_losses(case, rows, micro_batches):
    with paddle.utils.unique_name.guard():
        model = Staged(*SHARED[case])
    model.is_annotated, optimizer = False, paddle.optimizer.SGD(0.05, parameters=model.parameters())
    for batch in paddle.io.DataLoader(rows, batch_size=BATCH):
        parts = zip(*(field.chunk(micro_batches) for field in batch), strict=True)
        loss = sum(nn.functional.mse_loss(model(x), y) for x, y in parts) / micro_batches
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        yield float(loss)


def assert_like_dynamic_mode(case, micro_batches):
    rows, fields = points(3 * BATCH), {"recompute": {}}
    if micro_batches > 1:
        fields["pipeline"] = {"accumulate_steps": micro_batches}
    engine = mlp_engine(Staged(*SHARED[case]), **fields)
    runs = [engine.run(batch) for batch in engine.dataloader(rows, BATCH, mode="train")]
    assert ["loss" in logs for logs in runs] == [dist.get_rank() == dist.get_world_size() - 1] * 3
    expected = list(eager_losses(case, rows, micro_batches))
    np.testing.assert_allclose([np.mean(logs["loss"]) for logs in runs], expected, atol=1e-6)


@pytest.mark.parametrize("micro_batches", [pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize("case", SHARED)
def test_two_stages_share_a_tensor(case, micro_batches):
    assert_like_dynamic_mode(case, micro_batches)


@runs_on(slow=[FOUR_STAGES])
@pytest.mark.parametrize("case", SHARED)
def test_four_stages_share_a_tensor(case):
    assert_like_dynamic_mode(case, 4)


def test_a_tensor_without_a_fixed_shape_is_explained():
    model = Staged(
        lambda model, x: paddle.masked_select(model.layers[0](x), x > 0),
        lambda x, y: x + (x.mean() * y).mean(),
    )
    with pytest.raises(MigrationError, match="goes to another stage, and has no fixed shape"):
        mlp_engine(model).fit(points(BATCH), batch_size=BATCH, verbose=0)
