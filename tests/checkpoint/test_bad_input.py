"""Damage and mistakes are explained before anything is written; oddities just load."""

import json
import os
import pickle
import shutil
import zipfile

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from tests.samples import INDEX, UPSTREAM, assert_same, entry, file_bytes, noise, write_checkpoint, write_file

ARRAYS = {"a": noise(4, 6), "b": noise(6, 2)}
LAST = "model-00002-of-00002.safetensors"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 120\n"


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "checkpoint", {"a": ARRAYS["a"]}, {"b": ARRAYS["b"]})


def refused(folder, cause, target=None, **options):
    target = {"a": paddle.zeros([4, 6]), "b": paddle.zeros([6, 2])} | (target or {})
    with pytest.raises(ucx.CheckpointError, match=cause) as caught:
        ucx.load_into(target, folder, **options)
    assert not target["a"].numpy().any()
    assert "partly written" not in str(caught.value)
    return caught.value


def edit_index(folder, **entries):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"].update(entries)
    (folder / INDEX).write_text(json.dumps(index))


@pytest.mark.parametrize("name", [LAST, INDEX])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-3], "truncated|not valid JSON"),
        (lambda content: b"", "empty"),
        (lambda content: bytes(len(content)), "zeros"),
        (lambda content: LFS_POINTER, "Git LFS pointer.*git lfs pull"),
        (lambda content: b"<!DOCTYPE html><title>403</title>", "web page"),
    ],
)
def test_a_damaged_file_is_named(folder, name, damage, cause):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    assert refused(folder, cause).subject == str(folder / name)


@pytest.mark.parametrize("name", [LAST, INDEX])
@pytest.mark.parametrize(
    ("replace", "cause"),
    [
        (lambda path: None, "is missing"),
        (lambda path: path.symlink_to("gone"), "broken link to 'gone'"),
        (lambda path: path.symlink_to(path), "broken link"),
        (os.mkfifo, "not a regular file"),
        (os.mkdir, "not a regular file"),
    ],
)
def test_something_else_in_a_files_place_is_named(folder, name, replace, cause):
    (folder / name).unlink()
    replace(folder / name)
    assert refused(folder, cause).subject == str(folder / name)


def test_all_bad_files_are_named_at_once(tmp_path):
    write_checkpoint(tmp_path, *({f"t{number}": noise(2)} for number in range(20)))
    assert len(ucx.load(tmp_path)) == 20
    for number in 3, 17:
        (tmp_path / f"model-{number:05}-of-00020.safetensors").unlink()
    refused(tmp_path, "model-00003.*missing.*model-00017")


def test_a_key_that_only_the_index_has(folder):
    edit_index(folder, ghost=LAST)
    refused(folder, f"{LAST}: the index lists 'ghost'", keys="a")


def test_a_key_that_only_a_file_has_is_left_out_aloud(folder, caplog):
    write_file(folder / LAST, {"b": ARRAYS["b"], "stray": noise(1)})
    assert_same(ucx.load(folder), ARRAYS)
    assert "does not list 'stray'" in caplog.text


@pytest.mark.parametrize(
    "name", ["../outside.safetensors", "x/../../outside.safetensors", "{}/outside.safetensors"]
)
def test_an_entry_may_not_leave_the_folder(folder, name):
    shutil.copy(folder / LAST, folder.parent / "outside.safetensors")
    edit_index(folder, b=name.format(folder.parent))
    refused(folder, "leaves the checkpoint's folder")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"weight_map": {"a": 1}}', "not a table of file names"),
        ('{"weight_map": {"a": ""}}', "not a file name"),
        ('{"weight_map": {"a": "x\\u0000"}}', "not a file name"),
        ('{"weight_map": {"a": "x", "a": "y"}}', "appears twice"),
        ('{"metadata": {}}', "no weight_map"),
        ('{"weight_map": {}}', "lists no tensors"),
        ("[" * 100_000, "nested"),
    ],
    ids=range(7),
)
def test_a_malformed_index(folder, text, cause):
    (folder / INDEX).write_text(text)
    refused(folder, cause)


def test_a_file_that_the_index_omits_is_left_out_aloud(folder, caplog):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"b": LAST}}))
    assert list(ucx.load(folder)) == ["b"]
    assert "lists only 1 of 2 files" in caplog.text


def test_an_oversized_index_is_not_read(folder):
    os.truncate(folder / INDEX, 50 << 30)
    refused(folder, "above the limit")


def test_a_stale_single_file_beside_an_index_is_not_guessed_at(folder):
    write_file(folder / "model.safetensors", {"a": noise(1)})
    refused(folder, "two versions")
    assert_same(ucx.load(folder / INDEX), ARRAYS)


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ({"c": paddle.zeros([1])}, "the checkpoint lacks 'c'"),
        ({"b": paddle.zeros([2, 6])}, r"^b: .*holds it as \[6, 2\], but the target is \[2, 6\]"),
        ({"b": paddle.zeros([6, 2], "int32")}, "^b: .*cast of it to int32"),
        ({"b": np.zeros((6, 2), "f4")}, "^b: its target is a ndarray"),
        ({"b": paddle.zeros([2]).as_strided([6, 2], [0, 1])}, "^b: .*repeats elements"),
    ],
)
def test_a_target_that_does_not_fit(folder, target, cause):
    refused(folder, cause, target)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"part": "weights"}, "not a part"),
        ({"part": "optimizer"}, "no part 'optimizer'. Set part= to one of 'model'"),
        ({"keys": ["a", "bb"]}, "'bb' matches no key. The nearest key is 'b'"),
        ({"keys": 3}, "3 is not a key"),
        ({"threads": 0}, "not a number of threads"),
        ({"transpose": True}, "needs a Layer"),
        ({"slices": {"z*": ucx.Slice.row(0, 2)}}, "matches no key"),
        ({"slices": {"b": ucx.Slice.row(0, 4)}}, "does not divide evenly"),
        ({"slices": {"b": ucx.Slice(2, 0, 2)}}, "no axis 2"),
        ({"slices": {"b": (0, 2)}}, "not a dict of Slice"),
        ({"slices": {"*": ucx.Slice.row(0, 2), "?": ucx.Slice.column(0, 2)}}, "patterns give it both"),
    ],
)
def test_a_wrong_argument(folder, options, cause):
    refused(folder, cause, **options)


@pytest.mark.parametrize(
    "options", [{"dtype": "int8"}, {"dtype": "half"}, {"device": "gpu:99"}, {"device": "tpu"}]
)
def test_a_wrong_argument_of_load(folder, options):
    with pytest.raises(ucx.CheckpointError, match=f"^{next(iter(options))}: "):
        ucx.load(folder, **options)


def test_a_wrong_path(folder):
    refused(folder / "typo", "no such file or folder")
    refused("", "not a path")
    refused(folder / LAST, "belongs to the part 'model'", part="optimizer")
    refused(UPSTREAM / "nlp-base" / "config.json", "it is no index")
    refused(UPSTREAM / "nlp-lora", "'optimizer', 'peft_model'")
    refused(folder.rename(folder.with_name("checkpoint-3")).parent, "folder of checkpoints.*'checkpoint-3'")


def test_one_data_file_of_a_flex_checkpoint():
    refused(UPSTREAM / "pf-default" / "model_state" / "0_0.distcp", "one rank's pieces.*Name its folder")


def test_pickles_under_other_names_are_recognised(tmp_path):
    paddle.save({"a": paddle.ones([2])}, str(tmp_path / "model.safetensors"))
    refused(tmp_path, "it holds a pickle")
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("data.pkl", "")
    refused(tmp_path / "model.pt", "PyTorch archive")


@pytest.mark.parametrize(
    "odd", [entry(1, 2, "F4", [2]), entry(1, 2, shape=[1] * 10), entry(1, 1, shape=[0, 2**62, 9])]
)
def test_a_tensor_that_paddle_cannot_hold_can_be_left_out(tmp_path, odd):
    path = tmp_path / "odd.safetensors"
    path.write_bytes(file_bytes({"plain": entry(0, 1), "odd": odd}, b"\7\0"[: odd["data_offsets"][1]]))
    with pytest.raises(ucx.CheckpointError, match=r"^odd: Paddle has no tensors like"):
        ucx.load(path)
    assert ucx.load(path, keys="plain")["plain"].item() == 7


def test_errors_cross_process_boundaries(folder):
    error = refused(folder / "typo", "no such")
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_chinese_names_and_an_index_saved_on_windows(tmp_path, encoding):
    folder = tmp_path / "检查点 [1]"
    folder.mkdir()
    arrays = {"权重": noise(3)}
    write_file(folder / "分片.safetensors", arrays)
    text = json.dumps({"weight_map": {"权重": "./分片.safetensors"}}, ensure_ascii=False, indent="\t")
    (folder / INDEX).write_text(text, encoding, newline="\r\n")
    assert_same(ucx.load(folder), arrays)


def test_a_hub_cache_of_links(folder, tmp_path):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list(folder.iterdir())):
        file.rename(folder / f"blob{number}")
        (snapshot / file.name).symlink_to(f"../../checkpoint/blob{number}")
    assert_same(ucx.load(snapshot), ARRAYS)
    assert_same(ucx.load(snapshot / INDEX), ARRAYS)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_scalars_empty_tensors_and_unaligned_data(tmp_path, dtype):
    header = {
        "byte": entry(0, 1),
        "scalar": entry(1, 9, "F64", []),
        "empty": entry(9, 9, "F64", [0, 3]),
        "matrix": entry(9, 57, "F64", [2, 3]),
        "__metadata__": None,
    }
    numbers = np.arange(1.0, 8.0)
    (tmp_path / "model.safetensors").write_bytes(file_bytes(header, b"\5" + numbers.tobytes()))
    floats = {"scalar": np.array(1.0), "empty": np.empty((0, 3)), "matrix": numbers[1:].reshape(2, 3)}
    expected = {key: array.astype(dtype) for key, array in floats.items()} | {"byte": np.array([5], "u1")}
    loaded = ucx.load(tmp_path, dtype=dtype)
    assert_same(loaded, expected)
    target = {key: paddle.zeros(tensor.shape, tensor.dtype) for key, tensor in loaded.items()}
    ucx.load_into(target, tmp_path)
    assert_same(target, expected)
