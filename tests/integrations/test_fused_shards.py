"""PaddleNLP's Llama with fused projections, at other tensor-parallel degrees."""

import numpy as np
import paddle
import pytest
from paddle.distributed import get_rank, get_world_size

import paddle_ucx as ucx
from tests.integrations.runs import FORMERS, SHAPE, models
from tests.integrations.test_resharding import logits
from tests.launching import runs_on
from tests.state.layouts import in_one_process, job

pytestmark = [
    pytest.mark.skipif(FORMERS, reason="its models have no tensor-parallel mappings"),
    pytest.mark.filterwarnings("ignore:.*world size changed"),
]


def build(rank):
    config = models.LlamaConfig(**SHAPE | {"num_attention_heads": 4, "initializer_range": 0.5})
    config.tensor_parallel_degree, config.tensor_parallel_rank = get_world_size(), rank
    config.tensor_parallel_output = False
    config.fuse_attention_qkv = config.fuse_attention_ffn = True  # the constructor ignores these
    return models.LlamaForCausalLM(config).eval()


def with_lora():
    from paddlenlp.peft import LoRAConfig, LoRAModel

    targets = [".*qkv_proj", ".*gate_up_fused_proj", ".*down_proj"]
    config = LoRAConfig(target_modules=targets, r=2, dtype="float32", tensor_parallel_degree=get_world_size())
    model, generator = LoRAModel(build(get_rank()), config), np.random.default_rng(0)
    factors = [weight for key, weight in model.named_parameters() if "lora_" in key]
    assert len(factors) == 2 * len(targets)
    for weight in factors:
        shift = get_rank() if weight.is_distributed else 0
        weight.set_value((generator.normal(size=weight.shape) + shift).astype("float32") / 2)
    model.eval()
    return model


def compare_alone(folder):
    model = with_lora()
    ucx.resume(folder, model)
    np.testing.assert_allclose(logits(model), np.load(folder.with_name("logits0.npy")), atol=1e-3)
    ucx.save(folder.with_name("whole"), model)


@runs_on(slow=[job("tensor")])
def test_lora_on_a_fused_weight_is_fused_too(tmp_path):
    model = with_lora()
    expected = logits(model)
    np.save(tmp_path / f"logits{get_rank()}.npy", expected)
    ucx.save(tmp_path / "c", model)
    in_one_process(compare_alone, tmp_path / "c")
    ucx.resume(tmp_path / "whole", model)
    np.testing.assert_array_equal(logits(model), expected)


@runs_on(job("tensor"))
def test_lora_is_joined_as_its_weight_is(tmp_path):
    model, key = with_lora(), "llama.layers.0.mlp.gate_up_fused_proj.lora_B"
    ucx.save(tmp_path / "c", model)
    shard = ucx.load(tmp_path / "c", keys=key, slices={key: ucx.Slice.column(get_rank(), 2, fused=2)})[key]
    np.testing.assert_array_equal(shard.numpy(), model.model.state_dict()[key].numpy())


@runs_on(job("tensor"))
def test_a_config_that_leaves_the_rank_at_0_gets_each_ranks_shard(tmp_path):
    paddle.seed(get_rank())
    model, resumed = build(rank=0), build(rank=0)
    ucx.save(tmp_path / "shards", model)
    ucx.save(tmp_path / "whole", ucx.load(tmp_path / "shards"))
    ucx.resume(tmp_path / "whole", resumed)
    np.testing.assert_array_equal(logits(resumed), logits(model))
