"""The pickles in which a trainer saves a pipeline's weights, one for each rank, and indexes that join them.

Without an index, `from_pretrained` gives each rank the file of its own number. At another cut that leaves
layers random, and the plain model finds no weights at all.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx.checkpoint.formats.headers import read_headers
from paddle_ucx.checkpoint.formats.part_names import STAGE_PICKLE
from paddle_ucx.errors import UnavailableError

# The keys and the size of each file, by its name.
Described = dict[str, tuple[list[str], int]]

_log = logging.getLogger("paddle_ucx")


def by_tensor_parallel_rank(folder: Path) -> dict[str | None, list[Path]]:
    """The files of each pipeline, by the `tpNN` in their names."""
    return _by_tensor_parallel_rank(folder, storage.names_in(folder))


def _by_tensor_parallel_rank(folder: Path, names: Iterable[str]) -> dict[str | None, list[Path]]:
    pipelines = defaultdict(list)
    for match in filter(None, map(STAGE_PICKLE.fullmatch, sorted(names))):
        pipelines[match["tp"]].append(folder / match[0])
    return pipelines


def keys_in(files: list[Path]) -> dict[str, list[str]]:
    """By file name. No tensor's data is read."""
    return {file.path.name: list(tensors) for file, tensors in read_headers(files, None)}


def describe(folder: Path) -> Described | None:
    """None, with a warning, if a file cannot be examined."""
    files = [file for stages in by_tensor_parallel_rank(folder).values() for file in stages]
    try:
        keys = keys_in(files) if files else {}
    except UnavailableError as error:  # the checkpoint itself is good
        _log.warning("The weights get no index, so from_pretrained needs the saved cut. %s", error)
        return None
    return {file.name: (keys[file.name], _size(file)) for file in files}


def write_indexes(folder: Path, described: Described | None) -> None:
    """Under the names that the libraries look for before a rank's own file, which may be on another disk."""
    for tensor_rank, files in _by_tensor_parallel_rank(folder, described or ()).items():
        assert described
        holders = {key: file.name for file in reversed(files) for key in described[file.name][0]}
        size = sum(described[file.name][1] for file in files)
        index = {"metadata": {"total_size": size}, "weight_map": holders}
        for suffix in [file.suffixes[0] for file in files] if tensor_rank else [""]:
            storage.put(
                folder / f"model_state.pdparams.index{suffix}.json", json.dumps(index, indent=1).encode()
            )


def _size(file: Path) -> int:
    status = storage.status(file)
    return status.size if status else 0
