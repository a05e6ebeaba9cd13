"""Saves one sample on each of two ranks: record.py FOLDER [safetensors] [save_replicas] [flat]."""

import sys

import numpy as np
import paddle
import paddle.distributed as dist

folder, *options = sys.argv[1:]
dist.init_parallel_env()
rank, mesh = dist.get_rank(), dist.ProcessMesh([0, 1], dim_names=["x"])
random = np.random.default_rng(0)
whole = {
    "rows": random.standard_normal((8, 6), "float32"),
    "columns": random.standard_normal((5, 8), "float32"),
    "layer.half": random.standard_normal((3, 4)).astype("float16"),
    "layer.bfloat16": random.integers(0x3000, 0xC000, (4, 3)).astype("uint16") & 0xBFFF,
    "layer.transposed": random.standard_normal((3, 5), "float32"),
    "mask": np.array([True]),
    "same_mask": np.array([True]),
    "step": np.array(7, "int64"),
}
state = {key: paddle.to_tensor(values) for key, values in whole.items()}
if "safetensors" not in options:
    state["layer.transposed"] = paddle.to_tensor(whole["layer.transposed"].T.copy()).transpose([1, 0])
    state["float8"] = paddle.to_tensor([1.0, -2.0, 0.5]).astype("float8_e4m3fn")
    whole["float8"] = np.array([0x38, 0xC0, 0x30], "uint8")
if "flat" in options:
    for key, (start, stop) in {"rows": [(0, 20), (20, 48)][rank], "columns": [(13, 40), (0, 13)][rank]}.items():
        shape, vector = whole[key].shape, paddle.to_tensor(whole[key].ravel()[start:stop])
        state[key] = dist.ShardedWeight(key, vector, shape, shape, (0, 0), True, slice(start, stop))
else:
    state["rows"] = dist.shard_tensor(state["rows"], mesh, [dist.Shard(0)])
    state["columns"] = dist.shard_tensor(state["columns"], mesh, [dist.Shard(1)])
state["layer"] = {key[6:]: state.pop(key) for key in list(state) if key.startswith("layer.")}
dist.save_state_dict(state, folder, **{name: True for name in options if name != "flat"})
if rank == 0:
    np.savez(f"{folder}.npz", **whole)
dist.barrier()
