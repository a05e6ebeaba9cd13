"""Reductions over an axis that tensor parallelism has sharded, against dynamic mode."""

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet import auto
from paddle.nn import functional

from tests.launching import runs_on
from tests.legacy_migration.runtime.launches import TWO_RANKS
from tests.legacy_migration.runtime.old_models import Mlp, mlp_engine, points


def rows(reduce):
    return lambda x: x * reduce(x).reshape([-1, 1])


REDUCTIONS = {
    "normalize": functional.normalize,
    "logsumexp": rows(lambda x: x.logsumexp(-1)),
    "mean_and_std": rows(lambda x: x.mean(-1) + x.std(-1)),
    "cast_to_integer": rows(lambda x: (3 * x.sum(-1)).astype("int64").astype("float32")),
    "quotient_of_sums": rows(lambda x: x.sum(-1) / (x * x).sum(-1)),
    "cosine": rows(lambda x: functional.cosine_similarity(x, x.exp())),
    "sum_plus_number": rows(lambda x: x.sum(-1) + 1),
    "sum_plus_tensor": rows(lambda x: x.sum(-1) + paddle.ones([x.shape[0]])),
    "maximum": rows(lambda x: x.max(-1) - x.min(-1)),
    "einsum": lambda x: paddle.einsum("bi,bj->bi", x, x),
    "cumsum": lambda x: x.cumsum(-1) / 4,
}


@runs_on(TWO_RANKS)
@pytest.mark.parametrize("case", REDUCTIONS)
def test_a_reduction_over_shards_gives_the_losses_of_one_rank(case):
    data, model, expected = points(12), Mlp(REDUCTIONS[case]), []
    optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())
    for x, y in paddle.io.DataLoader(data, batch_size=4):
        loss = functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        expected.append(float(loss))

    model, mesh = Mlp(REDUCTIONS[case]), auto.ProcessMesh([0, 1], dim_names=["model"])
    auto.shard_tensor(model.first.weight, mesh, [None, "model"])
    auto.shard_tensor(model.second.weight, mesh, ["model", None])
    engine = mlp_engine(model)
    losses = [engine.run(batch)["loss"] for batch in engine.dataloader(data, 4, mode="train")]
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
