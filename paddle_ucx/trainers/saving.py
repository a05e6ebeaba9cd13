"""A trainer's saves: stock files, sealed with a manifest before any older checkpoint is deleted."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from paddle_ucx import disk, patching
from paddle_ucx.agreement import on_each, require_same, together
from paddle_ucx.backend import ranks
from paddle_ucx.checkpoint import audit, commit, manifest
from paddle_ucx.checkpoint.checksums import Checksums
from paddle_ucx.checkpoint.locate import STEP_FOLDER
from paddle_ucx.checkpoint.workers import Workers
from paddle_ucx.errors import CheckpointError, RngError, UcxError, UnavailableError
from paddle_ucx.trainers.background import BackgroundWrites
from paddle_ucx.trainers.progress import Progress
from paddle_ucx.training import folders
from paddle_ucx.training.latest import require_whole

_TASK = "saving"
_POLL_SECONDS = 0.05
_log = logging.getLogger("paddle_ucx")


class _Seal:
    """This rank's part of a manifest, made on a thread so that training can go on under async_save."""

    def __init__(self, folder: Path, names: list[str], writes: BackgroundWrites) -> None:
        self.folder = folder
        self._sums: dict[str, Checksums] | None = None
        self._workers = Workers("ucx-seal")
        self._workers.add(lambda: self._measure(names, writes))

    def sums(self, wait: bool) -> dict[str, Checksums] | None:
        if self._workers.running:
            self._workers.wait(None if wait else 0)
        return None if self._workers.running else self._sums

    def close(self) -> None:
        self._workers.close()

    def _measure(self, names: list[str], writes: BackgroundWrites) -> None:
        while not writes.are_done():
            if self._workers.stopped:
                return
            time.sleep(_POLL_SECONDS)
        for name in names:
            disk.sync(self.folder / name)
        for inner in {(self.folder / name).parent for name in names}:
            disk.sync_folder(inner)
        self._sums = audit.measure(self.folder, names)


class Saving:
    def __init__(self, trainer: Any, progress: Progress) -> None:
        self._trainer, self._progress = trainer, progress
        self._seal: _Seal | None = None
        self._rotations: list[Callable[[], None]] = []

    @contextmanager
    def sealing(self) -> Iterator[None]:
        trainer = self._trainer
        with (
            patching.wrapped(trainer, _save_checkpoint=self._save),
            patching.wrapped(
                trainer.callback_handler, on_step_end=self._on_step_end, on_train_end=self._then_call
            ),
        ):
            try:
                yield
            except Exception:
                # The save may have been written whole, and the other ranks may be stopping too.
                with suppress(UcxError):
                    self.finish(wait=True, last_word=True)
                raise
            else:
                self.finish(wait=True)
            finally:
                if self._seal:
                    self._seal.close()

    def finish(self, wait: bool, last_word: bool = False) -> None:
        """A collective call. Without `wait`, the seal is set only if every rank's files are done."""
        if (seal := self._seal) is None:
            return

        def publish(sums_by_rank: list[dict[str, Any]]) -> None:
            sums = {name: Checksums(*fields) for part in sums_by_rank for name, fields in part.items()}
            manifest.write(seal.folder, sums)
            commit.finish_in_place(seal.folder)

        self._seal = None
        if not wait and not together(_TASK, lambda: seal.sums(False) is not None, all):
            self._seal = seal
            return
        with closing(seal):
            together(_TASK, lambda: seal.sums(True), publish, last_word=last_word)
        if not last_word:
            self._rotate(seal.folder)

    def _save(self, stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self.finish(wait=True)
        trainer, writes, returned = self._trainer, BackgroundWrites(self._trainer), []
        folder = folders.real(Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}"))

        def begin(names: list[str]) -> None:
            require_same("the checkpoint to save", names)
            commit.begin_in_place(folder)

        def write() -> list[str]:
            folders.appears(folder)
            with writes.noted(), patching.wrapped(trainer, _rotate_checkpoints=self._put_off):
                returned.append(stock(*arguments, **named))
            return [
                path.relative_to(folder).as_posix() for path in writes.paths if path.is_relative_to(folder)
            ]

        together(_TASK, lambda: folder.name, begin)
        try:
            in_background = together(_TASK, write, list, has_collectives=True)
            if together(_TASK, lambda: None, lambda _: any(audit.files_in(folder))):
                self._start_seal(folder, in_background, writes)
            else:
                _log.warning("The trainer wrote nothing to %s, so this save stays on the stock path.", folder)
                together(_TASK, lambda: None, lambda _: commit.abandon_in_place(folder))
                self._rotate(None)
        except BaseException:
            # With more ranks, some may still be writing. The next save or `latest` sees to the folder.
            if ranks.world_size() == 1 and not writes.paths:
                commit.abandon_in_place(folder)
            raise
        return returned[0]

    def _start_seal(self, folder: Path, in_background: list[list[str]], writes: BackgroundWrites) -> None:
        def share_out(_: object) -> list[list[str]]:
            busy = set().union(*in_background)
            sizes = {
                name: (folder / name).stat().st_size for name in audit.files_in(folder) if name not in busy
            }
            return audit.share_out(sizes, ranks.world_size())

        shares = together(_TASK, lambda: self._progress.write(folder), share_out)
        self._seal = _Seal(folder, shares[ranks.rank()] + in_background[ranks.rank()], writes)
        if not any(in_background):
            self.finish(wait=True)

    def _put_off(self, stock: Callable[..., Any], *arguments: Any, **named: Any) -> None:
        self._rotations.append(partial(stock, *arguments, **named))

    def _rotate(self, sealed: Path | None) -> None:
        rotations, self._rotations = self._rotations, []

        def rotate() -> None:
            with patching.wrapped(self._trainer, _sorted_checkpoints=partial(self._by_worth, sealed)):
                for rotation in rotations:
                    rotation()

        on_each(_TASK, rotate)

    def _by_worth(
        self, sealed: Path | None, stock: Callable[..., Any], *arguments: Any, **named: Any
    ) -> list[str]:
        """Rotation deletes from the front. By their times alone, torn ones could outlast whole ones."""
        best = self._trainer.state.best_model_checkpoint

        def worth(path: str) -> int:
            folder = folders.real(path)
            if sealed is None or folder.parent != sealed.parent or not STEP_FOLDER.fullmatch(folder.name):
                return 1
            if folder == sealed or (best and folder == folders.real(best)):
                return 3 if folder == sealed else 2
            try:
                require_whole(folder, checksums=False)
            except (CheckpointError, RngError) as error:
                if not isinstance(error, UnavailableError):
                    _log.warning("Rotation takes %s first. %s: %s.", folder, error.subject, error.cause)
                    return 0
            return 1

        return sorted(stock(*arguments, **named), key=worth)

    def _on_step_end(self, stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self.finish(wait=False)
        return stock(*arguments, **named)

    def _then_call(self, stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self.finish(wait=True)
        return stock(*arguments, **named)
