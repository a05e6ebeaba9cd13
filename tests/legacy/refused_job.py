"""Jobs that would change their meaning on two ranks, or fail or hang deep inside Paddle."""

import paddle
import pytest
from old_models import Branching, Mlp, float16, linear, mlp_engine, points, strategy
from paddle import nn
from paddle.distributed.fleet import auto

from legacy_migration import MigrationError
from tests.legacy.static_gaps import in_two_dtypes


def on_ranks(*ranks):
    model = Mlp(linear(3, 12, 12))
    for layer, rank in zip((model.first, model.between, model.second), ranks, strict=True):
        auto.shard_tensor(layer.weight, auto.ProcessMesh([rank]), [None, None])
    return model


def sharded_momentum():
    model, sharded = Mlp(), strategy(sharding={"degree": 2})
    optimizer = paddle.optimizer.Momentum(parameters=model.parameters())
    return auto.Engine(model, nn.MSELoss(), optimizer, strategy=sharded)


for make, message in (
    (lambda: mlp_engine(Mlp(nn.BatchNorm1D(12))), "BatchNorm"),
    (lambda: mlp_engine(Mlp(Branching())), "BatchNorm"),
    (lambda: mlp_engine(Mlp(lambda x: x - x.mean(0))), "reduces over samples"),
    (lambda: mlp_engine(on_ranks(0, 1, 0), pipeline={"accumulate_steps": 4}), "comes back"),
    (sharded_momentum, "in place of Momentum"),
):
    with pytest.raises(MigrationError, match=message):
        make().fit(points(8), batch_size=8, verbose=0)

with in_two_dtypes(slice(2), slice(2, None)), pytest.raises(MigrationError, match="only some stages"):
    mlp_engine(on_ranks(0, 0, 1), amp=float16(level="o2")).fit(points(8), batch_size=8, verbose=0)
