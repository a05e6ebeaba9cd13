"""Prints a tensor-parallel weight, as this rank holds it at the start. 2.6 cannot train it on the CPU."""

import json
import os

import numpy as np
import paddle
from paddle.distributed.fleet import auto

paddle.seed(int.from_bytes(os.urandom(3), "big"))
paddle.enable_static()
model = paddle.nn.Linear(2, 4)
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
weight = model.weight
if paddle.__version__.startswith("2."):
    auto.shard_tensor(weight, auto.ProcessMesh([1, 0], dim_names=["mp"]), [None, "mp"])
    auto.Engine(model).prepare([paddle.static.InputSpec([1, 2], "float32", "x")], mode="predict")
    weight = paddle.static.global_scope().find_var(weight.name).get_tensor()
print("weight", json.dumps(np.array(weight).tolist()))
paddle.disable_static()
paddle.to_tensor(1.0, stop_gradient=False).backward()
