"""The safetensors files that one rank writes in a save, and the indexes that rank 0 writes for them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.formats import unified
from paddle_ucx.checkpoint.formats.part_names import index_name, rank_file_name
from paddle_ucx.checkpoint.io import writer
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.io.staging import Read
from paddle_ucx.state.pretrained import Conversion
from paddle_ucx.state.replicas import Plans
from paddle_ucx.state.shards import Parts


@dataclass(frozen=True)
class TensorFile:
    """The planned content of one file."""

    part: str
    keys: list[str]
    conversion: Conversion | None


def planned_files(
    rank: int, parts: Parts, plans: Plans, conversion: Conversion | None
) -> dict[str, TensorFile]:
    """This rank's files, by name. It may lack a part, which the ranks find out and refuse together later."""
    files = {}
    for part, plan in plans.local.items():
        keys = defaultdict(list)
        for item in plan.write_items(rank, parts.get(part, ())):
            keys[item.is_indexed].append(item.key)
        if plan.index and keys[True]:
            name = _indexed_names(part, plan.index, conversion)[rank]
            files[name] = TensorFile(part, keys[True], conversion if part == "model" else None)
        if keys[False]:
            files[rank_file_name(part, rank)] = TensorFile(part, keys[False], None)
    return files


def write(
    folder: Path,
    files: Mapping[str, TensorFile],
    memory_of: Callable[[str, str], Memory],
    threads: int | None,
    read: Read,
) -> dict[str, Checksums]:
    """`memory_of` takes a part and a key."""
    if not files:
        return {}
    contents: dict[str, writer.Contents] = {}
    metadata = {}
    for name, file in files.items():
        contents[name] = memories = {key: memory_of(file.part, key) for key in file.keys}
        if file.conversion:
            contents[name], metadata[name] = file.conversion.of_file(memories)
    return writer.write_files(folder, contents, threads, metadata, read)


def indexes(plans: Plans, conversion: Conversion | None) -> dict[str, bytes]:
    """By name, for the parts whose tensors are all whole."""
    texts = {}
    for part, plan in plans.local.items():
        if plan.index is not None:
            names = _indexed_names(part, plan.index, conversion)
            writers = conversion.by_stored_key(plan.index) if conversion and part == "model" else plan.index
            files = {key: names[rank] for key, rank in writers.items()}
            total_bytes, has_masters = plans.overall[part].total_bytes, "master_weights" in plans.local
            texts[index_name(part)] = unified.index_text(part, files, total_bytes, has_masters)
    return texts


def _indexed_names(part: str, index: Mapping[str, int], conversion: Conversion | None) -> dict[int, str]:
    # One file for each rank, since a library's trainer in one process reads only the first.
    writers = sorted(set(index.values()))
    # PaddleFormers' from_pretrained reads all safetensors in a folder, and these have the weights' keys.
    inner = f"{part}/" if conversion and part == "master_weights" else ""
    return {
        rank: f"{inner}{part}-{n:05}-of-{len(writers):05}.safetensors" for n, rank in enumerate(writers, 1)
    }
