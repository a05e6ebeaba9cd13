"""`auto.Engine` as Paddle 2.6 had it."""

import os
from functools import partial
from typing import ClassVar

from legacy_migration.errors import MigrationError
from legacy_migration.runtime import checkpoints, communication, global_scope, state
from legacy_migration.runtime.attributes import Attributes
from legacy_migration.runtime.base import MODES
from legacy_migration.runtime.checkpoint_format import DistAttr
from legacy_migration.runtime.loops import Loops
from paddle_ucx.backend import ranks
from paddle_ucx.backend.protocols import Array, internals


class Engine(Loops, Attributes):
    """A stand-in for Paddle 2.6's `auto.Engine`, which trains, evaluates and predicts with static programs.

    `new_executor` is what FLAGS_new_executor_micro_batching chose, and by default still does: which loader
    `fit` uses, and what `batch_size` means. `cluster` served only 2.6's cost model.
    """

    _last_save: ClassVar[checkpoints.LastSave | None] = None  # one Engine may load what another has saved

    def save(self, path: str | os.PathLike[str], training: bool = True) -> None:
        """Each rank writes `{path}_dist{rank}.pdparams`, `.pdopt` and `.pdattr`, and waits for no other."""
        if not training:
            raise MigrationError(
                "save(training=False)",
                "2.6's inference programs are gone",
                "Load the weights into a new model, and export that with paddle.jit.save",
            )
        program = self._programs.get("train") or self._program()
        meshes = (internals(parameter).process_mesh for parameter in self._model.parameters())
        save_id = checkpoints.save_id_of(communication.job_id(), Engine._training_runs, self._loads)
        global_scope.show(program)
        checkpoints.save(
            path,
            state.capture(program),
            save_id=save_id,
            rank=ranks.rank(),
            world_size=ranks.world_size(),
            stage_ranks={min(mesh.process_ids) for mesh in meshes},
            parameter_names=self._parameter_names(),
            replicas=program.replicas,
            progress=self._progress.capture(self._programs.keys()),
        )
        Engine._last_save = checkpoints.LastSave(ranks.rank(), save_id)

    def load(
        self, path: str | os.PathLike[str], strict: bool = True, load_optimizer: bool = True
    ) -> tuple[dict[str, list[Array]], dict[str, DistAttr]]:
        """Load what any number of ranks saved, here or on 2.6. Returns each variable's shards and mesh."""
        checkpoint = checkpoints.load(
            path,
            with_optimizer=load_optimizer,
            strict=strict,
            parameter_names=self._parameter_names(),
            last_save=Engine._last_save,
            own_rank=ranks.rank(),
        )
        self._loads += 1
        restore = partial(state.restore, checkpoint=checkpoint, strict=strict, with_optimizer=load_optimizer)
        set_progress = self._progress.plan(checkpoint.progress if load_optimizer else {}, path)
        for mode in filter(self._programs.__contains__, MODES):
            with global_scope.showing(self._programs[mode]):
                restore(self._programs[mode])
        set_progress()
        self._pending_restore = None if "train" in self._programs else restore
        return checkpoint.shards, checkpoint.dist_attrs

    def _parameter_names(self) -> dict[str, str]:
        return {key: parameter.name for key, parameter in self._model.named_parameters()}
