"""The errors of storage: which mean damage, which are retried, and how they are explained."""

import errno
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from paddle_ucx.errors import CheckpointError, UnavailableError

Result = TypeVar("Result")

COPY_AGAIN = "Copy or download the file again, or use an earlier checkpoint"
ALTERED = f"{COPY_AGAIN}. If you changed it on purpose, run `paddle-ucx accept` on its folder"
RETRY_PAUSES = (0.05, 0.2, 0.75, 2.0)

# Linux takes a lease from its holder after 45 s.
_LEASE_SECONDS = 60


class StoreError(OSError):
    """An object store's failure. It has had its retries, and says nothing about the file."""

    def __init__(
        self, cause: str, remedy: str, status: int | None = None, is_transient: bool = False
    ) -> None:
        super().__init__(errno.EREMOTEIO, f"{cause}. {remedy}")
        self.cause, self.remedy, self.status, self.is_transient = cause, remedy, status, is_transient

    def __reduce__(self) -> tuple[type["StoreError"], tuple[str, str, int | None, bool]]:
        return type(self), (self.cause, self.remedy, self.status, self.is_transient)


def is_damage(error: OSError) -> bool:
    """Other errors, such as EIO, a lost mount or no permission, say nothing about the file."""
    return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP)


def retried(action: Callable[[], Result]) -> Result:
    """Try again after the errors that a network filesystem gives for a moment."""
    pauses, lease_ends = iter(RETRY_PAUSES), time.monotonic() + _LEASE_SECONDS
    while True:
        try:
            return action()
        except StoreError:
            raise
        except OSError as error:
            if is_damage(error) or error.errno in (errno.EACCES, errno.EPERM, errno.ENAMETOOLONG):
                raise
            is_leased = error.errno == errno.EAGAIN and time.monotonic() < lease_ends
            if (pause := 0.05 if is_leased else next(pauses, None)) is None:
                raise
            time.sleep(pause)


def read_error(path: Path, error: OSError, link_target: str | None = None) -> CheckpointError:
    """An UnavailableError, unless the error shows damage."""
    if isinstance(error, StoreError):
        return UnavailableError(path, error.cause, error.remedy)
    if link_target is not None:
        return CheckpointError(
            path,
            f"it is a broken link to {link_target!r}",
            "Download the file again, or copy the folder with its links resolved (cp -L)",
        )
    if error.errno in (errno.ENOENT, errno.ENOTDIR):
        return CheckpointError(path, "the file is missing", COPY_AGAIN)
    if isinstance(error, PermissionError):
        return UnavailableError(path, "permission to read it is denied", "Give this user read access")
    kind = CheckpointError if is_damage(error) else UnavailableError
    return kind(path, f"reading failed ({error.strerror})", "Check the storage and its mount, then try again")
