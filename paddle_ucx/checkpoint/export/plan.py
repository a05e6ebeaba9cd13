"""Which tensors an export's model has, how its files declare them, and which configuration goes with them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from paddle_ucx.checkpoint.export import configs, conversion, namings
from paddle_ucx.checkpoint.export.configs import Config
from paddle_ucx.checkpoint.export.conversion import Model, Tensors
from paddle_ucx.checkpoint.export.families import FAMILIES, PADDLEFORMERS, PADDLENLP
from paddle_ucx.checkpoint.export.namings import Weight
from paddle_ucx.checkpoint.export.source import ADAPTER_KEY, Source
from paddle_ucx.checkpoint.export.streaming import Streamer
from paddle_ucx.checkpoint.formats.safetensors import PADDLE_FORMATS
from paddle_ucx.errors import CheckpointError, UnavailableError, some_of

_log = logging.getLogger("paddle_ucx")


@dataclass(frozen=True)
class PartPlan:
    """One part of an export."""

    tensors: Tensors  # as the files will hold them
    format: str | None
    config: Config | None = None
    model_weights: Mapping[str, Weight] | None = None  # if they are converted


def for_hugging_face(source: Source, stored: Tensors, streamer: Streamer) -> PartPlan:
    stored = _base_weights(source, stored)
    config = source.require_config("Hugging Face's layout")
    # Someone may have copied the base model's configuration into a checkpoint of PaddleFormers' trainer.
    is_from_paddle = (
        config.is_from(PADDLENLP)
        or config.is_from(PADDLEFORMERS)
        or namings.has_library_names(stored, config.model_type)
    )
    if _formats_of(stored) == {"pt"} and source.has_own_config and not is_from_paddle:
        return PartPlan(stored, "pt", config)
    model = conversion.to_hugging_face(stored, config, streamer)
    return PartPlan(model.without_tied_head(), "pt", model.config)


def for_paddle(source: Source, stored: Tensors, library: str | None, streamer: Streamer) -> PartPlan:
    formats, config = _formats_of(stored), source.config
    is_undeclared = None in formats and config is not None and "model_type" in config.fields
    if library or formats - {"np", None} or (is_undeclared and config and not config.is_from(PADDLENLP)):
        config = source.require_config("a change of its layout")
        model = conversion.to_hugging_face(_base_weights(source, stored), config, streamer)
        return _for_library(model, config, library or _default_library(model, config))
    unchanged = PartPlan(stored, None if None in formats else "np")
    if config is None:
        if any(key.startswith("model.layers.") for key in stored):
            _log.warning(
                "No config.json was found for %s, so the export is only for ucx.load_into. For "
                "from_pretrained, export it with config=. Do not copy one into the export: PaddleFormers "
                "would then load its linear weights transposed.",
                source.path,
            )
        return unchanged
    if source.lacks_frozen_weights or (any(map(ADAPTER_KEY.search, stored)) and not source.is_merged):
        return _without_config(unchanged, "it has an adapter, or lacks the frozen weights")
    if _is_read_as_it_is(stored, config):
        return PartPlan(stored, "np", config)
    try:
        model = conversion.to_hugging_face(_base_weights(source, stored), config, streamer)
    except UnavailableError:
        raise
    except CheckpointError as error:
        if source.names_config:
            raise
        return _without_config(
            unchanged, f"PaddleFormers would transpose them. {error.subject}: {error.cause}"
        )
    return _for_paddleformers(model, config, model.source_naming)


def for_other_part(stored: Tensors) -> PartPlan:
    """No library transposes an optimizer's state, master weights or LoRA's matrices."""
    if doubtful := [
        key
        for key, tensor in stored.items()
        if len(tensor.shape) == 2 and tensor.format not in (None, *PADDLE_FORMATS)
        if not ADAPTER_KEY.search(key)
    ]:
        raise CheckpointError(
            stored[doubtful[0]].path,
            f"it is not in Paddle's layout, and does not tell which of {some_of(doubtful)} are transposed",
            "Load it with ucx.load_into, and export what ucx.save writes",
        )
    return PartPlan(stored, "np")


def _formats_of(stored: Tensors) -> set[str | None]:
    formats = {tensor.format for tensor in stored.values() if len(tensor.shape) == 2}
    return {"np" if name in PADDLE_FORMATS else name for name in formats}


def _base_weights(source: Source, stored: Tensors) -> Tensors:
    adapter = list(filter(ADAPTER_KEY.search, stored))
    if adapter and not source.is_merged:
        raise CheckpointError(
            source.path,
            f"its model has an adapter ({some_of(adapter, 2)}), which the other layout has no place for",
            "Load it, call merge() on the adapter model, and export what ucx.save writes then",
        )
    return {key: tensor for key, tensor in stored.items() if not ADAPTER_KEY.search(key)}


def _is_read_as_it_is(stored: Tensors, config: Config) -> bool:
    """Whether the model is surely not one of PaddleFormers, which takes every folder for Hugging Face's."""
    if "model_type" not in config.fields:
        return True
    if config.model_type in FAMILIES:
        return namings.library_of(stored, config.model_type) == PADDLENLP
    return config.is_from(PADDLENLP) and not config.is_from(PADDLEFORMERS)


def _without_config(plan: PartPlan, reason: str) -> PartPlan:
    _log.warning(
        "The export gets no config.json, so that from_pretrained refuses it. Use ucx.load_into. "
        "With one it would load wrong weights, since %s.",
        reason,
    )
    return plan


def _default_library(model: Model, config: Config) -> str:
    is_paddleformers = model.source_naming.library == PADDLEFORMERS and (
        config.is_from(PADDLEFORMERS) or model.source_naming.is_fused
    )
    return PADDLEFORMERS if is_paddleformers else model.config.family.libraries[0]


def _for_library(model: Model, config: Config, library: str) -> PartPlan:
    if library not in (libraries := model.config.family.libraries):
        cause = f"{library} has no model of the type {config.model_type!r}"
        raise CheckpointError("library", cause, f"Use {some_of(libraries)}")
    if library == PADDLEFORMERS:
        naming = model.source_naming
        is_own = naming.library == library and naming.is_fused
        return _for_paddleformers(
            model, config, naming if is_own else namings.default_of(library, model.config)
        )
    is_tied = model.is_tied and namings.can_tie(library, config.model_type)
    model = model._replace(config=model.config.updated(tie_word_embeddings=is_tied))
    tensors = conversion.to_library(model, namings.default_of(library, model.config))
    return PartPlan(tensors, "np", configs.for_paddlenlp(model.config))


def _for_paddleformers(model: Model, config: Config, naming: namings.Naming) -> PartPlan:
    """As `save` stores its models: as Hugging Face's, with a record of how they make up the model's."""
    own_fields = config.fields if model.source_naming.library == PADDLEFORMERS else {}
    merged = Config(config.path, {**own_fields, **model.config.fields})
    return PartPlan(model.tensors, "pt", merged, namings.weights_of(naming, model.config))
