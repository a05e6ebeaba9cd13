"""Folders as Hugging Face's transformers writes them, and a block in which no other loader can read."""

import json
import sys
from contextlib import contextmanager

import paddle
import pytest
from safetensors.numpy import save_file

import paddle_ucx as ucx
from paddle_ucx.checkpoint.io.reader import Reader
from tests.samples import INDEX, noise

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 16}


def hub_shapes(config):
    """Of a Llama or a Qwen2, with linear weights as [out, in]."""
    hidden, wide, vocabulary = (config[f"{name}_size"] for name in ("hidden", "intermediate", "vocab"))
    narrow = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    attention = {"q": hidden, "k": narrow, "v": narrow}
    layer = {f"self_attn.{name}_proj.weight": (size, hidden) for name, size in attention.items()}
    if config["model_type"] == "qwen2":
        layer |= {f"self_attn.{name}_proj.bias": (size,) for name, size in attention.items()}
    layer |= {"self_attn.o_proj.weight": (hidden, hidden), "mlp.down_proj.weight": (hidden, wide)}
    layer |= {f"mlp.{name}_proj.weight": (wide, hidden) for name in ("gate", "up")}
    layer |= {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
    shapes = {"model.embed_tokens.weight": (vocabulary, hidden), "model.norm.weight": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{key}": shape for key, shape in layer.items()}
    return shapes | ({} if config["tie_word_embeddings"] else {"lm_head.weight": (vocabulary, hidden)})


def write_hub_folder(folder, family="Llama", dtype="float32", files=1, without=(), **options):
    """With several files, consecutive tensors lie in different ones."""
    config = SIZES | {"model_type": family.lower(), "architectures": [f"{family}ForCausalLM"]}
    config |= {"tie_word_embeddings": False, "torch_dtype": dtype} | options
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {key: shape for key, shape in hub_shapes(config).items() if key not in without}
    names = [f"model-{number + 1:05}-of-{files:05}.safetensors" for number in range(files)]
    names = names if files > 1 else ["model.safetensors"]
    weight_map = {key: names[position % files] for position, key in enumerate(shapes)}
    seeds = {key: seed for seed, key in enumerate(shapes)}
    for name in names:
        keys = [key for key in shapes if weight_map[key] == name]
        arrays = {key: noise(*shapes[key], dtype=dtype, seed=seeds[key]) for key in keys}
        save_file(arrays, folder / name, {"format": "pt"})
    if files > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


@contextmanager
def only_our_reader():
    """`fast_loading`, with the other loaders broken. It gives the bytes that each of our loads read."""

    def refuse(*arguments, **named):
        raise AssertionError("the library's loader has run")

    def close(reader, *error):
        sizes.append(reader.bytes_read)
        return leave(reader, *error)

    sizes, leave = [], Reader.__exit__
    loaders = {
        "paddle.distributed.flex_checkpoint.dcp.load_state_dict": "get_checkpoint_files",
        "paddlenlp.transformers.conversion_utils": "load_torch",
        "paddlenlp.transformers.model_utils": "_load_part_state_dict",
        "paddleformers.transformers.model_utils": "_load_part_state_dict",
    }
    with pytest.MonkeyPatch.context() as patch:
        for module in loaders.keys() & sys.modules.keys():
            patch.setattr(sys.modules[module], loaders[module], refuse)
        patch.setattr(paddle, "load", refuse)
        patch.setattr(Reader, "__exit__", close)
        with ucx.fast_loading():
            yield sizes
    assert any(sizes)
