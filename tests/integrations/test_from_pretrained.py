"""What `save` wrote for a library's model, read by that library with its default arguments, and by us."""

import shutil

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.cli import main
from tests.integrations.hub_folders import only_our_reader
from tests.integrations.runs import FORMERS, SHAPE, models
from tests.samples import UPSTREAM, assert_same
from tests.state.jobs import flip_bit, weights

GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "pad_token_id": 0}
MODELS = {
    "llama": ("Llama", {}),
    "tied": ("Llama", {"tie_word_embeddings": True}),
    "qwen2, fused": ("Qwen2", GROUPED | {"fuse_attention_qkv": True, "fuse_attention_ffn": True}),
}
if FORMERS:
    del MODELS["qwen2, fused"]
    EXPERTS = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 8, "moe_layer_start_index": 1}
    MODELS |= {
        "ernie, fused": ("Ernie4_5", GROUPED),
        "ernie, experts": ("Ernie4_5_Moe", GROUPED | EXPERTS | {"num_hidden_layers": 2}),
        "phi3, reordered": ("Phi3", GROUPED),
        "gpt-oss": ("GptOss", GROUPED | {"num_local_experts": 4, "num_hidden_layers": 2}),
    }


def build(name, seed=0):
    family, options = MODELS[name]
    model = getattr(models, f"{family}ForCausalLM")(getattr(models, f"{family}Config")(**SHAPE | options))
    draws = np.random.default_rng(seed)
    for parameter in model.parameters():
        parameter.set_value(draws.standard_normal(parameter.shape, "float32"))
    return model


@pytest.mark.parametrize("name", MODELS)
def test_every_reader_gets_the_models_weights_back(tmp_path, name):
    ucx.save(folder := tmp_path / "c", model := build(name))
    expected = weights(model)
    assert_same(type(model).from_pretrained(str(folder)).state_dict(), expected)
    with only_our_reader():
        assert_same(type(model).from_pretrained(str(folder)).state_dict(), expected)
    assert_same(ucx.load(folder), expected)
    ucx.load_into(other := build(name, 1), folder)
    assert_same(other.state_dict(), expected)
    ucx.resume(folder, state := dict(build(name, 2).state_dict()))
    assert_same(state, expected)
    columns = ucx.load(folder, keys="*proj.weight", slices={"*proj.weight": ucx.Slice.column(1, 2, fused=2)})
    for key, tensor in columns.items():
        assert_same(tensor, np.hstack(np.hsplit(expected[key], 4)[1::2]))
    assert main(["verify", str(folder)]) == 0


def test_half_precision_comes_back_beside_its_master_weights(tmp_path):
    model = build("llama").to(dtype="bfloat16")
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), multi_precision=True)
    optimizer._create_accumulators(paddle.static.default_main_program().global_block(), model.parameters())
    for master in optimizer._master_weights.values():
        master.set_value(master + 1)
    for _ in range(2):
        ucx.save(tmp_path / "c", model, optimizer)
    loaded = models.AutoModelForCausalLM.from_pretrained(str(tmp_path / "c"))
    assert_same(loaded.state_dict(), weights(model))
    resumed = paddle.optimizer.AdamW(parameters=loaded.parameters(), multi_precision=True)
    ucx.resume(tmp_path / "c", loaded, resumed)
    for first, second in zip(
        *(optimizer._master_weights.values(), resumed._master_weights.values()), strict=True
    ):
        assert_same(second, first.numpy())


def test_a_configuration_does_not_outlast_its_weights(tmp_path):
    ucx.save(tmp_path / "c", model := build("llama"))
    ucx.save(tmp_path / "c", model.state_dict())
    assert not (tmp_path / "c" / "config.json").exists()


def test_fast_loading_checks_the_checksums(tmp_path):
    ucx.save(tmp_path / "c", model := build("llama"))
    flip_bit(next(tmp_path.glob("c/model-*")), 90_000)
    with ucx.fast_loading(), pytest.raises(ucx.CheckpointError, match="checksum"):
        type(model).from_pretrained(str(tmp_path / "c"))


if FORMERS:

    def test_its_unified_loader_reads_the_same_with_and_without_ours(tmp_path):
        ucx.save(tmp_path / "c", model := build("llama"))
        options = {"load_checkpoint_format": "unified_checkpoint"}
        assert_same(type(model).from_pretrained(str(tmp_path / "c"), **options).state_dict(), weights(model))
        with ucx.fast_loading():
            loaded = type(model).from_pretrained(str(tmp_path / "c"), **options)
        assert_same(loaded.state_dict(), weights(model))

    def test_a_model_that_its_library_cannot_give_back_gets_no_config(tmp_path, caplog):
        """Gemma 3's rules fill the head from the embedding, tied or not."""
        model = models.Gemma3ForCausalLM(models.Gemma3TextConfig(**SHAPE | GROUPED))
        ucx.save(tmp_path / "c", model)
        assert "it would fill 'lm_head.weight' from another tensor" in caplog.text
        assert not (tmp_path / "c" / "config.json").exists()
        assert_same(ucx.load(tmp_path / "c"), weights(model))

    def test_the_stored_sample_is_what_the_library_expects(tmp_path):
        sample = UPSTREAM.parent / "training" / "layout"
        loaded = models.Ernie4_5ForCausalLM.from_pretrained(str(shutil.copytree(sample, tmp_path / "c")))
        assert_same(loaded.state_dict(), weights(ucx.load(sample)))
