"""Runs probes, and turns what they give into JSON."""

import inspect
import json
import os
import signal
import tempfile
import warnings

import numpy as np
import paddle

_SECONDS, _DEPTH = 120, 4


def plain(value, depth=0):
    """Arrays with their shapes, and other objects by their attributes."""
    if isinstance(value, paddle.Tensor):
        array = plain(value.numpy()) if value._is_initialized() else None
        return {"array": array, "stop_gradient": value.stop_gradient}
    if isinstance(value, np.ndarray | np.generic):
        parts = np.stack([value.real, value.imag]) if np.iscomplexobj(value) else value
        return [list(value.shape), np.asarray(parts, "float64").ravel().tolist()]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if depth >= _DEPTH or inspect.isroutine(value) or inspect.isclass(value):
        return type(value).__name__
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    items = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return {str(key): plain(item, depth + 1) for key, item in items.items()}


def outcome(probe):
    """{"value": ...}, or {"error": the exception's class}."""
    paddle.seed(1)
    np.random.seed(1)
    try:
        with paddle.utils.unique_name.guard():
            return {"value": plain(probe())}
    except Exception as error:
        return {"error": type(error).__name__, "detail": str(error)[:300]}


def isolated(function):
    """What it returns in a process and a folder of its own. None if that crashes."""
    with tempfile.TemporaryFile("w+") as result, tempfile.TemporaryDirectory() as folder:
        if not (child := os.fork()):
            try:
                signal.alarm(_SECONDS)
                os.chdir(folder)
                warnings.simplefilter("ignore")
                result.write(json.dumps(function()))
                result.flush()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        result.seek(0)
        return json.loads(result.read() or "null")
