"""What makes a folder from `save` right for its library's `from_pretrained`, with default arguments.

PaddleFormers takes every folder for Hugging Face's layout, whatever its files say.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from paddle_ucx import storage
from paddle_ucx.backend import conventions, flex, layers, tensors
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint import tied_keys
from paddle_ucx.checkpoint.formats import converted
from paddle_ucx.checkpoint.formats.converted import Block
from paddle_ucx.checkpoint.io.writer import Contents, Converted
from paddle_ucx.checkpoint.metadata import Shape, covers

Table = Mapping[str, tuple[str, Shape]]  # the dtype and shape of each of a model's tensors

_log = logging.getLogger("paddle_ucx")


class Conversion(NamedTuple):
    """A mapping from a model's tensors to the stored ones. Keys without `blocks` are stored unchanged."""

    blocks: dict[str, list[Block]]
    stored_shapes: dict[str, Shape]

    @classmethod
    def decoded(cls, blocks: Mapping[str, Any], stored_shapes: Mapping[str, Any]) -> "Conversion":
        """From its fields as JSON gives them back."""

        def block_of(fields: Any) -> Block:
            return Block._make(value if isinstance(value, str) else tuple(value) for value in fields)

        shapes = {key: tuple(shape) for key, shape in stored_shapes.items()}
        return cls({key: list(map(block_of, rows)) for key, rows in blocks.items()}, shapes)

    def of_keys(self, keys: Iterable[str]) -> "Conversion":
        blocks = {key: self.blocks[key] for key in keys if key in self.blocks}
        stored = (name for key in blocks for name in self.stored_keys(key))
        return Conversion(blocks, {name: self.stored_shapes[name] for name in stored})

    def of_file(self, memories: Mapping[str, Memory]) -> tuple[Contents, dict[str, str]]:
        """With the file's metadata."""
        contents: dict[str, Any] = {key: memory for key, memory in memories.items() if key not in self.blocks}
        in_file = {key: self.blocks[key] for key in memories if key in self.blocks}
        for key, blocks in in_file.items():
            for block in blocks:
                empty = Converted(memories[key].dtype, self.stored_shapes[block.stored_key], [])
                contents.setdefault(block.stored_key, empty).blocks.append((block, memories[key]))
        return contents, converted.metadata({key: memories[key].shape for key in in_file}, in_file)

    def stored_keys(self, key: str) -> list[str]:
        return [block.stored_key for block in self.blocks[key]] if key in self.blocks else [key]

    def by_stored_key(self, writers: Mapping[str, int]) -> dict[str, int]:
        return {stored_key: rank for key, rank in writers.items() for stored_key in self.stored_keys(key)}

    def joined_keys(self) -> list[list[str]]:
        """The keys that make up a stored tensor together, and so need one writer."""
        sources = defaultdict(set)
        for key in self.blocks:
            for stored_key in self.stored_keys(key):
                sources[stored_key].add(key)
        return tied_keys.joined(keys for keys in sources.values() if len(keys) > 1)


# Working one out takes a large model seconds, and a job saves the same model again and again.
_known: WeakKeyDictionary[Any, tuple[Any, Conversion | None]] = WeakKeyDictionary()


def conversion_of(model: Any, table: Table, writers: Mapping[str, int]) -> Conversion | None:
    """`table` has the tensors of all ranks, and `writers` the lowest rank that holds each."""
    inner = layers.unwrapped(model)
    if not _expects_conversion(inner):
        return None
    if _known.get(inner, (None,))[0] != (table, writers):
        _known[inner] = (table, writers), _checked_conversion(inner, table, writers)
    return _known[inner][1]


def is_of_library(model: Any) -> bool:
    return hasattr(getattr(layers.unwrapped(model), "config", None), "save_pretrained")


class ConfigFiles(NamedTuple):
    """Copies of a model's configuration, and of the one for generating if it has that."""

    configs: list[Any]
    needs_conversion: bool

    def write(self, folder: Path, conversion: Conversion | None) -> None:
        if conversion is None and self.needs_conversion:
            return  # without them, from_pretrained fails and does not load wrong weights
        with storage.local_folder(folder) as local:
            for config in self.configs:
                config.save_pretrained(str(local))


def config_files(model: Any) -> ConfigFiles | None:
    if not is_of_library(model):
        return None
    inner = layers.unwrapped(model)
    configs = [config := deepcopy(inner.config)]
    dtypes = [tensors.dtype_name(parameter.dtype) for parameter in inner.parameters()]
    if floats := [dtype for dtype in dtypes if dtype in ("bfloat16", "float16", "float32", "float64")]:
        # from_pretrained builds the model in this dtype. Norms and gates may be wider than the rest.
        config.dtype = min(floats, key=lambda dtype: int(dtype[-2:]))
    if not getattr(config, "architectures", True):
        config.architectures = [type(inner).__name__.removesuffix("Pipe")]
    if hasattr(getattr(inner, "generation_config", None), "save_pretrained") and inner.can_generate():
        configs.append(deepcopy(inner.generation_config))
    return ConfigFiles(configs, _expects_conversion(inner))


def _expects_conversion(model: Any) -> bool:
    return (
        layers.is_layer(model) and hasattr(type(model), "transpose_weight_keys") and hasattr(model, "config")
    )


def _checked_conversion(model: Any, table: Table, writers: Mapping[str, int]) -> Conversion | None:
    shapes = {key: shape for key, (_, shape) in table.items()}
    try:
        conversion = (
            _by_statements(model, shapes) if flex.has_conversions(model) else _by_transposes(model, shapes)
        )
        sources = defaultdict(list)
        for key, blocks in conversion.blocks.items():
            if not covers(shapes[key], (block.box for block in blocks)):
                raise ValueError(f"they do not fill {key!r}")
            for block in blocks:
                sources[block.stored_key].append((key, block))
        for stored_key, parts in sources.items():
            is_full = covers(conversion.stored_shapes[stored_key], (block.stored_box for _, block in parts))
            is_taken = stored_key in shapes and stored_key not in conversion.blocks
            if not is_full or is_taken or len({(table[key][0], writers[key]) for key, _ in parts}) > 1:
                raise ValueError(f"{stored_key!r} cannot be made from the model's tensors")
    except Exception as error:  # the model's own code has run, and a checkpoint must not be lost over it
        _log.warning(
            "from_pretrained could not give this %s back (%r). Its checkpoints get no config.json, so "
            "that it refuses them. Use ucx.load_into.",
            type(model).__name__,
            error,
        )
        return None
    return conversion


def _by_transposes(model: Any, shapes: Mapping[str, Shape]) -> Conversion:
    declared = model.transpose_weight_keys or ()
    keys = [
        key for key, shape in shapes.items() if len(shape) == 2 and conventions.is_declared(key, declared)
    ]
    return Conversion(
        {key: [Block((0, 0), shapes[key], key, (0, 0), (1, 0))] for key in keys},
        {key: shapes[key][::-1] for key in keys},
    )


def _by_statements(model: Any, shapes: Mapping[str, Shape]) -> Conversion:
    stored_shapes, copies = flex.conversions(model, shapes)
    blocks_by_key, claimed = {}, set[tuple[str, Shape]]()
    # A tied head is filled from the embedding's tensor. It is stored under its own key as well.
    for key in sorted(copies, key=lambda key: key not in stored_shapes):
        blocks = [
            Block(
                tuple(cut.start for cut in filled),
                tuple(cut.stop - cut.start for cut in filled),
                source,
                tuple(cut.start for cut in taken),
                axes,
            )
            for source, taken, filled, axes in copies[key]
        ]
        places = {(block.stored_key, block.stored_origin) for block in blocks}
        zeros = (0,) * len(shapes[key])
        if not claimed.isdisjoint(places) and not getattr(model.config, "tie_word_embeddings", True):
            raise ValueError(f"it would fill {key!r} from another tensor")
        if claimed.isdisjoint(places) and blocks != [
            Block(zeros, shapes[key], key, zeros, tuple(range(len(zeros))))
        ]:
            blocks_by_key[key] = blocks
        claimed |= places
    return Conversion(blocks_by_key, stored_shapes)
