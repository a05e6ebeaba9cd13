"""The state that an attached trainer is given or finds, and its rates."""

import json
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle.incubate import LookAhead
from paddle.optimizer import AdamW, RMSProp, lr

import paddle_ucx as ucx
from paddle_ucx.cli import main
from tests.integrations import layouts
from tests.integrations.counting import Preempted
from tests.integrations.layouts import MAIN, TENSOR, on_layouts
from tests.integrations.matrices import MAIN_FORMAT, slow_except
from tests.integrations.runs import (
    BEST,
    FORMATS,
    FORMERS,
    FirstIsBest,
    Job,
    Recording,
    Samples,
    assert_continues,
    build_model,
    library,
    models,
)
from tests.integrations.stateful import Distilling, assert_same_others
from tests.launching import runs_on
from tests.samples import DATA, assert_same
from tests.state.jobs import Holder, weights
from tests.state.layouts import in_one_process

pytestmark = pytest.mark.mainly_paddlenlp
SHORT = {"max_steps": 4, "save_steps": 2}
WRITERS = FORMATS | {"async": {"unified_checkpoint_config": "async_save"}}
each_format = pytest.mark.parametrize("name", slow_except(FORMATS, MAIN_FORMAT))


def resumed_from(job, output, step=2, **arguments):
    return job.ours(output / "resumed", output / f"checkpoint-{step}", save_strategy="no", **arguments)


@pytest.mark.also_paddleformers
@pytest.mark.parametrize("name", slow_except(WRITERS, MAIN_FORMAT))
def test_callbacks_other_parameters_and_a_changing_model_resume(tmp_path, name):
    job = Job(SHORT | WRITERS[name] | {"max_steps": 6}, kind=Distilling)
    uninterrupted = job.ours(tmp_path)
    second = job.ours(tmp_path / "second", tmp_path / "checkpoint-2")
    for step, resumed in (2, second), (4, resumed_from(job, tmp_path / "second", 4)):
        assert_continues(resumed, uninterrupted, step)
        assert_same_others(resumed, uninterrupted)
    stored = ucx.load(tmp_path / "checkpoint-2" / "ucx_state" / "rank00000.safetensors")
    assert "@trainer.teacher" in (names := {key.partition("/")[0] for key in stored})
    assert "@trainer.reference" not in names
    assert main(["verify", str(tmp_path / "checkpoint-2")]) == 0


@on_layouts(MAIN)
@each_format
def test_they_resume_on_several_ranks(tmp_path, current_job, name):
    job = Job(SHORT | FORMATS[name] | layouts.ARGUMENTS[current_job.arguments["layout"]], kind=Distilling)
    uninterrupted = job.ours(tmp_path)
    assert_continues(resumed := resumed_from(job, tmp_path), uninterrupted, 2)
    assert_same_others(resumed, uninterrupted)


def join_the_teacher(output):
    with pytest.warns(RuntimeWarning, match="world size changed"):
        resumed = resumed_from(Job(SHORT, kind=Distilling), output, 4, allow="per_rank_state")
    shards = [np.load(output / f"rank{rank}.npz") for rank in range(2)]
    for key, whole in resumed.other_tensors().items():
        axes = np.flatnonzero(np.array(whole.shape) != shards[0][key].shape)
        assert_same(
            whole, np.concatenate([shard[key] for shard in shards], axes[0]) if len(axes) else shards[0][key]
        )


if not FORMERS:

    @runs_on(slow=[TENSOR])
    def test_a_tensor_parallel_teacher_and_average_resume_in_one_process(tmp_path):
        trained = Job(SHORT | layouts.ARGUMENTS["tensor"], kind=Distilling).ours(tmp_path)
        np.savez(tmp_path / f"rank{paddle.distributed.get_rank()}", **trained.other_tensors())
        in_one_process(join_the_teacher, tmp_path)


def attached(job, output, resume=None, change=lambda trainer: None, **options):
    return job.run(lambda trainer: (change(trainer), ucx.attach(trainer, **options)), output, resume)


def test_a_model_that_was_left_out_must_be_the_same_and_one_that_was_saved_be_there(tmp_path):
    job = Job(SHORT, kind=Distilling)
    job.ours(tmp_path)
    resume = partial(attached, job, tmp_path / "resumed", tmp_path / "checkpoint-2")
    changes = {
        "frozen_weights": lambda trainer: trainer.reference.parameters()[0].set_value(
            trainer.teacher.parameters()[0]
        ),
        "unused_state": lambda trainer: (
            trainer.remove_callback(trainer.following),
            setattr(trainer, "other_name", vars(trainer).pop("teacher")),
            setattr(trainer, "compute_loss", partial(Recording.compute_loss, trainer)),
        ),
    }
    for word, change in changes.items():
        with pytest.raises(ucx.CheckpointError, match=rf"'@trainer.(reference|teacher)'.*allow=\['{word}'\]"):
            resume(change)
        assert len(resume(change, allow=word).losses) == 2


def test_a_reference_that_is_set_from_the_model_when_training_begins_is_saved(tmp_path):
    class Copying(library.TrainerCallback):
        def __init__(self):
            self.reference = build_model()

        def on_train_begin(self, args, state, control, model, **others):
            self.reference.set_state_dict(model.state_dict())

    first, second = Copying(), Copying()
    Job(SHORT).ours(tmp_path, callbacks=[first])
    resumed_from(Job(SHORT), tmp_path, callbacks=[second])
    assert_same(second.reference.state_dict(), weights(first.reference))


class Counting(library.TrainerCallback, Holder):
    def __init__(self, stride=1):
        self.stride, self.state = stride, 0

    def on_step_end(self, args, state, control, **others):
        self.state += self.stride


class Other(Counting):
    pass


def test_callbacks_are_matched_by_what_they_are(tmp_path, caplog):
    Job(SHORT).ours(tmp_path, callbacks=[Counting(1), Counting(10), Counting(100), Other(5)])
    callbacks = [type("New", (Counting,), {})(1), Counting(100), Counting(1)]
    resumed_from(Job(SHORT), tmp_path, callbacks=callbacks)
    assert [callback.state for callback in callbacks] == [2, 400, 4]
    assert "has state for '@Counting#1', '@Other#0', which this job lacks" in caplog.text
    resumed_from(
        Job(SHORT), tmp_path, callbacks=(callbacks := [Counting(7), Counting(1), Counting(10), Counting(100)])
    )
    assert [callback.state for callback in callbacks] == [14, 4, 40, 400]


class Delegating(library.TrainerCallback):
    """Without a helper, it makes one at the first step."""

    def __init__(self, helper=None):
        self.helper = helper

    def on_step_end(self, *arguments, **others):
        self.helper = self.helper or Counting()
        self.helper.on_step_end(*arguments)


def test_callbacks_are_matched_by_their_helpers_which_must_exist_in_time(tmp_path):
    Job(SHORT).ours(tmp_path, callbacks=[Delegating(Counting(10))])
    callbacks = [Delegating(Counting(1)), Delegating(Counting(10))]
    resumed_from(Job(SHORT), tmp_path, callbacks=callbacks)
    assert [callback.helper.state for callback in callbacks] == [2, 40]
    with pytest.raises(ucx.CheckpointError, match=r"'@Delegating#0.helper'.*unused_state"):
        resumed_from(Job(SHORT), tmp_path, callbacks=[Delegating()])


class Around(paddle.nn.Layer):
    """A layer whose only weights are the model's, and whose state is something else."""

    def __init__(self, model):
        super().__init__()
        self.model, self.shadow = model, [weight.detach().clone() for weight in model.parameters()]

    def state_dict(self):
        return {"shadow": self.shadow}

    def set_state_dict(self, state):
        self.shadow = state["shadow"]


class Nesting(library.TrainerCallback):
    def on_train_begin(self, args, state, control, model, **others):
        self.around, self.tools = Around(model), SimpleNamespace(counting=Counting())
        self.tools.copies, self.tools.updates = Around(model).shadow, 0

    def on_step_end(self, *arguments, model, **others):
        self.tools.counting.on_step_end(*arguments)
        self.tools.copies = [copy + 1 for copy in self.tools.copies]
        self.around.shadow = list(
            map(paddle.add, self.around.shadow, map(paddle.Tensor.detach, model.parameters()))
        )


def test_helpers_of_other_shapes_are_found_or_warned_of(tmp_path, caplog):
    Job(SHORT).ours(tmp_path, callbacks=[first := Nesting()])
    assert caplog.text.count("No checkpoint has") == caplog.text.count("@Nesting#0.tools.updates") == 1
    resumed_from(Job(SHORT), tmp_path, callbacks=[second := Nesting()])
    assert second.tools.counting.state == 4
    assert all(map(np.array_equal, second.around.shadow, first.around.shadow))
    assert all(map(np.array_equal, second.tools.copies, first.tools.copies))


def test_copies_of_the_weights_that_are_made_at_the_first_step_come_back(tmp_path):
    class Summing(library.TrainerCallback):
        sums = None

        def on_step_end(self, *_, model, **__):
            before = self.sums or [0] * len(model.parameters())
            self.sums = [
                held + weight.detach() for held, weight in zip(before, model.parameters(), strict=True)
            ]

    Job(SHORT).ours(tmp_path, callbacks=[first := Summing()])
    resumed_from(Job(SHORT), tmp_path, callbacks=[second := Summing()])
    assert all(map(np.array_equal, second.sums, first.sums))


class Adversary:
    def __init__(self):
        self.net = paddle.nn.Linear(4, 1, weight_attr="adversary.w", bias_attr=False)
        self.optimizer = AdamW(0.1, parameters=self.net.parameters())


class Helped(Recording):
    """It counts by a state dict of its own, and its helper has none."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.calls, self.adversary = 0, Adversary()

    def training_step(self, model, inputs):
        self.calls += 1
        (self.adversary.net(paddle.ones([4])) - self.calls).square().sum().backward()
        self.adversary.optimizer.step()
        self.adversary.optimizer.clear_grad()
        return super().training_step(model, inputs)

    def state_dict(self):
        return {"calls": self.calls}

    def set_state_dict(self, state):
        self.calls = state["calls"]


class CountingWithLayer(Counting):
    def __init__(self):
        super().__init__()
        self.layer = paddle.nn.LayerNorm(2, bias_attr=False)

    def on_step_end(self, *arguments, **others):
        self.layer.weight.set_value(self.layer.weight + 1)


def test_a_trainers_own_state_its_helpers_and_what_a_state_dict_leaves_out_come_back(tmp_path):
    job = Job(SHORT, kind=Helped)
    whole = job.ours(tmp_path, callbacks=[CountingWithLayer()])
    resumed = resumed_from(job, tmp_path, callbacks=[callback := CountingWithLayer()])
    assert (resumed.calls, callback.layer.weight.tolist()) == (4, [5, 5])
    assert_same(resumed.adversary.net.state_dict(), weights(whole.adversary.net))


class CountingEvent(library.TrainerCallback, Holder):
    def __init__(self, event):
        self.state = 0
        setattr(self, event, lambda *_, **__: self.set_state_dict(self.state + 1))


@pytest.mark.also_paddleformers
def test_state_that_on_save_changes_is_in_that_checkpoint(tmp_path):
    Job(SHORT).ours(tmp_path, callbacks=[CountingEvent("on_save")])
    resumed_from(Job(SHORT), tmp_path, callbacks=[counting := CountingEvent("on_save")])
    assert counting.state == 1
    assert main(["verify", str(tmp_path / "checkpoint-2")]) == 0


@pytest.mark.parametrize("event", ["on_epoch_end", "on_step_begin", "on_substep_end"])
def test_events_that_a_stop_within_a_step_repeats_count_once(tmp_path, event):
    job = Job({"max_steps": 3, "save_steps": 100, "gradient_accumulation_steps": 2})
    job.ours(tmp_path / "whole", callbacks=[whole := CountingEvent(event)])
    job.ours(tmp_path, callbacks=[CountingEvent(event), Preempted(1, "on_substep_end")])
    job.ours(tmp_path, True, callbacks=[resumed := CountingEvent(event)])
    assert resumed.state == whole.state


class Renewing(Recording):
    """It renews its reference as the libraries' DPO trainers do."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.ref_model, self.train_step_count = build_model(self.args, 1), 0

    def compute_loss(self, model, inputs):
        if self.train_step_count and self.train_step_count % 3 == 0:
            self.ref_model.set_state_dict(self.model.state_dict())
        self.train_step_count += 1
        return super().compute_loss(model, inputs)


def test_a_reference_model_is_renewed_at_the_same_steps(tmp_path):
    job = Job(SHORT, kind=Renewing)
    expected = weights(job.ours(tmp_path).ref_model)
    assert_same(resumed_from(job, tmp_path).ref_model.state_dict(), expected)


def test_the_patience_of_early_stopping_comes_back(tmp_path):
    job = Job(BEST | {"save_steps": 2, "max_steps": 12})
    for output, resume in ("whole", None), ("resumed", tmp_path / "whole" / "checkpoint-4"):
        trainer = job.ours(
            tmp_path / output, resume, callbacks=[FirstIsBest(), library.EarlyStoppingCallback(2)]
        )
        assert trainer.state.global_step == 6


def test_given_objects_must_match_the_saved_ones(tmp_path):
    job, held = Job(SHORT), Holder()
    attached(job, tmp_path, state={"mine": Holder((1, np.float32(2)))})
    for word, state in {"unused_state": {}, "missing_state": {"mine": held, "new": Holder()}}.items():
        with pytest.raises(ucx.CheckpointError, match=rf"allow=\['{word}'\] to attach"):
            attached(job, tmp_path, True, state=state)
    assert held.state is None
    attached(job, tmp_path, True, state={"mine": held})
    assert held.state == (1, 2)
    attached(
        replace(job, arguments=SHORT | {"ignore_load_lr_and_optim": True}),
        tmp_path / "anew",
        tmp_path / "checkpoint-2",
    )


def test_state_that_cannot_be_saved_costs_no_checkpoint(tmp_path, caplog):
    (callback := Counting()).state_dict = lambda: {"lock": print}
    Job(SHORT).ours(tmp_path, callbacks=[callback])
    assert "The checkpoint lacks the state of @Counting#0" in caplog.text
    with pytest.raises(ucx.CheckpointError, match=r"could not be saved.*missing_state"):
        resumed_from(Job(SHORT), tmp_path, callbacks=[Counting()])
    assert resumed_from(Job(SHORT), tmp_path, callbacks=[Counting()], allow="missing_state").losses


@pytest.mark.also_paddleformers
def test_from_pretrained_reads_a_folder_with_objects(tmp_path):
    model = build_model()
    state = {"twin": build_model(seed=8), "counts": Holder(paddle.ones([2], "complex64"))}
    ucx.save(tmp_path / "c", model, state=state)
    options = {"_attn_implementation": "eager"} if FORMERS else {}
    loaded = getattr(models, type(model).__name__).from_pretrained(str(tmp_path / "c"), **options)
    assert_same(loaded.state_dict(), weights(model))


class Rated(Recording):
    """It notes each step's rates, and makes its optimizer with `make`."""

    def __init__(self, make=None, **arguments):
        super().__init__(**arguments)
        self.make, self.rates = make, []

    def create_optimizer(self, lr_scheduler=None):
        if self.make:
            self.optimizer = self.make(self)
        return super().create_optimizer(lr_scheduler)

    def training_step(self, model, inputs):
        self.rates.append(
            (self.optimizer.get_lr(), self.model.parameters()[0].optimize_attr["learning_rate"])
        )
        return super().training_step(model, inputs)


def with_optimizer(make):
    return partial(Rated, lambda trainer: make(trainer.lr_scheduler, parameters=trainer.model.parameters()))


def with_scheduler(make):
    def optimizer(trainer):
        trainer.lr_scheduler = make()
        return AdamW(trainer.lr_scheduler, parameters=trainer.model.parameters())

    return partial(Rated, optimizer)


@pytest.mark.also_paddleformers
@each_format
@pytest.mark.parametrize("make", [RMSProp, lambda *rate, **named: LookAhead(AdamW(*rate, **named), k=3)])
def test_optimizers_whose_state_the_libraries_cannot_write(tmp_path, name, make):
    job = Job(SHORT | FORMATS[name] | {"max_steps": 5}, kind=with_optimizer(make))
    uninterrupted = job.ours(tmp_path)
    assert_continues(resumed_from(job, tmp_path), uninterrupted, 2)


CHANGES = {
    "max_steps": ({"max_steps": 6}, Rated),
    "rate": ({"learning_rate": 0.001}, Rated),
    "warm-up": ({"warmup_steps": 3}, Rated),
    "type": ({"lr_scheduler_type": "cosine"}, Rated),
    "class": ({}, with_scheduler(lambda: lr.LinearWarmup(lr.CosineAnnealingDecay(0.02, 9), 1, 0, 0.02))),
    "constant": ({}, with_optimizer(lambda scheduler, parameters: AdamW(0.003, parameters=parameters))),
}


@pytest.mark.also_paddleformers
@each_format
def test_a_changed_schedule_applies_from_the_first_step(tmp_path, caplog, name):
    saved = Job(SHORT | FORMATS[name], kind=Rated)
    saved.ours(tmp_path / "ours")
    saved.upstream(tmp_path / "upstream")
    resumed_from(saved, tmp_path / "ours")
    resumed_from(saved, tmp_path / "upstream")
    assert "This job's schedule" not in caplog.text
    for change, (arguments, kind) in CHANGES.items():
        job = Job(saved.arguments | arguments, kind=kind)
        expected = job.ours(tmp_path / "unused", save_strategy="no").rates[2:]
        for writer in "ours", "upstream":
            assert resumed_from(job, tmp_path / writer).rates == expected, (change, writer)
    assert "This job's schedule has other values of 'base_lr'" in caplog.text


@pytest.mark.also_paddleformers
@each_format
def test_a_constant_rate_becomes_a_schedule_and_a_group_gets_another_rate(tmp_path, name):
    def job(rate, factor):
        def make(scheduler, parameters):
            groups = [{"params": parameters[:2], "learning_rate": factor}, {"params": parameters[2:]}]
            return AdamW(rate or scheduler, parameters=groups)

        return Job(SHORT | FORMATS[name], kind=with_optimizer(make))

    uninterrupted = job(0.003, 0.5).ours(tmp_path)
    assert_continues(resumed_from(job(0.003, 0.5), tmp_path), uninterrupted, 2)
    for changed in job(None, 0.25), replace(job(None, 1), kind=CHANGES["class"][1]):
        expected = changed.ours(tmp_path / "unused", save_strategy="no").rates[2:]
        assert resumed_from(changed, tmp_path).rates == expected


class Lowering(library.TrainerCallback):
    """It sets a parameter's rate up as the script's, and halves that and the optimizer's in the run."""

    def __init__(self, factor=2.0):
        self.factor = factor

    def on_train_begin(self, args, state, control, model, **others):
        model.parameters()[0].optimize_attr["learning_rate"] *= self.factor

    def on_step_end(self, args, state, control, model, optimizer, **others):
        if state.global_step == 1:
            model.parameters()[0].optimize_attr["learning_rate"] /= 4
            if isinstance(scheduler := self.trainer.optimizer._learning_rate, float):
                self.trainer.optimizer.set_lr(scheduler / 2)
            else:
                scheduler.base_lr /= 2


@pytest.mark.parametrize("kind", [Rated, CHANGES["constant"][1]])
def test_rates_that_a_callback_has_changed_come_back(tmp_path, kind):
    def run(output, resume=None, factor=2.0):
        def add(trainer):
            trainer.add_callback(callback := Lowering(factor))
            callback.trainer = trainer

        return attached(Job(SHORT, kind=kind), output, resume, add)

    uninterrupted = run(tmp_path)
    resumed = run(tmp_path / "resumed", tmp_path / "checkpoint-2")
    assert resumed.rates == uninterrupted.rates[2:]
    assert_continues(resumed, uninterrupted, 2)
    assert run(tmp_path / "changed", tmp_path / "checkpoint-2", 3.0).rates[0] == (resumed.rates[0][0], 3.0)
    assert run(tmp_path / "plain", tmp_path / "checkpoint-2", 1.0).rates[0][1] == 0.25


@pytest.mark.also_paddleformers
@each_format
def test_the_weights_alone_load_beside_other_parameters(tmp_path, name):
    job, best = Job(SHORT | FORMATS[name], kind=Distilling), FirstIsBest()
    best.assert_loaded(job.ours(tmp_path, callbacks=[best], **BEST))
    anew = resumed_from(job, tmp_path, ignore_load_lr_and_optim=True)
    assert anew.averaging.average.updates == len(anew.losses)


def test_a_second_call_of_train_rolls_everything_back(tmp_path):
    with paddle.utils.unique_name.guard():
        trainer = ucx.attach(Job(SHORT, Samples, kind=Distilling).trainer(tmp_path))
        trainer.train()
        losses, others = trainer.losses[2:], trainer.other_tensors()
        trainer.train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    assert trainer.losses[4:] == losses
    assert_same(trainer.other_tensors(), others)


@pytest.mark.skipif(FORMERS, reason="PaddleNLP wrote it")
def test_version_2_of_the_training_state_still_resumes(tmp_path):
    folder = shutil.copytree(DATA / "trainers" / "state-v2", tmp_path / "sample")
    # Another processor may round the reference's random weights differently.
    resumed = resumed_from(Job(SHORT, kind=Distilling), folder, allow="frozen_weights")
    expected = json.loads((folder / "next_losses.json").read_text())
    np.testing.assert_allclose(
        [*(loss for _, loss in resumed.losses), *resumed.averaging.sums], expected, 1e-4
    )
