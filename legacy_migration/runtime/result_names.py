"""Names for what a model computes, by which a run can fetch it. On 2.6 every variable had one.

A name counts the earlier operators of its kind, so it is the same in each trace of a model.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import filterfalse

from paddle import pir

from legacy_migration.runtime.aliases import is_alias
from legacy_migration.runtime.blocks import is_source

_ATTRIBUTE = "legacy_name"  # it survives Paddle's copies of the program
_RESULT, _GRADIENT = ".result_", "@GRAD"


def name_of(value: pir.Value) -> str:
    """The name of an input or a weight, or else one such as `tanh_0.result_0`."""
    op = value.get_defining_op()
    if is_alias(op):
        return name_of(op.operand_source(0))
    if is_source(op):
        return str(value.name)
    index = next(index for index, result in enumerate(op.results()) if result.is_same(value))
    if is_labelled(op):
        return f"{label_of(op)}{_RESULT}{index}"
    labels = (label for other, label in _labels(op.get_parent_block()) if other.id() == op.id())
    is_nested = op.get_parent_block().parent_block is not None
    return f"{'nested_' * is_nested}{next(labels)}{_RESULT}{index}"


def label_operators(program: pir.Program) -> None:
    for op, label in _labels(program.global_block()):
        if not is_source(op):
            op.set_str_attr(_ATTRIBUTE, label)


def is_labelled(op: pir.Operation) -> bool:
    return bool(op.has_attr(_ATTRIBUTE))


def label_of(op: pir.Operation) -> str:
    return str(op.str_attr(_ATTRIBUTE))


def find(name: str, programs: Iterable[pir.Program]) -> pir.Value | None:
    """The first with this name, since a recomputed copy has it too."""
    label, _, index = name.rpartition(_RESULT)
    for op in (op for program in programs for op in program.global_block().ops):
        if is_labelled(op) and label_of(op) == label and index.isdecimal():
            return op.result(int(index)) if int(index) < op.num_results() else None
    return None


def find_gradient(name: str, program: pir.Program) -> pir.Value | None:
    """For a name such as `linear_0.w_0@GRAD`, what the optimizer gets."""
    for op in program.global_block().ops if name.endswith(_GRADIENT) else ():
        if op.name().startswith("pd_op.") and op.name().endswith("_"):
            operands = dict(zip(op.get_input_names(), op.operands_source(), strict=False))
            if {"param", "grad"} <= operands.keys() and name_of(operands["param"]) + _GRADIENT == name:
                return operands["grad"]
    return None


def _labels(block: pir.Block) -> Iterator[tuple[pir.Operation, str]]:
    counts = Counter[str]()
    for op in filterfalse(is_alias, block.ops):
        kind = op.name().partition(".")[2]
        yield op, f"{kind}_{counts[kind]}"
        counts[kind] += 1
