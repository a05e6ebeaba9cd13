"""Our DualPipeV against fleet's schedules: with simulated costs on 4 ranks, and real ones on 2.

Also a language model with a large vocabulary, the time that planning takes, and a model that overlaps two
passes itself, on the emulated MLU, with the early send and without.
"""

import argparse
import json
import tempfile
import time
from math import isclose
from pathlib import Path
from statistics import median

from paddle_ucx._util.console import print_table
from paddle_ucx.pipeline.schedule import baselines
from paddle_ucx.pipeline.schedule.comms import add_communication
from paddle_ucx.pipeline.schedule.costs import CostModel
from paddle_ucx.pipeline.schedule.dualpipev import dualpipev
from paddle_ucx.pipeline.schedule.partition import LayerCost, find_cut
from paddle_ucx.pipeline.schedule.planner import plan_step
from paddle_ucx.pipeline.schedule.simulate import peak_activations, simulate
from tests import plugin_device
from tests.pipeline.paddle_schedule import paddle_dualpipev
from tests.processes import launch

SLEEPING = {"ranks": 4, "micro_batches": 16, "sample": [16], "pass_ms": 10}
COMPUTING = {"ranks": 2, "micro_batches": 8, "sample": [128, 512], "width": 512}
LANGUAGE_MODEL = {"ranks": 2, "micro_batches": 16, "tokens": 128}
LANGUAGE_MODEL["config"] = {"hidden_size": 256, "intermediate_size": 896}
LANGUAGE_MODEL["config"] |= {"num_hidden_layers": 12, "num_attention_heads": 4, "num_key_value_heads": 1}
# With the first the head has 0.38 times the weights of all blocks, as in Qwen2-0.5B. The second is Llama's.
VOCABULARIES = 15_360, 32_000
MAX_ACTIVATIONS = 16
LIMITED = f"ours, max_activations={MAX_ACTIVATIONS}"
PROTOCOL = {"micro_batches": 16, "pass_ms": 20, "link_ms": [0, 20, 30, 40]}
LINKS = {f"{transfer} ms": CostModel(*[SLEEPING["pass_ms"]] * 3, transfer) for transfer in (0, 10, 20)}
LINKS["20 ms, shared"] = LINKS["20 ms"]._replace(shared_link=True)


def schedules(settings, costs=None):
    size = settings["ranks"], settings["micro_batches"]
    return {
        "Paddle's 1F1B": baselines.one_f_one_b(*size),
        "Paddle's interleaved": baselines.interleaved(*size),
        "Paddle's DualPipeV": paddle_dualpipev(*size),
        "ours, no early send": add_communication(dualpipev(*size, early_send=False)),
        "ours": add_communication(dualpipev(*size)),
        LIMITED: plan_step(*size, costs=costs, max_activations=MAX_ACTIVATIONS),
    }


def measure(name, *arguments, settings, repeats):
    """Each rank's results. The contenders must have trained alike."""
    with tempfile.TemporaryDirectory() as folder:
        script, result = Path(__file__).with_name(name), Path(folder, "result")
        options = {"logs": Path(folder, "logs"), "ranks": settings["ranks"], "env": {"OMP_NUM_THREADS": "1"}}
        launch(script, *arguments, repeats, result, **options, timeout=120 * repeats, launcher=True)
        results = [json.loads(Path(f"{result}.{rank}").read_text()) for rank in range(settings["ranks"])]
    losses = [list(by_link.values())[-1][-1]["loss"] for by_link in results[0]["steps"].values()]
    assert all(isclose(loss, losses[0], rel_tol=1e-4) for loss in losses), f"the losses differ: {losses}"
    return results


def milliseconds(steps):
    return median(step["ms"] for step in steps)


def sleeping(repeats):
    result = measure("pipeline_rank.py", "sleeping", settings=SLEEPING, repeats=repeats)[0]
    times = {
        name: {link: milliseconds(steps) for link, steps in by_link.items()}
        for name, by_link in result["steps"].items()
    }
    rows = [("ms a step (against ours)", *LINKS)]
    for name, by_link in times.items():
        rows.append(
            (name, *(f"{took:.0f} ({took / times['ours'][link]:.2f}x)" for link, took in by_link.items()))
        )
    print_table(rows)

    rows = [("the plan in ms, and the step above it: nominal costs; real ones", *LINKS)]
    for name in times:
        cells = []
        for link, nominal in LINKS.items():
            # Fleet has one communicator between two ranks.
            shared = nominal.shared_link or name.startswith("Paddle")
            both = (CostModel(*costs[:4], shared) for costs in (nominal, result["costs"][link]))
            plans = [simulate(schedules(SLEEPING, costs)[name], costs).duration for costs in both]
            cells.append("; ".join(f"{plan:.0f} {times[name][link] / plan - 1:+.1%}" for plan in plans))
        rows.append((name, *cells))
    for title, key in ("in plain Paddle", "costs"), ("in our executor", "executor_costs"):
        cells = (" ".join(f"{cost:.2f}" for cost in result[key][link]) for link in LINKS)
        rows.append((f"F, dX, dW, transfer {title}", *cells))
    print_table(rows)


def computing(repeats):
    results = measure("pipeline_rank.py", "computing", settings=COMPUTING, repeats=repeats)
    planned = schedules(COMPUTING)
    times = {name: milliseconds(by_link["loopback"]) for name, by_link in results[0]["steps"].items()}
    rows = [("", "ms a step", "against ours", "each rank's bound, in stages", "held", "peak")]
    for name, took in times.items():
        cells = [", ".join(str(peak_activations(actions)) for actions in planned[name].actions)]
        for figure in "held", "peak":
            most = (max(step[figure] for step in result["steps"][name]["loopback"]) for result in results)
            cells.append(", ".join(f"{nbytes / results[0]['stage_bytes']:.2f}" for nbytes in most))
        rows.append((name, f"{took:.0f}", f"{took / times['ours']:.2f}x", *cells))
    print_table(rows)
    print(f"One stage's activations: {results[0]['stage_bytes'] / 1e6:.1f} MB")


def language_model(repeats):
    for words in VOCABULARIES:
        result = measure("language_model_rank.py", words, settings=LANGUAGE_MODEL, repeats=repeats)[0]
        times = {name: milliseconds(by_link["loopback"]) for name, by_link in result["steps"].items()}
        rows = [(f"{words:,} words", "ms a step", "against ours", "cut", "built in, s")]
        for name, took in times.items():
            ratio, built_in = took / times["ours, measured cut"], result["built_in"][name]
            rows.append((name, f"{took:.0f}", f"{ratio:.2f}x", str(result["cuts"][name]), f"{built_in:.1f}"))
        print_table(rows)


def planning(_):
    """For 16 ranks and 128 micro-batches, with uneven costs and a model of 80 blocks."""
    times = tuple(10 + stage % 3 for stage in range(31))
    costs, block = CostModel(*[(*times, 25)] * 3, 20), LayerCost(4, 4, 4, 20, 10**8, 10**9)
    layers = [
        block._replace(forward=0.1, input_gradient=0),
        *[block] * 80,
        LayerCost(9, 9, 9, 0, 10**9, 10**9),
    ]
    calls = {
        "DualPipeV's order": lambda: plan_step(16, 128, on_device=True),
        "an order for max_activations=64": lambda: plan_step(
            16, 128, costs=costs, max_activations=64, on_device=True
        ),
        "the cut": lambda: find_cut(layers, 16, 128, memory_limit=8 * 10**10),
        "the cut for max_activations=64": lambda: find_cut(
            layers, 16, 128, max_activations=64, memory_limit=8 * 10**10
        ),
    }
    rows = [("planning", "s")]
    for name, call in calls.items():
        started = time.perf_counter()
        call()
        rows.append((name, f"{time.perf_counter() - started:.2f}"))
    print_table(rows)


def protocol(repeats):
    with tempfile.TemporaryDirectory() as folder:
        script, result = Path(__file__).with_name("protocol_rank.py"), Path(folder, "result")
        settings = plugin_device.with_devices(4) | plugin_device.COLLECTIVES | {"OMP_NUM_THREADS": "1"}
        options = {"logs": Path(folder, "logs"), "devices": "0,1,2,3", "env": settings}
        launch(script, repeats, result, **options, timeout=120 * repeats, launcher=True)
        steps = json.loads(result.read_text())
    rows = [("ms a step: early send on, off", *(f"{link} ms" for link in PROTOCOL["link_ms"]))]
    for back_end, by_link in steps.items():
        times = [[median(took) for took in both.values()] for both in by_link.values()]
        rows.append((back_end, *(f"{on:.0f}, {off:.0f} ({off / on:.2f}x)" for on, off in times)))
    print_table(rows)


if __name__ == "__main__":
    benchmarks = sleeping, computing, language_model, planning, protocol
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[benchmark.__name__ for benchmark in benchmarks])
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    for benchmark in benchmarks:
        if arguments.only in (None, benchmark.__name__):
            benchmark(arguments.repeats)
