"""`fast_loading`."""

import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from paddle_ucx import patching
from paddle_ucx.backend import flex, layers, places
from paddle_ucx.checkpoint import audit, filenames, manifest
from paddle_ucx.checkpoint.files import is_folder
from paddle_ucx.checkpoint.index import open_part
from paddle_ucx.checkpoint.load import load_part
from paddle_ucx.checkpoint.locate import locate
from paddle_ucx.checkpoint.threads import thread_count
from paddle_ucx.errors import TrainerError
from paddle_ucx.trainers.seams import PARTICULARS, bound, moved
from paddle_ucx.training.splits import UnknownSplitError, slices_of

_SEAM = "load_state_dict"
_PARAMETERS = ["checkpoint_file", "tensor_parallel_split_mapping", "fliter_dict_keys", "device"]
_UNDERSTOOD = {*_PARAMETERS, "ckpt_quant_stage", "dtype", "convert_from_hf", "transpose_weight_keys"}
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
    reader = _FileReader()
    with ExitStack() as stack:
        for particulars in libraries:
            stack.enter_context(_rebound(particulars, reader))
        stack.enter_context(flex.before_each_load(_check_weights))
        yield
    if not reader.calls:
        _log.warning(
            "Nothing in the block was read through fast_loading. PaddleFormers' from_pretrained needs "
            "load_checkpoint_format='unified_checkpoint' to leave its stock path."
        )


@contextmanager
def _rebound(particulars: ModuleType, reader: "_FileReader") -> Iterator[None]:
    stock = getattr(import_module(f"{particulars.PACKAGE}.transformers.model_utils"), _SEAM, None)
    if stock is None or list(inspect.signature(stock).parameters)[: len(_PARAMETERS)] != _PARAMETERS:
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


class _FileReader:
    def __init__(self) -> None:
        self.calls = 0
        self._reasons: set[str] = set()

    def read(self, stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self.calls += 1
        call = bound(stock, arguments, named)
        try:
            reason = _why_stock(call)
            if reason is None:
                return _read(call)
        except UnknownSplitError as error:
            reason = error.cause
        if reason not in self._reasons:
            self._reasons.add(reason)
            _log.warning("%s is loaded on the stock path: %s.", call["checkpoint_file"], reason)
        path = Path(call["checkpoint_file"])
        if (listing := manifest.read(path.parent)) and path.name in listing.files:
            audit.check(listing, [path.name])
        return stock(*arguments, **named)


def _check_weights(folder: Path) -> None:
    """For PaddleFormers' default loader, which does not come through `load_state_dict`."""
    if is_folder(folder) and (listing := manifest.read(folder)):
        audit.check(listing, list(filter(filenames.is_model_state, listing.files)))


def _why_stock(call: dict[str, Any]) -> str | None:
    if Path(call["checkpoint_file"]).suffix != ".safetensors":
        return "it is no safetensors file"
    if call["device"] not in ("cpu", "expected"):
        return f"it is wanted on {call['device']}"
    return next((f"{name} is set" for name, value in call.items() if name not in _UNDERSTOOD and value), None)


def _read(call: dict[str, Any]) -> dict[str, Any]:
    part = open_part(locate(call["checkpoint_file"], "model"), as_stored=True)
    wanted, actions = call["fliter_dict_keys"], call["tensor_parallel_split_mapping"] or {}
    keys = set(part.tensors) if wanted is None else part.tensors.keys() & wanted
    layout = part.shards[0].metadata.get("format")
    if layout == "pt" and "convert_from_hf" not in call:
        raise UnknownSplitError(part.path, "it is in PyTorch's layout", "")
    # The file's own word outranks the argument, whose default transposes Paddle's layout too.
    from_torch = layout == "pt" or (layout != "np" and call.get("convert_from_hf"))
    linears = (call.get("transpose_weight_keys") or ()) if from_torch else ()
    transposed = {
        key for key in keys if len(part.tensors[key].shape) == 2 and layers.is_declared(key, linears)
    }
    slices = slices_of({key: actions[key] for key in keys if key in actions})
    device = places.HOST if call["device"] == "cpu" else places.current_device()
    return load_part(part, keys, device, slices, transposed, thread_count(None), progress=False)
