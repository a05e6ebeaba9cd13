"""Models as lists of layer descriptions, with their data. All are ordinary Paddle."""

from itertools import pairwise

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel import LayerDesc, SharedLayerDesc
from paddle.nn import functional

WORDS, WIDTH, HEADS, MICRO_BATCH = 23, 16, 2, 2


class Embedding(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(12, WIDTH)

    @property
    def table(self):
        return self.words.weight

    def forward(self, inputs):
        words, mask = inputs
        positions = paddle.arange(words.shape[1])
        return self.words(words) + self.positions(positions), mask, positions


class Block(nn.Layer):
    """Attention and an MLP. It needs the mask and the positions, so both must cross every boundary."""

    def __init__(self, width=WIDTH, next_width=WIDTH, dropout=0.0, recompute=None):
        super().__init__()
        self.norms = nn.LayerList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.attention = nn.MultiHeadAttention(width, HEADS)
        self.mlp = nn.Sequential(nn.Linear(width, 24), nn.GELU(), nn.Dropout(dropout), nn.Linear(24, width))
        self.resize = nn.Identity() if next_width == width else nn.Linear(width, next_width, bias_attr=False)
        self.recompute = recompute

    def forward(self, inputs):
        assert isinstance(inputs, tuple)
        hidden, mask, positions = inputs
        assert (mask.dtype, positions.dtype) == (paddle.bool, paddle.int64)
        compute = self.recompute(self.compute) if self.recompute else self.compute
        # Copies, because recompute_interval takes a returned input for a change in place.
        return compute(hidden, mask, positions), mask.clone(), positions.clone()

    def compute(self, hidden, mask, positions):
        causal = (positions.unsqueeze(1) >= positions.unsqueeze(0)).astype("float32")
        visible = causal * mask.astype("float32").unsqueeze([1, 2])
        hidden = hidden + self.attention(self.norms[0](hidden), attn_mask=(visible - 1) * 1e4)
        return self.resize(hidden + self.mlp(self.norms[1](hidden)))


class Head(nn.Layer):
    """A head of another class than the embedding that it is tied to, as in PaddleNLP's models."""

    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([WORDS, WIDTH])
        self.bias = self.create_parameter([WORDS], is_bias=True)

    @property
    def table(self):
        return self.weight

    def forward(self, inputs):
        return logits(self, inputs) + self.bias


def logits(layer, inputs):
    return paddle.matmul(inputs[0], layer.table, transpose_y=True)


def mix_words_in(layer, inputs):
    return inputs[0] + paddle.tanh(layer.table).mean(0), *inputs[1:]


def word_loss(scores, labels):
    return functional.cross_entropy(scores.astype("float32"), labels)


def tied(layer_class=Embedding, forward=None):
    return SharedLayerDesc("words", layer_class, forward, "table")


def transformer(stages, head=None, **options):
    """One block for each inner stage. The first widens, so that the boundaries differ in shape."""
    widths = [WIDTH, *[WIDTH + 4] * (max(stages - 2, 2) - 1), WIDTH]
    blocks = [LayerDesc(Block, *pair, **options) for pair in pairwise(widths)]
    return [tied(), *blocks, head or tied(forward=logits)]


def sentences(seed, count):
    """Micro-batches whose length differs within a step and between steps."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        shape = MICRO_BATCH, int(random.integers(3, 9))
        mask = random.random(shape) < 0.8
        mask[:, 0] = True
        words, labels = (paddle.to_tensor(random.integers(WORDS, size=shape)) for _ in range(2))
        yield (words, paddle.to_tensor(mask)), labels


class Dense(nn.Layer):
    def __init__(self, linear=nn.Linear):
        super().__init__()
        self.linear = linear(WIDTH, WIDTH)

    def forward(self, x):
        assert isinstance(x, paddle.Tensor)
        return x + paddle.tanh(self.linear(x).astype("float32"))


def residual_tanh(self, x):
    return x + paddle.tanh(self.linear(x))


def stage_with(forward):
    """A class with one linear layer and this forward function."""
    return type("Stage", (Dense,), {"forward": forward})


def dense(stages, layer_class=Dense, **options):
    return [LayerDesc(layer_class, **options) for _ in range(stages)]


def squared_error(outputs, targets):
    return ((outputs - targets) ** 2).mean()


def vectors(seed, count):
    for pair in np.random.default_rng(seed).standard_normal((count, 2, MICRO_BATCH, WIDTH), "float32"):
        yield paddle.to_tensor(pair[0]), paddle.to_tensor(pair[1])


def rows(seed, count):
    """Micro-batches whose number of rows differs, so that some are padded and some overflow."""
    numbers = np.random.default_rng(seed)
    for _ in range(count):
        pair = numbers.standard_normal((2, numbers.integers(1, 6 * seed[0]), WIDTH), "float32")
        yield paddle.to_tensor(pair[0]), paddle.to_tensor(pair[1])
