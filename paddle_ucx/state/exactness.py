"""The ways in which a resume can differ from the saved job. Each is an error unless the user allows it."""

import logging
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from paddle_ucx.errors import CheckpointError, some_of

Allowed = str | Iterable[str]


class _Difference(NamedTuple):
    """The two halves of an error's remedy."""

    how_to_avoid: str
    effect_of_allowing: str


_SAME_PARAMETERS = "Give the optimizer the parameters that it had"
_SAME_MODEL = "Check that the model's configuration is the saved one"
# By the word in `allow`.
_DIFFERENCES = {
    "missing_optimizer_state": _Difference(_SAME_PARAMETERS, "start their state anew"),
    "unused_optimizer_state": _Difference(_SAME_PARAMETERS, "drop that state"),
    "missing_master_weights": _Difference(
        "Resume with the saved multi_precision setting", "make them from the weights"
    ),
    "other_optimizer": _Difference("Resume with the saved kind of optimizer", "give its state to this one"),
    "other_lr_scheduler": _Difference(
        "Give the optimizer the saved schedule before the resume", "continue with this one"
    ),
    "pending_gradients": _Difference(
        "Resume at the saved parallel layout, or from a save between two steps",
        "drop the gradients of those micro-batches",
    ),
    "loss_scale": _Difference("Resume with the saved scaler setting", "continue without the saved scale"),
    "rounding": _Difference("Resume in the saved dtypes", "round them"),
    "unused_weights": _Difference(_SAME_MODEL, "drop them"),
    "missing_weights": _Difference(_SAME_MODEL, "leave them as they are"),
    "frozen_weights": _Difference(
        "Build the model from the same base, and seed what you draw for it at random", "continue on these"
    ),
    "adapter_settings": _Difference("Build the adapter with the saved settings", "continue with these"),
    "per_rank_extra": _Difference("Resume at the saved parallel layout", "give rank 0's to every rank"),
    "per_rank_state": _Difference(
        "Resume at the saved parallel layout", "give the first rank's to every rank"
    ),
    "missing_state": _Difference("Resume with the objects that were saved", "leave them as they are"),
    "unused_state": _Difference("Pass them in state=", "drop that state"),
    "missing_best_checkpoint": _Difference(
        "Put it back", "take the best of those that are saved from now on"
    ),
}
# The dtypes that each one represents exactly.
_NARROWER = {"float64": {"float32", "float16", "bfloat16"}, "float32": {"float16", "bfloat16"}}
_log = logging.getLogger("paddle_ucx")


class Cast(NamedTuple):
    """A tensor that was saved in another dtype than it has now."""

    key: str
    saved: str
    present: str


class Exactness:
    """The differences that one call of `resume` or `attach` allows, and the checks for the others."""

    def __init__(self, allow: Allowed, call: str) -> None:
        self._call = call
        words = list(allow) if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]
        if unknown := [word for word in words if not isinstance(word, str) or word not in _DIFFERENCES]:
            raise CheckpointError(
                "allow", f"{unknown[0]!r} is unknown", f"Use some of {some_of(list(_DIFFERENCES), 99)}"
            )
        self.allowed, self._logged = frozenset(words), set[tuple[Path, str]]()

    def allows(self, word: str) -> bool:
        return word in self.allowed

    def differs(self, word: str, folder: Path, cause: str) -> None:
        """Raise for a difference, or warn if it is allowed."""
        how_to_avoid, effect = _DIFFERENCES[word]
        if not self.allows(word):
            raise CheckpointError(
                folder, cause, f"{how_to_avoid}, or pass allow=[{word!r}] to {self._call} to {effect}"
            )
        if (folder, cause) not in self._logged:  # a trainer checks before its loop, and again within it
            self._logged.add((folder, cause))
            _log.warning("%s: %s. Continuing, since %r is allowed.", folder, cause, word)

    def check_kinds(self, word: str, folder: Path, saved: str | None, present: str) -> None:
        """Compare the class names of two optimizers."""
        if saved and saved != present:
            self.differs(word, folder, f"it was saved with {saved}, not {present}")

    def check_missing_state(self, folder: Path, keys: Collection[str]) -> None:
        self._check_keys("missing_optimizer_state", folder, "it has no optimizer state for {}", keys)

    def check_unused_state(self, folder: Path, keys: Collection[str]) -> None:
        cause = "it has optimizer state for {}, which the optimizer does not hold"
        self._check_keys("unused_optimizer_state", folder, cause, keys)

    def check_missing_weights(self, folder: Path, keys: Collection[str]) -> None:
        self._check_keys("missing_weights", folder, "it has no weights that fit {}", keys)

    def check_unused_weights(self, folder: Path, keys: Collection[str]) -> None:
        self._check_keys("unused_weights", folder, "the model lacks {}", keys)

    def check_casts(self, folder: Path, casts: Collection[tuple[str, str, str]]) -> None:
        """Each has the fields of a `Cast`."""
        if rounded := [
            Cast(key, saved, present) for key, saved, present in casts if is_rounded(saved, present)
        ]:
            keys, first = some_of([cast.key for cast in rounded]), rounded[0]
            self.differs("rounding", folder, f"{keys} would be rounded from {first.saved} to {first.present}")
        elif casts:
            keys = some_of([key for key, _, _ in casts])
            _log.warning("%s were saved in another dtype, and are widened.", keys)

    def _check_keys(self, word: str, folder: Path, cause: str, keys: Collection[str]) -> None:
        if keys:
            self.differs(word, folder, cause.format(some_of(list(keys))))


def is_rounded(saved: str, present: str) -> bool:
    is_wider = saved in _NARROWER.get(present, ()) or (saved.startswith("float8") and "float8" not in present)
    return "float" in saved and saved != present and not is_wider
