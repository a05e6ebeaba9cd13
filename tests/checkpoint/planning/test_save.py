"""The save planner, on plain data."""

from hypothesis import given
from hypothesis import strategies as st

from paddle_ucx.checkpoint.metadata import ShardSpec
from paddle_ucx.checkpoint.planning import writers
from paddle_ucx.checkpoint.planning.geometry import Geometry
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.checkpoint.planning.save import (
    REPLICAS_DIFFER,
    SHARDS_DO_NOT_FIT,
    Role,
    WriteRequest,
    plan_save,
)

WHOLE, UNKNOWN = (ShardSpec.whole((4,)),), ()
LEFT, RIGHT = (Slice.row(rank, 2).geometry("", (4,)).specs for rank in (0, 1))


def request(specs, digest="", role=Role.TRAINED, stage=0):
    return WriteRequest(specs, "float32", 1 << 20, role, stage, digest, "" if specs else "unknown")


REQUESTS = st.builds(
    request,
    st.sampled_from([WHOLE, WHOLE, WHOLE, LEFT, RIGHT, UNKNOWN]),
    st.sampled_from("xyz"),
    st.sampled_from(Role),
    st.integers(0, 1),
)


def writer_of(plan, key, rank):
    [writer] = [
        writer
        for group in plan.groups
        if key in group.keys
        for copy, writer in zip(group.copies, group.writers, strict=True)
        if rank in copy.ranks
    ]
    return writer


@given(st.lists(st.dictionaries(st.sampled_from("abc"), REQUESTS), min_size=1, max_size=4), st.booleans())
def test_every_rank_gets_back_its_values_and_each_is_written_once(by_rank, is_balanced):
    plan = plan_save(dict(enumerate(by_rank)))
    if is_balanced:
        plan = writers.share_tensors({"model": plan}, {})["model"]
    written = [
        (key, file.owner)
        for file, contents in writers.files_of({"model": plan}).items()
        for group, _ in contents
        for key in plan.groups[group].keys
    ]
    for rank, held in enumerate(by_rank):
        for key, sent in held.items():
            writer = writer_of(plan, key, rank)
            assert (key, writer) in written
            assert (by_rank[writer][key].digest, by_rank[writer][key].specs) == (sent.digest, sent.specs)
            assert (key in plan.tensors) != (key in plan.per_rank)
            if sent.role == Role.TRAINED and key in plan.tensors:
                assert (writer, sent.specs[0]) in plan.tensors[key].shards
            assert not plan.is_indexed or sent.is_whole
    assert len(written) == len(
        {(key, sent.specs, sent.digest) for held in by_rank for key, sent in held.items()}
    )


def test_a_shared_layer_is_indexed_from_the_stage_that_trains_it():
    plan = plan_save(
        {0: {"bias": request(WHOLE, "zeros", Role.IDLE)}, 1: {"bias": request(WHOLE, "moved", stage=1)}}
    )
    assert plan.index == {"bias": 1}
    assert set(writers.files_of({"model": plan})) == {("model", 1, True), ("model", 0, False)}


def test_only_the_tensors_that_do_not_join_are_kept_for_each_rank():
    columns = {
        "sound": [request(LEFT, "a"), request(RIGHT, "b")] * 2,
        "drifted": [request(LEFT, "a"), request(RIGHT, "b"), request(LEFT, "a"), request(RIGHT, "c")],
        "half": [request(LEFT, "a")] * 4,
        "undeclared": [request(UNKNOWN, "a"), request(UNKNOWN, "b")] * 2,
    }
    plan = plan_save({rank: {key: sent[rank] for key, sent in columns.items()} for rank in range(4)})
    assert plan.per_rank == {"drifted": REPLICAS_DIFFER, "half": SHARDS_DO_NOT_FIT, "undeclared": "unknown"}
    assert plan.tensors["sound"].shards == ((0, *LEFT), (1, *RIGHT))


def test_stages_that_cut_a_tied_weights_state_at_other_places_still_give_one_tensor():
    ranges = [(0, 0, 1), (0, 1, 3), (1, 0, 2), (1, 2, 2)]
    held = [
        WriteRequest(Geometry.whole((4,)).flattened(start, size).specs, "int8", size, Role.TRAINED, stage)
        for stage, start, size in ranges
    ]
    plan = plan_save({rank: {"w": sent} for rank, sent in enumerate(held)})
    assert [rank for rank, _ in plan.tensors["w"].shards] == [0, 1]
    assert [writer_of(plan, "w", rank) for rank in range(4)] == [0, 1, 2, 3]
