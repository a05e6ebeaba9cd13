"""The checks of `doctor` that the ranks of a job make together, on their process groups."""

import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from math import ceil

import numpy as np

from paddle_ucx import pipeline
from paddle_ucx.backend import doctor_workloads, groups, places, ranks
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.cli.outcomes import Outcome, require
from paddle_ucx.distributed.coordinator import current_coordinator

_TASK = "doctor"
_WIDTH, _ROWS, _STEPS, _RATE = 64, 8, 3, 0.5
_REDUCED_ELEMENTS = 1 << 18
# Wide enough for matmuls in TF32, and far below what a lost gradient changes.
_LOSS_TOLERANCE, _UPDATE_TOLERANCE = 2e-3, 2e-2

_MESSAGE_BYTES = 16 << 20
_SHORTEST_SECONDS = 0.05  # of what is timed, so that the host's overhead is small beside it
_MATMUL_SECONDS, _WIDTHS = 0.001, (128, 256, 512, 1024, 2048, 4096)
_REPEATS = 5


def _degrees() -> tuple[int, int]:
    """pp_degree and mp_degree. The CPU lacks the operators of tensor parallelism."""
    size = ranks.world_size()
    shards = 2 if size % 4 == 0 and places.current_device() != places.HOST else 1
    return next(stages for stages in range(2, size + 1) if size // shards % stages == 0), shards


def _micro_batches() -> int:
    return 4 * _degrees()[0]


@cache
def _start() -> None:
    pipeline.init(doctor_workloads.strategy(*_degrees(), _micro_batches(), _ROWS), log_level="WARNING")


def check_all_reduce() -> Outcome:
    _start()
    _begin_all_reduce()()
    return {"ok": True, "detail": f"the sum is right, on {groups.backend()}", "backend": groups.backend()}


def _begin_all_reduce() -> Callable[[], None]:
    """Returns a function that waits for the sum and checks it."""
    pattern, size = np.arange(_REDUCED_ELEMENTS, dtype=np.float32) % 7, ranks.world_size()
    tensor = doctor_workloads.to_device(pattern + ranks.rank() % 5)
    wait = doctor_workloads.begin_all_reduce(tensor)

    def check() -> None:
        wait()
        expected = size * pattern + sum(rank % 5 for rank in range(size))
        require(np.array_equal(tensor.numpy(), expected), "an all-reduce gave a wrong sum")

    return check


def check_pipeline() -> str:
    _start()
    blocks, data = 2 * _degrees()[0], _data(_ROWS, _WIDTH)
    expected, reference = doctor_workloads.train_reference(blocks, _WIDTH, _RATE, data, _STEPS)
    layers = doctor_workloads.pipeline_layers(blocks, _WIDTH)
    model, optimizer = pipeline.distributed_model(layers), doctor_workloads.distributed_sgd(layers, _RATE)
    before, losses, sums = doctor_workloads.weights_of(layers), [], []
    for _ in range(_STEPS):
        # Every rank posts it before the step's first transfer, so any back end can keep the order.
        sums.append(_begin_all_reduce())
        losses.append(model.train_batch(data, optimizer).item())
    for check in sums:
        check()
    require(
        np.allclose(losses, expected, rtol=_LOSS_TOLERANCE, atol=0),
        f"the losses are {losses}, and in one process {expected}",
    )
    trained = doctor_workloads.weights_of(reference, as_shards=True)
    for number, weights in doctor_workloads.weights_of(layers).items():
        error, update = (np.linalg.norm(other - trained[number]) for other in (weights, before[number]))
        require(bool(error <= _UPDATE_TOLERANCE * update), "the trained weights differ from one process's")
    topology = " x ".join(f"{axis} {size}" for axis, size in ranks.topology())
    return f"{_STEPS} steps on {topology}, beside an all-reduce, give one process's losses and weights"


def check_overlap() -> Outcome:
    """A measurement, which fails only if it cannot be made."""
    _start()
    width = _width_that_keeps_busy()
    figures = _hidden_fraction(width) | _step_times(width)
    return {
        "ok": True,
        "detail": f"with {_MESSAGE_BYTES >> 20} MiB messages, and layers {width} wide",
        "figures": figures,
    }


def _width_that_keeps_busy() -> int:
    for width in _WIDTHS:
        if _matmul_seconds(width) >= _MATMUL_SECONDS:
            break
    return current_coordinator().reduce(_TASK, lambda: width, lambda widths: int(min(widths)))


def _matmul_seconds(width: int) -> float:
    matrix = doctor_workloads.to_device(np.ones((width, width), np.float32))
    return _fastest([partial(doctor_workloads.multiply, matrix, 4)], doctor_workloads.synchronize, 2)[0] / 4


def _hidden_fraction(width: int) -> dict[str, float]:
    """Times transfers alone, matmuls alone, and both at once. What the last saves on the sum was hidden."""
    link, matrix = (
        doctor_workloads.Link(_MESSAGE_BYTES),
        doctor_workloads.to_device(np.ones((width, width), np.float32)),
    )

    def run(messages: int, matmuls: int) -> None:
        wait = link.begin(messages)
        doctor_workloads.multiply(matrix, matmuls)
        wait()

    # Both ends of a link need the same number of messages. The matmuls take half as long again.
    [message_seconds] = _fastest([partial(run, 1, 0)], link.barrier, 2)
    wanted = ceil(_SHORTEST_SECONDS / message_seconds) if link.exists else 1
    messages = current_coordinator().reduce(_TASK, lambda: wanted, lambda counts: int(max(counts)))
    matmuls = ceil(_SHORTEST_SECONDS / _matmul_seconds(width))
    transfer, compute = _fastest([partial(run, messages, 0), partial(run, 0, matmuls)], link.barrier, 2)
    matmuls = ceil(1.5 * matmuls * transfer / compute)
    mixes = [partial(run, *counts) for counts in ((messages, 0), (0, matmuls), (messages, matmuls))]
    transfer, compute, both = _fastest(mixes, link.barrier, _REPEATS)
    if not link.exists:
        return {}
    return {
        "hidden_percent": 100 * min(1, max(0, (transfer + compute - both) / min(transfer, compute))),
        "transfer_ms": 1e3 * transfer,
        "compute_ms": 1e3 * compute,
        "both_ms": 1e3 * both,
        "link_gb_per_s": messages * _MESSAGE_BYTES / transfer / 1e9,
    }


def _step_times(width: int) -> dict[str, float]:
    data, steps = _data(width, width), []
    for early_send in True, False:
        layers = doctor_workloads.pipeline_layers(2 * _degrees()[0], width)
        model = pipeline.distributed_model(layers, early_send)
        model.micro_batch_size = width
        steps.append(partial(model.train_batch, data, doctor_workloads.distributed_sgd(layers, 0.0)))
    early, late = _fastest(steps, doctor_workloads.synchronize, 2)
    return {"step_ms_early_send": 1e3 * early, "step_ms_late_send": 1e3 * late}


def _fastest(works: Sequence[Callable[[], object]], prepare: Callable[[], None], repeats: int) -> list[float]:
    """Each one's seconds until the device is idle again. They take turns, after an uncounted round."""

    def seconds(work: Callable[[], object]) -> float:
        prepare()
        started = time.perf_counter()
        work()
        doctor_workloads.synchronize()
        return time.perf_counter() - started

    rounds = [list(map(seconds, works)) for _ in range(repeats + 1)]
    return list(map(min, zip(*rounds[1:], strict=True)))


def _data(rows: int, width: int) -> list[Tensor]:
    """Inputs and targets, the same on every replica."""
    inputs = np.random.default_rng(0).standard_normal((_micro_batches() * rows, width), np.float32)
    return [doctor_workloads.to_device(inputs), doctor_workloads.to_device(inputs / 2)]
