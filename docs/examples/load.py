"""Write a Llama-shaped unified checkpoint, load it with paddle-ucx, check it and print the speed."""

import json
import tempfile
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from safetensors.numpy import save_file

import paddle_ucx as ucx

VOCABULARY, HIDDEN, INTERMEDIATE, LAYERS, FILES = 32000, 1024, 2816, 12, 4


def llama() -> nn.Layer:
    """Llama's parameters, in float16; no forward pass is needed to load them."""

    def linear(inputs: int, outputs: int) -> nn.Layer:
        return nn.Linear(inputs, outputs, bias_attr=False)

    def norm() -> nn.Layer:
        return nn.LayerNorm(HIDDEN, bias_attr=False)

    def block() -> nn.Layer:
        attention = {f"{name}_proj": linear(HIDDEN, HIDDEN) for name in "qkvo"}
        mlp = {f"{name}_proj": linear(HIDDEN, INTERMEDIATE) for name in ("gate", "up")}
        return nn.LayerDict(
            {
                "input_layernorm": norm(),
                "self_attn": nn.LayerDict(attention),
                "post_attention_layernorm": norm(),
                "mlp": nn.LayerDict(mlp | {"down_proj": linear(INTERMEDIATE, HIDDEN)}),
            }
        )

    paddle.set_default_dtype("float16")
    with paddle.LazyGuard():  # no time is spent on random values that the load replaces
        body = {
            "embed_tokens": nn.Embedding(VOCABULARY, HIDDEN),
            "layers": nn.LayerList(block() for _ in range(LAYERS)),
            "norm": norm(),
        }
        return nn.LayerDict({"llama": nn.LayerDict(body), "lm_head": linear(HIDDEN, VOCABULARY)})


def write_checkpoint(folder: Path, weights: dict[str, np.ndarray]) -> None:
    weight_map = {}
    for number in range(FILES):
        name = f"model-{number + 1:05}-of-{FILES:05}.safetensors"
        keys = list(weights)[number::FILES]
        save_file({key: weights[key] for key in keys}, folder / name, metadata={"format": "np"})
        weight_map |= dict.fromkeys(keys, name)
    index = {
        "metadata": {"total_size": sum(array.nbytes for array in weights.values())},
        "weight_map": weight_map,
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def main() -> None:
    model = llama()
    random = np.random.default_rng(0)
    weights = {
        key: random.standard_normal(tensor.shape, np.float32).astype(np.float16)
        for key, tensor in model.state_dict().items()
    }
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), weights)
        print(f"Wrote {len(weights)} tensors in {FILES} files; they are now in the page cache.")
        print("Into a lazy model:     ", ucx.load_into(model, folder))
        print("Into existing weights: ", ucx.load_into(model, folder))
        shards = ucx.load(folder, keys="*.q_proj.weight", slices={"*.q_proj.weight": ucx.Slice.column(1, 4)})

    for key, tensor in model.state_dict().items():
        np.testing.assert_array_equal(tensor.numpy().view(np.uint16), weights[key].view(np.uint16))
    for key, tensor in shards.items():
        np.testing.assert_array_equal(tensor.numpy(), np.hsplit(weights[key], 4)[1])
    print("Every weight is bit-equal to what was written, and so is a tensor-parallel rank's slice.")


if __name__ == "__main__":
    main()
