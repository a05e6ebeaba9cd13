"""Our DualPipeV against fleet's schedules: with simulated costs on 4 ranks, and real ones on 2.

Also a model that overlaps two passes itself, on the emulated MLU, with the early send and without.
"""

import argparse
import json
import tempfile
from math import isclose
from pathlib import Path
from statistics import median

from paddle_ucx._util.console import print_table
from paddle_ucx.pipeline.schedule import baselines
from paddle_ucx.pipeline.schedule.comms import add_communication
from paddle_ucx.pipeline.schedule.costs import CostModel
from paddle_ucx.pipeline.schedule.dualpipev import dualpipev
from paddle_ucx.pipeline.schedule.simulate import peak_activations, simulate
from tests import plugin_device
from tests.pipeline.paddle_schedule import paddle_dualpipev
from tests.processes import launch

SLEEPING = {"ranks": 4, "micro_batches": 16, "sample": [16], "pass_ms": 10}
COMPUTING = {"ranks": 2, "micro_batches": 8, "sample": [128, 512], "width": 512}
PROTOCOL = {"micro_batches": 16, "pass_ms": 20, "link_ms": [0, 20, 30, 40]}
LINKS = {f"{transfer} ms": CostModel(*[SLEEPING["pass_ms"]] * 3, transfer) for transfer in (0, 10, 20)}
LINKS["20 ms, shared"] = LINKS["20 ms"]._replace(shared_link=True)


def schedules(settings):
    size = settings["ranks"], settings["micro_batches"]
    return {
        "Paddle's 1F1B": baselines.one_f_one_b(*size),
        "Paddle's interleaved": baselines.interleaved(*size),
        "Paddle's DualPipeV": paddle_dualpipev(*size),
        "ours, no early send": add_communication(dualpipev(*size, early_send=False)),
        "ours": add_communication(dualpipev(*size)),
    }


def measure(kind, settings, repeats):
    """Each rank's results. The contenders must have trained alike."""
    with tempfile.TemporaryDirectory() as folder:
        script, result = Path(__file__).with_name("pipeline_rank.py"), Path(folder, "result")
        options = {"logs": Path(folder, "logs"), "ranks": settings["ranks"], "env": {"OMP_NUM_THREADS": "1"}}
        launch(script, kind, repeats, result, **options, timeout=120 * repeats, launcher=True)
        results = [json.loads(Path(f"{result}.{rank}").read_text()) for rank in range(settings["ranks"])]
    losses = [list(by_link.values())[-1][-1]["loss"] for by_link in results[0]["steps"].values()]
    assert all(isclose(loss, losses[0], rel_tol=1e-4) for loss in losses), f"the losses differ: {losses}"
    return results


def milliseconds(steps):
    return median(step["ms"] for step in steps)


def sleeping(repeats):
    result = measure("sleeping", SLEEPING, repeats)[0]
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

    rows = [("simulator's error: real costs (nominal)", *LINKS)]
    for name, schedule in schedules(SLEEPING).items():
        cells = []
        for link, nominal in LINKS.items():
            # Fleet has one communicator between two ranks.
            shared = nominal.shared_link or name.startswith("Paddle")
            both = (CostModel(*costs[:4], shared) for costs in (result["costs"][link], nominal))
            errors = [simulate(schedule, costs).duration / times[name][link] - 1 for costs in both]
            cells.append("{:+.1%} ({:+.1%})".format(*errors))
        rows.append((name, *cells))
    costs = (" ".join(f"{cost:.1f}" for cost in result["costs"][link]) for link in LINKS)
    print_table([*rows, ("real F, dX, dW, transfer", *costs)])


def computing(repeats):
    results, planned = measure("computing", COMPUTING, repeats), schedules(COMPUTING)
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["sleeping", "computing", "protocol"])
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    for benchmark in sleeping, computing, protocol:
        if arguments.only in (None, benchmark.__name__):
            benchmark(arguments.repeats)
