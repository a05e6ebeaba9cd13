"""A resume runs the loop as a fresh one: what callbacks see of that, and loops that have been changed."""

import inspect
import sys
import textwrap

import paddle
import pytest

import paddle_ucx as ucx
from tests.integrations.runs import Job, Recording, Samples, Stream, assert_continues, library

SAVED_STEP = 6  # the middle of the second epoch
ARGUMENTS = {"max_steps": 10, "save_steps": SAVED_STEP}


def noisy():
    return Samples(8, "global")


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return Job(ARGUMENTS, noisy).ours(tmp_path_factory.mktemp("uninterrupted"))


def resume(uninterrupted, output, kind=Recording, data=noisy, **options):
    checkpoint = f"{uninterrupted.args.output_dir}/checkpoint-{SAVED_STEP}"
    return Job(ARGUMENTS, data, kind=kind).ours(output, checkpoint, **options)


class Events(library.TrainerCallback):
    """A callback that notes what each event shows it."""

    def __init__(self):
        self.seen, self.loaders = [], set()
        for event in "train_begin", "epoch_begin", "step_begin", "step_end", "epoch_end", "log", "train_end":
            setattr(self, f"on_{event}", lambda *_, event=event, **named: self.note(event, *_, **named))

    def note(self, event, args, state, control, train_dataloader, logs=None, **others):
        logged_epoch = logs and logs["progress_or_epoch"]
        self.seen.append((event, state.global_step, state.epoch, logged_epoch, state.num_train_epochs))
        self.loaders.add(train_dataloader)


class NotingEpochs(Recording):
    def get_train_dataloader(self):
        self.loader, self.epoch_numbers = super().get_train_dataloader(), {}
        return self.loader

    def _maybe_log_save_evaluate(self, tr_loss, model, epoch, *arguments, **named):
        self.epoch_numbers[self.state.global_step] = epoch
        return super()._maybe_log_save_evaluate(tr_loss, model, epoch, *arguments, **named)


@pytest.mark.parametrize("data", [noisy, lambda: Stream(noisy())], ids=["map-style", "iterable"])
def test_callbacks_and_logs_get_the_epochs_of_an_uninterrupted_run(tmp_path, data):
    job = Job(ARGUMENTS | {"logging_steps": 1, "skip_data_intervals": [[8, 8]]}, data, kind=NotingEpochs)
    before, after = Events(), Events()
    uninterrupted = job.ours(tmp_path, callbacks=[before])
    resumed = resume(uninterrupted, tmp_path, NotingEpochs, data, callbacks=[after], **job.arguments)

    def from_first_step(events):
        return events.seen[[seen[:2] for seen in events.seen].index(("step_begin", SAVED_STEP)) :]

    assert from_first_step(after) == from_first_step(before)
    assert after.seen[0] == ("train_begin", *from_first_step(before)[0][1:])
    assert resumed.epoch_numbers == {7: 1, 8: 1, 9: 2, 10: 2}
    assert after.loaders == {resumed.loader}
    assert type(resumed.loader).__module__ == "paddle.io.reader"


def edited_loop(old, new):
    """The library's loop, as a later release or a fork might have it."""
    source = textwrap.dedent(inspect.getsource(library.Trainer._inner_training_loop))
    assert old in source
    namespace = {}
    exec(source.replace(old, new), vars(sys.modules[library.Trainer.__module__]), namespace)
    return namespace["_inner_training_loop"]


@pytest.fixture(params=["in the library", "in a subclass"])
def with_loop(request, monkeypatch):
    """A function that gives a trainer class with an edited loop."""

    def edit(old, new):
        if request.param == "in a subclass":
            return type("Fork", (Recording,), {"_inner_training_loop": edited_loop(old, new)})
        monkeypatch.setattr(library.Trainer, "_inner_training_loop", edited_loop(old, new))
        return Recording

    return edit


DIVISION = "self.state.global_step // num_update_steps_per_epoch"
EPOCH_START = "step_control = 0  # used in loop control"
HARMLESS_EDITS = {
    "int": (DIVISION, "self.state.global_step // int(num_update_steps_per_epoch)"),
    "divmod": (DIVISION, "divmod(self.state.global_step, num_update_steps_per_epoch)[0]"),
    "an early iterator": (EPOCH_START, f"epoch_iterator = iter(train_dataloader); {EPOCH_START}"),
}


@pytest.mark.parametrize("edit", HARMLESS_EDITS)
def test_a_harmless_edit_of_the_loop_leaves_a_resume_exact(uninterrupted, tmp_path, with_loop, edit):
    resumed = resume(uninterrupted, tmp_path, with_loop(*HARMLESS_EDITS[edit]))
    assert_continues(resumed, uninterrupted, SAVED_STEP)


HARMFUL_EDITS = {
    "starts at step 0, not 6": ("self.state.epoch = 0", "self.state = TrainerState(epoch=0)"),
    "skips epochs": ("epochs_trained = 0", f"epochs_trained = {DIVISION}"),
    "ended without a step": ("range(epochs_trained,", "range(self.state.global_step,"),
    "skips batches": ("enumerate(epoch_iterator)", "list(enumerate(epoch_iterator))[1:]"),
    "not from the loader": (
        "epoch_iterator = train_dataloader",
        "epoch_iterator = self.get_train_dataloader()",
    ),
}


@pytest.mark.parametrize("fault", HARMFUL_EDITS)
def test_a_loop_that_starts_elsewhere_is_refused_before_it_saves(uninterrupted, tmp_path, with_loop, fault):
    with pytest.raises(ucx.TrainerError, match=f"_inner_training_loop: it cannot resume exactly: .*{fault}"):
        resume(uninterrupted, tmp_path, with_loop(*HARMFUL_EDITS[fault]), save_steps=1)
    assert not list(tmp_path.glob("checkpoint-*"))


def test_a_loop_that_loads_more_from_the_checkpoint_needs_a_seed(uninterrupted, tmp_path, with_loop, caplog):
    kind = with_loop("self.state.epoch = 0", "self.state.epoch = 0; self.loaded = resume_from_checkpoint")
    with pytest.raises(ucx.TrainerError, match="uses resume_from_checkpoint for more than the libraries do"):
        resume(uninterrupted, tmp_path, kind)
    resumed = resume(uninterrupted, tmp_path, kind, reseed=1)
    assert resumed.loaded.endswith(f"checkpoint-{SAVED_STEP}")
    assert [step for step, _ in resumed.losses] == [6, 7, 8, 9]
    assert "_inner_training_loop reads the data by itself" in caplog.text


class ToldItsEpoch(Stream):
    def set_epoch(self, epoch):
        self.epochs = 3 * epoch


def test_a_loop_may_tell_iterable_data_its_epoch(tmp_path):
    loop = edited_loop(EPOCH_START, f"train_dataloader.dataset.set_epoch(epoch); {EPOCH_START}")
    kind = type("Fork", (Recording,), {"_inner_training_loop": loop})
    job = Job(ARGUMENTS, lambda: ToldItsEpoch(Samples(4)), kind=kind)
    uninterrupted = job.ours(tmp_path)
    assert_continues(resume(uninterrupted, tmp_path, kind, job.data), uninterrupted, SAVED_STEP)


class WrappingTheLoop(Recording):
    def _inner_training_loop(self, *arguments):
        self.loader, self.checkpoint = arguments[2], arguments[8]
        return super()._inner_training_loop(*arguments)


def test_an_override_that_calls_super_still_gets_the_checkpoint(uninterrupted, tmp_path):
    resumed = resume(uninterrupted, tmp_path, WrappingTheLoop)
    assert_continues(resumed, uninterrupted, SAVED_STEP)
    assert resumed.checkpoint.endswith(f"checkpoint-{SAVED_STEP}")
    assert resumed.loader is resumed.callback_handler.train_dataloader


def test_an_override_that_only_sometimes_calls_super_is_refused_when_it_does_not(uninterrupted, tmp_path):
    copied_loop = edited_loop("", "")

    class Sometimes(Recording):
        def _inner_training_loop(self, *arguments):
            return (
                copied_loop(self, *arguments)
                if self.args.do_train
                else super()._inner_training_loop(*arguments)
            )

    with pytest.raises(ucx.TrainerError, match="does not call super"):
        resume(uninterrupted, tmp_path, Sometimes)


FIRST_RNG_LOAD = "self._load_rng_state(resume_from_checkpoint)"
HIDDEN_LOADS = {
    "in place of the RNG state": (FIRST_RNG_LOAD, "self.loaded = resume_from_checkpoint"),
    "beside the trainer's state": (DIVISION, f"{DIVISION}; self.loaded = self.state.global_step"),
}


@pytest.mark.parametrize("edit", HIDDEN_LOADS)
def test_a_loop_that_restores_more_with_no_more_uses_of_the_checkpoint_is_refused(
    uninterrupted, tmp_path, edit
):
    kind = type("Fork", (Recording,), {"_inner_training_loop": edited_loop(*HIDDEN_LOADS[edit])})
    with pytest.raises(ucx.TrainerError, match="uses resume_from_checkpoint for more than the libraries do"):
        resume(uninterrupted, tmp_path, kind)


def decorated(method):
    return lambda *arguments: method(*arguments)


def test_a_decorated_copy_of_the_loop_resumes_exactly(uninterrupted, tmp_path):
    kind = type("Fork", (Recording,), {"_inner_training_loop": decorated(edited_loop("", ""))})
    assert_continues(resume(uninterrupted, tmp_path, kind), uninterrupted, SAVED_STEP)


def test_a_decorated_override_still_gets_the_checkpoint(uninterrupted, tmp_path):
    class Decorated(Recording):
        @decorated
        def _inner_training_loop(self, *arguments):
            self.checkpoint = arguments[8]
            return super()._inner_training_loop(*arguments)

    resumed = resume(uninterrupted, tmp_path, Decorated)
    assert_continues(resumed, uninterrupted, SAVED_STEP)
    assert resumed.checkpoint.endswith(f"checkpoint-{SAVED_STEP}")


def test_a_train_with_a_loop_of_its_own_gets_the_rng_state(tmp_path, caplog):
    source = textwrap.dedent(inspect.getsource(library.Trainer.train))
    members = {"loop": edited_loop("", "")}
    exec(
        source.replace("_inner_training_loop", "loop"), vars(sys.modules[library.Trainer.__module__]), members
    )

    class InOrder(type("OwnTrain", (Recording,), members)):
        def _get_train_sampler(self):
            return paddle.io.BatchSampler(self.train_dataset, batch_size=2)

    job = Job({"max_steps": 6, "save_steps": 4}, kind=InOrder)  # at an epoch's end the library restores none
    uninterrupted = job.ours(tmp_path)
    assert_continues(job.ours(tmp_path, True), uninterrupted, 4)
    assert "InOrder.train reads the data by itself" in caplog.text


class ReadOnce(Stream):
    def __iter__(self):
        return iter(()) if self.epochs else super().__iter__()


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_job_whose_data_had_run_out_ends_again(tmp_path, strategy):
    job = Job({"max_steps": 10, "save_steps": 2, "save_strategy": strategy}, lambda: ReadOnce(Samples(4)))
    uninterrupted, resumed = job.ours(tmp_path), job.ours(tmp_path, True)
    assert_continues(resumed, uninterrupted, 2)
    assert (resumed.state.global_step, resumed.state.epoch) == (2, uninterrupted.state.epoch)


class WithOwnLoader(Recording):
    def get_train_dataloader(self):
        return list(super().get_train_dataloader())


def test_a_finished_job_takes_no_more_steps_where_the_loop_skips_the_data(tmp_path):
    job = Job({"max_steps": 2, "save_steps": 2}, kind=WithOwnLoader)
    uninterrupted = job.ours(tmp_path)
    assert_continues(job.ours(tmp_path, True), uninterrupted, 2)
