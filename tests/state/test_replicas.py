"""Two ranks on the emulated MLU that save replicas, and count what they copy to the host."""

import numpy as np
import paddle
import pytest
from paddle.distributed import get_rank

import paddle_ucx as ucx
from paddle_ucx.cli import main
from paddle_ucx.state import replicas
from tests.launching import runs_on
from tests.plugin_device import downloads
from tests.samples import assert_same, noise
from tests.state.layouts import job

pytestmark = runs_on(job("sharding", mlu=True))


@pytest.fixture(autouse=True)
def _first_save():
    replicas._caches.clear()


SAME = noise(1500, 1000)
INDEXED, OF_EACH = ["model-00001-of-00001"], ["model.rank00000", "model.rank00001"]


def files(folder):
    return sorted(path.stem for path in folder.glob("*.safetensors"))


def save(output, arrays, trained=False, experts=False):
    """Returns the files, and how often a byte was copied."""
    state = {key: paddle.to_tensor(array, stop_gradient=not trained) for key, array in arrays.items()}
    for tensor in state.values():
        tensor.no_sync = experts
    with downloads.counted() as copies:
        ucx.save(output / "c", state)
    assert main(["verify", str(output / "c")]) == 0
    resumed = {key: paddle.to_tensor(np.zeros_like(array)) for key, array in arrays.items()}
    ucx.resume(output / "c", resumed)
    assert_same(resumed, arrays)
    return files(output / "c"), copies.total / sum(array.nbytes for array in arrays.values())


def differing_at_the_end():
    array = SAME.copy()
    array[-1, -1] = get_rank()
    return array


def test_equal_weights(tmp_path):
    assert save(tmp_path, {"w": SAME, "b": noise(3)}, trained=True) == (INDEXED, 1)


def test_batch_statistics(tmp_path):
    assert save(tmp_path, {"w": SAME, "mean": noise(999, seed=get_rank())}) == (INDEXED + OF_EACH[1:], 1)


def test_experts(tmp_path):
    assert save(tmp_path, {"w": noise(1500, 1000, seed=get_rank())}, True, experts=True) == (OF_EACH, 1)


def test_equal_experts(tmp_path):
    assert save(tmp_path, {"w": SAME}, True, experts=True) == (OF_EACH[:1], 1)


def test_a_buffer_whose_difference_shows_only_after_the_writing(tmp_path):
    written, copied = save(tmp_path, {"w": differing_at_the_end()})
    assert (written, round(copied)) == (INDEXED + OF_EACH[1:], 2)
    assert save(tmp_path, {"w": differing_at_the_end()}) == (written, 1)  # now it is expected
    assert save(tmp_path, {"w": SAME})[0] == INDEXED


def test_a_drifted_weight_is_reported_and_leaves_the_others_loadable(tmp_path, caplog):
    written, copied = save(tmp_path, {"w": differing_at_the_end(), "b": noise(3)}, trained=True)
    assert (written, round(copied)) == (OF_EACH, 2)
    assert ("'w' can resume only at this parallel layout" in caplog.text) == (get_rank() == 0)
    assert_same(ucx.load(tmp_path / "c", keys="b"), {"b": noise(3)})
    with pytest.raises(ucx.CheckpointError, match=r"'w'.*had different values"):
        ucx.load(tmp_path / "c")


def test_replicas_that_lie_differently_in_memory(tmp_path):
    weight = paddle.to_tensor(SAME.T.copy()).T if get_rank() else paddle.to_tensor(SAME)
    weight.stop_gradient = False
    ucx.save(tmp_path / "c", {"w": weight})
    assert files(tmp_path / "c") == INDEXED


def test_moments_that_start_alike_are_written_once(tmp_path):
    """As those of rare words' embeddings do."""
    expert = paddle.nn.Linear(200, 200, bias_attr=False)
    expert.weight.set_value(noise(200, 200, seed=get_rank()))
    expert.weight.no_sync = True
    optimizer = paddle.optimizer.AdamW(parameters=expert.parameters())
    expert(paddle.to_tensor(np.pad(noise(1, 100, seed=get_rank()), [(0, 0), (100, 0)]))).sum().backward()
    optimizer.step()
    with downloads.counted() as copies:
        ucx.save(tmp_path / "c", expert, optimizer)
    assert round(copies.total / noise(200, 200).nbytes, 2) == 3
