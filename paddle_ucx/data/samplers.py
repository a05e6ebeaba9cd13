"""What is known of Paddle's and the libraries' samplers, so that their epoch can be cut in another way."""

from typing import Any

import numpy as np

from paddle_ucx.backend import loaders, places
from paddle_ucx.data import digests
from paddle_ucx.data.order import Batching, Order
from paddle_ucx.data.position import DataPosition

_PADDLE, _LIBRARIES = "paddle.io.dataloader", ("paddlenlp.utils", "paddleformers.utils")
_PRETRAINING = "library DistributedBatchSampler"


def order_of(sampler: Any, length: int) -> Order | None:
    """The order that it would give now, if that has each sample of the dataset once."""
    kind = _kind_of(sampler)
    if getattr(sampler, "consumed_samples", 0):
        return None
    if kind in ("paddle BatchSampler", "library MappingBatchSampler"):
        return _order_of_samples(sampler.sampler, length)
    if kind not in ("paddle DistributedBatchSampler", "library MappingDistributedBatchSampler", _PRETRAINING):
        return None
    if len(sampler.dataset) != length:
        return None
    if kind == _PRETRAINING or not sampler.shuffle:  # the pretraining sampler ignores `shuffle`
        return Order("sequential")
    if kind == "paddle DistributedBatchSampler":
        return Order("padded", sampler.epoch, sampler.total_size)
    return _randperm(sampler.base_seed + sampler.epoch, sampler.total_size)


def order_that_gave(position: DataPosition, batching: Batching, length: int, seed: int) -> Order | None:
    """For a position that names no order: that of the trainers' samplers which has its last batch there."""
    epoch, replicas = position.origin_counters.get("epoch", position.epoch), batching.replicas
    start = (position.batches - 1) * batching.global_size
    if start < 0 or start + batching.global_size > length:
        return None
    candidates = [
        Order("sequential"),
        Order("padded", epoch, -(-length // replicas) * replicas),
        _randperm(seed + epoch, length // replicas * replicas),
        *([Order("numpy")] if position.origin_rng else []),
    ]
    matches = []
    for order in candidates:
        indices = order.lookup(length, epoch, position.origin_rng)(
            np.arange(start, start + batching.global_size)
        )
        shares = indices.reshape(replicas, -1)[batching.replica], indices[batching.replica :: replicas]
        if position.last_digest in [digests.of_indices(share.tolist()) for share in shares]:
            matches.append(order)
    return matches[0] if len(matches) == 1 else None


def batching_of(sampler: Any, fallback: Batching) -> Batching:
    """By the attributes that Paddle's samplers have. `fallback` stands in for those that it lacks."""
    if not isinstance(getattr(sampler, "batch_size", None), int):
        return fallback
    size, drop_last = loaders.samples_per_batch(sampler), bool(getattr(sampler, "drop_last", False))
    if isinstance(getattr(sampler, "nranks", None), int) and hasattr(sampler, "local_rank"):
        return Batching(size, sampler.nranks, sampler.local_rank, drop_last)
    if _kind_of(sampler) and _kind_of(sampler.sampler):
        return Batching(size, drop_last=drop_last)
    return fallback._replace(batch_size=size, drop_last=drop_last)


def with_inner(batch_sampler: object) -> dict[str, object]:
    """It and the sampler inside it, if any, by the prefix under which their attributes are saved."""
    return {"": batch_sampler, "sampler.": getattr(batch_sampler, "sampler", None)}


def can_jump(sampler: object) -> bool:
    """Whether it is the pretraining sampler, which starts at its `consumed_samples`."""
    return _kind_of(sampler) == _PRETRAINING


def _order_of_samples(sampler: Any, length: int) -> Order | None:
    kind = _kind_of(sampler)
    if kind not in ("paddle SequenceSampler", "paddle RandomSampler", "library RandomSamplerWithSeed"):
        return None
    if len(sampler) != length or len(sampler.data_source) != length:
        return None
    if kind == "paddle SequenceSampler":
        return Order("sequential")
    if kind == "library RandomSamplerWithSeed":
        return _randperm(sampler.base_seed + sampler.epoch, length)
    return None if sampler.replacement or sampler.generator else Order("numpy")


def _randperm(seed: int, size: int) -> Order:
    return Order("randperm", seed, size, places.kind_of(places.current_device()))


def _kind_of(sampler: object) -> str | None:
    """The class whose `__iter__` it has, if that is Paddle's or a library's."""
    iterate = getattr(type(sampler), "__iter__", None)
    module, name = getattr(iterate, "__module__", ""), getattr(iterate, "__qualname__", "").partition(".")[0]
    if module.startswith(_PADDLE):
        return f"paddle {name}"
    return f"library {name}" if module.startswith(_LIBRARIES) else None
