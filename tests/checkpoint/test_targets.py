"""Where tensors land."""

import gc

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_ucx as ucx
from paddle_ucx.checkpoint.io import transfer
from tests.launching import CPU, MLU, runs_on
from tests.samples import UPSTREAM, assert_same, noise, reference, values, write_checkpoint, write_file

pytestmark = runs_on(CPU, MLU)


@pytest.fixture(autouse=True, params=[transfer.STAGING_BYTES] + [192] * (paddle.get_device() != "cpu"))
def _staging_size(request, monkeypatch):
    monkeypatch.setattr(transfer, "STAGING_BYTES", request.param)


@pytest.fixture
def save(tmp_path):
    return lambda arrays, layout="np": write_file(tmp_path / "model.safetensors", arrays, layout)


def zeros(*shape, dtype="float32"):
    return paddle.to_tensor(np.zeros(shape, dtype))


class Tied(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 8)
        self.head = nn.Layer()
        self.head.weight = self.embed.weight


def test_parameters_keep_their_memory_and_the_report_adds_up(tmp_path):
    layer = nn.Linear(20, 30)
    layer.register_buffer("steps", zeros(dtype="int64"))
    arrays = {"weight": noise(20, 30), "bias": noise(30), "steps": np.array(2**40 + 1)}
    addresses = [tensor.data_ptr() for tensor in layer.state_dict().values()]
    report = ucx.load_into(layer, write_checkpoint(tmp_path, *({key: arrays[key]} for key in arrays)))
    assert_same(layer.state_dict(), arrays)
    assert [tensor.data_ptr() for tensor in layer.state_dict().values()] == addresses
    assert not layer.weight.stop_gradient
    assert (report.loaded_keys, report.bytes_read) == (["bias", "steps", "weight"], 630 * 4 + 8)
    assert report.seconds > 0
    assert str(report).startswith("3 tensors")


def test_returned_tensors_own_their_memory(save):
    arrays = {"a": noise(50), "b": noise(50, seed=1)}
    path = save(arrays)
    loaded = ucx.load(path)
    assert not loaded["a"]._is_shared_buffer_with(loaded["b"])
    assert str(loaded["a"].place) == str(zeros(1).place)
    path.write_bytes(bytes(path.stat().st_size))
    gc.collect()
    assert_same(loaded, arrays)


@pytest.mark.parametrize(
    "dtype",
    [
        *("bool", "int8", "int16", "int32", "int64", "uint8", "complex64"),
        *("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64"),
    ],
)
def test_every_dtype_keeps_every_bit(save, dtype):
    raw = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, (9, 256), "u1")
    array = raw.view(dtype)
    for transpose, expected in (False, array), ("w", array.T):
        tensor = ucx.load(save({"w": array}), transpose=transpose)["w"]
        assert tensor.dtype == getattr(paddle, dtype)
        assert tensor.cpu().view("uint8").numpy().tobytes() == expected.tobytes()


def test_the_libraries_parts_arrive_intact():
    for name, part in ("nlp-bf16h", "model"), ("nlp2-tp", "optimizer"):
        assert_same(ucx.load(UPSTREAM / name, part), reference(UPSTREAM / name, part))
    on_host = ucx.load(UPSTREAM / "nlp2-O2", "optimizer", device="cpu")
    assert all(tensor.place.is_cpu_place() for tensor in on_host.values())
    assert_same(
        ucx.load(UPSTREAM / "nlp2-O2", "optimizer"), {key: values(tensor) for key, tensor in on_host.items()}
    )


def test_keys_that_differ_are_reported_when_not_strict(save, caplog):
    target = {"both": zeros(2), "here": zeros(2)}
    path = save({"both": noise(2), "there": noise(2)})
    report = ucx.load_into(target, path, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["here"], ["there"])
    assert_same(target, {"both": noise(2), "here": np.zeros(2, "f4")})
    with pytest.raises(ucx.CheckpointError, match="checkpoint lacks 'here'; the target lacks 'there'"):
        ucx.load_into(target, path)
    assert not caplog.text


def test_a_load_that_matches_no_tensor_is_an_error(save, tmp_path):
    path = save({"dense.weight": noise(2)})
    for target in {"backbone.dense.weight": zeros(2)}, {}:
        with pytest.raises(ucx.CheckpointError, match=r"nothing would be loaded: it has 'dense\.weight'"):
            ucx.load_into(target, path, strict=False)
    with pytest.raises(ucx.CheckpointError, match="nothing would be loaded"):
        ucx.load_into({"dense.weight": zeros(2), "head": zeros(2)}, path, strict=False, keys="head")
    for keys in [], lambda key: False:
        with pytest.raises(ucx.CheckpointError, match="it takes none of"):
            ucx.load(path, keys=keys)
        with pytest.raises(ucx.CheckpointError, match="it takes none of"):
            ucx.load_into({"dense.weight": zeros(2)}, path, keys=keys)
    adapter = write_file(tmp_path / "peft_model.safetensors", {"q.lora_A": noise(2)})
    with pytest.raises(ucx.CheckpointError, match="nothing would be loaded"):
        ucx.load_into({"q.weight": zeros(2)}, adapter, strict=False)


@pytest.mark.parametrize("keys", [["x[0].a", "x[0].b"], "x[0].*", lambda key: "0" in key])
def test_a_filter_narrows_both_sides(save, keys):
    arrays = {"x[0].a": noise(2), "x[0].b": noise(3)}
    path = save(arrays | {"x[1].a": noise(4)})
    assert_same(ucx.load(path, keys=keys), arrays)
    target = {"x[0].a": zeros(2), "x[0].b": zeros(3), "y": zeros(1)}
    report = ucx.load_into(target, path, keys=keys)
    assert (report.missing_keys, report.unexpected_keys, report.bytes_read) == ([], [], 20)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_tensor_parallel_rank_gets_its_slices_cast(save, rank):
    q, k, v, gate, up, down = (noise(8, width, seed=seed) for seed, width in enumerate([16, 4, 4, 6, 6, 10]))
    path = save(
        {"qkv": np.hstack([q, k, v]), "gate_up": np.hstack([gate, up]), "down": down, "norm": noise(8)}
    )
    slices = {
        "qkv": ucx.Slice.column(rank, 2, fused=(16, 4, 4)),
        "gate_*": ucx.Slice.column(rank, 2, fused=2),
        "down": ucx.Slice.row(rank, 2),
    }
    expected = {
        "qkv": np.hstack([np.hsplit(part, 2)[rank] for part in (q, k, v)]),
        "gate_up": np.hstack([np.hsplit(part, 2)[rank] for part in (gate, up)]),
        "down": np.vsplit(down, 2)[rank],
        "norm": noise(8),
    }
    target = {key: zeros(*array.shape, dtype="float16") for key, array in expected.items()}
    assert ucx.load_into(target, path, slices=slices).bytes_read == sum(
        array.nbytes for array in expected.values()
    )
    assert_same(target, {key: array.astype("float16") for key, array in expected.items()})
    assert_same(ucx.load(path, slices=slices), expected)


@pytest.mark.parametrize("dtype", ["float16", paddle.bfloat16, np.float64])
def test_a_cast_rounds_as_paddle_does(save, dtype):
    array = noise(5000)
    expected = paddle.to_tensor(array, place="cpu").astype(dtype)
    assert_same(ucx.load(save({"w": array}), dtype=dtype)["w"], values(expected))


@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
def test_a_cast_does_not_make_infinities(save, stored):
    with pytest.raises(ucx.CheckpointError, match=r"^w: it has values too large for float16"):
        ucx.load(save({"w": np.array([1, 1e5], stored)}), dtype="float16")
    assert ucx.load(save({"w": np.array([-np.inf], stored)}), dtype="float16")["w"].item() == -np.inf


def test_integers_only_widen_and_8_bit_floats_stay(save):
    target = {"n": zeros(1, dtype="int64")}
    ucx.load_into(target, save({"n": np.array([-3], "i1")}))
    assert target["n"].item() == -3
    for stored, dtype in ("int64", "int32"), ("int8", "float32"), ("float8_e4m3fn", "float32"):
        with pytest.raises(ucx.CheckpointError, match="is not safe"):
            ucx.load_into({"n": zeros(1, dtype=dtype)}, save({"n": np.array([1], stored)}))


@pytest.mark.parametrize("keys", [["embed.weight"], ["head.weight"], ["embed.weight", "head.weight"]])
def test_tied_parameters_load_from_either_name_and_stay_tied(save, keys):
    model = Tied()
    report = ucx.load_into(model, save(dict.fromkeys(keys, noise(12, 8))))
    assert_same(model.embed.weight, noise(12, 8))
    assert model.head.weight is model.embed.weight
    assert (report.loaded_keys, report.bytes_read) == (["embed.weight", "head.weight"], 384)


def test_an_untied_checkpoint_does_not_enter_a_tied_model(save):
    model, other = Tied(), noise(12, 8)
    other[-1, -1] += 1
    before = values(model.embed.weight)
    with pytest.raises(
        ucx.CheckpointError, match=r"ties it to 'embed\.weight', but their stored values differ"
    ):
        ucx.load_into(model, save({"embed.weight": noise(12, 8), "head.weight": other}))
    assert_same(model.embed.weight, before)


def test_a_transposed_view_counts_as_tied(save):
    matrix = zeros(12, 8)
    target = {"head": matrix.T, "embed": matrix}
    ucx.load_into(target, save({"embed": noise(12, 8), "head": noise(12, 8).T}))
    assert_same(matrix, noise(12, 8))
    with pytest.raises(ucx.CheckpointError, match="values differ"):
        ucx.load_into(target, save({"embed": noise(12, 8), "head": noise(12, 8).reshape(8, 12)}))


def test_lazy_parameters_are_loaded_in_place_of_their_initialiser(save):
    with paddle.LazyGuard():
        model = Tied()
        model.extra = nn.Linear(2, 2)
    weight = model.embed.weight
    report = ucx.load_into(model, save({"embed.weight": noise(12, 8)}), strict=False)
    assert report.missing_keys == ["extra.weight", "extra.bias"]
    assert not model.extra.weight._is_initialized()
    for parameter in model.parameters():
        parameter.initialize()
    assert model.head.weight is weight
    assert str(weight.place) == str(zeros(1).place)
    assert_same(weight, noise(12, 8))
    model.embed(paddle.to_tensor([3])).sum().backward()
    assert weight.grad.numpy().sum() == 8


def test_views_of_a_fused_buffer_fill_the_buffer_and_nothing_else(save):
    buffer = zeros(200)
    layer = nn.Linear(10, 9)
    buffer._slice(3, 93)._share_buffer_to(layer.weight)
    buffer._slice(100, 109)._share_buffer_to(layer.bias)
    ucx.load_into(layer, save({"weight": noise(10, 9), "bias": noise(9)}))
    expected = np.zeros(200, "f4")
    expected[3:93], expected[100:109] = noise(10, 9).ravel(), noise(9)
    assert_same(buffer, expected)


@pytest.mark.parametrize(
    "views",
    [
        lambda whole: {"a": whole.T},
        lambda whole: {"a": whole[:, 1:4], "b": whole[:, 4:9]},
        lambda whole: {"a": whole[::2, ::3]},
        lambda whole: {"a": whole[::-1, 2:5]},
        lambda whole: {"a": whole[:, 3], "b": whole[5, 4:]},
    ],
)
def test_strided_views_are_written_through(save, views):
    expected = noise(14, 10)
    whole = paddle.to_tensor(expected)
    arrays = {key: noise(*view.shape, seed=1) for key, view in views(expected).items()}
    for key, view in views(expected).items():
        view[...] = arrays[key]
    target = views(whole)
    assert not target["a"].is_contiguous()
    ucx.load_into(target, save(arrays))
    assert_same(whole, expected)


def test_targets_that_partly_overlap_are_refused(save):
    buffer = zeros(10)
    with pytest.raises(ucx.CheckpointError, match="overlaps that of 'a'"):
        ucx.load_into({"a": buffer[:6], "b": buffer[5:]}, save({"a": noise(6), "b": noise(5)}))


def test_a_parameter_whose_memory_was_released_is_refused(save):
    layer = nn.Linear(2, 2, bias_attr=False)
    layer.weight._clear_data()
    with pytest.raises(ucx.CheckpointError, match="memory has been released"):
        ucx.load_into(layer, save({"weight": noise(2, 2)}))
