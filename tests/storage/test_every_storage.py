"""Saves, kills, resumes and retention, alike on a disk, on NFS, on a bucket's mount and in a bucket."""

import json
from contextlib import closing, nullcontext
from functools import partial
from itertools import count
from unittest import mock

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx import storage
from paddle_ucx.checkpoint import manifest
from paddle_ucx.checkpoint.model_files import PendingModel
from paddle_ucx.cli import main
from paddle_ucx.state import retention
from paddle_ucx.storage import lookup
from tests import faults
from tests.launching import runs_on
from tests.samples import assert_same
from tests.state.jobs import adamw, build, train, weights
from tests.state.layouts import DATA_PARALLEL

slow = partial(pytest.param, marks=pytest.mark.slow)


def save(path, version):
    ucx.save(path, {"w": paddle.full([300], float(version))}, extra=version)


def version_in(path):
    state = {"w": paddle.zeros([300])}
    version = ucx.resume(path, state)
    assert (state["w"].numpy() == version).all()
    return version


def hidden_or_spare(output):
    """All but the committed files of the checkpoints in it."""
    names = storage.names_in(output)
    spare = [name for name in names if name.startswith(".")]
    for path in (output / name for name in names if name not in spare):
        spare += set(lookup.save_folders(path)) - {storage.files_folder(path)}
    return spare


def test_a_job_continues_exactly(output):
    assert ucx.latest(output) is None
    model = build(1)
    optimizer = adamw(model)
    for step in 2, 4:
        train(model, optimizer, 2)
        ucx.save(output / f"checkpoint-{step}", model, optimizer, {"step": step})
    losses = train(model, optimizer, 3)
    resumed = build(2)
    optimizer = adamw(resumed)
    assert ucx.latest(output) == storage.for_user(output / "checkpoint-4")
    assert ucx.resume(ucx.latest(output), resumed, optimizer) == {"step": 4}
    assert train(resumed, optimizer, 3) == losses


def test_the_loaders_and_the_commands_take_the_checkpoints_path(output, capsys):
    model, other = build(1), build(2)
    ucx.save(path := output / "last", model)
    assert_same(ucx.load(path), weights(model))
    ucx.load_into(other, path)
    assert_same(other.state_dict(), weights(model))
    columns = ucx.load(path, keys="0.weight", slices={"0.weight": ucx.Slice.column(1, 2)})
    assert_same(columns["0.weight"], weights(model)["0.weight"][:, 4:])
    assert ucx.rng.load(path)
    assert main(["inspect", str(path)]) == main(["verify", str(path)]) == 0
    assert "checksums of 4 files match" in capsys.readouterr().out


def test_a_save_over_a_checkpoint_drops_its_state_and_keeps_other_files(output):
    model, path = build(1), output / "last"
    optimizer = adamw(model)
    train(model, optimizer, 1)
    ucx.save(path, model, optimizer)
    others = {"tokenizer.json", "notes/a.txt", "model-ema.safetensors"}
    for file in (storage.committed_folder(path) / name for name in (*others, "ucx_batches_1.safetensors")):
        storage.make_folder(file.parent)
        storage.put(file, b"mine")
    save(path, 2)
    assert version_in(path) == 2
    folder = storage.committed_folder(path)
    assert lookup.files_in(folder).keys() - manifest.read(folder).files.keys() == others
    assert {storage.read_bytes(folder / name) for name in others} == {b"mine"}
    assert not hidden_or_spare(output)


def test_weights_that_we_did_not_save_go_only_with_overwrite(output):
    storage.make_folder(path := output / "base")
    for name in "model.safetensors", "config.json", "tokenizer.json":
        storage.put(path / name, b"theirs")
    with pytest.raises(ucx.CheckpointError, match="did not save"):
        save(path, 1)
    assert storage.names_in(path) == ["config.json", "model.safetensors", "tokenizer.json"]
    ucx.save(path, build(1), overwrite=True)
    assert {"config.json", "model.safetensors", "tokenizer.json"} & {*storage.names_in(path)} == {
        "tokenizer.json"
    }
    assert len(ucx.load(path)) == 6


@pytest.mark.parametrize(
    ("output", "step"),
    [
        ("disk", 1),
        slow("gcsfuse", 1),
        slow("disk", 2),
        slow("nfs", 1),
        slow("gcsfuse", 2),
    ],
    indirect=["output"],
    ids={1: "over the old one", 2: "beside it"}.get,
)
def test_a_kill_at_any_call_leaves_the_old_checkpoint_or_the_new(output, step):
    outcomes = []
    for moment in count(1):
        run = output / str(moment)
        save(run / "checkpoint-1", 1)
        was_killed = faults.in_child(lambda run=run: save(run / f"checkpoint-{step}", 2), kill_at=moment)
        outcomes.append(version_in(ucx.latest(run)))
        assert version_in(run / "checkpoint-1") == (outcomes[-1] if step == 1 else 1)
        save(run / f"checkpoint-{step}", 3)
        assert version_in(ucx.latest(run)) == 3
        assert not hidden_or_spare(run)
        storage.discard(run)
        if not was_killed:
            break
    assert outcomes == sorted(outcomes)
    assert outcomes.count(1) > 3
    assert outcomes.count(2) > 1


@pytest.mark.parametrize("output", ["disk", "gcsfuse"], indirect=True)
def test_a_kill_at_any_call_of_a_deletion_leaves_nothing_that_is_read_in_part(output):
    for moment in count(1):
        run = output / str(moment)
        for step in 1, 2:
            save(run / f"checkpoint-{step}", step)
        was_killed = faults.in_child(lambda run=run: storage.discard(run / "checkpoint-2"), kill_at=moment)
        survivor = ucx.latest(run, checksums=False)
        assert survivor.name == f"checkpoint-{version_in(survivor)}"
        save(run / "checkpoint-3", 3)
        for path in retention.plan(run / "checkpoint-3", None, False).deletable:
            storage.discard(path)
        assert storage.names_in(run) == ["checkpoint-3"]
        storage.discard(run)
        if not was_killed:
            break
    assert moment > 5


def test_a_rollback_is_followed_and_retention_keeps_the_newest_and_the_best(output):
    for step in 1, 2, 3, 9:
        save(output / f"checkpoint-{step}", step)
    save(output / "checkpoint-4", 4)
    assert version_in(ucx.latest(output)) == 4
    storage.delete(storage.committed_folder(output / "checkpoint-3") / "model-00001-of-00001.safetensors")
    kept, deletable, _ = retention.plan(
        output / "checkpoint-4", output / "checkpoint-1", has_rolled_back=True
    )
    assert [path.name for path in deletable] == ["checkpoint-2", "checkpoint-9", "checkpoint-3"]
    storage.delete(output / "checkpoint-4" / "ucx_manifest.json")
    assert version_in(ucx.latest(output)) == 2
    with pytest.raises(ucx.CheckpointError, match="incomplete"):
        version_in(output / "checkpoint-4")
    for path in deletable:
        storage.discard(path)
    assert [output / name for name in storage.names_in(output)] == kept


def test_checkpoints_under_other_names_are_not_taken_for_none(output):
    save(output / "step_500", 1)
    with pytest.raises(ucx.CheckpointError, match="no order"):
        ucx.latest(output)


def test_accept_keeps_the_manifests_other_fields(output):
    save(path := output / "checkpoint-1", 1)
    before = json.loads(storage.read_bytes(path / "ucx_manifest.json"))["state"]
    storage.put(storage.committed_folder(path) / "tokenizer.json", b"{}")
    assert main(["accept", str(path)]) == 0
    after = json.loads(storage.read_bytes(path / "ucx_manifest.json"))["state"]
    assert after["files"].pop("tokenizer.json")
    assert after == before
    assert "tokenizer.json" in manifest.read(storage.committed_folder(path)).files


def test_a_model_is_committed_among_a_folders_other_files(output):
    storage.make_folder(output)
    storage.put(output / "train.log", b"open")
    for name in "model_state.pdparams", "model.safetensors":
        with closing(PendingModel(output)) as model:
            storage.write_file(model.staging / name, name.encode())
            model.commit({}, None)
    assert storage.names_in(output) == ["model.safetensors", "train.log", "ucx_manifest.json"]
    assert list(manifest.read(storage.committed_folder(output)).files) == ["model.safetensors"]


@runs_on(DATA_PARALLEL)
def test_two_ranks_save_over_a_checkpoint_fail_and_resume(s3):
    output = storage.as_path(s3.url) / "output"
    rank, path = paddle.distributed.get_rank(), output / "checkpoint-1"

    def state(version):
        return {
            "both": paddle.full([8], float(version)),
            f"of {rank}": paddle.full([8], float(rank + version)),
        }

    for version in 1, 2:
        ucx.save(path, state(version), extra=[version, rank])
    full = mock.patch.object(storage.storage_for(path), "create", side_effect=OSError("over the quota"))
    with full if rank == 1 else nullcontext(), pytest.raises(ucx.CheckpointError, match="quota"):
        ucx.save(path, state(3))
    resumed = state(0)
    assert ucx.resume(ucx.latest(output), resumed) == [2, rank]
    assert_same(resumed, weights(state(2)))
    assert ucx.load(path).keys() == {"both", "of 0", "of 1"}
    ucx.save(output / "checkpoint-2", state(4))
    assert rank or not hidden_or_spare(output)
