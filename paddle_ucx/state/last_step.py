"""The state of a loop's last step, kept for a SIGTERM that comes while the loop evaluates.

The loop calls us only between steps, and an evaluation may outlast the time that is left. So when one begins
the state is described, without a copy of the weights. Another thread can save it for as long as none changes.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from paddle_ucx.backend import copies, gradients, layers, optimizers, places, tensors
from paddle_ucx.backend.protocols import Optimizer, Tensor, internals
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.backend.write_guard import WriteGuard
from paddle_ucx.checkpoint.io import snapshot, staging
from paddle_ucx.checkpoint.planning.save import Role
from paddle_ucx.data.data_loader import DataLoader
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.state import stability
from paddle_ucx.state.shards import LocalShard
from paddle_ucx.state.training_state import TrainingState

_SAMPLED_WEIGHTS = 2
# A loop may call `eval` in every step. Describing takes at most this much, and this share of the loop's time.
_FREE_SECONDS, _SHARE = 0.25, 0.005


class LastStep:
    """An evaluation begins with the model's `eval`, or when the loop over a loader in `state` ends.

    Args:
        describe: Gives the state now, for a checkpoint of that step.
        leave: Called on the training thread once a step has been saved from here.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Optimizer | None,
        state: Mapping[str, object],
        describe: Callable[[int], TrainingState],
        leave: Callable[[], None],
    ) -> None:
        self._model, self._optimizer, self._describe, self._leave = model, optimizer, describe, leave
        self._loaders = [value for value in state.values() if isinstance(value, DataLoader)]
        self._sampled = _smallest_weights(optimizer)
        self._step: int | None = None  # while nothing has been trained since, and it has no checkpoint
        self._counts: list[int] = []
        self._samples: list[Tensor] = []
        self._kept: tuple[int, TrainingState, WriteGuard] | None = None
        self._lock, self._has_saved = threading.RLock(), False
        self._began, self._spent = time.monotonic(), 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._drop)
            stack.enter_context(layers.noting_eval(self._model, self.keep))
            stack.enter_context(tensors.noting_set_value(self._note_write))
            for loader in self._loaders:
                stack.enter_context(loader.noting_epoch_end(self.keep))
            yield

    def note(self, step: int) -> None:
        """The loop has come to the end of a step that gets no checkpoint."""
        self._step, self._counts = step, self._count()
        self._samples = [tensors.local_storage(weight).detach().clone() for weight in self._sampled]

    def keep(self) -> None:
        """Describe the state now, if it is still that of the step."""
        step, self._step, started = self._step, None, time.monotonic()
        has_time = self._spent < _FREE_SECONDS + _SHARE * (started - self._began)
        if step is None or not has_time or self._counts != self._count():
            return
        with suppress(Exception), self._lock:  # a state that cannot be saved is reported by the next save
            if self._has_same_weights() and not optimizers.gathers_in_forward(self._optimizer):
                self._kept = step, *_guarded(self._describe(step), self.forget)
        self._spent += time.monotonic() - started

    def forget(self) -> None:
        """Training moves on. If the step is being saved, this waits, and leaves."""
        self._step = None
        self._drop()
        if self._has_saved:
            self._leave()

    def save(self, write: Callable[[int, TrainingState], None]) -> None:
        """A collective call for another thread. It writes only if every rank has kept the same step."""
        with self._lock:
            step, state, guard = self._kept or (None, None, None)
            offer = step if guard and not (guard.has_missed_a_write() or self._has_saved) else None
            is_same = current_coordinator().reduce(
                "saving the last step", lambda: offer, lambda steps: len(set(steps)) == 1, best_effort=True
            )
            if is_same and offer is not None and state:
                write(offer, state)
                self._has_saved = True

    def _count(self) -> list[int]:
        return [gradients.backward_passes(), *(loader.batches_given for loader in self._loaders)]

    def _note_write(self, tensor: Tensor) -> None:
        if tensors.is_parameter(tensor):
            self._step = None

    def _has_same_weights(self) -> bool:
        """A script may have swapped in a moving average."""
        live = map(tensors.local_storage, self._sampled)
        return all(
            _bytes_of(tensor) == _bytes_of(sample) for tensor, sample in zip(live, self._samples, strict=True)
        )

    def _drop(self) -> None:
        with self._lock:
            if self._kept:
                self._kept[2].close()
            self._kept = None


def _smallest_weights(optimizer: Optimizer | None) -> list[Tensor]:
    held = optimizers.all_parameters(optimizer).values() if optimizers.is_optimizer(optimizer) else ()
    plain = [weight for weight in held if not (weight.stop_gradient or weight.is_dist())]
    return sorted(plain, key=lambda weight: weight.size)[:_SAMPLED_WEIGHTS]


def _bytes_of(tensor: Tensor) -> bytes:
    return staging.read_first(tensors.memory_of(tensor), 4096).tobytes()


def _guarded(state: TrainingState, before_write: Callable[[], None]) -> tuple[TrainingState, WriteGuard]:
    """With copies of the tensors that an evaluation, or the next forward pass, may change."""
    is_stable, guarded, room = stability.of_parts(state.model, state.parts), [], snapshot.EXTRA_BYTES

    def kept(shard: LocalShard) -> LocalShard:
        nonlocal room
        memory, is_trained = shard.memory, shard.request.role != Role.FROZEN
        is_large = memory.nbytes >= snapshot.OVERLAPPED_BYTES and tensors.is_tensor(memory.tensor)
        if is_trained or (is_large and is_stable(memory)):
            guarded.append(memory)
            return replace(shard, memory=copies.alias(memory), weight=copies.alias(shard.weight))
        if (room := room - memory.nbytes) < 0:
            raise MemoryError
        data = staging.read_into(memory, np.empty(memory.nbytes, np.uint8), staging.Staging().read)
        copy = Memory(internals(data), places.HOST, data.ctypes.data, memory.dtype, memory.shape, None)
        return replace(shard, memory=copy, weight=copies.alias(shard.weight))

    parts = {part: {key: kept(shard) for key, shard in held.items()} for part, held in state.parts.items()}
    return replace(state, parts=parts), WriteGuard(guarded, before_write)
