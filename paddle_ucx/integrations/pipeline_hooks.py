"""A pipeline trainer's schedule: our DualPipeV, where the trainer would ask fleet for its own."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from paddle_ucx._util import patching
from paddle_ucx.backend import fleet_pipeline, layers, v_construction
from paddle_ucx.backend.protocols import Layer
from paddle_ucx.errors import PipelineError, TrainerError, some_of
from paddle_ucx.integrations.adapter import Trainer, TrainerAdapter
from paddle_ucx.pipeline.runtime import startup
from paddle_ucx.pipeline.runtime.model import DualPipeV

Choice = bool | Mapping[str, Any]  # the `dualpipev` argument of `attach`

_TASK = "choosing the pipeline's schedule"
_BUILD_V_SHAPED = "Build the model inside ucx.pipeline.use_dualpipev()"


def require_choice(choice: Choice) -> None:
    known = list(inspect.signature(startup.distributed_model).parameters)[1:]
    if not isinstance(choice, bool) and (not isinstance(choice, Mapping) or choice.keys() - known):
        raise TrainerError(
            "dualpipev", f"it is {choice!r}", f"Give True, False, or a dict with some of {some_of(known)}"
        )


class PipelineHooks:
    """The wrappers of the methods in which a trainer sets its pipeline up."""

    def __init__(self, trainer: Trainer, adapter: TrainerAdapter, choice: Choice) -> None:
        self._trainer, self._adapter, self._choice = trainer, adapter, choice
        self._fleet = adapter.module("trainer.trainer").fleet

    def wrap(self, wrap_model: Callable[..., Layer], model: Layer, *arguments: Any, **named: Any) -> Layer:
        trainer = self._trainer
        if fleet_pipeline.is_pipeline(model) and not fleet_pipeline.is_hybrid_optimizer(trainer.optimizer):
            # An evaluation has wrapped the model, and the trainer would then not wrap its optimizer.
            model = trainer.model
        with patching.wrapped(self._fleet, distributed_model=self._distribute):
            wrapped = wrap_model(model, *arguments, **named)
        has_other_schedule = fleet_pipeline.is_pipeline(wrapped) and not isinstance(wrapped, DualPipeV)
        if has_other_schedule and self._runs_on_ours(layers.without_parallelism(wrapped)):
            raise PipelineError(
                type(trainer).__name__,
                f"it has wrapped the model as a {type(wrapped).__name__} in a way of its own",
                "Let it call fleet.distributed_model after attach, or keep its wrapper with dualpipev=False",
            )
        return wrapped

    def evaluate(self, evaluation_loop: Callable[..., object], *arguments: Any, **named: Any) -> object:
        with patching.wrapped(self._fleet, distributed_model=self._distribute_for_evaluation):
            return evaluation_loop(*arguments, **named)

    def create_optimizer(self, create: Callable[..., object], *arguments: Any, **named: Any) -> object:
        """Weight decay spares norms by their names, and in a pipeline the last has only a number."""
        model = self._trainer.model
        keys = {id(tensor): key for key, tensor in reversed(layers.state_of(layers.unwrapped(model)).items())}
        renamed = [(keys.get(id(tensor), name), tensor) for name, tensor in model.named_parameters()]
        with patching.replaced(model, named_parameters=lambda *_, **__: iter(renamed)):
            return create(*arguments, **named)

    def _distribute_for_evaluation(self, distributed_model: Callable[[Layer], Layer], model: Layer) -> Layer:
        pipeline = self._distribute(distributed_model, model)
        self._adapter.prepare_evaluation(self._trainer, pipeline)
        return pipeline

    def _distribute(self, distributed_model: Callable[[Layer], Layer], model: Layer) -> Layer:
        inner = layers.unwrapped(model)  # an evaluation of DPO passes the PEFT model

        def choice() -> dict[str, bool]:
            if fleet_pipeline.asks_for_dualpipev() and not layers.uses_dualpipev(inner):
                raise PipelineError(
                    type(model).__name__,
                    "the training arguments have use_dualpipev, and the model is not V-shaped",
                    _BUILD_V_SHAPED + ", or take use_dualpipev out of the arguments",
                )
            reference = layers.unwrapped(getattr(self._trainer, "ref_model", None))
            if reference is not None and layers.uses_dualpipev(reference) != layers.uses_dualpipev(inner):
                cause = (
                    "only one of the model and its reference model is V-shaped, so they end on other ranks"
                )
                raise PipelineError("ref_model", cause, "Build both inside ucx.pipeline.use_dualpipev()")
            return {"dualpipev": self._runs_on_ours(inner)}

        startup.agree(_TASK, choice)
        if not self._runs_on_ours(inner):
            v_construction.leave_to_fleet(inner)
            return distributed_model(model)
        return startup.distributed_model(inner, **self._choice if isinstance(self._choice, Mapping) else {})

    def _runs_on_ours(self, model: Layer) -> bool:
        """Only DualPipeV can run a V-shaped model, so the arguments need not ask for it."""
        return self._choice is not False and layers.uses_dualpipev(model)
