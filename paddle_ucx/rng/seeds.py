"""Seeds for continuing without the saved state."""

from hashlib import sha256
from typing import NamedTuple


class Seeds(NamedTuple):
    """The seeds of one provider on one rank."""

    label: str  # the user's seed and the provider's name
    rank: int
    group: int  # the first rank of this rank's tensor-parallel group

    def number(self, stream: str = "", per_rank: bool = False) -> int:
        """Equal within a tensor-parallel group unless `per_rank`, and distinct between groups."""
        # Paddle's engines use 32 bits of a seed, too few to leave it to chance that ranks differ.
        base = int.from_bytes(sha256(f"{self.label}/{stream}".encode()).digest()[:4], "big") >> 2
        return 1 + base + (self.rank if per_rank else self.group)
