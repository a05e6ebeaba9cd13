"""The random kernels whose generator cannot be saved. Each is replaced, or recorded as used.

They are wrapped in `paddle._C_ops`, through which all of Paddle's functions, layers, initializers and
distributions call them. A wrapper gets the kernel, and then the kernel's arguments.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import paddle
from paddle import _C_ops
from paddle.base import core

from paddle_ucx._util import patching
from paddle_ucx.backend import amp, places, random_replacements
from paddle_ucx.backend.protocols import DType, Place, Tensor

Kernel = Callable[..., Any]

SERVE_VARIABLE = "PADDLE_UCX_SERVE_RANDOM"
# Its `gaussian` and `multinomial` share a generator on the device, which their first call seeds permanently.
_MLU = "mlu"

_unrepeatable: set[str] = set()


def unrepeatable() -> tuple[str, ...]:
    """The operators that this process has used, and that a resumed one would not repeat."""
    return tuple(sorted(_unrepeatable))


@contextmanager
def unrecorded() -> Iterator[None]:
    """Do not record the operators that the block uses."""
    before = set(_unrepeatable)
    try:
        yield
    finally:
        _unrepeatable.intersection_update(before)


def wrap() -> None:
    wrappers: dict[str, Kernel] = {
        "class_center_sample": _class_center_sample,
        "graph_sample_neighbors": partial(_sampler, "sample_neighbors", "gpu"),
        "weighted_sample_neighbors": partial(_sampler, "weighted_sample_neighbors", None),
        "graph_khop_sampler": partial(_sampler, "graph_khop_sampler", None),
    }
    if core.is_compiled_with_cuda():
        wrappers["rnn"] = _rnn
    if _MLU in (core.get_all_custom_device_type() or ()):
        wrappers |= {"gaussian": _gaussian, "multinomial": _multinomial}
    patching.wrap(_C_ops, **{name: partial(untranslated, wrapper) for name, wrapper in wrappers.items()})


def untranslated(wrapper: Kernel, /, *arguments: Any, **named: Any) -> Any:
    """`to_static` would translate a wrapper's bytecode. It must run untranslated, as the kernel does."""
    translator = core.set_eval_frame(None)
    try:
        return wrapper(*arguments, **named)
    finally:
        core.set_eval_frame(translator)


def _gaussian(
    kernel: Kernel, shape: Any, mean: float, std: float, seed: int, dtype: DType, place: Place, **named: Any
) -> Any:
    # Other dtypes use the CPU's kernel. A startup program runs before any save, and graph passes inspect it.
    if _kind(place) == _MLU and random_replacements.is_narrow_float(dtype) and not _is_startup():
        if _may_replace():
            return _into(random_replacements.gaussian(shape, mean, std, seed, dtype, place), **named)
        _unrepeatable.add("gaussian (randn, normal)")
    return kernel(shape, mean, std, seed, dtype, place, **named)


def _multinomial(kernel: Kernel, weights: Tensor, samples: Any, replacement: bool, **named: Any) -> Any:
    if (
        _kind_of_tensor(weights) == _MLU
        and random_replacements.is_narrow_float(weights.dtype)
        and not _is_startup()
    ):
        if _may_replace() and (paddle.in_dynamic_mode() or (isinstance(samples, int) and samples == 1)):
            return _into(random_replacements.multinomial(weights, samples, replacement), **named)
        _unrepeatable.add("multinomial")
    return kernel(weights, samples, replacement, **named)


def _sampler(name: str, fixed_seed_on: str | None, kernel: Kernel, /, *arguments: Any, **named: Any) -> Any:
    """The graph sampling kernels take their seed from the operating system."""
    if _kind_of_tensor(arguments[0]) != fixed_seed_on:
        _unrepeatable.add(name)
    return kernel(*arguments, **named)


def _class_center_sample(kernel: Kernel, /, *arguments: Any, **named: Any) -> Any:
    """The operating system seeds the CPU's kernel, which runs for all devices but the GPU."""
    labels, _, _, _, _, _, has_seed, _ = arguments
    if not has_seed and _kind_of_tensor(labels) != "gpu":
        _unrepeatable.add("class_center_sample")
    return kernel(*arguments, **named)


def _rnn(kernel: Kernel, /, *arguments: Any, **named: Any) -> Any:
    """cuDNN seeds its dropout from the saved generator only if it is handed no state, as in dynamic mode."""
    inputs, _, _, _, state, dropout, _, _, _, layers, _, _, is_test = arguments
    drops = dropout and layers > 1 and not is_test and _kind_of_tensor(inputs) == "gpu"
    if drops and (not paddle.in_dynamic_mode() or state._is_initialized()):
        _unrepeatable.add("rnn (dropout in LSTM, GRU, SimpleRNN)")
    return kernel(*arguments, **named)


def _may_replace() -> bool:
    return os.environ.get(SERVE_VARIABLE) != "0"


def _is_startup() -> bool:
    static = paddle.static
    return not paddle.in_dynamic_mode() and static.default_main_program() is static.default_startup_program()


def _kind(place: Place) -> str:
    """A static graph leaves the place open, and runs on the current device."""
    is_open = "undefined" in str(place)
    return places.kind_of(places.current_device() if is_open else places.full_name(place))


def _kind_of_tensor(tensor: Tensor) -> str:
    device = places.device_of(tensor.place) if paddle.in_dynamic_mode() else places.current_device()
    return places.kind_of(device)


def _into(result: Any, out: Any = None) -> Any:
    if out is None or not paddle.in_dynamic_mode():
        return result
    with paddle.no_grad(), amp.no_casts():
        paddle.assign(result, out)
    return out
