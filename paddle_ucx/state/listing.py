"""Every checkpoint of an output folder, with the verdict of the search that `latest` makes."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from paddle_ucx import storage
from paddle_ucx._util import jsontext, pickles, rng_pickles
from paddle_ucx.checkpoint import filenames, history, manifest
from paddle_ucx.checkpoint.formats.detect import stored_parts
from paddle_ucx.checkpoint.history import Entry
from paddle_ucx.distributed.coordinator import Coordinator
from paddle_ucx.errors import CheckpointError, ModelOnlyError, OptimizerGoneError, RngError, UnavailableError
from paddle_ucx.state import discovery
from paddle_ucx.state.discovery import Failure, Location
from paddle_ucx.storage import lookup
from paddle_ucx.storage.names import SCRATCH, STEP_FOLDER, begun_mark_of

State = Literal[
    "complete",
    "not finite",
    "no optimizer",
    "model only",
    "node-local",
    "abandoned",
    "unfinished",
    "damaged",
    "unreadable",
]
Checksums = Literal["none", "latest", "all"]  # whose are read

_FORMATS = {"safetensors": "unified", "flex": "flex_checkpoint", "pickle": "pdparams"}
_DEGREE = re.compile(r"(data|sharding|tensor|pipeline|sep|context|expert)(_model)?_parallel_(degree|size)")
_FLEET_AXES = {"model": "tensor", "pipe": "pipeline"}


class Layout(NamedTuple):
    """How a checkpoint was saved, as far as its files tell."""

    format: str | None = None
    world_size: int | None = None
    degrees: dict[str, int] | None = None  # those above 1


@dataclass(frozen=True)
class Listed:
    """One checkpoint."""

    path: Path
    step: int
    state: State
    error: Failure | None = None
    nbytes: int | None = None
    layout: Layout = Layout()  # noqa: RUF009  (a tuple)
    has_manifest: bool = False
    checksums_read: bool = False


class Listing(NamedTuple):
    """The checkpoints by step, and what `latest` returns or raises."""

    checkpoints: list[Listed]
    latest: Path | None
    error: CheckpointError | None


def listing_of(output_dir: Path, checksums: Checksums) -> Listing:
    verdicts: dict[Path, Location | Failure] = {}
    latest, error = None, None
    try:
        if location := discovery.find_latest(
            output_dir, Coordinator.local(), checksums=checksums != "none", on_skip=verdicts.__setitem__
        ):
            latest, verdicts[location.path] = location.path, location
    except CheckpointError as raised:
        error = raised
    checkpoints = [
        _listed(entry, verdicts.get(entry.folder) or _verdict(entry.folder, checksums == "all"))
        for entry in (history.entries(output_dir) if storage.is_folder(output_dir) else ())
    ]
    checkpoints += _staged_saves(output_dir) if storage.is_folder(output_dir) else ()
    return Listing(sorted(checkpoints, key=lambda listed: listed.step), latest, error)


def _verdict(path: Path, checksums: bool) -> Location | Failure:
    try:
        return discovery.verify(path, Coordinator.local(), checksums)
    except (CheckpointError, RngError) as error:
        return error


def _listed(entry: Entry, verdict: Location | Failure) -> Listed:
    layout, has_manifest = Layout(), False
    with suppress(CheckpointError):
        folder = storage.files_folder(entry.folder)
        has_manifest = manifest.is_ours(folder)
        layout = Layout(_format_of(folder), *_parallelism(folder))
    return Listed(
        entry.folder,
        entry.step,
        _state_of(entry, verdict),
        None if isinstance(verdict, Location) else verdict,
        _size_of(entry.folder),
        layout,
        has_manifest,
        isinstance(verdict, Location) and bool(verdict.verified),
    )


def _state_of(entry: Entry, verdict: Location | Failure) -> State:
    if entry.is_unfinished:
        return "unfinished"
    if entry.is_abandoned:
        return "abandoned"
    if isinstance(verdict, Location):
        return "not finite" if entry.commit and entry.commit.finite is False else "complete"
    if isinstance(verdict, manifest.OnOtherNodesError):
        return "node-local"
    if isinstance(verdict, UnavailableError):
        return "unreadable"
    if isinstance(verdict, OptimizerGoneError):
        return "no optimizer"
    return "model only" if isinstance(verdict, ModelOnlyError) else "damaged"


def _staged_saves(output_dir: Path) -> list[Listed]:
    """The hidden folders of saves that are running or were killed. No search looks at them."""
    return [
        Listed(output_dir / name, int(step[1]), "unfinished", nbytes=_size_of(output_dir / name))
        for name in storage.names_in(output_dir)
        if (scratch := SCRATCH.fullmatch(name)) and (step := STEP_FOLDER.fullmatch(scratch[1]))
        if name != begun_mark_of(output_dir / scratch[1]).name
    ]


def _size_of(folder: Path) -> int | None:
    with suppress(CheckpointError):
        return sum(status.size for status in lookup.files_in(folder).values())
    return None


def _format_of(folder: Path) -> str | None:
    names = storage.names_in(folder)
    if any(re.fullmatch(r"\w+\.rank\d+\.safetensors", name) for name in names):
        return "sharded"
    parts = stored_parts(folder, names)
    stored = parts.get("optimizer") or next(iter(parts.values()), None)
    return stored and _FORMATS[stored]


def _parallelism(folder: Path) -> tuple[int | None, dict[str, int] | None]:
    """Only for display, so a file that cannot be read says nothing."""
    unreadable = CheckpointError, LookupError, TypeError, ValueError
    with suppress(*unreadable):
        state = jsontext.parse_file(manifest.read_small_file(folder / "ucx_rng_0.json", None), True)["state"]
        degrees = {_FLEET_AXES.get(axis, str(axis)): int(size) for axis, size in state["topology"]}
        return int(state["world_size"]), degrees
    world_size = None
    with suppress(*unreadable):
        name = min(filter(rng_pickles.NAME_PATTERN.fullmatch, storage.names_in(folder)))
        world_size, _ = rng_pickles.parse(
            name, manifest.read_small_file(folder / name, None, rng_pickles.MAX_BYTES)
        )
    with suppress(*unreadable):
        values, _ = pickles.scan(manifest.read_small_file(folder / filenames.TRAINING_ARGUMENTS, None))
        return world_size, {
            match[1]: value
            for name, value in values.items()
            if (match := _DEGREE.fullmatch(name)) and isinstance(value, int) and value > 1
        }
    return world_size, None
