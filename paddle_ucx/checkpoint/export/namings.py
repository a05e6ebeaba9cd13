"""How each library holds a family's tensors: their names, and which are transposed or fused."""

import re
from collections.abc import Collection
from typing import NamedTuple

from paddle_ucx.checkpoint.export import configs
from paddle_ucx.checkpoint.export.configs import Config
from paddle_ucx.checkpoint.export.families import EMBEDDING, FAMILIES, HEAD, PADDLEFORMERS, PADDLENLP
from paddle_ucx.checkpoint.formats.converted import Block
from paddle_ucx.checkpoint.metadata import Shape

_QKV = "qkv_proj"
_GATE_UP = {PADDLENLP: "gate_up_fused_proj", PADDLEFORMERS: "up_gate_proj"}  # the gate comes first in both

_NOT_LINEAR = EMBEDDING, ".e_score_correction_bias"
# PaddleFormers builds these families with PaddleFleet, which has names of its own.
_FLEET_FAMILIES = "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"
_FLEET_EMBEDDING = "model.embedding.embed_tokens.weight"
_FLEET_RENAMES = (
    (EMBEDDING, _FLEET_EMBEDDING),
    (HEAD, f"model.{HEAD}"),
    (".q_norm.", ".q_layernorm."),
    (".k_norm.", ".k_layernorm."),
    (".shared_expert.", ".shared_experts."),
    (".shared_expert_gate.weight", ".shared_experts.gate_weight"),
)


class Naming(NamedTuple):
    """The way in which one library's model differs from that of transformers."""

    library: str
    renames: tuple[tuple[str, str], ...]  # parts of Hugging Face's keys, and what replaces them
    untransposed: tuple[str, ...]  # the ends of Hugging Face's keys of the matrices that lie as they do there
    fuses_qkv: bool = False
    fuses_gate_up: bool = False

    @property
    def is_fused(self) -> bool:
        return self.fuses_qkv or self.fuses_gate_up


class Rows(NamedTuple):
    """Some rows of a tensor in Hugging Face's layout."""

    key: str
    start: int
    length: int


class Weight(NamedTuple):
    """A tensor of a library's model: rows of Hugging Face's tensors, stacked and then perhaps transposed."""

    rows: list[Rows]
    row_shape: Shape
    is_transposed: bool

    @property
    def is_fused(self) -> bool:
        return len(self.rows) > 1

    @property
    def shape(self) -> Shape:
        shape = (sum(rows.length for rows in self.rows), *self.row_shape)
        return shape[::-1] if self.is_transposed else shape

    def blocks(self) -> list[Block]:
        zeros, axes = (0,) * len(self.row_shape), tuple(range(len(self.shape)))
        order = slice(None, None, -1 if self.is_transposed else 1)
        blocks, position = [], 0
        for key, start, length in self.rows:
            origin, shape = (position, *zeros), (length, *self.row_shape)
            blocks.append(Block(origin[order], shape[order], key, (start, *zeros), axes[order]))
            position += length
        return blocks


def library_of(keys: Collection[str], model_type: str) -> str:
    """Hugging Face's own names count as PaddleFormers', which has no other prefix."""
    return PADDLENLP if any(key.startswith(f"{model_type}.") for key in keys) else PADDLEFORMERS


def has_library_names(keys: Collection[str], model_type: str) -> bool:
    """Whether some key is surely not one of transformers."""
    layers = {name for key in keys for name in key.split(".")}
    if _FLEET_EMBEDDING in keys or not layers.isdisjoint(_GATE_UP.values()):
        return True
    return model_type in FAMILIES and (_QKV in layers or library_of(keys, model_type) == PADDLENLP)


def found_in(keys: Collection[str], portable: Config) -> Naming:
    library = library_of(keys, portable.model_type)
    layers = {name for key in keys for name in key.split(".")}
    naming = _naming(library, portable, is_fleet=_FLEET_EMBEDDING in keys)
    return naming._replace(fuses_qkv=_QKV in layers, fuses_gate_up=_GATE_UP[library] in layers)


def default_of(library: str, portable: Config) -> Naming:
    """That of the model which the library builds from this configuration."""
    is_fused = library == PADDLEFORMERS and portable.model_type != "llama"
    naming = _naming(library, portable, is_fleet=portable.model_type in _FLEET_FAMILIES)
    return naming._replace(fuses_qkv=is_fused, fuses_gate_up=is_fused)


def can_tie(library: str, model_type: str) -> bool:
    return library == PADDLEFORMERS or model_type in ("llama", "qwen2")


def weights_of(naming: Naming, portable: Config) -> dict[str, Weight]:
    shapes = configs.shapes_of(portable)
    weights = {}
    for key, shape in shapes.items():
        name, rows = key, [Rows(key, 0, shape[0])]
        if naming.fuses_qkv and (match := re.fullmatch(r"(.*)\.[qkv]_proj\.(\w+)", key)):
            name, keys = f"{match[1]}.{_QKV}.{match[2]}", [f"{match[1]}.{x}_proj.{match[2]}" for x in "qkv"]
            # Each key and value head follows the query heads that share it.
            rows = interleaved({key: shapes[key][0] for key in keys}, portable.count("num_key_value_heads"))
        elif naming.fuses_gate_up and (match := re.fullmatch(r"(.*)\.(?:gate|up)_proj\.(\w+)", key)):
            name = f"{match[1]}.{_GATE_UP[naming.library]}.{match[2]}"
            rows = interleaved({f"{match[1]}.{x}_proj.{match[2]}": shape[0] for x in ("gate", "up")}, 1)
        for theirs, own in naming.renames:
            name = name.replace(theirs, own, 1)
        weights[name] = Weight(rows, shape[1:], len(shape) == 2 and not key.endswith(naming.untransposed))
    return weights


def interleaved(lengths: dict[str, int], groups: int) -> list[Rows]:
    """The first group of each tensor's rows, then the second of each, and so on."""
    return [
        Rows(key, group * length // groups, length // groups)
        for group in range(groups)
        for key, length in lengths.items()
    ]


def _naming(library: str, portable: Config, is_fleet: bool) -> Naming:
    if library == PADDLENLP:
        is_tied = portable.fields["tie_word_embeddings"] and can_tie(library, portable.model_type)
        prefix = ("model.", f"{portable.model_type}.")
        return Naming(library, (prefix,), (*_NOT_LINEAR, HEAD) if is_tied else _NOT_LINEAR)
    if is_fleet:
        return Naming(library, _FLEET_RENAMES, (*_NOT_LINEAR, HEAD, ".mlp.gate.weight"))
    return Naming(library, (), (*_NOT_LINEAR, HEAD))
