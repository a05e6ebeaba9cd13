"""A program's own `dist.load_state_dict` under `fast_loading`, and the views that plan it."""

import shutil

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import ShardedWeight

import paddle_ucx as ucx
from paddle_ucx.checkpoint.formats.converted import both_views
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.integrations.stored_views import StoredView
from tests.integrations.hub_folders import only_our_reader
from tests.launching import CPU, MLU, runs_on
from tests.samples import assert_same, noise, write_checkpoint, write_file
from tests.state.layouts import job

pytestmark = pytest.mark.mainly_paddlenlp
STORED = {"a": noise(4, 6), "b": noise(4, 6, seed=1), "c": noise(2, 3, 4)}


def zeros(*shape, dtype="float32"):
    return paddle.to_tensor(np.zeros(shape, "float32")).astype(dtype)


def shard(key, shape, global_shape=None, offset=None, flat=None, dtype="float32"):
    tensor = zeros(*([flat.stop - flat.start] if flat else shape), dtype=dtype)
    return ShardedWeight(
        key, tensor, shape, global_shape or shape, offset or (0,) * len(shape), bool(flat), flat
    )


def load(targets, folder, *statements):
    aoa_config = {"aoa_statements": list(statements)} if statements else None
    dist.load_state_dict(targets, str(folder), safetensors=True, aoa_config=aoa_config)
    return {key: getattr(target, "local_tensor", target) for key, target in targets.items()}


@pytest.fixture
def folder(tmp_path):
    write_file(tmp_path / "any name.safetensors", STORED)
    return tmp_path


@pytest.mark.parametrize(
    ("statements", "shape"),
    [
        (["a^T, b^T -> x, axis=1"], (6, 8)),
        (["a, b -> x, fused_ffn"], (4, 12)),
        (["c -> t, permute='[2, 0, 1]'", "t -> x, y, axis=0"], (2, 2, 3)),
        (["a -> t, dtype='bfloat16'", "t^T -> x"], (6, 4)),
    ],
)
def test_statements_give_what_paddle_gives(folder, statements, shape):
    dtype = "bfloat16" if "dtype" in statements[0] else "float32"
    with only_our_reader():
        loaded = load({"x": shard("x", shape, dtype=dtype)}, folder, *statements)
    assert [path.name for path in folder.iterdir()] == ["any name.safetensors"]
    expected = load({"x": shard("x", shape, dtype=dtype)}, folder, *statements)
    assert loaded["x"].numpy().tobytes() == expected["x"].numpy().tobytes()


def test_plain_tensors_keep_their_dtype_and_nested_keys_are_joined(tmp_path):
    write_checkpoint(tmp_path, {"model.w": STORED["a"]}, {"step": np.array(3.0, "float32")})
    targets = {"model": {"w": zeros(4, 6, dtype="float64")}, "step": zeros(1)}
    with only_our_reader():
        load(targets, tmp_path)
    assert_same(targets["model"]["w"], STORED["a"].astype("float64"))
    assert targets["step"].tolist() == [3]


@runs_on(CPU, slow=[MLU])
@pytest.mark.parametrize("flat", [slice(0, 18), slice(1, 17), slice(4, 5), slice(5, 5)], ids=str)
def test_a_flat_range_of_a_transposed_shard(folder, flat):
    targets = {"x": shard("x", (6, 3), (6, 8), (0, 2), flat), "a": shard("a", (4, 6))}
    with only_our_reader():
        loaded = load(targets, folder, "a^T, b^T -> x, axis=1")
    assert_same(loaded["x"], np.hstack([STORED["a"].T, STORED["b"].T])[:, 2:5].ravel()[flat])


def test_the_optimizers_state_follows_its_weights_statements_without_their_casts(tmp_path):
    stored = {"a.moment1_0": STORED["a"], "a.w_0": STORED["b"], "a.beta1_pow_acc_0": noise(1)}
    write_file(tmp_path / "state.safetensors", stored)
    expected = {f"x{key[1:]}": array.T.copy() for key, array in stored.items()}
    targets = {key: shard(key, array.shape) for key, array in expected.items()}
    with only_our_reader():
        assert_same(load(targets, tmp_path, "a -> t, dtype='bfloat16'", "t^T -> x"), expected)


def test_a_statement_can_leave_a_target_alone(folder):
    with only_our_reader():
        loaded = load({"a": shard("a", (4, 6)), "new": shard("new", (2,))}, folder, "_ -> new")
    assert_same(loaded, {"a": STORED["a"], "new": np.zeros(2, "float32")})


@pytest.mark.parametrize("statements", [[], ["b -> unused"]], ids=["by key", "by statements"])
@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [
        ("a", (5, 6), r"target is \[5, 6\]"),
        ("a", (3, 6), r"target is \[3, 6\]"),
        ("x", (4, 6), "it lacks 'x'"),
    ],
)
def test_a_target_that_does_not_fit_is_an_error_before_any_write(folder, statements, key, shape, message):
    targets = {"b": shard("b", (4, 6)), key: shard(key, shape)}
    with ucx.fast_loading(), pytest.raises(ucx.CheckpointError, match=message):
        load(targets, folder, *statements)
    assert not targets["b"].local_tensor.numpy().any()


def test_two_copies_are_an_error_unless_an_index_decides(folder):
    write_file(folder / "stale.safetensors", {"a": STORED["b"]})
    with ucx.fast_loading(), pytest.raises(ucx.CheckpointError, match="second copy of 'a'"):
        load({"a": zeros(4, 6)}, folder)
    write_checkpoint(folder, {"a": -STORED["a"]})
    with only_our_reader():
        assert_same(load({"a": zeros(4, 6), "b": zeros(4, 6)}, folder), {"a": -STORED["a"], "b": STORED["b"]})


def test_a_tied_weight_needs_only_one_of_its_keys(folder):
    with only_our_reader():
        assert_same(load(dict.fromkeys("xa", zeros(4, 6)), folder)["x"], STORED["a"])


@pytest.mark.parametrize("safetensors", [False, True])
def test_a_flex_checkpoint(tmp_path, safetensors):
    saved = {key: paddle.to_tensor(array) for key, array in STORED.items()}
    dist.save_state_dict(saved, str(tmp_path), safetensors=safetensors)
    targets = {"a": zeros(4, 6), "c": zeros(2, 3, 4)}
    with only_our_reader():
        dist.load_state_dict(targets, str(tmp_path), unique_id=0)
        fused = load({"x": shard("x", (8, 6))}, tmp_path, "a, b -> x, axis=0")
    assert_same(
        targets | fused, {"a": STORED["a"], "c": STORED["c"], "x": np.vstack([STORED["a"], STORED["b"]])}
    )


@runs_on(job("tensor"))
def test_files_that_only_their_writers_see_are_left_to_paddle(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(paddle.Tensor, "cuda", lambda tensor: tensor)
    rank = dist.get_rank()
    saved = shard("a", (2, 6), (4, 6), (2 * rank, 0))
    saved.local_tensor.set_value(STORED["a"][2 * rank : 2 * rank + 2])
    dist.save_state_dict({"a": saved}, str(tmp_path / "all"))
    current_coordinator().barrier("saved")
    others = shutil.ignore_patterns(f"{1 - rank}_0.distcp")
    shutil.copytree(tmp_path / "all", host := tmp_path / f"host{rank}", ignore=others)
    target = shard("a", (4, 3), (4, 6), (0, 3 * rank))
    with ucx.fast_loading():
        dist.load_state_dict({"a": target}, str(host))
    assert_same(target.local_tensor, STORED["a"][:, 3 * rank : 3 * rank + 3].copy())
    assert "the ranks see different files" in caplog.text


def test_tied_targets_must_get_equal_values(folder):
    with ucx.fast_loading(), pytest.raises(ucx.CheckpointError, match="stored values differ"):
        load(dict.fromkeys("ab", zeros(4, 6)), folder)


def test_a_cast_that_rounds_on_the_way_is_left_to_paddle(folder, caplog):
    with ucx.fast_loading():
        loaded = load(
            {"x": shard("x", (4, 6))}, folder, "a -> t, dtype='bfloat16'", "t -> x, dtype='float32'"
        )
    assert_same(loaded["x"], STORED["a"].astype("bfloat16").astype("float32"))
    assert caplog.text.count("round 'x' to bfloat16") == 1


@runs_on(job("tensor"))
def test_an_error_on_one_rank_is_raised_on_all(tmp_path):
    current_coordinator().run_on_rank0("write", lambda: bool(write_checkpoint(tmp_path, STORED)))
    key = "ax"[dist.get_rank()]
    with ucx.fast_loading(), pytest.raises(ucx.CheckpointError, match="it lacks 'x'"):
        load({key: zeros(4, 6)}, tmp_path)


@pytest.mark.parametrize(
    "rearrange",
    [
        lambda a, b, c: np.concatenate(np.split(a, 3, axis=-1)[::-1] + np.split(b, [1, 5], 1), axis=-1).T[
            2:-3
        ],
        lambda a, b, c: np.concatenate([a.T, np.transpose(b, [1, 0])])[..., 1:],
        lambda a, b, c: np.split(np.transpose(c, (2, 0, 1))[1:], 3, axis=2)[1].transpose((1, 2, 0))[
            1:, :, 1:
        ],
    ],
)
def test_a_view_describes_what_numpy_makes_of_the_arrays(rearrange):
    view = rearrange(*(StoredView.whole(key, array.shape) for key, array in STORED.items()))
    values = np.full(view.shape, np.nan, "float32")
    for block in view.blocks:
        stored, filled = both_views(block, STORED[block.stored_key], values)
        filled[...] = stored
    assert_same(values, np.ascontiguousarray(rearrange(*STORED.values())))


@pytest.mark.parametrize(
    "use",
    [
        np.asarray,
        np.negative,
        lambda view: np.reshape(view, -1),
        lambda view: view[::2],
        lambda view: view[0],
    ],
)
def test_a_view_refuses_what_it_cannot_describe(use):
    with pytest.raises(TypeError):
        use(StoredView.whole("a", (4, 6)))
