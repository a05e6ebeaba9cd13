import json

import pytest

from paddle_ucx import PipelineError
from paddle_ucx.pipeline.schedule.actions import OverlappedFB
from paddle_ucx.pipeline.schedule.costs import CostModel
from paddle_ucx.pipeline.schedule.measured import costs_from_trace, read_trace
from paddle_ucx.pipeline.schedule.planner import plan_step
from paddle_ucx.pipeline.schedule.simulate import simulate
from tests.processes import ROOT

# A step of docs/examples/pipeline.py on two ranks, with four micro-batches.
SAMPLE = ROOT / "tests" / "data" / "traces" / "step.json"
COSTS = CostModel((1, 2, 3, 4), (5, 6, 7, 8), (5, 6, 7, 8), (9, 10, 11))


def events_of(**options):
    """As on devices of hosts with different clocks. Each message overflows, and one of its ends waits."""
    schedule = plan_step(2, 6, **options)
    timeline, events = simulate(schedule, COSTS), []
    for rank, actions in enumerate(schedule.compute_only().actions):
        for action in actions:
            if isinstance(action, OverlappedFB):
                halves = {"forward": action.forward._asdict(), "backward": action.backward._asdict()}
                event, spans = (
                    {"cat": "pair", "args": halves},
                    [timeline.passes[rank][half] for half in action],
                )
            else:
                event, spans = {"cat": action.kind, "args": action._asdict()}, [timeline.passes[rank][action]]
            events.append(
                event | {"pid": 7 - rank, "ph": "X", "dur": 1000 * (spans[-1].end - spans[0].start)}
            )
    for message, (start, end) in timeline.transfers.items():
        for kind, clock, wait in (
            ("sending", 0, message.is_gradient),
            ("receiving", 1e6, not message.is_gradient),
        ):
            for phase, time in ("b", start - 50 * wait), ("e", start + 1), ("b", start + 4), ("e", end + 3):
                events.append(
                    {"cat": kind, "ph": phase, "ts": 1000 * (clock + time), "args": message._asdict()}
                )
    return events


@pytest.mark.parametrize("early_send", [False, True])
@pytest.mark.parametrize("overlapped", [False, True])
def test_it_finds_the_costs_with_which_a_step_ran(early_send, overlapped):
    events = events_of(early_send=early_send, overlapped=overlapped)
    events[0]["dur"] *= 100  # one slow pass changes no median
    assert costs_from_trace(events) == (2, 6, COSTS)


def test_a_real_trace_reads_alike_however_it_was_saved(tmp_path):
    ranks, micro_batches, costs = expected = read_trace(SAMPLE)
    assert (ranks, micro_batches) == (2, 4)
    assert min(min(times) for times in costs[:4]) > 0
    trace, path = json.loads(SAMPLE.read_bytes()), tmp_path / "step.json"
    for content, encoding in (trace, "utf-8-sig"), (trace, "utf-16"), (trace["traceEvents"], "utf-8"):
        path.write_text(json.dumps(content, indent=1), encoding, newline="\r\n")
        assert read_trace(path) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SAMPLE.read_text()[:999], "not JSON, or is cut short"),
        ("[" * 100_000, "not JSON"),
        ('{"a": 1}', "no list of traceEvents"),
        ('[{"cat": "Operator", "dur": 3}]', "no passes of a pipeline"),
        ("[1]", "event 0 is not as"),
        (json.dumps([events_of()[0] | {"dur": -1}]), "a duration of -1"),
        (json.dumps(events_of(training=False)), "only forward passes"),
        (json.dumps([event for event in events_of() if event.get("pid") == 7]), "lacks some ranks"),
        (json.dumps([event for event in events_of() if event["cat"] != "dW"]), "lacks some ranks or passes"),
    ],
    ids=lambda value: value[:20],
)
def test_other_files_are_explained(tmp_path, content, message):
    (path := tmp_path / "other.json").write_text(content)
    with pytest.raises(PipelineError, match=f"other.json.*{message}.*Record a train_batch"):
        read_trace(path)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (path := tmp_path / "profile.json").open("wb") as file:
        file.truncate(10**9)
    with pytest.raises(PipelineError, match="read up to 300"):
        read_trace(path)
