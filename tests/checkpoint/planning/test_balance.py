"""Sharing out the writing, on plain data."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_ucx.checkpoint.io import portions
from paddle_ucx.checkpoint.io.checksums import CHUNK_BYTES, Checksums
from paddle_ucx.checkpoint.io.portions import Portion, Share
from paddle_ucx.checkpoint.metadata import ShardSpec
from paddle_ucx.checkpoint.planning import writers
from paddle_ucx.checkpoint.planning.balance import MAX_WRITERS, MIN_SHARE_BYTES, SLACK, Load, balance
from paddle_ucx.checkpoint.planning.save import Role, WriteRequest, plan_save
from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage import mounts, shared_files

MB = 1 << 20
SIZES = st.integers(0, 9 * MB)


def whole(size, digest="", role=Role.TRAINED):
    return WriteRequest((ShardSpec.whole((size,)),), "uint8", size, role, 0, digest)


def taken(loads):
    by_rank = Counter()
    for load, runs in zip(loads, balance(loads), strict=True):
        assert sum(count for _, count in runs) == load.items
        for rank, count in runs:
            assert rank in load.ranks
            by_rank[rank] += count * load.nbytes
    return by_rank


@given(st.integers(1, 9), st.lists(st.tuples(SIZES, st.integers(1, 20)), min_size=1))
def test_the_busiest_is_within_one_item_of_the_mean(size, items):
    by_rank = taken([Load(tuple(range(size)), *item) for item in items])
    assert max(by_rank.values()) <= max(MIN_SHARE_BYTES, SLACK * by_rank.total() / size + max(items)[0] + 1)


def test_ranks_with_work_of_their_own_take_less_of_the_common():
    by_rank = taken([Load((0, 1, 2, 3), MB, 10), Load((0,), 6 * MB), Load((0, 1), MB, 4)])
    assert (by_rank[0], max(by_rank.values())) == (6 * MB, 6 * MB)


def test_thousands_of_replicas_have_few_writers_on_many_hosts():
    by_rank = taken([Load(tuple(range(4096)), MB, 1024)])
    assert len(by_rank) == len({rank // 8 for rank in by_rank}) == MAX_WRITERS


def test_keys_that_make_one_stored_tensor_have_one_writer():
    held = {key: whole(size * MB) for key, size in {"q": 4, "k": 1, "v": 1, "a": 4, "b": 1, "c": 1}.items()}
    plans = {"model": plan_save(dict.fromkeys(range(4), held))}
    index = writers.share_tensors(plans, {"model": [["q", "k", "v"]]})["model"].index
    assert index["q"] == index["k"] == index["v"] not in {index["a"], index["b"], index["c"]}


def test_only_a_rank_that_can_work_out_the_header_writes_in_a_file():
    means = [whole(4, "a", Role.FROZEN), whole(4, "b", Role.FROZEN), whole(5, "c", Role.FROZEN), None]
    held = [{"w": whole(9 * MB)} | ({"mean": mean} if mean else {}) for mean in means]
    plans = {"model": plan_save(dict(enumerate(held)))}
    runs, reserved = writers.share_files(plans, writers.files_of(plans), MB)["model", 0, True]
    assert [rank for rank, _ in runs] == [0, 1]
    assert [plans["model"].groups[number].keys for number in reserved] == [["mean"]]


@given(st.lists(st.tuples(SIZES, st.booleans()), min_size=1, max_size=5), st.sets(st.integers(1, 11)))
def test_the_portions_make_up_the_file_and_only_the_owner_touches_its_reserved_tensors(tensors, cuts):
    header, places, end = b"h" * 80, {}, 80
    for key, (size, _) in enumerate(tensors):
        places[key], end = (end, end + size), end + size
    reserved, edges, written = [key for key in places if tensors[key][1]], sorted({0, 12, *cuts}), []
    for start, stop in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        portion = portions.portion_of(Share(start, stop, 12, reserved, stop == 12), header, places)
        assert stop == 12 or not any(portion.overlap(*places[key]) for key in reserved)
        chunks = [offset for span in portion.ranges for offset in range(*span, CHUNK_BYTES)]
        written.append((portion, Checksums(0, "".join(f"{offset:016x}" for offset in chunks))))
    expected = "".join(f"{offset:016x}" for offset in range(0, end, CHUNK_BYTES))
    assert portions.joined("file", written) == Checksums(end, expected)


@pytest.mark.parametrize(
    "second",
    [
        Portion(3 * MB, "other", [(MB, 3 * MB)]),
        *(Portion(3 * MB, "same", [(at, 3 * MB)]) for at in (0, 2 * MB)),
    ],
)
def test_writers_that_disagree_commit_nothing(second):
    first = Portion(3 * MB, "same", [(0, MB)])
    with pytest.raises(CheckpointError, match="disagree"):
        portions.joined("file", [(first, Checksums(0, "")), (second, Checksums(0, ""))])


@pytest.mark.parametrize("kind", ["fuse.gcsfuse", "fuse.s3fs", "fuse", "cifs", "9p", ""])
def test_no_file_is_shared_on_a_mount_that_is_not_known_to_allow_it(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(mounts, "mount_of", lambda _: (kind, ""))
    assert not shared_files.can_share(tmp_path)
