"""Fleet's PipelineParallel without its schedule, so that trainers find on ours all that they use."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers import HybridParallelOptimizer
from paddle.distributed.fleet.meta_parallel import pipeline_parallel

from paddle_ucx.backend import library_inputs, ranks
from paddle_ucx.backend.amp import GradScaler
from paddle_ucx.backend.groups import Group
from paddle_ucx.backend.layers import is_layer
from paddle_ucx.backend.protocols import Layer, LRScheduler, Optimizer
from paddle_ucx.errors import PipelineError

Direction = Literal["FORWARD", "BACKWARD"]

_LOCATIONS = {
    direction: [
        pipeline_parallel.PipelineParallelMicroStepLocations[f"{direction}_{end}"] for end in ("BEGIN", "END")
    ]
    for direction in ("FORWARD", "BACKWARD")
}
_PREPARE_INPUTS = "_prepare_pipeline_inputs_func"


def strategy() -> fleet.DistributedStrategy:
    """Fleet's strategy, or None before fleet.init."""
    return fleet.fleet._user_defined_strategy if hasattr(fleet.fleet, "_hcg") else None


def asks_for_dualpipev() -> bool:
    return bool(strategy().hybrid_configs["pp_configs"].use_dualpipev)


def is_pipeline(model: object) -> bool:
    return isinstance(model, pipeline_parallel.PipelineParallel)


def is_hybrid_optimizer(optimizer: object) -> bool:
    return isinstance(optimizer, HybridParallelOptimizer)


def pipeline_group() -> Group:
    group: Group = fleet.get_hybrid_communicate_group().get_pipe_parallel_group()
    return group


def pipeline_ranks() -> list[int]:
    return list(pipeline_group().ranks)


def all_pipelines() -> list[list[int]]:
    """The ranks of each, ordered by the first."""
    groups: Any = fleet.get_hybrid_communicate_group()
    grid = getattr(groups, "_moe_topo", None) or groups.topology()  # expert parallelism has several
    return sorted(map(sorted, grid.get_comm_list("pipe")))


def preprocessed(data: object) -> Any:
    return data() if isinstance(data, pipeline_parallel.PipelineDatasetPreprocessor) else data


def as_distributed_scaler(scaler: GradScaler | None) -> GradScaler | None:
    """A plain GradScaler would skip an update only on the ranks that saw the overflow."""
    is_plain = scaler is not None and "_unscale" not in vars(scaler)
    return fleet.distributed_scaler(scaler) if is_plain and ranks.world_size() > 1 else scaler


class _EndingOnFirstRank:
    """A model's view of fleet's groups. The DPO and KTO trainers ask it which rank has the losses."""

    def __init__(self, groups: Any) -> None:
        self._groups = groups

    def __getattr__(self, name: str) -> Any:
        return getattr(self._groups, name)

    def get_rank_from_stage(self, stage_id: int, **coordinates: int) -> int:
        is_last = stage_id == self._groups.get_pipe_parallel_world_size() - 1
        return int(self._groups.get_rank_from_stage(0 if is_last else stage_id, **coordinates))


class FleetPipeline(pipeline_parallel.PipelineParallel):  # type: ignore[misc]
    """The base of our pipeline model: fleet's hooks, modes and update, for two chunks in a V."""

    def __init__(self, layers: Layer) -> None:
        amp = strategy().amp_configs
        if strategy().amp and (amp["use_pure_fp16"] or amp["use_pure_bf16"]):
            paddle.amp.decorate(layers, level="O2", dtype="float16" if amp["use_pure_fp16"] else "bfloat16")
        super().__init__(layers, fleet.get_hybrid_communicate_group(), strategy())
        self._virtual_pp_world_size, self._virtual_pp_rank = 2, 0
        self._init_user_hooks()
        self._may_leave_eval_mode = self._is_in_step = False
        self._hcg = _EndingOnFirstRank(fleet.get_hybrid_communicate_group())

    @property
    def pipeline_layer(self) -> Layer:
        layers: Layer = self._layers
        return layers

    @property
    def _prepare_pipeline_inputs_func(self) -> library_inputs.PrepareInputs:
        """The function that a trainer sets here to turn batches into inputs, with the batches completed."""
        prepare = vars(self).get(_PREPARE_INPUTS) or library_inputs.preparation_of(self._layers)
        if getattr(prepare, "func", None) is library_inputs.prepared:  # PaddleFormers sets what it has read
            return prepare
        first = None if self.stage_id else self._layers._layers_desc[0]  # the other ranks use no data
        return partial(library_inputs.prepared, self._layers, first, prepare)

    @_prepare_pipeline_inputs_func.setter
    def _prepare_pipeline_inputs_func(self, prepare: library_inputs.PrepareInputs) -> None:
        self.__dict__[_PREPARE_INPUTS] = prepare

    @property
    def loss_divisor(self) -> int:
        """What each micro-batch's loss is divided by. With delay_scale_loss the update divides instead."""
        return 1 if self._delay_scale_loss else int(self.accumulate_steps)

    def is_pipeline_last_stage(self, ignore_virtual: bool = False) -> bool:
        """The V ends on the rank on which it begins. Between steps, trainers ask about the rank."""
        return bool(self.stage_id == 0 and (ignore_virtual or not self._is_in_step or self._virtual_pp_rank))

    def _prepare_training(
        self, data: object, optimizer: Optimizer, lr_scheduler: LRScheduler | None
    ) -> object:
        if is_hybrid_optimizer(optimizer):
            self.register_sharding_comm_overlap_hook(optimizer)
        elif ranks.world_size() > 1:
            raise PipelineError(
                "optimizer", "it knows only this rank", "Pass it through fleet.distributed_optimizer first"
            )
        self.optimizer, self.lr_scheduler = optimizer, lr_scheduler
        # Paddle calls train() here. We do so only if all ranks are in eval mode, which the next step asks.
        self._may_leave_eval_mode = self.is_all_in_eval_mode()
        return data

    def train(self, mode: bool = True) -> "FleetPipeline":
        """Through the model's own methods, which may be overridden to keep frozen layers in eval mode."""
        self._layers.train() if mode else self._layers.eval()
        self.training = mode
        return self

    def eval(self) -> "FleetPipeline":
        return self.train(False)

    def is_all_in_eval_mode(self) -> bool:
        """Whether all of this rank's layers are in eval mode."""
        return not (self._layers.training or any(layer.training for layer in self._layers.sublayers()))

    def take_request_for_training_mode(self) -> bool:
        """Whether an update was prepared since the last call, with this rank's layers all in eval mode."""
        is_requested, self._may_leave_eval_mode = self._may_leave_eval_mode, False
        return is_requested

    @contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        """Afterwards each layer has its mode back, and so has the tracer, which follows the latest switch."""
        roots = self, *filter(is_layer, self._layers._loss_fn)
        modes = [(layer, layer.training) for root in roots for layer in root.sublayers(include_self=True)]
        tracer = paddle.framework._dygraph_tracer()
        was_training, tracer_mode = self._layers.training, tracer._train_mode
        try:
            self.eval()
            yield
        finally:
            if was_training:
                self.train()  # an overridden eval may have done more than set the modes
            for layer, mode in modes:
                if layer.training != mode:
                    layer.training = mode
            tracer._train_mode = tracer_mode

    def prepare_update(self, optimizer: Optimizer, lr_scheduler: LRScheduler | None) -> None:
        self._prepare_training(None, optimizer, lr_scheduler)

    def update(self) -> None:
        with paddle.amp.auto_cast(enable=False):
            self._optimizer_step()

    def begin_step(self, training: bool) -> None:
        self.user_hooks_enabled, self._is_in_step = training, True
        self._reset_user_hooks_status()
        for hooks in self.forward_hooks, self.backward_hooks:
            hooks.set_hooks_capacity(2 * self.accumulate_steps)

    def end_step(self) -> None:
        self._is_in_step = False
        self.set_virtual_pipeline_rank(0)

    def finish_gradients(self) -> None:
        for buffers in self._chunk_2_comm_buffers.values():
            for buffer in buffers:
                buffer.scale_grads()
        self._layers.allreduce_shared_weight_gradients()
        self.processed_steps += 1

    def has_hooks_after(self, direction: Direction) -> bool:
        """Whether a user's hook gets the results of such a pass, and might change them."""
        return bool(self.callbacks.hooks[_LOCATIONS[direction][1]])

    def begin_pass(self, direction: Direction, chunk: int, **hook_kwargs: object) -> None:
        """Run the user's hooks."""
        self.__dict__["_virtual_pp_rank"] = chunk  # a Layer's __setattr__ is slow
        if self.user_hooks_enabled:
            (self.forward_hooks if direction == "FORWARD" else self.backward_hooks).run_hook()
        if self.callbacks.hooks[location := _LOCATIONS[direction][0]]:
            self.callbacks.on_location(location, **hook_kwargs)

    def end_pass(self, direction: Direction, **hook_kwargs: object) -> None:
        if self.has_hooks_after(direction):
            self.callbacks.on_location(_LOCATIONS[direction][1], **hook_kwargs)
