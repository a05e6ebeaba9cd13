"""What old loops read from an Engine, private attributes among it."""

import logging
from typing import Any, NoReturn

import paddle
from paddle import pir
from paddle.static import InputSpec

from legacy_migration.runtime import strategy as strategies
from legacy_migration.runtime.base import MODES, EngineBase
from paddle_ucx.backend import places, ranks
from paddle_ucx.backend.protocols import Place


class Attributes(EngineBase):
    """The part of the Engine that describes the current mode."""

    _logger = logging.getLogger("auto_parallel")
    _dygraph_mode = True

    @property
    def main_program(self) -> pir.Program:
        return self._program().main

    @property
    def serial_main_program(self) -> pir.Program:
        """The forward pass of one replica, before it is spread over ranks."""
        return self._program().serial

    @property
    def startup_program(self) -> pir.Program:
        """Empty, since the weights have their values already."""
        return paddle.static.Program()

    serial_startup_program = startup_program

    @property
    def inputs(self) -> list[InputSpec]:
        return self._program().micro_batch.inputs

    @property
    def labels(self) -> list[InputSpec]:
        return self._program().micro_batch.labels

    _inputs = _inputs_spec = inputs
    _labels = _labels_spec = labels

    @property
    def feed_vars(self) -> dict[str, list[InputSpec]]:
        return {"inputs": self.inputs, "labels": self.labels}

    @property
    def fetch_vars(self) -> dict[str, list[Any]]:
        return self._program().fetch_vars

    def get_feed_list(self) -> list[InputSpec]:
        return self.inputs + self.labels

    def get_dist_main_program(self, mode: str) -> pir.Program:
        return self._program(mode).main

    def get_serial_main_program(self, mode: str) -> pir.Program:
        return self._program(mode).serial

    def get_dist_startup_program(self, mode: str) -> pir.Program:
        return self.startup_program

    get_serial_startup_program = get_dist_startup_program

    @property
    def _dp_world_sizes(self) -> list[int]:
        """For each field of a batch, among how many replicas it is split."""
        program = self._program()
        return [program.replicas if spec.is_sharded else 1 for spec in program.feed_specs.values()]

    @property
    def _dp_ranks(self) -> list[int]:
        return [self._program().layout.replica % size for size in self._dp_world_sizes]

    @property
    def _cur_rank(self) -> int:
        return ranks.rank()

    @property
    def _nranks(self) -> int:
        return ranks.world_size()

    @property
    def _place(self) -> Place:
        return places.place_of(places.current_device())

    @property
    def _acc_steps(self) -> int:
        return strategies.accumulation_steps(self._strategy)

    @property
    def _has_prepared(self) -> dict[str, bool]:
        return {mode: mode in self._programs for mode in MODES}

    @property
    def _executor(self) -> paddle.static.Executor:
        return paddle.static.Executor(self._place)

    def _switch_mode(self, mode: str) -> None:
        self.to_mode(mode)
        self._program()

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"This Engine has no {name!r}. Paddle 2.6's contexts, planners and cost model are gone: use "
            "`main_program` for the weights, and fetch_list or fetch() for what the model computes."
        )
