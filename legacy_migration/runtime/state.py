"""The weights and the optimizer's state, which live in the executor's scope."""

import re
from collections.abc import Mapping, Set
from math import prod
from typing import NamedTuple

import ml_dtypes
import numpy as np
from paddle.base import core

from legacy_migration.errors import MigrationError
from legacy_migration.runtime.checkpoint_format import Placement, RankState
from legacy_migration.runtime.checkpoints import Checkpoint
from legacy_migration.runtime.program import Program
from paddle_ucx.backend import places, ranks
from paddle_ucx.backend.protocols import Array
from paddle_ucx.checkpoint.metadata import Box, Shape
from paddle_ucx.errors import some_of

_MERGED_GRADIENT = "@GRAD@MERGE"
_MERGE_STEP = "gradient_merge_step"
_MASTER_WEIGHT = "_fp32_master"
_OPTIMIZER_SCALARS = "learning_rate", "loss_scaling", "num_good_steps", "num_bad_steps"


class Variable(NamedTuple):
    """A persistable value of a program."""

    is_parameter: bool
    global_shape: Shape
    placement: Placement


def find_tensor(program: Program, name: str) -> "core.DenseTensor | None":
    variable = program.scope.find_var(name)
    return variable.get_tensor() if variable is not None and variable.get_tensor()._is_initialized() else None


def capture(program: Program) -> RankState:
    state = RankState({}, {}, {})
    for name, variable in local_variables(program).items():
        array = np.array(find_tensor(program, name))
        if name.endswith(_MERGED_GRADIENT):
            # 2.6 stores the sum of the gradients, and averages at the update.
            array = _decode_bfloat16(array) / program.merge_factor
            state.optimizer_state[_MERGE_STEP] = np.array([program.runs_since_update], "int32")
        (state.parameters if variable.is_parameter else state.optimizer_state)[name] = array
        state.placements[name] = variable.placement
    return state


def restore(program: Program, checkpoint: Checkpoint, *, strict: bool, with_optimizer: bool) -> None:
    """Set the variables from global tensors. After an error nothing has changed."""
    variables, tensors = local_variables(program), checkpoint.tensors
    # Replicas differ in their statistics, and in the gradients that they have accumulated so far.
    has_own_shards = checkpoint.world_size == ranks.world_size() and checkpoint.replicas == program.replicas
    runs = int(tensors[_MERGE_STEP].item()) if with_optimizer and _MERGE_STEP in tensors else 0
    can_continue = has_own_shards or program.replicas == checkpoint.replicas == 1
    if program.is_training and runs and (runs >= program.runs_per_update or not can_continue):
        raise MigrationError(
            "load",
            f"it was saved after {runs} runs of a gradient accumulation step, which this job cannot continue",
            "Load a checkpoint from the end of a step, or pass load_optimizer=False",
        )
    sources = _match(variables, tensors.keys(), program.parameter_names, with_optimizer)
    missing = [name for name, source in sources.items() if source is None and not _is_optional(name)]
    if strict and missing:
        raise MigrationError(
            "load",
            f"the checkpoint lacks {some_of(missing)}",
            "Build the layers in the saving job's order, or pass strict=False or load_optimizer=False",
        )
    arrays = {name: tensors[source] for name, source in sources.items() if source}
    for name, array in arrays.items():
        shape = variables[name].global_shape
        if array.shape != shape and not array.size == prod(shape) == 1:
            cause = f"it has the shape {list(array.shape)} in the checkpoint and {list(shape)} here"
            raise MigrationError(name, cause, "Build the model as the saving job did")

    for name in variables:
        if name.endswith(_MERGED_GRADIENT):  # these belong to the weights that are being replaced
            _write(program, name, np.zeros_like(np.array(find_tensor(program, name))))
    for name, array in arrays.items():
        _, shape, placement = variables[name]
        shard = array.reshape(shape)[placement.box(shape, ranks.rank()).slices]
        own = checkpoint.own_shards.get(sources[name] or "") if has_own_shards else None
        if own is not None and own.placement == placement:
            shard = own.array
        if not name.endswith(_MERGED_GRADIENT):
            _write(program, name, shard)
        elif runs:
            _write(program, name, _decode_bfloat16(shard) * program.merge_factor)
    program.runs_since_update = runs if program.is_training else 0


def set_shards(program: Program, arrays: Mapping[str, Array]) -> list[str]:
    """Set this rank's shards. Returns the names that it has no variable for."""
    variables = local_variables(program)
    shapes = {name: program.scope.find_var(name).get_tensor().shape() for name in arrays if name in variables}
    for name, shape in shapes.items():
        if list(arrays[name].shape) != shape and not arrays[name].size == prod(shape) == 1:
            cause = f"its value has the shape {list(arrays[name].shape)}, and this rank's shard {shape}"
            raise MigrationError(name, cause, "Give each rank its own shard, or use Engine.load")
    for name in variables:
        # The next update would overwrite the weight with its master weight.
        weight = _canonical_name(name, program.parameter_names).removesuffix(_MASTER_WEIGHT)
        if name in shapes:
            _write(program, name, arrays[name])
        elif weight in shapes:
            _write(program, name, _part_of(arrays[weight], variables[weight], variables[name]))
    return [name for name in arrays if name not in shapes]


def _part_of(shard: Array, whole: Variable, part: Variable) -> Array:
    """With sharding, a rank's master weight is a part of its weight."""
    outer, inner = (variable.placement.box(whole.global_shape, ranks.rank()) for variable in (whole, part))
    starts = [start - origin for start, origin in zip(inner.offset, outer.offset, strict=True)]
    return shard.reshape(outer.shape)[Box(tuple(starts), inner.shape).slices]


def local_variables(program: Program) -> dict[str, Variable]:
    block = program.distributed.global_block()
    values = dict(block.kwargs())
    for op in block.ops:
        if op.name() == "builtin.parameter" or (op.name() == "pd_op.data" and op.result(0).persistable):
            values[op.result(0).name] = op.result(0)
    variables = {}
    for name, value in values.items():
        mesh, dims_mapping = value.dist_attr().process_mesh, value.dist_attr().dims_mapping
        is_local = find_tensor(program, name) is not None and ranks.rank() in mesh.process_ids
        if is_local and name not in program.constant_names:
            placement = Placement(tuple(mesh.shape), tuple(mesh.process_ids), tuple(dims_mapping))
            variables[name] = Variable(name in program.parameter_names, tuple(value.shape), placement)
    return variables


def _match(
    variables: Mapping[str, Variable], stored: Set[str], parameters: Set[str], with_optimizer: bool
) -> dict[str, str | None]:
    """For each variable to load, its name in the checkpoint."""
    stored_names = {_canonical_name(name, parameters): name for name in stored}
    sources = {}
    for name, variable in variables.items():
        canonical = _canonical_name(name, parameters)
        if with_optimizer or variable.is_parameter:
            sources[name] = stored_names.get(canonical)
        # The next update would overwrite the loaded weight with a master weight that was not loaded.
        weight = canonical.removesuffix(_MASTER_WEIGHT)
        if weight != canonical and weight in stored and not sources.get(name):
            sources[name] = weight
    return sources


def _canonical_name(name: str, parameters: Set[str]) -> str:
    """An optimizer variable's name without what differs between jobs.

    That is its per-process number, 2.6's `opt_` prefixes, and the master weight's infix in a moment's name.
    """
    stem = re.sub(rf"^(opt_)+|{_MASTER_WEIGHT}_\d+(?=_)|_\d+$", "", name)
    prefixes = (stem[:index] for index, letter in enumerate(stem) if letter == "_")
    is_optimizer_state = stem in _OPTIMIZER_SCALARS or not parameters.isdisjoint(prefixes)
    return stem if is_optimizer_state and name not in parameters else name


def _is_optional(name: str) -> bool:
    return name.endswith(_MERGED_GRADIENT) or name.startswith("learning_rate")


def _write(program: Program, name: str, array: Array) -> None:
    tensor = program.scope.find_var(name).get_tensor()
    values, dtype = _decode_bfloat16(array), np.array(tensor).dtype
    cast = values.astype(ml_dtypes.bfloat16).view(np.uint16) if dtype == np.uint16 else values.astype(dtype)
    tensor.set(np.array(cast.reshape(tensor.shape()), order="C"), places.place_of(places.current_device()))


def _decode_bfloat16(array: Array) -> Array:
    """Paddle hands bfloat16 to NumPy as uint16."""
    return array.view(ml_dtypes.bfloat16).astype("float32") if array.dtype == np.uint16 else array
