"""Paddle's flex_checkpoint: real samples of each release, any geometry, and saves over one another."""

import os
import pickle
import shutil
from itertools import pairwise, product
from math import prod

import ml_dtypes
import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_ucx as ucx
from paddle_ucx.checkpoint import manifest
from paddle_ucx.checkpoint.formats import flex, headers
from paddle_ucx.checkpoint.formats.detect import locate, stored_parts
from paddle_ucx.checkpoint.formats.dispatch import read_part, read_part_with
from tests.flex_samples import FLEX, Piece, by_columns, commit, expected, whole, write_flex
from tests.samples import assert_same, noise, values

OLD = {"a": noise(4, 8), "b": noise(6, 8)}
NEW = {"a": noise(4, 8, seed=1), "b": noise(6, 8, seed=1)}
SAMPLES = sorted(path.parent.name for path in FLEX.glob("*/0.metadata"))


def refused(folder, cause, **options):
    target = {key: paddle.zeros(array.shape) for key, array in OLD.items()}
    with pytest.raises(ucx.CheckpointError, match=cause) as caught:
        ucx.load_into(target, folder, **options)
    assert not any(tensor.numpy().any() for tensor in target.values())
    return caught.value


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_loads_bit_for_bit(name):
    loaded, arrays = ucx.load(FLEX / name), expected(name)
    if "float8" in arrays:
        assert loaded["float8"].dtype == paddle.float8_e4m3fn
        assert loaded.pop("float8").numpy().tobytes() == arrays.pop("float8").tobytes()
    assert_same(loaded, arrays)


def test_a_slice_of_flat_ranges_with_a_cast():
    arrays = expected("paddle-3.2.2-flat")
    target = {"columns": paddle.zeros([5, 4], "float64"), "layer.transposed": paddle.zeros([1, 5], "float64")}
    slices = {"columns": ucx.Slice.column(1, 2), "layer.transposed": ucx.Slice.row(2, 3)}
    ucx.load_into(target, FLEX / "paddle-3.2.2-flat" / "0.metadata", keys=list(target), slices=slices)
    assert_same(target["columns"], arrays["columns"][:, 4:].astype("float64"))
    assert_same(target["layer.transposed"], arrays["layer.transposed"][2:].astype("float64"))


def test_a_trainers_parts_by_each_of_their_names(monkeypatch):
    folder = FLEX / "pf2-sharding"
    assert stored_parts(folder) == dict.fromkeys(["model", "optimizer", "master_weights"], "flex")
    state = ucx.load(folder, "optimizer")
    assert_same(ucx.load(folder) | state, expected("pf2-sharding"))
    assert ucx.load(folder, "master_weights") == {}
    monkeypatch.chdir(folder / "optimizer_state")
    for path in folder / "optimizer_state", folder / "optimizer_state" / "0.metadata", ".":
        assert locate(path, "model").part == "optimizer"
        assert ucx.load(path).keys() == state.keys()
    refused(folder / "model_state", "belongs to the part 'model'", part="optimizer")
    refused(folder, "has no part 'peft_model'", part="peft_model")


def test_optimizer_keys_are_understood_as_they_are_stored(tmp_path):
    step = np.array([0.999], "float32")
    state = {"w.moment1_0": OLD["a"], "w.moment2_0": NEW["a"], "w.beta2_pow_acc_0": step}
    write_flex(tmp_path / "optimizer_state", [{key: whole(array) for key, array in state.items()}])
    write_flex(tmp_path / "master_weight", by_columns({"w.w_0": OLD["a"]}, 4))
    slices = {"w": ucx.Slice.row(1, 2)}
    sliced = ucx.load(tmp_path, "optimizer", slices=slices | {"*.moment2_0": ucx.Slice.row(0, 4)})
    assert_same(sliced, state | {"w.moment1_0": OLD["a"][2:], "w.moment2_0": NEW["a"][:1]})
    assert_same(ucx.load(tmp_path, "master_weights", slices=slices), {"w.w_0": OLD["a"][2:]})
    assert_same(ucx.load(tmp_path, "optimizer", dtype="bfloat16")["w.beta2_pow_acc_0"], step)
    with pytest.raises(ucx.CheckpointError, match=r"w.moment2_0: .*float16 is not safe"):
        ucx.load(tmp_path, "optimizer", dtype="float16")
    for part, keys in (
        ("optimizer", ["w/moment1_0", "w/moment2_0", "w/beta2_pow_acc_0"]),
        ("master_weights", ["w"]),
    ):
        tensors = flex.with_unified_keys(read_part(locate(tmp_path, part))).tensors
        assert list(tensors) == [tensor.key for tensor in tensors.values()] == keys


@st.composite
def cut_arrays(draw):
    """An array, and pieces that tile it: a grid of boxes, some of them cut into flat ranges."""
    shape = draw(st.lists(st.integers(0, 6), max_size=3))
    array = noise(*shape, dtype=draw(st.sampled_from(["float32", "float16", ml_dtypes.bfloat16])))

    def ranges(size):
        return list(pairwise(sorted([0, size, *draw(st.lists(st.integers(0, size), max_size=2))])))

    pieces = []
    for cell in product(*map(ranges, shape)):
        offset, sizes = tuple(start for start, _ in cell), tuple(stop - start for start, stop in cell)
        if draw(st.booleans()):
            pieces += [Piece(array, offset, sizes, flat) for flat in ranges(prod(sizes))]
        else:
            pieces.append(Piece(array, offset, sizes, order=draw(st.sampled_from("CF"))))
    return array, draw(st.permutations(pieces))


@given(cut_arrays(), st.data())
def test_any_geometry_loads_and_any_lost_piece_is_a_gap(tmp_path_factory, cut, data):
    array, pieces = cut
    folder = write_flex(tmp_path_factory.mktemp("flex"), [{"w": piece} for piece in pieces])
    assert_same(ucx.load(folder)["w"], array)
    if array.ndim and array.size:
        axis = data.draw(st.integers(0, array.ndim - 1))
        rank = data.draw(st.integers(0, array.shape[axis] - 1))
        sliced = ucx.load(folder, slices={"w": ucx.Slice(axis, rank, array.shape[axis])})
        assert_same(sliced["w"], array.take([rank], axis))
    if len(filled := [piece for piece in pieces if piece.values.size]) > 1:
        with pytest.raises(ucx.CheckpointError, match="the pieces of 'w' leave a gap"):
            ucx.load(write_flex(tmp_path_factory.mktemp("flex"), [{"w": piece} for piece in filled[1:]]))


def test_paddles_own_save_of_odd_tensors(tmp_path):
    arrays = {
        "c": noise(3).astype("complex64"),
        "byte": np.array([7], "uint8"),
        "same": np.array([7], "uint8"),
    }
    paddle.distributed.save_state_dict(
        {key: paddle.to_tensor(array) for key, array in arrays.items()}, str(tmp_path)
    )
    assert_same(ucx.load(tmp_path), arrays)


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [
        ([((0, 0), (4, 5)), ((0, 4), (4, 4))], "'a' overlap: they have 36 elements"),
        ([((0, 0), (4, 4)), ((0, 2), (4, 4))], "overlap and leave a gap"),
        ([((0, 0), (4, 4)), ((0, 5), (4, 4))], "lies outside its shape"),
        ([((0, 0), (4, 8), (0, 20)), ((0, 0), (4, 8), (20, 33))], "lies outside its shape"),
    ],
)
def test_pieces_that_do_not_tile(tmp_path, boxes, cause):
    refused(write_flex(tmp_path, [{"a": Piece(OLD["a"], *box)} for box in boxes]), cause)


def test_ranks_that_disagree_about_a_tensor(tmp_path):
    refused(write_flex(tmp_path, [{"a": whole(OLD["a"])}, {"a": whole(OLD["b"])}]), "saved 'a' both as")


WHOLE = {key: whole(array) for key, array in NEW.items()}
STAGES = [{key: piece} for key, piece in WHOLE.items()]
FLAT = [
    {
        key: piece._replace(flat_range=(rank * piece.whole.size // 2, (rank + 1) * piece.whole.size // 2))
        for key, piece in WHOLE.items()
    }
    for rank in range(2)
]
HALF = {key: array.astype("float16") for key, array in NEW.items()}


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (by_columns(OLD, 2), [WHOLE], r"holds 'a' as float32 \[4, 8\], and 0.metadata says float32 \[4, 4\]"),
        (by_columns(OLD, 2), by_columns(HALF, 2), "holds 'a' as float16"),
        (by_columns(OLD, 2), FLAT, r"holds 'a' as float32 \[16\]"),
        (FLAT, by_columns(NEW, 2), r"says float32 \[16\]"),
        (STAGES, [WHOLE], "holds 'b', which 0.metadata does not place in it"),
        ([WHOLE], STAGES, "lacks 'b', which 0.metadata places in it"),
        ([WHOLE], [WHOLE, {"c": WHOLE["a"]}], "1_0.distcp: it holds 'c'"),
    ],
)
def test_a_save_over_another(tmp_path, first, second, cause):
    write_flex(write_flex(tmp_path, first), second)
    assert "stale" in refused(tmp_path, cause).cause


def test_a_rank_whose_own_file_is_old_notices_too(tmp_path):
    write_flex(write_flex(tmp_path, by_columns(OLD, 2)), [WHOLE])
    with pytest.raises(ucx.CheckpointError, match="stale"):
        ucx.load(tmp_path, slices={"*": ucx.Slice.column(1, 2)})


def test_the_first_replica_counts_and_another_that_differs_is_reported(tmp_path, caplog):
    folder = shutil.copytree(FLEX / "paddle-3.3.1-flat-save_replicas", tmp_path / "copy")
    assert not read_part(locate(folder, "model"), every_file=True).warnings
    state = pickle.loads((folder / "0_0.distcp").read_bytes())
    for key in "layer.half", "layer.bfloat16":
        state[key] = np.zeros_like(state[key])
    (folder / "0_0.distcp").write_bytes(pickle.dumps(state, 4))
    loaded = ucx.load(folder, keys=["layer.half", "layer.bfloat16"])
    assert sorted(bool(values(tensor).any()) for tensor in loaded.values()) == [False, True]
    assert "differ from those in 1_0.distcp" in caplog.text


def test_ranks_that_had_nothing_to_write_are_no_error(tmp_path):
    assert_same(ucx.load(write_flex(tmp_path, [{}, WHOLE, {}])), NEW)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("1_0.distcp", lambda path: os.truncate(path, 200), "1_0.distcp: the file is truncated"),
        ("1_0.distcp", os.unlink, "1_0.distcp: the file is missing"),
        ("1_0.distcp", lambda path: path.write_text("<html>"), "web page"),
        ("1_0.distcp", lambda path: shutil.copy(FLEX / "tp2" / path.name, path), "another checkpoint"),
        ("0.metadata", lambda path: os.truncate(path, 200), "0.metadata: the file is truncated"),
        ("0.metadata", lambda path: os.truncate(path, 0), "the file is empty"),
        ("0.metadata", os.unlink, "0.metadata: the file is missing"),
        ("0.metadata", lambda path: path.write_bytes(pickle.dumps({"a": 1})), "not the metadata"),
        ("0.metadata", lambda path: path.write_bytes(pickle.dumps(os.getcwd)), "names 'posix.getcwd'"),
        (
            "0.metadata",
            lambda path: path.write_bytes(path.read_bytes().replace(b"1_0.distcp", b"../1.other")),
            "no data file",
        ),
    ],
)
def test_a_damaged_file(tmp_path, name, damage, cause):
    damage(write_flex(tmp_path, by_columns(OLD, 2)) / name)
    refused(tmp_path, cause)


def test_several_saves_in_one_folder(tmp_path):
    write_flex(write_flex(tmp_path, by_columns(OLD, 2)), [WHOLE], save_id=10)
    refused(tmp_path, "several saves.*'0.metadata', '10.metadata'")
    assert_same(ucx.load(tmp_path / "0.metadata"), OLD)
    assert_same(ucx.load(tmp_path / "10.metadata"), NEW)


@given(st.sampled_from(["0.metadata", "1_0.distcp"]), st.data())
def test_any_changed_byte_loads_or_is_explained(tmp_path_factory, name, data):
    folder = shutil.copytree(FLEX / "paddle-3.2.2-flat", tmp_path_factory.mktemp("flex") / "copy")
    content = bytearray((folder / name).read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    (folder / name).write_bytes(content)
    try:
        shapes = {key: tuple(tensor.shape) for key, tensor in ucx.load(folder).items()}
    except ucx.CheckpointError:
        return
    assert shapes == {key: array.shape for key, array in expected("paddle-3.2.2-flat").items()}


def test_a_rank_scans_its_own_file_and_the_first(tmp_path, monkeypatch):
    array, scanned, read_header = noise(2, 64), [], headers.read_header
    write_flex(tmp_path, by_columns({"w": array}, 64))
    monkeypatch.setattr(
        headers, "read_header", lambda path, sums: scanned.append(path.name) or read_header(path, sums)
    )
    assert_same(ucx.load(tmp_path, slices={"w": ucx.Slice.column(40, 64)})["w"], array[:, 40:41])
    assert scanned == ["0_0.distcp", "40_0.distcp"]
    assert len(read_part(locate(tmp_path, "model"), every_file=True).files) == 64


@pytest.mark.parametrize("inner", ["", "model_state", "model_state/0.metadata"])
@pytest.mark.parametrize("name", ["0.metadata", "1_0.distcp"])
def test_the_manifest_of_the_parent_folder_is_checked(tmp_path, inner, name):
    path = write_flex(tmp_path / "model_state", by_columns(OLD, 2)) / name
    commit(tmp_path)
    assert_same(ucx.load(tmp_path / inner), OLD)
    content = bytearray(path.read_bytes())
    content[-30] ^= 1
    path.write_bytes(content)
    refused(tmp_path / inner, f"{name}: the file is damaged")


def test_a_part_is_located_among_a_manifests_names(tmp_path):
    write_flex(tmp_path / "model_state", by_columns(OLD, 2))
    commit(tmp_path)
    committed = manifest.read(tmp_path)
    names = list(committed.files)
    assert stored_parts(tmp_path, names) == {"model": "flex"}
    part = read_part_with(locate(tmp_path, "model", names), committed, every_file=True)
    assert [file.checksums for file in part.files] == [
        committed.files[f"model_state/{n}_0.distcp"] for n in (0, 1)
    ]
