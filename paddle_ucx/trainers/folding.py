"""A pipeline trainer's schedule: our DualPipeV, where the trainer would ask fleet for its own."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from paddle_ucx import patching
from paddle_ucx.backend import fleet_pipeline, layers
from paddle_ucx.errors import PipelineError, TrainerError, some_of
from paddle_ucx.pipeline import startup
from paddle_ucx.pipeline.runtime import DualPipeV
from paddle_ucx.trainers.seams import Library

Choice = bool | Mapping[str, Any]

_TASK = "choosing the pipeline's schedule"


def require_choice(choice: Choice) -> None:
    known = list(inspect.signature(startup.distributed_model).parameters)[1:]
    if not isinstance(choice, bool) and (not isinstance(choice, Mapping) or choice.keys() - known):
        raise TrainerError(
            "dualpipev", f"it is {choice!r}", f"Give True, False, or a dict with some of {some_of(known)}"
        )


class Folding:
    """`wrap` and `evaluate` go around the two methods in which a trainer calls `fleet.distributed_model`."""

    def __init__(self, trainer: Any, library: Library, choice: Choice) -> None:
        self._trainer, self._particulars, self._choice = trainer, library.particulars, choice
        self._fleet = library.module("trainer.trainer").fleet

    def wrap(self, stock: Callable[..., Any], model: Any, *arguments: Any, **named: Any) -> Any:
        if fleet_pipeline.is_pipeline(model) and not fleet_pipeline.spans_ranks(self._trainer.optimizer):
            # An evaluation has wrapped it, and the trainer would then leave its optimizer as it is.
            model = self._trainer.model
        with patching.wrapped(self._fleet, distributed_model=self._distribute):
            wrapped = stock(model, *arguments, **named)
        is_other = fleet_pipeline.is_pipeline(wrapped) and not isinstance(wrapped, DualPipeV)
        if is_other and self._wants(layers.without_parallelism(wrapped)):
            raise PipelineError(
                type(self._trainer).__name__,
                f"it has wrapped the model as a {type(wrapped).__name__} in a way of its own",
                "Let it call fleet.distributed_model after attach, or keep that one with dualpipev=False",
            )
        return wrapped

    def evaluate(self, stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        with patching.wrapped(self._fleet, distributed_model=self._distribute_for_evaluation):
            return stock(*arguments, **named)

    def _distribute_for_evaluation(self, stock: Callable[..., Any], model: Any) -> Any:
        pipeline = self._distribute(stock, model)
        self._particulars.prepare_evaluation(self._trainer, pipeline)
        return pipeline

    def _distribute(self, stock: Callable[..., Any], model: Any) -> Any:
        def choice() -> dict[str, bool]:
            if fleet_pipeline.asks_for_dualpipev() and not layers.is_v(model):
                raise PipelineError(
                    type(model).__name__,
                    "the training arguments have use_dualpipev, and the model is not cut for it",
                    "Set use_dualpipev in the model's config too, or take it out of the arguments "
                    "if the model does not pass it on to its PipelineLayer",
                )
            return {"dualpipev": self._wants(model)}

        startup.agree(_TASK, choice)
        if not self._wants(model):
            return stock(model)
        return startup.distributed_model(model, **self._choice if isinstance(self._choice, Mapping) else {})

    def _wants(self, model: Any) -> bool:
        """No other schedule can run a folded model, so the arguments need not ask for this one."""
        return self._choice is not False and layers.is_v(model)
