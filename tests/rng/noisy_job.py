"""Trains with `randn` and `multinomial` in each step, and prints the losses: ACTION FOLDER FIRST_IMPORT."""

import importlib
import json
import sys

action, folder, first_import = sys.argv[1:]
importlib.import_module(first_import)

import paddle  # noqa: E402

import paddle_ucx as ucx  # noqa: E402

STEPS, SAVED_STEP = 4, 2

paddle.seed(1)
model = paddle.nn.Linear(4, 4, paddle.nn.initializer.Normal())
optimizer = paddle.optimizer.SGD(0.1, model.parameters())
first_step = ucx.resume(folder, model, optimizer) if action == "resume" else 0
losses = []
for step in range(first_step, STEPS):
    if action == "save" and step == SAVED_STEP:
        ucx.save(folder, model, optimizer, step)
    logits = model(paddle.randn([8, 4]))
    labels = paddle.multinomial(paddle.nn.functional.softmax(logits))
    loss = paddle.nn.functional.cross_entropy(logits, labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    losses.append(loss.item())
print(json.dumps(losses))
