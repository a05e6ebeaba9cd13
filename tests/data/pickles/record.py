"""Saves a model in each protocol, and its optimizer: record.py FOLDER."""

import sys

import numpy as np
import paddle

folder = sys.argv[1]
paddle.seed(0)
model = paddle.nn.Sequential(paddle.nn.Linear(3, 4), paddle.nn.BatchNorm1D(4))
optimizer = paddle.optimizer.AdamW(paddle.optimizer.lr.StepDecay(0.1, 2), parameters=model.parameters())
model(paddle.randn([5, 3])).square().sum().backward()
optimizer.step()
for protocol in 2, 3, 4:
    paddle.save(model.state_dict(), f"{folder}/protocol{protocol}.pdparams", protocol=protocol)
state = optimizer.state_dict()
masters = {parameter.name: parameter.clone().detach() for parameter in model[0].parameters()}
paddle.save(state | {"master_weights": masters}, f"{folder}/optimizer.pdopt")
for part, tensors in ("model", model.state_dict()), ("optimizer", state), ("master_weights", masters):
    np.savez(f"{folder}/{part}.npz", **{key: value.numpy() for key, value in tensors.items() if key != "LR_Scheduler"})
