"""`attach`."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from paddle_ucx import patching
from paddle_ucx.agreement import on_each, on_first, require_same, together
from paddle_ucx.backend import adapters, layers, ranks, versions
from paddle_ucx.checkpoint import failed_loads, history
from paddle_ucx.checkpoint.locate import as_path
from paddle_ucx.rng.snapshot import require_seed
from paddle_ucx.trainers import best, choosing, finetuning
from paddle_ucx.trainers.best import BestModel
from paddle_ucx.trainers.final_model import FinalModel
from paddle_ucx.trainers.loading import Loading
from paddle_ucx.trainers.pickled import PickledLoads
from paddle_ucx.trainers.progress import Progress
from paddle_ucx.trainers.saving import Saving
from paddle_ucx.trainers.seams import Library, library_of, parameter_names, position_of
from paddle_ucx.training import latest, randomness
from paddle_ucx.training.exactness import Allowed, Exactness
from paddle_ucx.training.names import all_weights

Trainer = TypeVar("Trainer")

_RESUME, _STEPS = "resume_from_checkpoint", "num_update_steps_per_epoch"
_log = logging.getLogger("paddle_ucx")


def attach(
    trainer: Trainer,
    *,
    reseed: int | None = None,
    dualpipev: bool | Mapping[str, Any] = True,
    allow: Allowed = (),
) -> Trainer:
    """Make a PaddleNLP or PaddleFormers Trainer save safely and resume exactly. Call it before `train`.

    Only this object stays changed, and it is returned.

    Args:
        reseed: A seed with which to go on if the RNG state is unusable, or the data does not repeat.
            False forbids reseeding, even on other ranks or devices.
        dualpipev: Whether a model with `use_dualpipev` runs on our DualPipeV and not on fleet's, or the
            keyword arguments of `ucx.pipeline.distributed_model` with which it does.
        allow: The differences from the saved job that are meant, by the words that their errors give.
    """
    library = library_of(trainer)
    if reseed is not None:
        require_seed(reseed)
    exactness = Exactness(allow, "attach")
    _choose_schedule(trainer, library, dualpipev)

    def attached(stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        return _Run(trainer, library, reseed, exactness).train(stock, arguments, named)

    final = FinalModel(trainer, library)
    _enter(trainer, train=attached, save_model=final.save_model, _save_checkpoint=final.save_checkpoint)
    return trainer


def _choose_schedule(trainer: Any, library: Library, choice: bool | Mapping[str, Any]) -> None:
    if not isinstance(choice, bool) or (choice and layers.is_v(layers.unwrapped(trainer.model))):
        versions.require(versions.PIPELINE)
    if versions.supports(versions.PIPELINE):
        from paddle_ucx.trainers.folding import Folding, require_choice

        require_choice(choice)
        if ranks.is_pipeline():
            folding = Folding(trainer, library, choice)
            _enter(trainer, _wrap_model=folding.wrap, evaluation_loop=folding.evaluate)


def _enter(trainer: object, **wrappers: Callable[..., Any]) -> None:
    """For good, and in place of an earlier `attach`."""
    fields = vars(trainer)
    for name, wrapper in wrappers.items():
        stock = fields.setdefault(f"_{name}_without_ucx", getattr(trainer, name))
        fields[name] = patching.around(stock, wrapper)


class _Run:
    """One call of `train`, after which the trainer is as it was."""

    def __init__(self, trainer: Any, library: Library, reseed: int | None, exactness: Exactness) -> None:
        self._trainer, self._library, self._reseed, self._exactness = trainer, library, reseed, exactness
        self._progress = Progress(trainer)
        self._saving = Saving(trainer, library, self._progress)
        self._pickled = PickledLoads(trainer, exactness)
        self._loading = Loading(
            trainer, library, exactness, self._pickled, lambda: self._saving.finish(wait=True)
        )
        self._checkpoint: str | None = None

    def train(self, stock: Callable[..., Any], arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        trainer = self._trainer
        as_path(trainer.args.output_dir)  # refuses a URL
        if why := self._why_stock():
            _log.warning("Saving and resuming stay on the stock path, with its faults: %s.", why)
            return self._train_on_stock_path(stock, arguments, named)
        with ExitStack() as stack:
            stack.enter_context(self._saving.owning_output())
            tuning = finetuning.fine_tuning(trainer)
            on_each("train", tuning.start)
            stack.enter_context(tuning.watching())
            if position := position_of(_RESUME, stock, arguments):
                arguments = (
                    *arguments[: position - 1],
                    self._resolve(arguments[position - 1]),
                    *arguments[position:],
                )
            elif _RESUME in named:
                named = named | {_RESUME: self._resolve(named[_RESUME])}
            else:
                self._resolve(None)
            stack.enter_context(self._progress.following())
            stack.enter_context(self._loading.in_place_of_stock())
            stack.enter_context(self._pickled.watching())
            best_model = BestModel(trainer, self._library, self._pickled, self._loading)
            stack.enter_context(best_model.loading_at_end())
            stack.enter_context(self._saving.committing())
            stack.enter_context(patching.wrapped(trainer, _inner_training_loop=self._loop))
            stack.enter_context(
                patching.wrapped(trainer.callback_handler, on_train_begin=self._on_train_begin)
            )
            return stock(*arguments, **named)

    def _train_on_stock_path(
        self, stock: Callable[..., Any], arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> Any:
        """The library saves and resumes. We only see to it that what it loads arrives, and stays."""
        trainer = self._trainer

        def on_train_begin(begin: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
            self._pickled.check(Path(trainer.args.output_dir))
            return begin(*arguments, **named)

        for layer in adapters.pissa_layers(trainer.model):
            adapters.initialise_pissa(layer)
        with (
            self._pickled.watching(),
            BestModel(trainer, self._library, self._pickled, None).loading_at_end(),
            patching.wrapped(trainer.callback_handler, on_train_begin=on_train_begin),
        ):
            return stock(*arguments, **named)

    def _why_stock(self) -> str | None:
        args = self._trainer.args
        if option := self._library.why_own_saves(args):
            return f"{option} is on"
        return None if choosing.is_shared(args.output_dir) else "the ranks do not share output_dir"

    def _resolve(self, wish: Any) -> str | None:
        """A collective call."""
        kind = "True" if wish is True else "a path" if wish else "None"
        together("train", lambda: kind, lambda kinds: require_same(_RESUME, kinds))
        if not wish:
            return None
        args, reseeds = self._trainer.args, randomness.is_seed(self._reseed)
        source, is_read_through = choosing.choose(wish, args, reseeds)
        if source is None:
            return None
        choosing.require_resumable(source, self._library.state_file, args, reseeds)
        unchecked = choosing.files_to_check(
            source, args, self._library.particulars.load_format(args), reseeds
        )
        if is_read_through and source.listing:
            unchecked -= set(latest.needed_files(source.listing, args.ignore_load_lr_and_optim))
        self._loading.resume_from(source, unchecked)
        if not args.ignore_load_lr_and_optim:
            decided = randomness.decide(source, self._reseed)
            overridden = type(self._trainer)._load_rng_state is not self._library.base._load_rng_state
            on_each("train", lambda: self._progress.resume_from(source, decided, overridden, reseeds))
            self._saving.rotation.has_rolled_back = on_first(
                "train", lambda: choosing.is_rollback(source, args)
            )
        self._checkpoint = os.fspath(source.folder)
        return self._checkpoint

    def _loop(self, stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        order = parameter_names(self._library, "_inner_training_loop")
        loop = dict(zip(order, arguments, strict=False)) | named
        if loop[_RESUME] and loop[_RESUME] != self._checkpoint:
            self._resolve(loop[_RESUME])  # a subclass has chosen it inside its own `train`
        self._loading.finish()
        weights = all_weights(self._trainer.model).values()
        on_each("train", lambda: failed_loads.require_loaded(weights))
        with self._progress.in_loop(loop) as steps_per_epoch:
            if _STEPS in named:
                return stock(*arguments, **named | {_STEPS: steps_per_epoch})
            position = order.index(_STEPS)
            return stock(*arguments[:position], steps_per_epoch, *arguments[position + 1 :], **named)

    def _on_train_begin(self, stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if self._checkpoint and not self._trainer.args.ignore_load_lr_and_optim:
            best.relocate(self._trainer, Path(self._checkpoint), self._library.state_file, self._exactness)
            history.note_resume(Path(self._checkpoint))
        return stock(*arguments, **named)
