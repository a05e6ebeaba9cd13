import json
from xml.etree import ElementTree

import pytest

from paddle_ucx.cli import main
from tests.processes import ROOT, python

SIZE = ["plan", "--ranks", "4", "--micro-batches", "16"]


def planned(capsys, *options):
    assert main([*SIZE, *options, "--json"]) == 0
    return json.loads(capsys.readouterr().out)["schedules"]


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
