"""Show a checkpoint's parts, files and tensors."""

import argparse
from collections import Counter
from typing import Any

from paddle_ucx._util.console import counted, error_fields, print_json, print_line, print_table, size_text
from paddle_ucx.checkpoint.metadata import CheckpointMetadata, StoredTensor
from paddle_ucx.cli import survey


def add_arguments(parser: argparse.ArgumentParser) -> None:
    survey.add_arguments(parser)
    parser.add_argument("--tensors", action="store_true", help="list every tensor (--json always does)")


def run(arguments: argparse.Namespace) -> int:
    findings = survey.survey(arguments)
    if arguments.json:
        parts = {
            label: _as_json(outcome)
            if isinstance(outcome, CheckpointMetadata)
            else {"error": error_fields(outcome)}
            for label, outcome in findings
        }
        print_json({"path": arguments.path, "parts": parts})
        return survey.exit_status(findings)
    for label, outcome in findings:
        if isinstance(outcome, CheckpointMetadata):
            _print_part(label, outcome, arguments.tensors)
        else:
            print_line(f"{label}: DAMAGED: {outcome}")
    return survey.exit_status(findings)


def _as_json(part: CheckpointMetadata) -> dict[str, Any]:
    return {
        "bytes": survey.file_bytes(part),
        "warnings": part.warnings,
        "files": {
            file.path.name: {"bytes": file.fingerprint.size, "metadata": file.metadata} for file in part.files
        },
        "tensors": {
            key: {
                "shape": tensor.shape,
                "dtype": tensor.loaded_dtype,
                "stored_dtype": tensor.stored_dtype,
                "quantisation": tensor.quantization and tensor.quantization.stage,
                "bytes": tensor.nbytes,
                "file": tensor.path.name,
            }
            for key, tensor in part.tensors.items()
        },
    }


def _print_part(label: str, part: CheckpointMetadata, with_tensors: bool) -> None:
    print_line(f"{label}: {survey.summary(part)}")
    for dtype, count in Counter(map(_dtype_text, part.tensors.values())).most_common():
        print_line(f"  {counted(count, 'tensor')} of {dtype}")
    if any(file.format == "pt" for file in part.files):
        print_line("  PyTorch's layout: linear weights are stored transposed")
    for warning in part.warnings:
        print_line(f"  warning: {warning}")
    print_table([(file.path.name, size_text(file.fingerprint.size)) for file in part.files], "  ")
    if with_tensors:
        print_table(
            [
                (key, _dtype_text(tensor), str(list(tensor.shape)))
                for key, tensor in sorted(part.tensors.items())
            ],
            "    ",
        )


def _dtype_text(tensor: StoredTensor) -> str:
    if tensor.quantization:
        return f"{tensor.loaded_dtype} (quantized, {tensor.quantization.stage})"
    return tensor.loaded_dtype or tensor.dtype
