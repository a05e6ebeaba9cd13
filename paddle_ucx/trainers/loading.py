"""A trainer's weights and optimizer state, through our loader where it can and the stock one where not."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from paddle_ucx import jsontext, patching
from paddle_ucx.agreement import first_given, on_each, together
from paddle_ucx.backend import layers, optimizers, ranks
from paddle_ucx.checkpoint import manifest
from paddle_ucx.checkpoint.load import collector_paused
from paddle_ucx.checkpoint.locate import UnmergeableError, index_name, part_of
from paddle_ucx.checkpoint.threads import thread_count
from paddle_ucx.errors import CheckpointError, some_of
from paddle_ucx.trainers.seams import Library, bound
from paddle_ucx.training import folders, names
from paddle_ucx.training.restore import Filling, Restorer, unclaimed_anywhere
from paddle_ucx.training.resume import open_together, warn_of_unclaimed_state
from paddle_ucx.training.source import Source
from paddle_ucx.training.splits import UnknownSplitError

_TASK = "loading"
_WEIGHT_PARTS = ("model", "peft_model")
_OPTIMIZER_PARTS = ("optimizer", "master_weights")
_log = logging.getLogger("paddle_ucx")


class _NeedsStockError(Exception):
    pass


class Loading:
    def __init__(self, trainer: Any, library: Library, finish_saving: Callable[[], None]) -> None:
        self._trainer, self._library, self._finish_saving = trainer, library, finish_saving
        self._source: Source | None = None
        self._unchecked: set[str] = set()  # shards that nothing has held against the manifest yet
        self._has_loaded = False
        self._until_optimizer_is_set: ExitStack | None = None

    def use(self, source: Source, checked: bool) -> None:
        self._source = source
        listed = source.listing.files if source.listing and not checked else ()
        self._unchecked = {name for name in listed if name.endswith(".safetensors")}

    @contextmanager
    def in_place_of_stock(self) -> Iterator[None]:
        with ExitStack() as stack:
            if handler := getattr(self._trainer, "unified_checkpoint_handler", None):
                stack.enter_context(
                    patching.wrapped(self._trainer, _load_optimizer_and_scheduler=self._around_optimizer)
                )
                stack.enter_context(
                    patching.wrapped(
                        handler, load_unified_checkpoint=self._weights, load_unified_optimizer=self._optimizer
                    )
                )
            yield

    def finish(self) -> None:
        """Check what the trainer has read by other ways."""
        if self._source and not self._has_loaded:
            _log.warning(
                "%s is loaded on the stock path: the trainer does not read it as a unified checkpoint.",
                self._source.folder,
            )
        weights_only = self._trainer.args.ignore_load_lr_and_optim
        self._check(lambda part: not weights_only or part in _WEIGHT_PARTS)
        self._source = None  # this run may save over it

    def _weights(self, stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        call = bound(stock, arguments, named)
        source, model = self._open(call["resume_from_checkpoint"]), call["model"]
        try:
            filling = self._agree(
                "weights", self._why_stock(model), lambda: Restorer(source, model).weights()
            )
        except _NeedsStockError:
            self._prepare_stock(
                source, _WEIGHT_PARTS if set(_WEIGHT_PARTS) & set(source.parts) else ("master_weights",), call
            )
            return stock(**call)
        if unexpected := unclaimed_anywhere(filling):
            _log.warning("%s has weights that the model lacks: %s.", source.folder, some_of(unexpected))
        self._run(filling)
        return None

    def _around_optimizer(self, stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        with ExitStack() as self._until_optimizer_is_set:
            try:
                return stock(*arguments, **named)
            finally:
                self._until_optimizer_is_set = None

    def _optimizer(self, stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        call, args = bound(stock, arguments, named), self._trainer.args
        source, model, optimizer = (
            self._open(call["resume_from_checkpoint"]),
            call["model"],
            call["optimizer"],
        )
        index = on_each(_TASK, lambda: _optimizer_index(source))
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
                        Restorer(source, model).optimizer_state(optimizer, from_weights)
                    ),
                )
                warn_of_unclaimed_state(source, filling)
                self._run(filling)
        except _NeedsStockError:
            self._prepare_stock(source, _OPTIMIZER_PARTS, call)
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
            self.use(source := open_together(path), False)
            return source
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

    def _check(self, wanted: Callable[[str | None], bool]) -> None:
        if self._source and (due := {name for name in self._unchecked if wanted(part_of(name))}):
            self._source.check_together(due)
            self._unchecked -= due

    def _prepare_stock(self, source: Source, parts: tuple[str, ...], call: dict[str, Any]) -> None:
        """Keep the stock loader from its silent faults."""
        self._check(parts.__contains__)

        def examine() -> None:
            for name in set(parts) & set(source.parts):
                if name in _OPTIMIZER_PARTS and "weight_map" not in _optimizer_index(source):
                    continue
                shards = source.part(name).shards
                if ranks.world_size() == 1 and len(shards) > 1:
                    raise CheckpointError(
                        source.folder,
                        f"in one process the stock loader would read only the first of its {name} shards",
                        "Resume it on several ranks",
                    )
                layouts = {shard.metadata.get("format") for shard in shards}
                if "convert_from_hf" in call and layouts in ({"pt"}, {"np"}):
                    call["convert_from_hf"] = layouts == {"pt"}

        on_each(_TASK, examine)

    def _count_quantised_resume(self, source: Source, index: dict[str, Any]) -> None:
        """The trainer stops quantising after a number of resumes, each of which loses precision."""
        stock = self._library.module("trainer.unified_checkpoint.unified_checkpoint")
        quantised = index.get("ckpt_quant_stage", "O0") != "O0"
        if quantised:
            _log.warning("%s has a quantised optimizer, so the resume is not exact.", source.folder)
        count = stock.infohub["quant_ckpt_resume_times"] = index.get("quant_ckpt_resume_times", 0) + quantised
        if count >= stock.MAX_QUANTIZATION_TIMES:
            stock.infohub["quant_reach_limit"] = True


def _optimizer_index(source: Source) -> dict[str, Any]:
    """Empty if it cannot be parsed, which opening the part explains."""
    if index_name("optimizer") not in source.names:
        return {}
    try:
        text = manifest.read_small_file(source.folder / index_name("optimizer"), source.listing)
        return jsontext.parse_object(jsontext.as_utf8(text))
    except ValueError:
        return {}
