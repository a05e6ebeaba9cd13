"""Interrupt a training loop, resume it, and compare it with one that ran through."""

import tempfile
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

import paddle_ucx as ucx


class Noisy(paddle.io.Dataset):
    """A dataset with random augmentation."""

    def __len__(self) -> int:
        return 100

    def __getitem__(self, index: int) -> np.ndarray:
        return np.random.normal(index / 100, size=8).astype("float32")


def train(output: Path, last_step: int) -> list[float]:
    paddle.seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.2), nn.Linear(32, 8))
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.01, 30)
    optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters())
    loader = ucx.DataLoader(Noisy(), batch_size=16, shuffle=True)

    losses, state = [], {"data": loader}
    if checkpoint := ucx.latest(output):
        losses = ucx.resume(checkpoint, model, optimizer, state=state)["losses"]
        print(f"resumed from {checkpoint.name}")
    while True:
        for inputs in loader:
            loss = (model(inputs) - inputs).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            schedule.step()
            losses.append(loss.item())
            if (step := len(losses)) % 10 == 0:
                ucx.save(output / f"checkpoint-{step}", model, optimizer, {"losses": losses}, state=state)
            if step == last_step:
                return losses


with tempfile.TemporaryDirectory() as folder:
    baseline = train(Path(folder, "baseline"), 30)
    train(Path(folder, "interrupted"), 17)
    if train(Path(folder, "interrupted"), 30) != baseline:
        raise SystemExit("the losses differ")
    print("all 30 losses are bit-equal to those of an uninterrupted run")
