"""A job that builds its own program, and never fetches its loss."""

import os
import sys

import numpy as np
import paddle

paddle.enable_static()
paddle.seed(int.from_bytes(os.urandom(3), "big"))
x, y = paddle.static.data("x", [4, 8]), paddle.static.data("y", [4, 1])
output = paddle.nn.Linear(16, 1)(paddle.tanh(paddle.static.nn.fc(x, 16)))
rate = 0.06 if sys.argv[1:] == ["other-rate"] and not paddle.__version__.startswith("2.") else 0.05
paddle.optimizer.SGD(rate).minimize(paddle.nn.functional.mse_loss(output, y))
executor = paddle.static.Executor(paddle.CPUPlace())
executor.run(paddle.static.default_startup_program())
for _ in range(3):
    feed = {"x": np.random.randn(4, 8).astype("float32"), "y": np.random.randn(4, 1).astype("float32")}
    assert executor.run(feed=feed) == []
paddle.static.save_inference_model("exported/model", [x], [output], executor)
paddle.static.load_inference_model("exported/model", executor)
