"""`fast_loading`."""

import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from paddle_ucx import patching
from paddle_ucx.backend import adapters, flex, layers
from paddle_ucx.checkpoint import filenames, self_init
from paddle_ucx.checkpoint.locate import index_name, names_in
from paddle_ucx.errors import CheckpointError, TrainerError, some_of
from paddle_ucx.trainers import pickled, pretrained_files
from paddle_ucx.trainers.pretrained_files import PARAMETERS, FileReader
from paddle_ucx.trainers.seams import PARTICULARS, bound, moved

_SEAM = "load_state_dict"
_log = logging.getLogger("paddle_ucx")


@contextmanager
def fast_loading() -> Iterator[None]:
    """Within the block, the `from_pretrained` of PaddleNLP and PaddleFormers reads through our loader."""
    imported = [one for one in PARTICULARS if one.PACKAGE in sys.modules]
    libraries = imported or [one for one in PARTICULARS if find_spec(one.PACKAGE)]
    if not libraries:
        raise TrainerError(
            "fast_loading",
            "neither PaddleNLP nor PaddleFormers is installed",
            "Install one, or use ucx.load_into",
        )
    reader = FileReader()
    with ExitStack() as stack:
        for particulars in libraries:
            stack.enter_context(_rebound(particulars, reader))
            model_class = import_module(f"{particulars.PACKAGE}.transformers.model_utils").PretrainedModel
            stack.enter_context(patching.wrapped_on_class(model_class, "_load_pretrained_model", _load_model))
            for kind in particulars.ADAPTERS:
                path, name = adapters.CLASSES[kind]
                adapter_class = getattr(import_module(f"{particulars.PACKAGE}.peft.{path}"), name)
                stack.enter_context(
                    patching.wrapped_on_class(
                        adapter_class, "from_pretrained", partial(_load_adapter, adapter_class)
                    )
                )
        stack.enter_context(flex.before_each_load(pretrained_files.check_folder))
        yield
    if not reader.calls:
        _log.warning(
            "Nothing in the block was read through fast_loading. PaddleFormers' from_pretrained needs "
            "load_checkpoint_format='unified_checkpoint' to leave its stock path."
        )


@contextmanager
def _rebound(particulars: ModuleType, reader: FileReader) -> Iterator[None]:
    stock = getattr(import_module(f"{particulars.PACKAGE}.transformers.model_utils"), _SEAM, None)
    if stock is None or list(inspect.signature(stock).parameters)[: len(PARAMETERS)] != PARAMETERS:
        raise moved(particulars, _SEAM)

    def rebind(old: object, new: object) -> None:
        # Modules import it by name, some of them only inside the block.
        for name, module in list(sys.modules.items()):
            if (
                name.startswith(f"{particulars.PACKAGE}.")
                and getattr(module, "__dict__", {}).get(_SEAM) is old
            ):
                setattr(module, _SEAM, new)

    ours = patching.around(stock, reader.read)
    rebind(stock, ours)
    try:
        yield
    finally:
        rebind(ours, stock)


def _load_model(load: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """The library only warns if the model keeps all of its random weights."""
    call = bound(load, arguments, named)
    stored = list(call["loaded_keys"])
    model, missing, unexpected, mismatched = outcome = load(*arguments, **named)
    unused = {*unexpected, *(key for key, *_ in mismatched)}
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    if all(key in unused or any(re.search(pattern, key) for pattern in ignored) for key in stored) and not (
        layers.is_for_other_stages(model, stored)
    ):
        raise CheckpointError(
            call["pretrained_model_name_or_path"],
            f"nothing was loaded: it has {some_of(stored, 3)}, "
            f"and the model needs {some_of(sorted(missing), 3)}",
            "Use the class of model that saved it. To rename its keys, use ucx.load and set_state_dict",
        )
    return outcome


def _load_adapter(adapter_class: type, load: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """What the library does not find in a pickle, or for want of one, it leaves untrained."""
    folder = Path(list(bound(load, arguments, named).values())[1])
    weights = [name for name in names_in(folder) if filenames.role_of(name) == "adapter"]
    pretrained_files.check_files(folder, [name for name in weights if ".pdparams" in name])
    shapes: dict[str, tuple[int, ...]] = {}

    def note(set_state_dict: Callable[..., Any], state_dict: dict[str, Any]) -> Any:
        shapes.update(pickled.shapes_of(state_dict))
        return set_state_dict(state_dict)

    with patching.wrapped_on_class(adapter_class, "set_state_dict", note):
        adapter = load(*arguments, **named)
    if index_name("peft_model") not in weights:
        missing = (
            pickled.compare(adapter, folder, shapes)[0] if shapes else list(adapters.trained_state(adapter))
        )
        if missing:
            raise CheckpointError(
                folder,
                f"it has no weights that {adapter_class.__name__} reads for {some_of(missing, 3)}, "
                "which would be untrained",
                "Name a folder that save_model or ucx.save wrote of this model. In PaddleFormers' default "
                "format, that is save_model(last_fc_to_hf=True)",
            )
    held = layers.state_of(adapters.holder_of(adapter))
    frozen = [held[key] for key in shapes.keys() & held.keys()]
    self_init.keep_loaded(adapter, [*adapters.trained_state(adapter).values(), *frozen])
    return adapter
