"""One rank of the pipeline benchmarks. Usage: pipeline_rank.py sleeping|computing REPEATS RESULT_FILE"""

import json
import sys
import threading
import time
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.base import core
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, pipeline_parallel
from paddle.distributed.fleet.meta_parallel.zero_bubble_utils import WeightGradStore

import paddle_ucx as ucx
from paddle_ucx.pipeline.schedule.costs import CostModel
from tests.benchmarks import fleet_on_gloo
from tests.benchmarks.pipelines import COMPUTING, LIMITED, LINKS, MAX_ACTIVATIONS, SLEEPING

HELD = []


class Link:
    """A slow link: both ends of every send sleep once the bytes have crossed, in every contender alike."""

    costs = CostModel(0, 0, 0, 0)
    turns = defaultdict(threading.Lock)  # noqa: RUF012

    @classmethod
    def install(cls):
        ranks_of = {}

        def slowed(verb, move):
            def call(group, *arguments):
                task = move(group, *arguments)
                if cls.costs.transfer:
                    if id(group) not in ranks_of:
                        known = paddle.distributed.collective._group_map.values()
                        ranks_of[id(group)] = next(
                            tuple(wrapper.ranks) for wrapper in known if wrapper._pg is group
                        )
                    with cls.turns[verb, ranks_of[id(group)]] if cls.costs.shared_link else nullcontext():
                        time.sleep(cls.costs.transfer / 1000)
                return task

            return call

        for verb in "send", "recv":
            setattr(core.ProcessGroup, verb, slowed(verb, getattr(core.ProcessGroup, verb)))


def nap():
    time.sleep(SLEEPING["pass_ms"] / 1000)


class Sleep(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        nap()
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        nap()
        WeightGradStore.put(nap) if WeightGradStore.enabled else nap()
        return gradient


def unwrapped(given):
    """Paddle's DualPipeV puts a stage's input in a list."""
    return given[0] if isinstance(given, list) else given


class SleepingStage(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        return Sleep.apply(self.linear(unwrapped(x)))


class ComputingStage(nn.Layer):
    def __init__(self):
        super().__init__()
        width = COMPUTING["width"]
        self.block = nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0, normalize_before=True)

    def forward(self, x):
        return self.block(x)


def squared_error(outputs, targets):
    return ((unwrapped(outputs) - targets) ** 2).mean()


def contenders(strategy, stage_class, names):
    hcg = fleet.get_hybrid_communicate_group()
    interleaved = {"num_virtual_pipeline_stages": 2, "seg_method": f"layer:{stage_class.__name__}"}
    v_shaped = {"use_dualpipev": True}

    def fleets(schedule):
        return lambda layers: schedule(layers, hcg, strategy)

    kinds = {
        "Paddle's 1F1B": ({}, fleets(meta_parallel.PipelineParallel)),
        "Paddle's interleaved": (interleaved, fleets(meta_parallel.PipelineParallelWithInterleave)),
        "Paddle's DualPipeV": (v_shaped, fleets(meta_parallel.DualPipeVParallel)),
        "ours, no early send": (v_shaped, lambda layers: ucx.pipeline.distributed_model(layers, False)),
        "ours": (v_shaped, ucx.pipeline.distributed_model),
        LIMITED: (v_shaped, partial(ucx.pipeline.distributed_model, max_activations=MAX_ACTIVATIONS)),
    }
    for name in names or kinds:
        stages = [LayerDesc(stage_class) for _ in range(2 * hcg.get_pipe_parallel_world_size())]
        layers = PipelineLayer(stages, topology=hcg.topology(), loss_fn=squared_error, **kinds[name][0])
        optimizer = paddle.optimizer.SGD(1e-3, parameters=layers.parameters())
        yield name, (kinds[name][1](layers), fleet.distributed_optimizer(optimizer))


def allocated():
    return core.host_memory_stat_current_value("Allocated", 0)


def measured_step(model, optimizer, data):
    """Bytes are counted above those at rest: what is held after a forward pass, and the peak within them."""
    paddle.distributed.barrier()
    core.host_memory_stat_reset_peak_value("Allocated", 0)
    HELD.clear()
    at_rest, started = allocated(), time.perf_counter()
    loss = model.train_batch(data, optimizer)
    paddle.distributed.barrier()
    return {
        "ms": 1000 * (time.perf_counter() - started),
        "loss": loss.item(),
        "held": max(HELD, default=0) - at_rest,
        "peak": core.host_memory_stat_peak_value("Allocated", 0) - at_rest,
    }


def bytes_of_one_stage(inputs):
    """What one stage holds after a forward pass in plain Paddle, with its input and output."""
    stage, before = ComputingStage(), allocated()
    x = inputs.clone()
    x.stop_gradient = False
    outputs = stage(x)
    held = allocated() - before
    del outputs
    return held


def real_costs(link):
    """What a stage in plain Paddle and a lone message take here, on all ranks at once, with no schedule."""
    stage, x, rank = SleepingStage(), paddle.ones([2, 16]), paddle.distributed.get_rank()
    group, moments = fleet.get_hybrid_communicate_group().get_pipe_parallel_group().process_group, []
    Link.costs, WeightGradStore.enabled = link, True
    for _ in range(20):
        moments.append([time.perf_counter()])
        outputs = stage(x)
        moments[-1].append(time.perf_counter())
        paddle.autograd.backward(outputs, x)
        moments[-1].append(time.perf_counter())
        WeightGradStore.cache.pop()()
        moments[-1].append(time.perf_counter())
        for verb in ("send", "recv") if rank % 2 else ("recv", "send"):
            getattr(group, verb)(x, rank ^ 1).wait()
        moments[-1].append(time.perf_counter())
    WeightGradStore.enabled = False
    *passes, there_and_back = 1000 * np.median(np.diff(moments), axis=0)
    return [*passes, there_and_back / 2]


def main(kind, repeats, result_file):
    settings = SLEEPING if kind == "sleeping" else COMPUTING
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "pp_degree": settings["ranks"]}
    strategy.pipeline_configs = {"accumulate_steps": settings["micro_batches"], "micro_batch_size": 2}
    ucx.pipeline.init(strategy, log_level="ERROR")
    fleet_on_gloo.install(fleet.get_hybrid_communicate_group().get_pipe_parallel_group())
    paddle.seed(0)
    data = [paddle.randn([2 * settings["micro_batches"], *settings["sample"]]) for _ in range(2)]
    if kind == "sleeping":
        Link.install()
        links, build = LINKS, partial(contenders, strategy, SleepingStage, None)
    else:
        end = pipeline_parallel.PipelineParallelMicroStepLocations.FORWARD_END
        pipeline_parallel.register_global_pipeline_parallel_hook(end, lambda **_: HELD.append(allocated()))
        links = {"loopback": Link.costs}
        build = partial(contenders, strategy, ComputingStage, ["Paddle's 1F1B", "ours"])

    models = {link: dict(build()) for link in links}  # since the first step measures the link
    for link, Link.costs in links.items():
        for model in models[link].values():
            measured_step(*model, data)
    steps = defaultdict(lambda: defaultdict(list))
    for _ in range(int(repeats)):  # in rounds, so that a slow spell does not fall on one contender
        for link, Link.costs in links.items():
            for name, model in models[link].items():
                steps[name][link].append(measured_step(*model, data))
    result = {"steps": steps}
    if kind == "sleeping":
        result["costs"] = {name: real_costs(link) for name, link in links.items()}
        result["executor_costs"] = {
            name: list(map(np.median, models[name][LIMITED][0]._costs[:4])) for name in links
        }
    else:
        result["stage_bytes"] = bytes_of_one_stage(data[0][:2])
    Path(f"{result_file}.{paddle.distributed.get_rank()}").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
