"""`attach(trainer, background=True)`."""

import os
import re
import threading
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest
import safetensors
from paddle.distributed import get_rank

import paddle_ucx as ucx
from paddle_ucx import storage
from paddle_ucx._util import host_memory
from paddle_ucx.checkpoint import filenames, manifest
from paddle_ucx.state import in_flight
from tests.integrations import layouts
from tests.integrations.layouts import MAIN, TENSOR, on_layouts
from tests.integrations.matrices import MAIN_FORMAT, slow_except
from tests.integrations.runs import (
    BEST,
    FORMATS,
    FORMERS,
    FirstIsBest,
    Job,
    Rotating,
    Samples,
    assert_continues,
    checkpoints,
    library,
)
from tests.integrations.test_writers import assert_covers_everything
from tests.samples import assert_same
from tests.state.jobs import Average, weights
from tests.state.saving import buffered_bytes, copying_held, small_tensors_overlapped, writing_held
from tests.state.test_background import FULL

NAMES = "StructuredToParameterName@@"


def at(**actions):
    """A callback. Each action gets the step."""

    def method(action):
        def act(self, args, state, control, **others):
            action(state.global_step)

        return act

    methods = {event: method(action) for event, action in actions.items()}
    return type("Acting", (library.TrainerCallback,), methods)()


def train(job, output, resume=None, callbacks=(), state=lambda trainer: None, background=True, **arguments):
    def prepare(trainer):
        for callback in callbacks:
            trainer.add_callback(callback)
        ucx.attach(trainer, state(trainer), background=background)

    with small_tensors_overlapped():
        return job.run(prepare, output, resume, **arguments)


def contents(path):
    """As the library reads it."""

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(member) for key, member in value.items()}
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value

    if ".safetensors" not in path.name:
        state = plain(paddle.load(str(path), return_numpy=True, keep_name_table=True))
        # The names of temporary tensors are numbered through the process.
        names = {key: re.sub(r"generated_tensor_\d+", "", name) for key, name in state.pop(NAMES, {}).items()}
        return state, names
    with safetensors.safe_open(path, "np") as file:
        return file.metadata(), dict(safetensors.deserialize(path.read_bytes()))


def assert_writes_the_librarys_files(job, output):
    """While the save of step 1 waits, step 2 changes all tensors."""
    held, created, create = writing_held(), set(), storage.create

    def note(path, size=None):
        created.add(path.name if threading.current_thread().name == "ucx-save" else None)
        return create(path, size)

    def after_step(step):
        if step == 1:
            held.__enter__()
        elif step == 2:
            assert (output / "ours" / "checkpoint-1" / "ucx_unfinished").exists()
            held.__exit__(None, None, None)

    expected = job.ours(output / "library", max_steps=3)
    with mock.patch.object(storage, "create", note):
        assert_continues(
            train(job, output / "ours", None, [at(on_step_end=after_step)], max_steps=3), expected, 0
        )
    ours, theirs = (manifest.read(output / name / "checkpoint-1") for name in ("ours", "library"))
    assert (ours.files.keys(), ours.job, ours.parts) == (theirs.files.keys(), theirs.job, theirs.parts)
    assert ours.commit.finite
    assert_covers_everything(ours.folder)
    with_tensors = [
        name for name in ours.files if filenames.has_tensors(name) and ours.files[name].size > 2000
    ]
    with_tensors = [name for name in with_tensors if not name.endswith((".json", ".metadata"))]
    assert get_rank() or created & {Path(name).name for name in with_tensors}
    for name in with_tensors:
        assert contents(ours.folder / name) == contents(theirs.folder / name), name
    assert_continues(train(job, output / "resumed", ours.folder, max_steps=3), expected, 1)
    assert buffered_bytes() == 0
    return ours.folder


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("lora", slow_except([False, True], False))
def test_the_files_are_the_librarys_and_it_resumes_from_them_alone(tmp_path, name, lora):
    job = Job(FORMATS[name], model={"lora": lora})
    folder = assert_writes_the_librarys_files(job, tmp_path)
    if not (FORMERS and name == "default"):  # in one process it cannot resume its own flex_checkpoint either
        alone = [
            job.upstream(tmp_path / "alone", source, max_steps=3)
            for source in (folder, tmp_path / "library" / folder.name)
        ]
        assert_continues(*alone, 1)


@on_layouts(*([MAIN] if FORMERS else [MAIN, TENSOR]))
@pytest.mark.parametrize("name", slow_except([*FORMATS, "async_save"], MAIN_FORMAT))
def test_so_are_those_of_several_ranks(tmp_path, current_job, name):
    arguments = FORMATS.get(
        name, {"unified_checkpoint_config": name, "output_signal_dir": str(tmp_path / "signals")}
    )
    job = Job(layouts.ARGUMENTS[current_job.arguments["layout"]] | arguments, lambda: Samples(16))
    assert_writes_the_librarys_files(job, tmp_path)


def test_bfloat16_is_spelled_as_the_library_spells_it(tmp_path):
    class WithBuffer(Job):
        def trainer(self, *arguments, **named):
            trainer = super().trainer(*arguments, **named)
            trainer.model.register_buffer("scale", paddle.rand([40, 40]).astype("bfloat16"))
            return trainer

    assert_writes_the_librarys_files(WithBuffer(), tmp_path)


def test_the_next_pass_overlaps_the_copy_and_other_state_comes_along(tmp_path):
    def with_average(trainer):
        trainer.average = Average(trainer.model.parameters())
        trainer.add_callback(at(on_step_end=lambda step: trainer.average.update()))
        return {"average": trainer.average}

    job, held = Job({"max_steps": 3}), copying_held()
    holding = at(
        on_step_end=lambda step: step == 1 and held.__enter__(),
        on_optimizer_end=lambda step: step == 1 and held.__exit__(None, None, None),
    )
    whole = train(job, tmp_path, None, [holding], with_average)
    resumed = train(job, tmp_path / "resumed", tmp_path / "checkpoint-1", (), with_average)
    assert_continues(resumed, whole, 1)
    assert_same(dict(enumerate(resumed.average.shadow)), weights(dict(enumerate(whole.average.shadow))))


@pytest.mark.parametrize("name", slow_except(FORMATS, "default"))
def test_the_best_checkpoint_may_be_the_one_in_flight(tmp_path, name):
    job, best = Job(FORMATS[name] | BEST | {"max_steps": 2, "save_steps": 2}), FirstIsBest()
    held = writing_held()
    release = at(on_epoch_end=lambda _: threading.Timer(0.2, held.__exit__, [None] * 3).start())
    held.__enter__()
    assert_same(train(job, tmp_path, None, [best, release]).model.state_dict(), best.seen[0])


@on_layouts(MAIN)
def test_rotation_follows_the_commit_and_keeps_the_last_finite_one(tmp_path, current_job):
    def spoil(trainer):
        weight = trainer.model.parameters()[0]
        trainer.add_callback(at(on_step_end=lambda step: step == 3 and weight.set_value(weight / 0)))

    job = Job(layouts.ARGUMENTS[current_job.arguments["layout"]], lambda: Samples(16))
    train(job, tmp_path, state=spoil, max_steps=4, save_total_limit=1, logging_steps=100)
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-4"]


@on_layouts(MAIN)
def test_a_failure_stops_all_ranks_long_before_the_next_save(tmp_path, current_job):
    def fail(path, size=None):
        if threading.current_thread().name == "ucx-save" and not get_rank():
            raise FULL
        return create(path, size)

    job, create, steps = Job(layouts.ARGUMENTS[current_job.arguments["layout"]]), storage.create, []
    noting = at(on_step_begin=lambda step: (steps.append(step), in_flight.succeeds()))
    with mock.patch.object(storage, "create", fail), pytest.raises(ucx.CheckpointError, match="No space"):
        train(job, tmp_path, None, [noting], save_steps=4)
    assert steps[-1] in (3, 4)
    assert ucx.latest(tmp_path) is None


@pytest.mark.parametrize("reader", ["on_save", "_save_checkpoint"])
def test_code_that_follows_a_save_finds_a_complete_checkpoint(tmp_path, caplog, reader):
    seen = []

    class Reading(Rotating):
        def _save_checkpoint(self, *arguments, **named):
            super()._save_checkpoint(*arguments, **named)
            look()

    def look(*_):
        seen.append(any(name.endswith(".safetensors") for name in os.listdir(tmp_path / "checkpoint-1")))

    job = Job({"max_steps": 1})
    with writing_held():
        if reader == "on_save":
            train(job, tmp_path, None, [at(on_save=look)])
        else:
            train(replace(job, kind=Reading), tmp_path)
    assert seen == [True]
    assert f".{reader} may need the complete checkpoint" in caplog.text


@pytest.mark.parametrize("name", FORMATS)
def test_save_model_recognizes_its_own_weights_in_a_checkpoint(tmp_path, name):
    trainer = train(Job(FORMATS[name] | {"max_steps": 2}), tmp_path)
    trainer.save_model(str(tmp_path / "checkpoint-2"))
    with pytest.raises(ucx.CheckpointError, match="other weights than the model"):
        trainer.save_model(str(tmp_path / "checkpoint-1"))


def test_without_room_the_library_writes(tmp_path, caplog):
    job = Job({"max_steps": 2})
    with mock.patch.object(host_memory, "spare_bytes", return_value=0):
        whole = train(job, tmp_path)
    assert "no room for a snapshot" in caplog.text
    assert_continues(job.ours(tmp_path, tmp_path / "checkpoint-1"), whole, 1)
