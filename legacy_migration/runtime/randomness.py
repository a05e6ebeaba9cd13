"""Random operators. Today's programs draw again when they recompute, and ignore `parallel_manual_seed`."""

import hashlib
from collections import defaultdict
from contextlib import AbstractContextManager
from functools import cache
from itertools import count
from typing import Any
from unittest.mock import patch

import numpy as np
import paddle
from paddle.base import core
from paddle.distributed.auto_parallel import random as manual
from paddle.distributed.passes.auto_parallel_recompute_pir import AutoParallelRecomputePIRPass as Recompute

from legacy_migration.runtime.blocks import operators
from paddle_ucx.backend import ranks

_SEED_OPERAND = {"pd_op.dropout": 1, "pd_op.fused_dropout_add": 2}
_UNSEEDED = {"bernoulli", "binomial", "dirichlet", "exponential_", "gumbel_softmax", "multinomial"}
_UNSEEDED |= {"poisson", "randint", "randperm", "rrelu", "standard_gamma"}
_DROPOUT_RATES = "dropout", "dropout_p", "dropout_prob", "dropout_rate", "dropout1_prob", "dropout2_prob"
_STREAM = "legacy_stream"  # an attribute, which an operator's recomputed copy inherits
_generator_numbers = count()  # Paddle takes each name once in a process


def label(program: Any, replica: int) -> None:
    """Name each dropout's stream: one for all ranks that hold the same part of its tensor."""
    for index, op in enumerate(operators(program.global_block())):
        if op.name() in _SEED_OPERAND or (op.has_attr("rng_name") and op.name() != "pd_op.seed"):
            part = _own_part(op.result(0)) if op.result(0).is_dist() else replica
            op.set_str_attr(_STREAM, f"{index} {part}")


def unrepeatable_kept() -> AbstractContextManager[Any]:
    """The recompute pass keeps the results of the operators for which this method holds."""
    return patch.object(Recompute, "is_seed_used_by_dropout", lambda _, op: _cannot_be_repeated(op))


def add_seeds(program: Any) -> None:
    """The program is one rank's by now, and has its recomputed copies."""
    copies = defaultdict(list)
    for op in operators(program.global_block()):
        if op.has_attr(_STREAM):
            copies[op.str_attr(_STREAM)].append(op)
    for stream, ops in copies.items():
        first, position = ops[0], _SEED_OPERAND.get(ops[0].name())
        if position is None:
            if manual.is_enable_auto_rand_ctrl() and not first.str_attr("rng_name"):
                first.set_str_attr("rng_name", _new_generator(stream))
        elif (len(ops) > 1 or manual.is_enable_auto_rand_ctrl()) and not _has_own_seed(first, position):
            (template,) = _seed_program().global_block().ops
            with paddle.static.program_guard(program):
                paddle.pir.set_insertion_point(first)
                seed = template.clone(paddle.pir.IrMapping(), paddle.pir.CloneOptions(False, True, True))
            seed.set_str_attr("rng_name", _new_generator(stream))
            seed.op_role = first.op_role
            for op in ops:
                op.operand(position).set_source(seed.result(0))


@cache
def _seed_program() -> Any:
    """Python can make the operator only in a program of the old kind."""
    old = core.ProgramDesc()
    result, op = old.block(0).var(b"seed"), old.block(0).append_op()
    result.set_type(core.VarDesc.VarType.DENSE_TENSOR)
    result.set_dtype(core.VarDesc.VarType.INT32)
    result.set_shape([1])
    op.set_type("seed")
    op.set_output("Out", ["seed"])
    for name, value in {"seed": 0, "deterministic": True, "rng_name": "", "force_cpu": True}.items():
        op._set_attr(name, value)
    return paddle.pir.translate_to_pir(old)


def _new_generator(stream: str) -> str:
    """Each operator has its own, since the executor may draw the seeds in any order."""
    is_manual = manual.is_enable_auto_rand_ctrl()
    seed = manual._basic_seed if is_manual else core.default_cpu_generator().initial_seed()
    digest = hashlib.sha256(f"{seed} {stream}".encode()).digest()
    name = f"legacy_{next(_generator_numbers)}"
    paddle.framework.random.set_random_seed_generator(name, int.from_bytes(digest[:7], "big"))
    return name


def _has_own_seed(op: Any, position: int) -> bool:
    return bool(op.operand_source(position).initialized() or op.attrs()["fix_seed"])


def _cannot_be_repeated(op: Any) -> bool:
    inner = [one for block in op.blocks() for one in operators(block)]
    return any(map(_draws, inner)) or (_draws(op) and op.name() not in _SEED_OPERAND)


def _draws(op: Any) -> bool:
    if op.has_attr("seed") or op.name().removeprefix("pd_op.") in _UNSEEDED:
        return True
    return any(op.has_attr(rate) and op.attrs()[rate] for rate in _DROPOUT_RATES)


def _own_part(value: Any) -> list[int]:
    mesh = value.process_mesh
    if ranks.rank() not in mesh.process_ids:
        return []
    place = np.unravel_index(mesh.process_ids.index(ranks.rank()), mesh.shape)
    return [int(at) for at, one in zip(place, value.placements, strict=True) if one.is_shard()]
