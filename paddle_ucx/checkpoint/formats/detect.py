"""From a user's path to the files of one part of a checkpoint."""

import re
from collections import defaultdict
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple, NoReturn

from paddle_ucx import storage
from paddle_ucx.checkpoint import manifest
from paddle_ucx.checkpoint.formats import unsupported
from paddle_ucx.checkpoint.formats.part_names import (
    FLEX_DATA,
    FLEX_FOLDERS,
    FLEX_METADATA,
    PARTS,
    PICKLE,
    PICKLE_PART,
    RANK,
    STAGE_PICKLE,
    STANDARD_PICKLE,
    Format,
    flex_files,
    flex_id,
    has_safetensors,
    index_name,
    is_index,
    is_rank_file,
    is_unindexed_file,
    part_of,
    parts_among,
    pickled_part,
    trainers_format,
)
from paddle_ucx.errors import CheckpointError, UnavailableError, UnmergeableError, some_of
from paddle_ucx.storage import PathLike, as_path, existing_path, is_folder, names_in
from paddle_ucx.storage.failures import COPY_AGAIN
from paddle_ucx.storage.names import STEP_FOLDER, UNCOMMITTED


class Location(NamedTuple):
    """The files of one part of a checkpoint, by their names alone."""

    path: Path  # as the user named it
    part: str
    index_file: Path | None  # of a flex_checkpoint, its metadata
    files: list[Path]  # those that hold the part when no index lists them; a flex_checkpoint's data files
    format: Format = "safetensors"
    rivals: tuple["Location", ...] = ()  # the same part in the folder's other formats

    @property
    def folder(self) -> Path:
        return (self.index_file or self.files[0]).parent

    @property
    def name(self) -> str:
        """Of the index or the first file, as the manifest of the folder at `path` would have it."""
        file = self.index_file or self.files[0]
        return file.relative_to(self.path).as_posix() if self.path in file.parents else file.name


def find(path: PathLike) -> Path:
    """The file that the user has named, or the folder that holds the named checkpoint's committed files."""
    named = as_path(path)
    with storage.cached_listings(named):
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


def parts_at(path: Path) -> list[str]:
    """The parts that the path holds, complete or not; at least one."""
    if not is_folder(path):
        return [_part_by_name(path) or "model"]
    names = names_in(path)
    return list(stored_parts(path, names)) or _explain_absence(path, "model", names)


def stored_parts(folder: Path, names: list[str] | None = None) -> dict[str, Format]:
    """The parts in any format, each with the one that `locate` takes. `names` are as for `locate`.

    Master weights within a pickled optimizer have no file to tell of them, and are not among these.
    """
    names = _with_flex_files(folder, names_in(folder) if names is None else names)
    return {part: formats[0] for part in PARTS if (formats := _formats_of(folder, part, names))}


def parts_to_resume(folder: Path, names: list[str]) -> dict[str, Format]:
    """Without those in another format than the training state's, which are someone's export."""
    parts = stored_parts(folder, names)
    kind = trainers_format(_with_flex_files(folder, names)) or next(iter(parts.values()), None)
    own = {part: stored for part, stored in parts.items() if stored == kind}
    # Beside a pickled optimizer, PaddleFormers writes the weights as safetensors.
    return parts if kind == "pickle" and not own.keys() & {"model", "peft_model"} else own


def locate(path: PathLike, part: str, names: list[str] | None = None) -> Location:
    """`names` are those of a folder's files that count, for a caller that has found the folder already.

    They may be a listing, or a manifest's, which reach into subfolders.
    """
    if part not in PARTS:
        raise CheckpointError(
            "part", f"{part!r} is not a part of a checkpoint", f"Use one of {some_of(PARTS)}"
        )
    path = find(path) if names is None else as_path(path)
    if not is_folder(path):
        return _locate_file(path, part)
    names = _with_flex_files(path, names_in(path) if names is None else names)
    formats = _formats_of(path, part, names)
    if not formats and set(stored_parts(path, names).values()) == {"flex"} and flex_files(names):
        formats = ["flex"]  # the folder of one part, which the caller names
    if not formats and part == "master_weights" and "pickle" in _formats_of(path, "optimizer", names):
        return _locate_pickles(path, "optimizer", names)._replace(part=part)
    if not formats:
        _explain_absence(path, part, names)
    rivals = []
    for other in formats[1:]:
        with suppress(CheckpointError):  # what is left of a copy that nobody can load
            rivals.append(_LOCATORS[other](path, part, names))
    return _LOCATORS[formats[0]](path, part, names)._replace(rivals=tuple(rivals))


def _formats_of(folder: Path, part: str, names: list[str]) -> list[Format]:
    """The one to read comes first."""
    is_flex = flex_files(names, FLEX_FOLDERS.get(part, "?")) or (
        flex_files(names) and (_flex_part(folder) or "model") == part
    )
    present: dict[Format, object] = {
        "safetensors": part in parts_among(names),
        "flex": is_flex,
        "pickle": any(pickled_part(name) == part for name in names),
    }
    formats = [name for name, is_there in present.items() if is_there]
    if len(formats) > 1:
        # A download of one format may bring the other's index, or some of its files.
        preferred = trainers_format(names)
        formats.sort(
            key=lambda name: (name == "safetensors" and not has_safetensors(part, names), name != preferred)
        )
    return formats


def _locate_safetensors(folder: Path, part: str, names: list[str]) -> Location:
    index = folder / index_name(part) if index_name(part) in names else None
    files = [folder / name for name in names if is_unindexed_file(name, part)]
    if not index and not files:
        files = [folder / name for name in names if is_rank_file(name, part)]
    if not index and not files:
        _explain_absence(folder, part, names)
    return Location(folder, part, index, files)


def _locate_pickles(folder: Path, part: str, names: list[str]) -> Location:
    matches = [
        match for name in names if pickled_part(name) == part and (match := STANDARD_PICKLE.fullmatch(name))
    ]
    indexes = [folder / match[0] for match in matches if match["index"]]
    files = [folder / match[0] for match in matches if not match["index"] and not match["number"]]
    if (
        files
        and all(STAGE_PICKLE.fullmatch(file.name) for file in files)
        and not any(match["number"] for match in matches)
    ):
        indexes = []  # it joins those for the libraries, and the manifest describes them by rank
    if len(indexes) > 1 or len({file.name.partition(".")[0] for file in files}) > 1:
        several = [file.name for file in (indexes if len(indexes) > 1 else files)]
        raise UnavailableError(
            folder, f"it has several pickles of its {part}", f"Name one of {some_of(several)}"
        )
    if not indexes and not files:
        if variants := [name for name in names if PICKLE.fullmatch(name) and name.endswith(".json")]:
            raise _only_variants(folder, part, variants)
        raise _index_missing(folder / f"{re.sub(r'-[0-9]+-of-[0-9]+', '', matches[0][0])}.index.json")
    return Location(folder, part, indexes[0] if indexes else None, files, "pickle")


def _with_flex_files(folder: Path, names: list[str]) -> list[str]:
    inner = [name for name in FLEX_FOLDERS.values() if name in names and is_folder(folder / name)]
    return [*names, *(f"{subfolder}/{name}" for subfolder in inner for name in names_in(folder / subfolder))]


def named_folder(folder: Path) -> Path:
    """A path whose last name and parent are the folder's own, which those of "." or of a link are not."""
    return folder if folder.name in FLEX_FOLDERS.values() else storage.real_path(folder.absolute())


def _flex_part(folder: Path) -> str | None:
    name = named_folder(folder).name
    return next((part for part, subfolder in FLEX_FOLDERS.items() if subfolder == name), None)


def _locate_flex(path: Path, part: str, names: list[str]) -> Location:
    if inner := flex_files(names, FLEX_FOLDERS.get(part, "?")):
        folder = path / FLEX_FOLDERS[part]
    else:
        folder, inner = named_folder(path), flex_files(names)
        part = _agreed_part(path, _flex_part(folder), part)
    metadata = list(filter(FLEX_METADATA.fullmatch, inner))
    if not metadata:
        manifest.read(path)  # which raises if a save there has not finished
        cause = "the file is missing though its data files are there, so the save or the copy did not finish"
        raise CheckpointError(folder / f"{flex_id(inner[0])}.metadata", cause, COPY_AGAIN)
    if len(ids := sorted(set(map(flex_id, inner)))) > 1:
        raise UnavailableError(
            folder,
            f"it holds the files of several saves, with the ids {some_of(ids)}",
            f"Name the metadata of the one that you mean: {some_of(metadata)}",
        )
    return Location(
        path, part, folder / metadata[0], [folder / name for name in inner if name not in metadata], "flex"
    )


_LOCATORS = {"safetensors": _locate_safetensors, "flex": _locate_flex, "pickle": _locate_pickles}


def require_every_rank(location: Location) -> None:
    """Hold the names of an unmerged part's files against the grid of ranks that must have written them."""
    if is_rank_file(location.files[0].name, location.part):
        raise UnmergeableError(
            location.path,
            f"each rank saved its own shard of the {location.part} tensors",
            f"Use ucx.resume at the saved layout, or name one file, such as {location.files[0].name!r}",
        )
    ranks = [{axis: int(number) for axis, number in RANK.findall(file.name)} for file in location.files]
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
            first = location.files[0]
            raise CheckpointError(
                first.with_name(f"{first.name.partition('.')[0]}.{suffix}{first.suffix}"),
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


def _part_by_name(file: Path) -> str | None:
    if file.suffix == ".metadata":
        return _flex_part(file.parent)
    if not PICKLE.fullmatch(file.name):
        return part_of(file.name)
    match = PICKLE_PART.match(file.name)
    return "optimizer" if ".pdopt" in file.suffixes else match.lastgroup if match else None


def _agreed_part(path: Path, named: str | None, part: str) -> str:
    # The weights of a flex_checkpoint may be an adapter's.
    if (named, part) == ("model", "peft_model") and (path.suffix == ".metadata" or is_folder(path)):
        return part
    # "model" is the default, so it says nothing against the file's own name.
    if named and part not in (named, "model"):
        raise CheckpointError(
            path, f"it belongs to the part {named!r}, not {part!r}", "Name its folder instead"
        )
    return named or part


def _locate_file(path: Path, part: str) -> Location:
    unsupported.refuse_foreign_names(path, [path.name])
    if path.suffix == ".distcp":
        cause = "it holds one rank's pieces of a flex_checkpoint, which mean nothing without the metadata"
        raise UnavailableError(path, cause, "Name its folder instead")
    named, is_pickle = _part_by_name(path), bool(PICKLE.fullmatch(path.name))
    if not (is_pickle and (named, part) == ("optimizer", "master_weights")):
        part = _agreed_part(path, named, part)
    if path.suffix == ".metadata":
        folder = named_folder(path.parent)
        siblings = filter(FLEX_DATA.fullmatch, names_in(folder) if storage.can_list(folder) else ())
        files = [folder / name for name in siblings if flex_id(name) == path.stem]
        return Location(path, part, folder / path.name, files, "flex")
    is_index_file = path.suffix.lower() == ".json"
    if is_pickle:
        return Location(
            path, part, path if is_index_file else None, [] if is_index_file else [path], "pickle"
        )
    if not is_index_file:
        return Location(path, part, None, [path])
    names = names_in(path.parent) if named and storage.can_list(path.parent) else []
    return Location(path, part, path, [path.parent / name for name in names if is_unindexed_file(name, part)])


def _only_variants(folder: Path, part: str, indexes: list[str]) -> UnavailableError:
    return UnavailableError(
        folder, f"it has only variants of its {part}", f"Name the index that you mean: {some_of(indexes)}"
    )


def _index_missing(index: Path) -> CheckpointError:
    cause = "the index is missing though its files are there, so the save or the copy did not finish"
    return CheckpointError(index, cause, COPY_AGAIN)


def _explain_absence(folder: Path, part: str, names: list[str]) -> NoReturn:
    manifest.read(folder)  # which raises if a save there has not finished
    present = list(stored_parts(folder, names))
    if variants := [name for name in names if is_index(name) and part_of(name) == part]:
        raise _only_variants(folder, part, variants)
    if part in present:
        raise _index_missing(folder / index_name(part))
    if present:
        raise UnavailableError(folder, f"it has no part {part!r}", f"Set part= to one of {some_of(present)}")
    # The trainers keep small state in scheduler.pdparams and scaler.pdparams.
    pickles = [
        name for name in names if PICKLE.fullmatch(name) and not name.startswith(("scheduler.", "scaler."))
    ]
    if (
        loose := list(filter(is_index, names))
        or [name for name in names if name.endswith(".safetensors")]
        or pickles
    ):
        raise UnavailableError(folder, "no file in it has a standard name", f"Name one of {some_of(loose)}")
    if steps := list(filter(STEP_FOLDER.fullmatch, names)):
        raise UnavailableError(folder, "it is a folder of checkpoints", f"Name one of {some_of(steps)}")
    unsupported.refuse_foreign_names(folder, names)
    raise UnavailableError(folder, "it holds no files of tensors", "Name the folder that the trainer saved")
