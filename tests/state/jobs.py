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
