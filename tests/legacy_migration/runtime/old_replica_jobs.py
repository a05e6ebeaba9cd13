"""Old jobs whose results depend on which samples a replica sees. See old_jobs.py."""

import paddle
from paddle import nn
from paddle.distributed.fleet import auto
from paddle.nn import functional

from tests.legacy_migration.runtime.old_jobs import generator, job, losses
from tests.legacy_migration.runtime.old_models import Mlp, cluster, mlp_engine, points
from tests.legacy_migration.runtime.old_static_jobs import parameter, total

BATCH = 4


def trained_on_replicas(between=None, loss=None):
    engine = mlp_engine(Mlp(between), loss)
    return losses(engine, generator(engine, points(3 * BATCH)))


@job(["fleet"], ranks=2)
def reductions_over_samples():
    def reduce(x):
        return x - x.mean(0) + functional.softmax(x, 0) + 0.1 * (x.cumsum(0) - x.max(0) + x.sum())

    return trained_on_replicas(reduce)


@job(["fleet"], ranks=2)
def batch_norm_on_replicas():
    engine = mlp_engine(Mlp(nn.BatchNorm1D(12)))
    loaders = {mode: generator(engine, points(16), mode, batch_size=8) for mode in ("train", "eval")}
    seen = [losses(engine, loaders[mode], mode) for mode in ("train", "eval")]
    return seen, total(engine.main_program.state_dict("param")["batch_norm1d_0.w_1"])


@job(["fleet"], ranks=2)
def global_batch_size_in_shapes():
    def between(x):
        x = x.reshape([BATCH, 3, 4]).transpose([0, 2, 1]).reshape([BATCH, -1])
        x = x * paddle.full([BATCH, 12], 0.5) + paddle.ones([1, 12]).expand([BATCH, 12])
        x = paddle.tanh(x.reshape([4 * BATCH, 3])).reshape([x.shape[0], 12])
        return x + paddle.ones([paddle.shape(x)[0], 12]) * paddle.ones([x.shape[0], 1])

    return trained_on_replicas(between)


@job(["fleet"], ranks=2)
def global_batch_size_in_numbers():
    """`shape` gave the global size, and `paddle.shape` the replica's."""

    def loss(outputs, targets):
        error, size = ((outputs - targets) ** 2).sum(), outputs.shape[0]
        divergence = functional.kl_div(
            functional.log_softmax(outputs), functional.softmax(targets), "batchmean"
        )
        at_run_time = paddle.shape(outputs)[0].astype("float32")
        return (error / size + error / paddle.to_tensor(3.0 * size) + error / at_run_time) / 4 + divergence

    return trained_on_replicas(loss=loss)


@job(["fleet"], ranks=2)
def slices_of_the_global_batch():
    def loss(outputs, targets):
        half = outputs.shape[0] // 2
        pairs = functional.mse_loss(outputs[:half], outputs[half:])
        return (
            functional.mse_loss(outputs, targets) + pairs + paddle.subtract(*outputs.chunk(2)).square().mean()
        )

    return trained_on_replicas(lambda x: x - x[:1] / 2, loss)


class Slope(Mlp):
    """It returns its own loss, from a derivative of its output and a parameter that it does not list."""

    def __init__(self):
        super().__init__()
        self.unlisted = [parameter(paddle.distributed.get_rank(), 2)]

    def forward(self, x, y):
        x.stop_gradient = False
        outputs = super().forward(x) * self.unlisted[0]
        errors = (outputs + paddle.static.gradients(outputs, x)[0][:, :2] - y) ** 2
        return paddle.masked_select(errors, y > -1).mean()


@job(["fleet"], ranks=2)
def own_loss_from_a_derivative():
    engine = auto.Engine(Slope(), lambda loss: loss, paddle.optimizer.SGD(0.05), cluster=cluster())
    seen = losses(engine, generator(engine, points(12), sample_split=2))
    return seen, engine._dp_world_sizes, engine._dp_ranks, engine._cur_rank, engine._nranks


def _in_modes(*modes):
    """Without annotations only the first mode's batches are split."""
    engine, seen = mlp_engine(), {}
    loaders = {mode: engine.dataloader(points(16), 8, mode=mode) for mode in modes}
    for mode, loader in loaders.items():
        runs = [engine.run(batch, mode=mode) for batch in loader]
        seen[mode] = [logs.get("loss", logs.get("outputs")) for logs in runs]
    return seen, engine._dp_world_sizes[0]


@job(["new"], ranks=2)
def training_prepared_first():
    return _in_modes("train", "eval", "predict")


@job(["new"], ranks=2)
def evaluation_prepared_first():
    return _in_modes("eval", "predict")


class Replicated(Mlp):
    def forward(self, x):
        world = auto.ProcessMesh(list(range(paddle.distributed.get_world_size())), dim_names=["data"])
        return Mlp.forward(self, auto.shard_tensor(x, world, ["data", None]))


def _other_sizes(**fields):
    """A short last batch, and an evaluation that is not split into micro-batches."""
    engine = mlp_engine(
        Replicated(lambda x: x.reshape([0, 3, -1]).transpose([0, 2, 1]).reshape([-1, 12])), **fields
    )
    loaders = {
        mode: engine.dataloader(points(12), 8, drop_last=bool(fields), mode=mode)
        for mode in ("train", "eval")
    }
    return [losses(engine, loader, mode) for mode, loader in loaders.items()]


@job(["new"], ranks=2)
def short_batches_on_replicas():
    return _other_sizes()


@job(["new"], ranks=2)
def entire_batches_under_gradient_merge():
    return _other_sizes(gradient_merge={"k_steps": 2})


@job(["new"])
def evaluation_in_a_pipeline():
    return _other_sizes(pipeline={"accumulate_steps": 2, "schedule_mode": "FThenB"})
