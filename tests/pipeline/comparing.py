"""Training a model in the pipeline and, on every rank, the same model whole in plain Paddle."""

from contextlib import contextmanager, nullcontext

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer, SharedLayerDesc

import paddle_ucx as ucx
from tests.pipeline.models import MICRO_BATCH

TOLERANCE = 1e-5
CLIP_NORM = 0.05


def start(**degrees):
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "pp_degree": paddle.distributed.get_world_size(), **degrees}
    strategy.pipeline_configs = {"accumulate_steps": 4, "micro_batch_size": MICRO_BATCH}
    # The emulated card's fallback for zeroing a gradient leaves it on the host.
    strategy.hybrid_configs["pp_configs"].release_gradients = paddle.get_device() != "cpu"
    ucx.pipeline.init(strategy, log_level="ERROR")


def grid():
    return fleet.get_hybrid_communicate_group()


def stage_count():
    return 2 * grid().get_pipe_parallel_world_size()


def folded(descriptions, loss_fn, layer_class=PipelineLayer, **options):
    return layer_class(
        descriptions, topology=grid().topology(), loss_fn=loss_fn, use_dualpipev=True, **options
    )


def own_layers(layers):
    """By their place in the whole model."""
    chunks = zip(layers._start_poss, layers._model_chunks, strict=True)
    return {first + int(name): one for first, chunk in chunks for name, one in chunk._sub_layers.items()}


class RecordingAdamW(paddle.optimizer.AdamW):
    def __init__(self, parameters):
        # With the usual epsilon Adam blows a gradient that is only rounding error up to a whole step.
        clip = paddle.nn.ClipGradByGlobalNorm(CLIP_NORM)
        super().__init__(0.01, epsilon=1e-3, weight_decay=0.1, parameters=parameters, grad_clip=clip)
        self.gradients = {}

    def step(self):
        found = {id(one): getattr(one, "main_grad", one.grad) for one in self._parameter_list}
        self.gradients = {key: one.numpy() for key, one in found.items() if one is not None}
        super().step()


class Whole(paddle.nn.Layer):
    def __init__(self, descriptions):
        super().__init__()
        self.parts, self.forwards, first_of = paddle.nn.LayerList(), [], {}
        for index, description in enumerate(descriptions):
            paddle.seed(1234 + index)  # as PipelineLayer does
            part = description.build_layer()
            if isinstance(description, SharedLayerDesc):
                first = first_of.setdefault(description.layer_name, part)
                if type(part) is type(first):
                    part = first
                else:
                    part.weight = first.table
            self.parts.append(part)
            self.forwards.append(getattr(description, "forward_func", None) or type(part).__call__)

    def forward(self, x):
        for forward, part in zip(self.forwards, self.parts, strict=True):
            x = forward(part, x)
        return x


def assert_close(got, expected, what, tolerance=TOLERANCE):
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.shape == expected.shape, what
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance, err_msg=what, equal_nan=False)


class Comparison:
    def __init__(
        self, descriptions, loss_fn, data, *, prepare=None, layer_options=None, whole=None, **options
    ):
        self.loss_fn, self.data, self.steps = loss_fn, data, 0
        self.layers, self.whole = (
            folded(descriptions, loss_fn, **layer_options or {}),
            whole or Whole(descriptions),
        )
        self.pairs = [
            pair
            for index, own in own_layers(self.layers).items()
            for pair in zip(own.parameters(), self.whole.parts[index].parameters(), strict=True)
        ]
        assert {id(own) for own, _ in self.pairs} == set(map(id, self.layers.parameters()))
        if prepare:
            prepare(self)
        self.model = ucx.pipeline.distributed_model(self.layers, timeout=120, **options)
        self.inner, self.plain = (
            RecordingAdamW(self.layers.parameters()),
            RecordingAdamW(self.whole.parameters()),
        )
        self.optimizer = fleet.distributed_optimizer(self.inner)

    def step(
        self, count, *, context=nullcontext, scaler=None, share=lambda own, whole: whole, gradients=True
    ):
        """`share` cuts the part that this rank holds out of a whole weight."""
        self.steps += 1
        replicas = grid().get_data_parallel_world_size() * grid().get_sharding_parallel_world_size()
        replica = grid().get_data_parallel_rank() + grid().get_sharding_parallel_rank()
        batches = [list(self.data((self.steps, one), count)) for one in range(replicas)]
        self.model.accumulate_steps = count
        with context():
            data = iter(batches[replica]) if grid().get_stage_id() == 0 else None
            loss = self.model.train_batch(data, self.optimizer, scaler=scaler)
        expected = [self._accumulate(one, count, replicas, context, scaler) for one in batches][replica]
        self.plain.step()
        self.plain.clear_grad(set_to_zero=False)
        assert_close(loss, expected, "loss")
        assert sum((one**2).sum() for one in self.plain.gradients.values()) > CLIP_NORM**2, (
            "nothing is clipped"
        )
        for own, plain in self.pairs:
            what = f"{own.name} at step {self.steps}"
            if gradients and id(plain) in self.plain.gradients:
                wanted = share(own, self.plain.gradients[id(plain)])
                assert_close(self.inner.gradients[id(own)], wanted, f"gradient of {what}")
            assert_close(own, share(own, plain.numpy()), what)

    def _accumulate(self, batches, count, replicas, context, scaler):
        total, scale = 0.0, scaler._init_loss_scaling if scaler else 1
        for inputs, labels in batches:
            with context():
                loss = self.loss_fn(self.whole(inputs), labels) / count
            (loss * scale / replicas).backward()
            total += loss.item()
        for one in self.whole.parameters() if scaler else ():
            one.grad = one.grad / scale
        return total


@contextmanager
def with_setting(name, value):
    """One of fleet's pp_configs, for the models that are made meanwhile."""
    settings = fleet.fleet._user_defined_strategy.hybrid_configs["pp_configs"]
    before = getattr(settings, name)
    setattr(settings, name, value)
    try:
        yield
    finally:
        setattr(settings, name, before)
