"""A tiny model of each family that `export` knows, from whichever of the two libraries is installed."""

import sys
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from tests.integrations.runs import FORMERS, SHAPE, models

SIZES = SHAPE | {"vocab_size": 70, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "rope_theta": 500.0}
TOKENS = [[5, 9, 31, 2, 69, 17, 40, 8, 55, 23, 11, 65]]

TIED = {"tie_word_embeddings": True}
# Every matrix is square, so no shape gives a wrong transpose away.
SQUARE = {"vocab_size": 32, "intermediate_size": 32, "num_key_value_heads": 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
QWEN2_EXPERTS = EXPERTS | {"shared_expert_intermediate_size": 20}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 2.0}
LLAMA3 |= {"original_max_position_embeddings": 8}

MODELS = {
    "llama": ("Llama", {}),
    "llama, tied": ("Llama", TIED),
    "llama, square": ("Llama", SQUARE),
    "llama, rope of llama 3": ("Llama", {"rope_scaling": LLAMA3}),
}
if FORMERS:
    ERNIE_EXPERTS = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 12, "head_dim": 8}
    MODELS |= {
        "llama, biases": ("Llama", {"attention_bias": True, "mlp_bias": True}),
        "ernie": ("Ernie4_5", {"head_dim": 12}),
        "ernie, tied": ("Ernie4_5", TIED | {"head_dim": 8}),
        "ernie, experts": ("Ernie4_5_Moe", ERNIE_EXPERTS),
        "qwen2": ("Qwen2", {}),
        "qwen2, window": ("Qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        "qwen3": ("Qwen3", TIED | {"head_dim": 12}),
        "qwen2, experts": ("Qwen2Moe", QWEN2_EXPERTS),
        "qwen3, experts": ("Qwen3Moe", EXPERTS | {"norm_topk_prob": True}),
    }
else:
    FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
    MODELS |= {
        "llama, fused": ("Llama", FUSED),
        "llama, linear rope": ("Llama", {"rope_scaling_type": "linear", "rope_scaling_factor": 2}),
        "llama, ntk": ("Llama", {"rope_scaling_type": "ntk", "rope_scaling_factor": 2}),
        "llama, dynamic ntk": (
            "Llama",
            {"rope_scaling_type": "dynamic_ntk", "rope_scaling_factor": 2, "max_position_embeddings": 8},
        ),
        "qwen2": ("Qwen2", {"rope_scaling": {"type": "linear", "factor": 4.0}}),  # which PaddleNLP ignores
        "qwen2, fused and tied": ("Qwen2", FUSED | TIED),
        "mistral": ("Mistral", TIED | {"sliding_window": 4}),  # and these two
        "mixtral": ("Mixtral", {"num_local_experts": 4}),
        "qwen2, experts": ("Qwen2Moe", FUSED | QWEN2_EXPERTS),
    }


def config_of(name):
    family, options = MODELS[name]
    return getattr(models, f"{family}Config")(**SIZES | options)


def class_of(name, fleet=False):
    return causal_lm(MODELS[name][0], fleet=fleet)


def causal_lm(family, suffix="", fleet=False):
    """PaddleFormers' Qwen modules import PaddleFleet, though their older classes do without it."""
    if not FORMERS or "Qwen" not in family:
        return getattr(models, f"{family}ForCausalLM{suffix}")
    stubs = {
        "paddleformers.transformers.gpt_provider": SimpleNamespace(GPTModelProvider=object),
        "paddlefleet_ops": SimpleNamespace(is_deep_ep_available=lambda: False),
    }
    with pytest.MonkeyPatch.context() as patch:
        for module, stub in stubs.items():
            patch.setitem(sys.modules, module, stub)
        return getattr(models, f"{family}ForCausalLM{suffix}{'' if fleet else 'Deprecated'}")


def as_before_paddle_3_3(monkeypatch):
    """PaddleNLP's experts count on the shape and the dtype that these two had before Paddle 3.3."""
    if not FORMERS:
        where, cumsum = paddle.where, paddle.cumsum

        def columns(condition, *values):
            return where(condition, *values) if values else paddle.nonzero(condition).split(condition.ndim, 1)

        monkeypatch.setattr(paddle, "where", columns)
        monkeypatch.setattr(paddle, "cumsum", lambda x, axis: cumsum(x, axis).astype(x.dtype))


def build(name, seed=0):
    model = class_of(name)(config_of(name))
    draws = np.random.default_rng(seed)
    for parameter in model.parameters():
        parameter.set_value(0.3 * draws.standard_normal(parameter.shape, "float32"))
    return model


def save_as_held(model, folder):
    """The state dict as it is, in a flex_checkpoint, with the configuration."""
    paddle.distributed.save_state_dict(dict(model.state_dict()), str(folder))
    model.config.save_pretrained(str(folder))
    return folder
