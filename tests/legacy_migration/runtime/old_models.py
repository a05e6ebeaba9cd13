"""Models and data for the old jobs. This runs on Paddle 2.6.2 too."""

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet import auto

WORDS, WIDTH, LENGTH = 11, 8, 5


def fixed(seed, *shape):
    values = np.random.RandomState(seed).randn(*shape).astype("float32") * 0.3
    return paddle.ParamAttr(initializer=nn.initializer.Assign(values))


def linear(seed, inputs, outputs):
    return nn.Linear(inputs, outputs, weight_attr=fixed(seed, inputs, outputs))


class Rows(paddle.io.Dataset):
    def __init__(self, *columns):
        self.columns = columns

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, index):
        return tuple(column[index] for column in self.columns)


class Stream(paddle.io.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


def points(*shape):
    random = np.random.RandomState(0)
    return Rows(random.randn(*shape, WIDTH).astype("float32"), random.randn(*shape, 2).astype("float32"))


def overflowing(count, *indexes):
    """These samples' gradients are not finite."""
    rows = points(count)
    rows.columns[1][list(indexes), 0] = np.inf
    return rows


def sentences(count):
    """Words and a mask, then a class."""
    random = np.random.RandomState(1)
    mask = (random.rand(count, LENGTH) < 0.7).astype("float32")
    mask[:, 0] = 1
    return Rows(random.randint(WORDS, size=(count, LENGTH)), mask, random.randint(3, size=(count, 1)))


class Mlp(nn.Layer):
    def __init__(self, between=None):
        super().__init__()
        self.first, self.between, self.second = linear(1, WIDTH, 12), between, linear(2, 12, 2)

    def forward(self, x):
        hidden = paddle.tanh(self.first(x))
        return self.second(hidden if self.between is None else self.between(hidden))


class Branching(nn.Layer):
    """Its condition is a tensor, so its layers end up in a nested block."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.BatchNorm1D(12), nn.Dropout())

    def forward(self, x):
        if self.inner[0].weight.max() < 2:
            x = self.inner(x)
        return x


class Transformer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH, weight_attr=fixed(0, WORDS, WIDTH))
        self.query, self.key, self.value, self.mix = (linear(seed, WIDTH, WIDTH) for seed in range(1, 5))
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), linear(5, WIDTH, 16), linear(6, 16, WIDTH)
        self.head = linear(7, WIDTH, 3)

    def forward(self, words, mask):
        x = self.words(words)
        query, key, value = (
            layer(x).reshape([0, 0, 2, WIDTH // 2]).transpose([0, 2, 1, 3])
            for layer in (self.query, self.key, self.value)
        )
        scores = paddle.matmul(query, key, transpose_y=True) / 2 + (mask.unsqueeze([1, 2]) - 1) * 1e4
        attended = paddle.matmul(nn.functional.softmax(scores), value).transpose([0, 2, 1, 3])
        x = self.norm(x + self.mix(attended.reshape([0, 0, WIDTH])))
        x = x + self.down(nn.functional.gelu(self.up(x)))
        return self.head(x.mean(axis=1))


def adamw(model, last_epoch=-1):
    return paddle.optimizer.AdamW(
        paddle.optimizer.lr.CosineAnnealingDecay(0.02, 20, last_epoch=last_epoch),
        epsilon=1e-4,
        parameters=model.parameters(),
        weight_decay=0.1,
        apply_decay_param_fun=lambda name: ".b_" not in name,
        grad_clip=nn.ClipGradByGlobalNorm(0.3),
    )


def strategy(**fields):
    """Sections are given as dicts, and are enabled."""
    return auto.Strategy(
        {
            name: {"enable": True, **value} if isinstance(value, dict) else value
            for name, value in fields.items()
        }
    )


def float16(**fields):
    """AMP's section for the CPU, which scales the loss and has no float16 kernels."""
    return {"custom_black_list": ["matmul_v2", "elementwise_add"], **fields}


def mlp_engine(model=None, loss=None, **fields):
    model = model or Mlp()
    optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())
    return auto.Engine(model, loss or nn.MSELoss(), optimizer, cluster=cluster(), strategy=strategy(**fields))


def half_engine(model, **amp):
    amp = {"custom_black_list": ["tanh"], "init_loss_scaling": 256.0, **amp}
    return auto.Engine(model, nn.MSELoss(), adamw(model), cluster=cluster(), strategy=strategy(amp=amp))


def transformer_engine(last_epoch=-1, **fields):
    model, metric = Transformer(), paddle.metric.Accuracy(topk=(1, 2))
    return auto.Engine(
        model, nn.CrossEntropyLoss(), adamw(model, last_epoch), metric, cluster(), strategy(**fields)
    )


def cluster():
    config = paddle.distributed.auto_parallel.static.cluster.Cluster()
    config.gen_default_config_cluster(node_count=1, device_count=paddle.distributed.get_world_size())
    return config
