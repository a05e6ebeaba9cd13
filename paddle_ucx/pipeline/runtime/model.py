"""The model that `distributed_model` returns."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import paddle

from paddle_ucx.backend import amp, fleet_pipeline, ranks, v_layers
from paddle_ucx.backend.amp import GradScaler
from paddle_ucx.backend.layers import fused_row_biases_scaled
from paddle_ucx.backend.protocols import Layer, LRScheduler, Optimizer
from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.runtime.control_plane import PipelineStoppedError, Timeouts, Topic
from paddle_ucx.pipeline.runtime.executor import Executor, ScheduleKey
from paddle_ucx.pipeline.runtime.flat_tensors import Nest
from paddle_ucx.pipeline.runtime.microbatches import check_sizes, micro_batches
from paddle_ucx.pipeline.runtime.overlapped import OverlappedStages, OverlapPolicy
from paddle_ucx.pipeline.runtime.profile import Trace, TraceEvent, write_trace
from paddle_ucx.pipeline.runtime.split_backward import SplitBackward
from paddle_ucx.pipeline.runtime.stage import Stages, StepOptions
from paddle_ucx.pipeline.runtime.stage_isolation import StageIsolation
from paddle_ucx.pipeline.schedule.costs import CostModel
from paddle_ucx.pipeline.schedule.measured import costs_from_trace

_Losses = list[list[float]]  # for each micro-batch, of each loss function

# How long to wait for the control plane to tell why a collective has failed.
_CAUSE_SECONDS = 0.3


class _StepCall(NamedTuple):
    """What the pipeline's first rank is about to do, and the others must do too."""

    description: str
    is_traced: bool
    may_leave_eval_mode: bool


_CALL = Topic[_StepCall]("call", _StepCall._make)
_TRACE = Topic[list[TraceEvent]]("trace")
_LOSSES = Topic[_Losses]("losses")
_COSTS = Topic[CostModel | None](
    "costs",
    lambda fields: (
        fields and CostModel._make(tuple(field) if isinstance(field, list) else field for field in fields)
    ),
)


class DualPipeV(fleet_pipeline.FleetPipeline):
    """A pipeline model on the DualPipeV schedule. Its first rank has both ends, and alone reads the data."""

    def __init__(
        self,
        layers: Layer,
        executor: Executor,
        *,
        early_send: bool,
        max_activations: int | None,
        split_linears: bool,
        pp_stream: bool,
        timeouts: Timeouts,
        trace: str | os.PathLike[str] | None,
    ) -> None:
        super().__init__(layers)
        self.trace = trace
        self._executor, self._group, self._timeouts = executor, executor.group, timeouts
        self._number = next(executor.model_numbers)
        self._early_send, self._split_linears = early_send, split_linears
        self._max_activations = max_activations
        self._costs: CostModel | None = None  # of the first training step, if there is a limit to plan for
        self._split_backward, self._overlap_policy = SplitBackward(), OverlapPolicy(early_send, pp_stream)

    def train_batch(
        self,
        data: Nest,
        optimizer: Optimizer,
        lr_scheduler: LRScheduler | None = None,
        scaler: GradScaler | None = None,
        loss_fn_idx: int = 0,
        return_micro_batch_loss: bool = False,
    ) -> Nest:
        """One step with its update. Every rank gets the loss; with several loss functions, a list.

        Layers keep their modes, unless the entire model is in eval mode: then it is switched to training.
        """
        with self._failing_together():
            self.prepare_update(optimizer, lr_scheduler)
            self.loss_fn_idx = loss_fn_idx
            losses = self._forward_backward(data, scaler, updates=True)
            loss = self._as_tensors(losses, return_micro_batch_loss)
            self._executor.current_action = "the optimizer's step"
            self.update()
        return loss

    def forward_backward_pipeline(
        self, data: Nest, scaler: GradScaler | None = None, *, return_micro_batch_loss: bool = False
    ) -> Nest:
        """Add a step's gradients to the parameters', and leave the update to the caller."""
        with self._failing_together():
            losses = self._forward_backward(data, scaler, updates=False)
            return self._as_tensors(losses, return_micro_batch_loss)

    def eval_batch(
        self, data: Nest, compute_loss: bool = False, loss_fn_idx: int = 0, return_host_tensor: bool = False
    ) -> Nest:
        """The loss on every rank, or each micro-batch's output on the first rank and [] on the others."""
        loss_index = loss_fn_idx if compute_loss else None
        options = StepOptions(False, loss_index, outputs_to_host=return_host_tensor)
        with self._failing_together(is_training=False), paddle.no_grad(), self.in_eval_mode():
            losses, outputs = self._step(options, data)
        return self._as_tensors(losses, False) if compute_loss else outputs

    def _forward_backward(self, data: Nest, scaler: GradScaler | None, *, updates: bool) -> _Losses:
        if not paddle.is_grad_enabled():
            raise PipelineError("training", "gradients are turned off", "Call it outside paddle.no_grad")
        self.scaler = fleet_pipeline.as_distributed_scaler(scaler)
        losses, _ = self._step(StepOptions(True, self.loss_fn_idx, self.scaler, updates), data)
        self._executor.current_action = "the reduction of gradients"
        self.finish_gradients()
        return losses

    def _step(self, options: StepOptions, data: Nest) -> tuple[_Losses, list[Nest]]:
        """Returns the losses and the outputs."""
        group, layers, count = self._group, self.pipeline_layer, self.accumulate_steps
        check_sizes(count, self.micro_batch_size)
        _check_loss(v_layers.loss_functions(layers), options.loss_index)
        data = fleet_pipeline.preprocessed(data)  # on all ranks: a trainer also empties its buffer there
        batches = iter(()) if group.position else micro_batches(data, count, self.micro_batch_size)
        trace = Trace() if self._agree_on_call(options).is_traced else None
        self.begin_step(options.training)
        overlapped = options.training and v_layers.uses_overlap_protocol(layers)
        limit, costs = (self._max_activations, self._costs) if options.training else (None, None)
        key = ScheduleKey(
            group.position,
            len(group.ranks),
            count,
            options.training,
            self._early_send,
            overlapped,
            limit,
            costs,
        )
        isolation = StageIsolation(v_layers.tied_parameters(layers) if limit else None)
        arguments = self, options, batches, self._split_backward, isolation
        stages = OverlappedStages(*arguments, self._overlap_policy) if overlapped else Stages(*arguments)
        with (
            self._split_backward.applied_to(layers)
            if options.training and self._split_linears
            else nullcontext(),
            fused_row_biases_scaled(layers),
            amp.scaler_kept_enabled(options.scaler),
            trace or nullcontext(),
        ):
            self._executor.run(key, stages, trace, self._number)
            self._executor.current_action = "the end of the step"
        isolation.finish()

        events = group.gather(_TRACE, trace.events() if trace else [])  # also the step's barrier
        if options.training:
            self._agree_on_costs(events)
        losses = group.broadcast(_LOSSES, [[loss.item() for loss in row] for row in stages.losses])
        if trace and ranks.rank() == 0 and self.trace:
            write_trace(self.trace, events)
        return losses, stages.outputs

    def _agree_on_costs(self, events: list[TraceEvent]) -> None:
        """Rank 0's pipeline measures for all, since tensor and data parallel peers need the same order."""
        costs = costs_from_trace(events).costs if self._lacks_costs and ranks.rank() == 0 else None
        if not self._group.position:
            costs = self._group.meet_other_pipelines(_COSTS, costs)
        if self._lacks_costs:
            self._costs = self._group.broadcast(_COSTS, costs)

    @property
    def _lacks_costs(self) -> bool:
        return self._max_activations is not None and self._costs is None

    def _agree_on_call(self, options: StepOptions) -> _StepCall:
        """Make sure that the ranks are about to do the same, in the same mode."""
        verb = "trains" if options.updates else "finds the gradients of" if options.training else "evaluates"
        description = f"{verb} model {self._number} on {self.accumulate_steps} micro-batches"
        description += (
            " without a loss" if options.loss_index is None else " with a scaler" if options.scaler else ""
        )
        is_traced = bool(self.trace or (options.training and self._lacks_costs)) and ranks.rank() == 0
        may_leave_eval_mode = options.training and self.take_request_for_training_mode()
        call = self._group.broadcast(_CALL, _StepCall(description, is_traced, may_leave_eval_mode))
        if description != call.description:
            raise PipelineError(
                f"rank {ranks.rank()}",
                f"it {description}, while rank {self._group.ranks[0]} {call.description}",
                "Make the same calls on every rank of a pipeline",
            )
        # The ranks are asked only if the first is all in eval mode, so a usual step sends nothing more.
        if call.may_leave_eval_mode and self._group.is_true_on_all(self.is_all_in_eval_mode()):
            self.train()
        return call

    def _as_tensors(self, losses: _Losses, for_each_micro_batch: bool) -> Nest:
        mean_factor = self.loss_divisor / self.accumulate_steps
        results = [
            paddle.to_tensor(list(values) if for_each_micro_batch else sum(values) * mean_factor, "float32")
            for values in zip(*losses, strict=True)
        ]
        return results[0] if len(results) == 1 else results

    @contextmanager
    def _failing_together(self, *, is_training: bool = True) -> Iterator[None]:
        """A failure on any rank stops all ranks permanently, since the step's gradients are partial."""
        control = self._group.control
        self._executor.current_action = "the start of the step"
        with control.in_step(self._timeouts, is_training=is_training):
            try:
                control.check()
                yield
            except PipelineStoppedError:
                raise self._stopped_error() from None
            except BaseException as error:
                # In one of fleet's collectives, a dead peer shows as an error that does not name it.
                if isinstance(error, RuntimeError | OSError) and control.has_failed_within(_CAUSE_SECONDS):
                    raise self._stopped_error() from error
                cause = f"{type(error).__name__}: {error}"
                control.fail(f"rank {ranks.rank()} failed at '{self._executor.current_action}' with {cause}")
                raise
            finally:
                self.end_step()

    def _stopped_error(self) -> PipelineError:
        return PipelineError(
            f"rank {ranks.rank()} at '{self._executor.current_action}'",
            str(self._group.control.failure).rstrip("."),
            "See that rank's log, and restart the job from its last checkpoint",
        )


def _check_loss(functions: Sequence[object], index: int | None) -> None:
    if index is not None and (index not in range(len(functions)) or None in functions):
        raise PipelineError(
            "loss_fn", f"there is no loss function number {index}", "Give loss_fn to the PipelineLayer"
        )
