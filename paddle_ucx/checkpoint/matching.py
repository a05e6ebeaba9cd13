"""Matching a checkpoint's tensors to a target's: keys, shapes, dtypes and transposes."""

from collections.abc import Collection, Mapping
from math import prod
from typing import Any, NamedTuple

from paddle_ucx import storage
from paddle_ucx.backend import adapters, conventions, experts, layers, tensors
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint import geometry, tied_keys, ties
from paddle_ucx.checkpoint.casts import require_castable
from paddle_ucx.checkpoint.formats.safetensors import PADDLE_FORMATS
from paddle_ucx.checkpoint.io.transfer import Transfer
from paddle_ucx.checkpoint.metadata import (
    MAX_PADDLE_DIMENSIONS,
    CheckpointMetadata,
    Shape,
    StoredTensor,
)
from paddle_ucx.checkpoint.planning import rename
from paddle_ucx.checkpoint.planning.geometry import Geometry
from paddle_ucx.checkpoint.planning.keys import (
    KeyFilter,
    Slice,
    matching,
    slices_by_key,
    taken_keys,
)
from paddle_ucx.checkpoint.planning.load import ReadItem, plan_load
from paddle_ucx.errors import CheckpointError, UnavailableError, UnknownSplitError, some_of

_MAX_ELEMENTS = 2**59


class Match(NamedTuple):
    """A checked plan for loading one part of a checkpoint into existing tensors."""

    transfers: list[Transfer]  # one for each piece of memory
    tied: list[tuple[Transfer, Transfer]]  # tied targets that the checkpoint holds twice
    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    skipped: list[Tensor]  # targets that the checkpoint holds, and that `keys` leaves out

    @property
    def targets(self) -> list[Tensor]:
        return [transfer.memory.tensor for transfer in self.transfers]


def match(
    model: Any,
    part: CheckpointMetadata,
    strict: bool,
    keys: KeyFilter | None,
    slices: Mapping[str, Slice] | None,
    transpose: KeyFilter | bool | None,
    geometries: Mapping[str, Geometry | None] | None = None,
) -> Match:
    """Check everything that can be checked without reading tensor data.

    `geometries` stands for `slices`, for a caller that has worked out what each target holds.
    """
    model = adapters.holder_of(model) if part.name == "peft_model" else layers.unwrapped(model)
    state = _named_as_stored(model, part)
    if part.name == "model" and layers.is_layer(model):
        part = tied_keys.under_own_keys(part, model, state)
    known = {*state, *part.tensors, *part.per_rank}
    wanted = known if keys is None else taken_keys(keys, known)
    memories = {key: _memory_of(key, value) for key, value in state.items() if key in wanted}
    part.require_global(memories)
    groups = ties.tied_groups(memories)
    stored_groups = [stored for group in groups if (stored := [key for key in group if key in part.tensors])]
    stored_groups = [[key for key in group if key in part.outranking] or group for group in stored_groups]
    missing = [key for group in groups if not any(key in part.tensors for key in group) for key in group]
    loaded = sorted(memories.keys() - missing)
    if part.name == "peft_model":
        missing = _adapter_keys(missing, part)
    unexpected = [key for key in (*part.tensors, *part.per_rank) if key in wanted and key not in state]
    if strict and (missing or (unexpected and not _are_other_ranks(model, state, unexpected))):
        raise _key_mismatch(part, missing, unexpected, state)
    if not loaded and (missing or unexpected) and not layers.is_for_other_stages(model, unexpected):
        raise _nothing_matches(part, list(memories))

    key_slices = slices_by_key(slices, part.name, part.tensors)
    present = [key for group in stored_groups for key in group]
    if transpose is True and layers.is_layer(model):
        transposed: Collection[str] = layers.stored_transposed(model, state)
    elif transpose is None:
        transposed = transposed_by_type(model, state, part, present)
    else:
        transposed = transposed_on_request(transpose, part)
    cuts = {
        key: _cut_of(key, state[key], key_slices.get(key)) if geometries is None else geometries.get(key)
        for key in present
    }
    transfers = {
        key: _transfer(part.tensors[key], cuts[key], key in transposed, memories[key]) for key in present
    }
    written = [transfers[group[0]] for group in stored_groups]
    # Beside its shard, sharding stage 3 may hold all of a weight just now, and would go on with either.
    written += [
        _transfer(part.tensors[key], key_slices.get(key), key in transposed, tensors.memory_of(state[key]))
        for key, *_ in stored_groups
        if tensors.is_gathered(state[key])
    ]
    ties.refuse_overlaps(written)
    tied = [(transfers[group[0]], transfers[key]) for group in stored_groups for key in group[1:]]
    skipped = [state[key] for key in state.keys() & part.tensors.keys() - wanted]
    return Match(written, tied, loaded, missing, unexpected, skipped)


def _named_as_stored(model: Any, part: CheckpointMetadata) -> dict[str, Tensor]:
    """A chunked pipeline's own keys depend on its cut, and those that `save` writes do not."""
    state = state_of_target(model)
    namings = [state, layers.by_layer_index(model, state)]
    numbered = [experts.with_global_numbers(model, naming) for naming in namings]
    # Only a single file, which one rank has written, can count the experts as that rank does.
    if numbered[0] is not state and not storage.is_folder(part.path):
        numbered += namings
    return max(numbered, key=lambda naming: len(naming.keys() & part.tensors.keys()))


def _are_other_ranks(model: Any, state: Mapping[str, Tensor], keys: list[str]) -> bool:
    """Whether these stored keys may belong to other pipeline stages, or to other ranks' experts."""
    return layers.is_one_stage_of_many(model) or experts.are_siblings(model, state, keys)


def _cut_of(key: str, target: Tensor, shard: Slice | None) -> Geometry | Slice | None:
    if not geometry.is_self_describing(target):
        return shard
    if isinstance(cut := geometry.of_weight(key, target, shard or Slice(0, 0, 1)), str):
        raise UnknownSplitError(key, f"of tensors like it, {cut}", "Load before sharding the model")
    return cut


def plan_tensor(
    tensor: StoredTensor, shard: Geometry | Slice | None, transpose: bool
) -> tuple[Shape, list[ReadItem]]:
    """The shape of the loaded tensor and the copies that fill it. It is transposed first, then sliced."""
    key, shape = tensor.key, tensor.shape
    is_oversized = 0 in shape and prod(filter(None, shape)) > _MAX_ELEMENTS
    if tensor.loaded_dtype is None or len(shape) > MAX_PADDLE_DIMENSIONS or is_oversized:
        cause = f"Paddle has no tensors like {tensor.stored_dtype} {list(shape)}"
        raise CheckpointError(key, cause, "Leave it out with keys=")
    if transpose:
        if len(shape) != 2:
            raise CheckpointError(key, f"its shape {list(shape)} is no matrix", "Leave it out of transpose=")
        tensor = tensor.transposed()
    if not isinstance(shard, Geometry):
        shard = shard.geometry(key, tensor.shape) if shard else Geometry.whole(tensor.shape)
    if shard.global_shape != tensor.shape:
        raise CheckpointError(
            key,
            f"{tensor.path} holds it as {list(tensor.shape)}, but the target is a shard of "
            f"{list(shard.global_shape)}",
            "Check the model's configuration, and give slices= for a tensor-parallel rank",
        )
    return shard.local_shape, [
        item for spec in shard.specs for item in plan_load(key, spec, tensor.chunks_in(spec.box))
    ]


def transposed_on_request(transpose: KeyFilter | bool, part: CheckpointMetadata) -> Collection[str]:
    if transpose is True:
        raise CheckpointError(
            "transpose",
            "True needs a Layer to tell which tensors",
            "Give the keys or patterns of the linear weights",
        )
    return () if transpose is False else matching(transpose, part.tensors, "transpose")


def _adapter_keys(keys: list[str], part: CheckpointMetadata) -> list[str]:
    """An adapter is not meant to hold the base weights, only tensors with names like its own."""
    adapter_names = {key.rpartition(".")[2] for key in part.tensors} - {"weight", "bias"}
    if not adapter_names and not any("lora_" in key for key in part.tensors):
        return keys
    return [key for key in keys if "lora_" in key or key.rpartition(".")[2] in adapter_names]


def transposed_by_type(
    model: Any, state: Mapping[str, Tensor], part: CheckpointMetadata, keys: list[str]
) -> Collection[str]:
    layouts = {key: part.tensors[key].format for key in keys if len(part.tensors[key].shape) == 2}
    if unknown := [key for key, layout in layouts.items() if not is_known_format(layout)]:
        if layers.is_layer(model):
            linears: Collection[str] = layers.stored_transposed(model, state)
        else:
            linears = {key for key in unknown if key.endswith("weight") and tensors.is_parameter(state[key])}
        if doubtful := [key for key in unknown if key in linears]:
            raise unknown_format(
                part.tensors[doubtful[0]],
                "With load_into, set transpose=True if they are [out, in], as in PyTorch and MLX, or "
                "transpose=False if they are [in, out]",
            )
    in_torch_layout = [key for key, layout in layouts.items() if layout == "pt"]
    if layers.is_layer(model):
        # PaddleFormers' save_pretrained writes PyTorch's layout with no metadata, and reads it back so.
        if None in layouts.values() and conventions.declares_transposes(model):
            in_torch_layout += [key for key, layout in layouts.items() if layout is None]
        return in_torch_layout and layers.stored_transposed(model, state).intersection(in_torch_layout)
    for key in in_torch_layout:
        if key.endswith("weight") and tensors.is_parameter(state[key]):
            raise CheckpointError(
                key,
                "the file is in PyTorch's layout, with linear weights transposed, and a dict of parameters "
                "does not tell which ones are linear",
                "Pass the Layer itself, or name them in transpose=, or set transpose=False",
            )
    return ()


def is_known_format(name: str | None) -> bool:
    return name in (None, "pt", *PADDLE_FORMATS)


def unknown_format(tensor: StoredTensor, remedy: str) -> CheckpointError:
    return UnavailableError(
        tensor.path,
        f"its format {tensor.format!r} does not tell how linear weights such as {tensor.key!r} lie",
        remedy,
    )


def state_of_target(model: Any) -> dict[str, Tensor]:
    if isinstance(model, Mapping):
        return dict(model)
    if not layers.is_layer(model):
        raise CheckpointError(
            "model", f"a {type(model).__name__} cannot be loaded into", "Pass a Layer or a dict of tensors"
        )
    state = layers.state_of(model)
    if copies := layers.copies_in(model, state):
        raise CheckpointError(
            "model",
            f"its state_dict() returns copies for {some_of(copies)}, which no load can reach",
            "Pass dict(model.named_parameters()) instead; to load, ucx.load and set_state_dict also do",
        )
    return state


def _memory_of(key: str, value: object) -> Memory:
    if not isinstance(key, str) or not tensors.is_tensor(value):
        raise CheckpointError(
            key, f"its target is a {type(value).__name__}", "Pass only Paddle tensors, under string keys"
        )
    try:
        return tensors.memory_of(tensors.local_storage(value))
    except ValueError as error:
        raise CheckpointError(
            key,
            f"its target cannot be written in place: {error}",
            "Load before wrapping or sharding the model",
        ) from None


def _key_mismatch(
    part: CheckpointMetadata, missing: list[str], unexpected: list[str], targets: Collection[str]
) -> CheckpointError:
    causes = [
        f"{side} lacks {some_of(names)}"
        for side, names in (("the checkpoint", missing), ("the target", unexpected))
        if names
    ]
    return CheckpointError(
        part.path,
        "; ".join(causes),
        _fitting_rename(part, targets)
        or "Check that the model's configuration is the saved one and that no wrapper prefixes its keys; "
        "to load only some tensors, use keys= or strict=False",
    )


def _nothing_matches(part: CheckpointMetadata, targets: list[str]) -> CheckpointError:
    return CheckpointError(
        part.path,
        f"nothing would be loaded: it has {some_of(list(part.tensors), 3) or 'no tensors'}, "
        f"and the target has {some_of(targets, 3) or 'none'}",
        _fitting_rename(part, targets) or "If the tensors have other names there, give load_into rename=",
    )


def _fitting_rename(part: CheckpointMetadata, targets: Collection[str]) -> str | None:
    prefixes = rename.fitting(part.tensors, targets)
    return f"The keys differ by a prefix: load_into fits them with rename={prefixes!r}" if prefixes else None


def _transfer(
    tensor: StoredTensor, shard: Geometry | Slice | None, transpose: bool, memory: Memory
) -> Transfer:
    tensor = tensor.read_as(memory.dtype)
    shape, items = plan_tensor(tensor, shard, transpose)
    if shape != memory.shape:
        steps = [step for step, done in (("transposed", transpose), ("sliced", shard)) if done]
        raise CheckpointError(
            tensor.key,
            f"{tensor.path} holds it as {list(tensor.shape)}"
            + (f", or {list(shape)} once {' and '.join(steps)}" if steps else "")
            + f", but the target is {list(memory.shape)}",
            "Check the model's configuration; give slices= for a tensor-parallel rank. If the file does not "
            "declare its layout truly, set transpose=True for PyTorch's or False for Paddle's",
        )
    require_castable(tensor, memory.dtype)
    return Transfer(tensor, items, memory)
