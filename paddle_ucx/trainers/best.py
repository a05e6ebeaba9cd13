"""The best checkpoint so far, which a trainer's state knows only by its path as it was once spelt."""

import logging
import os
from pathlib import Path
from typing import Any

from paddle_ucx import jsontext, pickles
from paddle_ucx.agreement import on_first
from paddle_ucx.checkpoint import commit, filenames, manifest
from paddle_ucx.checkpoint.files import is_folder
from paddle_ucx.checkpoint.locate import as_path, names_in
from paddle_ucx.errors import CheckpointError, RankLostError, RngError, UnavailableError
from paddle_ucx.training import folders, latest
from paddle_ucx.training.exactness import Exactness
from paddle_ucx.training.resume import open_together

_TASK = "finding the best checkpoint"
_log = logging.getLogger("paddle_ucx")


def relocate(trainer: Any, resumed: Path, state_file: str, exactness: Exactness) -> None:
    """A collective call, after the state has been loaded and before the first step."""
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


def is_pickled(folder: Path) -> bool:
    names = names_in(folder) if is_folder(folder) else []
    return any(filenames.is_model_state(name) and ".pdparams" in name for name in names)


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
