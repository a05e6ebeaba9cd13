"""Compare pipeline schedules for your costs, by simulation."""

import argparse
import gc
from collections.abc import Iterator
from statistics import median

from paddle_ucx import storage
from paddle_ucx._util.console import FINE, positive, print_json, print_line, print_table
from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.schedule import baselines
from paddle_ucx.pipeline.schedule.actions import Schedule
from paddle_ucx.pipeline.schedule.advice import Advice, advise, evenly_cut, is_shorter
from paddle_ucx.pipeline.schedule.comms import add_communication
from paddle_ucx.pipeline.schedule.costs import CostModel, Times
from paddle_ucx.pipeline.schedule.draw import draw
from paddle_ucx.pipeline.schedule.dualpipev import dualpipev
from paddle_ucx.pipeline.schedule.measured import MeasuredStep, read_trace
from paddle_ucx.pipeline.schedule.search import best_order
from paddle_ucx.pipeline.schedule.simulate import Timeline, peak_activations, simulate

_MAX_PASSES = 16_384  # ranks times micro-batches
_MAX_RANKS = 64
_MAX_MS = 1e9
_TITLES = {
    "1f1b": "1F1B",
    "interleaved": "interleaved",
    "interleaved_overlapped": "interleaved, transfers overlapped",
    "dualpipev": "DualPipeV",
    "dualpipev_early_send": "DualPipeV, early send",
    "max_activations": "max_activations={}",
}


def _milliseconds(text: str) -> float:
    try:
        if 0 <= float(text) <= _MAX_MS:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of milliseconds from 0 to {_MAX_MS:g}")


def _times(text: str) -> Times:
    times = tuple(map(_milliseconds, text.split(",")))
    return times if len(times) > 1 else times[0]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=positive, help="pp_degree")
    parser.add_argument("--micro-batches", type=positive, help="accumulate_steps")
    parser.add_argument(
        "--max-activations",
        type=positive,
        metavar="N",
        help="also plan a step in which a rank holds the activations of up to N stages",
    )
    parser.add_argument(
        "--trace", metavar="FILE", help="take what no option gives from the trace of a real step"
    )
    costs = parser.add_argument_group(
        "costs",
        "In ms, for one micro-batch in one stage: half of a rank's layers. "
        "Each is one number, or a list such as 10,10,10,25 with one for each stage.",
    )
    for name, meaning in (
        ("forward", "the forward pass (default: 10)"),
        ("dx", "the input gradient (default: as forward)"),
        ("dw", "the weight gradients (default: as forward)"),
        ("transfer", "one message to the next rank; a list has one for each boundary (default: 0)"),
    ):
        costs.add_argument(f"--{name}", type=_times, metavar="MS", help=meaning)
    costs.add_argument(
        "--shared-link", action="store_true", help="an activation and a gradient to one rank take turns"
    )
    parser.add_argument("--svg", metavar="FILE", help="draw the timelines into this file")


def run(arguments: argparse.Namespace) -> int:
    # The collector would walk a million small tuples again and again, for a sixth of the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return _report(arguments)
    finally:
        if was_collecting:
            gc.enable()


def _report(arguments: argparse.Namespace) -> int:
    ranks, count, costs = _step_of(arguments)
    limit = arguments.max_activations
    limited = limit and best_order(ranks, count, costs, limit)
    steps: dict[str, tuple[Schedule, Timeline]] = {}
    for name, schedule in _schedules(ranks, count).items():
        # Fleet has one communicator between two ranks.
        schedule_costs = costs if name.startswith("dualpipev") else costs._replace(shared_link=True)
        steps[name] = schedule, simulate(schedule, schedule_costs)
    if limited:
        steps["max_activations"] = limited.order(), limited.timeline()
    titles = {name: _TITLES[name].format(limit) for name in steps}
    results = {
        name: {
            "step_ms": timeline.duration,
            "speedup": steps["1f1b"][1].duration / timeline.duration,
            "bubble": timeline.bubble,
            "peak_activations": max(map(peak_activations, schedule.actions)),
        }
        for name, (schedule, timeline) in steps.items()
    }
    ours, timeline = steps["max_activations" if limit else "dualpipev_early_send"]
    advice = advise(ranks, count, costs, limit, ours, timeline.duration)
    if arguments.svg:
        by_heading = {f"{titles[name]}: {step[1].duration:,.6g} ms": step for name, step in steps.items()}
        storage.write_report(arguments.svg, draw(by_heading))
    if arguments.json:
        given = {"ranks": ranks, "micro_batches": count, "max_activations": limit, "costs": costs._asdict()}
        gains = {"more_memory": [gain._asdict() for gain in advice.more_memory]}
        print_json(given | {"schedules": results} | advice._asdict() | gains)
        return FINE
    formats = "{:,.6g}", "{:.2f}x", "{:.1%}", "{} stages"
    rows = [(titles[name], *map(str.format, formats, result.values())) for name, result in results.items()]
    print_table([("schedule", "step, ms", "against 1F1B", "bubble", "peak activations"), *rows])
    if "interleaved" not in results:
        print_line(
            "Interleaving is left out. It needs 3 ranks or more, and micro-batches that are a multiple of"
        )
        print_line("the ranks and at least twice as many.")
    for line in "", *_sentences(advice, timeline.duration):
        print_line(line)
    return FINE


def _step_of(arguments: argparse.Namespace) -> MeasuredStep:
    """The size and the costs: from the options, or else from the trace, or else the defaults."""
    traced = arguments.trace and read_trace(arguments.trace)
    ranks = arguments.ranks or (traced and traced.ranks)
    count = arguments.micro_batches or (traced and traced.micro_batches)
    if not ranks or not count:
        raise PipelineError(
            "the step", "its size is not known", "Give --ranks and --micro-batches, or a --trace"
        )
    if not 2 <= ranks <= _MAX_RANKS or ranks * count > _MAX_PASSES:
        raise PipelineError(
            f"{ranks} ranks with {count} micro-batches",
            f"plan takes 2 to {_MAX_RANKS} ranks, and ranks times micro-batches up to {_MAX_PASSES:,}",
            "Give the ranks of one pipeline. Past twice that many, more micro-batches repeat one pattern",
        )
    forward = 10.0 if arguments.forward is None else arguments.forward
    defaults = _for_ranks(traced, ranks) if traced else CostModel(forward, forward, forward, 0.0)
    given = {name: getattr(arguments, name) for name in ("forward", "dx", "dw", "transfer")}
    for name, times in given.items():
        expected, unit = (
            (2 * ranks - 1, "boundaries between stages") if name == "transfer" else (2 * ranks, "stages")
        )
        if isinstance(times, tuple) and len(times) != expected:
            raise PipelineError(
                f"--{name}",
                f"it has {len(times)} values, and {ranks} ranks have {expected} {unit}",
                "Give one for each, in the model's order, or one number for all. Decimals take a point",
            )
    forward, dx, dw, transfer = (
        default if times is None else times
        for times, default in zip(given.values(), defaults[:4], strict=True)
    )
    costs = CostModel(forward, dx, dw, transfer, arguments.shared_link)
    if max(costs.pass_times(2 * ranks)["F"]) < 1e-6:
        raise PipelineError("--forward", "it takes no time", "Give its milliseconds")
    return MeasuredStep(ranks, count, costs)


def _for_ranks(traced: MeasuredStep, ranks: int) -> CostModel:
    """On another number of ranks, the model's work is spread evenly over the new stages."""
    if ranks == traced.ranks:
        return traced.costs
    even = evenly_cut(traced.costs, 2 * traced.ranks, 2 * ranks)
    return even._replace(transfer=median(traced.costs.transfer_times(2 * traced.ranks)))


def _sentences(advice: Advice, step: float) -> Iterator[str]:
    def shorter(other: float) -> str:
        return f"{other:,.6g} ms, {1 - other / step:.1%} less"

    work = advice.rank_work_ms
    if is_shorter(advice.even_cut_ms, step):
        yield f"A cut into equal stages would take {shorter(advice.even_cut_ms)}. See ucx.pipeline.partition."
        if is_shorter(min(work), max(work)):
            most, least = (f"rank {work.index(time)} for {time:,.6g} ms" for time in (max(work), min(work)))
            yield f"The ranks compute unevenly now: {most}, and {least}."
    else:
        yield "A cut into equal stages would gain nothing."
    for gain in advice.more_memory:
        yield f"With max_activations={gain.max_activations} it would take about {shorter(gain.step_ms)}."
    if not advice.more_memory:
        yield "More memory would gain nothing."
    yield f"With this cut, no order and no memory takes less than {advice.lower_bound_ms:,.6g} ms."


def _schedules(ranks: int, count: int) -> dict[str, Schedule]:
    schedules = {"1f1b": baselines.one_f_one_b(ranks, count)}
    if baselines.can_interleave(ranks, count):
        schedules["interleaved"] = baselines.interleaved(ranks, count)
        schedules["interleaved_overlapped"] = add_communication(schedules["interleaved"].compute_only())
    for name, early_send in ("dualpipev", False), ("dualpipev_early_send", True):
        schedules[name] = add_communication(dualpipev(ranks, count, early_send=early_send))
    return schedules
