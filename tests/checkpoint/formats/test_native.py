"""The manifest's table of sharded tensors."""

import json
import shutil
from functools import partial

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint import manifest
from paddle_ucx.checkpoint.formats import native
from paddle_ucx.checkpoint.formats.part_names import rank_file_name
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.checkpoint.planning.save import Role, WriteRequest, plan_save
from paddle_ucx.cli import main
from tests.samples import DATA, assert_same

SAMPLE = DATA / "training" / "tensor-parallel-v2"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "checkpoint")


@pytest.fixture
def whole():
    return dict(np.load(SAMPLE.with_suffix(".npz")))


def change_table(folder, change):
    committed = manifest.read(folder)
    change(committed.parts["model"])
    manifest.write(committed)


def test_version_2_still_opens(whole):
    assert_same(ucx.load(SAMPLE), whole)


def test_shards_are_sliced_transposed_and_cast_like_any_tensor(whole):
    key = "gate_up.weight"
    loaded = ucx.load(SAMPLE, keys=key, dtype="float64", slices={key: Slice.row(1, 4, 2)}, transpose=key)
    assert_same(loaded[key], whole[key].T[[2, 3, 10, 11]].astype("float64"))


def test_a_rank_opens_only_the_files_that_hold_its_slice(folder, whole):
    (folder / "model.rank00000.safetensors").unlink()
    target = {"down.weight": paddle.zeros([2, 4])}
    ucx.load_into(target, folder, keys="down.weight", slices={"down.weight": Slice.row(3, 4)})
    assert_same(target["down.weight"], whole["down.weight"][6:])
    with pytest.raises(ucx.CheckpointError, match=r"rank00000.safetensors: the file is missing"):
        ucx.load(folder)


def test_the_commands_show_global_tensors(folder, capsys):
    assert main(["inspect", "--json", str(folder)]) == 0
    part = json.loads(capsys.readouterr().out)["parts"]["model"]
    assert (part["tensors"]["gate_up.weight"]["shape"], len(part["files"])) == ([4, 16], 2)
    assert main(["verify", str(folder)]) == 0
    assert main(["accept", str(folder)]) == 0
    assert manifest.read(folder).parts == manifest.read(SAMPLE).parts
    (folder / "model.rank00001.safetensors").unlink()
    assert main(["verify", str(folder)]) == 1


def sharding_of(table, key="down.weight"):
    return table["shardings"][table["tensors"][key][2]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda table: sharding_of(table).pop(), "malformed"),
        (lambda table: sharding_of(table).append(sharding_of(table)[0]), "malformed"),
        (lambda table: table["files"].pop(), "malformed"),
        (lambda table: table["tensors"].update(w=["F32", "4", 0]), "malformed"),
        (lambda table: table["files"].insert(0, "../model.safetensors"), "the manifest omits it"),
        (lambda table: table["tensors"].update(w=table["tensors"]["down.weight"]), "it lacks 'w'"),
        (lambda table: table["tensors"]["down.weight"].__setitem__(0, "F16"), "not as the manifest says"),
        (lambda table: sharding_of(table)[0].__setitem__(3, [1, 0]), "not as the manifest says"),
        (lambda table: sharding_of(table)[0].__setitem__(4, [0, "1"]), "not as the manifest says"),
        (lambda table: table.update(linear_layout="out_in"), "Upgrade paddle-ucx"),
    ],
)
def test_a_table_that_does_not_fit_its_files_is_refused(folder, change, cause):
    change_table(folder, change)
    with pytest.raises(ucx.CheckpointError, match=cause):
        ucx.load(folder)


def test_the_table_grows_with_the_keys_plus_the_ranks():
    def table_bytes(keys, ranks):
        shards = [Slice.row(rank, ranks).geometry("", (4096, 8)).specs for rank in range(ranks)]
        requests = {
            rank: dict.fromkeys(map(str, range(keys)), WriteRequest(specs, "bfloat16", 1, Role.TRAINED, 0))
            for rank, specs in enumerate(shards)
        }
        return len(
            json.dumps(native.table_of(plan_save(requests).tensors, {}, partial(rank_file_name, "model")))
        )

    assert table_bytes(64, 64) < 1.1 * (table_bytes(64, 2) + table_bytes(1, 64))
