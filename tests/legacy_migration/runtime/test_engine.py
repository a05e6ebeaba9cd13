"""What 2.6.2 got wrong, and what cannot be carried over."""

from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.auto_parallel import Strategy
from paddle.static import InputSpec

from legacy_migration import LegacyWarning, MigrationError, removed
from legacy_migration.runtime import Engine, enable_static, fetch, shard_tensor
from legacy_migration.runtime import strategy as strategies
from legacy_migration.runtime.layout import Layout
from tests.launching import runs_on
from tests.legacy_migration.runtime.launches import ONE_RANK as ONE_PROCESS
from tests.legacy_migration.runtime.old_models import (
    WIDTH,
    Branching,
    Mlp,
    Rows,
    Stream,
    Transformer,
    adamw,
    fixed,
    points,
    sentences,
    strategy,
)
from tests.legacy_migration.runtime.recordings import DATA

SAVED = DATA / "checkpoints"


def mlp(model=None, new_executor=False, loss=None, **fields):
    model = model or Mlp()
    optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())
    return Engine(
        model, loss or nn.MSELoss(), optimizer, strategy=strategy(**fields), new_executor=new_executor
    )


def transformer():
    model = Transformer()
    return Engine(model, nn.CrossEntropyLoss(), adamw(model), paddle.metric.Accuracy())


def loss_of(engine, data=None, split=None):
    return engine.evaluate(data or points(8), split, batch_size=8, verbose=0)["loss"]


def test_preparing_evaluation_keeps_the_trained_weights():
    model = Mlp()
    engine, (x, y) = mlp(model), map(paddle.to_tensor, points(8).columns)
    before = nn.MSELoss()(model(x), y).item()
    engine.fit(points(8), batch_size=8, epochs=3, verbose=0)
    assert loss_of(engine) == pytest.approx(nn.MSELoss()(model(x), y).item())
    assert loss_of(engine) < 0.9 * before


def test_evaluation_and_prediction_reach_into_branches():
    model = Mlp(Branching())
    engine, (x, y) = mlp(model), map(paddle.to_tensor, points(8).columns)
    loss, ((outputs,),) = loss_of(engine), engine.predict(points(8), 1, batch_size=8, verbose=0)
    assert all(layer.training for layer in model.sublayers(include_self=True))
    assert not model.between.inner[0]._mean.numpy().any()
    model.eval()
    np.testing.assert_allclose(outputs, model(x), atol=1e-6)
    assert loss == pytest.approx(nn.MSELoss()(model(x), y).item())


@pytest.mark.parametrize("frozen", [lambda model: model.between, lambda model: model], ids=["layer", "model"])
def test_layers_in_eval_mode_train_in_it(frozen):
    model, plain = (Mlp(nn.Sequential(nn.BatchNorm1D(12), nn.Dropout())) for _ in range(2))
    frozen(model).eval()
    frozen(plain).eval()
    losses = mlp(model).fit(points(8), None, 8, 3, valid_data=points(8), verbose=0).history["loss"]
    optimizer = paddle.optimizer.SGD(0.05, parameters=plain.parameters())
    x, y = map(paddle.to_tensor, points(8).columns)
    for loss in losses:
        expected = nn.MSELoss()(plain(x), y)
        assert loss == pytest.approx(expected.item(), abs=1e-6)
        expected.backward()
        optimizer.step()
        optimizer.clear_grad()
    assert [layer.training for layer in model.sublayers(True)] == [
        layer.training for layer in plain.sublayers(True)
    ]


def test_a_mode_keeps_the_layer_modes_that_it_was_prepared_in():
    model = Mlp(nn.AlphaDropout())
    engine, (x, y) = mlp(model), map(paddle.to_tensor, points(8).columns)
    engine.dataloader(points(8), 8, mode="train")
    model.eval()
    expected = nn.MSELoss()(model(x), y)
    engine.dataloader_from_generator(points(8), batch_size=8, mode="eval")
    model.train()
    assert loss_of(engine) == pytest.approx(expected.item())


def test_two_engines_whose_weights_have_the_same_names_stay_apart():
    first = mlp()
    before = loss_of(first)
    second = mlp()
    assert second._model.first.weight.name == first._model.first.weight.name
    second.fit(points(8), batch_size=8, verbose=0)
    assert loss_of(first) == before > loss_of(second)


def test_a_second_engine_has_the_weights_that_the_first_loaded_and_trained():
    first = transformer()
    first.load(SAVED / "alone" / "step")
    first.fit(sentences(8), 2, 8, verbose=0)
    second = Engine(first._model, nn.CrossEntropyLoss())
    assert loss_of(second, sentences(8), 2) == loss_of(first, sentences(8), 2)


@pytest.mark.parametrize("is_first", [True, False])
def test_another_programs_variable_in_the_global_scope_is_left_alone(is_first):
    def take_the_name():
        scope.var("linear_0.w_0").get_tensor()._share_data_with(other.get_tensor())

    other, scope, model = paddle.ones([WIDTH, 12]), paddle.static.Scope(), Mlp()
    with paddle.static.scope_guard(scope):
        if is_first:
            take_the_name()
        engine = mlp(model)
        engine.fit(points(4), batch_size=4, verbose=0)
        if not is_first:
            take_the_name()
        engine.fit(points(4), batch_size=4, verbose=0)
    assert (np.array(scope.find_var("linear_0.w_0").get_tensor()) == 1).all()
    assert np.array(scope.find_var("linear_1.w_0").get_tensor()).tolist() == model.second.weight.tolist()
    assert not (model.first.weight == 1).any()


def test_weights_of_one_name_in_one_model_are_refused():
    with paddle.utils.unique_name.guard():
        namesake = nn.Linear(12, 12)
    with pytest.raises(MigrationError, match=r"'linear_0.w_0'.*would be one"):
        loss_of(mlp(Mlp(namesake)))


@runs_on(ONE_PROCESS)
def test_a_weight_that_is_tied_by_its_name_is_updated_once_and_fetched_afterwards():
    """2.6.2 updated it once for each layer."""

    def trained(second):
        model = Mlp(nn.Sequential(first, nn.Tanh(), second))
        model.register_forward_pre_hook(lambda *_: fetch(first.weight, "tied"))
        (fetches,) = mlp(model).fit(points(4), batch_size=4, verbose=0).history["fetches"]
        assert fetches["tied"].tolist() == first.weight.tolist()
        return fetches["tied"].tolist()

    first, second = nn.Linear(12, 12, fixed(3, 12, 12)), nn.Linear(12, 12)
    second.weight = first.weight
    expected = trained(second)
    enable_static()
    by_name = paddle.ParamAttr("tied", fixed(3, 12, 12).initializer)
    first = nn.Linear(12, 12, by_name)
    assert trained(nn.Linear(12, 12, by_name)) == expected


def test_validation_metrics_count_only_validation_samples():
    engine = transformer()
    history = engine.fit(
        sentences(20), 2, 4, valid_data=sentences(8), valid_sample_split=2, verbose=0
    ).history
    assert history["val_acc"] == [engine.evaluate(sentences(8), 2, batch_size=4, verbose=0)["acc"]]


def test_the_argument_outranks_the_flag(monkeypatch):
    monkeypatch.setenv("FLAGS_new_executor_micro_batching", "False")
    steps = [
        mlp(new_executor=choice).fit(points(24), None, 4, steps_per_epoch=2, verbose=0).history["step"]
        for choice in (None, False, True)
    ]
    assert steps == [[2], [2], [3]]


def test_a_long_stream_continues_across_epochs_without_a_gap():
    engine, rows = mlp(), points(40)
    loader = engine.dataloader_from_generator(Stream(rows), 3, batch_size=2, steps_per_epoch=2, mode="train")
    seen = [engine.run(fetch_list=["input0"])["fetches"]["input0"] for _ in range(3) for _ in loader]
    assert (np.concatenate(seen) == rows.columns[0][:12]).all()


def test_lazy_parameters_and_any_batch_size():
    with paddle.LazyGuard():
        lazy = Mlp()
    engine, x = Engine(lazy), points(5).columns[0]
    engine.prepare(InputSpec([None, WIDTH], "float32", "x"), mode="predict")
    for count in 5, 3:
        expected = Mlp()(paddle.to_tensor(x[:count])).numpy()
        np.testing.assert_allclose(engine.run({"x": x[:count]})["outputs"]["out0"], expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore:amp_guard")
@pytest.mark.parametrize("fields", [{}, {"amp": {}}], ids=["plain", "through the optimizer of AMP"])
def test_the_learning_rate_factor_of_a_parameter_counts(fields):
    model = Mlp()
    model.first.weight.optimize_attr["learning_rate"] = 0.0
    before = [parameter.numpy() for parameter in model.parameters()]
    mlp(model, **fields).fit(points(8), batch_size=8, verbose=0)
    unchanged = [(new.numpy() == old).all() for new, old in zip(model.parameters(), before, strict=True)]
    assert unchanged == [True, False, False, False]


def test_recompute_runs_its_segment_twice():
    def count(**fields):
        engine = mlp(Mlp(lambda x: paddle.distributed.auto_parallel.recompute(nn.Silu())(x * 2)), **fields)
        engine.dataloader(points(8), 4, mode="train")
        return [op.name() for op in engine.main_program.global_block().ops].count("pd_op.silu")

    assert (count(), count(recompute={})) == (1, 2)


def test_recompute_needs_no_segment():
    assert (
        mlp(recompute={}).fit(points(8), None, 4, verbose=0).history
        == mlp().fit(points(8), None, 4, verbose=0).history
    )


class Masked(nn.Layer):
    """Its loss is the sum of its gradient, if both saw the same mask."""

    def __init__(self, mask):
        super().__init__()
        self.mask, self.weight = mask, self.create_parameter([WIDTH], nn.initializer.Constant(1.0))

    def forward(self, x):
        return paddle.distributed.auto_parallel.recompute(self.segment)(x * self.weight)

    def segment(self, x):
        return self.mask(x * 1.0) * 2.0


@pytest.mark.parametrize(
    "pipelined",
    [{}, pytest.param({"pipeline": {"accumulate_steps": 2}}, marks=pytest.mark.slow)],
    ids=["plain", "pipeline"],
)
@pytest.mark.parametrize(
    "mask",
    [
        nn.Dropout(),
        lambda x: x * (paddle.rand(x.shape) + 0.5).floor(),
        lambda x: x * paddle.bernoulli(paddle.full(x.shape, 0.5)),
    ],
    ids=["dropout", "rand", "bernoulli"],
)
def test_recompute_sees_the_mask_of_the_forward_pass(mask, pipelined):
    def losses(seed):
        paddle.seed(seed)
        model, ones = Masked(mask), np.ones((2, WIDTH), "float32")
        optimizer = paddle.optimizer.SGD(1.0, parameters=model.parameters())
        fields = strategy(recompute={}, **pipelined)
        engine = Engine(model, lambda out, worth: (out * worth).sum(), optimizer, strategy=fields)
        engine.prepare(*(InputSpec(ones.shape, name=name) for name in "xy"), mode="train")
        for _ in range(3):
            engine.scope.find_var(model.weight.name).get_tensor().set(ones[0], paddle.CPUPlace())
            loss = engine.run({"x": ones, "y": ones * 2 ** np.arange(WIDTH, dtype="float32")})["loss"].mean()
            assert loss == (1 - model.weight.numpy()).sum()
            yield loss

    first, again, other = (list(losses(seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert len(set(first)) == 3


@pytest.mark.parametrize(
    ("section", "field"),
    [(name, field) for name, fields in removed.STRATEGY_FIELDS.items() for field in fields],
)
def test_a_field_without_an_equivalent_is_named(section, field):
    old = Strategy()
    owner = getattr(old, section) if section else old
    owner.enable = field != "enable"
    Engine(Mlp(), strategy=old)
    setattr(owner, field, "changed")
    is_ignored = "only speed" in removed.STRATEGY_FIELDS[section][field]
    expect = partial(pytest.warns, LegacyWarning) if is_ignored else partial(pytest.raises, MigrationError)
    with expect(match=rf"strategy\.{section}\.?{field}.* has no equivalent"):
        Engine(Mlp(), strategy=old)


def test_options_that_change_only_speed_leave_the_losses():
    def history(**fields):
        model = Mlp(lambda x: paddle.distributed.fleet.auto.recompute(paddle.tanh)(x))
        return mlp(model, **fields).fit(points(8), batch_size=4, verbose=0).history["loss"]

    with pytest.warns(LegacyWarning, match="is ignored"):
        tuned = history(
            recompute={"no_recompute_segments": [0]}, fused_passes={"fused_passes_list": ["fuse_adamw"]}
        )
    assert tuned == history()


def test_amp_and_pipeline_fields_reach_the_new_strategy():
    old = strategy(amp={"dtype": "bfloat16", "custom_black_list": ["tanh"]}, pipeline={"accumulate_steps": 4})
    for training in True, False:
        new = strategies.translate(old, Layout(ONE_RANK, ONE_RANK, None), training)
        assert (new.amp.to_dict(), new.pipeline.to_dict()) == (old.amp.to_dict(), old.pipeline.to_dict())


def prepared():
    engine = mlp()
    engine.dataloader(points(8), 4, mode="train")
    return engine


ONE_RANK = paddle.distributed.ProcessMesh([0], dim_names=["x"])


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: mlp(pipeline={"schedule_mode": "stream"}), "pipeline.schedule_mode: 'stream'"),
        (lambda: mlp(amp={"level": "o3"}), "amp.level"),
        (lambda: mlp(pipeline={"accumulate_steps": 2}, gradient_merge={"k_steps": 3}), "k_steps"),
        (lambda: Engine(None), "needs a Layer"),
        (lambda: mlp().run(), "none has been chosen"),
        (lambda: mlp().run(mode="eval"), "not prepared"),
        (lambda: mlp().prepare(main_program=object(), mode="train"), "built by hand"),
        (lambda: Engine(Mlp()).fit(points(4)), "lacks a loss or an optimizer"),
        (lambda: mlp(gradient_merge={"k_steps": 3}).fit(points(8), batch_size=4), "cannot be split into 3"),
        (lambda: mlp().fit(points(2), batch_size=4), "fill no batch"),
        (lambda: mlp().fit(sentences(4)), "sample_split"),
        (lambda: mlp().fit(Rows(["text"], ["text"])), "it is a str"),
        (lambda: mlp(new_executor=True).fit(Stream(points(8))), "new_executor=False"),
        (lambda: prepared().run({"input0": np.ones((4, WIDTH), "float32")}), "label0: this input is not fed"),
        (lambda: prepared().run(fetch_list=["linear_0.tmp_1"]), r"fetch\(tensor, name\)"),
        (lambda: Engine(Mlp(), lambda *both: both).evaluate(points(2)), "returns 2 tensors"),
        (lambda: mlp(loss=nn.MSELoss("none")).fit(points(2)), r"has the shape \[1, 2\]"),
        (lambda: prepared().run({"input0": np.ones(WIDTH, "float32"), "label0": np.ones(2)}), r"shape \[8\]"),
        (lambda: fetch(paddle.ones([1])), "no variable of a program"),
        (lambda: shard_tensor("tmp_0", ONE_RANK), "Pass the tensor itself"),
        (lambda: prepared().main_program.set_state_dict({"linear_0.b_0": np.ones(3)}), r"shape \[3\]"),
        (lambda: prepared().main_program.global_block().var("tmp_0"), "no such variable"),
        (lambda: prepared().load("absent/step"), "no such file"),
        (lambda: shard_tensor(paddle.ones([2]), ONE_RANK, ["y"]), "does not fit"),
    ],
)
def test_what_cannot_work_is_explained(act, message):
    with pytest.raises(MigrationError, match=message):
        act()
