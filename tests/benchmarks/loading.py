"""Loading, side by side with its peers. Run with `make bench`; docs/benchmarks.md gives the method."""

import argparse
import os
import shutil
import tempfile
import warnings
from functools import cache
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tests.benchmarks.checkpoints import Checkpoint, llama_shapes, small_shapes
from tests.processes import in_new_process

# Layers and files.
LLAMAS = {"2 GB": (17, 4), "1 GB": (7, 4), "10 GB": (95, 20)}

# A peer is a contender with the settings that it may choose its best from.
UCX = ("ucx", [{}])
PADDLENLP = ("paddlenlp", [{"threads": threads} for threads in (1, 2, 4)])
CEILING = ("bare_preadv", [{"threads": n, "chunk_mb": mb} for n in (os.cpu_count(), 16) for mb in (4, 64)])
PEERS = {
    "paddle-ucx": UCX,
    "bare preadv": CEILING,
    "safetensors mmap + copy": ("safetensors_mmap", [{}]),
    "the same, a thread a core": ("safetensors_mmap", [{"threads": os.cpu_count()}]),
    "PaddleNLP": PADDLENLP,
    "fastsafetensors": ("fastsafetensors", [{}]),
}


class Result(NamedTuple):
    """A contender's timings with one choice of options. `seconds` is the median."""

    seconds: float
    fastest: float
    slowest: float
    extra_mb: float
    options: dict


def _measure(*arguments):
    warnings.simplefilter("ignore")
    from tests.benchmarks.contenders import measure

    return measure(*arguments)


class Bench:
    """The benchmark's cases, one a method, and the checkpoints that they share."""

    def __init__(self, folder, repeats):
        self.folder, self.repeats = folder, repeats
        self.llama = cache(self._write_llama)

    def _write_llama(self, size):
        layers, file_count = LLAMAS[size]
        return Checkpoint(self.folder / size, llama_shapes(layers)).write(file_count)

    def compare(self, title, checkpoint, peers, into=True, cold=False, repeats=None):
        """Median times. The peers take turns, so that a slow spell of the machine falls on all."""
        checkpoint.warm()
        entries = [
            (label, name, options) for label, (name, settings) in peers.items() for options in settings
        ]
        runs = [[] for _ in entries]
        # Round 0 checks every loaded byte, and is not counted.
        for turn in range((repeats or self.repeats) + 1):
            for (_, name, options), measurements in zip(entries, runs, strict=True):
                measurements.append(
                    in_new_process(_measure, name, options, checkpoint, into, cold, turn == 0)
                )
        results = {}
        for (label, _, options), measurements in zip(entries, runs, strict=True):
            times, extras = zip(*measurements[1:], strict=True)
            result = Result(median(times), min(times), max(times), max(extras), options)
            results[label] = min(results.get(label, result), result, key=lambda result: result.seconds)
        _print_results(title, checkpoint, results)

    def load_into(self, cold=False):
        for size in "2 GB", "1 GB":
            self.compare(
                f"load_into, {'cold' if cold else 'warm'}, {size}", self.llama(size), PEERS, cold=cold
            )

    def cold(self):
        self.load_into(cold=True)

    def ceiling(self):
        """The two differ by less than the noise of a single load, so they get more rounds."""
        settings = [{"threads": os.cpu_count(), "chunk_mb": mb} for mb in (4, 64)]
        peers = {"paddle-ucx": UCX, "bare preadv": ("bare_preadv", settings)}
        for cache_state, size in product(("warm", "cold"), ("2 GB", "1 GB")):
            title = f"load_into against the ceiling, {cache_state}, {size}"
            self.compare(
                title, self.llama(size), peers, cold=cache_state == "cold", repeats=2 * self.repeats + 1
            )

    def load(self):
        peers = {label: peer for label, peer in PEERS.items() if peer is not CEILING}
        for size in "2 GB", "1 GB":
            self.compare(f"load, new tensors, warm, {size}", self.llama(size), peers, into=False)

    def rank(self):
        peers = {"full load": UCX, "one rank of 4": ("ucx_rank", [{}])}
        for size in "2 GB", "1 GB":
            self.compare(f"tensor parallel, warm, {size}", self.llama(size), peers)

    def latency(self):
        slow = {"latency": 0.005}
        peers = {"default": ("ucx", [slow]), "one thread": ("ucx", [slow | {"threads": 1}])}
        for size in "2 GB", "1 GB":
            self.compare(f"5 ms added to every read (simulated), {size}", self.llama(size), peers)

    def small(self):
        peers = {"paddle-ucx": UCX, "PaddleNLP": PADDLENLP}
        for count in 5_000, 50_000:
            checkpoint = Checkpoint(self.folder / str(count), small_shapes(count)).write(4)
            for call in "load_into", "load":
                self.compare(f"{call}, {count:,} small tensors", checkpoint, peers, call != "load", repeats=3)

    def memory(self):
        for size in "1 GB", "10 GB":
            self.compare(f"memory of load_into, {size}", self.llama(size), {"paddle-ucx": UCX}, repeats=2)
        shutil.rmtree(self.llama("10 GB").folder)


def _print_results(title, checkpoint, results):
    first = next(iter(results.values()))
    print(f"\n{title} ({checkpoint.nbytes / 1e9:.2f} GB in {len(checkpoint.files)} files)")
    print(f"{'':26} {'ms':>6} {'range':>11} {'GB/s':>6} {'time vs first':>14} {'extra MB':>9}")
    for label, (seconds, fastest, slowest, extra_mb, options) in results.items():
        spread = f"{fastest * 1e3:.0f}-{slowest * 1e3:.0f}"
        print(
            f"{label:26} {seconds * 1e3:6.0f} {spread:>11} {checkpoint.nbytes / seconds / 1e9:6.2f} "
            f"{seconds / first.seconds:13.2f}x {extra_mb:9.0f}  {options or ''}",
            flush=True,
        )


def main():
    cases = ["load_into", "cold", "ceiling", "load", "rank", "latency", "small", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="where to write 13 GB of checkpoints; it must be on a disk")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        bench = Bench(Path(folder), arguments.repeats)
        for case in arguments.only:
            getattr(bench, case)()


if __name__ == "__main__":
    main()
