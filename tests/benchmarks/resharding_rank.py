"""One of the ranks that save a checkpoint for the resharding benchmark.

Usage: resharding_rank.py FOLDER tensor|flat LAYERS
"""

import sys

import paddle
import paddle.distributed as dist

import paddle_ucx as ucx
from tests.benchmarks.checkpoints import contents, llama_shapes, shard_of, slices_of


def save(folder, cut, shapes):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if cut == "tensor":
        state = {
            key: paddle.to_tensor(shard_of(key, contents(key, shape), rank, ranks))
            for key, shape in shapes.items()
        }
        ucx.save(folder, state, slices=slices_of(rank, ranks))
        return
    state = {}
    for key, shape in shapes.items():
        values = contents(key, shape).ravel()
        part = slice(values.size * rank // ranks, values.size * (rank + 1) // ranks)
        origin = (0,) * len(shape)
        state[key] = dist.ShardedWeight(key, paddle.to_tensor(values[part]), shape, shape, origin, True, part)
    dist.save_state_dict(state, folder)


if __name__ == "__main__":
    if dist.get_world_size() > 1:
        dist.init_parallel_env()
    save(sys.argv[1], sys.argv[2], llama_shapes(int(sys.argv[3])))
