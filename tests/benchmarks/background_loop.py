"""One contender of `background_saves` in a loop of its own. It prints its measurements as JSON."""

import json
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

WEIGHTS, SHAPE = 28, (2048, 2048)  # with two moments each, 1.41 GB
STEP_SECONDS, WARM_UP = 0.5, 2


class Ours:
    def __init__(self, name, folder, stack):
        import paddle

        import paddle_ucx as ucx
        from paddle_ucx.backend import optimizers, tensors

        self.name, self.ucx, self.small, self.future = name, ucx, paddle.ones([8]), None
        self.model = paddle.nn.ParameterList(
            [paddle.create_parameter(SHAPE, "float32") for _ in range(WEIGHTS)]
        )
        self.optimizer = paddle.optimizer.AdamW(parameters=self.model.parameters())
        sum(weight.square().sum() for weight in self.model).backward()
        self.optimizer.step()
        self.optimizer.clear_grad(set_to_zero=False)
        if name == "Checkpointer":
            self.checkpoints = stack.enter_context(ucx.Checkpointer(folder, self.model, self.optimizer))
        if name == "bare copy":
            held = [*self.model.parameters(), *optimizers.tensors_of(self.optimizer)]
            self.sources = [tensors.memory_of(tensor).array() for tensor in held]
            self.buffers = [np.ones_like(source) for source in self.sources]
            self.pool = stack.enter_context(ThreadPoolExecutor(os.cpu_count()))

    def save(self, path, step):
        from paddle_ucx.state import in_flight

        if self.name == "bare copy":
            list(self.pool.map(np.copyto, self.buffers, self.sources))
        elif self.name == "Checkpointer":
            self.checkpoints.save(step)
        else:
            self.ucx.save(path, self.model, self.optimizer, background=self.name.endswith("background"))
        self.future = in_flight._last

    def update(self):
        """Of one weight, since a device would not use the host's cores for it."""
        self.model[0].detach().scale_(0.999)


class Torch:
    def __init__(self, name, folder, stack):
        import torch
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

        self.checkpoint, self.small, self.future, self.staging = checkpoint, torch.ones(8), None, None
        self.state = {f"t{number}": torch.rand(SHAPE) for number in range(3 * WEIGHTS)}
        self.stager = None
        if name != "torch async_save":
            # Pinned memory and non-blocking copies need an accelerator.
            self.stager = DefaultStager(StagingOptions(False, False, name.endswith("overlapped"), False))
            stack.callback(self.stager.close)

    def save(self, path, step):
        result = self.checkpoint.async_save(
            self.state, checkpoint_id=path, async_stager=self.stager, no_dist=True
        )
        self.future = getattr(result, "upload_completion", result)
        self.staging = getattr(result, "staging_completion", None)

    def update(self):
        if self.staging:
            self.staging.result()
        self.state["t0"].mul_(0.999)


def timed(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def measure(name, kind, saves, folder):
    """A step waits for its device, or launches small operators from Python all the time."""

    def launch(count):
        for _ in range(count):
            job.small + job.small

    def step():
        time.sleep(STEP_SECONDS) if kind == "waiting" else launch(launches)
        job.update()

    columns = {"pause, ms": [], "lost, ms": [], "steps during the write, %": [], "until written, s": []}
    with ExitStack() as stack:
        job = (Torch if name.startswith("torch") else Ours)(name, folder, stack)
        launches = int(20_000 * STEP_SECONDS / min(timed(launch, 20_000) for _ in range(3)))
        for number in range(1, WARM_UP + saves + 1):
            usual, started = median(timed(step) for _ in range(3)), time.perf_counter()
            pause = timed(job.save, path := folder / f"checkpoint-{number}", number)
            steps, ends = [], []
            if job.future:
                job.future.add_done_callback(lambda _, ends=ends: ends.append(time.perf_counter()))
            while job.future and not (steps and job.future.done()):
                steps.append(timed(step))
            if number > WARM_UP:
                columns["pause, ms"].append(1000 * pause)
                columns["lost, ms"].append(1000 * (pause + sum(steps) - usual * len(steps)))
                if job.future:
                    job.future.result()
                    columns["steps during the write, %"].append(100 * (sum(steps) / len(steps) / usual - 1))
                    columns["until written, s"].append(ends[0] - started)
            shutil.rmtree(path, ignore_errors=True)
            os.sync()
    return columns


def agreeing(folder):
    import paddle

    import paddle_ucx as ucx

    paddle.distributed.init_parallel_env()
    model = paddle.nn.Sequential(*(paddle.nn.Linear(64, 64) for _ in range(100)))
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    with ucx.Checkpointer(
        Path(folder, "output"), model, optimizer, every=10**6, every_seconds=3600
    ) as checkpoints:
        steps, calls = [], []
        for number in range(1, 4001):
            steps.append(timed(lambda: (model(paddle.ones([8, 64])).sum().backward(), optimizer.step())))
            calls.append(timed(checkpoints.step, number))
    # At first it notes every step for an evaluation, and later as many as its share of the time allows.
    first, share = median(calls[:100]), sum(calls[2000:]) / sum(steps[2000:])
    print(
        f"Checkpointer.step, 2 ranks: {min(calls) * 1e6:.0f} us alone, {first * 1e6:.0f} us if it notes the "
        f"step, and {share:.2%} of 2,000 steps of {median(steps) * 1e3:.1f} ms"
    )


if __name__ == "__main__":
    if sys.argv[1] == "agreeing":
        agreeing(sys.argv[2])
    else:
        print(json.dumps(measure(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))))
