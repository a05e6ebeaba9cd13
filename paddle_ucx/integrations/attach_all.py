"""What the start-up hook of `paddle-ucx run` does to a library: `attach` and `fast_loading`, for all."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from paddle_ucx import storage
from paddle_ucx._util import patching
from paddle_ucx._util.importing import after_import
from paddle_ucx._util.run_options import FOLDER_VARIABLE, TRAINING, RunOptions
from paddle_ucx.backend import adapters, ranks
from paddle_ucx.errors import CheckpointError, ExplainedError
from paddle_ucx.integrations import pretrained, pretrained_url, run_records, run_remote, working_folder
from paddle_ucx.integrations.adapter import Trainer, TrainerAdapter
from paddle_ucx.integrations.attach import attach
from paddle_ucx.integrations.hook_points import ADAPTERS, bind_arguments
from paddle_ucx.integrations.output import Destination
from paddle_ucx.integrations.run_records import TrainCalls
from paddle_ucx.integrations.run_train import CLAIMED, RESUME, TrainCall, takes_checkpoint
from paddle_ucx.storage import scratch
from paddle_ucx.storage.registry import is_local

_ALWAYS = frozenset({"train", "save_model"})
_AT_URLS = frozenset({"save_metrics"})  # it adds to a file that is there
_IN_PIPELINES = frozenset({"evaluation_loop", "create_optimizer", "_wrap_model"})
_FIRST_USES = _ALWAYS | _AT_URLS | _IN_PIPELINES
_KEY = "_ucx_run"

_options = RunOptions.from_environment()
_calls = TrainCalls(_options.start_id)


@cache
def install(package: str) -> None:
    """Call it once the package is imported. PaddleFormers imports its modules only when they are used."""
    [adapter] = [adapter for adapter in ADAPTERS if adapter.package == package]

    def on(module: str, name: str, patch: Callable[[TrainerAdapter, Any], None]) -> None:
        path = f"{package}.{module}"
        after_import(path, lambda: patch(adapter, getattr(sys.modules[path], name)))

    on("trainer.trainer", "Trainer", _patch_trainer)
    on("trainer.training_args", "TrainingArguments", _patch_arguments)
    on("trainer.trainer_utils", "get_last_checkpoint", _patch_search)
    on("transformers.model_utils", "PretrainedModel", pretrained.always_load_fast)
    for module, name, method in pretrained.FINDERS:
        on(module, name, partial(_take_urls, method))
    for path, name in map(adapters.CLASSES.__getitem__, adapter.adapter_kinds):
        on(f"peft.{path}", name, pretrained.always_load_fast)


def _take_urls(method: str, adapter: TrainerAdapter, owner: type) -> None:
    patching.wrap(owner, **{method: pretrained_url.taking_urls(0)})


def _patch_trainer(adapter: TrainerAdapter, base: type) -> None:
    """A trainer is attached at the first use of a method that `attach` wraps.

    By then its `__init__` and its script have made their changes, and no override can come before us.
    """
    look_up = base.__getattribute__

    def get_attribute(trainer: Trainer, name: str) -> Any:
        if name not in _FIRST_USES:
            return look_up(trainer, name)  # type: ignore[call-arg]
        is_built = "callback_handler" in vars(trainer)
        if name == "train" or (is_built and _is_first_use(trainer, name)):
            _Attached.of(trainer, adapter)
        method = look_up(trainer, name)  # type: ignore[call-arg]
        if name == "train" and (attached := vars(trainer)[_KEY]).is_ready:
            return patching.around(method, attached.train)
        return method

    def train(upstream: Any, /, *arguments: Any, **named: Any) -> object:
        return _Attached.of(upstream.__self__, adapter).library_train(upstream, *arguments, **named)

    patching.replace(base, __getattribute__=get_attribute)
    patching.wrap(base, train=train)


def _is_first_use(trainer: Trainer, name: str) -> bool:
    if name in _AT_URLS:
        return storage.is_url(trainer.args.output_dir)
    return name in _ALWAYS or ranks.is_pipeline()


class _Attached:
    """A trainer that we have attached. If its script attaches it too, that replaces our arguments."""

    def __init__(self, trainer: Trainer, adapter: TrainerAdapter) -> None:
        self._trainer, self._adapter = trainer, adapter
        self._call: TrainCall | None = None
        self.is_ready = False

    @classmethod
    def of(cls, trainer: Trainer, adapter: TrainerAdapter) -> "_Attached":
        attributes: dict[str, _Attached] = trainer.__dict__
        if _KEY not in attributes:
            attributes[_KEY] = cls(trainer, adapter)
            try:
                attributes[_KEY]._attach()
            except BaseException:
                del attributes[_KEY]  # so that the next use raises too
                raise
        return attributes[_KEY]

    def _attach(self) -> None:
        trainer = self._trainer
        self._override: Callable[..., object] = trainer.train
        patching.replace(trainer, train=patching.around(self._override, self._call_override))
        attach(
            trainer,
            remote=_options.remote,
            reseed=_options.reseed,
            allow=_options.allow,
            background=_options.background,
        )
        Destination.of(trainer).place = partial(run_remote.place, _calls.start_id)
        self._our_train, self.is_ready = vars(trainer)["train"], True

    def train(self, attached_train: Callable[..., object], /, *arguments: Any, **named: Any) -> object:
        if self._call:  # the script has wrapped `trainer.train`
            return attached_train(*arguments, **named)
        with suppress(OSError, CheckpointError):  # on another host than that of `paddle-ucx run`
            storage.write_file(
                Path(os.environ.get(FOLDER_VARIABLE, os.devnull), f"{TRAINING}.{os.getpid()}"), b""
            )
        call = TrainCall(self._trainer, self._adapter, _calls)
        try:
            with patching.replaced(self, _call=call):
                return call.run(attached_train, arguments, named)
        except ExplainedError as error:
            if attached_train is self._our_train:
                error.remedy += _as_options(error.remedy)
            raise

    def library_train(self, upstream: Callable[..., object], /, *arguments: Any, **named: Any) -> object:
        if self._call:
            return self._call.run_inner(upstream, arguments, named)
        # `super().train()` in another method, or `Trainer.train(trainer)`, has passed the object's by.
        with patching.replaced(self, _override=partial(self.library_train, upstream)):
            return self._trainer.train(**bind_arguments(upstream, arguments, named))

    def _call_override(self, _: object, /, *arguments: Any, **named: Any) -> object:
        """`attach` must see the checkpoint even if a subclass's `train` takes none."""
        if self._call:
            self._call.note_folder(self._override, arguments, named)
        if not takes_checkpoint(self._override):
            named.pop(RESUME, None)
        return self._override(*arguments, **named)


def _as_options(remedy: str) -> str:
    options = {"allow=[": "--allow WORD", "reseed=SEED": "--reseed SEED"}
    return "".join(f". For paddle-ucx run, that is {options[text]}" for text in options if text in remedy)


def _patch_arguments(adapter: TrainerAdapter, arguments_class: type) -> None:
    """Scripts refuse an output_dir that has files and no checkpoint, as an early preemption leaves it."""

    def post_init(upstream: Any, /, *arguments: Any, **named: Any) -> None:
        upstream(*arguments, **named)
        args = upstream.__self__
        if args.output_dir and storage.is_url(args.output_dir):  # the script may write there, and never train
            working_folder.for_origin(storage.as_path(args.output_dir))
        if args.do_train and args.output_dir and not args.overwrite_output_dir:
            with suppress(CheckpointError, OSError):  # `train` reports it
                output_dir = storage.as_path(args.output_dir)
                if (
                    is_local(output_dir)
                    and run_records.claim(output_dir)
                    and not _has_checkpoints(output_dir)
                ):
                    patching.replace(args, overwrite_output_dir=True, **{CLAIMED: True})

    patching.wrap(arguments_class, __post_init__=post_init)


def _has_checkpoints(output_dir: Path) -> bool:
    return any(map(run_records.finished, [output_dir, *_calls.earlier_folders(output_dir)]))


def _patch_search(adapter: TrainerAdapter, get_last_checkpoint: Callable[..., str | None]) -> None:
    """Scripts skip their pretrained weights if it finds a checkpoint, so it must find no unfinished one."""

    def search(
        upstream: Callable[..., str | None], /, folder: Any, *arguments: Any, **named: Any
    ) -> str | None:
        output_dir = scratch.origin_of(storage.as_path(folder))
        if is_local(output_dir) and not storage.exists(output_dir / run_records.FOLDER):
            return upstream(folder, *arguments, **named)
        folders = _calls.earlier_folders(output_dir) or [output_dir]
        return next(
            (os.fspath(entry.folder) for other in folders for entry in run_records.finished(other)), None
        )

    wrapped = patching.around(get_last_checkpoint, search)
    for name, module in list(sys.modules.items()):
        is_library = name.startswith(f"{adapter.package}.") and module is not None
        if is_library and vars(module).get("get_last_checkpoint") is get_last_checkpoint:
            patching.replace(module, get_last_checkpoint=wrapped)
