"""`fast_loading`."""

import inspect
import logging
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from paddle_ucx import storage
from paddle_ucx._util import patching
from paddle_ucx.backend import adapters, flex, layers
from paddle_ucx.checkpoint import filenames, self_init
from paddle_ucx.checkpoint.formats.detect import locate
from paddle_ucx.checkpoint.formats.part_names import index_name
from paddle_ucx.errors import CheckpointError, TrainerError, UnavailableError, some_of
from paddle_ucx.integrations import (
    pickled,
    pretrained_files,
    pretrained_flex,
    pretrained_in_place,
    pretrained_url,
)
from paddle_ucx.integrations.adapter import TrainerAdapter
from paddle_ucx.integrations.hook_points import ADAPTERS, bind_arguments
from paddle_ucx.integrations.pretrained_call import LoadLog, PretrainedCall, Resolved, current_call
from paddle_ucx.integrations.pretrained_files import PARAMETERS, FileReader

# These find the model's class or its configuration before any weights are read.
FINDERS = (
    ("transformers.auto.modeling", "_BaseAutoModelClass", "_from_pretrained"),
    ("transformers.auto.configuration", "AutoConfig", "from_pretrained"),
    ("transformers.configuration_utils", "PretrainedConfig", "from_pretrained"),
)

_log = logging.getLogger("paddle_ucx")
_open_blocks: list[LoadLog] = []
_patching = threading.RLock()  # the patches of two threads' calls would undo each other


@contextmanager
def fast_loading() -> Iterator[None]:
    """Within the block, the `from_pretrained` of PaddleNLP and PaddleFormers reads through our loader."""
    imported = [library for library in ADAPTERS if library.package in sys.modules]
    libraries = imported or [library for library in ADAPTERS if find_spec(library.package)]
    if not libraries:
        raise TrainerError(
            "fast_loading",
            "neither PaddleNLP nor PaddleFormers is installed",
            "Install one, or use ucx.load_into",
        )
    with _patched(libraries) as log:
        yield
    if not log.count:
        _log.warning("Nothing in the block was read through fast_loading.")


def always_load_fast(library: TrainerAdapter, owner: type) -> None:
    """From now on, a call of the class's `from_pretrained` outside `fast_loading` gets a block of its own."""

    def from_pretrained(load: Any, /, *arguments: Any, **named: Any) -> Any:
        with _patching:
            if _open_blocks:
                return load(*arguments, **named)
            with _patched([library]):
                # The block's own wrapper, and not the override of a subclass that has led here.
                return vars(owner)["from_pretrained"].__get__(None, load.__self__)(*arguments, **named)

    patching.wrap(owner, from_pretrained=from_pretrained)


@contextmanager
def _patched(libraries: list[TrainerAdapter]) -> Iterator[LoadLog]:
    log = LoadLog()
    with ExitStack() as stack, closing(FileReader(log)) as reader:
        for library in libraries:
            _patch_library(library, reader, log, stack)
        stack.enter_context(flex.loading_with(partial(pretrained_flex.load_state_dict, log)))
        _open_blocks.append(log)
        stack.callback(_open_blocks.remove, log)
        yield log


def _patch_library(library: TrainerAdapter, reader: FileReader, log: LoadLog, patches: ExitStack) -> None:
    # All are imported before any is patched, since they import the function from each other.
    for module in [library.module(name) for name in library.load_state_dict_users]:
        function = getattr(module, "load_state_dict", None)
        if function is None or list(inspect.signature(function).parameters)[: len(PARAMETERS)] != PARAMETERS:
            raise library.moved("load_state_dict")
        patches.enter_context(patching.wrapped(module, load_state_dict=reader.read))
    model_utils = library.module("transformers.model_utils")
    has_flex = hasattr(model_utils, "FLEX_CKPT_AUTO_GENERATED_METADATA")
    on_class: dict[str, patching.Wrapper] = {
        "from_pretrained": _from_pretrained,
        "_resolve_model_file_path": partial(_resolve_weights, log, has_flex),
        "_load_pretrained_model": partial(_load_model, log),
    }
    if not has_flex:
        on_class["convert"] = partial(pretrained_in_place.convert, log)
        on_class["convert_fuse_and_split"] = pretrained_in_place.convert_fuse_and_split
        patches.enter_context(
            patching.wrapped(model_utils, _load_state_dict_into_model=pretrained_in_place.load_into_model)
        )
    if moved := [name for name in on_class if not hasattr(model_utils.PretrainedModel, name)]:
        raise library.moved(f"PretrainedModel.{moved[0]}")
    patches.enter_context(patching.wrapped(model_utils.PretrainedModel, **on_class))
    for path, name, method in *FINDERS, ("transformers.model_utils", "PretrainedModel", "from_pretrained"):
        owner = getattr(library.module(path), name)
        patches.enter_context(patching.wrapped(owner, **{method: pretrained_url.taking_urls(0)}))
    for kind in library.adapter_kinds:
        path, name = adapters.CLASSES[kind]
        adapter_class = getattr(library.module(f"peft.{path}"), name)
        load = partial(_load_adapter, adapter_class)
        patches.enter_context(patching.wrapped(adapter_class, from_pretrained=load))
        patches.enter_context(patching.wrapped(adapter_class, from_pretrained=pretrained_url.taking_urls(1)))


def _from_pretrained(load: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    with PretrainedCall(named).running():
        return load(*arguments, **named)


def _resolve_weights(
    log: LoadLog, has_flex: bool, resolve: Callable[..., Any], *arguments: Any, **named: Any
) -> Any:
    """Note the file that the library chooses. We also read folders in which PaddleFormers finds none."""
    if (call := current_call()) is None or call.weights:
        return resolve(*arguments, **named)
    given = bind_arguments(resolve, arguments, named)
    uses_flex = call.options.get("load_checkpoint_format", "flex_checkpoint") == "flex_checkpoint"
    try:
        resolved = Resolved(*resolve(*arguments, **named))
    except OSError:
        folder = Path(given["pretrained_model_name_or_path"], given["subfolder"] or "")
        if not (has_flex and uses_flex) or given["variant"] or not _has_model(folder):
            raise
        call.weights = folder / index_name("model")
        return Resolved(str(call.weights), None, None, is_sharded=False)
    if resolved.file is None:
        return resolved
    call.weights = Path(resolved.file)
    is_named = call.weights == Path(given["pretrained_model_name_or_path"])
    if not is_named and not given["variant"] and given["use_safetensors"] is None:
        pretrained_files.require_one_format(call.weights.parent)
    is_safetensors = ".safetensors" in call.weights.name
    resolved = resolved if has_flex else pretrained_in_place.put_off_reading(log, call, resolved, given)
    if not (call.unread or (uses_flex if has_flex else given["convert_from_torch"] and is_safetensors)):
        # On these paths the library may open a file before it asks our reader.
        pretrained_url.fetch(map(Path, resolved.files or [resolved.file]), call.weights.parent)
    return resolved


def _has_model(folder: Path) -> bool:
    try:
        return storage.is_folder(folder) and bool(locate(folder, "model"))
    except UnavailableError:
        return False


def _load_model(log: LoadLog, load: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """The library only warns if the model keeps all of its random weights."""
    call, pretrained = bind_arguments(load, arguments, named), current_call()
    if pretrained and pretrained.unread:
        call |= pretrained_in_place.state_arguments(log, pretrained.unread, call["model"], call["config"])
        arguments, named, pretrained.unread = (), call, None
    stored = list(call["loaded_keys"])
    model, missing, unexpected, mismatched = outcome = load(*arguments, **named)
    unused = {*unexpected, *(key for key, *_ in mismatched)}
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    if all(key in unused or any(re.search(pattern, key) for pattern in ignored) for key in stored) and not (
        layers.is_for_other_stages(model, stored)
    ):
        folder = call["pretrained_model_name_or_path"]
        if not stored:
            remedy = "If it holds a .pdparams file, give PaddleFormers convert_from_hf=False"
            raise CheckpointError(folder, "nothing was loaded: the library read no tensor from it", remedy)
        raise CheckpointError(
            folder,
            f"nothing was loaded: it has {some_of(stored, 3)}, "
            f"and the model needs {some_of(sorted(missing), 3)}",
            "Use the class of model that saved it. To rename its keys, use ucx.load and set_state_dict",
        )
    return outcome


def _load_adapter(adapter_class: type, load: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """The library leaves a weight untrained if the pickle lacks it, or if there is no pickle."""
    folder = Path(list(bind_arguments(load, arguments, named).values())[1])
    weights = [name for name in storage.names_in(folder) if filenames.role_of(name) == "adapter"]
    pretrained_files.check_files(folder, [name for name in weights if ".pdparams" in name])
    if weights:
        pretrained_files.require_one_format(folder)
    shapes: pickled.Shapes = {}

    def note(set_state_dict: Callable[..., object], state_dict: pickled.State) -> object:
        shapes.update(pickled.shapes_of(state_dict))
        return set_state_dict(state_dict)

    call = PretrainedCall(named, folder / index_name("peft_model"))
    with call.running(), patching.wrapped(adapter_class, set_state_dict=note):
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
