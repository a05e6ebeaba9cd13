"""An output folder through saves, kills, read errors, bit flips, edits, rollbacks and rotation."""

import errno
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import paddle_ucx as ucx
from tests import faults
from tests.state.jobs import flip_bit

MANIFEST = "ucx_manifest.json"
numbers = st.integers(0, 1 << 20)


@dataclass
class Committed:
    """A checkpoint that a job has committed."""

    step: int
    manifest: bytes  # tells it from any other of its step
    is_good: bool = True


class Lifetime(RuleBasedStateMachine):
    """A model of an output folder. Subclasses supply the job.

    `run` has the checkpoints of the run that saved last, oldest first.
    """

    changes_in_a_save = 0

    def job(self, start, step, limit):
        """Resume from the folder `start` or from nothing, save `step`, and keep `limit` checkpoints."""
        raise NotImplementedError

    def __init__(self):
        super().__init__()
        self.output, self.run = Path(tempfile.mkdtemp()), []

    def teardown(self):
        shutil.rmtree(self.output)

    def folder_of(self, checkpoint):
        for name in f"checkpoint-{checkpoint.step}", f".ucx-previous.checkpoint-{checkpoint.step}":
            if self.manifest_in(self.output / name) == checkpoint.manifest:
                return self.output / name
        return None

    def manifest_in(self, folder):
        is_committed = (folder / MANIFEST).exists() and not (folder / "ucx_unfinished").exists()
        return (folder / MANIFEST).read_bytes() if is_committed else None

    def good(self):
        return [checkpoint for checkpoint in self.run if checkpoint.is_good]

    def continue_from(self, start, stride, limit, kill):
        step = (start.step if start else 0) + stride
        folder, source = self.output / f"checkpoint-{step}", start and self.folder_of(start)
        before = {self.manifest_in(folder), self.manifest_in(self.output / f".ucx-previous.{folder.name}")}
        kill_at = None if kill is None else 1 + kill % self.changes_in_a_save
        was_killed = faults.in_child(lambda: self.job(source, step, limit), kill_at)
        if (manifest := self.manifest_in(folder)) in before | {None}:
            assert was_killed
            return
        earlier = [other for other in self.run if start and other.step <= start.step]
        for other in earlier if limit else ():
            # Rotation may take all but the new one, and a kill may leave one half deleted.
            other.is_good = other.is_good and bool(self.folder_of(other))
        self.run = [*filter(self.folder_of, earlier), Committed(step, manifest)]
        if limit and not was_killed:
            assert len(self.run) <= limit

    @precondition(lambda self: self.good() or not self.run)
    @rule(stride=st.integers(1, 2), limit=st.sampled_from([None, None, 1, 3]), kill=st.none() | numbers)
    def save(self, stride, limit, kill):
        self.continue_from(self.good()[-1] if self.run else None, stride, limit, kill)

    @precondition(lambda self: len(self.good()) > 1)
    @rule(
        choice=numbers, stride=st.integers(1, 3), limit=st.sampled_from([None, 2]), kill=st.none() | numbers
    )
    def roll_back(self, choice, stride, limit, kill):
        self.continue_from(self.good()[choice % (len(self.good()) - 1)], stride, limit, kill)

    @precondition(lambda self: self.good())
    @rule(choice=numbers, file=numbers, bit=numbers)
    def flip(self, choice, file, bit):
        checkpoint = self.good()[-1 - choice % len(self.good())]
        folder = self.folder_of(checkpoint)
        paths = sorted([*folder.glob("*.safetensors"), *folder.glob("ucx_rng_*"), folder / MANIFEST])
        path = paths[file % len(paths)]
        # A flip in the first hundred bytes of a manifest may make it look like a later release's.
        flip_bit(path, 8 * 100 + bit % (8 * (path.stat().st_size - 100)))
        checkpoint.is_good, checkpoint.manifest = False, (folder / MANIFEST).read_bytes()

    @precondition(lambda self: self.good())
    @rule(keeps_size=st.booleans())
    def edit(self, keeps_size):
        path = self.folder_of(self.good()[-1]) / "config.json"
        path.write_text(path.read_text().swapcase() if keeps_size and path.exists() else "{}")

    @precondition(lambda self: self.good())
    @rule(
        call=st.sampled_from(faults.READS),
        code=st.sampled_from([errno.EIO, errno.ESTALE]),
        lasts=st.booleans(),
    )
    def fail_to_read(self, call, code, lasts):
        folder = self.folder_of(self.good()[-1])
        with faults.failing(call, folder, code, None if lasts else 2):
            if lasts:
                with pytest.raises(ucx.CheckpointError, match="reading failed"):
                    ucx.latest(self.output)
            else:
                assert ucx.latest(self.output) == folder

    @precondition(lambda self: self.run and not self.good())
    @rule()
    def start_anew(self):
        shutil.rmtree(self.output)
        self.output.mkdir()
        self.run = []

    @invariant()
    def latest_gives_the_newest_good_checkpoint_or_raises(self):
        if self.good():
            folder = self.folder_of(self.good()[-1])
            assert folder, "the newest good checkpoint was deleted"
            assert ucx.latest(self.output) == folder
        elif self.run:
            with pytest.raises(ucx.CheckpointError, match="is usable"):
                ucx.latest(self.output)
        else:
            assert ucx.latest(self.output) is None
