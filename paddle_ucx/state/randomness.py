"""What becomes of the RNG state at a resume, decided by all ranks before anything changes."""

import warnings
from typing import NamedTuple

from paddle_ucx import rng
from paddle_ucx.backend import ranks
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.manifest import read_small_file
from paddle_ucx.distributed.coordinator import current_coordinator, first_reason
from paddle_ucx.errors import CheckpointError, JobChangedError, RngError, UnavailableError
from paddle_ucx.rng import RngState, directory, fileformat, snapshot
from paddle_ucx.state.checkpoint_reader import CheckpointReader

_TASK = "reading the RNG state"


class Randomness(NamedTuple):
    """The RNG state that a resume restores, or the seed that replaces it."""

    state: RngState | None  # None if all ranks reseed
    seed: int
    cause: str  # why they reseed
    has_seed: bool  # whether the user gave the seed

    def apply(self) -> None:
        if not self.state:
            snapshot.reseed_all(self.seed, self.cause)
            return
        rng.restore(self.state)
        directory.warn_if_unrepeatable(self.state)
        if self.has_seed:
            snapshot.reseed_unrestored(self.seed)


def is_seed(reseed: int | None) -> bool:
    """False is an integer, but it means "never reseed"."""
    return reseed is not None and reseed is not False


def decide(checkpoint: CheckpointReader, name: str, reseed: int | None) -> Randomness:
    """A collective call. `name` is the checkpoint's, so that each one of a job reseeds differently.

    Other ranks, other devices and operators whose draws cannot be repeated are errors only under
    `reseed=False`, since no saved state could be exact then.
    """
    coordinator = current_coordinator()
    state, cause = coordinator.run(_TASK, lambda: _usable_state(checkpoint, reseed))
    seed = int(checksums.digest([ascii(name).encode()]), 16) % 2**31 if reseed is None else int(reseed)
    cause, seed = coordinator.reduce(_TASK, lambda: cause, lambda causes: (first_reason(causes), seed))
    return Randomness(None if cause else state, seed, cause or "", is_seed(reseed))


def _usable_state(checkpoint: CheckpointReader, reseed: int | None) -> tuple[RngState | None, str | None]:
    """This rank's state, or else why it must reseed."""
    if reseed is not None:
        snapshot.require_seed(reseed)
    manifest, name = checkpoint.manifest, fileformat.file_name(ranks.rank())
    try:
        if manifest and name in manifest.files:
            read_small_file(checkpoint.folder / name, manifest)
        state = directory.find(checkpoint.folder, manifest.files if manifest else None)
        with rng.fork(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            rng.restore(state)
    except (RngError, CheckpointError) as error:
        may_reseed = is_seed(reseed) or (reseed is None and isinstance(error, JobChangedError))
        if not may_reseed or isinstance(error, UnavailableError):
            raise
        return None, f"{error.subject}: {error.cause}"
    if state.unrepeatable and reseed is False:
        cause = f"the resume cannot be exact: {directory.why_unrepeatable(state)}"
        raise RngError(checkpoint.folder, cause, "Leave out reseed=False to continue with other such numbers")
    return state, None
