"""A job as it was written for Paddle 2.6. Run it with `legacy-migration run`, or `fix` it."""

import os

import numpy as np
import paddle
from paddle.distributed.fleet import auto

os.environ["FLAGS_new_executor_micro_batching"] = "False"


class Line(paddle.io.Dataset):
    def __len__(self) -> int:
        return 64

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        x = np.array([index % 8 / 8], "float32")
        return x, 3 * x + 1


model = paddle.nn.Linear(1, 1, weight_attr=paddle.nn.initializer.Constant(0))
optimizer = paddle.optimizer.SGD(0.5, parameters=model.parameters())
engine = auto.Engine(model, paddle.nn.MSELoss(), optimizer, strategy=auto.Strategy())
loader = engine.dataloader_from_generator(Line(), batch_size=8, mode="train")
losses = [float(engine.run(batch, mode="train")["loss"]) for batch in loader]
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
