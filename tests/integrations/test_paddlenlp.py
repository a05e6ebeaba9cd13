"""Against the real PaddleNLP. It runs only in that environment."""

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.quantization.unified_checkpoint_quantization import (
    dequant_unified_optimizer,
    quant_unified_optimizer,
)
from paddlenlp.transformers import Qwen2Config, Qwen2ForCausalLM, Qwen2ForCausalLMPipe
from paddlenlp.transformers.conversion_utils import get_tensor_parallel_split_func
from safetensors.numpy import load_file

import paddle_ucx as ucx
from tests.launching import Job, runs_on
from tests.samples import UPSTREAM, assert_same, noise, reference, values, write_file


def qwen(name):
    return Qwen2ForCausalLM(Qwen2Config.from_pretrained(str(UPSTREAM / name)))


@pytest.mark.parametrize("name", ["nlp-base", "nlp2-tp"])
def test_a_model_computes_what_from_pretrained_computes(name):
    ours, theirs = qwen(name), Qwen2ForCausalLM.from_pretrained(str(UPSTREAM / name))
    ucx.load_into(ours, UPSTREAM / name)
    ours.eval()
    theirs.eval()
    tokens = paddle.to_tensor([[5, 9, 33, 2]])
    assert_same(ours(tokens)[0], values(theirs(tokens)[0]))


@pytest.mark.parametrize("part", ["model", "master_weights"])
def test_bfloat16_and_master_weights_enter_a_float32_model(part):
    model = qwen("nlp-bf16h")
    model.to(dtype="float32")
    ucx.load_into(model, UPSTREAM / "nlp-bf16h", part=part)
    expected = {
        key: array.astype("float32") for key, array in reference(UPSTREAM / "nlp-bf16h", part).items()
    }
    assert_same(model.state_dict(), expected)


def test_lora_enters_the_wrapped_model():
    config = LoRAConfig(target_modules=[".*o_proj.*", ".*down_proj.*"], r=2, dtype="float32")
    lora = LoRAModel(qwen("nlp-lora"), config)
    ucx.load_into(lora, UPSTREAM / "nlp-lora", part="peft_model")
    adapter = {key: tensor for key, tensor in lora.model.state_dict().items() if "lora_" in key}
    assert_same(adapter, reference(UPSTREAM / "nlp-lora", "peft_model"))


class GrowableDict(dict):
    """PaddleNLP's O2 code adds keys while it iterates, which fails on a plain dict."""

    def keys(self):
        return list(self)


def assert_dequantized_alike(file, stage):
    stored = {key: paddle.to_tensor(array) for key, array in load_file(file).items()}
    scales = {key: stored.pop(key) for key in list(stored) if "@" in key}
    ours, theirs = ucx.load(file), dequant_unified_optimizer(GrowableDict(stored), stage, scales, use_pd=True)
    assert sorted(ours) == sorted(theirs)
    for key in theirs:
        np.testing.assert_allclose(ours[key].numpy(), theirs[key].numpy(), rtol=2e-6, err_msg=key)


@pytest.mark.parametrize(("name", "stage"), [("nlp2-O1", "O1"), ("pf2-O1", "O1"), ("nlp2-O2", "O2")])
def test_saved_moments_dequantize_as_in_paddlenlp(name, stage):
    assert_dequantized_alike(UPSTREAM / name / "optimizer-00001-of-00001.safetensors", stage)


@pytest.mark.parametrize("stage", ["O1", "O2"])
def test_moments_that_span_several_reads_dequantize_as_in_paddlenlp(tmp_path, stage):
    state = {"w/moment1_0": noise(1600, 1000), "w/moment2_0": noise(1600, 1000, seed=1) ** 2}
    quantized = quant_unified_optimizer(state, "optimizer_weight", stage)
    assert_dequantized_alike(write_file(tmp_path / "optimizer.safetensors", quantized), stage)


@pytest.mark.parametrize(
    ("options", "shard"),
    [
        ({"is_column": False}, ucx.Slice.row(2, 4)),
        ({"is_column": True}, ucx.Slice.column(2, 4)),
        ({"is_naive_2fuse": True}, ucx.Slice.column(2, 4, fused=2)),
        ({"is_naive_3fuse": True}, ucx.Slice.column(2, 4, fused=3)),
    ],
)
def test_slices_equal_paddlenlps_split_functions(tmp_path, options, shard):
    weight = noise(8, 48)
    expected = get_tensor_parallel_split_func(4, 2)(weight, **options)
    assert_same(ucx.load(write_file(tmp_path / "w", {"w": weight}), slices={"w": shard})["w"], expected)


def start_pipeline():
    paddle.distributed.ParallelEnv._device_id = (
        0  # fleet's pipeline reads it, and Paddle sets none on the CPU
    )
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"pp_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)


@runs_on(slow=[Job(2, start_pipeline, name="pipeline")])
def test_two_pipeline_stages_each_take_their_keys():
    config = Qwen2Config.from_pretrained(str(UPSTREAM / "nlp-base"), pipeline_parallel_degree=2)
    stage, stored = Qwen2ForCausalLMPipe(config), reference(UPSTREAM / "nlp-base")
    report = ucx.load_into(fleet.distributed_model(stage), UPSTREAM / "nlp-base")
    assert report.loaded_keys
    assert report.unexpected_keys
    assert_same(stage.state_dict(), {key: stored[key] for key in stored if key not in report.unexpected_keys})
