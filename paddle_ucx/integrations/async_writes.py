"""The files that the libraries' trainers write in other processes, under async_save and use_async_save."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from paddle_ucx import storage
from paddle_ucx._util import patching
from paddle_ucx.errors import CheckpointError
from paddle_ucx.integrations.adapter import Trainer
from paddle_ucx.integrations.hook_points import bind_arguments

_POLL_SECONDS = 0.05
# By kind of state, the flag that a writer shares with the trainer: 1 while it writes, and -1 to stop it.
_FLAGS = {
    "model_weight": "_shared_save_model_flag",
    "master_weight": "_shared_save_master_weight_flag",
    "optimizer_weight": "_shared_save_optimizer_flag",
}


class AsyncWrites:
    """The files of one save that this rank has handed to other processes."""

    def __init__(self, trainer: Trainer, folder: Path) -> None:
        self.names: list[str] = []  # within the checkpoint's folder, which is a real path
        self._trainer, self._folder = trainer, folder
        self._probes: list[Callable[[], bool]] = []

    @contextmanager
    def noted(self) -> Iterator[None]:
        with ExitStack() as stack:
            if handler := getattr(self._trainer, "unified_checkpoint_handler", None):
                stack.enter_context(
                    patching.wrapped(handler.async_handler, _file_save_async_or_sync=self._note_safetensors)
                )
            if saver := getattr(self._trainer, "_async_optimizer_saver", None):
                stack.enter_context(patching.wrapped(saver, run=self._note_pickle))
            yield

    def wait(self) -> None:
        """Raises if a writer has failed."""
        while not all(probe() for probe in self._probes):
            time.sleep(_POLL_SECONDS)

    def _note_safetensors(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> None:
        call = bind_arguments(upstream, arguments, named)
        in_background = not call["is_sync"] and len(call["state_dict"]) > 0
        upstream(*arguments, **named)
        if not in_background:
            return
        writer, kind = self._trainer.unified_checkpoint_handler.async_handler, call["state_dict_type"]
        busy, process = getattr(writer, _FLAGS[kind]), getattr(writer, f"_process_{kind}")

        def is_done() -> bool:
            alive = process.is_alive()
            if busy[0] > 0 and not alive:
                raise _failed(call["path"])
            return bool(busy[0] <= 0)

        self._add(is_done, call["path"])

    def _note_pickle(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> None:
        call = bind_arguments(upstream, arguments, named)
        upstream(*arguments, **named)
        result = self._trainer._async_optimizer_saver.result

        def is_done() -> bool:
            if result.ready() and not result.successful():
                raise _failed(call["path"])
            return bool(result.ready())

        self._add(is_done, call["path"], call["saved_signal_path"])

    def _add(self, probe: Callable[[], bool], *paths: str) -> None:
        self._probes.append(probe)
        inside = [path for path in map(storage.real_path, paths) if path.is_relative_to(self._folder)]
        self.names += [path.relative_to(self._folder).as_posix() for path in inside]


def restart_pool(trainer: Trainer) -> None:
    """Its worker is older than `train`, and so would die of a preemption's SIGTERM."""
    if saver := getattr(trainer, "_async_optimizer_saver", None):
        saver.shutdown()
        saver.pool = saver.context.Pool(1)


def stop_writers(trainer: Trainer) -> None:
    """The trainer stops them only at a normal end, and a process cannot exit while they run."""
    writer = getattr(getattr(trainer, "unified_checkpoint_handler", None), "async_handler", None)
    for kind, flag in _FLAGS.items():
        if (process := getattr(writer, f"_process_{kind}", None)) is None:
            continue
        busy = getattr(writer, flag)
        while process.is_alive():
            if busy[0] == 0:
                busy[0] = -1
            process.join(0.05)
        # Back to the state before the first save, in case `train` is called again.
        setattr(writer, f"_process_{kind}", None)
        busy.get_obj()[0] = 0


def _failed(path: str) -> CheckpointError:
    return CheckpointError(path, "the process that was writing it failed", "Check its log and the free space")
