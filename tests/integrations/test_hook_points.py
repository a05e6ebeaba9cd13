"""The table of hook points, against the library and against what an attached run replaces."""

import pkgutil
import sys
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx._util import patching
from paddle_ucx.integrations.hook_points import HOOK_POINTS
from tests.integrations.runs import FORMERS, LIBRARY, Job, Rotating, build_model, library

SHORT = Job({"max_steps": 2})
OUR_CODE, LIBRARY_CODE = (str(Path(import_module(name).__file__).parent) for name in ("paddle_ucx", LIBRARY))


def kind_of(owner):
    return owner if isinstance(owner, type) else type(owner)


def module_of(owner):
    return owner.__name__ if isinstance(owner, ModuleType) else kind_of(owner).__module__


def is_listed(owner, name):
    def owns(path):
        if path == "peft":
            return module_of(owner).startswith(f"{LIBRARY}.peft")
        listed = pkgutil.resolve_name(path if path.partition(".")[0] == "paddle" else f"{LIBRARY}.{path}")
        return (
            issubclass(kind_of(owner), listed) if isinstance(listed, type) else isinstance(owner, ModuleType)
        )

    return any(
        point.name == name and point.patched != "never" and owns(path)
        for path, points in HOOK_POINTS.items()
        for point in points
    )


def is_our_code(value):
    while isinstance(value, partial | classmethod | staticmethod):
        value = value.func if isinstance(value, partial) else value.__func__
    return type(value).__name__ in ("function", "method") and value.__code__.co_filename.startswith(OUR_CODE)


class Replacements:
    """The attributes that we replace, seen in two ways, since either alone would miss some.

    One is our patching tool. The other is a search for our code in the trainer's objects and their classes,
    whenever we call the library.
    """

    def __init__(self):
        self.trainer, self.seen = None, {}

    @contextmanager
    def noted(self):
        def replace(original, owner, **attributes):
            # Paddle's patches have a table of their own.
            if module_of(owner).partition(".")[0] not in ("paddle", "paddle_ucx", *sys.stdlib_module_names):
                self.seen.update({(id(owner), name): owner for name in attributes})
            original(owner, **attributes)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(patching, "replace", partial(replace, patching.replace))
            sys.setprofile(self._on_call)
            try:
                yield
            finally:
                sys.setprofile(None)

    def _on_call(self, frame, event, _):
        is_library_call = event == "call" and frame.f_code.co_filename.startswith(LIBRARY_CODE)
        if is_library_call and frame.f_back.f_code.co_filename.startswith(OUR_CODE):
            self.search()

    def search(self):
        trainer = self.trainer
        if trainer is None:
            return
        loader, handler = trainer.callback_handler.train_dataloader, trainer.unified_checkpoint_handler
        objects = [trainer, trainer.callback_handler, trainer.args, trainer.model, trainer.optimizer]
        objects += [handler, handler.async_handler, loader, getattr(loader, "batch_sampler", None)]
        classes = {kind for member in objects for kind in type(member).__mro__}
        classes -= {paddle.optimizer.Optimizer, paddle.optimizer.AdamW}  # in the table of Paddle's patches
        modules = [
            sys.modules[f"{LIBRARY}.{name}"] for name in ("trainer.trainer", "transformers.model_utils")
        ]
        for owner in *objects, *classes, *modules:
            names = [name for name, value in getattr(owner, "__dict__", {}).items() if is_our_code(value)]
            self.seen.update({(id(owner), name): owner for name in names})

    def unlisted(self):
        return {
            (kind_of(owner).__name__, name)
            for (_, name), owner in self.seen.items()
            if not is_listed(owner, name)
        }


class Overriding(Rotating):
    def save_model(self, *arguments, **named):
        super().save_model(*arguments, **named)

    def _inner_training_loop(self, *arguments):
        return super()._inner_training_loop(*arguments)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "LoRA"])
def test_an_attached_run_replaces_only_what_the_table_lists(tmp_path, lora):
    job = Job({"max_steps": 2, "save_total_limit": 2}, model={"lora": lora}, kind=Overriding)
    replacements = Replacements()

    def attach(trainer):
        replacements.trainer = ucx.attach(trainer)

    with replacements.noted():
        job.run(attach, tmp_path, max_steps=1)
        trainer = job.run(attach, tmp_path, tmp_path / "checkpoint-1")
        trainer.save_model(str(tmp_path / "final"))
        options = {"load_checkpoint_format": "unified_checkpoint"} if FORMERS else {}
        with ucx.fast_loading():
            if lora:
                type(trainer.model).from_pretrained(build_model(), str(tmp_path / "final"))
            else:
                type(trainer.model).from_pretrained(str(tmp_path / "final"), **options)
    assert not replacements.unlisted()
    names = {name for _, name in replacements.seen}
    assert {"_maybe_log_save_evaluate", "load_unified_optimizer", "is_in_train", "load_state_dict"} <= names


def test_a_replacement_that_the_table_lacks_is_noticed(tmp_path):
    replacements = Replacements()
    replacements.trainer = trainer = SHORT.trainer(tmp_path)
    trainer.predict = partial(ucx.attach)
    with replacements.noted(), patching.replaced(trainer.args, seed=1):
        replacements.search()
    assert replacements.unlisted() == {("Recording", "predict"), ("TrainingArguments", "seed")}


def test_only_patches_for_good_outlast_train_and_attaching_twice_is_attaching_once(tmp_path):
    trainer = SHORT.trainer(tmp_path)
    ucx.attach(ucx.attach(trainer)).train()
    replacements = Replacements()
    replacements.trainer = trainer
    replacements.search()
    assert {name for _, name in replacements.seen} == {"train", "save_model", "_save_checkpoint"}
    assert ucx.latest(tmp_path) == tmp_path / "checkpoint-2"


@pytest.mark.parametrize(
    ("name", "method"),
    [("_load_rng_state", lambda self, folder, strict: None), ("_save_checkpoint", lambda self, model: None)],
    ids=["other parameters", "other code"],
)
def test_a_hook_point_that_has_changed_fails_at_attach(tmp_path, monkeypatch, name, method):
    trainer = SHORT.trainer(tmp_path)
    monkeypatch.setattr(library.Trainer, name, method)
    with pytest.raises(ucx.TrainerError, match=f"Trainer.{name} is not as in"):
        ucx.attach(trainer)
