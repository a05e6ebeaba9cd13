"""The files from which an adapter model's `from_pretrained` loads it, without this package.

Every kind of adapter, in both libraries and under every load format, reads a pickle beside its configuration.
Only from that pickle does it also take frozen weights.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx.backend import adapters, layers, ranks
from paddle_ucx.backend.adapters import AdapterModel
from paddle_ucx.checkpoint import filenames
from paddle_ucx.checkpoint.io.pickle_writer import TensorPickle
from paddle_ucx.checkpoint.io.snapshot import Snapshot
from paddle_ucx.checkpoint.io.staging import Staging
from paddle_ucx.checkpoint.io.stream_writer import write_buffers
from paddle_ucx.state import standalone
from paddle_ucx.storage.operations import link_or_copy

_PART_NAME = re.compile(r"(?P<joined>.*)\.part(?P<rank>[0-9]+)")


class AdapterFiles:
    """The pickles and the configuration of a standalone adapter.

    Args:
        changed: The frozen weights, on any rank, that are no longer the base model's.
    """

    def __init__(self, adapter: AdapterModel, changed: Collection[str] = ()) -> None:
        self._adapter, self._kind, self._changed = adapter, adapters.kind_of(adapter), changed
        self.state = standalone.state_of(adapter, changed)
        # No loader joins the shards of sharding stage 3 or of expert parallelism.
        self.are_possible = not any(map(layers.is_split_among_replicas, self.state.values()))
        self._written_later: Callable[[], object] | None = None

    def add_to(self, snapshot: Snapshot, folder: Path) -> None:
        """Have `write_weights` write the values of this moment. What has no copy is written now."""
        if not (self.are_possible and ranks.is_first_replica()):
            return
        with suppress(ValueError):
            file = TensorPickle(self.state)
            missing = [memory for memory in file.memories if not snapshot.has(memory)]
            if self._kind != "reft" and snapshot.add(missing, lambda _: False) is not None:
                content = {
                    self._file_name(): file.buffers(list(map(snapshot.of, file.memories)), Staging().read)
                }
                self._written_later = partial(write_buffers, folder, content, 1, 2)
                return
        self.write_weights(folder)
        self._written_later = lambda: None

    def write_weights(self, folder: Path) -> None:
        """Call it on the ranks of one replica. The loader reads a file for each tensor-parallel rank."""
        if self._written_later:
            self._written_later()
        elif self.are_possible:
            with storage.local_folder(folder) as local:
                if self._kind == "reft":
                    self._adapter.save_pretrained(str(local))
                else:
                    adapters.write_pickle(self.state, local / self._file_name())

    def parts_in(self, folder: Path) -> list[str]:
        """The pickles that `finish` has yet to join."""
        return [name for name in storage.names_in(folder) if _PART_NAME.fullmatch(name)]

    def finish(self, folder: Path, alone: bool = False) -> None:
        """Join the pipeline stages' pickles, delete other adapter weights, and write the configuration.

        Call it on one rank once all have written, or `alone` on a rank that joins only its own pickle.
        """
        # Without a configuration the loader raises. With one and no weights, it would make a new adapter.
        if not self.are_possible or self._kind == "reft":
            return
        parts = defaultdict(list)
        for name in storage.names_in(folder):
            if part := _PART_NAME.fullmatch(name):
                if not alone or int(part["rank"]) == ranks.rank():
                    parts[part["joined"]].append(folder / name)
            elif filenames.role_of(name) == "adapter":
                storage.delete(folder / name)
        with storage.local_folder(folder) as local:
            for joined, paths in parts.items():
                if len(paths) == 1:
                    link_or_copy(paths[0], folder / joined)
                else:
                    states = map(adapters.read_trusted_pickle, paths)
                    merged = {key: state[key] for state in states for key in state}
                    adapters.write_pickle(merged, local / joined)
                for path in paths:
                    storage.delete(path)
            standalone.config_of(self._adapter, self._changed).save_pretrained(str(local))

    def _file_name(self) -> str:
        group = ranks.tensor_parallel_group()
        variant = f".tp{group.index(ranks.rank()):02}" if len(group) > 1 else ""
        return f"{self._kind}_model_state{variant}.pdparams.part{ranks.rank()}"
