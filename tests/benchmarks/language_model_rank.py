"""One of two ranks on which PaddleNLP's Qwen2 trains under each schedule and cut.

Usage: language_model_rank.py VOCABULARY REPEATS RESULT_FILE
"""

import json
import sys
import time
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddlenlp.transformers import Qwen2Config, Qwen2ForCausalLMPipe

import paddle_ucx as ucx
from paddle_ucx._util import patching
from tests.benchmarks import fleet_on_gloo
from tests.benchmarks.pipeline_rank import measured_step
from tests.benchmarks.pipelines import LANGUAGE_MODEL
from tests.integrations.pipelines import with_known_weights


def cut_at(index):
    def initialize(original, **named):
        original(**named | {"seg_method": [0, index]})

    return patching.wrapped(PipelineLayer, __init__=initialize)


def contenders(sample):
    """Each one's name, the context in which it is built, and its `max_activations`."""
    yield "1F1B, its default cut", nullcontext(), None
    middle = LANGUAGE_MODEL["config"]["num_hidden_layers"] // 2
    for more in range(1, 5):
        yield f"1F1B, {more} more on the first rank", cut_at(1 + middle + more), None
    yield "ours, even cut", ucx.pipeline.use_dualpipev(), None
    yield "ours, measured cut", ucx.pipeline.use_dualpipev(sample=sample), None
    yield (
        "ours, measured cut, max_activations=8",
        ucx.pipeline.use_dualpipev(sample=sample, max_activations=8),
        8,
    )


def main(words, repeats, result_file):
    count, config = LANGUAGE_MODEL["micro_batches"], LANGUAGE_MODEL["config"] | {"vocab_size": int(words)}
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "pp_degree": 2}
    strategy.pipeline_configs = {"accumulate_steps": count, "micro_batch_size": 1}
    ucx.pipeline.init(strategy, log_level="ERROR")
    fleet_on_gloo.install(fleet.get_hybrid_communicate_group().get_pipe_parallel_group())
    paddle.seed(0)
    data = [paddle.randint(0, config["vocab_size"], [count, LANGUAGE_MODEL["tokens"]]) for _ in range(2)]
    models, result = {}, defaultdict(dict)
    for name, building, limit in contenders([part[:1] for part in data]):
        started = time.perf_counter()
        with building:
            layers = Qwen2ForCausalLMPipe(Qwen2Config(**config))
        result["built_in"][name], result["cuts"][name] = time.perf_counter() - started, layers.segment_parts
        optimizer = paddle.optimizer.SGD(1e-3, parameters=with_known_weights(layers).parameters())
        is_ours = name.startswith("ours")
        model = (
            ucx.pipeline.distributed_model(layers, max_activations=limit)
            if is_ours
            else fleet.distributed_model(layers)
        )
        models[name] = model, fleet.distributed_optimizer(optimizer)
        measured_step(*models[name], data)
    for _ in range(int(repeats)):
        for name, model in models.items():
            result["steps"].setdefault(name, {"loopback": []})["loopback"].append(measured_step(*model, data))
    Path(f"{result_file}.{paddle.distributed.get_rank()}").write_text(json.dumps(result))


main(*sys.argv[1:])
