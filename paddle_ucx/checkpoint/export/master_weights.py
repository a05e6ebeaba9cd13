"""A model that is made of its master weights."""

from collections.abc import Mapping
from dataclasses import replace

from paddle_ucx.checkpoint.export.streaming import Streamer
from paddle_ucx.checkpoint.metadata import Box, StoredTensor
from paddle_ucx.errors import CheckpointError, some_of

Tensors = Mapping[str, StoredTensor]


def in_place_of(model: Tensors, stored: Tensors, streamer: Streamer) -> dict[str, StoredTensor]:
    """The model, with a master weight in place of each tensor that has one."""
    names = {key: key if key in stored else _parameter_name(tensor) for key, tensor in model.items()}
    if unmatched := sorted(stored.keys() - names.values()):
        raise CheckpointError(
            stored[unmatched[0]].path,
            f"nothing tells to which tensors of the model the master weights {some_of(unmatched)} belong",
            "Export the model without from_master_weights, or the part 'master_weights' as it is",
        )
    masters = {key: replace(stored[name], key=key) for key, name in names.items() if name in stored}
    # Tied weights have one master weight, under either key.
    for head in (key for key in model if key.endswith("lm_head.weight")):
        for key, tensor in model.items():
            is_candidate = "embed" in key and (key in masters) != (head in masters)
            if is_candidate and streamer.are_equal(tensor, model[head]):
                shared = masters.get(key) or masters[head]
                masters |= {name: replace(shared, key=name) for name in (key, head)}
    return {**model, **masters}


def _parameter_name(tensor: StoredTensor) -> str:
    """A pickled optimizer has names such as `linear_0.w_0`, which the model's pickle records."""
    chunks = tensor.chunks_in(Box.whole(tensor.shape))
    return chunks[0].file.parameter_names.get(tensor.key, tensor.key) if chunks else tensor.key
