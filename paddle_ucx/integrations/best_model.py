"""The best checkpoint: finding it again after a resume, and loading it at the end in any format."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from paddle_ucx import nodes, storage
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
from paddle_ucx.integrations.output import Output
from paddle_ucx.integrations.pickled import PickledLoads
from paddle_ucx.state import discovery, resume_steps
from paddle_ucx.state.state_dict import trained_weights

_TASK = "finding the best checkpoint"
_FLEX = "model_state"
_log = logging.getLogger("paddle_ucx")


class BestModel:
    """`load_best_model_at_end`, checked, and done where the library omits it: flex, VeRA, LoKr and ReFT.

    Args:
        loads, output: None if the library saves by itself. The ranks may then see different files.
    """

    def __init__(
        self, attachment: Attachment, pickled: PickledLoads, loads: LoadHooks | None, output: Output | None
    ) -> None:
        self._trainer, self._adapter, self._exactness, _ = attachment
        self._pickled, self._loads, self._output = pickled, loads, output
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
        recorded = trainer.state.best_model_checkpoint
        if self._output and self._output.remote:  # its path may have to change, even if it is not loaded
            is_due = current_coordinator().all(_TASK, bool(recorded))
        else:
            is_due = recorded and trainer.args.load_best_model_at_end
        if not is_due:
            return
        path = self._output.locate(recorded) if self._output else storage.as_path(recorded)
        is_elsewhere = path != storage.as_path(recorded)
        if trainer.args.load_best_model_at_end:
            self._load_weights(path, is_elsewhere or bool(self._output and self._output.is_on_nodes(path)))
            if self._output:  # a frozen weight may have changed since that checkpoint
                checkpoint = resume_steps.open_checkpoint(self._output.find(path, weights_only=True))
                finetuning.fine_tuning(trainer).check_frozen(checkpoint, self._exactness)
        if is_elsewhere:
            trainer.state.best_model_checkpoint = os.fspath(path)

    def _note_unified(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> object:
        folder = bind_arguments(upstream, arguments, named)["resume_from_checkpoint"]
        self._has_read_unified = folder == self._trainer.state.best_model_checkpoint
        return upstream(*arguments, **named)

    def _load_weights(self, path: Path, is_elsewhere: bool) -> None:
        """If it `is_elsewhere` than the library has looked, even in part, its load does not count."""
        trainer, coordinator = self._trainer, current_coordinator()

        def look() -> list[str]:
            folder = storage.files_folder(path)
            return [name for name in (_FLEX, *map(index_name, PARTS)) if storage.exists(folder / name)]

        markers = coordinator.union(_TASK, coordinator.run(_TASK, look))
        if markers - {_FLEX} and self._has_read_unified:
            return
        if is_elsewhere:
            self._pickled.forget()
        load, has_loaded = self._loads and self._loads.load_of(str(path)), self._pickled.has_loaded()
        folder = load.files.folder if load else path
        if load and (load.is_unified or load.takes_weights()):
            self._pickled.forget()  # the files that the library has found may be of another layout
            with self._marking_on_failure(path):
                load.load_weights(unified_files.refuse, {"model": trainer.model})
        elif has_loaded:  # no hook comes before that load, so it is checked afterwards
            with self._marking_on_failure(path):
                self._verify(path)
                self._pickled.check(path)
        elif _FLEX in markers:
            with (
                flex.with_full_parameters(trainer.model_wrapped),
                self._marking_on_failure(path),
                load.loading_flex_upstream()
                if load
                else failed_loads.filling_all(path, trained_weights(trainer.model)),
            ):
                flex.load(trainer.model, folder / _FLEX, None, trainer.args.load_via_cpu)
        else:
            with self._marking_on_failure(path):
                trainer._load_from_checkpoint(str(folder))  # only the first replica reads
                self._pickled.check(path)
                groups.broadcast_from_first_replica(trainer.model)
        if not has_loaded:  # the library's log has just said that it could not find the best model
            self._adapter.warn(f"paddle-ucx has loaded the best model from {path}.")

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


def relocate(attachment: Attachment, output: Output, resumed: Path) -> None:
    """Update the best checkpoint's path in the trainer's state, since the folder may have moved.

    A collective call, after the state has been loaded and before the first step.
    """
    trainer, adapter, exactness, _ = attachment
    args, state = trainer.args, trainer.state
    if not (recorded := state.best_model_checkpoint):
        return
    name, cause = Path(recorded).name, "it is gone"
    for parent in resumed.parent, storage.as_path(recorded).parent, output.folder:
        try:
            path = output.locate(parent / name)
            if _is_usable_best(
                path, output, adapter.state_file, state.best_metric, args.load_best_model_at_end
            ):
                new_parent = args.output_dir if output.holds(path) else path.parent.absolute()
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
    exactness.differs("missing_best_checkpoint", storage.as_path(recorded), cause)
    state.best_model_checkpoint = state.best_metric = None


def _is_usable_best(
    path: Path, output: Output, state_file: str, metric: float | None, verifies: bool
) -> bool:
    """A collective call, which raises for damage."""
    coordinator = current_coordinator()
    if output.is_on_nodes(path):
        held = nodes.locate(output.disks, path, partial(discovery.needed_files, weights_only=True), verifies)
        state = held.files.get(state_file) if held else None
        return bool(held) and coordinator.reduce(_TASK, lambda: not state or _has_metric(state, metric), all)
    is_best = coordinator.run_on_rank0(_TASK, partial(_is_best, path, state_file, metric))
    if is_best and verifies:
        _verify_weights(path)
    return is_best


def _verify_weights(path: Path) -> None:
    listed = resume_steps.open_checkpoint(resume_steps.find(path)).manifest
    discovery.verify_files(listed, discovery.needed_files(listed, weights_only=True), current_coordinator())


def _is_best(path: Path, state_file: str, metric: float | None) -> bool:
    if not storage.is_folder(folder := storage.committed_folder(path)):
        return False
    discovery.require_complete(folder, weights_only=True)
    return _has_metric(folder / state_file, metric)


def _has_metric(state_file: Path, metric: float | None) -> bool:
    """Another run may have saved under the same name. The best checkpoint's own state has the best metric."""
    try:
        raw = manifest.read_small_file(state_file, None)
        if state_file.suffix == ".json":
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
