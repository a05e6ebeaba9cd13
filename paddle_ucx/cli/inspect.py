"""Show a checkpoint's parts, files and tensors."""

import argparse
from collections import Counter
from typing import Any

from paddle_ucx.checkpoint.header import StoredTensor
from paddle_ucx.checkpoint.index import Part
from paddle_ucx.cli import survey
from paddle_ucx.console import counted, error_fields, print_json, print_line, print_table, size_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    survey.add_arguments(parser)
    parser.add_argument("--tensors", action="store_true", help="list every tensor (--json always does)")


def run(arguments: argparse.Namespace) -> int:
    findings = survey.survey(arguments)
    if arguments.json:
        parts = {
            label: _as_json(outcome) if isinstance(outcome, Part) else {"error": error_fields(outcome)}
            for label, outcome in findings
        }
        print_json({"path": arguments.path, "parts": parts})
        return survey.exit_status(findings)
    for label, outcome in findings:
        if isinstance(outcome, Part):
            _print_part(label, outcome, arguments.tensors)
        else:
            print_line(f"{label}: DAMAGED: {outcome}")
    return survey.exit_status(findings)


def _as_json(part: Part) -> dict[str, Any]:
    return {
        "bytes": survey.file_bytes(part),
        "warnings": part.warnings,
        "files": {
            shard.path.name: {"bytes": shard.fingerprint.size, "metadata": shard.metadata}
            for shard in part.shards
        },
        "tensors": {
            key: {
                "shape": tensor.shape,
                "dtype": tensor.loaded_dtype,
                "stored_dtype": tensor.dtype,
                "quantisation": tensor.quantisation and tensor.quantisation.stage,
                "bytes": tensor.nbytes,
                "file": tensor.shard.path.name,
            }
            for key, tensor in part.tensors.items()
        },
    }


def _print_part(label: str, part: Part, with_tensors: bool) -> None:
    print_line(f"{label}: {survey.summary(part)}")
    for dtype, count in Counter(map(_dtype_text, part.tensors.values())).most_common():
        print_line(f"  {counted(count, 'tensor')} of {dtype}")
    if any(shard.format == "pt" for shard in part.shards):
        print_line("  PyTorch's layout: linear weights are stored transposed")
    for warning in part.warnings:
        print_line(f"  warning: {warning}")
    print_table([(shard.path.name, size_text(shard.fingerprint.size)) for shard in part.shards], "  ")
    if with_tensors:
        print_table(
            [(key, _dtype_text(one), str(list(one.shape))) for key, one in sorted(part.tensors.items())],
            "    ",
        )


def _dtype_text(tensor: StoredTensor) -> str:
    if tensor.quantisation:
        return f"{tensor.loaded_dtype} (quantised, {tensor.quantisation.stage})"
    return tensor.loaded_dtype or tensor.dtype
