"""Jobs that would change their meaning on two ranks, or fail or hang deep inside Paddle."""

import paddle
import pytest
from old_models import Mlp, linear, mlp_engine, points, strategy
from paddle import nn
from paddle.distributed.fleet import auto

from legacy_migration import MigrationError


def with_a_visit_to_rank_one():
    model = Mlp(linear(3, 12, 12))
    for layer, rank in (model.first, 0), (model.between, 1), (model.second, 0):
        auto.shard_tensor(layer.weight, auto.ProcessMesh([rank]), [None, None])
    return model


def sharded_momentum():
    model, sharded = Mlp(), strategy(sharding={"degree": 2})
    optimizer = paddle.optimizer.Momentum(parameters=model.parameters())
    return auto.Engine(model, nn.MSELoss(), optimizer, strategy=sharded)


for make, message in (
    (lambda: mlp_engine(Mlp(nn.BatchNorm1D(12))), "BatchNorm"),
    (lambda: mlp_engine(Mlp(lambda x: x - x.mean(0))), "reduces over samples"),
    (lambda: mlp_engine(with_a_visit_to_rank_one(), pipeline={"accumulate_steps": 4}), "comes back"),
    (sharded_momentum, "in place of Momentum"),
):
    with pytest.raises(MigrationError, match=message):
        make().fit(points(8), batch_size=8, verbose=0)
