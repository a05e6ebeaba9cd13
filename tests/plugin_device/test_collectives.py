"""The emulated MLU's collectives, on delayed streams."""

import paddle
import paddle.distributed as dist
import pytest

from tests import plugin_device
from tests.launching import Job, runs_on

RANK = dist.get_rank()


def start():
    dist.init_parallel_env()
    plugin_device.set_delay(20)


pytestmark = runs_on(Job(2, start, mlu=True))


def local(dtype="float32"):
    """[1, 5] on rank 0, and [2, 3] on rank 1."""
    return paddle.to_tensor([1 + RANK, 5 - 2 * RANK], dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
@pytest.mark.parametrize(("operation", "expected"), [("SUM", [3, 8]), ("MAX", [2, 5]), ("MIN", [1, 3])])
def test_all_reduce(operation, expected, dtype):
    dist.all_reduce(tensor := local(dtype), getattr(dist.ReduceOp, operation))
    assert tensor.tolist() == expected


def test_reduce():
    dist.reduce(tensor := local(), dst=1)
    assert tensor.tolist() == [[1, 5], [3, 8]][RANK]


def test_broadcast():
    dist.broadcast(tensor := local(), src=1)
    assert tensor.tolist() == [2, 3]


def test_all_gather():
    dist.stream.all_gather(tensor := paddle.empty([4]), local())
    assert tensor.tolist() == [1, 5, 2, 3]
    for dtype in "float32", "int64":
        dist.all_gather(parts := [], local(dtype))
        assert [part.tolist() for part in parts] == [[1, 5], [2, 3]]
    dist.all_gather_object(parts := [], "x" * (1 + RANK))
    assert parts == ["x", "xx"]


def test_reduce_scatter():
    dist.stream.reduce_scatter(tensor := paddle.empty([1]), local())
    assert tensor.tolist() == [[3], [8]][RANK]


def test_all_to_all():
    dist.stream.alltoall_single(tensor := paddle.empty([2]), local())
    assert tensor.tolist() == [[1, 2], [5, 3]][RANK]


def test_send_and_receive():
    # One rank receives first. Paddle opens no group on a custom device, so two sends would deadlock.
    sent, received = local(), paddle.empty([2])
    transfers = [dist.P2POp(dist.isend, sent, 1 - RANK), dist.P2POp(dist.irecv, received, 1 - RANK)]
    for task in dist.batch_isend_irecv(transfers[::-1] if RANK else transfers):
        task.wait()
    paddle.device.synchronize()
    assert received.tolist() == [[2, 3], [1, 5]][RANK]
    dist.barrier()
