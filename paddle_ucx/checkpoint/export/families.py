"""The model families that can change their layout: their tensors and settings, as transformers has them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from paddle_ucx._util.jsontext import Json

# Shapes by key. Each size is a product of fields of the configuration. In a key, {layer} stands for every
# layer, {dense} and {sparse} for those without and with experts, and {mtp} for multi-token prediction's.
Tensors = Mapping[str, tuple[str, ...]]

PADDLENLP, PADDLEFORMERS = LIBRARIES = "paddlenlp", "paddleformers"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_HIDDEN, _QUERY, _KEY = "hidden_size", "num_attention_heads*head_dim", "num_key_value_heads*head_dim"
_LAYER, _DENSE_MLP, _MOE = "model.layers.{layer}", "model.layers.{dense}.mlp", "model.layers.{sparse}.mlp"

REQUIRED = (
    "vocab_size",
    _HIDDEN,
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
    "rms_norm_eps",
    "rope_theta",
)
KEPT = (
    "hidden_act",
    "attention_dropout",
    "initializer_range",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)
# With any other value, the libraries compute different things from the same tensors.
FIXED: Mapping[str, Json] = {
    "alibi": False,
    "hidden_act": "silu",
    "quantization_config": None,
    "routed_scaling_factor": 1,
    "scoring_func": "softmax",
    "use_long_sequence_strategies": False,
    "using_sonic_moe": False,
}


@dataclass(frozen=True)
class Family:
    """The causal language model of one `model_type`."""

    architecture: str
    libraries: tuple[str, ...]  # those that have it
    tensors: Tensors
    switched: Mapping[str, Tensors] = field(default_factory=dict)  # more, by the field that turns them on
    required: tuple[str, ...] = ()  # fields beside those that every family has
    defaults: Mapping[str, Json] = field(default_factory=dict)  # only where all libraries agree
    fixed: Mapping[str, Json] = field(default_factory=dict)
    experts: str | None = None  # the field that counts them


def _block(layer: str) -> dict[str, tuple[str, ...]]:
    return {
        f"{layer}.input_layernorm.weight": (_HIDDEN,),
        f"{layer}.self_attn.q_proj.weight": (_QUERY, _HIDDEN),
        f"{layer}.self_attn.k_proj.weight": (_KEY, _HIDDEN),
        f"{layer}.self_attn.v_proj.weight": (_KEY, _HIDDEN),
        f"{layer}.self_attn.o_proj.weight": (_HIDDEN, _QUERY),
        f"{layer}.post_attention_layernorm.weight": (_HIDDEN,),
    }


def _mlp(prefix: str, size: str, names: str = "gate_proj up_proj down_proj") -> dict[str, tuple[str, ...]]:
    shapes = (size, _HIDDEN), (size, _HIDDEN), (_HIDDEN, size)
    return {f"{prefix}.{name}.weight": shape for name, shape in zip(names.split(), shapes, strict=True)}


def _biases(weights: Tensors, *names: str) -> dict[str, tuple[str, ...]]:
    return {
        f"{key.removesuffix('weight')}bias": shape[:1]
        for key, shape in weights.items()
        if key.split(".")[-2] in names
    }


def _experts(count: str) -> dict[str, tuple[str, ...]]:
    return {f"{_MOE}.gate.weight": (count, _HIDDEN)} | _mlp(
        f"{_MOE}.experts.{{expert}}", "moe_intermediate_size"
    )


_DECODER = {
    EMBEDDING: ("vocab_size", _HIDDEN),
    **_block(_LAYER),
    **_mlp(_DENSE_MLP, "intermediate_size"),
    "model.norm.weight": (_HIDDEN,),
    HEAD: ("vocab_size", _HIDDEN),
}
_QKV_BIASES = _biases(_DECODER, "q_proj", "k_proj", "v_proj")
_ATTENTION_BIASES = _QKV_BIASES | _biases(_DECODER, "o_proj")
_MLP_BIASES = _biases(_DECODER, "gate_proj", "up_proj", "down_proj")
_QK_NORMS = {f"{_LAYER}.self_attn.{name}_norm.weight": ("head_dim",) for name in "qk"}
_MIXTRAL_MOE = "model.layers.{sparse}.block_sparse_moe"

_QWEN: dict[str, Json] = {"rope_theta": 10000.0, "use_sliding_window": False, "sliding_window": 4096}
_QWEN |= {"max_window_layers": 28, "layer_types": None}
_QWEN_MOE: dict[str, Json] = {"norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": []}
_QWEN_MOE_SIZES = "num_experts", "num_experts_per_tok", "moe_intermediate_size"

FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        LIBRARIES,
        _DECODER,
        switched={"attention_bias": _ATTENTION_BIASES, "mlp_bias": _MLP_BIASES},
        defaults={"rope_theta": 10000.0, "attention_bias": False, "mlp_bias": False},
    ),
    "mistral": Family(
        "MistralForCausalLM", (PADDLENLP,), _DECODER, defaults={"rope_theta": 10000.0, "sliding_window": 4096}
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        (PADDLENLP,),
        {
            **_DECODER,
            f"{_MIXTRAL_MOE}.gate.weight": ("num_local_experts", _HIDDEN),
            **_mlp(f"{_MIXTRAL_MOE}.experts.{{expert}}", "intermediate_size", "w1 w3 w2"),
        },
        required=("num_local_experts", "num_experts_per_tok"),
        defaults={"rope_theta": 1e6, "sliding_window": None},
        experts="num_local_experts",
    ),
    "qwen2": Family("Qwen2ForCausalLM", LIBRARIES, _DECODER | _QKV_BIASES, defaults=_QWEN),
    "qwen2_moe": Family(
        "Qwen2MoeForCausalLM",
        LIBRARIES,
        {
            **_DECODER,
            **_experts("num_experts"),
            **_mlp(f"{_MOE}.shared_expert", "shared_expert_intermediate_size"),
            f"{_MOE}.shared_expert_gate.weight": ("1", _HIDDEN),
        },
        switched={"qkv_bias": _QKV_BIASES},
        required=(*_QWEN_MOE_SIZES, "shared_expert_intermediate_size"),
        defaults=_QWEN_MOE | {"qkv_bias": True},
        fixed={"use_sliding_window": False},
        experts="num_experts",
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        (PADDLEFORMERS,),
        _DECODER | _QK_NORMS,
        switched={"attention_bias": _ATTENTION_BIASES},
        defaults=_QWEN | {"attention_bias": False, "head_dim": 128},
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        (PADDLEFORMERS,),
        _DECODER | _QK_NORMS | _experts("num_experts"),
        switched={"attention_bias": _ATTENTION_BIASES},
        required=_QWEN_MOE_SIZES,
        defaults=_QWEN_MOE | {"rope_theta": 10000.0, "attention_bias": False},
        fixed={"use_sliding_window": False},
        experts="num_experts",
    ),
    "ernie4_5": Family(
        "Ernie4_5ForCausalLM",
        (PADDLEFORMERS,),
        _DECODER,
        defaults={"head_dim": 128},
        fixed={"use_bias": False},  # PaddleFormers gives the MLP no biases, and transformers does
    ),
    "ernie4_5_moe": Family(
        "Ernie4_5_MoeForCausalLM",
        (PADDLEFORMERS,),
        {
            **_DECODER,
            **_experts("moe_num_experts"),
            **_mlp(f"{_MOE}.shared_experts", "moe_num_shared_experts*moe_intermediate_size"),
            f"{_MOE}.moe_statics.e_score_correction_bias": ("1", "moe_num_experts"),
            **_block("model.mtp_block.{mtp}"),
            **_mlp("model.mtp_block.{mtp}.mlp", "intermediate_size"),
            "model.mtp_emb_norm.{mtp}.weight": (_HIDDEN,),
            "model.mtp_hidden_norm.{mtp}.weight": (_HIDDEN,),
            "model.mtp_linear_proj.{mtp}.weight": (_HIDDEN, f"2*{_HIDDEN}"),
        },
        required=("moe_num_experts", "moe_k", "moe_intermediate_size"),
        defaults={
            "moe_num_shared_experts": 2,
            "moe_layer_start_index": 1,
            "moe_layer_end_index": -1,
            "moe_layer_interval": 1,
            "moe_norm_min": 1e-12,
            "num_nextn_predict_layers": 0,  # transformers has no such layers, and skips their tensors
        },
        fixed={"use_bias": False, "moe_group_experts": False, "moe_norm_gate_logits": True},
        experts="moe_num_experts",
    ),
}
