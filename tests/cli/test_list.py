import json
import os
import shutil

import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint import history, manifest
from paddle_ucx.cli import main
from tests.processes import python, without_paddle
from tests.samples import DATA, UPSTREAM
from tests.state.jobs import adamw, build, flip_bit, train


@pytest.fixture
def output(tmp_path):
    train(model := build(0), optimizer := adamw(model), 1)
    for step in 5, 10, 20:
        ucx.save(tmp_path / f"checkpoint-{step}", model, optimizer)
    return tmp_path


@pytest.fixture
def listed(capsys):
    def command(folder, *options, status=0):
        assert main(["list", "--json", str(folder), *options]) == status
        return json.loads(capsys.readouterr().out)

    return command


def column(listing, name):
    return [checkpoint[name] for checkpoint in listing["checkpoints"]]


def test_each_checkpoint_has_its_step_size_and_layout(output, listed):
    shutil.copytree(DATA / "training" / "tensor-parallel-v2", output / "checkpoint-1")
    shutil.copytree(UPSTREAM / "nlp2-tp", output / "checkpoint-2")
    listing = listed(output)
    assert listing["latest"] == str(ucx.latest(output))
    assert column(listing, "step") == [1, 2, 5, 10, 20]
    assert column(listing, "format") == ["sharded", *["unified"] * 4]
    assert column(listing, "world_size") == [2, 2, 1, 1, 1]
    assert column(listing, "degrees") == [{"tensor": 2}, None, {}, {}, {}]
    assert column(listing, "latest") == column(listing, "checksums_read") == [*[False] * 4, True]
    assert column(listing, "bytes")[1] == sum(
        file.stat().st_size for file in (UPSTREAM / "nlp2-tp").iterdir()
    )


def test_it_reads_the_checksums_that_latest_reads(output, listed):
    for step in 5, 20:
        flip_bit(output / f"checkpoint-{step}" / "scheduler.pdparams", 40)
    listing = listed(output, status=1)
    assert (listing["latest"], listing["checksums"]) == (str(ucx.latest(output)), "latest")
    assert column(listing, "state") == ["complete", "complete", "damaged"]
    assert "checksum" in column(listing, "error")[2]["cause"]
    assert column(listed(output, "--verify", status=1), "state") == ["damaged", "complete", "damaged"]
    quick = listed(output, "--quick")
    assert quick["latest"] == str(ucx.latest(output, checksums=False)) != listing["latest"]
    assert not any(column(quick, "checksums_read"))


def test_the_states_of_a_run_that_went_wrong(output, listed):
    ucx.resume(output / "checkpoint-10", model := build(0), optimizer := adamw(model))
    ucx.save(output / "checkpoint-15", model, optimizer)
    saved = manifest.read(output / "checkpoint-15")
    manifest.write(type(saved)(**vars(saved) | {"commit": saved.commit._replace(finite=False)}))
    next(output.glob("checkpoint-5/optimizer-*")).unlink()
    ucx.export(UPSTREAM / "nlp-base", output / "checkpoint-25")
    (output / "checkpoint-30").mkdir()
    (output / "checkpoint-30" / "ucx_unfinished").touch()
    (output / ".ucx-scratch.0123abcd.checkpoint-35").mkdir()
    listing = listed(output, status=1)
    assert column(listing, "state") == [
        *("no optimizer", "complete", "not finite", "abandoned", "model only", "unfinished", "unfinished")
    ]
    assert listing["latest"] == str(ucx.latest(output)) == str(output / "checkpoint-15")
    assert [entry.step for entry in history.entries(output) if entry.is_abandoned] == [20]


def test_the_table_marks_the_latest_and_gives_the_causes(output, capsys):
    os.truncate(next(output.glob("checkpoint-20/model-*")), 10)
    assert main(["list", str(output)]) == 1
    _, *rows, cause, note = capsys.readouterr().out.splitlines()
    assert [row.split()[0] for row in rows if "<- latest" in row] == ["checkpoint-10"]
    assert "checkpoint-20" in cause
    assert "truncated" in cause
    assert "--verify" in note


def test_where_latest_raises_so_does_the_status(output, listed):
    for file in output.glob("*/model-*"):
        file.unlink()
    listing = listed(output, status=1)
    assert (listing["latest"], column(listing, "state")) == (None, ["damaged"] * 3)
    assert "none of its checkpoints" in listing["latest_error"]["cause"]
    assert "itself a checkpoint" in listed(output / "checkpoint-5", status=2)["error"]["cause"]
    assert "no such folder" in listed(output / "absent", status=2)["error"]["cause"]


def test_an_empty_folder_is_fine(tmp_path, listed):
    assert listed(tmp_path) == {
        **{"path": str(tmp_path), "checksums": "latest", "checkpoints": []},
        **{"latest": None, "latest_error": None},
    }


def test_it_needs_no_paddle(output):
    for step, name in (1, "nlp2-tp"), (2, "pf-base"):
        shutil.copytree(UPSTREAM / name, output / f"checkpoint-{step}")
    listing = json.loads(python(*without_paddle("list", "--json", "--verify", output)).stdout)
    assert column(listing, "state") == ["complete"] * 5
