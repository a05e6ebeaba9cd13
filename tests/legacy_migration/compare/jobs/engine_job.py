"""An Engine's job that seeds nothing. Its arguments choose the features, and the ways in which it differs."""

import os
import random
import sys
from contextlib import nullcontext

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet import auto

OPTIONS = set(sys.argv[1:])
IS_NEW = not paddle.__version__.startswith("2.")
os.environ["FLAGS_new_executor_micro_batching"] = str("generator" not in OPTIONS)
if "static" in OPTIONS:
    paddle.enable_static()

X = np.random.default_rng().normal(size=(24, 8)).astype("float32")
Y = np.random.randn(24, 1).astype("float32") + random.Random().random()
if IS_NEW and "other-sample" in OPTIONS:
    X[9, 2] += 1


class Data(paddle.io.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index], Y[index]


class Net(nn.Layer):
    def __init__(self):
        paddle.seed(int.from_bytes(os.urandom(3), "big"))
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.25), nn.Tanh(), nn.Linear(64, 1))
        self.loose = [1.0]
        if "lazy" not in OPTIONS:  # 2.6 would leave it uninitialized
            self.loose = [self.create_parameter([1], default_initializer=nn.initializer.Normal(1, 0.1))]

    def forward(self, x):
        if "inner-weights" in OPTIONS:
            x = nn.LayerNorm(8)(paddle.static.nn.fc(x, 8))
        return self.layers(x) * self.loose[0]


def new_engine():
    strategy = auto.Strategy()
    strategy.gradient_merge.enable, strategy.gradient_merge.k_steps = "merge" in OPTIONS, 2
    strategy.pipeline.enable, strategy.pipeline.accumulate_steps = "pipeline" in OPTIONS, 2
    with paddle.LazyGuard() if "lazy" in OPTIONS else nullcontext():
        model = Net()
    rate = 0.06 if IS_NEW and "other-rate" in OPTIONS else 0.05
    optimizer = paddle.optimizer.SGD(rate, parameters=model.parameters())
    return auto.Engine(model, nn.MSELoss(), optimizer, strategy=strategy)


engine = new_engine()
if "resume" in OPTIONS and os.path.exists("output/last_dist0.pdparams"):
    engine.load("output/last", load_optimizer=False)
if "own-loop" in OPTIONS:
    loader = engine.dataloader(Data(), batch_size=4, shuffle=True, num_workers=1, mode="train")
    for batch in loader:
        engine.run(batch, mode="train")
else:
    engine.fit(Data(), batch_size=4, epochs=2, steps_per_epoch=4, verbose=0)
if "second-engine" in OPTIONS:
    with paddle.utils.unique_name.guard("" if "same-names" in OPTIONS else "second"):
        engine = new_engine()
    engine.fit(Data(), batch_size=4, verbose=0)
if "evaluate" in OPTIONS:
    engine.evaluate(Data(), batch_size=4, steps=2, verbose=0)
    engine.predict(Data(), batch_size=4, steps=2, verbose=0)
if "resume" in OPTIONS:
    engine.save("output/last")
