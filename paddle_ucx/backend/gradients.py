"""A parameter's gradient, wherever Paddle keeps it.

An optimizer skips a parameter that has no gradient, and updates one whose gradient is zero. `clear_grad`
leaves zeros, so even a cleared gradient is state: it decides what happens to an expert that gets no token.
"""

from collections.abc import Callable, Collection, Mapping
from inspect import getclosurevars
from typing import Any, NamedTuple, TypeGuard
from weakref import WeakValueDictionary

import paddle
from paddle.amp.auto_cast import amp_global_state
from paddle.base import core

from paddle_ucx._util import patching
from paddle_ucx.backend import auto_parallel, optimizers, places, tensors
from paddle_ucx.backend.flat_shards import is_stage_3
from paddle_ucx.backend.protocols import Optimizer, Tensor, internals

Parameters = Mapping[str, Tensor]  # an optimizer's, by key, as the model holds them

_backward_passes = 0
_restored = WeakValueDictionary[int, Any]()  # the parameters that have been given one, until the next pass


class Gradient(NamedTuple):
    """A sparse one has the values of some rows."""

    values: Tensor
    rows: Tensor | None = None


def watch() -> None:
    patching.wrap(core.eager, run_backward=_count_backward)


def backward_passes() -> int:
    return _backward_passes


def note_step(optimizer: Optimizer) -> None:
    patching.replace(optimizer, _ucx_backward_passes=_backward_passes)


def parameters_of(optimizer: Optimizer, weights: Mapping[str, Tensor]) -> Parameters:
    held = optimizers.all_parameters(optimizer)
    # Within a step, stage 3 has freed the shards that the optimizer holds, and with them their names.
    has_freed = not all(map(tensors.has_memory, held.values()))
    return {
        key: weight
        for key, weight in weights.items()
        if tensors.local_storage(weight).name in held or (has_freed and is_stage_3(weight))
    }


def of(parameter: Tensor) -> Gradient | None:
    held = internals(_held(parameter))
    if held is None or parameter.is_dist():
        return None
    if held.is_selected_rows():
        return Gradient(held._get_tensor_from_selected_rows(), paddle.to_tensor(held.rows(), "int64"))
    return Gradient(held.detach()) if tensors.has_memory(held) else None


def are_pending(optimizer: Optimizer, parameters: Parameters) -> bool:
    """Whether a backward pass has left gradients that no step has used."""
    used = vars(optimizers.unwrapped(optimizer)).get("_ucx_backward_passes")
    if used == _backward_passes or optimizers.is_lbfgs(optimizer):  # which computes its own
        return False
    held = [gradient.values for gradient in map(of, parameters.values()) if gradient]
    on_meshes = (_held(parameter) for parameter in parameters.values() if parameter.is_dist())
    held += [
        local
        for local in map(auto_parallel.local_value, filter(_is_set, on_meshes))
        if tensors.has_memory(local)
    ]
    # All are queued before the host waits for one.
    verdicts = [internals(values.astype("bool")).any() for values in held]
    return any(map(bool, verdicts))


def are_sharded(optimizer: Optimizer, parameters: Parameters) -> bool:
    """Under sharding stages 2 and 3, each backward pass sums a gradient onto the rank that owns it."""
    return optimizers.stage_2_of(optimizer) is not None or any(map(is_stage_3, parameters.values()))


def clear(optimizer: Optimizer, parameters: Parameters, zeros: Collection[str]) -> None:
    """The gradients with these keys become zeros, and the others are released."""
    # Fleet's wrappers make gradients views of their buffers, which must stay.
    may_release = optimizers.unwrapped(optimizer) is optimizer and not are_sharded(optimizer, parameters)
    patching.replace(optimizers.unwrapped(optimizer), _ucx_backward_passes=None)
    for key, parameter in parameters.items():
        if held := of(parameter):
            if held.rows is not None or is_stage_3(parameter) or (may_release and key not in zeros):
                _release(parameter)
            else:
                internals(held.values).zero_()


def add_zeros(optimizer: Optimizer, parameters: Parameters, zeros: Collection[str]) -> None:
    """For those with these keys that have no gradient, unless it would belong to another rank."""
    owned = optimizers.parameters(optimizer) if are_sharded(optimizer, parameters) else None
    for key, parameter in parameters.items():
        is_own = (owned is None or parameter.name in owned) and not is_stage_3(parameter)
        if key in zeros and is_own and not (parameter.is_dist() or of(parameter)):
            device = places.device_of(parameter.place)
            memory = tensors.allocate(tuple(parameter.shape), _dtype_for(parameter), device)
            _adopt(parameter, internals(memory.tensor).zero_())


def build_buffers(optimizer: Optimizer) -> None:
    """Sharding stage 2 makes them in its first forward pass, which would drop the gradients set before."""
    if (stage_2 := optimizers.stage_2_of(optimizer)) is None:
        return
    model = getclosurevars(internals(stage_2).clear_grad).nonlocals["clear_func"].__self__
    if not model._bw_hooks:
        with patching.replaced(model, training=True):
            model._fresh_trainable()
    # Its backward pass would say that the step is to average them, as for all but float16.
    model.scale_in_opt |= any(_dtype_for(parameter) != "float16" for parameter in model._trainable_params)


def added(total: Gradient | None, gradient: Gradient, factor: float) -> Gradient:
    values = gradient.values if factor == 1 else gradient.values * factor
    if total is None:
        return Gradient(values, gradient.rows)
    if total.rows is None:
        return Gradient(total.values + values)
    return Gradient(paddle.concat([total.values, values]), paddle.concat([total.rows, gradient.rows]))


def set_pending(parameter: Tensor, gradient: Gradient) -> None:
    """After `clear`. The next backward pass adds to it."""
    values, held = gradient.values, of(parameter)
    if gradient.rows is not None:
        # Only an embedding can make a sparse gradient.
        with paddle.enable_grad():
            paddle.nn.functional.embedding(gradient.rows, parameter, sparse=True).backward(values)
        return
    is_master = amp_global_state().use_master_grad and tensors.dtype_name(values.dtype) == "float32"
    values = values if is_master else values.astype(_dtype_for(parameter))
    if held and held.values.dtype == values.dtype:
        held.values.copy_(values, True)
    else:
        _adopt(parameter, values)
    internals(parameter)._unset_fake_empty()  # after `clear_grad`, a backward pass overwrites


def _is_set(gradient: Tensor | None) -> TypeGuard[Tensor]:
    return gradient is not None


def _held(parameter: Any) -> Tensor | None:
    if is_stage_3(parameter):
        held: Tensor | None = getattr(parameter, "bw_storage", None)
    else:
        held = parameter.main_grad if hasattr(parameter, "main_grad") else parameter._grad_ivar()
    return held


def _dtype_for(parameter: Tensor) -> str:
    return "float32" if hasattr(parameter, "main_grad") else tensors.dtype_name(parameter.dtype)


def _adopt(parameter: Any, values: Any) -> None:
    if is_stage_3(parameter):
        parameter.bw_storage = values
    elif hasattr(parameter, "main_grad"):
        parameter.main_grad = values
    else:
        # Paddle takes only the parameter's dtype, though under `master_grad` it holds float32.
        parameter._copy_gradient_from(values.astype(parameter.dtype))
        parameter._grad_ivar().get_tensor()._share_data_with(values.get_tensor())
        _restored[id(parameter)] = parameter


def _release(parameter: Any) -> None:
    if is_stage_3(parameter):
        parameter.bw_storage = None
    elif hasattr(parameter, "main_grad"):
        parameter.main_grad = None
    else:
        parameter.clear_gradient(False)


def _count_backward(run: Callable[..., object], /, *arguments: Any, **named: Any) -> object:
    global _backward_passes
    _backward_passes += 1
    while _restored:
        # A script may wrap its model for float32 gradients only after the resume.
        _, parameter = _restored.popitem()
        if hasattr(parameter, "main_grad") and (held := parameter._grad_ivar()) is not None:
            parameter.main_grad = held.detach().astype("float32").clone()
            parameter.clear_gradient(False)
    return run(*arguments, **named)
