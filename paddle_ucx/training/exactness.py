"""The ways in which a resume can differ from the saved job. Each is an error unless the user allows it."""

import logging
from collections.abc import Collection, Iterable
from pathlib import Path

from paddle_ucx.errors import CheckpointError, some_of

Allowed = str | Iterable[str]

# By the word that allows it: how to avoid it, and what allowing it does.
_DIFFERENCES = {
    "missing_optimizer_state": ("Give the optimizer the parameters that it had", "start their state anew"),
    "unused_optimizer_state": ("Give the optimizer the parameters that it had", "drop that state"),
    "missing_master_weights": (
        "Resume with the saved multi_precision setting",
        "make them from the weights",
    ),
    "other_optimizer": ("Resume with the saved kind of optimizer", "give its state to this one"),
    "other_lr_scheduler": ("Resume with the saved kind of schedule", "continue with this one"),
    "loss_scale": ("Resume with the saved scaler setting", "continue without the saved scale"),
    "rounding": ("Resume in the saved dtypes", "round them"),
    "unused_weights": ("Check that the model's configuration is the saved one", "drop them"),
    "missing_weights": ("Check that the model's configuration is the saved one", "leave them as they are"),
    "frozen_weights": (
        "Build the model from the same base, and seed what you draw for it at random",
        "continue on these",
    ),
    "adapter_settings": ("Build the adapter with the saved settings", "continue with these"),
    "per_rank_extra": ("Resume at the saved parallel layout", "give rank 0's to every rank"),
    "missing_best_checkpoint": ("Put it back", "take the best of those that are saved from now on"),
}
# The floats that each float holds exactly.
_HOLDS = {
    "float64": {"float32", "float16", "bfloat16"},
    "float32": {"float16", "bfloat16"},
}
_log = logging.getLogger("paddle_ucx")


class Exactness:
    """What one call of `resume` or `attach` allows."""

    def __init__(self, allow: Allowed, call: str) -> None:
        self._call = call
        words = list(allow) if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]
        if unknown := [word for word in words if not isinstance(word, str) or word not in _DIFFERENCES]:
            raise CheckpointError(
                "allow", f"{unknown[0]!r} is unknown", f"Use some of {some_of(list(_DIFFERENCES), 99)}"
            )
        self._allowed = frozenset(words)

    def allows(self, word: str) -> bool:
        return word in self._allowed

    def differs(self, word: str, folder: Path, cause: str) -> None:
        """Raise, or warn if it is allowed."""
        avoid, effect = _DIFFERENCES[word]
        if not self.allows(word):
            raise CheckpointError(
                folder, cause, f"{avoid}, or pass allow=[{word!r}] to {self._call} to {effect}"
            )
        _log.warning("%s: %s. Continuing, since %r is allowed.", folder, cause, word)

    def check_kinds(self, word: str, folder: Path, saved: str | None, present: str | None) -> None:
        """Of optimizer or of LR scheduler."""
        if saved and saved != present:
            self.differs(word, folder, f"it was saved with {saved}, not {present or 'a constant rate'}")

    def check_missing_state(self, folder: Path, keys: Collection[str]) -> None:
        if keys:
            self.differs(
                "missing_optimizer_state", folder, f"it has no optimizer state for {some_of(list(keys))}"
            )

    def check_unused_state(self, folder: Path, keys: Collection[str]) -> None:
        if keys:
            cause = f"it has optimizer state for {some_of(list(keys))}, which the optimizer does not hold"
            self.differs("unused_optimizer_state", folder, cause)

    def check_missing_weights(self, folder: Path, keys: Collection[str]) -> None:
        if keys:
            self.differs("missing_weights", folder, f"it has no weights that fit {some_of(list(keys))}")

    def check_unused_weights(self, folder: Path, keys: Collection[str]) -> None:
        if keys:
            self.differs("unused_weights", folder, f"the model lacks {some_of(list(keys))}")

    def check_casts(self, folder: Path, casts: Collection[tuple[str, str, str]]) -> None:
        """Each is a key with its saved and its present dtype."""
        if rounded := [cast for cast in casts if is_rounded(*cast[1:])]:
            keys, (_, saved, present) = [key for key, _, _ in rounded], rounded[0]
            self.differs("rounding", folder, f"{some_of(keys)} would be rounded from {saved} to {present}")
        elif casts:
            _log.warning(
                "%s were saved in another dtype, and are widened.", some_of([cast[0] for cast in casts])
            )


def is_rounded(saved: str, present: str) -> bool:
    is_wider = saved in _HOLDS.get(present, ()) or (saved.startswith("float8") and "float8" not in present)
    return "float" in saved and saved != present and not is_wider
