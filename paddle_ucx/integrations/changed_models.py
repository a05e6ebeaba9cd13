"""Which of a trainer's other models training has changed. A fixed teacher need not be in each checkpoint."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from paddle_ucx.backend import layers, tensors
from paddle_ucx.backend.protocols import Array, Tensor
from paddle_ucx.checkpoint.io import checksums, staging
from paddle_ucx.checkpoint.io.digests import Digests
from paddle_ucx.state import shards


@dataclass
class _Watched:
    """A model as it was when training began."""

    model: object  # which keeps its id from being used again
    tensor_ids: set[int]
    digest: str | None  # None once it has changed


class ChangedModels:
    """It lasts as long as the attachment, so a change in one call of `train` counts in the next."""

    def __init__(self) -> None:
        self._watched: dict[int, _Watched] = {}

    def start(self, model: object, weights: Mapping[str, Tensor]) -> None:
        if _identity(model) in self._watched:
            self.digest_if_unchanged(model, weights)
        else:
            held = set(map(id, weights.values()))
            self._watched[_identity(model)] = _Watched(model, held, digest_of(weights.values()))

    def watching(self) -> AbstractContextManager[None]:
        """A model that is set counts as changed even by equal values. After a resume they may differ."""

        def note(tensor: Tensor) -> None:
            for watched in self._watched.values():
                if id(tensor) in watched.tensor_ids:
                    watched.digest = None

        return tensors.noting_set_value(note) if self._watched else nullcontext()

    def note_change(self, model: object) -> None:
        self._watched[_identity(model)] = _Watched(model, set(), None)

    def last_digest(self, model: object) -> str | None:
        watched = self._watched.get(_identity(model))
        return watched.digest if watched else None

    def digest_if_unchanged(self, model: object, weights: Mapping[str, Tensor]) -> str | None:
        """It reads all of the model: a sample could miss the few rows of a table that have changed."""
        if (digest := self.last_digest(model)) and digest != digest_of(weights.values()):
            self.note_change(model)
        return self.last_digest(model)


def _identity(model: object) -> int:
    return id(layers.without_parallelism(model))


def digest_of(held: Iterable[Tensor | Array]) -> str:
    candidates = (
        shards.memory_of("array", value)
        if isinstance(value, np.ndarray)
        else tensors.memory_with_values(tensors.local_storage(value))
        for value in held
    )
    memories = list(filter(None, candidates))
    staging.wait_for(memories)
    digests = Digests()
    return checksums.digest(digests.of_all(memory).encode() for memory in memories)
