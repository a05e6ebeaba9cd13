"""The state of a loop's last step, kept for a SIGTERM that comes while the loop evaluates.

The loop calls us only between steps, and an evaluation may outlast the time that is left. So when one begins
the state is described, without a copy of the weights. Another thread can save it for as long as none changes.
"""

import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from paddle_ucx.backend import copies, gradients, layers, optimizers, places, tensors
from paddle_ucx.backend.no_collectives import collectives_refused
from paddle_ucx.backend.protocols import Optimizer, Tensor, internals
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.backend.write_guard import WriteGuard
from paddle_ucx.checkpoint.io import snapshot, staging
from paddle_ucx.checkpoint.planning.save import Role
from paddle_ucx.data.data_loader import DataLoader
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.rng import RngState, capture
from paddle_ucx.state import objects, stability, state_dict
from paddle_ucx.state.shards import LocalShard
from paddle_ucx.state.training_state import TrainingState
from paddle_ucx.state.values import Encoder

_SAMPLED_WEIGHTS = 2


class _Budget:
    """Work in each step may take this much in all, and this share of the loop's time."""

    FREE_SECONDS, SHARE = 0.25, 0.005

    def __init__(self) -> None:
        self._began, self._spent = time.monotonic(), 0.0

    def run(self, work: Callable[[], None]) -> None:
        if self._spent < self.FREE_SECONDS + self.SHARE * ((started := time.monotonic()) - self._began):
            with suppress(Exception):  # a state that cannot be saved is reported by the next save
                work()
            self._spent += time.monotonic() - started


class _Noted(NamedTuple):
    """The end of a step that has no checkpoint."""

    step: int
    marks: str  # they tell whether anything has changed since
    samples: list[Tensor]
    rng: RngState


class LastStep:
    """An evaluation begins with the model's `eval`, or when the loop over a loader in `state` ends.

    Args:
        extra: Gives the script's own values.
        describe: Gives the state now, for a checkpoint of that step.
        leave: Called on the training thread once a step has been saved from here.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Optimizer | None,
        state: Mapping[str, Any],
        extra: Callable[[], object],
        describe: Callable[[int], TrainingState],
        leave: Callable[[], None],
    ) -> None:
        self._model, self._optimizer, self._describe, self._leave = model, optimizer, describe, leave
        self._loaders = [value for value in state.values() if isinstance(value, DataLoader)]
        self._state, self._extra = state, extra
        self._weights: list[Tensor] = []
        self._sampled: list[Tensor] = []
        self._schedulers: list[Any] = []
        self._objects: list[Any] = []
        self._noted: _Noted | None = None  # while nothing has been trained since
        self._kept: tuple[int, TrainingState, WriteGuard] | None = None
        self._lock, self._has_saved = threading.RLock(), False
        self._noting, self._keeping = _Budget(), _Budget()  # a loop may call `eval` in every step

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

        def note() -> None:
            if not self._weights:
                self._find_objects()
            samples = [tensors.local_storage(weight).detach().clone() for weight in self._sampled]
            self._noted = _Noted(step, self._marks(), samples, capture())

        self._noting.run(note)

    def keep(self) -> None:
        """Describe the state now, if it is still that of the step."""

        def keep(noted: _Noted) -> None:
            with self._lock:
                if self._is_unchanged(noted) and not optimizers.gathers_in_forward(self._optimizer):
                    with collectives_refused():
                        state = replace(self._describe(noted.step), rng_state=noted.rng)
                    self._kept = noted.step, *_guarded(state, self.forget)

        noted, self._noted = self._noted, None
        if noted:
            self._keeping.run(partial(keep, noted))

    def forget(self) -> None:
        """Training moves on. If the step is being saved, this waits, and leaves."""
        self._noted = None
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

    def _find_objects(self) -> None:
        weights = list(state_dict.all_weights(self._model).values())
        updating, self._objects = [self._optimizer] if self._optimizer else [], []
        for value in self._state.values():
            if (held := objects.weights_in(value)) is not None:
                weights += held.values()
            elif optimizers.is_plain_optimizer(value):
                updating.append(value)
            elif not isinstance(value, DataLoader):
                self._objects.append(value)
        self._schedulers = list(filter(None, map(optimizers.scheduler_of, updating)))
        plain = [weight for weight in weights if not (weight.stop_gradient or weight.is_dist())]
        self._weights, self._sampled = (
            weights,
            sorted(plain, key=lambda weight: weight.size)[:_SAMPLED_WEIGHTS],
        )

    def _marks(self) -> str:
        with collectives_refused() if self._objects else nullcontext():
            states = [self._extra(), *(value.state_dict() for value in (*self._schedulers, *self._objects))]
        nodes = (encoder := Encoder("state")).encode(states, "state")
        values = [*self._weights, *(leaf.value for leaf in encoder.leaves.values())]
        counts = gradients.backward_passes(), [loader.batches_given for loader in self._loaders]
        return repr((nodes, counts, list(map(_mark_of, values))))

    def _note_write(self, tensor: Tensor) -> None:
        self._noted = None

    def _is_unchanged(self, noted: _Noted) -> bool:
        """A script may have taken its next batch, or swapped in a moving average."""
        pairs = zip(map(tensors.local_storage, self._sampled), noted.samples, strict=True)
        return noted.marks == self._marks() and all(_bytes_of(live) == _bytes_of(old) for live, old in pairs)

    def _drop(self) -> None:
        with self._lock:
            if self._kept:
                self._kept[2].close()
            self._kept = None


def _mark_of(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    return value.inplace_version, value.data_ptr()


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
