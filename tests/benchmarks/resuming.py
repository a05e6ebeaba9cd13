"""A trainer's resume and `save`, beside their peers. Run with `make bench-resume`; see docs/benchmarks.md."""

import argparse
import hashlib
import os
import shutil
import tempfile
import time
import warnings
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from tests.processes import in_new_process, memory_mb, reset_peak_memory

SHAPE = {"vocab_size": 8000, "hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 8}
STEP = "checkpoint-1"
IS_FORMERS = find_spec("paddleformers") is not None


def _job():
    warnings.simplefilter("ignore")
    from tests.integrations.runs import DEFAULT_FORMAT, FORMERS, Job, library

    # PaddleNLP's best is its unified format.
    return Job({"max_steps": 3} | (DEFAULT_FORMAT if FORMERS else {}), model=SHAPE, kind=library.Trainer)


def _files(output):
    return [path for path in (output / STEP).rglob("*") if path.is_file()]


def _clock():
    from tests.integrations.runs import library

    class Clock(library.TrainerCallback):
        def __init__(self):
            self.steps_begun, self.updates, self.peaks = [], [], []

        def on_step_begin(self, *arguments, **named):
            self.steps_begun.append(time.perf_counter())

        def on_optimizer_begin(self, *arguments, **named):
            self.updates.append(-time.perf_counter())

        def on_optimizer_end(self, *arguments, **named):
            self.updates[-1] += time.perf_counter()
            self.peaks.append(memory_mb("VmHWM"))

    return Clock()


def write_checkpoint(output):
    _job().ours(output)
    for later in "checkpoint-2", "checkpoint-3":
        shutil.rmtree(output / later)


def resume(output, cold, threads=None, newest=False):
    """Seconds to the first step, and those plus what the first update takes beyond the second.

    The upstream trainer only stores the moments, and moves them into the optimizer during that update.
    """
    import paddle_ucx as ucx
    from paddle_ucx.backend import flex
    from tests.state.jobs import weights

    trainer = _job().trainer(output, seed=8, save_strategy="no")
    trainer.add_callback(clock := _clock())
    trainer.create_optimizer_and_scheduler(trainer.args.max_steps)
    if threads:
        os.environ["LOAD_STATE_DICT_THREAD_NUM"] = str(threads)
    else:
        ucx.attach(trainer)
    for path in _files(output):
        with path.open("rb") as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.read(1 << 20):
                pass
    before, started = reset_peak_memory(), time.perf_counter()
    # PaddleFormers alone cannot resume on one device, unless it finds fleet's groups.
    with flex.without_fleet(trainer.optimizer) if threads and IS_FORMERS else nullcontext():
        trainer.train(resume_from_checkpoint=newest or str(output / STEP))
    result = [array.tobytes()[:4096] for array in weights(trainer.model).values()]
    ready = clock.steps_begun[0] - started
    return ready, ready + clock.updates[0] - clock.updates[1], [peak - before for peak in clock.peaks], result


def save(output, peer):
    from safetensors.numpy import save_file

    import paddle_ucx as ucx
    from paddle_ucx.backend.tensors import memory_of
    from paddle_ucx.storage import sync

    trainer = _job().trainer(output / "unused")
    trainer.create_optimizer_and_scheduler(2)
    ucx.resume(output / STEP, trainer.model, trainer.optimizer)
    moments = {key: value for key, value in trainer.optimizer.state_dict().items() if key != "LR_Scheduler"}
    # The peer gets views of the tensors, so it copies no more than we do.
    parts = [
        {key: memory_of(tensor).array() for key, tensor in part.items()}
        for part in (trainer.model.state_dict(), moments)
    ]
    folder = output / "saved"
    os.sync()
    before, started = reset_peak_memory(), time.perf_counter()
    if peer:
        folder.mkdir()
        for number, part in enumerate(parts):
            save_file(part, folder / f"{number}.safetensors")
        for path in *folder.iterdir(), folder, output:
            sync(path)
    else:
        ucx.save(folder, trainer.model, trainer.optimizer)
    seconds, extra = time.perf_counter() - started, memory_mb("VmHWM") - before
    shutil.rmtree(folder)
    return seconds, seconds, [extra], None


def digest(contender):
    """Of 1 GB of frozen weights. `in all` adds what ten saves spend on them."""
    import numpy as np
    import paddle
    from xxhash import xxh3_64

    from paddle_ucx.backend.tensors import memory_of
    from paddle_ucx.state.frozen import FrozenWeights

    bits = np.random.default_rng(0).integers(0, 2**14, (1024, 2048), "uint16")
    frozen = {f"w{number}": paddle.to_tensor(bits + np.uint16(number)) for number in range(256)}  # bfloat16
    known, model = FrozenWeights(), paddle.nn.Layer()
    before, started = reset_peak_memory(), time.perf_counter()
    if contender == "ours":
        known.take(model, frozen)
    else:
        for weight in frozen.values():
            state = xxh3_64() if contender == "xxh3" else hashlib.sha256()
            state.update(memory_of(weight).array().view("uint8"))
    once = time.perf_counter() - started
    for _ in range(10 * (contender == "ours")):
        known.update(frozen)
    return once, time.perf_counter() - started, [memory_mb("VmHWM") - before], None


def compare(title, function, contenders, repeats):
    """The contenders take turns, and the first round is not counted."""
    runs = {label: [] for label in contenders}
    for _ in range(repeats + 1):
        for label, arguments in contenders.items():
            runs[label].append(in_new_process(function, *arguments))
    results = [result for measurements in runs.values() for *_, result in measurements]
    assert all(result == results[0] for result in results), "the contenders ended with different weights"
    print(f"\n{title}\n{'':20}{'until it continues':>28}{'in all':>28}{'extra peak MB, by step':>24}")
    firsts = None
    for label, measurements in runs.items():
        *timings, peaks, _ = zip(*measurements[1:], strict=True)
        firsts = firsts or list(map(median, timings))
        cells = [
            f"{median(times) * 1e3:.0f} ms ({min(times) * 1e3:.0f}-{max(times) * 1e3:.0f}) "
            f"{median(times) / first:.2f}x"
            for times, first in zip(timings, firsts, strict=True)
        ]
        memory = ", ".join(f"{median(step):.0f}" for step in zip(*peaks, strict=True))
        print(f"{label:20}{cells[0]:>28}{cells[1]:>28}{memory:>24}", flush=True)


def main():
    cases = ["warm", "cold", "save", "digest"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="where to write 3 GB; it must be on a disk")
    arguments = parser.parse_args()
    if "digest" in arguments.only:
        arguments.only.remove("digest")
        contenders = {"paddle-ucx": ("ours",), "xxh3, 1 thread": ("xxh3",), "sha256, 1 thread": ("sha256",)}
        compare("digest of frozen weights, 1.07 GB", digest, contenders, arguments.repeats)
    if not arguments.only:
        return
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        output = Path(folder)
        in_new_process(write_checkpoint, output)
        size = f"{sum(path.stat().st_size for path in _files(output)) / 1e9:.2f} GB"
        for case in arguments.only:
            if case == "save":
                contenders = {"ucx.save": (output, False), "safetensors + fsync": (output, True)}
                compare(f"save, {size}", save, contenders, arguments.repeats)
                continue
            common = output, case == "cold"
            contenders = {"attached, by path": common, "attached, by True": (*common, None, True)}
            counts = [1] if IS_FORMERS else [1, 2, 4]  # Paddle's flex loader has no such setting
            contenders |= {f"upstream, {count} threads": (*common, count) for count in counts}
            compare(f"resume, {case}, {size}", resume, contenders, arguments.repeats)


if __name__ == "__main__":
    main()
