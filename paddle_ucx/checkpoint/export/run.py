"""`export`: check the arguments, plan the files, write them, and commit."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from paddle_ucx import storage
from paddle_ucx.checkpoint import casts, manifest
from paddle_ucx.checkpoint.commit import PendingCheckpoint
from paddle_ucx.checkpoint.export import configs, files, plan
from paddle_ucx.checkpoint.export.configs import Config
from paddle_ucx.checkpoint.export.families import LIBRARIES
from paddle_ucx.checkpoint.export.plan import PartPlan
from paddle_ucx.checkpoint.export.source import LORA_CONFIG, Source
from paddle_ucx.checkpoint.export.streaming import Streamer
from paddle_ucx.checkpoint.export.target import require_replaceable, warn_of_leftovers
from paddle_ucx.checkpoint.formats.part_names import PARTS
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.io.progress import progress_bar
from paddle_ucx.checkpoint.io.reader import Reader
from paddle_ucx.checkpoint.io.stream_writer import FileStream, write_streams
from paddle_ucx.checkpoint.io.threads import streaming_threads, thread_count
from paddle_ucx.checkpoint.metadata import Box
from paddle_ucx.errors import CheckpointError, UnavailableError, some_of
from paddle_ucx.storage import PathLike
from paddle_ucx.storage.failures import StoreError

LAYOUTS = "paddle", "hf"

_UNITS = {"B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30}
_WINDOWS_AHEAD = 6
# PaddleNLP's name for a Llama tokenizer's vocabulary, and everyone else's.
_SENTENCEPIECE_NAMES = "sentencepiece.bpe.model", "tokenizer.model"
_log = logging.getLogger("paddle_ucx")


def export(
    source: PathLike,
    target: PathLike,
    layout: str = "paddle",
    dtype: Any = None,
    *,
    config: PathLike | None = None,
    part: str | Sequence[str] = "model",
    from_master_weights: bool = False,
    library: str | None = None,
    max_file_size: int | str = "5GB",
    overwrite: bool = False,
    threads: int | None = None,
    progress: bool | None = None,
) -> Path | str:
    """Write a checkpoint's whole tensors into a folder, all or nothing, and return its path or URL.

    It runs in one process, whatever the parallel layout that saved, and needs no Paddle.

    Args:
        source: A checkpoint in any format that `load` opens.
        layout: "paddle", for `load_into` and Paddle's libraries, or "hf", for transformers.
        dtype: The dtype to which floating-point tensors are cast, as in `load`.
        config: The model's config.json or its folder. By default that of the checkpoint or its output folder.
        part: One or several of "model", "optimizer", "master_weights" and "peft_model".
        from_master_weights: Whether to make the model of its master weights, where it has them.
        library: "paddlenlp" or "paddleformers", to give the model that library's names and fused weights.
        max_file_size: In bytes, or as in "500MB". A larger tensor gets a file of its own.
        overwrite: Whether to replace weights in that folder that are not an earlier export.
        threads: A fixed number of threads.
        progress: Whether to draw a bar. By default, when standard error is a terminal.
    """
    parts = _checked_parts(part, layout, library, from_master_weights)
    cast, max_bytes, count = _cast(dtype), _bytes_in(max_file_size), thread_count(threads)
    opened, folder = Source(source, config), storage.as_path(target)
    with Reader(count) as reader:
        plans = _plan(opened, parts, layout, library, from_master_weights, Streamer(reader))
    stored = [tensor for planned in plans.values() for tensor in planned.tensors.values()]
    files_read = {chunk.file.path for tensor in stored for chunk in tensor.chunks_in(Box.whole(tensor.shape))}
    require_replaceable(folder, opened, files_read, overwrite)

    with Reader(count) as reader:
        streamer, small_files = Streamer(reader), _companions(opened, plans)
        tensor_files: dict[str, FileStream] = {}
        for name, planned in plans.items():
            written = files.files_of(name, planned, cast, max_bytes, streamer, "master_weights" in plans)
            tensor_files |= written.tensor_files
            small_files |= written.indexes
            if planned.config:
                small_files[configs.FILE_NAME] = planned.config.text(written.dtype)
        bar = progress_bar(reader, "Exporting", (tensor.nbytes for tensor in stored), progress)
        with _storage_errors(folder), closing(PendingCheckpoint(folder, is_in_run=False)) as pending:
            staging = pending.stage(overwrite)
            with bar:
                sums = _write(staging, tensor_files, streaming_threads(threads))
            for name, content in small_files.items():
                storage.write_file(staging / name, content)
            committed = pending.commit(sums)
    warn_of_leftovers(committed.folder, committed.files)
    return storage.for_user(folder)


def _checked_parts(
    part: str | Sequence[str], layout: str, library: str | None, from_masters: bool
) -> list[str]:
    parts = list(part) if isinstance(part, list | tuple) and part else [part]
    choices = [("layout", layout, LAYOUTS), ("library", library or LIBRARIES[0], LIBRARIES)]
    for argument, value, allowed in *choices, *(("part", name, PARTS) for name in parts):
        if value not in allowed:
            raise CheckpointError(argument, f"{value!r} is not known", f"Use one of {some_of(allowed)}")
    if layout == "hf" and library:
        raise CheckpointError("library", "it chooses among Paddle's layouts", "Leave it out with layout='hf'")
    if (layout == "hf" or library) and set(parts) != {"model"}:
        raise CheckpointError(
            "part",
            "only the model can change its layout",
            "Export other parts with layout='paddle' and no library. For a model that is made of the master "
            "weights, pass from_master_weights=True",
        )
    if from_masters and "model" not in parts:
        raise CheckpointError("from_master_weights", "the model is not exported", "Add 'model' to part=")
    return [name for name in PARTS if name in parts]


def _cast(dtype: Any) -> str | None:
    if dtype is None:
        return None
    # Paddle's own print as paddle.float16.
    name = (
        np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype).rpartition(".")[2].lower()
    )
    return casts.checked_cast(name)


def _bytes_in(size: int | str) -> int:
    match = re.fullmatch(rf"(\d{{1,18}}(?:\.\d+)?) ?({'|'.join(_UNITS)})?", str(size).upper())
    if not match or (count := int(float(match[1]) * _UNITS[match[2] or "B"])) < 1:
        raise CheckpointError("max_file_size", f"{size!r} is no size", "Give bytes, or a text such as '5GB'")
    return count


def _plan(
    source: Source, parts: list[str], layout: str, library: str | None, from_masters: bool, streamer: Streamer
) -> dict[str, PartPlan]:
    if parts == ["model"] and not from_masters and (named := source.part_named()) != "model":
        parts = _checked_parts(named, layout, library, from_masters)
    plans = {name: plan.for_other_part(source.tensors_of(name)) for name in parts if name != "model"}
    if "model" not in parts:
        return plans
    if source.lacks_frozen_weights:
        _log.warning("%s leaves out the model's frozen weights, and so does the export.", source.path)
    stored = source.with_master_weights(streamer) if from_masters else source.tensors_of("model")
    if "peft_model" not in parts:
        source.refuse_dropping_adapter(stored)
    if layout == "hf":
        return {"model": plan.for_hugging_face(source, stored, streamer)}
    model = plan.for_paddle(source, stored, library, streamer)
    if model.model_weights and "master_weights" in parts:
        raise CheckpointError(
            "part",
            "PaddleFormers reads every file beside a model, and would take the master weights for it",
            "Export them to a folder of their own",
        )
    return {"model": model} | plans


def _companions(source: Source, plans: Mapping[str, PartPlan]) -> dict[str, bytes]:
    # From safetensors, the libraries' loaders take only a plain LoRA. Any other adapter they would make anew.
    has_lora = "peft_model" in plans and all(".lora_" in key for key in plans["peft_model"].tensors)
    contents = {
        name: Config.read(path).text(None) if name == LORA_CONFIG else manifest.read_small_file(path, None)
        for name, path in source.companions("model" in plans, has_lora).items()
    }
    config = plans["model"].config if "model" in plans else None
    vocabulary = next((contents[name] for name in _SENTENCEPIECE_NAMES if name in contents), None)
    if vocabulary and config and config.model_type in ("llama", "mistral", "mixtral"):
        contents = dict.fromkeys(_SENTENCEPIECE_NAMES, vocabulary) | contents
    return contents


def _write(staging: Path, contents: Mapping[str, FileStream], threads: int) -> dict[str, Checksums]:
    sums: dict[str, Checksums] = {}
    for name, content in contents.items():  # one by one, since the streams share a buffer
        sums |= write_streams(staging, {name: content}, threads, _WINDOWS_AHEAD)
    return sums


@contextmanager
def _storage_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise UnavailableError(target, error.cause, error.remedy) from None
    except OSError as error:
        cause = f"writing failed ({error.strerror or error})"
        raise CheckpointError(target, cause, "Check the folder, its permissions and its free space") from None
