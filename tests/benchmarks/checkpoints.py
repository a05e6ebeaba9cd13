"""The checkpoints that the benchmarks load, and the state of the page cache."""

import json
import os
import zlib
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from paddle_ucx import Slice
from tests.samples import INDEX, write_file

HIDDEN, INTERMEDIATE, VOCABULARY = 2048, 5632, 32000
COLUMN_PARALLEL = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head")
ROW_PARALLEL = ("o_proj", "down_proj", "embed_tokens")

_PATTERN = np.random.default_rng(0).standard_normal(1_000_003, np.float32).astype(np.float16)


def llama_shapes(layers):
    shapes = {"llama.embed_tokens.weight": (VOCABULARY, HIDDEN)}
    block = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
    block |= {"mlp.gate_proj": (HIDDEN, INTERMEDIATE), "mlp.up_proj": (HIDDEN, INTERMEDIATE)}
    block |= {"mlp.down_proj": (INTERMEDIATE, HIDDEN)}
    block |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    for layer in range(layers):
        shapes |= {f"llama.layers.{layer}.{name}.weight": shape for name, shape in block.items()}
    return shapes | {"llama.norm.weight": (HIDDEN,), "lm_head.weight": (HIDDEN, VOCABULARY)}


def small_shapes(count):
    return {f"experts.{number}.weight": (16, 16) for number in range(count)}


def contents(key, shape):
    start = zlib.crc32(key.encode()) % (len(_PATTERN) // 2)
    return np.resize(_PATTERN[start : start + prod(shape)], shape)


def slices_of(rank, ranks):
    slices = {f"*{name}.weight": Slice.column(rank, ranks) for name in COLUMN_PARALLEL}
    return slices | {f"*{name}.weight": Slice.row(rank, ranks) for name in ROW_PARALLEL}


def shard_of(key, array, rank, ranks):
    if any(name in key for name in COLUMN_PARALLEL + ROW_PARALLEL):
        return np.split(array, ranks, axis=int(any(name in key for name in COLUMN_PARALLEL)))[rank]
    return array


@dataclass
class Checkpoint:
    """A unified checkpoint of float16 tensors, whose contents follow from their keys."""

    folder: Path
    shapes: dict[str, tuple[int, ...]]

    @property
    def nbytes(self):
        return 2 * sum(map(prod, self.shapes.values()))

    @property
    def files(self):
        return sorted(map(str, self.folder.glob("*.safetensors")))

    def write(self, file_count):
        self.folder.mkdir()
        weight_map, written, total = {}, 0, self.nbytes
        for key, shape in self.shapes.items():
            weight_map[key] = f"model-{written * file_count // total + 1:05}-of-{file_count:05}.safetensors"
            written += 2 * prod(shape)
        for name in set(weight_map.values()):
            keys = [key for key in weight_map if weight_map[key] == name]
            write_file(self.folder / name, {key: contents(key, self.shapes[key]) for key in keys})
        (self.folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
        return self

    def evict(self):
        for name in self.files:
            with open(name, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def warm(self):
        """Leave the page cache as one plain read of the files leaves it."""
        self.evict()
        for name in self.files:
            with open(name, "rb", buffering=0) as file:
                while file.read(1 << 20):
                    pass
