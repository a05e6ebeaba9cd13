"""The weights and the optimizer's state, which live in the executor's scope."""

import re
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from legacy_migration.errors import MigrationError
from legacy_migration.runtime.checkpoints import Share, own_box
from legacy_migration.runtime.program import Program
from paddle_ucx.backend import places, ranks
from paddle_ucx.backend.tensors import Array
from paddle_ucx.errors import some_of

MERGED = "@GRAD@MERGE"
MERGE_STEP = "gradient_merge_step"
_MASTER = "_fp32_master"
_OF_THE_OPTIMIZER = "learning_rate", "loss_scaling", "num_good_steps", "num_bad_steps"


class Variable(NamedTuple):
    is_parameter: bool
    shape: list[int]  # of the whole
    placement: dict[str, Any]  # as in 2.6's .pdattr files


def variables(program: Program) -> dict[str, Variable]:
    """Those that this rank holds."""
    block, found = program.distributed.global_block(), {}
    named = dict(block.kwargs())
    for op in block.ops:
        if op.name() == "builtin.parameter" or (op.name() == "pd_op.data" and op.result(0).persistable):
            named[op.result(0).name] = op.result(0)
    for name, value in named.items():
        mesh, mapping = value.dist_attr().process_mesh, value.dist_attr().dims_mapping
        if read(program, name, copy=False) is not None and ranks.rank() in mesh.process_ids:
            placement = {
                "process_shape": mesh.shape,
                "process_group": mesh.process_ids,
                "dims_mapping": mapping,
            }
            found[name] = Variable(name in program.parameter_names, list(value.shape), placement)
    return found


def read(program: Program, name: str, copy: bool = True) -> Any:
    variable = program.scope.find_var(name)
    if variable is None or not variable.get_tensor()._is_initialized():
        return None
    return np.array(variable.get_tensor()) if copy else variable.get_tensor()


def write(program: Program, name: str, array: Array) -> None:
    tensor = read(program, name, copy=False)
    values, wanted = _numbers(array), np.array(tensor).dtype
    cast = values.astype(ml_dtypes.bfloat16).view(np.uint16) if wanted == np.uint16 else values.astype(wanted)
    tensor.set(np.array(cast.reshape(tensor.shape()), order="C"), places.place_of(places.current_device()))


def _numbers(array: Array) -> Array:
    """Paddle hands bfloat16 to NumPy as uint16."""
    return array.view(ml_dtypes.bfloat16).astype("float32") if array.dtype == np.uint16 else array


def capture(program: Program) -> Share:
    share = Share({}, {}, {})
    for name, variable in variables(program).items():
        (share.parameters if variable.is_parameter else share.others)[name] = read(program, name)
        share.placements[name] = variable.placement
        if name.endswith(MERGED):
            # 2.6 sums the gradients and averages at the update.
            share.others[name] = _numbers(share.others[name]) / program.merge_factor
            share.others[MERGE_STEP] = np.array([program.runs], "int32")
    return share


def restore(program: Program, whole: Mapping[str, Array], *, strict: bool, with_optimizer: bool) -> None:
    """All of it or, after an error, nothing."""
    held = variables(program)
    wanted = {name: one for name, one in held.items() if with_optimizer or one.is_parameter}
    runs = int(whole[MERGE_STEP].item()) if with_optimizer and MERGE_STEP in whole else 0
    if program.trains and runs and (runs >= program.runs_an_update or program.replicas > 1):
        raise MigrationError(
            "load",
            f"it was saved {runs} runs into a merged step, which this job cannot take up",
            "Load a checkpoint from the end of a step, or pass load_optimizer=False",
        )
    saved = {_role(name, program.parameter_names): name for name in whole}
    sources = {name: saved.get(_role(name, program.parameter_names)) for name in wanted}
    for name in held:
        # The next update would put a master that is left as it was over the loaded weight.
        if (weight := _weight_of_master(name, program.parameter_names)) in whole and not sources.get(name):
            wanted[name], sources[name] = held[name], weight
    missing = [name for name, source in sources.items() if source is None and not _may_be_new(name)]
    if strict and missing:
        raise MigrationError(
            "load",
            f"the checkpoint lacks {some_of(missing)}",
            "Build the layers in the saving job's order, or pass strict=False or load_optimizer=False",
        )
    found = {name: whole[source] for name, source in sources.items() if source}
    for name, array in found.items():
        if list(array.shape) != wanted[name].shape and not array.size == np.prod(wanted[name].shape) == 1:
            cause = f"it has the shape {list(array.shape)} in the checkpoint and {wanted[name].shape} here"
            raise MigrationError(name, cause, "Build the model as the saving job did")
    for name in filter(lambda one: one.endswith(MERGED), held):
        write(program, name, np.zeros_like(read(program, name)))  # sums for the weights that now go
    for name, array in found.items():
        own = array.reshape(wanted[name].shape)[
            own_box(wanted[name].shape, wanted[name].placement, ranks.rank())
        ]
        if not name.endswith(MERGED):
            write(program, name, own)
        elif runs:
            write(program, name, _numbers(own) * program.merge_factor)
    program.runs = runs if program.trains else 0


def _role(name: str, parameters: Set[str]) -> str:
    """The optimizer's variables are numbered by how many the process has made, and had prefixes on 2.6.

    With a master weight, the moments are named after it.
    """
    stem = re.sub(rf"^(opt_)+|{_MASTER}_\d+(?=_)|_\d+$", "", name)
    owners = (stem[:at] for at, letter in enumerate(stem) if letter == "_")
    is_the_optimizers = stem in _OF_THE_OPTIMIZER or not parameters.isdisjoint(owners)
    return stem if is_the_optimizers and name not in parameters else name


def _weight_of_master(name: str, parameters: Set[str]) -> str:
    role = _role(name, parameters)
    return role.removesuffix(_MASTER) if role.endswith(_MASTER) else ""


def _may_be_new(name: str) -> bool:
    return name.endswith(MERGED) or name.startswith("learning_rate")
