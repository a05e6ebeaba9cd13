"""Saving and resuming on four ranks whose folders are separate, as on the disks of their own nodes."""

import errno
import os
import shutil
from contextlib import contextmanager, nullcontext, suppress
from unittest import mock

import paddle
import pytest
from paddle.distributed import get_rank

import paddle_ucx as ucx
from paddle_ucx import nodes
from paddle_ucx.backend.links import Link
from paddle_ucx.checkpoint.commit import PendingCheckpoint
from paddle_ucx.cli import main
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.nodes import file_stream, meeting
from paddle_ucx.storage import mounts
from tests import faults
from tests.launching import runs_on
from tests.samples import DATA, assert_same, noise
from tests.state.jobs import flip_bit
from tests.state.layouts import build, in_one_process, job, local_weights, train

pytestmark = runs_on(job("sharding", ranks=4), slow=[job("sharding", ranks=4, mlu=True)])

ROWS, COLUMNS = 4 * 300, 1000  # a shard is above 1 MiB


def disk(root, names):
    """This rank's output folder. `names` has a letter for the disk of each rank."""
    return root / names[get_rank()] / "output"


def on_rank0(action):
    current_coordinator().run_on_rank0("test", lambda: action() and None)


def lose(root, names):
    on_rank0(lambda: [shutil.rmtree(root / name) for name in names])


def listed(root, names):
    current_coordinator().barrier("test")
    found = {name: sorted(path.name for path in (root / name / "output").iterdir()) for name in names}
    current_coordinator().barrier("test")
    return found


def shard(version, columns=False):
    """This rank's part of a large matrix, with its slices."""
    whole, rank = noise(ROWS, COLUMNS, seed=version), get_rank()
    part = whole[:, rank * 250 : (rank + 1) * 250] if columns else whole[rank * 300 : (rank + 1) * 300]
    return {"w": paddle.to_tensor(part.copy())}, {"w": ucx.Slice(int(columns), rank, 4)}


def save(path, version, **options):
    state, slices = shard(version)
    return ucx.save(path, state, extra=version, slices=slices, **options)


def version_at(path, columns=False):
    state, slices = shard(0, columns)
    version = ucx.resume(path, state, slices=slices)
    assert_same(state["w"], shard(version, columns)[0]["w"].numpy())
    return version


@contextmanager
def counting_received():
    """The names of the large files that this rank receives."""
    names, receive = [], file_stream._receive_file

    def noted(pieces, path):
        receive(pieces, path)
        names.extend([path.name] * (path.stat().st_size > 100_000))

    with mock.patch.object(file_stream, "_receive_file", noted):
        yield names


@pytest.mark.parametrize(
    ("before", "after"),
    [("aabb", "bbaa"), ("abcd", "dabc"), ("abcd", "ebcd"), ("abbc", "ccdb"), ("aaaa", "bbaa")],
)
def test_training_resumes_exactly_after_nodes_have_moved_or_gone(tmp_path, before, after):
    model, optimizer = build("sharding", 1)
    with ucx.Checkpointer(disk(tmp_path, before), model, optimizer, every=1, keep=2) as checkpoints:
        for step in 1, 2, 3:
            train(model, optimizer, 1)
            checkpoints.step(step)
    expected = train(model, optimizer, 2)
    assert listed(tmp_path, before) == {name: ["checkpoint-2", "checkpoint-3"] for name in before}

    resumed, optimizer = build("sharding", 50)
    with ucx.Checkpointer(disk(tmp_path, after), resumed, optimizer, keep=2) as checkpoints:
        assert checkpoints.resume() == 3
        assert train(resumed, optimizer, 2) == expected
        checkpoints.save(5)
    assert_same(local_weights(resumed), local_weights(model))
    kept = {name: ["checkpoint-3"] * (name in before) + ["checkpoint-5"] for name in after}
    assert listed(tmp_path, after) == kept
    assert ucx.latest(disk(tmp_path, after)) == disk(tmp_path, after) / "checkpoint-5"


def test_a_node_fetches_only_the_shards_of_its_ranks(tmp_path):
    save(disk(tmp_path, "abcd") / "last", 1)
    with counting_received() as received:
        assert version_at(disk(tmp_path, "abcd") / "last") == 1
        assert received == []
        assert version_at(disk(tmp_path, "bcda") / "last") == 1
    assert received == [f"model.rank{get_rank():05}.safetensors"]
    assert listed(tmp_path, "abcd") == {name: ["last"] for name in "abcd"}


def test_another_cut_is_gathered_from_all_nodes(tmp_path):
    save(disk(tmp_path, "abcd") / "last", 1, background=True).result()
    assert version_at(disk(tmp_path, "abcd") / "last", columns=True) == 1


def test_a_large_extra_is_fetched_when_it_is_read(tmp_path):
    extra = noise(600, 600, seed=get_rank())
    ucx.save(disk(tmp_path, "abcd") / "last", {"b": paddle.ones([2])}, extra=extra)
    assert_same(ucx.resume(disk(tmp_path, "bcda") / "last", {"b": paddle.zeros([2])}), extra)


def test_the_error_names_what_two_lost_nodes_took_with_them(tmp_path):
    save(disk(tmp_path, "abcd") / "checkpoint-1", 1)
    lose(tmp_path, "bd")
    missing = r"no node .* 'model.rank00001.safetensors', 'model.rank00003.safetensors'"
    with pytest.raises(ucx.CheckpointError, match=missing):
        version_at(disk(tmp_path, "abcd") / "checkpoint-1")
    with pytest.raises(ucx.CheckpointError, match=missing):
        ucx.latest(disk(tmp_path, "aacc"))


@pytest.mark.parametrize("name", ["model.rank00001.safetensors", "ucx_manifest.json", "ucx_rng_1.json"])
def test_the_second_copy_stands_in_for_a_damaged_file(tmp_path, name):
    save(path := disk(tmp_path, "abcd") / "last", 1)
    on_rank0(lambda: flip_bit(tmp_path / "b/output/last" / name, 8 * 500))
    assert version_at(path) == 1


def test_the_search_goes_back_past_lost_files_and_not_past_unreadable_ones(tmp_path):
    output, name = disk(tmp_path, "aabb"), "checkpoint-2/model.rank00001.safetensors"
    for step in 1, 2:
        save(output / f"checkpoint-{step}", step)
    with (
        faults.failing("preadv", output / name, errno.EIO),
        pytest.raises(ucx.CheckpointError, match="cannot read"),
    ):
        ucx.latest(output)
    on_rank0(lambda: [(tmp_path / node / "output" / name).unlink() for node in "ab"])
    assert ucx.latest(output) == output / "checkpoint-1"


@pytest.mark.parametrize("committed", [{0}, {1, 2}, set()])
def test_a_save_that_only_some_nodes_have_committed_is_complete_or_absent(tmp_path, committed):
    save(path := disk(tmp_path, "abcd") / "last", 1)
    failing = mock.patch.object(PendingCheckpoint, "commit_as_staged", side_effect=OSError(errno.EIO, "lost"))
    with nullcontext() if get_rank() in committed else failing, pytest.raises(ucx.CheckpointError):
        save(path, 2)
    # A further save that gets nowhere must not clear the files of that one away.
    with faults.room_for(100_000), pytest.raises(ucx.CheckpointError):
        save(path, 3)
    assert version_at(disk(tmp_path, "dcba") / "last") == (2 if committed else 1)
    save(path, 4)
    assert version_at(path) == 4
    assert listed(tmp_path, "abcd") == {name: ["last"] for name in "abcd"}


def test_a_node_whose_disk_fills_up_with_the_copies_fails_the_save_on_all(tmp_path):
    save(path := disk(tmp_path, "abcd") / "last", 1)
    receive = file_stream._receive_file

    def receive_without_room(pieces, path):
        with faults.room_for(100_000) if get_rank() == 2 else nullcontext():
            receive(pieces, path)

    with (
        mock.patch.object(file_stream, "_receive_file", receive_without_room),
        pytest.raises(ucx.CheckpointError, match="free space"),
    ):
        save(path, 2)
    assert version_at(path) == 1
    save(path, 3)
    assert version_at(path) == 3


def test_a_node_that_missed_a_save_brings_no_old_values_back(tmp_path):
    save(disk(tmp_path, "aabb") / "last", 1)
    save(disk(tmp_path, "ccbb") / "last", 2)
    assert version_at(disk(tmp_path, "aacc") / "last") == 2


def test_a_job_may_shrink_to_one_node_and_grow_again(tmp_path):
    for version, names in enumerate(["aabb", "aaaa", "aaaa"], 1):
        save(disk(tmp_path, names) / "last", version)
    assert version_at(disk(tmp_path, "bbaa") / "last") == 3


def test_saves_of_two_jobs_under_one_name_are_refused(tmp_path):
    save(disk(tmp_path, "aabb") / "last", 1)
    save(disk(tmp_path, "ccdd") / "last", 2)
    with pytest.raises(ucx.CheckpointError, match="ranks 0 and 2 hold saves of two jobs"):
        version_at(disk(tmp_path, "aacc") / "last")


def test_a_rollback_holds_on_a_node_that_missed_it(tmp_path):
    model, optimizer = build("sharding", 1)
    with ucx.Checkpointer(disk(tmp_path, "aabb"), model, optimizer) as checkpoints:
        checkpoints.save(1)
        checkpoints.save(3)
    with ucx.Checkpointer(output := disk(tmp_path, "ccbb"), model, optimizer) as checkpoints:
        checkpoints.resume(output / "checkpoint-1")
        checkpoints.save(2)
    assert ucx.latest(disk(tmp_path, "aacc")).name == "checkpoint-2"


def test_a_job_that_has_not_resumed_is_refused_though_rank_0_has_a_new_disk(tmp_path):
    save(disk(tmp_path, "aabb") / "checkpoint-1", 1)
    with (
        ucx.Checkpointer(disk(tmp_path, "ccbb"), shard(0)[0]) as checkpoints,
        pytest.raises(ucx.CheckpointError, match="has not resumed"),
    ):
        checkpoints.step(1)


@pytest.mark.parametrize(("after", "step"), [("abcd", 3), ("ebcd", 3), ("aecf", 2), ("efgh", 2), ("aaaa", 2)])
def test_the_copy_on_shared_storage_takes_over(tmp_path, after, step):
    state, slices = shard(0)
    options = {"slices": slices, "every": 1, "remote": tmp_path / "shared", "remote_every": 2}
    with (
        suppress(KeyboardInterrupt),
        ucx.Checkpointer(disk(tmp_path, "abcd"), state, **options) as checkpoints,
    ):
        for version in 1, 2, 3:
            state["w"].set_value(shard(version)[0]["w"])
            checkpoints.step(version)
        raise KeyboardInterrupt  # an orderly end would copy the last checkpoint
    state, _ = shard(0)
    with ucx.Checkpointer(disk(tmp_path, after), state, **options) as checkpoints:
        assert checkpoints.resume() == step
    assert_same(state["w"], shard(step)[0]["w"].numpy())


def run(root, names, steps, start=None, metrics=(), **options):
    """One start of a job that is killed after those steps. Returns the step and the value that it resumed."""
    state = {"b": paddle.zeros([1])}
    with (
        suppress(KeyboardInterrupt),
        ucx.Checkpointer(output := disk(root, names), state, background=False, **options) as checkpoints,
    ):
        resumed = checkpoints.resume(start and output / f"checkpoint-{start}"), state["b"].item()
        for step in steps:
            state["b"].set_value(paddle.full([1], step + (0.5 if start else 0)))
            checkpoints.save(step, metric=dict(metrics).get(step))
        raise KeyboardInterrupt
    current_coordinator().barrier("test")
    return resumed


def test_a_rollback_holds_after_its_abandoned_checkpoints_are_deleted(tmp_path):
    run(tmp_path, "aabb", [80, 85, 100], keep=3)
    run(tmp_path, "ccbb", [82, 84, 86, 88], start=80, keep=2)
    assert run(tmp_path, "aabb", []) == (88, 88.5)
    lose(tmp_path, ["b/output/checkpoint-86"])
    on_rank0(lambda: (tmp_path / "b/output/checkpoint-88/ucx_rng_2.json").unlink())
    assert run(tmp_path, "aabb", []) == (80, 80)


@pytest.mark.parametrize("other_remote", ["shared", "another"])
def test_what_a_node_has_kept_does_not_displace_the_remote(tmp_path, other_remote):
    run(tmp_path, "aabb", range(10, 18), remote=tmp_path / other_remote, remote_every=10)
    options = {"remote": tmp_path / "shared", "keep": 2}
    run(tmp_path, "ccdd", [11, 12], **options)
    assert run(tmp_path, "aaee", [13], **options) == (12, 12)
    assert sorted(os.listdir(tmp_path / "shared")) == ["checkpoint-12", "checkpoint-13"]


def test_a_run_that_went_on_without_its_remote_is_ahead_of_it(tmp_path):
    run(tmp_path, "aabb", [1], remote=tmp_path / "shared")
    run(tmp_path, "aabb", [2, 3])
    assert run(tmp_path, "aabb", [], remote=tmp_path / "shared") == (3, 3)


def test_the_remote_takes_over_from_two_saves_of_one_step(tmp_path):
    options = {"remote": tmp_path / "shared", "remote_every": 10}
    for names, steps in ("aabb", [10]), ("ccdd", [11]), ("eeff", [11]):
        run(tmp_path, names, steps, **options)
    assert run(tmp_path, "ccee", [], **options) == (10, 10)


def test_a_step_that_is_saved_again_keeps_its_metric_though_rank_0_has_a_new_disk(tmp_path):
    run(tmp_path, "aabb", [1], metrics={1: 0.1})
    run(tmp_path, "ccbb", [1, 2, 3], metrics={2: 0.5, 3: 0.6}, keep=1)
    assert listed(tmp_path, "c") == {"c": ["checkpoint-1", "checkpoint-3"]}


def test_a_first_save_that_no_node_has_committed_is_no_obstacle(tmp_path):
    failing = mock.patch.object(PendingCheckpoint, "commit_as_staged", side_effect=OSError(errno.EIO, "lost"))
    with failing, pytest.raises(ucx.CheckpointError):
        run(tmp_path, "aabb", [1])
    assert run(tmp_path, "aabb", [2]) == (0, 0)
    assert listed(tmp_path, "ab") == {name: ["checkpoint-2"] for name in "ab"}


@pytest.mark.parametrize("failures", [2, 5])
def test_a_transfer_whose_links_fail_starts_again(tmp_path, failures):
    carry = Link._carry

    def failing(link, memory):
        """At both ends, as when gloo gives up."""
        if memory.nbytes > 1 << 20 and link not in ruined and len(ruined) < 2 * failures:
            ruined.append(link)
            raise ConnectionError("timed out")
        carry(link, memory)

    ruined, path = [], disk(tmp_path, "aabb") / "last"
    save(path, 1)
    outcome = (
        pytest.raises(ucx.CheckpointError, match="could not send to rank") if failures == 5 else nullcontext()
    )
    with mock.patch.object(Link, "_carry", failing), outcome:
        save(path, 2, background=True).result()
    assert version_at(path) == (1 if failures == 5 else 2)


def use_alone(root):
    for call in lambda: ucx.load(root / "b/output/checkpoint-1"), lambda: ucx.latest(root / "b/output"):
        with pytest.raises(ucx.CheckpointError, match="spread over the disks of 4 nodes"):
            call()
    assert main(["verify", str(root / "b/output/checkpoint-1")]) == 0
    assert main(["accept", str(root / "b/output/checkpoint-1")]) != 0
    for name in "abcd":
        shutil.copytree(root / name / "output", root / "joined", dirs_exist_ok=True)
    assert_same(ucx.load(ucx.latest(root / "joined")), {"w": noise(ROWS, COLUMNS, seed=1)})


def test_one_folder_is_refused_and_the_folders_copied_together_are_a_checkpoint(tmp_path):
    save(disk(tmp_path, "abcd") / "checkpoint-1", 1)
    in_one_process(use_alone, tmp_path)
    assert version_at(tmp_path / "joined/checkpoint-1") == 1


def test_files_that_rank_0_joins_are_moved_to_its_disk(tmp_path):
    disks = nodes.disks_of(output := disk(tmp_path, "abcc"))
    current_coordinator().run("test", lambda: (output / f"part{get_rank()}").write_text(str(get_rank())))
    nodes.collect(disks, output, lambda: os.listdir(output))
    assert listed(tmp_path, "abc") == {"a": ["part0", "part1", "part2", "part3"], "b": [], "c": []}
    assert (tmp_path / "a/output/part3").read_text() == "3"


def test_latest_on_several_hosts_serves_new_nodes_and_lone_callers(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_LOCAL_SIZE", "2")
    save(tmp_path / "exported/checkpoint-1", 1)
    save(disk(tmp_path, "aabb") / "checkpoint-2", 2)
    with mock.patch.object(meeting, "BRIEF_SECONDS", 0.1):
        if not get_rank():
            assert ucx.latest(tmp_path / "exported").name == "checkpoint-1"
        current_coordinator().barrier("test")
        # The first host has the folder on its own disk, and the second mounts it.
        with mock.patch.object(mounts, "is_networked", return_value=get_rank() > 1):
            assert ucx.latest(tmp_path / "exported").name == "checkpoint-1"
    current_coordinator().barrier("test")
    assert ucx.latest(disk(tmp_path, "ccbb")).name == "checkpoint-2"
    assert ucx.latest(disk(tmp_path, "ddee")) is None


def test_the_sample_of_version_4_resumes(tmp_path):
    on_rank0(lambda: shutil.copytree(DATA / "training/node-local-v4", tmp_path, dirs_exist_ok=True))
    state, rank = {"w": paddle.zeros([2, 3]), "b": paddle.zeros([3])}, get_rank()
    with pytest.warns(RuntimeWarning, match="Reseeding"):
        extra = ucx.resume(tmp_path / "ccad"[rank] / "last", state, slices={"w": ucx.Slice(0, rank, 4)})
    assert extra == {"version": 2}
    assert state["w"].flatten().tolist() == list(range(12 * rank, 12 * rank + 12, 2))
    assert state["b"].tolist() == [2, 2, 2]


def test_a_missing_mount_is_not_taken_for_a_local_disk(tmp_path):
    with (
        mock.patch.object(mounts, "is_networked", return_value=get_rank() < 2),
        mock.patch("paddle_ucx.storage.operations._VISIBILITY_SECONDS", 0),
        pytest.raises(ucx.CheckpointError, match="do not see the same folder"),
    ):
        save(disk(tmp_path, "aabb") / "last", 1)
    assert listed(tmp_path, "a") == {"a": []}
