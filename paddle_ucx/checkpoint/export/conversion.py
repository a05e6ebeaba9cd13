"""Changing a model's layout. Every change leads through Hugging Face's."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from paddle_ucx.checkpoint.dtypes import FLOATS
from paddle_ucx.checkpoint.export import configs, namings, views
from paddle_ucx.checkpoint.export.configs import CHECK_CONFIG, Config
from paddle_ucx.checkpoint.export.families import EMBEDDING, HEAD, PADDLENLP
from paddle_ucx.checkpoint.export.namings import Naming, Weight
from paddle_ucx.checkpoint.export.streaming import Streamer
from paddle_ucx.checkpoint.formats.safetensors import PADDLE_FORMATS
from paddle_ucx.checkpoint.metadata import StoredTensor
from paddle_ucx.errors import CheckpointError, some_of

Tensors = Mapping[str, StoredTensor]

_RECOMPUTED = ".rotary_emb.inv_freq"  # older releases of transformers saved this buffer
_log = logging.getLogger("paddle_ucx")


class Model(NamedTuple):
    """A model in Hugging Face's layout. It has its head also if that is tied."""

    tensors: dict[str, StoredTensor]
    config: Config
    source_naming: Naming

    @property
    def is_tied(self) -> bool:
        return bool(self.config.fields["tie_word_embeddings"])

    def without_tied_head(self) -> dict[str, StoredTensor]:
        return {key: tensor for key, tensor in self.tensors.items() if not (key == HEAD and self.is_tied)}


def to_hugging_face(stored: Tensors, config: Config, streamer: Streamer) -> Model:
    stored = {key: tensor for key, tensor in stored.items() if not key.endswith(_RECOMPUTED)}
    portable = configs.for_transformers(config, namings.library_of(stored, config.model_type) == PADDLENLP)
    naming = namings.found_in(stored, portable)
    weights = namings.weights_of(naming, portable)
    _require_keys(stored, weights, portable)
    undeclared = _undeclared_format(stored, weights, naming)
    parts = defaultdict(list)
    for key, tensor in stored.items():
        upright = _upright(tensor, weights[key], undeclared, portable)
        position = 0
        for rows in weights[key].rows:  # those of one key are in their order
            parts[rows.key].append((upright, position, rows.length))
            position += rows.length
    tensors = {key: views.stacked(key, rows) for key, rows in parts.items()}
    is_tied = _is_tied(tensors, portable, streamer)
    if is_tied:
        shared = tensors.get(EMBEDDING) or tensors[HEAD]
        tensors |= {key: replace(shared, key=key) for key in (EMBEDDING, HEAD)}
    return Model(tensors, portable.updated(tie_word_embeddings=is_tied), naming)


def to_library(model: Model, naming: Naming) -> dict[str, StoredTensor]:
    tensors = {}
    for key, weight in namings.weights_of(naming, model.config).items():
        tensor = views.stacked(
            key, [(model.tensors[rows.key], rows.start, rows.length) for rows in weight.rows]
        )
        tensors[key] = tensor.transposed() if weight.is_transposed else tensor
    return tensors


def _require_keys(stored: Tensors, weights: Mapping[str, Weight], portable: Config) -> None:
    missing = [key for key in weights if key not in stored]
    shared = [key for key in missing if weights[key].rows[0].key in (EMBEDDING, HEAD)]
    if len(shared) == 1 and portable.fields["tie_word_embeddings"] is not False:
        missing.remove(shared[0])
    unknown = [key for key in stored if key not in weights]
    causes = [f"the checkpoint lacks {some_of(missing)}"] if missing else []
    causes += [f"that model has no {some_of(unknown)}"] if unknown else []
    causes += [
        f"{key!r} is {tensor.stored_dtype}, and not floating-point"
        for key, tensor in stored.items()
        if key in weights and tensor.loaded_dtype not in FLOATS and not tensor.may_be_bfloat16
    ][:1]
    if causes:
        cause = f"it describes a {portable.family.architecture}, but {'; '.join(causes)}"
        raise CheckpointError(portable.path, cause, CHECK_CONFIG)


def _is_transposed(weight: Weight, format_: str | None) -> bool:
    # In PyTorch's layout PaddleFormers' trainer leaves the fused weights as the model holds them.
    return weight.is_transposed and (format_ != "pt" or weight.is_fused)


def _fits(tensor: StoredTensor, weight: Weight, format_: str | None) -> bool:
    return tensor.shape == weight._replace(is_transposed=_is_transposed(weight, format_)).shape


def _declares_layout(tensor: StoredTensor) -> bool:
    return tensor.format in ("pt", *PADDLE_FORMATS)


def _undeclared_format(stored: Tensors, weights: Mapping[str, Weight], naming: Naming) -> str:
    """The layout of the files that declare none, as the shapes of their matrices show it."""
    silent = {key: tensor for key, tensor in stored.items() if not _declares_layout(tensor)}
    if naming.library == PADDLENLP or not any(weights[key].is_transposed for key in silent):
        return "np"
    fits_pt, fits_np = (
        all(_fits(silent[key], weights[key], name) for key in silent) for name in ("pt", "np")
    )
    if fits_pt and fits_np:
        raise CheckpointError(
            next(iter(silent.values())).path,
            "neither its metadata nor its shapes tell how its linear weights lie",
            "Load it with ucx.load_into and transpose=, and export what ucx.save writes",
        )
    return "pt" if fits_pt else "np"


def _upright(tensor: StoredTensor, weight: Weight, undeclared: str, portable: Config) -> StoredTensor:
    """With its rows as in Hugging Face's layout."""
    format_ = tensor.format if _declares_layout(tensor) else undeclared
    expected = weight._replace(is_transposed=_is_transposed(weight, format_))
    if tensor.shape != expected.shape:
        raise CheckpointError(
            tensor.key,
            f"{tensor.path} holds it as {list(tensor.shape)}, and by {portable.path} it would be "
            f"{list(expected.shape)}",
            CHECK_CONFIG,
        )
    return tensor.transposed() if expected.is_transposed else tensor


def _is_tied(tensors: Tensors, portable: Config, streamer: Streamer) -> bool:
    """The tensors decide. Some models ignore the setting, and its default depends on the library."""
    setting = portable.fields["tie_word_embeddings"]
    if HEAD not in tensors or EMBEDDING not in tensors:
        return True
    if setting is False:
        return False
    is_tied = streamer.are_equal(tensors[EMBEDDING], tensors[HEAD])
    if setting and not is_tied:
        _log.warning("%s ties the head to the embedding, but they differ. Both are exported.", portable.path)
    return is_tied
