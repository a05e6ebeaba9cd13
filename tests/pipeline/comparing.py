"""Training a model in the pipeline and, as a reference on every rank, the same model in plain Paddle."""

import json
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer, SharedLayerDesc

import paddle_ucx as ucx
from tests.pipeline import models
from tests.pipeline.waiting import PATIENCE_SECONDS

TOLERANCE = 1e-5
CLIP_NORM = 0.05


def start(**degrees):
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "pp_degree": paddle.distributed.get_world_size(), **degrees}
    strategy.pipeline_configs = {"accumulate_steps": 4, "micro_batch_size": models.MICRO_BATCH}
    ucx.pipeline.init(strategy, log_level="ERROR")


def hcg():
    return fleet.get_hybrid_communicate_group()


def stage_count():
    return 2 * hcg().get_pipe_parallel_world_size()


def v_shaped(descriptions, loss_fn, layer_class=PipelineLayer, **options):
    return layer_class(
        descriptions, topology=hcg().topology(), loss_fn=loss_fn, use_dualpipev=True, **options
    )


def dense_model():
    return v_shaped(models.dense(stage_count()), models.squared_error)


def local_layers(layers):
    """This rank's layers, by their index in the full model."""
    chunks = zip(layers._start_poss, layers._model_chunks, strict=True)
    return {first + int(name): layer for first, chunk in chunks for name, layer in chunk._sub_layers.items()}


@contextmanager
def pp_config(name, value):
    """One of fleet's pp_configs, for the models that are made in the block."""
    settings = fleet.fleet._user_defined_strategy.hybrid_configs["pp_configs"]
    before = getattr(settings, name)
    setattr(settings, name, value)
    try:
        yield
    finally:
        setattr(settings, name, before)


class TraceSpan(NamedTuple):
    """A pass, a call on the host or a transfer in a trace. Its times are in microseconds."""

    category: str
    args: dict
    start: float
    end: float


def local_spans(path):
    """This rank's part of the trace that the first rank has written. All ranks must call this."""
    paddle.distributed.barrier()
    events = json.loads(path.read_text())["traceEvents"]
    paddle.distributed.barrier()
    events = [event for event in events if event["pid"] == paddle.distributed.get_rank()]
    ends = {event["id"]: event["ts"] for event in events if event["ph"] == "e"}
    return [
        TraceSpan(
            event["cat"], event["args"], event["ts"], ends.get(event.get("id")) or event["ts"] + event["dur"]
        )
        for event in events
        if event["ph"] in "Xb"
    ]


class RecordingAdamW(paddle.optimizer.AdamW):
    """An optimizer that keeps the gradients of its latest step, by their parameters' ids."""

    def __init__(self, parameters):
        # With the usual epsilon Adam blows a gradient that is only rounding error up to a full step.
        clip = paddle.nn.ClipGradByGlobalNorm(CLIP_NORM)
        super().__init__(0.01, epsilon=1e-3, weight_decay=0.1, parameters=parameters, grad_clip=clip)
        self.gradients = {}

    def step(self):
        gradients = {id(weight): getattr(weight, "main_grad", weight.grad) for weight in self._parameter_list}
        self.gradients = {
            key: gradient.numpy() for key, gradient in gradients.items() if gradient is not None
        }
        super().step()


class ReferenceModel(paddle.nn.Layer):
    """All layers of a pipeline in one process, with the same initial weights."""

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


def assert_close(actual, expected, what, tolerance=TOLERANCE):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, what
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=what, equal_nan=False)


class Comparison:
    """A pipeline and its reference model, which train on the same data and must stay equal."""

    def __init__(
        self, descriptions, loss_fn, data, *, prepare=None, layer_options=None, reference=None, **options
    ):
        self.loss_fn, self.data, self.steps = loss_fn, data, 0
        self.layers = v_shaped(descriptions, loss_fn, **layer_options or {})
        self.reference = reference or ReferenceModel(descriptions)
        # Each of this rank's parameters, with the reference's.
        self.pairs = [
            pair
            for index, layer in local_layers(self.layers).items()
            for pair in zip(layer.parameters(), self.reference.parts[index].parameters(), strict=True)
        ]
        assert {id(ours) for ours, _ in self.pairs} == set(map(id, self.layers.parameters()))
        if prepare:
            prepare(self)
        self.model = ucx.pipeline.distributed_model(self.layers, timeout=PATIENCE_SECONDS, **options)
        self._inner_optimizer = RecordingAdamW(self.layers.parameters())
        self._reference_optimizer = RecordingAdamW(self.reference.parameters())
        self.optimizer = fleet.distributed_optimizer(self._inner_optimizer)

    def step(self, count, *, context=nullcontext, scaler=None, shard=lambda ours, full: full, gradients=True):
        """`shard` slices what this rank holds out of a full weight."""
        self.steps += 1
        replicas = hcg().get_data_parallel_world_size() * hcg().get_sharding_parallel_world_size()
        replica = hcg().get_data_parallel_rank() + hcg().get_sharding_parallel_rank()
        by_replica = [list(self.data((self.steps, index), count)) for index in range(replicas)]
        self.model.accumulate_steps = count
        with context():
            data = iter(by_replica[replica]) if hcg().get_stage_id() == 0 else None
            loss = self.model.train_batch(data, self.optimizer, scaler=scaler)
        losses = [self._accumulate(batches, count, replicas, context, scaler) for batches in by_replica]
        self._reference_optimizer.step()
        self._reference_optimizer.clear_grad(set_to_zero=False)
        assert_close(loss, losses[replica], "loss")
        actual, expected = self._inner_optimizer.gradients, self._reference_optimizer.gradients
        assert sum((gradient**2).sum() for gradient in expected.values()) > CLIP_NORM**2, "nothing is clipped"
        for ours, theirs in self.pairs:
            what = f"{ours.name} at step {self.steps}"
            if gradients and id(theirs) in expected:
                assert_close(actual[id(ours)], shard(ours, expected[id(theirs)]), f"gradient of {what}")
            assert_close(ours, shard(ours, theirs.numpy()), what)

    def _accumulate(self, batches, count, replicas, context, scaler):
        total, scale = 0.0, scaler._init_loss_scaling if scaler else 1
        for inputs, labels in batches:
            with context():
                loss = self.loss_fn(self.reference(inputs), labels) / count
            (loss * scale / replicas).backward()
            total += loss.item()
        for parameter in self.reference.parameters() if scaler else ():
            parameter.grad = parameter.grad / scale
        return total
