"""The files that `from_pretrained` opens under `fast_loading`: read by our loader, or checked for its own."""

import logging
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle_ucx import storage
from paddle_ucx.backend import conventions, places, ranks
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.checkpoint import audit, filenames, manifest
from paddle_ucx.checkpoint.formats.detect import locate
from paddle_ucx.checkpoint.formats.dispatch import read_part, require_same_weights
from paddle_ucx.checkpoint.formats.headers import read_headers
from paddle_ucx.checkpoint.formats.part_names import index_name, is_index, part_of
from paddle_ucx.checkpoint.formats.safetensors import PADDLE_FORMATS
from paddle_ucx.checkpoint.formats.unified import files_by_key, not_in_file
from paddle_ucx.checkpoint.io.threads import thread_count
from paddle_ucx.checkpoint.load import load_part
from paddle_ucx.checkpoint.matching import is_known_format, unknown_format
from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError, UnavailableError, UnknownSplitError, some_of
from paddle_ucx.integrations import pretrained_url
from paddle_ucx.integrations.hook_points import bind_arguments
from paddle_ucx.integrations.pretrained_call import LoadLog
from paddle_ucx.state.sharding import slices_of

PARAMETERS = ["checkpoint_file", "tensor_parallel_split_mapping", "fliter_dict_keys", "device"]
NEEDS_CONVERSION = "it is in PyTorch's layout, and convert_from_torch is not set"

_UNDERSTOOD = {*PARAMETERS, "ckpt_quant_stage", "dtype", "convert_from_hf", "transpose_weight_keys"}
_log = logging.getLogger("paddle_ucx")


class FileReader:
    """A replacement for a library's `load_state_dict`, which returns the tensors of one file."""

    def __init__(self, log: LoadLog) -> None:
        self._log, self._is_closed = log, False
        self._indexes: dict[tuple[Path, storage.Status | None], dict[str, str]] = {}

    def read(
        self, upstream: Callable[..., dict[str, Tensor]], *arguments: Any, **named: Any
    ) -> dict[str, Tensor]:
        if self._is_closed:  # a module that was first imported within the block still calls this
            return upstream(*arguments, **named)
        self._log.count += 1
        call = bind_arguments(upstream, arguments, named)
        path = Path(call["checkpoint_file"])
        index = self._index_of(path)
        try:
            reason = _why_upstream(call)
            if reason is None:
                return _read(call, index)
        except UnknownSplitError as error:
            reason = error.cause
        self._log.left_to_library(path, reason)
        check_files(path.parent, [path.name])
        state = upstream(*arguments, **named)
        return {key: value for key, value in state.items() if index.get(key, path.name) == path.name}

    def close(self) -> None:
        self._is_closed = True

    def _index_of(self, path: Path) -> dict[str, str]:
        """The files by key, from the index that lists this file. Empty if none does."""
        names = [
            name for name in storage.names_in(path.parent) if name.endswith(".json") and ".index." in name
        ]
        # Beside a standard index, one with a longer name is a variant or someone's copy.
        for name in sorted(names, key=len):
            if name.startswith(".") or part_of(name) != part_of(path.name):
                continue
            version = path.parent / name, storage.status(path.parent / name)
            if version not in self._indexes:
                listed = manifest.read(path.parent)
                self._indexes[version] = files_by_key(
                    path.parent / name, listed if listed and name in listed.files else None
                )
            if path.name in self._indexes[version].values():
                return self._indexes[version]
        return {}


def open_weights(weights: Path) -> CheckpointMetadata:
    """The tensors behind the index or the file that a library has chosen, as they are stored.

    A file that does not exist stands for the model in its folder, in a format that the library cannot find.
    """
    if not storage.exists(weights):
        location = locate(weights.parent, "model")
        # The model's statements regroup the fused weights of a flex_checkpoint, so the reader must not.
        return with_warnings_logged(read_part(location, as_stored=location.format == "flex"))
    location = locate(weights, "model")
    if weights.name == index_name(location.part):
        location = location._replace(path=weights.parent)  # so that a model.safetensors beside it is noticed
    return with_warnings_logged(read_part(location, as_stored=True))


def with_warnings_logged(part: CheckpointMetadata) -> CheckpointMetadata:
    for warning in part.warnings:
        _log.warning("%s", warning)
    return part


def require_one_format(folder: Path) -> None:
    """The libraries prefer safetensors, also to a pickle that was saved later."""
    try:
        warnings = require_same_weights(folder)
    except CheckpointError as error:
        remedy = "Remove the stale one. For a model, use_safetensors=True or False also chooses"
        raise type(error)(error.subject, error.cause, remedy) from None
    for warning in warnings:
        _log.warning("%s", warning)


def is_of_one_rank(weights: Path) -> bool:
    return bool(re.search(r"[._](tp|pp|moe)\d+[._-]", weights.name))


def check_files(folder: Path, names: Collection[str]) -> None:
    """Before the library's own loader reads them."""
    pretrained_url.fetch((folder / name for name in names), folder)
    if names and (listed := manifest.read(folder)):
        audit.check(listed, [name for name in names if name in listed.files])


def check_folder(folder: Path, on_all_ranks: bool) -> None:
    """For a library's loader that reads every safetensors file there and no index."""
    pretrained_url.fetch(None, folder)
    if on_all_ranks:
        current_coordinator().run(
            "fast_loading", lambda: _check_folder(folder, slice(ranks.rank(), None, ranks.world_size()))
        )
    else:
        _check_folder(folder, slice(None))


def _check_folder(folder: Path, assigned: slice) -> None:
    if not storage.is_folder(folder):
        return
    names = storage.names_in(folder)
    if folder.name == "model_state":
        check_files(folder.parent, [f"{folder.name}/{name}" for name in names][assigned])
    check_files(folder, list(filter(filenames.is_model_state, names))[assigned])
    standard = [name for name in names if is_index(name) and filenames.role_of(name)]
    indexes = [files_by_key(folder / name, None) for name in standard]
    holders = {key: name for index in indexes for key, name in index.items()}
    headers = read_headers([folder / name for name in names if name.endswith(".safetensors")], None)
    held = {file.path.name: stored for file, stored in headers}
    if not indexes:
        holders = {key: name for name in held if filenames.role_of(name) for key in held[name]}
    for name, stored in held.items():
        if copies := [key for key in stored if holders.get(key, name) != name]:
            raise CheckpointError(
                folder / name,
                f"it has a second copy of {some_of(copies)}, which this loader may take for the right one",
                "Move the stale file out of the folder, or remove those tensors from it",
            )
    if absent := [key for key, name in holders.items() if key not in held.get(name, ())]:
        raise not_in_file(folder / holders[absent[0]], absent)


def _why_upstream(call: dict[str, Any]) -> str | None:
    if Path(call["checkpoint_file"]).suffix not in (".safetensors", ".pdparams"):
        return "it is no safetensors or .pdparams file"
    if call["device"] not in ("cpu", "expected"):
        return f"it is wanted on {call['device']}"
    return next((f"{name} is set" for name, value in call.items() if name not in _UNDERSTOOD and value), None)


def _open_file(path: Path) -> CheckpointMetadata:
    try:
        part = read_part(locate(path, "model"), as_stored=True)
    except UnavailableError as error:
        if path.suffix == ".pdparams":
            raise UnknownSplitError(path, error.cause, "") from None
        raise
    if part.files[0].other_keys:
        raise UnknownSplitError(path, "it holds more than tensors", "")
    return part


def _read(call: dict[str, Any], index: dict[str, str]) -> dict[str, Tensor]:
    part = _open_file(Path(call["checkpoint_file"]))
    # The libraries read U16 as bfloat16.
    part = replace(part, tensors={key: tensor.read_as("bfloat16") for key, tensor in part.tensors.items()})
    wanted, actions = call["fliter_dict_keys"], call["tensor_parallel_split_mapping"] or {}
    if part.path.suffix == ".pdparams":  # the libraries load a pickle whole, and cut it afterwards
        wanted, actions = None, {}
    keys = {key for key, name in index.items() if name == part.path.name} if index else set(part.tensors)
    if absent := sorted(keys - part.tensors.keys()):
        raise not_in_file(part.path, absent)
    keys = keys if wanted is None else keys.intersection(wanted)
    matrices = [key for key in sorted(keys) if len(part.tensors[key].shape) == 2]
    layout = part.files[0].format
    if matrices and not is_known_format(layout):
        raise unknown_format(
            part.tensors[matrices[0]], "Build the model, and use ucx.load_into with transpose="
        )
    if layout == "pt" and "convert_from_hf" not in call:
        raise UnknownSplitError(part.path, NEEDS_CONVERSION, "")
    # The file's metadata overrides `convert_from_hf`, whose default would transpose Paddle's layout too.
    from_torch = layout == "pt" or (layout not in PADDLE_FORMATS and call.get("convert_from_hf"))
    linears = (call.get("transpose_weight_keys") or ()) if from_torch else ()
    transposed = {key for key in matrices if conventions.is_declared(key, linears)}
    slices = slices_of({key: actions[key] for key in keys if key in actions})
    device = places.HOST if call["device"] == "cpu" else places.current_device()
    return load_part(part, keys, device, slices, transposed, thread_count(None), progress=False)
