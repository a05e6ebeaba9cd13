"""16-bit weights and AMP, which need a device."""

from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.amp.auto_cast import amp_global_state
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer

from tests.launching import runs_on
from tests.pipeline import emulator_support, models
from tests.pipeline.comparing import CLIP_NORM, Comparison, assert_close, hcg, stage_count
from tests.pipeline.jobs import TWO_MLUS
from tests.pipeline.models import WIDTH, Dense, sentences, squared_error, vectors, word_loss
from tests.pipeline.node_model import LossNode, Overlapping, PlainNode

pytestmark = runs_on(TWO_MLUS)

ROUNDING = {"float16": 2**-10, "bfloat16": 2**-7}
SCALE = 256.0
RECOMPUTE = partial(partial, recompute)


@pytest.fixture(autouse=True)
def _device_features():
    emulator_support.enable_device_features()
    yield
    state = amp_global_state()  # Paddle has no way back from master_grad
    state.use_master_grad, state.model_parameters = False, []


def _values(tensor):
    return tensor.astype("float32").numpy()


def _gradient(weight):
    return getattr(weight, "main_grad", weight.grad)


def _amp(dtype, level="O2", black_list=(), **options):
    lists = {"custom_white_list": ["lookup_table", "lookup_table_v2"]}
    lists["custom_black_list"] = list(black_list)
    return partial(paddle.amp.auto_cast, level=level, dtype=dtype, **lists, **options)


def _add_reference_gradients(comparison, batches, amp, scaler=None):
    total = 0
    for inputs, labels in batches:
        with amp():
            loss = comparison.loss_fn(comparison.reference(inputs), labels)
        loss = loss / len(batches)
        (scaler.scale(loss) if scaler else loss).backward()
        total += loss.item()
    return total


def _assert_same_gradients(comparison, amp, scaler=None, rounding=0):
    """A tied weight's two parts are added in another order. All others must have the same bits."""
    batches = list(comparison.data(0, 4))
    data = (
        list(map(paddle.concat, zip(*batches, strict=True))) if comparison.data is vectors else iter(batches)
    )
    with amp():
        loss = comparison.model.forward_backward_pipeline(data, scaler)
    np.testing.assert_allclose(loss, _add_reference_gradients(comparison, batches, amp, scaler), rtol=1e-6)
    for ours, theirs in comparison.pairs:
        actual, expected = _gradient(ours), _gradient(theirs)
        assert actual.dtype == expected.dtype, ours.name
        expected = _values(expected)
        assert np.isfinite(expected).all(), ours.name
        is_tied = list(ours.shape) == [models.WORDS, WIDTH]
        np.testing.assert_allclose(_values(actual), expected, 0, is_tied * rounding * abs(expected).max())


def _decorate(dtype, gradients, comparison):
    """`gradients` says who keeps them in float32, if anyone."""
    both = [comparison.layers, comparison.reference]
    paddle.amp.decorate(both, level="O2", dtype=dtype, master_grad=gradients == "master_grad")
    assert any(ours.dtype == getattr(paddle, dtype) for ours, _ in comparison.pairs)
    for model in both if gradients == "main_grad" else ():
        MixPrecisionLayer(model, dtype)


@pytest.mark.parametrize(
    ("dtype", "gradients", "wrap", "early_send"),
    [
        pytest.param("float16", None, None, True, id="float16"),
        pytest.param("bfloat16", None, RECOMPUTE, True, id="bfloat16-recompute", marks=pytest.mark.slow),
        pytest.param("float16", "main_grad", RECOMPUTE, False, id="float16-main_grad"),
        pytest.param("bfloat16", "master_grad", RECOMPUTE, True, id="bfloat16-master_grad"),
        pytest.param(
            "float16",
            "master_grad",
            partial(RECOMPUTE, use_reentrant=False),
            False,
            id="float16-master_grad",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_half_precision_gradients(dtype, gradients, wrap, early_send):
    descriptions, prepare = (
        models.transformer(stage_count(), recompute=wrap),
        partial(_decorate, dtype, gradients),
    )
    comparison = Comparison(descriptions, word_loss, sentences, prepare=prepare, early_send=early_send)
    _assert_same_gradients(comparison, _amp(dtype), rounding=2 * ROUNDING[dtype])


@pytest.mark.slow
@pytest.mark.parametrize("gradients", [None, "main_grad", "master_grad"])
def test_a_tied_weights_two_sums_are_joined_in_half_precision(gradients):
    prepare = partial(_decorate, "bfloat16", gradients)
    descriptions = models.transformer(stage_count())
    comparison = Comparison(descriptions, word_loss, sentences, prepare=prepare, max_activations=8)
    _assert_same_gradients(comparison, _amp("bfloat16"), rounding=2 * ROUNDING["bfloat16"])


def _adamw(model, gradients):
    options = {"epsilon": 1e-3, "grad_clip": nn.ClipGradByGlobalNorm(CLIP_NORM), "multi_precision": True}
    optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters(), **options)
    return MixPrecisionOptimizer(optimizer) if gradients == "main_grad" else optimizer


def _masters(optimizer, weights):
    return np.concatenate(
        [_values(optimizer._master_weights.get(parameter.name, parameter)).ravel() for parameter in weights]
    )


def _overflow_once(weight):
    def spoil():
        while pending:
            _gradient(weight).add_(pending.pop())

    pending = [paddle.to_tensor(float("inf"))]
    weight._register_backward_hook(spoil)


@pytest.mark.parametrize(
    ("dtype", "gradients"),
    [
        ("float16", "main_grad"),
        ("bfloat16", "master_grad"),
        pytest.param("float16", "master_grad", marks=pytest.mark.slow),
        pytest.param("bfloat16", "main_grad", marks=pytest.mark.slow),
    ],
)
def test_half_precision_updates(dtype, gradients):
    prepare = partial(_decorate, dtype, gradients)
    comparison = Comparison(models.transformer(stage_count()), word_loss, sentences, prepare=prepare)
    weights, reference_weights = zip(*comparison.pairs, strict=True)
    optimizer = fleet.distributed_optimizer(_adamw(comparison.layers, gradients))
    reference_optimizer, amp = _adamw(comparison.reference, gradients), _amp(dtype)
    scaler = paddle.amp.GradScaler(init_loss_scaling=SCALE, decr_every_n_nan_or_inf=2)
    scaler = scaler if dtype == "float16" else None

    def train(batches):
        with amp():
            return comparison.model.train_batch(iter(batches), optimizer, scaler=scaler)

    comparison.model.accumulate_steps = 3
    for step in range(2):
        before, batches = _masters(reference_optimizer, reference_weights), list(sentences(step, 3))
        loss, expected_loss = train(batches), _add_reference_gradients(comparison, batches, amp, scaler)
        for weight in comparison.reference.parameters() if scaler else ():
            _gradient(weight).copy_(_gradient(weight) / SCALE, True)
        reference_optimizer.step()
        reference_optimizer.clear_grad(set_to_zero=False)
        np.testing.assert_allclose(loss, expected_loss, rtol=ROUNDING[dtype])
        masters, expected = _masters(optimizer, weights), _masters(reference_optimizer, reference_weights)
        assert_close(masters, expected, "masters", 4 * ROUNDING[dtype] * abs(expected - before).max())
        assert (masters != np.concatenate([_values(weight).ravel() for weight in weights])).any()
        if scaler and not step:
            # An overflow in a dW, which no other rank sees. It must not affect the next step.
            if hcg().get_stage_id() == 1:
                _overflow_once(next(weight for weight in reversed(weights) if weight.ndim == 2))
            train(batches)
            assert (_masters(optimizer, weights) == masters).all()
            assert scaler.state_dict()["decr_count"] == 1


@pytest.mark.parametrize("gradients", ["main_grad", "master_grad"])
def test_half_precision_in_overlapped_passes(gradients):
    options = {
        "layer_options": {"layer_class": Overlapping},
        "prepare": partial(_decorate, "float16", gradients),
    }
    comparison = Comparison(models.dense(stage_count(), PlainNode), LossNode(), vectors, **options)
    _assert_same_gradients(comparison, _amp("float16"), paddle.amp.GradScaler(init_loss_scaling=SCALE))
    assert comparison.layers.pairs


def test_a_plain_scaler_skips_the_same_updates_on_all_ranks():
    def half():
        return paddle.amp.auto_cast(dtype="float16")

    comparison = Comparison(models.dense(stage_count()), squared_error, vectors)
    scaler = paddle.amp.GradScaler(init_loss_scaling=1024.0, decr_every_n_nan_or_inf=2)
    for _ in range(2):
        comparison.step(5, context=half, scaler=scaler)

    # An overflow on one rank must skip the update on all.
    before = [ours.numpy() for ours, _ in comparison.pairs]
    if hcg().get_stage_id() == 1:
        comparison.pairs[0][0].register_hook(lambda gradient: gradient * float("inf"))
    with half():
        comparison.model.train_batch(vectors(0, 5), comparison.optimizer, scaler=scaler)
    assert all((ours.numpy() == old).all() for (ours, _), old in zip(comparison.pairs, before, strict=True))
    assert scaler.state_dict()["decr_count"] == 1


class OwnAmp(Dense):
    def forward(self, x):
        with paddle.amp.auto_cast(dtype="bfloat16"):
            return super().forward(x)


def test_a_scaler_stays_on_without_float16():
    """Paddle would turn it off on the rank with the loss, and the others would still unscale."""
    comparison = Comparison(models.dense(stage_count(), OwnAmp), squared_error, vectors)
    scaler = paddle.amp.GradScaler(init_loss_scaling=SCALE)
    comparison.step(3, scaler=scaler)
    assert scaler.is_enable()


class Mixed(nn.Layer):
    """Hands on 16-bit values, and float32 ones that 16 bits would round or could not hold."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias_attr=False)

    def forward(self, given):
        if isinstance(given, paddle.Tensor):
            given = given.astype("float16"), given, paddle.to_tensor([70001.0])
        narrow, wide, large = given
        assert (narrow.dtype, wide.dtype, large.item()) == (paddle.float16, paddle.float32, 70001)
        first, second = self.first(narrow), self.second(wide)
        with paddle.amp.auto_cast(enable=False):
            return first.astype("float16"), wide + second.astype("float32"), large


@pytest.mark.parametrize(
    "amp",
    [
        pytest.param(_amp("float16", "O1", black_list=["matmul_v2"]), id="O1-black_list"),
        pytest.param(_amp("float16", "O2", use_promote=False), id="O2"),
        pytest.param(_amp("float16", "O2", black_list=["matmul_v2"], use_promote=False), id="O2-black_list"),
        pytest.param(_amp("float16", "OD"), id="OD"),
        pytest.param(_amp("bfloat16", "O1"), id="O1-bfloat16"),
    ],
)
def test_amp_casts_only_what_the_model_computes(amp):
    def loss(outputs, targets):
        with paddle.amp.auto_cast(enable=False):
            return squared_error(outputs[0].astype("float32") + outputs[1], targets)

    _assert_same_gradients(Comparison(models.dense(stage_count(), Mixed), loss, vectors), amp)
