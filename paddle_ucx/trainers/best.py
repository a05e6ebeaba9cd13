"""The best checkpoint: finding it again after a resume, and loading it at the end in any format."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from paddle_ucx import jsontext, patching, pickles
from paddle_ucx.agreement import on_first, together
from paddle_ucx.backend import flex, groups
from paddle_ucx.checkpoint import commit, failed_loads, manifest
from paddle_ucx.checkpoint.files import exists, is_folder
from paddle_ucx.checkpoint.locate import PARTS, as_path, index_name
from paddle_ucx.errors import CheckpointError, RankLostError, RngError, UnavailableError
from paddle_ucx.trainers.loading import Loading
from paddle_ucx.trainers.pickled import PickledLoads
from paddle_ucx.trainers.seams import Library, bound
from paddle_ucx.training import folders, latest
from paddle_ucx.training.exactness import Exactness
from paddle_ucx.training.names import trained_weights
from paddle_ucx.training.resume import open_together

_TASK = "finding the best checkpoint"
_FLEX = "model_state"
_log = logging.getLogger("paddle_ucx")


class BestModel:
    """Loads it where the trainer does not: from a flex_checkpoint, and for VeRA, LoKr and ReFT.

    Args:
        loading: Our loader. None on the stock path, where the ranks may not see the same files.
    """

    def __init__(
        self,
        trainer: Any,
        library: Library,
        pickled: PickledLoads,
        loading: Loading | None,
    ) -> None:
        self._trainer, self._library, self._pickled = trainer, library, pickled
        self._loading = loading
        self._has_read_unified = False

    @contextmanager
    def loading_at_end(self) -> Iterator[None]:
        trainer = self._trainer
        with ExitStack() as stack:
            stack.enter_context(patching.wrapped(trainer.callback_handler, on_train_end=self._on_train_end))
            if handler := getattr(trainer, "unified_checkpoint_handler", None):
                stack.enter_context(patching.wrapped(handler, load_unified_checkpoint=self._note_unified))
            yield

    def _note_unified(self, load: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        folder = bound(load, arguments, named)["resume_from_checkpoint"]
        self._has_read_unified = folder == self._trainer.state.best_model_checkpoint
        return load(*arguments, **named)

    def _on_train_end(self, on_train_end: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        trainer = self._trainer
        if trainer.args.load_best_model_at_end and (folder := trainer.state.best_model_checkpoint):
            self._load(as_path(folder))
            if self._loading:
                self._loading.check_frozen(as_path(folder))
        return on_train_end(*arguments, **named)

    def _load(self, folder: Path) -> None:
        trainer = self._trainer
        if self._pickled.has_loaded():  # with no place at which to check them first
            with self._marking_on_failure(folder):
                self._check(folder)
                self._pickled.check(folder)
            return
        names = set(together(_TASK, lambda: _telling_names(folder), lambda seen: sorted(set().union(*seen))))
        is_unified = bool(names - {_FLEX})
        if is_unified and self._has_read_unified:
            return
        if is_unified and self._loading:
            self._loading.load_weights(str(folder))
            return
        self._check(folder)
        if _FLEX in names:
            self._load_flex(folder)
        else:
            with self._marking_on_failure(folder):
                trainer._load_from_checkpoint(str(folder))  # on the first replica
                self._pickled.check(folder)
                groups.broadcast_from_first_replica(trainer.model)
        # In the log in which the trainer has just said that it could not find it.
        self._library.module("utils.log").logger.warning(
            f"paddle-ucx has loaded the best model from {folder}."
        )

    def _load_flex(self, folder: Path) -> None:
        trainer = self._trainer
        with (
            flex.with_whole_parameters(trainer.model_wrapped),
            self._marking_on_failure(folder),
            failed_loads.filling_all(folder, trained_weights(trainer.model)),
        ):
            flex.load(trainer.model, folder / _FLEX, None, trainer.args.load_via_cpu)

    def _check(self, folder: Path) -> None:
        if self._loading:
            check_weights(folder)

    @contextmanager
    def _marking_on_failure(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except BaseException:
            failed_loads.mark(folder, trained_weights(self._trainer.model).values(), self._trainer.model)
            raise


def relocate(trainer: Any, resumed: Path, state_file: str, exactness: Exactness) -> None:
    """The trainer's state knows it only by its path as it was once spelt.

    A collective call, after the state has been loaded and before the first step.
    """
    args, state = trainer.args, trainer.state
    if not (recorded := state.best_model_checkpoint):
        return
    name, cause = Path(recorded).name, "it is gone"
    for parent in resumed.parent, Path(recorded).parent, as_path(args.output_dir):
        try:
            if on_first(_TASK, lambda parent=parent: _is_best(parent / name, state_file, state.best_metric)):  # type: ignore[misc]
                if args.load_best_model_at_end:
                    check_weights(parent / name)
                is_own = folders.real(parent) == folders.real(args.output_dir)
                state.best_model_checkpoint = os.path.join(
                    args.output_dir if is_own else parent.absolute(), name
                )
                return
        except (RankLostError, UnavailableError):
            if args.load_best_model_at_end:
                raise
        except (CheckpointError, RngError) as error:
            cause = f"it is damaged ({error.subject}: {error.cause})"
    if not args.load_best_model_at_end:
        _log.warning("%s was the best checkpoint so far, and %s.", recorded, cause)
        return
    exactness.differs(
        "missing_best_checkpoint",
        Path(recorded),
        f"load_best_model_at_end needs this checkpoint, and {cause}",
    )
    state.best_model_checkpoint = state.best_metric = None


def check_weights(folder: Path) -> None:
    """A collective call."""
    source = open_together(folder)
    source.check_together(latest.needed_files(source.listing, weights_only=True) if source.listing else ())


def _telling_names(folder: Path) -> list[str]:
    """Those that tell a flex_checkpoint and a unified one from pickles."""
    return [name for name in (_FLEX, *map(index_name, PARTS)) if exists(folder / name)]


def _is_best(folder: Path, state_file: str, metric: float | None) -> bool:
    """Another run may have saved under the same name. The best one's state has the best metric too."""
    if not is_folder(folder := commit.surviving(folder)):
        return False
    latest.require_complete(folder, checksums=False, weights_only=True)
    try:
        raw = manifest.read_small_file(folder / state_file, None)
        is_json = state_file.endswith(".json")
        fields = (
            jsontext.parse_object(jsontext.as_utf8(raw), infinite=True) if is_json else pickles.scan(raw)[0]
        )
    except UnavailableError:
        raise
    except (CheckpointError, ValueError):
        return True  # only its weights were kept
    saved = fields.get("best_metric")
    # By their text, since NaN does not equal itself.
    return saved is None or metric is None or repr(float(saved)) == repr(float(metric))
