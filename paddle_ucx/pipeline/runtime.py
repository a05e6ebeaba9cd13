"""The model that `distributed_model` returns."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import paddle

from paddle_ucx.backend import amp, fleet_pipeline, ranks, v_layers
from paddle_ucx.backend.layers import Layer
from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline import trace
from paddle_ucx.pipeline.batches import check_sizes, micro_batches
from paddle_ucx.pipeline.links import LinkError
from paddle_ucx.pipeline.overlapped import OverlappedStages
from paddle_ucx.pipeline.stage import Stages, Task
from paddle_ucx.pipeline.step import Runner, Shape
from paddle_ucx.pipeline.weight_grads import Splitter

_CAUSE_SECONDS = 0.3


class DualPipeV(fleet_pipeline.FleetPipeline):
    """The pipeline's first rank holds the first and the last stage, so it alone reads the data."""

    def __init__(
        self,
        layers: Layer,
        runner: Runner,
        *,
        early_send: bool,
        split_linears: bool,
        timeout: float,
        trace: str | os.PathLike[str] | None,
    ) -> None:
        super().__init__(layers)
        self.trace, self._splitter = trace, Splitter()
        self._number = next(runner.model_numbers)
        self._early_send, self._split_linears = early_send, split_linears
        self._runner, self._team, self._timeout = runner, runner.team, timeout

    def train_batch(
        self,
        data: Any,
        optimizer: Any,
        lr_scheduler: Any = None,
        scaler: Any = None,
        loss_fn_idx: int = 0,
        return_micro_batch_loss: bool = False,
    ) -> Any:
        """One step with its update. Every rank gets the loss; with several loss functions, a list.

        Layers keep their modes, unless the whole model is in eval mode: then it is switched to training.
        """
        with self._watched():
            self.prepare_update(optimizer, lr_scheduler)
            self.loss_fn_idx = loss_fn_idx
            loss = self._find_gradients(data, scaler, return_micro_batch_loss, updates=True)
            self._runner.doing = "the optimizer's step"
            self.update()
        return loss

    def forward_backward_pipeline(
        self, data: Any, scaler: Any = None, *, return_micro_batch_loss: bool = False
    ) -> Any:
        """Add a step's gradients to the parameters', and leave the update to the caller."""
        with self._watched():
            return self._find_gradients(data, scaler, return_micro_batch_loss, updates=False)

    def eval_batch(
        self, data: Any, compute_loss: bool = False, loss_fn_idx: int = 0, return_host_tensor: bool = False
    ) -> Any:
        """The loss on every rank, or each micro-batch's output on the first rank and [] on the others."""
        task = Task(False, loss_fn_idx if compute_loss else None, outputs_to_host=return_host_tensor)
        with self._watched(), paddle.no_grad(), self.in_eval_mode():
            losses, outputs = self._step(task, data)
        return self._as_tensors(losses, False) if compute_loss else outputs

    def _find_gradients(self, data: Any, scaler: Any, for_each_micro_batch: bool, *, updates: bool) -> Any:
        if not paddle.is_grad_enabled():
            raise PipelineError("training", "gradients are turned off", "Call it outside paddle.no_grad")
        self.scaler = fleet_pipeline.decides_for_all_ranks(scaler)
        losses, _ = self._step(Task(True, self.loss_fn_idx, self.scaler, updates), data)
        self._runner.doing = "the reduction of gradients"
        self.finish_gradients()
        return self._as_tensors(losses, for_each_micro_batch)

    def _step(self, task: Task, data: Any) -> tuple[Any, list[Any]]:
        team, count = self._team, self.accumulate_steps
        check_sizes(count, self.micro_batch_size)
        _check_loss(v_layers.loss_functions(self.pipeline_layer), task.loss_index)
        batches = iter(()) if team.position else micro_batches(data, count, self.micro_batch_size)
        recorded = trace.Trace() if self._begin(task) else None
        paired = task.training and v_layers.overlaps_itself(self.pipeline_layer)
        shape = Shape(team.position, len(team.ranks), count, task.training, self._early_send, paired)
        stages = (OverlappedStages if paired else Stages)(self, task, batches, self._splitter)
        splits = task.training and self._split_linears
        splitting = self._splitter.applied_to(self.pipeline_layer) if splits else nullcontext()
        with splitting, amp.kept_scaling(task.scaler):
            self._runner.run(shape, stages, recorded)

        self._runner.doing = "the end of the step"
        events = team.to_first(recorded.events if recorded else [])
        if task.training and not team.position:
            team.wait_for_other_pipelines()
        losses = team.from_first(_as_numbers(stages.losses))
        if recorded and ranks.rank() == 0 and self.trace:
            trace.write(Path(self.trace), events)
        return losses, stages.outputs

    def _begin(self, task: Task) -> bool:
        """Make sure that the ranks are about to do the same. Returns whether to trace it."""
        verb = "trains" if task.updates else "finds the gradients of" if task.training else "evaluates"
        call = f"{verb} model {self._number} on {self.accumulate_steps} micro-batches"
        call += " without a loss" if task.loss_index is None else " with a scaler" if task.scaler else ""
        may_switch = task.training and self.take_request_for_training_mode()
        first_call, is_traced, may_switch = self._team.from_first(
            [call, bool(self.trace) and ranks.rank() == 0, may_switch]
        )
        if call != first_call:
            raise PipelineError(
                f"rank {ranks.rank()}",
                f"it {call}, while rank {self._team.ranks[0]} {first_call}",
                "Make the same calls on every rank of a pipeline",
            )
        # The ranks are asked only if the first is all in eval mode, so a usual step sends nothing more.
        if may_switch and self._team.true_on_all(self.is_all_in_eval_mode()):
            self.train()
        self.begin_step(task.training)
        return bool(is_traced)

    def _as_tensors(self, losses: list[list[float]], for_each_micro_batch: bool) -> Any:
        mean_factor = self.loss_divisor / self.accumulate_steps
        values = [
            list(one) if for_each_micro_batch else sum(one) * mean_factor for one in zip(*losses, strict=True)
        ]
        found = [paddle.to_tensor(one, "float32") for one in values]
        return found[0] if len(found) == 1 else found

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """A failure on any rank stops all, and for good: the step's gradients are partial."""
        links = self._team.links
        self._runner.doing = "the start of the step"
        with links.in_step(self._timeout):
            try:
                links.check()
                yield
            except LinkError:
                raise self._stopped() from None
            except BaseException as error:
                # In one of fleet's own collectives, a dead peer shows as an error that does not name it.
                if isinstance(error, RuntimeError | OSError) and links.has_failed_within(_CAUSE_SECONDS):
                    raise self._stopped() from error
                cause = f"{type(error).__name__}: {error}"
                links.fail(f"rank {ranks.rank()} failed at '{self._runner.doing}' with {cause}")
                raise
            finally:
                self.set_virtual_pipeline_rank(0)

    def _stopped(self) -> PipelineError:
        return PipelineError(
            f"rank {ranks.rank()} at '{self._runner.doing}'",
            str(self._team.links.failure).rstrip("."),
            "See that rank's log, and restart the job from its last checkpoint",
        )


def _check_loss(functions: list[Any], index: int | None) -> None:
    if index is not None and (index not in range(len(functions)) or None in functions):
        raise PipelineError(
            "loss_fn", f"there is no loss function number {index}", "Give loss_fn to the PipelineLayer"
        )


def _as_numbers(losses: list[list[Any]]) -> list[list[float]]:
    return [[loss.item() for loss in one] for one in losses]
