"""Resuming a trainer from its newest checkpoint without reading that twice, once to verify and once to load.

The load checks the checksums. If it fails, the library's `train` is called again, after a search that
verifies them.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from paddle_ucx import storage
from paddle_ucx._util import patching
from paddle_ucx.backend import adapters, layers
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError, RankLostError, RngError, UnavailableError
from paddle_ucx.integrations.attachment import Attachment
from paddle_ucx.integrations.output import Output
from paddle_ucx.state import resume_steps
from paddle_ucx.state.discovery import Location


class Unverified(str):
    """The newest checkpoint by its files' sizes, given to `train`. It stands for the newest intact one."""


class SinglePass:
    """For one call of `train`. Its methods are collective."""

    def __init__(self, attachment: Attachment, share_reads: bool | None) -> None:
        self._attachment, self.share_reads = attachment, share_reads
        self._unverified: Location | None = None  # while it is being loaded
        self._failure: tuple[Location, Exception] | None = None
        self._wrapped: Any = None

    def train(self, attempt: Callable[[ExitStack], object]) -> object:
        """`attempt` installs its hooks on the stack, and calls the library."""
        with patching.wrapped(self._attachment.trainer, _wrap_model=self._wrap_model):
            try:
                with ExitStack() as stack:
                    return attempt(stack)
            except (CheckpointError, RngError) as error:
                if self._unverified is None or isinstance(error, UnavailableError | RankLostError):
                    raise
                self._failure, self._unverified = (self._unverified, error), None
            with ExitStack() as stack:
                return attempt(stack)

    @property
    def is_second_pass(self) -> bool:
        return self._failure is not None

    def find_latest(self, output: Output, weights_only: bool) -> Location | None:
        if self._failure:
            failed, error = self._failure
            intact = output.find_latest(weights_only)
            if intact is None or (intact.path, intact.folder) == (failed.path, failed.folder):
                raise error
            return intact
        if not current_coordinator().all(resume_steps.TASK, self._pays(output) and self._can_repeat()):
            return output.find_latest(weights_only)
        self._unverified = newest = output.find_latest(weights_only, checksums=False)
        return newest and replace(newest, needs_rng=not weights_only)

    def note_loaded(self) -> None:
        """Not collective."""
        self._unverified = self._failure = self._wrapped = None

    def _pays(self, output: Output) -> bool:
        """From a local disk, the second read comes from the page cache."""
        folders = output.folder, *output.remote_folders
        return bool(self.share_reads) or any(map(storage.is_networked, folders))

    def _can_repeat(self) -> bool:
        """Whether all that `train` does before its loop can be done twice, but for wrapping the model."""
        trainer, adapter, exactness, _ = self._attachment
        args = trainer.args
        return not (
            adapter.overrides(trainer, "train")
            or resume_steps.keeps_values(exactness)
            or adapters.kind_of(layers.without_parallelism(trainer.model))
            or args.enable_auto_parallel
            or args.should_load_sharding_stage1_model
            or "stage3" in (option.value for option in args.sharding)
        )

    def _wrap_model(self, upstream: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """A second call would wrap the optimizer again."""
        if self._failure and self._wrapped is not None:
            return self._wrapped
        wrapped = upstream(*arguments, **named)
        if self._unverified:
            self._wrapped = wrapped
        return wrapped
