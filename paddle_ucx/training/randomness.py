"""What becomes of the random state at a resume, decided by all ranks before anything changes."""

import warnings
from typing import NamedTuple

from paddle_ucx import rng
from paddle_ucx.agreement import first_given, together
from paddle_ucx.backend import ranks
from paddle_ucx.checkpoint import audit, checksums
from paddle_ucx.errors import CheckpointError, JobChangedError, RngError, UnavailableError
from paddle_ucx.rng import RngState, fileformat, snapshot, storage
from paddle_ucx.training.source import Source


class Randomness(NamedTuple):
    state: RngState | None  # None if all ranks reseed
    seed: int
    cause: str
    has_seed: bool  # from the user

    def apply(self) -> None:
        if self.state:
            rng.restore(self.state)
            if self.has_seed:
                snapshot.reseed_unrestored(self.seed)
        else:
            snapshot.reseed_all(self.seed, self.cause)


def is_seed(reseed: int | None) -> bool:
    """False is an integer to Python, and to people it means no reseeding."""
    return reseed is not None and reseed is not False


def decide(source: Source, reseed: int | None) -> Randomness:
    """A collective call. On other ranks or devices no state can be exact, so that alone is no error.

    `reseed=False` makes it one.
    """
    found = []

    def look() -> str:
        if reseed is not None:
            snapshot.require_seed(reseed)
        try:
            name = fileformat.file_name(ranks.rank())
            if source.listing and name in source.listing.files:
                audit.check(source.listing, [name])
            state = storage.find(source.folder, source.listing and source.listing.files)
            with rng.fork(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                rng.restore(state)
        except (RngError, CheckpointError) as error:
            may_reseed = is_seed(reseed) or (reseed is None and isinstance(error, JobChangedError))
            if not may_reseed or isinstance(error, UnavailableError):
                raise
            return f"{error.subject}: {error.cause}"
        found.append(state)
        return ""

    def first_cause(causes: list[str | None]) -> tuple[str, int]:
        # From the folder's name, so that each checkpoint of a job goes on with other numbers.
        own_seed = int(checksums.digest([ascii(source.folder.name).encode()]), 16) % 2**31
        return first_given(causes) or "", own_seed if reseed is None else int(reseed)

    cause, seed = together("reading the RNG state", look, first_cause)
    return Randomness(None if cause else found[0], seed, cause, is_seed(reseed))
