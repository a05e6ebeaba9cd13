"""What a save of a 70B Llama costs on thousands of simulated ranks. Run with `make bench-scale`.

Every rank runs the real `save` from its first round to its last, with the real planner and coordinator, on a
store that counts. No tensor exists and no file is written: the checksums are random, and have the length that
the files' sizes give them.
"""

import argparse
import random
import resource
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from paddle_ucx.backend import places, ranks
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint import audit, manifest
from paddle_ucx.checkpoint.commit import PendingCheckpoint
from paddle_ucx.checkpoint.io.checksums import CHUNK_BYTES, Checksums
from paddle_ucx.distributed import gathering
from paddle_ucx.nodes import disks
from paddle_ucx.rng import directory
from paddle_ucx.state import describe_job, merging, replicas, save, statefile, tensor_files
from paddle_ucx.state.job import JobDescription
from paddle_ucx.state.part_writer import Layout, PartWriter
from paddle_ucx.state.save_layout import Rules
from paddle_ucx.state.statefile import RankState
from paddle_ucx.state.training_state import TrainingState
from paddle_ucx.state.values import plain_node
from tests.benchmarks.large_jobs import layouts
from tests.distributed.simulation import Simulation

STORAGES = {"filesystem": True, "object store": False}  # whether several ranks can write one file


class Cost(NamedTuple):
    """Of one save."""

    store_bytes: int  # all that rank 0's process sends and receives, with what its store serves
    store_calls: int
    rank_bytes: int  # the most of any other rank
    rank_calls: int
    seconds: float  # of rank 0's CPU, with the manifest's
    manifest_bytes: int
    manifest_seconds: float
    files: int  # of tensors
    files_of_rank: int  # that rank 0 opens on a resume
    busiest: float  # a writer's share of the bytes


class SavingJob(Simulation):
    """The ranks of a `LargeJob`, which save into `folder`."""

    def __init__(self, job, shares_files, folder, with_checksums=True):
        super().__init__(job.ranks)
        self.job, self.shares_files, self.folder = job, shares_files, folder
        self._checksum_bytes = 8 * with_checksums
        self.step, self.drifted, self._disks = 0, set(), defaultdict(dict)
        self._draws, self._seconds, self._since = random.Random(0), 0.0, time.process_time()

    def save(self):
        self.step, self._written, self._files = self.step + 1, Counter(), set()
        # Describing the tensors is no part of the planner, and a rank has them at hand.
        self._states = list(map(self._state_of, range(self.world_size)))
        self._seconds, self._since = 0.0, time.process_time()
        with ExitStack() as patches:
            for owner, replacements in self._stand_ins():
                patches.enter_context(mock.patch.multiple(owner, **replacements))
            options = save.SaveOptions()
            self.run(lambda rank: save.start(self.folder / "c", None, lambda: self._states[rank], options))
        others = range(1, self.world_size)
        return Cost(
            self.store_bytes,
            self.calls.total(),
            max(self.bytes[rank] for rank in others),
            max(self.calls[rank] for rank in others),
            self._seconds,
            *self._manifest,
            len(self._files),
            self._files_of_rank,
            max(self._written.values()) / self._written.total(),
        )

    def holdings(self, rank):
        return self.job.holdings(*self.job.position(rank))

    def _become(self, rank):
        now = time.process_time()
        self._seconds, self._since = self._seconds + (0 if self.rank else now - self._since), now
        super()._become(rank)
        disks._known = self._disks[rank]

    def _state_of(self, rank):
        parts, _ = self.holdings(rank)
        keys, trained = parts["model"].keys, parts["master_weights"].keys
        gradients = _once(lambda: plain_node({"dense": dict.fromkeys(keys)}), "gradients", id(keys))
        rates = plain_node({"schedule": {"steps": self.step, "state": {"last_epoch": self.step}}})
        states = {
            "@extra": plain_node({"step": self.step}),
            "@optimizer": {"type": "dict", "items": [["rates", rates], ["gradients", gradients]]},
            "data": plain_node({"samples": self.step, "last_digest": self._hex(8)}),  # differs on every rank
        }
        records = {name: {"kind": "object", "state": state} for name, state in states.items()}
        job = JobDescription("AdamW", "CosineAnnealingDecay", {"bfloat16": keys}, trained, [])
        rank_state = RankState(self.world_size, (), records)
        return TrainingState({}, parts, rank_state, None, job, SimpleNamespace(adapter=None), None)

    def _stand_ins(self):
        def small_files(_, names):
            return {name: Checksums(20_000, self._hex(8), self._hex(32)) for name in names}

        def commit(pending, sums, job, finite, parts):
            encoded = manifest.encode(manifest.Manifest(pending.staging, dict(sums), None, job, parts))
            self._manifest = len(encoded), time.process_time() - self._manifest_began

        outline = merging._outline
        # Ranks that share a process can share equal texts, and the work of making them.
        shared_texts = {"text_of": lambda value: sys.intern(gathering.text_of(value))}
        return [
            (disks, {"_known": {}}),
            (save, {"PartWriter": lambda parts, *_: _Writer(self, parts)}),
            (tensor_files, {"write": self._write}),
            (statefile, {"write": self._write_state}),
            (directory, {"add_to_checkpoint": lambda folder, _: folder / f"ucx_rng_{self.rank}.json"}),
            (audit, {"compute_checksums": small_files}),
            (PendingCheckpoint, {"commit": commit}),
            (merging, {"_outline": lambda node: _outline_once(outline, node, self.rank)} | shared_texts),
            (replicas, shared_texts),
            (describe_job, shared_texts),
        ]

    def _write(self, folder, files, live, *_):
        sums = {}
        for name, (file, portion, _) in files.items():
            size = sum(live(file.part, key).nbytes for key in file.keys)
            size = sum(stop - start for start, stop in portion.ranges) if portion else size
            sums[name] = Checksums(
                size, self._hex(-(-size // CHUNK_BYTES) * self._checksum_bytes), head=f"99999:{self._hex(8)}"
            )
            self._written[self.rank] += size
            self._files.add(name)
        return sums

    def _write_state(self, path, state):
        if not self.rank:
            indexed = sum(
                part not in state.sharded_parts and name.startswith(f"{part}-")
                for part in state.rank_files
                for name in self._files
            )
            self._files_of_rank = indexed + sum(len(set(own.values())) for own in state.rank_files.values())

    def _hex(self, nbytes):
        return self._draws.randbytes(nbytes).hex()


class _Writer(PartWriter):
    """With the requests at hand, and digests that change at every save."""

    def __init__(self, job, parts):
        self._job, self._parts, self._snapshot, self._digests = job, parts, None, SimpleNamespace(read=None)
        self._shapes = job.holdings(ranks.rank())[1]
        self._planner = replicas.SavePlanner(
            parts, Rules(job.shares_files), lambda *_: None, self._digests_of, self._digests_of
        )
        self.layout = Layout(self._planner.expected_plans(), self._live)

    def tables(self):
        self._job._manifest_began = time.process_time()
        return super().tables()

    def _digests_of(self, part, keys):
        digest = f"{hash((part, keys[0], self._job.step, ranks.rank() in self._job.drifted)):x}"
        return [digest] * len(keys)

    def _compared(self):
        return []

    def _live(self, part, key):
        held = self._parts[part]
        number = held.numbers[
            _once(lambda: {name: at for at, name in enumerate(held.keys)}, id(held.keys))[key]
        ]

        def memory():
            return Memory(
                None, places.HOST, 0, held.requests[number].dtype, self._shapes[held.requests[number]], None
            )

        return _once(memory, id(held.requests), number)


_made = {}


def _once(make, *key):
    if key not in _made:
        _made[key] = make()
    return _made[key]


def _outline_once(outline, node, rank):
    is_shared = rank and isinstance(node, dict) and node.get("items") and node["items"][0][0] == "dense"
    return _once(lambda: outline(node), "outline", id(node)) if is_shared else outline(node)


def measure(size, layout, shares_files):
    """The first save, a repeated one, and the process's peak memory with all ranks in it."""
    with (
        tempfile.TemporaryDirectory() as name,
        SavingJob(layouts(size)[layout], shares_files, Path(name)) as job,
    ):
        return job.save(), job.save(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 512, 4096])
    parser.add_argument("--layouts", nargs="+", choices=layouts(64), default=list(layouts(64)))
    parser.add_argument("--storages", nargs="+", choices=STORAGES, default=list(STORAGES))
    arguments = parser.parse_args()
    columns = (
        "Layout | Storage | Ranks | First: MB | s | GB | Repeated: MB | s | Store calls | A rank's kB "
        "| calls | Manifest: MB | s | Files | A rank opens | Busiest"
    )
    print(f"| {columns} |\n{'|---' * (columns.count('|') + 1)}|")
    for layout in arguments.layouts:
        for storage in arguments.storages:
            for size in arguments.ranks:
                with ProcessPoolExecutor(1, get_context("fork")) as process:  # for a peak of its own
                    first, again, peak = process.submit(measure, size, layout, STORAGES[storage]).result()
                print(
                    f"| {layout} | {storage} | {size:,} | {first.store_bytes / 1e6:.1f} "
                    f"| {first.seconds:.1f} | {peak / 1e9:.2f} "
                    f"| {again.store_bytes / 1e6:.1f} | {again.seconds:.1f} "
                    f"| {again.store_calls:,} | {again.rank_bytes / 1e3:.0f} | {again.rank_calls} "
                    f"| {first.manifest_bytes / 1e6:.1f} | {first.manifest_seconds:.1f} | {first.files:,} "
                    f"| {first.files_of_rank} | {first.busiest:.2%} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
