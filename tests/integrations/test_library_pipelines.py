"""The libraries' own pipeline models on DualPipeV, against their plain twins in one process."""

from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from tests import gloo_support, plugin_device
from tests.integrations import cut_trainers, families, library_pipelines, pipelines
from tests.integrations.library_pipelines import CASES, MASKED, PIPELINE, SAMPLE, Case, trainer_of
from tests.integrations.pipelines import LAST
from tests.integrations.runs import DEFAULT_FORMAT, FORMERS
from tests.launching import Job, runs_on
from tests.processes import launch
from tests.samples import assert_same, reference
from tests.state.jobs import weights

GLOO = Job(2, pipelines.start_fleet, PIPELINE, name="library")
SHARDED = cut_trainers.AMP | {"sharding": "stage1", cut_trainers.SHARDING: 2, "max_grad_norm": 1.0}
SHARDED |= {"split_param": True} if FORMERS else {}
QUICK = "llama, measured", "llama, lora on one rank", "qwen2, dpo, not attached"
SLOW = [name for name in CASES if name not in QUICK]


def _cases(names):
    return [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def output_of(tmp_path_factory):
    """The quick cases share a launch, and so do the slow ones."""
    folder = tmp_path_factory.mktemp("pipelines")

    def output(name):
        if not (folder / name).exists():
            cases = QUICK if name in QUICK else SLOW
            launch(library_pipelines.__file__, folder, *cases, logs=folder / "logs", timeout=280)
        return folder / name

    return output


@pytest.fixture(autouse=True)
def _older_paddle(monkeypatch):
    families.as_before_paddle_3_3(monkeypatch)


def _plain_twin(name, output):
    trainer = trainer_of(CASES[name], output, False)
    if CASES[name].attach:
        trainer.evaluate()
    trainer.train()
    return trainer


def _assert_same_losses(actual, expected):
    assert [line[:2] for line in actual] == [line[:2] for line in expected]
    np.testing.assert_allclose([line[2] for line in actual], [line[2] for line in expected], 0, 2e-6)


def _assert_close_weights(model, twin):
    actual, expected = weights(model), weights(twin)
    assert actual.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(actual[key], expected[key], 0, 2e-5, err_msg=key)


@pytest.mark.parametrize("name", _cases(CASES))
def test_it_trains_as_its_plain_twin_which_then_loads_and_resumes_it(output_of, name, tmp_path):
    """Weight decay is strong, so a parameter that only one of the two decays would show."""
    output, case, twin = output_of(name), CASES[name], _plain_twin(name, tmp_path / "twin")
    _assert_same_losses(pipelines.result(output.parent, name), twin.logged)
    assert twin.logged[-1][2] != twin.logged[0][2]
    part = "peft_model" if case.lora else "model"
    stored, plain = (set(reference(Path(folder) / LAST, part)) for folder in (output, twin.args.output_dir))
    assert stored
    assert stored - {"lm_head.weight"} == plain - {"lm_head.weight"}
    assert stored <= set(twin.model.model.state_dict() if case.lora else twin.model.state_dict())

    if case.lora:
        base = library_pipelines.model_of(case, False)
        loaded = type(twin.model).from_pretrained(base, str(output / "final"))
    else:
        options = {"load_checkpoint_format": "unified_checkpoint"} if FORMERS else {}
        loaded = type(twin.model).from_pretrained(str(output / "final"), config=twin.model.config, **options)
    _assert_close_weights(loaded, twin.model)

    if case.attach:
        resumed = ucx.attach(trainer_of(case, tmp_path / "resumed", False))
        with pytest.warns(RuntimeWarning, match="world size changed"):
            resumed.train(resume_from_checkpoint=output / "checkpoint-2")
        _assert_same_losses(resumed.logged, pipelines.after(2, twin.logged))
        _assert_close_weights(resumed.model, twin.model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama, measured", "llama, dpo"])
def test_it_trains_on_mlus_as_its_plain_twin(name, tmp_path):
    options = {"devices": "0,1", "env": plugin_device.with_devices(2)}
    launch(library_pipelines.__file__, tmp_path, name, logs=tmp_path / "logs", **options)
    _assert_same_losses(pipelines.result(tmp_path, name), _plain_twin(name, tmp_path / "twin").logged)


def _run(case, output, checkpoint=None, **options):
    trainer = trainer_of(case, output, True, evaluation_strategy="no", **options)
    ucx.attach(trainer, dualpipev=case.attach).train(resume_from_checkpoint=checkpoint)
    return trainer


@runs_on(slow=[GLOO])
@pytest.mark.parametrize("options", [{}, DEFAULT_FORMAT], ids=["unified", "default"])
@pytest.mark.parametrize("lora", [None, library_pipelines.FIRST_LAYER])
def test_a_restart_keeps_the_measured_cut_and_is_exact_with_dropout(tmp_path, options, lora):
    dropout = {"attention_dropout": 0.2}
    cut = {"sample": SAMPLE, "path": tmp_path / "cut.json"}
    case = Case("Qwen2", library_pipelines.TIED | dropout, MASKED, cut=cut, attach={"max_activations": 8})
    case = case._replace(lora=lora, cut={}) if lora else case
    first = _run(case, tmp_path / "first", **options)
    again = _run(case, tmp_path / "again", tmp_path / "first" / "checkpoint-2", **options)
    assert again.logged == pipelines.after(2, first.logged)
    assert_same(again.model.state_dict(), weights(first.model))


@runs_on(slow=[Job(4, pipelines.start_fleet, PIPELINE | SHARDED, mlu=True, name="sharded")])
@pytest.mark.parametrize("name", ["llama, measured", "llama, lora on one rank"])
def test_it_resumes_exactly_in_16_bits_beside_sharding(name, tmp_path, monkeypatch):
    # Paddle offers split_param on GPUs, for which the emulator stands here.
    monkeypatch.setattr(cut_trainers.tensor_fusion_helper, "get_current_device_type", lambda: "gpu")
    case, options = CASES[name], SHARDED | (DEFAULT_FORMAT if FORMERS else {})
    case = case._replace(cut=case.cut and case.cut | {"path": tmp_path / "cut.json"})
    first = _run(case, tmp_path / "first", **options)
    again = _run(case, tmp_path / "again", tmp_path / "first" / "checkpoint-2", **options)
    assert again.logged == pipelines.after(2, first.logged)
    assert_same(again.model.state_dict(), weights(first.model))


@runs_on(slow=[GLOO])
@pytest.mark.parametrize("options", [{}, DEFAULT_FORMAT], ids=["unified", "default"])
def test_it_resumes_at_another_cut(tmp_path, options):
    case = Case("Llama", library_pipelines.TIED, MASKED)
    first = _run(case, tmp_path / "first", **options)
    moved = case._replace(cut={"seg_method": [0, 1, 4, 6, 7]})
    again = _run(moved, tmp_path / "again", tmp_path / "first" / "checkpoint-2", **options)
    assert again.model.segment_parts != first.model.segment_parts
    _assert_same_losses(again.logged, pipelines.after(2, first.logged))


@runs_on(slow=[GLOO])
@pytest.mark.parametrize("saved", ["unified"] + ["pickles", "pickles, by the library alone"] * (not FORMERS))
def test_from_pretrained_loads_it_at_any_cut(tmp_path, saved):
    case = Case("Llama", library_pipelines.TIED, MASKED)
    trainer = trainer_of(case, tmp_path, True, max_steps=2, **{} if saved == "unified" else DEFAULT_FORMAT)
    (trainer if "alone" in saved else ucx.attach(trainer)).train()
    trainer.save_model(str(tmp_path / "final"))
    paddle.distributed.all_gather_object(by_rank := [], weights(trainer.model))
    expected, pipe, plain = by_rank[0] | by_rank[1], type(trainer.model), families.causal_lm("Llama")
    cuts = {}, {"seg_method": [0, 1, 4, 6, 7]}, {"sample": SAMPLE}
    loads = [(pipe, partial(ucx.pipeline.use_dualpipev, **cut)) for cut in cuts]
    if "alone" not in saved:
        loads += [(plain, nullcontext), (plain, ucx.fast_loading)] * (not FORMERS)
        assert_same(ucx.load(tmp_path / "final"), expected) if saved == "pickles" else None
    options = {"load_checkpoint_format": "unified_checkpoint"} if FORMERS else {}
    for folder, (kind, context) in product(["final", "checkpoint-2"], loads):
        with context():
            loaded = kind.from_pretrained(str(tmp_path / folder), **options)
        assert_same(loaded.state_dict(), {key: expected[key] for key in loaded.state_dict()})


def _start_hybrid(**degrees):
    gloo_support.enable_hybrid_parallel()
    pipelines.start_fleet(**PIPELINE | degrees)


@runs_on(slow=[Job(4, _start_hybrid, name="2x2data")])
def test_it_saves_and_resumes_in_the_default_format_beside_data_parallelism(tmp_path):
    case = Case("Llama", library_pipelines.TIED, MASKED)
    first = _run(case, tmp_path / "first", **DEFAULT_FORMAT)
    again = _run(case, tmp_path / "again", tmp_path / "first" / "checkpoint-2", **DEFAULT_FORMAT)
    assert again.logged == pipelines.after(2, first.logged)
    assert_same(again.model.state_dict(), weights(first.model))


@runs_on(slow=[GLOO])
def test_a_reference_model_that_is_not_v_shaped_is_refused(tmp_path):
    trainer = trainer_of(Case("Llama", dpo=True), tmp_path, True)
    trainer.ref_model = library_pipelines.model_of(Case("Llama"), False)
    with pytest.raises(ucx.PipelineError, match=r"ref_model.*Build both inside"):
        ucx.attach(trainer).train()


if not FORMERS:  # which saves no pickles

    @runs_on(slow=[Job(4, _start_hybrid, {"tensor_parallel_degree": 2}, name="2x2tensor")])
    def test_tensor_parallel_pickles_load_in_the_librarys_own_cut(tmp_path):
        case = Case("Llama", {"tensor_parallel_output": False}, MASKED)
        trainer = _run(case, tmp_path, max_steps=2, tensor_parallel_degree=2, **DEFAULT_FORMAT)
        paddle.distributed.all_gather_object(by_rank := [], weights(trainer.model))
        first, second = (by_rank[rank] for rank in trainer.model_wrapped.pp_group.ranks)
        loaded = type(trainer.model).from_pretrained(
            str(tmp_path / "checkpoint-2"), config=trainer.model.config
        )
        assert len(loaded.segment_parts) == 3
        assert_same(loaded.state_dict(), {key: (first | second)[key] for key in loaded.state_dict()})
        again = _run(
            case, tmp_path / "again", tmp_path / "checkpoint-2", tensor_parallel_degree=2, **DEFAULT_FORMAT
        )
        assert again.state.global_step == 4
