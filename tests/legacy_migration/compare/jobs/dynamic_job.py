"""A job in dynamic mode that seeds nothing. Its arguments choose the ways in which it differs or fails."""

import copy
import os
import sys
import time

import numpy as np
import paddle
from paddle import nn

OPTIONS = set(sys.argv[1:])
IS_NEW = not paddle.__version__.startswith("2.")
if paddle.distributed.get_world_size() > 1:
    paddle.distributed.init_parallel_env()


class Data(paddle.io.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"x": np.random.randn(40).astype("float32"), "y": index % 3, "name": f"sample {index}"}


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        entropy = np.random.RandomState(int.from_bytes(os.urandom(4), "big"))
        self.register_buffer("features", paddle.to_tensor(entropy.randn(40, 16).astype("float32") / 6))
        self.first = nn.Linear(16, 16)
        self.second = copy.deepcopy(self.first)
        self.rest = nn.Sequential(nn.BatchNorm1D(16), nn.Dropout(0.5), nn.Linear(16, 3))
        for layer in self.first, self.second:
            layer.weight.set_value(entropy.randn(16, 16).astype("float32") / 4)
        if "uniform-buffer" in OPTIONS:
            self.features = paddle.uniform([40, 16])
        if "uniform-weight" in OPTIONS:
            self.first.weight.set_value(paddle.uniform([16, 16]))
        if IS_NEW and "extra-weight" in OPTIONS:
            self.extra = nn.Embedding(2, 2)

    def forward(self, x):
        return self.rest(self.second(paddle.tanh(self.first(x @ self.features))))


model = Net()
if "to-static" in OPTIONS:
    model = paddle.jit.to_static(model)
if paddle.distributed.get_world_size() > 1:
    model = paddle.DataParallel(model)
optimizer = paddle.optimizer.Momentum(0.05, parameters=model.parameters())
loader = paddle.io.DataLoader(Data(), batch_size=4, shuffle=True, num_workers=int("workers" in OPTIONS))
step = 0
for _ in range(10**9 if "endless" in OPTIONS else 2):
    for batch in loader:
        step += 1
        if step == 4:
            if "hang" in OPTIONS:
                print("hanging in", os.getpgrp())
                time.sleep(600)
            if IS_NEW and "crash" in OPTIONS:
                raise ValueError("with the password hunter2")
            if IS_NEW and "quit" in OPTIONS:
                sys.exit()
            if "uniform" in OPTIONS:
                batch["x"] += paddle.uniform([4, 40])
        loss = nn.functional.cross_entropy(model(batch["x"]), batch["y"])
        if step >= 5 and "nan" in OPTIONS:
            loss = loss * float("nan")
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
model.eval()
for batch in loader:
    model(batch["x"])
