"""The trainer's own loads of pickled weights, which silently skip what is absent or does not fit."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx._util import patching
from paddle_ucx.backend import adapters, layers, ranks
from paddle_ucx.backend.protocols import Array, Layer, Tensor
from paddle_ucx.checkpoint import filenames
from paddle_ucx.checkpoint.load import load_into
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError, some_of
from paddle_ucx.integrations.adapter import Trainer
from paddle_ucx.state.exactness import Exactness

Shapes = dict[str, tuple[int, ...]]
State = Mapping[str, Tensor | Array]

_TASK = "checking what was loaded"


class PickledLoads:
    """The hooks that note which weights a trainer sets from a pickle, and the check that those fit."""

    def __init__(self, trainer: Trainer, exactness: Exactness) -> None:
        self._trainer, self._exactness = trainer, exactness
        self._model = layers.without_parallelism(trainer.model)
        self._shapes: Shapes | None = None  # of what this rank has set since the last `check`
        self._lacks_adapter = False  # whether this rank has looked for an adapter's pickle in vain

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(
                patching.wrapped(
                    self._trainer,
                    _load_from_checkpoint=self._load_model,
                    _set_state_dict_in_model=self._set_state,
                    _load_from_peft_checkpoint=self._load_adapter,
                )
            )
            if adapters.kind_of(self._model) == "reft":
                stack.enter_context(patching.wrapped(self._model, from_pretrained=self._load_interventions))
            yield

    def has_loaded(self) -> bool:
        """A collective call: whether any rank has set weights since the last `check`."""
        return current_coordinator().any(_TASK, self._shapes is not None)

    def check(self, folder: Path) -> None:
        """A collective call."""
        current_coordinator().run(_TASK, lambda: self._compare(folder))
        self._shapes = None

    def forget(self) -> None:
        self._shapes, self._lacks_adapter = None, False

    def _compare(self, folder: Path) -> None:
        if self._lacks_adapter:
            raise CheckpointError(
                folder,
                "it has no pickled adapter for this model, so the trainer has loaded nothing",
                "Use the kind of adapter, the checkpoint format and the parallel layout that saved it",
            )
        if self._shapes is None:
            return
        missing, unused = compare(self._model, folder, self._shapes)
        self._exactness.check_missing_weights(folder, missing)
        if not ranks.is_pipeline():
            self._exactness.check_unused_weights(folder, unused)

    def _set_state(self, set_state: Callable[..., object], state_dict: State) -> object:
        self._shapes = shapes_of(state_dict)
        return set_state(state_dict)

    def _load_model(
        self, load: Callable[..., object], resume_from_checkpoint: str | bool | None = None
    ) -> None:
        """PaddleFormers looks for a pickle even where its default `save_to_hf` has written safetensors."""
        suffix = self._trainer.args.weight_name_suffix
        if isinstance(resume_from_checkpoint, str) and not adapters.kind_of(self._model):
            folder = Path(resume_from_checkpoint)
            name = f"model.{suffix}.safetensors" if suffix else "model.safetensors"
            names = list(
                filter(filenames.role_of, storage.names_in(folder) if storage.exists(folder) else ())
            )
            if name in names and all(other.endswith(".safetensors") for other in names):
                load_into(self._model, folder / name, progress=False)
                return
        load(resume_from_checkpoint)

    def _load_adapter(self, load: Callable[..., object], resume_from_checkpoint: str | None = None) -> None:
        load(resume_from_checkpoint)
        is_reader = resume_from_checkpoint is not None and self._trainer.args.dataset_rank == 0
        self._lacks_adapter = is_reader and self._shapes is None

    def _load_interventions(self, load: Callable[[str, Layer], Layer], folder: str, base: Layer) -> object:
        adapters.load_interventions(self._model, load, folder)
        self._shapes = shapes_of(adapters.trained_state(self._model))
        return self._model


def compare(model: Layer, folder: Path, shapes: Shapes) -> tuple[list[str], list[str]]:
    """The keys that `set_state_dict` has not filled, and has not used. Raises if it has filled none."""
    held = layers.state_of(adapters.holder_of(model))
    wanted = adapters.trained_state(model) if adapters.kind_of(model) else held
    # LoRA-GA stores each matrix beside its initial values.
    fitting = {
        id(held[key])
        for key, shape in shapes.items()
        if key in held and (shape == tuple(held[key].shape) or adapters.is_lora_ga(model))
    }
    missing = [key for key in wanted if id(held[key]) not in fitting]
    if missing and not fitting:
        raise CheckpointError(
            folder,
            f"nothing was loaded: it has {some_of(list(shapes), 3)}, and the model needs "
            f"{some_of(missing, 3)} in its own shapes",
            "Check that the model's class and configuration are the saved ones",
        )
    return missing, [key for key in shapes if key not in held]


def shapes_of(state: State) -> Shapes:
    return {key: tuple(values.shape) for key, values in state.items()}
