"""A loader's workers, seeded for each batch, so that a batch does not depend on those before it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from paddle_ucx.backend import loaders
from paddle_ucx.backend.loaders import Indices, Loader
from paddle_ucx.rng.streams import DataRng


class SeededIndices(NamedTuple):
    """A batch's indices, and the seed with which a worker loads it."""

    seed: str
    indices: Indices


def seeded_loader(loader: Loader, rng: DataRng, sample: Callable[[], Iterator[SeededIndices]]) -> Loader:
    """A copy of the loader that calls `sample` for each epoch."""
    return loaders.with_source(loader, _SeedingDataset(loader.dataset, rng), _Sampler(sample, len(loader)))


class _FirstIndex(NamedTuple):
    """A batch's first index, which takes the seed to the worker."""

    sample: object
    seed: str


class _Sampler:
    """A batch sampler that puts each batch's seed into its first index."""

    def __init__(self, sample: Callable[[], Iterator[SeededIndices]], length: int) -> None:
        self._sample, self._length = sample, length

    def __iter__(self) -> Iterator[Indices]:
        for seed, (first, *rest) in self._sample():
            yield [_FirstIndex(first, seed), *rest]

    def __len__(self) -> int:
        return self._length


class _SeedingDataset:
    """A dataset's wrapper that seeds the generators at each batch's first index.

    It forwards attributes, for a worker_init_fn that reaches the dataset through get_worker_info.
    """

    def __init__(self, dataset: object, rng: DataRng) -> None:
        vars(self).update(_ucx_dataset=dataset, _ucx_rng=rng)

    def __getitem__(self, index: object) -> object:
        if isinstance(index, _FirstIndex):
            self._ucx_rng.seed_host(index.seed)
            index = index.sample
        return self._ucx_dataset[index]

    def __len__(self) -> int:
        return len(self._ucx_dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_ucx_dataset"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._ucx_dataset, name, value)
