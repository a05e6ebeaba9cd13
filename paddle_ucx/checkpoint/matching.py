"""Matching a checkpoint's tensors to a target's: keys, shapes, dtypes and transposes."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from paddle_ucx.backend import adapters, layers, tensors
from paddle_ucx.backend.tensors import Memory, Tensor
from paddle_ucx.checkpoint import ties
from paddle_ucx.checkpoint.convert import can_cast
from paddle_ucx.checkpoint.header import PADDLE_FORMATS, StoredTensor
from paddle_ucx.checkpoint.index import Part
from paddle_ucx.checkpoint.selection import (
    KeyFilter,
    Selection,
    Slice,
    matching,
    select,
    slices_by_key,
    taken_keys,
)
from paddle_ucx.checkpoint.transfer import Transfer
from paddle_ucx.errors import CheckpointError, UnavailableError, some_of


class Match(NamedTuple):
    transfers: list[Transfer]  # one for each piece of memory
    twins: list[tuple[Transfer, Transfer]]  # tied targets that the checkpoint holds twice
    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    skipped: list[Tensor]  # targets that the checkpoint holds, and that `keys` leaves out

    @property
    def targets(self) -> list[Tensor]:
        return [transfer.memory.tensor for transfer in self.transfers]


def match(
    model: Any,
    part: Part,
    strict: bool,
    keys: KeyFilter | None,
    slices: Mapping[str, Slice] | None,
    transpose: KeyFilter | bool | None,
) -> Match:
    """Check everything that can be checked without reading tensor data."""
    model = adapters.holder_of(model) if part.name == "peft_model" else layers.unwrapped(model)
    state = _named_as_stored(model, part)
    known = {*state, *part.tensors}
    wanted = known if keys is None else taken_keys(keys, known)
    memories = {key: _memory_of(key, value) for key, value in state.items() if key in wanted}
    groups = ties.tied_groups(memories)
    stored_groups = [stored for group in groups if (stored := [key for key in group if key in part.tensors])]
    missing = [key for group in groups if not any(key in part.tensors for key in group) for key in group]
    loaded = sorted(memories.keys() - missing)
    if part.name == "peft_model":
        missing = _adapter_keys(missing, part)
    unexpected = [key for key in part.tensors if key in wanted and key not in state]
    if strict and (missing or (unexpected and not layers.is_one_stage_of_many(model))):
        raise _key_mismatch(part, missing, unexpected)
    if not loaded and (missing or unexpected) and not layers.is_for_other_stages(model, unexpected):
        raise _nothing_matches(part, list(memories))

    shares = slices_by_key(slices, part)
    present = [key for group in stored_groups for key in group]
    if transpose is True and layers.is_layer(model):
        transposed: Collection[str] = layers.stored_transposed(model, state)
    elif transpose is None:
        transposed = transposed_by_type(model, state, part, present)
    else:
        transposed = transposed_on_request(transpose, part)
    transfers = {
        key: _checked(
            select(part.tensors[key].read_as(memories[key].dtype), shares.get(key), key in transposed),
            memories[key],
        )
        for key in present
    }
    written = [transfers[group[0]] for group in stored_groups]
    ties.refuse_overlaps(written)
    twins = [(transfers[group[0]], transfers[key]) for group in stored_groups for key in group[1:]]
    skipped = [state[key] for key in state.keys() & part.tensors.keys() - wanted]
    return Match(written, twins, loaded, missing, unexpected, skipped)


def _named_as_stored(model: Any, part: Part) -> dict[str, Tensor]:
    """A chunked pipeline's own keys depend on its cut, and those that `save` writes do not."""
    own = state_of_target(model)
    return max(
        own, layers.with_stable_names(model, own), key=lambda one: len(one.keys() & part.tensors.keys())
    )


def transposed_on_request(transpose: KeyFilter | bool, part: Part) -> Collection[str]:
    if transpose is True:
        raise CheckpointError(
            "transpose",
            "True needs a Layer to tell which tensors",
            "Give the keys or patterns of the linear weights",
        )
    return () if transpose is False else matching(transpose, part.tensors, "transpose")


def _adapter_keys(keys: list[str], part: Part) -> list[str]:
    """An adapter is not meant to hold the base weights, only tensors with names like its own."""
    own_names = {key.rpartition(".")[2] for key in part.tensors} - {"weight", "bias"}
    if not own_names and not any("lora_" in key for key in part.tensors):
        return keys
    return [key for key in keys if "lora_" in key or key.rpartition(".")[2] in own_names]


def transposed_by_type(
    model: Any, state: Mapping[str, Tensor], part: Part, keys: list[str]
) -> Collection[str]:
    layouts = {key: part.tensors[key].shard.format for key in keys if len(part.tensors[key].shape) == 2}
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
        if None in layouts.values() and layers.declares_transposes(model):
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
        tensor.shard.path,
        f"its format {tensor.shard.format!r} does not tell how linear weights such as {tensor.key!r} lie",
        remedy,
    )


def ambiguous_u16(tensor: StoredTensor) -> CheckpointError:
    return CheckpointError(
        tensor.key,
        f"it is U16, and {tensor.shard.path} names no format that tells if that means integers or bfloat16",
        "For bfloat16, pass dtype='bfloat16' to load, or load_into a tensor of that dtype. "
        "For integers, load_into an int32 tensor",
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
        return tensors.memory_of(value)
    except ValueError as error:
        raise CheckpointError(
            key,
            f"its target cannot be written in place: {error}",
            "Load before wrapping or sharding the model",
        ) from None


def _key_mismatch(part: Part, missing: list[str], unexpected: list[str]) -> CheckpointError:
    causes = [
        f"{side} lacks {some_of(names)}"
        for side, names in (("the checkpoint", missing), ("the target", unexpected))
        if names
    ]
    return CheckpointError(
        part.path,
        "; ".join(causes),
        "Check that the model's configuration is the saved one and that no wrapper prefixes its keys; "
        "to load only some tensors, use keys= or strict=False",
    )


def _nothing_matches(part: Part, targets: list[str]) -> CheckpointError:
    return CheckpointError(
        part.path,
        f"nothing would be loaded: it has {some_of(list(part.tensors), 3) or 'no tensors'}, "
        f"and the target has {some_of(targets, 3) or 'none'}",
        "If the keys differ by a prefix, load into that sublayer, or into a dict with the checkpoint's keys",
    )


def _checked(selection: Selection, memory: Memory) -> Transfer:
    tensor = selection.tensor
    if selection.shape != memory.shape:
        steps = [
            step
            for step, done in (("transposed", selection.transposed), ("sliced", selection.ranges))
            if done
        ]
        raise CheckpointError(
            tensor.key,
            f"{tensor.shard.path} holds it as {list(tensor.shape)}"
            + (f", or {list(selection.shape)} once {' and '.join(steps)}" if steps else "")
            + f", but the target is {list(memory.shape)}",
            "Check the model's configuration; give slices= for a tensor-parallel rank. If the file does not "
            "declare its layout truly, set transpose=True for PyTorch's or False for Paddle's",
        )
    require_castable(tensor, memory.dtype)
    return Transfer(selection, memory)


def require_castable(tensor: StoredTensor, dtype: str) -> None:
    if not can_cast(tensor, dtype):
        if tensor.may_be_bfloat16:
            raise ambiguous_u16(tensor)
        raise CheckpointError(
            tensor.key,
            f"it is stored as {tensor.loaded_dtype}, and a cast of it to {dtype} is not safe",
            "Load it in its stored dtype",
        )
