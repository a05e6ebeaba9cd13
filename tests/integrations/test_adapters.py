"""Fine-tuning with adapters: in trainers, in own loops, and through the libraries' own loaders."""

import gc

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.backend import adapters
from paddle_ucx.state import frozen
from tests.integrations.adapters import (
    ALL_FORMATS,
    CASES,
    KINDS,
    TOKENS,
    build_adapter,
    build_base,
    inputs_for,
    job_of,
    load_with_library,
    logits,
    peft,
)
from tests.integrations.matrices import MAIN_FORMAT, slow_except
from tests.integrations.runs import BEST, FORMERS, FirstIsBest, build_model, continues, library
from tests.samples import UPSTREAM, assert_same, reference, write_checkpoint

pytestmark = pytest.mark.mainly_paddlenlp

NLP_ONLY = [] if FORMERS else ["pissa"]
PICKLES = "pickles" if FORMERS else "default"
# One for each way in which an adapter's files differ.
QUICK_KINDS = ["lora", "lora-ga", "pissa", "vera", "prefix", "reft"]
QUICK_CASES = [("lora", name) for name in ALL_FORMATS] + [(kind, "unified") for kind in QUICK_KINDS]
QUICK_CASES += [("vera", "default"), ("reft", "default")]


def step(model, optimizer):
    model.train()
    batch = inputs_for(model, {"input_ids": TOKENS, "labels": TOKENS})
    model(**{key: paddle.to_tensor(values) for key, values in batch.items()})[0].backward()
    optimizer.step()
    optimizer.clear_grad()


def loop_job(kind, steps=0, **options):
    model = build_adapter(kind, **options)
    trained = [parameter for parameter in model.parameters() if not parameter.stop_gradient]
    optimizer = paddle.optimizer.AdamW(0.05, parameters=trained)
    for _ in range(steps):
        step(model, optimizer)
    return model, optimizer


def fill_with_ramps(base):
    """Unlike random numbers, they are the same on every Paddle."""
    for weight in base.parameters():
        weight.set_value(np.arange(weight.size, dtype="float32").reshape(weight.shape) / 1024)


def redraw_a_middle_row(base):
    embedding = base.get_input_embeddings().weight
    values = embedding.numpy()
    values[len(values) // 2] += 1
    embedding.set_value(values)


@pytest.mark.parametrize(("kind", "name"), slow_except(CASES, *QUICK_CASES))
@pytest.mark.also_paddleformers
def test_a_trainer_resumes_bit_for_bit_and_delivers_its_adapter(tmp_path, kind, name):
    job = job_of(kind, name)
    uninterrupted = job.ours(tmp_path / "uninterrupted")
    resumed = job.ours(tmp_path / "resumed", tmp_path / "uninterrupted" / "checkpoint-2")
    assert continues(resumed, uninterrupted, 2)
    expected = logits(uninterrupted.model)
    assert_same(logits(resumed.model), expected)
    assert not np.array_equal(logits(build_adapter(kind)), expected)
    if kind == "qat":
        return  # the library's loader makes no quantizers
    resumed.save_model(str(tmp_path / "final"), **{"last_fc_to_hf": True} if FORMERS else {})
    options = {"load_checkpoint_format": resumed.args.load_checkpoint_format} if FORMERS else {}
    assert_same(logits(load_with_library(kind, uninterrupted.model, tmp_path / "final", **options)), expected)


@pytest.mark.parametrize("alone", slow_except([False, True], True), ids=["with_base", "alone"])
@pytest.mark.parametrize("kind", slow_except(KINDS, *QUICK_KINDS))
def test_an_own_loop_resumes_bit_for_bit_and_the_library_reads_its_adapter(tmp_path, kind, alone):
    def saved(model):
        return adapters.trained_state(model) if alone else model

    model, optimizer = loop_job(kind, steps=2)
    ucx.save(tmp_path / "c", saved(model), optimizer)
    if kind != "qat":  # the library's loader makes no quantizers
        assert_same(logits(load_with_library(kind, model, tmp_path / "c")), logits(model))
    ucx.resume(tmp_path / "c", saved(model), optimizer)
    step(model, optimizer)
    other, its_optimizer = loop_job(kind, seed=8, base_seed=7 if alone else 8)
    ucx.resume(tmp_path / "c", saved(other), its_optimizer)
    step(other, its_optimizer)
    assert_same(logits(other), logits(model))


@pytest.mark.also_paddleformers
def test_a_plain_from_pretrained_takes_only_a_merged_model(tmp_path):
    model, _ = loop_job("lora", steps=2)
    inner_alone = build_adapter("lora").model
    gc.collect()
    for saved in model, model.model, inner_alone:
        ucx.save(tmp_path / "c", saved)
        with pytest.raises((OSError, ValueError), match="config"):
            type(model.model).from_pretrained(str(tmp_path / "c"))
    model.merge()
    ucx.save(tmp_path / "c", model)
    assert_same(logits(type(model.model).from_pretrained(str(tmp_path / "c"))), logits(model))
    with pytest.raises(ucx.CheckpointError, match="merged=True, not False"):
        ucx.resume(tmp_path / "c", build_adapter("lora"))
    ucx.save(tmp_path / "c", build_model())
    assert not list((tmp_path / "c").glob("lora*"))


@pytest.mark.parametrize(
    ("kind", "name"),
    slow_except(
        [case for case in CASES if case[0] not in ("rslora+", "mixer", "quick", "qat")], ("lora", MAIN_FORMAT)
    ),
)
@pytest.mark.also_paddleformers
def test_a_trainer_refuses_another_base_unless_the_checkpoint_holds_it(tmp_path, kind, name):
    uninterrupted = job_of(kind, name).ours(tmp_path / "uninterrupted")
    other, checkpoint = (
        job_of(kind, name, change_base=redraw_a_middle_row),
        tmp_path / "uninterrupted" / "checkpoint-2",
    )
    if FORMERS and name == "default":
        assert continues(other.ours(tmp_path / "resumed", checkpoint), uninterrupted, 2)
        return
    with pytest.raises(ucx.CheckpointError, match=r"frozen weights: '[\w.]*embed_tokens.weight' differ"):
        other.ours(tmp_path / "resumed", checkpoint)
    assert len(other.ours(tmp_path / "resumed", checkpoint, allow=["frozen_weights"]).losses) == 2


@pytest.mark.parametrize("kind", ["lora", "lora-ga", *NLP_ONLY])
def test_the_weights_under_the_adapter_count_too(tmp_path, kind):
    def change(base):
        weight = next(value for key, value in base.state_dict().items() if "down_proj" in key)
        weight.set_value(weight.numpy()[::-1].copy())  # the same values in another order

    job_of(kind).ours(tmp_path)
    with pytest.raises(ucx.CheckpointError, match=r"down_proj\.weight' differ"):
        job_of(kind, change_base=change).ours(tmp_path, True, ignore_load_lr_and_optim=True)


CHANGES = [("lora", "lora_alpha", 64), ("lora", "rslora", True), ("lora", "lora_dropout", 0.1)]
if not FORMERS:
    CHANGES += [("pissa", "pissa", False), ("vera", "vera_alpha", 8), ("lokr", "lokr_alpha", 3.0)]
    CHANGES += [("reft", "act_fn", "relu")]


@pytest.mark.parametrize(("kind", "setting", "value"), slow_except(CHANGES, CHANGES[0]))
def test_other_settings_are_refused(tmp_path, kind, setting, value):
    job_of(kind, "default").ours(tmp_path / "trainer")
    with pytest.raises(ucx.CheckpointError, match=r"its adapter was saved with.*'adapter_settings'"):
        job_of(kind, "default", **{setting: value}).ours(tmp_path / "trainer", True)
    ucx.save(tmp_path / "own", loop_job(kind, steps=1)[0])
    other = build_adapter(kind, **{setting: value})
    with pytest.raises(ucx.CheckpointError, match="its adapter was saved with"):
        ucx.resume(tmp_path / "own", other)
    ucx.resume(tmp_path / "own", other, allow=["adapter_settings"])


def test_what_does_not_change_the_model_may_differ(tmp_path):
    uninterrupted = job_of("lora").ours(tmp_path / "uninterrupted")
    checkpoint = tmp_path / "uninterrupted" / "checkpoint-2"
    moved = job_of("lora", base_model_name_or_path="/moved", target_modules=[".*(o|down)_proj"])
    assert continues(moved.ours(tmp_path / "moved", checkpoint), uninterrupted, 2)
    anew = job_of("lora", lora_dropout=0.0).ours(tmp_path / "anew", checkpoint, ignore_load_lr_and_optim=True)
    assert len(anew.losses) == 4


def test_an_adapter_alone_is_compared_with_its_base_in_an_own_loop(tmp_path):
    model, optimizer = loop_job("lora", steps=1)
    ucx.save(tmp_path / "c", model.get_trainable_state_dict(), optimizer)
    assert ucx.load(tmp_path / "c").keys() == model.get_trainable_state_dict().keys()
    other = build_adapter("lora", seed=8, change_base=redraw_a_middle_row)
    before = logits(other)
    for target in other, other.model, other.get_trainable_state_dict():
        with pytest.raises(ucx.CheckpointError, match="other frozen weights"):
            ucx.resume(tmp_path / "c", target)
    assert_same(logits(other), before)
    ucx.resume(tmp_path / "c", same := build_adapter("lora", seed=8))
    assert_same(logits(same), logits(model))


def test_the_base_is_hashed_once_for_a_job(tmp_path, monkeypatch):
    read, hash_window = [], frozen._hash_window
    monkeypatch.setattr(
        frozen, "_hash_window", lambda key, *rest: read.append(key) or hash_window(key, *rest)
    )
    job_of("lora").ours(tmp_path / "trainer", save_steps=1).save_model()
    assert sorted(read) == sorted(build_base().state_dict())
    read.clear()
    model, _ = loop_job("lora")
    for _ in range(3):
        ucx.save(tmp_path / "own", model.get_trainable_state_dict())
    assert sorted(read) == sorted(build_base().state_dict())


def test_a_save_samples_the_base_once(tmp_path, monkeypatch):
    sampled, sample = [], frozen._sample
    monkeypatch.setattr(
        frozen, "_sample", lambda weight, read: sampled.append(weight) or sample(weight, read)
    )
    job_of("lora").ours(tmp_path, max_steps=3, save_steps=1)
    assert len(sampled) == (1 + 3) * len(build_base().state_dict())  # at the start too


class Drifting(library.TrainerCallback):
    """Changes a frozen weight, as a batch norm does its statistics."""

    def __init__(self, step=1):
        self.step = step

    def on_step_end(self, args, state, control, model, **others):
        if state.global_step == self.step:
            redraw_a_middle_row(model.model)


@pytest.mark.parametrize("name", slow_except(["unified", PICKLES], "unified"))
def test_a_frozen_weight_that_training_changes_is_saved(tmp_path, name, monkeypatch):
    monkeypatch.setattr(frozen, "_SAMPLE_BYTES", 64)
    job = job_of("lora", name)
    uninterrupted = job.ours(tmp_path / "uninterrupted", callbacks=[Drifting()], save_steps=1)
    job.ours(tmp_path / "second", tmp_path / "uninterrupted" / "checkpoint-1")
    assert continues(job.ours(tmp_path / "third", tmp_path / "second" / "checkpoint-2"), uninterrupted, 2)


def test_the_best_model_cannot_undo_a_later_change_of_a_frozen_weight(tmp_path):
    with pytest.raises(ucx.CheckpointError, match=r"checkpoint-2: it was trained on other frozen weights"):
        job_of("lora").ours(tmp_path, callbacks=[FirstIsBest(), Drifting(3)], **BEST)


@pytest.mark.parametrize("name", slow_except(ALL_FORMATS, MAIN_FORMAT))
@pytest.mark.parametrize("kind", slow_except(["lora", "lora-ga", *NLP_ONLY], "lora"))
@pytest.mark.also_paddleformers
def test_frozen_weights_in_an_adapters_file_stay_with_it_through_later_saves(tmp_path, kind, name):
    def deliver(trainer, folder):
        trainer.save_model(str(folder), **{"last_fc_to_hf": True} if FORMERS else {})
        loaded = load_with_library(kind, trainer.model, folder)
        assert_same(logits(loaded), logits(trainer.model))
        return loaded

    job = job_of(kind, name)
    loaded = deliver(job.ours(tmp_path / "first", callbacks=[Drifting()]), tmp_path / "stage 1")
    assert loaded.get_trainable_state_dict().keys() == build_adapter(kind).get_trainable_state_dict().keys()
    trainer = job.trainer(tmp_path / "second")
    trainer.model = trainer.model_wrapped = loaded
    ucx.attach(trainer).train()
    deliver(trainer, tmp_path / "stage 2")
    ucx.save(tmp_path / "own", loaded.get_trainable_state_dict())
    assert_same(logits(load_with_library(kind, loaded, tmp_path / "own")), logits(loaded))


def test_an_adapter_that_was_never_trained_here_is_delivered_without_its_base(tmp_path):
    trainer = ucx.attach(job_of("lora").trainer(tmp_path))
    trainer.save_model()
    assert ucx.load(tmp_path, part="peft_model").keys() == trainer.model.get_trainable_state_dict().keys()


def test_an_adapter_is_found_within_a_wrapper_and_among_frozen_objects(tmp_path):
    ucx.save(tmp_path / "wrapper", paddle.nn.Sequential(build_adapter("lora")))
    with pytest.raises(ucx.CheckpointError, match=r"0\.lora_alpha=8, not 2"):
        ucx.resume(tmp_path / "wrapper", paddle.nn.Sequential(build_adapter("lora", lora_alpha=2)))
    model = build_adapter("lora")
    gc.freeze()
    ucx.save(tmp_path / "dict", model.get_trainable_state_dict())
    with pytest.raises(ucx.CheckpointError, match="other frozen weights"):
        ucx.resume(tmp_path / "dict", build_adapter("lora", base_seed=8))


def test_the_librarys_loader_is_not_left_to_choose_between_two_copies(tmp_path):
    """LoRA-GA needs that loader."""
    job_of("lora-ga").upstream(tmp_path)
    folder = tmp_path / "checkpoint-4"
    stored = reference(folder, "peft_model")
    first, *rest = stored
    (folder / "peft_model-00001-of-00001.safetensors").unlink()
    stale = {key: stored[key] for key in rest} | {first: stored[first] + 1}
    write_checkpoint(folder, stale, {first: stored[first]}, part="peft_model")
    with pytest.raises(ucx.CheckpointError, match="several files hold"):
        job_of("lora-ga").ours(tmp_path / "ours", folder)


def test_a_trainer_that_is_set_to_pickles_continues_from_a_unified_adapter(tmp_path):
    first = job_of("lora").ours(tmp_path / "first", save_steps=2)
    resumed = job_of("lora", PICKLES).ours(tmp_path / "resumed", tmp_path / "first" / "checkpoint-2")
    assert resumed.losses == first.losses[2:]


def test_a_trainer_that_finds_no_adapter_in_its_format_raises(tmp_path):
    job_of("lora-ga").ours(tmp_path)
    with pytest.raises(ucx.CheckpointError, match="not in the format that the trainer is set to load"):
        job_of("lora-ga", PICKLES).ours(tmp_path, True, ignore_load_lr_and_optim=True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"r": 4}, r"holds it as \[16, 2\]"),
        ({"target_modules": [".*o_proj.*"]}, "'unused_weights'"),
    ],
)
def test_a_librarys_own_pickled_adapter_must_fit(tmp_path, change, cause):
    job_of("lora", PICKLES).upstream(tmp_path / "upstream")
    with pytest.raises(ucx.CheckpointError, match=cause):
        job_of("lora", PICKLES, **change).ours(
            tmp_path / "ours", tmp_path / "upstream" / "checkpoint-4", ignore_load_lr_and_optim=True
        )


@pytest.mark.also_paddleformers
def test_under_fast_loading_a_folder_without_the_adapters_weights_is_an_error(tmp_path):
    build_adapter("lora").lora_config.save_pretrained(str(tmp_path))
    with ucx.fast_loading(), pytest.raises(ucx.CheckpointError, match="would be untrained"):
        peft.LoRAModel.from_pretrained(build_base(), str(tmp_path))
    ucx.save(tmp_path / "saved", build_adapter("lora"))
    with ucx.fast_loading(), pytest.raises(ucx.CheckpointError, match="nothing was loaded"):
        peft.LoRAModel.from_pretrained(next(iter(build_base().children())), str(tmp_path / "saved"))


if not FORMERS:

    @pytest.mark.parametrize("name", ALL_FORMATS)
    def test_pissa_keeps_a_trainers_adapter_through_every_loader(tmp_path, name):
        trained = job_of("pissa", name).ours(tmp_path).model
        with ucx.fast_loading():
            loaded = [load_with_library("pissa", trained, tmp_path / "checkpoint-4")]
        if name == "unified":
            loaded += [build_adapter("pissa", seed=8) for _ in range(3)]
            ucx.load_into(loaded[1], tmp_path / "checkpoint-4", part="peft_model")
            ucx.load_into(loaded[2].get_trainable_state_dict(), tmp_path / "checkpoint-4", part="peft_model")
            ucx.resume(tmp_path / "checkpoint-4", loaded[3])
        for model in loaded:
            assert_same(logits(model), logits(trained))

    @pytest.mark.parametrize(
        ("folder", "options"), [("checkpoint-99", {}), ("final", {"save_on_each_node": True})]
    )
    @pytest.mark.usefixtures("own_saves")
    def test_pissa_is_delivered_right_where_nothing_is_committed(tmp_path, folder, options):
        trainer = job_of("pissa").ours(tmp_path, **options)
        trainer.save_model(str(tmp_path / folder))
        assert_same(
            logits(load_with_library("pissa", trainer.model, tmp_path / folder)), logits(trainer.model)
        )

    def test_pissa_takes_its_base_after_its_adapter_or_from_before_its_first_pass(tmp_path):
        ucx.save(tmp_path / "unused", build_adapter("pissa"))
        ucx.resume(tmp_path / "unused", model := build_adapter("pissa", base_seed=8))
        fresh = build_adapter("pissa")
        assert_same(logits(model), logits(fresh))
        assert_same(model.state_dict(), {key: value.numpy() for key, value in fresh.state_dict().items()})
        trained = job_of("pissa").ours(tmp_path / "trainer").model
        ucx.save(tmp_path / "base", build_base())
        model = build_adapter("pissa", base_seed=8)
        ucx.load_into(model, tmp_path / "trainer" / "checkpoint-4", part="peft_model")
        ucx.load_into(model, tmp_path / "base", strict=False)
        assert_same(logits(model), logits(trained))

    @pytest.mark.parametrize("evaluating", ["first", "resumed"])
    def test_pissa_resumes_if_only_one_run_evaluates_before_it_trains(tmp_path, evaluating):
        def run(name, resume=None):
            def prepare(trainer):
                ucx.attach(trainer)
                if name == evaluating:
                    trainer.evaluate()

            return job_of("pissa").run(prepare, tmp_path / name, resume)

        uninterrupted = run("first")
        assert continues(run("resumed", tmp_path / "first" / "checkpoint-2"), uninterrupted, 2)

    def test_the_stored_sample_of_an_adapter_checks_its_base_and_settings():
        sample = UPSTREAM.parent / "trainers" / "v1" / "adapter"
        ucx.resume(sample, model := build_adapter("lora", change_base=fill_with_ramps))
        assert_same(model.get_trainable_state_dict(), reference(sample))
        with pytest.raises(ucx.CheckpointError, match="other frozen weights"):
            ucx.resume(sample, build_adapter("lora"))
        with pytest.raises(ucx.CheckpointError, match="lora_alpha=8, not 4"):
            ucx.resume(sample, build_adapter("lora", change_base=fill_with_ramps, lora_alpha=4))

    def test_a_trainers_prefix_loads_in_an_own_loop(tmp_path):
        trained = job_of("prefix").ours(tmp_path).model
        resumed, loaded = build_adapter("prefix", seed=8), build_adapter("prefix", seed=8)
        ucx.resume(tmp_path / "checkpoint-4", resumed)
        ucx.load_into(loaded, tmp_path / "checkpoint-4", part="peft_model")
        assert_same(logits(resumed), logits(trained))
        assert_same(logits(loaded), logits(trained))
