"""One of the ranks that save a checkpoint for the resharding benchmark.

Usage: resharding_rank.py FOLDER tensor|stage3 LAYERS
"""

import sys

import paddle
import paddle.distributed as dist
from paddle.distributed.sharding import group_sharded_parallel
from paddle.nn.initializer import Constant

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
    model = paddle.nn.Layer()
    for key, shape in shapes.items():
        layer = model
        for name in key.split(".")[:-1]:
            layer = layer._sub_layers.setdefault(name, paddle.nn.Layer())
        layer.weight = layer.create_parameter(shape, dtype="float16", default_initializer=Constant())
        layer.weight.set_value(contents(key, shape))
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), multi_precision=True)
    ucx.save(folder, group_sharded_parallel(model, optimizer, "p_g_os")[0])


if __name__ == "__main__":
    if dist.get_world_size() > 1:
        dist.init_parallel_env()
    save(sys.argv[1], sys.argv[2], llama_shapes(int(sys.argv[3])))
