"""A small model with dropout, and its training steps."""

import random

import numpy as np
import paddle
from paddle import nn

from tests.samples import values


def build(seed, dtype="float32", width=8):
    paddle.seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    model = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.3), nn.LayerNorm(width), nn.Linear(width, 4))
    return model.to(dtype=dtype)


def adamw(model, **options):
    decay = paddle.optimizer.lr.CosineAnnealingDecay(0.05, 20)
    schedule = paddle.optimizer.lr.LinearWarmup(decay, 2, 0.0, 0.05)
    return paddle.optimizer.AdamW(schedule, parameters=model.parameters(), **options)


def train(model, optimizer, steps):
    losses = []
    for _ in range(steps):
        inputs = paddle.to_tensor(np.random.randn(6, 4).astype("float32") + random.random())
        loss = (model(inputs) - inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if isinstance(optimizer._learning_rate, paddle.optimizer.lr.LRScheduler):
            optimizer._learning_rate.step()
        losses.append(float(loss))
    return losses


def weights(model):
    state = model if isinstance(model, dict) else model.state_dict()
    return {key: values(tensor).copy() for key, tensor in state.items()}


def flip_bit(path, bit):
    with path.open("r+b") as file:
        file.seek(bit // 8)
        byte = file.read(1)[0]
        file.seek(bit // 8)
        file.write(bytes([byte ^ (1 << bit % 8)]))


class Holder:
    """An object with any state."""

    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def set_state_dict(self, state):
        self.state = state


class Average:
    """A moving average of a dict or a list of weights."""

    def __init__(self, followed):
        self.followed, self.updates = followed, 0
        self.keys = list(followed) if isinstance(followed, dict) else range(len(followed))
        self.shadow = followed.copy()
        for key in self.keys:
            self.shadow[key] = followed[key].detach().clone()

    def update(self):
        self.updates += 1
        for key in self.keys:
            self.shadow[key] = 0.5 * self.shadow[key] + 0.5 * self.followed[key].detach()
        return sum(float(values(self.shadow[key]).sum()) for key in self.keys) * self.updates

    def state_dict(self):
        return {"shadow": self.shadow, "updates": self.updates}

    def load_state_dict(self, state):
        assert len(state["shadow"]) == len(self.followed)
        self.shadow, self.updates = state["shadow"], state["updates"]
