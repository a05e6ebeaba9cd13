"""A trainer's weights and optimizer state, through our loader where it can and the stock one where not."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from paddle_ucx import patching
from paddle_ucx.agreement import first_given, on_each, together
from paddle_ucx.backend import adapters, layers, optimizers, ranks
from paddle_ucx.backend.tensors import Tensor
from paddle_ucx.checkpoint import failed_loads, self_init
from paddle_ucx.checkpoint.load import collector_paused
from paddle_ucx.checkpoint.locate import UnmergeableError, index_name, part_of
from paddle_ucx.checkpoint.threads import thread_count
from paddle_ucx.errors import CheckpointError
from paddle_ucx.trainers import comparing, finetuning, unified_files
from paddle_ucx.trainers.pickled import PickledLoads
from paddle_ucx.trainers.seams import Library, bound
from paddle_ucx.trainers.unified_files import OPTIMIZER_PARTS
from paddle_ucx.training import folders, latest, names
from paddle_ucx.training.exactness import Exactness
from paddle_ucx.training.names import all_weights, trained_weights
from paddle_ucx.training.restore import Filling, Restorer, unclaimed_anywhere
from paddle_ucx.training.resume import open_together
from paddle_ucx.training.source import Source
from paddle_ucx.training.splits import UnknownSplitError

_TASK = "loading"
_WEIGHT_PARTS = ("model", "peft_model")
_log = logging.getLogger("paddle_ucx")


class _NeedsStockError(Exception):
    pass


class Loading:
    def __init__(
        self,
        trainer: Any,
        library: Library,
        exactness: Exactness,
        pickled: PickledLoads,
        finish_saving: Callable[[], None],
    ) -> None:
        self._trainer, self._library, self._finish_saving = trainer, library, finish_saving
        self._exactness, self._pickled = exactness, pickled
        self._tuning = finetuning.fine_tuning(trainer)
        self._source: Source | None = None
        self._unchecked: set[str] = set()  # shards that nothing has held against the manifest yet
        self._has_loaded = self._is_resuming = self._is_unified = self._has_begun = False
        self._written: list[Tensor] = []  # by a load that is still under way
        self._until_optimizer_is_set: ExitStack | None = None

    def resume_from(self, source: Source, unchecked: set[str]) -> None:
        """A collective call. What our loader will not check as it reads is checked now, before its use."""
        trainer = self._trainer
        self._source, self._unchecked = source, unchecked
        self._is_resuming = not trainer.args.ignore_load_lr_and_optim
        # A trainer that asks for the unified format reads pickles if there is no index.
        has_index = any(index_name(part) in source.names for part in source.parts)
        self._is_unified = (
            has_index and self._library.particulars.load_format(trainer.args) == "unified_checkpoint"
        )
        self._check(lambda name: not (self._is_unified and name.endswith(".safetensors") and part_of(name)))
        on_each(_TASK, lambda: self._tuning.check_settings(source, self._exactness, self._is_resuming))
        if not adapters.is_lora_ga(self._tuning.adapter):
            self._tuning.check_frozen(source, self._exactness)
        if self._is_resuming and not self._is_unified:
            comparing.check_weights(trainer, source, self._exactness)

    @contextmanager
    def in_place_of_stock(self) -> Iterator[None]:
        trainer = self._trainer
        with ExitStack() as stack:
            stack.enter_context(
                patching.wrapped(trainer, _load_optimizer_and_scheduler=self._around_optimizer)
            )
            if hasattr(trainer, "_load_flex_checkpoint"):
                stack.enter_context(patching.wrapped(trainer, _load_flex_checkpoint=self._around_flex))
            if handler := getattr(trainer, "unified_checkpoint_handler", None):
                stack.enter_context(
                    patching.wrapped(
                        handler, load_unified_checkpoint=self._weights, load_unified_optimizer=self._optimizer
                    )
                )
            try:
                yield
            except BaseException:
                if self._written and self._source:
                    failed_loads.mark(self._source.folder, self._written, trainer.model, trainer.optimizer)
                if trainer.runtime_timer.timer.started_:  # or it would refuse the next `train`
                    trainer.runtime_timer.stop()
                raise

    def finish(self) -> None:
        """Check what the trainer has read by other ways."""
        if self._source and not self._has_loaded:
            _log.warning(
                "%s is loaded on the stock path: the trainer does not read it as a unified checkpoint.",
                self._source.folder,
            )
            self._written = self._saved_weights()
        self._check(lambda name: self._is_resuming or part_of(name) in _WEIGHT_PARTS)
        if source := self._source:
            self._pickled.check(source.folder)
            if adapters.is_lora_ga(self._tuning.adapter):  # its loader has rewritten the base weights
                on_each(_TASK, self._tuning.start)
                self._tuning.check_frozen(source, self._exactness)
            flags = source.job and source.job.flags
            self_init.keep_loaded(self._trainer.model, self._saved_weights(), saved_flags=flags)
        self._source, self._written = None, []  # this run may save over it
        self._has_loaded, self._is_resuming, self._has_begun = False, False, True

    def check_frozen(self, folder: Path) -> None:
        """Of a checkpoint of this run, after which a frozen weight may have changed. A collective call."""
        self._tuning.check_frozen(open_together(folder), self._exactness)

    def load_weights(self, folder: str) -> None:
        """From a unified checkpoint, into a trainer that is set to another format. A collective call."""

        def refuse(model: Any, resume_from_checkpoint: str) -> None:
            raise CheckpointError(
                folder,
                "it is a unified checkpoint, and the trainer loads another format",
                "Set it to that one",
            )

        self._weights(refuse, self._trainer.model, folder)

    def _weights(self, stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        call, trainer, returned = bound(stock, arguments, named), self._trainer, None
        source, model = self._open(call["resume_from_checkpoint"]), call["model"]
        if self._has_begun and not source.parts:
            return None  # the best checkpoint, in another format: see `BestModel`

        def match() -> Filling:
            filling = Restorer(source, model, self._exactness).weights()
            if self._is_resuming:
                self._exactness.check_casts(source.folder, filling.casts(trainer.optimizer))
            return filling

        try:
            filling = self._agree("weights", self._why_stock(model), match)
        except _NeedsStockError:
            self._prepare_stock(
                source, _WEIGHT_PARTS if set(_WEIGHT_PARTS) & set(source.parts) else ("master_weights",), call
            )
            if self._is_resuming:
                comparing.check_weights(trainer, source, self._exactness)
            self._written = self._saved_weights()
            stored = source.part("peft_model").tensors if "peft_model" in source.parts else ()
            with finetuning.with_frozen(trainer, self._tuning, stored):
                returned = stock(**call)
        else:
            self._exactness.check_unused_weights(source.folder, unclaimed_anywhere(filling))
            self._written = filling.targets
            self._run(filling)
        if not self._is_resuming:
            self._written = []
        return returned

    def _around_optimizer(self, stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        source = self._compare(by_description=not self._is_unified)
        with ExitStack() as self._until_optimizer_is_set:
            try:
                returned = stock(*arguments, **named)
            finally:
                self._until_optimizer_is_set = None
        has_idle = source and source.job and source.job.without_state
        if (
            source
            and not self._is_unified
            and (has_idle or self._exactness.allows("missing_optimizer_state"))
        ):
            with suppress(ValueError):  # its state is not by parameter
                optimizers.start_rest_anew(self._trainer.optimizer)
        return returned

    def _around_flex(self, stock: Callable[..., Any], folder: str) -> Any:
        self._compare(by_description=True)
        trainer, args = self._trainer, self._trainer.args
        # Paddle's loader writes through views, and silently into a copy where a device lacks those kernels.
        is_partial = (
            args.aoa_config or args.sharded_model_from_ema or self._exactness.allows("missing_weights")
        )
        trained = trained_weights(trainer.model) if self._is_resuming and not is_partial else {}
        self._written = list(trained.values())
        with failed_loads.filling_all(folder, trained):
            self._library.particulars.load_flex(trainer, stock, folder)

    def _compare(self, by_description: bool) -> Source | None:
        """Once the optimizer exists. Returns the checkpoint if it is being resumed from."""
        if not (self._source and self._is_resuming):
            return None
        comparing.check_small_state(self._trainer, self._source, self._exactness)
        if by_description:
            comparing.check_optimizer(self._trainer, self._source, self._exactness)
        return self._source

    def _saved_weights(self) -> list[Tensor]:
        """An adapter's checkpoint has only what is trained."""
        model = self._trainer.model
        weights = all_weights(model).values()
        has_all = not adapters.kind_of(layers.without_parallelism(model))
        return [tensor for tensor in weights if has_all or not tensor.stop_gradient]

    def _optimizer(self, stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        call, args = bound(stock, arguments, named), self._trainer.args
        source, model, optimizer = (
            self._open(call["resume_from_checkpoint"]),
            call["model"],
            call["optimizer"],
        )
        index = on_each(_TASK, lambda: unified_files.optimizer_index(source))
        why = self._why_stock(model) or self._why_stock_optimizer(model, optimizer, index, call)
        from_weights = any(
            option in args.unified_checkpoint_config
            for option in ("remove_master_weight", "master_weight_compatible")
        )
        try:
            with ExitStack() as stack:
                filling = self._agree(
                    "optimizer state",
                    why,
                    lambda: stack.enter_context(
                        Restorer(source, model, self._exactness).optimizer_state(optimizer, from_weights)
                    ),
                )
                self._exactness.check_unused_state(source.folder, unclaimed_anywhere(filling))
                self._run(filling)
        except _NeedsStockError:
            self._prepare_stock(source, OPTIMIZER_PARTS, call)
            comparing.check_optimizer(self._trainer, source, self._exactness)
            return stock(**call)
        self._count_quantised_resume(source, index)
        # The state is in place already. The trainer broadcasts what it gets from here, and then sets it.
        assert self._until_optimizer_is_set is not None
        self._until_optimizer_is_set.enter_context(
            patching.replaced(optimizer, set_state_dict=lambda state: None)
        )
        return {"master_weights": {}} if args.data_parallel_rank == 0 else None

    def _open(self, path: str) -> Source:
        self._has_loaded = True
        self._finish_saving()  # load_best_model_at_end may want the last one
        if self._source is None or folders.real(path) != folders.real(self._source.folder):
            self._source = source = open_together(path)
            self._unchecked = set(latest.needed_files(source.listing, False) if source.listing else ())
            self._unchecked = {name for name in self._unchecked if name.endswith(".safetensors")}
        return self._source

    def _why_stock(self, model: Any) -> str | None:
        args, model = self._trainer.args, layers.without_parallelism(model)
        kinds = {kind.__name__ for kind in type(model).__mro__}
        if not kinds & {"PretrainedModel", "LoRAModel"}:
            return f"the model is a {type(model).__name__}"
        if "LoRAModel" in kinds and (model.lora_config.loraga or model.quantized):
            return "LoRA-GA or quantised LoRA is on"
        if args.use_expert_parallel:
            return "use_expert_parallel is on"
        if {option.value for option in args.sharding} - {"stage1"}:
            return "sharding is past stage 1"
        if layers.copies_in(layers.unwrapped(model), layers.state_of(layers.unwrapped(model))):
            return "the model's state_dict makes copies"
        return None

    def _why_stock_optimizer(
        self, model: Any, optimizer: Any, index: dict[str, Any], call: dict[str, Any]
    ) -> str | None:
        if self._until_optimizer_is_set is None:
            return "the trainer asks for it in a way of its own"
        if self._library.particulars.splits_parameters(self._trainer.args):
            return "split_param is on"
        if call.get("offload") or index.get("optim_shard_num", 1) > 1:
            return "tensorwise_offload_optimizer or optim_shard_num is set"
        try:
            names.checked_optimizer(optimizer)
            names.keys_by_parameter(names.weights_of(model), optimizers.parameters(optimizer))
        except CheckpointError as error:
            return f"of the optimizer, {error.cause}"
        return None

    def _agree(self, what: str, why: str | None, match: Callable[[], Filling]) -> Filling:
        """If one rank needs the stock path, all take it: it has collectives."""
        matched = []

        def attempt() -> str | None:
            try:
                matched.append(match())
            except (UnknownSplitError, UnmergeableError) as error:
                if ranks.world_size() == 1:
                    raise
                return f"{error.subject}: {error.cause}"
            return None

        with collector_paused():
            if reason := together(_TASK, lambda: why, first_given) or together(_TASK, attempt, first_given):
                _log.warning("The %s will load on the stock path: %s.", what, reason)
                raise _NeedsStockError
        return matched[0]

    def _run(self, filling: Filling) -> None:
        with collector_paused():
            on_each(_TASK, lambda: filling.run(thread_count(None)))
        read = {part.name for matched, part in filling.matches if matched.transfers}
        read = set(together(_TASK, lambda: sorted(read), lambda parts: sorted(set().union(*parts))))
        self._unchecked = {name for name in self._unchecked if part_of(name) not in read}

    def _check(self, is_due: Callable[[str], object]) -> None:
        if self._source and (due := set(filter(is_due, self._unchecked))):
            self._source.check_together(due)
            self._unchecked -= due

    def _prepare_stock(self, source: Source, parts: tuple[str, ...], call: dict[str, Any]) -> None:
        """Keep the stock loader from its silent faults."""
        self._check(lambda name: part_of(name) in parts)

        on_each(_TASK, lambda: unified_files.prepare_for_library(source, parts, call))

    def _count_quantised_resume(self, source: Source, index: dict[str, Any]) -> None:
        """The trainer stops quantising after a number of resumes, each of which loses precision."""
        stock = self._library.module("trainer.unified_checkpoint.unified_checkpoint")
        quantised = index.get("ckpt_quant_stage", "O0") != "O0"
        if quantised:
            _log.warning("%s has a quantised optimizer, so the resume is not exact.", source.folder)
        count = stock.infohub["quant_ckpt_resume_times"] = index.get("quant_ckpt_resume_times", 0) + quantised
        if count >= stock.MAX_QUANTIZATION_TIMES:
            stock.infohub["quant_reach_limit"] = True
