"""From a user's path to the files of one part of a checkpoint."""

import re
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import NamedTuple, NoReturn

from paddle_ucx import storage
from paddle_ucx.checkpoint import manifest
from paddle_ucx.checkpoint.formats import unsupported
from paddle_ucx.errors import CheckpointError, UnavailableError, UnmergeableError, some_of
from paddle_ucx.storage import PathLike, as_path, existing_path, is_folder, names_in
from paddle_ucx.storage.failures import COPY_AGAIN
from paddle_ucx.storage.names import STEP_FOLDER, UNCOMMITTED

PARTS = ("model", "optimizer", "master_weights", "peft_model")
# The tensors of other objects. They lie in a subfolder, since PaddleFormers opens every file beside a model.
STATE_PART = "ucx_state"

_PART = re.compile(rf"({'|'.join(PARTS)})[.-]")
_RANK = re.compile(r"(tp|pp|shard|moe_sharding|moe)(\d+)")
_UNMERGED = re.compile(rf"\w+\.(?:{_RANK.pattern}_?)+\.safetensors")
_NUMBERED = re.compile(r"\w+-\d+-of-\d+\.safetensors")


class Location(NamedTuple):
    """The files of one part of a checkpoint, by their names alone."""

    path: Path  # as the user named it
    part: str
    index_file: Path | None
    files: list[Path]  # those that hold the part when no index lists them

    @property
    def folder(self) -> Path:
        return (self.index_file or self.files[0]).parent


def find(path: PathLike) -> Path:
    """The file that the user has named, or the folder that holds the named checkpoint's committed files."""
    named = as_path(path)
    folder = existing_path(storage.committed_folder(named))
    refuse_two_versions(named, folder)
    return folder


def refuse_two_versions(path: Path, folder: Path) -> None:
    """Other code that saves over a checkpoint writes beside the subfolder with our files, and not into it."""
    if folder == path or folder.parent != path or not (storage.can_list(path) and storage.can_list(folder)):
        return
    names = names_in(folder)
    # While the mark is there, they are old files that our save has yet to delete.
    for part in parts_among(names) if UNCOMMITTED not in names else ():
        if part in parts_among(names_in(path)):
            raise CheckpointError(
                path,
                f"it holds two versions of its {part}: one in {folder.name!r}, and one that was added later",
                "Name the subfolder or the file that you mean, or remove the stale one",
            )


def part_of(name: str) -> str | None:
    match = _PART.match(name)
    return match[1] if match else None


def parts_at(path: Path) -> list[str]:
    """The parts that the path holds, complete or not; at least one."""
    if not is_folder(path):
        return [part_of(path.name) or "model"]
    names = names_in(path)
    return parts_among(names) or _explain_absence(path, "model", names)


def locate(path: PathLike, part: str, names: list[str] | None = None) -> Location:
    """`names` are those of a folder's files that count, for a caller that has found the folder already."""
    if part not in PARTS:
        raise CheckpointError(
            "part", f"{part!r} is not a part of a checkpoint", f"Use one of {some_of(PARTS)}"
        )
    path = find(path) if names is None else as_path(path)
    if not is_folder(path):
        return _locate_file(path, part)
    names = names_in(path) if names is None else names
    index = path / index_name(part) if index_name(part) in names else None
    files = [path / name for name in names if _is_unindexed_file(name, part)]
    if not index and not files:
        files = [path / name for name in names if _is_rank_file(name, part)]
    if not index and not files:
        _explain_absence(path, part, names)
    return Location(path, part, index, files)


def require_every_rank(location: Location) -> None:
    """Hold the names of an unmerged part's files against the grid of ranks that must have written them."""
    if _is_rank_file(location.files[0].name, location.part):
        raise UnmergeableError(
            location.path,
            f"each rank saved its own shard of the {location.part} tensors",
            f"Use ucx.resume at the saved layout, or name one file, such as {location.files[0].name!r}",
        )
    ranks = [{axis: int(number) for axis, number in _RANK.findall(file.name)} for file in location.files]
    if len({tuple(rank) for rank in ranks}) > 1:
        raise CheckpointError(
            location.path,
            f"it mixes different parallel layouts: {some_of([file.name for file in location.files])}",
            "Remove the files of the earlier run, or name one file",
        )
    degrees: dict[str, int] = defaultdict(int)
    for rank in ranks:
        for axis, number in rank.items():
            # Apart from "moe", an axis is named only when it has several ranks.
            degrees[axis] = max(degrees[axis], number + 1, 1 if axis == "moe" else 2)
    present = {tuple(rank.values()) for rank in ranks}
    for numbers in product(*(range(min(degree, len(ranks) + 1)) for degree in degrees.values())):
        if numbers not in present:
            suffix = "_".join(f"{axis}{number:02}" for axis, number in zip(degrees, numbers, strict=True))
            raise CheckpointError(
                location.files[0].with_name(f"{location.part}.{suffix}.safetensors"),
                "the file is missing",
                "Gather the files of all ranks in this folder, or name one rank's file",
            )
    if "tp" in degrees:
        raise unmergeable(location, "each tensor-parallel rank saved its own slices")


def unmergeable(location: Location, reason: str) -> UnmergeableError:
    return UnmergeableError(
        location.path,
        f"its {location.part} files cannot be merged: {reason}",
        f"Name one rank's file, such as {location.files[0].name!r}, or save without ignore_merge_optimizer",
    )


def _locate_file(path: Path, part: str) -> Location:
    unsupported.refuse_foreign_names(path, [path.name])
    named = part_of(path.name)
    # "model" is the default, so it says nothing against the file's own name.
    if named and part not in (named, "model"):
        raise CheckpointError(
            path, f"it belongs to the part {named!r}, not {part!r}", "Name its folder instead"
        )
    part = named or part
    if path.suffix.lower() != ".json":
        return Location(path, part, None, [path])
    siblings = names_in(path.parent) if named and storage.can_list(path.parent) else []
    return Location(
        path, part, path, [path.parent / name for name in siblings if _is_unindexed_file(name, part)]
    )


def index_name(part: str) -> str:
    return f"{part}.safetensors.index.json"


def is_index(name: str) -> bool:
    """Under any name. The libraries put a variant, such as fp16, before or after `.safetensors.index`."""
    return bool(re.fullmatch(r"[^.].*\.safetensors\.(.+\.)?index\.(.+\.)?json", name))


def rank_file_name(part: str, rank: int) -> str:
    """For shards, and for tensors that differ between ranks. No index lists such a file."""
    return f"{part}{'/' if part == STATE_PART else '.'}rank{rank:05}.safetensors"


def _is_rank_file(name: str, part: str) -> bool:
    return bool(re.fullmatch(rf"{part}\.rank\d+\.safetensors", name))


def _is_unindexed_file(name: str, part: str) -> bool:
    return name == f"{part}.safetensors" or (name.startswith(f"{part}.") and bool(_UNMERGED.fullmatch(name)))


def _is_numbered_file(name: str, part: str) -> bool:
    return name.startswith(f"{part}-") and bool(_NUMBERED.fullmatch(name))


def is_part_file(name: str) -> bool:
    """Whether the name is one that a checkpoint's index or tensor file has."""
    part, name = part_of(name), re.sub(r"_shard_\d+$", "", name)
    return part is not None and part in parts_among([name])


def parts_among(names: list[str]) -> list[str]:
    return [
        part
        for part in PARTS
        if index_name(part) in names
        or any(
            test(name, part)
            for name in names
            for test in (_is_unindexed_file, _is_numbered_file, _is_rank_file)
        )
    ]


def _explain_absence(folder: Path, part: str, names: list[str]) -> NoReturn:
    manifest.read(folder)  # which raises if a save there has not finished
    present = parts_among(names)
    if variants := [name for name in names if is_index(name) and part_of(name) == part]:
        raise UnavailableError(
            folder,
            f"it has only variants of its {part}",
            f"Name the index that you mean: {some_of(variants)}",
        )
    if part in present:
        raise CheckpointError(
            folder / index_name(part),
            "the index is missing though its files are there, so the save or the copy did not finish",
            COPY_AGAIN,
        )
    if present:
        if part == "optimizer":
            unsupported.refuse_foreign_names(folder, [name for name in names if name.startswith(part)])
        raise UnavailableError(folder, f"it has no part {part!r}", f"Set part= to one of {some_of(present)}")
    if loose := list(filter(is_index, names)) or [name for name in names if name.endswith(".safetensors")]:
        raise UnavailableError(folder, "no file in it has a standard name", f"Name one of {some_of(loose)}")
    if steps := list(filter(STEP_FOLDER.fullmatch, names)):
        raise UnavailableError(folder, "it is a folder of checkpoints", f"Name one of {some_of(steps)}")
    unsupported.refuse_foreign_names(folder, names)
    raise UnavailableError(folder, "it holds no safetensors files", "Name the folder that the trainer saved")
