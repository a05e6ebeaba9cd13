"""Exports of the libraries' models, read by those libraries with their default arguments."""

import json
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.backend import flex
from paddle_ucx.cli import main
from tests.integrations.families import MODELS, build, class_of, config_of, save_as_held
from tests.integrations.runs import FORMATS, FORMERS, LIBRARY, Job, build_model
from tests.samples import assert_same, reference
from tests.state.jobs import weights

QUICK = "llama, tied", "llama, square", "llama, fused", "ernie", "ernie, experts", "qwen2, experts"
each_model = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in MODELS]
)


@each_model
def test_from_pretrained_and_load_into_give_the_weights_back(tmp_path, name):
    source = save_as_held(model := build(name), tmp_path / "source")
    exported = ucx.export(source, tmp_path / "export", max_file_size="20kB")
    assert len(list(exported.glob("model-*"))) > 1
    assert_same(class_of(name).from_pretrained(str(exported)).state_dict(), weights(model))
    assert_same(ucx.load(exported), weights(model))
    ucx.load_into(other := build(name, 1), exported)
    assert_same(other.state_dict(), weights(model))


@each_model
def test_hugging_faces_layout_leads_back(tmp_path, name):
    ucx.save(tmp_path / "source", model := build(name))
    there = ucx.export(tmp_path / "source", tmp_path / "hf", "hf")
    back = ucx.export(there, tmp_path / "back", library=LIBRARY)
    assert_same(reference(ucx.export(back, tmp_path / "again", "hf")), reference(there))
    loaded = weights(class_of(name).from_pretrained(str(back)))
    if "fuse_attention_qkv" in MODELS[name][1]:  # for PaddleNLP nothing is fused again
        assert_same(ucx.load(back), loaded)
    else:
        assert_same(loaded, weights(model))


def test_a_cast_model_is_built_in_its_dtype(tmp_path):
    source = save_as_held(model := build("llama"), tmp_path / "source")
    loaded = type(model).from_pretrained(str(ucx.export(source, tmp_path / "e", dtype="bfloat16")))
    assert_same(loaded.state_dict(), {key: array.astype("bfloat16") for key, array in weights(model).items()})


@pytest.mark.parametrize("form", FORMATS)
def test_a_trainers_own_checkpoint_is_listed_and_exported(tmp_path, form, capsys):
    trainer = Job(FORMATS[form] | {"max_steps": 1}).upstream(output := tmp_path / "output")
    capsys.readouterr()
    assert main(["list", "--json", str(output)]) == 0
    [listed] = json.loads(capsys.readouterr().out)["checkpoints"]
    expected = "unified" if form == "unified" else "flex_checkpoint" if FORMERS else "pdparams"
    assert (listed["format"], listed["world_size"], listed["degrees"]) == (expected, 1, {})
    assert (listed["state"], listed["latest"], listed["has_manifest"]) == ("complete", True, False)
    trainer.model.config.save_pretrained(str(output))
    exported = ucx.export(output / "checkpoint-1", tmp_path / "export")
    assert_same(type(trainer.model).from_pretrained(str(exported)).state_dict(), weights(trainer.model))


def test_a_trainers_final_model_is_replaced_only_with_overwrite(tmp_path):
    trainer = Job({"max_steps": 1}).ours(tmp_path / "output")
    trainer.save_model(str(final := tmp_path / "final"))
    source = save_as_held(model := build("llama"), tmp_path / "source")
    with pytest.raises(ucx.CheckpointError, match="a model that a trainer saved"):
        ucx.export(source, final)
    assert_same(ucx.load(ucx.export(source, final, overwrite=True)), weights(model))


def test_an_adapter_is_exported_for_its_loader_or_merged_and_never_dropped(tmp_path, caplog):
    model = build_model(lora=True)
    for key, tensor in model.state_dict().items():
        if "lora_B" in key:
            tensor.set_value(paddle.full_like(tensor, 0.1))
    ucx.save(tmp_path / "c", model)
    model.model.config.save_pretrained(str(base := tmp_path / "base"))
    with pytest.raises(ucx.CheckpointError, match=r"has an adapter.*lora_A.*merge\(\)"):
        ucx.export(tmp_path / "c", tmp_path / "hf", "hf", config=base)
    whole = ucx.export(tmp_path / "c", tmp_path / "whole", config=base)
    assert "gets no config.json" in caplog.text
    assert not (whole / "config.json").exists()
    assert_same(ucx.load(whole), weights(ucx.load(tmp_path / "c")))

    adapter = ucx.export(tmp_path / "c", tmp_path / "adapter", part="peft_model")
    loaded = import_module(f"{LIBRARY}.peft").LoRAModel.from_pretrained(build_model(), str(adapter))
    assert_same(loaded.state_dict(), weights(model))

    model.merge()
    ucx.save(tmp_path / "c", model)
    merged = reference(ucx.export(tmp_path / "c", tmp_path / "hf", "hf", config=base))
    [weight] = [array for key, array in weights(model).items() if key.endswith("o_proj.weight")]
    assert_same(merged["model.layers.0.self_attn.o_proj.weight"], weight.T)


if FORMERS:

    @pytest.mark.parametrize("name", ["ernie", "ernie, experts", "qwen2, experts"])
    def test_the_tensors_are_those_of_the_models_own_rules(tmp_path, name):
        ucx.save(tmp_path / "by rules", model := build(name))
        exported = ucx.export(save_as_held(model, tmp_path / "source"), tmp_path / "hf", "hf")
        assert_same(reference(exported), reference(tmp_path / "by rules"))

    @pytest.mark.parametrize(
        "options", [{}, {"save_to_hf": False}, {"save_checkpoint_format": "unified_checkpoint"}]
    )
    def test_what_save_pretrained_writes_of_fused_weights_is_read(tmp_path, options):
        (model := build("ernie")).save_pretrained(str(tmp_path / "source"), **options)
        assert_same(ucx.load(ucx.export(tmp_path / "source", tmp_path / "export")), weights(model))

    def test_its_unified_checkpoint_of_fused_weights_is_read(tmp_path):
        trainer = Job({"max_steps": 1}).trainer(tmp_path)
        trainer = type(trainer)(
            model=build("ernie"),
            args=trainer.args,
            train_dataset=trainer.train_dataset,
            data_collator=trainer.data_collator,
        )
        trainer.train()
        assert_same(ucx.load(ucx.export(tmp_path / "checkpoint-1", tmp_path / "e")), weights(trainer.model))

    @pytest.mark.parametrize("name", ["qwen2", "qwen3", "qwen2, experts", "qwen3, experts"])
    def test_paddlefleets_names_follow_the_rules_of_its_classes(tmp_path, name):
        """PaddleFleet needs a GPU, so its tensors are made by those rules alone."""
        there = ucx.export(save_as_held(build(name), tmp_path / "source"), tmp_path / "hf", "hf")
        state = ucx.load(ucx.export(there, tmp_path / "fleet", library=LIBRARY))
        fleet_class, config = class_of(name, fleet=True), config_of(name)
        config.moe_expert_fusion = False
        rules = {rule: getattr(fleet_class, rule) for rule in ("_gen_aoa_config", "_gen_inv_aoa_config")}
        shapes = {key: tuple(tensor.shape) for key, tensor in state.items()}
        _, copies = flex.conversions(SimpleNamespace(config=config, **rules), shapes)
        stored = reference(there)
        expected = {key: np.full(shape, np.nan, "float32") for key, shape in shapes.items()}
        for key, array in expected.items():
            for copy in copies[key]:
                array[copy.target] = stored[copy.stored_key][copy.source].transpose(copy.axes)
        assert "model.embedding.embed_tokens.weight" in state
        assert_same(state, expected)
        paddle.distributed.save_state_dict(state, str(tmp_path / "flex"))
        assert_same(reference(ucx.export(tmp_path / "flex", tmp_path / "again", "hf", config=there)), stored)
