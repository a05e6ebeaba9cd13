"""One rank of the overlap protocol's benchmark. Usage: protocol_rank.py REPEATS RESULT_FILE"""

import json
import sys
import time
from collections import defaultdict
from math import isclose
from pathlib import Path

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc

import paddle_ucx as ucx
from tests.benchmarks.pipelines import PROTOCOL
from tests.pipeline import comparing
from tests.pipeline.back_ends import back_end
from tests.pipeline.models import vectors
from tests.pipeline.overlap_model import Block, Costs, Loss, Model
from tests.plugin_device import timing


def contender(**options):
    # As in the benchmark on gloo, the three passes cost the same, and all of dW comes after dX.
    full, half = PROTOCOL["pass_ms"], PROTOCOL["pass_ms"] / 2
    attention, experts = Costs(half, half, full), Costs(half, half, 0)
    stages = [LayerDesc(Block, attention, experts) for _ in range(comparing.stage_count())]
    layers = comparing.v_shaped(stages, Loss(), Model)
    model = ucx.pipeline.distributed_model(layers, **options)
    model.accumulate_steps = PROTOCOL["micro_batches"]
    return model, fleet.distributed_optimizer(paddle.optimizer.SGD(1e-3, parameters=layers.parameters()))


def measured_step(model, optimizer, data):
    paddle.distributed.barrier()
    started = time.perf_counter()
    loss = model.train_batch(iter(data), optimizer)
    paddle.device.synchronize()
    paddle.distributed.barrier()
    return 1000 * (time.perf_counter() - started), loss.item()


def main(repeats, result_file):
    comparing.start()
    data = list(vectors(0, PROTOCOL["micro_batches"]))
    steps = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for name in "nccl", "hccl", "cncl":
        with back_end(name):
            models = {"on": contender(), "off": contender(early_send=False)}
            for model in models.values():
                measured_step(*model, data)
            for link_ms in PROTOCOL["link_ms"] * int(repeats):
                with timing.link_time(link_ms):
                    results = {label: measured_step(*model, data) for label, model in models.items()}
                assert isclose(results["on"][1], results["off"][1], rel_tol=1e-5), results
                for label, (took, _) in results.items():
                    steps[name][link_ms][label].append(took)
    if paddle.distributed.get_rank() == 0:
        Path(result_file).write_text(json.dumps(steps))


main(*sys.argv[1:])
