"""The files from which an adapter model's `from_pretrained` gives it back, with no help from us.

Every kind of adapter, in both libraries and under every load format, reads a pickle beside its configuration.
Only from that does it take frozen weights too.
"""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from paddle_ucx.backend import adapters, layers, ranks
from paddle_ucx.backend.layers import Layer
from paddle_ucx.checkpoint import filenames
from paddle_ucx.training import standalone

_PART = ".part"


class AdapterFiles:
    """`changed` names the frozen weights, on any rank, that are no longer the base model's."""

    def __init__(self, adapter: Layer, changed: Collection[str] = ()) -> None:
        self._adapter, self._kind, self._changed = adapter, adapters.kind_of(adapter), changed
        self.state = standalone.state_of(adapter, changed)
        # No loader joins the shards of sharding stage 3 or of expert parallelism.
        self.are_possible = not any(map(layers.is_split_among_replicas, self.state.values()))

    def write_weights(self, folder: Path) -> None:
        """On the ranks of one replica. The loader takes a file for each tensor-parallel rank."""
        if not self.are_possible:
            return
        if self._kind == "reft":
            self._adapter.save_pretrained(str(folder))
            return
        group = ranks.tensor_parallel_group()
        variant = f".tp{group.index(ranks.rank()):02}" if len(group) > 1 else ""
        name = f"{self._kind}_model_state{variant}.pdparams{_PART}{ranks.rank()}"
        adapters.write_pickle(self.state, folder / name)

    def finish(self, folder: Path, alone: bool = False) -> None:
        """On one rank, once all have written, or once it has if it is `alone`. Other adapter weights go."""
        # Without a configuration the loader raises. With one and no weights, it would make a new adapter.
        if not self.are_possible or self._kind == "reft":
            return
        parts = defaultdict(list)
        for path in sorted(folder.glob(f"*{_PART}{ranks.rank() if alone else '*'}")):
            parts[path.with_suffix("")].append(path)
        for path in list(folder.iterdir()):
            if filenames.role_of(path.name) == "adapter":
                path.unlink(missing_ok=True)
        for joined, (first, *later_stages) in parts.items():
            if later_stages:
                states = map(adapters.read_own_pickle, (first, *later_stages))
                adapters.write_pickle({key: state[key] for state in states for key in state}, first)
            first.replace(joined)
            for path in later_stages:
                path.unlink()
        standalone.config_of(self._adapter, self._changed).save_pretrained(str(folder))
