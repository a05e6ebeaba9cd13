"""One of two ranks that try every collective of the emulated MLU, on delayed streams."""

import paddle
import paddle.distributed as dist

from tests import plugin_device

dist.init_parallel_env()
rank = dist.get_rank()
plugin_device.set_delay(20)


def own(dtype="float32"):
    return paddle.to_tensor([1 + rank, 5 - 2 * rank], dtype)


for operation, expected in [
    (dist.ReduceOp.SUM, [3, 8]),
    (dist.ReduceOp.MAX, [2, 5]),
    (dist.ReduceOp.MIN, [1, 3]),
]:
    for dtype in "float32", "float16", "int64":
        dist.all_reduce(tensor := own(dtype), operation)
        assert tensor.tolist() == expected
dist.reduce(tensor := own(), dst=1)
assert tensor.tolist() == [[1, 5], [3, 8]][rank]
dist.broadcast(tensor := own(), src=1)
assert tensor.tolist() == [2, 3]
dist.stream.all_gather(tensor := paddle.empty([4]), own())
assert tensor.tolist() == [1, 5, 2, 3]
for dtype in "float32", "int64":
    dist.all_gather(parts := [], own(dtype))
    assert [part.tolist() for part in parts] == [[1, 5], [2, 3]]
dist.all_gather_object(parts := [], "x" * (1 + rank))
assert parts == ["x", "xx"]
dist.stream.reduce_scatter(tensor := paddle.empty([1]), own())
assert tensor.tolist() == [[3], [8]][rank]

dist.stream.alltoall_single(tensor := paddle.empty([2]), own())
assert tensor.tolist() == [[1, 2], [5, 3]][rank]

# One rank receives first: Paddle opens no group on a custom device, so two sends would wait for each other.
sent, tensor = own(), paddle.empty([2])
transfers = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, tensor, 1 - rank)]
for task in dist.batch_isend_irecv(transfers[::-1] if rank else transfers):
    task.wait()
paddle.device.synchronize()
assert tensor.tolist() == [[2, 3], [1, 5]][rank]
dist.barrier()
print("all collectives agree")
