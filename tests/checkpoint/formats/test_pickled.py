"""Plain .pdparams and .pdopt files, and folders that hold their weights in two formats."""

import json
import os
import pickle
from collections import OrderedDict

import ml_dtypes
import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_ucx as ucx
from paddle_ucx.checkpoint.formats import protocol2
from paddle_ucx.checkpoint.formats.detect import stored_parts
from paddle_ucx.checkpoint.formats.dispatch import require_same_weights
from paddle_ucx.checkpoint.formats.headers import read_header
from tests.flex_samples import commit, whole, write_flex
from tests.samples import DATA, assert_same, noise, write_checkpoint, write_file

OLD_PADDLE = DATA / "pickles" / "paddle-2.6.2"
ARRAYS = {
    "llama.embed.weight": noise(300, 280),
    "llama.q.weight": noise(96, 96),
    "llama.norm.bias": noise(96),
}
WEIGHTS = "model_state.pdparams"


def dump(path, state, protocol=4):
    path.write_bytes(pickle.dumps(state, protocol))
    return path


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_files_of_paddle_2(protocol):
    path = OLD_PADDLE / f"protocol{protocol}.pdparams"
    assert_same(ucx.load(path), dict(np.load(OLD_PADDLE / "model.npz")))
    assert read_header(path).file.parameter_names["0.weight"] == "linear_0.w_0"


@pytest.mark.parametrize("part", ["optimizer", "master_weights"])
@pytest.mark.parametrize("name", ["", "optimizer.pdopt"])
def test_an_optimizer_of_paddle_2(part, name, caplog):
    assert_same(ucx.load(OLD_PADDLE / name, part), dict(np.load(OLD_PADDLE / f"{part}.npz")))
    assert not caplog.text


def test_an_optimizers_casts_are_guarded():
    path = OLD_PADDLE / "optimizer.pdopt"
    assert ucx.load(path, dtype="bfloat16")["linear_0.w_0_beta2_pow_acc_0"].dtype == paddle.float32
    with pytest.raises(ucx.CheckpointError, match=r"moment2_0: .*float16 is not safe"):
        ucx.load(path, dtype="float16")


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_a_layer_from_paddle_save(tmp_path, protocol):
    saved, layer = paddle.nn.Linear(5, 5), paddle.nn.Linear(5, 5)
    saved.to(dtype="bfloat16")
    paddle.save(saved.state_dict(), str(tmp_path / WEIGHTS), protocol=protocol)
    ucx.load_into(layer, tmp_path)
    assert_same(layer.weight, saved.weight.astype("float32").numpy())


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_nested_state_with_other_values(tmp_path, protocol, caplog):
    tensor, path = paddle.to_tensor(noise(2, 3)), tmp_path / "best.pdparams"
    state = {
        "model": OrderedDict(w=tensor),
        "list": [tensor],
        "dense": tensor.get_tensor(),
        "epoch": 3,
        "tags": {1},
    }
    paddle.save(state | {"names": np.array(["a"])}, str(path), protocol=protocol)
    assert_same(ucx.load(path), dict.fromkeys(["model.w", "list.0", "dense"], noise(2, 3)))
    assert "'epoch'" in caplog.text
    assert read_header(path).file.parameter_names["model.w"] == tensor.name


@st.composite
def arrays(draw):
    shape = draw(st.lists(st.integers(0, 5), max_size=3))
    array = noise(
        *shape, dtype=draw(st.sampled_from(["float32", "float64", "float16", "int8", "bool", "int64"]))
    )
    return array.transpose(draw(st.permutations(range(array.ndim))))


@given(st.dictionaries(st.text(max_size=3), arrays(), min_size=1, max_size=4), st.integers(2, 5))
def test_any_arrays_in_any_protocol(tmp_path_factory, state, protocol):
    state = state | {"shared": next(iter(state.values()))}
    assert_same(ucx.load(dump(tmp_path_factory.mktemp("pickle") / WEIGHTS, state, protocol)), state)


def test_protocol_2_across_its_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(protocol2, "_BLOCK_BYTES", 1001)
    array = noise(1200, 1000)
    path = dump(tmp_path / WEIGHTS, {"w": array}, 2)
    assert_same(ucx.load(path, threads=3)["w"], array)
    assert_same(ucx.load(path, slices={"w": ucx.Slice.column(3, 4)})["w"], array[:, 750:])
    path.write_bytes(path.read_bytes().replace(b"\xc2\xbf", b"??", 1))
    with pytest.raises(ucx.CheckpointError, match="does not decode to its size"):
        ucx.load(path)


@pytest.mark.parametrize("protocol", [2, 3])
def test_an_array_that_paddle_cut_into_vectors(tmp_path, protocol):
    array = noise(3, 4, 5)
    vectors = {f"w@@.{number}": vector for number, vector in enumerate(np.split(array.ravel(), [23, 46]))}
    state = vectors | {
        "StructuredToParameterName@@": {"w": "linear_0.w_0"},
        "UnpackBigParamInfor@@": {"w": {"OriginShape": array.shape, "slices": list(vectors)}},
    }
    path = dump(tmp_path / WEIGHTS, state, protocol)
    assert_same(paddle.load(str(path)), {"w": array})
    assert_same(ucx.load(path), {"w": array})


def test_an_index_and_its_files(tmp_path):
    names = {key: f"model_state-0000{number}-of-00003.pdparams" for number, key in enumerate(ARRAYS, 1)}
    for key, name in names.items():
        dump(tmp_path / name, {key: ARRAYS[key]})
    with pytest.raises(ucx.CheckpointError, match=r"model_state.pdparams.index.json: the index is missing"):
        ucx.load(tmp_path)
    (index := tmp_path / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": names}))
    assert_same(ucx.load(tmp_path), ARRAYS)
    assert_same(ucx.load(index), ARRAYS)


def test_an_adapter_and_files_of_other_names(tmp_path):
    dump(tmp_path / "best.pdparams", ARRAYS)
    dump(tmp_path / "scheduler.pdparams", {"last_epoch": 1})
    with pytest.raises(ucx.CheckpointError, match=r"Name one of 'best.pdparams'\.$"):
        ucx.load(tmp_path)
    dump(tmp_path / "lora_model_state.pdparams", ARRAYS)
    assert stored_parts(tmp_path) == {"peft_model": "pickle"}
    assert_same(ucx.load(tmp_path, "peft_model"), ARRAYS)


def test_the_files_of_ranks(tmp_path):
    for rank, (key, array) in enumerate(ARRAYS.items()):
        dump(tmp_path / f"optimizer.shard0{rank}.pdopt", {key: array, "LR_Scheduler": {"last_epoch": 1}})
        dump(tmp_path / f"model_state.tp0{rank}.pdparams", {"w": array})
    assert_same(ucx.load(tmp_path, "optimizer"), ARRAYS)
    with pytest.raises(ucx.CheckpointError, match=r"cannot be merged.*'model_state.tp00.pdparams'"):
        ucx.load(tmp_path)
    assert_same(ucx.load(tmp_path / "model_state.tp01.pdparams"), {"w": ARRAYS["llama.q.weight"]})
    (tmp_path / "optimizer.shard01.pdopt").unlink()
    with pytest.raises(ucx.CheckpointError, match=r"optimizer.shard01.pdopt: the file is missing"):
        ucx.load(tmp_path, "optimizer")


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_file_cut_anywhere_is_truncated(tmp_path, protocol):
    path = dump(tmp_path / WEIGHTS, {"w": noise(3), "v": noise(70)}, protocol)
    for size in reversed(range(3, path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ucx.CheckpointError, match="the file is truncated"):
            read_header(path)


def doubled(container, times):
    value = container(noise(1), noise(1))
    for _ in range(times):
        value = container(value, value)
    return value


class Maker:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps({"w": Maker()}), "names 'posix.mkdir'"),
        (pickle.dumps([noise(1)]), "holds no state dict"),
        (pickle.dumps({"w": noise(1).astype(">f4")}), "not little-endian"),
        (pickle.dumps({"w": noise(1)}) * 2, "stray bytes"),
        (pickle.dumps({"w": noise(3)}, 4).replace(b"K\x03\x85", b"K\x04\x85"), r"not the size of F32 \[4\]"),
        (pickle.dumps({"a.b": noise(1), "a": {"b": noise(2)}}), "have the key 'a.b'"),
        (pickle.dumps({"w": doubled(lambda *pair: list(pair), 80)}), "nested too deeply"),
        (b"\x80\x04}\x94\x8c\x01wh\x00s.", "nested too deeply"),
        (b"\x80\x04}Nr\xff\xff\xff\x7f.", "memo is out of order"),
        (b"\x80\x04})" + b"\x85" * 300_000 + b"Ns.", "neither a string nor an integer"),
        (b"\x80\x04}\x8e" + b"\xff" * 8 + b".", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"\x10\x20\x30", "no pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_pickle(tmp_path, monkeypatch, content, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / WEIGHTS).write_bytes(content)
    with pytest.raises(ucx.CheckpointError, match=cause):
        ucx.load(tmp_path)
    assert os.listdir() == [WEIGHTS]


def test_an_array_above_4_gb_is_passed_over(tmp_path):
    size, path = 2**32 + 8, tmp_path / WEIGHTS
    head, tail = pickle.dumps({"big": np.full(3, 7, "int8"), "next": noise(2)}, 4).split(b"C\x03\x07\x07\x07")
    with open(path, "wb") as file:
        file.write(head.replace(b"K\x03\x85", b"\x8a\x05" + size.to_bytes(5, "little") + b"\x85"))
        file.write(b"\x8e" + size.to_bytes(8, "little"))
        file.seek(size - 1, os.SEEK_CUR)
        file.write(b"\x05" + tail)
    assert_same(ucx.load(path, keys="next"), {"next": noise(2)})
    header = read_header(path)
    with header.file.opened() as file:
        assert file.read(header.tensors["big"].only_chunk.byte_offset + size - 2, 2) == b"\0\5"


def as_on_the_hub(arrays):
    return {
        key.replace("llama.", "model."): array.T if ".q." in key else array for key, array in arrays.items()
    }


def truncated(array):
    return (array.view("u4") >> 16).astype("u2").view(ml_dtypes.bfloat16)


COPIES = {
    "same": (ARRAYS, "np"),
    "float16": ({key: array.astype("float16") for key, array in ARRAYS.items()}, "np"),
    "truncated": ({key: truncated(array) for key, array in ARRAYS.items()}, "np"),
    "tied": (ARRAYS | {"lm_head.weight": ARRAYS["llama.embed.weight"]}, "np"),
    "torch": (as_on_the_hub(ARRAYS), "pt"),
}


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("copy", COPIES)
def test_equal_copies_load(tmp_path, copy, protocol, caplog):
    write_file(tmp_path / "model.safetensors", *COPIES[copy])
    dump(tmp_path / WEIGHTS, ARRAYS, protocol)
    assert_same(ucx.load(tmp_path), COPIES[copy][0])
    assert require_same_weights(tmp_path) == []
    assert not caplog.text


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize(
    ("key", "changed"), [("llama.embed.weight", -1), ("llama.q.weight", ...), ("llama.norm.bias", 50)]
)
def test_a_change_to_one_tensor_is_refused(tmp_path, copy, key, changed):
    write_file(tmp_path / "model.safetensors", *COPIES[copy])
    tuned = ARRAYS[key].copy()
    tuned[changed] *= 1.03
    dump(tmp_path / WEIGHTS, ARRAYS | {key: tuned})
    for call in ucx.load, require_same_weights:
        with pytest.raises(
            ucx.CheckpointError, match=f"'model.safetensors' and '{WEIGHTS}' differ in .*{key[6:]}'\\."
        ):
            call(tmp_path)
    assert_same(ucx.load(tmp_path / WEIGHTS)[key], tuned)


def test_a_resized_tensor_is_refused(tmp_path):
    write_checkpoint(tmp_path, ARRAYS)
    dump(tmp_path / WEIGHTS, ARRAYS | {"llama.embed.weight": ARRAYS["llama.embed.weight"][:-1]})
    with pytest.raises(ucx.CheckpointError, match="two versions"):
        ucx.load(tmp_path)


@pytest.mark.parametrize(
    "content", [b"version https://git-lfs.github.com/spec/v1", pickle.dumps({"x": noise(1)})]
)
def test_a_copy_that_cannot_be_compared_gives_a_warning(tmp_path, content, caplog):
    write_checkpoint(tmp_path, ARRAYS)
    (tmp_path / WEIGHTS).write_bytes(content)
    assert_same(ucx.load(tmp_path), ARRAYS)
    assert "cannot be compared" in caplog.text


def test_a_callbacks_export_yields_to_the_weights_of_the_training_state(tmp_path):
    for name in "model_state", "optimizer_state":
        write_flex(tmp_path / name, [{key: whole(array) for key, array in ARRAYS.items()}])
    write_file(tmp_path / "model.safetensors", {key: -array for key, array in ARRAYS.items()})
    with pytest.raises(ucx.CheckpointError, match=r"'model_state/0.metadata' and 'model.safetensors' differ"):
        ucx.load(tmp_path)
    commit(tmp_path)
    assert_same(ucx.load(tmp_path), ARRAYS)
    dump(tmp_path / WEIGHTS, {key: -array for key, array in ARRAYS.items()})
    with pytest.raises(ucx.CheckpointError, match=f"and '{WEIGHTS}' differ"):
        ucx.load(tmp_path)
