"""What a trainer's rotation deletes, and the best checkpoint."""

import os
import shutil
from dataclasses import replace

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint import manifest
from tests.integrations.matrices import slow_except
from tests.integrations.runs import DEFAULT_FORMAT, FORMERS, Job, Rotating, build_model, checkpoints, library
from tests.samples import assert_same
from tests.state.jobs import flip_bit, weights

pytestmark = pytest.mark.mainly_paddlenlp

JOB = Job({"max_steps": 4, "save_total_limit": 2}, kind=Rotating)


def steps_in(output):
    return [int(name.removeprefix("checkpoint-")) for name in checkpoints(output)]


@pytest.mark.also_paddleformers
def test_incomplete_checkpoints_go_first_and_copies_never(tmp_path):
    JOB.ours(tmp_path, max_steps=2)
    copies = ["checkpoint-02", "checkpoint-2-old", "checkpoint-best"]
    for name in copies:
        shutil.copytree(tmp_path / "checkpoint-2", tmp_path / name)
    (tmp_path / "checkpoint-50").mkdir()
    JOB.ours(tmp_path, tmp_path / "checkpoint-2", max_steps=3)
    assert checkpoints(tmp_path) == sorted([*copies, "checkpoint-2", "checkpoint-3"])


def test_nothing_is_deleted_for_a_save_that_fails(tmp_path, monkeypatch):
    JOB.ours(tmp_path, max_steps=1)
    monkeypatch.setattr(manifest, "encode", lambda listed: os.close(-1))
    with pytest.raises(ucx.CheckpointError, match="storage failed"):
        JOB.ours(tmp_path, True, save_total_limit=1)
    assert steps_in(tmp_path) == [1]


def test_a_run_that_starts_anew_by_mistake_does_not_rotate_the_old_one_away(tmp_path):
    JOB.ours(tmp_path, max_steps=6)
    JOB.ours(tmp_path, max_steps=3)
    JOB.ours(tmp_path, True, max_steps=4)
    assert steps_in(tmp_path) == [3, 4, 5, 6]


def test_a_rollback_rotates_the_abandoned_run_first(tmp_path):
    JOB.ours(tmp_path, save_total_limit=None)
    JOB.ours(tmp_path, tmp_path / "checkpoint-1", max_steps=2)
    assert steps_in(tmp_path) == [1, 2]


class Diverging(library.TrainerCallback):
    def __init__(self, what, value):
        self.what, self.value = what, value

    def on_step_end(self, args, state, control, model, optimizer, **others):
        if state.global_step >= 3:
            tensors = (
                model.parameters()
                if self.what == "weight"
                else [*optimizer._accumulators["moment2"].values()]
            )
            tensors[0].set_value(paddle.full_like(tensors[0], self.value))


@pytest.mark.parametrize(("what", "value"), [("weight", float("nan")), ("moment", float("inf"))])
@pytest.mark.parametrize("limit", slow_except([1, 2], 1))
def test_a_run_that_has_diverged_keeps_its_last_finite_checkpoint(tmp_path, what, value, limit):
    JOB.ours(tmp_path, callbacks=[Diverging(what, value)], save_total_limit=limit)
    JOB.ours(tmp_path, True, max_steps=5, save_total_limit=limit)
    assert steps_in(tmp_path) == [2, 5]


def test_also_if_only_its_weights_are_left(tmp_path):
    JOB.ours(tmp_path, callbacks=[Diverging("weight", float("nan"))], max_steps=3)
    for path in tmp_path.glob("checkpoint-2/optimizer*"):
        path.unlink()
    JOB.ours(tmp_path, True)
    assert steps_in(tmp_path) == [2, 4]


def test_a_subclass_keeps_its_own_policy_within_those_bounds(tmp_path):
    class KeepingOdd(Rotating):
        def _rotate_checkpoints(self, use_mtime=False, output_dir=None):
            for path in self._sorted_checkpoints(use_mtime=use_mtime, output_dir=output_dir)[:-1]:
                if path[-1] not in "13579":
                    shutil.rmtree(path)

    (tmp_path / "checkpoint-best").mkdir()
    replace(JOB, kind=KeepingOdd).ours(tmp_path, max_steps=5)
    assert checkpoints(tmp_path) == ["checkpoint-1", "checkpoint-3", "checkpoint-5", "checkpoint-best"]


class BestAtFirst(Rotating):
    offset = 0  # a metric may be an integer

    def evaluate(self, *arguments, **named):
        metrics = {"eval_loss": self.state.global_step + self.offset}
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


BEST = {"evaluation_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
BEST |= {"metric_for_best_model": "loss", "greater_is_better": False, "save_total_limit": 1}
WITH_BEST = Job(BEST | {"max_steps": 4}, kind=BestAtFirst)


@pytest.mark.parametrize("move", [os.rename, shutil.copytree])
def test_the_best_checkpoint_is_found_in_a_folder_that_has_moved(tmp_path, move):
    WITH_BEST.ours(tmp_path / "old", max_steps=2)
    move(tmp_path / "old", tmp_path / "new")
    trainer, best = WITH_BEST.ours(tmp_path / "new", True), tmp_path / "new" / "checkpoint-1"
    assert trainer.state.best_model_checkpoint == str(best)
    assert steps_in(tmp_path / "new") == [1, 4]
    ucx.load_into(expected := build_model(), best)
    assert_same(trainer.model.state_dict(), weights(expected))


def replace_by_another_runs(folder):
    shutil.rmtree(folder)
    other = replace(WITH_BEST, kind=type("Other", (BestAtFirst,), {"offset": 0.5}))
    other.ours(folder.parent / "other", max_steps=1)
    (folder.parent / "other" / folder.name).rename(folder)


@pytest.mark.parametrize(
    "lose",
    [shutil.rmtree, lambda folder: flip_bit(next(folder.glob("model-*")), 90_000), replace_by_another_runs],
)
def test_a_best_checkpoint_that_is_gone_stops_the_job_before_it_trains(tmp_path, lose):
    WITH_BEST.ours(tmp_path, max_steps=2)
    lose(tmp_path / "checkpoint-1")
    trainer = ucx.attach(WITH_BEST.trainer(tmp_path))
    with pytest.raises(ucx.CheckpointError, match=r"load_best_model_at_end needs.*missing_best_checkpoint"):
        trainer.train(resume_from_checkpoint=True)
    assert trainer.losses == []
    trainer = WITH_BEST.ours(tmp_path, True, allow="missing_best_checkpoint")
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-3")


if not FORMERS:

    def test_a_pickled_best_model_is_checked(tmp_path):
        class Spoiling(library.TrainerCallback):
            def on_epoch_end(self, *arguments, **named):
                flip_bit(tmp_path / "checkpoint-1" / "model_state.pdparams", 20_000)

        with pytest.raises(ucx.CheckpointError, match=r"model_state\.pdparams.*checksum"):
            WITH_BEST.ours(tmp_path, callbacks=[Spoiling()], max_steps=2, **DEFAULT_FORMAT)
