"""The adapter models of PaddleNLP and PaddleFormers: LoRA and its variants, VeRA, LoKr, prefixes and ReFT."""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, cast
from weakref import WeakSet

import paddle

from paddle_ucx._util import patching
from paddle_ucx.backend import layers, tensors
from paddle_ucx.backend.protocols import Layer, Tensor, internals

# By kind, the module in each library's `peft` package and the class.
CLASSES = {
    "lora": ("lora.lora_model", "LoRAModel"),
    "vera": ("vera.vera_model", "VeRAModel"),
    "lokr": ("lokr.lokr_model", "LoKrModel"),
    "prefix": ("prefix.prefix_model", "PrefixModelForCausalLM"),
    "reft": ("reft.reft_model", "ReFTModel"),
}
_PACKAGES = ("paddlenlp.peft.", "paddleformers.peft.")
# These say where and how fast an adapter runs, or show in its keys. None changes what it computes.
_IGNORED_SETTINGS = {
    *("base_model_name_or_path", "dtype", "merge_weight", "merge_weights", "use_quick_lora"),
    *("tensor_parallel_degree", "tensor_model_parallel_size", "pipeline_model_parallel_size"),
    *("use_intermediate_api", "target_modules", "trainable_modules", "trainable_bias"),
}


class AdapterModel(Layer, Protocol):
    """A library's PEFT model, of one of the kinds in CLASSES."""

    model: Layer

    def save_pretrained(self, folder: str, /, **options: Any) -> object: ...


class LoraLayer(Layer, Protocol):
    """A layer with a base weight and a LoRA adapter."""

    weight: Tensor
    lora_A: Tensor
    lora_B: Tensor
    merged: bool
    apply_pissa: bool  # whether PiSSA has initialized the adapter, and subtracted it from the weight

    def get_delta_weight(self) -> Tensor: ...


_known: WeakSet[AdapterModel] = WeakSet()


def kind_of(model: object) -> str | None:
    names = _library_classes(model)
    return next((kind for kind, (_, name) in CLASSES.items() if name in names), None)


def adapter_of(model: Any) -> AdapterModel | None:
    """The adapter model that it is, or from which it was taken: a dict of its tensors, or its inner model."""
    model = layers.without_parallelism(model)
    if kind_of(model):
        return cast(AdapterModel, model)
    if layers.is_layer(model):
        if not _adapter_layers(model):
            return None
        return _find(lambda owner: owner.model is model, is_likely=False)
    trained = {
        id(tensor): key
        for key, tensor in (model.items() if isinstance(model, Mapping) else ())
        if tensors.is_parameter(tensor)
    }
    if not trained:
        return None
    return _find(
        lambda owner: not trained.keys().isdisjoint(map(id, trained_state(owner).values())),
        is_likely=any(f".{kind}_" in str(key) for key in trained.values() for kind in CLASSES),
    )


def trained_state(adapter: Layer) -> dict[str, Tensor]:
    """The tensors that its library saves, under the library's keys."""
    if kind_of(adapter) == "prefix":
        return dict(internals(adapter).prefix_encoder.state_dict())
    if kind_of(adapter) == "reft":
        return dict(adapter.named_parameters())
    return dict(internals(adapter).get_trainable_state_dict())


def holder_of(model: Any) -> Any:
    """The layer whose keys the part `peft_model` has."""
    inner = layers.unwrapped(model)
    return inner.prefix_encoder if kind_of(inner) == "prefix" else inner


def config_of(adapter: Layer) -> Any:
    return getattr(adapter, f"{kind_of(adapter)}_config")


def lora_layers(adapter: Layer) -> list[LoraLayer]:
    return [layer for layer in internals(adapter).sublayers() if "lora_A" in layer._parameters]


def rewriting_layers(adapter: Layer) -> list[LoraLayer]:
    """The layers whose base weights PiSSA or LoRA-GA has changed."""
    if is_lora_ga(adapter):
        return lora_layers(adapter)
    return [layer for layer in pissa_layers(adapter) if layer.apply_pissa]


def random_projections(adapter: Layer) -> dict[str, Tensor]:
    """VeRA draws these and freezes them, and its library does not save them."""
    return {
        key: tensor for key, tensor in layers.state_of(internals(adapter).model).items() if ".vera_" in key
    }


def rewritten_weights(adapter: Layer) -> dict[str, Tensor]:
    """The base weights from which PiSSA or LoRA-GA has subtracted the adapter's first values."""
    rewritten = {id(layer.weight) for layer in rewriting_layers(adapter)}
    return {
        key: tensor
        for key, tensor in layers.state_of(internals(adapter).model).items()
        if id(tensor) in rewritten
    }


def is_lora_ga(adapter: Layer | None) -> bool:
    return adapter is not None and kind_of(adapter) == "lora" and bool(config_of(adapter).loraga)


def is_merged(adapter: Layer) -> bool:
    return any(getattr(layer, "merged", False) for layer in _adapter_layers(adapter))


def needs_adapter_loader(model: Any) -> bool:
    """Whether its base weights alone, as a plain `from_pretrained` takes them, would be another model."""
    model = layers.without_parallelism(model)
    return layers.is_layer(model) and bool(_adapter_layers(model)) and not is_merged(model)


def settings_of(adapter: Layer) -> dict[str, Any]:
    """The settings that affect what its weights compute, or how they are trained."""
    kind = kind_of(adapter)
    if kind == "reft":
        reft = internals(adapter)
        fields = {"position": reft.config.position}
        for key, (intervention, _) in reft.interventions.items():
            activation = getattr(intervention, "act_fn", None)
            fields[key] = [
                reft.representations[key]["component"],
                type(intervention).__name__,
                getattr(activation, "__name__", type(activation).__name__),
            ]
            fields[f"{key}.dropout"] = getattr(getattr(intervention, "dropout", None), "p", 0.0)
    else:
        fields = config_of(adapter).to_dict()
    return {"kind": kind, "merged": is_merged(adapter)} | {
        name: value for name, value in fields.items() if name not in _IGNORED_SETTINGS
    }


def settings_within(model: Layer) -> dict[str, Any]:
    """The settings of the adapter models among its sublayers, each under its name."""
    return {
        f"{path}.{name}": value
        for path, layer in model.named_sublayers()
        if kind_of(layer)
        for name, value in settings_of(layer).items()
    }


def pissa_layers(model: Layer) -> list[LoraLayer]:
    return [
        layer for layer in internals(model).sublayers(include_self=True) if vars(layer).get("pissa") is True
    ]


def has_values(pissa_layer: LoraLayer) -> bool:
    """Whether its adapter was initialized or loaded. B is zero until then, and never afterwards."""
    return bool(pissa_layer.lora_B.astype("float32").abs().max())


def initialize_pissa(layer: LoraLayer) -> None:
    """Do what its first forward pass would, but keep an adapter that was loaded."""
    if layer.apply_pissa:
        return
    with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
        loaded = [(matrix, matrix.clone()) for matrix in (layer.lora_A, layer.lora_B) if has_values(layer)]
        internals(layer).pissa_init(internals(layer).r)
        for parameter, values in loaded:
            parameter.set_value(values)
    layer.apply_pissa = True


@contextmanager
def saving_also(adapter: Layer, frozen: Mapping[str, Tensor]) -> Iterator[None]:
    """Within the block, the library's writers and loaders take these tensors for part of the adapter."""

    def state(trained: Callable[..., Any], *arguments: Any, **named: Any) -> dict[str, Tensor]:
        return dict(frozen) | dict(trained(*arguments, **named))

    with patching.wrapped(adapter, get_trainable_state_dict=state):
        yield


def write_pickle(state: Mapping[str, Any], path: Path) -> None:
    paddle.save(dict(state), str(path))


def read_trusted_pickle(path: Path) -> dict[str, Any]:
    """Only for what `write_pickle` has just written."""
    return dict(paddle.load(str(path), return_numpy=True))


def load_interventions(adapter: Layer, load: Callable[[str, Layer], Layer], folder: str) -> None:
    """ReFT's `from_pretrained` fills a new model, which its trainer then drops."""
    base = internals(adapter).model
    frozen = [(parameter, parameter.stop_gradient) for parameter in base.parameters()]
    # The optimizer's state goes by generated names, which the new model must not use up.
    with paddle.utils.unique_name.guard("ucx_loaded_"):
        loaded = trained_state(load(folder, base))
    for parameter, stop_gradient in frozen:
        parameter.stop_gradient = stop_gradient
    for key, parameter in trained_state(adapter).items():
        parameter.set_value(loaded[key].astype(parameter.dtype))


def _adapter_layers(model: Layer) -> list[Layer]:
    return [layer for layer in model.sublayers(include_self=True) if _library_classes(layer)]


def _library_classes(model: object) -> set[str]:
    """The names of its classes that come from a library's `peft` package."""
    return {base.__name__ for base in type(model).__mro__ if base.__module__.startswith(_PACKAGES)}


def _find(is_owner: Callable[[AdapterModel], bool], is_likely: bool) -> AdapterModel | None:
    """Search the live adapter models, which the garbage collector finds as referrers of their classes.

    Neither a tensor nor a layer refers to the model around it. Noting adapter models as they are built would
    miss those built before this package is imported.
    """

    def among_known() -> AdapterModel | None:
        # One whose constructor failed has no model, and its `__getattr__` would recurse.
        built = (owner for owner in _known if "model" in internals(owner)._sub_layers)
        return next(filter(is_owner, built), None)

    def search() -> AdapterModel | None:
        _known.update(owner for owner in gc.get_referrers(*classes) if type(owner) in classes)
        return among_known()

    if not (classes := _imported_classes()):
        return None
    if (owner := among_known()) is None:
        owner = search()
    if owner is None and is_likely and gc.get_freeze_count():  # the search does not see frozen objects
        gc.unfreeze()
        owner = search()
        gc.freeze()
    return owner


def _imported_classes() -> list[type]:
    classes = [
        getattr(module, name)
        for package in _PACKAGES
        for path, name in CLASSES.values()
        if (module := sys.modules.get(package + path))
    ]
    for base in classes:  # the list grows, so indirect subclasses are included
        classes += base.__subclasses__()
    return classes
