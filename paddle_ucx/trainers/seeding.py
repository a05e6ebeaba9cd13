"""A loader's workers, seeded for each batch, so that a batch does not depend on those before it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from paddle_ucx.backend import loaders
from paddle_ucx.backend.loaders import Loader
from paddle_ucx.rng.streams import Streams

SeededIndices = Callable[[], Iterator[tuple[str, Any]]]


def seeded_loader(loader: Loader, streams: Streams, batches: SeededIndices) -> Loader:
    return loaders.with_source(loader, _Dataset(loader.dataset, streams), _Sampler(batches, len(loader)))


class _FirstOfBatch(NamedTuple):
    sample: Any
    seed: str


class _Sampler:
    def __init__(self, batches: SeededIndices, length: int) -> None:
        self._batches, self._length = batches, length

    def __iter__(self) -> Iterator[list[Any]]:
        for seed, (first, *rest) in self._batches():
            yield [_FirstOfBatch(first, seed), *rest]

    def __len__(self) -> int:
        return self._length


class _Dataset:
    """Passes attributes on, for a worker_init_fn that reaches the dataset through get_worker_info."""

    def __init__(self, dataset: Any, streams: Streams) -> None:
        vars(self).update(_seeded=dataset, _seeded_streams=streams)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, _FirstOfBatch):
            self._seeded_streams.seed_host(index.seed)
            index = index.sample
        return self._seeded[index]

    def __len__(self) -> int:
        return len(self._seeded)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_seeded"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._seeded, name, value)
