"""What an exact resume needs beside tensors: the scheduler's position and the random generators."""

import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.framework.random import get_random_seed_generator

from legacy_migration.errors import MigrationError
from legacy_migration.runtime.warning import warn
from paddle_ucx import rng, storage
from paddle_ucx.backend import generators, optimizers, ranks
from paddle_ucx.backend.protocols import Optimizer
from paddle_ucx.errors import CheckpointError, RngError
from paddle_ucx.state import learning_rates, values
from paddle_ucx.state.exactness import Exactness


class _LoadedSchedule(NamedTuple):
    """A position that was loaded, and from which no training run has started yet."""

    plan: learning_rates.RatesPlan
    first: float  # the position at which the saving job's script had put the scheduler
    position: float


class Progress:
    """That of one Engine on one rank."""

    def __init__(self, optimizer: Optimizer | None) -> None:
        self._optimizer = optimizer
        self._is_positioned = False  # by training or by a load, and not by the script alone
        self._loaded_schedule: _LoadedSchedule | None = None
        self._saved_modes: Collection[str] = ()
        self._generators: Mapping[str, str] = {}  # the training program's, by stream
        self._loaded_streams: dict[str, Any] = {}  # until that program is built
        self._built_position = self._position

    def capture(self, modes: Collection[str]) -> str:
        streams = {
            stream: generators.get_state(get_random_seed_generator(name))
            for stream, name in self._generators.items()
        }
        progress: dict[str, object] = {
            "modes": sorted({*modes, *self._saved_modes}),
            "rng": vars(rng.capture()),
            "streams": self._loaded_streams | streams,
        }
        if self._scheduler is not None:
            progress["schedule"] = self._capture_schedule()
        return json.dumps(progress)

    def plan(self, by_rank: Mapping[int, str], path: str | os.PathLike[str]) -> Callable[[], None]:
        """Returns what sets the saved progress. Until that is called nothing changes."""
        if not by_rank:
            return lambda: None
        saved = json.loads(by_rank.get(ranks.rank()) or by_rank[min(by_rank)])
        schedule = self._plan_schedule(saved.get("schedule"), storage.as_path(path))

        def apply() -> None:
            if schedule:
                learning_rates.apply([schedule.plan])
                self._loaded_schedule, self._is_positioned = schedule._replace(position=self._position), True
            # All ranks or none, or those that share a tensor would draw different masks for it.
            if by_rank.keys() >= set(range(ranks.world_size())):
                self._restore_generators(saved)
            else:
                _warn_of_new_numbers("it has no files of some of this job's ranks")

        return apply

    @contextmanager
    def building(self, mode: str) -> Iterator[None]:
        """A build may seed and draw. If the saving job had built the mode, the loaded state has that."""
        with rng.fork() if mode in self._saved_modes else nullcontext():
            yield

    def follow(self, generator_names: Mapping[str, str]) -> None:
        """Take the generators of the training program's own streams."""
        self._generators = generator_names
        for stream, name in generator_names.items():
            if stream in self._loaded_streams:
                generators.set_state(get_random_seed_generator(name), self._loaded_streams[stream])
        if generator_names:
            self._loaded_streams = {}

    def start_training(self) -> None:
        """2.6 saved no position, so a script may have stepped the scheduler through the finished steps."""
        loaded, self._loaded_schedule, self._is_positioned = self._loaded_schedule, None, True
        if loaded and self._scheduler is not None:
            stepped, finished = self._position - loaded.position, loaded.position - loaded.first
            if stepped > 1 and abs(stepped - finished) <= 1:
                learning_rates.apply([loaded.plan])
                if stepped > finished:
                    self._scheduler.step()

    @property
    def _scheduler(self) -> Any:
        return None if self._optimizer is None else optimizers.scheduler_of(self._optimizer)

    @property
    def _position(self) -> float:
        return getattr(self._scheduler, "last_epoch", 0)

    def _capture_schedule(self) -> dict[str, Any] | None:
        encoder = values.Encoder("schedule")
        try:
            rates = encoder.encode(learning_rates.capture(self._scheduler, {}), "the scheduler's state")
        except CheckpointError as error:  # no reason to lose the weights
            warn(f"The checkpoint lacks the scheduler's position. {error}")
            return None
        arrays = {key: np.array(leaf.value) for key, leaf in encoder.leaves.items()}
        lists = {key: [array.tolist(), array.dtype.name] for key, array in arrays.items()}
        return {"first": self._built_position, "rates": rates, "arrays": lists}

    def _plan_schedule(self, saved: Mapping[str, Any] | None, path: Path) -> _LoadedSchedule | None:
        if saved is None or self._scheduler is None:
            return None
        if not self._is_positioned and self._position != saved["first"]:
            return None  # the script has put it where the job goes on, as it had to on 2.6

        def resolve(reference: Mapping[str, Any]) -> object:
            array = np.array(*saved["arrays"][reference["key"]])
            return paddle.to_tensor(array) if reference["type"] == "tensor" else array

        try:
            rates = values.decode(saved["rates"], resolve)
            plan = learning_rates.plan(
                self._scheduler, {}, rates, path, Exactness("other_lr_scheduler", "load")
            )
        except CheckpointError as error:
            remedy = f"{error.remedy}, or pass load_optimizer=False"
            raise MigrationError(error.subject, error.cause, remedy) from error
        return _LoadedSchedule(plan, saved["first"], self._position)

    def _restore_generators(self, saved: Mapping[str, Any]) -> None:
        try:
            # Fleet's topology is set only once a program is built, and says nothing about an Engine's meshes.
            rng.restore(rng.RngState(**saved["rng"] | {"topology": ranks.topology()}))
        except RngError as error:
            _warn_of_new_numbers(error.cause)
        else:
            self._saved_modes, self._loaded_streams = saved["modes"], saved["streams"]
            self.follow(self._generators)


def _warn_of_new_numbers(cause: str) -> None:
    warn(f"The checkpoint's random generators are not restored: {cause}. Dropout will draw other masks.")
