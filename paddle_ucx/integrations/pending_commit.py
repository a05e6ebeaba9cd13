"""Committing files that a library has written: the ranks checksum them, and rank 0 writes the manifest."""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Generic, TypeVar

from paddle_ucx._util.workers import Workers
from paddle_ucx.checkpoint import audit
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.distributed.coordinator import Coordinator, Rank0Only

Committed = TypeVar("Committed")

_TASK = "committing a save"
_POLL_SECONDS = 0.05


class PendingCommit(Generic[Committed]):
    """A commit that waits for this rank's checksums. A thread makes them, so that training can continue.

    Args:
        names: The files that this rank syncs and checksums.
        commit: Runs on rank 0, with the checksums from all ranks.
        is_written: Whether the processes that write those files are done. It raises if one has failed.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        folder: Path,
        names: Collection[str],
        commit: Callable[[Mapping[str, Checksums]], Committed],
        is_written: Callable[[], bool] = lambda: True,
    ) -> None:
        self.cleanup = ExitStack()  # closed by `close`
        self._coordinator, self._commit, self._is_written = coordinator, commit, is_written
        self._checksums: dict[str, Checksums] = {}
        self._workers = Workers("ucx-commit")
        self._workers.add(lambda: self._compute_checksums(folder, names))

    def is_ready(self) -> bool:
        """A collective call: whether `commit` would not have to wait."""

        def poll() -> bool:
            self._workers.wait(0)
            return not self._workers.running

        return self._coordinator.reduce(_TASK, poll, all)

    def commit(self, best_effort: bool = False) -> Committed | None:
        """A collective call. Only rank 0 gets the result."""

        def wait() -> dict[str, Checksums]:
            if self._workers.running:
                self._workers.wait()
            return self._checksums

        def commit_all(by_rank: list[dict[str, Checksums]]) -> Rank0Only[Committed]:
            return Rank0Only(self._commit(checksums.merged(by_rank)))

        return self._coordinator.reduce(_TASK, wait, commit_all, best_effort=best_effort).get()

    def cancel(self) -> None:
        """A collective call. It waits for the writers, whose files are no longer wanted."""

        def wait_for_writers() -> None:
            self._workers.close()
            while not self._is_written():
                time.sleep(_POLL_SECONDS)

        self._coordinator.run(_TASK, wait_for_writers)

    def close(self) -> None:
        with self.cleanup:
            self._workers.close()

    def _compute_checksums(self, folder: Path, names: Collection[str]) -> None:
        while not self._is_written():
            if self._workers.stopped:
                return
            time.sleep(_POLL_SECONDS)
        self._checksums = audit.sync_and_checksum(folder, names)
