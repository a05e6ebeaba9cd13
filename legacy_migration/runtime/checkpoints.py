"""The files of 2.6's `Engine.save`: for each rank its parameters, its other state, and where each lies."""

import os
import pickle
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from legacy_migration.errors import MigrationError
from paddle_ucx import disk, pickles
from paddle_ucx.backend.tensors import Array
from paddle_ucx.errors import some_of

_SUFFIXES = "pdparams", "pdopt", "pdattr"
_VERSION_KEY, _VERSION = "legacy_migration", 1  # in .pdattr; 2.6's files have none
_OTHER_CHECKPOINT = "Copy the checkpoint again, or load an earlier one"
_SAME_NUMBERING = "Build the layers in the saving job's order, under paddle.utils.unique_name.guard()"


class Share(NamedTuple):
    """One rank's three files."""

    parameters: dict[str, Array]
    others: dict[str, Array]
    placements: dict[str, dict[str, Any]]


def write(path: Any, rank: int, ranks: int, share: Share, names: Mapping[str, str]) -> None:
    """`names` gives Paddle's name of each of the model's parameters, by its key in the model."""
    prefix = _prefix(path)
    header = {"version": _VERSION} | ({} if rank else {"names": dict(names)})
    share = share._replace(placements={_VERSION_KEY: header, **share.placements})
    prefix.parent.mkdir(parents=True, exist_ok=True)
    files = {
        _file(prefix, rank, suffix): pickle.dumps(part, 4)
        for suffix, part in zip(_SUFFIXES, share, strict=True)
    }
    disk.replace_all(files)
    if rank == 0:  # those of a larger job would be taken for parts of this one
        for stale in (
            _file(prefix, one, suffix) for one in _ranks_at(prefix) if one >= ranks for suffix in _SUFFIXES
        ):
            stale.unlink(missing_ok=True)


def read(
    path: Any, with_optimizer: bool, names: Mapping[str, str] | None = None
) -> tuple[dict[str, list[Array]], dict[str, Any], dict[str, Array]]:
    """Each variable's parts, where they lay, and its whole. `names` are as for `write`, and must fit."""
    prefix = _prefix(path)
    if not (saved := _ranks_at(prefix)):
        raise MigrationError(
            _file(prefix, 0, "pdparams"), "there is no such file", "Give the path that `save` got"
        )
    parts: dict[str, dict[int, Array]] = defaultdict(dict)
    placements: dict[str, Any] = {}
    for rank in range(max(saved) + 1):
        placements = _unpickled(_file(prefix, rank, "pdattr")) | placements
        for suffix in _SUFFIXES[: 1 + with_optimizer]:
            for name, array in _unpickled(_file(prefix, rank, suffix)).items():
                parts[name][rank] = array
    _check_names(prefix, parts.keys(), placements.pop(_VERSION_KEY, {}).get("names", {}), names or {})
    whole = {name: _joined(name, own, placements.get(name)) for name, own in parts.items()}
    return {name: list(own.values()) for name, own in parts.items()}, placements, whole


def _check_names(
    prefix: Path, stored: Collection[str], saved_names: Mapping[str, str], names: Mapping[str, str]
) -> None:
    """Paddle numbers layers as they are built, and those numbers decide which weight goes where."""
    if names and not any(name in stored for name in names.values()):
        cause = f"it has none of the model's parameters {some_of(list(names.values()))}"
        raise MigrationError(prefix, f"{cause}, but {some_of(list(stored))}", _SAME_NUMBERING)
    if saved_names.keys() != names.keys():
        return  # in a model of another structure, an equal key need not mean the same layer
    if misplaced := [key for key, name in names.items() if name in stored and name != saved_names[key]]:
        cause = f"its layers were built in another order, so {some_of(misplaced)} would get others' weights"
        raise MigrationError(prefix, cause, _SAME_NUMBERING)


def own_box(shape: Sequence[int], placement: dict[str, Any], rank: int) -> tuple[slice, ...]:
    sizes = placement["process_shape"]
    place = np.unravel_index(placement["process_group"].index(rank), sizes)
    return tuple(
        slice(None)
        if axis < 0
        else slice(place[axis] * size // sizes[axis], (place[axis] + 1) * size // sizes[axis])
        for size, axis in zip(shape, placement["dims_mapping"], strict=False)
    )


def _joined(name: str, parts: dict[int, Array], placement: dict[str, Any] | None) -> Array:
    first = next(iter(parts.values()))
    if placement is None or max(placement["dims_mapping"], default=-1) < 0:
        return first
    counts = [1 if axis < 0 else placement["process_shape"][axis] for axis in placement["dims_mapping"]]
    whole = np.empty(np.multiply(first.shape, counts), first.dtype)
    boxes = {
        rank: own_box(whole.shape, placement, rank) for rank in parts if rank in placement["process_group"]
    }
    if len(set(map(str, boxes.values()))) < np.prod(counts):
        cause = f"it lay on the ranks {placement['process_group']}, and only {sorted(parts)} have files"
        raise MigrationError(name, cause, "Put all ranks' files in one folder")
    for rank, box in boxes.items():
        whole[box] = parts[rank]
    return whole


def _unpickled(file: Path) -> dict[str, Any]:
    try:
        content = pickles.load_arrays(file.read_bytes())
    except OSError as error:
        raise MigrationError(file, f"it cannot be read ({error.strerror})", _OTHER_CHECKPOINT) from error
    except Exception as error:
        raise MigrationError(
            file, f"it is damaged or not of Engine.save ({error})", _OTHER_CHECKPOINT
        ) from error
    kind = dict if file.suffix == ".pdattr" else np.ndarray
    if not isinstance(content, dict) or not all(isinstance(one, kind) for one in content.values()):
        raise MigrationError(file, "Engine.save did not write it", _OTHER_CHECKPOINT)
    if kind is dict and (version := content.get(_VERSION_KEY, {}).get("version", _VERSION)) != _VERSION:
        raise MigrationError(file, f"it has version {version!r} of the format", "Upgrade paddle-ucx")
    return content


def _prefix(path: Any) -> Path:
    if not disk.is_path(path) or not os.path.basename(path):
        raise MigrationError(
            repr(path), "it names no file", "Give a folder and the start of the files' names"
        )
    if disk.is_url(path):
        raise MigrationError(path, *disk.NO_URL)
    return Path(path)


def _file(prefix: Path, rank: int, suffix: str) -> Path:
    return prefix.with_name(f"{prefix.name}_dist{rank}.{suffix}")


def _ranks_at(prefix: Path) -> set[int]:
    pattern = re.compile(re.escape(prefix.name) + r"_dist(\d+)\.pdparams")
    names = os.listdir(prefix.parent) if prefix.parent.is_dir() else ()
    return {int(found[1]) for found in map(pattern.fullmatch, names) if found}
