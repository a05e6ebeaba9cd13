"""Fleet's PipelineParallel without its schedule, so that trainers find on ours all that they use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers import HybridParallelOptimizer
from paddle.distributed.fleet.meta_parallel import pipeline_parallel

from paddle_ucx.backend import ranks
from paddle_ucx.backend.layers import Layer
from paddle_ucx.errors import PipelineError


def strategy() -> Any:
    """None before fleet.init."""
    return fleet.fleet._user_defined_strategy if hasattr(fleet.fleet, "_hcg") else None


def asks_for_dualpipev() -> bool:
    return bool(strategy().hybrid_configs["pp_configs"].use_dualpipev)


def is_pipeline(model: object) -> bool:
    return isinstance(model, pipeline_parallel.PipelineParallel)


def spans_ranks(optimizer: object) -> bool:
    return isinstance(optimizer, HybridParallelOptimizer)


def pipeline_ranks() -> list[int]:
    return list(fleet.get_hybrid_communicate_group().get_pipe_parallel_group().ranks)


def prepared(data: Any) -> Any:
    return data() if isinstance(data, pipeline_parallel.PipelineDatasetPreprocessor) else data


def decides_for_all_ranks(scaler: Any) -> Any:
    """A plain GradScaler would skip an update only on the ranks that saw the overflow."""
    is_plain = scaler is not None and "_unscale" not in vars(scaler)
    return fleet.distributed_scaler(scaler) if is_plain and ranks.world_size() > 1 else scaler


class FleetPipeline(pipeline_parallel.PipelineParallel):  # type: ignore[misc]
    def __init__(self, layers: Layer) -> None:
        amp = strategy().amp_configs
        if strategy().amp and (amp["use_pure_fp16"] or amp["use_pure_bf16"]):
            paddle.amp.decorate(layers, level="O2", dtype="float16" if amp["use_pure_fp16"] else "bfloat16")
        super().__init__(layers, fleet.get_hybrid_communicate_group(), strategy())
        self._virtual_pp_world_size, self._virtual_pp_rank = 2, 0
        self._init_user_hooks()

    @property
    def pipeline_layer(self) -> Layer:
        return self._layers

    @property
    def loss_divisor(self) -> int:
        """Of each micro-batch's loss. With delay_scale_loss the update divides the gradients instead."""
        return 1 if self._delay_scale_loss else int(self.accumulate_steps)

    def is_pipeline_last_stage(self, ignore_virtual: bool = False) -> bool:
        """The V ends on the rank on which it begins."""
        return bool(self.stage_id == 0 and (ignore_virtual or self._virtual_pp_rank == 1))

    def _prepare_training(self, data: Any, optimizer: Any, lr_scheduler: Any) -> Any:
        if spans_ranks(optimizer):
            self.register_sharding_comm_overlap_hook(optimizer)
        elif ranks.world_size() > 1:
            raise PipelineError(
                "optimizer", "it knows only this rank", "Pass it through fleet.distributed_optimizer first"
            )
        self.optimizer, self.lr_scheduler = optimizer, lr_scheduler
        self._layers.train()
        return data

    def prepare_update(self, optimizer: Any, lr_scheduler: Any) -> None:
        self._prepare_training(None, optimizer, lr_scheduler)

    def update(self) -> None:
        with paddle.amp.auto_cast(enable=False):
            self._optimizer_step()

    def begin_step(self, training: bool) -> None:
        self.user_hooks_enabled = training
        self._reset_user_hooks_status()
        for hooks in self.forward_hooks, self.backward_hooks:
            hooks.set_hooks_capacity(2 * self.accumulate_steps)

    def finish_gradients(self) -> None:
        for buffers in self._chunk_2_comm_buffers.values():
            for buffer in buffers:
                buffer.scale_grads()
        self._layers.allreduce_shared_weight_gradients()
        self.processed_steps += 1

    @contextmanager
    def micro_step(self, direction: str, chunk: int, facts: dict[str, Any]) -> Iterator[None]:
        """Run the user's hooks around a FORWARD or BACKWARD pass. The pass adds its results to `facts`."""
        places = pipeline_parallel.PipelineParallelMicroStepLocations
        self.__dict__["_virtual_pp_rank"] = chunk  # a Layer's __setattr__ is slow
        if self.user_hooks_enabled:
            (self.forward_hooks if direction == "FORWARD" else self.backward_hooks).run_hook()
        self.callbacks.on_location(places[f"{direction}_BEGIN"], **facts)
        yield
        self.callbacks.on_location(places[f"{direction}_END"], **facts)
