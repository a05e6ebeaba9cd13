"""One contender of `background_saves` in a library's trainer. Its `async_save` needs two ranks."""

import json
import sys
import time
from pathlib import Path
from statistics import median

import paddle

import paddle_ucx as ucx
from tests import gloo_support
from tests.benchmarks.resuming import SHAPE
from tests.integrations.runs import Job, Samples, library

EVERY, STEP_SECONDS, WARM_UP = 8, 1.0, 1


class OnDevice(library.Trainer):
    """After its first step it only waits, as for a device, and updates one weight."""

    def training_step(self, model, inputs):
        if not self.state.global_step:
            return super().training_step(model, inputs)
        self.optimizer.clear_grad(set_to_zero=False)
        time.sleep(STEP_SECONDS)
        (loss := self.model.parameters()[-2].mean()).backward()
        return loss.detach()


class Clock(library.TrainerCallback):
    def __init__(self):
        self.begins, self.ends = [], []

    def on_step_begin(self, *arguments, **named):
        self.begins.append(time.perf_counter())

    def on_step_end(self, *arguments, **named):
        self.ends.append(time.perf_counter())


def main(contender, saves, folder):
    gloo_support.enable_hybrid_parallel()
    saves, options = int(saves) + WARM_UP, "async_save" if contender.endswith("async_save") else ""
    arguments = {
        "max_steps": EVERY * (saves + 1) - 1,
        "save_steps": EVERY,
        "unified_checkpoint_config": options,
    }
    trainer = Job(arguments, lambda: Samples(400), SHAPE, OnDevice).trainer(Path(folder, "output"))
    trainer.add_callback(clock := Clock())
    if contender.startswith("attached"):
        ucx.attach(trainer, background=True)
    trainer.train()
    usual = median(
        later - begin for begin, later in zip(clock.begins[2:EVERY], clock.begins[3:EVERY], strict=False)
    )
    saved = [EVERY * number for number in range(WARM_UP + 1, saves + 1)]
    columns = {
        "pause, ms": [1000 * (clock.begins[step] - clock.ends[step - 1]) for step in saved],
        "lost, ms": [
            1000 * (clock.ends[step + EVERY - 2] - clock.ends[step - 1] - (EVERY - 1) * usual)
            for step in saved
        ],
    }
    if not paddle.distributed.get_rank():
        Path(folder, "result.json").write_text(json.dumps(columns))


if __name__ == "__main__":
    main(*sys.argv[1:])
