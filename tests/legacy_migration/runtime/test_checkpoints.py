"""The Engine's files: interrupted saves, damage, and what old scripts do to them. Ranks take turns here."""

import os
import pickle
import shutil
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, permutations
from typing import NamedTuple
from unittest import mock

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from legacy_migration import LegacyWarning, MigrationError
from legacy_migration.runtime import checkpoint_format, checkpoints
from legacy_migration.runtime.checkpoint_format import Placement, RankState, read_manifest
from tests import faults
from tests.legacy_migration.runtime.recordings import DATA

pytestmark = pytest.mark.filterwarnings("ignore:The last save")

SUFFIXES = "pdparams", "pdopt", "pdattr"
LAYOUTS = {
    "one_rank": [Placement((1,), (0,), (-1, -1))] * 2,
    "replicas": [Placement((2,), (0, 1), (-1, -1))] * 2,
    "tensor": [Placement((2,), (0, 1), (-1, 0)), Placement((2,), (0, 1), (0, -1))],
    "stages": [Placement((1,), (1,), (-1, -1)), Placement((1,), (0,), (-1, -1))],
    "grid": [Placement((2, 2), (0, 1, 2, 3), (-1, 0)), Placement((2, 2), (0, 1, 2, 3), (-1, -1))],
}


class Save(NamedTuple):
    """A checkpoint of two weights and their moments, whose values tell its step."""

    layout: str
    step: int

    @property
    def ranks(self):
        return range(1 + max(max(placement.ranks) for placement in LAYOUTS[self.layout]))

    def state(self, rank):
        state = RankState({}, {}, {})
        for name, placement in zip(("a.w_0", "b.w_0"), LAYOUTS[self.layout], strict=True):
            if rank in placement.ranks:
                shard = global_tensor(self.step)[placement.box((2, 4), rank).slices].copy()
                state.parameters[name], state.optimizer_state[f"{name}_moment"] = shard, shard
                state.placements.update({name: placement, f"{name}_moment": placement})
        return state

    def write(self, prefix, *ranks):
        for rank in ranks or self.ranks:
            checkpoints.save(
                prefix,
                self.state(rank),
                save_id=checkpoints.save_id_of(7, self.step, 0),
                rank=rank,
                world_size=len(self.ranks),
                stage_ranks=[min(placement.ranks) for placement in LAYOUTS[self.layout]],
                parameter_names={},
            )

    def write_like_paddle26(self, prefix):
        prefix.parent.mkdir(exist_ok=True)
        for rank in self.ranks:
            *arrays, placements = self.state(rank)
            dist_attrs = {name: placement.dist_attr() for name, placement in placements.items()}
            for suffix, content in zip(SUFFIXES, [*arrays, dist_attrs], strict=True):
                file_of(prefix, rank, suffix).write_bytes(pickle.dumps(content))


def global_tensor(step):
    return 100 * step + np.arange(8, dtype="float32").reshape(2, 4)


def file_of(prefix, rank, suffix):
    return prefix.with_name(f"{prefix.name}_dist{rank}.{suffix}")


def loaded_step(prefix):
    """Fails for a mixture of steps, and for a part of one."""
    tensors = checkpoints.load(prefix).tensors
    step = int(tensors["a.w_0"][0, 0]) // 100
    assert len(tensors) == 4
    assert all((tensor == global_tensor(step)).all() for tensor in tensors.values())
    return step


def assert_only_files_of(save, prefix):
    expected = {file_of(prefix, rank, suffix) for rank in save.ranks for suffix in SUFFIXES}
    assert set(prefix.parent.iterdir()) == expected


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "output" / "step"


class Interrupt(BaseException):
    pass


@contextmanager
def interrupted_after(changes):
    """A cheap kill: the block ends after that many files have been moved or deleted."""
    counter = count()

    def counted(call):
        def attempt(*arguments, **named):
            if ".ucx-lock" not in str(arguments[0]) and next(counter) == changes:
                raise Interrupt
            return call(*arguments, **named)

        return attempt

    with mock.patch.multiple(os, replace=counted(os.replace), unlink=counted(os.unlink)), suppress(Interrupt):
        yield


@pytest.mark.parametrize("rank", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_rank_that_is_killed_at_any_point_leaves_the_old_or_the_new_save(prefix, rank):
    is_new = []
    for change in count(1):
        old, new = Save("tensor", 2 * change), Save("tensor", 2 * change + 1)
        old.write(prefix)
        assert_only_files_of(old, prefix)
        new.write(prefix, 1 - rank)
        was_killed = faults.in_child(partial(new.write, prefix, rank), kill_at=change)
        assert not list(prefix.parent.glob(".*_dist*"))  # Paddle 2.6 would load these
        assert file_of(prefix, rank, "pdparams").exists()  # or a script would start anew
        is_new.append(loaded_step(prefix) - old.step)
        if not was_killed:
            break
    assert is_new == sorted(is_new)
    assert set(is_new) == {0, 1}


@st.composite
def interrupted_saves(draw):
    """For each rank, in the order in which they run, after how many changes it stops."""
    layout = draw(st.sampled_from(list(LAYOUTS)))
    order = draw(st.permutations(Save(layout, 0).ranks))
    return layout, {rank: draw(st.none() | st.integers(0, 16)) for rank in order}


@pytest.mark.parametrize("examples", [40, pytest.param(600, marks=pytest.mark.slow)])
def test_no_series_of_interrupted_saves_loses_or_mixes_a_checkpoint(tmp_path_factory, examples):
    @settings(max_examples=examples)
    @given(
        st.sampled_from(list(LAYOUTS)), st.booleans(), st.lists(interrupted_saves(), min_size=1, max_size=4)
    )
    def check(layout, by_paddle26, saves):
        assert_survives(tmp_path_factory.mktemp("saves") / "step", layout, by_paddle26, saves)

    check()


def assert_survives(prefix, layout, by_paddle26, saves):
    newest = 0
    (Save.write_like_paddle26 if by_paddle26 else Save.write)(Save(layout, 0), prefix)
    for step, (layout, stops) in enumerate(saves, 1):
        for rank, changes in stops.items():
            with interrupted_after(changes):
                Save(layout, step).write(prefix, rank)
            previous, newest = newest, loaded_step(prefix)
            assert newest in (previous, step)
        assert newest == step or set(stops.values()) != {None}
    Save(layout, 9).write(prefix)
    assert loaded_step(prefix) == 9
    assert_only_files_of(Save(layout, 9), prefix)


def test_a_storage_that_cannot_rename_holds_the_files_too(s3):
    Save("tensor", 1).write(prefix := f"{s3.url}/output/step")
    Save("tensor", 2).write(prefix, 0)
    assert loaded_step(prefix) == 1
    Save("tensor", 2).write(prefix, 1)
    assert loaded_step(prefix) == 2
    assert len(s3.keys()) == 6


def test_a_full_disk_leaves_the_old_save(prefix):
    Save("one_rank", 1).write(prefix)
    with faults.room_for(300), pytest.raises(OSError, match="too large"):
        Save("one_rank", 2).write(prefix)
    assert loaded_step(prefix) == 1
    assert_only_files_of(Save("one_rank", 1), prefix)


@pytest.mark.parametrize(("older", "strict"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize("last_step", [2, 3])  # the rank may have saved to another path since
def test_a_load_right_after_a_save_waits_for_the_other_ranks(prefix, older, strict, last_step):
    if older:
        Save("stages", 1).write(prefix)
    Save("stages", 2).write(prefix, 0)
    last_save = checkpoints.LastSave(0, checkpoints.save_id_of(7, last_step, 0))
    with mock.patch("time.sleep", side_effect=lambda _: Save("stages", 2).write(prefix, 1)):
        tensors = checkpoints.load(prefix, strict=strict, last_save=last_save).tensors
    assert (tensors["a.w_0"] == global_tensor(2)).all()


def test_a_load_is_not_disturbed_by_a_replica_that_is_still_saving(prefix):
    def read_as_it_moves(path):
        if path == file_of(prefix, 1, "pdattr"):
            path.unlink()
        return read_manifest(path)

    Save("replicas", 1).write(prefix)
    Save("replicas", 2).write(prefix, 0)
    with mock.patch.object(checkpoint_format, "read_manifest", read_as_it_moves):
        assert loaded_step(prefix) == 2


def test_rank_0_alone_saves_the_weights_when_only_the_optimizer_is_sharded(prefix):
    Save("replicas", 1).write(prefix)
    state = Save("replicas", 2).state(0)
    state.optimizer_state["a.w_0_moment"] = global_tensor(2)[:1]
    state.placements["a.w_0_moment"] = Placement((2,), (0, 1), (0, -1))
    with mock.patch.object(Save, "state", return_value=state):
        Save("replicas", 2).write(prefix, 0)
    assert (checkpoints.load(prefix, with_optimizer=False).tensors["a.w_0"] == global_tensor(2)).all()
    assert loaded_step(prefix) == 1


def test_a_rank_may_be_several_saves_ahead(prefix):
    Save("tensor", 1).write(prefix)
    for step in range(2, 7):
        Save("tensor", step).write(prefix, 0)
    assert loaded_step(prefix) == 1
    assert len(list(prefix.parent.glob(".*.attr"))) == 2
    Save("tensor", 5).write(prefix, 1)
    assert loaded_step(prefix) == 5


def test_the_sample_of_an_interrupted_save_gives_the_save_before():
    with pytest.warns(LegacyWarning, match="is incomplete, so the one before it is loaded"):
        assert loaded_step(DATA / "v2" / "interrupted" / "step") == 1


@pytest.mark.parametrize("layout", ["tensor", "stages"])
def test_an_incomplete_first_save_is_refused(prefix, layout):
    Save(layout, 1).write(prefix, 0)
    with pytest.raises(MigrationError, match="incomplete: rank 1's files are missing"):
        checkpoints.load(prefix)


def test_without_strict_one_stage_loads_but_half_a_tensor_does_not(prefix):
    Save("stages", 1).write(prefix, 0)
    assert list(checkpoints.load(prefix, with_optimizer=False, strict=False).tensors) == ["b.w_0"]
    Save("tensor", 2).write(prefix, 0)
    with pytest.raises(MigrationError, match=r"a\.w_0: .* \[0\] do not cover it"):
        checkpoints.load(prefix, strict=False)


@pytest.mark.parametrize(("layout", "ranks"), [("replicas", [0]), ("grid", [2, 0])])
def test_one_replica_alone_can_save(prefix, layout, ranks):
    Save(layout, 1).write(prefix)
    Save(layout, 2).write(prefix, *ranks)
    assert loaded_step(prefix) == 2
    assert not list(prefix.parent.glob(".*"))


@pytest.mark.parametrize(("layout", "backups"), [("replicas", 0), ("tensor", 3)])
def test_ranks_need_not_share_a_folder(tmp_path, layout, backups):
    for step in range(4):
        for rank in 0, 1:
            Save(layout, step).write(tmp_path / f"node{rank}" / "step", rank)
    for node in tmp_path / "node0", tmp_path / "node1":
        assert len(list(node.glob(".*"))) == backups
    Save(layout, 4).write(tmp_path / "node1" / "step", 1)  # rank 0 is killed before its save
    for file in (tmp_path / "node1").iterdir():
        shutil.copy(file, tmp_path / "node0")
    assert loaded_step(tmp_path / "node0" / "step") == 3
    with pytest.raises(MigrationError, match=r"step_dist0\.pdattr: there is no such file\. Put all ranks'"):
        checkpoints.load(tmp_path / "node1" / "step")


@pytest.mark.parametrize("strict", [True, False])
def test_a_copy_of_an_interrupted_save_without_its_backups_is_refused(prefix, tmp_path, strict):
    Save("stages", 1).write(prefix)
    Save("stages", 2).write(prefix, 1)
    shutil.copytree(prefix.parent, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    with pytest.raises(MigrationError, match="rank 1's files are from another save"):
        checkpoints.load(tmp_path / "copy" / "step", strict=strict)


def test_other_prefixes_and_files_are_untouched(prefix):
    others = [prefix.with_name(name) for name in ("step1", "step_dist0", "my.step")]
    for other in others:
        Save("tensor", 1).write(other)
        Save("tensor", 2).write(other, 0)
    for name in "step_dist1.pdmodel", "step_dist1.pdparams.bak", ".notes":
        prefix.with_name(name).write_text(name)
    before = {file: file.read_bytes() for file in prefix.parent.iterdir()}
    Save("grid", 3).write(prefix)
    Save("one_rank", 4).write(prefix)
    after = {file: file.read_bytes() for file in prefix.parent.iterdir()}
    assert before.items() <= after.items()
    assert after.keys() - before.keys() == {file_of(prefix, 0, suffix) for suffix in SUFFIXES}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_flipped_bit_or_a_cut_anywhere_is_refused(prefix, suffix):
    Save("one_rank", 1).write(prefix)
    content = (file := file_of(prefix, 0, suffix)).read_bytes()
    flipped = [
        content[:at] + bytes([byte ^ 1 << at % 8]) + content[at + 1 :] for at, byte in enumerate(content)
    ]
    pickle_size = content.rindex(b"\n#save")  # cut there, the file is intact, and only lacks its footer
    for damaged in flipped + [content[:size] for size in range(len(content)) if size != pickle_size]:
        file.write_bytes(damaged)
        with pytest.raises(MigrationError, match=f"{file.name}: it is damaged"):
            checkpoints.load(prefix)


def test_a_save_replaces_damaged_files(prefix):
    Save("tensor", 1).write(prefix)
    file_of(prefix, 1, "pdattr").write_bytes(b"")
    Save("tensor", 2).write(prefix)
    assert loaded_step(prefix) == 2
    assert_only_files_of(Save("tensor", 2), prefix)


def test_pickle_and_paddle_read_the_files(prefix):
    Save("one_rank", 1).write(prefix)
    file = file_of(prefix, 0, "pdparams")
    for weights in pickle.loads(file.read_bytes()), paddle.load(str(file), return_numpy=True):
        assert list(weights) == ["a.w_0", "b.w_0"]
        assert (weights["a.w_0"] == global_tensor(1)).all()


@pytest.mark.parametrize(("ours", "theirs"), list(permutations(["one_rank", "replicas", "tensor"], 2)))
def test_paddle26_may_save_over_our_files(prefix, ours, theirs):
    Save(ours, 1).write(prefix)
    Save(ours, 2).write(prefix, 0)  # with shards, this leaves backups
    Save(theirs, 3).write_like_paddle26(prefix)
    assert loaded_step(prefix) == 3


def test_files_may_be_renamed_or_copied_over_others(prefix):
    Save("grid", 5).write(best := prefix.with_name("best"))
    Save("tensor", 1).write(prefix)
    for file in prefix.parent.glob("step_*"):
        file.rename(file.with_name(file.name.replace("step", "best")))
    assert loaded_step(best) == 1


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_script_may_edit_a_file(prefix, suffix):
    Save("tensor", 1).write(prefix)
    file = file_of(prefix, 0, suffix)
    content = pickle.loads(file.read_bytes())
    name = next(name for name in content if name.startswith("b."))
    if suffix == "pdattr":
        content[name]["dims_mapping"] = [-1, -1]
    else:
        content[name] = content[name] * 0
    file.write_bytes(pickle.dumps(content, 4))
    tensor = checkpoints.load(prefix).tensors[name]
    assert tensor.shape == (1, 4) if suffix == "pdattr" else not tensor[0].any()


def test_weights_from_another_save_load_only_without_the_optimizer(prefix):
    Save("one_rank", 1).write(prefix)
    Save("one_rank", 2).write(best := prefix.with_name("best"))
    shutil.copy(file_of(best, 0, "pdparams"), file_of(prefix, 0, "pdparams"))
    with pytest.raises(MigrationError, match=r"pdopt: it is from another save .* load_optimizer=False"):
        checkpoints.load(prefix)
    file_of(prefix, 0, "pdopt").unlink()
    assert (checkpoints.load(prefix, with_optimizer=False).tensors["a.w_0"] == global_tensor(2)).all()


class Explosive:
    def __reduce__(self):
        return os.mkdir, ("exploded",)


BAD_FILES = {
    "code": ("step_dist0.pdparams", pickle.dumps({"w": Explosive()}), "it names posix.mkdir"),
    "objects": ("step_dist0.pdopt", pickle.dumps({"w": np.array([None])}), "damaged"),
    "another_pickle": ("step_dist0.pdattr", pickle.dumps([1]), "did not write it"),
    "bad_save_id": (
        "step_dist0.pdattr",
        pickle.dumps({"legacy_migration": {"save_id": "/"}}),
        "did not write",
    ),
    "newer": ("step_dist0.pdattr", pickle.dumps({"legacy_migration": {"version": 4}}), "Upgrade"),
    "missing_weights": ("step_dist0.pdparams", None, "cannot be read"),
    "missing_manifest": ("step_dist1.pdattr", None, "no such file"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_bad_files_without_checksums_are_refused(tmp_path, monkeypatch, case):
    name, content, message = BAD_FILES[case]
    monkeypatch.chdir(shutil.copytree(DATA / "checkpoints" / "replicas", tmp_path / "saved"))
    os.remove(name) if content is None else (tmp_path / "saved" / name).write_bytes(content)
    with pytest.raises(MigrationError, match=f"{name}.*{message}"):
        checkpoints.load("step")
    assert not os.path.exists("exploded")
