"""Checkpoints for tests: the libraries' samples, and writers for new ones."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
from safetensors.numpy import save_file

DATA = Path(__file__).parent / "data"
UPSTREAM = DATA / "checkpoints"
INDEX = "model.safetensors.index.json"

_NUMPY_DTYPES = {
    "F32": "f4",
    "F16": "f2",
    "BF16": ml_dtypes.bfloat16,
    "U16": ml_dtypes.bfloat16,
    "I8": "i1",
    "U8": "u1",
}


def write_file(path, arrays, layout="np"):
    save_file(
        {key: np.array(array, order="C") for key, array in arrays.items()}, path, metadata={"format": layout}
    )
    return path


def write_checkpoint(folder, *shards, part="model", layout="np"):
    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {}
    for number, arrays in enumerate(shards, 1):
        name = f"{part}-{number:05}-of-{len(shards):05}.safetensors"
        write_file(folder / name, arrays, layout)
        weight_map.update(dict.fromkeys(arrays, name))
    (folder / f"{part}.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )
    return folder


def file_bytes(header, data=b""):
    """A safetensors file with any header, valid or not."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(begin, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": [end - begin] if shape is None else shape, "data_offsets": [begin, end]}


def reference(folder, part="model"):
    """Every tensor in a part's files, as the safetensors library reads them."""
    return {
        key: np.frombuffer(tensor["data"], _NUMPY_DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for file in folder.glob(f"{part}*.safetensors")
        for key, tensor in safetensors.deserialize(file.read_bytes())
    }


def noise(*shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)).astype(dtype)


def values(tensor):
    array = tensor.numpy()
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


def assert_same(actual, expected):
    """Bit for bit, for a tensor or a dict of tensors."""
    if isinstance(expected, dict):
        assert sorted(actual) == sorted(expected)
        for key in expected:
            assert_same(actual[key], expected[key])
        return
    actual = actual if isinstance(actual, np.ndarray) else values(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    same = actual.tobytes() == expected.tobytes()
    assert same, f"{actual}\nis not\n{expected}"
