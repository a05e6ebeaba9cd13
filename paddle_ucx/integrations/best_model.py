"""The best checkpoint: finding it again after a resume, and loading it at the end in any format."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from paddle_ucx import storage
from paddle_ucx._util import jsontext, patching, pickles
from paddle_ucx.backend import flex, groups
from paddle_ucx.checkpoint import failed_loads, manifest
from paddle_ucx.checkpoint.formats.part_names import PARTS, index_name
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError, RankLostError, RngError, UnavailableError
from paddle_ucx.integrations import finetuning, unified_files
from paddle_ucx.integrations.attachment import Attachment
from paddle_ucx.integrations.hook_points import bind_arguments
from paddle_ucx.integrations.load_hooks import LoadHooks
from paddle_ucx.integrations.pickled import PickledLoads
from paddle_ucx.state import discovery, resume_steps
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.state_dict import trained_weights

_TASK = "finding the best checkpoint"
_FLEX = "model_state"
_log = logging.getLogger("paddle_ucx")


class BestModel:
    """`load_best_model_at_end`, checked, and done where the library omits it: flex, VeRA, LoKr and ReFT.

    Args:
        loads: None if the library saves by itself. The ranks may then see different files.
    """

    def __init__(self, attachment: Attachment, pickled: PickledLoads, loads: LoadHooks | None) -> None:
        self._trainer, self._adapter, self._exactness, _ = attachment
        self._pickled, self._loads = pickled, loads
        self._has_read_unified = False

    def installed(self) -> AbstractContextManager[None]:
        handler = getattr(self._trainer, "unified_checkpoint_handler", None)
        return (
            patching.wrapped(handler, load_unified_checkpoint=self._note_unified)
            if handler
            else nullcontext()
        )

    def load(self) -> None:
        """A collective call, after the library's own attempt."""
        trainer = self._trainer
        if not trainer.args.load_best_model_at_end or not (path := trainer.state.best_model_checkpoint):
            return
        self._load_weights(storage.as_path(path))
        if self._loads:  # a frozen weight may have changed since that checkpoint
            finetuning.fine_tuning(trainer).check_frozen(_open(path), self._exactness)

    def _note_unified(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> object:
        folder = bind_arguments(upstream, arguments, named)["resume_from_checkpoint"]
        self._has_read_unified = folder == self._trainer.state.best_model_checkpoint
        return upstream(*arguments, **named)

    def _load_weights(self, folder: Path) -> None:
        trainer, coordinator = self._trainer, current_coordinator()
        names = _FLEX, *map(index_name, PARTS)
        visible = coordinator.run(_TASK, lambda: [name for name in names if storage.exists(folder / name)])
        markers = coordinator.union(_TASK, visible)
        if markers - {_FLEX} and self._has_read_unified:
            return
        load, has_loaded = self._loads and self._loads.load_of(str(folder)), self._pickled.has_loaded()
        if load and (load.is_unified or load.takes_weights()):
            self._pickled.forget()  # the files that the library has found may be of another layout
            with self._marking_on_failure(folder):
                load.load_weights(unified_files.refuse, {"model": trainer.model})
        elif has_loaded:  # no hook comes before that load, so it is checked afterwards
            with self._marking_on_failure(folder):
                self._verify(folder)
                self._pickled.check(folder)
        elif _FLEX in markers:
            with (
                flex.with_full_parameters(trainer.model_wrapped),
                self._marking_on_failure(folder),
                load.loading_flex_upstream()
                if load
                else failed_loads.filling_all(folder, trained_weights(trainer.model)),
            ):
                flex.load(trainer.model, folder / _FLEX, None, trainer.args.load_via_cpu)
        else:
            with self._marking_on_failure(folder):
                trainer._load_from_checkpoint(str(folder))  # only the first replica reads
                self._pickled.check(folder)
                groups.broadcast_from_first_replica(trainer.model)
        if not has_loaded:  # the library's log has just said that it could not find the best model
            self._adapter.warn(f"paddle-ucx has loaded the best model from {folder}.")

    def _verify(self, folder: Path) -> None:
        if self._loads:
            _verify_weights(folder)

    @contextmanager
    def _marking_on_failure(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except BaseException:
            failed_loads.mark(folder, trained_weights(self._trainer.model).values(), self._trainer.model)
            raise


def relocate(attachment: Attachment, resumed: Path) -> None:
    """Update the best checkpoint's path in the trainer's state, since the folder may have moved.

    A collective call, after the state has been loaded and before the first step.
    """
    trainer, adapter, exactness, _ = attachment
    args, state = trainer.args, trainer.state
    if not (recorded := state.best_model_checkpoint):
        return
    name, cause = Path(recorded).name, "it is gone"
    for parent in resumed.parent, Path(recorded).parent, storage.as_path(args.output_dir):
        try:
            is_best = partial(_is_best, parent / name, adapter.state_file, state.best_metric)
            if current_coordinator().run_on_rank0(_TASK, is_best):
                if args.load_best_model_at_end:
                    _verify_weights(parent / name)
                is_output = storage.real_path(parent) == storage.real_path(args.output_dir)
                new_parent = args.output_dir if is_output else parent.absolute()
                state.best_model_checkpoint = os.path.join(new_parent, name)
                return
        except (RankLostError, UnavailableError):
            if args.load_best_model_at_end:
                raise
        except (CheckpointError, RngError) as error:
            cause = f"it is damaged ({error.subject}: {error.cause})"
    if not args.load_best_model_at_end:
        _log.warning("%s was the best checkpoint so far, and %s.", recorded, cause)
        return
    cause = f"load_best_model_at_end needs this checkpoint, and {cause}"
    exactness.differs("missing_best_checkpoint", Path(recorded), cause)
    state.best_model_checkpoint = state.best_metric = None


def _open(path: storage.PathLike) -> CheckpointReader:
    return resume_steps.open_checkpoint(resume_steps.find(path))


def _verify_weights(path: Path) -> None:
    listed = _open(path).manifest
    discovery.verify_files(listed, discovery.needed_files(listed, weights_only=True), current_coordinator())


def _is_best(path: Path, state_file: str, metric: float | None) -> bool:
    """Another run may have saved under the same name. The best checkpoint's own state has the best metric."""
    if not storage.is_folder(folder := storage.committed_folder(path)):
        return False
    discovery.require_complete(folder, weights_only=True)
    try:
        raw = manifest.read_small_file(folder / state_file, None)
        if state_file.endswith(".json"):
            fields = jsontext.parse_file(raw, infinite=True)
        else:
            fields, _ = pickles.scan(raw)
    except UnavailableError:
        raise
    except (CheckpointError, ValueError):
        return True  # only its weights were kept
    saved = fields.get("best_metric")
    # By their text, since NaN does not equal itself.
    return saved is None or metric is None or repr(float(saved)) == repr(float(metric))
