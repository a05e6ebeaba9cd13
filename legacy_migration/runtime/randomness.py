"""Random operators. Today's programs draw again when they recompute, and ignore `parallel_manual_seed`."""

import hashlib
from collections import defaultdict
from contextlib import AbstractContextManager
from functools import cache
from itertools import count

import paddle
from paddle import pir
from paddle.base import core
from paddle.distributed.auto_parallel import random as parallel_random
from paddle.distributed.passes.auto_parallel_recompute_pir import AutoParallelRecomputePIRPass

from legacy_migration.runtime.blocks import operators
from legacy_migration.runtime.layout import coordinates_in
from paddle_ucx._util import patching
from paddle_ucx.backend import ranks

_SEED_OPERAND = {"pd_op.dropout": 1, "pd_op.fused_dropout_add": 2}
# Random operators that have no `seed` attribute.
_UNSEEDED = {"bernoulli", "binomial", "dirichlet", "exponential_", "gumbel_softmax", "multinomial"}
_UNSEEDED |= {"poisson", "randint", "randperm", "rrelu", "standard_gamma"}
_DROPOUT_RATES = "dropout", "dropout_p", "dropout_prob", "dropout_rate", "dropout1_prob", "dropout2_prob"
_STREAM_ATTRIBUTE = "legacy_stream"  # an operator's recomputed copy inherits it
_generator_numbers = count()  # Paddle accepts each generator name once in a process


def label_streams(program: pir.Program, replica: int) -> None:
    """Name each dropout's random stream, alike on a replica's ranks that hold the same shard."""
    for index, op in enumerate(operators(program.global_block())):
        if op.name() in _SEED_OPERAND or (op.has_attr("rng_name") and op.name() != "pd_op.seed"):
            shard = _shard_coordinates(op.result(0)) if op.result(0).is_dist() else []
            op.set_str_attr(_STREAM_ATTRIBUTE, f"{index} {replica} {shard}")


def keep_unrepeatable_results() -> AbstractContextManager[None]:
    """The recompute pass does not recompute an operator for which this method returns True."""
    return patching.replaced(
        AutoParallelRecomputePIRPass, is_seed_used_by_dropout=lambda _, op: _is_unrepeatable(op)
    )


def add_seeds(program: pir.Program) -> dict[str, str]:
    """Give a dropout and its recomputed copies one seed. Returns the name of each stream's generator.

    The program must already be one rank's.
    """
    streams, generators = defaultdict(list), dict[str, str]()
    for op in operators(program.global_block()):
        if op.has_attr(_STREAM_ATTRIBUTE):
            streams[op.str_attr(_STREAM_ATTRIBUTE)].append(op)
    has_manual_seed = parallel_random.is_enable_auto_rand_ctrl()
    for stream, ops in streams.items():
        first, position = ops[0], _SEED_OPERAND.get(ops[0].name())
        if position is None:
            if has_manual_seed and not first.str_attr("rng_name"):
                first.set_str_attr("rng_name", generators.setdefault(stream, _new_generator(stream)))
        elif (len(ops) > 1 or has_manual_seed) and not _has_seed(first, position):
            (template,) = _seed_program().global_block().ops
            with paddle.static.program_guard(program):
                pir.set_insertion_point(first)
                seed = template.clone(pir.IrMapping(), pir.CloneOptions(False, True, True))
            seed.set_str_attr("rng_name", generators.setdefault(stream, _new_generator(stream)))
            seed.op_role = first.op_role
            for op in ops:
                op.operand(position).set_source(seed.result(0))
    return generators


@cache
def _seed_program() -> pir.Program:
    """A program of one `seed` operator. Python can create that only in the old IR, so it is translated."""
    old = core.ProgramDesc()
    result, op = old.block(0).var(b"seed"), old.block(0).append_op()
    result.set_type(core.VarDesc.VarType.DENSE_TENSOR)
    result.set_dtype(core.VarDesc.VarType.INT32)
    result.set_shape([1])
    op.set_type("seed")
    op.set_output("Out", ["seed"])
    for name, value in {"seed": 0, "deterministic": True, "rng_name": "", "force_cpu": True}.items():
        op._set_attr(name, value)
    return pir.translate_to_pir(old)


def _new_generator(stream: str) -> str:
    """Returns its name. Streams share no generator, since the executor may draw the seeds in any order."""
    has_manual_seed = parallel_random.is_enable_auto_rand_ctrl()
    seed = parallel_random._basic_seed if has_manual_seed else core.default_cpu_generator().initial_seed()
    digest = hashlib.sha256(f"{seed} {stream}".encode()).digest()
    name = f"legacy_{next(_generator_numbers)}"
    paddle.framework.random.set_random_seed_generator(name, int.from_bytes(digest[:7], "big"))
    return name


def _has_seed(op: pir.Operation, position: int) -> bool:
    return bool(op.operand_source(position).initialized() or op.attrs()["fix_seed"])


def _is_unrepeatable(op: pir.Operation) -> bool:
    nested = (nested_op for block in op.blocks() for nested_op in operators(block))
    return any(map(is_random, nested)) or (is_random(op) and op.name() not in _SEED_OPERAND)


def is_random(op: pir.Operation) -> bool:
    if op.has_attr("seed") or op.name().removeprefix("pd_op.") in _UNSEEDED:
        return True
    return any(op.has_attr(rate) and op.attrs()[rate] for rate in _DROPOUT_RATES)


def _shard_coordinates(value: pir.Value) -> list[int]:
    if ranks.rank() not in value.process_mesh.process_ids:
        return []
    axes = zip(coordinates_in(value.process_mesh), value.placements, strict=True)
    return [index for index, placement in axes if placement.is_shard()]
