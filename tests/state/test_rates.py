"""Every optimizer and scheduler, the rates that a run changes, and those that its user does."""

import shutil
from functools import partial
from inspect import signature
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle.incubate import LookAhead, ModelAverage
from paddle.optimizer import SGD, AdamW, lr

import paddle_ucx as ucx
from tests.samples import DATA, assert_same
from tests.state.jobs import Holder, build, weights

OPTIMIZERS = {
    name: partial(getattr(paddle.optimizer, name), 0.01)
    for name in paddle.optimizer.__all__
    if name != "Optimizer"
}
OPTIMIZERS |= {
    "ASGD of three": partial(paddle.optimizer.ASGD, 0.01, 3),
    "LBFGS": partial(paddle.optimizer.LBFGS, 0.1, max_iter=2, history_size=3),
    "line search": partial(paddle.optimizer.LBFGS, max_iter=2, line_search_fn="strong_wolfe"),
    "LookAhead": lambda parameters: LookAhead(AdamW(lr.StepDecay(0.05, 2), parameters=parameters), k=3),
    "LookAhead twice": lambda parameters: LookAhead(LookAhead(SGD(0.05, parameters), k=2), k=3),
}
# Each takes a rate, and a length in steps.
SCHEDULES = {
    "NoamDecay": lambda rate, length: lr.NoamDecay(8, length, rate),
    "PiecewiseDecay": lambda rate, length: lr.PiecewiseDecay([2, length // 3], [0.1, rate, rate / 2]),
    "NaturalExpDecay": lambda rate, length: lr.NaturalExpDecay(rate, 1 / length),
    "InverseTimeDecay": lambda rate, length: lr.InverseTimeDecay(rate, 1 / length),
    "PolynomialDecay": lambda rate, length: lr.PolynomialDecay(rate, length // 5, cycle=True),
    "LinearWarmup": lambda rate, length: lr.LinearWarmup(lr.CosineAnnealingDecay(rate, length), 2, 0, rate),
    "ExponentialDecay": lambda rate, length: lr.ExponentialDecay(rate, 1 - 1 / length),
    "MultiStepDecay": lambda rate, length: lr.MultiStepDecay(rate, [2, length // 4]),
    "StepDecay": lambda rate, length: lr.StepDecay(rate, length // 6),
    "LambdaDecay": lambda rate, length: lr.LambdaDecay(rate, lambda step: 1 - step / length),
    "ReduceOnPlateau": lambda rate, length: lr.ReduceOnPlateau(rate, factor=0.5, patience=1, cooldown=1),
    "CosineAnnealingDecay": lr.CosineAnnealingDecay,
    "MultiplicativeDecay": lambda rate, length: lr.MultiplicativeDecay(rate, lambda step: 1 - 1 / length),
    "OneCycleLR": lr.OneCycleLR,
    "CyclicLR": lambda rate, length: lr.CyclicLR(rate / 10, rate, length // 5, mode="triangular2"),
    "LinearLR": lr.LinearLR,
    "CosineAnnealingWarmRestarts": lambda rate, length: lr.CosineAnnealingWarmRestarts(rate, length // 6, 2),
    "long warm-up": lambda rate, length: lr.LinearWarmup(rate, length, 0, rate),
    "nested warm-ups": lambda rate, length: lr.LinearWarmup(
        lr.LinearWarmup(lr.CosineAnnealingWarmRestarts(rate, length // 9, 2), 2, 0, rate), 1, 0, rate
    ),
    "constant": lambda rate, length: rate,
}


def descend(model, optimizer, steps, average=None):
    inputs = paddle.to_tensor(np.random.randn(6, 4).astype("float32"))

    def loss():
        optimizer.clear_grad()
        (value := (model(inputs) - inputs).square().mean()).backward()
        return value

    for _ in range(steps):
        if isinstance(optimizer, paddle.optimizer.LBFGS):
            optimizer.step(loss)
            continue
        loss()
        for stepped in filter(None, (optimizer, average)):
            stepped.step()
        if isinstance(inner := getattr(optimizer, "inner_optimizer", None), AdamW):
            inner._learning_rate.step()
    return weights(model)


@pytest.mark.parametrize("saved_at", [0, 4])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_resumes_and_rolls_back(tmp_path, name, saved_at):
    model = build(1)
    optimizer = OPTIMIZERS[name](parameters=model.parameters())
    descend(model, optimizer, saved_at)
    ucx.save(tmp_path / "c", model, optimizer)
    expected, other = descend(model, optimizer, 4), build(2)
    for resumed in (other, OPTIMIZERS[name](parameters=other.parameters())), (model, optimizer):
        ucx.resume(tmp_path / "c", *resumed)
        assert_same(descend(*resumed, 4), expected)


def test_a_model_average_resumes(tmp_path):
    averaged = []
    for seed in 1, 2:
        model = build(seed)
        optimizer, average = SGD(0.1, model.parameters()), ModelAverage(0.5, model.parameters(), 2, 4)
        if seed == 1:
            descend(model, optimizer, 5, average)
        (ucx.save if seed == 1 else ucx.resume)(tmp_path / "c", model, optimizer, state={"average": average})
        descend(model, optimizer, 2, average)
        with average.apply():
            averaged.append(weights(model))
    assert_same(*averaged)


class Job:
    """One weight with a constant gradient."""

    def __init__(self, schedule, group=1.0):
        self.model = paddle.nn.Linear(1, 1, bias_attr=False)
        self.optimizer = SGD(schedule, [{"params": self.model.parameters(), "learning_rate": group}])

    def run(self, steps):
        """The rate of each step, with the parameter's factor."""
        rates = []
        for _ in range(steps):
            rates.append(self.optimizer.get_lr() * self.model.weight.optimize_attr["learning_rate"])
            self.model.weight.sum().backward()
            self.optimizer.step()
            if isinstance(scheduler := self.optimizer._learning_rate, lr.ReduceOnPlateau):
                scheduler.step(paddle.to_tensor(1.0))
            elif isinstance(scheduler, lr.LRScheduler):
                scheduler.step()
        return rates

    def save(self, folder, after=0):
        self.run(after)
        ucx.save(folder, self.model, self.optimizer)
        return self

    def resume(self, folder, **named):
        ucx.resume(folder, self.model, self.optimizer, **named)
        return self


def test_a_scheduler_class_keeps_its_signature():
    assert list(signature(type("Own", (lr.LRScheduler,), {})).parameters)[:2] == [
        "learning_rate",
        "last_epoch",
    ]


def test_the_table_has_all_of_paddles_schedulers():
    assert set(lr.__all__) - set(SCHEDULES) == {"LRScheduler"}


@pytest.mark.parametrize("name", SCHEDULES)
def test_each_schedule_resumes_as_it_was_or_as_it_is_now_asked(tmp_path, caplog, name):
    make, folder = SCHEDULES[name], tmp_path / "c"
    saved = Job(make(0.1, 20)).save(folder, 5)
    expected = saved.run(8)
    assert Job(make(0.1, 20)).resume(folder).run(8) == saved.resume(folder).run(8) == expected
    assert not caplog.text
    for settings in (0.0125, 20), (0.1, 30):
        expected = Job(make(*settings)).run(14)
        changed = Job(make(*settings)).resume(folder)
        assert changed.run(3) == expected[5:8]
        changed.save(tmp_path / "again")
        assert Job(make(*settings)).resume(tmp_path / "again").run(6) == expected[8:]
        assert changed.resume(folder).run(3) == expected[5:8]
    assert "This job's schedule has other values of" in caplog.text


@pytest.mark.parametrize("before", ["constant", "LinearWarmup", "ReduceOnPlateau"])
def test_another_kind_of_schedule_continues_at_the_saved_step(tmp_path, caplog, before):
    Job(SCHEDULES[before](0.1, 20)).save(tmp_path / "c", 5)
    for name in SCHEDULES.keys() - {before, "ReduceOnPlateau"}:
        expected = Job(SCHEDULES[name](0.2, 20)).run(8)[5:]
        assert Job(SCHEDULES[name](0.2, 20)).resume(tmp_path / "c").run(3) == expected, name
    assert "This job's schedule is StepDecay, not" in caplog.text


def test_a_schedule_that_cannot_reach_the_step_is_refused(tmp_path):
    Job(lr.OneCycleLR(0.1, 20)).save(tmp_path / "c", 9)
    with pytest.raises(ucx.CheckpointError, match="OneCycleLR cannot go to the saved step 9"):
        Job(lr.OneCycleLR(0.1, 5)).resume(tmp_path / "c")


class Halving(lr.LRScheduler):
    """A user's, with a counter that its state dict leaves out."""

    def __init__(self, rate, period):
        self.period, self.calls = period, 0
        super().__init__(rate)

    def get_lr(self):
        self.calls += 1
        return self.base_lr / 2 ** (self.calls // self.period)


class Restarting(lr.LRScheduler):
    """Its counters may be back at their first values at the saved step."""

    def __init__(self, period):
        self.period, self.cycle, self.within = period, 0, -1
        super().__init__(0.1)

    def get_lr(self):
        self.within += 1
        if self.within == self.period:
            self.cycle, self.within = self.cycle + 1, 0
        return self.base_lr / (1 + self.within) / 10**self.cycle


class Configured(lr.LRScheduler):
    def __init__(self, options):
        self.options = options
        super().__init__(0.1)

    def get_lr(self):
        options = self.options
        steps = options["steps"] if isinstance(options, dict) else getattr(options, "steps", options)
        return self.base_lr * (1 - self.last_epoch / float(steps))

    def state_keys(self):
        self.keys = ["last_epoch", "last_lr"] + ["options"] * isinstance(self.options, dict)


class ByEpochs:
    def __init__(self, epochs):
        self.epochs = epochs

    @property
    def steps(self):
        return 10 * self.epochs


def shrinking(step, options):
    return 1 - step / options.steps


@pytest.mark.parametrize(
    "make",
    [
        lambda length: Halving(0.1, length // 10),
        lambda length: Restarting(2 if length == 20 else 5),
        lambda length: Restarting(2 if length == 20 else 7),
        lambda length: Configured({"steps": length}),
        lambda length: lr.LinearWarmup(Configured({"steps": length}), 2, 0, 0.1),
        lambda length: Configured(SimpleNamespace(steps=length)),
        lambda length: Configured(paddle.to_tensor(length)),
        lambda length: Configured(type("Options", (), {"steps": length})()),
        lambda length: Configured(ByEpochs(length // 10)),
        lambda length: type("Edited", (lr.LRScheduler,), {"get_lr": lambda own: own.last_epoch / length})(),
        lambda length: lr.LambdaDecay(0.1, partial(shrinking, options=SimpleNamespace(steps=length))),
        lambda length: lr.LambdaDecay(
            0.1, (lambda step: step / 20) if length == 20 else lambda step: step * 20
        ),
    ],
)
def test_a_users_own_schedule(tmp_path, caplog, make):
    Job(make(20)).save(tmp_path / "c", 5)
    for length in 20, 30:
        assert Job(make(length)).resume(tmp_path / "c").run(4) == Job(make(length)).run(9)[5:]
        assert bool(caplog.text) == (length == 30)


def test_a_function_whose_variables_change_is_no_other_schedule(tmp_path, caplog):
    def job():
        knobs = {"factor": 1.0}
        return Job(lr.LambdaDecay(0.1, lambda step: knobs["factor"])), knobs

    saved, knobs = job()
    knobs["factor"] = 0.5
    saved.save(tmp_path / "c", 2)
    assert job()[0].resume(tmp_path / "c").run(1) == [0.05]
    assert not caplog.text


def set_rate(job, rate):
    job.optimizer.set_lr(rate)


def set_base_rate(job, rate):
    job.optimizer._learning_rate.base_lr = rate


def set_factor(job, rate):
    job.model.weight.optimize_attr["learning_rate"] = rate


KNOBS = {
    "set_lr": (Job, set_rate),
    "base_lr": (lambda rate: Job(lr.StepDecay(rate, 100)), set_base_rate),
    "factor": (lambda rate: Job(1.0, rate), set_factor),
}


@pytest.mark.parametrize("knob", KNOBS)
def test_the_runs_rate_comes_back_until_the_script_has_another(tmp_path, knob):
    (make, turn), folder = KNOBS[knob], tmp_path / "c"
    job = make(0.5)
    job.run(1)
    turn(job, 0.25)
    job.save(folder, 1)
    for _ in range(2):
        assert make(0.5).resume(folder).save(folder).run(1) == [0.25]
    changed = make(0.125).resume(folder)
    assert changed.run(1) == [0.125]
    turn(changed, 0.5)
    changed.save(folder, 1)
    assert make(0.125).resume(folder).run(1) == [0.5]
    turn(changed, 0.75)
    assert changed.resume(folder).run(1) == [0.5]


@pytest.mark.parametrize("knob", KNOBS)
def test_a_rate_that_the_script_sets_before_its_loop_counts_as_its_own(tmp_path, knob):
    (make, turn), folder = KNOBS[knob], tmp_path / "c"

    def script(rate):
        turn(job := make(0.5), rate)
        return job

    job = script(0.25)
    job.run(1)
    turn(job, 0.125)
    job.save(folder, 1)
    assert script(0.25).resume(folder).run(1) == [0.125]
    assert script(0.75).resume(folder).run(1) == [0.75]


@pytest.mark.parametrize("knob", KNOBS)
def test_a_script_may_set_a_rate_back_to_the_one_that_it_built_with(tmp_path, knob):
    (make, turn), folder = KNOBS[knob], tmp_path / "c"
    turn(job := make(0.5), 0.25)
    job.save(folder, 2)
    turn(changed := make(0.5), float("0.5"))
    assert changed.resume(folder).run(1) == [0.5]


@pytest.mark.parametrize("knob", KNOBS)
def test_lowering_a_rate_does_not_undo_the_runs_cuts(tmp_path, knob):
    (make, turn), folder = KNOBS[knob], tmp_path / "c"
    (job := make(1.0)).run(1)
    turn(job, 0.125)
    job.save(folder, 1)
    assert make(0.5).resume(folder).run(1) == [0.0625]


def test_a_longer_schedule_keeps_a_cut_of_the_last_rate(tmp_path):
    def cut(length):
        (job := Job(lr.CosineAnnealingDecay(0.1, length))).run(2)
        job.optimizer._learning_rate.last_lr /= 2
        return job

    cut(20).save(tmp_path / "c", 3)
    assert Job(lr.CosineAnnealingDecay(0.1, 40)).resume(tmp_path / "c").run(3) == pytest.approx(
        cut(40).run(6)[3:]
    )


def test_a_plateau_whose_metric_is_optional_keeps_its_reductions(tmp_path):
    class ForTrainers(lr.ReduceOnPlateau):
        def step(self, metrics=None):
            if metrics is not None:
                super().step(metrics)

    expected = Job(ForTrainers(0.1, patience=0)).save(tmp_path / "c", 3).run(2)
    assert Job(ForTrainers(0.1, patience=0, min_lr=1e-9)).resume(tmp_path / "c").run(2) == expected


def test_a_changed_schedule_reads_the_restored_objects(tmp_path):
    def job(length):
        guard = Holder(1.0)
        job = Job(lr.LambdaDecay(0.1, lambda step: guard.state * (1 - step / length)))
        return job, guard

    (saved, guard), (resumed, other) = job(20), job(40)
    guard.state = 0.5
    saved.run(4)
    ucx.save(tmp_path / "c", saved.model, saved.optimizer, state={"guard": guard})
    assert resumed.resume(tmp_path / "c", state={"guard": other}).run(1) == [0.1 * (0.5 * (1 - 4 / 40))]


@pytest.mark.parametrize("length", [20, 40])
def test_a_scheduler_that_the_loop_copies_into_the_optimizer(tmp_path, length):
    def run(length, steps, call=None):
        scheduler, job, rates = lr.PolynomialDecay(0.1, length), Job(0.1), []
        if call is ucx.resume:
            job.resume(tmp_path / "c", state={"schedule": scheduler})
        for step in steps:
            rates += job.run(1)
            scheduler.base_lr /= 2 if step == 1 else 1
            scheduler.step()
            job.optimizer.set_lr(scheduler())
        if call is ucx.save:
            ucx.save(tmp_path / "c", job.model, job.optimizer, state={"schedule": scheduler})
        return rates

    run(20, range(4), ucx.save)
    assert run(length, range(4, 7), ucx.resume) == run(length, range(7))[4:]


def test_a_constant_rate_does_not_follow_a_scheduler_that_happens_to_have_it(tmp_path):
    (job := Job(0.1)).run(2)
    ucx.save(tmp_path / "c", job.model, job.optimizer, state={"other": lr.StepDecay(0.1, 100)})
    assert Job(0.1).resume(tmp_path / "c", state={"other": lr.StepDecay(0.01, 100)}).run(1) == [0.1]


def test_a_scheduler_in_state_may_count_before_the_first_step(tmp_path):
    class Declaring(Halving):
        def state_keys(self):
            self.keys = ["last_epoch", "last_lr", "calls"]

    saved, job = Declaring(0.1, 2), Job(0.1)
    for _ in range(4):
        saved.get_lr()
        job.run(1)
    ucx.save(tmp_path / "c", job.model, job.optimizer, state={"schedule": saved})
    Job(0.1).resume(tmp_path / "c", state={"schedule": (resumed := Declaring(0.1, 2))})
    assert resumed.state_dict() == saved.state_dict()


def test_what_the_run_has_unfrozen_and_a_groups_other_options_come_back(tmp_path):
    def job(decay=0.01):
        model = build(1)
        model[0].weight.stop_gradient = True
        return model, AdamW(0.1, parameters=[{"params": model.parameters(), "weight_decay": decay}])

    model, optimizer = job()
    descend(model, optimizer, 1)
    model[0].weight.stop_gradient, model[0].bias.stop_gradient = False, True
    optimizer._param_groups[0]["weight_decay"] = 0.5
    descend(model, optimizer, 1)
    optimizer.clear_grad()
    ucx.save(tmp_path / "c", model, optimizer)
    expected = descend(model, optimizer, 2)
    ucx.resume(tmp_path / "c", *(resumed := job()))
    assert_same(descend(*resumed, 2), expected)
    ucx.resume(tmp_path / "c", *(changed := job(0.25)))
    assert changed[1]._param_groups[0]["weight_decay"] == 0.25


@pytest.mark.parametrize("freezes_after_resume", [False, True])
def test_a_freeze_before_the_first_step_ends_with_its_line(tmp_path, caplog, freezes_after_resume):
    def run(number, freezes):
        model = build(1)
        optimizer = AdamW(0.1, parameters=model.parameters())
        if freezes and not freezes_after_resume:
            model[0].weight.stop_gradient = True
        if number:
            ucx.resume(tmp_path / str(number - 1), model, optimizer)
        if freezes and freezes_after_resume:
            model[0].weight.stop_gradient = True
        if number == 2:  # a rollback before the first step
            ucx.resume(tmp_path / "1", model, optimizer)
        before = model[0].weight.numpy()
        descend(model, optimizer, 1)
        optimizer.clear_grad()
        ucx.save(tmp_path / str(number), model, optimizer)
        return bool((model[0].weight.numpy() != before).any())

    assert [run(number, freezes=True) for number in range(3)] == [False] * 3
    caplog.clear()
    assert run(3, freezes=False)
    assert "is left to the script" in caplog.text
    assert run(4, freezes=False)


def test_a_rate_that_the_run_set_before_any_step_comes_back(tmp_path):
    job = Job(0.1, 0.5)
    set_rate(job, 0.025)
    set_factor(job, 2.0)
    job.optimizer._param_groups[0]["learning_rate"] = 2.0
    job.save(tmp_path / "c")
    resumed = Job(0.1, 0.5).resume(tmp_path / "c")
    assert (resumed.run(1), resumed.optimizer._param_groups[0]["learning_rate"]) == ([0.05], 2.0)


def test_what_the_user_did_not_change_continues_beside_what_changed(tmp_path):
    job = Job(lr.StepDecay(0.5, 100, 0.5), 1.0)
    job.run(1)
    set_base_rate(job, 0.25)
    set_factor(job, 0.5)
    job.save(tmp_path / "c", 3)
    assert Job(lr.StepDecay(0.5, 4, 0.5), 1.0).resume(tmp_path / "c").run(1) == [0.25 * 0.5 * 0.5]


def test_a_schedule_that_the_run_swapped_in_must_be_built_again(tmp_path):
    job = Job(0.1)
    job.run(2)
    job.optimizer.set_lr_scheduler(lr.StepDecay(0.5, 2))
    expected = job.save(tmp_path / "c", 3).run(3)
    with pytest.raises(ucx.CheckpointError, match=r"saved with StepDecay.*other_lr_scheduler"):
        Job(0.1).resume(tmp_path / "c")
    assert Job(0.1).resume(tmp_path / "c", allow="other_lr_scheduler").run(1) == [0.1]
    (resumed := Job(0.1)).optimizer.set_lr_scheduler(lr.StepDecay(0.5, 2))
    assert resumed.resume(tmp_path / "c").run(3) == expected


@pytest.mark.parametrize("is_held", [False, True])
def test_a_scheduler_in_state_takes_a_change_too(tmp_path, is_held):
    def script(rate):
        scheduler = lr.CosineAnnealingDecay(rate, 20)
        job = Job(scheduler if is_held else 0.1)
        return scheduler, partial(
            dict, model=job.model, optimizer=job.optimizer, state={"schedule": scheduler}
        )

    (saved, then), (resumed, now), (expected, _) = script(0.1), script(0.01), script(0.01)
    for scheduler in [saved, expected] * 5:
        scheduler.step()
    ucx.save(tmp_path / "c", **then())
    ucx.resume(tmp_path / "c", **now())
    assert resumed.state_dict() == expected.state_dict()


def test_a_rate_comes_back_if_nothing_saw_the_optimizer_start(tmp_path, caplog):
    job = Job(0.1)
    set_rate(job, 0.05)
    del job.optimizer._ucx_history  # as if the package had been imported only now
    job.save(tmp_path / "c")
    assert Job(0.1).resume(tmp_path / "c").run(1) == [0.05]
    assert "goes back from 0.1 to the saved 0.05" in caplog.text


def test_lbfgs_takes_another_rate(tmp_path):
    model = build(1)
    ucx.save(tmp_path / "c", model, OPTIMIZERS["LBFGS"](parameters=model.parameters()))
    ucx.resume(tmp_path / "c", model, resumed := paddle.optimizer.LBFGS(0.5, parameters=model.parameters()))
    assert resumed.learning_rate == 0.5


def test_a_change_applies_to_a_checkpoint_that_has_no_settings(tmp_path):
    def make():
        return lr.LinearWarmup(lr.CosineAnnealingDecay(0.001, 20), 2, 0.0, 0.001)

    folder, model = shutil.copytree(DATA / "training" / "v1" / "checkpoint-3", tmp_path / "c"), build(2)
    ucx.resume(folder, model, optimizer := AdamW(make(), parameters=model.parameters()))
    assert optimizer.get_lr() == Job(make()).run(4)[3]
