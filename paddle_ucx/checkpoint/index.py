"""One part of a checkpoint as a table of tensors, with its index and every header checked."""

import re
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from paddle_ucx import jsontext
from paddle_ucx.checkpoint import foreign, layout, manifest
from paddle_ucx.checkpoint.files import COPY_AGAIN, is_inside
from paddle_ucx.checkpoint.header import Header, Shard, StoredTensor, read_header
from paddle_ucx.checkpoint.locate import Location, require_every_rank, unmergeable
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.checkpoint.quantised import with_scales_attached
from paddle_ucx.checkpoint.workers import run_all
from paddle_ucx.errors import CheckpointError, UnavailableError, some_of

# Headers cost round trips, not bandwidth; for a few of them threads cost more than they save.
_FEW_SHARDS = 8
_HEADER_THREADS = 16


class Part(NamedTuple):
    name: str
    path: Path
    shards: list[Shard]
    tensors: dict[str, StoredTensor]
    warnings: list[str]
    announces_master_weights: bool = False
    second_copies: tuple[str, ...] = ()  # keys that a file holds, and that the index places in another


def open_part(location: Location, as_stored: bool = False) -> Part:
    """`as_stored` leaves the tensors that `save` converted for a library as they are in the files."""
    listing = manifest.read(location.folder)
    if listing and location.files == [location.path] and location.path.name not in listing.files:
        listing = None  # the user's own file, which only lies in a checkpoint's folder
    return (_open_as_stored if as_stored else open_part_with)(location, listing)


def open_part_with(location: Location, listing: Manifest | None) -> Part:
    """For a caller that has the folder's manifest already."""
    part = _open_as_stored(location, listing)
    return part._replace(tensors=layout.as_in_model(part.shards, part.tensors))


def _open_as_stored(location: Location, listing: Manifest | None) -> Part:
    index = location.index_file
    content = _read_json(index, listing) if index else {}
    if index and (weight_map := _weight_map(content, index, location)) is not None:
        listed = _open_listed(location, index, weight_map, listing)
        return listed._replace(announces_master_weights=content.get("master_weights") is True)
    if location.files != [location.path]:
        require_every_rank(location)
    headers = read_headers(location.files, listing)
    tensors: dict[str, StoredTensor] = {}
    for header in headers:
        own = with_scales_attached(header.tensors)
        if repeated := [key for key in own if key in tensors]:
            raise unmergeable(location, f"several ranks saved {some_of(repeated)}")
        tensors.update(own)
    return Part(location.part, location.path, [header.shard for header in headers], tensors, [])


def files_by_key(index: Path, listing: Manifest | None) -> dict[str, str]:
    """What an index says, for a caller that opens the files one by one. Empty if it lists none."""
    content = _read_json(index, listing)
    if content.get("weight_map") is None:
        return {}
    return _weight_map(content, index, Location(index, "", index, [])) or {}


def not_in_file(path: Path, keys: list[str]) -> CheckpointError:
    return CheckpointError(
        path,
        f"the index lists {some_of(keys)} in this file, but the file has no such tensor",
        "The two come from different saves: copy the whole checkpoint again, or use an earlier one",
    )


def misses_master_weights(parts: list[Part]) -> bool:
    weights = [tensor for part in parts if part.name.endswith("model") for tensor in part.tensors.values()]
    # PaddleFormers announces master weights even for float32 runs, which have none.
    return (
        any(part.announces_master_weights for part in parts)
        and not any(part.name == "master_weights" for part in parts)
        and any(str(tensor.loaded_dtype).endswith("float16") for tensor in weights)
    )


def _open_listed(
    location: Location, index: Path, weight_map: dict[str, str], listing: Manifest | None
) -> Part:
    paths = {name: _path_inside(index, name) for name in sorted(set(weight_map.values()))}
    rivals = [file.name for file in location.files if file not in paths.values()]
    if listing:  # committed beside the index, it is a callback's export
        rivals = [name for name in rivals if name not in listing.files]
    if rivals and location.path != index:
        raise CheckpointError(
            location.path,
            f"it holds two versions of its {location.part}: {index.name!r} and {some_of(rivals)}",
            "Name the index or the file that you mean, or remove the stale one",
        )
    headers = read_headers(list(dict.fromkeys(paths.values())), listing)
    held_at = {header.shard.path: with_scales_attached(header.tensors) for header in headers}
    held = {name: held_at[path] for name, path in paths.items()}
    if absent := [key for key, name in weight_map.items() if key not in held[name]]:
        name = weight_map[absent[0]]
        raise not_in_file(paths[name], [key for key in absent if weight_map[key] == name])
    tensors = {key: held[name][key] for key, name in weight_map.items()}
    warnings = [
        f"{path}: the index does not list {some_of(unlisted)}, so they are left out"
        for path, own in held_at.items()
        if (unlisted := [key for key in own if key not in tensors])
    ]
    totals = {int(found[1]) for name in paths if (found := re.search(r"-of-(\d{1,9})\.safetensors$", name))}
    if len(totals) == 1 and len(held_at) < max(totals):
        warnings.append(f"{index}: the index lists only {len(held_at)} of {max(totals)} shards")
    copies = tuple(
        key
        for path, own in held_at.items()
        for key in own
        if key in tensors and tensors[key].shard.path != path
    )
    shards = [header.shard for header in headers]
    return Part(location.part, location.path, shards, tensors, warnings, second_copies=copies)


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


def _read_json(index: Path, listing: Manifest | None) -> dict[str, Any]:
    raw = manifest.read_small_file(index, listing)
    foreign.refuse_foreign_content(index, raw[: foreign.SNIFFED_BYTES])
    try:
        return jsontext.parse_object(jsontext.as_utf8(raw))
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


def _header_or_error(path: Path, listing: Manifest | None) -> Header | CheckpointError:
    try:
        return read_header(path, manifest.checksums_of(path, listing))
    except CheckpointError as error:
        return error


def read_headers(paths: list[Path], listing: Manifest | None) -> list[Header]:
    tasks = [partial(_header_or_error, path, listing) for path in paths]
    few = len(paths) <= _FEW_SHARDS
    outcomes = [task() for task in tasks] if few else run_all(tasks, _HEADER_THREADS, "ucx-header")
    errors = [outcome for outcome in outcomes if isinstance(outcome, CheckpointError)]
    if len(errors) > 1:
        first, others = errors[0], some_of([Path(error.subject).name for error in errors[1:]])
        raise type(first)(first.subject, f"{first.cause} (also unusable: {others})", first.remedy)
    if errors:
        raise errors[0]
    return [outcome for outcome in outcomes if isinstance(outcome, Header)]
