"""Write a checkpoint's whole tensors into a folder, for Paddle's libraries or for transformers."""

import argparse

from paddle_ucx._util.console import FINE, counted, positive, print_json, print_line, print_table, size_text
from paddle_ucx.checkpoint import manifest
from paddle_ucx.checkpoint.dtypes import FLOATS
from paddle_ucx.checkpoint.export.families import LIBRARIES
from paddle_ucx.checkpoint.formats.detect import find
from paddle_ucx.checkpoint.formats.part_names import PARTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="a checkpoint in any format and parallel layout")
    add("target", help="the folder to write")
    add(
        "--layout",
        choices=("paddle", "hf"),
        default="paddle",
        help="hf is for transformers (default: paddle)",
    )
    add("--dtype", choices=FLOATS, help="cast the floating-point tensors")
    add("--config", help="the model's config.json or its folder (default: the one near the checkpoint)")
    add("--part", choices=PARTS, action="append", help="may be repeated (default: model)")
    add("--from-master-weights", action="store_true", help="make the model of its master weights")
    add("--library", choices=LIBRARIES, help="give the model this library's names and fused weights")
    add("--max-file-size", default="5GB", metavar="SIZE", help="default: 5GB")
    add("--overwrite", action="store_true", help="replace weights that are not an earlier export")
    add("--threads", type=positive, help="a fixed number of threads")
    add("--progress", action=argparse.BooleanOptionalAction, help="draw a bar (default: on a terminal)")


def run(arguments: argparse.Namespace) -> int:
    from paddle_ucx.checkpoint.export.run import export  # the other commands start without NumPy

    target = export(
        arguments.source,
        arguments.target,
        arguments.layout,
        arguments.dtype,
        config=arguments.config,
        part=arguments.part or "model",
        from_master_weights=arguments.from_master_weights,
        library=arguments.library,
        max_file_size=arguments.max_file_size,
        overwrite=arguments.overwrite,
        threads=arguments.threads,
        progress=arguments.progress,
    )
    sizes = {name: listed.size for name, listed in manifest.read_or_empty(find(target)).files.items()}
    if arguments.json:
        print_json(
            {"path": str(target), "layout": arguments.layout, "bytes": sum(sizes.values()), "files": sizes}
        )
        return FINE
    print_line(f"Wrote {size_text(sum(sizes.values()))} in {counted(len(sizes), 'file')} to {target}")
    print_table([(name, size_text(size)) for name, size in sizes.items()], "  ")
    return FINE
