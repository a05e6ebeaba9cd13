"""What `Engine.save` and `Engine.load` do to a job. test_checkpoints.py has the files themselves."""

import paddle
import pytest
from paddle import nn

from legacy_migration import MigrationError
from legacy_migration.runtime import Engine
from tests.legacy_migration.runtime.old_models import (
    WIDTH,
    Mlp,
    Transformer,
    points,
    sentences,
)
from tests.legacy_migration.runtime.test_engine import SAVED, loss_of, mlp, prepared, transformer


def test_fit_prints_progress_and_saves_each_epoch(tmp_path, capsys):
    mlp().fit(points(8), batch_size=4, epochs=2, log_freq=1, save_dir=str(tmp_path))
    assert "step 2/2 - loss" in capsys.readouterr().out
    assert {path.name for path in tmp_path.glob("*.pdopt")} == {
        f"{name}_dist0.pdopt" for name in ("epoch0", "epoch1", "final")
    }


def test_an_engine_saves_to_a_url_and_loads_from_it(s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with paddle.utils.unique_name.guard():
        (saved := mlp()).fit(points(8), batch_size=4, verbose=0, save_dir=f"{s3.url}/run")
        expected = loss_of(saved)
    with paddle.utils.unique_name.guard():
        (loaded := prepared()).load(f"{s3.url}/run/final")
        assert loss_of(loaded) == expected
    assert "run/final_dist0.pdparams" in s3.keys()
    assert not list(tmp_path.iterdir())


def test_loading_works_at_any_time_and_from_another_number_of_ranks():
    def loaded(before):
        with paddle.utils.unique_name.guard():
            engine = transformer()
        before(engine)
        engine.load(SAVED / "replicas" / "step")
        return loss_of(engine, sentences(8), 2)

    first = loaded(lambda _: None)
    assert loaded(lambda engine: loss_of(engine, sentences(8), 2)) == first
    assert loaded(lambda engine: engine.fit(sentences(8), 2, 8, verbose=0)) == first
    assert loss_of(transformer(), sentences(8), 2) != first


def test_weights_that_were_loaded_for_evaluation_are_those_that_train():
    engine = transformer()
    engine.load(SAVED / "alone" / "step", load_optimizer=False)
    evaluated = loss_of(engine, sentences(8), 2)
    assert engine.fit(sentences(8), 2, 8, verbose=0).history["loss"] == [evaluated]


def test_loading_drops_the_gradients_accumulated_so_far(tmp_path):
    def trained(runs_before):
        with paddle.utils.unique_name.guard():
            engine = mlp(gradient_merge={"k_steps": 2})
        engine.dataloader_from_generator(points(8), batch_size=4, mode="train")
        engine.save(tmp_path / "start")
        for _ in range(runs_before):
            engine.run()
        engine.load(tmp_path / "start", load_optimizer=False)
        return engine.fit(points(8), batch_size=4, verbose=0).history["loss"]

    assert trained(1) == trained(0)


def test_a_constant_learning_rate_is_loaded_as_on_paddle26(tmp_path):
    first = mlp()
    first.fit(points(8), batch_size=8, verbose=0)
    first.save(tmp_path / "step")
    model = Mlp()
    second = Engine(model, nn.MSELoss(), paddle.optimizer.SGD(0.0, parameters=model.parameters()))
    second.load(tmp_path / "step")
    losses = [engine.fit(points(8), None, 8, 2, verbose=0).history["loss"] for engine in (first, second)]
    assert losses[0] == losses[1]


def test_a_flipped_bit_is_refused(tmp_path):
    engine = prepared()
    engine.save(tmp_path / "step")
    (weight,) = engine.load(tmp_path / "step")[0]["linear_0.w_0"]
    content = bytearray((file := tmp_path / "step_dist0.pdparams").read_bytes())
    content[content.index(weight.tobytes())] ^= 1
    file.write_bytes(content)
    with pytest.raises(MigrationError, match="its checksum does not match"):
        engine.load(tmp_path / "step")


def test_another_models_checkpoint_changes_nothing():
    engine = mlp()
    before = loss_of(engine)
    with pytest.raises(MigrationError, match=r"has the shape .* in the checkpoint"):
        engine.load(SAVED / "alone" / "step")
    assert loss_of(engine) == before
    engine.fit(points(8), batch_size=8, verbose=0)


@pytest.mark.parametrize("strict", [True, False])
def test_a_load_that_matches_no_parameter_is_refused(strict):
    engine = Engine(nn.Conv1D(2, 2, 1))
    with pytest.raises(MigrationError, match=r"none of the model's parameters 'conv1d_0\.w_0'"):
        engine.load(SAVED / "alone" / "step", strict=strict)


def engine_of(*order):
    """Each number is a linear layer, by when it was built. None is a dropout."""
    with paddle.utils.unique_name.guard():
        built = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
    return Engine(nn.Sequential(*(nn.Dropout() if number is None else built[number] for number in order)))


@pytest.mark.parametrize("strict", [True, False])
def test_layers_that_were_built_in_another_order_do_not_get_each_others_weights(tmp_path, strict):
    def outputs(engine):
        return engine.predict(points(4), 1, batch_size=4, verbose=0)[0][0].tolist()

    saving = engine_of(0, 1, 2)
    expected = outputs(saving)
    saving.save(tmp_path / "step")
    with pytest.raises(MigrationError, match=r"'0\.weight'.* would get others' weights"):
        engine_of(1, 0, 2).load(tmp_path / "step", strict=strict)
    # A layer without weights shifts the keys, and not the numbering.
    with_dropout = engine_of(0, None, 1, 2)
    with_dropout.load(tmp_path / "step", strict=strict)
    assert outputs(with_dropout) == expected


def test_strict_loading_misses_optimizer_state():
    model = Transformer()
    engine = Engine(model, nn.CrossEntropyLoss(), paddle.optimizer.Momentum(parameters=model.parameters()))
    engine.load(SAVED / "alone" / "step")
    with pytest.raises(MigrationError, match=r"lacks .*velocity"):
        engine.fit(sentences(8), 2, 8, verbose=0)
