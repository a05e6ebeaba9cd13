"""The arguments with which the candidates are run. Optional ones differ from their defaults."""

from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist


def floats(*shape):
    return lambda: paddle.to_tensor(np.random.uniform(0.1, 0.9, shape).astype("float32"))


def tensor(values, dtype=None):
    return lambda: paddle.to_tensor(values, dtype)


def filled(value):
    return lambda: paddle.ParamAttr(initializer=paddle.nn.initializer.Constant(value))


MATRIX, IMAGE, INDEXES = floats(4, 4), floats(2, 4, 4, 4), tensor([0, 1])
INTEGERS, BOOLEANS = tensor([[6, 4], [9, 2]]), tensor([[True, False], [True, True]])

# By the parameter's name. A function is called for the value.
ANY_FUNCTION = {
    **dict.fromkeys(("x", "y", "input", "other", "label", "value", "tensor", "data", "self"), MATRIX),
    **dict.fromkeys(("in_channels", "out_channels", "in_features", "out_features", "num_channels"), 4),
    **dict.fromkeys(("input_size", "hidden_size", "num_embeddings", "embedding_dim", "normalized_shape"), 4),
    **dict.fromkeys(("kernel_size", "num_groups", "num_rows", "chunks", "num_or_sections", "k"), 2),
    **dict.fromkeys(("axis", "dim", "shifts", "diagonal", "offset"), 1),
    **dict.fromkeys(("keepdim", "descending", "transpose_x", "sparse", "approximate", "equal_nan"), True),
    **dict.fromkeys(("index", "indices"), INDEXES),
    **dict.fromkeys(("output_size", "kernel_sizes"), 2),
    **dict.fromkeys(("x1", "x2"), MATRIX),
    "padding": 1,
    "out": BOOLEANS,
    "delta": 0.2,
    "weight_attr": filled(0.5),
    "bias_attr": filled(0.25),
    "shape": [2, 8],
    "fill_value": 3,
    "dtype": "float64",
    "name": "sample",
    "reduction": "sum",
    "padding_mode": "reflect",
}

_LOGICAL = {"x": BOOLEANS, "y": BOOLEANS}
_RESIZE = {"x": IMAGE, "size": [8, 8]}
_DROPOUT = {"mode": "downscale_in_infer"}
_OPTIMIZER = {
    "parameters": lambda: paddle.nn.Linear(2, 2, filled(1.0)(), False).parameters(),
    "learning_rate": 0.1,
    "weight_decay": 0.5,
    "apply_decay_param_fun": lambda: lambda name: False,
}
_INDEX_ADD = {"axis": 0, "value": floats(2, 4)}
_INDEX_PUT = {"indices": lambda: (INDEXES(),), "value": floats(2, 4), "accumulate": True}

# By the function's name. A parameter that is named here is passed even if it is optional.
FUNCTIONS = {
    **{f"logical_{name}": _LOGICAL for name in ("and", "or", "xor", "not")},
    **{name: {"x": BOOLEANS} for name in ("all", "any")},
    **{
        f"{name}{suffix}": {"x": INTEGERS, "y": INTEGERS}
        for name in ("gcd", "lcm", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not")
        for suffix in ("", "_")
    },
    **dict.fromkeys(("interpolate", "upsample"), _RESIZE),
    **dict.fromkeys(("Adam", "AdamW"), _OPTIMIZER),
    **dict.fromkeys(("index_add", "index_add_"), _INDEX_ADD),
    **dict.fromkeys(("index_put", "index_put_"), _INDEX_PUT),
    **{name: {"x": floats(1, 4), "shape": [3, 4]} for name in ("expand", "broadcast_to")},
    **{name: {"x": lambda: [MATRIX(), MATRIX()]} for name in ("concat", "stack")},
    **{
        name: {"x": floats(2, 2), "index": INDEXES, "updates": floats(2, 2)}
        for name in ("scatter", "scatter_")
    },
    **{name: {"arr": MATRIX, "indices": tensor([[0], [1], [2], [3]])} for name in ("take_along_axis",)},
    **{
        name: {"sorted_sequence": tensor([0.2, 0.5]), "values": MATRIX}
        for name in ("bucketize", "searchsorted")
    },
    **{
        f"{kind}{rank}d": {"x": floats(2, 4, *[4] * rank), **weight}
        for rank in (1, 2, 3)
        for kind in ("conv", "adaptive_avg_pool", "adaptive_max_pool")
        for weight in [{"weight": floats(4, 4, *[2] * rank)} if kind == "conv" else {}]
    },
    "Upsample": {"size": [8, 8]},
    "Dropout": _DROPOUT,
    "dropout": {"training": False, **_DROPOUT},
    "embedding": {"x": INDEXES, "weight": lambda: MATRIX() * 3},
    "pad": {"x": IMAGE, "pad": [1, 1, 0, 2], "value": 0.5},
    "tile": {"repeat_times": [2, 1]},
    "normal": {"shape": [2, 2]},
    "cumprod": {"dim": 1},
    "linspace": {"start": 0, "stop": 1, "num": 3},
    "quantile": {"q": 0.5},
    "unflatten": {"shape": [2, 2]},
    "cross_entropy": {"label": tensor([0, 1, 2, 3])},
    **{name: {"x": floats(1, 4, 9), "output_sizes": [4, 4]} for name in ("fold", "Fold")},
    **{name: {"quant_bits": 8} for name in ("FakeQuantActLSQPlus", "FakeQuantWeightLSQPlus")},
    "arange": {"end": 5},
    "fill_constant": {"value": 2.0, "out": None},
    "vsplit": {"num_or_sections": [1, 3]},
    "stft": {"x": floats(2, 64), "n_fft": 16},
    "bmm": {"x": floats(2, 3, 3), "y": floats(2, 3, 3)},
    "cross": {"x": floats(3, 3), "y": floats(3, 3)},
    "transpose": {"perm": [1, 0]},
    "masked_select": {"x": floats(2, 2), "mask": BOOLEANS},
    "where": {"condition": BOOLEANS, "x": floats(2, 2), "y": floats(2, 2)},
    "view": {"shape_or_dtype": [2, 8]},
    "unfold": {"size": 2, "step": 1},
    "repeat_interleave": {"repeats": 2},
    "one_hot": {"x": INDEXES, "num_classes": 3},
    "grid_sample": {"x": IMAGE, "grid": floats(2, 3, 3, 2)},
    "scaled_dot_product_attention": dict.fromkeys(("query", "key", "value"), IMAGE),
    "layer_norm": {"normalized_shape": [4]},
    "alltoall": {"in_tensor_list": lambda: [MATRIX()], "out_tensor_list": lambda: []},
    "alltoall_single": {"in_tensor": MATRIX, "out_tensor": MATRIX},
    "shard_tensor": {
        "data": lambda: MATRIX() * paddle.create_parameter([1], "float32", attr=filled(2.0)()),
        "mesh": lambda: dist.ProcessMesh([0], dim_names=["x"]),
        "placements": lambda: [dist.Replicate()],
    },
    "to_static": {"function": lambda: _double},
    "DataLoader": {"dataset": lambda: paddle.io.TensorDataset([MATRIX()]), "prefetch_factor": 3},
    "get_dim_size": {"self": lambda: dist.ProcessMesh([0], dim_names=["x"]), "dim_name": "x"},
    "LayerDesc": {"layer_func": lambda: paddle.nn.ReLU},
    "UnionFind": {"elementes": [1, 2]},
    "TruncatedNormal": {"mean": 0.0, "std": 1.0},
}

UNINITIALIZED = ("empty", "empty_like", "EagerParamBase", "data_layer_not_check")

# The objects whose methods are candidates, by class.
INSTANCES = {
    **dict.fromkeys(("Normal", "LogNormal", "Laplace", "Beta", "Gumbel"), (0.5, 1.5)),
    "Geometric": (0.5,),
    "Dirichlet": (floats(3),),
    "Multinomial": (3, floats(3)),
    "Independent": (lambda: paddle.distribution.Normal([0.0], [1.0]), 1),
}

_LAYER_INPUTS = {
    **dict.fromkeys(("Conv2D", "GroupNorm", "Upsample"), IMAGE),
    **dict.fromkeys(("Conv1D", "LSTM"), floats(2, 4, 4)),
    **dict.fromkeys(("LayerNorm", "Dropout", "Silu", "ThresholdedReLU", "Linear", "LSTMCell"), MATRIX),
    "Conv3D": floats(2, 4, 4, 4, 4),
    "Embedding": INDEXES,
}


def forward_samples(layer):
    signal = {"1": floats(2, 4, 4), "2": IMAGE, "3": floats(2, 4, 4, 4, 4)}.get(layer[-2], MATRIX)
    return {"x": _LAYER_INPUTS.get(layer, signal)}


def _double(x):
    return x * 2


def effect(name, result):
    """What can be compared across the versions. Their objects have other attributes."""
    if name in _LAYER_INPUTS:
        return result(_LAYER_INPUTS[name]())
    if name == "to_static":
        return result(MATRIX())
    if isinstance(result, paddle.optimizer.Optimizer):
        (weight,) = result._parameter_list
        weight.sum().backward()
        result.step()
        return weight
    return result if isinstance(result, paddle.Tensor | list | tuple | int | float) else None


def one_rank():
    """Gloo has no all-to-all. With one rank it copies the input, so that stands in for the step below."""

    def exchange(outputs, inputs, *_, **__):
        outputs[:] = inputs

    return mock.patch.multiple(dist.communication.stream, alltoall=exchange, alltoall_single=exchange)
