"""The unified format of PaddleNLP and PaddleFormers, which is also Hugging Face's: an index and its files.

PaddleNLP lays out its pickles in the same way.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from paddle_ucx._util import jsontext
from paddle_ucx._util.jsontext import Json
from paddle_ucx.checkpoint.formats import unsupported
from paddle_ucx.checkpoint.formats.detect import Location, require_every_rank, unmergeable
from paddle_ucx.checkpoint.formats.headers import read_headers
from paddle_ucx.checkpoint.formats.quantized import with_scales_attached
from paddle_ucx.checkpoint.io.files import is_inside
from paddle_ucx.checkpoint.manifest import Manifest, read_small_file
from paddle_ucx.checkpoint.metadata import CheckpointMetadata, StoredTensor
from paddle_ucx.errors import CheckpointError, UnavailableError, some_of
from paddle_ucx.storage.failures import COPY_AGAIN


def read_metadata(location: Location, manifest: Manifest | None) -> CheckpointMetadata:
    """With the index and every header checked."""
    index = location.index_file
    content = _read_json(index, manifest) if index else {}
    if index and (weight_map := _weight_map(content, index, location)) is not None:
        part = _read_indexed(location, index, weight_map, manifest)
        return replace(part, announces_master_weights=content.get("master_weights") is True)
    if location.files != [location.path]:
        require_every_rank(location)
    headers = read_headers(location.files, manifest)
    tensors: dict[str, StoredTensor] = {}
    for header in headers:
        in_file = with_scales_attached(header.tensors)
        if repeated := [key for key in in_file if key in tensors]:
            raise unmergeable(location, f"several ranks saved {some_of(repeated)}")
        tensors.update(in_file)
    return CheckpointMetadata(location.part, location.path, [header.file for header in headers], tensors)


def index_text(part: str, files: Mapping[str, str], total_bytes: int, has_master_weights: bool) -> bytes:
    index: dict[str, Json] = {"metadata": {"total_size": total_bytes}, "weight_map": files}
    if part == "optimizer":
        index["master_weights"] = has_master_weights
    return json.dumps(index, indent=2).encode()


def files_by_key(index: Path, manifest: Manifest | None) -> dict[str, str]:
    """What an index says, for a caller that opens the files one by one. Empty if it lists none."""
    content = _read_json(index, manifest)
    if content.get("weight_map") is None:
        return {}
    return _weight_map(content, index, Location(index, "", index, [])) or {}


def not_in_file(path: Path, keys: list[str]) -> CheckpointError:
    return CheckpointError(
        path,
        f"the index lists {some_of(keys)} in this file, but the file has no such tensor",
        "The two come from different saves: copy the whole checkpoint again, or use an earlier one",
    )


def misses_master_weights(parts: Sequence[CheckpointMetadata]) -> bool:
    weights = [tensor for part in parts if part.name.endswith("model") for tensor in part.tensors.values()]
    # PaddleFormers announces master weights even for float32 runs, which have none.
    return (
        any(part.announces_master_weights for part in parts)
        and not any(part.name == "master_weights" for part in parts)
        and any(str(tensor.loaded_dtype).endswith("float16") for tensor in weights)
    )


def _read_indexed(
    location: Location, index: Path, weight_map: dict[str, str], manifest: Manifest | None
) -> CheckpointMetadata:
    paths = {name: _path_inside(index, name) for name in sorted(set(weight_map.values()))}
    rivals = [file.name for file in location.files if file not in paths.values()]
    if manifest:  # committed beside the index, it is a callback's export
        rivals = [name for name in rivals if name not in manifest.files]
    if rivals and location.path != index:
        raise CheckpointError(
            location.path,
            f"it holds two versions of its {location.part}: {index.name!r} and {some_of(rivals)}",
            "Name the index or the file that you mean, or remove the stale one",
        )
    headers = read_headers(list(dict.fromkeys(paths.values())), manifest)
    held_at = {header.file.path: with_scales_attached(header.tensors) for header in headers}
    held = {name: held_at[path] for name, path in paths.items()}
    if absent := [key for key, name in weight_map.items() if key not in held[name]]:
        name = weight_map[absent[0]]
        raise not_in_file(paths[name], [key for key in absent if weight_map[key] == name])
    tensors = {key: held[name][key] for key, name in weight_map.items()}
    warnings = [
        f"{path}: the index does not list {some_of(unindexed)}, so they are left out"
        for path, in_file in held_at.items()
        if (unindexed := [key for key in in_file if key not in tensors])
    ]
    totals = {int(match[1]) for name in paths if (match := re.search(r"-of-(\d{1,9})\.\w+$", name))}
    if len(totals) == 1 and len(held_at) < max(totals):
        warnings.append(f"{index}: the index lists only {len(held_at)} of {max(totals)} files")
    copies = tuple(
        key
        for path, in_file in held_at.items()
        for key in in_file
        if key in tensors and tensors[key].path != path
    )
    files = [header.file for header in headers]
    return CheckpointMetadata(location.part, location.path, files, tensors, warnings, second_copies=copies)


def _weight_map(content: dict[str, Any], index: Path, location: Location) -> dict[str, str] | None:
    """None for the index of an unmerged optimizer, which lists no files."""
    weight_map = content.get("weight_map")
    if weight_map is None:
        if not index.name.lower().endswith("index.json"):
            raise UnavailableError(
                index, "it has no weight_map, so it is no index", "Name its folder instead"
            )
        if location.part == "optimizer" and location.files:
            return None
        raise CheckpointError(
            index, "the index has no weight_map, and no unmerged files go with it", COPY_AGAIN
        )
    if not isinstance(weight_map, dict) or not all(type(name) is str for name in weight_map.values()):
        raise CheckpointError(index, "the weight_map is not a table of file names", COPY_AGAIN)
    if not weight_map and location.part == "model":
        raise CheckpointError(index, "the index lists no tensors", COPY_AGAIN)
    return weight_map


def _read_json(index: Path, manifest: Manifest | None) -> dict[str, Any]:
    raw = read_small_file(index, manifest)
    unsupported.refuse_foreign_content(index, raw[: unsupported.SNIFFED_BYTES])
    try:
        return jsontext.parse_file(raw)
    except ValueError as error:
        raise CheckpointError(index, f"the index {error}", COPY_AGAIN) from None


def _path_inside(index: Path, name: str) -> Path:
    relative = PurePosixPath(name)
    if not is_inside(name):
        cause = "leaves the checkpoint's folder"
    elif not relative.parts or any(char == "\0" or "\ud800" <= char <= "\udfff" for char in name):
        cause = "is not a file name"
    else:
        return index.parent / relative
    raise CheckpointError(index, f"the entry {name!r} {cause}", "List only files that lie beside the index")
