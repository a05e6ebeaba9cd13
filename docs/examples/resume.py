"""Interrupt a training loop, resume it, and compare it with one that ran through."""

import tempfile
from pathlib import Path

import paddle
from paddle import nn

import paddle_ucx as ucx


def train(output: Path, last_step: int) -> list[float]:
    paddle.seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.2), nn.Linear(32, 8))
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.01, 30)
    optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters())

    losses = []
    if checkpoint := ucx.latest(output):
        losses = ucx.resume(checkpoint, model, optimizer)["losses"]
        print(f"resumed from {checkpoint.name}")
    for step in range(len(losses) + 1, last_step + 1):
        inputs = paddle.randn([16, 8])
        loss = (model(inputs) - inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        losses.append(loss.item())
        if step % 10 == 0:
            ucx.save(output / f"checkpoint-{step}", model, optimizer, extra={"losses": losses})
    return losses


with tempfile.TemporaryDirectory() as folder:
    baseline = train(Path(folder, "baseline"), 30)
    train(Path(folder, "interrupted"), 17)
    if train(Path(folder, "interrupted"), 30) != baseline:
        raise SystemExit("the losses differ")
    print("all 30 losses are bit-equal to those of an uninterrupted run")
