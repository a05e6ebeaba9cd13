"""The time and the peak memory of `paddle-ucx export`, on a fused Llama of PaddleNLP from the page cache."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import paddle

import paddle_ucx as ucx
from tests.processes import python

HIDDEN, INNER, KEY = 2048, 8192, 512
RUNS = "--layout paddle", "--layout hf", "--layout hf --dtype float16"
_MEASURED = """
import sys
from paddle_ucx.cli import main
from tests.processes import memory_mb
assert main() == 0
print(memory_mb("VmHWM"))
"""


def save_model(folder, layers, vocabulary):
    shapes = {
        "llama.embed_tokens": (vocabulary, HIDDEN),
        "llama.norm": (HIDDEN,),
        "lm_head": (HIDDEN, vocabulary),
    }
    layer = {"self_attn.qkv_proj": (HIDDEN, HIDDEN + 2 * KEY), "self_attn.o_proj": (HIDDEN, HIDDEN)}
    layer |= {"mlp.gate_up_fused_proj": (HIDDEN, 2 * INNER), "mlp.down_proj": (INNER, HIDDEN)}
    layer |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    shapes |= {f"llama.layers.{number}.{name}": layer[name] for number in range(layers) for name in layer}
    ucx.save(
        folder, {f"{name}.weight": paddle.ones(shape).astype("bfloat16") for name, shape in shapes.items()}
    )
    config = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
    }
    config |= {"num_hidden_layers": layers, "num_attention_heads": 16, "num_key_value_heads": 4}
    config |= {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--vocabulary", type=int, default=100_000)
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        source, target = Path(name, "source"), Path(name, "export")
        size = save_model(source, arguments.layers, arguments.vocabulary)
        print(f"{size / 1e9:.2f} GB, the largest tensor {arguments.vocabulary * HIDDEN * 2 / 1e6:.0f} MB")
        for options in RUNS:
            started = time.perf_counter()
            peak = python("-c", _MEASURED, "export", source, target, *options.split()).stdout.split()[-1]
            print(f"{options:28} {time.perf_counter() - started:5.1f} s  {float(peak):4.0f} MB at the peak")


if __name__ == "__main__":
    main()
