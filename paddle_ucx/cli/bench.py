"""Find the number of threads that reads a checkpoint fastest from its storage."""

import argparse
from statistics import median

from paddle_ucx._util.console import FINE, positive, print_json, print_line, print_table, size_text
from paddle_ucx.checkpoint.formats.detect import find, locate, parts_at
from paddle_ucx.checkpoint.formats.dispatch import read_part
from paddle_ucx.checkpoint.formats.part_names import PARTS
from paddle_ucx.checkpoint.io.threads import (
    MAX_THREADS,
    THREADS_VARIABLE,
    adaptive_thread_count,
    thread_count,
)
from paddle_ucx.errors import CheckpointError

# Runs differ by about 5%, so a smaller lead is noise.
_NEAR_BEST = 0.95
_MIN_RELIABLE_BYTES = 256_000_000


def _counts(text: str) -> list[int]:
    return sorted(set(map(positive, text.split(","))))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a checkpoint folder, an index or a file of tensors")
    parser.add_argument("--part", choices=PARTS, help="the part to read (default: the first that is there)")
    parser.add_argument(
        "--threads",
        type=_counts,
        default="1,2,4,8,16,32,64",
        metavar="N,N",
        help=f"the counts to try, up to {MAX_THREADS} (default: %(default)s)",
    )
    parser.add_argument("--repeats", type=positive, default=3, help="runs of each (default: %(default)s)")
    parser.add_argument(
        "--max-mb", type=positive, default=2000, help="MB read in a run (default: %(default)s)"
    )
    parser.add_argument("--warm", action="store_true", help="read from the page cache, not from the storage")


def run(arguments: argparse.Namespace) -> int:
    from paddle_ucx.checkpoint.io.throughput import Trial  # brings NumPy, which the other commands do without

    path = find(arguments.path)
    part = read_part(locate(path, arguments.part or parts_at(path)[0]), every_file=True)
    candidates = {"default": adaptive_thread_count()} | {str(n): thread_count(n) for n in arguments.threads}
    trial = Trial(part, arguments.max_mb * 1_000_000)
    if not trial.nbytes:
        raise CheckpointError(path, "it holds no data to read", "Name a larger checkpoint")
    trial.speed(candidates["default"], cold=False)
    # In rounds, so that a slow spell of the storage does not fall on one count.
    rounds = [
        {name: trial.speed(count, cold=not arguments.warm) for name, count in candidates.items()}
        for _ in range(arguments.repeats)
    ]
    speeds = {name: median(speeds[name] for speeds in rounds) for name in candidates}
    fastest = max(speeds[str(n)] for n in arguments.threads)
    best = next(n for n in arguments.threads if speeds[str(n)] >= _NEAR_BEST * fastest)
    default_is_enough = speeds["default"] >= _NEAR_BEST * fastest
    cache = "warm" if arguments.warm else "cold"
    if arguments.json:
        print_json(
            {
                "path": arguments.path,
                "part": part.name,
                "cache": cache,
                "bytes": trial.nbytes,
                "bytes_per_second": speeds,
                "best_threads": best,
                "default_is_enough": default_is_enough,
            }
        )
        return FINE
    print_line(f"{part.name}: {size_text(trial.nbytes)} a run, {cache} cache, median of {arguments.repeats}")
    print_table(
        [("threads", "GB/s"), *((name, f"{speed / 1e9:.2f}") for name, speed in speeds.items())], "  "
    )
    if trial.nbytes < _MIN_RELIABLE_BYTES:
        advice = f"But runs of less than {size_text(_MIN_RELIABLE_BYTES)} say little about the storage"
    elif default_is_enough:
        advice = "The default is as fast"
    else:
        advice = f"Use it with: export {THREADS_VARIABLE}={best}"
    print_line(f"Best thread count: {best}. {advice}")
    return FINE
