"""Cases with 16-bit weights or AMP, which need a card. Each runs on every rank of a job."""

from contextlib import contextmanager
from functools import partial
from itertools import product

import numpy as np
import paddle
from paddle import nn
from paddle.amp.auto_cast import amp_global_state
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer

from tests.pipeline import card_gaps, models
from tests.pipeline.comparing import CLIP_NORM, Comparison, assert_close, grid, stage_count
from tests.pipeline.models import WIDTH, sentences, squared_error, vectors, word_loss
from tests.pipeline.training_cases import LossNode, Node, Overlapping

ROUNDING = {"float16": 2**-10, "bfloat16": 2**-7}
SCALE = 256.0


def _values(tensor):
    return tensor.astype("float32").numpy()


def _gradient(weight):
    return getattr(weight, "main_grad", weight.grad)


def _amp(dtype, level="O2", blocked=(), **options):
    lists = {"custom_white_list": ["lookup_table", "lookup_table_v2"]}
    lists["custom_black_list"] = [*card_gaps.IN_FLOAT32, *blocked]
    return partial(paddle.amp.auto_cast, level=level, dtype=dtype, **lists, **options)


def _add_plain_gradients(compared, batches, amp, scaler=None):
    total = 0
    for inputs, labels in batches:
        with amp():
            loss = compared.loss_fn(compared.whole(inputs), labels)
        loss = loss / len(batches)
        (scaler.scale(loss) if scaler else loss).backward()
        total += loss.item()
    return total


def _assert_same_gradients(compared, amp, scaler=None, rounding=0):
    """A tied weight's two parts are added in another order. All others must have the same bits."""
    batches = list(compared.data(0, 4))
    data = list(map(paddle.concat, zip(*batches, strict=True))) if compared.data is vectors else iter(batches)
    with amp():
        loss = compared.model.forward_backward_pipeline(data, scaler)
    np.testing.assert_allclose(loss, _add_plain_gradients(compared, batches, amp, scaler), rtol=1e-6)
    for own, plain in compared.pairs:
        got, expected = _gradient(own), _gradient(plain)
        assert got.dtype == expected.dtype, own.name
        expected = _values(expected)
        assert np.isfinite(expected).all(), own.name
        is_tied = list(own.shape) == [models.WORDS, WIDTH]
        np.testing.assert_allclose(_values(got), expected, 0, is_tied * rounding * abs(expected).max())


@contextmanager
def _decorating(dtype, gradients):
    """Yields a `prepare` for a comparison. `gradients` says who keeps them in float32, if anyone."""

    def decorate(compared):
        both = [compared.layers, compared.whole]
        paddle.amp.decorate(both, level="O2", dtype=dtype, master_grad=gradients == "master_grad")
        assert any(own.dtype == getattr(paddle, dtype) for own, _ in compared.pairs)
        for model in both if gradients == "main_grad" else ():
            MixPrecisionLayer(model, dtype)

    card_gaps.fill()
    yield decorate
    state = amp_global_state()  # Paddle has no way back from master_grad
    state.use_master_grad, state.model_parameters = False, []


def half_precision_gradients(folder):
    again = partial(partial, recompute)
    for dtype, gradients, block_options, options in (
        ("float16", None, {}, {}),
        ("bfloat16", None, {"recompute": again}, {}),
        ("float16", "main_grad", {"recompute": again}, {"early_send": False}),
        ("bfloat16", "master_grad", {"recompute": again}, {}),
        ("float16", "master_grad", {"recompute": partial(again, use_reentrant=False)}, {"early_send": False}),
    ):
        with _decorating(dtype, gradients) as decorate:
            descriptions = models.transformer(stage_count(), **block_options)
            compared = Comparison(descriptions, word_loss, sentences, prepare=decorate, **options)
            _assert_same_gradients(compared, _amp(dtype), rounding=2 * ROUNDING[dtype])


def _adamw(model, gradients):
    options = {"epsilon": 1e-3, "grad_clip": nn.ClipGradByGlobalNorm(CLIP_NORM), "multi_precision": True}
    made = paddle.optimizer.AdamW(0.01, parameters=model.parameters(), **options)
    return MixPrecisionOptimizer(made) if gradients == "main_grad" else made


def _masters(optimizer, weights):
    return np.concatenate([_values(optimizer._master_weights.get(one.name, one)).ravel() for one in weights])


def _overflow_once(weight):
    def spoil():
        while left:
            _gradient(weight).add_(left.pop())

    left = [paddle.to_tensor(float("inf"))]
    weight._register_backward_hook(spoil)


def _assert_same_updates(compared, dtype, gradients):
    own, plain = zip(*compared.pairs, strict=True)
    ours = fleet.distributed_optimizer(_adamw(compared.layers, gradients))
    theirs, amp = _adamw(compared.whole, gradients), _amp(dtype)
    scaler = paddle.amp.GradScaler(init_loss_scaling=SCALE, decr_every_n_nan_or_inf=2)
    scaler = scaler if dtype == "float16" else None

    def train(batches):
        with amp():
            return compared.model.train_batch(iter(batches), ours, scaler=scaler)

    compared.model.accumulate_steps = 3
    for step in range(2):
        before, batches = _masters(theirs, plain), list(sentences(step, 3))
        loss, expected = train(batches), _add_plain_gradients(compared, batches, amp, scaler)
        for one in compared.whole.parameters() if scaler else ():
            _gradient(one).copy_(_gradient(one) / SCALE, True)
        theirs.step()
        theirs.clear_grad(set_to_zero=False)
        np.testing.assert_allclose(loss, expected, rtol=ROUNDING[dtype])
        masters, wanted = _masters(ours, own), _masters(theirs, plain)
        assert_close(masters, wanted, "masters", 4 * ROUNDING[dtype] * abs(wanted - before).max())
        assert (masters != np.concatenate([_values(one).ravel() for one in own])).any()
        if scaler and not step:
            # In a dW, of which no other rank sees anything. The next step must not feel it.
            if grid().get_stage_id() == 1:
                _overflow_once(next(one for one in reversed(own) if one.ndim == 2))
            train(batches)
            assert (_masters(ours, own) == masters).all()
            assert scaler.state_dict()["decr_count"] == 1


def half_precision_updates(folder):
    for dtype, gradients in product(ROUNDING, ["main_grad", "master_grad"]):
        with _decorating(dtype, gradients) as decorate:
            compared = Comparison(models.transformer(stage_count()), word_loss, sentences, prepare=decorate)
            _assert_same_updates(compared, dtype, gradients)


class PlainNode(models.Dense):
    build_schedule_node = Node.build_schedule_node


def half_precision_in_overlapped_passes(folder):
    options = {"layer_options": {"layer_class": Overlapping}}
    for gradients in "main_grad", "master_grad":
        with _decorating("float16", gradients) as decorate:
            descriptions = models.dense(stage_count(), PlainNode)
            compared = Comparison(descriptions, LossNode(), vectors, prepare=decorate, **options)
            scaler = paddle.amp.GradScaler(init_loss_scaling=SCALE)
            _assert_same_gradients(compared, _amp("float16"), scaler)
            assert compared.layers.pairs


class OwnAmp(models.Dense):
    def forward(self, x):
        with paddle.amp.auto_cast(dtype="bfloat16"):
            return super().forward(x)


def scaler_without_float16(folder):
    """Paddle would turn it off on the rank with the loss, and the others would go on unscaling."""
    card_gaps.fill()
    compared = Comparison(models.dense(stage_count(), OwnAmp), squared_error, vectors)
    scaler = paddle.amp.GradScaler(init_loss_scaling=SCALE)
    compared.step(3, scaler=scaler)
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


def amp_casts_only_what_the_model_computes(folder):
    def loss(outputs, targets):
        with paddle.amp.auto_cast(enable=False):
            return squared_error(outputs[0].astype("float32") + outputs[1], targets)

    card_gaps.fill()
    for amp in (
        _amp("float16", "O1", blocked=["matmul_v2"]),
        _amp("float16", "O2", use_promote=False),
        _amp("float16", "O2", blocked=["matmul_v2"], use_promote=False),
        _amp("float16", "OD"),
        _amp("bfloat16", "O1"),
    ):
        compared = Comparison(models.dense(stage_count(), Mixed), loss, vectors)
        _assert_same_gradients(compared, amp)
