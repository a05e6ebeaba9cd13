import json
from xml.etree import ElementTree

import pytest

from paddle_ucx.cli import main
from tests.processes import ROOT, python

SIZE = ["plan", "--ranks", "4", "--micro-batches", "16"]
TRACE = str(ROOT / "tests" / "data" / "traces" / "step.json")


def report(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def planned(capsys, *options):
    return report(capsys, *SIZE, *options)["schedules"]


def test_without_transfer_time_the_steps_are_the_textbook_ones(capsys):
    schedules = planned(capsys, "--forward", "1")
    assert {name: (result["step_ms"], result["peak_activations"]) for name, result in schedules.items()} == {
        "1f1b": (6 * (16 + 3), 8),
        "interleaved": (6 * 16 + 3 * 3, 11),
        "interleaved_overlapped": (6 * 16 + 3 * 3, 11),
        "dualpipev": (6 * 16 + 3, 9),
        "dualpipev_early_send": (6 * 16 + 3, 9),
    }
    assert schedules["1f1b"]["bubble"] == pytest.approx(3 / 19)


def test_the_early_send_gains_what_there_is_dw_to_hide_behind(capsys):
    def gain(*options):
        schedules = planned(capsys, "--transfer", "20", *options)
        return schedules["dualpipev"]["step_ms"] / schedules["dualpipev_early_send"]["step_ms"]

    assert gain() > gain("--shared-link") > 1.02
    assert gain() > 1.1 > gain("--dw", "2")


def test_it_tells_what_more_memory_would_give(capsys):
    advised = report(capsys, *SIZE, "--transfer", "20")
    assert (advised["even_cut_ms"], advised["lower_bound_ms"]) == (1300, 1050)
    steps = {gain["max_activations"]: gain["step_ms"] for gain in advised["more_memory"]}
    assert 1300 > steps[12] > steps[16] > steps[27] == 1050
    limited = planned(capsys, "--transfer", "20", "--max-activations", "16")["max_activations"]
    assert limited["step_ms"] <= 1100
    assert limited["step_ms"] == pytest.approx(steps[16], rel=0.01)
    assert limited["peak_activations"] == 16
    assert main(SIZE) == 0
    assert "More memory would gain nothing" in capsys.readouterr().out


def test_it_tells_what_a_better_cut_would_give(capsys):
    uneven = report(capsys, *SIZE, "--forward", "10,10,10,10,10,10,10,18")
    assert uneven["rank_work_ms"] == [1344, 960, 960, 960]
    assert uneven["even_cut_ms"] == planned(capsys, "--forward", "11")["dualpipev_early_send"]["step_ms"]
    # The last rank of 1F1B is never idle between its first forward pass and its last backward pass.
    assert uneven["schedules"]["1f1b"]["step_ms"] == 3 * 60 + 16 * 84


def test_the_middle_boundary_costs_only_where_it_is_between_ranks(capsys):
    free, slow = planned(capsys), planned(capsys, "--transfer", "0,0,0,30,0,0,0")
    assert {name for name in free if free[name] == slow[name] | {"speedup": free[name]["speedup"]}} == {
        "dualpipev",
        "dualpipev_early_send",
    }


def test_a_trace_gives_what_no_option_does(capsys):
    traced = report(capsys, "plan", "--trace", TRACE)
    assert (traced["ranks"], traced["micro_batches"], len(traced["costs"]["forward"])) == (2, 4, 4)
    changed = report(capsys, "plan", "--trace", TRACE, "--micro-batches", "9", "--forward", "3")
    assert (changed["micro_batches"], changed["costs"]) == (9, traced["costs"] | {"forward": 3})
    wider = report(capsys, "plan", "--trace", TRACE, "--ranks", "4")
    assert wider["rank_work_ms"] == pytest.approx([sum(traced["rank_work_ms"]) / 4] * 4)
    assert main(["plan", "--ranks", "4"]) == 2
    assert "Give --ranks and --micro-batches, or a --trace" in capsys.readouterr().err


def test_the_example_in_the_docs_is_current(capsys):
    example = (
        (ROOT / "docs" / "commands.md").read_text().partition("$ paddle-ucx plan ")[2].partition("```")[0]
    )
    options, _, output = example.partition("\n")
    assert main(["plan", *options.split()]) == 0
    assert capsys.readouterr().out == output


def test_the_picture_has_every_pass_and_transfer_inside_it(tmp_path, capsys):
    path = tmp_path / "步骤 1.svg"
    assert main(["plan", "--ranks", "2", "--micro-batches", "3", "--transfer", "4", "--svg", str(path)]) == 0
    assert "Interleaving is left out" in capsys.readouterr().out
    picture = ElementTree.parse(path).getroot()
    boxes = picture.findall("{*}rect[@height='16']")
    forwards = [box for box in boxes if box.get("fill") in ("#a6cee3", "#5b9bd1")]
    assert len(forwards) == 3 * 4 * 3  # schedules, stages, micro-batches
    assert len(picture.findall("{*}rect[@height='2']")) == (2 + 4 + 4) * 3
    ends = [float(box.get("x")) + float(box.get("width")) for box in boxes]
    assert 0.95 < max(ends) / float(picture.get("width")) < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ranks", "1"], "2 to 64 ranks"),
        (["--micro-batches", "99999999999"], "up to 16,384"),
        (["--ranks", "2.5"], "not a whole number"),
        (["--transfer", "nan"], "not a number of milliseconds"),
        (["--dx", "-1"], "not a number of milliseconds"),
        (["--forward", "0"], "takes no time"),
        (["--dw", "10,5"], "it has 2 values, and 4 ranks have 8 stages"),
        (["--transfer", "1,,2"], "not a number of milliseconds"),
        (["--max-activations", "1"], "from 2 up"),
        (["--trace", __file__], "not JSON"),
        (["--svg", "/absent/folder/step.svg"], "No such file"),
    ],
)
def test_bad_input_is_explained(options, message):
    # -S leaves out site-packages: planning needs neither Paddle nor NumPy.
    assert message in python("-S", "-m", "paddle_ucx", *SIZE, *options, status=2).stderr


def test_the_picture_in_the_docs_is_current(tmp_path):
    main(
        [
            "plan",
            "--ranks",
            "4",
            "--micro-batches",
            "8",
            "--transfer",
            "10",
            "--svg",
            str(tmp_path / "step.svg"),
        ]
    )
    assert (tmp_path / "step.svg").read_text() == (ROOT / "docs" / "timeline.svg").read_text()
