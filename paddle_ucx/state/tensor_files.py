"""The safetensors files that one rank writes in a save, alone or with its replicas."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.io import writer
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.io.portions import Portion, Range, Share
from paddle_ucx.checkpoint.io.staging import Read
from paddle_ucx.state.pretrained import Conversion

MemoryOf = Callable[[str, str], Memory]  # takes a part and a key


@dataclass(frozen=True)
class TensorFile:
    """The planned content of one file."""

    part: str
    keys: list[str]
    conversion: Conversion | None
    share: Share | None  # None if this rank writes all of it

    def contents(self, memory_of: MemoryOf) -> tuple[writer.Contents, Mapping[str, str]]:
        """With the file's metadata."""
        memories = {key: memory_of(self.part, key) for key in self.keys}
        return self.conversion.of_file(memories) if self.conversion else (memories, writer.PLAIN_METADATA)


class RankPlan:
    """What one rank needs to know of the plan for a part. See `SaveLayout.assignments`."""

    def __init__(self, part: str, keys: Sequence[str], assigned: Mapping[str, Any]) -> None:
        self.is_indexed: bool = assigned["is_indexed"]
        self.differing: list[str] = assigned.get("differing", [])  # on rank 0: see `SavePlan`
        self._part, self._keys, self._assigned = part, keys, assigned

    @property
    def rank_files(self) -> dict[str, int]:
        """The rank whose file has each of this rank's tensors that the index does not give it."""
        pairs = self._assigned["writers"]
        writers = dict(zip(pairs[::2], pairs[1::2], strict=True))
        by_key = zip(self._keys, self._assigned["groups"], strict=True)
        return {key: writers[group] for key, group in by_key if group in writers}

    @cached_property
    def files(self) -> dict[str, TensorFile]:
        return {name: self._file(*fields) for name, *fields in self._assigned["files"]}

    def _file(self, groups: list[int], rules: Any, fields: Any) -> TensorFile:
        keys = keys_in(groups, self._keys, self._assigned["groups"])
        conversion = None if rules is None else Conversion.decoded(*rules)
        if fields is None:
            return TensorFile(self._part, keys, conversion, None)
        start, stop, denominator, reserved_groups, takes_reserved = fields
        reserved = set(keys_in(reserved_groups, self._keys, self._assigned["groups"]))
        # The writers may hold the keys in different orders. Reserved ones lie together, in few chunks.
        keys.sort(key=lambda key: (key in reserved, key))
        if conversion:
            reserved = set(conversion.by_stored_key(dict.fromkeys(reserved, 0)))
        return TensorFile(
            self._part, keys, conversion, Share(start, stop, denominator, reserved, takes_reserved)
        )


class OwnPart(NamedTuple):
    """What this rank writes of a file."""

    file: TensorFile
    portion: Portion | None
    keys: Mapping[
        str, list[Range] | None
    ]  # the tensors that it reads for that, and which bytes. None is all.


def keys_in(wanted: Collection[int], keys: Sequence[str], groups: Sequence[int]) -> list[str]:
    """Those whose group is `wanted`."""
    numbers = set(wanted)
    return [key for key, group in zip(keys, groups, strict=True) if group in numbers]


def own_part(name: str, file: TensorFile, live: MemoryOf) -> OwnPart:
    if file.share is None:
        return OwnPart(file, None, dict.fromkeys(file.keys))
    portion, touched = writer.portion_of(name, *file.contents(live), file.share)
    conversion = file.conversion or Conversion({}, {})
    keys = {
        key: None if key in conversion.blocks else touched[key]
        for key in file.keys
        if not touched.keys().isdisjoint(conversion.stored_keys(key))
    }
    return OwnPart(file, portion, keys)


def write(
    folder: Path,
    files: Mapping[str, OwnPart],
    live: MemoryOf,
    source: MemoryOf,
    threads: int | None,
    read: Read,
) -> dict[str, Checksums]:
    """The values come from `source`. Of the other writers' tensors, `live` gives the shapes and dtypes."""
    if not files:
        return {}
    contents, metadata = {}, {}
    for name, (file, _, keys) in files.items():
        sources = {key: source(file.part, key) for key in keys}
        contents[name], metadata[name] = file.contents(
            lambda part, key: sources.get(key) or live(part, key)  # noqa: B023
        )
    portions = {name: own.portion for name, own in files.items() if own.portion}
    return writer.write_files(folder, contents, threads, metadata, read, portions)
