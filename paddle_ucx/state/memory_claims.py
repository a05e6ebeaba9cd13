"""Noticing that a tensor is an alias of another, as an average is that begins as `weight.detach()`."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping

from paddle_ucx.backend import tensors
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.backend.tensors import Memory


class MemoryClaims:
    """The memory of the tensors so far, as disjoint ranges."""

    def __init__(self) -> None:
        self._edges: dict[str, list[int]] = defaultdict(list)  # by device, where ranges start and end

    def claim(self, memory: Memory) -> bool:
        """Returns whether all of it was free."""
        edges, start, end = self._edges[memory.device], memory.address, memory.address + memory.nbytes
        first, last = bisect_right(edges, start), bisect_left(edges, end)
        edges[first:last] = [start] * (first % 2 == 0) + [end] * (last % 2 == 0)
        return first == last and first % 2 == 0

    def aliases_among(self, weights: Mapping[str, Tensor]) -> list[str]:
        """Claim them all. Returns the keys of those that were not free."""
        memories = {key: tensors.memory_with_values(weight) for key, weight in weights.items()}
        return [key for key, memory in memories.items() if memory and not self.claim(memory)]
