"""What each rank of a large job holds of a Llama: bfloat16 weights, and AdamW's state with master weights."""

import heapq
from dataclasses import dataclass
from functools import cache
from math import prod

from paddle_ucx.checkpoint.planning.geometry import Geometry
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.checkpoint.planning.save import Holdings, Role, WriteRequest

HIDDEN, KEY_VALUE, INTERMEDIATE, VOCABULARY = 8192, 1024, 28672, 128256
# Each weight's shape, and the axis along which tensor parallelism cuts it.
LAYER = {
    "self_attn.q_proj": ((HIDDEN, HIDDEN), 1),
    "self_attn.k_proj": ((HIDDEN, KEY_VALUE), 1),
    "self_attn.v_proj": ((HIDDEN, KEY_VALUE), 1),
    "self_attn.o_proj": ((HIDDEN, HIDDEN), 0),
    "mlp.gate_proj": ((HIDDEN, INTERMEDIATE), 1),
    "mlp.up_proj": ((HIDDEN, INTERMEDIATE), 1),
    "mlp.down_proj": ((INTERMEDIATE, HIDDEN), 0),
    "input_layernorm": ((HIDDEN,), None),
    "post_attention_layernorm": ((HIDDEN,), None),
}
FIRST = {"llama.embed_tokens.weight": ((VOCABULARY, HIDDEN), 0)}
LAST = {"llama.norm.weight": ((HIDDEN,), None), "lm_head.weight": ((HIDDEN, VOCABULARY), 1)}
# In elements, as Paddle has them: a buffer of `split_param`, its alignment, and what stage 3 leaves whole.
BUFFER, ALIGNMENT, SEGMENT = 128 << 20, 128, 1 << 20


@dataclass(frozen=True)
class LargeJob:
    """The axes from the innermost: tensor, sharding, pipeline, and the replicas that fill up the ranks."""

    ranks: int
    tensor: int = 1
    pipeline: int = 1
    sharding: int = 1
    kind: str = "stage 1"  # or "split_param" or "stage 3"
    layers: int = 80

    def position(self, rank):
        """Equal on replicas."""
        rest, tensor_rank = divmod(rank, self.tensor)
        rest, shard = divmod(rest, self.sharding)
        return tensor_rank, shard, rest % self.pipeline

    @cache  # noqa: B019
    def holdings(self, tensor_rank, shard, stage):
        """By part, and the local shape of each of its requests."""
        weights, shapes = self._weights(tensor_rank, stage), {}

        @cache
        def request(geometry, dtype, position=0):
            nbytes = prod(geometry.local_shape) * (2 if dtype == "bfloat16" else 4)
            made = WriteRequest(geometry.specs, dtype, nbytes, Role.TRAINED, stage, "", "", position)
            shapes[made] = geometry.local_shape
            return made

        states = self._states(weights, shard, self._ranges(tensor_rank, stage))
        weights = states if self.kind == "stage 3" else weights
        masters = {key: request(geometry, "float32") for key, geometry in states.items()}
        counter = request(Geometry.whole((1,)), "float32")
        slots = {"moment1_0": None, "moment2_0": None, "beta1_pow_acc_0": counter, "beta2_pow_acc_0": counter}
        parts = {
            "model": {key: request(geometry, "bfloat16", tensor_rank) for key, geometry in weights.items()},
            "optimizer": {f"{key}/{slot}": slots[slot] or masters[key] for key in masters for slot in slots},
            "master_weights": masters,
            "ucx_state": {},
        }
        return {part: Holdings(*map(_shared, Holdings.of(held))) for part, held in parts.items()}, shapes

    @cache  # noqa: B019
    def _weights(self, tensor_rank, stage):
        count = self.layers // self.pipeline
        layers = range(stage * count, (stage + 1) * count)
        held = {f"llama.layers.{number}.{name}.weight": LAYER[name] for number in layers for name in LAYER}
        held = ({} if stage else FIRST) | held | (LAST if stage == self.pipeline - 1 else {})
        return {
            key: Geometry.whole(shape)
            if axis is None
            else Slice(axis, tensor_rank, self.tensor).geometry(key, shape)
            for key, (shape, axis) in held.items()
        }

    @cache  # noqa: B019
    def _ranges(self, tensor_rank, stage):
        """For each sharding rank, its flat range of each weight's state. None is all of it."""
        sizes = {key: prod(held.local_shape) for key, held in self._weights(tensor_rank, stage).items()}
        by_shard = [{} for _ in range(self.sharding)]
        if self.kind == "stage 1":
            loads = [(0, shard) for shard in range(self.sharding)]
            for key in sorted(sizes, key=sizes.get, reverse=True):
                load, shard = heapq.heappop(loads)
                heapq.heappush(loads, (load + sizes[key], shard))
                by_shard[shard][key] = None
        elif self.kind == "split_param":
            for starts, length in self._buffers(sizes):
                for key, start in starts.items():
                    for shard in range(start // length, -(-(start + sizes[key]) // length)):
                        begin = max(start, shard * length)
                        end = min(start + self._padded(sizes[key]), (shard + 1) * length)
                        by_shard[shard][key] = begin - start, end - begin
        else:
            return sizes
        return by_shard

    def _states(self, weights, shard, ranges):
        if self.kind == "stage 3":
            lengths = {key: -(-size // self.sharding) for key, size in ranges.items() if size > SEGMENT}
            own = {key: (shard * lengths[key], lengths[key]) if key in lengths else None for key in ranges}
        else:
            own = ranges[shard]
        flattened = cache(Geometry.flattened)
        return {key: flattened(weights[key], *own[key]) if own[key] else weights[key] for key in own}

    def _buffers(self, sizes):
        """Where each weight starts in its buffer, and how much of that a rank gets."""
        starts, filled, end = {}, 0, 0
        for number, (key, size) in enumerate(sizes.items(), 1):
            starts[key], filled, end = end, filled + size, end + self._padded(size)
            if filled >= BUFFER or number == len(sizes):
                yield starts, end // self.sharding
                starts, filled, end = {}, 0, 0

    def _padded(self, size):
        return size + -size % (ALIGNMENT * self.sharding)


@cache
def _shared(value):
    """One object for equal values, or thousands of ranks would not fit into one process."""
    return value


def layouts(ranks, layers=80):
    replicas = ranks // 32
    return {
        "replicas": LargeJob(ranks, layers=layers),
        "tensor 8, pipeline 4": LargeJob(ranks, 8, 4, layers=layers),
        "tensor 8, pipeline 4, stage 1": LargeJob(ranks, 8, 4, min(replicas, 16), layers=layers),
        "tensor 8, pipeline 4, split_param": LargeJob(ranks, 8, 4, replicas, "split_param", layers),
        "tensor 8, split_param": LargeJob(ranks, 8, 1, ranks // 8, "split_param", layers),
        "stage 3": LargeJob(ranks, sharding=ranks, kind="stage 3", layers=layers),
        "stage 3, 8 replicas": LargeJob(ranks, sharding=ranks // 8, kind="stage 3", layers=layers),
    }
