"""A library's model, saved by `ucx.save` at tensor parallel 2, gives the same logits in one process."""

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from tests.integrations.runs import FORMERS, SHAPE, models
from tests.launching import runs_on
from tests.state.layouts import in_one_process, job

SLOW = [
    pytest.param(name, marks=pytest.mark.slow) for name in (["Llama", "Ernie4_5"] if FORMERS else ["Qwen2"])
]
MODELS = SLOW if FORMERS else ["Llama", *SLOW]


def build(name):
    rank, ranks = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
    degree = "tensor_model_parallel_size" if FORMERS else "tensor_parallel_degree"
    options = {
        degree: ranks,
        "tensor_parallel_rank": rank,
        "tensor_parallel_output": False,
        "initializer_range": 0.5,
    }
    options |= {"fuse_attention_qkv": True, "fuse_attention_ffn": True, "num_attention_heads": 4}
    config = getattr(models, f"{name}Config")(**SHAPE | options)
    return getattr(models, f"{name}ForCausalLM")(config).eval()


def logits(model):
    output = model(paddle.to_tensor([[3, 60, 17, 40]]))
    return (output[0] if isinstance(output, tuple) else getattr(output, "logits", output)).numpy()


def compare_alone(folder, name):
    model = build(name)
    with pytest.warns(RuntimeWarning, match="world size changed"):
        ucx.resume(folder, model)
    np.testing.assert_allclose(logits(model), np.load(folder.with_name("logits0.npy")), atol=1e-4)


@runs_on(job("tensor"))
@pytest.mark.parametrize("name", MODELS)
def test_fused_weights_join_rightly(tmp_path, name):
    model = build(name)
    np.save(tmp_path / f"logits{paddle.distributed.get_rank()}.npy", logits(model))
    ucx.save(tmp_path / "c", model)
    in_one_process(compare_alone, tmp_path / "c", name)
