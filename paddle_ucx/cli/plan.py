"""Compare pipeline schedules for your costs, by simulation."""

import argparse
from pathlib import Path

from paddle_ucx._util.console import FINE, positive, print_json, print_line, print_table
from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.schedule import baselines
from paddle_ucx.pipeline.schedule.actions import Schedule
from paddle_ucx.pipeline.schedule.comms import add_communication
from paddle_ucx.pipeline.schedule.costs import CostModel
from paddle_ucx.pipeline.schedule.draw import draw
from paddle_ucx.pipeline.schedule.dualpipev import dualpipev
from paddle_ucx.pipeline.schedule.simulate import peak_activations, simulate

_MAX_PASSES = 16_384  # ranks times micro-batches
_MAX_RANKS = 64
_MAX_MS = 1e9
_TITLES = {
    "1f1b": "1F1B",
    "interleaved": "interleaved",
    "interleaved_overlapped": "interleaved, transfers overlapped",
    "dualpipev": "DualPipeV",
    "dualpipev_early_send": "DualPipeV, early send",
}


def _milliseconds(text: str) -> float:
    try:
        if 0 <= float(text) <= _MAX_MS:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of milliseconds from 0 to {_MAX_MS:g}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=positive, required=True, help="pp_degree")
    parser.add_argument("--micro-batches", type=positive, required=True, help="accumulate_steps")
    costs = parser.add_argument_group(
        "costs", "In ms, for one micro-batch in one stage: half of a rank's layers."
    )
    for name, default, meaning in (
        ("forward", 10.0, "the forward pass (default: 10)"),
        ("dx", None, "the input gradient (default: as forward)"),
        ("dw", None, "the weight gradients (default: as forward)"),
        ("transfer", 0.0, "one message to the next rank (default: 0)"),
    ):
        costs.add_argument(f"--{name}", type=_milliseconds, default=default, metavar="MS", help=meaning)
    costs.add_argument(
        "--shared-link", action="store_true", help="an activation and a gradient to one rank take turns"
    )
    parser.add_argument("--svg", type=Path, metavar="FILE", help="draw the timelines into this file")


def run(arguments: argparse.Namespace) -> int:
    ranks, count, forward = arguments.ranks, arguments.micro_batches, arguments.forward
    if not 2 <= ranks <= _MAX_RANKS or ranks * count > _MAX_PASSES:
        raise PipelineError(
            f"{ranks} ranks with {count} micro-batches",
            f"plan takes 2 to {_MAX_RANKS} ranks, and ranks times micro-batches up to {_MAX_PASSES:,}",
            "Give the ranks of one pipeline. Past twice that many, more micro-batches repeat one pattern",
        )
    if forward < 1e-6:
        raise PipelineError("--forward", "it takes no time", "Give its milliseconds")
    dx, dw = (forward if cost is None else cost for cost in (arguments.dx, arguments.dw))
    costs = CostModel(forward, dx, dw, arguments.transfer, arguments.shared_link)
    steps = {}
    for name, schedule in _schedules(ranks, count).items():
        # Fleet has one communicator between two ranks.
        schedule_costs = costs if name.startswith("dualpipev") else costs._replace(shared_link=True)
        steps[name] = schedule, simulate(schedule, schedule_costs)
    results = {
        name: {
            "step_ms": timeline.duration,
            "speedup": steps["1f1b"][1].duration / timeline.duration,
            "bubble": timeline.bubble,
            "peak_activations": max(map(peak_activations, schedule.actions)),
        }
        for name, (schedule, timeline) in steps.items()
    }
    if arguments.svg:
        by_heading = {f"{_TITLES[name]}: {step[1].duration:,.6g} ms": step for name, step in steps.items()}
        arguments.svg.write_text(draw(by_heading), encoding="utf-8")
    if arguments.json:
        print_json({"ranks": ranks, "micro_batches": count, "costs": costs._asdict(), "schedules": results})
        return FINE
    formats = "{:,.6g}", "{:.2f}x", "{:.1%}", "{} stages"
    rows = [(_TITLES[name], *map(str.format, formats, result.values())) for name, result in results.items()]
    print_table([("schedule", "step, ms", "against 1F1B", "bubble", "peak activations"), *rows])
    if "interleaved" not in results:
        print_line(
            "Interleaving is left out. It needs 3 ranks or more, and micro-batches that are a multiple of"
        )
        print_line("the ranks and at least twice as many.")
    return FINE


def _schedules(ranks: int, count: int) -> dict[str, Schedule]:
    schedules = {"1f1b": baselines.one_f_one_b(ranks, count)}
    if baselines.can_interleave(ranks, count):
        schedules["interleaved"] = baselines.interleaved(ranks, count)
        schedules["interleaved_overlapped"] = add_communication(schedules["interleaved"].compute_only())
    for name, early_send in ("dualpipev", False), ("dualpipev_early_send", True):
        schedules[name] = add_communication(dualpipev(ranks, count, early_send=early_send))
    return schedules
